"""Weights that keep a family's many close relatives from counting as many observations."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine.progress import Progress
from ..engine.reduction import chunk_budget


def identity_weights(x: np.ndarray, identity: float, progress: Progress) -> np.ndarray:
    """One over the number of rows that agree with each in at least that share of the columns, itself included."""
    (n, d), states = x.shape, int(x.max()) + 1
    blocks = -(-n // int(np.clip(chunk_budget() // (d * states), 64, math.isqrt(chunk_budget()))))
    size = -(-n // blocks)
    # Padding matches nothing, not even itself.
    parts = list(map(jnp.asarray, np.split(np.pad(x, [(0, blocks * size - n), (0, 0)], constant_values=-1), blocks)))
    near, least, codes = np.zeros((blocks, size)), math.ceil(identity * d - 1e-9), np.arange(states, dtype=x.dtype)
    for i in range(blocks):
        progress.update(f"reweighting: {1 - (1 - i / blocks) ** 2:.0%}")
        sums = jax.device_get([_neighbors(parts[i], other, codes, least) for other in parts[i:]])
        near[i] += sum(own for own, _ in sums)
        near[i + 1 :] += np.reshape([theirs for _, theirs in sums[1:]], (-1, size))
    return 1 / near.ravel()[:n]


@jax.jit
def _neighbors(first: Array, second: Array, codes: Array, least: int) -> tuple[Array, Array]:
    """Sums of zeros and ones are exact at any matrix precision."""
    a, b = ((rows[..., None] == codes).reshape(len(rows), -1).astype(jnp.float32) for rows in (first, second))
    close = a @ b.T >= least
    return close.sum(axis=1), close.sum(axis=0)
