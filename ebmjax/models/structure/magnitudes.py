"""Bounds on the absolute values in a trace, which show where arithmetic on whole numbers is exact.

A sum of integers that wraps around is not linear, and a sum of huge whole floats depends on its order.
"""

import math
from itertools import repeat
from typing import Any

import jax.numpy as jnp
import numpy as np

from .operations import MOVES, chooser_places, is_float, is_plain_number, keeps_whole
from .trace import Equation, Trace, Variable

# Nothing bounds the parameters, y or a general function of floats, so this bound is assumed. If it is wrong, the
# comparison of the shortcut with the energy shows that.
_ASSUMED_BOUND = 2.0**10
# The results of these operations are no larger than their operands.
_NO_LARGER = MOVES | {"select_n", "abs", "neg", "max", "min", "clamp", "reduce_max", "reduce_min", "sign", "sort"}
_RUNNING_SUMS = ("cumsum", "reduce_window_sum", "scatter-add")


class Magnitudes:
    """The bounds for a trace whose input x holds states up to `highest_state`."""

    def __init__(self, trace: Trace, x: Variable, highest_state: int) -> None:
        self._bounds = dict.fromkeys(trace.inputs, _ASSUMED_BOUND) | {x: float(highest_state)}
        self._bounds |= {variable: _largest(variable, value) for variable, value in trace.constants.items()}
        self._whole = {x, *(variable for variable, value in trace.constants.items() if _is_whole(variable, value))}
        for equation in trace.equations:
            for result in equation.outvars:
                self._bounds[result] = self._bound(equation, result)
            if keeps_whole(equation) and all(map(self.is_exact, equation.invars)):
                self._whole.update(equation.outvars)

    def may_wrap(self, variable: Variable) -> bool:
        """Whether the variable holds integers whose true values may be too large for their type."""
        dtype = variable.aval.dtype
        return bool(jnp.issubdtype(dtype, jnp.integer)) and self._bounds[variable] > jnp.iinfo(dtype).max

    def may_be_infinite(self, variable: Variable) -> bool:
        """Whether the variable holds floats that an infinite constant goes into."""
        return is_float(variable) and not math.isfinite(self._bounds[variable])

    def is_exact(self, variable: Variable) -> bool:
        """Whether the variable is computed without rounding, in whatever order its sums are taken."""
        dtype = variable.aval.dtype
        if not jnp.issubdtype(dtype, jnp.inexact):
            return True
        return variable in self._whole and self._bounds[variable] <= 2.0 ** jnp.finfo(dtype).nmant

    def _stored_bound(self, variable: Variable) -> float:
        """A bound on the variable's absolute value, after any wrapping around."""
        return float(jnp.iinfo(variable.aval.dtype).max) if self.may_wrap(variable) else self._bounds[variable]

    def _bound(self, equation: Equation, result: Variable) -> float:
        """A bound on the result's absolute value, before any wrapping around."""
        name = equation.primitive.name
        operands = [operand for place, operand in enumerate(equation.invars) if place not in chooser_places(equation)]
        bounds = [self._stored_bound(operand) for operand in operands]
        if result.aval.dtype == bool:
            return 1.0
        if name in _NO_LARGER or name in ("convert_element_type", "stop_gradient"):
            return max(bounds)
        if name in ("add", "add_any", "sub", "and", "or", "xor"):
            return sum(bounds)
        if name in ("floor", "ceil", "round") or (name == "div" and not is_float(result)):
            return bounds[0] + 1
        if name == "rem":
            return min(bounds)
        if name == "mul":
            return math.prod(bounds)
        if name == "square" or (name == "integer_pow" and equation.params["y"] >= 0):
            return math.prod(repeat(bounds[0], equation.params.get("y", 2)))
        if name == "iota":
            return float(result.aval.size)
        if name in ("argmax", "argmin"):
            return float(operands[0].aval.size)
        if name == "reduce_sum":
            return bounds[0] * math.prod(operands[0].aval.shape[axis] for axis in equation.params["axes"])
        if name in _RUNNING_SUMS:
            return sum(bounds) * operands[-1].aval.size
        if name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            return math.prod(bounds) * math.prod(operands[0].aval.shape[axis] for axis in summed)
        if name == "conv_general_dilated":
            return math.prod(bounds) * operands[1].aval.size
        return _ASSUMED_BOUND if is_float(result) else math.inf


def _largest(variable: Variable, value: Any) -> float:
    """The largest absolute value in a constant, or infinity if it holds a NaN or is no real array."""
    if not is_plain_number(variable):
        return math.inf
    return float(np.nan_to_num(np.abs(np.asarray(value, float)).max(initial=0), nan=math.inf))


def _is_whole(variable: Variable, value: Any) -> bool:
    return is_plain_number(variable) and bool(np.all(np.rint(np.asarray(value, float)) == np.asarray(value)))
