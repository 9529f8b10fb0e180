"""The scale of a problem, which says when a step counts as short and when a direction counts as flat."""

from typing import Any, NamedTuple

import numpy as np


class Scale(NamedTuple):
    """What "small" means for a problem, whatever the units of its parameters and of its weights.

    Attributes:
        logit_scale: how far a change of 1 in each parameter moves a row's log-odds. It is a scalar or [P].
        observation_weight: the weight of one observation.
        further_curvature: what a problem adds to the least curvature of each parameter. It is a scalar or [P].
    """

    logit_scale: Any = 1.0
    observation_weight: Any = 1.0
    further_curvature: Any = 0.0

    def max_logit_change(self, step: Any) -> Any:
        """The length of a step [P]: the most that any one of its entries moves the log-odds."""
        return abs(step * self.logit_scale).max()

    def min_curvature(self, diagonal: Any, dtype: Any, step: Any = 1) -> Any:
        """The curvature of each parameter, [P], below which a direction counts as flat.

        It is the curvature that gives a standard error of 1,000 log-odds, plus the rounding error of a Hessian that
        has this `diagonal`. With a `step` [P], each parameter is measured in units of its own entry.
        """
        rounding = 1e-11 if np.dtype(dtype).itemsize == 8 else 1e-5
        of_large_error = 1e-6 * self.observation_weight * (self.logit_scale * step) ** 2
        return of_large_error + (rounding * abs(diagonal) + self.further_curvature) * step**2
