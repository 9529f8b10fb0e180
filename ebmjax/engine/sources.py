"""Rows that are sharded over several devices, or that stay on the host and are streamed a block at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..limits import limits
from ..runtime.devices import AXIS, Processes
from ..runtime.memory import device_capacity
from .reduction import power_of_two_within, sum_of_terms
from .rows import Kernel, Rows, Source

# An accelerator holds its share of a large table if that takes less than this part of its memory.
_RESIDENT_SHARE = 1 / 3
# An accelerator fetches blocks that are this many times larger than a CPU's.
_ACCELERATOR_BLOCKS = 16

# A compiled program can take only arrays as arguments. If it captured its host rows instead, each table would need a
# new compilation, and JAX's cache of programs would keep every table alive. So a source carries a traced key, by which
# the host finds the rows in this dictionary. An entry is removed when its `HostShares` is freed.
_shares_by_key: WeakValueDictionary[int, "HostShares"] = WeakValueDictionary()
_keys = count()


@dataclass(frozen=True)
class _Shared(Source):
    """A source whose rows came from `HostShares`.

    Attributes:
        key: the number by which the host finds those rows.
        total_weight: the sum of the weights over all devices.
        owner: the `HostShares`, which this reference keeps alive. It is no part of the pytree, so the copies that JAX
            makes lack it. Keep the original source for as long as a copy is in use.
    """

    key: Any
    total_weight: Any
    devices: Mesh | None
    owner: "HostShares | None" = field(default=None, kw_only=True)

    @property
    def mass(self) -> Any:
        return self.total_weight

    @property
    def mesh(self) -> Mesh | None:
        return self.devices

    def as_numpy(self) -> Rows:
        return _shares_by_key[int(self.key)].rows

    def row_count(self) -> int:
        return self.as_numpy().row_count()

    def _sum_over_devices(self, device_total: Callable[[Any], Any], argument: Any, layout: PartitionSpec) -> Any:
        """The sum over the devices of `device_total(argument)`. `layout` says how they share the argument."""
        if self.devices is None:
            return device_total(argument)
        # With `check_vma`, JAX would itself sum any gradient in the kernel over the devices, which spoils row scores.
        return jax.shard_map(
            lambda share: lax.psum(device_total(share), AXIS),
            mesh=self.devices,
            in_specs=(layout,),
            out_specs=PartitionSpec(),
            check_vma=False,
        )(argument)


@dataclass(frozen=True)
class Sharded(_Shared):
    """Rows of which each device holds an equal share in its own memory."""

    rows: Rows

    def reduce(self, kernel: Kernel, *, chunk: int | None = None, copies: int = 1) -> Any:
        def device_total(share: Rows) -> Any:
            return share.reduce(kernel, chunk=chunk, copies=copies)

        return self._sum_over_devices(device_total, self.rows, PartitionSpec(AXIS))

    def shapes(self) -> Rows:
        return self.rows.shapes()

    def reweighted(self, weights: Sequence[Any]) -> "Sharded":
        rows = self.rows.reweighted(weights)
        return replace(self, rows=rows, total_weight=rows.mass)


@dataclass(frozen=True)
class Streamed(_Shared):
    """Rows that stay on the host. Each device fetches its share in `block_count` blocks, which have `block_shapes`."""

    block_count: Any
    block_shapes: Rows

    def reduce(self, kernel: Kernel, *, chunk: int | None = None, copies: int = 1) -> Any:
        def device_total(source: Streamed) -> Any:
            def block_total(index: Array) -> Any:
                return source._fetch(index).reduce(kernel, chunk=chunk, copies=copies)

            return sum_of_terms(block_total, source.block_count)

        return self._sum_over_devices(device_total, self, PartitionSpec())

    def shapes(self) -> Rows:
        return self.block_shapes

    def _fetch(self, index: Array) -> Rows:
        """One of this device's blocks. It travels as bytes, since the fetching thread would round float64 values."""
        as_bytes = jax.tree.map(
            lambda like: jax.ShapeDtypeStruct((*like.shape, like.dtype.itemsize), np.uint8), self.block_shapes
        )
        device = 0 if self.devices is None else lax.axis_index(AXIS)
        block = jax.pure_callback(_block_as_bytes, as_bytes, self.key, device, index)
        return jax.tree.map(lambda raw, like: raw.view(like.dtype)[..., 0], block, self.block_shapes)


