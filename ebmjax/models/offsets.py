"""Infinite parameters, which forbid or force states.

A parameter of −∞ forbids every state whose statistic is above its least value. But the energy of an allowed state would
then be 0·∞, which is NaN. So whatever evaluates an energy takes ±`STAND_IN` in place of ±∞. A forbidden state's
probability is then exactly 0 in floating point, and all derivatives are finite. Results show the infinity.
"""

from typing import Any

import numpy as np

STAND_IN = 10_000.0


def finite(theta: Any) -> Any:
    """θ, from NumPy or JAX, with ±`STAND_IN` in place of ±∞."""
    xp = theta.__array_namespace__()
    return xp.where(xp.isinf(theta), xp.clip(theta, -STAND_IN, STAND_IN), theta)


def linear_map(matrix: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """`matrix @ theta`, in which a coefficient of 0 leaves out an infinite parameter."""
    is_infinite = np.isinf(theta)
    coefficients = matrix[:, is_infinite]
    with np.errstate(invalid="ignore"):
        infinite_part = np.where(coefficients == 0, 0, coefficients * theta[is_infinite]).sum(axis=1)
    return np.asarray(matrix @ np.where(is_infinite, 0, theta) + infinite_part)
