"""Moves within one-hot groups: binary sites that code one question, so that a row has a single 1 among them.

A model of such a table makes every other pattern of a group very improbable. Single flips must pass through those
patterns to change an answer, so they hardly move. A move that takes the 1 to another site of its group does not.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .base import Kernel, Sweep, Target
from .metropolis import Metropolis

_FEWEST_ROWS = 32  # In fewer rows, sites would often exclude each other by chance.
_LEAST_COVER = 0.9  # the share of the rows that have a 1 in a group
_MOVES = 8  # in a sweep. Each costs one energy.


@jax.tree_util.register_static
@dataclass(frozen=True)
class WithOneHotMoves(Kernel):
    """A sweep of a frozen `kernel`, and then Metropolis moves within the `groups` of sites."""

    kernel: Kernel
    groups: tuple[tuple[int, ...], ...]

    @property
    def name(self) -> str:
        return self.kernel.name

    def init(self, x: Array) -> Any:
        return self.kernel.init(x)

    def step(self, key: Array, x: Array, tuning: Any, target: Target) -> tuple[Array, Any]:
        return self.prepare(target)(key, x, tuning, target.beta)

    def prepare(self, target: Target) -> Sweep:
        inner_sweep = self.kernel.prepare(target)
        moves = Metropolis(self._propose, _MOVES).prepare(target)

        def sweep(key: Array, x: Array, tuning: Any, beta: Any) -> tuple[Array, Any]:
            inner_key, moves_key = jax.random.split(key)
            return moves(moves_key, *inner_sweep(inner_key, x, tuning, beta), beta)

        return sweep

    def _propose(self, key: Array, x: Array) -> tuple[Array, float]:
        """Choose a site, and give it the 1 of its group, if the group has exactly one. That is symmetric."""
        members = np.concatenate(self.groups).astype(np.int32)
        group_of_site = np.full(len(x), -1, np.int32)
        group_of_site[members] = np.repeat(np.arange(len(self.groups)), [len(group) for group in self.groups])
        site = jax.random.choice(key, members)
        is_in_group = group_of_site == jnp.asarray(group_of_site)[site]
        is_one_hot = jnp.where(is_in_group, x, 0).sum() == 1
        return jnp.where(is_in_group & is_one_hot, jnp.arange(len(x)) == site, x), 0.0


def with_one_hot_moves(kernel: Kernel, rows: np.ndarray, sizes: tuple[int, ...]) -> Kernel:
    """The frozen kernel with moves within the one-hot groups of the rows [N, D], or as it is if they have none."""
    groups = one_hot_groups(rows, sizes)
    return WithOneHotMoves(kernel, groups) if groups else kernel


def one_hot_groups(rows: np.ndarray, sizes: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """Disjoint groups of binary sites, in each of which no row has two 1s and nearly every row has one.

    They are gathered greedily: first in the sites' own order, since a question's columns are usually adjacent, and then
    from the most frequent site down, since a rare site may exclude the wrong ones by chance.
    """
    if len(rows) < _FEWEST_ROWS:
        return ()
    is_on = (rows == 1).T
    counts = is_on.sum(axis=1)
    # Each site's rows are the bits of one integer, so that one operation compares two sites.
    rows_of_site = [int.from_bytes(bits.tobytes()) for bits in np.packbits(is_on, axis=1)]
    ungrouped = set(np.flatnonzero((np.array(sizes) == 2) & (counts > 0) & (counts < len(rows))).tolist())
    groups = []
    for order in (sorted(ungrouped), sorted(ungrouped, key=lambda site: -counts[site])):
        for place, first in enumerate(order):
            if first not in ungrouped:
                continue
            group = []
            covered = 0
            for site in order[place:]:
                if site in ungrouped and not covered & rows_of_site[site]:
                    group.append(site)
                    covered |= rows_of_site[site]
            if len(group) > 1 and covered.bit_count() >= _LEAST_COVER * len(rows):
                groups.append(tuple(sorted(group)))
                ungrouped -= set(group)
    return tuple(sorted(groups))
