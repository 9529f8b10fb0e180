"""The ratio for a row with missing sites, which are summed out of its numerator and its denominator."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from ..models import Model
from ..models.marginal import Marginal
from .log_ratio import Ratio
from .neighborhoods.base import Neighborhood, Union, listed_ratio, pick
from .neighborhoods.single import SiteChanges
from .row import Row


def observed_model(model: Model, row: Row, dtype: Any) -> Model:
    """The model of the sites that this row has."""
    return model if row.missing_sites is None else Marginal(model, row.missing_sites, dtype)


def marginal_ratio(
    neighborhood: Neighborhood, model: Marginal, params: Any, x: Array, y: Any, components: Any
) -> Ratio:
    """Over the members that change observed sites alone. x is 0 at the others.

    Sets that partition the states still do so within that slice, so a consistent estimator stays one.
    """
    if isinstance(neighborhood, Union):
        both = (neighborhood.first, neighborhood.second)
        return Ratio.joined([marginal_ratio(part, model, params, x, y, slice(None)) for part in both], components)
    if isinstance(neighborhood, SiteChanges):
        ratio = neighborhood.ratio(model, params, x, y, components)
        return ratio._replace(active=~model.missing[pick(neighborhood.shifts(model.sizes)[0], components)])
    others, mask = neighborhood.members(model.sizes, x, components)
    return listed_ratio(model, params, x, y, others, mask & ~jnp.any(model.missing & (others != x), axis=-1))
