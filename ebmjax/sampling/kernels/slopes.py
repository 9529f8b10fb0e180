"""An energy together with an estimate of every single-site change, for about the price of one gradient."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from ...models.energy import Energy
from ...models.tracing.jaxprs import evaluate
from ..sweeps import has_cheap_changes


def energy_and_slopes(energy: Energy, x: Array) -> Callable[[Array], tuple[Array, Array]]:
    """The function from the states to their energy and its *slopes*. x gives only the type of the states.

    The slopes [D, max q] estimate the energy with each site set to each state, up to a constant for each site. They are
    the model's own site energies if those are cheap. Otherwise they are the gradient in the states' indicators, or
    else in x, or else zero.
    """
    model = energy.model
    if model.site_energies is not None and (model.definition.is_built_in or has_cheap_changes(energy, x)):
        return lambda x: (energy(x), energy.site_energies(x))
    for method in (_by_indicators, _by_states):
        with suppress(Exception):  # A trace may hold anything, such as a callback, which has no derivative.
            return partial(_evaluated, jax.make_jaxpr(partial(method, energy))(x))
    return lambda x: (energy(x), jnp.zeros((len(x), max(energy.sizes)), x.dtype))


def _evaluated(jaxpr: object, x: Array) -> tuple[Array, Array]:
    value, slopes = evaluate(jaxpr, [x])
    return value, slopes


def _by_indicators(energy: Energy, x: Array) -> tuple[Array, Array]:
    from ...models.structure.indicators import with_indicators

    shifted = with_indicators(energy, x, energy.sizes)
    if shifted is None:
        return _by_states(energy, x)
    return jax.value_and_grad(shifted, argnums=1)(x, jnp.zeros((len(x), max(energy.sizes)), x.dtype))


def _by_states(energy: Energy, x: Array) -> tuple[Array, Array]:
    value, gradient = jax.value_and_grad(energy)(x)
    return value, gradient[:, None] * jnp.arange(max(energy.sizes), dtype=x.dtype)
