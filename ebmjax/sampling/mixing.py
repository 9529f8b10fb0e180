"""Where chains start, and whether they have mixed. These functions take NumPy or JAX arrays.

Chains come in successive pairs, whose two members start far apart. A pair's kind is an integer that it shares with the
pairs that have the same distribution and the same sort of start.
"""

from typing import Any

import jax
import numpy as np

from .chains import Record

MAX_R_HAT = 1.1  # the largest R̂ of chains that count as mixed
MIN_RENEWED = 0.9  # the least share of a tempered chain's states that must have visited β = 0
PROBE_PAIRS = 4  # the pairs of chains that are added only to look for modes in which chains get trapped

_STUCK_R_HAT = 2  # above this, the R̂ of a few pairs is too large to be noise


def opposite_pairs(x: Any, sizes: Any) -> Any:
    """Each of the states [B, D] followed by its opposite, q − 1 − x. The two tend to fall into different modes."""
    opposites = np.array(sizes, x.dtype) - 1 - x
    return x.__array_namespace__().stack([x, opposites], axis=1).reshape(-1, x.shape[1])


def r_hat(means: Any, variances: Any, kinds: np.ndarray) -> Any:
    """The largest potential scale reduction R̂, from each chain's means and variances of K quantities, [chains, K].

    It is near 1 when a pair's two chains differ no more than each varies. All pairs are pooled, since one alone is
    noisy. But pairs that are plainly stuck must not hide among the rest, so the R̂ of a single kind counts if it is
    above 2.
    """
    xp = means.__array_namespace__()
    means = means.reshape(len(kinds), 2, -1)
    variances = variances.reshape(len(kinds), 2, -1)
    between = (means[:, 0] - means[:, 1]) ** 2 / 2
    within = (variances + 1e-12 * (1 + means**2)).mean(axis=1)  # never 0, though a site may be constant

    pooled = xp.sqrt(1 + xp.max(between.sum(axis=0) / within.sum(axis=0)))
    worst_kind = xp.sqrt(1 + xp.max(_sum_by_kind(between, kinds) / _sum_by_kind(within, kinds)))
    return xp.where(worst_kind > _STUCK_R_HAT, xp.maximum(pooled, worst_kind), pooled)


def least_renewed(record: Record, kinds: np.ndarray) -> Any:
    """The share of tempered draws that have visited β = 0, for the kind of pair in which that share is least."""
    per_pair = record.renewed.reshape(-1, 2).mean(axis=1)
    return (_sum_by_kind(per_pair, kinds) / np.bincount(kinds)).min()


def _sum_by_kind(values: Any, kinds: np.ndarray) -> Any:
    """The sum of the pairs' values [pairs, …] within each kind, [kinds, …]."""
    if isinstance(values, jax.Array):
        return jax.ops.segment_sum(values, kinds, kinds.max() + 1)
    sums = np.zeros((kinds.max() + 1, *values.shape[1:]))
    np.add.at(sums, kinds, values)
    return sums
