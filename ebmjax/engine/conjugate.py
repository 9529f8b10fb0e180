"""H⁻¹ times a vector, without forming H: conjugate gradients on Hessian-vector products."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .objective import Objective, RowFunction, prepared
from .programs import program

MAX_STEPS = 1000


class Conjugate(NamedTuple):
    """A step on the way to u = H⁻¹c. `size` is the preconditioned residual's square, and `gain` cᵀu's last rise."""

    solution: Array
    residual: Array
    direction: Array
    size: Array
    gain: Array


@program
def transposed(basis: Callable[[Array], Array], gradient: Array) -> Array:
    """A gradient in the solver's variables: Bᵀ·gradient, for the linear map B from those to θ."""
    return jax.vjp(basis, gradient)[1](gradient)[0]


def preconditioned(basis: Callable[[Array], Array], free: Any, gradient: Array) -> Array:
    """BBᵀ·gradient, which is about H⁻¹·gradient."""
    return jnp.where(free, basis(transposed(basis, gradient)), 0)


@program
def start(basis: Any, free: Any, contrast: Array) -> Conjugate:
    residual = jnp.where(free, contrast, 0)
    direction = preconditioned(basis, free, residual)
    return Conjugate(jnp.zeros_like(contrast), residual, direction, residual @ direction, jnp.zeros((), contrast.dtype))


@program
def advance(objective: Objective, basis: Any, theta: Array, s: Conjugate, damping: Any = 0) -> Conjugate:
    """One step, with `damping` added to H's diagonal. Where that curves downwards, `gain` is not positive."""
    product = jax.jvp(lambda t: objective.value_and_gradient(t)[1], (theta,), (s.direction,))[1]
    product += damping * s.direction
    length = s.size / (s.direction @ product)
    residual = s.residual - length * product
    scaled = preconditioned(basis, objective.free, residual)
    size = residual @ scaled
    return Conjugate(
        s.solution + length * s.direction, residual, scaled + size / s.size * s.direction, size, length * s.size
    )


class Solved(NamedTuple):
    """The last sound iterate, the direction that would follow it, and whether the residual met the tolerance."""

    solution: Array
    direction: Array
    converged: Array


def solve(objective: Objective, basis: Any, theta: Array, vector: Array, tolerance: Any, damping: Any = 0) -> Solved:
    """Step towards H⁻¹·vector, until the residual has shrunk by `tolerance` or a direction fails to curve upwards."""
    first = start(basis, objective.free, vector)
    small_enough = tolerance**2 * first.size

    def unfinished(carry: tuple[Conjugate, Array, Array]) -> Array:
        state, steps, curved = carry
        return curved & (state.size > small_enough) & (steps < MAX_STEPS)

    def step(carry: tuple[Conjugate, Array, Array]) -> tuple[Conjugate, Array, Array]:
        state, steps, _ = carry
        following = advance(objective, basis, theta, state, damping)
        curved = (following.gain > 0) & jnp.isfinite(following.size)
        return jax.tree.map(lambda new, old: jnp.where(curved, new, old), following, state), steps + 1, curved

    last, _, _ = lax.while_loop(unfinished, step, (first, jnp.int32(0), jnp.bool_(True)))
    return Solved(last.solution, last.direction, last.size <= small_enough)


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
