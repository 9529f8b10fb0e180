"""A sandwich's small-sample reference distribution, from how far each sampling unit moves the estimate.

A sampling unit is a row, a cluster, or a stretch of a time series. Its influence is H⁻¹ times its score, and its move
is the change in the estimate if it were left out.

Each unit pulls the fit towards itself, which shrinks its own score, so the sandwich is too small by the units'
leverages. The jackknife has no such bias (MacKinnon and White's HC3). And an estimate that a few units push upwards, as
the rows with two rare answers do, has a long upper tail. So each tail has as many degrees of freedom as there are units
that push that way.

All of this follows from four power sums over the units, [4, P]: of the influences squared, of the moves squared, of the
upward moves to the fourth power, and of the downward moves to the fourth power.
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

_MOST_LEVERAGE = 0.99  # a unit with a leverage of 1 would move the estimate without limit
# With these degrees of freedom added, the t interval for the log of a small count is close to the exact Poisson one.
_SPARE_DF = 2
# From this many parameters, the products with H⁻¹ take most of the time, so they use float32.
_FLOAT32_PARAMETERS = 1000
_POWERS = np.array([[2], [2], [4], [4]])  # the power in each of the four sums


def jackknife_reference(
    m: RowFunction, theta: Any, rows: Source, table: Table, inverse: Matrix, other_variance: Any, free_count: int
) -> Reference:
    """The reference of the estimates whose influence functions are the scores of m times `inverse` [P, P].

    `rows` are the table's distinct rows. `other_variance` [P] is the part of each variance that comes from no sampling
    unit, such as a penalty's. Call this in the fit's precision scope.
    """
    design = table.dependence
    if isinstance(inverse, jax.Array) and design.clusters is None and not design.lags and _has_row_hessians(m):
        sums = _sums_on_device(m, theta, rows, inverse)
    else:
        sums = _sums_on_host(m, theta, rows, table, np.asarray(inverse))
    allowed_for = small_sample_factor(table, free_count) if design.small_sample else 1
    return reference_from_sums(sums, other_variance, design_df(table), allowed_for)


def reference_from_sums(sums: np.ndarray, other_variance: Any, most_df: float, allowed_for: float = 1) -> Reference:
    """The reference from the power sums, [4, P]. The variances have already been multiplied by `allowed_for`."""
    sandwich_variance, jackknife_variance = np.where(sums[0] > 0, sums[:2] + other_variance, 1)
    effective_units = jackknife_variance**2 / sums[2:].clip(1e-12 * jackknife_variance**2)
    df_above, df_below = np.minimum(effective_units + _SPARE_DF, most_df)
    scale = np.sqrt(jackknife_variance / sandwich_variance / allowed_for).clip(1)
    return Reference(scale, df_above, df_below, np.zeros(len(scale)))


@program
def scaled_power_sums(m: RowFunction, theta: Array, rows: Source, inverse: Array, spread: Array) -> Array:
    """The power sums of independent rows, with each estimate's influences and moves divided by its `spread` [P]."""

    def kernel(chunk: Rows) -> Array:
        weight, copies = _equal_copies(chunk)
        scores = weight[:, None] * jax.vmap(score_function(m, theta))(chunk.data)
        influences = scores @ inverse
        if _has_row_hessians(m):
            products = -weight[:, None] * jax.vmap(partial(curvature_product, m, theta))(chunk.data, influences)
            moves = _moves(scores, influences, products, None)
        else:
            moves = _moves_by_share(influences, weight / rows.mass)
        return _power_sums(copies, influences / spread, moves / spread)

    return rows.reduce(kernel)


def _has_row_hessians(m: RowFunction) -> bool:
    """True if one row's Hessian is cheap to multiply by, as it is when no partition function is shared."""
    return isinstance(m, Criterion) and m.is_local


def _sums_on_host(m: RowFunction, theta: Any, rows: Source, table: Table, inverse: np.ndarray) -> np.ndarray:
    """The power sums under any design."""
    if len(inverse) >= _FLOAT32_PARAMETERS:
        inverse = inverse.astype(np.float32)
    sums = np.zeros((4, len(inverse)))
    for part, summing, copies in _sampling_units(rows, table):
        scores = summed_scores(m, theta, part, summing)
        influences = _times(scores, inverse)
        if _has_row_hessians(m):
            products = -summed_products(m, theta, part, summing, influences)
            moves = _moves(scores, influences, products, None if table.dependence.clusters is None else inverse)
        else:
            moves = _moves_by_share(influences, summing.sum(axis=1) / table.n)
        sums += _power_sums(copies, influences, moves)
    return np.sum(table.processes.gather(sums), axis=0) if isinstance(table, StreamedTable) else sums


