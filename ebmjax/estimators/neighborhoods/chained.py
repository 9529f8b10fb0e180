"""Chains of sites, whose states are summed by dynamic programming."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError
from ...models import Model
from ...models.energy import Energy
from ...models.tracing.checks import require_real_numbers
from ..log_ratio import Ratio
from .base import Neighborhood, check_sites, pick, site_lists
from .listed import MAX_MEMBERS, Blocks

_TRIALS_PER_CHAIN = 8  # random changes on which a chain's structure is checked


@dataclass(frozen=True)
class Chains(Neighborhood):
    """One component for each chain of sites, summed by the forward recursion."""

    chains: tuple[tuple[int, ...], ...]

    def count(self, sizes: tuple[int, ...]) -> int:
        check_sites(self.chains, sizes)
        return len(self.chains)

    def pairs_only(self, sizes: tuple[int, ...]) -> bool:
        return all([sizes[i] for i in chain] == [2] for chain in self.chains)

    def members(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Array, Any]:
        if any(math.prod(sizes[i] for i in chain) > MAX_MEMBERS for chain in self.chains):
            raise InputError(
                f"A set of over {MAX_MEMBERS:,} states cannot be listed. Use a smaller model of this kind."
            )
        return Blocks(self.chains).members(sizes, x, components)

    def _sites(self) -> np.ndarray:
        """The sites of each chain, [C, L], padded with −1."""
        length = max(2, *map(len, self.chains))
        return np.array([np.pad(chain, (0, length - len(chain)), constant_values=-1) for chain in self.chains])

    def _potentials(self, energy: Energy, x: Array, sites: Array) -> tuple[Array, Array, Any]:
        """The energy along one chain, in terms of shifts of its `sites` [L] from their states in x.

        Returns the change from shifting one site [L, Q], the further change from shifting two adjacent sites together
        [L − 1, Q, Q], and a mask [L, Q] of the shifts that exist.
        """
        q = jnp.where(sites >= 0, jnp.asarray(energy.sizes)[sites], 1)
        shifts = np.arange(max(energy.sizes))
        exists = shifts < q[:, None]
        states = ((x[sites, None].astype(int) + shifts) % q[:, None]).astype(x.dtype)
        moves = (states - x[sites, None])[..., None] * jax.nn.one_hot(sites, len(x), dtype=x.dtype)[:, None]
        after = jnp.vectorize(lambda move: energy(x + move), signature="(d)->()")
        at_x = energy(x)
        single = jnp.pad(after(moves[:, 1:]) - at_x, [(0, 0), (1, 0)])
        double = after(moves[:-1, 1:, None] + moves[1:, None, 1:]) - at_x - single[:-1, 1:, None] - single[1:, None, 1:]
        return single, jnp.pad(double, [(0, 0), (1, 0), (1, 0)]), exists

    def ratio(self, energy: Energy, x: Array, components: Any = slice(None)) -> Ratio:
        def log_r(sites: Array) -> Array:
            single, double, exists = self._potentials(energy, x, sites)
            single = jnp.where(exists, single, jnp.finfo(x.dtype).max / 4)

            def forward(message: Array, link: tuple[Array, Array]) -> tuple[Array, None]:
                return jax.nn.logsumexp(message[:, None] - link[0], axis=0) - link[1], None

            return -jax.nn.logsumexp(jax.lax.scan(forward, -single[0], (double, single[1:]))[0])

        return Ratio.from_log_r(jax.vmap(log_r)(pick(self._sites(), components)))

    def check(self, model: Model, y: Any) -> None:
        self.count(model.sizes)
        model.definition.check_once(self, partial(self._check_structure, model), y)

    def _check_structure(self, model: Model, y: Any, tolerance: float) -> None:
        """Raise `InputError` unless the potentials give the energy of random changes to each chain, at a random θ."""
        require_real_numbers(model.definition, "a neighborhood of chains")
        rng = np.random.default_rng(0)
        sizes = np.array(model.sizes)
        sites = self._sites()
        energy = Energy.at(model, jnp.asarray(model.definition.layout.start + 0.3 * rng.normal(size=model.size)), y)
        place = np.arange(sites.shape[1])

        def mismatch(x: Array, chain: Array, shift: Array) -> Array:
            single, double, _ = self._potentials(energy, x, chain)
            other = (x + shift @ jax.nn.one_hot(chain, len(x))) % sizes
            change = energy(other) - energy(x)
            error = change - single[place, shift].sum() - double[place[:-1], shift[:-1], shift[1:]].sum()
            return abs(error) > tolerance * (1 + abs(single).sum())

        chain = np.tile(sites, (_TRIALS_PER_CHAIN, 1))
        x = rng.integers(0, sizes, (len(chain), len(sizes))).astype(float)
        shift = rng.integers(0, sizes[chain]) * (chain >= 0)
        shift[: len(sites)] = sites >= 0  # every site at once shows any pair that interacts
        wrong = jax.jit(lambda *trials: jax.lax.map(lambda trial: mismatch(*trial), trials))(x, chain, shift)
        if wrong.any():
            raise InputError(
                f"In this model, sites of the chain {self.chains[int(wrong.argmax()) % len(sites)]} interact that are "
                "not adjacent in it, so dynamic programming cannot sum it. Follow the model's graph, or use blocks."
            )


def chains(groups: Iterable[Iterable[int]]) -> Neighborhood:
    """One component per chain of site numbers: all its labels given the other sites, summed by dynamic programming.

    A chain of L sites costs about L·q² energies, not q^L. Within it only adjacent sites may interact, which is checked.
    """
    return Chains(site_lists(groups, "chains"))
