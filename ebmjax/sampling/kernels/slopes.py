"""An energy together with its gradient's estimate of every single-site change."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ...models.energy import Energy

# From the states [D] to the energy, and the estimated energies [D, max q] with each site set to each state. Each site's
# estimates may be off by a constant.
EnergyAndSlopes = Callable[[Array], tuple[Array, Array]]


def energy_and_slopes(energy: Energy) -> EnergyAndSlopes:
    """The function that gives the energy and its slopes, for the price of one gradient."""

    def evaluate(x: Array) -> tuple[Array, Array]:
        value, gradient = jax.value_and_grad(energy)(x)
        return value, gradient[:, None] * jnp.arange(max(energy.sizes), dtype=x.dtype)

    return evaluate
