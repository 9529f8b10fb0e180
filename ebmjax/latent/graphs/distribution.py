"""The distribution that a graph's tables define: draws from it, its exact marginals, and its form as a Potts model.

A table holds either conditional probabilities or log-potentials. `random_tables` makes tables for simulations.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np

from ... import sampling
from ...elimination.named import eliminate, elimination_order, product
from ...errors import InputError, listing, unknown
from ...models import Potts
from ...runtime.host import Seed, as_seed, on_host
from ...runtime.progress import with_progress
from ...sampling.draws import check_draws
from ...sampling.query import check_counts
from .graph import Graph, Key, as_graph

if TYPE_CHECKING:
    import pandas as pd

Tables = dict[Key, np.ndarray]
_MOST_CELLS = 2**27  # in all the tables that one exact marginal builds


def checked_tables(graph: Graph, tables: Mapping[Any, Any]) -> Tables:
    """A user's tables as checked arrays, one for every table of the graph. One of a set of tied tables is enough."""
    if not isinstance(tables, Mapping):
        raise InputError(f"tables must map each of {listing(graph._tied_groups)} to an array.")
    for key in tables.keys() - graph.scopes.keys():
        raise unknown("table", key, map(str, graph.scopes))
    result: Tables = {}
    for owner, copies in graph._tied_groups.items():
        try:
            given = [np.asarray(tables[key], float) for key in copies if key in tables]
        except (TypeError, ValueError):
            given = []
        if not given or any(a.shape != graph.shape(owner) or not np.isfinite(a).all() for a in given):
            raise InputError(
                f"The table of {owner!r} must be finite numbers of shape {graph.shape(owner)}, with axes "
                f"{listing(graph.scopes[owner])}."
            )
        if any(not np.allclose(a, given[0]) for a in given):
            raise InputError(f"The tables of {listing(copies)} are tied, but they differ. Give just one.")
        table = given[0]
        if graph._is_conditional(owner):
            if table.min() < 0 or abs(table.sum(axis=-1) - 1).max() > 1e-6:
                raise InputError(f"The table of {owner!r} must be probabilities that sum to 1 over its last axis.")
            table = table / table.sum(axis=-1, keepdims=True)
        result |= dict.fromkeys(copies, table)
    return result


def centred(table: np.ndarray) -> np.ndarray:
    """A table of log-potentials less its means, so that it sums to zero along each axis."""
    for axis in range(table.ndim):
        table = table - table.mean(axis=axis, keepdims=True)
    return table


def random_tables(graph: Graph, seed: Seed = 0) -> Tables:
    """Random tables for simulations, in which neighboring variables depend clearly on each other.

    A child copies one of its parents with probability 0.6, and is otherwise drawn from a Dirichlet(1) distribution. A
    leaf has a favored symbol for each state of its parent, and these symbols differ if it has enough. A root's
    probabilities are Dirichlet(10). In an undirected graph the fields are within ±0.2, and each edge favors equal
    states. For two states, coded as ±1 spins, an edge's coupling is between 0.3 and 0.6.
    """
    seed = as_seed(seed)
    check_counts(seed=seed)
    graph = as_graph(graph)
    rng = np.random.default_rng(seed)
    tables: Tables = {}
    for key, copies in graph._tied_groups.items():
        draw = _random_probabilities if graph._is_conditional(key) else _random_potential
        tables |= dict.fromkeys(copies, draw(graph, key, rng))
    return tables


def _random_potential(graph: Graph, key: Key, rng: np.random.Generator) -> np.ndarray:
    shape = graph.shape(key)
    if len(shape) == 1:
        return centred(rng.uniform(-0.2, 0.2) * np.linspace(-1, 1, shape[0]))
    return centred(2 * rng.uniform(0.3, 0.6) * np.eye(shape[0], shape[1]))


def _random_probabilities(graph: Graph, key: Key, rng: np.random.Generator) -> np.ndarray:
    *parent_sizes, size = graph.shape(key)
    if not parent_sizes:
        return rng.dirichlet([10] * size)
    copied_states = np.indices(parent_sizes)[rng.integers(len(parent_sizes))] % size
    symbols = rng.permutation(size) if key in graph.leaves else np.arange(size)
    return 0.6 * np.eye(size)[symbols[copied_states]] + 0.4 * rng.dirichlet(np.ones(size), parent_sizes)


