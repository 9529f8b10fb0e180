"""The sandwich's meat J for the exact likelihood of one or a few rows. If the model is true, J equals H."""

import numpy as np

from .few_rows import RowAndModelMeat
from .meat import Meat


class InformationMeat(Meat):
    """J as the observed information, so that the covariance is its inverse."""

    description = "errors from the information"
    note = "With one row, the errors come from the inverse of the information. They assume that the model is true."
    is_cheap = True

    def compute(self) -> np.ndarray:
        return np.asarray(self.fitted.hessian, float) - np.diag(2 * self.fitted.ridge)


class RowAndInformationMeat(RowAndModelMeat):
    """J for the likelihood of a few rows."""

    description = "errors from the rows and from the information"
