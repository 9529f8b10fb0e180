"""The ratio for a row with missing sites, which are summed out of its numerator and its denominator."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..models import Model
from ..models.energy import Energy
from ..models.factors import Elimination
from ..models.marginal import Marginal, narrow_elimination
from . import equations
from .log_ratio import Ratio
from .neighborhoods.base import Neighborhood, Union, pick
from .neighborhoods.chained import Chains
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
        return neighborhood.joined(
            lambda part, chosen: marginal_ratio(part, energy, x, chosen), energy.sizes, components
        )
    if isinstance(neighborhood, SiteChanges):
        ratio = neighborhood.ratio(energy, x, components)
        return ratio._replace(active=~energy.missing[pick(neighborhood.shifts(energy.sizes)[0], components)])
    if isinstance(neighborhood, Chains) and (elimination := narrow_elimination(energy.model, energy.y)):
        in_chain = np.stack([np.isin(np.arange(len(x)), chain) for chain in neighborhood.chains])
        return ratio_by_elimination(elimination, energy, x, pick(in_chain, components))
    others, mask = neighborhood.members(energy.sizes, x, components)
    return equations.ratio(energy, x, others, mask & ~jnp.any(energy.missing & (others != x), axis=-1))


def ratio_by_elimination(elimination: Elimination, energy: Marginal, x: Array, in_block: Any) -> Ratio:
    """R for each block of sites, given as a mask [C, D]. All the sums are taken in one batch.

    R is the sum over the missing sites, as a share of the sum over those and the block's sites.
    """
    clamp = energy.clamp(x)
    clamps = jnp.vstack([clamp, jnp.where(in_block, -1, clamp)])
    log_sums = jax.vmap(lambda held: elimination.log_sum(energy.params, energy.y, held))(clamps)
    has_observed_site = jnp.any(in_block & ~energy.missing, axis=1)
    log_r = jnp.where(has_observed_site, log_sums[0] - log_sums[1:], -1)  # Any value serves where it is not counted.
    return Ratio.from_log_r(log_r)._replace(active=has_observed_site)
