"""The sandwich's meat J, from the scores of rows or of their sums."""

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

# From this many parameters, BLAS's symmetric product on the host beats XLA's general one on a CPU by over 2 times.
_HOST_PRODUCT = 1000
_CHUNK = 2048
_MEAT_CHUNK = 512  # its scores then reuse their memory, where a larger array is mapped afresh each time


def meat(m: RowFunction, params: Any, rows: Source) -> Array:
    """Σ weight2·∇m ∇mᵀ, [P, P]."""
    score = score_function(m, params)

    def kernel(chunk: Rows) -> Array:
        scores = jax.vmap(score)(chunk.data)
        return scores.T @ (chunk.weight2[:, None] * scores)

    return rows.reduce(kernel)


device_meat = program(meat)


def _cast(data: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, data)


@program
def _chunk_scores(m: RowFunction, params: Any, chunk: Rows) -> Array:
    chunk = _cast(chunk, params.dtype)
    return map_rows(score_function(m, params), chunk.data) * jnp.sqrt(chunk.weight2)[:, None]


@program
def _chunk_products(m: RowFunction, theta: Array, data: Any, directions: Array) -> Array:
    return map_rows(lambda pair: curvature_product(m, theta, *pair), _cast((data, directions), theta.dtype))


def _gathered(rows: Source, wanted: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
    """Positions in `wanted`, which numbers some host rows, and those rows' data padded to a chunk's length."""
    for part, span in zip(rows.host_parts(), rows.spans(), strict=True):
        own = np.flatnonzero((wanted >= span.start) & (wanted < span.stop))
        size = min(_CHUNK, len(part.weight))
        for start in range(0, len(own), size):
            these = own[start : start + size]
            yield these, jax.tree.map(itemgetter(np.resize(wanted[these] - span.start, size)), part.data)


def summed_scores(m: RowFunction, theta: Array, rows: Source, links: Any) -> np.ndarray:
    """`links` @ the rows' scores, [U, P], for a sparse matrix [U, rows]. Only the rows that it uses are scored."""
    links, result = links.tocsc(), np.zeros((links.shape[0], theta.size))
    wanted = np.flatnonzero(np.diff(links.indptr))
    for these, data in _gathered(rows, wanted):
        scores = _chunk_scores(m, theta, Rows.unweighted(data, theta.dtype))
        result += links[:, wanted[these]] @ np.asarray(scores, float)[: len(these)]
    return result


def summed_products(m: RowFunction, theta: Array, rows: Source, links: Any, directions: np.ndarray) -> np.ndarray:
    """(Σ link·∇²m)·v for each unit of `links` [U, rows], where v is that unit's row of `directions` [U, P]."""
    from scipy.sparse import csr_array

    links, result = links.tocoo(), np.zeros(directions.shape)
    for these, data in _gathered(rows, links.col):
        unit = links.row[these]
        length = len(jax.tree.leaves(data)[0])
        products = np.asarray(_chunk_products(m, theta, data, directions[np.resize(unit, length)]), float)
        result += csr_array((links.data[these], (unit, np.arange(len(unit)))), (len(result), length)) @ products
    return result


def host_meat(
    m: RowFunction, theta: Array, rows: Source, links: Iterable[tuple[float, Any]] | None = None
) -> np.ndarray:
    """`meat` as a float64 NumPy array. For dependent rows it is Σ factor·SᵀS, with S the `summed_scores` of `links`."""
    spread = rows.mesh is not None
    if links is None and (theta.size < _HOST_PRODUCT or jax.default_backend() != "cpu" or spread):
        return np.asarray(device_meat(m, theta, rows), np.float64)
    from scipy.linalg.blas import dsyrk

    upper, host = np.zeros((theta.size, theta.size), order="F"), rows.host()
    terms = (
        ((1.0, np.asarray(_chunk_scores(m, theta, chunk))) for chunk in host.chunks(_MEAT_CHUNK))
        if links is None
        else ((factor, summed_scores(m, theta, host, block)) for factor, block in links)
    )
    for factor, scores in terms:
        upper = dsyrk(factor, scores.T, beta=1.0, c=upper, overwrite_c=True)
    return mirrored(upper)
