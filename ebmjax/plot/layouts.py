"""The positions of a network's nodes, and the curves that take its edges around other nodes."""

import math
from collections.abc import Sequence
from itertools import combinations, product
from typing import Any

import numpy as np

from ..analysis.networks.node_groups import node_groups
from ..runtime.host import Seed, as_seed, on_host
from .panels import panels, weight_matrices

_MOST_IN_ONE_RING = 10  # variables; with more, each cluster gets a ring
_MOST_IN_RINGS = 50  # variables; more are placed by a force-directed layout
_RING_MARGIN = 1.0  # the space around a ring, in units of the distance between neighbors on it
_CLEARANCE = 0.045  # inches between a node and the middle of an edge
_CONTROL_OFFSETS = (0.1, 0.2, 0.32, 0.48, 0.7, 1.0, 1.4)  # inches from a straight edge to a curve's control points
_MOST_CURVED_EDGES = 800
_MOST_NODES_WITH_CURVES = 100


@on_host()
def layout(
    result: Any, seed: Seed = 0, *, groups: Any = None, standardised: bool = False
) -> dict[str, tuple[float, float]]:
    """A position within ±1 for each variable, with strongly coupled ones close and none overlapping.

    Up to 50 variables lie in a ring for each of the `groups`, or else for each community that Louvain's method finds.
    """
    fits = panels(result)
    names = list(next(iter(fits.values())).coding)
    matrices, scale = weight_matrices(fits, None, standardised)
    attraction = np.nan_to_num(abs(matrices)).mean(axis=0) / scale
    labels = node_groups(names, groups)
    if len(names) > _MOST_IN_RINGS:
        points = _force_directed_layout(attraction, as_seed(seed))
    else:
        points = _ring_layout(attraction, _clusters(attraction, labels, seed))
    points -= (points.max(axis=0) + points.min(axis=0)) / 2
    points /= max(abs(points).max(), 1e-9)
    return {name: (x, y) for name, (x, y) in zip(names, points.tolist(), strict=True)}


def _clusters(attraction: np.ndarray, labels: Sequence[str] | None, seed: Seed) -> list[list[int]]:
    """The nodes of each ring: those with the same label, or else those of one community."""
    import networkx as nx

    if labels is not None:
        return [np.flatnonzero(np.array(labels) == name).tolist() for name in dict.fromkeys(labels)]
    if len(attraction) <= _MOST_IN_ONE_RING or not attraction.any():
        return [list(range(len(attraction)))]
    graph = nx.from_numpy_array(attraction)
    communities = sorted(map(sorted, nx.community.louvain_communities(graph, seed=as_seed(seed))))
    clusters = [nodes for nodes in communities if len(nodes) > 1]
    isolated = [nodes[0] for nodes in communities if len(nodes) == 1]
    return [*clusters, isolated] if isolated else clusters


def _force_directed_layout(attraction: np.ndarray, seed: int) -> np.ndarray:
    """Fruchterman and Reingold's positions [D, 2], turned to their principal axes and spread so that none overlap."""
    import networkx as nx

    count = len(attraction)
    # A faint attraction between all pairs keeps isolated variables from drifting off.
    graph = nx.from_numpy_array((attraction**2 + 0.05 / count) * (1 - np.eye(count)))
    points = np.array(list(nx.spring_layout(graph, seed=seed, iterations=300).values()))
    points = points @ np.linalg.svd(points, full_matrices=False)[2].T
    points /= abs(points).max(axis=0).clip(1e-9)
    # Push apart the nodes that are closer than this, which is a little under the spacing of an even grid.
    spacing = 1.65 / math.sqrt(count + 2)
    for _ in range(150):
        gaps = points[:, None] - points
        distance = np.linalg.norm(gaps, axis=-1, keepdims=True).clip(1e-9)
        points = (points + 0.3 * (gaps / distance * (spacing - distance).clip(0)).sum(axis=1)).clip(-1, 1)
    return points


