"""Ways to resample a table. Each gives new counts for its rows, so that weights, clusters and y follow the rows.

A sampling unit is a cluster if the table has clusters, and otherwise one observation.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..data.table import Table
from ..errors import InputError, plural
from ..keywords import Keyword
from .survey import summing_matrix

# Draws one resample, as a count for each row of the table.
Draw = Callable[[np.random.Generator], np.ndarray]

_MOST_DROPPABLE = 10**9  # the limit of NumPy's hypergeometric sampler


class _SamplingUnits(NamedTuple):
    """A table's sampling units. The observations of one counted row are listed once, with their number of `copies`."""

    of_row: np.ndarray  # the unit that each row belongs to
    stratum: np.ndarray  # of each unit
    copies: np.ndarray  # of each unit
    row_counts: np.ndarray  # each row's count when its unit is drawn once


def _sampling_units(table: Table, purpose: str) -> _SamplingUnits:
    is_clustered = table.dependence.clusters is not None
    of_row, stratum, copies = table.dependence.units(table.counts if is_clustered else table.whole_counts(purpose))
    row_counts = table.counts if is_clustered else np.ones(len(of_row))
    return _SamplingUnits(of_row, stratum, copies.astype(np.int64), row_counts)


def unit_name(table: Table) -> str:
    """What a bootstrap of this table draws, in the plural, such as `rows` or `clusters within strata`."""
    design = table.dependence
    name = "rows" if design.clusters is None else "clusters"
    if design.lags:
        name = f"blocks of {design.lags + 1} rows"
    return name if design.strata is None else f"{name} within strata"


def with_replacement(table: Table) -> Draw:
    """The bootstrap's draw of rows or clusters, or of circular blocks of rows if those are in time order.

    From a stratum of n units it draws n − 1, and weights them up by n/(n − 1) (Rao and Wu).
    """
    design = table.dependence
    if design.lags:
        return _circular_blocks(len(table.x), design.lags + 1)
    units = _sampling_units(table, "A bootstrap")
    by_stratum = np.split(np.argsort(units.stratum, kind="stable"), np.cumsum(np.bincount(units.stratum))[:-1])
    stratum_sizes = [units.copies.sum()] if design.sampled is None else design.sampled.round().astype(np.int64)

    def draw(rng: np.random.Generator) -> np.ndarray:
        times_drawn = np.zeros(len(units.stratum))
        for members, size in zip(by_stratum, stratum_sizes, strict=True):
            draws = size if design.strata is None else size - 1
            if not draws:  # A stratum's only unit counts twice or not at all, which gives the sandwich's variance.
                times_drawn[members] = 2 * rng.integers(2)
                continue
            copies = units.copies[members]
            if size > copies.sum():  # Units that have no row in the table are drawn too, as one last category.
                copies = np.append(copies, size - copies.sum())
            times_drawn[members] = rng.multinomial(draws, copies / size)[: len(members)] * (size / draws)
        return times_drawn[units.of_row] * units.row_counts

    return draw


def _circular_blocks(n: int, length: int) -> Draw:
    def draw(rng: np.random.Generator) -> np.ndarray:
        firsts = rng.integers(n, size=(math.ceil(n / length), 1))
        rows = (firsts + np.arange(length)).ravel()[:n] % n
        return np.bincount(rows, minlength=n)

    return draw


def without(table: Table, fraction: float) -> Draw:
    """The draw that drops this fraction of the rows or clusters, or one stretch of rows that are in time order."""
    n = len(table.x)
    if table.dependence.lags:
        is_kept = np.arange(n) < max(round(n * (1 - fraction)), 2)
        return lambda rng: np.roll(is_kept, rng.integers(n)).astype(float)
    units = _sampling_units(table, "Case-dropping")
    if units.copies.sum() >= _MOST_DROPPABLE:
        raise InputError("Case-dropping takes at most a billion counted rows.")
    kept = max(round(units.copies.sum() * (1 - fraction)), 2)

    def draw(rng: np.random.Generator) -> np.ndarray:
        has_copies = units.copies.max() != 1
        times_kept = rng.multivariate_hypergeometric(units.copies, kept, method="marginals" if has_copies else "count")
        return times_kept[units.of_row] * units.row_counts

    return draw


def merged_weights(table: Table, counts: np.ndarray) -> np.ndarray:
    """Each distinct row's weight under new counts, with the sampling weights rescaled to mean 1."""
    weights = np.bincount(table.unique_rows[1], counts * table.weights)
    return weights * (counts.sum() / weights.sum())


def fold_weights(table: Table, folds: int, rng: np.random.Generator) -> np.ndarray:
    """The part of each distinct row's weight that each fold of a cross-validation holds, [folds, rows]."""
    design = table.dependence
    unit_of_row, stratum, _ = design.units(table.counts)
    # The copies of a counted row are separate observations, which may fall in different folds.
    has_copies = table.counts.max() > 1 and not (table.counts % 1).any()
    splits_rows = has_copies and design.clusters is None and design.lags is None
    available = table.n if splits_rows else len(stratum)
    if available < folds:
        noun = "row" if design.clusters is None else "cluster"
        keyword = Keyword("folds", function="Lasso")
        raise InputError(f"There are {folds} folds, but only {plural(available, noun)}. Lower {keyword}.")
    if splits_rows:
        fold_counts = rng.multinomial(table.counts.astype(np.int64), np.full(folds, 1 / folds)).T
        held = np.array([np.bincount(table.unique_rows[1], counts * table.weights) for counts in fold_counts])
        return held[held.any(axis=1)]
    if design.lags is not None:
        fold = np.arange(len(table.x)) * folds // len(table.x)
    else:  # The units are shuffled within their strata, and then given to the folds in turn.
        rank = np.argsort(np.lexsort([rng.random(len(stratum)), stratum]))
        fold = (rank % folds)[unit_of_row]
    return summing_matrix(table, fold, table.counts * table.weights, folds).toarray()
