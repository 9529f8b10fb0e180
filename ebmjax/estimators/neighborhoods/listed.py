"""Neighborhoods that change several sites, with their members listed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError
from ...models.builtin.graphs import edge_list
from ...models.energy import Energy
from ...sampling.enumeration import all_states
from ..log_ratio import Ratio
from .base import Neighborhood, check_sites, pick, site_lists

# The most members of one set that are listed. Each needs a whole energy for every row.
MAX_MEMBERS = 2**16


@dataclass(frozen=True)
class Shifted(Neighborhood):
    """Members made by shifting the states of some sites, modulo q."""

    def moves(self, sizes: tuple[int, ...]) -> list[tuple[Sequence[int], np.ndarray]]:
        """For each component, its K sites, and the shifts [M, K] of their states in each member other than x."""
        raise NotImplementedError

    def pairs_only(self, sizes: tuple[int, ...]) -> bool:
        return all(len(table) == 1 for _, table in self.moves(sizes))

    def _padded_moves(self, sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The sites [C, K], padded with −1, and their shifts [C, M, K], padded with 0."""
        moves = self.moves(sizes)
        site = np.full((len(moves), max(len(sites) for sites, _ in moves)), -1)
        shift = np.zeros((len(moves), max(len(table) for _, table in moves), site.shape[1]), np.int16)
        for c, (sites, table) in enumerate(moves):
            site[c, : len(sites)] = sites
            shift[c, : len(table), : len(sites)] = table
        return site, shift

    def members(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Array, Any]:
        site, shift = (pick(table, components) for table in self._padded_moves(sizes))
        moved = x + jnp.asarray(shift, x.dtype) @ jax.nn.one_hot(site, len(sizes), dtype=x.dtype)
        q = np.array(sizes, x.dtype)
        return jnp.where(moved >= q, moved - q, moved), shift.any(axis=-1)


