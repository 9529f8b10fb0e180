"""Sums of the rows' scores ∇m: the sandwich's meat J, and the totals over clusters or other groups of rows.

A summing matrix [U, rows] is sparse, and holds the weight with which each row counts towards each of U groups.
"""

from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..runtime.programs import program
from .factor import mirrored
from .objective import RowFunction, curvature_product, score_function
from .reduction import map_rows
from .rows import Rows, Source

# From this many parameters, BLAS's symmetric product is over twice as fast on a CPU as XLA's general one.
_HOST_PRODUCT = 1000
_CHUNK = 2048  # rows that are scored at once
# Rows that are scored at once for J. An array this small reuses its memory, and a larger one is allocated each time.
_MEAT_CHUNK = 512


def meat(m: RowFunction, params: Any, rows: Source) -> Array:
    """Σ weight2·∇m ∇mᵀ over independent rows, [P, P]."""
    score = score_function(m, params)

    def kernel(chunk: Rows) -> Array:
        scores = jax.vmap(score)(chunk.data)
        return scores.T @ (chunk.weight2[:, None] * scores)

    return rows.reduce(kernel)


device_meat = program(meat)


def host_meat(
    m: RowFunction, theta: Array, rows: Source, design: Iterable[tuple[float, Any]] | None = None
) -> np.ndarray:
    """J as a float64 NumPy array, [P, P].

    For dependent rows, `design` yields pairs of a factor and a summing matrix. J is then Σ factor·SᵀS, where S holds
    that matrix's `summed_scores`.
    """
    is_device_faster = theta.size < _HOST_PRODUCT or jax.default_backend() != "cpu" or rows.mesh is not None
    if design is None and is_device_faster:
        return np.asarray(device_meat(m, theta, rows), np.float64)
    from scipy.linalg.blas import dsyrk

    numpy_rows = rows.as_numpy()
    if design is None:
        terms = ((1.0, np.asarray(_chunk_scores(m, theta, chunk))) for chunk in numpy_rows.chunks(_MEAT_CHUNK))
    else:
        terms = ((factor, summed_scores(m, theta, numpy_rows, summing)) for factor, summing in design)
    upper = np.zeros((theta.size, theta.size), order="F")
    for factor, scores in terms:
        upper = dsyrk(factor, scores.T, beta=1.0, c=upper, overwrite_c=True)
    return mirrored(upper)


def summed_scores(m: RowFunction, theta: Array, rows: Source, summing: Any) -> np.ndarray:
    """The total score of each group of a summing matrix, [U, P]. Only the rows that the matrix uses are scored."""
    summing = summing.tocsc()
    used_rows = np.flatnonzero(np.diff(summing.indptr))
    totals = np.zeros((summing.shape[0], theta.size))
    for positions, data in _gathered(rows, used_rows):
        scores = _chunk_scores(m, theta, Rows.unweighted(data, theta.dtype))
        totals += summing[:, used_rows[positions]] @ np.asarray(scores, float)[: len(positions)]
    return totals


def summed_products(m: RowFunction, theta: Array, rows: Source, summing: Any, directions: np.ndarray) -> np.ndarray:
    """The total ∇²m of each group of a summing matrix, times that group's row of `directions`, [U, P]."""
    from scipy.sparse import csr_array

    summing = summing.tocoo()
    totals = np.zeros(directions.shape)
    for entries, data in _gathered(rows, summing.col):
        group = summing.row[entries]
        length = len(jax.tree.leaves(data)[0])
        products = np.asarray(_chunk_products(m, theta, data, directions[np.resize(group, length)]), float)
        of_chunk = csr_array((summing.data[entries], (group, np.arange(len(group)))), (len(totals), length))
        totals += of_chunk @ products
    return totals


def _gathered(rows: Source, row_numbers: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
    """The host rows with these numbers, a chunk at a time: their positions in `row_numbers`, and their padded data."""
    for part, span in zip(rows.numpy_parts(), rows.spans(), strict=True):
        in_part = np.flatnonzero((row_numbers >= span.start) & (row_numbers < span.stop))
        length = min(_CHUNK, len(part.weight))
        for start in range(0, len(in_part), length):
            positions = in_part[start : start + length]
            padded = np.resize(row_numbers[positions] - span.start, length)
            yield positions, jax.tree.map(itemgetter(padded), part.data)


def _cast(data: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda array: array.astype(dtype) if array.dtype.kind == "f" else array, data)


@program
def _chunk_scores(m: RowFunction, params: Any, chunk: Rows) -> Array:
    chunk = _cast(chunk, params.dtype)
    return map_rows(score_function(m, params), chunk.data) * jnp.sqrt(chunk.weight2)[:, None]


@program
def _chunk_products(m: RowFunction, theta: Array, data: Any, directions: Array) -> Array:
    return map_rows(lambda pair: curvature_product(m, theta, *pair), _cast((data, directions), theta.dtype))