def _ring_positions(clusters: list[list[int]]) -> np.ndarray:
    """Positions [D, 2] with each cluster on a ring, neighbors 1 apart, and the rings around a larger circle."""
    radii = np.array([0.5 / math.sin(math.pi / len(nodes)) if len(nodes) > 1 else 0 for nodes in clusters])
    outer_radii = radii + _RING_MARGIN
    sectors = 2 * np.pi * outer_radii / outer_radii.sum()  # the angle that each ring gets on the larger circle
    distance = np.max(outer_radii / np.sin(np.minimum(sectors, np.pi) / 2)) if len(clusters) > 1 else 0
    first_direction = np.pi if len(clusters) == 2 else np.pi / 2  # two rings lie side by side
    directions = sectors.cumsum() - (sectors + sectors[0]) / 2 + first_direction
    points = np.zeros(sum(map(len, clusters)), complex)
    for nodes, radius, direction in zip(clusters, radii, directions, strict=True):
        around = np.exp(2j * np.pi * np.arange(len(nodes)) / len(nodes))
        points[nodes] = np.exp(1j * direction) * (distance + radius * around)
    return np.column_stack([points.real, points.imag])


def _ring_layout(attraction: np.ndarray, clusters: list[list[int]]) -> np.ndarray:
    """Positions [D, 2] in rings. Two rings, or two nodes of one, swap places whenever that shortens the edges."""

    def weighted_length() -> float:
        points = _ring_positions(clusters)
        return float(np.sum(attraction * np.linalg.norm(points[:, None] - points, axis=-1)))

    shortest = weighted_length()
    before = math.inf
    while shortest < before:
        before = shortest
        orders: list[Any] = [clusters, *clusters]
        for order in orders:
            for a, b in combinations(range(len(order)), 2):
                _swap(order, a, b)
                length = weighted_length()
                if length < shortest - 1e-9:
                    shortest = length
                else:
                    _swap(order, a, b)
    return _ring_positions(clusters)


def _swap(items: list[Any], a: int, b: int) -> None:
    first = items[a]
    items[a] = items[b]
    items[b] = first


def edge_paths(points: np.ndarray, half_sizes: np.ndarray, pairs: list[list[int]]) -> list[np.ndarray]:
    """The points along each pair's edge: a straight line, or the gentlest curve that avoids the other nodes.

    `points` and the nodes' `half_sizes` are [D, 2], in inches. `pairs` lists the strongest edge first. In a very large
    network, the weaker edges stay straight.
    """
    paths = [points[pair] for pair in pairs]
    if not 2 < len(points) <= _MOST_NODES_WITH_CURVES:
        return paths
    # The candidates are cubic Bézier curves, from the straight line to the most bent.
    offsets = np.array(list(product([0, *_CONTROL_OFFSETS, *(-offset for offset in _CONTROL_OFFSETS)], repeat=2)))
    offsets = offsets[np.argsort(abs(offsets).sum(axis=1) + abs(offsets[:, 0] - offsets[:, 1]), kind="stable")]
    along = np.linspace(0, 1, 120)
    bulges = offsets @ (3 * along * (1 - along) * np.stack([1 - along, along]))
    for number, pair in enumerate(pairs[:_MOST_CURVED_EDGES]):
        start = points[pair[0]]
        span = points[pair[1]] - start
        curves = start + along[:, None] * span + bulges[..., None] * span[::-1] * [-1, 1] / max(np.hypot(*span), 1e-9)
        best = _clearest_curve(curves, np.delete(points, pair, axis=0), np.delete(half_sizes, pair, axis=0))
        if best:
            paths[number] = curves[best]
    return paths


def _clearest_curve(curves: np.ndarray, centres: np.ndarray, half_sizes: np.ndarray) -> int:
    """The index of the first curve that avoids all these nodes, or else of the one that stays furthest from them."""
    sizes = half_sizes + _CLEARANCE
    clearances = np.zeros(0)  # 0 through a node's centre, and 1 outside every node
    for batch in np.split(curves, [1, 9, 50]):  # an early curve usually serves, so the later ones are seldom tried
        across, up = (abs(batch[:, :, None, axis] - centres[:, axis]) / sizes[:, axis] for axis in (0, 1))
        clearances = np.append(clearances, np.maximum(across, up).min(axis=(1, 2)).clip(max=1))
        if clearances.max() == 1:
            break
    return int(clearances.argmax())
