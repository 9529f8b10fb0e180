"""The sandwich's bread H⁻¹, with a check for flat directions, and its products with the meat.

A large matrix that a GPU made stays there, in float64, and only vectors come back. Others are NumPy's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from ..limits import limits
from ..runtime.precision import precision
from ..runtime.programs import program

Matrix = np.ndarray | Array


def stays_on_device(size: int) -> bool:
    """Whether matrices over that many parameters should. A TPU has no float64."""
    return jax.default_backend() == "gpu" and size >= limits().device_inverse_parameters


def where_stored(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run a function of matrices in NumPy, or as a float64 program if its first argument is on the device."""
    compiled = program(function)

    @wraps(function)
    def call(first: Matrix, *others: Any) -> Any:
        if isinstance(first, np.ndarray):
            return function(first, *others)
        with precision(np.dtype(np.float64)):
            return compiled(first, *others)

    return call


@where_stored
def restricted(matrix: Matrix, places: np.ndarray) -> Matrix:
    """These rows and columns."""
    return matrix[places[:, None], places]


@where_stored
def diagonal_if_finite(matrix: Matrix) -> Matrix:
    """The diagonal, or NaNs if any entry of the matrix is not finite."""
    xp = matrix.__array_namespace__()
    return xp.where(xp.isfinite(matrix).all(), matrix.diagonal(), np.nan)


def is_curved(hessian: Array, min_curvature: Array) -> Array:
    """Whether no direction is flat, by the rule of `Bread.of`. It is a pure function, and takes a stack of Hessians."""
    margin = hessian - min_curvature[..., None] * jnp.eye(hessian.shape[-1], dtype=hessian.dtype)
    return jnp.isfinite(lax.linalg.cholesky(margin, symmetrize_input=False).diagonal(0, -2, -1)).all()


def inverse_by_cholesky(hessian: Array) -> Array:
    """The inverse as a pure function. It is NaN unless the matrix is positive definite."""
    lower = lax.linalg.cholesky(hessian, symmetrize_input=False)
    root = solve_triangular(lower, jnp.eye(len(lower), dtype=lower.dtype), lower=True)
    inverse = root.T @ root
    return (inverse + inverse.T) / 2


def sandwich_variances(inverse: Array, meat: Matrix) -> Array:
    """The diagonal of H⁻¹JH⁻¹, as a pure function."""
    return jnp.einsum("ij,ij->i", inverse @ meat, inverse)


def mirrored(upper: np.ndarray) -> np.ndarray:
    """Make a matrix symmetric in place from its upper triangle, in strips that stay in the cache."""
    for start in range(0, len(upper), 128):
        strip, rest = slice(start, start + 128), slice(start + 128, None)
        upper[rest, strip] = upper[strip, rest].T
        upper[strip, strip] = np.triu(upper[strip, strip]) + np.triu(upper[strip, strip], 1).T
    return upper


@dataclass(frozen=True)
class Bread:
    """The inverse of a Hessian over the directions in which it has curvature. It is `stored` on the host or the device.

    `flat` [P, K] spans the other directions. Its columns are orthonormal in the metric diag(`min_curvature`).
    """

    stored: Matrix
    flat: np.ndarray
    min_curvature: np.ndarray

    @classmethod
    def of(cls, hessian: Matrix, min_curvature: np.ndarray, idle: np.ndarray | None = None) -> "Bread":
        """Split the Hessian of a minimised objective: v is flat when vᵀHv < vᵀ·diag(min_curvature)·v.

        `idle` is another split's `flat`, whose directions count as flat here too.
        """
        if idle is not None and idle.size:
            projection = np.eye(len(min_curvature)) - idle @ (idle.T * min_curvature)
            hessian = projection.T @ np.asarray(hessian, float) @ projection
        # Most Hessians have no flat direction, which the trace of the inverse proves at a tenth of eigh's cost.
        inverse = _inverse_on_host(hessian) if isinstance(hessian, np.ndarray) else _inverse_on_device(hessian)
        if inverse is not None:
            whole = cls(inverse, np.zeros((len(min_curvature), 0)), min_curvature)
            if whole.diagonal @ min_curvature < 1:
                return whole
        from scipy.linalg import eigh

        root = np.sqrt(min_curvature)
        values, vectors = eigh(np.asarray(hessian, float) / root / root[:, None], driver="evd", overwrite_a=True)
        vectors /= root[:, None]
        curved = vectors[:, values >= 1] / np.sqrt(values[values >= 1])
        return cls(curved @ curved.T, vectors[:, values < 1], min_curvature)

    @cached_property
    def inverse(self) -> np.ndarray:
        return np.asarray(self.stored)

    @cached_property
    def diagonal(self) -> np.ndarray:
        return np.asarray(_diagonal(self.stored))

    def times(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(_product(self.stored, vectors))

    def flat_part(self, vector: np.ndarray) -> np.ndarray:
        """The projection of a vector on the flat directions."""
        return self.flat @ (self.flat.T @ (self.min_curvature * vector))

    def variances(self, meat: Matrix) -> np.ndarray:
        """The diagonal of the sandwich, at a fraction of the cost of the whole."""
        if isinstance(self.stored, np.ndarray):
            return _variances_on_host(self.stored, np.asarray(meat, float))
        return np.asarray(_variances_on_device(self.stored, meat))

    def variances_of_diagonal(self, meat: np.ndarray) -> np.ndarray:
        """The same for a meat that is diagonal, and is given as a vector."""
        return np.asarray(_variances_of_diagonal(self.stored, meat))

    def sandwich(self, meat: Matrix) -> np.ndarray:
        meat = np.asarray(meat, float) if isinstance(self.stored, np.ndarray) else meat
        return np.asarray(_sandwich(self.stored, meat))


def _inverse_on_host(hessian: np.ndarray) -> np.ndarray | None:
    """None unless the matrix is positive definite."""
    from scipy.linalg import lapack

    factor, failed = lapack.dpotrf(hessian.T)
    if not failed:
        inverse, failed = lapack.dpotri(factor, overwrite_c=True)
    return None if failed else mirrored(inverse)


@where_stored
def _inverse_on_device(hessian: Array) -> Array:
    return inverse_by_cholesky(hessian.astype(float))


@where_stored
def _diagonal(inverse: Matrix) -> Matrix:
    return inverse.diagonal()


@where_stored
def _product(inverse: Matrix, vectors: np.ndarray) -> Matrix:
    return inverse @ vectors


def _variances_on_host(inverse: np.ndarray, meat: np.ndarray) -> np.ndarray:
    """The meat's two triangles add the same, so only one is multiplied. Both hold its diagonal."""
    from scipy.linalg.blas import dtrmm

    # Both are symmetric, so a transpose only gives them the memory order that BLAS takes without a copy.
    inverse, meat = (matrix if matrix.flags.f_contiguous else matrix.T for matrix in (inverse, meat))
    by_triangle = np.einsum("ij,ij->j", dtrmm(1.0, meat, inverse), inverse)
    return 2 * by_triangle - _variances_of_diagonal(inverse, meat.diagonal())


_variances_on_device = where_stored(sandwich_variances)


@where_stored
def _variances_of_diagonal(inverse: Matrix, meat: np.ndarray) -> Matrix:
    return inverse.__array_namespace__().einsum("ij,ij,j->i", inverse, inverse, meat)


@where_stored
def _sandwich(inverse: Matrix, meat: Matrix) -> Matrix:
    product = inverse @ meat @ inverse
    return (product + product.T) / 2
