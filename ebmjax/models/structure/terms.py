"""An energy's terms and their weights, at one value of the parameters and of y."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .analysis import Analysis
from .operations import is_float, is_wide_integer, on_reals
from .supports import end_sites
from .trace import Variable


class Terms:
    """What is computed here without a row does not read x. Under a `vmap` over rows it is computed once for all."""

    def __init__(self, analysis: Analysis, sizes: tuple[int, ...], inputs: Mapping[Variable, Any]) -> None:
        self.analysis = analysis
        self.sizes = np.array(sizes)
        self.states = max(sizes)
        self.dtype = analysis.x.aval.dtype
        equations = analysis.trace.equations
        operands = (v for equation in equations if equation.outvars[0] in analysis.varying for v in equation.invars)
        held = list(dict.fromkeys(operand for operand in operands if operand not in analysis.varying))
        self._held = dict(zip(held, analysis.trace.evaluate(held, inputs), strict=True))
        self._weights = self._slopes()

    def _slopes(self) -> dict[Variable, Array]:
        """The energy's slope in each term."""
        analysis = self.analysis

        def energy(terms: list[Array]) -> Array:
            values = self._held | dict(zip(analysis.terms, terms, strict=True))
            for equation in analysis.combining:
                results = on_reals(equation, [values[operand] for operand in equation.invars])
                values.update(zip(equation.outvars, results, strict=True))
            return values[analysis.trace.output]

        slopes = jax.grad(energy)([jnp.zeros(term.aval.shape, self.dtype) for term in analysis.terms])
        return dict(zip(analysis.terms, slopes, strict=True))

    def evaluate(self, variables: Sequence[Variable], given: Mapping[Variable, Any]) -> list[Array]:
        return self.analysis.trace.evaluate(variables, {**self._held, **given})

    def _states(self, x: Any) -> dict[Variable, Array]:
        """x as the trace takes it. Too high a state means the highest."""
        return {self.analysis.x: jnp.minimum(x, self.sizes - 1).astype(self.dtype)}

    def _numbers(self, variables: Sequence[Variable], given: Mapping[Variable, Any]) -> list[Array]:
        """Their values, in types that can be subtracted."""
        return [
            value if is_float(variable) or is_wide_integer(variable) else value.astype(int)
            for variable, value in zip(variables, self.evaluate(variables, given), strict=True)
        ]

    def at(self, variables: Sequence[Variable], x: Any) -> list[Array]:
        """Their values at the states x [D]."""
        return self._numbers(variables, self._states(x))

    def joined(self, values: Sequence[Array]) -> Array:
        return jnp.concatenate([value.ravel().astype(self.dtype) for value in values])

    def weighted(self, terms: Sequence[Variable], values: Sequence[Array]) -> Array:
        """What each entry of these terms adds to the energy, as one vector."""
        # Joining comes last. A joined vector of weights would have derivatives of 0, and 0·∞ spoils a hard constraint.
        return self.joined([self._weights[term] * value for term, value in zip(terms, values, strict=True)])

    def entries(self, terms: Sequence[Variable], x: Any) -> Array:
        """The same at the states x."""
        return self.weighted(terms, self.at(terms, x))

    def shares(self, sums: Sequence[Variable]) -> tuple[list[Array], list[Array]]:
        """Values that are sums over sites, as a constant and what each state of each site adds to it, [D, q, …].

        A share comes from setting the other sites' own values to zero. Measuring it against another state would lose
        its digits wherever that state has a huge one, as under a hard constraint.
        """
        count, local = len(self.sizes), self.analysis.site_local_behind(sums)
        sites = [end_sites(self.analysis.varying[own].support)[0].reshape(own.aval.shape) for own in local]

        def alone(site: Any, state: Any) -> list[Array]:
            values = self.evaluate(local, self._states(state))
            kept = [
                jnp.where((own == site) | (own == count), value, jnp.zeros_like(value))
                for own, value in zip(sites, values, strict=True)
            ]
            return self._numbers(sums, dict(zip(local, kept, strict=True)))

        constants = alone(count, 0)
        each = jax.vmap(jax.vmap(alone, (None, 0)), (0, None))(jnp.arange(count), jnp.arange(self.states))
        return constants, jax.tree.map(jnp.subtract, each, constants)

    def other_states(self, x: Array) -> Array:
        """The states that each site does not have, in order, [D, q − 1]."""
        lowest = jnp.arange(self.states - 1, dtype=x.dtype)
        return lowest + (lowest >= x[:, None])
