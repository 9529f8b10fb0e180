"""J for weighted, clustered, stratified and serially dependent rows, and notes on when there are too few of them.

A sampling unit is what was drawn independently: a cluster if there are clusters, and otherwise a row. Under every
design, J is Σ factor·SᵀS, where S is a sparse summing matrix times the rows' scores.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..data.dependence import Dependence, serial_note
from ..data.table import Table
from ..engine.objective import RowFunction
from ..engine.rows import Source
from ..engine.scores import host_meat
from ..errors import InputError, listing, plural
from ..keywords import Keyword
from ..notes import Note, Remedy, Topic

BLOCK = 2048  # the most sums of scores that are held at once
FEW_CLUSTERS = 30  # A fit warns of fewer clusters than this.
FEW_DF = 5  # A fit warns of fewer degrees of freedom than this, as when one cluster holds most of the rows.
_UNITS_PER_PARAMETER = 3  # with fewer sampling units, J is too noisy for joint tests
# In simulation a field's 95% interval covers under 92% when its answer's share times the effective number of clusters
# is under `_CLUSTERS_PER_ANSWER`, unless the answer is common or the clusters have only a few rows each.
_CLUSTERS_PER_ANSWER = 6
_COMMON_SHARE = 0.25
_SMALL_CLUSTER = 5


def table_meat(m: RowFunction, theta: Any, rows: Source, table: Table, free_count: int) -> np.ndarray:
    """The covariance of the summed score under the table's design, [P, P]. `rows` are the table's distinct rows."""
    meat = host_meat(m, theta, rows, None if table.dependence.independent else _design_terms(table))
    if table.dependence.small_sample:
        meat = meat * small_sample_factor(table, free_count)
    return meat


def small_sample_factor(table: Table, free_count: int) -> float:
    """G/(G−1)·(n−1)/(n−k), for G sampling units, n rows and k free parameters for each variable.

    With strata, `stratum_factors` takes the place of G/(G−1).
    """
    design = table.dependence
    n = table.n
    k = free_count / len(table.coding)
    if n <= max(k, 1):
        raise InputError(
            f"{Keyword('small_sample', True)} needs more rows than parameters per variable: {n:g} against {k:g}."
        )
    units = n if design.clusters is None else design.clusters.max() + 1
    return float((n - 1) / (n - k) * (units / (units - 1) if design.strata is None else 1))


def summing_matrix(table: Table, group_of_row: np.ndarray, weights: Any, groups: int) -> Any:
    """The sparse matrix [groups, distinct rows] that adds each row's score, times its weight, to its group's total."""
    from scipy.sparse import csr_array

    distinct, place_of_row = table.unique_rows
    return csr_array((weights, (group_of_row, place_of_row)), (groups, len(distinct)))


def stratum_factors(design: Dependence) -> tuple[np.ndarray, np.ndarray]:
    """Each stratum's n_h/(n_h − 1) and 1/(n_h − 1), where n_h counts its sampling units.

    The first multiplies its units' squared scores, and the second the square of their total, which is subtracted. The
    first matters in large samples too: without it, two clusters a stratum would give half of the true variance.
    With no strata, the factors are a single 1 and a single 0.
    """
    if design.sampled is None:
        return np.ones(1), np.zeros(1)
    centring = np.where(design.sampled >= 2, 1 / (design.sampled - 1).clip(1), 0)
    return 1 + centring, centring


def _design_terms(table: Table) -> Iterator[tuple[float, Any]]:
    """The factors and summing matrices of J for dependent rows, in blocks of at most `BLOCK` sums."""
    design = table.dependence
    if design.lags is not None:
        yield from _newey_west_terms(table, design.lags)
        return
    row_weight = table.counts * table.weights
    unit_of_row, stratum_of_unit, _ = design.units(table.counts)
    stratum_of_row = stratum_of_unit[unit_of_row]
    factor, centring = stratum_factors(design)
    if design.clusters is None:
        # Each copy of a row is a sampling unit, so equal rows add their squared weights.
        distinct, place_of_row = table.unique_rows
        squared_weights = factor[stratum_of_row] * row_weight * table.weights
        by_unit = summing_matrix(table, place_of_row, squared_weights, len(distinct)).sqrt()
    else:
        by_unit = summing_matrix(table, unit_of_row, np.sqrt(factor[stratum_of_row]) * row_weight, len(stratum_of_unit))
    terms = [(1.0, by_unit)]
    if centring.any():
        by_stratum = summing_matrix(table, stratum_of_row, np.sqrt(centring[stratum_of_row]) * row_weight, len(factor))
        terms.append((-1.0, by_stratum))
    for sign, matrix in terms:
        for start in range(0, matrix.shape[0], BLOCK):
            yield sign, matrix[start : start + BLOCK]


def _newey_west_terms(table: Table, lags: int) -> Iterator[tuple[float, Any]]:
    """Newey and West's estimator is the mean square of the scores' sums over all windows of `lags` + 1 steps.

    A dropped row keeps its place in time, with a score of zero.
    """
    from scipy.sparse import csr_array

    distinct, place_of_row = table.unique_rows
    times = table.positions
    for start in range(times[0], times[-1] + lags + 1, BLOCK):
        low, high = np.searchsorted(times, [start - lags, start + BLOCK])
        window_ends = start + np.arange(BLOCK)[:, None]
        window, row = np.nonzero((times[low:high] <= window_ends) & (times[low:high] >= window_ends - lags))
        summing = csr_array((table.weights[low + row], (window, place_of_row[low + row])), (BLOCK, len(distinct)))
        yield 1 / (lags + 1), summing


def independent_units(table: Table) -> tuple[float, str]:
    """About how many independent pieces of the table J is estimated from, and the noun for one of them."""
    design = table.dependence
    if design.lags:
        return 1.5 * table.n / (design.lags + 1), "independent stretch"  # the degrees of freedom of Bartlett's kernel
    if design.clusters is None:
        return table.effective_n, "row" if table.effective_n > 0.99 * table.n else "effective row"
    _, stratum_of_unit, copies = design.units(table.counts)
    if design.strata is None:
        return len(stratum_of_unit), "cluster"
    return float((np.bincount(stratum_of_unit, copies) - 1).clip(1).sum()), "free cluster"


def design_df(table: Table) -> float:
    """The degrees of freedom that the design leaves for a variance, by Satterthwaite's rule, and at least 1.

    For clusters of equal size, this is their number less that of the strata. Unequal sizes or weights lower it.
    """
    design = table.dependence
    if design.lags:
        return max(independent_units(table)[0], 1)
    if design.clusters is None:
        return max(table.effective_n - 1, 1)
    cluster_of_row, stratum_of_cluster, _ = design.units(table.counts)
    shares = np.bincount(cluster_of_row, table.counts * table.weights) / table.n
    if design.strata is None:
        factor: Any = len(shares) / max(len(shares) - 1, 1)
    else:
        factor = stratum_factors(design)[0][stratum_of_cluster]
    return max(1 / float(np.sum(factor * shares**2)), 1)


def sample_notes(table: Table, free_count: int) -> tuple[list[str], list[str]]:
    """Notes on whether the table is large enough for its errors: those that deserve a warning, and milder ones."""
    design = table.dependence
    count, noun = independent_units(table)
    counted = plural(round(count), noun).replace("stretchs", "stretches")
    notes = []
    if design.clusters is None and design.lags is None:
        notes = serial_note(table.x, table.counts, list(table.coding))
    if count < FEW_CLUSTERS and (design.clusters is not None or design.lags):
        few_clusters = Note(_FEW_CLUSTERS.format(counted, FEW_CLUSTERS), topic=Topic.FEW_CLUSTERS)
        return [few_clusters, *_rare_answer_warnings(table)], notes
    if design.clusters is not None and design_df(table) < FEW_DF:
        largest = np.bincount(design.clusters, table.counts * table.weights).max() / table.n
        return [Note(_UNEVEN_CLUSTERS.format(largest, design_df(table)), _EVEN_OUT, Topic.FEW_CLUSTERS)], notes
    if count < _UNITS_PER_PARAMETER * free_count and table.observation_weight >= 1:
        notes.append(Note(_FEW_DATA.format(counted, plural(free_count, "parameter")), topic=Topic.FEW_DATA))
    return _rare_answer_warnings(table), notes


def _rare_answer_warnings(table: Table) -> list[str]:
    """A warning if some answer is so rare that the few clusters in which it is common could all have been missed.

    Such a table looks like one whose clusters are alike, so no reference distribution can allow for it.
    """
    if table.dependence.clusters is None:
        return []
    effective_clusters = design_df(table)
    if table.counts.sum() < _SMALL_CLUSTER * effective_clusters:
        return []
    least_share = min(_CLUSTERS_PER_ANSWER / effective_clusters, _COMMON_SHARE)
    row_weight = table.counts * table.weights
    rare_columns = []
    for name, states in zip(table.coding, table.x.T, strict=True):
        totals = np.bincount(states[states >= 0], row_weight[states >= 0])
        if ((totals > 0) & (totals < least_share * totals.sum())).any():
            rare_columns.append(repr(name))
    if not rare_columns:
        return []
    finding = _RARE_ANSWERS.format(least_share, listing(rare_columns), effective_clusters)
    return [Note(finding, topic=Topic.RARE_ANSWERS_IN_CLUSTERS)]


_FEW_CLUSTERS = (
    "Few clusters: the errors rest on only {}. With under {}, they are noisy and tend to be too small. Report "
    "the p-values and intervals, which allow for that, and not the estimate ± 2 errors."
)
_RARE_ANSWERS = (
    "Few clusters for answers as rare as these: under {:.1%} in {}, with about {:.0f} clusters in effect. If "
    "such an answer is common in just a few clusters, the sample may have none of them, and its field's interval is "
    "then too short. Report the edges and not those fields, or merge the answer with another."
)
_UNEVEN_CLUSTERS = (
    "Few clusters in effect: the largest holds {:.0%} of the table, which leaves {:.1f} degrees of freedom. "
    "The errors are far too small, and the intervals that allow for that are wide."
)
_EVEN_OUT = Remedy(
    "Fit the largest clusters apart, or use {} to give every cluster the same total weight.", Keyword("weights")
)
_FEW_DATA = (
    "Few data for this model: {} for {}. The errors may be too small. The p-values and intervals allow for "
    "that, but joint tests have little power. A sparser model would have more."
)
