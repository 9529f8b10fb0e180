"""The check of a fitted HMM: each step's symbol against what the fit predicts from the steps before it.

Those differences have mean zero however the earlier symbols decide where a sequence ends, and their variances add.
Steps that are missing before the end are first drawn from the fit, given all the observed steps.
"""

import math
from itertools import pairwise

import numpy as np

from ...errors import InputError, listing
from ...latent.em.likelihoods import sequence_lengths
from ...latent.inference.recipe import LatentRecipe
from ...latent.results.imputation import completed_sequences
from ...sampling.query import check_counts
from .frequencies import MOST_STATES
from .result import MISFIT_Z, FitCheck

_RUN_BANDS = (1, 2, 3, 5, 9, 17)  # the least length of a run in each band
_MOST_SYMBOLS = math.isqrt(10 * MOST_STATES)
_COMPLETED_STEPS = 4e6  # about how many steps are completed at a time, over all copies of the table
_CHUNK_STEPS = 2**15  # the steps whose predictions are held in memory at a time
_SHOWN_MISFITS = 5


class _SequenceCheck(FitCheck):
    @property
    def compared_with(self) -> str:
        return "its predictions of each next step"


def check_hmm(recipe: LatentRecipe, draws: int | None, rng: np.random.Generator, caveats: list[str]) -> FitCheck:
    """Check an HMM against its table. The `caveats` join the result's notes.

    A table with missing steps is completed 20 to 200 times, so as to give about `draws` sequences.
    """
    table = recipe.table.expanded("check_fit")
    symbols = table.coding["symbol"]
    if len(symbols) > _MOST_SYMBOLS:
        raise InputError(f"The check would pair {len(symbols):,} symbols, and the limit is {_MOST_SYMBOLS}.")
    if draws is not None:
        check_counts(draws=draws)
    probabilities = recipe.em.likelihood.layout.tables(recipe.theta)
    is_before_end = np.arange(table.x.shape[1]) < sequence_lengths(table.x)[:, None]
    observed_share = np.mean(table.x[is_before_end] >= 0)
    wanted_copies = _COMPLETED_STEPS / table.x.size if draws is None else draws / len(table.x)
    copies = 1 if observed_share == 1 else int(np.clip(wanted_copies, 20, 200))
    copies_at_once = int(np.clip(_COMPLETED_STEPS / table.x.size, 1, copies))

    tallies: list[np.ndarray] = []
    while len(tallies) < copies:
        completed, predicted = completed_sequences(probabilities, np.tile(table.x, (copies_at_once, 1)), rng)
        for x, states in zip(np.split(completed, copies_at_once), np.split(predicted, copies_at_once), strict=True):
            tallies.append(_tally(x, states, probabilities["x1"], is_before_end, table.weights))
    observed, expected, variance = np.mean(tallies, axis=0)
    # Averaging the copies takes away the part of the variance that the drawn steps bring.
    between_copies = np.var([tally[0] - tally[1] for tally in tallies], axis=0)
    variance = np.maximum(variance - between_copies, observed_share * variance) + between_copies / len(tallies)

    names = (*map(str, symbols), *(f"{a}→{b}" for a in symbols for b in symbols), *_run_names())
    kinds = np.repeat(["mean", "pair", "run"], [len(symbols), len(symbols) ** 2, len(_RUN_BANDS)])
    total_of = {kind: max(observed[kinds == kind].sum(), 1) for kind in ("mean", "pair", "run")}
    totals = np.array([total_of[kind] for kind in kinds])
    figures = {
        "names": names,
        "kinds": kinds,
        "observed": observed / totals,
        "simulated": expected / totals,
        "se": np.sqrt(variance + 1) / totals,  # adding one event gives an error to what is never expected
        "draws": len(tallies) * len(table.x),
    }
    faults = _faults(FitCheck(**figures))
    return _SequenceCheck(**figures, notes=(*faults, *caveats), faults=faults)


def _run_names() -> list[str]:
    lengths = [f"{least}–{after - 1}" if after - 1 > least else str(least) for least, after in pairwise(_RUN_BANDS)]
    return [f"run of {length}" for length in [*lengths, f"{_RUN_BANDS[-1]} or more"]]


def _faults(check: FitCheck) -> tuple[str, ...]:
    """A note on the frequencies that the HMM does not predict, if there are any."""
    misfits = np.array(check.names)[abs(check.z) > MISFIT_Z]
    if not misfits.size:
        return ()
    return (
        f"The fit's predictions are unlike the table's sequences: {listing(misfits, _SHOWN_MISFITS)} are off by over "
        f"{MISFIT_Z} errors. More states may fit better. But in any HMM the chance of leaving a state does not depend "
        "on the time spent in it, or on the date.",
    )


def _tally(
    x: np.ndarray, predicted: np.ndarray, emission: np.ndarray, is_before_end: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The observed count, its expectation and its variance, for each symbol, consecutive pair and band of run lengths.

    `predicted` [N, T, k] are the hidden states' probabilities before each step. A run is counted when another symbol
    ends it.
    """
    symbols = emission.shape[1]
    sequence, position = np.nonzero(is_before_end)
    steps = x[is_before_end].astype(int)
    previous = np.where(position > 0, np.roll(steps, 1), symbols)  # a first step follows an extra, start symbol
    places = np.arange(len(steps))
    run_length = places - np.maximum.accumulate(np.where(steps != previous, places, 0)) + 1
    band = np.searchsorted(_RUN_BANDS, np.roll(run_length, 1), "right") - 1

    pairs = np.zeros((3, (symbols + 1) * symbols))
    runs = np.zeros((3, len(_RUN_BANDS)))
    for start in range(0, len(steps), _CHUNK_STEPS):
        chunk = slice(start, start + _CHUNK_STEPS)
        weight = weights[sequence[chunk], None]
        happened = steps[chunk, None] == np.arange(symbols)
        chances = predicted[sequence[chunk], position[chunk]] @ emission
        cells = previous[chunk, None] * symbols + np.arange(symbols)
        pairs += _sums(cells, weight, happened, chances, pairs.shape[1])

        later = np.flatnonzero(position[chunk] > 0)
        repeat = (later, previous[chunk][later])  # indexes the event that a step repeats the symbol before it
        runs += _sums(band[chunk][later], weight[later, 0], ~happened[repeat], 1 - chances[repeat], len(_RUN_BANDS))
    return np.hstack([pairs.reshape(3, -1, symbols).sum(axis=1), pairs[:, : symbols**2], runs])


def _sums(cells: np.ndarray, weight: np.ndarray, happened: np.ndarray, chances: np.ndarray, size: int) -> np.ndarray:
    """For each of `size` cells, the weighted count of its events, that count's expectation, and its variance."""
    terms = (weight * happened, weight * chances, weight**2 * chances * (1 - chances))
    return np.array([np.bincount(cells.ravel(), term.ravel(), size) for term in terms])
