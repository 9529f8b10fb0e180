"""From a prepared problem to a judged estimate: for an estimator, and the interface for procedures built on that."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..engine.solvers.smooth import Status
from ..estimators import Estimator
from ..estimators.estimator import is_named, spelling_of
from ..inference.covariance import Uncertainty
from ..inference.few_rows import sandwich_kind
from ..runtime.callbacks import Callbacks
from .diagnosis import Verdict
from .plan import Endpoint, Options, is_affordable, maximise
from .problem import Problem
from .stochastic import solve_stochastic

_RESCALINGS = 2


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

    @property
    def _is_nodewise(self) -> bool:
        settings = self._settings()
        return "nodewise" in (settings["estimator"], settings.get("selected_by"))

    def _settings(self) -> dict[str, Any]:
        return {"estimator": self.name}

    def _run(self, problem: Problem, options: Options, callbacks: Callbacks) -> Outcome:
        raise NotImplementedError

    def _point(self, problem: Problem, options: Options) -> tuple[np.ndarray, Status]:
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
        return {"estimator": spelling_of(self.estimator) or self.estimator.name}

    def _run(self, problem: Problem, options: Options, callbacks: Callbacks) -> Outcome:
        return estimate(problem, self.estimator, options, callbacks)


def criterion_of(method: Procedure) -> Estimator | None:
    """The one estimator whose criterion the procedure maximises, if there is one."""
    return method._estimator


def point_estimate(method: Procedure, problem: Problem, options: Options) -> tuple[np.ndarray, Status]:
    """θ̂ and its status alone, as for a resample."""
    return method._point(problem, options)


def estimate(problem: Problem, estimator: Estimator, options: Options, callbacks: Callbacks) -> Outcome:
    """Maximise one criterion, and judge where that ended."""
    if options.stochastic:
        problem = replace(problem.in_memory("A minibatch optimizer"), grouped=False)
        return judge_solution(problem, estimator, solve_stochastic(problem, estimator, options, callbacks), options)
    outcome = judge_solution(problem, estimator, maximise(problem, estimator, options, callbacks), options)

    # A nonlinear energy's parameters may have had quite another scale at the start, and so look flat by it.
    for _ in range(_RESCALINGS):
        before = outcome.solution
        is_final = before.runaway or outcome.verdict.status in (Status.CONVERGED, Status.MAX_STEPS)
        rescaled = None if is_final else problem.rescaled(before.theta)
        if rescaled is None:
            break
        problem = rescaled
        steps_left = None if options.max_steps is None else options.max_steps - before.steps
        again = maximise(problem, estimator, replace(options, max_steps=steps_left), callbacks)
        again = again._replace(steps=before.steps + again.steps, evaluations=before.evaluations + again.evaluations)
        outcome = judge_solution(problem, estimator, again, options)
    return outcome


def judge_solution(problem: Problem, estimator: Estimator, solution: Endpoint, options: Options) -> Outcome:
    """The solution with its sandwich and its status."""
    objective = problem.objective(estimator)
    components = estimator.neighborhood.count(problem.model.sizes)
    sandwich = sandwich_kind(problem, estimator)(problem, objective, solution, components, is_named(estimator))
    form_hessian = options.covariance
    if form_hessian is None:
        form_hessian = is_affordable(problem, objective) and solution.status != Status.MAX_STEPS
    return Outcome(solution, sandwich, sandwich.judge(form_hessian))
