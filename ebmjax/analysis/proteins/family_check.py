"""A check of a generative fit: draws beside the natural sequences, by their statistics and their distances."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ...errors import InputError
from ...results.estimates import Result, aligned, read_only, with_notes

if TYPE_CHECKING:
    import pandas as pd

ORDERS = ("one-point", "two-point", "three-point")

_TRIPLES = 10_000
_SHOWN_PAIRS = 20_000
_CHUNK = 1024  # sequences
_POOR = 0.85  # a two-point correlation


class FamilyCheck(Result):
    """The `family` that was fitted, the `draws`, and the `held out` sequences if there are any.

    Attributes:
        statistics: by order and then by set, the frequencies, the connected correlations of the 10,000 strongest pairs
            of letters and of 10,000 others, and the connected correlations of 10,000 triples from the family.
        correlations: by order and then by set, Pearson's r with the family's. The two-point one covers all pairs.
        distances: by set, each sequence's share of columns that differ from the nearest of the family. For the family
            itself that is the nearest other record.
        weights: by set, the sequences' weights.
    """

    statistics: Mapping[str, Mapping[str, np.ndarray]]
    correlations: Mapping[str, Mapping[str, float]]
    distances: Mapping[str, np.ndarray]
    weights: Mapping[str, np.ndarray]
    notes: tuple[str, ...]

    def to_frame(self) -> "pd.DataFrame":
        """A row per set: its correlations with the family, its median distance, and its share of exact copies."""
        import pandas as pd

        frame = pd.DataFrame(self.correlations, index=list(self.distances))
        frame["distance"] = [_median(own, self.weights[name]) for name, own in self.distances.items()]
        frame["copies"] = [np.average(own == 0, weights=self.weights[name]) for name, own in self.distances.items()]
        return frame

    def in_words(self) -> str:
        """The draws' figures, as one sentence."""
        one, two, three, distance, _ = self.to_frame().loc["draws"]
        return (
            f"The draws' one-, two- and three-point statistics correlate {one:.3f}, {two:.3f} and {three:.3f} with the "
            f"family's. Their median distance from the nearest natural sequence is {distance:.0%} of the columns."
        )

    def summary(self, *, notes: bool = True) -> str:
        """That table as text."""
        frame = self.to_frame()
        columns = [["", *frame.index], *([name, *(f"{value:.3f}" for value in frame[name])] for name in frame)]
        title = f"Check of the fit, against {len(self.distances['draws']):,} sequences drawn from it"
        return with_notes([title, "", *aligned(columns)], self.notes if notes else ())

    __repr__ = summary


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def _indicators(x: np.ndarray, states: int) -> np.ndarray:
    return np.eye(states, dtype=np.float32)[x].reshape(len(x), -1)


def _moments(x: np.ndarray, weights: np.ndarray, states: int, triples: np.ndarray) -> list[np.ndarray]:
    """The frequencies, and the connected correlations of all pairs of columns and of these triples of indicators."""
    weights = (weights / weights.sum()).astype(np.float32)
    frequencies = np.concatenate([np.bincount(column, weights, states) for column in x.T]).astype(np.float32)
    pairs, third = np.zeros((len(frequencies),) * 2, np.float32), np.zeros(len(triples))
    for start in range(0, len(x), _CHUNK):
        centred = (_indicators(x[start : start + _CHUNK], states) - frequencies).T.copy()
        weighted = centred * weights[start : start + _CHUNK]
        pairs += weighted @ centred.T
        third += np.einsum("tn,tn,tn->t", weighted[triples[:, 0]], centred[triples[:, 1]], centred[triples[:, 2]])
    column = np.arange(len(frequencies)) // states
    return [frequencies, pairs[column[:, None] < column], third]


def _triples(x: np.ndarray, weights: np.ndarray, states: int) -> np.ndarray:
    """Three columns' letters in random natural sequences. Random letters would seldom occur together at all."""
    rng = np.random.default_rng(0)
    count = _TRIPLES * (x.shape[1] >= 3)
    columns = rng.random((count, x.shape[1])).argsort(axis=1)[:, :3].reshape(count, 3)
    return columns * states + x[rng.choice(len(x), count, p=weights / weights.sum())[:, None], columns]


def _distances(x: np.ndarray, family: np.ndarray, states: int) -> np.ndarray:
    """From each row to the nearest of the family, or to the nearest other if they are the family."""
    matches = np.zeros(len(x))
    for start in range(0, len(x), _CHUNK):
        own = _indicators(x[start : start + _CHUNK], states)
        for other in range(0, len(family), _CHUNK):
            alike = own @ _indicators(family[other : other + _CHUNK], states).T
            if x is family and start == other:
                np.fill_diagonal(alike, 0)
            matches[start : start + _CHUNK] = np.maximum(matches[start : start + _CHUNK], alike.max(axis=1))
    return read_only(1 - matches / x.shape[1])


def _pearson(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if first.size and np.ptp(first) and np.ptp(second) else np.nan


def check_family(
    x: np.ndarray, counts: np.ndarray, held_out: np.ndarray, draws: np.ndarray, states: int, notes: list[str]
) -> FamilyCheck:
    """From the records' states, their weights in the fit and out of it, and the draws."""
    if len(draws) < 2:
        raise InputError("A check needs two or more draws, and some thousands to be sharp.")
    sets = {"family": (x[counts > 0], counts[counts > 0]), "draws": (draws, np.ones(len(draws)))}
    if held_out.any():
        sets["held out"] = (x[held_out > 0], held_out[held_out > 0])
    triples = _triples(*sets["family"], states)
    each = {name: _moments(*own, states, triples) for name, own in sets.items()}
    by_order = {order: {name: own[k] for name, own in each.items()} for k, order in enumerate(ORDERS)}
    correlations = {
        order: {name: _pearson(own["family"], values) for name, values in own.items()}
        for order, own in by_order.items()
    }
    by_strength = np.argsort(-abs(by_order["two-point"]["family"]))
    weaker = by_strength[_SHOWN_PAIRS // 2 :]
    shown = np.append(by_strength[: _SHOWN_PAIRS // 2], weaker[:: max(2 * len(weaker) // _SHOWN_PAIRS, 1)])
    by_order["two-point"] = {name: values[shown] for name, values in by_order["two-point"].items()}
    distances = {name: _distances(own, sets["family"][0], states) for name, (own, _) in sets.items()}

    natural = "held out" if held_out.any() else "family"
    if correlations["two-point"]["draws"] < _POOR:
        notes.append(
            "The draws' pair statistics are unlike the family's. Fit by sml, and make some thousands of draws."
        )
    if _median(distances["draws"], sets["draws"][1]) < _median(distances[natural], sets[natural][1]) / 2:
        notes.append("The draws are far nearer the family than its own members are: the model copies it. Raise l2.")
    weights = {name: read_only(own) for name, (_, own) in sets.items()}
    return FamilyCheck(
        statistics=by_order, correlations=correlations, distances=distances, weights=weights, notes=tuple(notes)
    )
