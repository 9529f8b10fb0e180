"""Chains that start at an observed image or network, under any kernel.

If the model is true, the observation is a draw from it, so such chains need little burn-in. One row's likelihood, its
errors from draws and its check all use them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..models import Model
from ..models.energy import Energy
from ..runtime.programs import program
from .chains import Chains, advance
from .kernels import Gibbs, Kernel, choose_kernel, metropolis, sweep_time

CHAINS = 32
_TUNING_SWEEPS = 8
_MOST_SPARSE_DENSITY = 0.1  # the largest share of ties in a network that counts as sparse
_SITES_PER_PROPOSAL = 8  # a sweep of `tie_or_dyad` makes one proposal for this many sites
_LEAST_GAIN = 4  # It replaces Gibbs if its sweep is this many times faster, as when each site costs a whole energy.
_MOST_SHARE_BETWEEN_CHAINS = 0.2  # of a statistic's variance, in chains that have mixed


class Draw(NamedTuple):
    """The states `x` [B, D] of B chains, their `statistics` −∂E/∂θ [B, P], and their `energies` [B]."""

    x: Any
    statistics: Any
    energies: Any


class RowChains:
    """Chains that share one tuning of their kernel. Use them within the precision of their states.

    Args:
        kernel: a result of `choose_kernel` or `kernel_for_row`.
        x: each chain's first states, as floats, [B, D]. Assign to this attribute to start again elsewhere.
        y: a row of y for each chain, or None.
        clamped: a mask [B, D] of the sites that keep their states, or None.
    """

    def __init__(self, model: Model, kernel: Kernel, key: Array, x: np.ndarray, y: Any, clamped: Any) -> None:
        self.model = model
        self.x: Any = x
        self._key = key
        self._chains = jax.device_get(Chains.at(x, y, clamped, kernel=kernel))
        self._sweeps = 0

    @classmethod
    def of_row(
        cls, model: Model, kernel: Kernel, seed: int, x: np.ndarray, y: Any, count: int = CHAINS
    ) -> "tuple[RowChains, RowChains | None]":
        """Free chains at one row x [D], and chains that hold its observed cells, or None if it lacks no cell.

        A missing cell is −1, and starts in state 0. y is [1, …] or None.
        """
        starts = np.tile(x.clip(0), (count, 1))
        y = None if y is None else np.repeat(y, count, axis=0)
        key = jax.random.key(seed)
        if x.min() >= 0:
            return cls(model, kernel, key, starts, y, None), None
        is_observed = np.tile(x >= 0, (count, 1))
        # A mask that clamps nothing lets both sets share one program. They share their random numbers too, so that much
        # of the noise cancels in the difference of each pair of chains.
        free = cls(model, kernel, key, starts, y, np.zeros_like(is_observed))
        return free, cls(model, kernel, key, starts, y, is_observed)

    def advance(self, theta: np.ndarray, sweeps: int, *, tunes: bool = False) -> Draw:
        """Run every chain for this many sweeps, which may be 0. Draws are exact only while the kernel is not tuned."""
        chains = self._chains._replace(x=self.x[:, None])
        theta = np.asarray(theta, self.x.dtype)
        draw, tuning = jax.device_get(
            _advance(self.model, theta, self._key, chains, sweeps, self._sweeps, sweeps if tunes else 0)
        )
        self.x = draw.x
        self._chains = chains._replace(tuning=tuning)
        self._sweeps += sweeps
        return Draw(draw.x, draw.statistics.astype(float), draw.energies.astype(float))

    def tune(self, theta: np.ndarray) -> None:
        """Tune the kernel for the chains' present states, and leave the chains there."""
        starts = self.x
        for _ in range(_TUNING_SWEEPS if jax.tree.leaves(self._chains.tuning) else 0):
            self.advance(theta, 1, tunes=True)
            self.x = starts


@program
def _advance(
    model: Model, theta: Array, key: Array, chains: Chains, sweeps: int, done: int, tuning_sweeps: int
) -> tuple[Draw, Any]:
    """The chains' draw after the sweeps, and their pooled tuning."""
    chains = advance(model, theta, key, chains, sweeps, done, tuning_sweeps).pooled()

    def draw(x: Array, y: Any) -> Draw:
        energy, gradient = jax.value_and_grad(lambda theta: Energy.at(model, theta, y)(x))(theta)
        return Draw(x, -gradient, energy)

    return jax.vmap(draw)(chains.x[:, 0], chains.y), chains.tuning


def kernel_for_row(model: Model, kernel: Kernel | None, x: np.ndarray, y: Any) -> Kernel:
    """The given kernel, or else the default for chains near the row x [D]. y is [1, …] or None.

    That is the usual default, except in a sparse network in which Gibbs would spend a whole energy on each absent tie.
    """
    y = None if y is None else y[0]
    chosen = choose_kernel(model, kernel, y)
    is_sparse = max(model.sizes) == 2 and x[x >= 0].mean() <= _MOST_SPARSE_DENSITY
    if kernel is not None or not isinstance(chosen, Gibbs) or not is_sparse or model.definition.is_built_in:
        return chosen
    by_ties = choose_kernel(model, metropolis(tie_or_dyad, max(len(x) // _SITES_PER_PROPOSAL, 1)), y)
    return by_ties if sweep_time(model, chosen, y) > _LEAST_GAIN * sweep_time(model, by_ties, y) else chosen


def tie_or_dyad(key: Array, x: Array) -> tuple[Array, Array]:
    """A proposal that flips one site: half of the time any site, and otherwise one of those that are 1."""
    coin, position = jax.random.uniform(key, (2,), x.dtype)
    ties = x.sum()
    any_site = (position * len(x)).astype(jnp.int32)
    tied_site = jnp.sum(x.cumsum() <= position * ties, dtype=jnp.int32)
    site = jnp.minimum(jnp.where((coin < 0.5) | (ties == 0), any_site, tied_site), len(x) - 1)

    def probability(state: Array, ties: Array) -> Array:
        return jnp.where(ties == 0, 1 / len(x), (1 / len(x) + state / jnp.maximum(ties, 1)) / 2)

    old = x[site]
    new = 1 - old
    return x.at[site].set(new), jnp.log(probability(new, ties + new - old) / probability(old, ties))


def have_mixed(statistics: np.ndarray) -> bool:
    """Whether each chain holds about five independent draws of every one of the statistics, [draws, chains, K]."""
    rounding = 1e-12 * statistics.mean(axis=(0, 1)) ** 2
    between_chains = statistics.mean(axis=0).var(axis=0)
    return bool(np.all(between_chains <= _MOST_SHARE_BETWEEN_CHAINS * statistics.var(axis=(0, 1)) + rounding))
