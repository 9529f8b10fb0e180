"""The layout of a graph's tables of probabilities and log-potentials in flat vectors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..graphs.distribution import Tables
from ..graphs.graph import Graph, Key


def _contrasts(q: int) -> np.ndarray:
    """Helmert contrasts, [q, q − 1]: orthogonal columns with mean 0 and mean square 1. Two states get −1 and +1."""
    columns = np.eye(q, q - 1, -1) * np.arange(1, q) - np.tri(q - 1, q).T
    return columns / np.sqrt(np.mean(columns**2, axis=0))


class Parameters:
    """Two flat forms of a graph's tables. Tables that are tied appear once in each.

    The *cells* are the conditional tables' probabilities, followed by the log-potentials. θ has the same probabilities,
    followed by the log-potentials' contrasts, which are free of constraints.

    Attributes:
        keys: the distinct tables, in their order among the cells.
        index: for each table, the positions of its entries among the cells, in the table's shape.
        block: for each probability, the number of its block. A block is one row of a table, and sums to 1.
        contrasts: the sparse matrix that maps the contrasts to the log-potentials.
        size: the length of θ.
    """

    def __init__(self, graph: Graph) -> None:
        from scipy.sparse import block_diag, coo_array

        self.graph = graph
        conditional = [key for key in graph._tied_groups if graph._is_conditional(key)]
        potentials = [key for key in graph._tied_groups if not graph._is_conditional(key)]
        self.keys = conditional + potentials

        positions = {}
        start = 0
        for key in self.keys:
            shape = graph.shape(key)
            positions[key] = np.arange(start, start + math.prod(shape), dtype=np.int32).reshape(shape)
            start += math.prod(shape)
        self.index = {key: positions[owner] for key, owner in graph._first_tied.items()}

        row_lengths = []
        for key in conditional:
            *parent_sizes, size = graph.shape(key)
            row_lengths += [size] * math.prod(parent_sizes)
        self.block = np.repeat(np.arange(len(row_lengths), dtype=np.int32), row_lengths)
        matrices = [coo_array(reduce(np.kron, map(_contrasts, graph.shape(key)))) for key in potentials]
        self.contrasts = coo_array(block_diag(matrices) if matrices else (0, 0))
        self.size = len(self.block) + self.contrasts.shape[1]

    def cells(self, theta: np.ndarray) -> np.ndarray:
        """The cells at θ."""
        return np.concatenate([theta[: len(self.block)], self.contrasts @ theta[len(self.block) :]])

    def potentials(self, free: Array) -> Array:
        """The log-potentials' cells from their contrasts, in JAX."""
        matrix = self.contrasts
        terms = jnp.asarray(matrix.data.astype(free.dtype)) * free[matrix.col.astype(np.int32)]
        return jax.ops.segment_sum(terms, matrix.row.astype(np.int32), matrix.shape[0])

    def theta(self, tables: Tables) -> np.ndarray:
        """The θ of these tables, whose log-potentials must sum to zero along each axis."""
        cells = np.concatenate([tables[key].ravel() for key in self.keys])
        contrasts = cells[len(self.block) :] @ self.contrasts / self.contrasts.power(2).sum(axis=0)
        return np.concatenate([cells[: len(self.block)], contrasts])

    def tables(self, cells: np.ndarray) -> Tables:
        """Every table of the graph, from the cells."""
        return {key: cells[index] for key, index in self.index.items()}

    def names(self, levels: Mapping[str, Sequence[Any]]) -> Iterator[str]:
        """A name for each cell: `x=1|h=0` for a probability, and `a=0:b=1` for a log-potential."""
        for key in self.keys:
            for cell in np.ndindex(self.graph.shape(key)):
                terms = [
                    f"{variable}={levels[variable][state] if variable in levels else state}"
                    for variable, state in zip(self.graph.scopes[key], cell, strict=True)
                ]
                if self.graph._is_conditional(key) and len(terms) > 1:
                    yield f"{terms[-1]}|{','.join(terms[:-1])}"
                else:
                    yield ":".join(terms)

    @cached_property
    def leaf_index(self) -> dict[str, tuple[np.ndarray, ...]]:
        """Where to find the emission probabilities of each hidden variable that has leaves.

        Its leaves have L states in all. For each of those states, the arrays give the leaf's column in a row [L], the
        state's number [L], and the positions of its probabilities among the cells [L, k].
        """
        parts: dict[str, list[tuple[np.ndarray, ...]]] = {}
        for column, (name, size) in enumerate(self.graph.observed.items()):
            if name in self.graph.leaves:
                part = (np.full(size, column), np.arange(size), self.index[name].T)
                parts.setdefault(self.graph.leaves[name], []).append(part)
        return {
            hidden: tuple(np.concatenate(arrays).astype(np.int32) for arrays in zip(*leaves, strict=True))
            for hidden, leaves in parts.items()
        }

    def relabelled(self, cells: np.ndarray, orders: Mapping[str, np.ndarray]) -> np.ndarray:
        """The cells once the states of some variables are put in new orders."""

        def reordered_positions(key: Key) -> np.ndarray:
            axes = (orders.get(v, range(self.graph.sizes[v])) for v in self.graph.scopes[key])
            return self.index[key][np.ix_(*axes)].ravel()

        return cells[np.concatenate([reordered_positions(key) for key in self.keys])]


# The layout of a graph's tables. Equal graphs share one.
parameters = lru_cache(maxsize=32)(Parameters)
