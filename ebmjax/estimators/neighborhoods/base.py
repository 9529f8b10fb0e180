"""The ratio over listed members, which is the reference for all other paths."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError
from ...models import Model
from ...models.energy import Energy
from ..equations import ratio
from ..log_ratio import Ratio


@dataclass(frozen=True)
class Neighborhood:
    """C sets of states around each row. A subclass lists their `members`, or sums them in its own `ratio`."""

    def __init_subclass__(cls, holds_arrays: bool = False) -> None:
        if not holds_arrays:
            jax.tree_util.register_static(cls)

    def __add__(self, other: "Neighborhood") -> "Neighborhood":
        """The components of both."""
        return Union(self, other)

    def _frozen(self, sizes: tuple[int, ...]) -> "Neighborhood":
        """The neighborhood with any function of the user's as it is now."""
        return self

    def check(self, model: Model, y: Any) -> None:
        """Raise `InputError` if the neighborhood cannot serve this model. `y` is one row of y."""
        self.count(model.sizes)

    def pairs_only(self, sizes: tuple[int, ...]) -> bool | None:
        """Whether every set has at most two members, if that is known."""
        return None

    def partitions(self, sizes: tuple[int, ...]) -> bool | None:
        """Whether the members of each set all have that same set, if that is known. Consistency needs it."""
        return True

    def count(self, sizes: tuple[int, ...]) -> int:
        """The number of components, C. Raises `InputError` if the neighborhood cannot serve these sites."""
        raise NotImplementedError

    def members(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Array, Any]:
        """The members other than x of the chosen components, [C, M, D], and a mask [C, M] of those that exist."""
        raise NotImplementedError

    def ratio(self, energy: Energy, x: Array, components: Any = slice(None)) -> Ratio:
        """R for one row: the energy, vmapped over the members. Every faster path is tested against this one."""
        return ratio(energy, x, *self.members(energy.sizes, x, components))


def pick(table: np.ndarray, components: Any) -> Any:
    return table[components] if isinstance(components, slice) else jnp.asarray(table)[components]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Union(Neighborhood, holds_arrays=True):
    first: Neighborhood
    second: Neighborhood

    def _frozen(self, sizes: tuple[int, ...]) -> Neighborhood:
        first, second = (part._frozen(sizes) for part in (self.first, self.second))
        return self if first is self.first and second is self.second else Union(first, second)

    def count(self, sizes: tuple[int, ...]) -> int:
        return self.first.count(sizes) + self.second.count(sizes)

    def check(self, model: Model, y: Any) -> None:
        self.first.check(model, y)
        self.second.check(model, y)

    def partitions(self, sizes: tuple[int, ...]) -> bool | None:
        return False if False in (self.first.partitions(sizes), self.second.partitions(sizes)) else None

    def members(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Array, Any]:
        both = [part.members(sizes, x, slice(None)) for part in (self.first, self.second)]
        width = max(mask.shape[1] for _, mask in both)
        others = jnp.concatenate([jnp.pad(a, [(0, 0), (0, width - a.shape[1]), (0, 0)]) for a, _ in both])
        mask = jnp.concatenate([jnp.pad(a, [(0, 0), (0, width - a.shape[1])]) for _, a in both])
        return others[components], mask[components]

    def ratio(self, energy: Energy, x: Array, components: Any = slice(None)) -> Ratio:
        return Ratio.joined([part.ratio(energy, x) for part in (self.first, self.second)], components)


def site_lists(groups: Iterable[Iterable[int]], function: str) -> tuple[tuple[int, ...], ...]:
    """Validated lists of site numbers."""
    try:
        listed = tuple(tuple(group) for group in groups)
    except TypeError:
        listed = ()
    whole = all(isinstance(i, int | np.integer) and i >= 0 for group in listed for i in group)
    if not listed or not whole or any(not group or len(set(group)) < len(group) for group in listed):
        raise InputError(f"{function} takes lists of different site numbers, from 0, such as [[0, 1], [2, 3, 4]].")
    return tuple(tuple(map(int, group)) for group in listed)


def check_sites(groups: tuple[tuple[int, ...], ...], sizes: tuple[int, ...]) -> None:
    if (last := max(map(max, groups), default=0)) >= len(sizes):
        raise InputError(f"The neighborhood names site {last}, but the sites are 0…{len(sizes) - 1}.")
