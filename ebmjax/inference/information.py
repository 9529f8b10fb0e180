"""The sandwich's meat J for the exact likelihood of one or a few rows. If the model is true, J equals H."""

import numpy as np

from .few_rows import RowAndModelMeat
from .fitted import FittedObjective
from .meat import Meat
from .model_meat import satterthwaite
from .reference import Reference


class InformationMeat(Meat):
    """J as the observed information, so that the covariance is its inverse."""

    description = "errors from the information"
    note = "With one row, the errors come from the inverse of the information. They assume that the model is true."
    is_cheap = True

    def compute(self) -> np.ndarray:
        return np.asarray(self.fitted.hessian, float) - np.diag(2 * self.fitted.ridge)


class SampledInformationMeat(InformationMeat):
    """J for a likelihood that was maximised on draws: the information, plus the Monte Carlo `noise` of the gradient.

    `variances` [chains, P] are independent estimates of the parameters' variances.
    """

    description = "errors from the sampled information"
    note = (
        "With one row, the errors come from the inverse of the information, and count the Monte Carlo noise. They "
        "assume that the model is true."
    )

    def __init__(self, fitted: FittedObjective, noise: np.ndarray, variances: np.ndarray) -> None:
        super().__init__(fitted)
        self._noise = noise
        self._variances = variances

    def compute(self) -> np.ndarray:
        return super().compute() + self._noise

    def compute_reference(self) -> Reference:
        """Student's t, for the noise in the information."""
        return satterthwaite(self._variances)


class RowAndInformationMeat(RowAndModelMeat):
    """J for the likelihood of a few rows."""

    description = "errors from the rows and from the information"
