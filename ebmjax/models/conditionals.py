"""What an energy's structure offers to a Gibbs sweep. A model gives one of these records, or none."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array


class Tables(NamedTuple):
    """fields·z + ½·zᵀ·couplings·z, for the indicators z [D, q] of all states.

    `couplings` is symmetric, [D, q, D, q], with zeros within a site. It is None if there are none. No state serves as
    a baseline for the others, so a huge entry spoils no other.
    """

    fields: Array
    couplings: Any = None


class Colours(NamedTuple):
    """Sites in `groups` [G, n], which are padded with −1. No two sites of a group interact.

    `energies(x, g)` gives those of the states of group g's sites, [n, max q], up to a constant for each site.
    """

    groups: np.ndarray
    energies: Callable[[Array, Array], Array]


def colouring(graph: Any) -> np.ndarray:
    """Give each node of a sparse matrix, in turn, the first colour that none of its neighbors has.

    NetworkX's `greedy_color` gives the same colours, but needs the graph as dictionaries. For a 3 × 3 convolution on a
    512 × 512 image it took 4.4 s and 0.7 GB, where this takes 0.6 s and next to no memory.
    """
    colours = [-1] * graph.shape[0]
    for site in range(len(colours)):
        neighbors = graph.indices[graph.indptr[site] : graph.indptr[site + 1]].tolist()
        taken = {colours[neighbor] for neighbor in neighbors}
        colours[site] = next(colour for colour in range(len(taken) + 1) if colour not in taken)
    return np.array(colours, np.int32)


def members(owners: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` owners, the places that it has in `owners`, as rows that are padded with −1."""
    sizes = np.bincount(owners, minlength=count)
    table = np.full((count, max(sizes.max(initial=0), 1)), -1, np.int32)
    table[np.arange(table.shape[1]) < sizes[:, None]] = np.argsort(owners, kind="stable")
    return table


def colour_groups(colour: np.ndarray) -> np.ndarray:
    """The sites of each colour as rows of one length. A common colour takes several rows, so little is padding."""
    by_colour = members(colour, colour.max() + 1)
    pieces = int(by_colour.size / len(colour) + 0.5)
    length = -(-by_colour.shape[1] // pieces)
    groups = np.pad(by_colour, [(0, 0), (0, pieces * length - by_colour.shape[1])], constant_values=-1)
    groups = groups.reshape(-1, length)
    return groups[groups[:, 0] >= 0]
