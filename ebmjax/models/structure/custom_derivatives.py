"""Calls with a `custom_jvp` or a `custom_vjp`, whose derivative may depend on entries that their value does not."""

from typing import Any

import jax

from .operations import has_custom_derivative, is_entrywise, is_float, is_linear
from .trace import Equation, Trace


def has_entrywise_derivatives(trace: Trace, equation: Equation, orders: int = 2) -> bool:
    """Whether the first `orders` derivatives of an entrywise equation of the trace are entrywise too."""
    if orders == 0 or not has_custom_derivative(equation):
        return True
    try:
        derivative = _traced_derivative(trace, equation)
    except Exception:  # the rule is the user's code, and a fit that needs it will show the error
        return False
    depending_on_inputs = derivative.reading(derivative.inputs)
    depending_on_direction = derivative.reading(derivative.inputs[len(equation.invars) :])
    for step in derivative.equations:
        if step.outvars[0] not in depending_on_inputs:
            continue
        if not (is_entrywise(step) and has_entrywise_derivatives(derivative, step, orders - 1)):
            return False
        # A rule that clips its cotangent, say, depends on how the energy's terms are grouped.
        if step.outvars[0] in depending_on_direction and not is_linear(step, depending_on_direction):
            return False
    return True


def _traced_derivative(trace: Trace, call: Equation) -> Trace:
    """The call's custom rule as a trace. Its inputs are the call's operands, and then the tangents or cotangents."""
    arguments = [operand for operand in call.invars[call.params["num_consts"] :] if is_float(operand)]
    results = [result for result in call.outvars if is_float(result)]
    is_forward = call.primitive.name == "custom_jvp_call"

    def derivative(operands: list[Any], directions: list[Any]) -> Any:
        given = dict(zip(call.invars, operands, strict=True))
        point = [given[argument] for argument in arguments]

        def function(values: list[Any]) -> list[Any]:
            return trace.evaluate(results, given | dict(zip(arguments, values, strict=True)))

        if is_forward:
            return jax.jvp(function, [point], [directions])[1]
        return jax.vjp(function, point)[1](directions)

    directions = [variable.aval for variable in (arguments if is_forward else results)]
    return Trace(jax.make_jaxpr(derivative)([operand.aval for operand in call.invars], directions))
