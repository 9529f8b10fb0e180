"""Neighborhoods: for each component c, the set N_c(x) of states against which x is compared."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..errors import InputError
from ..models import Model
from ..sampling.enumeration import MAX_ENUMERATED, all_states, count_text, exact_log_partition
from .log_ratio import Ratio

__all__ = ["Neighborhood", "blocks", "custom", "everything", "flips", "sites"]

MAX_BLOCK_STATES = 2**16


@dataclass(frozen=True)
class Neighborhood:
    """C sets of states around each row. A subclass lists their `members`, or sums them in its own `ratio`."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def count(self, sizes: tuple[int, ...]) -> int:
        """The number of components, C. Raises `InputError` if the neighborhood cannot serve these sites."""
        raise NotImplementedError

    def members(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Array, Any]:
        """The members other than x of the chosen components, [C, M, D], and a mask [C, M] of those that exist."""
        raise NotImplementedError

    def ratio(self, model: Model, params: Any, x: Array, y: Any, components: Any = slice(None)) -> Ratio:
        """R for one row: the energy, vmapped over the members. Every faster path is tested against this one."""
        others, mask = self.members(model.sizes, x, components)
        # The energy may be undefined on padding, and `where` alone would still leak a NaN gradient.
        others = jnp.where(mask[..., None], others, x)
        energies = jax.vmap(jax.vmap(lambda other: model._energy(params, other, y)))(others)
        return Ratio.from_gaps(energies - model._energy(params, x, y), mask)


