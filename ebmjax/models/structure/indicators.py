"""A function of the states, made differentiable in their indicators.

`one_hot(x, q)`, `x == 2` and `table[x.astype(int)]` have no gradient in x. But each entry of such a value depends on
a single site i, so it equals Σ_a [x_i = a]·(its value at x_i = a), which is linear in that site's indicators.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..tracing.snapshot import in_clean_thread
from .indices import apply_to_integers, broadcast_along
from .operations import MOVES, chooser_places, is_entrywise, is_float
from .trace import Equation, Trace, Variable

# For each entry of a value, the number of the one site that it reads, from 1, or 0 if it reads none.
Sites = np.ndarray


def with_indicators(
    function: Callable[[Array], Array], x: Array, sizes: tuple[int, ...]
) -> Callable[..., Array] | None:
    """`function` with a second argument, a shift [D, max q] of the indicators. x gives only the type of the states.

    At a shift of zero the value is the function's own, and the gradient in the shift is that in the indicators. Where
    the function uses a state as a number, that number is Σ_a a·[x_i = a]. Loops are followed only in that sense.
    The result is None if the function uses its states in no other way, since its gradient in x then says as much.
    """
    trace = Trace(jax.make_jaxpr(function)(x))
    (states,) = trace.inputs
    sites, crossings = _follow_sites(trace)
    if not crossings:
        return None
    uniform_rows = np.minimum(np.arange(max(sizes))[:, None], np.array(sizes) - 1).astype(x.dtype)

    def shifted(x: Array, shift: Array) -> Array:
        given = {states: x + (shift * np.arange(max(sizes), dtype=x.dtype)).sum(axis=1)}

        def change(of_row: Callable[[Array], Array], entry_sites: Sites) -> Array:
            """Σ_a shift[i, a]·(the value at x_i = a), for each entry and its site i."""
            values = lax.stop_gradient(jax.vmap(of_row, out_axes=-1)(uniform_rows)).astype(shift.dtype)
            shifts = jnp.pad(shift, [(1, 0), (0, 0)])[_compact(entry_sites)]
            return jnp.einsum("...a,...a->...", shifts, jnp.where(jnp.isfinite(values), values, 0))

        def at_row(result: Variable, discrete: list[Variable], row: Array) -> Array:
            replaced = dict(zip(discrete, trace.evaluate(discrete, {states: row}), strict=True))
            return trace.evaluate([result], given | replaced)[0]

        for equation, result_sites in crossings:
            (result,) = equation.outvars
            discrete = _discrete_operands(equation, sites)
            if result_sites is not None:
                addition = change(partial(at_row, result, discrete), result_sites)
            else:  # A matrix product is linear in its operand, which can take the change itself.
                operands = trace.evaluate(equation.invars, given)
                operand = discrete[0]
                operands[equation.invars.index(operand)] = change(partial(at_row, operand, discrete), sites[operand])
                addition = equation.primitive.bind(*operands, **equation.params)
            given[result] = trace.evaluate([result], given)[0] + addition.astype(result.aval.dtype)
        return trace.evaluate(trace.outputs, given)[0]

    return shifted


def _follow_sites(trace: Trace) -> tuple[dict[Variable, Sites], list[tuple[Equation, Sites | None]]]:
    """The values whose entries each read one site, and the equations at which the discrete ones among them give floats.

    Each such equation comes with the sites that its result reads in that way, or with None if it is a matrix product.
    """
    (states,) = trace.inputs
    sites = {states: np.arange(1, 1 + states.aval.size, dtype=np.int32)}
    reads_states = trace.reading([states])
    traced = [variable for variable, value in trace.constants.items() if isinstance(value, jax.core.Tracer)]
    unknown = reads_states | trace.reading(traced)
    crossings: list[tuple[Equation, Sites | None]] = []
    for equation in trace.equations:
        if sites.keys().isdisjoint(equation.invars):
            continue
        discrete = _discrete_operands(equation, sites)
        if discrete and len(equation.outvars) == 1 and is_float(equation.outvars[0]):
            result_sites = _result_sites(equation, {operand: sites[operand] for operand in discrete})
            if result_sites is not None or equation.primitive.name == "dot_general":
                crossings.append((equation, result_sites))
        elif all(operand in sites or operand not in reads_states for operand in equation.invars):
            choosers = [equation.invars[place] for place in chooser_places(equation)]
            if equation.primitive.name in MOVES and unknown.isdisjoint(choosers):
                sites.update(zip(equation.outvars, _moved_sites(trace, equation, sites), strict=True))
            elif len(equation.outvars) == 1 and (result_sites := _result_sites(equation, sites)) is not None:
                sites[equation.outvars[0]] = result_sites
    return sites, crossings


def _discrete_operands(equation: Equation, sites: dict[Variable, Sites]) -> list[Variable]:
    return [operand for operand in equation.invars if operand in sites and not is_float(operand)]


def _moved_sites(trace: Trace, equation: Equation, sites: dict[Variable, Sites]) -> list[Sites]:
    """The sites of the results of an operation that moves entries to places that are known."""
    operands = [sites.get(operand, np.zeros(operand.aval.shape, np.int32)) for operand in equation.invars]

    def move() -> list[Sites]:
        for place in chooser_places(equation):
            operands[place] = trace.evaluate([equation.invars[place]], {})[0]
        return apply_to_integers(equation, operands)

    return in_clean_thread(move, jax.enable_x64.value)


def _result_sites(equation: Equation, sites: dict[Variable, Sites]) -> Sites | None:
    """The sites of an entrywise result or of a look-up. None for any other, or if an entry would read two sites."""
    shape = equation.outvars[0].aval.shape
    name = equation.primitive.name
    if is_entrywise(equation):
        parts = [sites[operand] for operand in equation.invars if operand in sites]
    elif name == "dynamic_slice" and equation.invars[0] not in sites:
        parts = [sites[index] for index in equation.invars if index in sites]
    elif name == "gather" and equation.invars[0] not in sites:
        window_axes = equation.params["dimension_numbers"].offset_dims
        axes = [axis for axis in range(len(shape)) if axis not in window_axes]
        parts = [broadcast_along(part, shape, axes) for part in np.moveaxis(sites[equation.invars[1]], -1, 0)]
    else:
        return None
    merged = reduce(np.maximum, parts)
    agrees = all(((part == merged) | (part == 0)).all() for part in parts)
    return np.broadcast_to(merged, shape) if agrees else None


def _compact(sites: Sites) -> Any:
    """The sites with a length of 1 along each axis on which they do not vary."""
    for axis in range(sites.ndim):
        first = sites[(slice(None),) * axis + (slice(1),)]
        sites = first if (sites == first).all() else sites
    return sites
