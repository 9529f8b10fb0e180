"""Tracing a user's JAX function as it is now, in spite of JAX's caches.

JAX caches two things that could be out of date. The first is the trace of each jitted function and of each loop's body.
The second is its conversion of a NumPy array, which it keeps for as long as any trace holds it, whatever the precision
was and however the array has changed since. After a user's float32 `jit`, a float64 trace would therefore get old,
rounded numbers, or fail on int32 indices.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import count
from typing import Any, NamedTuple

import jax
import numpy as np

from ..constants import Constant, is_numeric
from .jaxprs import evaluate, fingerprint, inner_calls, numpy_constants, release_constants, with_copied_constants

# JAX keeps the trace of a jitted function, or of a loop's body, for each value of this setting.
_trace_token = jax.make_user_context()
_tokens = count(1)
_MOST_TOKENS = 1000  # After this many, JAX's caches are cleared to free the traces.
# The fingerprints of programs that were traced just after JAX's caches were cleared.
_known_fresh: set[str] = set()


def _new_trace_token() -> AbstractContextManager[Any]:
    """A scope in which no earlier trace is cached. Its own traces take memory until JAX's caches are cleared."""
    token = next(_tokens)
    if token % _MOST_TOKENS == 0:
        jax.clear_caches()
    return _trace_token(token)


def _is_of_other_precision(array: np.ndarray) -> bool:
    """Whether the array has 32 bits where JAX now works in 64, or the reverse."""
    other_bits = 32 if jax.dtypes.canonicalize_dtype(float) == np.float64 else 64
    return array.dtype.name in (f"float{other_bits}", f"int{other_bits}", f"uint{other_bits}")


def is_traced(leaf: Any) -> bool:
    """Whether a leaf of the arguments is an input of the program. A `Constant` or a function is built into it."""
    return is_numeric(leaf)


class Program(NamedTuple):
    """A function that was traced for arguments of certain types, with its own copies of the arrays that it read.

    Attributes:
        outputs: the structure of the pytree that the function returns.
    """

    jaxpr: Any
    outputs: Any

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any) -> "Program":
        """Trace the function in the cheapest way that is sure to read its variables as they are now."""
        # A new token makes JAX trace all of its own functions again too, which is several times slower.
        with suppress(Exception):
            program, may_be_stale = cls._trace(function, arguments)
            if any(inner_calls(program.jaxpr)):
                with _new_trace_token():
                    program, may_be_stale = cls._trace(function, arguments)
            if not may_be_stale or fingerprint(program.jaxpr) in _known_fresh:
                return program
        # This is the only way to drop a conversion. It comes last because the whole process must then compile again.
        jax.clear_caches()
        program, _ = cls._trace(function, arguments)
        _known_fresh.add(fingerprint(program.jaxpr))
        return program

    @classmethod
    def _trace(cls, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple["Program", bool]:
        """The program, and whether it may hold an array that was converted for another precision."""
        leaves, structure = jax.tree.flatten(arguments)

        def of_inputs(*inputs: Any) -> Any:
            remaining = iter(inputs)
            filled = [next(remaining) if is_traced(leaf) else leaf for leaf in leaves]
            # Constants lie among the parameters, which are the first inputs.
            filled = [leaf.for_energy(inputs[0].dtype) if isinstance(leaf, Constant) else leaf for leaf in filled]
            return function(*jax.tree.unflatten(structure, filled))

        jaxpr, shapes = jax.make_jaxpr(of_inputs, return_shape=True)(*filter(is_traced, leaves))
        program = cls(with_copied_constants(jaxpr), jax.tree.structure(shapes))
        conversions = [weakref.ref(array) for array in numpy_constants(jaxpr) if _is_of_other_precision(array)]
        release_constants(jaxpr)
        # A conversion that outlives this trace belongs to another one.
        del of_inputs, jaxpr
        return program, any(conversion() is not None for conversion in conversions)

    def __call__(self, *arguments: Any) -> Any:
        inputs = filter(is_traced, jax.tree.leaves(arguments))
        return self.outputs.unflatten(evaluate(self.jaxpr, list(inputs)))


def call_detached(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, whatever precision it has run in before. Concrete arguments stay concrete."""
    return Program.of(lambda: function(*arguments))()
