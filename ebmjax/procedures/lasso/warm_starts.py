"""Lasso fits at falling penalties, each of which starts from the fits before it."""

from typing import Any

import numpy as np

from ...errors import InputError, listing
from ...fitting.parameters import points_near
from ...inference.resampling_schemes import merged_weights
from ...keywords import Keyword
from ...limits import limits
from .problem import LassoProblem

_STEPS_PER_PENALTY = 500
_PROHIBITIVE_STRENGTH = 1e30  # which is finite in float32
_EXTRAPOLATION = 0.9  # the share of the last change in θ that the next start repeats


class WarmStartedFits:
    """The fits along a path. `current` is the latest `Descent`. The first is the null model, with no terms."""

    def __init__(self, lasso: LassoProblem) -> None:
        self.lasso = lasso
        self._usual_tol = lasso.tolerance(tight=False) * limits().lasso_path_tolerance
        self._least_tol = lasso.tolerance(tight=True)
        strength = _PROHIBITIVE_STRENGTH * lasso.penalised
        self.current = lasso.descend(strength, lasso.start * ~lasso.penalised, self._least_tol, _STEPS_PER_PENALTY)
        self._previous_theta = self.current.theta

    def advance(self, strength: np.ndarray, running: np.ndarray, accuracy: Any = 1) -> Any:
        """Fit the `running` blocks at the next strengths, with the usual tolerance divided by `accuracy`.

        The start lies on the line through the last two fits, but no penalised parameter crosses zero to reach it.
        """
        lasso = self.lasso
        theta = self.current.theta
        start = theta + _EXTRAPOLATION * (theta - self._previous_theta) * running[lasso.block]
        start = np.where(lasso.penalised & (start * theta <= 0), 0, start)
        tol = np.maximum(self._usual_tol / accuracy, self._least_tol)
        self._previous_theta = theta
        self.current = lasso.descend(strength, start, tol, _STEPS_PER_PENALTY, running=running, previous=self.current)
        return self.current


def check_slopes_at_zero(fits: WarmStartedFits) -> None:
    """Refuse a path on which some term could never enter. The `fits` must still be at the null model.

    A term enters by the criterion's slope at zero. One such as b², or a hidden unit's weight, has no slope there,
    however much it matters.
    """
    lasso = fits.lasso
    table = lasso.problem.table
    theta = fits.current.theta.astype(float)
    tol = lasso.tolerance(tight=True)
    negligible = max(1e-4, 3 * tol.max()) * np.sqrt(lasso.curvature)

    def has_slope(descent: Any) -> np.ndarray:
        return np.isfinite(descent.gradient) & (abs(descent.gradient) > negligible)

    is_stuck = lasso.penalised & ~has_slope(fits.current)
    if is_stuck.any() and not lasso.problem.is_streamed:
        # A slope may be zero only because the table is in exact balance, so try random weights too.
        counts = table.counts * np.random.default_rng(0).exponential(size=len(table.counts))
        is_stuck &= ~has_slope(WarmStartedFits(lasso.reweighted(merged_weights(table, counts))).current)
    if is_stuck.any():
        # A term that has no slope anywhere has no effect, and is rightly left out.
        nearby = [lasso.descend(np.zeros_like(theta), point, tol, 0) for point in points_near(theta)]
        is_stuck &= np.any([has_slope(descent) for descent in nearby], axis=0)
    if is_stuck.any():
        names = listing(np.array(lasso.tied.model.names)[np.unique(lasso.source[is_stuck])])
        raise InputError(
            f"A path starts with {names} at zero, where this energy has no finite slope to follow. Give the lasso one "
            f"strength and no path, as with {Keyword('l1', 1)}, or give the path an {Keyword('l1')} that leaves those "
            "out."
        )
