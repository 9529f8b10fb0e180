"""Weighted rows, and the interface through which the engine sums a function over them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from ..runtime.blocks import padded
from .reduction import chunk_size, power_of_two_within, sum_of_terms

# A kernel takes a chunk of rows, applies their weights, and returns any pytree of sums.
Kernel = Callable[["Rows"], Any]

# Short tables all get this length, and so share their compiled programs. Long rows, such as images, get a shorter one
# that holds at most `_MOST_PADDED_NUMBERS`, since the padding of a chunk takes as long as its rows.
SHORTEST_LENGTH = 64
_MOST_PADDED_NUMBERS = 2**14
# A part of `Parts` with few and costly rows is cut into at least this many chunks, so that most padding is skipped.
_CHUNKS_OF_LATER_PART = 16


class Source:
    """Weighted rows that a kernel can be summed over, wherever they are stored. Every source is a pytree.

    `Rows` are arrays in memory, and `Parts` joins sources whose rows have different shapes. `sources.py` has rows that
    are sharded over devices or streamed from the host. No solver or covariance needs to know which kind it has.
    """

    __slots__ = ()

    def reduce(self, kernel: Kernel, *, chunk: int | None = None, copies: int = 1) -> Any:
        """The sum of `kernel(chunk of rows)` over all chunks.

        Args:
            chunk: the most rows in a chunk. By default it is chosen from the memory that the kernel needs.
            copies: how many evaluations of the kernel an enclosing `vmap` runs at once.
        """
        raise NotImplementedError

    @property
    def mass(self) -> Any:
        """The sum of the weights."""
        raise NotImplementedError

    @property
    def mesh(self) -> Mesh | None:
        """The devices that share the rows, or None for the default device alone."""
        return None

    def parts(self) -> Sequence["Source"]:
        """The sources that make up this one. The rows within each have one shape."""
        return [self]

    def shapes(self) -> "Rows":
        """The shapes and dtypes of the arrays, for a source of one part."""
        raise NotImplementedError

    def row_count(self) -> int:
        """The number of rows that `as_numpy` gives, without their padding."""
        raise NotImplementedError

    def as_numpy(self) -> "Source":
        """The rows as NumPy arrays. If they are split between processes, these are this process's rows."""
        raise NotImplementedError

    def reweighted(self, weights: Sequence[Any]) -> "Source":
        """The same rows with other counts, given as one array for each part. See `laid_out`."""
        raise NotImplementedError

    def as_rows(self) -> "Rows":
        """This source as plain arrays, for work that reads single rows."""
        if not isinstance(self, Rows):
            raise TypeError(f"The rows must be in memory and have one shape, but they are {type(self).__name__}.")
        return self

    def spans(self) -> list[slice]:
        """Where each part's rows fall, when all rows are numbered in turn without their padding."""
        ends = np.cumsum([0, *(part.row_count() for part in self.parts())])
        return [slice(start, stop) for start, stop in pairwise(ends.tolist())]

    def numpy_parts(self) -> list["Rows"]:
        """Each part as NumPy arrays."""
        return [part.as_numpy().as_rows() for part in self.parts()]

    def laid_out(self, weights: np.ndarray) -> list[np.ndarray]:
        """Split host weights […, rows] into one padded array for each part, as `reweighted` takes them."""
        arrays = []
        for part, span in zip(self.parts(), self.spans(), strict=True):
            like = part.shapes().weight
            array = np.zeros((*weights.shape[:-1], *like.shape), like.dtype)
            array[..., : span.stop - span.start] = weights[..., span]
            arrays.append(array)
        return arrays

    def trimmed(self) -> "Source":
        """The same rows with little padding. Their shape needs another compilation, which pays for very many sums."""
        return Parts.of([part.sliced(0, part.row_count()).packed(steps=8) for part in self.numpy_parts()])

    def chunks(self, length: int) -> Iterator["Rows"]:
        """NumPy chunks of at most this length, for a loop on the host. The chunks of one part have one shape."""
        for part in self.numpy_parts():
            size = min(length, len(part.weight))
            for start in range(0, part.row_count(), size):
                yield part.sliced(start, start + size).padded(size)


class _Arrays(NamedTuple):
    data: Any
    weight: Any
    weight2: Any
    used: Any = None


