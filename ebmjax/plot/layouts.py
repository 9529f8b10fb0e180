"""Where a network's nodes go, and the curves that take its edges around them."""

import math
from itertools import combinations, product
from typing import Any

import numpy as np

from ..analysis.nodes import node_groups
from ..runtime.host import Seed, as_seed
from .panels import panels, weight_matrices

_ON_A_CIRCLE = 10  # variables, up to which they share one ring
_IN_RINGS = 50  # and up to which each cluster has its own
_BETWEEN_RINGS = 1.0  # of the distance between neighbors on a ring
_CLEARANCE = 0.045  # inches between a node and the middle of an edge
_OFFSETS = (0.1, 0.2, 0.32, 0.48, 0.7, 1.0, 1.4)  # inches, of a curve's control points
_MOST_CURVED, _MOST_OBSTACLES = 800, 100


def layout(
    result: Any, seed: Seed = 0, *, groups: Any = None, standardised: bool = False
) -> dict[str, tuple[float, float]]:
    """A position within ±1 for each variable, with strongly coupled ones close and none overlapping.

    Up to 50 variables lie in a ring for each of the `groups`, or else for each community that Louvain's method finds.
    """
    import networkx as nx

    fits = panels(result)
    names = list(next(iter(fits.values())).coding)
    matrices, scale = weight_matrices(fits, None, standardised)
    pull = np.nan_to_num(abs(matrices)).mean(axis=0) / scale
    labels = node_groups(names, groups)
    if len(names) > _IN_RINGS:
        points = _by_springs(pull, as_seed(seed))
    elif labels is not None:
        points = _in_rings(pull, [np.flatnonzero(np.array(labels) == own).tolist() for own in dict.fromkeys(labels)])
    elif len(names) <= _ON_A_CIRCLE or not pull.any():
        points = _in_rings(pull, [list(range(len(names)))])
    else:
        found = sorted(map(sorted, nx.community.louvain_communities(nx.from_numpy_array(pull), seed=as_seed(seed))))
        alone = [own[0] for own in found if len(own) == 1]
        points = _in_rings(pull, [own for own in found if len(own) > 1] + [alone] * bool(alone))
    points -= (points.max(axis=0) + points.min(axis=0)) / 2
    points /= max(abs(points).max(), 1e-9)
    return {name: (x, y) for name, (x, y) in zip(names, points.tolist(), strict=True)}


def _by_springs(pull: np.ndarray, seed: int) -> np.ndarray:
    import networkx as nx

    count = len(pull)
    # A faint pull between all pairs keeps isolated variables from drifting off.
    graph = nx.from_numpy_array((pull**2 + 0.05 / count) * (1 - np.eye(count)))
    points = np.array(list(nx.spring_layout(graph, seed=seed, iterations=300).values()))
    points = points @ np.linalg.svd(points, full_matrices=False)[2].T
    points /= abs(points).max(axis=0).clip(1e-9)
    spacing = 1.65 / math.sqrt(count + 2)
    for _ in range(150):
        gaps = points[:, None] - points
        distance = np.linalg.norm(gaps, axis=-1, keepdims=True).clip(1e-9)
        points = (points + 0.3 * (gaps / distance * (spacing - distance).clip(0)).sum(axis=1)).clip(-1, 1)
    return points


def _rings(clusters: list[list[int]]) -> np.ndarray:
    """Each cluster as a ring with its neighbors 1 apart, and those rings around a larger one, [D, 2]."""
    radii = np.array([0.5 / math.sin(math.pi / len(own)) if len(own) > 1 else 0 for own in clusters])
    reach = radii + _BETWEEN_RINGS
    sectors = 2 * np.pi * reach / reach.sum()
    distance = np.max(reach / np.sin(np.minimum(sectors, np.pi) / 2)) * (len(clusters) > 1)
    directions = sectors.cumsum() - (sectors + sectors[0]) / 2 + (np.pi if len(clusters) == 2 else np.pi / 2)
    points = np.zeros(sum(map(len, clusters)), complex)
    for own, radius, direction in zip(clusters, radii, directions, strict=True):
        around = np.exp(2j * np.pi * np.arange(len(own)) / len(own))
        points[own] = np.exp(1j * direction) * (distance + radius * around)
    return np.column_stack([points.real, points.imag])


def _in_rings(pull: np.ndarray, clusters: list[list[int]]) -> np.ndarray:
    """Exchange whole rings, and the nodes within each, for as long as that shortens the weighted edges."""

    def length() -> float:
        points = _rings(clusters)
        return float(np.sum(pull * np.linalg.norm(points[:, None] - points, axis=-1)))

    shortest, before = length(), math.inf
    while shortest < before:
        before = shortest
        sequences: list[Any] = [clusters, *clusters]
        for sequence in sequences:
            for a, b in combinations(range(len(sequence)), 2):
                sequence[a], sequence[b] = sequence[b], sequence[a]
                if (found := length()) < shortest - 1e-9:
                    shortest = found
                else:
                    sequence[a], sequence[b] = sequence[b], sequence[a]
    return _rings(clusters)


def routes(points: np.ndarray, half_sizes: np.ndarray, pairs: list[list[int]]) -> list[np.ndarray]:
    """A line for each of the pairs, from the strongest down: straight, or the least curve that clears the nodes.

    `points` and the nodes' `half_sizes` are [D, 2], in inches. In a very large network, the weaker edges stay straight.
    """
    offsets = np.array(list(product([0, *_OFFSETS, *(-offset for offset in _OFFSETS)], repeat=2)))
    offsets = offsets[np.argsort(abs(offsets).sum(axis=1) + abs(offsets[:, 0] - offsets[:, 1]), kind="stable")]
    along = np.linspace(0, 1, 120)
    bulges = offsets @ (3 * along * (1 - along) * np.stack([1 - along, along]))  # of cubic Bézier curves
    lines = [points[pair] for pair in pairs]
    for number, pair in enumerate(pairs[: _MOST_CURVED * (2 < len(points) <= _MOST_OBSTACLES)]):
        start, span = points[pair[0]], points[pair[1]] - points[pair[0]]
        curves = start + along[:, None] * span + bulges[..., None] * span[::-1] * [-1, 1] / max(np.hypot(*span), 1e-9)
        centres, sizes = np.delete(points, pair, axis=0), np.delete(half_sizes, pair, axis=0) + _CLEARANCE
        room = np.zeros(0)
        for batch in np.split(curves, [1, 9, 50]):
            across, up = (abs(batch[:, :, None, axis] - centres[:, axis]) / sizes[:, axis] for axis in (0, 1))
            room = np.append(room, np.maximum(across, up).min(axis=(1, 2)).clip(max=1))
            if room.max() == 1:
                break
        lines[number] = curves[room.argmax()] if room.argmax() else lines[number]
    return lines
