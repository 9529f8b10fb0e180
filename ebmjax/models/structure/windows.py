"""Sums over small windows, as in a box filter or average pooling, written as slices that the analysis can follow."""

import itertools
import math
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from .rewriting import inlined
from .trace import Equation, Trace

_LARGEST_WINDOW = 32  # A larger one is no local term, and its many slices would be slow to compile.


def without_windows(trace: Trace) -> Trace:
    """The trace with each sum over small windows spelled out as a sum of shifted copies."""
    return inlined(trace, _spelled_out)


def _spelled_out(equation: Equation) -> Any:
    """A jaxpr for the equation if it is such a sum, and otherwise None."""
    if equation.primitive.name != "reduce_window_sum" or not equation.outvars[0].aval.size:
        return None
    if math.prod(equation.params["window_dimensions"]) > _LARGEST_WINDOW:
        return None
    return jax.make_jaxpr(partial(_sum_of_shifts, equation))(equation.invars[0].aval)


def _sum_of_shifts(equation: Equation, array: Array) -> Array:
    window = equation.params
    padding = [(*ends, gap - 1) for ends, gap in zip(window["padding"], window["base_dilation"], strict=True)]
    padded = lax.pad(array, np.zeros((), array.dtype), padding)
    strides = window["window_strides"]
    extent = (np.array(equation.outvars[0].aval.shape) - 1) * strides + 1
    starts = np.array(list(itertools.product(*map(range, window["window_dimensions"])))) * window["window_dilation"]
    return reduce(lax.add, (lax.slice(padded, start.tolist(), (start + extent).tolist(), strides) for start in starts))
