"""The potentials along chains, read from a factor graph with the other sites held at a row's states."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse


class ChainFactors(NamedTuple):
    """The factors of one array of scopes that hold one site of a chain, or those that hold two adjacent sites of it.

    Each field has a row for each of C chains, and then an entry for each of N factors of k sites.

    Attributes:
        factors: the factor's row in its array of scopes, [C, N].
        positions: the place in the chain of its first site there, [C, N]. Entries of padding have the chain's length.
        chain_strides: how far a state of each of its one or two sites in the chain moves in its table, [C, N, 1 or 2].
        other_strides: the same for each of its sites, but zero for those in the chain, [C, N, k]. None if all are.
    """

    factors: Any
    positions: Any
    chain_strides: Any
    other_strides: Any

    def add_to(self, potentials: Array, scopes: np.ndarray, tables: Array, x: Array) -> Array:
        """Add one chain's factors to its `potentials`, [L, Q] or [L − 1, Q, Q]. The fields are that chain's rows."""
        starts = self.factors * tables[0].size
        if self.other_strides is not None:
            starts += (x[jnp.asarray(scopes)[self.factors]] * self.other_strides).sum(axis=1)
        states = np.indices(potentials.shape[1:], np.int32).reshape(potentials.ndim - 1, -1)
        entries = tables.ravel()[starts[:, None] + self.chain_strides @ states]
        return potentials.at[self.positions].add(entries.reshape(-1, *potentials.shape[1:]), mode="drop")


def chain_factors(
    sites: np.ndarray, scopes: Sequence[np.ndarray], sizes: tuple[int, ...]
) -> dict[tuple[int, int], ChainFactors] | None:
    """The factors that touch the chains `sites` [C, L], or None if one holds sites that are not adjacent in a chain.

    The keys are the number of the array of scopes, and how many of the chain's sites the factors hold.
    """
    chain, position = np.nonzero(sites >= 0)
    places = sparse.csr_array((position + 1, (sites[chain, position], chain)), shape=(len(sizes), len(sites)))
    groups = {}
    for number, scope in enumerate(scopes):
        if not scope.size:
            continue
        touches = sum((places[axis_sites] for axis_sites in scope.T[1:]), places[scope[:, 0]])
        chains, factors = touches.T.tocsr().nonzero()
        if not len(factors):
            continue
        positions = np.column_stack([places[axis_sites, chains] - 1 for axis_sites in scope[factors].T])
        first = np.where(positions >= 0, positions, sites.shape[1]).min(axis=1)
        spans = positions.max(axis=1) - first + 1
        if spans.max() > 2:
            return None
        strides = max(sizes) ** np.arange(scope.shape[1])[::-1]
        for span in np.unique(spans).tolist():
            members = spans == span
            steps_along = positions[members] - first[members, None]
            is_outside = positions[members] < 0
            chain_strides = np.column_stack([(steps_along == step) @ strides for step in range(span)])
            owners = chains[members]
            groups[number, span] = ChainFactors(
                _by_chain(factors[members], owners, len(sites), 0),
                _by_chain(first[members], owners, len(sites), sites.shape[1]),
                _by_chain(chain_strides, owners, len(sites), 0),
                _by_chain(is_outside * strides, owners, len(sites), 0) if is_outside.any() else None,
            )
    return groups


def _by_chain(values: np.ndarray, owners: np.ndarray, count: int, padding: int) -> np.ndarray:
    """The values in a row for each of `count` chains. `owners` gives each value's chain, in ascending order."""
    columns = np.arange(len(owners)) - np.searchsorted(owners, owners)
    rows = np.full((count, columns.max() + 1, *values.shape[1:]), padding, np.int32)
    rows[owners, columns] = values
    return rows
