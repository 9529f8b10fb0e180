"""The value of a sum over the sites at each neighbor of a row.

The sum is a `constant` plus one of the `shares` [D, q, …] for each site, chosen by the site's state. Each function
returns the sum after each of some `Moves`, [C, M, …].

The plain way is to subtract the site's present share from the total and add its new one. That cancels the other sites'
digits if the present share is far larger than theirs, so sums that are not exact need more care.
"""

from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Moves(NamedTuple):
    """The blocks' `sites` [C, K] take their new `states` [C, M, K] in the row x.

    Without `sites`, each site in turn takes its other states. That needs no gathers.
    """

    x: Array
    sites: Any = None
    states: Any = None

    def new(self, shares: Array) -> Array:
        """The shares of the new states, [C, M, …], for blocks of one site."""
        if self.sites is not None:
            return shares[self.sites, self.states[..., 0].astype(int)]
        lowest = jnp.arange(shares.shape[1] - 1).reshape(-1, *(1,) * (shares.ndim - 2))
        return jnp.where(lowest < _states(self.x, shares), shares[:, :-1], shares[:, 1:])

    def differences(self, shares: Array) -> Array:
        """The new states' shares less the present ones', [C, M, …]."""
        x, sites, states = self
        is_binary = shares.shape[1] == 2  # Then it is one product, which halves the time of a gradient.
        if sites is None and is_binary:
            return (1 - 2 * _states(x, shares)).astype(shares.dtype) * jnp.diff(shares, axis=1)
        if sites is None:
            return self.new(shares) - _present(shares, x)
        steps = shares[:, 1] - shares[:, 0]

        def of_place(site: Any, state: Array) -> Array:
            old = x[site].astype(int)
            new = jnp.where(site >= 0, state.astype(int), old)
            if is_binary:
                return (new - old).reshape(*new.shape, *(1,) * (shares.ndim - 2)).astype(shares.dtype) * steps[site]
            return shares[site, new] - shares[site, old]

        return reduce(jnp.add, (of_place(sites[:, k, None], states[..., k]) for k in range(sites.shape[1])))


def by_subtraction(total: Array, shares: Array, moves: Moves) -> Array:
    """The neighbors' sums from the `total` at x, by the plain way. It is exact for whole numbers."""
    return total + moves.differences(shares)


def for_shares_of_any_sign(constant: Array, shares: Array, moves: Moves) -> Array:
    """The neighbors' sums for shares of any sign. Huge shares, as of hard constraints, are summed separately."""
    x = moves.x
    limits = jnp.finfo(shares.dtype)
    values = lax.stop_gradient(shares)
    is_huge = abs(values) > limits.eps ** (-1 / 3)
    largest = limits.max / (2 * len(x))  # This stands for infinity, but can be subtracted again.
    huge = jnp.where(is_huge, jnp.clip(values, -largest, largest), 0)
    # A huge share leaves a 0 among the ordinary ones, which carries its derivative.
    ordinary = jnp.where(jnp.isinf(values), 0, shares - jnp.where(is_huge, values, 0))
    indicators = jax.nn.one_hot(x.astype(int), shares.shape[1], dtype=shares.dtype)

    def moved(start: Array | int, part: Array) -> Array:
        return by_subtraction(start + jnp.tensordot(indicators, part, 2), part, moves)

    return moved(constant, ordinary) + moved(0, huge)


def for_positive_shares(constant: Array, shares: Array, moves: Moves) -> Array:
    """The neighbors' sums for positive shares, to the relative accuracy that a logarithm or a division needs.

    At most one share can make up most of the total, and the others are summed without it. That takes about twice as
    long. The blocks must be of one site, since two shares could together make up most of the total.
    """
    present = _present(shares, moves.x)
    size = jnp.minimum(abs(present), jnp.finfo(present.dtype).max / len(shares))
    is_dominant = size > 0.75 * size.sum(axis=0)
    dominant = jnp.where(is_dominant, present, 0).sum(axis=0)
    rest = constant + jnp.where(is_dominant, 0, present).sum(axis=0)
    # An infinite share that is not dominant leaves another one behind it.
    removed = jnp.where(jnp.isinf(present), 0, present)
    without_site = rest + jnp.where(is_dominant, 0, dominant - removed)
    return (without_site if moves.sites is None else without_site[moves.sites[:, 0]]) + moves.new(shares)


def _states(x: Array, shares: Array) -> Array:
    """The row's states, shaped to broadcast against the shares."""
    return x.reshape(len(x), *(1,) * (shares.ndim - 1)).astype(int)


def _present(shares: Array, x: Array) -> Array:
    """The shares of each site's state in x, [D, 1, …]."""
    states = jnp.arange(shares.shape[1]).reshape(-1, *(1,) * (shares.ndim - 2))
    return jnp.where(states == _states(x, shares), shares, 0).sum(axis=1, keepdims=True, dtype=shares.dtype)