@dataclass(frozen=True)
class Blocks(Shifted):
    """One component for each block of sites, which holds all the states of those sites.

    Attributes:
        blocks: the blocks, or None for all pairs of sites.
        cover: whether each site that is in no block is a block on its own.
    """

    blocks: tuple[tuple[int, ...], ...] | None
    cover: bool = False

    def _groups(self, sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
        groups = list(combinations(range(len(sizes)), 2) if self.blocks is None else self.blocks)
        if not self.cover:
            return groups
        uncovered = set(range(len(sizes))).difference(*groups)
        return groups + [(site,) for site in sorted(uncovered)]

    def count(self, sizes: tuple[int, ...]) -> int:
        check_sites(self.blocks or (), sizes)
        groups = self._groups(sizes)
        for block in groups:
            if math.prod(sizes[i] for i in block) > MAX_MEMBERS:
                raise InputError(f"The block {block} has over {MAX_MEMBERS:,} states. Use smaller blocks.")
        return len(groups)

    def moves(self, sizes: tuple[int, ...]) -> list[tuple[Sequence[int], np.ndarray]]:
        return [(block, all_states([sizes[i] for i in block])[1:]) for block in self._groups(sizes)]

    def ratio(self, energy: Energy, x: Array, components: Any = slice(None)) -> Ratio:
        """R by the model's fastest route for the chosen blocks."""
        site, shift = (pick(table, components) for table in self._padded_moves(energy.sizes))
        moved = x[site][:, None] + shift.astype(x.dtype)
        q = pick(np.array(energy.sizes, x.dtype), site)[:, None]
        blocks = (x, site, jnp.where(moved >= q, moved - q, moved))
        return Ratio.from_energy_differences(energy.changes(energy.route(*blocks), *blocks), shift.any(axis=-1))


@dataclass(frozen=True)
class HammingBall(Shifted):
    """One component: all the states that differ from x at no more than `radius` sites."""

    radius: int

    def count(self, sizes: tuple[int, ...]) -> int:
        by_distance = np.ones(1)  # the number of states at each distance from x
        for q in sizes:
            by_distance = np.convolve(by_distance, [1, q - 1])[: self.radius + 1].clip(max=1e30)
        if by_distance.sum() > MAX_MEMBERS:
            raise InputError(f"A ball of radius {self.radius} here has over {MAX_MEMBERS:,} states. Use a smaller one.")
        return 1

    def partitions(self, sizes: tuple[int, ...]) -> bool:
        return self.radius >= len(sizes)

    def moves(self, sizes: tuple[int, ...]) -> list[tuple[Sequence[int], np.ndarray]]:
        everywhere = range(len(sizes))
        changes = [
            (list(sites), shifts)
            for distance in range(1, min(self.radius, len(sizes)) + 1)
            for sites in combinations(everywhere, distance)
            for shifts in product(*(range(1, sizes[i]) for i in sites))
        ]
        table = np.zeros((len(changes), len(sizes)), np.int16)
        for row, (sites, shifts) in zip(table, changes, strict=True):
            row[sites] = shifts
        return [(everywhere, table)]


@dataclass(frozen=True)
class Transpositions(Neighborhood):
    """One component for each pair of sites, or each `adjacent` pair: x with their states swapped."""

    adjacent: bool

    def _pairs(self, d: int) -> np.ndarray:
        return np.column_stack((np.arange(d - 1), np.arange(1, d)) if self.adjacent else np.triu_indices(d, 1))

    def count(self, sizes: tuple[int, ...]) -> int:
        if len(set(sizes)) > 1 or len(sizes) < 2:
            raise InputError("Transpositions need two or more sites, all with the same number of states.")
        return len(self._pairs(len(sizes)))

    def pairs_only(self, sizes: tuple[int, ...]) -> bool:
        return True

    def members(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Array, Any]:
        i, j = pick(self._pairs(len(sizes)), components).T[..., None]
        place = jnp.arange(len(sizes))
        return jnp.where(place == i, x[j], jnp.where(place == j, x[i], x))[:, None], x[i] != x[j]

    def ratio(self, energy: Energy, x: Array, components: Any = slice(None)) -> Ratio:
        """R by the model's fastest route for the chosen pairs."""
        site = pick(self._pairs(len(x)), components)
        states = x[site]
        blocks = (x, site, states[:, None, ::-1])
        changes = energy.changes(energy.route(*blocks), *blocks)
        return Ratio.from_energy_differences(changes, states[:, :1] != states[:, 1:])


def blocks(groups: Iterable[Iterable[int]]) -> Neighborhood:
    """One component per group of site numbers: all values of those sites. Groups may overlap and differ in size.

    >>> import ebmjax as ebm
    >>> model, estimator = ebm.Ising(3), ebm.contrastive(blocks([[0, 1], [2]]))
    >>> (1 / ebm.ratio(model, estimator, model.params, [0, 0, 0])).round().tolist()  # the sets' sizes
    [4.0, 2.0]
    """
    return Blocks(site_lists(groups, "blocks"))


def pairs(graph: Any = None, labels: Sequence[str] | None = None) -> Neighborhood:
    """One block per pair of sites, or per edge of a graph. A site without an edge is a block on its own.

    `labels` are the sites' names, for a graph whose nodes are names.
    """
    if graph is None:
        return Blocks(None, cover=True)
    edges = edge_list(graph, None if labels is None else len(labels), labels)
    return Blocks(tuple(map(tuple, edges.tolist())), cover=True)


def hamming_ball(radius: int = 1) -> Neighborhood:
    """One component: all states that differ from x in at most `radius` sites. Balls overlap: it is inconsistent."""
    if not isinstance(radius, int | np.integer) or radius < 1:
        raise InputError(f"radius must be a whole number, at least 1; got {radius!r}.")
    return HammingBall(int(radius))


def transpositions(*, adjacent: bool = False) -> Neighborhood:
    """One pair per two sites, or per two adjacent ones: x, and x with their states swapped.

    Swaps keep the number of sites in each state, so they say nothing of terms that depend on those numbers alone.
    """
    return Transpositions(adjacent)
