"""One fit of one criterion: its problem, its plan of solvers, its diagnosis and its result."""

from ..engine.status import Status
from ..results.estimates import Estimates
from .pure_fit import Solution, solve
from .result.fit import Fit

__all__ = ["Estimates", "Fit", "Solution", "Status", "solve"]
