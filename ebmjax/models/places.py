"""Where a pairwise model's fields and coupling tables lie among its parameters, and how to read them.

Shapes use D sites, E edges, at most S fields at a site, and at most A entries of the vector φ that codes a site's
state. An edge adds −φ(x_i)ᵀ·table·φ(x_j) to the energy.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .conditionals import colour_groups, colouring, members


def index_dtype(count: int) -> type:
    """The type of the places among this many entries. It is int32 where that will do, which suits both precisions."""
    return np.int32 if count < 2**31 else np.int64


def numbered_entries(mask: np.ndarray, tied: bool = False) -> np.ndarray:
    """Number the true entries of a mask in turn, and the others −1. If `tied`, every row has the first's numbers."""
    numbers = (mask[:1] if tied else mask).cumsum(dtype=index_dtype(mask.size)) - 1
    return np.where(mask, numbers.reshape(-1, *mask.shape[1:]), -1)


def _entries_at(leaf: Any, places: np.ndarray) -> Any:
    """A flat leaf's entries at these places, with zeros where the place is −1."""
    return leaf.reshape(places.shape) if leaf.size == places.size else leaf[places] * (places >= 0)


@dataclass(frozen=True, eq=False)
class Places:
    """The layout of a pairwise model. Its arrays of places are padded with −1.

    Attributes:
        sizes: each site's number of states.
        graph: the edges [E, 2], or None for all pairs.
        held: how many of a site's first states, 0 or 1, have no parameters.
        scored: True if φ is the state's number, and False if it is the state's indicator vector.
        tied_fields, tied_couplings: whether all sites share their fields, and whether all edges share one table.
    """

    sizes: tuple[int, ...]
    graph: np.ndarray | None
    held: int
    scored: bool
    tied_fields: bool
    tied_couplings: bool

    @cached_property
    def fields_per_site(self) -> np.ndarray:
        """How many fields each site has, [D]."""
        return np.array(self.sizes) - self.held

    @cached_property
    def phi_lengths(self) -> np.ndarray:
        """How many entries each site's φ has, [D]."""
        return np.ones_like(self.fields_per_site) if self.scored else self.fields_per_site

    @property
    def field_count(self) -> int:
        """The number of parameters that are fields."""
        return int(self.fields_per_site[0] if self.tied_fields else self.fields_per_site.sum())

    @property
    def coupling_count(self) -> int:
        """The number of parameters that are couplings. It lists no pairs, since the model may be too large to build."""
        phi_lengths = self.phi_lengths.astype(object)  # Python's integers cannot overflow
        count = (
            (phi_lengths.sum() ** 2 - phi_lengths @ phi_lengths) // 2
            if self.graph is None
            else phi_lengths[self.graph].prod(axis=1).sum()
        )
        return int(min(count, phi_lengths[0] ** 2) if self.tied_couplings else count)

    @cached_property
    def pairs(self) -> np.ndarray:
        """The two sites of each edge, [E, 2], in order."""
        return np.transpose(np.triu_indices(len(self.sizes), 1)) if self.graph is None else self.graph

    @cached_property
    def fields(self) -> np.ndarray:
        """The place of each field, [D, S]. The fields begin θ, so it is the place both in θ and in their leaf."""
        return numbered_entries(np.arange(self.fields_per_site.max()) < self.fields_per_site[:, None], self.tied_fields)

    @cached_property
    def tables(self) -> np.ndarray:
        """The places of each edge's table in the leaf of couplings, [E, A, A]."""
        has_entry = np.arange(self.phi_lengths.max()) < self.phi_lengths[:, None]
        is_coupling = has_entry[self.pairs[:, 0], :, None] & has_entry[self.pairs[:, 1], None]
        return numbered_entries(is_coupling, self.tied_couplings)

    @cached_property
    def edges(self) -> np.ndarray:
        """The places of each edge's table in θ, [E, A, A]."""
        places = np.add(self.tables, self.field_count, dtype=index_dtype(self.field_count + self.coupling_count))
        return np.where(self.tables >= 0, places, -1)

    @cached_property
    def incident_edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Each site's edges [D, most neighbors], and the sites at their far ends.

        An edge has its own number at its first site, and that number plus E at its second.
        """
        ends = np.concatenate([self.pairs, self.pairs[:, ::-1]])
        edges = members(ends[:, 0], len(self.sizes))
        return edges, np.append(ends[:, 1], 0)[edges].astype(np.int32)

    @cached_property
    def colour_groups(self) -> np.ndarray:
        """The sites in groups [G, n] that contain no edge."""
        from scipy import sparse

        shape = (len(self.sizes), len(self.sizes))
        earlier_neighbors = sparse.csr_array((np.ones(len(self.pairs)), self.pairs.T[::-1]), shape)
        return colour_groups(colouring(earlier_neighbors))

    def edges_within(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The edges that join two sites of one of the `blocks` [C, K], which are padded with −1.

        Returns, for each such edge, the block, the edge's number, and where its lower and its higher site are in the
        block.
        """
        d = len(self.sizes)
        first, second = np.triu_indices(blocks.shape[1], 1)
        # The pair i < j has the code i·D + j. A last code that matches no pair keeps the search within bounds.
        block_codes = np.sort(np.stack([blocks[:, first], blocks[:, second]], axis=-1)) @ [d, 1]
        edge_codes = np.append(self.pairs @ [d, 1], d**2)
        edge = np.searchsorted(edge_codes, block_codes)
        block, pair = np.nonzero(edge_codes[edge] == block_codes)
        is_in_order = blocks[block, first[pair]] < blocks[block, second[pair]]
        lower = np.where(is_in_order, first[pair], second[pair])
        higher = np.where(is_in_order, second[pair], first[pair])
        return block, edge[block, pair], lower, higher

    # The methods below work in JAX or in NumPy, as their arguments do.

    def indicators(self, x: Any) -> Any:
        """The states' indicators, […, D, S]. On binary sites this is x itself, which keeps the energy linear in x."""
        if self.held and max(self.sizes) == 2:
            return x[..., None]
        return (x[..., None] == np.arange(self.held, max(self.sizes))).astype(x.dtype)

    def phi(self, x: Any) -> Any:
        """The vector φ of each site's state, […, D, A]."""
        return x[..., None] if self.scored else self.indicators(x)

    def per_state(self, coefficients: Any) -> Any:
        """Convert coefficients of φ, [D, A, …], to coefficients of the states' indicators, [D, S, …]."""
        if not self.scored or max(self.sizes) == 2:
            return coefficients
        scores = np.arange(1, max(self.sizes)) * (self.fields >= 0)
        scores = np.expand_dims(scores, tuple(range(2, coefficients.ndim)))
        return coefficients * scores.astype(coefficients.dtype)

    def site_fields(self, params: Any) -> Any:
        """The values of the fields, [D, S], with zeros for padding."""
        return _entries_at(params.fields, self.fields)

    def edge_tables(self, params: Any) -> Any:
        """The values of the edges' tables, [E, A, A], with zeros for padding."""
        longest_phi = self.phi_lengths.max()
        shape = (len(self.pairs), longest_phi, longest_phi)
        if params.couplings.size == math.prod(shape):  # a large model then never builds `tables`
            return params.couplings.reshape(shape)
        return _entries_at(params.couplings, self.tables)

    def symmetric_matrix(self, tables: Any) -> Any:
        """The edges' tables [E, A, A] as one symmetric array, [D, A, D, A]."""
        i, j = self.pairs.T
        shape = (len(self.sizes), len(self.sizes), *tables.shape[1:])
        if isinstance(tables, Array):
            # Without the promise XLA checks each index as it compiles, which takes minutes for millions of edges.
            upper: Any = (
                jnp.zeros(shape, tables.dtype).at[i, j].set(tables, unique_indices=True, mode="promise_in_bounds")
            )
        else:
            upper = np.zeros(shape)
            upper[i, j] = tables
        # On a CPU, XLA takes several times the memory to add two transposes of four axes as one of a matrix.
        upper = upper.transpose(0, 2, 1, 3)
        matrix = upper.reshape(shape[0] * shape[2], -1)
        return (matrix + matrix.T).reshape(upper.shape)
