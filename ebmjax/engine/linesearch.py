"""The line search that the solvers share.

It looks for the weak Wolfe conditions by bracketing. Its longest step keeps a solver off the flat shelves of a
saturated criterion. optax's zoom search can do the same, in as many evaluations. But it evaluates the objective in two
places and needs a third for the start, and compiling those makes a first fit about 1.4 times as slow.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_DECREASE, _FLATTEN = 1e-4, 0.9
_MAX_TRIALS = 30


class Point(NamedTuple):
    theta: Array
    value: Array
    gradient: Array


class Search(NamedTuple):
    """`point` is the last acceptable trial, `length` times the direction away. If there was none, `length` is 0."""

    point: Point
    length: Array
    trials: Array
    next_length: Array
    too_long: Array
    done: Array


def search(
    evaluate: Callable[[Array], tuple[Array, Array]], start: Point, direction: Array, longest: Array, noise: Array
) -> Search:
    """Step along `direction`, at most `longest` times it.

    Values within `noise` of the start's are told apart by their slopes (Hager and Zhang's approximate conditions), so
    the search works past the point where rounding hides the decrease. From a start whose value is infinite, any finite
    trial is accepted at once.
    """
    slope0 = start.gradient @ direction

    def trial(s: Search) -> Search:
        length = s.next_length
        theta = start.theta + length * direction
        point = Point(theta, *evaluate(theta))
        slope, rise = point.gradient @ direction, point.value - start.value
        lower = (rise <= _DECREASE * length * slope0) | ((rise <= noise) & (slope <= -_FLATTEN * slope0))
        lower &= jnp.isfinite(point.value) & jnp.isfinite(slope)
        done = lower & ((slope >= _FLATTEN * slope0) | (length >= longest)) | (slope0 == 0)
        low, high = jnp.where(lower, length, s.length), jnp.where(lower, s.too_long, length)
        parabola = jnp.nan_to_num(-slope0 * length**2 / (2 * (rise - slope0 * length)))
        inside = jnp.where(low > 0, (low + high) / 2, jnp.clip(parabola, length / 10, length / 2))
        following = jnp.where(jnp.isinf(high), jnp.minimum(4 * length, longest), inside)
        point = Point(*(jnp.where(lower, new, old) for new, old in zip(point, s.point, strict=True)))
        return Search(point, low, s.trials + 1, following, high, done)

    zero = jnp.zeros_like(start.value)
    first = Search(start, zero, jnp.int32(0), jnp.minimum(zero + 1, longest), zero + jnp.inf, jnp.bool_(False))
    return lax.while_loop(lambda s: ~s.done & (s.trials < _MAX_TRIALS), trial, first)