def as_potts(graph: Graph, tables: Tables, names: Sequence[str]) -> tuple[Potts, Any]:
    """A Potts model of these variables of an undirected graph, and its parameters, from the tables that join them."""
    site = {name: i for i, name in enumerate(names)}
    fields = [np.zeros(graph.sizes[name]) for name in names]
    couplings = {}
    for key, scope in graph.scopes.items():
        if not all(name in site for name in scope):
            continue
        table = np.log(np.maximum(tables[key], 1e-300)) if graph._is_conditional(key) else tables[key]
        if len(scope) == 1:
            fields[site[scope[0]]] += table
            continue
        # A Potts coupling is 0 at either variable's first state, so the table's first column and row go to the fields.
        i, j = (site[name] for name in scope)
        fields[i] += table[:, 0]
        fields[j] += table[0]
        interaction = table[1:, 1:] - table[1:, :1] - table[:1, 1:] + table[0, 0]
        couplings[min(i, j), max(i, j)] = interaction if i < j else interaction.T
    model = Potts({name: graph.sizes[name] for name in names}, graph=list(couplings))
    flat = [*(field[1:] - field[0] for field in fields), *(couplings[pair].ravel() for pair in sorted(couplings))]
    return model, model.unflatten(np.concatenate(flat))


def draw_states(rng: np.random.Generator, probabilities: np.ndarray) -> Any:
    """A state drawn from each row of probabilities [N, q]."""
    uniforms = rng.random((len(probabilities), 1))
    return np.sum(uniforms >= probabilities[:, :-1].cumsum(axis=1), axis=1, dtype=np.int16)


@on_host()
def sample(
    graph: Graph, tables: Mapping[Any, Any], n: int, *, seed: Seed = 0, hidden: bool = False, **options: Any
) -> "pd.DataFrame":
    """Draw n rows of the observed variables' states. If `hidden` is True, the hidden variables get columns too.

    The `options` go to `ebmjax.sample`, which draws the log-linear part of an undirected graph.

    >>> from ebmjax import latent
    >>> graph = latent.bridge(2, 3)
    >>> list(latent.sample(graph, latent.random_tables(graph), 10))
    ['x1a', 'x1b', 'x2a', 'x2b']
    """
    import pandas as pd

    graph = as_graph(graph)
    check_counts(n=n, seed=seed)
    check_draws(n, len(graph.sizes))
    tables = checked_tables(graph, tables)
    rng = np.random.default_rng([seed, 1])
    states = {}
    if not graph.directed:
        model, params = as_potts(graph, tables, list(graph._core))
        draws = sampling.sample(model, params, n, seed=seed, **options)
        states = dict(zip(graph._core, draws.T.astype(np.int16), strict=True))
    for name in nx.topological_sort(graph._network) if graph.directed else graph.leaves:
        parents = graph.scopes[name][:-1]
        probabilities = tables[name][tuple(states[parent] for parent in parents)]
        states[name] = draw_states(rng, np.broadcast_to(probabilities, (n, graph.sizes[name])))
    columns = graph.sizes if hidden else graph.observed
    return pd.DataFrame({name: states[name] for name in columns})


@with_progress
def marginal(graph: Graph, tables: Mapping[Any, Any], names: Iterable[str]) -> np.ndarray:
    """The exact joint distribution of some variables, hidden or observed, with an axis for each.

    >>> from ebmjax import latent
    >>> graph = latent.bridge(2, 3)
    >>> latent.marginal(graph, latent.random_tables(graph), ["h1", "x2a"]).shape
    (2, 3)
    """
    graph = as_graph(graph)
    if isinstance(names, str):
        names = [names]
    keep = [graph._checked_name(name) for name in names]
    if not keep or len(set(keep)) < len(keep):
        raise InputError(f"names must list one or more different variables; got {keep!r}.")
    return ExactMoments(graph, checked_tables(graph, tables)).joint(keep)


@dataclass(frozen=True)
class ExactMoments:
    """A graph's true distribution, which stands for a table with infinitely many rows."""

    graph: Graph
    tables: Tables

    def joint(self, keep: Sequence[str]) -> np.ndarray:
        """The joint distribution of these variables, with an axis for each."""
        graph = self.graph
        # A conditional table sums to 1, and can be left out, unless its variable or a descendant is kept.
        needed = set(keep)
        if graph.directed:
            needed = needed.union(*(nx.ancestors(graph._network, name) for name in keep))
        factors = []
        for key, scope in graph.scopes.items():
            table = self.tables[key]
            if not graph._is_conditional(key):
                factors.append((scope, np.exp(table - table.max())))
            elif key in needed:
                factors.append((scope, table))
        order, cells = elimination_order((scope for scope, _ in factors), graph.sizes, keep)
        if cells + math.prod(graph.sizes[v] for v in keep) > _MOST_CELLS:
            raise InputError(f"The exact marginal of {listing(keep)} takes over 2^27 cells on this graph. Sample it.")
        remaining_factors, _ = eliminate(factors, order, np.max)
        joint = product(remaining_factors, keep)
        return joint / joint.sum()


@with_progress
def exact_moments(graph: Graph, tables: Mapping[Any, Any]) -> ExactMoments:
    """The moments of infinitely many rows, which `fit_graph` takes in place of a table."""
    graph = as_graph(graph)
    return ExactMoments(graph, checked_tables(graph, tables))
