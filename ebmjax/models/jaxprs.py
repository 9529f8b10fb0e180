"""Copying and comparing jaxprs, the programs that JAX makes by tracing a function."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

_ADDRESS = re.compile(r"0x[0-9a-f]+")
_JAX_FOLDER = Path(jax.__file__).parent


def with_copied_constants(part: Any) -> Any:
    """A jaxpr, or any part of one, that shares no NumPy array with the function that it came from."""
    if isinstance(part, np.ndarray):
        return part.copy()
    if isinstance(part, Literal):
        return Literal(with_copied_constants(part.val), part.aval)
    if type(part) in (tuple, list):
        return type(part)(map(with_copied_constants, part))
    if isinstance(part, ClosedJaxpr):
        return ClosedJaxpr(_with_copied_equations(part.jaxpr), with_copied_constants(part.consts))
    return _with_copied_equations(part) if isinstance(part, Jaxpr) else part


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
    elif isinstance(part, jax.Array) and jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key):
        yield from _pieces(jax.random.key_data(part))
    elif isinstance(part, np.ndarray | np.generic | jax.Array):
        yield f"{part.dtype}{part.shape}"
        yield np.asarray(part).ravel().view(np.uint8)
    elif isinstance(part, tuple | list):
        yield f"{len(part)} items"
        for item in part:
            yield from _pieces(item)
    elif isinstance(part, ClosedJaxpr):
        yield from _pieces(part.consts)
        yield from _equation_pieces(part.jaxpr)
    elif isinstance(part, Jaxpr):
        yield from _equation_pieces(part)
    else:
        yield _ADDRESS.sub("", repr(part))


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
    """The kinds of call in it, at any depth, such as `jit` or `scan`. Calls to JAX's own functions are left out."""
    for equation in jaxpr.eqns:
        kind = equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            source = Path(inner.debug_info.func_filename or "")
            if kind not in ("jit", "custom_jvp_call") or not source.is_relative_to(_JAX_FOLDER):
                yield kind
                yield from inner_calls(inner)
