"""BFGS from a known inverse Hessian, for a problem that is close to one that has been solved."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..objective import Objective
from .base import Proposal, Solver
from .linesearch import Point


class _Memory(NamedTuple):
    """The approximation of H⁻¹, [P, P], with θ and the gradient at the last point."""

    inverse: Array
    theta: Array
    gradient: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BFGS(Solver):
    """BFGS, whose first approximation of H⁻¹ is `inverse_hessian` [P, P]. That must be zero for fixed parameters."""

    inverse_hessian: Any = None

    name = "bfgs"
    patience = 8
    uses_basis = False

    def initial_memory(self, theta: Array) -> _Memory:
        return _Memory(self.inverse_hessian, theta, jnp.zeros_like(theta))

    def propose(self, objective: Objective, point: Point, length: Array, memory: _Memory) -> Proposal:
        step = point.theta - memory.theta
        gradient_change = point.gradient - memory.gradient
        curvature = step @ gradient_change
        rho = jnp.where(curvature > 0, 1 / curvature, 0)  # A step without positive curvature changes nothing.
        # The BFGS update, written as the symmetric rank-two term s·wᵀ + w·sᵀ for the step s.
        predicted_step = memory.inverse @ gradient_change
        w = rho * ((1 + rho * gradient_change @ predicted_step) / 2 * step - predicted_step)
        inverse = memory.inverse + (step[:, None] * w + w[:, None] * step)
        return Proposal(inverse @ -point.gradient, _Memory(inverse, point.theta, point.gradient))
