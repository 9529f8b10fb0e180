"""An energy's terms as the tables of a factor graph. The entries that read the same sites make one factor."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from .analysis import Analysis
from .entry_tables import InnerProducts, JointStates
from .infinities import may_have_infinities
from .supports import width
from .terms import Terms

# The most values of terms that are held for one row's tables.
_MOST_VALUES = 2**26


class Factorisation:
    """The factor graph of one traced energy, all of whose terms have known supports.

    Attributes:
        scopes: an array [F, k] for each number of sites k, in order from the constant's k = 0. Its rows are distinct
            and sorted, and so is each row.
    """

    def __init__(self, analysis: Analysis, sizes: tuple[int, ...]) -> None:
        self._analysis = analysis
        self._sizes = sizes
        self._parts = _choose_parts(analysis)
        scopes = []
        self._factors: dict[Any, np.ndarray] = {}  # by part and number of sites, the factor of each table
        for length in sorted({length for part in self._parts for length in part.sites if length}):
            parts = [part for part in self._parts if length in part.sites]
            sites = [part.sites[length] for part in parts]
            distinct, factor = np.unique(np.concatenate(sites), axis=0, return_inverse=True)
            scopes.append(distinct)
            of_parts = np.split(factor, np.cumsum([len(of_part) for of_part in sites[:-1]], dtype=int))
            self._factors |= {(part, length): of_part for part, of_part in zip(parts, of_parts, strict=True)}
        self.scopes = (np.zeros((1, 0), np.int32), *scopes)

    @property
    def is_affordable(self) -> bool:
        """Whether the tables of one row take few enough values of the terms."""
        states = max(self._sizes)
        if sum(len(sites) * states ** sites.shape[1] for sites in self.scopes) > _MOST_VALUES:
            return False  # without colouring so large a graph
        return sum(part.count_values(states) for part in self._parts) <= _MOST_VALUES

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


def _choose_parts(analysis: Analysis) -> list[JointStates | InnerProducts]:
    """The energy's terms, in groups that are tabulated together. Narrow terms take fewer evaluations than wide ones."""
    has_infinities = may_have_infinities(analysis)
    parts: list[JointStates | InnerProducts] = []
    by_width = defaultdict(list)
    for term in (term for term in analysis.terms if term.aval.size):
        if not has_infinities and InnerProducts.suit(analysis, term):
            parts.append(InnerProducts(analysis, term))
        else:
            by_width[width(analysis.varying[term].support)].append(term)
    return parts + [JointStates(analysis, terms, has_infinities) for terms in by_width.values()]


def _sum_by_factor(tables: Array, factor: np.ndarray, count: int) -> Array:
    """The sum of the tables of each of `count` factors. A scatter is avoided if each has an equal run of tables."""
    if np.array_equal(factor, np.arange(count).repeat(len(factor) // count)):
        return tables if len(tables) == count else tables.reshape(count, -1, *tables.shape[1:]).sum(axis=1)
    return jax.ops.segment_sum(tables, factor.astype(np.int32), count)
