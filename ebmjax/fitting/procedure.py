"""From a prepared problem to a judged estimate: for an estimator, and the interface for procedures built on that."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..engine.callbacks import Callbacks
from ..engine.solvers import Status
from ..estimators import Estimator
from .diagnosis import Verdict
from .problem import Problem
from .stochastic import solve_stochastic
from .strategy import Endpoint, Options, is_affordable, maximise
from .uncertainty import Sandwich, Uncertainty


class Outcome(NamedTuple):
    """`extras` are further attributes of the result."""

    solution: Endpoint
    uncertainty: Uncertainty
    verdict: Verdict
    extras: Mapping[str, Any] = MappingProxyType({})


class Procedure:
    """A way to fit that is more than one criterion. `fit` takes it in place of an estimator."""

    name: ClassVar[str]
    _spreads: ClassVar[bool] = True  # whether it reads the rows through the reduction alone

    @property
    def _estimator(self) -> Estimator | None:
        """The one criterion that it maximises, if there is one."""
        return None

    def _settings(self) -> dict[str, Any]:
        return {"estimator": self.name}

    def _run(self, problem: Problem, options: Options, callbacks: Callbacks) -> Outcome:
        raise NotImplementedError

    def _point(self, problem: Problem, options: Options) -> tuple[np.ndarray, Status]:
        """θ̂ and its status alone, as for a resample."""
        outcome = self._run(problem, options, Callbacks())
        return outcome.solution.theta, outcome.verdict.status


@dataclass(frozen=True)
class Plain(Procedure):
    """An estimator as it is."""

    estimator: Estimator

    @property
    def _estimator(self) -> Estimator:
        return self.estimator

    def _settings(self) -> dict[str, Any]:
        return {"estimator": self.estimator._spelling or self.estimator.name}

    def _run(self, problem: Problem, options: Options, callbacks: Callbacks) -> Outcome:
        return estimate(problem, self.estimator, options, callbacks)


def estimate(problem: Problem, estimator: Estimator, options: Options, callbacks: Callbacks) -> Outcome:
    """Maximise one criterion, and judge where that ended."""
    if options.stochastic:
        problem = replace(problem.in_memory("A minibatch optimizer"), grouped=False)
    count = estimator.neighborhood.count(problem.model.sizes)
    solution = (solve_stochastic if options.stochastic else maximise)(problem, estimator, options, callbacks)
    for retries in (2, 1, 0):
        objective = problem.objective(estimator)
        sandwich = Sandwich(problem, objective, solution, count, estimator._is_named)
        form = is_affordable(problem, objective) and solution.status != Status.MAX_STEPS
        verdict = sandwich.judge(form if options.covariance is None else options.covariance)
        # A nonlinear energy's parameters may have had quite another scale at the start, and so look flat by it.
        if (
            not retries
            or options.stochastic
            or solution.runaway
            or verdict.status in (Status.CONVERGED, Status.MAX_STEPS)
        ):
            break
        if (rescaled := problem.rescaled(solution.theta)) is None:
            break
        problem, again = rescaled, maximise(rescaled, estimator, options, callbacks)
        solution = again._replace(
            steps=solution.steps + again.steps, evaluations=solution.evaluations + again.evaluations
        )
    return Outcome(solution, sandwich, verdict)
