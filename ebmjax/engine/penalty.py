"""The penalty of the lasso and of the group lasso."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class GroupNorm(NamedTuple):
    """The penalty Σ_g strength_g·‖θ_g‖, over groups g of parameters.

    Attributes:
        strength: the strength of each parameter's group, [P].
        group: the number of each parameter's group, [P]. If it is None, each parameter is a group, as in the lasso.
    """

    strength: Any
    group: Any = None

    def norms(self, theta: Array) -> Array:
        """The norm of each parameter's group, [P]."""
        if self.group is None:
            return abs(theta)
        return jnp.sqrt(jax.ops.segment_sum(theta**2, self.group, theta.size))[self.group]

    def gradient(self, theta: Array) -> Array:
        """The penalty's gradient, [P]. It is taken as 0 in a group that is at zero."""
        norms = self.norms(theta)
        return jnp.where(norms > 0, self.strength * (theta / norms), 0)

    def terms(self, theta: Array) -> Array:
        """Each parameter's share of the penalty, [P]. Their sum is the penalty."""
        return self.gradient(theta) * theta

    def hessian(self, theta: Array) -> Array:
        """The penalty's Hessian, [P, P], if there are groups. It is taken as 0 in a group that is at zero."""
        norms = self.norms(theta)
        direction = jnp.where(norms > 0, theta / norms, 0)
        curvature = jnp.where(norms > 0, self.strength / norms, 0)
        is_same_group = self.group == self.group[:, None]
        return jnp.diag(curvature) - jnp.where(is_same_group, jnp.outer(curvature * direction, direction), 0)

    def shrunk(self, theta: Array, step: Array) -> Array:
        """The proximal map, which gives exact zeros. The step lengths [P] must be equal within each group."""
        norms = self.norms(theta)
        threshold = step * self.strength
        return jnp.where(norms > threshold, theta * (1 - threshold / norms), 0)
