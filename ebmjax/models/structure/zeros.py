"""The constants of a trace, and the entries that their zeros make zero at every x, θ and y.

A parameter is never a constant, whatever its present value. Zero times anything counts as zero. Where that other factor
is infinite the energy itself is NaN, so nothing that it defines is changed.
"""

from functools import reduce
from typing import Any

import numpy as np

from .indices import apply_to_integers
from .operations import chooser_places, is_plain_number, keeps_zeros, rearranges
from .trace import Equation, Trace, Variable

# A boolean array that is False where a value is surely zero, or None if no entry is.
Mask = np.ndarray | None


class Zeros:
    """What the constants of a trace say about its values."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._depending_on_inputs = trace.reading(trace.inputs)
        self._values: dict[Variable, np.ndarray] = {}
        self._masks: dict[Variable, Mask] = dict.fromkeys(trace.inputs)
        for equation in trace.equations:
            if equation.outvars[0] in self._depending_on_inputs:
                self._follow(equation)

    def constant(self, variable: Variable) -> Any:
        """The variable's value as a NumPy array, or None if it depends on any input."""
        if variable in self._depending_on_inputs or not is_plain_number(variable):
            return None
        if variable not in self._values:
            is_given = variable in self.trace.constants
            value = self.trace.constants[variable] if is_given else self.trace.evaluate([variable], {})[0]
            self._values[variable] = np.asarray(value)
        return self._values[variable]

    def nonzero(self, variable: Variable) -> Mask:
        """The entries of the variable that may not be zero, or None if that is all of them."""
        if variable not in self._masks:
            source = self.trace.source.get(variable)
            # Evaluating an equation compiles it, so a constant that is only rearranged or converted is followed.
            if source and (rearranges(source) or source.primitive.name == "convert_element_type"):
                self._follow(source)
            else:
                value = self.constant(variable)
                self._record(variable, None if value is None else value != 0)
        return self._masks[variable]

    def _record(self, variable: Variable, mask: Mask) -> None:
        self._masks[variable] = None if mask is None or mask.all() else np.broadcast_to(mask, variable.aval.shape)

    def _follow(self, equation: Equation) -> None:
        masks = self._rearranged(equation) if rearranges(equation) else [self._entrywise(equation)]
        for number, result in enumerate(equation.outvars):
            self._record(result, masks[number] if number < len(masks) else None)

    def _entrywise(self, equation: Equation) -> Mask:
        name = equation.primitive.name
        if name in ("mul", "and"):
            masks = [mask for mask in map(self.nonzero, equation.invars) if mask is not None]
            return reduce(np.logical_and, masks) if masks else None
        if name in ("add", "add_any", "sub", "or"):
            return self._union(equation.invars)
        return self.nonzero(equation.invars[0]) if keeps_zeros(equation) else None

    def _union(self, variables: list[Variable]) -> Mask:
        if self._has_no_zeros(variables):
            return None
        masks: list[Any] = [self.nonzero(variable) for variable in variables]
        return None if any(mask is None for mask in masks) else reduce(np.logical_or, masks)

    def _has_no_zeros(self, variables: list[Variable]) -> bool:
        """Whether any of the variables is known to have no zeros, without evaluating a constant."""
        return any(variable in self._masks and self._masks[variable] is None for variable in variables)

    def _rearranged(self, equation: Equation) -> list[Mask]:
        """The masks of a rearranging operation's results. The list is empty if none of them has zeros."""
        choosers = {place: equation.invars[place] for place in chooser_places(equation)}
        copied = [operand for place, operand in enumerate(equation.invars) if place not in choosers]
        if not self._depending_on_inputs.isdisjoint(choosers.values()):
            return [self._union(copied)] if equation.primitive.name == "select_n" else []
        if all(self.nonzero(operand) is None for operand in copied):
            return []

        def is_zero(operand: Variable) -> np.ndarray:
            mask = self.nonzero(operand)
            return np.zeros(operand.aval.shape, np.int8) if mask is None else np.asarray(~mask, np.int8)

        operands = [self.constant(v) if place in choosers else is_zero(v) for place, v in enumerate(equation.invars)]
        return [np.asarray(result == 0) for result in apply_to_integers(equation, operands)]
