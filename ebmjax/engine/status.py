"""How a solver ended."""

from enum import IntEnum
from typing import Any

# An objective is taken to have no lower bound once it is under −_RUNAWAY_FACTOR·(|first value| + total weight).
_RUNAWAY_FACTOR = 1e6


class Status(IntEnum):
    """How a solver ended. `fit` gives these names in lower case, and `solve` their numbers.

    `UNBOUNDED`: there is no finite optimum. `SINGULAR`: there are many. `INVALID`: a traced argument has a value that
    would be an `InputError` if it could be inspected. `STOPPED_EARLY`: validation rows or a callback ended a minibatch
    fit, which sought no optimum.

    `DEGENERATE`: a model of one image or network puts its probability on states quite unlike it.
    """

    RUNNING = 0
    CONVERGED = 1
    MAX_STEPS = 2
    STALLED = 3
    UNBOUNDED = 4
    SINGULAR = 5
    INVALID = 6
    STOPPED_EARLY = 7
    DEGENERATE = 8


def ran_away(value: Any, first_value: Any, total_weight: Any) -> Any:
    """Whether the objective has fallen so far from its first value that it can have no lower bound."""
    return value < -_RUNAWAY_FACTOR * (abs(first_value) + total_weight)
