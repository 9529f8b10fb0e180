"""The rules that turn terms of at most two sites into `Tables`, once for all rows, and the energies that those give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..conditionals import Tables
from ..shortcuts.blocks import BlockEnergies, picked_states
from .operations import on_reals
from .supports import Support, end_sites
from .terms import Terms
from .trace import Variable
from .weights import entries_in_use

# This stands for an infinite coupling. It forbids a state as surely, and fits in float32.
_FORBIDDING = 1e30


def _tables_of(fields: Array, hessian: Array) -> Tables:
    """The tables of the energy fields·z + ½·zᵀ·hessian·z, where z [D, q] holds the states' indicators.

    An indicator equals its own square, so the diagonal joins the fields. Two states of one site never occur together,
    so the rest of a site's own block is dropped.
    """
    within_site = jnp.eye(len(fields), dtype=bool)[:, None, :, None]
    diagonal = hessian.reshape(fields.size, fields.size).diagonal().reshape(fields.shape)
    return Tables(fields + diagonal / 2, jnp.where(within_site, 0, hessian))


class SiteTables:
    """Terms whose entries each depend on one site. They are tabulated by setting all sites to each state in turn."""

    def __init__(self, terms: Sequence[Variable], support: Support) -> None:
        self.terms = terms
        self.site, _ = end_sites(support)

    def tables(self, energy: Terms) -> Tables:
        values = jax.vmap(lambda state: energy.entries(self.terms, state), out_axes=1)(jnp.arange(energy.states))
        return Tables(jax.ops.segment_sum(values, self.site, len(energy.sizes)))


class PairTables:
    """Terms whose entries each depend on two sites.

    The numbers of two sites differ in some binary digit. Setting the sites that have that bit to a, and all others to
    b, gives the entry's value at (a, b). So log₂(D)·q² evaluations tabulate all pairs.
    """

    def __init__(self, terms: Sequence[Variable], support: Support) -> None:
        self.terms = terms
        sites = support.shape[1]
        self.bits = np.arange(sites.bit_length(), dtype=np.int32)[:, None]
        one, other = end_sites(support)
        self.bit = (((one ^ other) >> self.bits) & 1).argmax(axis=0).astype(np.int32)
        is_in_order = (one >> self.bit) & 1 == 1
        # Each entry's place in a [D, D] table, with the site that has the bit first. A constant entry lies past it.
        self.pair = np.where(is_in_order, one * sites + other, other * sites + one)

    def tables(self, energy: Terms) -> Tables:
        sites = len(energy.sizes)
        states = jnp.arange(energy.states)
        has_bit = (np.arange(sites) >> self.bits) & 1 == 1

        def at_pair(a: Array, b: Array) -> Array:
            by_bit = jax.vmap(lambda is_a: energy.entries(self.terms, jnp.where(is_a, a, b)))(has_bit)
            return jnp.where(self.bits == self.bit, by_bit, 0).sum(axis=0)

        values = jax.vmap(jax.vmap(at_pair, (None, 0), 1), (0, None), 1)(states, states)  # [entries, q, q]
        # An infinite coupling would make NaN of a product with indicators.
        values = jnp.where(jnp.isinf(values), jnp.sign(values) * _FORBIDDING, values)
        by_pair = jax.ops.segment_sum(values, self.pair, sites**2).reshape(sites, sites, len(states), len(states))
        hessian = by_pair.transpose(0, 2, 1, 3) + by_pair.transpose(1, 3, 0, 2)
        return _tables_of(jnp.zeros((sites, len(states)), energy.dtype), hessian)


@dataclass
class QuadraticForms:
    """Terms that multiply two sums over sites. Their Hessian in those sums is constant, and gives the couplings."""

    terms: Sequence[Variable]

    def tables(self, energy: Terms) -> Tables:
        analysis = energy.analysis
        products = [analysis.trace.source[term] for term in self.terms]
        operands = list(dict.fromkeys(operand for product in products for operand in product.invars))

        def form(values: list[Array]) -> Array:
            value_of = dict(zip(operands, values, strict=True))
            results = [on_reals(product, [value_of[operand] for operand in product.invars])[0] for product in products]
            return energy.weighted(self.terms, results).sum()

        constants, shares = energy.shares(operands, lambda values: [value.astype(energy.dtype) for value in values])
        if not analysis.maskable.isdisjoint(self.terms):
            in_use = entries_in_use(form, constants)
            constants = jax.tree.map(lambda mask, constant: jnp.where(mask, constant, 0), in_use, constants)
            shares = jax.tree.map(lambda mask, share: jnp.where(mask, share, 0), in_use, shares)
        slopes, hessian_product = jax.linearize(jax.grad(form), constants)
        curvatures = jax.vmap(jax.vmap(hessian_product))(shares)
        flat_shares, flat_curvatures = (jax.vmap(jax.vmap(energy.joined))(each) for each in (shares, curvatures))
        return _tables_of(
            flat_shares @ energy.joined(slopes), jnp.einsum("iak,jbk->iajb", flat_shares, flat_curvatures)
        )


def tabulated_block_energies(tables: Tables, x: Array, sites: Any, states: Array) -> BlockEnergies:
    """The tabulated terms' energies when each block's `sites` [C, K] take each of its `states`.

    No coupling is added and then subtracted, since a huge one would cancel the digits of the others.
    """
    fields, couplings = tables
    if sites.shape[1] == 1:
        own_tables = jax.tree.map(lambda table: table[sites[:, 0]], tables)
        return picked_states(tabulated_site_energies(own_tables, x), x, sites, states)
    x = x.astype(int)
    is_site = sites >= 0
    states = jnp.concatenate([x[sites][:, None], states.astype(int)], axis=1)
    outside = fields[sites]
    inside: Any = 0
    if couplings is not None:
        is_outside = (sites[..., None] != np.arange(len(x))).all(axis=1)
        to_outside = jnp.where(is_outside[:, None, None, :, None], couplings[sites], 0)  # the same for all rows
        outside += jnp.einsum("ckajb,jb->cka", to_outside, jax.nn.one_hot(x, fields.shape[1], dtype=couplings.dtype))
        first, second = np.triu_indices(sites.shape[1], 1)
        pairs = couplings[sites[:, None, first], states[..., first], sites[:, None, second], states[..., second]]
        inside = jnp.where((is_site[:, first] & is_site[:, second])[:, None], pairs, 0).sum(axis=-1)
    is_chosen = (states[..., None] == np.arange(fields.shape[1])) & is_site[:, None, :, None]
    energies = inside + jnp.where(is_chosen, outside[:, None], 0).sum(axis=(2, 3))
    return BlockEnergies(energies[:, 0], energies[:, 1:])


def tabulated_site_energies(tables: Tables, x: Array) -> Array:
    """The tabulated energy of each state of the tables' sites, [n, q], when the other sites are as in x."""
    fields, couplings = tables
    if couplings is None:
        return fields
    indicators = (x[:, None] == jnp.arange(fields.shape[-1])).astype(x.dtype).ravel()
    couplings = couplings.reshape(*fields.shape, indicators.size)
    if fields.shape[-1] == 2:  # only their difference matters, which halves the product
        difference = (couplings[..., 1, :] - couplings[..., 0, :]) @ indicators
        return fields + jnp.stack([jnp.zeros_like(difference), difference], axis=-1)
    return fields + (couplings.reshape(-1, indicators.size) @ indicators).reshape(fields.shape)
