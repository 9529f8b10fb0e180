"""The devices and the processes that share a piece of work."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..errors import InputError, PeerError
from .programs import program

# The name of a mesh's one axis.
AXIS = "rows"


def _default_device() -> Any:
    chosen = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def find_mesh(devices: Any) -> Mesh | None:
    """The mesh of a list of devices, or of a count of local ones, or by default of all devices.

    It is None if that is the default device alone.
    """
    if devices is None:
        devices = jax.devices() if jax.config.values["jax_default_device"] is None else [_default_device()]
    elif isinstance(devices, int | np.integer) and 1 <= devices <= jax.local_device_count():
        devices = jax.local_devices()[:devices]
    if not isinstance(devices, list | tuple) or not devices or not all(isinstance(d, jax.Device) for d in devices):
        raise InputError(
            f"devices must be a list of JAX devices, or a count from 1 to {jax.local_device_count()}; got {devices!r}."
        )
    owners = {device.process_index for device in devices}
    if owners not in ({jax.process_index()}, set(range(jax.process_count()))):
        raise InputError("devices must all be this process's own, or include some of every process's.")
    ordered = sorted(set(devices), key=lambda device: (device.process_index, device.id))
    return None if ordered == [_default_device()] else Mesh(np.array(ordered), (AXIS,))


def device_name(mesh: Mesh | None) -> str:
    """The mesh in words, such as `cpu`, `NVIDIA H100` or `8 × TPU v4 in 2 processes`."""
    if mesh is None or mesh.size == 1:
        return str((_default_device() if mesh is None else mesh.devices[0]).device_kind)
    name = f"{mesh.size} × {mesh.devices[0].device_kind}"
    return f"{name} in {jax.process_count()} processes" if mesh.is_multi_process else name


def on_device(tree: Any) -> Any:
    """The pytree with its NumPy arrays moved to the default device. Its JAX arrays stay where they are."""
    return jax.tree.map(lambda a: a if isinstance(a, jax.Array) else jax.device_put(a), tree)


def replicated(tree: Any, mesh: Mesh | None) -> Any:
    """A copy of the pytree on each of the mesh's devices. Every process must pass the same arrays."""
    if mesh is None:
        return jax.device_put(tree)
    same = NamedSharding(mesh, PartitionSpec())
    arrays = jax.tree.map(lambda a: a if hasattr(a, "shape") else np.asarray(a), jax.device_get(tree))
    return jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, same, lambda _: a), arrays)


@cache
def batch_split(function: Callable[..., Any], mesh: Mesh | None) -> Any:
    """`function(*shared, batch)` compiled to take `(shared, batch)`, with a part of the batch on each device."""

    def call(shared: Any, batch: Any) -> Any:
        return function(*shared, batch)

    if mesh is None:
        return program(call)
    same = PartitionSpec()
    split = PartitionSpec(AXIS)
    mapped = jax.shard_map(call, mesh=mesh, in_specs=(same, split), out_specs=split, check_vma=False)
    return program(mapped, out_shardings=NamedSharding(mesh, same))


class Processes(NamedTuple):
    """The `size` processes that own a mesh's devices, of which this one is number `rank`.

    All of them must call the same methods in the same order, since each call waits for the others.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, mesh: Mesh | None) -> "Processes":
        """The processes of this mesh. Without a mesh, this process is alone."""
        return cls(jax.process_index(), jax.process_count()) if mesh is not None and mesh.is_multi_process else cls()

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, in order."""
        if self.size == 1:
            return [value]
        from jax.experimental.multihost_utils import process_allgather

        pickled = np.frombuffer(pickle.dumps(value), np.uint8)
        lengths = process_allgather(np.array([len(pickled)], np.int32)).ravel()
        padded = np.pad(pickled, (0, lengths.max() - len(pickled)))  # Unpickling ignores the bytes that follow.
        return [pickle.loads(row.tobytes()) for row in process_allgather(padded)]

    def each(self, work: Callable[[], Any]) -> list[Any]:
        """Every process's result of its own work. Bad input in one is an error in all, so that none is left waiting."""
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except InputError as error:
            result = InputError(f"In process {self.rank}: {error}")
        results = self.gather(result)
        for result in results:
            if isinstance(result, InputError):
                raise result
        return results

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Name the likely cause when an exchange between the processes fails."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # JAX has no type for such an error, so it is known by the names of the libraries that exchange data.
            is_failed_exchange = any(word in str(error).lower() for word in ("gloo", "nccl", "coordinat"))
            if self.size == 1 or not is_failed_exchange:
                raise
            raise PeerError(
                f"Another process stopped or cannot be reached ({str(error).splitlines()[0][:200]}). Start them all "
                "again. With a checkpoint, they go on from it."
            ) from None
