"""Which operations give nearly the same result when their operands have different rounding errors."""

from collections.abc import Collection, Mapping

import numpy as np

from .operations import has_custom_derivative, is_continuous, singular_operand
from .trace import Equation, Trace, Variable

_SMOOTH_FOR_POSITIVES = ("log", "log2", "log1p", "log2p1", "sqrt", "rsqrt", "pow", "div", "integer_pow")


class Rounding:
    """The sensitivity of a trace to rounding errors in its `varying` variables.

    `input_signs` gives what is known of the inputs' signs, coded as in `sign`.
    """

    def __init__(self, trace: Trace, varying: Collection[Variable], input_signs: Mapping[Variable, int]) -> None:
        self._trace = trace
        self._varying = varying
        self._signs = dict(input_signs)

    def is_harmless_in(self, equation: Equation) -> bool:
        """True if the equation has no jump, and no varying operand can reach a pole or the edge of its domain."""
        if has_custom_derivative(equation):
            return self._is_harmless_inside(equation)
        operand = singular_operand(equation)
        if operand not in self._varying:
            return is_continuous(equation)
        return equation.primitive.name in _SMOOTH_FOR_POSITIVES and self.sign(operand) > 0

    def _is_harmless_inside(self, call: Equation) -> bool:
        """Whether rounding is harmless in every equation of a call with a custom derivative."""
        body = Trace(call.params["call_jaxpr"])
        operands = dict(zip(body.inputs, call.invars, strict=True))
        varying = body.reading([inner for inner, outer in operands.items() if outer in self._varying])
        rounding = Rounding(body, varying, {inner: self.sign(outer) for inner, outer in operands.items()})
        return all(rounding.is_harmless_in(equation) for equation in body.equations if equation.outvars[0] in varying)

    def sign(self, variable: Variable) -> int:
        """1 if all the variable's entries are sure to be positive, 0 if none can be negative, and otherwise −1."""
        if variable not in self._signs:
            self._signs[variable] = self._prove_sign(variable)
        return self._signs[variable]

    def _prove_sign(self, variable: Variable) -> int:
        if variable not in self._trace.source:
            return int(np.sign(np.nan_to_num(np.min(self._trace.constants.get(variable, -1)), nan=-1)))
        equation = self._trace.source[variable]
        name = equation.primitive.name
        if name in ("exp", "exp2", "cosh", "logistic"):
            return 1
        if name == "square" or (name == "integer_pow" and equation.params["y"] % 2 == 0):
            return 0
        if name == "abs":
            return max(self.sign(equation.invars[0]), 0)
        if name in ("add", "mul", "div", "reduce_sum", "broadcast_in_dim", "reshape"):
            signs = [self.sign(operand) for operand in equation.invars]
            return max(signs) if name == "add" and min(signs) >= 0 else min(signs)
        return -1
