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

AXIS = "rows"


def _default_device() -> Any:
    chosen = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def find_mesh(devices: Any) -> Mesh | None:
    """From a list of devices or a count of local ones; by default, all. It is None for the default device alone."""
    if devices is None:
        devices = jax.devices() if jax.config.values["jax_default_device"] is None else [_default_device()]
    elif isinstance(devices, int | np.integer) and 1 <= devices <= jax.local_device_count():
        devices = jax.local_devices()[:devices]
    if not isinstance(devices, list | tuple) or not devices or not all(isinstance(d, jax.Device) for d in devices):
        raise InputError(
            f"devices must be a list of JAX devices, or a count from 1 to {jax.local_device_count()}; got {devices!r}."
        )
    if {device.process_index for device in devices} not in ({jax.process_index()}, set(range(jax.process_count()))):
        raise InputError("devices must all be this process's own, or include some of every process's.")
    ordered = sorted(set(devices), key=lambda device: (device.process_index, device.id))
    return None if ordered == [_default_device()] else Mesh(np.array(ordered), (AXIS,))


def device_name(mesh: Mesh | None) -> str:
    """`cpu`, `NVIDIA H100`, or `8 × TPU v4 in 2 processes`."""
    if mesh is None or mesh.size == 1:
        return str((_default_device() if mesh is None else mesh.devices[0]).device_kind)
    return (
        f"{mesh.size} × {mesh.devices[0].device_kind}" + f" in {jax.process_count()} processes" * mesh.is_multi_process
    )


def on_device(tree: Any) -> Any:
    """With host arrays on the default device, and the others left where they are."""
    return jax.tree.map(lambda a: a if isinstance(a, jax.Array) else jax.device_put(a), tree)


def replicated(tree: Any, mesh: Mesh | None) -> Any:
    """Arrays that are the same in every process, on each of the mesh's devices."""
    if mesh is None:
        return jax.device_put(tree)
    same = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, same, lambda _: a), jax.device_get(tree))


@cache
def batch_split(function: Callable[..., Any], mesh: Mesh | None) -> Any:
    """`function(*shared, batch)` compiled to take `(shared, batch)`, with a part of the batch on each device."""

    def call(shared: Any, batch: Any) -> Any:
        return function(*shared, batch)

    if mesh is None:
        return program(call)
    same, split = PartitionSpec(), PartitionSpec(AXIS)
    mapped = jax.shard_map(call, mesh=mesh, in_specs=(same, split), out_specs=split, check_vma=False)
    return program(mapped, out_shardings=NamedSharding(mesh, same))


class Processes(NamedTuple):
    """This process's place among those of a mesh. All of them must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, mesh: Mesh | None) -> "Processes":
        return cls(jax.process_index(), jax.process_count()) if mesh is not None and mesh.is_multi_process else cls()

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, in order."""
        if self.size == 1:
            return [value]
        from jax.experimental.multihost_utils import process_allgather

        raw = np.frombuffer(pickle.dumps(value), np.uint8)
        lengths = process_allgather(np.array([len(raw)], np.int32)).ravel()
        return [pickle.loads(row.tobytes()) for row in process_allgather(np.pad(raw, (0, lengths.max() - len(raw))))]

    def each(self, work: Callable[[], Any]) -> list[Any]:
        """Every process's result of its own work. Bad input in one is an error in all, so that none is left waiting."""
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except InputError as error:
            result = InputError(f"In process {self.rank}: {error}")
        for result in (results := self.gather(result)):  # noqa: B020
            if isinstance(result, InputError):
                raise result
        return results

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Name the likely cause when an exchange between the processes fails."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if self.size == 1 or not any(word in str(error).lower() for word in ("gloo", "nccl", "coordinat")):
                raise
            raise PeerError(
                f"Another process stopped or cannot be reached ({str(error).splitlines()[0][:200]}). Start them all "
                "again. With a checkpoint, they go on from it."
            ) from None
