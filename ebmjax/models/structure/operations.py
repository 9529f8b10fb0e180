"""What is known of JAX's primitives. A primitive that is not named here may mix its operands' entries in any way."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxprs_in_params

from ..tracing.jaxprs import is_reference
from .trace import SMOOTH_ACTIVATIONS, Equation, Variable


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# In these operations, each entry of the result is a copy of one entry of an operand.
MOVES = _names(
    "reshape squeeze transpose broadcast_in_dim slice rev concatenate pad split stack unstack tile copy "
    "gather dynamic_slice dynamic_update_slice scatter"
)
REDUCTIONS = _names("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin")
PRODUCTS = _names("mul dot_general conv_general_dilated")
# These operations leave some entries of an operand out.
SELECTIONS = _names("select_n gather slice dynamic_slice")
# Each of these linear operations uses every entry of its operands.
_USING_ALL = _names(
    "add add_any sub neg mul div dot_general reduce_sum cumsum convert_element_type "
    "reshape squeeze transpose broadcast_in_dim rev concatenate stack copy"
)
# These operations are linear in all of their operands together, other than a condition.
_SUMS = _names("add add_any sub neg reduce_sum cumsum reduce_window_sum select_n")
# These operations are entrywise and have no jumps.
_CONTINUOUS = _names(
    "add add_any sub neg mul div abs max min clamp select_n square integer_pow pow sqrt rsqrt cbrt exp exp2 expm1 "
    "log log1p logistic tanh sinh cosh asinh acosh atanh sin cos tan asin acos atan erf erfc erf_inv lgamma digamma "
    "is_finite stop_gradient log2 log2p1 exp2m1 sinpi cospi tanpi asinpi acospi atanpi fma fmuladd one_minus_square "
    "polynomial"
)
# These operations have a pole, or a domain with an edge, in their first operand.
_SINGULAR = _names(
    "sqrt rsqrt cbrt pow log log2 log1p log2p1 lgamma digamma tan tanpi asin asinpi acos acospi acosh atanh erf_inv"
)
# These operations are entrywise and have jumps.
_STEPS = _names(
    "eq ne lt le gt ge and or xor not sign floor ceil round rem atan2 atan2pi "
    "shift_left shift_right_logical shift_right_arithmetic"
)
# These entrywise operations give zero wherever their first operand is zero.
_KEEP_ZEROS = _names("neg abs sign square sqrt div tanh sinh sin expm1 log1p stop_gradient convert_element_type")
_WITH_CUSTOM_DERIVATIVE = _names("custom_jvp_call custom_vjp_call")
_KEEP_WHOLE = MOVES | PRODUCTS | _SUMS | _names("abs max min square iota convert_element_type scatter-add")

# The places of the operands that choose among the others' entries.
_CHOOSERS = {
    "gather": slice(1, None),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    "scatter": slice(1, 2),
    "scatter-add": slice(1, 2),
    "select_n": slice(0, 1),
}


def chooser_places(equation: Equation) -> range:
    """The places of the equation's operands that are indices or conditions."""
    return range(len(equation.invars))[_CHOOSERS.get(equation.primitive.name, slice(0))]


def is_float(variable: Variable) -> bool:
    return bool(jnp.issubdtype(variable.aval.dtype, jnp.floating))


def is_plain_number(variable: Variable) -> bool:
    """True for an array of booleans, integers or real floats, and False for a key, a `Ref` or a complex array."""
    kinds = (jnp.bool_, jnp.integer, jnp.floating)
    return not is_reference(variable) and any(jnp.issubdtype(variable.aval.dtype, kind) for kind in kinds)


def is_wide_integer(variable: Variable) -> bool:
    """Whether the variable holds signed integers of at least 32 bits."""
    return bool(jnp.issubdtype(variable.aval.dtype, jnp.signedinteger)) and variable.aval.dtype.itemsize >= 4


def is_summable(variable: Variable) -> bool:
    """Whether the variable's type is wide enough for its sums to be taken in another order."""
    return is_wide_integer(variable) or (is_float(variable) and variable.aval.dtype.itemsize >= 4)


def rearranges(equation: Equation) -> bool:
    """Whether each entry of the result is a copy of an operand's entry, which indices or a condition may choose."""
    return equation.primitive.name in MOVES or equation.primitive.name == "select_n"


def keeps_zeros(equation: Equation) -> bool:
    """Whether the equation is entrywise, and gives zero wherever its first operand is zero."""
    name = equation.primitive.name
    return name in _KEEP_ZEROS or (name == "integer_pow" and equation.params["y"] > 0)


def has_inner_equations(equation: Equation) -> bool:
    return any(True for _ in jaxprs_in_params(equation.params))


