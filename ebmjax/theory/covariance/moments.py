"""The expected score, H and J over weighted rows: the second step towards Σ. These functions are pure."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...engine.objective import score_function, total_hessian
from ...engine.rows import Rows
from ...estimators.consistency import is_consistent
from ...estimators.estimator import is_likelihood
from ...estimators.fast_hessians import has_site_blocks
from ...estimators.row import Row
from ...estimators.row_function import Criterion
from ...estimators.sampled_likelihood import minus_energy
from ...models import Model
from ...runtime.programs import program

_SCALE_ROWS = 256  # the rows from which each parameter's scale is estimated


class Moments(NamedTuple):
    """Weighted sums over rows, as JAX or NumPy arrays, which may have leading axes. m is the criterion of one row.

    Attributes:
        score, H, J: the sums of ∇m [P], of ∇²m [P, P] and of ∇m ∇mᵀ [P, P].
        squared_scale: a typical (∂E/∂θ)² for each parameter, [P].
        response: Cov(∇m, ∇E), [P, P]. A consistent estimator has E_θ[∇m] = 0 at every θ, and differentiating that
            identity shows that its response equals H.
    """

    score: Any
    H: Any
    J: Any
    squared_scale: Any
    response: Any

    @classmethod
    def of_likelihood(cls, information: Array, squared_scale: Array) -> "Moments":
        """The likelihood's moments at the true parameters, where −H and J are both the Fisher information."""
        return cls(jnp.zeros_like(squared_scale), -information, information, squared_scale, -information)

    def restricted(self, free: np.ndarray) -> "Moments":
        """The moments of the parameters in this mask."""
        return self.at(np.flatnonzero(free))

    def at(self, places: Any) -> "Moments":
        """The moments of the parameters with these increasing indices, which may be traced."""
        if len(places) == self.score.shape[-1]:
            return self
        h, j, response = (matrix[..., places[:, None], places] for matrix in (self.H, self.J, self.response))
        return Moments(self.score[..., places], h, j, self.squared_scale[..., places], response)

    def is_finite(self) -> bool:
        """Whether every entry of H and J is finite, for moments on the host."""
        return bool(np.isfinite(self.H).all() and np.isfinite(self.J).all())

    def min_curvature(self, matrix: Any) -> Any:
        """The threshold [P] below which a direction of H or J counts as flat, since it may be rounding error.

        It is relative to the matrix's diagonal. A diagonal entry may itself be rounding error, so a thousandth of the
        largest entry is added to each, after allowing for the parameters' scales.
        """
        xp = matrix.__array_namespace__()
        rounding = 1e-5 if self._is_float32 else 1e-11
        diagonal = abs(matrix.diagonal(0, -2, -1))
        squared_scale = xp.where(self.squared_scale > 0, self.squared_scale, 1)
        largest = (diagonal / squared_scale).max(axis=-1, keepdims=True)
        return rounding * (diagonal + 1e-3 * squared_scale * xp.where(largest > 0, largest, 1))

    def is_biased(self) -> Any:
        """Whether the exact expected score differs from zero, at these parameters or at others nearby.

        Nearby parameters count because an estimator that shrinks towards a point has no bias at that point, and a Σ
        there that beats the likelihood's. In float64, a bias that passes this test would take 10^14 rows to show.
        """
        tolerance = 1e-6 if self._is_float32 else 1e-14
        is_biased_here = self.score**2 > tolerance * (self.J.diagonal(0, -2, -1) + self.min_curvature(self.J))
        # H − response is the derivative of the expected score as the true parameters and θ move together.
        size = abs(self.H.diagonal(0, -2, -1)) + 1e5 * self.min_curvature(self.H)
        is_biased_nearby = (self.H - self.response) ** 2 > 100 * tolerance * size[..., None] * size[..., None, :]
        return is_biased_here.any(axis=-1) | is_biased_nearby.any(axis=(-2, -1))

    @property
    def _is_float32(self) -> bool:
        return self.squared_scale.dtype.itemsize < 8


class ScoreSums(NamedTuple):
    """Weighted sums of 1, of the score s = ∇m, of s sᵀ, of ∇E and of s ∇Eᵀ. The last two may be None."""

    weight: Any
    score: Any
    score_squares: Any
    energy_gradient: Any = None
    products: Any = None

    def response(self) -> Any:
        """Cov(∇m, ∇E) times the total weight, [P, P]."""
        return self.products - self.score[:, None] * self.energy_gradient / self.weight


