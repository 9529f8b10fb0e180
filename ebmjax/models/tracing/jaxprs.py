"""Copying and comparing jaxprs, the programs that JAX makes by tracing a function.

JAX 0.10 keeps a jaxpr's constants in a wrapper around it, and later versions keep them in the jaxpr. Both forms have
`eqns`, `invars` and `outvars`, and every function here takes either.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

_ADDRESS = re.compile(r"0x[0-9a-f]+")
_JAX_FOLDER = Path(jax.__file__).parent


def is_jaxpr(part: Any) -> bool:
    return hasattr(part, "eqns")


def is_reference(variable: Any) -> bool:
    """Whether a variable of a jaxpr is a `jax.Ref`, an array that can be written to."""
    return isinstance(variable.aval, jax.ref.AbstractRef)


def unwrapped(jaxpr: Any) -> Any:
    """The jaxpr without JAX 0.10's wrapper."""
    return next(jaxprs_in_params({"jaxpr": jaxpr}))


def constants_of(jaxpr: Any) -> list[Any]:
    """The values of the jaxpr's `constvars`."""
    return getattr(jaxpr, "consts", [])


def evaluate(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """The jaxpr's outputs for these inputs."""
    bare = unwrapped(jaxpr)
    reordered = bare.replace(eqns=[_with_vector_first(equation) for equation in bare.eqns])
    return jax.core.eval_jaxpr(reordered, constants_of(jaxpr), *inputs)


def _with_vector_first(equation: Any) -> Any:
    """The equation, with a product `matrix @ vector` turned into the equal `vector @ matrix.T`.

    `vmap` then puts the rows first in the result. With the rows last, each layer of a network would be transposed.
    """
    if equation.primitive.name != "dot_general" or [min(v.aval.ndim, 2) for v in equation.invars] != [2, 1]:
        return equation
    contracted, batch = equation.params["dimension_numbers"]
    precision = equation.params["precision"]
    if not contracted[0] or not (precision is None or isinstance(precision, tuple)):
        return equation
    swapped = {"dimension_numbers": (contracted[::-1], batch), "precision": precision and precision[::-1]}
    return equation.replace(invars=equation.invars[::-1], params=equation.params | swapped)


def inner_jaxprs(equation: Any) -> list[Any]:
    """The bodies of an equation that is a call or a loop."""
    holders = [equation.params, *map(_hidden_params, equation.params.values())]
    return [inner for params in holders for inner in jaxprs_in_params(params)]


def _hidden_params(value: Any) -> dict[str, Any]:
    """JAX 0.12 makes some operations, such as `custom_root`, into objects that hold their own parameters."""
    return value.params if hasattr(value, "expand") else {}


def dependent_outputs(jaxpr: Any, is_marked: Sequence[bool]) -> list[bool]:
    """Whether each of the jaxpr's outputs may depend on the marked inputs."""
    dependent = {id(variable) for variable, marked in zip(jaxpr.invars, is_marked, strict=True) if marked}
    for equation in jaxpr.eqns:
        operands = [id(variable) in dependent for variable in equation.invars]
        if any(operands):
            results = compress(equation.outvars, _dependent_results(equation, operands))
            dependent.update(map(id, [*results, *filter(is_reference, equation.invars)]))
    return [id(variable) in dependent for variable in jaxpr.outvars]


def _dependent_results(equation: Any, is_marked: list[bool]) -> list[bool]:
    """The same for an equation. The marked operands of a call, as of `jnp.where`, may reach only some results."""
    name = equation.primitive.name
    if name == "jit" and not equation.effects:
        return dependent_outputs(equation.params["jaxpr"], is_marked)
    if name == "cond" and not equation.effects and not is_marked[0]:
        by_branch = [dependent_outputs(branch, is_marked[1:]) for branch in equation.params["branches"]]
        return [any(same) for same in zip(*by_branch, strict=True)]
    if name == "scan" and not equation.effects:
        carries = carry_places(equation)
        while True:  # A carry that one step makes dependent is marked for the next.
            results = dependent_outputs(equation.params["jaxpr"], is_marked)
            carried = [before or after for before, after in zip(is_marked[carries], results, strict=False)]
            if carried == is_marked[carries]:
                return carried + results[len(carried) :]
            is_marked = [*is_marked[: carries.start], *carried, *is_marked[carries.stop :]]
    return [True] * len(equation.outvars)


def carry_places(scan: Any) -> slice:
    """Where a `scan`'s carries lie among its operands: after the constants, and before the sequences."""

    def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    body = scan.params["jaxpr"]
    end = count_unstacked(scan.invars, body.invars)
    return slice(end - count_unstacked(scan.outvars, body.outvars), end)


def with_copied_constants(part: Any) -> Any:
    """A copy of a jaxpr, or of any part of one, that shares no NumPy array or `Ref` with the original."""
    if isinstance(part, np.ndarray):
        return part.copy()
    if isinstance(part, jax.Ref) and not isinstance(part, jax.core.Tracer):
        with jax.core.eval_context():
            return jax.new_ref(part[...])
    if isinstance(part, Literal):
        return Literal(with_copied_constants(part.val), part.aval)
    if type(part) in (tuple, list):
        return type(part)(map(with_copied_constants, part))
    if not is_jaxpr(part):
        return part
    copied = _with_copied_equations(unwrapped(part))
    constants = with_copied_constants(constants_of(part))
    if unwrapped(part) is not part:
        return part.replace(jaxpr=copied, consts=constants)
    return copied.replace(consts=constants) if constants else copied


def _with_copied_equations(jaxpr: Any) -> Any:
    equations = [
        equation.replace(
            invars=with_copied_constants(equation.invars),
            params={name: with_copied_constants(value) for name, value in equation.params.items()},
        )
        for equation in jaxpr.eqns
    ]
    return jaxpr.replace(eqns=equations, outvars=with_copied_constants(jaxpr.outvars))


def fingerprint(jaxpr: Any) -> str:
    """A digest of the operations and of every constant. A jaxpr's printed form would leave the arrays out."""
    digest = hashlib.sha256()
    for piece in _pieces(jaxpr):
        digest.update(f"{piece};".encode() if isinstance(piece, str) else piece)
    return digest.hexdigest()


def _pieces(part: Any) -> Iterator[Any]:
    """Texts and buffers that together determine a part of a jaxpr."""
    if isinstance(part, jax.core.Tracer):  # a variable of the caller's own `jit` or `grad`
        yield f"tracer {id(part)}"
    elif isinstance(part, jax.Ref):
        yield from _pieces(part[...])
    elif isinstance(part, jax.Array) and jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key):
        yield from _pieces(jax.random.key_data(part))
    elif isinstance(part, np.ndarray | np.generic | jax.Array):
        yield f"{part.dtype}{part.shape}"
        yield np.asarray(part).ravel().view(np.uint8)
    elif isinstance(part, tuple | list):
        yield f"{len(part)} items"
        for item in part:
            yield from _pieces(item)
    elif is_jaxpr(part):
        yield from _pieces(constants_of(part))
        yield from _equation_pieces(part)
    else:
        yield _ADDRESS.sub("", repr(part))
        for hidden in jaxprs_in_params(_hidden_params(part)):
            yield from _pieces(hidden)


