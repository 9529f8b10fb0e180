"""An estimator's criterion, fitted by minibatches. Validation rows or the whole criterion say when to stop."""

import numpy as np

from ..engine.loops import HostLoop
from ..engine.minimise import Minimum
from ..engine.status import Status
from ..estimators import Estimator
from ..estimators.row_function import Criterion
from .estimate import Estimate, judge_minimum
from .options import Options
from .plan import MINIBATCH_SETTLED
from .problem import Problem
from .starts import Start, pseudolikelihood_estimate
from .stochastic import CriterionLoss, Minibatches, windows
from .training import Training, is_trained_without_checks

_FIRST_WINDOW = 250  # steps


def minibatch_estimate(problem: Problem, estimator: Estimator, options: Options, loop: HostLoop) -> Estimate:
    """Take windows of steps, until the distance left to the optimum is small beside the sampling error.

    A network, or a fit with validation rows, seeks no optimum. It takes its steps with no such check.
    """
    if is_trained_without_checks(problem, options):
        return _training(problem.start, problem, estimator, options, loop).estimate(estimator)

    check = Start.at(_first_iterate(problem, estimator, options, loop), problem, estimator, options)
    training = _training(check.theta, problem, estimator, options, loop)
    for length in windows(_FIRST_WINDOW, training.max_steps):
        average = training.run_window(length)
        if training.is_stopped:
            return training.estimate(estimator)
        minimum = _better_of(check, average, np.asarray(training.state.solver.theta), loop)
        if minimum.status in (Status.CONVERGED, Status.SINGULAR, Status.UNBOUNDED):
            break
    steps = int(training.state.steps)
    status = Status.MAX_STEPS if minimum.status == Status.STALLED else minimum.status
    minimum = minimum._replace(
        status=status, optimizer="optax", steps=steps, evaluations=steps, settled=MINIBATCH_SETTLED
    )
    return judge_minimum(problem, estimator, minimum, options)._replace(extras={"_history": training.history()})


def _training(theta: np.ndarray, problem: Problem, estimator: Estimator, options: Options, loop: HostLoop) -> Training:
    objective = problem.objective(estimator)
    assert isinstance(objective.m, Criterion)
    loss = CriterionLoss(objective.m, options.components)
    component_count = estimator.neighborhood.count(problem.model.sizes)
    solver = Minibatches.of(problem, loss, objective.rows.as_rows(), options, terms=component_count)
    start = solver.init(problem.cast(theta))
    return Training(problem, solver, start, scored_by=estimator, options=options, loop=loop, label=estimator.name)


def _first_iterate(problem: Problem, estimator: Estimator, options: Options, loop: HostLoop) -> np.ndarray:
    """The start. A linear energy under a criterion with several maxima starts from the pseudolikelihood estimate."""
    if problem.is_linear and not estimator.transfer.concave and not problem.given[problem.free].any():
        pl_estimate = pseudolikelihood_estimate(problem, options, loop)
        if pl_estimate is not None:
            return pl_estimate
    return problem.start


def _better_of(check: Start, average: np.ndarray, last: np.ndarray, loop: HostLoop) -> Minimum:
    """The better of a window's average and its last iterate, on all the rows. The average wins near an optimum."""
    if check.plan[0].solver.uses_basis:
        basis = check.problem.basis(average, rank=1)
        check = check._replace(preconditioner=lambda theta: basis)
    candidates = [check._replace(theta=theta).descend(loop) for theta in (average, last)]
    return min(candidates, key=lambda candidate: candidate.value)
