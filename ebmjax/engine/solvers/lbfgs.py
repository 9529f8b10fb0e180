"""Preconditioned L-BFGS, which needs only gradients.

optax's version keeps two more vectors, and its history in the precision of θ. That doubles the memory of a large fit.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...limits import limits
from ..objective import Objective
from .base import Proposal, Solver, transposed
from .linesearch import Point

# The history holds pairs of a step and a gradient change. A long one pays on hard problems, but each pair costs up to
# 16 bytes a parameter. So the number of pairs is `_HISTORY_ENTRIES`/P, within these bounds.
_HISTORY_ENTRIES = 2**22
_FEWEST_PAIRS = 5
_MOST_PAIRS = 30


class _Memory(NamedTuple):
    """What L-BFGS remembers, in the variables u.

    Attributes:
        gradient, direction: those of the last point, [P].
        steps, changes: the last few steps and the changes in the gradient over them, [pairs, P]. See `_with_row`.
        weights: one over each pair's inner product, or 0 if the pair is not to be used.
        newest: the row of the last pair.
    """

    gradient: Array
    direction: Array
    steps: Array
    changes: Array
    weights: Array
    newest: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LBFGS(Solver):
    """L-BFGS in the variables u of θ = θ₀ + basis(u)."""

    name = "lbfgs"

    def initial_memory(self, theta: Array) -> _Memory:
        pairs = int(np.clip(_HISTORY_ENTRIES // theta.size, _FEWEST_PAIRS, _MOST_PAIRS))
        is_packed = theta.dtype == jnp.float32 and theta.size >= limits().packed_history_parameters
        zeros = jnp.zeros_like(theta)
        history = jnp.zeros((pairs, theta.size), jnp.uint16 if is_packed else theta.dtype)
        return _Memory(zeros, zeros, history, history, jnp.zeros(pairs, theta.dtype), jnp.int32(0))

    def propose(self, objective: Objective, point: Point, length: Array, memory: _Memory) -> Proposal:
        gradient = transposed(self.basis, point.gradient)
        step = length * memory.direction
        change = gradient - memory.gradient
        curvature = step @ change
        # A step without positive curvature would spoil the approximation, so it is recorded as a step of length zero.
        is_curved = curvature > 0
        newest = (memory.newest + 1) % len(memory.weights)
        steps = _with_row(memory.steps, newest, jnp.where(is_curved, step, 0))
        changes = _with_row(memory.changes, newest, jnp.where(is_curved, change, 0))
        weights = memory.weights.at[newest].set(jnp.where(is_curved, 1 / curvature, 0))
        memory = _Memory(gradient, memory.direction, steps, changes, weights, newest)

        # Without a last step, the basis alone scales the direction.
        direction = -_times_inverse_hessian(memory, jnp.where(is_curved, curvature / (change @ change), 1))
        return Proposal(jnp.where(objective.free, self.basis(direction), 0), memory._replace(direction=direction))


def _times_inverse_hessian(memory: _Memory, identity_scale: Array) -> Array:
    """The memory's gradient times the approximation of H⁻¹, by the two-loop recursion (Nocedal and Wright, 7.4)."""
    pairs = len(memory.weights)
    newest_first = (memory.newest - jnp.arange(pairs, dtype=jnp.int32)) % pairs

    def remove_pair(vector: Array, row: Array) -> tuple[Array, Array]:
        share = memory.weights[row] * (_row(memory.steps, row) @ vector)
        return vector - share * _row(memory.changes, row), share

    def restore_pair(vector: Array, row_and_share: tuple[Array, Array]) -> tuple[Array, None]:
        row, share = row_and_share
        correction = share - memory.weights[row] * (_row(memory.changes, row) @ vector)
        return vector + correction * _row(memory.steps, row), None

    vector, shares = lax.scan(remove_pair, memory.gradient, newest_first)
    return lax.scan(restore_pair, identity_scale * vector, (newest_first, shares), reverse=True)[0]


def _with_row(history: Array, row: Array, vector: Array) -> Array:
    """The history with the vector in this row. A history of integers holds bfloat16's bits, which any file can store.

    That rounding changes only the directions that are tried, and not the optimum.
    """
    if history.dtype == jnp.uint16:
        vector = lax.bitcast_convert_type(vector.astype(jnp.bfloat16), jnp.uint16)
    return lax.dynamic_update_index_in_dim(history, vector, row, axis=0, allow_negative_indices=False)


def _row(history: Array, row: Array) -> Array:
    """The vector that `_with_row` put in this row."""
    vector = lax.dynamic_index_in_dim(history, row, keepdims=False, allow_negative_indices=False)
    if history.dtype == jnp.uint16:
        return lax.bitcast_convert_type(vector, jnp.bfloat16).astype(jnp.float32)
    return vector
