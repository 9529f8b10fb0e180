"""The ratio for a row with missing sites, which are summed out of its numerator and its denominator."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..models import Model
from ..sampling.enumeration import all_states
from .log_ratio import Ratio
from .neighborhoods.base import Neighborhood, Union, listed_ratio, pick
from .neighborhoods.single import SiteChanges
from .row import Row


class Marginal(Model):
    """The model of one row's observed sites: −log Σ exp(−E) over the sites `absent` [K], which is padded with −1.

    It holds traced arrays, so it lives within one evaluation of that row.
    """

    def __init__(self, model: Model, absent: Array, dtype: Any) -> None:
        self.model = model
        self.sizes = model.sizes
        states = all_states([max(self.sizes)] * len(absent))
        place = jax.nn.one_hot(absent, len(self.sizes), dtype=dtype)
        self.missing = place.any(axis=0)
        self._real = jnp.all(states < jnp.where(absent < 0, 1, jnp.asarray(self.sizes)[absent]), axis=1)
        self._completions = states.astype(dtype) @ place * self._real[:, None]

    def completed(self, params: Any, x: Array, y: Any) -> tuple[Array, Array]:
        """Each way to fill in the row, and its energy, which is infinite for padding."""
        rows = jnp.where(self.missing, self._completions, x)
        return rows, jnp.where(self._real, jax.vmap(lambda row: self.model._energy(params, row, y))(rows), jnp.inf)

    def _energy(self, params: Any, x: Array, y: Any) -> Array:
        return -jax.nn.logsumexp(-self.completed(params, x, y)[1])

    def _has_site_energies(self, y: Any) -> bool:
        """Derived ones do not serve: a completion may be impossible, and changes from it then have no digits."""
        return self.model.site_energies is not None

    def _block_changes(self, *arguments: Any) -> None:
        """Summing out joins the terms, so whole energies must serve."""

    def _site_energies(self, params: Any, x: Array, y: Any) -> Array:
        rows, energies = self.completed(params, x, y)
        states = np.arange(max(self.sizes))
        local = jax.vmap(lambda row: self.model._site_energies(params, row, y))(rows)
        local = jnp.where((states < np.array(self.sizes)[:, None]) & ~self.missing[:, None], local, 0)
        changes = local - jnp.sum(local * (x[:, None] == states), axis=2, keepdims=True)
        return -jax.nn.logsumexp(-energies[:, None, None] - changes, axis=0)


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
