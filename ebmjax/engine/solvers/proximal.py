"""A solver for criteria with a lasso penalty: spectral proximal gradient steps (Wright, Nowak and Figueiredo, 2009).

The criterion may be a sum of blocks that share no parameter, as a nodewise fit's is. They are evaluated together, but
each has its own step length and its own end.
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

_MEMORY = 8  # a step must improve on the worst of this many values before it


class Geometry(NamedTuple):
    """Variables in which plain gradient steps do well.

    `shear` is a linear map from them to θ that leaves penalised entries as they are. `metric` [P] is about the
    Hessian's diagonal in them, and is the same throughout each group. `block` [P] gives each parameter's block, and
    `unit` is that of `Scale`.
    """

    shear: Callable[[Array], Array]
    metric: Any
    block: Any
    unit: Any


class Descent(NamedTuple):
    """A point. `loss` is minus the criterion, without penalties. It and the fields after it have an entry per block."""

    theta: Array
    gradient: Array  # of the smooth part, in the geometry's variables
    loss: Array
    length: Array
    decrement: Array  # the proximal gradient's norm in the metric, which stands in for the Newton decrement
    running: Array
    values: Array  # [_MEMORY, B], the latest first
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
    """Minimise `objective` plus `norm` over the `running` blocks. The row function gives a term per block."""
    shear, metric, block, unit = geometry
    eps = float(jnp.finfo(theta.dtype).eps)

    def by_block(values: Array) -> Array:
        return values.sum(keepdims=True) if len(length) == 1 else jax.ops.segment_sum(values, block, len(length))

    def proposal(s: Descent) -> Array:
        step = s.length[block] / metric
        return jnp.where(objective.free, norm.shrunk(s.theta - step * s.gradient, step) - s.theta, 0)

    def advance(s: Descent) -> Descent:
        first = s.steps < 0  # evaluates the start, so that the criterion is compiled once
        move = jnp.where(s.running[block] & ~first, proposal(s), 0)
        theta = s.theta + shear(move)
        total, slope = total_and_gradient(objective.m, theta, objective.rows)
        (gradient,) = jax.vjp(shear, move)[1](jnp.where(objective.free, 2 * objective.ridge * theta - slope, 0))
        value = by_block(objective.ridge * theta**2 + jnp.where(theta == 0, 0, norm.terms(theta))) - total
        change = jnp.where(move != 0, gradient - s.gradient, 0)
        # sᵀs, sᵀy and yᵀy in the metric, for the move s and the gradient's change y (Barzilai and Borwein, 1988).
        ss, sy, yy = map(by_block, (metric * move**2, move * change, change**2 / metric))
        enough = s.values.max(axis=0) - 1e-4 * ss / s.length + eps**0.75 * abs(value)
        better = first | (value <= enough) & jnp.isfinite(yy)
        # Of their two lengths, take the short one where they disagree, which damps the stiff directions.
        long, short = ss / sy, sy / yy
        spectral = jnp.where(sy > 0, jnp.where(short < 0.6 * long, short, long), 2 * s.length)
        length = jnp.where(better, spectral, s.length / 4).clip(1e-12, 1e8)
        values = jnp.where(first, value, jnp.concatenate([value[None], s.values[:-1]]))
        s = s._replace(
            theta=jnp.where(better[block], theta, s.theta),
            gradient=jnp.where(better[block], gradient, s.gradient),
            loss=jnp.where(better, -total, s.loss),
            length=jnp.where(ss > 0, length, s.length),
            values=jnp.where(better, values, s.values),
            steps=s.steps + 1,
        )
        plain = proposal(s._replace(length=jnp.ones_like(length)))
        decrement = jnp.sqrt(by_block(metric * plain**2))
        # No step goes further than a few log-odds.
        logit_change = jnp.sqrt(by_block((plain * unit) ** 4) ** 0.5)
        length = jnp.minimum(s.length, 4 / logit_change)
        return s._replace(length=length, decrement=decrement, running=running & s.running & (decrement >= tol))

    zeros = jnp.zeros_like(length)
    every_block = jnp.ones_like(running)  # the start is evaluated even if none is to move
    start = Descent(
        theta, jnp.zeros_like(theta), zeros, length, zeros, every_block, jnp.tile(zeros, (_MEMORY, 1)), jnp.int32(-1)
    )
    return device_loop(advance, start, max_steps)
