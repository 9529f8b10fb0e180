"""One Gibbs sweep of one chain, by the fastest method that the energy's structure allows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..limits import limits
from ..models import Model
from ..models.conditionals import Colours, Tables
from ..models.energy import Energy
from ..runtime.cost import PROBE_ROWS, measure

# A sweep takes a key, the states [D] as floats and an inverse temperature β, and returns the new states. A β of None
# stands for 1.
Sweep = Callable[[Array, Array, Any], Array]

FORBIDDEN = 1e29  # an energy from here up counts as infinite, and its state as impossible
_FEWEST_SITES = 16  # with fewer sites, a plain loop is as fast as any shortcut and compiles sooner
_BLOCK = 8  # the sites of a dense graph that share one matrix product
_MAX_TRIANGLE = 64  # the most states of a site whose running sum is taken as a matrix product


def sweeper(model: Model, theta: Array, y: Any, clamped: Any, base: Any = None) -> Sweep:
    """The sweep under exp(−β·E). Sites where `clamped` [D] is True keep their states, and None clamps none.

    With the energies `base` [D, max q] of independent sites, it is under exp(−β·E − (1 − β)·Σ_i base[i, x_i]).
    It holds tables that are made from θ, so make it outside any loop over sweeps.
    """
    energy = Energy.at(model, theta, y)
    sizes = np.array(model.sizes)
    x = jnp.zeros(len(sizes), theta.dtype)
    clamped = None if clamped is None else jnp.asarray(clamped)
    base = None if base is None else jnp.asarray(base)
    structure = energy.sweep_structure(x) if len(sizes) >= _FEWEST_SITES else None
    if isinstance(structure, Colours):
        return partial(_by_colours, structure, sizes, clamped, base)
    if isinstance(structure, Tables):
        return _by_blocks(structure, sizes, clamped, base)
    if len(sizes) >= _FEWEST_SITES and has_cheap_changes(energy, x):
        return partial(_by_changes, energy.site_energies, sizes, clamped, base)
    by_sites = partial(_by_sites, energy.one_site_energies(), sizes, clamped, base)

    def sweep(key: Array, x: Array, beta: Any) -> Array:
        if energy.block_sweep is None or beta is not None:
            return by_sites(key, x, beta)
        return _unless_clamped(clamped, slice(None), x, energy.block_sweep(key, x))

    return sweep


def _noise(key: Array, count: int, states: int) -> Array:
    """A random number for each of `count` sites: logistic if sites have two states, and otherwise uniform."""
    return (jax.random.logistic if states == 2 else jax.random.uniform)(key, (count,), jnp.float32)


def _drawn(energies: Array, noise: Array, sizes: Any, beta: Any, base: Any, sites: Any) -> Array:
    """Draw the states of these sites by inverting their CDFs, given their energies […, max q] and their `_noise`."""
    states = energies.shape[-1]
    if states == 2:
        energies = energies[..., 1] - energies[..., 0]
    if beta is not None:  # a forbidden state stays so at every temperature
        energies = jnp.where(abs(energies) < FORBIDDEN, jnp.asarray(beta, energies.dtype) * energies, energies)
    if beta is not None and base is not None:
        base = base[sites, 1] - base[sites, 0] if states == 2 else base[sites]
        energies += ((1 - beta) * base).astype(energies.dtype)
    if states == 2:
        return (energies.astype(noise.dtype) < noise).astype(jnp.int32)
    energies = jnp.where(np.arange(states) < jnp.asarray(sizes)[..., None], energies, jnp.inf)
    mass = jnp.exp((energies.min(axis=-1, keepdims=True) - energies).astype(noise.dtype))
    # On a CPU, a product with a triangle of ones is several times faster than a running sum.
    triangle = np.triu(np.ones((states, states), noise.dtype)) if states <= _MAX_TRIANGLE else None
    cumulative = mass.cumsum(axis=-1) if triangle is None else jnp.dot(mass, triangle, precision="highest")
    passed = jnp.sum(cumulative[..., :-1] <= noise[..., None] * cumulative[..., -1:], axis=-1, dtype=jnp.int32)
    return jnp.minimum(passed, sizes - 1).astype(jnp.int32)


def _unless_clamped(clamped: Any, sites: Any, old: Array, new_states: Array) -> Array:
    """The `new_states` of these sites, except that a clamped site keeps its `old` state."""
    new_states = new_states.astype(old.dtype)
    return new_states if clamped is None else jnp.where(clamped[sites], old, new_states)


def _by_sites(conditional: Any, sizes: np.ndarray, clamped: Any, base: Any, key: Array, x: Array, beta: Any) -> Array:
    """A sweep for any energy, which draws one site after another."""
    noise = _noise(key, len(x), sizes.max())

    def update(i: Array, x: Array) -> Array:
        state = _drawn(conditional(x, i), noise[i], jnp.asarray(sizes)[i], beta, base, i)
        return x.at[i].set(_unless_clamped(clamped, i, x[i], state))

    return lax.fori_loop(0, len(x), update, x)


def has_cheap_changes(energy: Energy, x: Array) -> bool:
    """Whether the user's shortcut gives all single-site changes for the price of a few energies."""
    if energy.model.site_energies is None or energy.model.definition.is_built_in:
        return False
    rows = jax.ShapeDtypeStruct((PROBE_ROWS, len(x)), x.dtype)
    changes, whole = (measure(jax.make_jaxpr(jax.vmap(each))(rows)).work for each in (energy.site_energies, energy))
    return changes <= limits().cheap_changes * whole


