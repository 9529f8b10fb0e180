"""A user's graph as pairs of site numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import InputError, listing


def edge_list(graph: Any, count: int | None, labels: Sequence[str] | None = None) -> np.ndarray:
    """The distinct edges [E, 2], with i < j and in order, of a NetworkX graph, a list of pairs, or a fit's `edges`.

    Nodes are the sites' labels or their numbers. Those of a NetworkX graph may also be neither text nor numbers, as a
    grid's coordinates are, and are then the sites in the graph's own order.
    """
    if {"source", "target"} <= set(getattr(graph, "columns", ())):
        graph = graph[graph["weight"] != 0] if "weight" in graph.columns else graph
        graph = list(zip(graph["source"], graph["target"], strict=True))
    is_networkx = hasattr(graph, "edges")
    try:
        edges = [(a, b) for a, b in (graph.edges() if is_networkx else graph)]
        nodes = list(graph.nodes if is_networkx else dict.fromkeys(node for edge in edges for node in edge))
    except (TypeError, ValueError):
        raise InputError("A graph must be a NetworkX graph or a list of pairs, such as [(0, 1), (1, 2)].") from None
    site_of_label = {label: i for i, label in enumerate(labels or ())}
    are_numbers = all(isinstance(node, int | np.integer) for node in nodes)
    are_coordinates = is_networkx and not any(isinstance(node, str | int | np.integer) for node in nodes)
    if all(str(node) in site_of_label for node in nodes):
        site = {node: site_of_label[str(node)] for node in nodes}
    elif are_numbers and min(nodes) >= 0 and (count is None or max(nodes) < count):
        site = {node: node for node in nodes}
    elif are_coordinates and count in (None, len(nodes)):
        site = {node: i for i, node in enumerate(nodes)}
    else:
        unknown_nodes = [
            node for node in nodes if str(node) not in site_of_label and not (are_numbers and 0 <= node < (count or 0))
        ]
        examples = f" ({listing(labels)})" if labels else ""
        raise InputError(
            f"The graph's nodes {listing(map(repr, unknown_nodes), 5)} are not sites. Use the sites' names"
            f"{examples} or their numbers, counted from 0."
        )
    if loops := [a for a, b in edges if a == b]:
        raise InputError(f"The graph joins {loops[0]!r} to itself. Remove that edge: a site's own term is its field.")
    return np.unique(np.sort(np.array([(site[a], site[b]) for a, b in edges], int).reshape(-1, 2)), axis=0)
