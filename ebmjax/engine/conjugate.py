"""The sandwich for a few contrasts, without H: conjugate gradients on Hessian-vector products."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .objective import Objective, RowFunction, prepared


class Conjugate(NamedTuple):
    """A step on the way to u = H⁻¹c. `size` is the preconditioned residual's square, and `gain` cᵀu's last rise."""

    solution: Array
    residual: Array
    direction: Array
    size: Array
    gain: Array


@jax.jit
def transposed(basis: Callable[[Array], Array], gradient: Array) -> Array:
    """A gradient in the solver's variables: Bᵀ·gradient, for the linear map B from those to θ."""
    return jax.vjp(basis, gradient)[1](gradient)[0]


def preconditioned(basis: Callable[[Array], Array], free: Any, gradient: Array) -> Array:
    """BBᵀ·gradient, which is about H⁻¹·gradient."""
    return jnp.where(free, basis(transposed(basis, gradient)), 0)


@jax.jit
def start(basis: Any, free: Any, contrast: Array) -> Conjugate:
    residual = jnp.where(free, contrast, 0)
    direction = preconditioned(basis, free, residual)
    return Conjugate(jnp.zeros_like(contrast), residual, direction, residual @ direction, jnp.zeros((), contrast.dtype))


@jax.jit
def advance(objective: Objective, basis: Any, theta: Array, s: Conjugate) -> Conjugate:
    """Where H is not positive definite along the direction, `gain` is not positive."""
    product = jax.jvp(lambda t: objective.value_and_gradient(t)[1], (theta,), (s.direction,))[1]
    length = s.size / (s.direction @ product)
    residual = s.residual - length * product
    scaled = preconditioned(basis, objective.free, residual)
    size = residual @ scaled
    return Conjugate(
        s.solution + length * s.direction, residual, scaled + size / s.size * s.direction, size, length * s.size
    )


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
