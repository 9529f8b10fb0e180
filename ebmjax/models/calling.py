"""Tracing a user's JAX function as it is now, past everything that JAX remembers of it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from numbers import Number
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import dtypes as jax_dtypes

from .jaxprs import inner_calls, with_copied_constants

# JAX keeps the trace of a jitted function, or of a loop's body, for each value of this setting.
_trace_token = jax.make_user_context()
_tokens = count(1)
_MOST_TOKENS = 1000

# During our traces, each captured array with a view of it, by the array's id.
_views: ContextVar[dict[int, tuple[np.ndarray, np.ndarray]] | None] = ContextVar("views", default=None)
# This function is private to JAX. A release that lacks it must not stop the library from being imported.
_canonicalize: Any = getattr(jax_dtypes, "canonicalize_value", None)


def _canonicalize_view(value: Any) -> Any:
    """JAX's conversion of an operand. During our traces it gets a view of a NumPy array, which it has not seen before.

    JAX remembers how it converted an array for as long as any program holds the result, whatever the precision was
    and however the array has changed since. After a user's float32 `jit`, our float64 trace would get old, rounded
    numbers, or fail on int32 indices; and our trace would break their next `jit` in the same way. The only public
    remedy is to drop every compiled program in the process.
    """
    views = _views.get()
    if views is not None and type(value) is np.ndarray:
        _, value = views.setdefault(id(value), (value, value.view()))
    return _canonicalize(value)


if _canonicalize is not None:
    jax_dtypes.canonicalize_value = _canonicalize_view


@contextmanager
def _arrays_read_afresh() -> Iterator[None]:
    token = _views.set({})
    try:
        yield
    finally:
        _views.reset(token)


def _new_trace_token() -> AbstractContextManager[Any]:
    """A scope in which JAX remembers no trace. Those made in it take memory until JAX's caches are cleared."""
    token = next(_tokens)
    if token % _MOST_TOKENS == 0:
        jax.clear_caches()
    return _trace_token(token)


def is_traced(leaf: Any) -> bool:
    """Whether a leaf of the arguments is an input of the program. Others, such as activations, are a part of it."""
    return isinstance(leaf, Number | np.generic | np.ndarray | jax.Array)


class Program(NamedTuple):
    """A function traced for arguments of certain types, with its own copy of the arrays that it captured."""

    jaxpr: Any
    outputs: Any

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any) -> "Program":
        leaves, structure = jax.tree.flatten(arguments)

        def trace() -> Program:
            def of_inputs(*inputs: Any) -> Any:
                remaining = iter(inputs)
                filled = [next(remaining) if is_traced(leaf) else leaf for leaf in leaves]
                return function(*jax.tree.unflatten(structure, filled))

            with _arrays_read_afresh():
                jaxpr, shapes = jax.make_jaxpr(of_inputs, return_shape=True)(*filter(is_traced, leaves))
            return cls(with_copied_constants(jaxpr), jax.tree.structure(shapes))

        # A new token makes JAX trace all of its own functions again too, which is several times slower. So it is for
        # functions with inner calls, whose remembered traces may be out of date, or may even have made this one fail.
        with suppress(Exception):
            program = trace()
            if not any(inner_calls(program.jaxpr.jaxpr)):
                return program
        with _new_trace_token():
            return trace()

    def __call__(self, *arguments: Any) -> Any:
        inputs = filter(is_traced, jax.tree.leaves(arguments))
        return self.outputs.unflatten(jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *inputs))


def call_detached(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, whatever precision it has run in before. Concrete arguments stay concrete."""
    return Program.of(lambda: function(*arguments))()
