"""The check of a generative fit, which compares its draws with the natural sequences of the family."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...errors import InputError
from ...keywords import Keyword
from ...notes import Note, Remedy
from ...results.estimates import Result, aligned, read_only, with_notes
from ...runtime.memory import check_memory

if TYPE_CHECKING:
    import pandas as pd

ORDERS = ("one-point", "two-point", "three-point")

_TRIPLES = 10_000
_SHOWN_PAIRS = 20_000
_CHUNK = 1024  # sequences
_BYTES_PER_PAIR = 40  # for each entry of the matrix of all pairs of letters, with the fit's own arrays
_POOR_CORRELATION = 0.85  # between the two-point statistics of the draws and of the family


class WeightedSequences(NamedTuple):
    """Sequences as states `x` [N, L], with their `weights` [N]."""

    x: np.ndarray
    weights: np.ndarray


class FamilyCheck(Result):
    """A comparison of sets of sequences: the fitted `family`, the model's `draws`, and any that were `held out`.

    The orders of the statistics are `one-point`, `two-point` and `three-point`.

    Attributes:
        statistics: by order and then by set, the frequencies, the connected correlations of the 10,000 strongest pairs
            of letters and of 10,000 others, and the connected correlations of 10,000 triples from the family.
        correlations: by order and then by set, Pearson's r between the set's statistics and the family's. The
            two-point correlation covers all pairs.
        distances: by set, the share of columns in which each sequence differs from its nearest in the family. A member
            of the family is compared with the other members.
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
        frame["distance"] = [_median(values, self.weights[name]) for name, values in self.distances.items()]
        frame["copies"] = [
            np.average(values == 0, weights=self.weights[name]) for name, values in self.distances.items()
        ]
        return frame

    def in_words(self) -> str:
        """The draws' correlations with the family and their distance from it, in two sentences."""
        one, two, three, distance, _ = self.to_frame().loc["draws"]
        return (
            f"The draws' one-, two- and three-point statistics correlate {one:.3f}, {two:.3f} and {three:.3f} with the "
            f"family's. Their median distance from the nearest natural sequence is {distance:.0%} of the columns."
        )

    def summary(self, *, notes: bool = True) -> str:
        """The table of `to_frame` as text, followed by the notes."""
        frame = self.to_frame()
        columns = [["", *frame.index], *([name, *(f"{value:.3f}" for value in frame[name])] for name in frame)]
        title = f"Check of the fit, against {len(self.distances['draws']):,} sequences drawn from it"
        return with_notes([title, "", *aligned(columns)], self.notes if notes else ())

    __repr__ = summary


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def _indicators(x: np.ndarray, states: int) -> np.ndarray:
    """The one-hot encoding of sequences, [N, L·states]."""
    return np.eye(states, dtype=np.float32)[x].reshape(len(x), -1)


def _moments(sequences: WeightedSequences, states: int, triples: np.ndarray) -> list[np.ndarray]:
    """The frequencies, the connected correlations of all pairs of columns, and those of the `triples` of indicators."""
    x = sequences.x
    weights = (sequences.weights / sequences.weights.sum()).astype(np.float32)
    frequencies = np.concatenate([np.bincount(column, weights, states) for column in x.T]).astype(np.float32)
    second = np.zeros((len(frequencies), len(frequencies)), np.float32)
    third = np.zeros(len(triples))
    for start in range(0, len(x), _CHUNK):
        centred = (_indicators(x[start : start + _CHUNK], states) - frequencies).T.copy()
        weighted = centred * weights[start : start + _CHUNK]
        second += weighted @ centred.T
        third += np.einsum("tn,tn,tn->t", weighted[triples[:, 0]], centred[triples[:, 1]], centred[triples[:, 2]])
    column = np.arange(len(frequencies)) // states
    return [frequencies, second[column[:, None] < column], third]


