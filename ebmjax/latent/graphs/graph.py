"""A graph of hidden and observed discrete variables, and the tables that it needs."""

import math
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import jax
import networkx as nx
import numpy as np

from ...errors import InputError, listing, unknown
from ...io.writing import PathLike

MOST_CELLS = 2**22  # in any one table
Key = str | tuple[str, str]  # the name of a table of probabilities or log-potentials: a variable, or an undirected edge


@jax.tree_util.register_static
class Graph:
    """Hidden and observed discrete variables, joined by directed or undirected edges.

    A directed graph has a table per variable, P(variable | parents), with the parents' axes first, in the order of
    their edges. In an undirected graph a *leaf*, an observed variable whose only neighbor is hidden, has such a table
    too. The other variables are log-linear, with log-potentials for each variable and for each edge `(a, b)`.

    Args:
        hidden, observed: each variable's number of states, by name.
        edges: pairs of names, from parent to child if `directed`.
        tied: lists of tables that are one and the same, each table given by its variable or its edge.

    >>> Graph({"h": 2}, {"a": 3, "b": 3, "c": 2}, [("h", "a"), ("h", "b"), ("h", "c")], tied=[["a", "b"]])
    <Graph: directed, 1 hidden and 3 observed variables, 7 parameters>
    """

    def __init__(
        self,
        hidden: Mapping[str, int],
        observed: Mapping[str, int],
        edges: Iterable[Any],
        *,
        directed: bool = True,
        tied: Iterable[Iterable[Any]] = (),
    ) -> None:
        if not isinstance(directed, bool):
            raise InputError(f"directed must be true or false, not {directed!r}.")
        self.hidden = _sizes(hidden, "hidden")
        self.observed = _sizes(observed, "observed")
        self.directed = directed
        self.sizes = MappingProxyType({**self.hidden, **self.observed})
        both = self.hidden.keys() & self.observed.keys()
        if both:
            raise InputError(f"{listing(sorted(both))} cannot be both hidden and observed.")
        groups = [_items(group, "Each entry of tied") for group in _items(tied, "tied")]
        groups = [list(map(self._variable_or_edge, group)) for group in groups]
        # An undirected edge takes the direction in which `tied` names it, so that the tied tables' axes match.
        tied_edges = {key for group in groups for key in group if isinstance(key, tuple)}
        to_reverse = set() if directed else {edge[::-1] for edge in tied_edges}
        pairs = [self._checked_edge(edge) for edge in _items(edges, "edges")]
        self.edges = tuple((b, a) if (a, b) in to_reverse else (a, b) for a, b in pairs)
        self._check_edges()
        self.tied = tuple(tuple(dict.fromkeys(map(self._table_of, group))) for group in groups if group)
        self._check_tables()
        self._key = repr(self._settings)

    def _variable_or_edge(self, key: Any) -> Key:
        return self._checked_name(key) if isinstance(key, str) else self._checked_edge(key)

    def _checked_name(self, name: Any) -> str:
        if not isinstance(name, str) or name not in self.sizes:
            raise unknown("variable", name, self.sizes)
        return name

    def _checked_edge(self, edge: Any) -> tuple[str, str]:
        ends = _items(edge, "An edge")
        if len(ends) != 2 or ends[0] == ends[1]:
            raise InputError(f"An edge must join two different variables; got {edge!r}.")
        return self._checked_name(ends[0]), self._checked_name(ends[1])

    def _check_edges(self) -> None:
        for ends, count in Counter(map(frozenset, self.edges)).items():
            if count > 1:
                raise InputError(f"The graph joins {' and '.join(sorted(ends))} twice. Keep one edge.")
        if self.directed and not nx.is_directed_acyclic_graph(self._network):
            cycle = " → ".join(a for a, _ in nx.find_cycle(self._network))
            raise InputError(f"The directed graph has a cycle: {cycle}. Remove an edge, or make the graph undirected.")

    def _table_of(self, key: Any) -> Key:
        """The name of the table that an entry of `tied` means. The edge to a leaf means that leaf's table."""
        if key in self.scopes:
            return key
        for leaf, parent in (key, key[::-1]):
            if self.leaves.get(leaf) == parent:
                return leaf
        remedy = "Name the child, whose table it is." if self.directed else "It is no edge of the graph."
        raise InputError(f"tied names {key!r}, which has no table of its own. {remedy}")

    def _check_tables(self) -> None:
        for key in self.scopes:
            if math.prod(self.shape(key)) > MOST_CELLS:
                raise InputError(f"The table of {key} would have over 2^22 cells. Give it fewer parents or states.")
        for key, count in Counter(key for group in self.tied for key in group).items():
            if count > 1:
                raise InputError(f"tied names {key!r} in two lists. Merge them.")
        for key, owner in self._first_tied.items():
            if self.shape(key) != self.shape(owner) or self._is_conditional(key) != self._is_conditional(owner):
                raise InputError(
                    f"The tables of {owner!r} {self.shape(owner)} and {key!r} {self.shape(key)} cannot be tied: they "
                    "must have the same shape, and be both probabilities or both potentials."
                )

    @property
    def _settings(self) -> dict[str, Any]:
        """The arguments from which the constructor builds an equal graph."""
        sizes = {"hidden": dict(self.hidden), "observed": dict(self.observed)}
        return {**sizes, "edges": self.edges, "directed": self.directed, "tied": self.tied}

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._key == other._key

    def __reduce__(self) -> Any:
        return from_settings, (self._settings,)

    def __repr__(self) -> str:
        kind = "directed" if self.directed else "undirected"
        counts = f"{len(self.hidden)} hidden and {len(self.observed)} observed variables, {self.size} parameters"
        return f"<Graph: {kind}, {counts}>"

    @cached_property
    def _network(self) -> Any:
        """The graph as NetworkX holds it."""
        network = nx.DiGraph() if self.directed else nx.Graph()
        network.add_nodes_from(self.sizes)
        network.add_edges_from(self.edges)
        return network

    @cached_property
    def leaves(self) -> Mapping[str, str]:
        """Each leaf's hidden parent. A leaf is an observed variable whose only neighbor is hidden."""
        pairs = list(self.edges)
        if not self.directed:
            pairs += [edge[::-1] for edge in self.edges]
        parent_of = {
            child: parent for parent, child in pairs if parent in self.hidden and self._network.degree(child) == 1
        }
        return MappingProxyType({name: parent_of[name] for name in self.observed if name in parent_of})

    @cached_property
    def _core(self) -> Any:
        """The NetworkX graph of the variables that are not leaves."""
        core = self._network.copy()
        core.remove_nodes_from(self.leaves)
        return core

    @cached_property
    def scopes(self) -> Mapping[Key, tuple[str, ...]]:
        """The variables of each table, in the order of its axes."""
        if self.directed:
            return MappingProxyType({v: (*self._network.predecessors(v), v) for v in self.sizes})
        scopes: dict[Key, tuple[str, ...]] = {v: (v,) for v in self._core}
        scopes |= {edge: edge for edge in self.edges if self._core.has_edge(*edge)}
        return MappingProxyType(scopes | {x: (h, x) for x, h in self.leaves.items()})

    @cached_property
    def _first_tied(self) -> Mapping[Key, Key]:
        """For each table, the name of the first table in its tied group, or its own name if it is not tied."""
        first = {key: group[0] for group in self.tied for key in group}
        return MappingProxyType({key: first.get(key, key) for key in self.scopes})

    @cached_property
    def _tied_groups(self) -> dict[Key, list[Key]]:
        """Each distinct table's name, with the names of all the tables that are tied to it, itself included."""
        copies: dict[Key, list[Key]] = {}
        for key, owner in self._first_tied.items():
            copies.setdefault(owner, []).append(key)
        return copies

    @cached_property
    def _tied_variables(self) -> list[set[str]]:
        """Sets of variables whose states must correspond, because they are the same axis of tied tables."""
        links = nx.Graph()
        for group in self.tied:
            for axis in zip(*(self.scopes[key] for key in group), strict=True):
                nx.add_path(links, axis)
        return list(nx.connected_components(links))

    def with_ties(self, tied: Iterable[Iterable[Any]]) -> "Graph":
        """The same graph with these tables tied, and no others."""
        return Graph(self.hidden, self.observed, self.edges, directed=self.directed, tied=tied)

    def shape(self, key: Key) -> tuple[int, ...]:
        """The shape of a table."""
        return tuple(self.sizes[v] for v in self.scopes[key])

    def _is_conditional(self, key: Key) -> bool:
        """Whether a table holds probabilities that sum to 1 over its last axis, and not log-potentials."""
        return self.directed or key in self.leaves

    @property
    def size(self) -> int:
        """The number of free parameters."""
        return sum(self._free_parameters(key) for key in self._tied_groups)

    def _free_parameters(self, key: Key) -> int:
        shape = self.shape(key)
        if self._is_conditional(key):
            return math.prod(shape[:-1]) * (shape[-1] - 1)
        return math.prod(states - 1 for states in shape)


