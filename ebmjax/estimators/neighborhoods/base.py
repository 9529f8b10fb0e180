"""`Neighborhood`, whose ratio over listed members is the reference for every faster route."""

from collections.abc import Callable, Iterable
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
    """A rule that gives C sets of states, the components, around each row.

    A subclass writes `count` and `members`. It may also override `ratio` with a faster route. Methods that take
    `components` compute only those, which are given as a slice or as an array of numbers.
    """

    def __init_subclass__(cls, holds_arrays: bool = False) -> None:
        """Make the subclass a pytree without leaves. One that `holds_arrays` must register itself."""
        if not holds_arrays:
            jax.tree_util.register_static(cls)

    def __add__(self, other: "Neighborhood") -> "Neighborhood":
        """The neighborhood that has the components of both."""
        return Union(self, other)

    def frozen(self, sizes: tuple[int, ...]) -> "Neighborhood":
        """The neighborhood with a snapshot in place of any function of the user's."""
        return self

    def check(self, model: Model, y: Any) -> None:
        """Raise `InputError` if the neighborhood cannot serve this model. `y` is one row of y."""
        self.count(model.sizes)

    def pairs_only(self, sizes: tuple[int, ...]) -> bool | None:
        """Whether every set has at most two members, or None if that is unknown."""
        return None

    def partitions(self, sizes: tuple[int, ...]) -> bool | None:
        """Whether every member of a set has that same set, as consistency requires. None if that is unknown."""
        return True

    def count(self, sizes: tuple[int, ...]) -> int:
        """The number of components, C. Raises `InputError` if the neighborhood cannot serve these sites."""
        raise NotImplementedError

    def members(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Array, Any]:
        """The members other than x of the chosen components, [C, M, D], and a mask [C, M] of those that exist."""
        raise NotImplementedError

    def ratio(self, energy: Energy, x: Array, components: Any = slice(None)) -> Ratio:
        """R for one row, from the energy of each member. Every faster route is tested against this one."""
        return ratio(energy, x, *self.members(energy.sizes, x, components))


def pick(table: np.ndarray, components: Any) -> Any:
    """The chosen components' rows of a table. The result is NumPy's for a slice, and JAX's for an array of numbers."""
    return table[components] if isinstance(components, slice) else jnp.asarray(table)[components]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Union(Neighborhood, holds_arrays=True):
    """The components of `first`, and then those of `second`."""

    first: Neighborhood
    second: Neighborhood

    def frozen(self, sizes: tuple[int, ...]) -> Neighborhood:
        first, second = (part.frozen(sizes) for part in (self.first, self.second))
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
        return self.joined(lambda part, chosen: part.ratio(energy, x, chosen), energy.sizes, components)

    def joined(self, ratio_of: Callable[[Neighborhood, Any], Ratio], sizes: tuple[int, ...], components: Any) -> Ratio:
        """R for the chosen components, where `ratio_of(part, chosen)` gives it for some of one part's.

        Neither part computes more components than were chosen.
        """
        parts = (self.first, self.second)
        if isinstance(components, slice):
            return Ratio.joined([ratio_of(part, slice(None)) for part in parts], components)
        ratios = []
        first_count = self.first.count(sizes)
        for part, offset in zip(parts, (0, first_count), strict=True):
            count = part.count(sizes)
            chosen = jnp.clip(components - offset, 0, count - 1)
            is_small = count <= len(components)
            ratios.append(Ratio.joined([ratio_of(part, slice(None))], chosen) if is_small else ratio_of(part, chosen))
        return Ratio.joined(ratios, jnp.arange(len(components)) + len(components) * (components >= first_count))


def site_lists(groups: Iterable[Iterable[int]], function: str) -> tuple[tuple[int, ...], ...]:
    """The groups of site numbers as tuples. Raises `InputError`, which names the `function`, if they are faulty."""
    try:
        listed = tuple(tuple(group) for group in groups)
    except TypeError:
        listed = ()
    are_site_numbers = all(isinstance(i, int | np.integer) and i >= 0 for group in listed for i in group)
    if not listed or not are_site_numbers or any(not group or len(set(group)) < len(group) for group in listed):
        raise InputError(f"{function} takes lists of different site numbers, from 0, such as [[0, 1], [2, 3, 4]].")
    return tuple(tuple(map(int, group)) for group in listed)


def check_sites(groups: tuple[tuple[int, ...], ...], sizes: tuple[int, ...]) -> None:
    """Raise `InputError` if a group names a site that the model does not have."""
    if (last := max(map(max, groups), default=0)) >= len(sizes):
        raise InputError(f"The neighborhood names site {last}, but the sites are 0…{len(sizes) - 1}.")
