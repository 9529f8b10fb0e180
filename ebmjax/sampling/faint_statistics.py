"""The check that an infinite parameter's finite stand-in is large enough to forbid states."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine.reduction import map_rows
from ..errors import InputError, listing
from ..models import Model
from ..models.energy import Energy
from ..models.offsets import TOO_FAINT, doubled, finite
from ..runtime.programs import program

_MOST_SITES = 512  # the most sites whose changes are tried
_ENOUGH_PENALTY = 30  # A state that is penalised by this much keeps under 1e-13 of its probability.


def check_statistics_forbid(model: Model, theta: np.ndarray, y: Any) -> None:
    """Raise `InputError` if θ's infinite entries leave some probability to a state that they should forbid.

    A state's penalty is the part of its energy that is due to their stand-ins. The states that are tried differ at one
    site from the state with all sites lowest, or all highest, whichever has the lesser penalty.
    """
    is_infinite = np.isinf(theta)
    if not is_infinite.any():
        return
    highest = np.array(model.sizes) - 1
    sites = np.random.default_rng(0).permutation(len(highest))[:_MOST_SITES]
    penalties = np.asarray(_penalties(model, finite(theta), doubled(theta), y, np.append(-1, sites)))
    penalties = np.where(np.isnan(penalties), np.inf, penalties)
    corner, *changed = penalties[:, np.argmin(penalties[0])]
    if np.isinf(corner):
        return
    rises = np.array(changed) - corner
    rounding = np.sqrt(np.finfo(theta.dtype).eps) * (100 + abs(corner))
    if np.any((abs(rises) > rounding) & (abs(rises) < _ENOUGH_PENALTY)):
        raise InputError(TOO_FAINT.format(listing(model.names[i] for i in np.flatnonzero(is_infinite))))


@program
def _penalties(model: Model, theta: Array, at_double: Array, y: Any, sites: Array) -> Array:
    """The penalties of the lowest and the highest state, each with one site moved a step, [S, 2]. Site −1 is none."""
    highest = np.array(model.sizes) - 1

    def with_change_at(site: Array) -> Array:
        step = jnp.minimum(jnp.arange(len(highest)) == site, highest)
        states = jnp.stack([step, highest - step]).astype(theta.dtype)
        return jax.vmap(Energy.at(model, at_double, y))(states) - jax.vmap(Energy.at(model, theta, y))(states)

    return map_rows(with_change_at, sites)
