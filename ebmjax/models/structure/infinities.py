"""Derivatives of tables that hold infinite energies.

A forbidden state has no probability, so a sum's derivative in its energy is 0. On the way back to θ, that 0 may meet an
infinite factor, as in `beta * where(is_forbidden, inf, cost)` or `log(p * is_allowed)`, and would give NaN.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .analysis import Analysis
from .operations import is_float, singular_operand
from .rewriting import inlined
from .trace import Equation, Trace


def weighted_where(is_used: Array, weights: Array, tables: Array) -> Array:
    """The tables [n, …] times their weights [n], with no derivative where they are not finite.

    A table that is not used has a weight of 0, and gives 0 whatever it holds.
    """
    is_finite = jnp.isfinite(tables)
    # On a CPU, the gradient over many rows is ten times faster for this product than for a broadcast one.
    finite_part = jnp.einsum("n,n...->n...", weights, jnp.where(is_finite, tables, 0), precision="highest")
    is_used, weights = (each.reshape(-1, *[1] * (tables.ndim - 1)) for each in (is_used, weights))
    return finite_part + lax.stop_gradient(jnp.where(is_finite | ~is_used, 0, weights * tables))


def may_have_infinities(analysis: Analysis) -> bool:
    """Whether the trace holds an infinite constant, or a function of x that has a pole."""
    trace = analysis.trace
    has_pole = any(singular_operand(equation) in analysis.varying for equation in trace.equations)
    floats = (value for variable, value in trace.constants.items() if is_float(variable))
    return has_pole or any(np.isinf(np.asarray(value, float)).any() for value in floats)


def with_finite_derivatives(function: Callable[..., Array], *arguments: Any) -> Array:
    """`function(*arguments)`, in which no derivative passes through a product or a pole whose result is not finite."""
    trace = inlined(Trace(jax.make_jaxpr(function)(*arguments)), _guarded_jaxpr)
    return trace.evaluate(trace.outputs, dict(zip(trace.inputs, arguments, strict=True)))[0]


def _guarded_jaxpr(equation: Equation) -> Any:
    has_factor = equation.primitive.name in ("mul", "square", "integer_pow", "exp") or singular_operand(equation)
    if not (has_factor and is_float(equation.outvars[0])):
        return None
    return jax.make_jaxpr(partial(_guarded, equation))(*(operand.aval for operand in equation.invars))


def _guarded(equation: Equation, *operands: Array) -> Array:
    operation = partial(equation.primitive.bind, **equation.params)
    result = operation(*map(lax.stop_gradient, operands))
    is_finite = jnp.isfinite(result)
    harmless = (jnp.where(is_finite, operand, jnp.full_like(operand, 0.5)) for operand in operands)
    return jnp.where(is_finite, operation(*harmless), result)
