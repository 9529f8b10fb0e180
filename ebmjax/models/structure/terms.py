"""An energy's terms and their weights, at one value of the parameters and of y."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..conditionals import members
from ..shortcuts.blocks import at_sites
from .analysis import Analysis
from .supports import end_sites
from .trace import Variable
from .weights import Weights

# The most numbers that are computed at once for the shares of a sum.
_MOST_SHARE_NUMBERS = 2**21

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

        def alone(wanted: Sequence[Variable], site: Any, state: Any) -> list[Array]:
            kept = {}
            for variable, value in zip(local, self.evaluate(local, self._states(state)), strict=True):
                entry_site = self._sites_of_entries(variable)
                kept[variable] = jnp.where((entry_site == site) | (entry_site == count), value, jnp.zeros_like(value))
            return as_numbers(self.evaluate(wanted, kept))

        constants = dict(zip(sums, alone(sums, count, 0), strict=True))
        shares = {total: as_numbers([self._shares_of_layer(total)])[0] for total in sums if self._is_layer(total)}
        for total in filter(self._is_plain_sum, sums):
            (shares[total],) = as_numbers([self._shares_of_plain_sum(total)])
        if others := [total for total in sums if total not in shares]:
            of_states = jax.vmap(partial(alone, others), (None, 0))
            # Each site takes all the work of the sums, so all sites at once would need D × D memory.
            equations = self.analysis.trace.leading_to(others, local)
            values = [*local, *(result for equation in equations for result in equation.outvars)]
            numbers = self.states * sum(value.aval.size for value in values)
            with_one_site = _mapped_over_sites(lambda site: of_states(site, jnp.arange(self.states)), count, numbers)
            shares |= {total: value - constants[total] for total, value in zip(others, with_one_site, strict=True)}
        return [constants[total] for total in sums], [shares[total] for total in sums]

    def _sites_of_entries(self, local: Variable) -> np.ndarray:
        """The site of each entry of a site-local value. It is D for an entry that is constant."""
        return end_sites(self.analysis.varying[local].support)[0].reshape(local.aval.shape)

    def _is_plain_sum(self, total: Variable) -> bool:
        """Whether the sum adds up a site-local value along some axes, as the degrees of a network's nodes do."""
        equation = self.analysis.trace.source.get(total)
        is_sum = equation is not None and equation.primitive.name == "reduce_sum"
        return is_sum and self.analysis.is_site_local(self.analysis.trace.source[total].invars[0])

    def _shares_of_plain_sum(self, total: Variable) -> Array:
        """The shares of a plain sum, by adding each entry to those of its own site. The general way takes D·q sums."""
        equation = self.analysis.trace.source[total]
        (summed,) = equation.invars
        count = len(self.sizes)
        targets = np.expand_dims(np.arange(total.aval.size).reshape(total.aval.shape), equation.params["axes"])
        sites, targets = np.broadcast_arrays(self._sites_of_entries(summed), targets)
        of_states = jax.vmap(lambda state: self.evaluate([summed], self._states(state))[0].ravel(), out_axes=1)
        shares = jnp.zeros((count + 1, self.states, total.aval.size), total.aval.dtype)
        shares = shares.at[sites.ravel(), :, targets.ravel()].add(of_states(jnp.arange(self.states)))
        return shares[:count].reshape(count, self.states, *total.aval.shape)

    def _is_layer(self, total: Variable) -> bool:
        """Whether the sum is a dense layer: all the entries of a site-local value, times weights of the same type."""
        equation = self.analysis.trace.source.get(total)
        if equation is None or equation.primitive.name != "dot_general" or self.analysis.is_site_local(total):
            return False
        contracted, (batch, _) = equation.params["dimension_numbers"]
        varying = [operand for operand in equation.invars if operand in self.analysis.varying]
        is_one_type = all(operand.aval.dtype == total.aval.dtype for operand in equation.invars)
        if batch or len(varying) > 1 or not is_one_type or not jnp.issubdtype(total.aval.dtype, jnp.floating):
            return False
        inputs = varying[0].aval
        summed_entries = math.prod(inputs.shape[axis] for axis in contracted[equation.invars.index(varying[0])])
        return self.analysis.is_site_local(varying[0]) and summed_entries == inputs.size

    def _shares_of_layer(self, total: Variable) -> Array:
        """The shares of a dense layer, from each site's own rows of the weights. The general way takes D·q layers."""
        equation = self.analysis.trace.source[total]
        place = int(equation.invars[1] in self.analysis.varying)
        inputs = equation.invars[place]
        input_axes, weight_axes = (equation.params["dimension_numbers"][0][side] for side in (place, 1 - place))
        leading = range(len(input_axes))

        def inputs_at(state: Array) -> Array:
            return jnp.moveaxis(self.at([inputs], state)[0], input_axes, leading).ravel()

        values = jax.vmap(inputs_at, out_axes=1)(jnp.arange(self.states))
        weights = jnp.moveaxis(self._held[equation.invars[1 - place]], weight_axes, leading).reshape(len(values), -1)
        entry_sites = np.moveaxis(self._sites_of_entries(inputs), input_axes, leading).ravel()
        varying = np.flatnonzero(entry_sites < len(self.sizes))
        entries = np.r_[varying, -1][members(entry_sites[varying], len(self.sizes))]  # each site's, padded with −1

        def by_site(table: Array) -> Array:
            rows = at_sites(table, entries.ravel()).reshape(*entries.shape, -1)
            return rows if entries.min() >= 0 else jnp.where(entries[..., None] >= 0, rows, 0)

        shares = jnp.einsum("dea,deh->dah", by_site(values), by_site(weights))
        return shares.reshape(len(self.sizes), self.states, *total.aval.shape)


def _mapped_over_sites(function: Callable[[Array], Any], count: int, numbers_per_site: int) -> Any:
    """`vmap(function)` over the sites' numbers, a batch at a time if they would take much memory."""
    batch_size = max(_MOST_SHARE_NUMBERS // max(numbers_per_site, 1), 1)
    if batch_size >= count:
        return jax.vmap(function)(jnp.arange(count))
    return lax.map(jax.checkpoint(function), jnp.arange(count), batch_size=batch_size)
