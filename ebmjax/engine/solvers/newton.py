"""Newton's method, with the Hessian formed and factored at every step."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from ..objective import Objective
from .base import Proposal, Solver
from .linesearch import Point

# The damping is a multiple of `Scale.min_curvature`. It grows tenfold until the Cholesky factorisation succeeds.
_FIRST_DAMPING = 1e-2
_MAX_DAMPING = 1e30


def restricted_to_free(hessian: Array, free: Any, min_curvature: Array) -> Array:
    """The Hessian [P, P] with each fixed parameter uncoupled from the others, and given ample curvature."""
    free = jnp.broadcast_to(free, min_curvature.shape)
    return jnp.where(free & free[:, None], hessian, 0) + jnp.diag(jnp.where(free, 0, 1e3 * min_curvature))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Newton(Solver):
    """Newton's method, damped as far as it takes to make the Hessian positive definite."""

    name = "newton"
    patience = 8
    uses_basis = False
    forms_hessian = True

    def initial_memory(self, theta: Array) -> Array:
        return jnp.zeros((theta.size, theta.size), theta.dtype)

    def propose(self, objective: Objective, point: Point, length: Array, memory: Array) -> Proposal:
        hessian = objective.hessian(point.theta)
        diagonal = jnp.diag(hessian)
        min_curvature = self.scale.min_curvature(diagonal, hessian.dtype)
        restricted = restricted_to_free(hessian, objective.free, min_curvature)

        def has_failed(attempt: tuple[Array, Array]) -> Array:
            damping, lower = attempt
            return jnp.isnan(jnp.diag(lower)).any() & (damping < _MAX_DAMPING)

        def factor_with_more_damping(attempt: tuple[Array, Array]) -> tuple[Array, Array]:
            damping = 10 * attempt[0]
            return damping, lax.linalg.cholesky(restricted + jnp.diag(damping * min_curvature), symmetrize_input=False)

        no_attempt = (jnp.asarray(_FIRST_DAMPING / 10, hessian.dtype), jnp.full_like(hessian, jnp.nan))
        damping, lower = lax.while_loop(has_failed, factor_with_more_damping, no_attempt)
        degenerate = (damping > 0.5) | jnp.any(jnp.diag(lower) ** 2 < min_curvature)
        return Proposal(-cho_solve((lower, True), point.gradient), hessian, diagonal, degenerate)
