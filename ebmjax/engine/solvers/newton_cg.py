"""Newton's method for a Hessian that is too large to form."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from ..objective import Objective
from . import conjugate
from .base import Proposal, Solver
from .linesearch import Point

_RESIDUAL = 0.03  # Conjugate gradients stop once the residual has shrunk by this factor.
_DAMPING = 1e-2  # as a multiple of `Scale.min_curvature`


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NewtonCG(Solver):
    """Each step solves H·direction = −g roughly, by preconditioned conjugate gradients on Hessian-vector products."""

    name = "newton-cg"
    patience = 8

    def propose(self, objective: Objective, point: Point, length: Array, memory: None) -> Proposal:
        damping = _DAMPING * self.scale.min_curvature(0.0, point.theta.dtype)
        solved = conjugate.solve(objective, self.basis, point.theta, -point.gradient, _RESIDUAL, damping)
        # If the very first conjugate direction has negative curvature, there is no solution. Step along that direction.
        return Proposal(jnp.where(solved.solution.any(), solved.solution, solved.direction))
