"""Equations that compute only chosen entries of a trace's values, and sums of their products.

For `outer(x, x)` at the entries (i, j) they compute `x[i] * x[j]`, so the whole matrix is never formed.
"""

from collections.abc import Collection, Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .indices import before_broadcasting
from .operations import has_inner_equations, is_entrywise, is_summable, rearranges
from .rewriting import Draft
from .summands import Factor, Products, copies, summands
from .trace import Equation, Variable
from .zeros import Zeros

_DEEPEST = 32  # Entries are followed back through at most this many equations.
_GATHERING = lax.GatherDimensionNumbers(offset_dims=(), collapsed_slice_dims=(0,), start_index_map=(0,))
_SCATTERING = lax.ScatterDimensionNumbers((), inserted_window_dims=(0,), scatter_dims_to_operand_dims=(0,))


class Gatherer:
    """Writes such equations into a draft. The `varying` variables are those that depend on x."""

    def __init__(self, zeros: Zeros, varying: Collection[Variable], draft: Draft) -> None:
        self._zeros = zeros
        self._varying = varying
        self._draft = draft
        self._taken: dict[tuple[Variable, bytes], Variable] = {}
        self._depth = 0

    def value(self, variable: Variable, listed: Sequence[Products]) -> Variable:
        """A variable like this one, whose entries are the sums of these products."""
        total = self._total(listed, variable.aval.size, variable.aval.dtype)
        return self._draft.apply(partial(jnp.reshape, shape=variable.aval.shape), total)

    def take(self, variable: Variable, entries: np.ndarray) -> Variable:
        """These entries of the variable, as a vector."""
        key = (variable, entries.astype(int).tobytes())
        if key not in self._taken:
            self._depth += 1
            self._taken[key] = self._computed(variable, entries) or self._gathered(variable, entries)
            self._depth -= 1
        return self._taken[key]

    def _gathered(self, variable: Variable, entries: np.ndarray) -> Variable:
        """The entries, picked from the whole value."""
        indices = entries.astype(np.int32)[:, None]

        def gather(value: Array) -> Array:
            if (np.diff(entries) == 1).all():
                return lax.slice_in_dim(value.ravel(), int(entries[0]), int(entries[-1]) + 1)
            return lax.gather(value.ravel(), indices, _GATHERING, (1,), mode="promise_in_bounds")

        return self._draft.apply(gather, variable)

    def _computed(self, variable: Variable, entries: np.ndarray) -> Variable | None:
        """The entries, computed without the rest of the value. None if that is impossible, or would save nothing."""
        if (constant := self._zeros.constant(variable)) is not None:
            return self._draft.constant(constant.flat[entries].astype(variable.aval.dtype))
        equation = self._zeros.trace.source.get(variable)
        if equation is None or len(entries) >= variable.aval.size or self._depth > _DEEPEST:
            return None
        if rearranges(equation) and (parts := copies(self._zeros, variable, entries)):
            return self._joined(parts)
        if is_entrywise(equation) and not has_inner_equations(equation):
            return self._entrywise(equation, entries)
        # A product of x with weights is faster as a whole, and depends on the same sites.
        is_linear = sum(operand in self._varying for operand in equation.invars) == 1
        is_few = 2 * len(entries) <= variable.aval.size
        if equation.primitive.name == "dot_general" and is_summable(variable) and is_few and not is_linear:
            listed = summands(self._zeros, variable, entries)
            return None if listed is None else self._total(listed, len(entries), variable.aval.dtype)
        return None

    def _joined(self, parts: Sequence[Products]) -> Variable:
        """The entries of a rearranged value, each part of which is copied from one operand."""
        pieces = [self.take(part.factors[0].variable, part.factors[0].entries) for part in parts]
        joined = self._draft.apply(lambda *pieces: lax.concatenate(pieces, 0), *pieces)
        return self._gathered(joined, np.argsort(np.concatenate([part.sums for part in parts])))

    def _entrywise(self, equation: Equation, entries: np.ndarray) -> Variable:
        shape = equation.outvars[0].aval.shape
        operands = [self.take(v, before_broadcasting(entries, v.aval.shape, shape)) for v in equation.invars]
        params = {name: None if name.endswith("sharding") else value for name, value in equation.params.items()}
        return self._draft.apply(partial(equation.primitive.bind, **params), *operands)

    def _total(self, listed: Sequence[Products], count: int, dtype: Any) -> Variable:
        """The `count` sums of these products, as a vector."""
        parts = [
            self._draft.apply(partial(_summed, products, count), self._product(products, dtype)) for products in listed
        ]
        if not parts:
            return self._draft.constant(np.zeros(count, dtype))
        return self._draft.apply(lambda *parts: reduce(lax.add, parts), *parts)

    def _product(self, products: Products, dtype: Any) -> Variable:
        # The factors that depend on x come first. Their product is then a term, and the others are its weight.
        factors = sorted(products.factors, key=lambda factor: (factor.divides, factor.variable not in self._varying))
        values = [self.take(factor.variable, factor.entries) for factor in factors]
        return self._draft.apply(partial(_multiplied, factors, dtype), *values)


def _multiplied(factors: Sequence[Factor], dtype: Any, *values: Array) -> Array:
    """The product of the factors, which have these values. It is 0 where any condition among them fails."""
    pairs = list(zip(factors, values, strict=True))
    conditions = [value == np.array(factor.case, value.dtype) for factor, value in pairs if factor.case is not None]
    counts = reduce(jnp.logical_and, conditions) if conditions else None
    product = None
    for factor, value in pairs:
        if factor.case is None:
            # A factor that is left out may be infinite, and would then make NaN of the others' derivatives.
            value = value.astype(dtype) if counts is None else jnp.where(counts, value.astype(dtype), 1)
            product = value if product is None else product / value if factor.divides else product * value
    assert product is not None
    return product if counts is None else jnp.where(counts, product, 0)


def _summed(products: Products, count: int, values: Array) -> Array:
    """The `count` sums of the products, which have these values."""
    values = values if products.sign > 0 else -values
    each = len(values) // count
    if np.array_equal(products.sums, np.repeat(np.arange(count), each)):
        return values if each == 1 else lax.reduce_sum(values.reshape(count, each), [1])
    indices = products.sums.astype(np.int32)[:, None]
    return lax.scatter_add(jnp.zeros(count, values.dtype), indices, values, _SCATTERING, mode="promise_in_bounds")
