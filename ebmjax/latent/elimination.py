"""Variable elimination, in NumPy or JAX."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import networkx as nx

Factor = tuple[tuple[str, ...], Any]  # some variables, and a table with an axis for each


def elimination_order(
    scopes: Iterable[Sequence[str]], sizes: Mapping[str, int], keep: Sequence[str] = ()
) -> tuple[list[str], int]:
    """A greedy order for the variables that are not kept, and the cells of all the tables that it builds."""
    network = nx.Graph()
    for scope in [*scopes, keep]:
        network.add_nodes_from(scope)
        network.add_edges_from(combinations(scope, 2))

    def cells(v: str) -> int:
        return math.prod(sizes[u] for u in (v, *network[v]))

    costs, order, total = {v: cells(v) for v in network if v not in keep}, [], 0
    while costs:
        order.append(v := min(costs, key=costs.__getitem__))
        total, near = total + costs.pop(v), list(network[v])
        network.add_edges_from(combinations(near, 2))
        network.remove_node(v)
        costs |= {u: cells(u) for u in near if u in costs}
    return order, total


def product(factors: Sequence[Factor], scope: Sequence[str]) -> Any:
    """The factors multiplied, with an axis per variable of the scope."""
    result: Any = 1
    for own, table in factors:
        aligned = table.transpose([own.index(v) for v in scope if v in own])
        result = result * aligned[tuple(slice(None) if v in own else None for v in scope)]
    return result


def eliminate(
    factors: Sequence[Factor], order: Sequence[str], scale: Callable[[Any], Any], best: bool = False
) -> tuple[list[Factor], list[Any]]:
    """Sum out the variables, or with `best` maximise over them. Also gives the scales by which results were divided."""
    factors, scales = list(factors), []
    for v in order:
        used = [factor for factor in factors if v in factor[0]]
        rest = tuple(dict.fromkeys(u for own, _ in used for u in own if u != v))
        joint = product(used, (v, *rest))
        table = joint.max(axis=0) if best else joint.sum(axis=0)
        scales.append(scale(table) if rest else table)
        factors = [factor for factor in factors if v not in factor[0]] + ([(rest, table / scales[-1])] if rest else [])
    return factors, scales
