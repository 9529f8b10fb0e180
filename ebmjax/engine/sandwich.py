"""The sandwich H⁻¹JH⁻¹: in JAX for the pure layer, and on the host with a check for flat directions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .objective import RowFunction, score_function
from .reduction import chunks, map_rows, reduce_rows
from .rows import Rows

# From this many parameters, BLAS's symmetric product on the host beats XLA's general one on a CPU by over 2 times.
_HOST_PRODUCT = 1000
_CHUNK = 2048


def meat(m: RowFunction, params: Any, rows: Rows) -> Array:
    """Σ weight2·∇m ∇mᵀ, [P, P]."""
    score = score_function(m, params)

    def kernel(chunk: Rows) -> Array:
        scores = jax.vmap(score)(chunk.data)
        return scores.T @ (chunk.weight2[:, None] * scores)

    return reduce_rows(kernel, rows)


def sandwich(hessian: Array, meat: Array) -> Array:
    """H⁻¹JH⁻¹."""
    inverse = jnp.linalg.inv(hessian)
    return inverse @ meat @ inverse.T


_meat = jax.jit(meat)


def _cast(data: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, data)


@jax.jit
def _chunk_scores(m: RowFunction, params: Any, chunk: Rows) -> Array:
    chunk = _cast(chunk, params.dtype)
    return map_rows(score_function(m, params), chunk.data) * jnp.sqrt(chunk.weight2)[:, None]


@jax.jit
def _chunk_products(m: RowFunction, theta: Array, data: Any, directions: Array) -> Array:
    def product(pair: tuple[Any, Array]) -> Array:
        row, direction = pair
        return jax.jvp(lambda point: score_function(m, point)(row), (theta,), (direction,))[1]

    return map_rows(product, _cast((data, directions), theta.dtype))


def _gathered(rows: Rows, wanted: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
    """Positions in `wanted`, which numbers some host rows, and those rows' data padded to a chunk's length."""
    for part, span in zip(rows.parts(), rows.spans(), strict=True):
        own = np.flatnonzero((wanted >= span.start) & (wanted < span.stop))
        size = min(_CHUNK, len(part.weight))
        for start in range(0, len(own), size):
            these = own[start : start + size]
            yield these, jax.tree.map(itemgetter(np.resize(wanted[these] - span.start, size)), part.data)


def summed_scores(m: RowFunction, theta: Array, rows: Rows, links: Any) -> np.ndarray:
    """`links` @ the rows' scores, [U, P], for a sparse matrix [U, rows]. Only the rows that it uses are scored."""
    links, result = links.tocsc(), np.zeros((links.shape[0], theta.size))
    wanted = np.flatnonzero(np.diff(links.indptr))
    for these, data in _gathered(rows, wanted):
        scores = _chunk_scores(m, theta, Rows.unweighted(data, theta.dtype))
        result += links[:, wanted[these]] @ np.asarray(scores, float)[: len(these)]
    return result


def summed_products(m: RowFunction, theta: Array, rows: Rows, links: Any, directions: np.ndarray) -> np.ndarray:
    """(Σ link·∇²m)·v for each unit of `links` [U, rows], where v is that unit's row of `directions` [U, P]."""
    from scipy.sparse import csr_array

    links, result = links.tocoo(), np.zeros(directions.shape)
    for these, data in _gathered(rows, links.col):
        unit = links.row[these]
        length = len(jax.tree.leaves(data)[0])
        products = np.asarray(_chunk_products(m, theta, data, directions[np.resize(unit, length)]), float)
        result += csr_array((links.data[these], (unit, np.arange(len(unit)))), (len(result), length)) @ products
    return result


def host_meat(m: RowFunction, theta: Array, rows: Rows, links: Iterable[tuple[float, Any]] | None = None) -> np.ndarray:
    """`meat` as a float64 NumPy array. For dependent rows it is Σ factor·SᵀS, with S the `summed_scores` of `links`."""
    spread = rows.placement is not None and rows.placement.mesh is not None
    if links is None and (theta.size < _HOST_PRODUCT or jax.default_backend() != "cpu" or spread):
        return np.asarray(_meat(m, theta, rows), np.float64)
    from scipy.linalg.blas import dsyrk

    upper, host = np.zeros((theta.size, theta.size), order="F"), rows.host()
    terms = (
        ((1.0, np.asarray(_chunk_scores(m, theta, chunk))) for chunk in chunks(host, _CHUNK))
        if links is None
        else ((factor, summed_scores(m, theta, host, block)) for factor, block in links)
    )
    for factor, scores in terms:
        upper = dsyrk(factor, scores.T, beta=1.0, c=upper, overwrite_c=True)
    return _mirrored(upper)


def _mirrored(upper: np.ndarray) -> np.ndarray:
    """Make a matrix symmetric in place from its upper triangle, in strips that stay in the cache."""
    for start in range(0, len(upper), 128):
        strip, rest = slice(start, start + 128), slice(start + 128, None)
        upper[rest, strip] = upper[strip, rest].T
        upper[strip, strip] = np.triu(upper[strip, strip]) + np.triu(upper[strip, strip], 1).T
    return upper


@dataclass(frozen=True)
class Bread:
    """The inverse of a Hessian over the directions in which it has curvature.

    `flat` [P, K] spans the other directions. Its columns are orthonormal in the metric diag(`floor`).
    """

    inverse: np.ndarray
    flat: np.ndarray
    floor: np.ndarray

    @classmethod
    def of(cls, hessian: np.ndarray, floor: np.ndarray, idle: np.ndarray | None = None) -> "Bread":
        """Split the Hessian of a minimised objective: v is flat when vᵀHv < vᵀ·diag(floor)·v.

        `idle` is another split's `flat`, whose directions count as flat here too.
        """
        from scipy.linalg import eigh, lapack

        if idle is not None and idle.size:
            projection = np.eye(len(floor)) - idle @ (idle.T * floor)
            hessian = projection.T @ hessian @ projection
        # Most Hessians have no flat direction, which the trace of the inverse proves at a tenth of eigh's cost.
        factor, failed = lapack.dpotrf(hessian.T)
        if not failed:
            inverse, failed = lapack.dpotri(factor, overwrite_c=True)
            if not failed and inverse.diagonal() @ floor < 1:
                return cls(_mirrored(inverse), np.zeros((len(floor), 0)), floor)
        root = np.sqrt(floor)
        values, vectors = eigh(hessian / root / root[:, None], driver="evd", overwrite_a=True)
        vectors /= root[:, None]
        curved = vectors[:, values >= 1] / np.sqrt(values[values >= 1])
        return cls(curved @ curved.T, vectors[:, values < 1], floor)

    def flat_part(self, vector: np.ndarray) -> np.ndarray:
        """The projection of a vector on the flat directions."""
        return self.flat @ (self.flat.T @ (self.floor * vector))

    def variances(self, meat: np.ndarray) -> np.ndarray:
        """The diagonal of the sandwich, at half the cost of the whole."""
        return np.einsum("ij,ij->i", self.inverse @ meat, self.inverse)

    def sandwich(self, meat: np.ndarray) -> np.ndarray:
        product = self.inverse @ meat @ self.inverse
        return (product + product.T) / 2