class Rows(_Arrays, Source):
    """Weighted rows in memory.

    Attributes:
        data: a pytree whose leaves share a leading axis.
        weight: each row's count·w, which weights the criterion and H.
        weight2: each row's count·w², which weights J.
        used: if given, the rows from this position on are padding, whose chunks are skipped. It is traced, so tables
            of different lengths share one program. The sum is then differentiable in forward mode only.
    """

    __slots__ = ()

    @classmethod
    def unweighted(cls, data: Any, dtype: Any) -> "Rows":
        """The rows of `data`, each with a weight of 1."""
        ones = jnp.ones(len(jax.tree.leaves(data)[0]), dtype)
        return cls(data, ones, ones)

    def reduce(self, kernel: Kernel, *, chunk: int | None = None, copies: int = 1) -> Any:
        length = len(self.weight)
        longest_chunk = chunk or chunk_size(kernel, self.bare(), copies)
        if longest_chunk >= length:
            return kernel(self.bare())
        count = -(-length // longest_chunk)
        size = -(-length // count)  # Chunks of equal size need the least padding.
        whole = self.bare().padded(count * size)

        @jax.checkpoint  # A derivative of the sum then keeps one chunk's intermediate results at a time.
        def term(index: jax.Array) -> Any:
            return kernel(jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, index * size, size), whole))

        return sum_of_terms(term, np.int32(count) if self.used is None else -(-self.used // size))

    @property
    def mass(self) -> Any:
        return self.weight.sum()

    def shapes(self) -> "Rows":
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), self.bare())

    def row_count(self) -> int:
        return len(self.weight) if self.used is None else int(self.used)

    def as_numpy(self) -> "Rows":
        return jax.device_get(self)

    def reweighted(self, weights: Sequence[Any]) -> "Rows":
        (weight,) = weights
        return self._replace(weight=weight, weight2=weight)

    def bare(self) -> "Rows":
        """The rows without `used`, so that every leaf has a leading axis of rows."""
        return self._replace(used=None)

    def sliced(self, start: int, stop: int) -> "Rows":
        """The rows from position `start` up to `stop`."""
        return jax.tree.map(itemgetter(slice(start, stop)), self.bare())

    def padded(self, length: int) -> "Rows":
        """The rows, lengthened by copies of the last one with weight 0. A real row keeps the kernel finite there."""
        weight, weight2 = padded((self.weight, self.weight2), length, "constant")
        return Rows(padded(self.data, length, "edge"), weight, weight2, self.used)

    def packed(self, row_capacity: int = 0, steps: int = 1) -> "Rows":
        """These NumPy rows on the device, padded to a round length so that similar tables share compiled programs.

        Args:
            row_capacity: the most rows that a similar table may have.
            steps: the length is a multiple of this fraction of a power of two. More steps leave less padding.
        """
        count = len(self.weight)
        needed = max(count, row_capacity)
        power_of_two = 1 << (needed - 1).bit_length()
        numbers_per_row = sum(math.prod(array.shape[1:]) for array in jax.tree.leaves(self.data))
        shortest = min(SHORTEST_LENGTH, power_of_two_within(_MOST_PADDED_NUMBERS / max(numbers_per_row, 1)))
        step = max(shortest if steps == 1 else 1, power_of_two // steps)
        length = -(-needed // step) * step
        return jax.device_put(self.padded(length)._replace(used=np.int32(count)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Parts(Source):
    """Several sources whose rows have different shapes, such as rows that lack different numbers of cells."""

    sources: tuple[Source, ...]

    @staticmethod
    def of(sources: Sequence[Source]) -> Source:
        """Join the sources into one. A single source stays as it is."""
        return sources[0] if len(sources) == 1 else Parts(tuple(sources))

    def reduce(self, kernel: Kernel, *, chunk: int | None = None, copies: int = 1) -> Any:
        first, *later = self.sources
        sums = [first.reduce(kernel, chunk=chunk, copies=copies)]
        for part in later:
            sums.append(part.reduce(kernel, chunk=chunk or _short_chunk(kernel, part, copies), copies=copies))
        return jax.tree.map(lambda *terms: sum(terms), *sums)

    @property
    def mass(self) -> Any:
        return sum(part.mass for part in self.sources)

    @property
    def mesh(self) -> Mesh | None:
        return self.sources[0].mesh

    def parts(self) -> Sequence[Source]:
        return self.sources

    def row_count(self) -> int:
        return sum(part.row_count() for part in self.sources)

    def as_numpy(self) -> Source:
        return Parts.of(self.numpy_parts())

    def reweighted(self, weights: Sequence[Any]) -> Source:
        return Parts.of([part.reweighted([weight]) for part, weight in zip(self.sources, weights, strict=True)])


def _short_chunk(kernel: Kernel, part: Source, copies: int) -> int | None:
    """The chunk size of a part after the first, whose rows are few and costly. Short chunks let a CPU skip padding."""
    if not isinstance(part, Rows) or part.used is None or jax.default_backend() != "cpu":
        return None
    return min(chunk_size(kernel, part.bare(), copies), max(len(part.weight) // _CHUNKS_OF_LATER_PART, 1))
