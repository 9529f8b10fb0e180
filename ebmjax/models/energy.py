"""`Energy`: a model's energy as a function of the states alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jax import Array

from .conditionals import Colours, Tables
from .model import Model


@dataclass(frozen=True, eq=False)
class Energy:
    """A frozen model's energy at fixed parameters and one row of y. `Definition` describes each method in full."""

    model: Model
    params: Any
    y: Any = None

    @classmethod
    def at(cls, model: Model, theta: Array, y: Any = None) -> Self:
        """The energy at the flat parameters θ."""
        return cls(model, model.unflatten(theta), y)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.model.sizes

    def __call__(self, x: Array) -> Array:
        return self.model.definition.energy(self.params, x, self.y)

    @property
    def has_site_energies(self) -> bool:
        """Whether `site_energies` may be called."""
        return self.model.definition.has_site_energies(self.y)

    def site_energies(self, x: Array) -> Array:
        """The energies [D, max q] of x with each site set to each state. Each site's may be off by a constant."""
        return self.model.definition.site_energies(self.params, x, self.y)

    def one_site_energies(self) -> Callable[[Array, Array], Array]:
        """The function from x and a site to the energies [max q] of that site's states, up to a constant."""
        return self.model.definition.one_site_energies(self.params, self.y)

    def block_changes(self, x: Array, sites: np.ndarray, states: Array) -> Array | None:
        """The change in energy, [C, M], when each block's sites take each of its states, if that has a shortcut."""
        return self.model.definition.block_changes(self.params, x, self.y, sites, states)

    def sweep_structure(self, x: Array) -> Tables | Colours | None:
        """The structure that makes a Gibbs sweep fast, if there is any. x gives only the dtype of the states."""
        return self.model.definition.sweep_structure(self.params, x, self.y)

    @property
    def block_sweep(self) -> Callable[[Array, Array], Array] | None:
        """The function from a random key and x to x after a Gibbs sweep, if that is faster than site by site."""
        return self.model.definition.block_sweep(self.params)
