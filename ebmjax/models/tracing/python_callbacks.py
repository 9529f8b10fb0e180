"""Python code that a program calls through `jax.pure_callback` or `io_callback`, and that no trace can see into."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from .jaxprs import inner_jaxprs

_CALLBACKS = ("pure_callback", "io_callback")


def callback_result_types(jaxpr: Any) -> Iterator[str]:
    """The name of the dtype of each callback's results, at any depth."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in _CALLBACKS:
            yield from (result.aval.dtype.name for result in equation.outvars)
        for inner in inner_jaxprs(equation):
            yield from callback_result_types(inner)


def can_return(result_types: frozenset[str]) -> bool:
    """Whether callbacks can return arrays of these dtypes.

    JAX runs a callback on a thread of its own, where a scoped `enable_x64` does not hold. There it narrows a 64-bit
    result, and then fails, unless 64-bit types are enabled for the whole process.
    """
    if result_types.isdisjoint({"float64", "int64", "uint64", "complex128"}):
        return True
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: jax.enable_x64.value).result()
