"""Errors after a lasso, from a Newton step over all the candidate terms (van de Geer and others, 2014).

A lasso shrinks the terms that it keeps and sets the others to zero, so an interval around its estimate misses the
truth. A Newton step on the criterion without the lasso removes both biases. The estimate after that step is nearly
normal around the truth, whichever terms were selected, and has the usual sandwich.

One step falls short where the lasso has shrunk a term far, as it does with rare answers. The steps then go on to the
criterion's maximum, and a term that has no finite or unique maximum gets no error.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ...engine.loops import HostLoop
from ...engine.minimise import Minimum
from ...engine.status import Status
from ...errors import collected_warnings
from ...estimators import Estimator
from ...fitting.checks.diagnosis import Diagnosis
from ...fitting.checks.fitted_problem import FittedProblem
from ...fitting.estimate import Estimate, judge_minimum
from ...fitting.options import Options
from ...fitting.problem import Problem
from ...fitting.procedure import Maximise
from ...fitting.result.fit_errors import FitErrors
from ...fitting.starts import Start
from ...inference.choice import meat_for
from ...inference.sandwich import Sandwich
from ...limits import limits
from ...runtime.precision import precision

SETTLED_ERRORS = 0.5  # the standard errors by which a second step may still move a term


class NewtonDebiasing:
    """The `Debiasing` of a lasso's `minimum`, by the estimator's criterion over all of the problem's parameters."""

    def __init__(self, problem: Problem, estimator: Estimator, minimum: Minimum) -> None:
        without_lasso = replace(problem, theta=minimum.theta, given=np.ones_like(problem.given), l1=None)
        self._estimator = estimator
        self.start = FittedProblem(without_lasso, minimum._replace(hessian=None), estimator)
        self.meat = meat_for(self.start)

    @property
    def ready(self) -> bool:
        """Whether the errors are known already, or are cheap."""
        has_run = "result" in vars(self)
        return self.start.is_affordable or (has_run and self.result[0].ready)

    @cached_property
    def result(self) -> tuple[Sandwich[FittedProblem], Diagnosis]:
        """The sandwich and the diagnosis after one step, or at the maximum if a second step would still matter."""
        self.start.check_unchanged()
        with precision(self.start.dtype):
            estimate = self._estimate(self.start.problem)
        return estimate.covariance, estimate.diagnosis

    def _estimate(self, problem: Problem) -> Estimate:
        if problem.model.size <= limits().covariance_parameters:
            one_step = Options("newton", max_steps=1)
            stepped = Start.at(problem.start, problem, self._estimator, one_step).descend(HostLoop())
            as_if_converged = stepped._replace(status=Status.CONVERGED)
            estimate = judge_minimum(problem, self._estimator, as_if_converged, Options(covariance=True))
            with collected_warnings():  # the fit's own errors raise them, if this estimate is kept
                se = np.sqrt(FitErrors(estimate.covariance, estimate.diagnosis).variances)
            if np.all(abs(stepped.direction) <= SETTLED_ERRORS * se):
                return estimate
            problem = replace(problem, theta=stepped.theta)
        return Maximise(self._estimator).run(problem, Options(), HostLoop())
