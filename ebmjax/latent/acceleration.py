"""EM's fixed-point iteration, sped up by Varadhan and Roland's squared extrapolation."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

TINY = 1e-30  # the least probability, which keeps logarithms finite

# From θ to the objective there and EM's next θ.
Step = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Iterate(NamedTuple):
    theta: np.ndarray
    value: float
    following: np.ndarray
    steps: int


def normalised(theta: np.ndarray, block: np.ndarray) -> np.ndarray:
    """θ with its leading entries made probabilities that sum to 1 in each `block`. An empty block becomes uniform."""
    p = np.maximum(theta[: len(block)], 1e-300)
    return np.concatenate([np.maximum(p / np.bincount(block, p)[block], TINY), theta[len(block) :]])


def accelerated(step: Step, theta: np.ndarray, block: np.ndarray) -> Iterator[Iterate]:
    """Ever better iterates, without end.

    Probabilities are extrapolated by their square roots. That keeps them valid, and gives those that are on their way
    to zero the small say that they have in the likelihood.
    """
    count, longest = len(block), 4.0

    def root(theta: np.ndarray) -> np.ndarray:
        return np.concatenate([np.sqrt(theta[:count]), theta[count:]])

    now = Iterate(theta, *step(theta), 1)
    while True:
        yield now
        middle, second = step(now.following)
        a, b, c = map(root, (now.theta, now.following, second))
        slope, bend = b - a, c - 2 * b + a
        length = min(max(np.sqrt(slope @ slope / max(bend @ bend, 1e-300)), 1), longest)
        trial = a + 2 * length * slope + length**2 * bend
        # EM is slow to raise a probability that was wrongly sent to zero.
        trial[:count] = np.maximum(trial[:count], c[:count] / 10) ** 2
        settled = step(normalised(trial, block))[1]
        now = Iterate(settled, *step(settled), now.steps + 3)
        if now.value >= middle:
            longest *= 4 if length == longest else 1
        else:
            now, longest = Iterate(second, *step(second), now.steps + 1), max(length / 4, 1)
