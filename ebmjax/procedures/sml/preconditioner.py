"""`sml`'s own optimiser, and the variables in which it steps. A basis is a linear map from such variables to θ."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from ...engine.scores import host_meat
from ...engine.solvers.base import preconditioned, transposed
from ...estimators.sampled_likelihood import minus_energy
from ...fitting.preconditioning import CentredPreconditioner
from ...fitting.problem import Problem
from ...fitting.stochastic import Minibatches, Point
from ...limits import limits

_CURVATURE_CHAINS = 128  # how many chains of a large model give the curvature along a step
_MOST_WHITENED_PARAMETERS = 2000
_DAMPING_ROWS = 100  # a state that occurs in fewer rows takes shorter steps
_FEWEST_ROWS = 20  # a state that occurs in fewer rows counts less in a z score
_LAGGING_Z = 3  # a moment lags if it is this many standard errors off
_MOST_GAIN = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Preconditioned:
    """An `Optimizer` that takes the share `rate` of a step in a basis that whitens the summed loss of `n` rows.

    Collective modes make the likelihood stiffer than the basis knows. So a step never passes the optimum on its line,
    by the curvature that the chains show. At a rate of 0, only the chains move.
    """

    basis: Any
    rate: Any
    n: Any

    def init(self, solver: Minibatches, theta: np.ndarray) -> None:
        return None

    def update(self, solver: Minibatches, point: Point, memory: None) -> tuple[jax.Array, None]:
        return jax.lax.cond(self.rate > 0, lambda: self._step(solver, point), lambda: 0 * point.theta), None

    def _step(self, solver: Minibatches, point: Point) -> jax.Array:
        direction = -preconditioned(self.basis, solver.free, self.n * point.gradient)
        drawn = solver.rows.drawn(point.loss_state)
        if solver.model.size > limits().covariance_parameters:
            drawn = drawn.sliced(0, _CURVATURE_CHAINS)
        energies = jax.vmap(Partial(minus_energy, solver.model), (None, 0))
        slopes = jax.jvp(lambda theta: energies(theta, drawn.data), (point.theta,), (direction,))[1]
        shares = drawn.weight / drawn.mass
        curvature = shares @ (slopes - shares @ slopes) ** 2 + 2 * jnp.sum(solver.ridge * direction**2)
        to_optimum = -point.gradient @ direction / jnp.maximum(curvature, jnp.finfo(direction.dtype).tiny)
        return jnp.minimum(self.rate, to_optimum) * direction


class DampedVariables:
    """Centred features, scaled by their damped variances, for a model whose sites are regressions.

    A step that is safe for the collective modes is far too short for a few strong couplings, such as base pairs. So a
    variable gets a gain, which lengthens its steps, once its moment has been off to one side for two windows.
    """

    def __init__(self, preconditioner: CentredPreconditioner, n: float) -> None:
        self.without_gain = jax.device_put(replace(preconditioner, damping=_DAMPING_ROWS / n).basis())
        self._z_basis = jax.device_put(replace(preconditioner, damping=_FEWEST_ROWS / n).basis())
        self._gain = np.ones_like(preconditioner.theta)
        self._last_z = np.zeros_like(preconditioner.theta)

    @property
    def with_gain(self) -> Partial:
        return Partial(_amplified, self.without_gain, jnp.sqrt(self._gain))

    def adapt(self, gradient: np.ndarray) -> float:
        """Adapt the gains to a window's mean gradient. Return the largest z score that has kept its sign."""
        z = 2**0.5 * np.asarray(transposed(self._z_basis, gradient.astype(self._gain.dtype)))
        has_kept_sign = z * self._last_z >= 0
        is_lagging = has_kept_sign & (np.minimum(abs(z), abs(self._last_z)) > _LAGGING_Z)
        self._gain = np.where(is_lagging, 4 * self._gain, self._gain / 2 * has_kept_sign).clip(1, _MOST_GAIN)
        self._last_z = z
        return float(abs(z).max(where=has_kept_sign, initial=0))


def _amplified(basis: Any, factors: jax.Array, variables: jax.Array) -> jax.Array:
    return basis(factors * variables)


class NaturalVariables(NamedTuple):
    """Variables in which the data's features are uncorrelated.

    Near a good fit the features' covariance is the likelihood's Hessian, so steps in them are nearly Newton's. If it
    has full rank, the rows lie on no face of the features' hull, and the likelihood has one finite maximum.
    """

    basis: Any
    has_full_rank: bool


def natural_variables(problem: Problem, feature_means: jax.Array | None) -> NaturalVariables:
    """The whitened variables of the table's features. There is no basis if those are too many, or depend on θ or y.

    `feature_means` [P] are the features' weighted means over the rows, or None if the features depend on θ.
    """
    if feature_means is None or problem.model.conditional or problem.model.size > _MOST_WHITENED_PARAMETERS:
        return NaturalVariables(None, False)
    free = problem.free
    rows = problem.rows.sample._replace(weight2=problem.rows.sample.weight).packed(problem.rows.capacity)
    means = np.asarray(feature_means, float)
    products = host_meat(Partial(minus_energy, problem.model), jnp.asarray(problem.cast(problem.theta)), rows)
    one_row = problem.scale.observation_weight * problem.scale.logit_scale**2
    curvature = products - problem.table.n * np.outer(means, means) + np.diag(one_row + 2 * problem.ridge)
    values, vectors = np.linalg.eigh(curvature[np.ix_(free, free)] / np.sqrt(np.outer(one_row[free], one_row[free])))
    basis = np.zeros((len(free), len(free)))
    basis[np.ix_(free, free)] = vectors / np.sqrt(np.outer(one_row[free], values.clip(1)))
    has_full_rank = values[0] - 1 > max(1e-3, 100 * np.finfo(problem.dtype).eps * values[-1])
    return NaturalVariables(Partial(_times, jnp.asarray(problem.cast(basis))), bool(has_full_rank))


def newton_variables(problem: Problem, inverse_hessian: np.ndarray) -> Partial:
    """Variables in which the likelihood's sampled Hessian is the identity, so that steps in them are Newton's."""
    free = np.ix_(problem.free, problem.free)
    basis = np.zeros(inverse_hessian.shape)
    basis[free] = np.linalg.cholesky(inverse_hessian[free])
    return Partial(_times, jnp.asarray(problem.cast(basis)))


def _times(matrix: jax.Array, variables: jax.Array) -> jax.Array:
    return matrix @ variables
