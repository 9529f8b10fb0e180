"""Weights that keep a family's many close relatives from counting as many observations."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...engine.reduction import chunk_budget
from ...models.products import has_tensor_cores
from ...runtime.programs import program
from ...runtime.progress import Progress


def identity_weights(x: np.ndarray, identity: float, progress: Progress) -> np.ndarray:
    """One over the number of rows that agree with each in at least that share of the columns, itself included."""
    (n, d), states = x.shape, int(x.max()) + 1
    blocks = -(-n // int(np.clip(chunk_budget() // (d * states), 64, math.isqrt(chunk_budget()))))
    size = -(-n // blocks)
    # Padding matches nothing, not even itself.
    parts = jax.device_put(np.split(np.pad(x, [(0, blocks * size - n), (0, 0)], constant_values=-1), blocks))
    near, least = np.zeros((blocks, size)), math.ceil(identity * d - 1e-9)
    for i in range(blocks):
        progress.update("reweighting", 1 - (1 - i / blocks) ** 2)
        sums = jax.device_get([_neighbors(parts[i], other, least, states) for other in parts[i:]])
        near[i] += sum(own for own, _ in sums)
        near[i + 1 :] += np.reshape([theirs for _, theirs in sums[1:]], (-1, size))
    return 1 / near.ravel()[:n]


@partial(program, static_argnames="states")
def _neighbors(first: Array, second: Array, least: int, states: int) -> tuple[Array, Array]:
    """Zeros and ones are exact at any precision, and so are their sums in float32."""
    dtype = jnp.bfloat16 if has_tensor_cores() else jnp.float32
    a, b = (jax.nn.one_hot(rows, states, dtype=dtype).reshape(len(rows), -1) for rows in (first, second))
    close = jnp.dot(a, b.T, preferred_element_type=jnp.float32) >= least
    return close.sum(axis=1), close.sum(axis=0)
