"""Argument handling for the public functions that need concrete values, and so cannot run under `jit`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from ..errors import InputError
from ..pandas_labels import with_labels_aligned
from .packed_y import with_y_packed
from .progress import with_progress

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A whole number, or a JAX key, which `on_host` or `as_seed` turns into one.
Seed: TypeAlias = int | Any

_TRACER_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, jax.errors.UnexpectedTracerError)


def as_seed(seed: Any) -> Any:
    """A whole number in place of a JAX key, always the same for the same key. Any other seed stays as it is."""
    if not isinstance(seed, jax.Array):
        return seed
    is_key = jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key)
    is_raw_key = seed.dtype == np.uint32 and seed.shape == (2,)  # as `jax.random.PRNGKey` makes
    if (is_key and seed.shape == ()) or is_raw_key:
        return int(jax.random.bits(seed, dtype=np.uint32)) // 2
    return seed.item() if seed.shape == () and not is_key else seed


def is_under_trace() -> bool:
    """Whether the caller is inside a `jit`, `vmap` or `grad`."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current != get_opaque_trace_state()


def on_host(pure: str | None = None) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorate a public function that needs concrete values.

    The decorated function converts a JAX key that is given as its `seed` to an integer, puts pandas arguments in
    the model's order, packs a y that is a pytree, and shows progress if it runs for long. Under `jit`, `vmap` or `grad`
    it raises an `InputError` that says so, in place of JAX's error about a tracer.

    Args:
        pure: the name of the function that the error should recommend, because it can be traced.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        aligned = with_progress(with_y_packed(with_labels_aligned(function)))

        @wraps(function)
        def guarded(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            try:
                if "seed" in keywords:
                    keywords["seed"] = as_seed(keywords["seed"])
                return aligned(*arguments, **keywords)
            except Exception as error:
                given_tracer = any(isinstance(value, jax.core.Tracer) for value in [*arguments, *keywords.values()])
                if not (given_tracer or (isinstance(error, _TRACER_ERRORS) and is_under_trace())):
                    raise
                remedy = f"Use ebmjax.{pure} there, which is pure" if pure else "Call it outside them"
                raise InputError(
                    f"{function.__name__} needs real numbers, so it cannot run under jit, vmap or grad. {remedy}."
                ) from error

        return guarded

    return decorate
