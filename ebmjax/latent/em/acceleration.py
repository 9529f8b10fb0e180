"""EM's fixed-point iteration, sped up by Varadhan and Roland's squared extrapolation.

`normalised` and `extrapolated` take NumPy or JAX arrays. `accelerated` is the whole iteration in NumPy, for the small
tables that the method of moments fits.

θ holds probabilities, followed by any unconstrained parameters. A *block* is a set of probabilities that sum to 1.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

TINY = 1e-30  # the least probability, which keeps logarithms finite
GROWTH = 4.0  # the first limit on an extrapolation's length, and the factor by which that limit changes

Vector = TypeVar("Vector", np.ndarray, jax.Array)

# One plain step of EM: it maps θ to the objective at θ, and to the next θ.
Step = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Iterate(NamedTuple):
    """θ, the objective there, the θ that one plain step of EM gives, and the number of plain steps so far."""

    theta: np.ndarray
    value: float
    following: np.ndarray
    steps: int


def normalised(theta: Vector, block: np.ndarray) -> Vector:
    """θ with its first `len(block)` entries scaled to probabilities.

    `block` gives the number of the block that each of these entries belongs to. A block of zeros becomes uniform.
    """
    xp: Any = theta.__array_namespace__()
    p = xp.maximum(theta[: len(block)], xp.finfo(theta.dtype).tiny)
    totals = np.bincount(block, p) if xp is np else jax.ops.segment_sum(p, block, block.max(initial=0) + 1)
    return xp.concatenate([xp.maximum(p / totals[block], TINY), theta[len(block) :]])


def extrapolated(theta: Vector, following: Vector, second: Vector, count: int, max_length: Any) -> tuple[Vector, Any]:
    """The point θ + 2αr + α²v that two steps of EM suggest, which is not yet normalised, and its length α = ‖r‖/‖v‖.

    r and v are the first and second differences of the three iterates. Their first `count` entries are probabilities,
    and are extrapolated by their square roots. That keeps them valid, and gives those that tend to zero as little
    influence on α as they have on the likelihood.
    """
    xp: Any = theta.__array_namespace__()

    def with_roots(point: Vector) -> Vector:
        return xp.concatenate([xp.sqrt(point[:count]), point[count:]])

    start, middle, end = map(with_roots, (theta, following, second))
    r = middle - start
    v = end - 2 * middle + start
    ratio = xp.sqrt(r @ r) / xp.maximum(xp.sqrt(v @ v), TINY)
    length = xp.minimum(xp.maximum(ratio, 1), max_length)
    trial = start + 2 * length * r + length**2 * v
    # EM is slow to raise a probability that was wrongly sent to zero, so none falls below 1% of its last iterate.
    probabilities = xp.maximum(trial[:count], end[:count] / 10) ** 2
    return xp.concatenate([probabilities, trial[count:]]), length


def accelerated(step: Step, theta: np.ndarray, block: np.ndarray) -> Iterator[Iterate]:
    """Yield iterates of ever higher objective from θ, without end. The caller decides when to stop."""
    max_length = GROWTH
    best = Iterate(theta, *step(theta), 1)
    while True:
        yield best
        middle_value, second = step(best.following)
        trial, length = extrapolated(best.theta, best.following, second, len(block), max_length)
        stabilised = step(normalised(trial, block))[1]
        best = Iterate(stabilised, *step(stabilised), best.steps + 3)
        if best.value >= middle_value:
            if length == max_length:
                max_length *= GROWTH
        else:  # The extrapolation failed, so fall back on the two plain steps.
            best = Iterate(second, *step(second), best.steps + 1)
            max_length = max(length / GROWTH, 1)
