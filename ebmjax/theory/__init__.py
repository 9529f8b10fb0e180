"""The efficiency laboratory: population covariances, checks of the paper's equations, sweeps and its open questions."""

from .choosing import Efficiency, efficiency
from .closed_form import DerivativeCheck, check_derivatives
from .comparison import Bounds, Comparison, bound_coefficients, bounds, compare
from .covariance import Asymptotics, asymptotics
from .design import design_transfer
from .noise import StochasticVariance, stochastic_variance
from .pure import population_covariance
from .robustness import Influence, influence
from .simulation import simulate
from .simulation_result import Simulation
from .special_forms import long_form, well_specified_form
from .sweep_batch import SweepPoint
from .sweeping import Sweep, sweep

__all__ = [
    "Asymptotics",
    "Bounds",
    "Comparison",
    "DerivativeCheck",
    "Efficiency",
    "Influence",
    "Simulation",
    "StochasticVariance",
    "Sweep",
    "SweepPoint",
    "asymptotics",
    "bound_coefficients",
    "bounds",
    "check_derivatives",
    "compare",
    "design_transfer",
    "efficiency",
    "influence",
    "long_form",
    "population_covariance",
    "simulate",
    "stochastic_variance",
    "sweep",
    "well_specified_form",
]
