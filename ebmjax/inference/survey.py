"""J for weighted, clustered, stratified and serially dependent rows, and notes on when there are too few of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..data.dependence import Dependence, serial_note
from ..data.table import Table
from ..engine.objective import RowFunction
from ..engine.rows import Source
from ..engine.scores import host_meat
from ..errors import InputError, listing, plural
from ..notes import Note, Topic

BLOCK = 2048  # sums of scores held at once
FEW_CLUSTERS = 30
FEW_DF = 5
_UNITS_PER_PARAMETER = 3
# In simulation a field's 95% interval covers under 92% when its answer's share times the effective number of clusters
# is under this, unless the answer is common or the clusters have only a few rows each.
_CLUSTERS_PER_ANSWER = 6
_COMMON_SHARE = 0.25
_SMALL_CLUSTER = 5


def table_meat(m: RowFunction, theta: Any, rows: Source, table: Table, size: int) -> np.ndarray:
    """The variance of the summed score. `rows` are the table's merged ones, and `size` counts the free parameters."""
    meat = host_meat(m, theta, rows, None if table.dependence.independent else _links(table))
    if table.dependence.small_sample:
        meat = meat * small_sample_factor(table, size)
    return meat


def small_sample_factor(table: Table, size: int) -> float:
    """G/(G−1)·(n−1)/(n−k) for G clusters or rows, and k parameters a variable. Strata already have the first part."""
    n, k, design = table.n, size / len(table.coding), table.dependence
    if n <= max(k, 1):
        raise InputError(f"small_sample needs more rows than parameters per variable: {n:g} against {k:g}.")
    units = n if design.clusters is None else design.clusters.max() + 1
    return float((n - 1) / (n - k) * (units / (units - 1) if design.strata is None else 1))


def summing_matrix(table: Table, unit: np.ndarray, values: Any, count: int) -> Any:
    """The sparse matrix [count, distinct rows] that adds each row's score, times its value, to its unit's."""
    from scipy.sparse import csr_array

    first, kind = table.unique_rows
    return csr_array((values, (unit, kind)), (count, len(first)))


def stratum_factors(design: Dependence) -> tuple[np.ndarray, np.ndarray]:
    """Each stratum's n_h/(n_h − 1) and 1/(n_h − 1): its factor on its units' squares, and on that of their total.

    The first is no small-sample nicety. With two clusters a stratum, the variance would be half of the true one.
    Without strata there is one factor of each kind, and it changes nothing.
    """
    if design.sampled is None:
        return np.ones(1), np.zeros(1)
    centring = np.where(design.sampled >= 2, 1 / (design.sampled - 1).clip(1), 0)
    return 1 + centring, centring


def _links(table: Table) -> Iterator[tuple[float, Any]]:
    design, amount = table.dependence, table.counts * table.weights
    if design.lags is not None:
        yield from _windows(table, design.lags)
        return
    unit, stratum, _ = design.units(table.counts)
    factor, centring = stratum_factors(design)
    own = stratum[unit]
    if design.clusters is None:
        kind = table.unique_rows[1]
        squares = summing_matrix(table, kind, factor[own] * amount * table.weights, kind.max() + 1).sqrt()
    else:
        squares = summing_matrix(table, unit, np.sqrt(factor[own]) * amount, len(stratum))
    totals = summing_matrix(table, own, np.sqrt(centring[own]) * amount, len(factor))
    for sign, matrix in [(1.0, squares), (-1.0, totals)][: 1 + bool(centring.any())]:
        yield from ((sign, matrix[start : start + BLOCK]) for start in range(0, matrix.shape[0], BLOCK))


def _windows(table: Table, lags: int) -> Iterator[tuple[float, Any]]:
    """Newey and West's estimator is the mean square of the sums over all windows of `lags` + 1 steps.

    A dropped row keeps its place in time, with a score of zero.
    """
    from scipy.sparse import csr_array

    (first, kind), times = table.unique_rows, table.positions
    for start in range(times[0], times[-1] + lags + 1, BLOCK):
        low, high = np.searchsorted(times, [start - lags, start + BLOCK])
        ends = start + np.arange(BLOCK)[:, None]
        window, row = np.nonzero((times[low:high] <= ends) & (times[low:high] >= ends - lags))
        yield 1 / (lags + 1), csr_array((table.weights[low + row], (window, kind[low + row])), (BLOCK, len(first)))


