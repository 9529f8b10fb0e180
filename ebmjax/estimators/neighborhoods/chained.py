"""Chains of sites, whose states are summed by variable elimination."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...elimination import EliminationPlan, plan_elimination
from ...errors import InputError
from ...models import Model
from ...models.energy import Energy
from ...models.tracing.checks import require_real_numbers
from ..log_ratio import Ratio
from .base import Neighborhood, check_sites, pick, site_lists
from .chain_factors import ChainFactors, chain_factors
from .listed import MAX_MEMBERS, Blocks

_TRIALS_PER_CHAIN = 8  # random changes on which a chain's structure is checked
_LARGEST_CHANGE = 1e6  # A float32 difference of energies this large has no decimals left.


@dataclass(frozen=True)
class Chains(Neighborhood):
    """One component for each chain of sites, summed given the other sites."""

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

    def _factors(self, model: Model, y: Any) -> dict[tuple[int, int], ChainFactors] | None:
        """The factors along each chain, or None unless the model has a factor graph in which these are chains."""
        graph = model.definition.factor_graph(y)
        return None if graph is None else chain_factors(self._sites(), graph.scopes, model.sizes)

    def ratio(self, energy: Energy, x: Array, components: Any = slice(None)) -> Ratio:
        factors = self._factors(energy.model, energy.y)
        holds_every_site = [len(chain) for chain in self.chains] == [len(x)]
        if factors is not None and holds_every_site and (whole := energy.model.definition.elimination(energy.y)):
            # With no other site to hold, the tables can be summed as they are, in half the time.
            return Ratio.from_log_r((-energy(x) - whole.log_sum(energy.params, energy.y))[None][components])

        def log_r(sites: Array, factors: Any) -> Array:
            if factors is None:
                single, double = _potentials_of_shifts(energy, x, sites)
                energy_at_x = jnp.zeros((), single.dtype)
            else:
                single, double, energy_at_x = _potentials_of_factors(energy, x, sites, factors)
            exists = np.arange(single.shape[1]) < _chain_sizes(energy, sites)[:, None]
            single = jnp.where(exists, single, jnp.inf)
            if min(energy.sizes) < max(
                energy.sizes
            ):  # A factor may hold anything, even NaN, at a state that is lacking.
                double = jnp.where(exists[:-1, :, None] & exists[1:, None], double, 0)
            return -energy_at_x - _chain_plan(*single.shape).log_sum([single, double])

        chosen = jax.tree.map(lambda rows: pick(rows, components), (self._sites(), factors))
        return Ratio.from_log_r(jax.vmap(log_r)(*chosen))

    def check(self, model: Model, y: Any) -> None:
        self.count(model.sizes)
        if self._factors(model, y) is None:
            model.definition.check_once(self, partial(self._check_structure, model), y)

    def _check_structure(self, model: Model, y: Any, tolerance: float) -> None:
        """Raise `InputError` unless the potentials give the energy of random changes to each chain, at a random θ."""
        require_real_numbers(model.definition, "a neighborhood of chains")
        rng = np.random.default_rng(0)
        sizes = np.array(model.sizes)
        sites = self._sites()
        energy = Energy.at(model, jnp.asarray(model.definition.layout.start + 0.3 * rng.normal(size=model.size)), y)
        place = np.arange(sites.shape[1])

        def faults(x: Array, chain: Array, shift: Array) -> tuple[Array, Array]:
            single, double = _potentials_of_shifts(energy, x, chain)
            other = (x + shift @ jax.nn.one_hot(chain, len(x))) % sizes
            change = energy(other) - energy(x)
            error = change - single[place, shift].sum() - double[place[:-1], shift[:-1], shift[1:]].sum()
            is_lost = ~(abs(double).max() < _LARGEST_CHANGE) & ~jnp.isnan(energy(x))
            return abs(error) > tolerance * (1 + abs(single).sum()), is_lost

        chain = np.tile(sites, (_TRIALS_PER_CHAIN, 1))
        x = rng.integers(0, sizes, (len(chain), len(sizes))).astype(float)
        shift = rng.integers(0, sizes[chain]) * (chain >= 0)
        shift[: len(sites)] = sites >= 0  # every site at once shows any pair that interacts
        wrong, is_lost = jax.jit(lambda *trials: jax.lax.map(lambda trial: faults(*trial), trials))(x, chain, shift)
        if is_lost.any():
            raise InputError(
                "This energy forbids some states, by an infinite or huge value. No factor graph was derived from it, "
                "so its chains would be summed from differences of whole energies, which such a value swamps. Write "
                "the energy as a sum of small terms and leave derive=True, or use blocks."
            )
        if wrong.any():
            raise InputError(
                f"In this model, sites of the chain {self.chains[int(wrong.argmax()) % len(sites)]} interact that are "
                "not adjacent in it, so dynamic programming cannot sum it. Follow the model's graph, or use blocks."
            )


@lru_cache(maxsize=16)
def _chain_plan(length: int, states: int) -> EliminationPlan:
    """The plan for a chain with a factor on each site, and one on each link."""
    places = np.arange(length)
    plan = plan_elimination([places[:, None], np.column_stack([places[:-1], places[1:]])], [states] * length, math.inf)
    assert plan is not None  # there is no limit on its cells
    return plan


def _chain_sizes(energy: Energy, sites: Array) -> Array:
    """The number of states of each of a chain's `sites` [L]. Padding has one."""
    return jnp.where(sites >= 0, jnp.asarray(energy.sizes)[sites], 1)


