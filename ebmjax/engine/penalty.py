"""The lasso and the group lasso."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class GroupNorm(NamedTuple):
    """Σ_g strength_g·‖θ_g‖. Each parameter has its group's `strength` [P]. Without `group` [P], each is on its own."""

    strength: Any
    group: Any = None

    def norms(self, theta: Array) -> Array:
        """Each parameter's group's."""
        if self.group is None:
            return abs(theta)
        return jnp.sqrt(jax.ops.segment_sum(theta**2, self.group, theta.size))[self.group]

    def gradient(self, theta: Array) -> Array:
        """0 for a group at zero."""
        norms = self.norms(theta)
        return jnp.where(norms > 0, self.strength * (theta / norms), 0)

    def terms(self, theta: Array) -> Array:
        """The penalty, shared out among the parameters."""
        return self.gradient(theta) * theta

    def hessian(self, theta: Array) -> Array:
        norms = self.norms(theta)
        unit, curvature = (jnp.where(norms > 0, a / norms, 0) for a in (theta, self.strength))
        return jnp.diag(curvature) - (self.group == self.group[:, None]) * jnp.outer(curvature * unit, unit)

    def shrunk(self, theta: Array, step: Array) -> Array:
        """The proximal map for a step length that is the same throughout each group. It gives exact zeros."""
        norms, pull = self.norms(theta), step * self.strength
        return jnp.where(norms > pull, theta * (1 - pull / norms), 0)
