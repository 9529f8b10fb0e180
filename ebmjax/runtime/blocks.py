"""Statistics of many rows, computed a block at a time by the same code in NumPy and in JAX."""

from collections.abc import Callable
from functools import reduce
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def padded(tree: Any, length: int, mode: str) -> Any:
    """Lengthen each array's first axis: with copies of its last row if `mode` is "edge", or zeros if "constant"."""

    def pad(array: Any) -> Any:
        if len(array) == length:
            return array
        xp: Any = np if isinstance(array, np.ndarray) else jnp
        return xp.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1), mode)

    return jax.tree.map(pad, tree)


def fold_blocks(
    statistic: Callable[[Any, Any], Any], combine: Callable[[Any, Any], Any], data: Any, weight: Any, length: int
) -> Any:
    """Combine `statistic(data, weight)` over blocks of at most `length` rows. It is not meant to be differentiated.

    `data` is a pytree of rows, and `weight` is [N] or None. In JAX, the last block is filled with weightless copies of
    the last row, and combining a result with zeros must leave it as it is.
    """
    leaf = jax.tree.leaves(data)[0]
    count = -(-len(leaf) // length)
    if count == 1:
        return statistic(data, weight)
    if isinstance(leaf, np.ndarray):
        spans = (slice(start, start + length) for start in range(0, len(leaf), length))
        return reduce(combine, (statistic(*jax.tree.map(itemgetter(span), (data, weight))) for span in spans))
    size = -(-len(leaf) // count)
    whole = (padded(data, count * size, "edge"), padded(weight, count * size, "constant"))
    blocks = jax.tree.map(lambda array: array.reshape(count, size, *array.shape[1:]), whole)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(statistic, *jax.tree.map(itemgetter(0), blocks)))
    return lax.scan(lambda total, block: (combine(total, statistic(*block)), None), zeros, blocks)[0]
