"""The ratio for a row with missing sites, which are summed out of its numerator and its denominator."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from ..models import Model
from ..models.energy import Energy
from ..models.marginal import Marginal
from . import equations
from .log_ratio import Ratio
from .neighborhoods.base import Neighborhood, Union, pick
from .neighborhoods.single import SiteChanges
from .row import Row


def observed_energy(model: Model, theta: Array, row: Row) -> Energy:
    """The energy of the row's observed sites, with any missing sites summed out."""
    if row.missing_sites is None:
        return Energy.at(model, theta, row.y)
    return Marginal(model, model.unflatten(theta), row.y, absent=row.missing_sites)


def marginal_ratio(neighborhood: Neighborhood, energy: Marginal, x: Array, components: Any) -> Ratio:
    """R over the members that change only observed sites. x is 0 at the missing sites.

    Sets that partition all the states also partition those of the observed sites, so a consistent estimator stays
    consistent.
    """
    if isinstance(neighborhood, Union):
        both = (neighborhood.first, neighborhood.second)
        return Ratio.joined([marginal_ratio(part, energy, x, slice(None)) for part in both], components)
    if isinstance(neighborhood, SiteChanges):
        ratio = neighborhood.ratio(energy, x, components)
        return ratio._replace(active=~energy.missing[pick(neighborhood.shifts(energy.sizes)[0], components)])
    others, mask = neighborhood.members(energy.sizes, x, components)
    return equations.ratio(energy, x, others, mask & ~jnp.any(energy.missing & (others != x), axis=-1))
