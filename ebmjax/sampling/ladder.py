"""A ladder of inverse temperatures, from β = 0 to β = 1: its swaps and its tuning (Syed et al., 2022).

Even and odd pairs of rungs swap in turn, so a state keeps its direction until a swap is refused.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array


def count_rungs(sizes: Sequence[int]) -> int:
    """Enough for about half of the swaps to succeed. The energy's spread grows as the root of the entropy."""
    return min(max(math.ceil(1.5 * math.sqrt(sum(map(math.log, sizes)))), 6), 64)


def swapped(key: Array, parity: Array, betas: Array, energies: Array) -> tuple[Array, Array]:
    """The rung that each takes its state from, [R], and each adjacent pair's chance of refusing a swap, [R − 1]."""
    rungs = jnp.arange(len(betas))
    log_ratios = jnp.diff(betas) * jnp.diff(energies)
    chances = jnp.exp(jnp.minimum(jnp.where(jnp.isnan(log_ratios), 0, log_ratios), 0))  # NaN if both are forbidden
    swaps = (jax.random.uniform(key, chances.shape, chances.dtype) < chances) & (rungs[:-1] % 2 == parity)
    return rungs + jnp.pad(swaps, (0, 1)) - jnp.pad(swaps, (1, 0)), 1 - chances


def retuned(betas: Array, refusals: Array) -> Array:
    """The ladder on which all pairs would refuse equally often, given how often they did on this one."""
    barrier = jnp.pad(jnp.cumsum(refusals + 0.01), (1, 0))
    even = jnp.linspace(0, barrier[-1], len(betas), dtype=betas.dtype)
    return jnp.interp(even, barrier, betas).at[-1].set(1)