def has_custom_derivative(equation: Equation) -> bool:
    return equation.primitive.name in _WITH_CUSTOM_DERIVATIVE


def _inner_equations(equation: Equation) -> Iterator[Equation]:
    return (inner for jaxpr in jaxprs_in_params(equation.params) for inner in jaxpr.eqns)


def is_entrywise(equation: Equation) -> bool:
    """Whether each entry of the result depends only on the same entry of each operand, after broadcasting.

    This says nothing of a custom derivative; see `has_entrywise_derivatives`.
    """
    name = equation.primitive.name
    if name in _WITH_CUSTOM_DERIVATIVE or name == "jit":
        return all(map(is_entrywise, _inner_equations(equation)))
    if name == "broadcast_in_dim":
        return equation.invars[0].aval.shape == ()
    return name in _CONTINUOUS or name in _STEPS or name == "convert_element_type"


def is_continuous(equation: Equation) -> bool:
    """Whether the result has no jumps. It may still have a `singular_operand`."""
    name = equation.primitive.name
    if equation.params.get("name") in SMOOTH_ACTIVATIONS:
        return True
    if name == "ne":
        return equation.invars[0] is equation.invars[1]  # JAX's test for NaN
    is_arithmetic = name in MOVES | PRODUCTS | REDUCTIONS | _SUMS or name == "convert_element_type"
    return name in _CONTINUOUS or (is_arithmetic and is_float(equation.outvars[0]))


def singular_operand(equation: Equation) -> Variable | None:
    """The operand, if any, that may lie at a pole or at the edge of its domain, where rounding errors grow."""
    name = equation.primitive.name
    if name == "div":
        return equation.invars[1]
    is_reciprocal = name == "integer_pow" and equation.params["y"] < 0
    return equation.invars[0] if name in _SINGULAR or is_reciprocal else None


def keeps_whole(equation: Equation) -> bool:
    """Whether operands that hold whole numbers give whole numbers."""
    return equation.primitive.name in _KEEP_WHOLE


def is_linear(equation: Equation, varying: Collection[Variable]) -> bool:
    """Whether the result is an affine function of the `varying` operands, when the others are held constant.

    Integers are assumed not to wrap around.
    """
    name = equation.primitive.name
    result = equation.outvars[0]
    places = [place for place, operand in enumerate(equation.invars) if operand in varying]
    if not (is_float(result) or is_wide_integer(result)) or set(places) & set(chooser_places(equation)):
        return False
    if name == "convert_element_type":
        source = equation.invars[0]
        if is_float(source):
            return is_float(result) and result.aval.dtype.itemsize >= source.aval.dtype.itemsize
        return not jnp.iscomplexobj(source.aval)
    if name in PRODUCTS:
        return len(places) == 1
    if name == "div":
        return places == [0] and is_float(result)
    return name in MOVES or name in _SUMS or name == "scatter-add"


def may_leave_out(equation: Equation) -> bool:
    """Whether a linear equation may leave some entries of an operand out of its results."""
    return equation.primitive.name not in _USING_ALL


def is_product_of_two(equation: Equation) -> bool:
    """Whether the equation multiplies two operands, or squares one."""
    name = equation.primitive.name
    result = equation.outvars[0]
    is_square = name == "square" or (name == "integer_pow" and equation.params["y"] == 2)
    return (name in PRODUCTS or is_square) and (is_float(result) or is_wide_integer(result))


def on_reals(equation: Equation, operands: Sequence[Any]) -> list[Array]:
    """The results of a linear equation or a product, with floats in place of integers, so that it has derivatives."""
    result = equation.outvars[0]
    dtype = result.aval.dtype if is_float(result) else jnp.result_type(float)
    choosers = chooser_places(equation)
    operands = [value if place in choosers else jnp.asarray(value, dtype) for place, value in enumerate(operands)]
    if equation.primitive.name == "convert_element_type":
        return list(operands)
    params = {**equation.params}
    for name in params.keys() & {"preferred_element_type", "out_dtype"}:
        params[name] = None
    if params.get("mode") == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        # Where that promise is broken a gather clamps its index and a scatter drops it. Their transposes must too.
        is_gather = equation.primitive.name == "gather"
        params["mode"] = lax.GatherScatterMode.CLIP if is_gather else lax.GatherScatterMode.FILL_OR_DROP
    if equation.primitive.name == "scatter-add":  # its own addition is traced for the original type
        return [
            lax.scatter_add(operands[0], operands[1], operands[2], params["dimension_numbers"], mode=params["mode"])
        ]
    results = equation.primitive.bind(*operands, **params)
    return results if equation.primitive.multiple_results else [results]
