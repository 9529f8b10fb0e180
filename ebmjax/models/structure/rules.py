"""The rules that give the single-site changes of a group of terms.

`SiteTables`, `PairTables` and `QuadraticForms` turn terms that involve at most two sites at a time into `Tables`, once
for all rows. The other rules work on each row. Their `changes(energy, x)` gives the change in their terms when each
site takes each of its other states, [D, q − 1].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from ..conditionals import Colours, Tables, colour_groups, colouring, members
from . import moved_sums
from .operations import on_reals
from .supports import Support, end_sites
from .terms import Terms
from .trace import Variable
from .weights import entries_in_use

# This stands for an infinite coupling. It forbids a state as surely, and fits in float32.
_FORBIDDING = 1e30
# The most pairs of blocks with an entry in common that are listed in order to colour the blocks.
_MOST_CONFLICTS = 2**25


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


class LocalTerms:
    """Terms whose entries each depend on a few sites.

    The sites are coloured so that no entry depends on two sites of one colour. One evaluation with all the sites of a
    colour changed then gives the change for each of those sites.
    """

    def __init__(self, terms: Sequence[Variable], support: Support, colour: np.ndarray) -> None:
        self.terms = terms
        self.support = support
        self.colour = colour
        self.count = int(self.colour.max()) + 1
        # The site of each colour in each entry, or D where it has none.
        self.site_of_entry = np.full((self.count, support.shape[0]), support.shape[1], np.int32)
        listed = support.tocoo()
        self.site_of_entry[self.colour[listed.col], listed.row] = listed.col

    def changes(self, energy: Terms, x: Array) -> Array:
        at_x = energy.at(self.terms, x)

        def change(colour: Array, states: Array) -> Array:
            return energy.entry_changes(self.terms, jnp.where(self.colour == colour, states, x), at_x)

        all_changes = jax.vmap(jax.vmap(change, (None, 1), 1), (0, None))
        changes = all_changes(jnp.arange(self.count), energy.other_states(x))  # [colours, entries, q − 1]
        return jax.ops.segment_sum(changes.reshape(self.site_of_entry.size, -1), self.site_of_entry.ravel(), len(x))

    def block_changes(self, energy: Terms, x: Array, sites: np.ndarray, states: Array) -> Array | None:
        """The change in the terms, [C, M], when each block's `sites` [C, K] take each of its `states`.

        The blocks are coloured as sites are. The result is None if that would take too long or save too little.
        """
        block, place = np.nonzero(sites >= 0)
        membership = sparse.csr_array((np.ones(len(block), bool), (sites[block, place], block)), (len(x), len(sites)))
        block_support = sparse.vstack([self.support @ membership, membership], format="csr")
        if np.sum(np.diff(block_support.indptr).astype(float) ** 2) > _MOST_CONFLICTS:
            return None
        colour = colouring(interactions(block_support))
        count = colour.max() + 1
        if count > len(sites) / 2:
            return None
        listed = block_support[: -len(x)].tocoo()
        entries = np.r_[listed.row, -1][members(listed.col, len(sites))].astype(np.int32)  # the entries of each block
        source = np.full((count, len(x)), -1, np.int32)  # where each site's new state is, among all blocks'
        source[colour[block], sites[block, place]] = block * sites.shape[1] + place
        at_x = energy.at(self.terms, x)

        def change(source: Any, states: Array) -> Array:
            return energy.entry_changes(self.terms, jnp.where(source >= 0, states.ravel()[source], x), at_x)

        changes = jax.vmap(jax.vmap(change, (None, 1), 1), (0, None))(source, states)  # [colours, entries, M]
        return jnp.where(entries[..., None] >= 0, changes[colour[:, None], entries], 0).sum(axis=1)

    @cached_property
    def _groups(self) -> tuple[np.ndarray, np.ndarray]:
        """The sites of each group [G, n], and the entries that depend on each site [G, n, K], padded with −1."""
        groups = colour_groups(self.colour)
        listed = self.support.tocoo()
        entries = np.r_[listed.row, -1][members(listed.col, len(self.colour))]
        return groups, entries[groups].astype(np.int32)

    def colours(self, energy: Terms, fields: Array) -> Colours:
        """The structure for a Gibbs sweep of an energy that consists of these terms and the `fields` [D, q]."""
        groups, entries = self._groups

        def energies(x: Array, group: Array) -> Array:
            sites = jnp.asarray(groups)[group]
            site_entries = jnp.asarray(entries)[group]
            is_changed = self.colour == jnp.asarray(self.colour)[sites[0]]

            def in_state(state: Array) -> Array:
                values = energy.entries(self.terms, jnp.where(is_changed, state, x))
                return jnp.where(site_entries >= 0, values[site_entries], 0).sum(axis=-1)

            return fields[sites] + jax.vmap(in_state, out_axes=1)(jnp.arange(energy.states))

        return Colours(groups, energies)


def interactions(support: Support) -> Support:
    """A sparse matrix [D, D] of the pairs of sites on which some entry depends."""
    return sparse.csr_array(support.T @ support)


@dataclass
class FunctionsOfSums:
    """Terms that depend on x only through some `sums` over sites.

    A change of one site's state adds a known amount to each sum, so the terms are evaluated from the sums alone.
    """

    terms: Sequence[Variable]
    sums: Sequence[Variable]

    def changes(self, energy: Terms, x: Array) -> Array:
        def entries(values: list[Array]) -> Array:
            given = {total: value.astype(total.aval.dtype) for total, value in zip(self.sums, values, strict=True)}
            return energy.weighted(self.terms, energy.evaluate(self.terms, given))

        def moved(variable: Variable, total: Array, constant: Array, shares: Array) -> Array:
            if energy.analysis.magnitudes.is_exact(variable):
                return moved_sums.by_subtraction(total, shares, x)
            if energy.analysis.rounding.sign(variable) >= 0:
                return moved_sums.for_positive_shares(constant, shares, x)
            return moved_sums.for_shares_of_any_sign(constant, shares, x)

        at_x = _subtractable(energy.at(self.sums, x))
        neighbors = list(map(moved, self.sums, at_x, *energy.shares(self.sums, _subtractable)))
        return jnp.sum(jax.vmap(jax.vmap(entries))(neighbors) - entries(at_x), axis=-1)


def _subtractable(values: Sequence[Array]) -> list[Array]:
    """The values with booleans as integers.

    Integers keep their type, since a sum that wraps around on the way still ends at the right value.
    """
    return [value.astype(int) if value.dtype == bool else value for value in values]


@dataclass
class EachNeighbor:
    """Terms without a shortcut, which are evaluated afresh at every neighbor."""

    terms: Sequence[Variable]

    def changes(self, energy: Terms, x: Array) -> Array:
        sites = jnp.arange(len(x))

        def change(site: Array, state: Array) -> Array:
            changed = energy.entries(self.terms, jnp.where(sites == site, state, x))
            return jnp.sum(changed - energy.entries(self.terms, x))

        return jax.vmap(jax.vmap(change, (None, 0)))(sites, energy.other_states(x))
