"""The factor graph that is left once some sites are clamped. It may be narrow where the whole graph is not."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array


def scopes_without(scopes: Sequence[np.ndarray], is_held: np.ndarray) -> tuple[np.ndarray, ...]:
    """The scopes with the sites of the mask `is_held` [D] left out. Those sites then interact with no other."""
    return tuple(sites[factors][:, ~held_axes] for sites in scopes for factors, held_axes in _groups(sites, is_held))


def tables_given(
    scopes: Sequence[np.ndarray], tables: Sequence[Array], is_held: np.ndarray, clamp: Array
) -> tuple[Array, ...]:
    """The tables for `scopes_without`: each factor's energies with its held sites at their states in `clamp` [D]."""
    given = []
    for sites, table in zip(scopes, tables, strict=True):
        for factors, held_axes in _groups(sites, is_held):
            held_first = jnp.transpose(table, [0, *(1 + np.argsort(~held_axes, kind="stable"))])
            given.append(held_first[factors, *clamp[sites[factors][:, held_axes].T]])
    return tuple(given)


def _groups(sites: np.ndarray, is_held: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Split the factors with the scopes `sites` [F, k] by which of their k sites are held.

    Yields the numbers of each group's factors, and the mask [k] that they share.
    """
    masks = is_held[sites]
    patterns = masks @ 2 ** np.arange(sites.shape[1])
    for pattern in np.unique(patterns):
        factors = np.flatnonzero(patterns == pattern)
        yield factors, masks[factors[0]]
