"""A pairwise model's energies when some blocks of sites change, at the cost of those sites alone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..places import Places
from ..shortcuts.blocks import BlockEnergies, picked_states

# The function from x and some sites' numbers [n] to the energies [n, max q] of their states, given the other sites.
Conditionals = Callable[[Array, Any], Array]


def block_energies(
    places: Places, tables: Array, conditionals: Conditionals, x: Array, sites: Any, states: Array
) -> BlockEnergies:
    """The sum of each site's change on its own, and a correction for each edge within a block.

    `tables` [E, A, A] are those of the edges.
    """
    energies = conditionals(x, sites.ravel())
    if sites.shape[1] == 1:
        return picked_states(energies, x, sites, states)
    old = x[sites][:, None]
    new = jnp.where(sites[:, None] >= 0, states.astype(x.dtype), old)
    energies = energies[:, 1:] - energies[:, :1] if places.held else energies
    indicator_changes = places.indicators(new) - places.indicators(old)
    single_changes = jnp.sum(indicator_changes * energies.reshape(len(sites), 1, sites.shape[1], -1), (2, 3))

    moves = places.phi(new) - places.phi(old)  # [C, M, K, A]
    if isinstance(sites, np.ndarray):
        block, edge, lower, higher = places.edges_within(sites)
        products = moves[block, :, lower][..., None] * tables[edge][:, None] * moves[block, :, higher][:, :, None]
        corrections = jax.ops.segment_sum(jnp.sum(products, (2, 3)), block, len(sites))
    else:
        first, second = np.triu_indices(sites.shape[1], 1)
        between = _tables_between(places, tables, sites[:, first], sites[:, second])
        corrections = jnp.sum(moves[:, :, first, :, None] * between[:, None] * moves[:, :, second, None], (2, 3, 4))
    return BlockEnergies(jnp.zeros((), x.dtype), single_changes - corrections)


def _tables_between(places: Places, tables: Array, one: Array, other: Array) -> Array:
    """The table […, A, A] of each pair of traced sites, with the states of `one` first. It is 0 without an edge."""
    lower = jnp.minimum(one, other)
    higher = jnp.maximum(one, other)
    if places.graph is None:
        first_edges = np.cumsum(np.arange(len(places.sizes), 0, -1)) - len(places.sizes)
        edge = jnp.asarray(first_edges)[lower] + higher - lower - 1
    else:
        edges, far_ends = (jnp.asarray(table)[lower] for table in places.incident_edges)
        edge = jnp.where(far_ends == higher[..., None], edges, -1).max(axis=-1)
    edge = jnp.where(lower >= 0, edge, -1)
    table = jnp.pad(tables, [(0, 1), (0, 0), (0, 0)])[edge]
    return jnp.where((one < other)[..., None, None], table, jnp.swapaxes(table, -1, -2))
