"""A sandwich's small-sample reference, from how far each row or cluster moves the estimate.

A unit pulls the fit towards itself, which shrinks its own score, so the sandwich is too small by the units' leverages.
The jackknife has no such bias (MacKinnon and White's HC3). And an estimate that a few units push upwards, as the rows
with two rare answers do, has a long upper tail. So each tail has as many degrees of freedom as units push that way.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..data.bulk import BulkTable
from ..data.table import Table
from ..engine.objective import RowFunction
from ..engine.reduction import chunks
from ..engine.rows import Rows
from ..engine.sandwich import summed_curvatures, summed_scores
from ..estimators.row_function import Criterion
from .reference import Reference
from .survey import BLOCK, design_df, small_sample_factor, summing

_MOST_LEVERAGE = 0.99
# With these added, the t interval for the log of a small count is close to the exact Poisson one.
_SPARE_DF = 2


def jackknife_reference(
    m: RowFunction, theta: Any, rows: Rows, table: Table, inverse: np.ndarray, other_variance: Any, size: int
) -> Reference:
    """The reference of the estimates whose influence functions are the scores of m times `inverse` [P, P].

    `rows` are the table's merged ones, and `size` counts the free parameters. `other_variance` [P] is the part of each
    variance that comes from no unit, such as a penalty's. Call this in the fit's precision scope.
    """
    sums = np.zeros((4, len(inverse)))
    for part, links, copies in _units(rows, table):
        scores = summed_scores(m, theta, part, links)
        influences = scores @ inverse
        if isinstance(m, Criterion) and m.is_local:
            # The leverage is the unit's share of the curvature, in the direction in which it moves the estimate.
            whole = np.einsum("up,up->u", scores, influences)
            leverage = -summed_curvatures(m, theta, part, links, influences) / np.where(whole > 0, whole, np.inf)
        else:
            leverage = links.sum(axis=1) / table.n
        # Leaving a unit out moves the estimate by its influence over one less its leverage.
        gain = 1 / (1 - leverage.clip(0, _MOST_LEVERAGE)) ** 2
        squares = influences**2
        sums[:2] += np.array([copies, copies * gain]) @ squares
        fourth_powers = squares * squares
        upward = fourth_powers * (influences > 0)
        sums[2] += copies * gain**2 @ upward
        sums[3] += copies * gain**2 @ (fourth_powers - upward)
    if isinstance(table, BulkTable):
        sums = np.sum(table.team.gather(sums), axis=0)

    plain, jackknife = np.where(sums[0] > 0, sums[:2] + other_variance, 1)
    allowed_for = small_sample_factor(table, size) if table.dependence.small_sample else 1
    effective_units = jackknife**2 / sums[2:].clip(1e-12 * jackknife**2)
    df_above, df_below = np.minimum(effective_units + _SPARE_DF, design_df(table))
    return Reference(np.sqrt(jackknife / plain / allowed_for).clip(1), df_above, df_below, np.zeros(len(inverse)))


def _units(rows: Rows, table: Table) -> Iterator[tuple[Rows, Any, np.ndarray]]:
    """Blocks of independent units: some rows, the sparse matrix that sums them into units, and each unit's copies."""
    from scipy.sparse import diags_array

    design = table.dependence
    if design.clusters is None and not design.lags:
        for chunk in chunks(rows, BLOCK):
            # Rows that were merged stand for copies of equal weight, as many as Kish's effective number.
            present = chunk.weight2 > 0
            weight = np.divide(chunk.weight2, chunk.weight, out=np.zeros(len(present)), where=present)
            copies = np.divide(chunk.weight, weight, out=np.zeros(len(present)), where=present)
            yield chunk, diags_array(weight, format="csr"), copies
        return
    unit = design.clusters if design.clusters is not None else table.positions // (int(design.lags or 0) + 1)
    links = summing(table, unit, table.counts * table.weights, unit.max() + 1)
    host = rows.host()
    for start in range(0, links.shape[0], BLOCK):
        block = links[start : start + BLOCK]
        yield host, block, np.ones(block.shape[0])
