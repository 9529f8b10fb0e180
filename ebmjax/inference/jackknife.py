"""A sandwich's small-sample reference, from how far each row or cluster moves the estimate.

A unit pulls the fit towards itself, which shrinks its own score, so the sandwich is too small by the units' leverages.
The jackknife has no such bias (MacKinnon and White's HC3). And an estimate that a few units push upwards, as the rows
with two rare answers do, has a long upper tail. So each tail has as many degrees of freedom as units push that way.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.streamed import StreamedTable
from ..data.table import Table
from ..engine.factor import Matrix, where_stored
from ..engine.objective import RowFunction, curvature_product, score_function
from ..engine.rows import Rows, Source
from ..engine.scores import summed_products, summed_scores
from ..estimators.row_function import Criterion
from ..runtime.programs import program
from .reference import Reference
from .survey import BLOCK, design_df, small_sample_factor, summing_matrix

_MOST_LEVERAGE = 0.99
# With these added, the t interval for the log of a small count is close to the exact Poisson one.
_SPARE_DF = 2
_SINGLE_PRECISION = 1000  # parameters, from which the products with H⁻¹ take most of the time


def jackknife_reference(
    m: RowFunction, theta: Any, rows: Source, table: Table, inverse: Matrix, other_variance: Any, size: int
) -> Reference:
    """The reference of the estimates whose influence functions are the scores of m times `inverse` [P, P].

    `rows` are the table's merged ones, and `size` counts the free parameters. `other_variance` [P] is the part of each
    variance that comes from no unit, such as a penalty's. Call this in the fit's precision scope.
    """
    design = table.dependence
    if isinstance(inverse, jax.Array) and design.clusters is None and not design.lags and _is_local(m):
        sums = _sums_on_device(m, theta, rows, inverse)
    else:
        sums = _sums_on_host(m, theta, rows, table, np.asarray(inverse))
    allowed_for = small_sample_factor(table, size) if table.dependence.small_sample else 1
    return reference_from_sums(sums, other_variance, design_df(table), allowed_for)


def reference_from_sums(sums: np.ndarray, other_variance: Any, most_df: float, allowed_for: float = 1) -> Reference:
    """The reference from the units' `_power_sums`, [4, P]. The variances already hold the factor `allowed_for`."""
    plain, jackknife = np.where(sums[0] > 0, sums[:2] + other_variance, 1)
    effective_units = jackknife**2 / sums[2:].clip(1e-12 * jackknife**2)
    df_above, df_below = np.minimum(effective_units + _SPARE_DF, most_df)
    return Reference(np.sqrt(jackknife / plain / allowed_for).clip(1), df_above, df_below, np.zeros(len(plain)))


def _is_local(m: RowFunction) -> bool:
    return isinstance(m, Criterion) and m.is_local


def _sums_on_host(m: RowFunction, theta: Any, rows: Source, table: Table, inverse: np.ndarray) -> np.ndarray:
    """The `_power_sums` of all units of any kind."""
    if len(inverse) >= _SINGLE_PRECISION:
        inverse = inverse.astype(np.float32)
    sums = np.zeros((4, len(inverse)))
    for part, links, copies in _units(rows, table):
        scores = summed_scores(m, theta, part, links)
        influences = _times(scores, inverse)
        if _is_local(m):
            pulls = -summed_products(m, theta, part, links, influences)
            moves = _moves(scores, influences, pulls, None if table.dependence.clusters is None else inverse)
        else:
            moves = influences / (1 - (links.sum(axis=1) / table.n).clip(max=_MOST_LEVERAGE))[:, None]
        sums += _power_sums(copies, influences, moves)
    return np.sum(table.team.gather(sums), axis=0) if isinstance(table, StreamedTable) else sums


def _sums_on_device(m: RowFunction, theta: Any, rows: Source, inverse: Array) -> np.ndarray:
    """The `_power_sums` of independent rows."""
    inverse, spread = _rounded(inverse, theta)
    sums = np.asarray(scaled_power_sums(m, theta, rows, inverse, spread), float)
    return sums * np.asarray(spread, float) ** np.array([[2], [2], [4], [4]])