@dataclass(frozen=True)
class SiteChanges(Neighborhood):
    """Components whose members each differ from x at one site, by a shift of its state modulo q."""

    def shifts(self, sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The site of each component [C], and its shifts [C, M]. A shift of q or more is padding."""
        raise NotImplementedError

    def count(self, sizes: tuple[int, ...]) -> int:
        return len(self.shifts(sizes)[0])

    def _changes(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Any, Array, Any]:
        site, shift = self.shifts(sizes)
        site, shift, q = (_pick(a, components) for a in (site, shift, np.array(sizes)[site, None]))
        return site, (x[site, None].astype(int) + shift) % q, shift < q

    def members(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Array, Any]:
        site, states, mask = self._changes(sizes, x, components)
        return jnp.where(np.arange(len(sizes)) == site[:, None, None], states[..., None].astype(x.dtype), x), mask

    def ratio(self, model: Model, params: Any, x: Array, y: Any, components: Any = slice(None)) -> Ratio:
        if model.site_energies is None:
            return super().ratio(model, params, x, y, components)
        return self.from_site_energies(model.sizes, model._site_energies(params, x, y), x, components)

    def from_site_energies(self, sizes: tuple[int, ...], energies: Array, x: Array, components: Any) -> Ratio:
        """The same ratio from the energies [D, max q] of all single-site changes."""
        if max(sizes) == 2:
            return Ratio.from_log_odds(((2 * x - 1) * (energies[:, 0] - energies[:, 1]))[components])
        site, states, mask = self._changes(sizes, x, components)
        own = energies[site, x[site].astype(int)]
        return Ratio.from_gaps(energies[site[:, None], states] - own[:, None], mask)


def _pick(table: np.ndarray, components: Any) -> Any:
    return table[components] if isinstance(components, slice) else jnp.asarray(table)[components]


@dataclass(frozen=True)
class Flips(SiteChanges):
    def shifts(self, sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        site, shift = np.nonzero(np.arange(1, max(sizes)) < np.array(sizes)[:, None])
        return site, shift[:, None] + 1


@dataclass(frozen=True)
class Sites(SiteChanges):
    def shifts(self, sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(sizes)), np.tile(np.arange(1, max(sizes)), (len(sizes), 1))


@dataclass(frozen=True)
class Blocks(Neighborhood):
    blocks: tuple[tuple[int, ...], ...]

    def count(self, sizes: tuple[int, ...]) -> int:
        for block in self.blocks:
            if max(block) >= len(sizes):
                raise InputError(f"The block {block} names site {max(block)}, but the sites are 0…{len(sizes) - 1}.")
            if math.prod(sizes[i] for i in block) > MAX_BLOCK_STATES:
                raise InputError(f"The block {block} has over {MAX_BLOCK_STATES:,} states. Use smaller blocks.")
        return len(self.blocks)

    def members(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Array, Any]:
        tables = [all_states([sizes[i] for i in block])[1:] for block in self.blocks]
        site = np.full((len(tables), max(map(len, self.blocks))), -1)
        shift = np.zeros((len(tables), max(map(len, tables)), site.shape[1]), np.int16)
        for c, (block, table) in enumerate(zip(self.blocks, tables, strict=True)):
            site[c, : len(block)], shift[c, : len(table), : len(block)] = block, table
        site, shift = _pick(site, components), _pick(shift, components)
        moves = jnp.asarray(shift, x.dtype) @ jax.nn.one_hot(site, len(sizes), dtype=x.dtype)
        return (x + moves) % np.array(sizes, x.dtype), shift.any(axis=-1)


@dataclass(frozen=True)
class Custom(Neighborhood):
    function: Callable[[Array], tuple[Array, Array]]
    distinct: bool

    def _listed(self, x: Array) -> tuple[Array, Array]:
        result = self.function(x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError("A neighborhood function must return two arrays: others [C, M, D] and mask [C, M].")
        others, mask = jnp.asarray(result[0], x.dtype), jnp.asarray(result[1], bool)
        if others.shape != (*mask.shape, len(x)) or mask.ndim != 2:
            raise InputError(
                f"A neighborhood function must return others [C, M, {len(x)}] and mask [C, M], but it returned "
                f"{others.shape} and {mask.shape}."
            )
        return others, mask

    def count(self, sizes: tuple[int, ...]) -> int:
        return _custom_mask.eval_shape(self, np.zeros(len(sizes), np.float32)).shape[0]

    def members(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Array, Any]:
        others, mask = (a[components] for a in self._listed(x))
        if not self.distinct:
            equal = jnp.all(others[:, :, None] == others[:, None], axis=-1) & mask[:, None]
            mask &= ~jnp.any(jnp.tril(equal, -1), axis=-1) & jnp.any(others != x, axis=-1)
        # An energy that indexes by state would clamp a state that does not exist, and give a plausible number.
        valid = (others >= 0) & (others < np.array(sizes)) & (others == jnp.round(others))
        return jnp.where(valid, others, jnp.nan), mask

    def ratio(self, model: Model, params: Any, x: Array, y: Any, components: Any = slice(None)) -> Ratio:
        others, mask = self.members(model.sizes, x, components)
        poison = jnp.where(jnp.any(jnp.isnan(others) & mask[..., None], axis=(1, 2)), jnp.nan, 0).astype(x.dtype)
        ratio = super().ratio(model, params, x, y, components)
        return Ratio(ratio.log_r + poison, ratio.log_odds + poison, ratio.active)


@jax.jit
def _custom_mask(neighborhood: Custom, x: Array) -> Array:
    return neighborhood._listed(x)[1]


@dataclass(frozen=True)
class Everything(Neighborhood):
    def count(self, sizes: tuple[int, ...]) -> int:
        if math.prod(sizes) > MAX_ENUMERATED:
            raise InputError(
                f"Maximum likelihood (ml) sums over all states. This model has {count_text(sizes)}, and the limit is "
                f"{MAX_ENUMERATED:,} (2^24). Use pl, rm, mpf or gsm, which work at any size."
            )
        return 1

    def ratio(self, model: Model, params: Any, x: Array, y: Any, components: Any = slice(None)) -> Ratio:
        return self.from_log_sum(model, params, x, y, exact_log_partition(model, model.flatten(params), y))

    def from_log_sum(self, model: Model, params: Any, x: Array, y: Any, log_sum: Array) -> Ratio:
        """The same ratio from a log partition function that many rows share."""
        return Ratio.from_log_r((-model._energy(params, x, y) - log_sum)[None])


def flips() -> Neighborhood:
    """Pairs {x, x with one site changed}: q−1 components per site, which move its state by 1…q−1 modulo q."""
    return Flips()


def sites() -> Neighborhood:
    """One component per site: all values of that site. On binary sites it equals `flips()`."""
    return Sites()


def blocks(groups: Iterable[Iterable[int]]) -> Neighborhood:
    """One component per group of site numbers: all values of those sites. Groups may overlap and differ in size."""
    try:
        listed = tuple(tuple(group) for group in groups)
    except TypeError:
        listed = ()
    whole = all(isinstance(i, int | np.integer) and i >= 0 for group in listed for i in group)
    if not listed or not whole or any(not group or len(set(group)) < len(group) for group in listed):
        raise InputError("blocks takes lists of different site numbers, counted from 0, such as [[0, 1], [2, 3, 4]].")
    return Blocks(tuple(tuple(map(int, group)) for group in listed))


def everything() -> Neighborhood:
    """One component: the whole space, of at most 2^24 states."""
    return Everything()


def custom(function: Callable[[Array], tuple[Array, Array]], *, distinct: bool = False) -> Neighborhood:
    """Any neighborhood, from a JAX function of one row: `function(x) -> (others [C, M, D], mask [C, M])`.

    The library adds x itself. Members where `mask` is False are padding. Repeated members and copies of x count once;
    `distinct=True` promises that there are none, and saves M² comparisons per component. A member with a state that
    does not exist makes the ratio NaN.
    """
    return Custom(function, distinct)
