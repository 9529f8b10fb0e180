"""Labels for separately decomposed variables under which the copies of each tied table agree."""

from collections.abc import Mapping
from itertools import permutations

import networkx as nx
import numpy as np

from ..distribution import Tables
from ..graph import Key
from .planning import MOST_ALIGNED, Plan

_WORK = 2**17  # candidates weighed at each step
_LOOKS = 1e-12  # the weight of the likeness of untied leaf tables, which only breaks ties


def align(plan: Plan, copies: Tables, weights: Mapping[Key, np.ndarray]) -> dict[str, np.ndarray]:
    """A new order of each hidden variable's states, by a beam search over their permutations.

    `weights` are the probabilities of a conditional table's rows, since a row that seldom occurs says little.
    """
    graph, unit = plan.graph, plan._units
    groups = [[key for key in group if key in plan._usable] for group in graph.tied]
    # Relabelling all the variables that must match changes nothing, so one of them keeps its labels, unless an observed
    # variable is among them.
    links = nx.Graph()
    for group in groups:
        for axis in zip(*(graph.scopes[key] for key in group), strict=True):
            nx.add_path(links, [unit.get(v, "") for v in axis])
    visits = (
        v
        for part in nx.connected_components(graph._core.to_undirected())
        for v in nx.bfs_tree(graph._core.to_undirected(), min(part))
    )
    order = [u for u in dict.fromkeys(unit[v] for v in visits if v in unit) if u in links]
    first = {u: next(v for v in ["", *order] if v in part) for part in nx.connected_components(links) for u in part}
    looks = {h: copies[x] for x, h in reversed(list(graph.leaves.items())) if x in copies}

    chosen: dict[str, np.ndarray] = {}  # for each candidate, [B, k]
    cost, references, placed = np.zeros(1), dict[int, Key](), set[Key]()

    def relabelled(key: Key, table: np.ndarray) -> np.ndarray:
        axes = []
        for axis, v in enumerate(graph.scopes[key]):
            states = chosen.get(unit.get(v, ""), np.arange(graph.sizes[v])[None])
            axes.append(states.reshape(-1, *(graph.sizes[v] if a == axis else 1 for a in range(table.ndim))))
        return np.broadcast_to(table, graph.shape(key))[tuple(axes)]

    for u in order:
        k = graph.sizes[u]
        options = np.array([range(k)] if first[u] == u or k > MOST_ALIGNED else list(permutations(range(k))))
        best = np.argsort(cost, kind="stable")[: max(_WORK // len(options) // k, len(options))]
        chosen = {v: np.repeat(states[best], len(options), axis=0) for v, states in chosen.items()}
        chosen[u], cost = np.tile(options, (len(best), 1)), np.repeat(cost[best], len(options))
        if u in looks and first[u] in looks and looks[u].shape == looks[first[u]].shape:
            cost += _LOOKS * np.sum((looks[u][chosen[u]] - looks[first[u]]) ** 2, axis=(1, 2))
        for number, group in enumerate(groups):
            for key in group:
                if key not in placed and all(unit[v] in chosen for v in graph.scopes[key] if v in unit):
                    placed.add(key)
                    other = references.setdefault(number, key)
                    squares = (relabelled(key, copies[key]) - relabelled(other, copies[other])) ** 2
                    if key in weights:
                        squares = squares * np.minimum(relabelled(key, weights[key]), relabelled(other, weights[other]))
                    cost += squares.reshape(len(squares), -1).sum(axis=1)
    return {h: chosen[u][cost.argmin()] for h, u in unit.items() if u in chosen}
