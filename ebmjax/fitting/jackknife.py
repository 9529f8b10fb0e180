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
from ..engine.sandwich import summed_products, summed_scores
from ..estimators.row_function import Criterion
from .reference import Reference
from .survey import BLOCK, design_df, small_sample_factor, summing

_MOST_LEVERAGE = 0.99
# With these added, the t interval for the log of a small count is close to the exact Poisson one.
_SPARE_DF = 2
_SINGLE_PRECISION = 1000  # parameters, from which the products with H⁻¹ take most of the time


def jackknife_reference(
    m: RowFunction, theta: Any, rows: Rows, table: Table, inverse: np.ndarray, other_variance: Any, size: int
) -> Reference:
    """The reference of the estimates whose influence functions are the scores of m times `inverse` [P, P].

    `rows` are the table's merged ones, and `size` counts the free parameters. `other_variance` [P] is the part of each
    variance that comes from no unit, such as a penalty's. Call this in the fit's precision scope.
    """
    if len(inverse) >= _SINGLE_PRECISION:
        inverse = inverse.astype(np.float32)
    sums = np.zeros((4, len(inverse)))
    for part, links, copies in _units(rows, table):
        scores = summed_scores(m, theta, part, links)
        influences = _times(scores, inverse)
        if isinstance(m, Criterion) and m.is_local:
            pulls = -summed_products(m, theta, part, links, influences)
            moves = _moves(scores, influences, pulls, None if table.dependence.clusters is None else inverse)
        else:
            moves = influences / (1 - (links.sum(axis=1) / table.n).clip(max=_MOST_LEVERAGE))[:, None]
        sums[0] += np.einsum("u,up,up->p", copies, influences, influences)
        for k, one_way in enumerate([moves.clip(min=0), moves.clip(max=0)]):
            one_way *= one_way
            sums[1] += copies @ one_way
            sums[2 + k] += np.einsum("u,up,up->p", copies, one_way, one_way)
    if isinstance(table, BulkTable):
        sums = np.sum(table.team.gather(sums), axis=0)

    plain, jackknife = np.where(sums[0] > 0, sums[:2] + other_variance, 1)
    allowed_for = small_sample_factor(table, size) if table.dependence.small_sample else 1
    effective_units = jackknife**2 / sums[2:].clip(1e-12 * jackknife**2)
    df_above, df_below = np.minimum(effective_units + _SPARE_DF, design_df(table))
    return Reference(np.sqrt(jackknife / plain / allowed_for).clip(1), df_above, df_below, np.zeros(len(inverse)))


def _times(vectors: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    return np.asarray(vectors.astype(inverse.dtype, copy=False) @ inverse, float)


def _moves(scores: np.ndarray, influences: np.ndarray, pulls: np.ndarray, inverse: np.ndarray | None) -> np.ndarray:
    """How far leaving out each unit would move the estimate: (H − H_u)⁻¹·score, as a series in H⁻¹H_u.

    `pulls` are H_u times the influences. Each term is about the one before it times the unit's leverage, which is its
    share of the curvature along its influence. With H⁻¹ the second term is exact, which matters for a parameter that
    rests on a few clusters.
    """
    whole = np.einsum("up,up->u", scores, influences)
    leverage = np.einsum("up,up->u", pulls, influences) / np.where(whole > 0, whole, np.inf)
    series = 1 / (1 - leverage.clip(0, _MOST_LEVERAGE))[:, None]
    return influences * series if inverse is None else influences + _times(pulls, inverse) * series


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
