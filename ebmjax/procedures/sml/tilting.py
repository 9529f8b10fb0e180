"""Weights for `sml`'s draws, under which their moments match the data's.

For a nonlinear energy, H holds the difference of the data's and the draws' mean ∇²E. At the maximum that is right. But
`sml` stops a fraction of a standard error short, and what is left can swamp a weakly determined parameter's curvature.
So the draws are tilted by a step of Fisher scoring, which stands for going the rest of the way.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ...engine.objective import Objective
from ...engine.reduction import map_rows
from ...engine.rows import Rows
from ...engine.solvers import conjugate
from ...estimators.row import Row
from ...estimators.sampled_likelihood import minus_energy
from ...fitting.problem import Problem
from ...models import Model
from ...runtime.programs import program

_GROUP = 64  # draws that are compared with each other, where there is no y
_MOST_STEPS = 30  # of conjugate gradients
_TOLERANCE = 0.01
_MOST_VARIANCE = 0.1  # of the log-weights; beyond it, too few draws would count


def matching_tilts(problem: Problem, likelihood: Objective, theta: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """A log-weight for each of the draws, [K] or with y [rows, K]. `likelihood` is the sampled one, with no tilts."""
    if problem.model.conditional:
        groups = Row(draws, problem.rows.sample.data.y)
        weight = problem.rows.sample.weight
    else:
        groups = Row(np.resize(draws, (math.ceil(len(draws) / _GROUP), _GROUP, draws.shape[-1])))
        weight = problem.cast(np.full(len(groups.x), problem.rows.sample.weight.sum() / len(groups.x)))
    tilts = _tilts(problem.model, likelihood, problem.cast(theta), Rows(groups, weight, weight), problem.basis(theta))
    return np.resize(np.asarray(tilts, float), draws.shape[:-1])


def _log_probability_changes(model: Model, theta: Array, step: Array, group: Row) -> Array:
    """What a step adds to the log-probability of each draw in a group, to first order."""
    energies = jax.vmap(lambda point, x: minus_energy(model, point, Row(x, group.y)), (None, 0))
    changes = jax.jvp(lambda point: energies(point, group.x), (theta,), (step,))[1]
    return changes - changes.mean()


def _fisher_quadratic(model: Model, theta: Array, step: Array, group: Row) -> Array:
    """Minus half the variance of the changes in log-probability.

    Its Hessian in the step is minus one row's Fisher information.
    """
    return -jnp.mean(_log_probability_changes(model, theta, step, group) ** 2) / 2


@program
def _tilts(model: Model, likelihood: Objective, theta: Array, groups: Rows, basis: Any) -> Array:
    """The changes in the draws' log-probabilities under a step of Fisher scoring, found by conjugate gradients."""
    fisher = Objective(Partial(_fisher_quadratic, model, theta), groups, likelihood.ridge, likelihood.free)
    mismatch = -likelihood.value_and_gradient(theta)[1]
    start = conjugate.start(basis, likelihood.free, mismatch, _TOLERANCE, _MOST_VARIANCE * groups.mass)
    step = conjugate.advance(fisher, basis, jnp.zeros_like(theta), start, _MOST_STEPS).solution
    return map_rows(Partial(_log_probability_changes, model, theta, step), groups.data)
