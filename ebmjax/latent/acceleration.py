"""EM's fixed-point iteration, sped up by Varadhan and Roland's squared extrapolation.

`normalised` and `extrapolated` take NumPy or JAX arrays. `accelerated` is the loop for the moments' small NumPy tables.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

TINY = 1e-30  # the least probability, which keeps logarithms finite
GROWTH = 4.0  # the first limit on an extrapolation's length, and the factor by which that limit changes

Vector = TypeVar("Vector", np.ndarray, jax.Array)

# From θ to the objective there and EM's next θ.
Step = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Iterate(NamedTuple):
    theta: np.ndarray
    value: float
    following: np.ndarray
    steps: int


def normalised(theta: Vector, block: np.ndarray) -> Vector:
    """θ with its leading entries made probabilities that sum to 1 in each `block`. An empty block becomes uniform."""
    xp: Any = theta.__array_namespace__()
    p = xp.maximum(theta[: len(block)], xp.finfo(theta.dtype).tiny)
    totals = np.bincount(block, p) if xp is np else jax.ops.segment_sum(p, block, block.max(initial=0) + 1)
    return xp.concatenate([xp.maximum(p / totals[block], TINY), theta[len(block) :]])


def extrapolated(theta: Vector, following: Vector, second: Vector, count: int, max_length: Any) -> tuple[Vector, Any]:
    """The point θ + 2αr + α²v that two steps of EM suggest, which is not yet normalised, and its length α = ‖r‖/‖v‖.

    r and v are the first and second differences of the three iterates. Their first `count` entries are probabilities,
    and are extrapolated by their square roots. That keeps them valid, and gives those that are on their way to zero the
    small say that they have in the likelihood.
    """
    xp: Any = theta.__array_namespace__()
    a, b, c = (xp.concatenate([xp.sqrt(point[:count]), point[count:]]) for point in (theta, following, second))
    r = b - a
    v = c - 2 * b + a
    length = xp.minimum(xp.maximum(xp.sqrt(r @ r) / xp.maximum(xp.sqrt(v @ v), TINY), 1), max_length)
    trial = a + 2 * length * r + length**2 * v
    # EM is slow to raise a probability that was wrongly sent to zero.
    return xp.concatenate([xp.maximum(trial[:count], c[:count] / 10) ** 2, trial[count:]]), length


def accelerated(step: Step, theta: np.ndarray, block: np.ndarray) -> Iterator[Iterate]:
    """Ever better iterates, without end."""
    max_length = GROWTH
    now = Iterate(theta, *step(theta), 1)
    while True:
        yield now
        middle, second = step(now.following)
        trial, length = extrapolated(now.theta, now.following, second, len(block), max_length)
        settled = step(normalised(trial, block))[1]
        now = Iterate(settled, *step(settled), now.steps + 3)
        if now.value >= middle:
            max_length *= GROWTH if length == max_length else 1
        else:
            now = Iterate(second, *step(second), now.steps + 1)
            max_length = max(length / GROWTH, 1)
