"""A solver for criteria with a lasso penalty: spectral proximal gradient steps (Wright, Nowak and Figueiredo, 2009).

The criterion may be a sum of blocks that share no parameter, as a nodewise fit's is. They are evaluated together, but
each has its own step length and stops on its own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...runtime.programs import program
from ..loops import device_loop
from ..objective import Objective, total_and_gradient
from ..penalty import GroupNorm

_MEMORY = 8  # A step must improve on the worst of this many values before it.
_SUFFICIENT_DECREASE = 1e-4
_MAX_LOGIT_CHANGE = 4  # in one step, roughly
_LENGTH_RANGE = (1e-12, 1e8)


class Geometry(NamedTuple):
    """A change of variables that preconditions the gradient steps.

    Attributes:
        shear: a linear map from these variables to θ. It leaves the penalised parameters as they are.
        metric: about the Hessian's diagonal in these variables, [P]. It is equal within each group of the penalty.
        block: the number of each parameter's block, [P].
        logit_scale: how far a change of 1 in each parameter moves a row's log-odds.
    """

    shear: Callable[[Array], Array]
    metric: Any
    block: Any
    logit_scale: Any


class Descent(NamedTuple):
    """The solver's state, for B blocks.

    Attributes:
        theta: the last accepted point, [P].
        gradient: the gradient of the objective's smooth part, [P], in the geometry's variables.
        loss: minus each block's criterion, without penalties, [B].
        length: each block's next step length, [B].
        decrement: the proximal gradient's norm in the metric, [B], which stands in for the Newton decrement.
        running: whether each block takes another step, [B].
        values: each block's penalised values at its last accepted points, [_MEMORY, B], with the latest first.
    """

    theta: Array
    gradient: Array
    loss: Array
    length: Array
    decrement: Array
    running: Array
    values: Array
    steps: Array


@program
def descend(
    objective: Objective,
    norm: GroupNorm,
    geometry: Geometry,
    theta: Array,
    length: Array,
    running: Array,
    tol: Any,
    max_steps: Any,
) -> Descent:
    """Minimise `objective` plus `norm` over the `running` blocks [B], from θ and the step lengths `length` [B].

    The objective's row function must give one term for each block.
    """
    shear, metric, block, logit_scale = geometry
    block_count = len(length)
    eps = float(jnp.finfo(theta.dtype).eps)

    def block_sums(values: Array) -> Array:
        return values.sum(keepdims=True) if block_count == 1 else jax.ops.segment_sum(values, block, block_count)

    def proximal_move(state: Descent) -> Array:
        step = state.length[block] / metric
        return jnp.where(objective.free, norm.shrunk(state.theta - step * state.gradient, step) - state.theta, 0)

    def step(state: Descent) -> Descent:
        is_first = state.steps < 0  # The first step only evaluates the start, so that the criterion is compiled once.
        move = jnp.where(state.running[block] & ~is_first, proximal_move(state), 0)
        theta = state.theta + shear(move)
        criterion, slope = total_and_gradient(objective.m, theta, objective.rows)
        (gradient,) = jax.vjp(shear, move)[1](jnp.where(objective.free, 2 * objective.ridge * theta - slope, 0))
        value = block_sums(objective.ridge * theta**2 + jnp.where(theta == 0, 0, norm.terms(theta))) - criterion

        # sᵀs, sᵀy and yᵀy in the metric, for the move s and the gradient's change y (Barzilai and Borwein, 1988).
        change = jnp.where(move != 0, gradient - state.gradient, 0)
        ss = block_sums(metric * move**2)
        sy = block_sums(move * change)
        yy = block_sums(change**2 / metric)
        rounding = eps**0.75 * abs(value)
        highest_accepted = state.values.max(axis=0) - _SUFFICIENT_DECREASE * ss / state.length + rounding
        is_accepted = is_first | ((value <= highest_accepted) & jnp.isfinite(yy))

        # Where these two step lengths disagree, take the short one, which damps the directions of high curvature.
        long = ss / sy
        short = sy / yy
        spectral = jnp.where(short < 0.6 * long, short, long)
        after_success = jnp.where(sy > 0, spectral, 2 * state.length)
        length = jnp.where(is_accepted, after_success, state.length / 4).clip(*_LENGTH_RANGE)
        values = jnp.where(is_first, value, jnp.concatenate([value[None], state.values[:-1]]))
        state = state._replace(
            theta=jnp.where(is_accepted[block], theta, state.theta),
            gradient=jnp.where(is_accepted[block], gradient, state.gradient),
            loss=jnp.where(is_accepted, -criterion, state.loss),
            length=jnp.where(ss > 0, length, state.length),
            values=jnp.where(is_accepted, values, state.values),
            steps=state.steps + 1,
        )

        full_move = proximal_move(state._replace(length=jnp.ones_like(length)))
        decrement = jnp.sqrt(block_sums(metric * full_move**2))
        # The 4-norm stands in for a block's largest change in the log-odds.
        logit_change = jnp.sqrt(block_sums((full_move * logit_scale) ** 4) ** 0.5)
        return state._replace(
            length=jnp.minimum(state.length, _MAX_LOGIT_CHANGE / logit_change),
            decrement=decrement,
            running=running & state.running & (decrement >= tol),
        )

    zeros = jnp.zeros_like(length)
    start = Descent(
        theta=theta,
        gradient=jnp.zeros_like(theta),
        loss=zeros,
        length=length,
        decrement=zeros,
        running=jnp.ones_like(running),  # The start is evaluated even if no block is to move.
        values=jnp.tile(zeros, (_MEMORY, 1)),
        steps=jnp.int32(-1),
    )
    return device_loop(step, start, max_steps)
