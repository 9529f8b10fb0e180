"""Weights that keep a family's many close relatives from counting as many observations."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...engine.reduction import chunk_budget
from ...models.shortcuts.products import has_tensor_cores
from ...runtime.programs import program
from ...runtime.progress import Progress


def identity_weights(x: np.ndarray, identity: float, progress: Progress) -> np.ndarray:
    """Each sequence's weight: one over the number that match it in at least the share `identity` of the columns.

    A sequence counts as its own match. `x` is [sequences, columns], and is compared a pair of blocks at a time.
    """
    sequences, columns = x.shape
    states = int(x.max()) + 1
    largest_block = int(np.clip(chunk_budget() // (columns * states), 64, math.isqrt(chunk_budget())))
    block_count = math.ceil(sequences / largest_block)
    block_size = math.ceil(sequences / block_count)
    # Padding matches nothing, not even itself.
    padded = np.pad(x, [(0, block_count * block_size - sequences), (0, 0)], constant_values=-1)
    blocks = jax.device_put(np.split(padded, block_count))
    fewest_matches = math.ceil(identity * columns - 1e-9)
    relatives = np.zeros((block_count, block_size))
    for i in range(block_count):
        progress.update("reweighting", 1 - (1 - i / block_count) ** 2)
        counts = jax.device_get([_count_relatives(blocks[i], other, fewest_matches, states) for other in blocks[i:]])
        relatives[i] += sum(of_this_block for of_this_block, _ in counts)
        relatives[i + 1 :] += np.reshape([of_later_block for _, of_later_block in counts[1:]], (-1, block_size))
    return 1 / relatives.ravel()[:sequences]


@partial(program, static_argnames="states")
def _count_relatives(first: Array, second: Array, fewest_matches: int, states: int) -> tuple[Array, Array]:
    """For each sequence of each block, the number of the other block's that match it in so many columns."""
    # Zeros and ones are exact at any precision, and so are their sums in float32.
    dtype = jnp.bfloat16 if has_tensor_cores() else jnp.float32
    a, b = (jax.nn.one_hot(rows, states, dtype=dtype).reshape(len(rows), -1) for rows in (first, second))
    is_close = jnp.dot(a, b.T, preferred_element_type=jnp.float32) >= fewest_matches
    return is_close.sum(axis=1), is_close.sum(axis=0)
