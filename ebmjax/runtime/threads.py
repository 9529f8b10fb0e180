"""Threads: running independent batches on all of a CPU's cores, and keeping BLAS from competing for them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from contextvars import copy_context
from functools import cache
from itertools import islice
from typing import Any

import jax

_MOST_CPU_WORKERS = 8
# One thread prepares its batch while the accelerator runs the other's.
_ACCELERATOR_WORKERS = 2


@cache
def _thread_pools(numpy_only: bool) -> Any:
    from threadpoolctl import ThreadpoolController

    if not numpy_only:
        import scipy.linalg  # noqa: F401 (loads the LAPACK that JAX calls on a CPU)
    return ThreadpoolController()


def one_blas_thread(*, numpy_only: bool = False) -> AbstractContextManager[Any]:
    """A scope in which BLAS uses one thread. Its threads would spin after each call, and take the cores from XLA.

    Work that is `numpy_only` is spared the import of SciPy's BLAS, which takes a tenth of a first fit.
    """
    return _thread_pools(numpy_only).limit(limits=1, user_api="blas")


def _jax_settings() -> list[tuple[Any, Any]]:
    """The settings that JAX keeps for each thread, such as `jax.default_device`, with their values in this one."""
    settings = [item for item in vars(jax).values() if isinstance(item, type(jax.default_device))]
    values = [(setting, setting.value) for setting in settings]
    return [*values, (jax.disable_jit, jax.config.values["jax_disable_jit"])]


def in_parallel(function: Callable[[Any], Any], items: Iterable[Any], *, serial: bool = False) -> Iterator[Any]:
    """`map(function, items)`, in order, holding only a few items at a time.

    Each call has the caller's JAX settings and context variables.

    XLA runs a program made of small operations on one core, so several threads each run their own. A program with
    batched LAPACK calls must be `serial`: two of them at once can each wait for ever on XLA's thread pool.
    """
    items = iter(items)
    # The first item runs alone, so that its program is compiled only once.
    yield from map(function, islice(items, None if serial else 1))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(cores, _MOST_CPU_WORKERS) if jax.default_backend() == "cpu" else _ACCELERATOR_WORKERS
    settings = _jax_settings()

    def call(item: Any) -> Any:
        with ExitStack() as scopes:
            for setting, value in settings:
                scopes.enter_context(setting(value))
            return function(item)

    pool = ThreadPoolExecutor(workers)
    pending = deque[Future[Any]]()
    try:
        for item in items:
            pending.append(pool.submit(copy_context().run, call, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
