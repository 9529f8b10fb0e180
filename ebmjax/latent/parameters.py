"""A graph's tables as flat vectors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .distribution import Tables
from .graph import Graph, Key


def _contrasts(q: int) -> np.ndarray:
    """[q, q − 1]: orthogonal columns that sum to 0 and have mean square 1. For two states, the spins −1 and +1."""
    columns = np.eye(q, q - 1, -1) * np.arange(1, q) - np.tri(q - 1, q).T
    return columns / np.sqrt(np.mean(columns**2, axis=0))


class Parameters:
    """Two flat forms of the tables, each with one entry for those that are tied.

    The *cells* are the conditional tables' probabilities and then the log-potentials, and `index` says where each
    table's are. In θ the log-potentials are replaced by their contrasts, which are free. `block` numbers the rows of
    probabilities.
    """

    def __init__(self, graph: Graph) -> None:
        from scipy.sparse import block_diag, coo_array

        self.graph = graph
        self.keys = sorted(graph._copies, key=lambda key: not graph._is_conditional(key))
        ends = np.cumsum([0, *(math.prod(graph.shape(key)) for key in self.keys)], dtype=np.int32)
        own = {
            key: np.arange(a, b).reshape(graph.shape(key)) for key, a, b in zip(self.keys, ends, ends[1:], strict=False)
        }
        self.index = {key: own[owner].astype(np.int32) for key, owner in graph._owners.items()}
        shapes = [graph.shape(key) for key in self.keys if graph._is_conditional(key)]
        widths = [shape[-1] for shape in shapes for _ in range(math.prod(shape[:-1]))]
        self.block = np.repeat(np.arange(len(widths), dtype=np.int32), widths)
        parts = [coo_array(reduce(np.kron, map(_contrasts, graph.shape(key)))) for key in self.keys[len(shapes) :]]
        self.contrasts = coo_array(block_diag(parts) if parts else (0, 0))
        self.size = len(self.block) + self.contrasts.shape[1]

    def cells(self, theta: np.ndarray) -> np.ndarray:
        return np.concatenate([theta[: len(self.block)], self.contrasts @ theta[len(self.block) :]])

    def potentials(self, free: Array) -> Array:
        """The log-potentials' cells from their contrasts, in JAX."""
        matrix = self.contrasts
        terms = jnp.asarray(matrix.data.astype(free.dtype)) * free[matrix.col.astype(np.int32)]
        return jax.ops.segment_sum(terms, matrix.row.astype(np.int32), matrix.shape[0])

    def theta(self, tables: Tables) -> np.ndarray:
        """From tables, whose log-potentials must sum to zero along each axis."""
        cells, matrix = np.concatenate([tables[key].ravel() for key in self.keys]), self.contrasts
        free = cells[len(self.block) :] @ matrix / matrix.power(2).sum(axis=0)
        return np.concatenate([cells[: len(self.block)], free])

    def tables(self, cells: np.ndarray) -> Tables:
        return {key: cells[index] for key, index in self.index.items()}

    def names(self, levels: Mapping[str, Sequence[Any]]) -> Iterator[str]:
        """A name per cell: `x=1|h=0` for a probability, and `a=0:b=1` for a log-potential."""
        for key in self.keys:
            for cell in np.ndindex(self.graph.shape(key)):
                terms = [
                    f"{v}={levels[v][a] if v in levels else a}"
                    for v, a in zip(self.graph.scopes[key], cell, strict=True)
                ]
                given = self.graph._is_conditional(key) and terms[:-1]
                yield f"{terms[-1]}|{','.join(given)}" if given else ":".join(terms)

    @cached_property
    def leaf_index(self) -> dict[str, tuple[np.ndarray, ...]]:
        """For each parent of leaves, and all their L states: the column [L], the state [L] and the cells [L, k]."""
        graph, found = self.graph, dict[str, list[Any]]()
        for column, (x, d) in enumerate(graph.observed.items()):
            if x in graph.leaves:
                found.setdefault(graph.leaves[x], []).append((np.full(d, column), np.arange(d), self.index[x].T))
        return {
            h: tuple(np.concatenate(a).astype(np.int32) for a in zip(*parts, strict=True)) for h, parts in found.items()
        }

    def relabelled(self, cells: np.ndarray, orders: Mapping[str, np.ndarray]) -> np.ndarray:
        """The cells once the states of some variables are put in new orders."""

        def turned(key: Key) -> np.ndarray:
            axes = (orders.get(v, range(self.graph.sizes[v])) for v in self.graph.scopes[key])
            return self.index[key][np.ix_(*axes)].ravel()

        return cells[np.concatenate([turned(key) for key in self.keys])]


parameters = lru_cache(maxsize=32)(Parameters)
