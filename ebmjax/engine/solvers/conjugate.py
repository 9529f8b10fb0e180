"""H⁻¹ times a vector, without forming H: conjugate gradients on Hessian-vector products."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...runtime.programs import program
from ..loops import device_loop
from ..objective import Objective, RowFunction, prepared
from .base import preconditioned

MAX_STEPS = 1000


class Conjugate(NamedTuple):
    """The state of conjugate gradients on H·u = c.

    Attributes:
        solution: the last valid iterate u, [P].
        residual: c − H·u.
        direction: the direction of the next step.
        squared_residual: the residual's squared norm in the preconditioner's metric.
        target: the `squared_residual` at which the steps have converged.
        allowance: by how much cᵀu may still rise.
        is_valid: whether every direction so far had positive curvature, and no step exceeded the allowance.
    """

    solution: Array
    residual: Array
    direction: Array
    squared_residual: Array
    target: Array
    allowance: Array
    is_valid: Array
    steps: Array

    @property
    def converged(self) -> Array:
        return self.squared_residual <= self.target

    @property
    def running(self) -> Array:
        return self.is_valid & (self.squared_residual > self.target)


@program
def start(basis: Any, free: Any, vector: Array, tolerance: Any, allowance: Any = jnp.inf) -> Conjugate:
    """The state before the first step towards u = H⁻¹·vector, over the `free` parameters.

    The steps will end once the residual has shrunk by the factor `tolerance`, or before vectorᵀu exceeds `allowance`.
    """
    residual = jnp.where(free, vector, 0)
    direction = preconditioned(basis, free, residual)
    squared_residual = residual @ direction
    return Conjugate(
        solution=jnp.zeros_like(vector),
        residual=residual,
        direction=direction,
        squared_residual=squared_residual,
        target=tolerance**2 * squared_residual,
        allowance=jnp.asarray(allowance, squared_residual.dtype),
        is_valid=jnp.bool_(True),
        steps=jnp.int32(0),
    )


def _step(objective: Objective, basis: Any, theta: Array, damping: Any, state: Conjugate) -> Conjugate:
    product = jax.jvp(lambda point: objective.value_and_gradient(point)[1], (theta,), (state.direction,))[1]
    product += damping * state.direction
    length = state.squared_residual / (state.direction @ product)
    residual = state.residual - length * product
    scaled_residual = preconditioned(basis, objective.free, residual)
    squared_residual = residual @ scaled_residual
    gain = length * state.squared_residual  # the rise in cᵀu
    stepped = state._replace(
        solution=state.solution + length * state.direction,
        residual=residual,
        direction=scaled_residual + squared_residual / state.squared_residual * state.direction,
        squared_residual=squared_residual,
        allowance=state.allowance - gain,
    )
    is_valid = (gain > 0) & (gain < state.allowance) & jnp.isfinite(squared_residual)
    kept = jax.tree.map(partial(jnp.where, is_valid), stepped, state)
    return kept._replace(is_valid=is_valid, steps=state.steps + 1)


@program
def advance(
    objective: Objective, basis: Any, theta: Array, state: Conjugate, last_step: Any, damping: Any = 0
) -> Conjugate:
    """Continue to `last_step` at most. H is the objective's Hessian at θ, with `damping` added to its diagonal."""
    return device_loop(partial(_step, objective, basis, theta, damping), state, last_step)


def solve(objective: Objective, basis: Any, theta: Array, vector: Array, tolerance: Any, damping: Any = 0) -> Conjugate:
    """Step towards H⁻¹·vector, until the residual has shrunk by `tolerance` or the curvature is not positive."""
    return advance(objective, basis, theta, start(basis, objective.free, vector, tolerance), MAX_STEPS, damping)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Along:
    """The row function m at θ + a·`directions`, to first order in a [K].

    Its scores are the scores of m along the directions [K, P].
    """

    m: RowFunction
    theta: Any
    directions: Any

    def __call__(self, a: Array, row: Any) -> Array:
        def value(theta: Array) -> Array:
            return self.m(prepared(self.m)(theta), row)

        return a @ jax.vmap(lambda v: jax.jvp(value, (self.theta,), (v,))[1])(self.directions)
