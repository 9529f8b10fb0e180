"""Calling a user's JAX function from programs of either precision."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def call_detached(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with the NumPy arrays that it captures replaced by copies.

    JAX remembers how it converted an array for as long as any compiled program holds it, whatever the precision was. So
    once a function had run in float32, a float64 program would get its constants rounded, or fail on their types.
    """
    closed, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
    constants = [np.array(c) if isinstance(c, np.ndarray) else c for c in closed.consts]
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(closed.jaxpr, constants))
