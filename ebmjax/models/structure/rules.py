"""The rules that work on each row, for the terms that `tables` cannot hold.

A rule's `changes(energy, x)` gives the change in its terms when each site takes each of its other states, [D, q − 1].
Its `prepare(energy)` gives the function that serves given blocks of sites, as a `Route` does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from ..conditionals import Colours, colour_groups, colouring, members
from ..shortcuts.blocks import (
    BlockEnergies,
    changed_rows,
    from_changed_rows,
    in_order_of_states,
    other_states,
    picked_states,
)
from ..shortcuts.routes import Evaluate
from . import moved_sums
from .moved_sums import Moves
from .supports import Support
from .terms import Terms
from .trace import Variable

# The most pairs of blocks with an entry in common that are listed in order to colour the blocks.
_MOST_CONFLICTS = 2**25


def _totals(entries: Array, at_x: Array) -> Array:
    """The sums of the entries […, n], less the finite ones of those at x. Entries that stay then cost no digits."""
    return jnp.sum(entries - jnp.where(jnp.isfinite(at_x), at_x, 0), axis=-1)


def _afresh(terms: Sequence[Variable], energy: Terms, x: Array, sites: Any, states: Array) -> BlockEnergies:
    """The terms' energies, by evaluating them at each changed row."""
    entries = jax.vmap(partial(energy.entries, terms))(changed_rows(x, sites, states))
    return from_changed_rows(_totals(entries, entries[-1]), states)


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
        changes = all_changes(jnp.arange(self.count), other_states(x, energy.states))  # [colours, entries, q − 1]
        return jax.ops.segment_sum(changes.reshape(self.site_of_entry.size, -1), self.site_of_entry.ravel(), len(x))

    def prepare(self, energy: Terms) -> Evaluate:
        def evaluate(x: Array, sites: Any, states: Array) -> BlockEnergies:
            if sites.shape[1] == 1:
                return self._at_single_sites(energy, x, sites[:, 0], states)
            changes = self._by_coloured_blocks(energy, x, sites, states) if isinstance(sites, np.ndarray) else None
            if changes is None:
                return _afresh(self.terms, energy, x, sites, states)
            return BlockEnergies(jnp.zeros((), changes.dtype), changes)

        return evaluate

    def _at_single_sites(self, energy: Terms, x: Array, sites: Any, states: Array) -> BlockEnergies:
        """The energies by an evaluation for each new state, or for each colour if that takes fewer."""
        if states.size > self.count * (energy.states - 1):
            energies = in_order_of_states(0, self.changes(energy, x), x)
            return picked_states(energies[sites], x, sites[:, None], states)
        entries = jax.vmap(partial(energy.entries, self.terms))(changed_rows(x, sites[:, None], states))
        # Only each site's own entries are read, so that a comparison with the energy also tests the supports.
        own = jnp.asarray(self._entries_of_sites)[sites][:, None]
        changed = jnp.take_along_axis(entries[:-1].reshape(*states.shape[:2], -1), own, axis=-1)
        changed, present = (jnp.where(own >= 0, values, 0) for values in (changed, entries[-1][own]))
        return BlockEnergies(_totals(present, present)[:, 0], _totals(changed, present))

    def _by_coloured_blocks(self, energy: Terms, x: Array, sites: np.ndarray, states: Array) -> Array | None:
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
    def _entries_of_sites(self) -> np.ndarray:
        """The entries that depend on each site, [D, n], padded with −1."""
        listed = self.support.tocoo()
        return np.r_[listed.row, -1][members(listed.col, len(self.colour))].astype(np.int32)

    def colours(self, energy: Terms, fields: Array) -> Colours:
        """The structure for a Gibbs sweep of an energy that consists of these terms and the `fields` [D, q]."""
        groups = colour_groups(self.colour)
        entries = self._entries_of_sites[groups]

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
        return self._after_moves(energy)(Moves(x)).changes

    def prepare(self, energy: Terms) -> Evaluate:
        after_moves = self._after_moves(energy)
        has_positive_shares = any(self._method(energy, total) is moved_sums.for_positive_shares for total in self.sums)

        def evaluate(x: Array, sites: Any, states: Array) -> BlockEnergies:
            if has_positive_shares and sites.shape[1] > 1:
                return _afresh(self.terms, energy, x, sites, states)
            return after_moves(Moves(x, sites, states))

        return evaluate

    @staticmethod
    def _method(energy: Terms, total: Variable) -> Callable[[Array, Array, Moves], Array]:
        """The cheapest of the `moved_sums` that is accurate for this sum."""
        if energy.analysis.magnitudes.is_exact(total):
            return moved_sums.by_subtraction
        is_positive = energy.analysis.rounding.sign(total) >= 0
        return moved_sums.for_positive_shares if is_positive else moved_sums.for_shares_of_any_sign

    def _after_moves(self, energy: Terms) -> Callable[[Moves], BlockEnergies]:
        constants, shares = energy.shares(self.sums, _subtractable)

        def entries(values: list[Array]) -> Array:
            given = {total: value.astype(total.aval.dtype) for total, value in zip(self.sums, values, strict=True)}
            return energy.weighted(self.terms, energy.evaluate(self.terms, given))

        def after_moves(moves: Moves) -> BlockEnergies:
            at_x = _subtractable(energy.at(self.sums, moves.x))
            moved = []
            for total, value, constant, share in zip(self.sums, at_x, constants, shares, strict=True):
                method = self._method(energy, total)
                moved.append(method(value if method is moved_sums.by_subtraction else constant, share, moves))
            shape = moved[0].shape[:2]
            present = entries(at_x)
            changed = jax.vmap(entries)([value.reshape(-1, *value.shape[2:]) for value in moved])
            return BlockEnergies(_totals(present, present), _totals(changed, present).reshape(shape))

        return after_moves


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
        states = other_states(x, energy.states)[..., None]
        return _afresh(self.terms, energy, x, np.arange(len(x))[:, None], states).changes

    def prepare(self, energy: Terms) -> Evaluate:
        return partial(_afresh, self.terms, energy)
