"""Infinite parameters, which forbid or force states.

A parameter of −∞ forbids every state whose statistic is above its least value. But the energy of an allowed state would
then be 0·∞, which is NaN. So whatever evaluates an energy takes ±`STAND_IN` in place of ±∞. A forbidden state's
probability is then exactly 0 in floating point, and all derivatives are finite. Results show the infinity.
"""

from typing import Any

import numpy as np

STAND_IN = 10_000.0
TOO_FAINT = (
    f"The statistic of {{}} is too small to forbid a state, since ±{STAND_IN:,.0f} stands in for infinity. Scale it so "
    "that a forbidden state changes it by about 1 or more."
)


def finite(theta: Any) -> Any:
    """θ, from NumPy or JAX, with ±`STAND_IN` in place of ±∞."""
    xp = theta.__array_namespace__()
    return xp.where(xp.isinf(theta), xp.clip(theta, -STAND_IN, STAND_IN), theta)


def doubled(theta: np.ndarray) -> np.ndarray:
    """θ with twice the usual stand-in in place of each infinity. At the limit that changes no probability."""
    return np.where(np.isinf(theta), 2 * finite(theta), theta)


def has_stand_in(theta: np.ndarray) -> np.ndarray:
    """A mask of the entries of a finite θ that are large enough to stand in for infinity."""
    return abs(theta) >= STAND_IN


def linear_map(matrix: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """`matrix @ theta`, in which a coefficient of 0 leaves out an infinite parameter."""
    is_infinite = np.isinf(theta)
    coefficients = matrix[:, is_infinite]
    with np.errstate(invalid="ignore"):
        infinite_part = np.where(coefficients == 0, 0, coefficients * theta[is_infinite]).sum(axis=1)
    return np.asarray(matrix @ np.where(is_infinite, 0, theta) + infinite_part)