def energy_gradients(model: Model, theta: Array, rows: Row) -> Array:
    """∇E of each row, [N, P]."""
    return -jax.vmap(partial(jax.grad(minus_energy, 1), model, theta))(rows)


def score_sums(m: Criterion, theta: Array, rows: Rows, *, with_energy: bool = True) -> ScoreSums:
    """The sums that need only first derivatives. Those that involve ∇E are left out unless `with_energy`."""
    score = score_function(m, theta)

    def kernel(chunk: Rows) -> ScoreSums:
        scores = jax.vmap(score)(chunk.data)
        weighted = chunk.weight[:, None] * scores
        sums = ScoreSums(chunk.weight.sum(), chunk.weight @ scores, weighted.T @ scores)
        if not with_energy:
            return sums
        gradients = energy_gradients(m.model, theta, chunk.data)
        return sums._replace(energy_gradient=chunk.weight @ gradients, products=weighted.T @ gradients)

    return rows.reduce(kernel)


@partial(program, static_argnames="is_model_distribution")
def moments(m: Criterion, theta: Array, rows: Rows, is_model_distribution: bool = False) -> Moments:
    """The moments of a criterion at θ. The criterion is taken as the mean over a row's components.

    `is_model_distribution` says that the rows and their weights are exactly the model's distribution at θ. A consistent
    estimator's response then serves as H, which saves second derivatives where those are slow.
    """
    is_proven = is_consistent(m.estimator, m.model.sizes)
    response_is_hessian = is_model_distribution and is_proven and not has_site_blocks(m)
    # The likelihood's response is −J. Another consistent estimator's response is needed only if it serves as H.
    with_energy = not is_proven or (response_is_hessian and not is_likelihood(m.estimator))
    sums = score_sums(m, theta, rows, with_energy=with_energy)
    response = sums.response() if with_energy else -sums.score_squares
    hessian = response if response_is_hessian else total_hessian(m, theta, rows)

    components = m.estimator.neighborhood.count(m.model.sizes)
    hessian = (hessian + hessian.T) / (2 * components)
    return Moments(
        score=sums.score / components,
        H=hessian,
        J=sums.score_squares / components**2,
        squared_scale=sums.weight * _squared_scale(m.model, theta, rows),
        response=hessian if is_proven else response / components,
    )


def _squared_scale(model: Model, theta: Array, rows: Rows) -> Array:
    """The unweighted mean of (∂E/∂θ)² over some of the rows, [P]."""
    data = rows.data
    if len(rows.weight) > _SCALE_ROWS:
        chosen = np.random.default_rng(0).choice(len(rows.weight), _SCALE_ROWS, replace=False)
        data = jax.tree.map(lambda array: array[chosen], data)
    return jnp.mean(energy_gradients(model, theta, data) ** 2, axis=0)


@partial(program, static_argnames="run_length")
def likelihood_moments_from_runs(model: Model, theta: Array, rows: Rows, run_length: int) -> Moments:
    """The likelihood's moments from draws of the model, without Z: −H = J = Cov(∇E | y).

    The rows come in runs of `run_length` independent draws that share a y, and each run is centred by its own mean.
    """
    runs, weights = jax.tree.map(
        lambda array: array.reshape(-1, run_length, *array.shape[1:]), (rows.data, rows.weight)
    )
    run_weight = weights.mean(axis=1)
    # Within a run the weights are equal, but their derivatives in θ need not be.
    relative_weights = weights / jnp.where(run_weight > 0, run_weight, 1)[:, None]

    def kernel(chunk: Rows) -> tuple[Array, Array]:
        draws, relative_weight = chunk.data
        gradients = jax.vmap(partial(energy_gradients, model, theta))(draws)
        weight = (chunk.weight[:, None] * relative_weight).ravel()
        means = (relative_weight[..., None] * gradients).mean(axis=1, keepdims=True)
        centred = (gradients - means).reshape(len(weight), -1)
        information = (weight[:, None] * centred).T @ centred * run_length / (run_length - 1)
        return information, weight @ gradients.reshape(len(weight), -1) ** 2

    return Moments.of_likelihood(*Rows((runs, relative_weights), run_weight, run_weight).reduce(kernel))
