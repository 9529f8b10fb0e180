"""`fit` and its result."""

from .api import fit
from .estimates import Estimates
from .result import Fit

__all__ = ["Estimates", "Fit", "fit"]
