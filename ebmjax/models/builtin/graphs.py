"""A user's graph as pairs of site numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import InputError, listing
from .adjacency import adjacent_pairs, is_adjacency


def edge_list(graph: Any, count: int | None, labels: Sequence[str] | None = None) -> np.ndarray:
    """The distinct edges [E, 2], with i < j and in order, of a graph on `count` sites.

    The graph is a NetworkX graph, a list of pairs, a fit's `edges`, or an adjacency matrix. Nodes are the sites' labels
    or their numbers. Those of a NetworkX graph or a labelled matrix may also be neither text nor numbers, as a grid's
    coordinates are, and are then the sites in the graph's own order. A grid's cells must be in row or column order.
    """
    if {"source", "target"} <= set(getattr(graph, "columns", ())):
        graph = graph[graph["weight"] != 0] if "weight" in graph.columns else graph
        graph = list(zip(graph["source"], graph["target"], strict=True))
    elif is_adjacency(graph, count):
        nodes, pairs = adjacent_pairs(graph, count)
        if nodes is not None:
            site = _site_of_each(nodes, count, labels, is_ordered=True)
            pairs = np.array([site[node] for node in nodes])[pairs]
        return _distinct(pairs)
    elif hasattr(graph, "columns"):
        graph = np.asarray(graph).tolist()
    is_networkx = hasattr(graph, "edges")
    try:
        edges = [(a, b) for a, b in (graph.edges() if is_networkx else graph)]
        nodes = list(graph.nodes if is_networkx else dict.fromkeys(node for edge in edges for node in edge))
    except (TypeError, ValueError):
        raise InputError(
            "A graph must be a NetworkX graph, an adjacency matrix or a list of pairs, such as [(0, 1), (1, 2)]."
        ) from None
    site = _site_of_each(nodes, count, labels, is_ordered=is_networkx)
    if loops := [a for a, b in edges if a == b]:
        raise InputError(f"The graph joins {loops[0]!r} to itself. Remove that edge: a site's own term is its field.")
    return _distinct([(site[a], site[b]) for a, b in edges])


def _distinct(pairs: Any) -> np.ndarray:
    return np.unique(np.sort(np.array(pairs, int).reshape(-1, 2)), axis=0)


def _site_of_each(
    nodes: list[Any], count: int | None, labels: Sequence[str] | None, is_ordered: bool
) -> dict[Any, int]:
    """The site of each node. `is_ordered` says whether the graph lists all its nodes in an order of its own."""
    site_of_label = {label: i for i, label in enumerate(labels or ())}
    are_numbers = all(isinstance(node, int | np.integer) for node in nodes)
    are_coordinates = is_ordered and not any(isinstance(node, str | int | np.integer) for node in nodes)
    if all(str(node) in site_of_label for node in nodes):
        return {node: site_of_label[str(node)] for node in nodes}
    if are_numbers and min(nodes) >= 0 and (count is None or max(nodes) < count):
        return {node: node for node in nodes}
    if are_coordinates and count in (None, len(nodes)):
        _check_grid_order(nodes)
        return {node: i for i, node in enumerate(nodes)}
    unknown_nodes = [
        node for node in nodes if str(node) not in site_of_label and not (are_numbers and 0 <= node < (count or 0))
    ]
    examples = f" ({listing(labels)})" if labels else ""
    raise InputError(
        f"The graph's nodes {listing(map(repr, unknown_nodes), 5)} are not sites. Use the sites' names"
        f"{examples} or their numbers, counted from 0."
    )


def _check_grid_order(nodes: list[Any]) -> None:
    """Refuse a grid's cells that are listed neither row by row nor column by column.

    NetworkX's `subgraph` and `from_edgelist` leave such an order by accident, which the columns would not follow.
    """
    are_cells = all(
        isinstance(node, tuple) and all(isinstance(index, int | np.integer) for index in node) for node in nodes
    )
    if not are_cells or nodes in (sorted(nodes), sorted(nodes, key=lambda node: node[::-1])):
        return
    raise InputError(
        f"The graph lists its nodes out of order ({listing(map(repr, nodes), 5)}), as NetworkX's subgraph may, so it "
        "is not clear which column each is. If the columns go row by row, as those of image[mask] do, pass "
        "nx.convert_node_labels_to_integers(graph, ordering='sorted'). If they follow graph.nodes, leave out ordering."
    )
