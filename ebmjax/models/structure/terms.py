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
    """The terms of an energy, ready to be evaluated at any states.

    The constructor computes all that does not depend on x. Under a `vmap` over rows, that work is done once for all
    rows.
    """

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
        """The values of these variables, from the `given` values of x or of intermediate variables."""
        return self.analysis.trace.evaluate(variables, {**self._held, **given})

    def _states(self, x: Any) -> dict[Variable, Array]:
        """x as the trace's input. A state that a site does not have is replaced by its highest."""
        return {self.analysis.x: jnp.minimum(x, self.sizes - 1).astype(self.dtype)}

    def at(self, variables: Sequence[Variable], x: Any) -> list[Array]:
        """The values of these variables at the states x [D]."""
        return self.evaluate(variables, self._states(x))

    def as_floats(self, values: Sequence[Array]) -> list[Array]:
        """The values as numbers whose differences cannot wrap around."""
        return [jnp.asarray(value).astype(jnp.promote_types(value.dtype, self.dtype)) for value in values]

    def joined(self, values: Sequence[Array]) -> Array:
        """The entries of all the values, as one vector of floats."""
        return jnp.concatenate([value.ravel().astype(self.dtype) for value in values])

    def weighted(self, terms: Sequence[Variable], values: Sequence[Array]) -> Array:
        """What each entry of these terms adds to the energy when they have these values, as one vector."""
        # The weights are applied before joining. Joined weights would have derivatives of 0, and 0·∞ is NaN.
        return self.joined([self._weights.applied(term, value) for term, value in zip(terms, values, strict=True)])

    def constant(self) -> Array:
        """The part of the energy that is in none of its terms."""
        return self._weights.constant().astype(self.dtype)

    def entries(self, terms: Sequence[Variable], x: Any) -> Array:
        """What each entry of these terms adds to the energy at the states x, as one vector."""
        return self.weighted(terms, self.at(terms, x))

    def entry_changes(self, terms: Sequence[Variable], x: Any, before: Sequence[Array]) -> Array:
        """How much each entry's part of the energy changes from the terms' values `before` to those at x."""
        after = self.as_floats(self.at(terms, x))
        return self.weighted(terms, jax.tree.map(jnp.subtract, after, self.as_floats(before)))

    def shares(self, sums: Sequence[Variable], as_numbers: Conversion) -> tuple[list[Array], list[Array]]:
        """Split each of these sums over sites into a constant, and the share [D, q, …] of each state of each site.

        A share is found by setting the other sites' site-local values to zero. A difference from another state would
        lose the share's digits if that state's share were huge, as under a hard constraint. `as_numbers` converts the
        values to types that can be subtracted.
        """
        count = len(self.sizes)
        local = self.analysis.site_local_behind(sums)
        # The site of each entry of each site-local value. It is D for an entry that is constant.
        sites = [end_sites(self.analysis.varying[value].support)[0].reshape(value.aval.shape) for value in local]

        def alone(site: Any, state: Any) -> list[Array]:
            values = self.evaluate(local, self._states(state))
            kept = [
                jnp.where((entry_site == site) | (entry_site == count), value, jnp.zeros_like(value))
                for entry_site, value in zip(sites, values, strict=True)
            ]
            return as_numbers(self.evaluate(sums, dict(zip(local, kept, strict=True))))

        constants = alone(count, 0)
        with_one_site = jax.vmap(jax.vmap(alone, (None, 0)), (0, None))(jnp.arange(count), jnp.arange(self.states))
        return constants, jax.tree.map(jnp.subtract, with_one_site, constants)

    def other_states(self, x: Array) -> Array:
        """The states that each site does not have, in order, [D, q − 1]."""
        lowest = jnp.arange(self.states - 1, dtype=x.dtype)
        return lowest + (lowest >= x[:, None])
