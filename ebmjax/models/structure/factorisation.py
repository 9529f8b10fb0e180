"""An energy's terms as the tables of a factor graph.

An entry of a term reads k sites, and its table has qᵏ cells. All entries are tabulated at once. The sites are put in k
groups such that the sites of an entry lie in different groups, and the term is evaluated with each group in each state.
A chain has the even and the odd sites, so q² evaluations give all of its tables. Where one grouping cannot separate
the sites of every entry, as in a ring of odd length, a few more serve the remaining entries.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from ..conditionals import colouring
from .analysis import Analysis
from .rules import interactions
from .supports import Support, width
from .terms import Terms
from .trace import Variable

# The most values of terms that are computed for one row's tables.
_MOST_VALUES = 2**26


class _Entries(NamedTuple):
    """The entries of some terms that read j sites each: their `numbers` [n], and their `sites` [n, j] in order."""

    numbers: np.ndarray
    sites: np.ndarray


class _TermsOfWidth:
    """The terms whose widest entries read `width` sites, which are evaluated together.

    Attributes:
        entries: the terms' entries, by the number of sites that they read.
    """

    def __init__(self, terms: Sequence[Variable], support: Support) -> None:
        self.terms = terms
        self.width = int(width(support))
        self._support = support.sorted_indices()
        self.entries: dict[int, _Entries] = {}
        lengths = np.diff(self._support.indptr)
        for length in np.unique(lengths).tolist():
            numbers = np.flatnonzero(lengths == length)
            sites = self._support.indices[self._support.indptr[numbers, None] + np.arange(length)]
            self.entries[length] = _Entries(numbers, sites)

    @cached_property
    def groupings(self) -> np.ndarray:
        """The group of each site in each grouping, [G, D]. Some grouping separates the sites of each entry."""
        colour = colouring(interactions(self._support))
        # Sites of one colour share no entry and can share a group, so only the entries' sets of colours matter.
        remaining = [
            colours
            for _, sites in reversed(self.entries.values())
            for colours in np.unique(np.sort(colour[sites]), axis=0).tolist()
        ]
        groupings = []
        while remaining:
            group_of_colour, remaining = _separate(remaining, colour.max() + 1, self.width)
            groupings.append(group_of_colour[colour])
        return np.array(groupings)

    def tables(self, energy: Terms) -> Iterator[tuple[int, Array]]:
        """For each number of sites j, what each of those entries adds to the energy, [n, q, …, q]."""
        shape = (energy.states,) * self.width
        joint_states = np.indices(shape or (1,), np.int32).reshape(max(self.width, 1), -1).T

        def at(groups: Array, states: Array) -> Array:
            return energy.entries(self.terms, states[groups])

        values = jax.vmap(jax.vmap(at, (None, 0), 1), (0, None))(self.groupings, joint_states)
        values = values.reshape(*values.shape[:2], *shape)
        for length, entries in self.entries.items():
            yield length, self._in_order_of_sites(values, entries)

    def _in_order_of_sites(self, values: Array, entries: _Entries) -> Array:
        """The entries' tables with an axis for each of their sites. `values` [G, entries, q, …] has one per group."""
        groups = self.groupings[:, entries.sites]  # [G, n, j]
        grouping = (np.diff(np.sort(groups)) > 0).all(axis=-1).argmax(axis=0)
        arrangements = np.c_[grouping, groups[grouping, np.arange(len(grouping))]]
        distinct, arrangement = np.unique(arrangements, axis=0, return_inverse=True)
        parts = []
        for number, (chosen, *axes) in enumerate(distinct.tolist()):
            unread = [axis for axis in range(self.width) if axis not in axes]
            part = _rows(values[chosen], entries.numbers[arrangement == number])
            parts.append(part.transpose(0, *(1 + axis for axis in axes + unread))[..., *[0] * len(unread)])
        return _rows(jnp.concatenate(parts), np.argsort(np.argsort(arrangement, kind="stable")))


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


def _rows(array: Array, numbers: np.ndarray) -> Array:
    """These distinct rows of the array. A gather is avoided if they are all of its rows, in order."""
    if np.array_equal(numbers, np.arange(len(array))):
        return array
    return array.at[numbers.astype(np.int32)].get(mode="promise_in_bounds", unique_indices=True)


def _sum_by_factor(tables: Array, factor: np.ndarray, count: int) -> Array:
    """The sum of the tables of each of `count` factors. A scatter is avoided if each has an equal run of tables."""
    if np.array_equal(factor, np.arange(count).repeat(len(factor) // count)):
        return tables.reshape(count, -1, *tables.shape[1:]).sum(axis=1)
    return jax.ops.segment_sum(tables, factor.astype(np.int32), count)


class Factorisation:
    """The factor graph of one traced energy, all of whose terms have known supports.

    Attributes:
        scopes: an array [F, k] for each number of sites k, in order from the constant's k = 0. Its rows are distinct
            and sorted, and so is each row.
    """

    def __init__(self, analysis: Analysis, sizes: tuple[int, ...]) -> None:
        self._analysis = analysis
        self._sizes = sizes
        by_width = defaultdict(list)
        for term in analysis.terms:
            if term.aval.size:
                by_width[width(analysis.varying[term].support)].append(term)
        self._parts = [
            _TermsOfWidth(terms, sparse.vstack([analysis.varying[term].support for term in terms], format="csr"))
            for terms in by_width.values()
        ]
        scopes = []
        self._factors: dict[tuple[_TermsOfWidth, int], np.ndarray] = {}  # the factor to which each entry belongs
        for length in sorted({length for part in self._parts for length in part.entries if length}):
            parts = [part for part in self._parts if length in part.entries]
            sites = [part.entries[length].sites for part in parts]
            distinct, factor = np.unique(np.concatenate(sites), axis=0, return_inverse=True)
            scopes.append(distinct)
            of_parts = np.split(factor, np.cumsum([len(of_part) for of_part in sites[:-1]], dtype=int))
            self._factors |= {(part, length): of_part for part, of_part in zip(parts, of_parts, strict=True)}
        self.scopes = (np.zeros((1, 0), np.int32), *scopes)

    @property
    def is_affordable(self) -> bool:
        """Whether the tables of one row take few enough values of the terms."""
        per_grouping = [
            max(self._sizes) ** part.width * (len(self._sizes) + sum(term.aval.size for term in part.terms))
            for part in self._parts
        ]
        if sum(per_grouping) > _MOST_VALUES:  # which is known without colouring a large graph
            return False
        groupings = [len(part.groupings) for part in self._parts]
        return bool(np.dot(per_grouping, groupings) <= _MOST_VALUES)

    def tables(self, inputs: Sequence[Any]) -> tuple[Array, ...]:
        """The energies [F, q, …, q] for each array of scopes. `inputs` are the trace's, of which x is not read."""
        given = dict(zip(self._analysis.trace.inputs, inputs, strict=True))
        energy = Terms(self._analysis, self._sizes, given)
        counts = {scope.shape[1]: len(scope) for scope in self.scopes}
        summands: dict[int, list[Array]] = {length: [] for length in counts}
        summands[0].append(energy.constant().reshape(1))
        for part in self._parts:
            for length, tables in part.tables(energy):
                factor = self._factors[part, length] if length else np.zeros(len(tables), int)
                summands[length].append(_sum_by_factor(tables, factor, counts[length]))
        return tuple(sum(others, first) for first, *others in summands.values())
