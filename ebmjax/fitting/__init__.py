"""`fit` and its result."""

from .api import fit
from .estimates import Estimates
from .nonlocal_sets import NonLocal
from .result import Fit
from .sml import SML

__all__ = ["SML", "Estimates", "Fit", "NonLocal", "fit"]
