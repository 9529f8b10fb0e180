"""H⁻¹ times a vector, without forming H: conjugate gradients on Hessian-vector products."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...runtime.programs import program
from ..loops import device_loop
from ..objective import Objective, RowFunction, prepared

MAX_STEPS = 1000


class Conjugate(NamedTuple):
    """The last sound iterate on the way to u = H⁻¹c, and the direction that would follow it."""

    solution: Array
    residual: Array
    direction: Array
    size: Array  # the preconditioned residual's square
    small_enough: Array
    allowance: Array  # by how much cᵀu may still rise
    sound: Array  # whether every direction so far curved upwards, and by enough for the allowance
    steps: Array

    @property
    def converged(self) -> Array:
        return self.size <= self.small_enough

    @property
    def running(self) -> Array:
        return self.sound & (self.size > self.small_enough)


@program
def transposed(basis: Callable[[Array], Array], gradient: Array) -> Array:
    """A gradient in the solver's variables: Bᵀ·gradient, for the linear map B from those to θ."""
    return jax.vjp(basis, gradient)[1](gradient)[0]


def preconditioned(basis: Callable[[Array], Array], free: Any, gradient: Array) -> Array:
    """BBᵀ·gradient, which is about H⁻¹·gradient."""
    return jnp.where(free, basis(transposed(basis, gradient)), 0)


@program
def start(basis: Any, free: Any, vector: Array, tolerance: Any, allowance: Any = jnp.inf) -> Conjugate:
    """The steps will end once the residual has shrunk by `tolerance`, or before vectorᵀu passes the `allowance`."""
    residual = jnp.where(free, vector, 0)
    direction = preconditioned(basis, free, residual)
    size = residual @ direction
    return Conjugate(
        solution=jnp.zeros_like(vector),
        residual=residual,
        direction=direction,
        size=size,
        small_enough=tolerance**2 * size,
        allowance=jnp.asarray(allowance, size.dtype),
        sound=jnp.bool_(True),
        steps=jnp.int32(0),
    )


def _step(objective: Objective, basis: Any, theta: Array, damping: Any, s: Conjugate) -> Conjugate:
    product = jax.jvp(lambda t: objective.value_and_gradient(t)[1], (theta,), (s.direction,))[1]
    product += damping * s.direction
    length = s.size / (s.direction @ product)
    residual = s.residual - length * product
    scaled = preconditioned(basis, objective.free, residual)
    size, gain = residual @ scaled, length * s.size
    following = s._replace(
        solution=s.solution + length * s.direction,
        residual=residual,
        direction=scaled + size / s.size * s.direction,
        size=size,
        allowance=s.allowance - gain,
    )
    sound = (gain > 0) & (gain < s.allowance) & jnp.isfinite(size)
    return jax.tree.map(partial(jnp.where, sound), following, s)._replace(sound=sound, steps=s.steps + 1)


@program
def advance(
    objective: Objective, basis: Any, theta: Array, state: Conjugate, last_step: Any, damping: Any = 0
) -> Conjugate:
    """Go on to that step at most, with `damping` added to H's diagonal."""
    return device_loop(partial(_step, objective, basis, theta, damping), state, last_step)


def solve(objective: Objective, basis: Any, theta: Array, vector: Array, tolerance: Any, damping: Any = 0) -> Conjugate:
    """Step towards H⁻¹·vector, until the residual has shrunk by `tolerance` or a direction fails to curve upwards."""
    return advance(objective, basis, theta, start(basis, objective.free, vector, tolerance), MAX_STEPS, damping)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Along:
    """m at θ + a·`directions`, to first order in a [K]. Its scores are those of m along the directions [K, P]."""

    m: RowFunction
    theta: Any
    directions: Any

    def __call__(self, a: Array, row: Any) -> Array:
        def value(theta: Array) -> Array:
            return self.m(prepared(self.m)(theta), row)

        return a @ jax.vmap(lambda v: jax.jvp(value, (self.theta,), (v,))[1])(self.directions)
