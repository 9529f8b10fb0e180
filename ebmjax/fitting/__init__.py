"""`fit` and its result."""

from ..engine.solvers import Status
from .api import fit
from .estimates import Estimates
from .nonlocal_sets import NonLocal
from .optimum import Solution, solve
from .result import Fit
from .sml import SML

__all__ = ["SML", "Estimates", "Fit", "NonLocal", "Solution", "Status", "fit", "solve"]
