"""The two structures of an energy that make a Gibbs sweep fast. A model offers one of them, or neither."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array


class Tables(NamedTuple):
    """The energy fields·z + ½·zᵀ·couplings·z, where z [D, q] holds the indicators of all states.

    `couplings` [D, q, D, q] is symmetric, with zeros within a site, and is None if there are no couplings. No state
    serves as a baseline for the others, so a huge entry cancels the digits of no other entry.
    """

    fields: Array
    couplings: Any = None


class Colours(NamedTuple):
    """The sites in `groups` [G, n], padded with −1, such that no two sites of a group interact.

    `energies(x, g)` gives the energy of each state of each site of group g, [n, max q], up to a constant for each site.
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
    """For each of `count` owners, its indices in the array `owners`, as rows that are padded with −1."""
    sizes = np.bincount(owners, minlength=count)
    table = np.full((count, max(sizes.max(initial=0), 1)), -1, np.int32)
    table[np.arange(table.shape[1]) < sizes[:, None]] = np.argsort(owners, kind="stable")
    return table


def colour_groups(colour: np.ndarray) -> np.ndarray:
    """The sites of each colour as rows of one length. A common colour takes several rows, to save padding."""
    by_colour = members(colour, colour.max() + 1)
    pieces = int(by_colour.size / len(colour) + 0.5)
    length = math.ceil(by_colour.shape[1] / pieces)
    groups = np.pad(by_colour, [(0, 0), (0, pieces * length - by_colour.shape[1])], constant_values=-1)
    groups = groups.reshape(-1, length)
    return groups[groups[:, 0] >= 0]