def _equation_pieces(jaxpr: Any) -> Iterator[Any]:
    numbers: dict[Any, int] = {}

    def described(variables: Any) -> Iterator[Any]:
        for variable in variables:
            yield str(variable.aval)
            if isinstance(variable, Literal):
                yield from _pieces(variable.val)
            else:
                yield f"variable {numbers.setdefault(variable, len(numbers))}"

    yield from described([*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        yield from _pieces(sorted(equation.params.items()))
        yield from described([*equation.invars, *equation.outvars])
    yield from described(jaxpr.outvars)


def inner_calls(jaxpr: Any) -> Iterator[str]:
    """The kinds of call in the jaxpr at any depth, such as `jit` or `scan`, other than to JAX's own functions."""
    for equation in _users_equations(jaxpr):
        if _users_inner_jaxprs(equation):
            yield equation.primitive.name


def numpy_constants(jaxpr: Any) -> list[np.ndarray]:
    """The NumPy arrays that the user's code brought into the jaxpr, at any depth."""
    constants = list(constants_of(jaxpr))
    for equation in _users_equations(jaxpr):
        constants += [operand.val for operand in equation.invars if isinstance(operand, Literal)]
    for inner in _users_jits(jaxpr):
        constants += inner.consts
    return [constant for constant in constants if isinstance(constant, np.ndarray)]


def largest_constant(jaxpr: Any) -> int:
    """The number of entries in the largest array that the user's code brought into the jaxpr, at any depth."""
    sizes = [variable.aval.size for variable in unwrapped(jaxpr).constvars]
    sizes += [np.size(constant) for inner in _users_jits(jaxpr) for constant in inner.consts]
    return max([*sizes, *(constant.size for constant in numpy_constants(jaxpr))], default=0)


def release_constants(jaxpr: Any) -> None:
    """Give the user's jitted functions copies of their NumPy constants, in the traces that JAX keeps of them.

    JAX can then forget how it converted those arrays, and the user's next trace converts them in its own precision.
    """
    for inner in _users_jits(jaxpr):
        inner.consts[:] = with_copied_constants(inner.consts)


def _users_jits(jaxpr: Any) -> Iterator[Any]:
    """The bodies of the user's jitted functions in the jaxpr, at any depth."""
    for equation in _users_equations(jaxpr):
        if equation.primitive.name == "jit" and _users_inner_jaxprs(equation):
            yield equation.params["jaxpr"]


def _users_equations(jaxpr: Any) -> Iterator[Any]:
    """The jaxpr's equations at any depth, other than those inside JAX's own functions."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in _users_inner_jaxprs(equation):
            yield from _users_equations(inner)


def _users_inner_jaxprs(equation: Any) -> list[Any]:
    inners = inner_jaxprs(equation)
    if equation.primitive.name not in ("jit", "custom_jvp_call"):
        return inners
    return [inner for inner in inners if not Path(inner.debug_info.func_filename or "").is_relative_to(_JAX_FOLDER)]
