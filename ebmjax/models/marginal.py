"""An energy with some of its sites summed out: by listing their states if those are few, or else by elimination."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.missing import MOST_COMPLETIONS
from ..errors import InputError
from ..keywords import Keyword
from ..limits import limits
from .energy import Energy
from .factors import Elimination
from .model import Model
from .shortcuts.routes import WHOLE_ENERGIES, Route, by_whole_energies, cheapest_route, whole_energies

_STATES_PER_CELL = 4  # A graph is narrow if the model has at least this many states for each cell of its elimination.


def narrow_elimination(model: Model, y: Any) -> Elimination | None:
    """The frozen model's elimination, if it takes far less work than listing the states. `y` is one row of y."""
    elimination = model.definition.elimination(y)
    if elimination is None or elimination.plan.cells * _STATES_PER_CELL > math.prod(model.sizes[:64]):
        return None
    return elimination


def cost_in_energies(elimination: Elimination) -> float:
    """About how many evaluations of the energy take as long as one pass of the elimination."""
    return elimination.plan.cells / len(elimination.plan.sizes)


def elimination_for_missing(model: Model, y: Any, missing_count: int) -> Elimination | None:
    """The elimination that sums out this many of a row's sites, or None if their joint states are to be listed."""
    completions = max(model.sizes) ** missing_count
    if completions <= limits().listed_completions:
        return None
    elimination = narrow_elimination(model, y)
    if completions <= MOST_COMPLETIONS:
        return elimination if elimination and cost_in_energies(elimination) < completions else None
    if elimination is None:
        raise InputError(
            f"A row lacks {missing_count:,} cells, whose joint states are too many to list, and no narrow graph of the "
            f"model was found to sum them over. Leave such rows out with a lower {Keyword('max_missing')}."
        )
    return elimination


@dataclass(frozen=True, eq=False, kw_only=True)
class Marginal(Energy):
    """The energy of one row's observed sites: −log Σ exp(−E) over the sites `absent` [K], which is padded with −1.

    Only estimators may use it. The methods for samplers that it inherits do not sum the absent sites out.
    """

    absent: Array

    @cached_property
    def elimination(self) -> Elimination | None:
        """The elimination that sums the absent sites out, or None if their states are listed."""
        return elimination_for_missing(self.model, self.y, len(self.absent))

    def clamp(self, x: Array) -> Array:
        """The states [D] of x as integers, with −1 at the absent sites."""
        return jnp.where(self.missing, -1, x.astype(jnp.int32))

    @property
    def missing(self) -> Array:
        """The absent sites as a mask, [D]."""
        return jnp.zeros(len(self.sizes) + 1, bool).at[self.absent].set(True)[:-1]  # The last entry takes the padding.

    def completed(self, x: Array) -> tuple[Array, Array]:
        """Each way to fill in the row's absent sites, [qᴷ, D], and its energy, which is infinite for padding."""
        absent = self.absent
        states = np.indices([max(self.sizes)] * len(absent), np.int16).reshape(len(absent), -1).T
        is_real = jnp.all(states < jnp.where(absent < 0, 1, jnp.asarray(self.sizes)[absent]), axis=1)
        filled = states.astype(x.dtype) @ jax.nn.one_hot(absent, len(x), dtype=x.dtype) * is_real[:, None]
        rows = jnp.where(self.missing, filled, x)
        return rows, jnp.where(is_real, jax.vmap(super().__call__)(rows), jnp.inf)

    def __call__(self, x: Array) -> Array:
        if self.elimination is not None:
            return -self.elimination.log_sum(self.params, self.y, self.clamp(x))
        return -jax.nn.logsumexp(-self.completed(x)[1])

    def route(self, x: Array, sites: Any, states: Array) -> Route:
        """The route for each completion. Derived ones are not used, since they lose all digits at an impossible one."""
        if self.elimination is not None or sites.shape[1] > 1:
            return by_whole_energies(self.model.definition)
        return cheapest_route(self.model.definition, self._request(x, sites, states), may_derive=False)

    def changes(self, route: Route, x: Array, sites: Any, states: Array) -> Array:
        if route.name == WHOLE_ENERGIES:
            return whole_energies(self, x, sites, states).changes
        rows, energies = self.completed(x)
        changes = jax.vmap(partial(super().changes, route), (0, None, None))(rows, sites, states)
        changes = jnp.where(self.missing[sites], 0, changes)
        return jax.nn.logsumexp(-energies) - jax.nn.logsumexp(-energies[:, None, None] - changes, axis=0)

    def site_energies(self, x: Array) -> Array:
        rows, energies = self.completed(x)
        states = np.arange(max(self.sizes))
        of_completions = jax.vmap(super().site_energies)(rows)
        of_completions = jnp.where((states < np.array(self.sizes)[:, None]) & ~self.missing[:, None], of_completions, 0)
        changes = of_completions - jnp.sum(of_completions * (x[:, None] == states), axis=2, keepdims=True)
        return -jax.nn.logsumexp(-energies[:, None, None] - changes, axis=0)
