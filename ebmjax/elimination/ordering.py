"""Orders in which to eliminate the sites of a graph, and the cliques that an order builds."""

import heapq
import math
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

# A site with more neighbors than this has a table that no machine holds, so its cells are not counted.
_MOST_NEIGHBORS = 48
_COUNTLESS = 2**62

# On a graph of many sites, a connected patch of this many is ordered first. If the patch is too wide, so is the graph.
_PATCH_SITES = 4096

# The least-fill order is slow to find, and seldom beats the smallest-table order by more than this factor.
_LEAST_FILL_GAIN = 256


class Cliques(NamedTuple):
    """The tables that an order builds. Step t sums over `order[t]`, and leaves a message on its separator.

    Attributes:
        order: the sites, as they are eliminated.
        separators: each step's neighbors that are eliminated later, as step numbers. The least is the step's parent.
    """

    order: list[int]
    separators: list[set[int]]


def interaction_graph(scopes: Sequence[np.ndarray], count: int) -> sparse.csr_array:
    """The adjacency matrix [count, count] of the sites that share a scope. Each array of scopes is [F, k]."""
    pairs = [scope[:, pair] for scope in scopes for pair in combinations(range(scope.shape[1]), 2)]
    first, second = np.concatenate([np.zeros((0, 2), np.int32), *pairs]).astype(np.int32).T
    differ = first != second
    graph = sparse.csr_array((differ[differ], (first[differ], second[differ])), shape=(count, count))
    return graph + graph.T


def _neighbor_sets(graph: sparse.csr_array) -> list[set[int]]:
    """Each site's neighbors."""
    indices = graph.indices.tolist()
    return [set(indices[start:stop]) for start, stop in zip(graph.indptr[:-1], graph.indptr[1:], strict=True)]


def _table_cells(site: int, neighbors: Collection[int], sizes: Sequence[int]) -> int:
    if len(neighbors) > _MOST_NEIGHBORS:
        return _COUNTLESS
    return sizes[site] * math.prod([sizes[neighbor] for neighbor in neighbors])


def greedy_order(
    neighbors: Sequence[set[int]],
    sizes: Sequence[int],
    *,
    keep: Collection[int] = (),
    least_fill: bool = False,
    most_cells: float = math.inf,
) -> tuple[list[int], int]:
    """An order for the sites that are not kept, and the total cells of its tables. It stops short past `most_cells`.

    The next site is always the one with the smallest table, or with `least_fill` the one whose elimination joins the
    fewest new pairs. Ties go to the lowest site.
    """
    neighbors = [set(around) for around in neighbors]

    def priority(site: int) -> tuple[int, int, int]:
        around = neighbors[site]
        cells = _table_cells(site, around, sizes)
        if not least_fill:
            return 0, cells, site
        if cells > min(most_cells, _COUNTLESS - 1):
            return _COUNTLESS, cells, site
        return sum(len(around - neighbors[other]) - 1 for other in around), cells, site

    waiting = {site: priority(site) for site in range(len(sizes)) if site not in keep}
    heap = sorted(waiting.values())
    order = []
    total_cells = 0
    while waiting and total_cells <= most_cells:
        entry = heapq.heappop(heap)
        _, cells, site = entry
        if waiting.get(site) != entry:  # the site's priority has changed since this entry was pushed
            continue
        del waiting[site]
        order.append(site)
        total_cells += cells
        for other in neighbors[site]:
            neighbors[other] |= neighbors[site]
            neighbors[other] -= {site, other}
        for other in neighbors[site]:
            if other in waiting:
                waiting[other] = priority(other)
                heapq.heappush(heap, waiting[other])
    return order, total_cells


def _cliques(neighbors: Sequence[set[int]], sizes: list[int], order: list[int], most_cells: float) -> Cliques | None:
    """The cliques of an order, or None once their tables have more than `most_cells` cells in all."""
    step_of = np.argsort(order).tolist()
    step_sizes = [sizes[site] for site in order]
    separators: list[set[int]] = [set() for _ in order]
    total_cells = 0
    for step, site in enumerate(order):
        separator = separators[step]
        separator.update(step_of[other] for other in neighbors[site] if step_of[other] > step)
        total_cells += _table_cells(step, separator, step_sizes)
        if total_cells > min(most_cells, _COUNTLESS - 1):
            return None
        if separator:
            parent = min(separator)
            separators[parent] |= separator - {parent}
    return Cliques(order, separators)


def _band(cliques: Cliques, sizes: np.ndarray, most_cells: float) -> Cliques | None:
    """The same order with every separator widened to the next w steps, or None if its tables are too large.

    All steps are then alike, as those of a transfer matrix are, which can be faster than the smaller cliques.
    """
    count = len(sizes)
    width = max(max(separator, default=step) - step for step, separator in enumerate(cliques.separators))
    if width > _MOST_NEIGHBORS or count * int(sizes.max()) ** (width + 1) > most_cells:
        return None
    return Cliques(cliques.order, [set(range(step + 1, min(step + 1 + width, count))) for step in range(count)])


def _orders(graph: sparse.csr_array, neighbors: list[set[int]], sizes: list[int], most: float) -> Iterator[list[int]]:
    """The orders worth trying. Sweeps suit lattices and strips, and greedy orders suit trees and irregular graphs."""
    yield list(range(len(sizes)))
    order, cells = greedy_order(neighbors, sizes, most_cells=most * _LEAST_FILL_GAIN)
    if cells <= most:
        yield order
    yield csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True).tolist()
    if cells <= most * _LEAST_FILL_GAIN:
        order, cells = greedy_order(neighbors, sizes, least_fill=True, most_cells=most)
        if cells <= most:
            yield order


def _has_wide_patch(graph: sparse.csr_array, sizes: np.ndarray, most_cells: float) -> bool:
    """True if no order is found for the sites around the middle of the largest component."""
    _, components = csgraph.connected_components(graph, directed=False)
    largest = np.flatnonzero(components == np.bincount(components).argmax())
    patch = csgraph.breadth_first_order(graph, largest[len(largest) // 2], return_predecessors=False)
    patch = np.sort(patch[:_PATCH_SITES])
    return next(candidate_cliques(graph[patch][:, patch], sizes[patch], most_cells), None) is None


def candidate_cliques(graph: sparse.csr_array, sizes: np.ndarray, most_cells: float) -> Iterator[Cliques]:
    """The cliques of each of a few orders whose tables have at most `most_cells` cells in all."""
    edges = graph.nnz // 2
    # Each edge is in the separator of its earlier site, so the mean separator has at least edges / D sites.
    least_log_cells = math.log(len(sizes)) + (1 + edges / len(sizes)) * math.log(sizes.min())
    if least_log_cells > math.log(most_cells + 1):
        return
    if len(sizes) > 2 * _PATCH_SITES and _has_wide_patch(graph, sizes, most_cells):
        return
    neighbors = _neighbor_sets(graph)
    for order in _orders(graph, neighbors, sizes.tolist(), most_cells):
        cliques = _cliques(neighbors, sizes.tolist(), order, most_cells)
        if cliques is not None:
            yield cliques
            if sum(map(len, cliques.separators)) == edges:  # no order does better than one that adds no edge
                return
            if (band := _band(cliques, sizes, most_cells)) is not None:
                yield band
