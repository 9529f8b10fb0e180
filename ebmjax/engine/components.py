"""Work on the components of one row, a chunk at a time, so that a row of any length takes bounded memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..limits import limits
from ..runtime.cost import PROBE_ROWS, measure
from .reduction import chunk_budget

# `function(shared, row, components)` gives a pytree with a leading axis for the components, which are `slice(None)` or
# an array of their numbers. `shared` is the same for all rows. The function keys JAX's cache of traces, so it should be
# a module's own function and no closure.
ComponentFunction = Callable[[Any, Any, Any], Any]

# A row gets this share of the memory of a chunk of rows, since its derivatives take several times as much.
_ROW_SHARE = 1 / 4
# A row is taken whole up to this share. Chunks are evaluated twice for a gradient, and cannot read all sites at once.
_UNCHUNKED_SHARE = 2
# The chunks together may write this many times the numbers that all the components at once would.
_MOST_REPETITION = 3


def map_components(function: ComponentFunction, shared: Any, row: Any, count: int, chosen: Any = slice(None)) -> Any:
    """`function(shared, row, chosen)` for all of a row's `count` components, or for an array of `chosen` ones.

    They are taken in chunks if they need much memory. A derivative then also keeps one chunk's results at a time.
    """
    is_all = isinstance(chosen, slice)
    count = count if is_all else len(chosen)
    size = _chunk_size(function, shared, row, count, is_all)
    if size == count:
        return function(shared, row, chosen)
    chunks = math.ceil(count / size)
    places = jnp.minimum(jnp.arange(chunks * size), count - 1).reshape(chunks, size)  # The last one fills its chunk.
    results = lax.map(jax.checkpoint(partial(function, shared, row)), places if is_all else chosen[places])
    return jax.tree.map(lambda array: array.reshape(chunks * size, *array.shape[2:])[:count], results)


def _chunk_size(function: ComponentFunction, shared: Any, row: Any, count: int, is_all: bool) -> int:
    """How many components to take at once. It is `count` if they all fit, or if chunks would not save memory.

    Every chunk repeats the work that its components share, which is most of the work of some shortcuts. Chunks are
    made large enough for that to matter little.
    """
    if count == 1:
        return count
    shared = jax.tree.map(_shape, shared)
    rows = jax.tree.map(lambda array: _shape(array, PROBE_ROWS), row)

    def memory(size: int | None) -> float:
        components = None if size is None else jax.ShapeDtypeStruct((size,), jnp.int32)
        return measure(_on_rows.trace(function, shared, rows, components).jaxpr).memory

    whole = memory(None if is_all else count)
    # Under a derivative, each chunk adds up a gradient as large as `shared`.
    budget = chunk_budget(output=sum(leaf.size for leaf in jax.tree.leaves(shared)))
    allowed = min(_ROW_SHARE * budget, limits().row_numbers)
    if whole <= min(_UNCHUNKED_SHARE * budget, 2 * limits().row_numbers):
        return count
    while whole > 2 * allowed:
        size = max(int(count * allowed / whole), 1)
        allowed = memory(size)
        if allowed * count <= _MOST_REPETITION * whole * size:
            return size
    return count


def _shape(array: Any, *leading: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*leading, *jnp.shape(array)), jnp.result_type(array))


@partial(jax.jit, static_argnums=0)
def _on_rows(function: ComponentFunction, shared: Any, rows: Any, components: Any) -> Any:
    """The function on many rows, which shows the memory that is a row's own. It is only ever traced."""
    chosen = slice(None) if components is None else components
    return jax.vmap(lambda row: function(shared, row, chosen))(rows)
