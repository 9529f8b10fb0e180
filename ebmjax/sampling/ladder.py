"""The ladder of inverse temperatures in parallel tempering: its swaps and its tuning (Syed et al., 2022).

Its R rungs run from β = 0 to β = 1. Even and odd pairs of adjacent rungs swap their states in turn, so a state keeps
moving in one direction until a swap is refused.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

_MIN_RUNGS = 6
_MAX_RUNGS = 64
_MIN_REFUSAL = 0.01  # added to each pair's rate, so that rungs stay distinct where no swap was refused


def count_rungs(sizes: Sequence[int]) -> int:
    """Enough rungs for about half of the swaps to succeed. The energy's spread grows as the root of the entropy."""
    largest_entropy = sum(map(math.log, sizes))
    return min(max(math.ceil(1.5 * math.sqrt(largest_entropy)), _MIN_RUNGS), _MAX_RUNGS)


def swapped(key: Array, parity: Array, betas: Array, energies: Array) -> tuple[Array, Array]:
    """One round of Metropolis swaps between the even (`parity` 0) or the odd pairs of adjacent rungs.

    Returns:
        The rung from which each rung takes its state, [R], and each pair's probability of refusing a swap, [R − 1].
    """
    rungs = jnp.arange(len(betas))
    log_ratios = jnp.diff(betas) * jnp.diff(energies)
    log_ratios = jnp.where(jnp.isnan(log_ratios), 0, log_ratios)  # NaN if both states are forbidden
    acceptances = jnp.exp(jnp.minimum(log_ratios, 0))
    swaps = (jax.random.uniform(key, acceptances.shape, acceptances.dtype) < acceptances) & (rungs[:-1] % 2 == parity)
    return rungs + jnp.pad(swaps, (0, 1)) - jnp.pad(swaps, (1, 0)), 1 - acceptances


def retuned(betas: Array, refusals: Array) -> Array:
    """The β at which all pairs of rungs would refuse swaps equally often, given their rates at these `betas`."""
    cumulative_refusals = jnp.pad(jnp.cumsum(refusals + _MIN_REFUSAL), (1, 0))
    even = jnp.linspace(0, cumulative_refusals[-1], len(betas), dtype=betas.dtype)
    return jnp.interp(even, cumulative_refusals, betas).at[-1].set(1)
