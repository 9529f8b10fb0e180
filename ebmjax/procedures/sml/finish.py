"""The last step of `sml`: a Newton step, from the sampled H and the gradient that fresh chains give.

Moments that match the data's do not show that θ is near the maximum. Where features are strongly correlated, as those
of ordinal items are, θ can be several standard errors off while every moment is within half of one. The Newton step is
the distance in the parameters themselves. If it is short, taking it leaves only the chains' own noise.
"""

from typing import Any, NamedTuple

import numpy as np

from ...inference.sandwich import Sandwich
from .persistent import Learner, Walkers

MOST_PARAMETERS = 6000  # beyond this, forming H would take far longer than the fit

_FIRST_BATCH = 20  # steps
_FEWEST_BATCHES, _MOST_BATCHES = 16, 64
_RISK = 0.02  # the chance that the chains' noise leaves any parameter more than `tol` standard errors off
_LONGEST_STEP = 4  # times `tol` standard errors
_LONGEST_CHANGE = 0.5  # in log-odds
_SLIGHT_CHANGE = 0.1  # in log-odds; the standard error of a rare feature changes by about this share


class NewtonStep(NamedTuple):
    """A `step` [P] to the likelihood's maximum, with its Monte Carlo error `noise` and the estimates' errors `se`.

    `logit_scale` is how far one unit of each parameter moves a log-odds. A parameter without an error has an infinite
    `se`, and so is not judged.
    """

    step: np.ndarray
    noise: np.ndarray
    se: np.ndarray
    logit_scale: np.ndarray

    @property
    def distances(self) -> np.ndarray:
        """How far each parameter is from the maximum, in standard errors."""
        return abs(self.step) / self.se

    @property
    def relative_noise(self) -> np.ndarray:
        return self.noise / self.se

    def is_short(self, tol: float) -> bool:
        """Whether H hardly changes along the step, so that the step leads to the maximum."""
        change_in_curvature = ((abs(self.step) - 2 * self.noise) * self.logit_scale).clip(0, 2)
        overshoot = self.distances * change_in_curvature / 2
        return bool(self.distances.max() <= 2 * tol and overshoot.max() <= tol / 2)

    def can_be_taken(self, tol: float) -> bool:
        """Whether the step is short enough to take and then to find again, which costs less than more learning."""
        return bool(self.distances.max() <= _LONGEST_STEP * tol)

    def is_surely_long(self, tol: float) -> bool:
        """Whether the step would be too long to take even without the chains' noise."""
        least_step = (abs(self.step) - 4 * self.noise).clip(0)
        return not self._replace(step=least_step).can_be_taken(tol)

    @property
    def cautious_step(self) -> np.ndarray:
        """The step with no log-odds moved far. A rare feature's H rests on few draws, so its step may overshoot."""
        most = _LONGEST_CHANGE / self.logit_scale.clip(1e-30)
        return self.step.clip(-most, most)

    @property
    def changes_the_errors(self) -> bool:
        """Whether the standard errors at the step's end may differ from those at its start, noise apart.

        After an earlier step, a step holds the noise of both. The largest of a thousand is then about five errors.
        """
        return bool(np.max((abs(self.step) - 5 * self.noise) * self.logit_scale) > _SLIGHT_CHANGE)

    def is_precise(self, tol: float) -> bool:
        """Whether the chains' noise is unlikely to leave any parameter more than `tol` standard errors off."""
        from scipy.special import ndtr

        return bool(2 * ndtr(-tol / self.relative_noise.clip(1e-12)).sum() <= _RISK)


def newton_step(
    learner: Learner, walkers: Walkers, basis: Any, sandwich: Sandwich, tol: float, most_steps: int
) -> NewtonStep:
    """Run the chains at the sandwich's θ until the step is precise or is surely long, or for `most_steps`.

    The noise is the spread among batches of steps. The batches grow, so that they come to outlast the chains' memory.
    """
    theta = sandwich.fitted.theta
    se = np.sqrt(np.where((sandwich.variances > 0) & ~sandwich.unvarying, sandwich.variances, np.inf))
    batch_length = _FIRST_BATCH
    batches: list[np.ndarray] = []
    while True:
        window = learner.run(walkers, theta, basis, 0, batch_length)
        walkers = window.walkers
        batches.append(sandwich.working @ window.gradient)
        if len(batches) < _FEWEST_BATCHES:
            continue
        noise = np.std(batches, axis=0, ddof=1) / np.sqrt(len(batches))
        newton = NewtonStep(np.mean(batches, axis=0), noise, se, sandwich.fitted.scale.logit_scale)
        if newton.is_precise(tol) or newton.is_surely_long(tol) or len(batches) * batch_length >= most_steps:
            return newton
        if len(batches) == _MOST_BATCHES:
            batches = list(np.reshape(batches, (-1, 2, len(theta))).mean(axis=1))
            batch_length *= 2
