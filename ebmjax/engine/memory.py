"""How much memory there is, so that work which cannot fit is refused before it starts."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax

from ..errors import InputError


@cache
def host_capacity() -> int:
    """In bytes: the least of the machine's, its container's and this process's limits."""
    limits = []
    with suppress(AttributeError, ImportError, ValueError):  # Windows has neither
        import resource

        limits += [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
        limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min((limit for limit in limits if limit > 0), default=2**36)


@cache
def device_capacity() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or host_capacity()


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"


def check_memory(needed: float, what: str, remedy: str) -> None:
    if needed > (capacity := min(host_capacity(), device_capacity())):
        raise InputError(
            f"{what} needs about {gigabytes(needed)} of memory, and there are {gigabytes(capacity)}. {remedy}"
        )


def release_programs() -> None:
    """Drop JAX's compiled programs once half of the memory maps that Linux allows a process are in use.

    Each program holds some, and a loop over new energies or shapes would otherwise end in a crash.
    """
    with suppress(OSError, ValueError):
        if 2 * Path("/proc/self/maps").read_bytes().count(b"\n") > _most_maps():
            jax.clear_caches()


@cache
def _most_maps() -> int:
    return int(Path("/proc/sys/vm/max_map_count").read_text())
