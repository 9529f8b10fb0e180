"""The check of a fitted HMM: each step's symbol against what the fit predicts from the steps before it.

Those differences have mean zero however the earlier symbols decide where a sequence ends, and their variances add.
Steps that are missing before the end are first drawn from the fit, given all observed ones.
"""

from itertools import pairwise

import numpy as np

from ..errors import InputError, listing
from ..latent.imputation import completed_sequences
from ..latent.likelihoods import sequence_lengths
from ..latent.recipe import LatentRecipe
from ..sampling.query import check_counts
from .fit_check import MISFIT, MOST_STATES, FitCheck

_RUNS = (1, 2, 3, 5, 9, 17)  # the least length in each band
_COMPLETED_STEPS = 4e6  # in all copies of the table
_BLOCK = 2**15  # steps


class _SequenceCheck(FitCheck):
    @property
    def _compared_with(self) -> str:
        return "its predictions of each next step"


def check_sequences(recipe: LatentRecipe, draws: int | None, rng: np.random.Generator, notes: list[str]) -> FitCheck:
    """A table with gaps is completed 20 to 200 times, so as to give about `draws` sequences."""
    table = recipe.table.expanded("check_fit")
    symbols = table.coding["symbol"]
    if len(symbols) ** 2 > 10 * MOST_STATES:
        raise InputError(f"The check would pair {len(symbols):,} symbols, and the limit is 141.")
    check_counts(draws=1 if draws is None else draws)
    tables = recipe.em.likelihood.layout.tables(recipe.theta)
    is_inside = np.arange(table.x.shape[1]) < sequence_lengths(table.x)[:, None]
    observed_share = np.mean(table.x[is_inside] >= 0)
    wanted = _COMPLETED_STEPS / table.x.size if draws is None else draws / len(table.x)
    copies = 1 if observed_share == 1 else int(np.clip(wanted, 20, 200))
    at_once = int(np.clip(_COMPLETED_STEPS / table.x.size, 1, copies))

    tallies: list[np.ndarray] = []
    while len(tallies) < copies:
        completed, predicted = completed_sequences(tables, np.tile(table.x, (at_once, 1)), rng)
        for x, states in zip(np.split(completed, at_once), np.split(predicted, at_once), strict=True):
            tallies.append(_tally(x, states, tables["x1"], is_inside, table.weights))
    observed, expected, variance = np.mean(tallies, axis=0)
    # Averaging the copies takes away the part of the variance that the drawn steps bring.
    between_copies = np.var([tally[0] - tally[1] for tally in tallies], axis=0)
    variance = np.maximum(variance - between_copies, observed_share * variance) + between_copies / len(tallies)

    kinds = np.repeat(["mean", "pair", "run"], [len(symbols), len(symbols) ** 2, len(_RUNS)])
    total_of = {kind: max(observed[kinds == kind].sum(), 1) for kind in ("mean", "pair", "run")}
    totals = np.array([total_of[kind] for kind in kinds])
    ends = [f"–{after - 1}" * (after - 1 > least) for least, after in pairwise(_RUNS)]
    runs = [f"run of {least}{end}" for least, end in zip(_RUNS, [*ends, " or more"], strict=True)]
    figures = {
        "names": (*map(str, symbols), *(f"{a}→{b}" for a in symbols for b in symbols), *runs),
        "kinds": kinds,
        "observed": observed / totals,
        "simulated": expected / totals,
        "se": np.sqrt(variance + 1) / totals,  # one event's worth keeps what is never expected from having no error
        "draws": len(tallies) * len(table.x),
    }
    off = np.array(figures["names"])[abs(FitCheck(**figures).z) > MISFIT]
    faults = (_SEQUENCES.format(listing(off, _SHOWN), MISFIT),) if off.size else ()
    return _SequenceCheck(**figures, notes=(*faults, *notes), faults=faults)


def _tally(
    x: np.ndarray, predicted: np.ndarray, emission: np.ndarray, is_inside: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The observed count, its expectation and its variance, for each symbol, consecutive pair and band of run lengths.

    `predicted` [N, T, k] are the hidden states' chances before each step. A run counts when another symbol ends it.
    """
    symbols = emission.shape[1]
    sequence, position = np.nonzero(is_inside)
    steps = x[is_inside].astype(int)
    previous = np.where(position > 0, np.roll(steps, 1), symbols)  # a first step follows a symbol of its own
    places = np.arange(len(steps))
    run_length = places - np.maximum.accumulate(np.where(steps != previous, places, 0)) + 1
    band = np.searchsorted(_RUNS, np.roll(run_length, 1), "right") - 1

    pairs = np.zeros((3, (symbols + 1) * symbols))
    runs = np.zeros((3, len(_RUNS)))
    for start in range(0, len(steps), _BLOCK):
        part = slice(start, start + _BLOCK)
        weight = weights[sequence[part], None]
        happened = steps[part, None] == np.arange(symbols)
        chances = predicted[sequence[part], position[part]] @ emission
        cells = previous[part, None] * symbols + np.arange(symbols)
        pairs += _sums(cells, weight, happened, chances, pairs.shape[1])

        later = np.flatnonzero(position[part] > 0)
        repeated = later, previous[part][later]
        runs += _sums(band[part][later], weight[later, 0], ~happened[repeated], 1 - chances[repeated], len(_RUNS))
    return np.hstack([pairs.reshape(3, -1, symbols).sum(axis=1), pairs[:, : symbols**2], runs])


def _sums(cells: np.ndarray, weight: np.ndarray, happened: np.ndarray, chances: np.ndarray, size: int) -> np.ndarray:
    """For each of `size` cells, the weighted count of its events, that count's expectation, and its variance."""
    terms = (weight * happened, weight * chances, weight**2 * chances * (1 - chances))
    return np.array([np.bincount(cells.ravel(), term.ravel(), size) for term in terms])


_SHOWN = 5
_SEQUENCES = (
    "The fit's predictions are unlike the table's sequences: {} are off by over {} errors. More states may fit better. "
    "But in any HMM the chance of leaving a state does not depend on the time spent in it, or on the date."
)
