"""The value of a sum over the sites at each neighbor of a row.

The sum is a `constant` plus one of the `shares` [D, q, …] for each site, chosen by the site's state. Each function
returns the sum with each site in each of its other states, [D, q − 1, …].

The plain way is to subtract the site's present share from the total and add its new one. That cancels the other sites'
digits if the present share is far larger than theirs, so sums that are not exact need more care.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


def by_subtraction(total: Array, shares: Array, x: Array) -> Array:
    """The neighbors' sums from the `total` at x, by the plain way. It is exact for whole numbers."""
    if shares.shape[1] == 2:  # one product, which halves the time of a gradient
        return total + (1 - 2 * _states(x, shares)).astype(shares.dtype) * jnp.diff(shares, axis=1)
    present, other = _present_and_other(shares, x)
    return total + (other - present)


def for_shares_of_any_sign(constant: Array, shares: Array, x: Array) -> Array:
    """The neighbors' sums for shares of any sign. Huge shares, as of hard constraints, are summed separately."""
    limits = jnp.finfo(shares.dtype)
    values = lax.stop_gradient(shares)
    is_huge = abs(values) > limits.eps ** (-1 / 3)
    largest = limits.max / (2 * len(x))  # This stands for infinity, but can be subtracted again.
    huge = jnp.where(is_huge, jnp.clip(values, -largest, largest), 0)
    # A huge share leaves a 0 among the ordinary ones, which carries its derivative.
    ordinary = jnp.where(jnp.isinf(values), 0, shares - jnp.where(is_huge, values, 0))
    indicators = jax.nn.one_hot(x.astype(int), shares.shape[1], dtype=shares.dtype)

    def moved(start: Array | int, part: Array) -> Array:
        return by_subtraction(start + jnp.tensordot(indicators, part, 2), part, x)

    return moved(constant, ordinary) + moved(0, huge)


def for_positive_shares(constant: Array, shares: Array, x: Array) -> Array:
    """The neighbors' sums for positive shares, to the relative accuracy that a logarithm or a division needs.

    At most one share can make up most of the total, and the others are summed without it. That takes about twice as
    long.
    """
    present, other = _present_and_other(shares, x)
    size = jnp.minimum(abs(present), jnp.finfo(present.dtype).max / len(x))
    is_dominant = size > 0.75 * size.sum(axis=0)
    dominant = jnp.where(is_dominant, present, 0).sum(axis=0)
    rest = constant + jnp.where(is_dominant, 0, present).sum(axis=0)
    # An infinite share that is not dominant leaves another one behind it.
    removed = jnp.where(jnp.isinf(present), 0, present)
    return rest + jnp.where(is_dominant, 0, dominant - removed) + other


def _states(x: Array, shares: Array) -> Array:
    """The row's states, shaped to broadcast against the shares."""
    return x.reshape(len(x), *(1,) * (shares.ndim - 1)).astype(int)


def _present_and_other(shares: Array, x: Array) -> tuple[Array, Array]:
    """The shares of each site's state in x, [D, 1, …], and those of its other states, [D, q − 1, …]."""
    state = _states(x, shares)
    states = jnp.arange(shares.shape[1]).reshape(-1, *(1,) * (shares.ndim - 2))
    present = jnp.where(states == state, shares, 0).sum(axis=1, keepdims=True, dtype=shares.dtype)
    return present, jnp.where(states[:-1] < state, shares[:, :-1], shares[:, 1:])
