"""The ways to get the single-site changes of a group of terms.

The first three tabulate terms that involve at most two sites at a time. The others work from each row, and give the
change to each of a site's `other_states`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from .operations import on_reals
from .supports import Support
from .terms import Terms
from .trace import Variable


class Tables(NamedTuple):
    """fields·z + ½·zᵀ·couplings·z, for the indicators z [D, q − 1] of the states above 0.

    `couplings` is symmetric, [D, q − 1, D, q − 1], with zeros within a site. It is None if there are none.
    """

    fields: Array
    couplings: Any = None


def _ends(support: Support) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last site of each entry. One without a site is constant, and may count for any."""
    sites = np.append(support.indices, 0).astype(np.int32)
    first = sites[support.indptr[:-1]]
    return first, np.where(np.diff(support.indptr) > 1, sites[support.indptr[1:] - 1], first)


class SiteTables:
    """Terms whose entries read one site each. Setting all sites to each state in turn tabulates them."""

    def __init__(self, terms: Sequence[Variable], support: Support) -> None:
        self.terms = terms
        self.site, _ = _ends(support)

    def tables(self, energy: Terms) -> Tables:
        values = jax.vmap(lambda state: energy.entries(self.terms, state))(jnp.arange(energy.states))
        fields = values[1:] - values[0]
        return Tables(jax.ops.segment_sum(fields.T, self.site, len(energy.sizes)))


class PairTables:
    """Terms whose entries read two sites each.

    Two sites' numbers differ in some bit. So setting the sites with that bit to a, and the others to b, gives an
    entry's value at (a, b), and log₂D·q² evaluations tabulate all pairs.
    """

    def __init__(self, terms: Sequence[Variable], support: Support) -> None:
        self.terms = terms
        sites = np.arange(support.shape[1])
        self.has_bit = (sites >> np.arange(max(int(sites[-1]).bit_length(), 1))[:, None]) & 1 == 1
        one, other = _ends(support)
        self.bit = (self.has_bit[:, one] != self.has_bit[:, other]).argmax(axis=0).astype(np.int32)
        is_in_order = self.has_bit[self.bit, one]
        self.first = np.where(is_in_order, one, other)
        self.second = np.where(is_in_order, other, one)

    def tables(self, energy: Terms) -> Tables:
        sites, states = len(energy.sizes), jnp.arange(energy.states)

        def at_pair(a: Array, b: Array) -> Array:
            by_bit = jax.vmap(lambda has_bit: energy.entries(self.terms, jnp.where(has_bit, a, b)))(self.has_bit)
            return jnp.where(jnp.arange(len(self.has_bit))[:, None] == self.bit, by_bit, 0).sum(axis=0)

        values = jax.vmap(jax.vmap(at_pair, (None, 0), 1), (0, None), 1)(states, states)  # [entries, q, q]
        values -= values[:, :1, :1]
        fields = jax.ops.segment_sum(values[:, 1:, 0], self.first, sites)
        fields += jax.ops.segment_sum(values[:, 0, 1:], self.second, sites)
        interactions = values[:, 1:, 1:] - values[:, 1:, :1] - values[:, :1, 1:]
        by_pair = jax.ops.segment_sum(interactions, self.first * sites + self.second, sites**2)
        by_pair = by_pair.reshape(sites, sites, *by_pair.shape[1:])
        return Tables(fields, by_pair.transpose(0, 2, 1, 3) + by_pair.transpose(1, 3, 0, 2))


