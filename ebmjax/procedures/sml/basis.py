"""The variables in which `sml` takes its steps."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from ...engine.objective import total_and_gradient
from ...engine.scores import meat
from ...engine.solvers.conjugate import transposed
from ...estimators.sampled_likelihood import minus_energy
from ...fitting.preconditioning import CentredPreconditioner
from ...fitting.problem import Problem
from ...runtime.programs import program

_MOST_PARAMETERS = 2000
_DAMPING_ROWS = 100  # a state that fewer rows have takes shorter steps
_FEWEST_ROWS = 20  # and one that fewer have counts less in a z score
_LAGGING = 3  # errors
_MOST_GAIN = 16


class Damped:
    """Centred features, scaled by their damped variances, for a model whose sites are regressions.

    A step that is safe for the collective modes is far too short for a few strong couplings, such as base pairs. So a
    variable takes longer steps once its moment has stayed off to one side for two windows.
    """

    def __init__(self, preconditioner: CentredPreconditioner, n: float) -> None:
        self.plain = jax.device_put(replace(preconditioner, damping=_DAMPING_ROWS / n).basis())
        self._standard = jax.device_put(replace(preconditioner, damping=_FEWEST_ROWS / n).basis())
        self._gain = np.ones_like(preconditioner.theta)
        self._last = np.zeros_like(preconditioner.theta)

    @property
    def basis(self) -> Partial:
        return Partial(_amplified, self.plain, jnp.sqrt(self._gain))

    def follow(self, gradient: np.ndarray) -> float:
        """Adapt to a window's mean gradient. Give the largest z score that has kept its sign since the last window."""
        z = 2**0.5 * np.asarray(transposed(self._standard, gradient.astype(self._gain.dtype)))
        has_kept_sign = z * self._last >= 0
        is_lagging = has_kept_sign & (np.minimum(abs(z), abs(self._last)) > _LAGGING)
        self._gain = np.where(is_lagging, 4 * self._gain, self._gain / 2 * has_kept_sign).clip(1, _MOST_GAIN)
        self._last = z
        return float(abs(z).max(where=has_kept_sign, initial=0))


def _amplified(basis: Any, factors: jax.Array, variables: jax.Array) -> jax.Array:
    return basis(factors * variables)


class Natural(NamedTuple):
    """Variables in which the data's features are uncorrelated.

    Near a good fit the features' covariance is the likelihood's Hessian, so steps in them are nearly Newton's. If it
    has full rank, the rows lie on no face of the features' hull, and the likelihood has one finite maximum.
    """

    basis: Any
    has_full_rank: bool


def natural_variables(problem: Problem) -> Natural | None:
    """None where the features are too many, or depend on θ or y."""
    if not problem.is_linear or problem.model.conditional or problem.model.size > _MOST_PARAMETERS:
        return None
    free, n = problem.free, problem.table.n
    rows = problem.rows.sample._replace(weight2=problem.rows.sample.weight).packed(problem.rows.capacity)
    total, products = (
        np.asarray(a, float) for a in _sums(Partial(minus_energy, problem.model), problem.cast(problem.theta), rows)
    )
    one_row = problem.scale.observation_weight * problem.scale.logit_scale**2
    curvature = products - np.outer(total, total) / n + np.diag(one_row + 2 * problem.ridge)
    values, vectors = np.linalg.eigh(curvature[np.ix_(free, free)] / np.sqrt(np.outer(one_row[free], one_row[free])))
    basis = np.zeros((len(free), len(free)))
    basis[np.ix_(free, free)] = vectors / np.sqrt(np.outer(one_row[free], values.clip(1)))
    has_full_rank = values[0] - 1 > max(1e-3, 100 * np.finfo(problem.dtype).eps * values[-1])
    return Natural(Partial(_times, jnp.asarray(problem.cast(basis))), bool(has_full_rank))


def newton_variables(problem: Problem, inverse_hessian: np.ndarray) -> Partial:
    """Variables in which the likelihood's sampled Hessian is the identity, so that steps in them are Newton's."""
    free = np.ix_(problem.free, problem.free)
    basis = np.zeros(inverse_hessian.shape)
    basis[free] = np.linalg.cholesky(inverse_hessian[free])
    return Partial(_times, jnp.asarray(problem.cast(basis)))


@program
def _sums(m: Any, theta: Any, rows: Any) -> tuple[jax.Array, jax.Array]:
    return total_and_gradient(m, theta, rows)[1], meat(m, theta, rows)


def _times(matrix: jax.Array, variables: jax.Array) -> jax.Array:
    return matrix @ variables
