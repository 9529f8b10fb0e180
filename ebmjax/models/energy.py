"""`Energy`: a model's energy as a function of the states alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jax import Array

from .conditionals import Colours, Tables
from .model import Model
from .shortcuts.routes import USUAL_BATCH, Batch, Request, Route, cheapest_route, one_site_energies


@dataclass(frozen=True, eq=False)
class Energy:
    """A frozen model's energy at fixed parameters and one row of y. `Definition` describes each method in full.

    `batch` says how many rows ask for changes together.
    """

    model: Model
    params: Any
    y: Any = None
    batch: Batch = USUAL_BATCH

    @classmethod
    def at(cls, model: Model, theta: Array, y: Any = None) -> Self:
        """The energy at the flat parameters θ."""
        return cls(model, model.unflatten(theta), y)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.model.sizes

    def __call__(self, x: Array) -> Array:
        return self.model.definition.energy(self.params, x, self.y)

    def route(self, x: Array, sites: Any, states: Array) -> Route:
        """The fastest route to the energies of x with the blocks' `sites` [C, K] in their new `states` [C, M, K]."""
        return cheapest_route(self.model.definition, self._request(x, sites, states))

    def _request(self, x: Array, sites: Any, states: Array) -> Request:
        batch = self.batch
        if isinstance(sites, np.ndarray):
            batch = Batch(batch.rows)
        elif not batch.has_own_sites:  # They are a chunk of a row that is too large to share its work with others.
            batch = Batch(rows=1)
        return Request(self.params, self.y, x, sites, states, batch)

    def changes(self, route: Route, x: Array, sites: Any, states: Array) -> Array:
        """The change in energy, [C, M], when each block's sites take each of its new states."""
        return route.prepare(self.params, self.y)(x, sites, states).changes

    def site_energies(self, x: Array) -> Array:
        """The energies [D, max q] of x with each site set to each state. Each site's may be off by a constant."""
        return self.model.definition.site_energies(self.params, x, self.y)

    def one_site_energies(self) -> Callable[[Array, Array], Array]:
        """The function from x and a site to the energies [max q] of that site's states, up to a constant."""
        return one_site_energies(self.model.definition, self.params, self.y, batch=USUAL_BATCH)

    def sweep_structure(self, x: Array) -> Tables | Colours | None:
        """The structure that makes a Gibbs sweep fast, if there is any. x gives only the dtype of the states."""
        return self.model.definition.sweep_structure(self.params, x, self.y)

    @property
    def block_sweep(self) -> Callable[[Array, Array], Array] | None:
        """The function from a random key and x to x after a Gibbs sweep, if that is faster than site by site."""
        return self.model.definition.block_sweep(self.params)