@where_stored
def _rounded(inverse: Array, theta: Array) -> tuple[Array, Array]:
    """H⁻¹ in the fit's precision, and about each standard error, in whose units no fourth power underflows."""
    spread = jnp.sqrt(inverse.diagonal())
    return inverse.astype(theta.dtype), jnp.where(spread > 0, spread, 1).astype(theta.dtype)


@program
def scaled_power_sums(m: RowFunction, theta: Array, rows: Source, inverse: Array, spread: Array) -> Array:
    """The `_power_sums` of independent rows, with each estimate's moves in units of its `spread`."""

    def kernel(chunk: Rows) -> Array:
        weight, copies = _equal_copies(chunk)
        scores = weight[:, None] * jax.vmap(score_function(m, theta))(chunk.data)
        influences = scores @ inverse
        if _is_local(m):
            pulls = -weight[:, None] * jax.vmap(partial(curvature_product, m, theta))(chunk.data, influences)
            moves = _moves(scores, influences, pulls, None)
        else:
            moves = influences / (1 - (weight / rows.mass).clip(max=_MOST_LEVERAGE))[:, None]
        return _power_sums(copies, influences / spread, moves / spread)

    return rows.reduce(kernel)


def _power_sums(copies: Any, influences: Any, moves: Any) -> Any:
    """Over the units, [4, P]: the influences squared, the moves squared, and the moves up and down to the fourth."""
    xp = influences.__array_namespace__()
    up, down = moves.clip(min=0) ** 2, moves.clip(max=0) ** 2
    squares = [xp.einsum("u,up,up->p", copies, values, values) for values in (influences, moves, up, down)]
    return xp.stack(squares)


def _times(vectors: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    return np.asarray(vectors.astype(inverse.dtype, copy=False) @ inverse, float)


def _moves(scores: Any, influences: Any, pulls: Any, inverse: np.ndarray | None) -> Any:
    """How far leaving out each unit would move the estimate: (H − H_u)⁻¹·score, as a series in H⁻¹H_u.

    `pulls` are H_u times the influences. Each term is about the one before it times the unit's leverage, which is its
    share of the curvature along its influence. With H⁻¹ the second term is exact, which matters for a parameter that
    rests on a few clusters.
    """
    xp = scores.__array_namespace__()
    whole = xp.einsum("up,up->u", scores, influences)
    leverage = xp.einsum("up,up->u", pulls, influences) / xp.where(whole > 0, whole, np.inf)
    series = 1 / (1 - leverage.clip(0, _MOST_LEVERAGE))[:, None]
    return influences * series if inverse is None else influences + _times(pulls, inverse) * series


def _equal_copies(rows: Rows) -> tuple[Any, Any]:
    """A merged row stands for copies of equal weight, as many as Kish's effective number: that weight and number."""
    xp, present = rows.weight.__array_namespace__(), rows.weight2 > 0
    weight = rows.weight2 / xp.where(present, rows.weight, np.inf)
    return weight, rows.weight / xp.where(present, weight, np.inf)


def _units(rows: Source, table: Table) -> Iterator[tuple[Source, Any, np.ndarray]]:
    """Blocks of independent units: some rows, the sparse matrix that sums them into units, and each unit's copies."""
    from scipy.sparse import diags_array

    design = table.dependence
    if design.clusters is None and not design.lags:
        for chunk in rows.chunks(BLOCK):
            weight, copies = _equal_copies(chunk)
            yield chunk, diags_array(weight, format="csr"), copies
        return
    unit = design.clusters if design.clusters is not None else table.positions // (int(design.lags or 0) + 1)
    links = summing_matrix(table, unit, table.counts * table.weights, unit.max() + 1)
    host = rows.host()
    for start in range(0, links.shape[0], BLOCK):
        block = links[start : start + BLOCK]
        yield host, block, np.ones(block.shape[0])
