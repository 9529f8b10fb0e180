"""Where chains start, and whether they have forgotten it. These functions take NumPy or JAX arrays."""

from typing import Any

import jax
import numpy as np

from .gibbs import Record

MIXED = 1.1  # the largest R̂
RENEWED = 0.9  # the least share of a tempered chain's states that must have been at β = 0
PROBES = 4  # pairs of chains

_STUCK = 2


def opposite_pairs(x: Any, sizes: Any) -> Any:
    """Each of the states [B, D], followed by its opposite. Random ones then tend to fall into different modes."""
    return x.__array_namespace__().stack([x, np.array(sizes, x.dtype) - 1 - x], axis=1).reshape(-1, x.shape[1])


def r_hat(record: Record, kinds: np.ndarray) -> Any:
    """The largest potential scale reduction over the sites and the energy, from successive pairs of chains.

    It is near 1 when a pair's two chains differ no more than each varies. All pairs are pooled, since one alone is
    noisy. But some that are plainly stuck must not hide among the rest, so above 2 one of the pairs' `kinds` counts on
    its own.
    """
    xp = record.mean.__array_namespace__()
    mean, variance = (a.reshape(len(kinds), 2, -1) for a in (record.mean, record.variance))
    between, within = (mean[:, 0] - mean[:, 1]) ** 2 / 2, (variance + 1e-12 * (1 + mean**2)).mean(axis=1)

    pooled = xp.sqrt(1 + xp.max(between.sum(axis=0) / within.sum(axis=0)))
    alone = xp.sqrt(1 + xp.max(_by_kind(between, kinds) / _by_kind(within, kinds)))
    return xp.where(alone > _STUCK, xp.maximum(pooled, alone), pooled)


def least_renewed(record: Record, kinds: np.ndarray) -> Any:
    """The least, over the kinds of pair, of the share of their draws that owe nothing to their starts."""
    return (_by_kind(record.renewed.reshape(-1, 2).mean(axis=1), kinds) / np.bincount(kinds)).min()


def _by_kind(values: Any, kinds: np.ndarray) -> Any:
    """The sums of the pairs' values."""
    if isinstance(values, jax.Array):
        return jax.ops.segment_sum(values, kinds, kinds.max() + 1)
    sums = np.zeros((kinds.max() + 1, *values.shape[1:]))
    np.add.at(sums, kinds, values)
    return sums
