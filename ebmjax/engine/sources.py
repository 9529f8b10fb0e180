"""Rows that are spread over several devices, or that stay on the host and are fetched a block at a time."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..limits import limits
from ..runtime.devices import AXIS, Team
from ..runtime.memory import device_capacity
from .rows import Rows

# A program finds its table by a traced key, so that it serves any table of that shape and keeps none alive.
_sources: WeakValueDictionary[int, "Source"] = WeakValueDictionary()
_keys = count()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Placement:
    """With a `block` length, each device fetches that many `blocks`, and the `Rows` only give their shapes."""

    key: Any
    mass: Any
    blocks: Any
    block: int | None = field(metadata={"static": True})
    mesh: Mesh | None = field(metadata={"static": True})

    @property
    def rows(self) -> Rows:
        """The host's."""
        return _sources[int(self.key)].rows

    def fetch(self, example: Rows, index: Array) -> Rows:
        """This device's block. It travels as bytes, since the thread that fetches it would round float64 to float32."""
        leaves, treedef = jax.tree.flatten(example)
        shapes = [jax.ShapeDtypeStruct((self.block, *a.shape[1:], a.dtype.itemsize), np.uint8) for a in leaves]
        raw = jax.pure_callback(_fetch, shapes, self.key, 0 if self.mesh is None else lax.axis_index(AXIS), index)
        return jax.tree.unflatten(treedef, [r.view(a.dtype)[..., 0] for r, a in zip(raw, leaves, strict=True)])


def _fetch(key: Any, device: Any, index: Any) -> list[np.ndarray]:
    source = _sources[int(key)]
    block = source.piece(int(device), int(index) * source.block, source.block)
    return [np.ascontiguousarray(a)[..., None].view(np.uint8) for a in jax.tree.leaves(block)]


@contextmanager
def interruptible() -> Iterator[None]:
    """Keep Ctrl-C a KeyboardInterrupt. If it comes while a block is fetched, JAX logs it and raises its text."""

    def worth_logging(record: logging.LogRecord) -> bool:
        return not (record.exc_info and record.exc_info[0] is KeyboardInterrupt)

    (logger := logging.getLogger(jax.pure_callback.__module__)).addFilter(worth_logging)
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "callback" in str(error).partition("\n")[0].lower() and "\nKeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise
    finally:
        logger.removeFilter(worth_logging)


class Source:
    """Host rows, and each device's share of them. Keep it for as long as its placed rows are in use.

    Of a `bulk` table each process has only its own rows, and they are streamed unless they fit in a third of an
    accelerator's memory. Otherwise all processes have the same rows.
    """

    def __init__(self, rows: Rows, dtype: np.dtype, mesh: Mesh | None, *, bulk: bool) -> None:
        self.rows, self.mesh = rows, mesh
        self._cast: Callable[[Any], np.ndarray] = lambda a: np.asarray(a, dtype if a.dtype.kind == "f" else _index(a))
        everyone = [None] if mesh is None else list(mesh.devices)
        sharing = [i for i, d in enumerate(everyone) if d is None or not bulk or d.process_index == jax.process_index()]
        self._length = -(-len(rows.weight) // len(sharing))
        self._starts = {device: i * self._length for i, device in enumerate(sharing)}
        own = (self._length, float(rows.weight.sum(dtype=float)))
        lengths, masses = zip(*(Team.of(mesh) if bulk else Team()).gather(own), strict=True)
        self._longest, self._mass = max(lengths), np.asarray(sum(masses), dtype)
        row_bytes = sum(a.nbytes for a in jax.tree.leaves(self.piece(sharing[0], 0, 1)))
        fits = jax.default_backend() != "cpu" and 3 * row_bytes * self._longest < device_capacity()
        self._streamed = bulk and not fits
        most = max(limits().block_bytes * (1 if jax.default_backend() == "cpu" else 16) // row_bytes, 1)
        self.block = min(1 << most.bit_length() - 1, 1 << (self._longest - 1).bit_length())
        self._key = next(_keys)
        _sources[self._key] = self

    def piece(self, device: int, start: int, length: int) -> Rows:
        """Some of a device's share, padded to that length."""
        first, total = self._starts[device] + start, len(self.rows.weight)
        stop = min(first + length, self._starts[device] + self._length, total)
        rows = jax.tree.map(lambda a: self._cast(a[first:stop] if first < stop else a[:1]), self.rows)
        return (rows if first < stop else rows._replace(weight=0 * rows.weight, weight2=0 * rows.weight2)).padded(
            length
        )

    def placed(self) -> Rows:
        blocks, block = np.int32(-(-self._longest // self.block)), self.block if self._streamed else None
        placement = Placement(np.int32(self._key), self._mass, blocks, block, self.mesh)
        if self._streamed:
            example = self.piece(min(self._starts), 0, 1)
            # Only the shapes matter. They are the same in every process, and any other use of the weights gives NaN.
            example = jax.tree.map(lambda a: np.full_like(a, np.nan if a.dtype.kind == "f" else 0), example)
            return example._replace(placement=placement)
        if self.mesh is None:
            return jax.device_put(self.piece(0, 0, self._longest))._replace(placement=placement)
        own = [(i, device) for i, device in enumerate(self.mesh.devices) if device.process_index == jax.process_index()]
        pieces = [jax.device_put(self.piece(i, 0, self._longest), device) for i, device in own]
        return jax.tree.map(partial(_joined, self.mesh), *pieces)._replace(placement=placement)


def _index(a: np.ndarray) -> np.dtype:
    return np.dtype(np.int32) if a.dtype.itemsize == 8 else a.dtype


def _joined(mesh: Mesh, *pieces: Array) -> Array:
    shape = (mesh.size * len(pieces[0]), *pieces[0].shape[1:])
    return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, PartitionSpec(AXIS)), list(pieces))
