"""An energy's terms and their weights, at one value of the parameters and of y."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .analysis import Analysis
from .supports import end_sites
from .trace import Variable
from .weights import Weights

Conversion = Callable[[Sequence[Array]], list[Array]]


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
        self._weights = Weights(analysis, self._held)

    def evaluate(self, variables: Sequence[Variable], given: Mapping[Variable, Any]) -> list[Array]:
        return self.analysis.trace.evaluate(variables, {**self._held, **given})

    def _states(self, x: Any) -> dict[Variable, Array]:
        """x as the trace takes it. Too high a state means the highest."""
        return {self.analysis.x: jnp.minimum(x, self.sizes - 1).astype(self.dtype)}

    def at(self, variables: Sequence[Variable], x: Any) -> list[Array]:
        """Their values at the states x [D]."""
        return self.evaluate(variables, self._states(x))

    def as_floats(self, values: Sequence[Array]) -> list[Array]:
        """The values as numbers whose differences cannot wrap around."""
        return [jnp.asarray(value).astype(jnp.promote_types(value.dtype, self.dtype)) for value in values]

    def joined(self, values: Sequence[Array]) -> Array:
        return jnp.concatenate([value.ravel().astype(self.dtype) for value in values])

    def weighted(self, terms: Sequence[Variable], values: Sequence[Array]) -> Array:
        """What each entry of these terms adds to the energy, as one vector."""
        # Joining comes last. A joined vector of weights would have derivatives of 0, and 0·∞ spoils a hard constraint.
        return self.joined([self._weights.applied(term, value) for term, value in zip(terms, values, strict=True)])

    def entries(self, terms: Sequence[Variable], x: Any) -> Array:
        """The same at the states x."""
        return self.weighted(terms, self.at(terms, x))

    def gains(self, terms: Sequence[Variable], x: Any, before: Sequence[Array]) -> Array:
        """What each entry adds to the energy at the states x, less what it added with the values `before`."""
        return self.weighted(terms, jax.tree.map(jnp.subtract, *map(self.as_floats, (self.at(terms, x), before))))

    def shares(self, sums: Sequence[Variable], as_numbers: Conversion) -> tuple[list[Array], list[Array]]:
        """Values that are sums over sites, as a constant and what each state of each site adds to it, [D, q, …].

        A share comes from setting the other sites' own values to zero. Measuring it against another state would lose
        its digits wherever that state has a huge one, as under a hard constraint. `as_numbers` gives values in
        types that can be subtracted.
        """
        count, local = len(self.sizes), self.analysis.site_local_behind(sums)
        sites = [end_sites(self.analysis.varying[own].support)[0].reshape(own.aval.shape) for own in local]

        def alone(site: Any, state: Any) -> list[Array]:
            values = self.evaluate(local, self._states(state))
            kept = [
                jnp.where((own == site) | (own == count), value, jnp.zeros_like(value))
                for own, value in zip(sites, values, strict=True)
            ]
            return as_numbers(self.evaluate(sums, dict(zip(local, kept, strict=True))))

        constants = alone(count, 0)
        each = jax.vmap(jax.vmap(alone, (None, 0)), (0, None))(jnp.arange(count), jnp.arange(self.states))
        return constants, jax.tree.map(jnp.subtract, each, constants)

    def other_states(self, x: Array) -> Array:
        """The states that each site does not have, in order, [D, q − 1]."""
        lowest = jnp.arange(self.states - 1, dtype=x.dtype)
        return lowest + (lowest >= x[:, None])
