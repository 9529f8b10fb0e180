"""A preconditioner for any energy, from the derivatives of its log-odds on a sample of the rows."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from ...engine.objective import RowFunction, hessian_products, score_function
from ...engine.rows import Rows, Source
from ...estimators import Estimator, Transfer, neighborhoods
from ...estimators.row import Row
from ...estimators.row_function import Criterion
from ...models import Model
from ...runtime.programs import program
from ...runtime.threads import one_blas_thread
from .tabulated import tabulated_basis

# How many of the largest eigenvalues a basis shrinks. A model with no more parameters is whitened entirely.
DEFAULT_RANK = 200
# The most numbers in the directions of those eigenvalues.
_MOST_DIRECTION_NUMBERS = 2**24
# No eigenvalue of the scaled Gram matrix is shrunk to less than this, so that a flat direction gets no huge steps.
_LEAST_EIGENVALUE = 0.01
# The numbers of rows that the scales are measured on. Scores are slow for a user's energy that is evaluated through
# tables of fields and couplings derived from it, so such an energy gets the small sample.
LARGE_SAMPLE = 2048
_SMALL_SAMPLE = 256
# Either sample has fewer rows if they would have more single-site changes in all than this.
_MOST_SIGNS = 2**24
# No user is likely to simulate with this seed. Signs that equalled an image's own bits would not cancel.
_SIGN_SEED = 0x51_6E5
# The Gram matrix is taken on at least the small sample, and on more rows while they hold at most this many cells.
_GRAM_CELLS = 2**15


@dataclass(frozen=True, eq=False)
class Preconditioner:
    """A fit's start, its parameters' scales, and a change of variables under which the Hessian is near the identity.

    It computes in NumPy if its rows are NumPy arrays, and otherwise in JAX, where it may be traced.

    Attributes:
        rows: complete rows that stand for the table, with their single-site changes if those are tabulated.
        theta: the point at which the derivatives are taken, [P].
        ridge, free: each parameter's `l2`, and whether it is estimated.
        row_capacity: the most distinct rows that a table of this shape can have.
    """

    model: Model
    rows: Rows
    theta: Any
    ridge: Any
    free: Any
    row_capacity: int

    @property
    def _xp(self) -> Any:
        return self.rows.weight.__array_namespace__()

    @cached_property
    def start(self) -> np.ndarray:
        """Where a solver should begin, [P]."""
        return self.theta

    @property
    def logit_scale(self) -> np.ndarray:
        """About how far a change of 1 in each parameter moves a log-odds, [P].

        It is the typical size of that derivative d over the rows where d is not zero: (mean |d|^¼ / mean |d|^⅛)^8.
        The low powers keep an outlier from setting it.
        """
        _, eighth_roots, fourth_roots = self._mean_powers
        has_effect = eighth_roots > 0
        return self._xp.where(has_effect, (fourth_roots / self._xp.where(has_effect, eighth_roots, 1)) ** 8, 1)

    @cached_property
    def diagonal(self) -> np.ndarray:
        """About the diagonal of the summed criterion's Hessian, without a penalty, in the variables of `shear`."""
        per_row = self._mean_powers[0] / 4
        of_one_row = self.logit_scale**2 / self.row_capacity
        return self._xp.where(per_row > 0, per_row, of_one_row) * self.rows.weight.sum()

    def shear(self, absorbing: np.ndarray) -> Partial:
        """A linear map to θ that decouples the parameters, and changes only those marked as `absorbing`."""
        return Partial(_identity)

    def basis(self, rank: int = DEFAULT_RANK) -> Partial:
        """A linear map from a solver's variables to θ, in which the criterion is about equally curved everywhere.

        It scales by the diagonal of the log-odds' Gram matrix, and then shrinks the `rank` largest eigenvalues to the
        level of the rest. Large eigenvalues come from features that are not centred. Two rounds of Hessian-vector
        products find them.
        """
        xp = self._xp
        size = self.model.size
        dtype = self.theta.dtype
        total_weight = self.rows.weight.sum()
        scale = self.free / xp.sqrt(self.diagonal + 2 * self.ridge)
        rank = int(min(size, rank, max(_MOST_DIRECTION_NUMBERS // size, 1)))

        def times_scaled_gram(vectors: np.ndarray) -> np.ndarray:
            return (2 * self.ridge * vectors * scale + self._times_gram(vectors * scale) * total_weight) * scale

        vectors = np.random.default_rng(0).normal(size=(rank, size))
        if rank < size:
            vectors = times_scaled_gram(vectors)
        orthonormal = xp.linalg.qr(vectors.T)[0].T
        directions, eigenvalues, _ = xp.linalg.svd(times_scaled_gram(orthonormal).T, full_matrices=False)
        level = eigenvalues[-1].clip(_LEAST_EIGENVALUE)
        shrinkage = xp.sqrt(level / xp.maximum(eigenvalues, level)) - 1
        arrays = (scale / xp.sqrt(level), directions, shrinkage)
        return Partial(_deflated, *(array.astype(dtype) for array in arrays))

    @cached_property
    def constant_basis(self) -> Partial:
        """The basis of an energy that is linear in θ, which serves at every θ. It is kept on the device."""
        with one_blas_thread(numpy_only=True):
            basis = None
            if self.model.size > DEFAULT_RANK and self.model.definition.derived_tables() is not None:
                logit_scale = self.logit_scale.astype(self.theta.dtype)
                basis = tabulated_basis(self.model, self.rows, self.ridge, self.free, logit_scale)
            return jax.device_put(basis or self.basis())

    def _times_gram(self, vectors: np.ndarray) -> np.ndarray:
        """The products of the vectors [K, P] with the mean over the rows of the log-odds' Gram matrix."""
        gram = Criterion(self.model, Estimator(neighborhoods.flips(), GRAM))
        products = _hessian_products(gram, self.theta, self._gram_sample, vectors.astype(self.theta.dtype))
        return -self._xp.asarray(products, float)

    @cached_property
    def _gram_sample(self) -> Rows:
        count = max(_SMALL_SAMPLE, _GRAM_CELLS // len(self.model.sizes))
        sample = self._sample(count)
        return self._packed(sample._replace(data=sample.data._replace(weights=None)), count)

    def _sample(self, count: int) -> Rows:
        """At most `count` random rows, whose weights sum to 1."""
        chosen = np.random.default_rng(0).permutation(len(self.rows.weight))[:count]
        rows = jax.tree.map(lambda array: array[chosen], self.rows)
        return rows._replace(weight=rows.weight / rows.weight.sum().clip(1e-30))

    def _packed(self, sample: Rows, count: int) -> Rows:
        """A sample of at most `count` rows. NumPy rows are padded, so that similar tables share a program."""
        return sample.packed(min(self.row_capacity, count)) if self._xp is np else sample

    @cached_property
    def _mean_powers(self) -> np.ndarray:
        """The mean powers 2, ⅛ and ¼ of |∇ Σ_c ±t_c|, [3, P], where t_c is the log-odds of a single-site change.

        With random signs, the first is Σ_c (∇t_c)² on average.
        """
        signed_sum = Criterion(self.model, Estimator(neighborhoods.flips(), Transfer.from_log_odds(_identity)))
        count = _SMALL_SAMPLE if self.model.definition.derived_tables() else LARGE_SAMPLE
        changes = sum(size - 1 for size in self.model.sizes)
        count = int(np.clip(_MOST_SIGNS // changes, 1, count))
        sample = self._sample(count)
        signs = np.random.default_rng(_SIGN_SEED).choice([-1, 1], (len(sample.weight), changes))
        data = Row(sample.data.x, sample.data.y, signs.astype(self.theta.dtype), changes=sample.data.changes)
        rows = self._packed(sample._replace(data=data), count)
        means = self._xp.asarray(power_sums(signed_sum, self.theta, rows, (2, 0.125, 0.25)), float)
        return self._xp.where(self._xp.isfinite(means).all(axis=0), means, 0)


def _identity(values: Array) -> Array:
    return values


def _deflated(scale: Array, directions: Array, shrinkage: Array, variables: Array) -> Array:
    return scale * (variables + directions @ (shrinkage * (variables @ directions)))


_hessian_products = program(hessian_products)


def _square(t: Array) -> Array:
    t = jnp.where(jnp.isfinite(t), t, 0)  # A forbidden neighbor says nothing about the parameters.
    return -((t - lax.stop_gradient(t)) ** 2) / 8


# A transfer whose Hessian is −∇t ∇tᵀ/4, as pseudolikelihood's is at even odds. Summed over the rows, that is the Gram
# matrix of the log-odds' gradients. It shapes a solver's variables, and its null space is the unidentified directions.
GRAM = Transfer.from_log_odds(_square)


@partial(program, static_argnames="powers")
def power_sums(m: RowFunction, theta: Array, rows: Source, powers: tuple[float, ...]) -> Any:
    """Σ weight·(∇m)^power for each power, elementwise. A power of ½, ¼, ⅛… is taken of the absolute value."""

    def kernel(chunk: Rows) -> list[Array]:
        scores = jax.vmap(score_function(m, theta))(chunk.data)
        return [chunk.weight @ _power(scores, power) for power in powers]

    return rows.reduce(kernel)


def _power(values: Array, power: float) -> Array:
    """A root is taken by repeated square roots, which are much faster than a general power."""
    if power >= 1:
        return values**power
    return jnp.sqrt(abs(_power(values, 2 * power) if power < 0.5 else values))
