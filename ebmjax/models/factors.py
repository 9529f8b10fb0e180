"""An energy as a sum of small tables, and the exact sums over all states that variable elimination gives from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..elimination import EliminationPlan, plan_elimination
from ..limits import limits
from .places import Places

Scopes = tuple[np.ndarray, ...]


class FactorGraph:
    """An energy as a sum of factors. A factor is a table of energies over the states of a few sites, its scope.

    Attributes:
        scopes: arrays [F, k] of sites, each for F factors of k sites. A factor of no sites is the constant.
    """

    scopes: Scopes

    def tables(self, params: Any, y: Any = None) -> tuple[Array, ...]:
        """The energies [F, q, …, q] for each array of scopes, where q is the most states of any site.

        An entry at a state that its site lacks has no meaning.
        """
        raise NotImplementedError

    def energy(self, params: Any, x: Array, y: Any = None) -> Array:
        """The sum of the tables' entries at the row x, which is the model's energy."""
        states = jnp.asarray(x).astype(jnp.int32)
        factors = zip(self.scopes, self.tables(params, y), strict=True)
        entries = [jnp.asarray(table)[np.arange(len(sites)), *states[sites.T]] for sites, table in factors]
        return jnp.concatenate(entries).sum()


class PairwiseGraph(FactorGraph):
    """A factor for each site and each edge of a built-in pairwise model. `local_fields(params, y)` is [D, S]."""

    def __init__(self, places: Places, local_fields: Callable[[Any, Any], Any]) -> None:
        self._places = places
        self._local_fields = local_fields
        sites = np.arange(len(places.sizes))[:, None]
        self.scopes = (sites, places.pairs) if len(places.pairs) else (sites,)

    def tables(self, params: Any, y: Any = None) -> tuple[Array, ...]:
        places = self._places
        held_states = (places.held, 0)
        fields = jnp.pad(-self._local_fields(params, y), [(0, 0), held_states])
        if not len(places.pairs):
            return (fields,)
        couplings = jnp.asarray(places.edge_tables(params))
        if places.scored:
            scores = jnp.arange(places.held, max(places.sizes), dtype=couplings.dtype)
            couplings = couplings * scores[:, None] * scores
        return fields, jnp.pad(-couplings, [(0, 0), held_states, held_states])


@dataclass(frozen=True, eq=False)
class Elimination:
    """Exact sums over the states of a narrow factor graph, at given parameters and one row of y.

    `clamp` [D] holds the state of each site that is fixed, and −1 for each that is free. It may be traced.
    """

    plan: EliminationPlan
    graph: FactorGraph

    def log_sum(self, params: Any, y: Any = None, clamp: Array | None = None) -> Array:
        """log Σ exp(−E) over the free sites. With no clamp it is log Z."""
        return self.plan.log_sum(self.graph.tables(params, y), clamp)

    def marginals(self, params: Any, y: Any = None, clamp: Array | None = None) -> Array:
        """The probability of each state of each site, [D, max q]."""
        return self.plan.marginals(self.graph.tables(params, y), clamp)

    def most_probable(self, params: Any, y: Any = None, clamp: Array | None = None) -> Array:
        """The row [D] of the lowest energy."""
        return self.plan.most_probable(self.graph.tables(params, y), clamp)

    def draws(self, params: Any, y: Any, key: Array, count: int, clamp: Array | None = None) -> Array:
        """Independent rows, [count, D]."""
        return self.plan.draws(self.graph.tables(params, y), key, count, clamp)


def describe_elimination(elimination: Elimination | None) -> str | None:
    if elimination is None:
        return None
    return f"Sums over all states are exact, by variable elimination in {elimination.plan.cells:,} table entries."


def plan_if_narrow(scopes: Scopes, sizes: tuple[int, ...]) -> EliminationPlan | None:
    """The plan for eliminating these factors' sites, or None if it would take too much work. Plans are cached."""
    contents = tuple((sites.shape, sites.astype(np.int32).tobytes()) for sites in scopes)
    return _cached_plan(contents, sizes, limits().elimination_cells)


@lru_cache(maxsize=8)
def _cached_plan(
    contents: tuple[tuple[Any, bytes], ...], sizes: tuple[int, ...], most_cells: int
) -> EliminationPlan | None:
    scopes = tuple(np.frombuffer(buffer, np.int32).reshape(shape) for shape, buffer in contents)
    return plan_elimination(scopes, sizes, most_cells)