jax.tree_util.register_dataclass(Sharded, ["key", "total_weight", "rows"], ["devices"], ["owner"])
jax.tree_util.register_dataclass(
    Streamed, ["key", "total_weight", "block_count"], ["devices", "block_shapes"], ["owner"]
)


def _block_as_bytes(key: Any, device: Any, index: Any) -> Rows:
    shares = _shares_by_key[int(key)]
    block = shares.piece(int(device), int(index) * shares.block_length, shares.block_length)
    return jax.tree.map(lambda array: np.ascontiguousarray(array)[..., None].view(np.uint8), block)


class HostShares:
    """NumPy rows, divided among the devices of a mesh.

    If `may_stream`, each process has only its own rows, and they are streamed unless an accelerator has room for
    them. Otherwise all processes have the same rows. Devices are numbered by their places in the mesh.
    """

    def __init__(self, rows: Rows, dtype: np.dtype, mesh: Mesh | None, *, may_stream: bool) -> None:
        self.rows = rows
        self._dtype = dtype
        self._mesh = mesh
        self._key = next(_keys)
        _shares_by_key[self._key] = self

        self._local_devices = [0] if mesh is None else _local_places(mesh)
        sharing = self._local_devices if may_stream or mesh is None else range(mesh.size)
        self._share_length = -(-len(rows.weight) // len(sharing))
        self._starts = {device: order * self._share_length for order, device in enumerate(sharing)}

        processes = Processes.of(mesh) if may_stream else Processes()
        lengths, masses = zip(*processes.gather((self._share_length, float(rows.weight.sum(dtype=float)))), strict=True)
        self._longest_share = max(lengths)
        self._mass = np.asarray(sum(masses), dtype)

        row_bytes = sum(array.nbytes for array in jax.tree.leaves(self.piece(sharing[0], 0, 1)))
        is_accelerator = jax.default_backend() != "cpu"
        has_room = is_accelerator and row_bytes * self._longest_share < _RESIDENT_SHARE * device_capacity()
        self._is_streamed = may_stream and not has_room
        block_bytes = limits().block_bytes * (_ACCELERATOR_BLOCKS if is_accelerator else 1)
        whole_share = 1 << (self._longest_share - 1).bit_length()
        self.block_length = min(power_of_two_within(block_bytes // row_bytes), whole_share)

    def source(self) -> Source:
        """The rows as the engine reads them."""
        common = (np.int32(self._key), self._mass, self._mesh)
        if self._is_streamed:
            row = self.piece(self._local_devices[0], 0, 1)
            shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct((self.block_length, *a.shape[1:]), a.dtype), row)
            block_count = np.int32(-(-self._longest_share // self.block_length))
            return Streamed(*common, block_count, shapes, owner=self)
        if self._mesh is None:
            return Sharded(*common, jax.device_put(self.piece(0, 0, self._longest_share)), owner=self)
        shares = [
            jax.device_put(self.piece(place, 0, self._longest_share), self._mesh.devices[place])
            for place in self._local_devices
        ]
        return Sharded(*common, jax.tree.map(partial(_global_array, self._mesh), *shares), owner=self)

    def piece(self, device: int, start: int, length: int) -> Rows:
        """The rows from `start` on in a device's share, cut or padded to that length."""
        first = self._starts[device] + start
        stop = min(first + length, self._starts[device] + self._share_length, len(self.rows.weight))
        rows = self.rows.sliced(first, stop)
        if first >= stop:  # The share has run out, so the piece is all padding.
            rows = self.rows.sliced(0, 1).reweighted([np.zeros(1)])
        return jax.tree.map(self._cast, rows).padded(length)

    def _cast(self, array: np.ndarray) -> np.ndarray:
        """Floats in the working precision, and integers in at most 32 bits, which JAX takes in either precision."""
        if array.dtype.kind == "f":
            return np.asarray(array, self._dtype)
        return np.asarray(array, np.int32 if array.dtype.itemsize == 8 else array.dtype)


def _local_places(mesh: Mesh) -> list[int]:
    """The places in the mesh of this process's devices."""
    return [place for place, device in enumerate(mesh.devices) if device.process_index == jax.process_index()]


def _global_array(mesh: Mesh, *shares: Array) -> Array:
    """One array over the whole mesh, from the shares of this process's devices."""
    shape = (mesh.size * len(shares[0]), *shares[0].shape[1:])
    return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, PartitionSpec(AXIS)), list(shares))
