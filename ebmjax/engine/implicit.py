"""The derivative of a minimum, by the implicit function theorem and not through the solver's steps.

At a minimum the gradient g(θ, a) is 0 for every value of the objective's arguments a, so dθ = −H⁻¹·(∂g/∂a)·da.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .objective import Objective


def differentiable_minimum(objective: Objective, theta: Array, times_inverse: Callable[[Array], Array]) -> Array:
    """θ, which minimises the objective, with derivatives of any order in all that the objective reads.

    `times_inverse` multiplies a vector by H⁻¹ at θ. It is not differentiated, and gives NaN where there is no minimum.
    The derivative is then NaN too, unless the caller makes no use of θ.
    """

    def gradient(point: Array) -> Array:
        return objective.value_and_gradient(point)[1]

    def guarded_inverse(_: Callable[[Array], Array], vector: Array) -> Array:
        return jnp.where(vector.any(), times_inverse(vector), 0)

    def tangent_solve(times_hessian: Callable[[Array], Array], vector: Array) -> Array:
        return lax.custom_linear_solve(times_hessian, vector, guarded_inverse, symmetric=True)

    return lax.custom_root(gradient, theta, lambda _, root: root, tangent_solve)