def _items(values: Any, what: str) -> list[Any]:
    """The values as a list. `what` names them in the error if they are not a collection."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{what} must be a list; got {values!r}.")
    return list(values)


def _sizes(variables: Any, kind: str) -> Mapping[str, int]:
    """The checked numbers of states of the variables of one `kind`, which is `hidden` or `observed`."""
    if not isinstance(variables, Mapping) or not variables:
        raise InputError(f"{kind} must give each variable's number of states, such as {{'{kind[0]}1': 3}}.")
    least = 1 if kind == "hidden" else 2
    for name, size in variables.items():
        is_whole_number = isinstance(size, int | np.integer) and not isinstance(size, bool)
        if not (isinstance(name, str) and is_whole_number and least <= size < 2**15):
            raise InputError(
                f"The {kind} variable {name!r} needs a text name and {least} to 32,767 states; got {size!r}."
            )
    return MappingProxyType({name: int(size) for name, size in variables.items()})


def from_settings(settings: Mapping[str, Any]) -> Graph:
    """A graph from a mapping of its constructor's arguments, as a TOML file or a saved fit holds them."""
    keys = ["hidden", "observed", "edges", "directed", "tied"]
    for name in settings.keys() - keys:
        raise InputError(f"{unknown('key', name, keys)}")
    lacking = [name for name in ("hidden", "observed", "edges") if name not in settings]
    if lacking:
        raise InputError(f"It lacks {listing(lacking)}. Put edges, directed and tied above [hidden] and [observed].")
    return Graph(**settings)


def read_graph(path: PathLike) -> Graph:
    """A graph from a TOML file whose keys are the arguments of `Graph`."""
    try:
        return from_settings(tomllib.loads(Path(path).expanduser().read_text("utf-8-sig")))
    except OSError as error:
        raise InputError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The graph {str(path)!r} is not TOML in UTF-8: {error}.") from None
    except InputError as error:
        raise InputError(f"In the graph {str(path)!r}: {error}") from None


def as_graph(graph: Any) -> Graph:
    """The graph itself, or the graph in the TOML file at this path."""
    if not isinstance(graph, Graph | str | Path):
        raise InputError(
            f"The first argument must be a Graph or the path of a TOML file, not a {type(graph).__name__}."
        )
    return graph if isinstance(graph, Graph) else read_graph(graph)
