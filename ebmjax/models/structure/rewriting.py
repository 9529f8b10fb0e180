"""Replacing some of a trace's equations by others that give the same values."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from .trace import Equation, Trace, Variable


class Draft:
    """The `equations` and `constants` that are to take the place of one equation."""

    def __init__(self) -> None:
        self.equations: list[Equation] = []
        self.constants: dict[Variable, Any] = {}

    def constant(self, value: np.ndarray) -> Variable:
        variable = Var(jax.typeof(value))
        self.constants[variable] = value
        return variable

    def apply(self, function: Callable[..., Any], *operands: Variable) -> Variable:
        """Add the equations of a JAX function that returns one array, and return the variable that holds it."""
        part = Trace(jax.make_jaxpr(function)(*(operand.aval for operand in operands)))
        renamed = dict(zip(part.inputs, operands, strict=True))
        self.equations += [_with_operands(equation, renamed) for equation in part.equations]
        self.constants |= part.constants
        (result,) = part.outputs
        return renamed.get(result, result)


def rewritten(trace: Trace, replace: Callable[[Equation, Draft], Variable | None]) -> Trace:
    """A trace with the same inputs and values, or the very same trace if nothing is replaced.

    `replace(equation, draft)` computes the equation's one result anew in the draft and returns it, or returns None to
    keep the equation. It is called from the outputs backwards, and only for the equations that are still needed.
    """
    needed = set(trace.outputs)
    renamed = {}
    constants = dict(trace.constants)
    backwards: list[Equation] = []
    for equation in reversed(trace.equations):
        if needed.isdisjoint(equation.outvars):
            continue
        draft = Draft()
        result = replace(equation, draft) if len(equation.outvars) == 1 else None
        if result is not None:
            renamed[equation.outvars[0]] = result
            needed.add(result)
            constants |= draft.constants
        for added in [equation] if result is None else reversed(draft.equations):
            if not needed.isdisjoint(added.outvars):
                backwards.append(added)
                needed.update(added.invars)
    if not renamed:
        return trace
    for variable in reversed(renamed):  # a result may be an earlier variable, which was itself replaced
        renamed[variable] = renamed.get(renamed[variable], renamed[variable])
    new = copy.copy(trace)
    new.equations = [_with_operands(equation, renamed) for equation in reversed(backwards)]
    new.outputs = [renamed.get(output, output) for output in trace.outputs]
    new.constants = {variable: value for variable, value in constants.items() if variable in needed}
    new.source = {result: equation for equation in new.equations for result in equation.outvars}
    return new


def _with_operands(equation: Equation, renamed: dict[Variable, Variable]) -> Equation:
    return equation.replace(invars=[renamed.get(operand, operand) for operand in equation.invars])
