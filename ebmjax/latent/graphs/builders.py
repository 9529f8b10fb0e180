"""Builders of common latent graphs, in which each hidden variable has k states and each observed variable has d.

A *leaf* is an observed variable whose only neighbor is hidden. The leaves of `h1` are named `x1a`, `x1b`…
"""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from string import ascii_lowercase
from typing import Any

from ...errors import InputError
from ...sampling.query import check_counts
from .graph import Graph

_MOST_VARIABLES = 2**18


def _check_size(variables: int) -> None:
    if variables > _MOST_VARIABLES:
        raise InputError(
            f"That graph would have {variables:,} variables, and the limit is 2^18. Use fewer steps, nodes or leaves."
        )


def _with_leaves(k: int, d: int, leaves: Mapping[Any, int], edges: Iterable[Any], directed: bool) -> Graph:
    """A graph of numbered hidden variables joined by `edges`. `leaves` maps each number to its count of leaves."""
    if not all(isinstance(count, int) and 0 <= count <= 26 for count in leaves.values()):
        raise InputError("leaves must be a whole number from 0 to 26.")
    _check_size(len(leaves) + sum(leaves.values()))
    emissions = [(f"h{i}", f"x{i}{letter}") for i, count in leaves.items() for letter in ascii_lowercase[:count]]
    links = [(f"h{i}", f"h{j}") for i, j in edges]
    return Graph({f"h{i}": k for i in leaves}, {x: d for _, x in emissions}, links + emissions, directed=directed)


def mixture(k: int, d: int, *, leaves: int = 3) -> Graph:
    """One hidden variable `h`, with leaves `x1`, `x2`…"""
    check_counts(leaves=leaves)
    _check_size(1 + leaves)
    observed = {f"x{i + 1}": d for i in range(leaves)}
    return Graph({"h": k}, observed, [("h", x) for x in observed])


def bridge(k: int, d: int, *, leaves: int = 2, directed: bool = True) -> Graph:
    """Two hidden variables, h1 → h2, each with its leaves."""
    return _with_leaves(k, d, {1: leaves, 2: leaves}, [(1, 2)], directed)


def diamond(k: int, d: int, *, leaves: int = 2, directed: bool = True) -> Graph:
    """Four hidden variables on two paths, h1 → h2 → h4 and h1 → h3 → h4, each with its leaves."""
    return _with_leaves(k, d, dict.fromkeys([1, 2, 3, 4], leaves), [(1, 2), (1, 3), (2, 4), (3, 4)], directed)


def tree(k: int, d: int, *, leaves: int = 2, directed: bool = True) -> Graph:
    """A root h1 with no leaf, and its children h2, h3 and h4."""
    return _with_leaves(k, d, {1: 0, 2: leaves, 3: leaves, 4: leaves}, [(1, 2), (1, 3), (1, 4)], directed)


def grid(n: int, k: int, d: int, *, leaves: int = 2, directed: bool = False, tied: bool = False) -> Graph:
    """An n × n lattice from `h1_1` to `hn_n`, whose edges run right and down.

    With `tied`, all edges of an undirected grid share one table, and so do all its leaves.
    """
    check_counts(n=n)
    _check_size(int(n) ** 2)
    if tied and directed:
        raise InputError("A directed grid's tables differ in shape, so tie them yourself, by with_ties.")
    sites = [(i, j) for i in range(1, n + 1) for j in range(1, n + 1)]
    edges = []
    for i, j in sites:
        if j < n:
            edges.append((f"{i}_{j}", f"{i}_{j + 1}"))
        if i < n:
            edges.append((f"{i}_{j}", f"{i + 1}_{j}"))
    graph = _with_leaves(k, d, {f"{i}_{j}": leaves for i, j in sites}, edges, directed)
    return graph.with_ties([graph.edges[: len(edges)], graph.leaves.keys()]) if tied else graph


def hmm(k: int, d: int, length: int) -> Graph:
    """A hidden Markov model h1 → h2 → …, which emits `x1`, `x2`… All steps share their transitions and emissions."""
    check_counts(length=length)
    _check_size(2 * int(length))
    states = [f"h{step + 1}" for step in range(length)]
    symbols = [f"x{step + 1}" for step in range(length)]
    edges = [*pairwise(states), *zip(states, symbols, strict=True)]
    return Graph(dict.fromkeys(states, k), dict.fromkeys(symbols, d), edges, tied=[states[1:], symbols])
