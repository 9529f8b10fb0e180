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
from ...engine.status import Status
from ...estimators import Estimator
from ...fitting.diagnosis import Verdict
from ...fitting.options import Options
from ...fitting.plan import Task
from ...fitting.problem import Problem
from ...fitting.procedure import Estimate, Maximise, judge_minimum
from ...fitting.starts import Start
from ...inference.covariance import Stored, Uncertainty
from ...inference.few_rows import sandwich_kind
from ...inference.reference import Reference
from ...limits import limits
from ...models.energy import check_callbacks
from ...runtime.precision import precision

_SETTLED = 0.5  # the standard errors by which a second step may still move a term


class Debiased(Uncertainty):
    """The covariance of the debiased estimate, and that estimate's `shift` from the lasso's. Both come on first use.

    H and J are those of the `selected` fit, since its status and its information criteria rest on them.
    """

    is_debiased = True

    def __init__(self, problem: Problem, estimator: Estimator, theta: np.ndarray, selected: Uncertainty) -> None:
        self._problem = replace(problem, theta=theta, given=np.ones_like(problem.given), l1=None)
        self._estimator = estimator
        self._selected = selected
        kind = sandwich_kind(self._problem, estimator)
        self.errors_from = kind.errors_from
        self.note = kind.note

    @cached_property
    def _outcome(self) -> Estimate:
        """The estimate and its sandwich after one step, or at the maximum if a second step would still matter."""
        problem = self._problem
        problem.table.check_unchanged()
        check_callbacks(problem.model)
        with precision(problem.dtype):
            if problem.model.size <= limits().covariance_parameters:
                one_step = Options("newton", max_steps=1)
                stepped = Start.at(problem.start, problem, self._estimator, one_step).descend(HostLoop())
                as_if_converged = stepped._replace(status=Status.CONVERGED)
                outcome = judge_minimum(problem, self._estimator, as_if_converged, Options(covariance=True))
                if np.all(abs(stepped.direction) <= _SETTLED * np.sqrt(outcome.covariance.variances)):
                    return outcome
                problem = replace(problem, theta=stepped.theta)
            return Maximise(self._estimator).run(problem, Options(), HostLoop())

    @property
    def _sandwich(self) -> Uncertainty:
        return self._outcome.covariance

    @cached_property
    def _is_affordable(self) -> bool:
        with precision(self._problem.dtype):
            return Task.of(self._problem, self._problem.objective(self._estimator)).is_affordable

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return self._is_affordable or ("_outcome" in vars(self) and self._sandwich.ready)

    @property
    def hessian_size(self) -> int:
        return self._problem.model.size

    @property
    def has_hessian(self) -> bool:
        return self._selected.has_hessian

    @property
    def H(self) -> np.ndarray:
        return self._selected.H

    @property
    def J(self) -> np.ndarray:
        return self._selected.J

    @property
    def shift(self) -> np.ndarray:
        return self._outcome.minimum.theta - self._problem.theta

    @property
    def cov(self) -> np.ndarray:
        return self._sandwich.cov

    @property
    def variances(self) -> np.ndarray:
        return self._sandwich.variances

    @property
    def reference(self) -> Reference:
        return self._sandwich.reference

    @property
    def working(self) -> np.ndarray:
        return self._sandwich.working

    def of_contrasts(self, matrix: np.ndarray) -> Stored:
        return self._sandwich.of_contrasts(matrix).shifted(matrix @ self.shift)

    def influences(self, unit: np.ndarray, count: int) -> np.ndarray:
        return self._sandwich.influences(unit, count)

    def late_verdict(self) -> Verdict | None:
        return self._selected.late_verdict()
