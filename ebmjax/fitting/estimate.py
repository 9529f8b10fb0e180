"""`Estimate`, which every procedure gives, and the usual way to make one from a minimum."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from ..engine.minimise import Minimum
from ..engine.status import Status
from ..estimators import Estimator
from ..inference.choice import meat_for
from ..inference.sandwich import Sandwich
from .checks.diagnosis import Diagnosis, diagnose
from .checks.fitted_problem import FittedProblem
from .options import Options
from .problem import Problem
from .result.fit_errors import Debiasing


class Estimate(NamedTuple):
    """What a procedure found.

    Attributes:
        minimum: θ̂, and how the solver reached it.
        covariance: the covariance of θ̂, which may be computed only when it is first read.
        diagnosis: the fit's status, with the notes that explain it.
        extras: further attributes of the `Fit`, by name.
        debiasing: after a lasso, the second fit whose errors the result reports.
    """

    minimum: Minimum
    covariance: Sandwich[FittedProblem]
    diagnosis: Diagnosis
    extras: Mapping[str, Any] = MappingProxyType({})
    debiasing: Debiasing | None = None


def judge_minimum(problem: Problem, estimator: Estimator, minimum: Minimum, options: Options) -> Estimate:
    """A minimum of the estimator's objective, with its sandwich and its diagnosis."""
    fitted = FittedProblem(problem, minimum, estimator)
    form_hessian = options.covariance
    if form_hessian is None:
        form_hessian = fitted.is_affordable and minimum.status != Status.MAX_STEPS
    meat = meat_for(fitted, at_any_cost=bool(options.covariance), kernel=options.kernel)
    return Estimate(minimum, Sandwich(fitted, meat), diagnose(fitted, form_hessian))
