"""Compiling a function that captures a large array, such as a dense adjacency matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from .jaxprs import constants_of, unwrapped


def jit_passing_constants(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jax.jit`, but the captured arrays are passed to the program, and are not built into it.

    Building in an array takes the compiler about a second for every 50 MB.
    """
    programs: dict[Any, tuple[Callable[..., Any], Any]] = {}

    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        types = (structure, *map(jax.typeof, leaves))
        if types not in programs:
            jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
            constants = [
                jax.device_put(array) if isinstance(array, np.ndarray) else array for array in constants_of(jaxpr)
            ]
            compiled = jax.jit(partial(jax.core.eval_jaxpr, unwrapped(jaxpr)))
            programs[types] = (partial(compiled, constants), jax.tree.structure(shapes))
        program, results = programs[types]
        return results.unflatten(program(*leaves))

    return call
