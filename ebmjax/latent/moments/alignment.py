"""Matching the states of hidden variables that were decomposed separately.

A decomposition numbers a variable's states arbitrarily. Where tables are tied, the states must be renumbered so that
the separate estimates of each tied table agree.
"""

from collections.abc import Mapping
from itertools import permutations

import networkx as nx
import numpy as np

from ..graphs.distribution import Tables
from ..graphs.graph import Graph, Key
from .planning import MOST_ALIGNED, Plan

_BEAM_CELLS = 2**17  # the candidates at each step of the search, times the number of states
_TIE_BREAK = 1e-12  # the weight of the distance between untied leaf tables, which only breaks ties
_OBSERVED = ""  # stands for all observed variables, whose states are never renumbered


def align(plan: Plan, estimates: Tables, weights: Mapping[Key, np.ndarray]) -> dict[str, np.ndarray]:
    """A new order of each hidden variable's states, found by a beam search over their permutations.

    A candidate's cost is the squared distance between the `estimates` of tables that are tied. `weights` are the
    probabilities of each conditional table's rows, since a row that seldom occurs says little.
    """
    graph = plan.graph
    # Variables that share a leaf's table have matching states already. Each such family is searched as its leader.
    leader = plan._leaders
    tied_groups = [[key for key in group if key in plan._recoverable] for group in graph.tied]
    search_order, anchor = _search_order(graph, leader, tied_groups)
    leaf_table: dict[str, np.ndarray] = {}  # the table of each hidden variable's first leaf that has an estimate
    for leaf, parent in graph.leaves.items():
        if leaf in estimates:
            leaf_table.setdefault(parent, estimates[leaf])

    # The beam holds B candidates. Each variable that has been searched has an order of its states in each, [B, k].
    beam: dict[str, np.ndarray] = {}
    cost = np.zeros(1)
    first_of_group: dict[int, Key] = {}
    counted: set[Key] = set()

    def renumbered(key: Key, table: np.ndarray) -> np.ndarray:
        """The table under each candidate's orders, [B, …]."""
        indices = []
        for axis, variable in enumerate(graph.scopes[key]):
            size = graph.sizes[variable]
            orders = beam.get(leader.get(variable, _OBSERVED), np.arange(size)[None])
            shape = [size if other == axis else 1 for other in range(table.ndim)]
            indices.append(orders.reshape(-1, *shape))
        return np.broadcast_to(table, graph.shape(key))[tuple(indices)]

    def distance(key: Key, other: Key) -> np.ndarray:
        squares = (renumbered(key, estimates[key]) - renumbered(other, estimates[other])) ** 2
        if key in weights:
            squares = squares * np.minimum(renumbered(key, weights[key]), renumbered(other, weights[other]))
        return squares.reshape(len(squares), -1).sum(axis=1)

    for hidden in search_order:
        k = graph.sizes[hidden]
        keeps_its_order = anchor[hidden] == hidden or k > MOST_ALIGNED
        orders = np.array([range(k)] if keeps_its_order else list(permutations(range(k))))
        kept = np.argsort(cost, kind="stable")[: max(_BEAM_CELLS // len(orders) // k, len(orders))]
        beam = {variable: np.repeat(chosen[kept], len(orders), axis=0) for variable, chosen in beam.items()}
        beam[hidden] = np.tile(orders, (len(kept), 1))
        cost = np.repeat(cost[kept], len(orders))

        table = leaf_table.get(hidden)
        anchor_table = leaf_table.get(anchor[hidden])
        if table is not None and anchor_table is not None and table.shape == anchor_table.shape:
            cost += _TIE_BREAK * np.sum((table[beam[hidden]] - anchor_table) ** 2, axis=(1, 2))
        for number, group in enumerate(tied_groups):
            for key in group:
                is_searched = all(leader[variable] in beam for variable in graph.scopes[key] if variable in leader)
                if is_searched and key not in counted:
                    counted.add(key)
                    cost += distance(key, first_of_group.setdefault(number, key))
    best = cost.argmin()
    return {hidden: beam[leader[hidden]][best] for hidden in leader if leader[hidden] in beam}


def _search_order(
    graph: Graph, leader: Mapping[str, str], tied_groups: list[list[Key]]
) -> tuple[list[str], dict[str, str]]:
    """The variables to renumber, in breadth-first order, and the anchor of each.

    Renumbering all the variables that must match in the same way changes nothing. So one of them, their anchor, keeps
    its order. If an observed variable is among them, that is the anchor.
    """
    must_match = nx.Graph()
    for group in tied_groups:
        for variables in zip(*(graph.scopes[key] for key in group), strict=True):
            nx.add_path(must_match, [leader.get(variable, _OBSERVED) for variable in variables])
    core = graph._core.to_undirected()
    breadth_first = [variable for part in nx.connected_components(core) for variable in nx.bfs_tree(core, min(part))]
    leaders = dict.fromkeys(leader[variable] for variable in breadth_first if variable in leader)
    order = [variable for variable in leaders if variable in must_match]
    anchor: dict[str, str] = {}
    for part in nx.connected_components(must_match):
        anchor |= dict.fromkeys(part, next(variable for variable in [_OBSERVED, *order] if variable in part))
    return order, anchor
