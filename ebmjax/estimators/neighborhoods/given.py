"""Neighborhoods whose members the user gives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError
from ...models.energy import Energy
from ...models.tracing.snapshot import Snapshot, in_clean_thread
from ..log_ratio import Ratio
from .base import Neighborhood


@dataclass(frozen=True)
class Custom(Neighborhood):
    """The neighborhood of a user's function. `custom` describes the attributes."""

    function: Callable[[Array], tuple[Array, Array]]
    distinct: bool

    def frozen(self, sizes: tuple[int, ...]) -> "Custom":
        if isinstance(self.function, Snapshot):
            return self
        return Custom(Snapshot.of(self.function, (np.zeros(len(sizes)),), "neighborhood function"), self.distinct)

    def _listed(self, x: Array) -> tuple[Array, Array]:
        """The function's members [C, M, D] and mask [C, M] for this row, with their shapes checked."""
        result = self.function(x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError("A neighborhood function must return two arrays: others [C, M, D] and mask [C, M].")
        others = jnp.asarray(result[0], x.dtype)
        mask = jnp.asarray(result[1], bool)
        if others.shape != (*mask.shape, len(x)) or mask.ndim != 2:
            raise InputError(
                f"A neighborhood function must return others [C, M, {len(x)}] and mask [C, M], but it returned "
                f"{others.shape} and {mask.shape}."
            )
        return others, mask

    def partitions(self, sizes: tuple[int, ...]) -> None:
        return None

    def count(self, sizes: tuple[int, ...]) -> int:
        return in_clean_thread(lambda: _custom_mask.eval_shape(self.frozen(sizes), np.zeros(len(sizes)))).shape[0]

    def members(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Array, Any]:
        others, mask = (a[components] for a in self._listed(x))
        if not self.distinct:
            equal = jnp.all(others[:, :, None] == others[:, None], axis=-1) & mask[:, None]
            mask &= ~jnp.any(jnp.tril(equal, -1), axis=-1) & jnp.any(others != x, axis=-1)
        # An energy that indexes by state would clamp a state that does not exist, and give a plausible number.
        valid = (others >= 0) & (others < np.array(sizes)) & (others == jnp.round(others))
        return jnp.where(valid, others, jnp.nan), mask

    def ratio(self, energy: Energy, x: Array, components: Any = slice(None)) -> Ratio:
        others, mask = self.members(energy.sizes, x, components)
        has_invalid_member = jnp.any(jnp.isnan(others) & mask[..., None], axis=(1, 2))
        nan_or_zero = jnp.where(has_invalid_member, jnp.nan, 0).astype(x.dtype)
        ratio = super().ratio(energy, x, components)
        return Ratio(ratio.log_r + nan_or_zero, ratio.log_odds + nan_or_zero, ratio.active)


@jax.jit
def _custom_mask(neighborhood: Custom, x: Array) -> Array:
    return neighborhood._listed(x)[1]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sets(Neighborhood, holds_arrays=True):
    """Fixed sets of `states` [C, M, D], in which `mask` [C, M] marks the members that exist."""

    states: Any
    mask: Any

    def count(self, sizes: tuple[int, ...]) -> int:
        is_concrete = isinstance(self.states, np.ndarray)
        if self.states.shape[-1] != len(sizes) or (is_concrete and np.any(self.states >= sizes)):
            raise InputError(f"The sets must hold states of {len(sizes)} sites with sizes {list(sizes)}.")
        return len(self.states)

    def members(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Array, Any]:
        states = jnp.asarray(self.states, x.dtype)[components]
        mask = jnp.asarray(self.mask)[components]
        is_x = mask & jnp.all(states == x, axis=-1)
        return states, mask & ~is_x & is_x.any(axis=-1, keepdims=True)

    def ratio(self, energy: Energy, x: Array, components: Any = slice(None)) -> Ratio:
        # These energies do not depend on x, so under `vmap` a chunk of rows shares them.
        energies = jax.vmap(jax.vmap(energy))(jnp.asarray(self.states, x.dtype))
        differences = (energies - energy(x))[components]
        return Ratio.from_energy_differences(differences, self.members(energy.sizes, x, components)[1])


def _is_table_of_states(array: np.ndarray) -> bool:
    if array.ndim != 2 or not array.size or array.dtype.kind not in "biuf":
        return False
    return bool(np.all((array >= 0) & (array % 1 == 0)))


def sets(groups: Iterable[Any]) -> Neighborhood:
    """One component per fixed set of states, each an array [M, D]. A row counts in the sets that hold it.

    These non-local terms compare distant states. Add them to local ones, as in `sites() + sets(…)`.

    >>> import ebmjax as ebm
    >>> model, estimator = ebm.Ising(2), ebm.contrastive(ebm.neighborhoods.sites() + sets([[[0, 0], [1, 1]]]))
    >>> (1 / ebm.ratio(model, estimator, model.params, [1, 1])).round().tolist()  # the sets' sizes
    [2.0, 2.0, 2.0]
    """
    listed = [np.asarray(group) for group in groups]
    if not listed or not all(map(_is_table_of_states, listed)) or len({a.shape[1] for a in listed}) > 1:
        raise InputError("sets takes a list of arrays [M, D] of states, such as [[[0, 0, 0], [1, 1, 1]]].")
    listed = [np.unique(a.astype(np.int32), axis=0) for a in listed]
    places = np.arange(max(map(len, listed)))
    return Sets(np.stack([a[places % len(a)] for a in listed]), np.stack([places < len(a) for a in listed]))


def custom(function: Callable[[Array], tuple[Array, Array]], *, distinct: bool = False) -> Neighborhood:
    """Any neighborhood, from a JAX function of one row: `function(x) -> (others [C, M, D], mask [C, M])`.

    The library adds x itself. Members where `mask` is False are padding. Repeated members and copies of x count once;
    `distinct=True` promises that there are none, and saves M² comparisons per component. A member with a state that
    does not exist makes the ratio NaN.

    >>> import ebmjax as ebm
    >>> mirror = custom(lambda x: ((1 - x)[None, None], jnp.ones((1, 1), bool)))
    >>> model = ebm.Ising(2)
    >>> ebm.ratio(model, ebm.contrastive(mirror), model.params, [0, 1]).round(2).tolist()
    [0.5]
    """
    return Custom(function, distinct)
