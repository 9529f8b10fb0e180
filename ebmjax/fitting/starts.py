"""The points from which a fit starts its solvers, each with the plan that suits it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from ..engine.loops import HostLoop
from ..engine.minimise import Minimum, Plan, minimise
from ..engine.objective import Objective
from ..engine.solvers.base import Basis
from ..engine.status import Status
from ..estimators import Estimator
from ..estimators.estimator import NAMED, is_named
from ..runtime.threads import one_blas_thread
from .options import Options
from .plan import Task, choose_plan
from .problem import Problem

# The log-odds by which an empty cell is lowered at the start. L-BFGS would otherwise get there slowly, cell by cell.
_EMPTY_CELL_LOGIT = 25
# The most steps for a pseudolikelihood start of a nonlinear energy, which has several optima and need only be rough.
_NONLINEAR_PL_STEPS = 100


class Start(NamedTuple):
    """A starting point θ [P] for an estimator on a problem, with all else that `minimise` takes."""

    problem: Problem
    estimator: Estimator
    objective: Objective
    theta: np.ndarray
    plan: Plan
    preconditioner: Callable[[np.ndarray], Basis]

    @classmethod
    def at(cls, theta: np.ndarray, problem: Problem, estimator: Estimator, options: Options) -> "Start":
        objective = problem.objective(estimator)
        plan = choose_plan(Task.of(problem, objective), options)
        return cls(problem, estimator, objective, theta, plan, problem.basis)

    def descend(self, loop: HostLoop) -> Minimum:
        """Run the plan from this start."""
        problem = self.problem
        theta = problem.cast(self.theta)
        minimum = minimise(self.objective, theta, self.plan, self.preconditioner, loop, self.estimator.name)
        # A fixed parameter keeps its exact value, which a fit in float32 has rounded.
        np.copyto(minimum.theta, problem.theta, where=~problem.free)
        return minimum


def starting_points(problem: Problem, estimator: Estimator, options: Options, loop: HostLoop) -> Iterator[Start]:
    """The starts to try, in order. Each is computed only if the one before it fails.

    The user's `init` is the only start, if it sets any free parameter. Otherwise a criterion that may have several
    maxima starts from the pseudolikelihood estimate, and last from the model's own start.
    """
    if (problem.given & problem.free).any():
        yield Start.at(problem.start, problem, estimator, options)
        return
    if not estimator.transfer.concave:
        pl_estimate = pseudolikelihood_estimate(problem, options, loop)
        if pl_estimate is not None:
            yield Start.at(pl_estimate, problem, estimator, options)
    yield _default_start(problem, estimator, options, loop)


def pseudolikelihood_estimate(problem: Problem, options: Options, loop: HostLoop) -> np.ndarray | None:
    """A rough estimate by `pl` from the model's own start, or None if its criterion is not finite."""
    rough = Options(
        optimizer=None if options.stochastic else options.optimizer,
        max_steps=None if problem.is_linear else _NONLINEAR_PL_STEPS,
        covariance=False,
    )
    minimum = _default_start(problem, NAMED["pl"], rough, loop).descend(loop)
    return minimum.theta if math.isfinite(minimum.value) else None


def _default_start(problem: Problem, estimator: Estimator, options: Options, loop: HostLoop) -> Start:
    """The model's default start. For a solver without the Hessian, it is moved nearer to the optimum if possible.

    With missing cells it moves to the fit of a filled table. With empty cells it lowers their log-odds.
    """
    start = Start.at(problem.start, problem, estimator, options)
    if start.plan[0].solver.forms_hessian:
        return start
    ends_with_newton = start.plan[-1].solver.forms_hessian
    if ends_with_newton and problem.table.has_missing_cells and not problem.is_streamed:
        return _from_filled_table(start, options, loop) or start
    if not (is_named(estimator) and problem.empty_cells):
        return start
    theta = start.theta.copy()
    for cell in problem.empty_cells:
        theta[list(cell.direction)] += _EMPTY_CELL_LOGIT * np.array(list(cell.direction.values()))
    return start._replace(theta=theta)


def _from_filled_table(start: Start, options: Options, loop: HostLoop) -> Start | None:
    """A start and a basis from the table with its missing cells filled at random, whose fit is far cheaper."""
    problem = start.problem
    filled = replace(problem, table=replace(problem.table, x=problem.table.examples))
    if not filled.is_linear or filled.empty_cells:
        return None
    rough = Options("newton", tol=0.1, max_steps=20)
    minimum = Start.at(start.theta, filled, start.estimator, rough).descend(loop)
    if minimum.status != Status.CONVERGED:
        return None
    both_free = np.ix_(problem.free, problem.free)
    inverse_root = np.zeros_like(minimum.hessian)
    with one_blas_thread(numpy_only=True):
        try:
            inverse_root[both_free] = np.linalg.inv(np.linalg.cholesky(minimum.hessian[both_free])).T
        except np.linalg.LinAlgError:
            return None
    basis = Partial(jnp.matmul, jnp.asarray(problem.cast(inverse_root)))
    plan = choose_plan(Task.of(problem, start.objective)._replace(has_newton_basis=True), options)
    return start._replace(theta=minimum.theta, plan=plan, preconditioner=lambda theta: basis)
