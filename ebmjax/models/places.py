"""Where a pairwise model's fields and tables lie among its parameters."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


def numbered_entries(real: np.ndarray, tied: bool = False) -> np.ndarray:
    """Number the entries of a mask in turn, with −1 for the others. If `tied`, each row has the first one's numbers."""
    counted = (real[:1] if tied else real).cumsum(dtype=np.int32) - 1
    return np.where(real, counted.reshape(-1, *real.shape[1:]), -1)


@dataclass(frozen=True, eq=False)
class Places:
    """Its arrays of places are padded with −1.

    Attributes:
        sizes: each site's number of states.
        graph: the edges [E, 2], or None for all pairs.
        held: how many of a site's first states, 0 or 1, have no parameters.
        scored: whether an edge's table multiplies the states' numbers, and not their indicators.
    """

    sizes: tuple[int, ...]
    graph: np.ndarray | None
    held: int
    scored: bool
    tied_fields: bool
    tied_couplings: bool

    @cached_property
    def widths(self) -> np.ndarray:
        """How many fields each site has, [D]."""
        return np.array(self.sizes) - self.held

    @cached_property
    def ranks(self) -> np.ndarray:
        """How many rows each site has in an edge's table, [D]."""
        return np.ones_like(self.widths) if self.scored else self.widths

    @cached_property
    def pairs(self) -> np.ndarray:
        """The two sites of each edge, [E, 2], in order."""
        return np.transpose(np.triu_indices(len(self.sizes), 1)) if self.graph is None else self.graph

    @cached_property
    def fields(self) -> np.ndarray:
        """Where each field is in its leaf, which begins θ, [D, S]."""
        return numbered_entries(np.arange(self.widths.max()) < self.widths[:, None], self.tied_fields)

    @cached_property
    def tables(self) -> np.ndarray:
        """Where each edge's table is in its leaf, [E, A, A]."""
        entries = np.arange(self.ranks.max()) < self.ranks[:, None]
        real = entries[self.pairs[:, 0], :, None] & entries[self.pairs[:, 1], None]
        return numbered_entries(real, self.tied_couplings)

    @cached_property
    def edges(self) -> np.ndarray:
        """Where each edge's table is in θ, [E, A, A]."""
        return np.where(self.tables >= 0, self.tables + self.fields.max() + 1, -1)

    def indicators(self, x: Any) -> Any:
        """The states' indicators, […, D, S]. On binary sites this is x itself, which keeps the energy linear in it."""
        if self.held and max(self.sizes) == 2:
            return x[..., None]
        return (x[..., None] == np.arange(self.held, max(self.sizes))).astype(x.dtype)
