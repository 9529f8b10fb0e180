"""Preconditioned L-BFGS, which needs only gradients."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..objective import Objective
from .base import Proposal, Solver
from .linesearch import Point

# The history holds pairs of a step and a gradient change. A long one pays on hard problems, but each pair costs 16
# bytes a parameter. So the number of pairs is `_HISTORY_ENTRIES`/P, within these bounds.
_HISTORY_ENTRIES = 2**22
_FEWEST_PAIRS = 5
_MOST_PAIRS = 30


class _Memory(NamedTuple):
    """The last point and the last direction in the variables u, and optax's history of steps and gradient changes."""

    position: Array
    direction: Array
    history: Any


def _two_loop_recursion(size: int) -> Any:
    import optax

    return optax.scale_by_lbfgs(memory_size=int(np.clip(_HISTORY_ENTRIES // size, _FEWEST_PAIRS, _MOST_PAIRS)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LBFGS(Solver):
    """optax's L-BFGS in the variables u of θ = θ₀ + basis(u)."""

    name = "lbfgs"

    def initial_memory(self, theta: Array) -> _Memory:
        zeros = jnp.zeros_like(theta)
        history = _two_loop_recursion(theta.size).init(zeros)
        return _Memory(zeros, zeros, history._replace(weights_memory=history.weights_memory.astype(theta.dtype)))

    def propose(self, objective: Objective, point: Point, length: Array, memory: _Memory) -> Proposal:
        position = memory.position + length * memory.direction
        (gradient,) = jax.vjp(self.basis, position)[1](point.gradient)
        # A step without positive curvature would spoil the approximation, so it is recorded as a step of length zero.
        history = memory.history
        is_curved = (gradient - history.updates) @ (position - history.params) > 0
        history = history._replace(
            params=jnp.where(is_curved, history.params, position),
            updates=jnp.where(is_curved, history.updates, gradient),
        )
        scaled_gradient, next_history = _two_loop_recursion(position.size).update(gradient, history, position)
        # optax would shrink the first step to length 1, but the basis has already scaled it.
        direction = -jnp.where(history.count == 0, gradient, scaled_gradient)
        step = jnp.where(objective.free, self.basis(direction), 0)
        return Proposal(step, _Memory(position, direction, next_history))
