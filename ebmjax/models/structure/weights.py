"""The weight of each entry of each term in the energy.

A `where`, a slice or a gather may leave an entry out. Such an entry may be infinite, or be divided by zero, and a
weight of 0 would not remove it. So the entries that are left out are found first, and take no part in any arithmetic.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .analysis import Analysis
from .operations import chooser_places, on_reals
from .trace import Variable

# A combining equation's number, and the place of one of its operands that does not depend on x.
_Place = tuple[int, int]


def entries_in_use(function: Callable[[Any], Array], arguments: Any) -> Any:
    """For each array in the arguments, a mask of the entries that the scalar function does not leave out.

    Only the arguments' shapes and types are read. A cotangent of NaN passes through any factor, even 0, and through
    no selection that leaves its entry out.
    """
    value, pull_back = jax.vjp(function, jax.tree.map(jnp.ones_like, arguments))
    return jax.tree.map(jnp.isnan, pull_back(jnp.full_like(value, jnp.nan))[0])


class Weights:
    """The derivative of the energy in each entry of each term. `held` has the values that do not depend on x."""

    def __init__(self, analysis: Analysis, held: Mapping[Variable, Any]) -> None:
        self._analysis = analysis
        self._held = held
        dtype = analysis.x.aval.dtype
        terms = [jnp.zeros(term.aval.shape, dtype) for term in analysis.terms]
        coefficients = {
            (number, place): held[operand]
            for number, equation in enumerate(analysis.combining)
            for place, operand in enumerate(equation.invars)
            if operand not in analysis.varying and place not in chooser_places(equation)
        }
        self._in_use: dict[Variable, Array] = {}
        if analysis.maskable:
            shapes = {place: jnp.zeros(jnp.shape(value), dtype) for place, value in coefficients.items()}
            used_terms, used_coefficients = entries_in_use(lambda arguments: self._energy(*arguments), (terms, shapes))
            masks = zip(analysis.terms, used_terms, strict=True)
            self._in_use = {term: mask for term, mask in masks if term in analysis.maskable}
            for place, is_used in used_coefficients.items():
                if not analysis.maskable.isdisjoint(analysis.combining[place[0]].outvars):
                    coefficients[place] = jnp.where(is_used, coefficients[place], 1)
        self._coefficients = coefficients
        self._slopes = dict(zip(analysis.terms, jax.grad(self._energy)(terms, coefficients), strict=True))

    def _energy(self, terms: list[Array], coefficients: Mapping[_Place, Any]) -> Array:
        """The energy as a function of its terms, and of the other operands of the combining equations."""
        values = {**self._held, **dict(zip(self._analysis.terms, terms, strict=True))}
        for number, equation in enumerate(self._analysis.combining):
            operands = [
                coefficients.get((number, place), values[operand]) for place, operand in enumerate(equation.invars)
            ]
            values.update(zip(equation.outvars, on_reals(equation, operands), strict=True))
        return values[self._analysis.energy]

    def constant(self) -> Array:
        """The energy where all terms are 0."""
        dtype = self._analysis.x.aval.dtype
        return self._energy([jnp.zeros(term.aval.shape, dtype) for term in self._analysis.terms], self._coefficients)

    def applied(self, term: Variable, value: Array) -> Array:
        """What each entry of the term adds to the energy, when it has this value."""
        if term in self._in_use:
            value = jnp.where(self._in_use[term], value, 0)
        return self._slopes[term] * value
