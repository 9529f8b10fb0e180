"""Whether an energy is a neural network. Its weights are never identified, so a fit does not check that they are."""

import math
from enum import IntEnum
from typing import Any

import jax
from jax.extend.core import Literal, jaxprs_in_params

from ..models.energy import Energy
from ..models.user_definition import UserDefinition
from .problem import Problem

# A user's nonlinear energy is a network if it has more free parameters than the first number and a hidden layer, or
# more than the second in any form.
_FEWEST_LAYERED_WEIGHTS = 20
_FEWEST_WEIGHTS = 1000

_PRODUCTS = {"dot_general", "conv_general_dilated"}
_ACTIVATIONS = {"tanh", "logistic", "max", "exp", "expm1", "log1p", "erf", "erfc", "select_n", "sin", "cos"}


class _Depth(IntEnum):
    """How far through a network a value lies."""

    INPUT = 0  # It does not depend on θ.
    WEIGHTS = 1
    SUMS = 2  # a matrix product or a convolution with weights
    HIDDEN = 3  # an activation of such sums
    OUTPUT = 4  # hidden units times further weights


def is_network(problem: Problem) -> bool:
    """True for a user's energy that is nonlinear in θ, and either has a hidden layer or is large."""
    return _is_nonlinear_in_over(_FEWEST_WEIGHTS, problem) or has_hidden_layer(problem)


def _is_nonlinear_in_over(count: int, problem: Problem) -> bool:
    """True for a user's energy that has over `count` free parameters, and is not linear in them."""
    is_users = isinstance(problem.model.definition, UserDefinition)
    return is_users and int(problem.free.sum()) > count and not problem.has_linear_model


def has_hidden_layer(problem: Problem) -> bool:
    """True for a user's energy of more than a few weights, which multiplies hidden units by further weights."""
    if not _is_nonlinear_in_over(_FEWEST_LAYERED_WEIGHTS, problem):
        return False
    model = problem.model
    rows = problem.rows.sample.data
    y = None if rows.y is None else rows.y[0]
    trace = jax.make_jaxpr(lambda theta, x: Energy.at(model, theta, y)(x))
    jaxpr = trace(problem.cast(problem.theta), problem.cast(rows.x[0])).jaxpr
    return _Depth.OUTPUT in _depths(jaxpr, [_Depth.WEIGHTS, _Depth.INPUT])


def _depths(jaxpr: Any, of_inputs: list[_Depth]) -> list[_Depth]:
    """The depth of each of the jaxpr's results."""
    known = dict(zip(jaxpr.invars, of_inputs, strict=True))

    def depth_of(variable: Any) -> _Depth:
        return _Depth.INPUT if isinstance(variable, Literal) else known.get(variable, _Depth.INPUT)

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _after(equation, list(map(depth_of, equation.invars))), strict=True))
    return list(map(depth_of, jaxpr.outvars))


def _after(equation: Any, operands: list[_Depth]) -> list[_Depth]:
    """The depth of each of an equation's results, from those of its operands."""
    for body in jaxprs_in_params(equation.params):
        if (len(body.invars), len(body.outvars)) == (len(operands), len(equation.outvars)):  # a call or a scan
            return _depths(body, operands)
    name = equation.primitive.name
    depth = max(operands, default=_Depth.INPUT)
    sizes = [math.prod(getattr(variable.aval, "shape", ())) for variable in equation.invars]
    has_weights = any(operand == _Depth.WEIGHTS and size > 1 for operand, size in zip(operands, sizes, strict=True))
    if depth == _Depth.WEIGHTS and name in _PRODUCTS:
        depth = _Depth.SUMS
    elif depth == _Depth.SUMS and name in _ACTIVATIONS:
        depth = _Depth.HIDDEN
    elif depth == _Depth.HIDDEN and has_weights and name in {*_PRODUCTS, "mul"}:
        depth = _Depth.OUTPUT
    return [depth] * len(equation.outvars)
