"""The inverse of a Hessian, its flat directions, and the sandwich H⁻¹JH⁻¹.

There is one rule for flatness. A direction v is flat when vᵀHv < vᵀ·diag(min_curvature)·v, where `min_curvature` [P]
comes from the problem's `Scale`. H is that of a minimised objective, so it is positive definite at a unique optimum.

`is_curved`, `inverse_by_cholesky`, `sandwich` and `sandwich_variances` are pure functions, which work under `jit`,
`vmap` and `grad`. `Factor` is for the host, where the number of flat directions may depend on the values. It leaves a
large matrix that a GPU made on that GPU, in float64, and brings only vectors back. `factor_each` and `log_determinants`
take NumPy or JAX arrays. For JAX arrays they do without LAPACK, so they suit a `vmap` over many small matrices.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from ..limits import limits
from ..runtime.precision import precision
from ..runtime.programs import program

Matrix = np.ndarray | Array

_STRIP = 128  # rows of a matrix that stay in the CPU's cache while they are transposed
_UNROLLED_SIZE = 8  # up to this size, a factorisation without a loop is faster and compiles about as soon


def is_curved(hessian: Array, min_curvature: Array) -> Array:
    """True if no direction is flat, in a Hessian [P, P] or in any of a stack of them [..., P, P]."""
    cholesky = lax.linalg.cholesky(_margin(hessian, min_curvature), symmetrize_input=False)
    return jnp.isfinite(cholesky.diagonal(0, -2, -1)).all()


def _margin(hessian: Array, min_curvature: Array) -> Array:
    """H − diag(min_curvature), which is positive definite if and only if no direction is flat."""
    return hessian - min_curvature[..., None] * jnp.eye(hessian.shape[-1], dtype=hessian.dtype)


def inverse_by_cholesky(hessian: Array, free: Any = True, only_if: Any = True) -> Array:
    """H⁻¹ [..., P, P] over the `free` parameters, and 0 for the others. It is NaN unless H is positive definite.

    It is also NaN unless the scalar `only_if` is true. Pass the result of `is_curved`, or a solver's status: this
    factorisation then waits for that one, and on a CPU two batched LAPACK calls at once can hang.
    """
    identity = jnp.eye(hessian.shape[-1], dtype=hessian.dtype)
    free = jnp.broadcast_to(free, hessian.shape[-1:])
    both_free = free & free[:, None]
    lower = lax.linalg.cholesky(jnp.where(both_free & only_if, hessian, identity), symmetrize_input=False)
    root = solve_triangular(lower, jnp.broadcast_to(identity, lower.shape), lower=True)
    inverse = root.mT @ root
    inverse = jnp.where(both_free, (inverse + inverse.mT) / 2, 0)
    return inverse * jnp.where(only_if, 1, jnp.nan).astype(inverse.dtype)


def sandwich(bread: Any, meat: Any) -> Any:
    """The covariance B·J·Bᵀ [..., K, K], of NumPy or JAX arrays.

    The bread B [..., K, P] is H⁻¹ for the parameters themselves, and A·H⁻¹ for their linear map A. A diagonal J may be
    given as a vector [P].

    >>> sandwich(np.array([[0.5]]), np.array([[8.0]])).tolist()
    [[2.0]]
    """
    weighted = bread * meat if meat.ndim == 1 else bread @ meat
    product = weighted @ bread.mT
    return (product + product.mT) / 2


def sandwich_variances(bread: Any, meat: Any) -> Any:
    """The diagonal [K] of the `sandwich`, at half its cost. A diagonal J may be given as a vector [P]."""
    einsum = bread.__array_namespace__().einsum
    if meat.ndim == 1:
        return einsum("ij,ij,j->i", bread, bread, meat)
    return einsum("ij,ij->i", bread @ meat, bread)


def stays_on_device(size: int) -> bool:
    """True if matrices over this many parameters should be kept on the accelerator. A TPU has no float64 for them."""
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


@dataclass(frozen=True)
class Factor:
    """A Hessian, split into its inverse over the curved directions and a basis of the flat ones.

    Attributes:
        stored_inverse: [P, P], on the host or on the device. It is zero along the flat directions.
        flat: [P, K], whose columns span the flat directions, and are orthonormal in the metric diag(`min_curvature`).
        min_curvature: [P], the threshold of the split.

    >>> factor = Factor.of(np.diag([4.0, 0.0]), np.full(2, 1e-6))
    >>> factor.diagonal.round(6).tolist(), factor.flat.shape
    ([0.25, 0.0], (2, 1))
    """

    stored_inverse: Matrix
    flat: np.ndarray
    min_curvature: np.ndarray

    @classmethod
    def of(cls, hessian: Matrix, min_curvature: np.ndarray, unidentified: np.ndarray | None = None) -> "Factor":
        """Split a Hessian [P, P].

        `unidentified` [P, K] is the `flat` of another matrix under the same threshold. Its directions count as flat
        here too, whatever their curvature.
        """
        size = len(min_curvature)
        if unidentified is not None and unidentified.size:
            projection = np.eye(size) - unidentified @ (unidentified.T * min_curvature)
            hessian = projection.T @ np.asarray(hessian, float) @ projection
        # Most Hessians have no flat direction, which the trace of the inverse proves at a tenth of the cost of `eigh`.
        inverse = _inverse_on_host(hessian) if isinstance(hessian, np.ndarray) else _inverse_on_device(hessian)
        if inverse is not None:
            whole = cls(inverse, np.zeros((size, 0)), min_curvature)
            if whole.diagonal @ min_curvature < 1:
                return whole
        from scipy.linalg import eigh

        root = np.sqrt(min_curvature)
        values, vectors = eigh(np.asarray(hessian, float) / root / root[:, None], driver="evd", overwrite_a=True)
        vectors /= root[:, None]
        curved = vectors[:, values >= 1] / np.sqrt(values[values >= 1])
        return cls(curved @ curved.T, vectors[:, values < 1], min_curvature)

    @property
    def is_curved(self) -> bool:
        """True if no direction is flat."""
        return not self.flat.size

    @cached_property
    def inverse(self) -> np.ndarray:
        """H⁻¹ on the host, [P, P]."""
        return np.asarray(self.stored_inverse)

    @cached_property
    def diagonal(self) -> np.ndarray:
        """The diagonal of H⁻¹, [P]."""
        return np.asarray(_diagonal(self.stored_inverse))

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        """H⁻¹ times a vector [P] or a matrix [P, K]."""
        return np.asarray(_product(self.stored_inverse, vectors))

    def flat_part(self, vector: np.ndarray) -> np.ndarray:
        """The projection of a vector [P] on the flat directions."""
        return self.flat @ (self.flat.T @ (self.min_curvature * vector))

    def sandwich(self, meat: Matrix) -> np.ndarray:
        """H⁻¹JH⁻¹, [P, P], computed where H⁻¹ is stored."""
        if isinstance(self.stored_inverse, np.ndarray):
            meat = np.asarray(meat, float)
        return np.asarray(_sandwich(self.stored_inverse, meat))

    def variances(self, meat: Matrix) -> np.ndarray:
        """The diagonal of H⁻¹JH⁻¹, [P], at a fraction of its cost. A diagonal J may be given as a vector."""
        if isinstance(self.stored_inverse, np.ndarray) and meat.ndim == 2:
            return _variances_from_one_triangle(self.stored_inverse, np.asarray(meat, float))
        return np.asarray(_sandwich_variances(self.stored_inverse, meat))


class TracedFactor(NamedTuple):
    """A Hessian [P, P] and whether it `is_curved`: as much of a `Factor` as a traced program can hold."""

    hessian: Array
    is_curved: Array

    def sandwich(self, meat: Array) -> Array:
        """H⁻¹JH⁻¹, [P, P]. It is NaN if a direction is flat."""
        return sandwich(inverse_by_cholesky(self.hessian, only_if=self.is_curved), meat)


def factor_each(hessians: Matrix, min_curvatures: Matrix) -> list[Factor] | list[TracedFactor]:
    """The factor of each of K matrices [K, P, P], given their thresholds [K, P]."""
    if isinstance(hessians, np.ndarray):
        return list(map(Factor.of, hessians.astype(float), np.asarray(min_curvatures, float)))
    pivots = _cholesky_pivots(lax.stop_gradient(_margin(hessians, jnp.asarray(min_curvatures))))
    return list(map(TracedFactor, hessians, (pivots > 0).all(axis=-1)))


def log_determinants(matrices: Matrix) -> Matrix:
    """log det of each of K positive definite matrices, [K, P, P]."""
    if isinstance(matrices, np.ndarray):
        return np.linalg.slogdet(matrices.astype(float))[1]
    return jnp.log(_cholesky_pivots(matrices)).sum(axis=-1)


def _cholesky_pivots(matrices: Array) -> Array:
    """The squared diagonals [K, P] of the Cholesky factors, which are all positive only for a positive definite matrix.

    It makes no LAPACK call, since on a CPU two batched calls at once can hang. On small matrices it is about as fast.
    """
    if matrices.shape[-1] <= _UNROLLED_SIZE:
        return _unrolled_pivots(matrices)

    def add_column(lower: Array, k: Array) -> tuple[Array, Array]:
        column = matrices[:, k] - jnp.einsum("bj,bij->bi", lower[:, k], lower, precision="highest")
        pivot = column[:, k]
        return lower.at[:, :, k].set(column * lax.rsqrt(pivot)[:, None]), pivot

    return lax.scan(add_column, jnp.zeros_like(matrices), jnp.arange(matrices.shape[-1]))[1].T


def _unrolled_pivots(matrices: Array) -> Array:
    """`_cholesky_pivots` of tiny matrices, entry by entry. Under `vmap` each operation then fills a vector register."""
    size = matrices.shape[-1]
    lower = {(i, j): matrices[:, i, j] for i in range(size) for j in range(i + 1)}
    for k in range(size):
        reciprocal = 1 / lower[k, k]
        for i in range(k + 1, size):
            multiplier = lower[i, k] * reciprocal
            for j in range(k + 1, i + 1):
                lower[i, j] -= multiplier * lower[j, k]
    return jnp.stack([lower[k, k] for k in range(size)], axis=-1)


def parameters_in(directions: np.ndarray, dtype: Any) -> np.ndarray:
    """A mask [P] of the parameters that move along these directions [P, K] by more than the rounding of `dtype`."""
    rounding = 1e-4 if dtype == np.float64 else 3e-3
    return np.linalg.norm(np.linalg.qr(directions)[0], axis=1) > rounding


def mirrored(upper: np.ndarray) -> np.ndarray:
    """Make a matrix symmetric in place, from its upper triangle."""
    for start in range(0, len(upper), _STRIP):
        strip = slice(start, start + _STRIP)
        rest = slice(start + _STRIP, None)
        upper[rest, strip] = upper[strip, rest].T
        upper[strip, strip] = np.triu(upper[strip, strip]) + np.triu(upper[strip, strip], 1).T
    return upper


def _inverse_on_host(hessian: np.ndarray) -> np.ndarray | None:
    """H⁻¹ by LAPACK, or None if H is not positive definite."""
    from scipy.linalg import lapack

    cholesky, failed = lapack.dpotrf(hessian.T)
    if not failed:
        inverse, failed = lapack.dpotri(cholesky, overwrite_c=True)
    return None if failed else mirrored(inverse)


def _variances_from_one_triangle(inverse: np.ndarray, meat: np.ndarray) -> np.ndarray:
    """`sandwich_variances` in half the time. J's two triangles add the same amount, and both hold its diagonal."""
    from scipy.linalg.blas import dtrmm

    # Both are symmetric, so a transpose only gives them the memory order that BLAS takes without a copy.
    inverse, meat = (matrix if matrix.flags.f_contiguous else matrix.T for matrix in (inverse, meat))
    from_triangle = np.einsum("ij,ij->j", dtrmm(1.0, meat, inverse), inverse)
    return 2 * from_triangle - sandwich_variances(inverse, meat.diagonal())


@where_stored
def _inverse_on_device(hessian: Array) -> Array:
    return inverse_by_cholesky(hessian.astype(float))


@where_stored
def _diagonal(inverse: Matrix) -> Matrix:
    return inverse.diagonal()


@where_stored
def _product(inverse: Matrix, vectors: np.ndarray) -> Matrix:
    return inverse @ vectors


_sandwich = where_stored(sandwich)
_sandwich_variances = where_stored(sandwich_variances)