def _sums_on_device(m: RowFunction, theta: Any, rows: Source, inverse: Array) -> np.ndarray:
    """The power sums of independent rows, for an H⁻¹ that is stored on the device."""
    inverse, spread = _in_working_precision(inverse, theta)
    return np.asarray(scaled_power_sums(m, theta, rows, inverse, spread), float) * np.asarray(spread, float) ** _POWERS


@where_stored
def _in_working_precision(inverse: Array, theta: Array) -> tuple[Array, Array]:
    """H⁻¹ in θ's precision, and rough standard errors. A move that is divided by these has no underflow in float32."""
    spread = jnp.sqrt(inverse.diagonal())
    return inverse.astype(theta.dtype), jnp.where(spread > 0, spread, 1).astype(theta.dtype)


def _power_sums(copies: Any, influences: Any, moves: Any) -> Any:
    """The power sums [4, P] of U units' influences and moves [U, P], where each unit has some `copies` [U]."""
    xp = influences.__array_namespace__()
    squared_up = moves.clip(min=0) ** 2
    squared_down = moves.clip(max=0) ** 2
    terms = (influences, moves, squared_up, squared_down)
    return xp.stack([xp.einsum("u,up,up->p", copies, values, values) for values in terms])


def _times(vectors: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    return np.asarray(vectors.astype(inverse.dtype, copy=False) @ inverse, float)


def _moves(scores: Any, influences: Any, products: Any, inverse: np.ndarray | None) -> Any:
    """Each unit's move (H − H_u)⁻¹·score, as a series in H⁻¹H_u, where H_u is the unit's part of the Hessian.

    `products` are H_u times the influences. Each term of the series is about the one before it times the unit's
    leverage, which is its share of the curvature along its influence. Given the `inverse`, the second term is exact,
    which matters for a parameter that rests on a few clusters.
    """
    xp = scores.__array_namespace__()
    whole_curvature = xp.einsum("up,up->u", scores, influences)
    leverage = xp.einsum("up,up->u", products, influences) / xp.where(whole_curvature > 0, whole_curvature, np.inf)
    series = 1 / (1 - leverage.clip(0, _MOST_LEVERAGE))[:, None]
    return influences * series if inverse is None else influences + _times(products, inverse) * series


def _moves_by_share(influences: Any, shares: Any) -> Any:
    """Each unit's move, if its leverage is taken to be its share of the table's weight."""
    return influences / (1 - shares.clip(max=_MOST_LEVERAGE))[:, None]


def _equal_copies(rows: Rows) -> tuple[Any, Any]:
    """Each merged row as copies of equal weight, as many as Kish's effective number: their weight, and their number."""
    xp = rows.weight.__array_namespace__()
    is_present = rows.weight2 > 0
    weight = rows.weight2 / xp.where(is_present, rows.weight, np.inf)
    return weight, rows.weight / xp.where(is_present, weight, np.inf)


def _sampling_units(rows: Source, table: Table) -> Iterator[tuple[Source, Any, np.ndarray]]:
    """The units in blocks. Each has some rows, the sparse matrix that sums those into units, and the units' copies."""
    from scipy.sparse import diags_array

    design = table.dependence
    if design.clusters is None and not design.lags:
        for chunk in rows.chunks(BLOCK):
            weight, copies = _equal_copies(chunk)
            yield chunk, diags_array(weight, format="csr"), copies
        return
    unit_of_row = design.clusters if design.clusters is not None else table.positions // (int(design.lags or 0) + 1)
    summing = summing_matrix(table, unit_of_row, table.counts * table.weights, unit_of_row.max() + 1)
    numpy_rows = rows.as_numpy()
    for start in range(0, summing.shape[0], BLOCK):
        block = summing[start : start + BLOCK]
        yield numpy_rows, block, np.ones(block.shape[0])