def independent_units(table: Table) -> tuple[float, str]:
    """About how many independent pieces J is estimated from, and what they are."""
    design = table.dependence
    if design.lags:
        return 1.5 * table.n / (design.lags + 1), "independent stretch"  # Bartlett's degrees of freedom
    if design.clusters is None:
        return table.effective_n, "row" if table.effective_n > 0.99 * table.n else "effective row"
    _, stratum, amount = design.units(table.counts)
    if design.strata is None:
        return len(stratum), "cluster"
    return float((np.bincount(stratum, amount) - 1).clip(1).sum()), "free cluster"


def design_df(table: Table) -> float:
    """The degrees of freedom that the design leaves for a variance, by Satterthwaite's rule, and at least 1.

    For clusters of equal size this is their number less that of the strata. Unequal sizes or weights lower it.
    """
    design = table.dependence
    if design.lags:
        return max(independent_units(table)[0], 1)
    if design.clusters is None:
        return max(table.effective_n - 1, 1)
    unit, stratum, _ = design.units(table.counts)
    shares = np.bincount(unit, table.counts * table.weights) / table.n
    factor = len(shares) / max(len(shares) - 1, 1) if design.strata is None else stratum_factors(design)[0][stratum]
    return max(1 / float(np.sum(factor * shares**2)), 1)


def sample_notes(table: Table, size: int) -> tuple[list[str], list[str]]:
    """Doubts about the errors of `size` free parameters, which deserve a warning, and milder notes."""
    design, (count, unit) = table.dependence, independent_units(table)
    units = plural(round(count), unit).replace("stretchs", "stretches")
    modelled = design.clusters is not None or design.lags is not None
    notes = [] if modelled else serial_note(table.x, table.counts, list(table.coding))
    if count < FEW_CLUSTERS and (design.clusters is not None or design.lags):
        return [
            Note(_FEW_UNITS.format(units, FEW_CLUSTERS), topic=Topic.FEW_CLUSTERS),
            *_rare_answer_doubts(table),
        ], notes
    if design.clusters is not None and design_df(table) < FEW_DF:
        largest = np.bincount(design.clusters, table.counts * table.weights).max() / table.n
        return [Note(_UNEVEN_UNITS.format(largest, design_df(table)), topic=Topic.FEW_CLUSTERS)], notes
    if count < _UNITS_PER_PARAMETER * size and table.observation_weight >= 1:
        notes.append(Note(_FEW_FOR_SIZE.format(units, plural(size, "parameter")), topic=Topic.FEW_DATA))
    return _rare_answer_doubts(table), notes


def _rare_answer_doubts(table: Table) -> list[str]:
    """A warning if some answer is so rare that the few clusters in which it is common could all have been missed.

    Such a table looks like one whose clusters are alike, so no reference distribution can allow for it.
    """
    if table.dependence.clusters is None:
        return []
    effective_clusters = design_df(table)
    if table.counts.sum() < _SMALL_CLUSTER * effective_clusters:
        return []
    least_share = min(_CLUSTERS_PER_ANSWER / effective_clusters, _COMMON_SHARE)
    weight, rare = table.counts * table.weights, []
    for name, states in zip(table.coding, table.x.T, strict=True):
        amounts = np.bincount(states[states >= 0], weight[states >= 0])
        if ((amounts > 0) & (amounts < least_share * amounts.sum())).any():
            rare.append(repr(name))
    if not rare:
        return []
    return [
        Note(_RARE_ANSWERS.format(least_share, listing(rare), effective_clusters), topic=Topic.RARE_ANSWERS_IN_CLUSTERS)
    ]


_FEW_UNITS = (
    "Few clusters: the errors rest on only {}. With under {}, they are noisy and tend to be too small. Report "
    "the p-values and intervals, which allow for that, and not the estimate ± 2 errors."
)
_RARE_ANSWERS = (
    "Few clusters for answers as rare as these: under {:.1%} in {}, with about {:.0f} clusters in effect. If "
    "such an answer is common in just a few clusters, the sample may have none of them, and its field's interval is "
    "then too short. Report the edges and not those fields, or merge the answer with another."
)
_UNEVEN_UNITS = (
    "Few clusters in effect: the largest holds {:.0%} of the table, which leaves {:.1f} degrees of freedom. "
    "The errors are far too small, and the intervals that allow for that are wide. Fit the largest clusters apart, or "
    "give each cluster's rows equal weight in all (--weights, or weights=)."
)
_FEW_FOR_SIZE = (
    "Few data for this model: {} for {}. The errors may be too small. The p-values and intervals allow for "
    "that, but joint tests have little power. A sparser model would have more."
)