def _random_triples(family: WeightedSequences, states: int) -> np.ndarray:
    """Triples of indicators [K, 3], each the letters of a random natural sequence in three random columns.

    Letters that were chosen at random would seldom occur together at all.
    """
    x, weights = family
    rng = np.random.default_rng(0)
    count = _TRIPLES if x.shape[1] >= 3 else 0
    columns = rng.random((count, x.shape[1])).argsort(axis=1)[:, :3].reshape(count, 3)
    rows = rng.choice(len(x), count, p=weights / weights.sum())
    return columns * states + x[rows[:, None], columns]


def _nearest_distances(x: np.ndarray, family: np.ndarray, states: int) -> np.ndarray:
    """Each sequence's Hamming distance per column from its nearest in the family. None is compared with itself."""
    most_matches = np.zeros(len(x))
    for start in range(0, len(x), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        indicators = _indicators(x[chunk], states)
        for other in range(0, len(family), _CHUNK):
            matches = indicators @ _indicators(family[other : other + _CHUNK], states).T
            if x is family and start == other:
                np.fill_diagonal(matches, 0)
            most_matches[chunk] = np.maximum(most_matches[chunk], matches.max(axis=1))
    return read_only(1 - most_matches / x.shape[1])


def _pearson(first: np.ndarray, second: np.ndarray) -> float:
    """The correlation of two vectors, or NaN if either is empty or constant."""
    return float(np.corrcoef(first, second)[0, 1]) if first.size and np.ptp(first) and np.ptp(second) else np.nan


def _shown_pairs(correlations: np.ndarray) -> np.ndarray:
    """The indices of the pairs that a check keeps: half are the strongest, and half are spread over the rest."""
    by_strength = np.argsort(-abs(correlations))
    weaker = by_strength[_SHOWN_PAIRS // 2 :]
    return np.append(by_strength[: _SHOWN_PAIRS // 2], weaker[:: max(2 * len(weaker) // _SHOWN_PAIRS, 1)])


def check_family(
    x: np.ndarray, counts: np.ndarray, held_out: np.ndarray, draws: np.ndarray, states: int, notes: list[str]
) -> FamilyCheck:
    """Compare the `draws` [M, L] with the natural sequences `x` [N, L].

    Args:
        counts: [N], each sequence's weight in the fit.
        held_out: [N], the weight of each sequence that was held out of the fit, and 0 for the others.
        notes: any warnings that arose in making the draws.
    """
    if len(draws) < 2:
        raise InputError("A check needs two or more draws, and some thousands to be sharp.")
    needed = _BYTES_PER_PAIR * (x.shape[1] * states) ** 2
    check_memory(needed, f"A check of {x.shape[1]:,} columns", "Use fewer columns.", on_device=0)
    family = WeightedSequences(x[counts > 0], counts[counts > 0])
    sets = {"family": family, "draws": WeightedSequences(draws, np.ones(len(draws)))}
    if held_out.any():
        sets["held out"] = WeightedSequences(x[held_out > 0], held_out[held_out > 0])
    triples = _random_triples(family, states)
    moments = {name: _moments(sequences, states, triples) for name, sequences in sets.items()}
    statistics = {}
    correlations = {}
    for k, order in enumerate(ORDERS):
        statistics[order] = {name: moments[name][k] for name in sets}
        correlations[order] = {name: _pearson(moments["family"][k], moments[name][k]) for name in sets}
    shown = _shown_pairs(statistics["two-point"]["family"])
    statistics["two-point"] = {name: values[shown] for name, values in statistics["two-point"].items()}
    distances = {name: _nearest_distances(sequences.x, family.x, states) for name, sequences in sets.items()}
    weights = {name: read_only(sequences.weights) for name, sequences in sets.items()}

    if correlations["two-point"]["draws"] < _POOR_CORRELATION:
        notes.append(
            "The draws' pair statistics are unlike the family's. Fit by sml, and make some thousands of draws."
        )
    natural = "held out" if held_out.any() else "family"
    if _median(distances["draws"], weights["draws"]) < _median(distances[natural], weights[natural]) / 2:
        finding = "The draws are far nearer the family than its own members are: the model copies it."
        notes.append(Note(finding, Remedy("Raise {}.", Keyword("l2"))))
    return FamilyCheck(
        statistics=statistics, correlations=correlations, distances=distances, weights=weights, notes=tuple(notes)
    )
