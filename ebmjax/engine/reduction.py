"""Work on many rows, a chunk at a time: the size of a chunk, and the sum of the chunks' results."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..limits import limits
from ..runtime.cost import measure, probe
from ..runtime.memory import device_capacity

# However little a kernel's trace shows, a row is taken to hold this many numbers.
_LEAST_NUMBERS_PER_ROW = 2**11
# The most numbers that the trace of a minibatch may show, if it is taken whole. XLA stores only a few of them.
_MINIBATCH_NUMBERS = 2**28


def chunk_budget(output: int = 0) -> int:
    """How many numbers a chunk's intermediate results may hold: on a CPU about its cache, and at most 1/16 of memory.

    Each chunk also pays for adding up the `output` numbers of its result. A sum therefore gets larger chunks, and a
    large sum larger ones still. The largest get a few times their own size, whatever the memory.
    """
    if jax.default_backend() != "cpu":
        usual = 2**29
    elif output:
        usual = min(max(2**25, 32 * output), 2**26)
    else:
        usual = 2**23
    within_memory = power_of_two_within(device_capacity() // (16 * 8))  # A number takes up to 8 bytes.
    return max(min(usual, within_memory), 4 * output)


def power_of_two_within(bound: float) -> int:
    """The largest power of two that is at most `bound`, and at least 1."""
    return 1 << (int(max(bound, 1)).bit_length() - 1)


def chunk_size(kernel: Callable[[Any], Any], rows: Any, copies: int = 1, summed: bool = True) -> int:
    """The largest power of two of rows for which `copies` evaluations of the kernel fit the budget.

    `rows` is a pytree whose leaves share a leading axis. `summed` says that the chunks' results will be added up.
    """
    traced = jax.make_jaxpr(kernel)(probe(rows))
    output = sum(math.prod(result.shape) for result in traced.out_avals) if summed else 0
    numbers_per_row = max(measure(traced).memory * copies, _LEAST_NUMBERS_PER_ROW)
    size = power_of_two_within(chunk_budget(output) / numbers_per_row)
    return min(size, limits().chunk_rows, len(jax.tree.leaves(rows)[0]))


def map_rows(function: Callable[[Any], Any], data: Any, *, is_minibatch: bool = False) -> Any:
    """`vmap(function)(data)`, a chunk at a time.

    A gradient evaluates every chunk twice, so a minibatch is taken whole if it fits in memory with ease.
    """
    most_rows = chunk = chunk_size(jax.vmap(function), data, summed=False)
    if is_minibatch:
        budget = min(_MINIBATCH_NUMBERS, device_capacity() // (4 * 8))
        most_rows = min(chunk * max(budget // chunk_budget(), 1), limits().chunk_rows)
    if len(jax.tree.leaves(data)[0]) <= most_rows:
        return jax.vmap(function)(data)
    return lax.map(jax.checkpoint(function), data, batch_size=chunk)


def sum_of_terms(term: Callable[[Any], Any], count: Any) -> Any:
    """term(0) + … + term(count − 1), in a loop on the device. The terms are pytrees, and `count` may be traced."""
    first = np.int32(0)  # It has the loop's own type, so that one trace of the term serves both calls.
    shapes, treedef = jax.tree.flatten(jax.eval_shape(term, first))

    def add(index: jax.Array, sums: list[_Sum]) -> list[_Sum]:
        return [running.add(leaf) for running, leaf in zip(sums, jax.tree.leaves(term(index)), strict=True)]

    sums = lax.fori_loop(first, count, add, [_Sum.zero(shape) for shape in shapes])
    return jax.tree.unflatten(treedef, [running.total for running in sums])


class _Sum(NamedTuple):
    """A running total. Below float64 it carries Kahan's correction, since long sums would drift."""

    total: jax.Array
    correction: jax.Array | None

    @classmethod
    def zero(cls, like: Any) -> "_Sum":
        zeros = jnp.zeros(like.shape, like.dtype)
        is_coarse = jnp.issubdtype(like.dtype, jnp.floating) and like.dtype.itemsize < 8
        return cls(zeros, zeros if is_coarse else None)

    def add(self, term: jax.Array) -> "_Sum":
        if self.correction is None:
            return _Sum(self.total + term, None)
        term = term - self.correction
        total = self.total + term
        return _Sum(total, jnp.where(jnp.isfinite(total), (total - self.total) - term, 0))