def _potentials_of_factors(
    energy: Energy, x: Array, sites: Array, factors: dict[tuple[int, int], ChainFactors]
) -> tuple[Array, Array, Array]:
    """The energies of a chain's sites [L, Q] and links [L − 1, Q, Q] given the other sites, and their sum at x."""
    graph = energy.model.definition.factor_graph(energy.y)
    assert graph is not None  # the `factors` are its
    tables = graph.tables(energy.params, energy.y)
    states = x.astype(jnp.int32)
    q = max(energy.sizes)
    potentials = {1: jnp.zeros((len(sites), q), x.dtype), 2: jnp.zeros((len(sites) - 1, q, q), x.dtype)}
    for (number, span), group in factors.items():
        table = jnp.asarray(tables[number], x.dtype)
        potentials[span] = group.add_to(potentials[span], graph.scopes[number], table, states)
    single, double = potentials.values()
    path = jnp.where(sites >= 0, states[sites], 0)
    places = np.arange(len(sites))
    return single, double, single[places, path].sum() + double[places[:-1], path[:-1], path[1:]].sum()


def _potentials_of_shifts(energy: Energy, x: Array, sites: Array) -> tuple[Array, Array]:
    """The energy along one chain, from L·Q² whole energies, in terms of shifts of its `sites` [L] from x.

    Returns the change from shifting one site [L, Q], and the further change from shifting two adjacent sites together
    [L − 1, Q, Q].
    """
    shifted = x[sites, None].astype(int) + np.arange(max(energy.sizes))
    states = (shifted % _chain_sizes(energy, sites)[:, None]).astype(x.dtype)
    moves = (states - x[sites, None])[..., None] * jax.nn.one_hot(sites, len(x), dtype=x.dtype)[:, None]
    after = jnp.vectorize(lambda move: energy(x + move), signature="(d)->()")
    at_x = energy(x)
    single = jnp.pad(after(moves[:, 1:]) - at_x, [(0, 0), (1, 0)])
    double = after(moves[:-1, 1:, None] + moves[1:, None, 1:]) - at_x - single[:-1, 1:, None] - single[1:, None, 1:]
    return single, jnp.pad(double, [(0, 0), (1, 0), (1, 0)])


def chains(groups: Iterable[Iterable[int]]) -> Neighborhood:
    """One component per chain of site numbers: all its labels given the other sites, summed by dynamic programming.

    A chain of L sites costs about L·q² table entries, or as many whole energies if the energy is not a sum of small
    factors. Within it only adjacent sites may interact, which is checked.
    """
    return Chains(site_lists(groups, "chains"))
