"""Replacing some of a trace's equations by others that give the same values."""

import copy
from collections.abc import Callable, Sequence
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

    def inline(self, jaxpr: Any, operands: Sequence[Variable]) -> list[Variable]:
        """Add a jaxpr's equations, and return the variables that hold its results."""
        part = Trace(jaxpr)
        renamed = dict(zip(part.inputs, operands, strict=True))
        self.equations += [_with_operands(equation, renamed) for equation in part.equations]
        self.constants |= part.constants
        return [renamed.get(result, result) for result in part.outputs]

    def apply(self, function: Callable[..., Any], *operands: Variable) -> Variable:
        """Add the equations of a JAX function that returns one array, and return the variable that holds it."""
        (result,) = self.inline(jax.make_jaxpr(function)(*(operand.aval for operand in operands)), operands)
        return result


def inlined(trace: Trace, replacement: Callable[[Equation], Any]) -> Trace:
    """The trace `rewritten` with the jaxpr `replacement(equation)` in place of each equation, unless that is None."""

    def replace(equation: Equation, draft: Draft) -> list[Variable] | None:
        jaxpr = replacement(equation)
        return None if jaxpr is None else draft.inline(jaxpr, equation.invars)

    return rewritten(trace, replace)


def rewritten(trace: Trace, replace: Callable[[Equation, Draft], list[Variable] | None]) -> Trace:
    """A trace with the same inputs and values, or the very same trace if nothing is replaced.

    `replace(equation, draft)` computes the equation's results anew in the draft and returns them, or returns None to
    keep the equation. It is called from the outputs backwards, and only for the equations that are still needed.
    """
    needed = set(trace.outputs)
    renamed: dict[Variable, Variable] = {}
    constants = dict(trace.constants)
    backwards: list[Equation] = []
    for equation in reversed(trace.equations):
        if needed.isdisjoint(equation.outvars):
            continue
        draft = Draft()
        results = replace(equation, draft)
        if results is not None:
            renamed |= dict(zip(equation.outvars, results, strict=True))
            needed.update([renamed[result] for result in equation.outvars if result in needed])
            constants |= draft.constants
        for added in [equation] if results is None else reversed(draft.equations):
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
