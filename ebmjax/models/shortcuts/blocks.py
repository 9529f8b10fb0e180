"""The energies of a row x [D] when the `sites` [C, K] of some blocks take new `states` [C, M, K]."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Among this many states or fewer, a mask picks one faster than a gather does.
_MOST_MASKED_STATES = 4


class BlockEnergies(NamedTuple):
    """The energy with each block as it is in x, [C] or [], and in its new states, [C, M].

    Each block's energies may be off by a constant. They are kept apart so that a sampler can leave a state whose energy
    is infinite.
    """

    present: Array
    changed: Array

    @property
    def changes(self) -> Array:
        """E(x′) − E(x), [C, M]."""
        return self.changed - self.present[..., None]


def changed_rows(x: Array, sites: Any, states: Array) -> Array:
    """x with each block in each of its states, and last of all x itself, [C·M + 1, D].

    One flat batch takes a network half the time that x and a nested batch of its neighbors do.
    """
    block_size = sites.shape[1]
    sites = jnp.pad(jnp.repeat(sites, states.shape[1], axis=0), [(0, 1), (0, 0)], constant_values=-1)
    states = jnp.pad(states.reshape(-1, block_size), [(0, 1), (0, 0)]).astype(x.dtype)
    rows = x
    for k in range(block_size):
        rows = jnp.where(jnp.arange(len(x)) == sites[:, k, None], states[:, k, None], rows)
    return rows


def from_changed_rows(energies: Array, states: Array) -> BlockEnergies:
    """The blocks' energies, from those of the `changed_rows`."""
    return BlockEnergies(energies[-1], energies[:-1].reshape(states.shape[:2]))


def at_sites(table: Array, sites: Any) -> Array:
    """`table[sites]`, without a gather if those are all the sites in order."""
    is_all = isinstance(sites, np.ndarray) and np.array_equal(sites, np.arange(len(table)))
    return table if is_all else table[sites]


def picked_states(energies: Array, x: Array, sites: Any, states: Array) -> BlockEnergies:
    """The energies of blocks of one site, from those of all the states of their sites, [C, max q]."""

    def at(states: Any) -> Array:
        if isinstance(states, np.ndarray) and np.array_equal(states[..., 0], np.indices(energies.shape)[1]):
            return energies
        if energies.shape[1] > _MOST_MASKED_STATES:
            return jnp.take_along_axis(energies, states[..., 0].astype(int), axis=1)
        return jnp.where(states == np.arange(energies.shape[1]), energies[:, None], 0).sum(axis=-1)

    return BlockEnergies(at(at_sites(x, sites[:, 0])[:, None, None])[:, 0], at(states))


def summed(parts: Sequence[BlockEnergies]) -> BlockEnergies:
    """The energies of a sum of terms, from those of each."""
    return jax.tree.map(lambda first, *others: sum(others, first), *parts)


def other_states(x: Array, count: int) -> Array:
    """The states below `count` that each of these sites does not have, in order, […, count − 1]."""
    lowest = jnp.arange(count - 1, dtype=x.dtype)
    return lowest + (lowest >= x[..., None])


def in_order_of_states(present: Any, others: Array, x: Array) -> Array:
    """The values of all states, […, q], from that of the `present` state x […] and those of its `other_states`."""
    states = jnp.arange(others.shape[-1] + 1)
    leading = [(0, 0)] * (others.ndim - 1)
    below = jnp.pad(others, [*leading, (0, 1)])
    above = jnp.pad(others, [*leading, (1, 0)])
    return jnp.where(states < x[..., None], below, jnp.where(states > x[..., None], above, present))
