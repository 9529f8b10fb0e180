"""How long a traced computation would run, by which the faster of two ways to the same result is chosen.

`cost.measure` bounds the work of any computation from above. To rank two of them, operations must be weighed by their
kind: most are fused into one loop and cost little, while an exponential or a gather costs several times as much.
"""

import math
from typing import Any

from jax.extend.core import Literal, jaxprs_in_params

from .cost import PRODUCT_SPEEDUP, sparse_products

# Nanoseconds on a CPU for each number that an operation reads or writes, whichever are more.
_ARITHMETIC = 0.25
_PER_NUMBER = {
    **dict.fromkeys(["broadcast_in_dim", "convert_element_type", "copy", "iota", "reshape", "slice", "squeeze"], 0),
    **dict.fromkeys(["stop_gradient", "dynamic_slice"], 0),
    **dict.fromkeys(["transpose", "concatenate", "rem"], 0.5),
    **dict.fromkeys(["exp", "exp2", "expm1", "logistic", "tanh", "erf", "erfc", "sqrt", "rsqrt"], 1),
    **dict.fromkeys(["log", "log1p", "pow", "sin", "cos", "sinh", "cosh", "lgamma", "cumsum", "cumprod"], 3),
    **dict.fromkeys(["sort", "top_k", "cholesky", "lu", "triangular_solve"], 30),
    **dict.fromkeys(["eigh", "svd", "qr"], 100),
}
# The same for each index of a gather or a scatter, and for each number that it moves. The derivative of a gather is a
# scatter, so they share these.
_PER_INDEX = 3
_PER_MOVED_NUMBER = 2


def running_time(jaxpr: Any) -> float:
    """About how many nanoseconds a CPU takes for the operations that lead to the jaxpr's results."""
    needed = {result for result in jaxpr.outvars if not isinstance(result, Literal)}
    total = 0.0
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed.update(operand for operand in equation.invars if not isinstance(operand, Literal))
            total += _time_of(equation)
    return total


def _time_of(equation: Any) -> float:
    name = equation.primitive.name
    bodies = list(jaxprs_in_params(equation.params))
    written = sum(map(_size, equation.outvars))
    if name == "gather":
        return _PER_INDEX * _size(equation.invars[1]) + _PER_MOVED_NUMBER * written
    if name.startswith("scatter"):
        _, indices, updates = map(_size, equation.invars)
        return _PER_INDEX * indices + _PER_MOVED_NUMBER * updates + _ARITHMETIC * written
    if products := sparse_products(equation):  # Each is gathered, and then scattered.
        return 2 * _PER_MOVED_NUMBER * products + _ARITHMETIC * written
    if bodies:
        return equation.params.get("length", 1) * sum(map(running_time, bodies))
    numbers = max([written, *map(_size, equation.invars)])
    return _PER_NUMBER.get(name, _ARITHMETIC) * numbers + written * _products_per_result(equation) / PRODUCT_SPEEDUP


def _products_per_result(equation: Any) -> int:
    """The multiply-adds behind each number of a matrix product or a convolution, and otherwise 0."""
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        return math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
    if equation.primitive.name == "conv_general_dilated":
        kernel = equation.invars[1]
        return _size(kernel) // max(kernel.aval.shape[equation.params["dimension_numbers"].rhs_spec[0]], 1)
    return 0


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))
