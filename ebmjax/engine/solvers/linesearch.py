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
        length = jnp.minimum(s.next_length, longest)
        theta = start.theta + length * direction
        point = Point(theta, *evaluate(theta))
        rise = point.value - start.value
        # The rise that the slope would give over this length, at the start and at the trial.
        at_start, at_trial = length * slope0, length * (point.gradient @ direction)
        lower = (rise <= _DECREASE * at_start) | ((rise <= noise) & (at_trial <= -_FLATTEN * at_start))
        lower &= jnp.isfinite(point.value) & jnp.isfinite(at_trial)
        done = lower & ((at_trial >= _FLATTEN * at_start) | (length >= longest)) | (at_start == 0)
        low, high = jnp.where(lower, length, s.length), jnp.where(lower, s.too_long, length)
        parabola = jnp.nan_to_num(at_start / (2 * (at_start - rise)))
        inside = jnp.where(low > 0, (low + high) / 2, length * jnp.clip(parabola, 0.1, 0.5))
        following = jnp.where(jnp.isinf(high), 4 * length, inside)
        point = Point(*(jnp.where(lower, new, old) for new, old in zip(point, s.point, strict=True)))
        return Search(point, low, s.trials + 1, following, high, done)

    zero = jnp.zeros_like(start.value)
    first = Search(start, zero, jnp.int32(0), zero + 1, zero + jnp.inf, jnp.bool_(False))
    return lax.while_loop(lambda s: ~s.done & (s.trials < _MAX_TRIALS), trial, first)