@dataclass
class QuadraticForms:
    """Terms that multiply two sums over sites. Their Hessian in those sums is constant, and gives the couplings."""

    terms: Sequence[Variable]

    def tables(self, energy: Terms) -> Tables:
        analysis = energy.analysis
        products = [analysis.source[term] for term in self.terms]
        operands = list(dict.fromkeys(operand for product in products for operand in product.invars))

        def form(values: list[Array]) -> Array:
            value_of = dict(zip(operands, values, strict=True))
            results = [on_reals(product, [value_of[operand] for operand in product.invars])[0] for product in products]
            return energy.weighted(self.terms, results).sum()

        origin = [value.astype(energy.dtype) for value in energy.at(operands, np.zeros(len(energy.sizes)))]
        increments = [table.astype(energy.dtype) for table in energy.increments(operands)]
        slopes, curve = jax.linearize(jax.grad(form), origin)
        curvatures = jax.vmap(jax.vmap(curve))(increments)
        flat_increments, flat_curvatures = (jax.vmap(jax.vmap(energy.joined))(a) for a in (increments, curvatures))
        hessian = jnp.einsum("iak,jbk->iajb", flat_increments, flat_curvatures)
        # An indicator is its own square, and two states of one site never occur together.
        fields = flat_increments @ energy.joined(slopes) + jnp.sum(flat_increments * flat_curvatures, axis=2) / 2
        return Tables(fields, jnp.where(jnp.eye(len(energy.sizes), dtype=bool)[:, None, :, None], 0, hessian))


class LocalTerms:
    """Terms whose entries read a few sites each. No entry reads two sites of a colour, so those change together."""

    def __init__(self, terms: Sequence[Variable], support: Support) -> None:
        self.terms = terms
        self.colour = _colouring(interactions(support))
        self.colours = int(self.colour.max()) + 1
        # The site of each colour in each entry, or D where it has none.
        self.owner = np.full((self.colours, support.shape[0]), support.shape[1], np.int32)
        listed = support.tocoo()
        self.owner[self.colour[listed.col], listed.row] = listed.col

    def changes(self, energy: Terms, x: Array) -> Array:
        now = energy.at(self.terms, x)

        def change(colour: Array, states: Array) -> Array:
            changed = energy.at(self.terms, jnp.where(self.colour == colour, states, x))
            return energy.weighted(self.terms, jax.tree.map(jnp.subtract, changed, now))

        each = jax.vmap(jax.vmap(change, (None, 1), 1), (0, None))
        changes = each(jnp.arange(self.colours), energy.other_states(x))  # [colours, entries, q − 1]
        return jax.ops.segment_sum(changes.reshape(self.owner.size, -1), self.owner.ravel(), len(x))


def interactions(support: Support) -> Support:
    """Which sites share an entry, [D, D]."""
    return sparse.csr_array(support.T @ support)


def _colouring(graph: Support) -> np.ndarray:
    """Give each site in turn the first colour that none of its neighbors has."""
    colours = [-1] * graph.shape[0]
    for site in range(len(colours)):
        neighbors = graph.indices[graph.indptr[site] : graph.indptr[site + 1]].tolist()
        taken = {colours[neighbor] for neighbor in neighbors}
        colours[site] = next(colour for colour in range(len(taken) + 1) if colour not in taken)
    return np.array(colours, np.int32)


@dataclass
class FunctionsOfSums:
    """Terms that read x through some `sums` over sites. A change of state adds a known amount to each of those."""

    terms: Sequence[Variable]
    sums: Sequence[Variable]

    def changes(self, energy: Terms, x: Array) -> Array:
        def entries(values: list[Array]) -> Array:
            given = {own: value.astype(own.aval.dtype) for own, value in zip(self.sums, values, strict=True)}
            return energy.weighted(self.terms, energy.evaluate(self.terms, given))

        above_lowest = jnp.arange(1, energy.states)
        # How the indicators change, [D, other states, states above 0].
        moves = (energy.other_states(x)[..., None] == above_lowest).astype(int) - (x[:, None, None] == above_lowest)

        def moved(value: Array, increments: Array) -> Array:
            spread = moves.reshape(moves.shape + (1,) * value.ndim).astype(value.dtype)
            return value + sum(spread[:, :, state] * increments[:, None, state] for state in range(energy.states - 1))

        now = energy.at(self.sums, x)
        neighbors = jax.tree.map(moved, now, energy.increments(self.sums))
        return jnp.sum(jax.vmap(jax.vmap(entries))(neighbors) - entries(now), axis=-1)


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
