"""The table of each entry of some terms, over the states of the sites that it reads."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from ..conditionals import colouring
from .analysis import Analysis
from .infinities import weighted_where, with_finite_derivatives
from .operations import is_float
from .rules import interactions
from .supports import end_sites, width
from .terms import Terms
from .trace import Variable

# A graph that needs more than these is dense, and to group its sites would take minutes.
_MOST_COLOURS = 64
_MOST_GROUPINGS = 64
_MOST_CONSTANT_STATES = 2**10


class JointStates:
    """Terms whose entries read at most k sites each, and are all tabulated at once.

    The sites are put in k groups such that those of an entry lie in different groups, and the terms are evaluated with
    each group in each state. A chain has the even and the odd sites, so q² evaluations give all of its tables. Where
    one grouping cannot separate the sites of every entry, as in a ring of odd length, a few more serve the rest.

    Attributes:
        sites: for each number of sites j, those of each entry that reads so many, [n, j], in order.
    """

    def __init__(self, analysis: Analysis, terms: Sequence[Variable], has_infinities: bool) -> None:
        self._analysis = analysis
        self._terms = terms
        self._has_infinities = has_infinities
        support = sparse.vstack([analysis.varying[term].support for term in terms], format="csr").sorted_indices()
        self._support = support
        self._width = int(width(support))
        lengths = np.diff(support.indptr)
        self._entries = {length: np.flatnonzero(lengths == length) for length in np.unique(lengths).tolist()}
        self.sites = {
            length: support.indices[support.indptr[entries, None] + np.arange(length)]
            for length, entries in self._entries.items()
        }

    @cached_property
    def _groupings(self) -> Any:
        """The group of each site in each grouping, [G, D], or None if it takes too many to serve every entry."""
        colour = colouring(interactions(self._support))
        if colour.max() >= _MOST_COLOURS:
            return None
        # Sites of one colour share no entry and can share a group, so only the entries' sets of colours matter.
        remaining = [
            colours
            for sites in reversed(self.sites.values())
            for colours in np.unique(np.sort(colour[sites]), axis=0).tolist()
        ]
        groupings: list[np.ndarray] = []
        while remaining and len(groupings) < _MOST_GROUPINGS:
            group_of_colour, remaining = _separate(remaining, colour.max() + 1, self._width)
            groupings.append(group_of_colour[colour])
        return None if remaining else np.array(groupings)

    def count_values(self, states: int) -> float:
        """The most numbers that one array holds on the way to the tables."""
        if self._groupings is None:
            return math.inf
        largest = max(self._support.shape[0], _largest_behind(self._analysis, self._terms))
        return len(self._groupings) * states**self._width * largest

    def tables(self, energy: Terms) -> Iterator[tuple[int, Array]]:
        """For each number of sites j, what each of those entries adds to the energy, [n, q, …, q]."""
        shape = (energy.states,) * self._width
        # The compiler would evaluate the terms at constant states by itself, which takes seconds if those are many.
        indices: Any = np.indices if math.prod(shape) <= _MOST_CONSTANT_STATES else jnp.indices
        joint_states = indices(shape or (1,), np.int32).reshape(max(self._width, 1), -1).T

        def unweighted(x: Array) -> Array:
            return energy.joined(energy.at(self._terms, x))

        def at(groups: Any, states: Any) -> Array:
            x = states[groups]
            return with_finite_derivatives(unweighted, x) if self._has_infinities else unweighted(x)

        values = jax.vmap(jax.vmap(at, (None, 0), 1), (0, None))(self._groupings, joint_states)
        values = values.reshape(*values.shape[:2], *shape)
        # The weights come last. If only they depend on y, as a mask does, all rows then share the rest of the work.
        masks_and_weights = _masks_and_weights(energy, self._terms)
        for length, entries in self._entries.items():
            is_used, weights = (_rows(each, entries) for each in masks_and_weights)
            yield length, weighted_where(is_used, weights, self._in_order_of_sites(values, length))

    def _in_order_of_sites(self, values: Array, length: int) -> Array:
        """The tables of the entries of so many sites, with an axis for each. `values` has an axis for each group."""
        groups = self._groupings[:, self.sites[length]]  # [G, n, j]
        grouping = (np.diff(np.sort(groups)) > 0).all(axis=-1).argmax(axis=0)
        arrangements = np.c_[grouping, groups[grouping, np.arange(len(grouping))]]
        distinct, arrangement = np.unique(arrangements, axis=0, return_inverse=True)
        parts = []
        for number, (chosen, *axes) in enumerate(distinct.tolist()):
            unread = [axis for axis in range(self._width) if axis not in axes]
            part = _rows(values[chosen], self._entries[length][arrangement == number])
            parts.append(part.transpose(0, *(1 + axis for axis in axes + unread))[..., *[0] * len(unread)])
        return _rows(jnp.concatenate(parts), np.argsort(np.argsort(arrangement, kind="stable")))


class InnerProducts:
    """A term that multiplies values of one site by values of another, with several entries for each pair of sites.

    Such are the products of one-hot vectors. Each operand takes q evaluations, and a matrix product gives each table.
    The members are those of `JointStates`, except that a pair's entries are already added up.
    """

    def __init__(self, analysis: Analysis, term: Variable) -> None:
        self._analysis = analysis
        self._term = term
        self._operands = analysis.trace.source[term].invars
        sites = (end_sites(analysis.varying[value].support)[0].reshape(value.aval.shape) for value in self._operands)
        first, second = np.broadcast_arrays(*sites)
        self._is_reversed = (first > second).reshape(-1, 1)
        pairs, pair = np.unique(np.sort(np.c_[first.ravel(), second.ravel()]), axis=0, return_inverse=True)
        self._in_order_of_pairs = np.argsort(pair, kind="stable")
        self.sites = {2: pairs}

    @staticmethod
    def suit(analysis: Analysis, term: Variable) -> bool:
        """Whether the term is such a product, with equally many entries for each pair of sites."""
        product = analysis.trace.source.get(term)
        if product is None or product.primitive.name != "mul" or not is_float(term):
            return False
        support = analysis.varying[term].support
        if not (all(map(analysis.is_site_local, product.invars)) and np.all(np.diff(support.indptr) == 2)):
            return False
        _, counts = np.unique(np.sort(support.indices.reshape(-1, 2)), axis=0, return_counts=True)
        return bool(counts.min() == counts.max() > 1)

    def count_values(self, states: int) -> int:
        return states * max(states * len(self.sites[2]), _largest_behind(self._analysis, [self._term]))

    def tables(self, energy: Terms) -> Iterator[tuple[int, Array]]:
        def at(state: Array) -> list[Array]:
            operands = energy.at(self._operands, state)
            return [energy.joined([jnp.broadcast_to(value, self._term.aval.shape)]) for value in operands]

        first, second = jax.vmap(at, out_axes=1)(jnp.arange(energy.states))
        is_used, weights = _masks_and_weights(energy, [self._term])
        first = weighted_where(is_used, weights, first)
        second = jnp.where(is_used[:, None], second, 0)
        if self._is_reversed.any():
            first, second = jnp.where(self._is_reversed, second, first), jnp.where(self._is_reversed, first, second)
        by_pair = (len(self.sites[2]), -1, energy.states)
        operands = (_rows(values, self._in_order_of_pairs).reshape(by_pair) for values in (first, second))
        yield 2, jnp.einsum("pea,peb->pab", *operands, precision="highest")


def _separate(sets: list[list[int]], colours: int, groups: int) -> tuple[np.ndarray, list[list[int]]]:
    """A group for each colour that separates the colours of many of these sets, and the sets that it does not."""
    group_of: dict[int, int] = {}
    remaining = []
    for members in sets:
        taken = [group_of[colour] for colour in members if colour in group_of]
        if len(set(taken)) < len(taken):
            remaining.append(members)
            continue
        free = (group for group in range(groups) if group not in taken)
        group_of |= {colour: next(free) for colour in members if colour not in group_of}
    return np.array([group_of.get(colour, 0) for colour in range(colours)], np.int32), remaining


def _masks_and_weights(energy: Terms, terms: Sequence[Variable]) -> tuple[Array, Array]:
    """For each entry of the terms, whether it reaches the energy, and its weight there."""

    def weighted(value: float) -> Array:
        return energy.weighted(terms, [jnp.full(term.aval.shape, value, energy.dtype) for term in terms])

    return jnp.isnan(weighted(np.nan)), weighted(1)  # NaN passes through any weight, unless its entry is left out


def _largest_behind(analysis: Analysis, terms: Sequence[Variable]) -> int:
    """The size of the largest value that depends on x, on the way from x to these terms."""
    results = (result for equation in analysis.trace.leading_to(terms) for result in equation.outvars)
    return max(value.aval.size for value in (analysis.x, *results) if value in analysis.varying)


def _rows(array: Array, numbers: np.ndarray) -> Array:
    """These distinct rows of the array. A gather is avoided if they are all of its rows, in order."""
    if np.array_equal(numbers, np.arange(len(array))):
        return array
    return array.at[numbers.astype(np.int32)].get(mode="promise_in_bounds", unique_indices=True)
