"""Runs one command in several processes, for `--distributed`. Only the first process reports the result."""

import os
import sys

from ..errors import InputError


def join(distributed: bool) -> bool:
    """Join the other processes, if asked to. Returns True if this process prints the result and writes the files."""
    if not distributed:
        return True
    import jax

    # JAX needs one cache that all hosts share, since only the first writes to it. With a folder each, a run can hang.
    jax.config.update("jax_enable_compilation_cache", False)
    address = os.environ.get("JAX_COORDINATOR_ADDRESS")
    count = os.environ.get("JAX_NUM_PROCESSES")
    rank = os.environ.get("JAX_PROCESS_ID")
    try:
        jax.distributed.initialize(address, int(count) if count else None, int(rank) if rank else None)
    except ValueError as error:
        raise InputError(
            f"--distributed cannot find the other processes ({error}). Start it with srun or mpirun, or set "
            "JAX_COORDINATOR_ADDRESS=HOST:PORT, JAX_NUM_PROCESSES and JAX_PROCESS_ID in each."
        ) from None
    # The library that connects the processes writes to standard output, which must hold the result alone.
    sys.stdout.flush()
    target = os.dup(1) if jax.process_index() == 0 else os.devnull
    sys.stdout = open(target, "w", encoding=sys.stdout.encoding, errors="backslashreplace")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return jax.process_index() == 0
