"""The efficiency of estimators: population covariances, sweeps, checks of the paper's equations, its open questions."""

from .comparison import Comparison, compare
from .covariance.asymptotic import asymptotics
from .covariance.result import Asymptotics
from .covariance.sigma import population_covariance
from .efficiency_result import Efficiency
from .equation_checks.derivatives import DerivativeCheck, check_derivatives
from .equation_checks.special_forms import long_form, well_specified_form
from .equation_checks.variance_bounds import Bounds, bound_coefficients, bounds
from .estimator_choice import efficiency
from .robustness import Influence, influence
from .simulations.result import Simulation
from .simulations.running import simulate
from .simulations.study import Study
from .stochastic_approximation import StochasticVariance, stochastic_variance
from .sweeps.blocks import SweepPoint
from .sweeps.result import Sweep
from .sweeps.running import sweep
from .transfer_design import design_transfer

__all__ = [
    "Asymptotics",
    "Bounds",
    "Comparison",
    "DerivativeCheck",
    "Efficiency",
    "Influence",
    "Simulation",
    "StochasticVariance",
    "Study",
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
