"""The two passes over the stages: forward to sum or maximise, and backward to choose states.

All tables here are log-weights, which are −inf where a state is forbidden.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .alignment import row_major_strides, shape_in_parts
from .stages import EliminationStage, Inflow

Reduction = Callable[[Array], Array]

# A sum over at most this many states is written out term by term, which XLA vectorises better than a reduction.
_UNROLLED_STATES = 8


def log_sum_exp(joint: Array) -> Array:
    """log Σ exp over axis 0. Where every term is −inf, so is the result, and all its derivatives are zero."""
    if len(joint) <= _UNROLLED_STATES:
        # The derivative of `jnp.unstack` takes twice as long as that of a split.
        terms = [term[0] for term in jnp.split(joint, len(joint))]
        largest = functools.reduce(jnp.maximum, map(lax.stop_gradient, terms))
        total = sum(jnp.exp(_without(term, largest)) for term in terms)
    else:
        largest = lax.stop_gradient(joint).max(axis=0)
        total = jnp.exp(_without(joint, largest)).sum(axis=0)
    return jnp.log(total + (largest == -jnp.inf)) + largest


def maximum(joint: Array) -> Array:
    """The largest entry along axis 0."""
    return joint.max(axis=0)


def _without(table: Array, level: Array) -> Array:
    """The table less its largest entry, `level`. A table that is all −inf stays so."""
    return table - jnp.where(level == -jnp.inf, 0, level)


def _is_range(indices: np.ndarray) -> bool:
    return bool((np.diff(indices) == 1).all())


def _take(array: Array, rows: np.ndarray) -> Array:
    """These rows of an array. A slice is used where it can be, since its derivative needs no scatter."""
    return array[int(rows[0]) : int(rows[-1]) + 1] if _is_range(rows) else array[rows]


def _received(inflow: Inflow, source: Array, step_count: int) -> Array:
    """The sum of the inflow's aligned tables at each step, [steps, *alignment.shape]."""
    aligned = jax.vmap(inflow.alignment)(_take(source, inflow.rows), inflow.alignment.offsets)
    if _is_range(inflow.steps):
        return jnp.pad(aligned, [(int(inflow.steps[0]), step_count - 1 - int(inflow.steps[-1])), *[(0, 0)] * 3])
    return jax.ops.segment_sum(aligned, inflow.steps, step_count)


def _run_stage(
    stage: EliminationStage, sources: list[Array], fields: Array, reduce: Reduction
) -> tuple[Array, Array, Array]:
    """Each step's level [steps], its message less that level [steps, M], and its clique's table [steps, Q, M].

    Taking the level out keeps messages near zero, and so keeps float32 exact on long chains. The level keeps its
    derivative, or the messages' derivatives would grow with the chain instead.
    """
    # Tables of different shapes are added only inside the loop, where the sum is one clique and not all of them.
    site_fields = _take(fields, stage.cliques[:, 0])[:, : stage.shape[0], None, None]
    local = {site_fields.shape: site_fields}
    for inflow in stage.inflows:
        received = _received(inflow, sources[inflow.source], len(stage.cliques))
        local[received.shape] = local[received.shape] + received if received.shape in local else received
    has_branches = stage.depth > 1
    is_one_path = not has_branches and stage.moves.has_children[1:].all()

    def step(stack: Array, inputs: Any) -> tuple[Array, tuple[Array, Array, Array]]:
        tables, move, offsets = inputs
        incoming = stack[move.slot if has_branches else 0]
        if not is_one_path:
            incoming = jnp.where(move.has_children, incoming, 0)
        joint = jnp.broadcast_to(sum(tables.values(), incoming), shape_in_parts(stage.shape))
        joint = joint.reshape(stage.shape[0], -1)
        message = reduce(joint)
        level = message.max()
        message = _without(message, level)
        outgoing = stage.to_parent(message, offsets)
        if not has_branches:
            return outgoing[None], (level, message, joint)
        outgoing += jnp.where(move.has_elder_sibling, stack[move.parent_slot], 0)
        sibling_level = jnp.where(move.has_elder_sibling, outgoing.max(), 0)
        stack = lax.dynamic_update_index_in_dim(stack, _without(outgoing, sibling_level), move.parent_slot, 0)
        return stack, (level + sibling_level, message, joint)

    empty = jnp.zeros_like(site_fields, shape=(stage.depth, *stage.to_parent.shape))
    return lax.scan(step, empty, (local, stage.moves, stage.to_parent.offsets))[1]


def forward(
    stages: Sequence[EliminationStage], tables: Sequence[Array], fields: Array, reduce: Reduction
) -> tuple[Array, list[Array]]:
    """Reduce over all states the sum of the flattened `tables` and of the sites' `fields` [D, Q].

    Returns the result, and each stage's tables of cliques, which the compiler drops if they are not used.
    """
    sources = list(tables)
    total = jnp.zeros((), fields.dtype)
    joints = []
    for stage in stages:
        levels, messages, joint = _run_stage(stage, sources, fields, reduce)
        total += levels.sum()
        sources.append(messages)
        joints.append(joint)
    return total, joints


def backward(
    stages: Sequence[EliminationStage], joints: Sequence[Array], count: int, choose: Callable[[Array, Array], Array]
) -> Array:
    """`count` configurations [count, D], whose sites are set in the reverse order of their elimination.

    `choose(site, log_weights)` picks the site's states from their log-weights [Q, count], given the sites already set.
    """
    states = jnp.zeros((sum(len(stage.cliques) for stage in stages), count), jnp.int32)

    def step(states: Array, inputs: Any) -> tuple[Array, None]:
        site, separator, strides, joint = inputs
        cells = (states[separator] * strides[:, None]).sum(axis=0)
        return states.at[site].set(choose(site, joint[:, cells]).astype(jnp.int32)), None

    for stage, joint in zip(reversed(stages), reversed(joints), strict=True):
        separators = stage.cliques[:, 1:]
        strides = row_major_strides(stage.shape[1:]) * (separators >= 0)
        states, _ = lax.scan(step, states, (stage.cliques[:, 0], separators, strides, joint), reverse=True)
    return states.T
