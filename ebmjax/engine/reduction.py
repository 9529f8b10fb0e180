"""The one reduction over rows: a kernel applied to a chunk at a time, and summed."""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from ..runtime.cost import measure, probe
from ..runtime.devices import AXIS
from ..runtime.memory import device_capacity
from .rows import Rows
from .sources import Placement

Kernel = Callable[[Rows], Any]


def chunk_budget(output: int = 0) -> int:
    """How many numbers a chunk's intermediate results may hold: on a CPU about its cache, and at most 1/16 of memory.

    Each chunk also pays to add up its `output`, so a sum, and most of all a large one, gets larger chunks.
    """
    usual = min(max(2**25 if output else 2**23, 32 * output), 2**26) if jax.default_backend() == "cpu" else 2**29
    return min(usual, 1 << (device_capacity() // 128).bit_length() - 1)


def chunk_size(kernel: Kernel, rows: Rows, copies: int = 1, summed: bool = True) -> int:
    """The largest power of two of rows for which `copies` evaluations of the kernel fit the budget."""
    traced = jax.make_jaxpr(kernel)(probe(rows.bare()))
    budget = chunk_budget(summed * sum(math.prod(out.shape) for out in traced.out_avals))
    most = min(budget / (measure(traced).memory * copies), budget // 2**11)
    return min(1 << int(max(most, 1)).bit_length() - 1, len(rows.weight))


def reduce_rows(kernel: Kernel, rows: Rows, *, chunk: int | None = None, copies: int = 1) -> Any:
    """The sum of `kernel(chunk of rows)` over all chunks. The kernel applies the weights, and returns any pytree.

    It is checkpointed, so differentiating the sum keeps one chunk's intermediate results at a time. `copies` says how
    many evaluations an enclosing `vmap` runs at once.
    """
    if rows.rest is not None:
        first, *others = rows.parts()
        sums = [reduce_rows(kernel, first, chunk=chunk, copies=copies)]
        sums += [
            reduce_rows(kernel, part, chunk=chunk or _short(kernel, part, copies), copies=copies) for part in others
        ]
        return jax.tree.map(lambda *terms: sum(terms), *sums)
    if rows.placement is not None:
        return _across(partial(reduce_rows, kernel, chunk=chunk, copies=copies), rows.bare(), rows.placement)
    chunk, whole = chunk or chunk_size(kernel, rows, copies), rows.bare()
    if chunk >= len(rows.weight):
        return kernel(whole)
    count = -(-len(rows.weight) // chunk)
    chunk = -(-len(rows.weight) // count)  # equal chunks, for the least padding
    whole = whole.padded(count * chunk)

    @jax.checkpoint
    def part(i: jax.Array) -> Any:
        return kernel(jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, i * chunk, chunk), whole))

    return _summed(part, np.int32(count) if rows.used is None else -(-rows.used // chunk))


def _short(kernel: Kernel, part: Rows, copies: int) -> int | None:
    """A later part has few and costly rows, such as those that lack cells. Short chunks let a CPU skip its padding."""
    if part.used is None or part.placement is not None or jax.default_backend() != "cpu":
        return None
    return min(chunk_size(kernel, part, copies), max(len(part.weight) // 16, 1))


def _across(total_of: Kernel, rows: Rows, placement: Placement) -> Any:
    """Each device reduces its own rows, fetching them block by block if they are streamed, and the devices add up."""

    def own(rows: Rows, placement: Placement) -> Any:
        streamed = placement.block is not None
        total = _summed(lambda i: total_of(placement.fetch(rows, i)), placement.blocks) if streamed else total_of(rows)
        return total if placement.mesh is None else lax.psum(total, AXIS)

    if placement.mesh is None:
        return own(rows, placement)
    # With `check_vma`, JAX would itself sum any gradient in the kernel over the devices, and so spoil per-row scores.
    split, same = PartitionSpec(None if placement.block else AXIS), PartitionSpec()
    return jax.shard_map(own, mesh=placement.mesh, in_specs=(split, same), out_specs=same, check_vma=False)(
        rows, placement
    )


def _summed(part: Callable[[Any], Any], stop: Any) -> Any:
    start = np.int32(0)  # of the loop's own type, so that one trace of the part serves both calls
    shapes, treedef = jax.tree.flatten(jax.eval_shape(part, start))

    def add(i: jax.Array, sums: list[_Sum]) -> list[_Sum]:
        return [total.add(term) for total, term in zip(sums, jax.tree.leaves(part(i)), strict=True)]

    sums = lax.fori_loop(start, stop, add, [_Sum.zero(shape) for shape in shapes])
    return jax.tree.unflatten(treedef, [running.total for running in sums])


def fold_rows(kernel: Kernel, combine: Callable[[Any, Any], Any], rows: Rows, length: int) -> Any:
    """`combine` the kernel's results on blocks of at most that length, in NumPy or in JAX as the rows are.

    It serves statistics that need no derivative. Combining a result with zeros must leave it as it is.
    """
    rows = rows.bare()
    count = -(-len(rows.weight) // length)
    if count == 1:
        return kernel(rows)
    if isinstance(rows.weight, np.ndarray):
        blocks = (slice(k * length, (k + 1) * length) for k in range(count))
        return reduce(combine, (kernel(jax.tree.map(itemgetter(block), rows)) for block in blocks))
    length = -(-len(rows.weight) // count)
    stacked = jax.tree.map(lambda a: a.reshape(count, length, *a.shape[1:]), rows.padded(count * length))
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(kernel, jax.tree.map(itemgetter(0), stacked)))
    return lax.scan(lambda total, block: (combine(total, kernel(block)), None), zeros, stacked)[0]


def map_rows(function: Callable[[Any], Any], data: Any) -> Any:
    """`vmap(function)(data)`, a chunk at a time."""
    rows = Rows.unweighted(data, bool)
    chunk = chunk_size(lambda part: jax.vmap(function)(part.data), rows, summed=False)
    if chunk == len(rows.weight):
        return jax.vmap(function)(data)
    return lax.map(jax.checkpoint(function), data, batch_size=chunk)


def chunks(rows: Rows, length: int) -> Iterator[Rows]:
    """The rows for a host loop, in pieces that have one shape within each part."""
    for part, span in zip(rows.host().parts(), rows.spans(), strict=True):
        size = min(length, len(part.weight))
        for start in range(0, span.stop - span.start, size):
            yield jax.tree.map(itemgetter(slice(start, start + size)), part.bare()).padded(size)


class _Sum(NamedTuple):
    """A running total. Below float64 it carries Kahan's correction, since long sums would drift."""

    total: jax.Array
    lost: jax.Array | None

    @classmethod
    def zero(cls, like: Any) -> "_Sum":
        zeros = jnp.zeros(like.shape, like.dtype)
        return cls(zeros, zeros if jnp.issubdtype(like.dtype, jnp.floating) and like.dtype.itemsize < 8 else None)

    def add(self, term: jax.Array) -> "_Sum":
        if self.lost is None:
            return _Sum(self.total + term, None)
        term = term - self.lost
        total = self.total + term
        return _Sum(total, jnp.where(jnp.isfinite(total), (total - self.total) - term, 0))
