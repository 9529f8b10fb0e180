"""A constraint on the whole row, as a term for each of its conditions.

`where(is_forbidden.any(), inf, energy)` reads every site. But it equals `energy + where(is_forbidden, inf, 0).sum()`,
whose entries each read only the sites of one condition, such as one transition of a chain.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from .analysis import Analysis
from .operations import is_float
from .rewriting import Draft, rewritten
from .supports import width
from .trace import Equation, Trace, Variable

# For each operation, the value of its result that a single entry of its operands is enough to bring about.
_DECISIVE = {"or": True, "reduce_or": True, "and": False, "reduce_and": False}


def with_constraints_split(analysis: Analysis) -> Trace:
    """The energy's trace with such constraints as sums, or the very same trace if it has none."""
    trace = analysis.trace
    reading_inputs = trace.reading(trace.inputs)

    def replace(equation: Equation, draft: Draft) -> list[Variable] | None:
        if equation.primitive.name != "select_n" or equation.outvars[0] not in analysis.terms:
            return None
        condition, *cases = equation.invars
        is_scalar_choice = condition.aval.dtype == bool and not cases[0].aval.shape and is_float(cases[0])
        if not is_scalar_choice or condition not in analysis.varying:
            return None
        for value, case in zip((False, True), cases, strict=True):
            if case in reading_inputs or not np.isinf(trace.evaluate([case], {})[0]):
                continue
            causes = _causes(analysis, condition, value)
            if causes == [(condition, value)] and cases[not value] not in analysis.varying:
                return None  # It is a single penalty already, and to split it again would never end.
            conditions, values = zip(*causes, strict=True)
            return [draft.apply(partial(_with_penalties, values), cases[not value], case, *conditions)]
        return None

    return rewritten(trace, replace)


def _causes(analysis: Analysis, condition: Variable, value: bool) -> list[tuple[Variable, bool]]:
    """Conditions, each with a value. This condition has this `value` just if some entry of one of them has its own."""
    if condition in analysis.varying and width(analysis.varying[condition].support) > 2:
        equation = analysis.trace.source[condition]
        name = equation.primitive.name
        if name == "not":
            return _causes(analysis, equation.invars[0], not value)
        if _DECISIVE.get(name) == value:
            return [cause for operand in equation.invars for cause in _causes(analysis, operand, value)]
    return [(condition, value)]


def _with_penalties(values: tuple[bool, ...], energy: Array, infinity: Array, *conditions: Array) -> Array:
    """The energy, plus the infinity for each entry of a condition that has its forbidden value."""
    for condition, value in zip(conditions, values, strict=True):
        energy += (jnp.where(condition, infinity, 0) if value else jnp.where(condition, 0, infinity)).sum()
    return energy
