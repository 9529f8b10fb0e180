"""How much memory there is, so that work which cannot fit is refused before it starts."""

import math
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax

from ..errors import InputError
from ..limits import limits

# Address space that work takes beyond its arrays: a share for the compiler's copies, and some for new threads.
_ADDRESS_FACTOR = 1.5
_ADDRESS_RESERVE = 4e8
# The bytes of memory that a host is taken to have if it does not say.
_ASSUMED_CAPACITY = 2**36


@cache
def host_capacity() -> int:
    """The host's memory in bytes: the least of the machine's, its control groups' and this process's limits."""
    bounds = [*cgroup_limits(), *_process_limits().values()]
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        bounds.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min((limit for limit in bounds if limit > 0), default=_ASSUMED_CAPACITY)


def cgroup_limits(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> list[int]:
    """The memory limits of this process's control group and of all above it. Slurm sets one on the job's group."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return []
    bounds = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 1 has a tree for each controller. Version 2 has one tree, and names no controller.
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # a container hides the outer groups, and `max` is no limit
                bounds.append(int((mount / controllers / folder / name).read_text()))
    return bounds


def _process_limits() -> dict[str, int]:
    """The limits that `ulimit -v` and `ulimit -d` have set, by the names of their quantities in /proc/self/status."""
    try:
        import resource
    except ImportError:  # Windows
        return {}
    kinds = {"VmSize": resource.RLIMIT_AS, "VmData": resource.RLIMIT_DATA}
    bounds = {name: resource.getrlimit(kind)[0] for name, kind in kinds.items()}
    return {name: limit for name, limit in bounds.items() if limit != resource.RLIM_INFINITY}


def free_address_space() -> float:
    """The bytes that the process's limits leave. JAX's libraries and threads take over a gigabyte from the start."""
    free = math.inf
    for name, limit in _process_limits().items():
        with suppress(OSError):
            used = re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())
            if used:
                free = min(free, max(limit - 1024 * int(used[1]), 0))
    return free


@cache
def device_capacity() -> int:
    """The memory of the first local device, in bytes. A CPU has the host's."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or host_capacity()


def gigabytes(count: float) -> str:
    """A number of bytes as text, such as `1.8 GB`."""
    return f"{count / 1e9:,.1f} GB"


def check_memory(needed: float, what: str, remedy: str, on_device: float | None = None) -> None:
    """Refuse work that needs more bytes than there are. The message begins with `what` and ends with the `remedy`.

    If it is known that `on_device` of those bytes go to an accelerator, the host needs only the rest.
    """
    if on_device is None:
        demands = [(needed, "memory", min(host_capacity(), device_capacity()))]
    elif on_device == 0 or jax.default_backend() == "cpu":  # Work on the host alone must not start JAX's backend.
        demands = [(needed, "memory", host_capacity())]
    else:
        needed -= on_device
        demands = [(on_device, "the device's memory", device_capacity()), (needed, "memory", host_capacity())]
    for demand, kind, capacity in demands:
        if demand > capacity:
            raise InputError(
                f"{what} needs about {gigabytes(demand)} of {kind}, and there are {gigabytes(capacity)}. {remedy}"
            )
    # A failed allocation crashes XLA, so the address space is checked with a margin.
    addresses = _ADDRESS_FACTOR * needed + min(needed, _ADDRESS_RESERVE)
    free = free_address_space()
    if addresses > free:
        raise InputError(
            f"{what} needs about {gigabytes(addresses)} of address space, and the process's limit (ulimit -v or -d) "
            f"leaves {gigabytes(free)}. {remedy} Or raise the limit."
        )


def release_programs() -> None:
    """Drop JAX's compiled programs once too many of the memory maps that Linux allows a process are in use.

    Each program holds some maps, and a loop over new energies or shapes would otherwise end in a crash.
    """
    with suppress(OSError, ValueError):
        maps_in_use = Path("/proc/self/maps").read_bytes().count(b"\n")
        if maps_in_use > limits().memory_map_share * _most_maps():
            jax.clear_caches()


@cache
def _most_maps() -> int:
    return int(Path("/proc/sys/vm/max_map_count").read_text())
