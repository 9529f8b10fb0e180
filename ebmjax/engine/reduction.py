"""The one reduction over rows: a kernel applied to a chunk at a time, and summed."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .cost import measure, probe


class Rows(NamedTuple):
    """Weighted rows. `data` is a pytree whose leaves share a leading axis.

    `weight` (count·w) weights the criterion and H, and `weight2` (count·w²) weights J. When `used` is given, rows from
    that position on are padding and cost nothing. It is traced, so tables of different lengths share one program;
    the reduction is then differentiable in forward mode only. `rest` holds further rows whose data have other shapes.
    """

    data: Any
    weight: Any
    weight2: Any
    used: Any = None
    rest: Any = None

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        return parts[0]._replace(rest=cls.joined(parts[1:]) if len(parts) > 1 else None)

    def parts(self) -> list["Rows"]:
        return [self._replace(rest=None), *([] if self.rest is None else self.rest.parts())]

    def spans(self) -> list[slice]:
        """Where each part's rows fall, when all are numbered in turn without their padding."""
        ends = np.cumsum([0, *(len(part.weight) if part.used is None else int(part.used) for part in self.parts())])
        return [slice(a, b) for a, b in pairwise(ends.tolist())]

    def trimmed(self) -> "Rows":
        """With little padding left, for rows that will be summed so often that a program of their own pays."""
        parts = zip(jax.device_get(self).parts(), self.spans(), strict=True)
        bare = [jax.tree.map(itemgetter(slice(s.stop - s.start)), part._replace(used=None)) for part, s in parts]
        return self.joined([part.packed(steps=8) for part in bare])

    def laid_out(self, weights: np.ndarray) -> list[np.ndarray]:
        """Host weights […, rows] as one padded array per part, for `reweighted`."""
        arrays = []
        for part, span in zip(self.parts(), self.spans(), strict=True):
            arrays.append(np.zeros((*weights.shape[:-1], len(part.weight)), part.weight.dtype))
            arrays[-1][..., : span.stop - span.start] = weights[..., span]
        return arrays

    def reweighted(self, weights: Sequence[Any]) -> "Rows":
        return self.joined([part._replace(weight=w, weight2=w) for part, w in zip(self.parts(), weights, strict=True)])

    @classmethod
    def unweighted(cls, data: Any, dtype: Any) -> "Rows":
        ones = jnp.ones(len(jax.tree.leaves(data)[0]), dtype)
        return cls(data, ones, ones)

    def padded(self, length: int) -> "Rows":
        """Lengthened with weightless copies of the last row, on which `m` is finite if it is on the data."""
        extra = length - len(self.weight)

        def pad(a: Any, mode: Any) -> Any:
            xp: Any = np if isinstance(a, np.ndarray) else jnp
            return xp.pad(a, [(0, extra)] + [(0, 0)] * (a.ndim - 1), mode) if extra else a

        data = jax.tree.map(lambda a: pad(a, "edge"), self.data)
        return Rows(data, pad(self.weight, "constant"), pad(self.weight2, "constant"), self.used)

    def packed(self, room: int = 0, steps: int = 1) -> "Rows":
        """Host rows on the device, in arrays whose shape depends only on `room`, the most rows to be expected.

        The length is a power of two from 64, or with more `steps` a multiple of that fraction of one.
        """
        n = len(self.weight)
        unit = max(64 if steps == 1 else 1, (1 << (max(n, room) - 1).bit_length()) // steps)
        length = -(-max(n, room) // unit) * unit
        return jax.device_put(self.padded(length)._replace(used=np.int32(n)))


def chunk_budget() -> int:
    """How many numbers a chunk's intermediate results may hold."""
    return 2**23 if jax.default_backend() == "cpu" else 2**28


def chunk_size(kernel: Callable[[Rows], Any], rows: Rows, copies: int = 1) -> int:
    """The largest power of two of rows for which `copies` evaluations of the kernel fit the budget."""
    memory = measure(jax.make_jaxpr(kernel)(probe(rows._replace(used=None)))).memory
    most = min(chunk_budget() / (memory * copies), chunk_budget() // 2**11)
    return min(1 << int(max(most, 1)).bit_length() - 1, len(rows.weight))


def reduce_rows(kernel: Callable[[Rows], Any], rows: Rows, *, chunk: int | None = None, copies: int = 1) -> Any:
    """The sum of `kernel(chunk of rows)` over all chunks. The kernel applies the weights, and returns any pytree.

    It is checkpointed, so differentiating the sum keeps one chunk's intermediate results at a time. `copies` says how
    many evaluations an enclosing `vmap` runs at once.
    """
    if rows.rest is not None:
        sums = [reduce_rows(kernel, part, chunk=chunk, copies=copies) for part in rows.parts()]
        return jax.tree.map(lambda *terms: sum(terms), *sums)
    chunk = chunk or chunk_size(kernel, rows, copies)
    whole = rows._replace(used=None)
    if chunk >= len(rows.weight):
        return kernel(whole)
    count = -(-len(rows.weight) // chunk)
    chunk = -(-len(rows.weight) // count)  # equal chunks, for the least padding
    whole = whole.padded(count * chunk)

    @jax.checkpoint
    def part(i: jax.Array) -> Any:
        return kernel(jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, i * chunk, chunk), whole))

    shapes, treedef = jax.tree.flatten(jax.eval_shape(part, 0))

    def add(i: jax.Array, sums: list[_Sum]) -> list[_Sum]:
        return [total.add(term) for total, term in zip(sums, jax.tree.leaves(part(i)), strict=True)]

    stop = count if rows.used is None else -(-rows.used // chunk)
    return jax.tree.unflatten(treedef, [s.total for s in lax.fori_loop(0, stop, add, [_Sum.zero(s) for s in shapes])])


def map_rows(function: Callable[[Any], Any], data: Any) -> Any:
    """`vmap(function)(data)`, a chunk at a time."""
    rows = Rows.unweighted(data, bool)
    chunk = chunk_size(lambda part: jax.vmap(function)(part.data), rows)
    if chunk == len(rows.weight):
        return jax.vmap(function)(data)
    return lax.map(jax.checkpoint(function), data, batch_size=chunk)


def stream(rows: Rows, chunk: int) -> Iterator[Rows]:
    """The chunks of `rows` for a host loop, all of one shape within each part."""
    for part, span in zip(rows.parts(), rows.spans(), strict=True):
        host, size = jax.device_get(part._replace(used=None)), min(chunk, len(part.weight))
        for start in range(0, span.stop - span.start, size):
            yield jax.tree.map(itemgetter(slice(start, start + size)), host).padded(size)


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