def _by_changes(
    site_energies: Any, sizes: np.ndarray, clamped: Any, base: Any, key: Array, x: Array, beta: Any
) -> Array:
    """The same sweep as `_by_sites`, but it skips to the next site that changes. In a sparse network few do."""
    noise = _noise(key, len(x), sizes.max())
    sites = jnp.arange(len(x), dtype=jnp.int32)

    def next_change(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        done, x = carry
        drawn = _unless_clamped(
            clamped, slice(None), x, _drawn(site_energies(x), noise, sizes, beta, base, slice(None))
        )
        site = jnp.min(jnp.where((drawn != x) & (sites >= done), sites, len(x)))
        return site + 1, jnp.where(sites == site, drawn, x)

    return lax.while_loop(lambda carry: carry[0] < len(x), next_change, (jnp.int32(0), x))[1]


def _by_colours(colours: Colours, sizes: np.ndarray, clamped: Any, base: Any, key: Array, x: Array, beta: Any) -> Array:
    """A sweep for a sparse graph, which draws all sites of one colour at once. They are not neighbors."""
    groups = colours.groups
    group_of, place = np.zeros((2, len(x)), np.int32)
    is_site = groups >= 0  # the groups are padded with −1
    group_of[groups[is_site]], place[groups[is_site]] = np.nonzero(is_site)
    noise = _noise(key, groups.size, sizes.max()).reshape(groups.shape)

    def update(group: Array, x: Array) -> Array:
        sites = jnp.asarray(groups)[group]
        states = _drawn(colours.energies(x, group), noise[group], jnp.asarray(sizes[groups])[group], beta, base, sites)
        return jnp.where(group_of == group, _unless_clamped(clamped, slice(None), x, _take(states, place)), x)

    return lax.fori_loop(0, len(groups), update, x)


def _take(table: Array, rows: Any) -> Array:
    """`table[rows]`, without the cost of checking that the rows exist."""
    return table.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _by_blocks(tables: Tables, sizes: np.ndarray, clamped: Any, base: Any) -> Sweep:
    """A sweep for a dense graph, with one large product for each block of sites and small corrections within it."""
    count, states = tables.fields.shape
    blocks = -(-count // _BLOCK)
    padding = (0, blocks * _BLOCK - count)
    fields = jnp.pad(tables.fields, [padding, (0, 0)])
    couplings = jnp.pad(tables.couplings, [padding, (0, 0), padding, (0, 0)])
    if states == 2:  # only the difference between a site's two states matters, which halves the product
        fields = jnp.diff(fields)
        couplings = jnp.diff(couplings)
    width = fields.shape[1]
    fields = fields.reshape(blocks, _BLOCK * width)
    padded_sizes = jnp.asarray(np.pad(sizes, padding, constant_values=states))
    clamped = None if clamped is None else jnp.pad(clamped, padding)
    base = None if base is None else jnp.pad(base, [padding, (0, 0)])

    # A site must see the new states of the sites before it in its block, so the large product leaves those out.
    by_block = couplings.reshape(blocks, _BLOCK, states, blocks, _BLOCK, width).transpose(3, 0, 1, 2, 4, 5)
    within = by_block[np.arange(blocks), np.arange(blocks)]
    is_before = np.eye(blocks, dtype=bool)[:, :, None, None] & np.triu(np.ones((_BLOCK, _BLOCK), bool))
    outside = jnp.where(is_before[:, :, :, None, :, None], 0, by_block).reshape(blocks, -1, states, _BLOCK * width)

    def sweep(key: Array, x: Array, beta: Any) -> Array:
        noise = _noise(key, blocks * _BLOCK, states)

        def update(block: Array, x: Array) -> Array:
            energies = _summed_rows(outside[block], x, fields[block]).reshape(_BLOCK, width)
            new_states: list[Array] = []
            for i, site_energies in enumerate(energies):
                for j, state in enumerate(new_states):
                    site_energies += _row(within[block][j, :, i], state)
                site = block * _BLOCK + i
                site_energies = jnp.pad(site_energies, (states - width, 0))
                state = _drawn(site_energies, noise[site], padded_sizes[site], beta, base, site)
                new_states.append(_unless_clamped(clamped, site, x[site], state))
            return lax.dynamic_update_slice_in_dim(x, jnp.stack(new_states), block * _BLOCK, 0)

        return lax.fori_loop(0, blocks, update, jnp.pad(x.astype(jnp.int32), padding))[:count].astype(x.dtype)

    return sweep


def _row(table: Array, state: Array) -> Array:
    """`table[state]`. Between two rows, a select is faster than a lookup."""
    return jnp.where(state == 1, table[1], table[0]) if len(table) == 2 else _take(table, state)


def _summed_rows(tables: Array, x: Array, start: Array) -> Array:
    """start + Σ_j tables[j, x_j]. A CPU looks the rows up, which for a protein is five times faster than a product."""
    if jax.default_backend() != "cpu" or tables.shape[1] == 2:
        return start + jnp.einsum("ja,jak->k", jax.nn.one_hot(x, tables.shape[1], dtype=tables.dtype), tables)
    rows = tables.reshape(-1, tables.shape[-1])

    def add(block: Array, total: Array) -> Array:
        sites = [block * _BLOCK + j for j in range(_BLOCK)]
        return total + sum(_take(rows, site * tables.shape[1] + x[site]) for site in sites)

    return lax.fori_loop(0, len(x) // _BLOCK, add, start)
