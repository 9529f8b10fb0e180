"""One fit of one criterion: its problem, its plan of solvers, its diagnosis and its result."""

from ..engine.solvers.smooth import Status
from ..results.estimates import Estimates
from .result import Fit
from .solve import Solution, solve

__all__ = ["Estimates", "Fit", "Solution", "Status", "solve"]
