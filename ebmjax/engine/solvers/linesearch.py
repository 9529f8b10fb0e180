"""The line search that the smooth solvers share.

It looks for the weak Wolfe conditions by bracketing. A limit on its step keeps a solver away from the regions where a
saturated criterion is flat. optax's zoom search can do the same, in as many evaluations. But it evaluates the objective
in two places and needs a third for the start, and compiling those makes a first fit about 1.4 times as slow.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# The Wolfe conditions: a step must achieve this share of the decrease that the first slope predicts,
_SUFFICIENT_DECREASE = 1e-4
# and must end where at most this share of that slope is left.
_CURVATURE = 0.9
_MAX_TRIALS = 30
_EXPANSION = 4  # Until a trial is too long, each is this many times as long as the last.


class Point(NamedTuple):
    """θ [P], with the objective's value and gradient [P] there."""

    theta: Any
    value: Array
    gradient: Array


class Search(NamedTuple):
    """The state of a line search. Lengths are multiples of the direction.

    Attributes:
        point: the last trial that lowered the objective enough, or the start if none did. Until the search ends it
            lacks its θ, which the length gives in no memory.
        length: the length of the step to `point`, and so 0 if no trial succeeded.
        trials: how often the objective was evaluated.
        next_length: the length to try next.
        too_long: the shortest length that failed to lower the objective enough.
        done: whether `point` is accepted.
    """

    point: Point
    length: Array
    trials: Array
    next_length: Array
    too_long: Array
    done: Array


def search(
    evaluate: Callable[[Array], tuple[Array, Array]], start: Point, direction: Array, max_length: Array, noise: Array
) -> Search:
    """Step from `start` along `direction`, by at most `max_length` times it. `evaluate` gives the value and gradient.

    Values within `noise` of the start's are told apart by their slopes (Hager and Zhang's approximate conditions), so
    the search works past the point where rounding hides the decrease. From a start whose value is infinite, any finite
    trial is accepted at once.
    """
    first_slope = start.gradient @ direction

    def trial(state: Search) -> Search:
        length = jnp.minimum(state.next_length, max_length)
        point = Point(None, *evaluate(start.theta + length * direction))
        rise = point.value - start.value
        # The changes in value over this length that the slopes at the start and at the trial predict.
        rise_by_start = length * first_slope
        rise_by_trial = length * (point.gradient @ direction)

        is_lower = rise <= _SUFFICIENT_DECREASE * rise_by_start
        is_lower |= (rise <= noise) & (rise_by_trial <= -_CURVATURE * rise_by_start)
        is_lower &= jnp.isfinite(point.value) & jnp.isfinite(rise_by_trial)
        is_far_enough = (rise_by_trial >= _CURVATURE * rise_by_start) | (length >= max_length)
        done = (is_lower & is_far_enough) | (rise_by_start == 0)

        low = jnp.where(is_lower, length, state.length)
        high = jnp.where(is_lower, state.too_long, length)
        # Bisect the bracket. If no trial has succeeded yet, go to the minimum of the parabola through the two points.
        parabola_minimum = jnp.nan_to_num(rise_by_start / (2 * (rise_by_start - rise)))
        inside_bracket = jnp.where(low > 0, (low + high) / 2, length * jnp.clip(parabola_minimum, 0.1, 0.5))
        next_length = jnp.where(jnp.isinf(high), _EXPANSION * length, inside_bracket)
        best = jax.tree.map(partial(jnp.where, is_lower), point, state.point)
        return Search(best, low, state.trials + 1, next_length, high, done)

    zero = jnp.zeros_like(start.value)
    first = Search(
        start._replace(theta=None),
        zero,
        trials=jnp.int32(0),
        next_length=zero + 1,
        too_long=zero + jnp.inf,
        done=jnp.bool_(False),
    )
    last = lax.while_loop(lambda state: ~state.done & (state.trials < _MAX_TRIALS), trial, first)
    theta = jnp.where(last.length > 0, start.theta + last.length * direction, start.theta)
    return last._replace(point=last.point._replace(theta=theta))
