"""Which solvers a fit uses, where they start, and when they stop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..engine.driver import run_solver
from ..engine.loops import HostLoop
from ..engine.minimise import Minimum
from ..engine.objective import Objective
from ..engine.solvers.smooth import LBFGS, Newton, Solver
from ..engine.status import Status, ran_away
from ..errors import InputError
from ..estimators import Estimator
from ..estimators.estimator import NAMED, is_named
from ..limits import limits
from ..runtime.memory import check_memory, gigabytes
from ..runtime.threads import one_blas_thread
from .options import Options
from .problem import Problem

_AFFORDABLE_SIZE = 2_000  # H is formed without being asked for
_LBFGS_STEPS = 2_000
# The log-odds by which an empty cell is lowered at the start. L-BFGS would otherwise crawl there, cell by cell.
_EMPTY = 25
_BYTES_PER_PAIR = 340
_SETTLED = 1e-3  # the longest step, in log-odds, that a converged point may still ask for


def minimum_of(problem: Problem, state: Any, optimizer: str, steps: int, evaluations: int, tol: float) -> Minimum:
    status = Status(int(state.status))
    theta = state.point.theta.astype(float)
    theta[~problem.free] = problem.theta[~problem.free]
    return Minimum(
        theta,
        float(state.point.value),
        state.point.gradient,
        state.direction,
        float(state.decrement),
        Status.MAX_STEPS if status == Status.RUNNING else status,
        bool(ran_away(state.point.value, state.first_value, problem.table.n)),
        np.asarray(state.memory, float) if isinstance(state.memory, np.ndarray) else None,
        optimizer,
        steps,
        evaluations,
        float(tol),
    )


def check_covariance_size(size: int) -> None:
    remedy = "For the errors of chosen parameters use contrasts (--errors), which never forms it."
    if size > limits().covariance_parameters:
        raise InputError(
            f"A Hessian of {size:,} parameters would take {gigabytes(8 * size**2)}, and the limit is "
            f"{limits().covariance_parameters:,} parameters. {remedy}"
        )
    check_memory(7 * 8 * size**2, f"The covariance of {size:,} parameters", remedy)


def check_fit_size(size: int, dtype: np.dtype, sites: int = 0) -> None:
    """The host keeps about 20 numbers a parameter, and the solver about 30.

    Each linked pair of the `sites` takes more, for its name and its places in D × D arrays. In a dense Ising model
    every parameter is such a pair.
    """
    pairs = min(size, math.comb(sites, 2))
    needed = size * (20 * 8 + 30 * dtype.itemsize) + pairs * _BYTES_PER_PAIR
    check_memory(needed, f"A fit of {size:,} parameters", "Use fewer columns.")


def is_affordable(problem: Problem, objective: Objective) -> bool:
    """Whether H and J may be formed unasked."""
    return hessian_is_affordable(problem.model.size, lambda: problem.work(objective)[1])


def hessian_is_affordable(size: int, work: Callable[[], float]) -> bool:
    """Whether a Hessian of that many parameters is. Its `work` takes a trace, so it is asked for only if it decides."""
    return size <= 64 or (size <= _AFFORDABLE_SIZE and work() <= limits().affordable_hessian_work)


def starting_point(problem: Problem) -> np.ndarray:
    return problem.start.astype(float)


def pl_start(problem: Problem, theta: np.ndarray, options: Options, loop: HostLoop) -> np.ndarray | None:
    """The pseudolikelihood estimate from θ, unless the user gave a start."""
    if problem.given[problem.free].any():
        return None
    # Where pseudolikelihood has many optima too, it need only lead the way.
    rough = Options(None if options.stochastic else options.optimizer, None, None if problem.is_linear else 100, False)
    first = _descend(problem, NAMED["pl"], theta, rough, loop)
    return first.theta if math.isfinite(first.value) else None


def maximise(problem: Problem, estimator: Estimator, options: Options, loop: HostLoop) -> Minimum:
    """Maximise the criterion. One that may have several maxima starts from the pseudolikelihood estimate."""
    theta = problem.start
    if not estimator.transfer.concave and (first := pl_start(problem, theta, options, loop)) is not None:
        solution = _descend(problem, estimator, first, options, loop, moved=True)
        if math.isfinite(solution.value):
            return solution
    solution = _descend(problem, estimator, theta, options, loop, moved=bool((problem.given & problem.free).any()))
    if not math.isfinite(solution.value):
        raise InputError(_why_not_finite(estimator))
    return solution


class _Plan(Enum):
    """Which solvers a fit uses."""

    NEWTON = auto()
    LBFGS_THEN_NEWTON = auto()
    LBFGS = auto()


def _choose_plan(problem: Problem, objective: Objective, options: Options, affordable: bool) -> _Plan:
    """The solver that the user named, or else as much of Newton's method as the Hessian's cost allows."""
    if options.optimizer is not None:
        return _Plan.NEWTON if options.optimizer == "newton" else _Plan.LBFGS
    if affordable:
        gradient_work, hessian_work = problem.work(objective)
        if hessian_work <= max(limits().cheap_hessian_work, 0 if problem.table.has_gaps else 8 * gradient_work):
            return _Plan.NEWTON
    wants_hessian = affordable if options.covariance is None else options.covariance
    return _Plan.LBFGS_THEN_NEWTON if wants_hessian else _Plan.LBFGS


def _descend(
    problem: Problem,
    estimator: Estimator,
    theta: np.ndarray,
    options: Options,
    loop: HostLoop,
    moved: bool = False,
) -> Minimum:
    """Run the plan's solvers from θ. `moved` says that θ is not the default start."""
    objective = problem.objective(estimator)
    affordable = is_affordable(problem, objective)
    plan = _choose_plan(problem, objective, options, affordable)
    tight = plan is _Plan.NEWTON or (affordable and options.covariance is not False)
    stages = _Stages(problem, objective, options.tol or default_tol(problem, tight), estimator.name, loop)
    max_steps = options.max_steps
    if plan is _Plan.NEWTON:
        return stages.newton(theta, limits().newton_steps if max_steps is None else max_steps)

    basis = None
    if plan is _Plan.LBFGS_THEN_NEWTON and problem.table.has_gaps and not problem.is_bulk and not moved:
        theta, basis = _from_filled_table(problem, estimator, theta, loop)
    if is_named(estimator) and not moved:
        theta = _with_empty_cells_lowered(problem, theta)
    roughly = plan is _Plan.LBFGS_THEN_NEWTON and basis is None
    solution = stages.lbfgs(theta, _LBFGS_STEPS if max_steps is None else max_steps, roughly, basis)
    is_finished = basis is not None and solution.status == Status.CONVERGED
    if plan is _Plan.LBFGS or is_finished or solution.runaway or not math.isfinite(solution.value):
        return solution

    # By default, Newton's method gets the time of a few affordable Hessians, and none if L-BFGS is still far off.
    newton_steps = int(
        np.clip(10 * limits().affordable_hessian_work / problem.work(objective)[1], 25, limits().newton_steps)
    )
    if solution.status == Status.MAX_STEPS and newton_steps < limits().newton_steps:
        return solution
    return stages.newton(solution.theta, newton_steps if max_steps is None else max_steps - solution.steps)


def _from_filled_table(
    problem: Problem, estimator: Estimator, theta: np.ndarray, loop: HostLoop
) -> tuple[np.ndarray, Any]:
    """A start and a basis from the table with its missing cells filled at random, whose fit is far cheaper."""
    filled = replace(problem, table=replace(problem.table, x=problem.table.examples))
    if not filled.is_linear or filled.empty_cells:
        return theta, None
    found = _descend(filled, estimator, theta, Options("newton", tol=0.1, max_steps=20), loop)
    if found.status != Status.CONVERGED or found.hessian is None:
        return theta, None
    free = np.ix_(problem.free, problem.free)
    basis = np.zeros_like(found.hessian)
    with one_blas_thread(numpy_only=True):
        try:
            basis[free] = np.linalg.inv(np.linalg.cholesky(found.hessian[free])).T
        except np.linalg.LinAlgError:
            return theta, None
    return found.theta, jax.tree_util.Partial(jnp.matmul, jnp.asarray(problem.cast(basis)))


def _with_empty_cells_lowered(problem: Problem, theta: np.ndarray) -> np.ndarray:
    lowered = theta.copy() if problem.empty_cells else theta
    for cell in problem.empty_cells:
        lowered[list(cell.direction)] += _EMPTY * np.array(list(cell.direction.values()))
    return lowered


@dataclass
class _Stages:
    """Solvers that run one after another on one objective. Each endpoint counts the steps of all so far."""

    problem: Problem
    objective: Objective
    tol: float
    label: str
    loop: HostLoop
    steps: int = 0
    evaluations: int = 0
    names: list[str] = field(default_factory=list)

    def newton(self, theta: np.ndarray, max_steps: int) -> Minimum:
        cast = self.problem.cast
        return self._run("newton", Newton(cast(self.tol), self.problem.scale, cast(_SETTLED)), theta, max_steps)

    def lbfgs(self, theta: np.ndarray, max_steps: int, roughly: bool, basis: Any = None) -> Minimum:
        """If Newton's method follows, this need only come `roughly` to the optimum, and need not find separation.

        A given `basis` is nearly Newton's own, and takes the place of the usual one.
        """
        problem = self.problem
        tol = max(self.tol, 1e-3 * math.sqrt(problem.scale.observation_weight)) if roughly else self.tol
        settled = np.inf if roughly or problem.has_one_optimum(self.objective.m) else _SETTLED
        while True:
            # A nonlinear energy's scales change as it moves, so its variables are chosen afresh from time to time.
            stretch = max_steps if problem.is_linear else 50 + 2 * self.steps
            solver = LBFGS(problem.cast(tol), problem.scale, problem.cast(settled), basis or problem.basis(theta))
            solution = self._run("lbfgs", solver, theta, min(stretch, max_steps - self.steps))
            if solution.status != Status.MAX_STEPS or self.steps >= max_steps:
                return solution
            theta = solution.theta

    def _run(self, name: str, solver: Solver, theta: np.ndarray, max_steps: int) -> Minimum:
        label = f"{self.label} by {name}"
        state = run_solver(solver, self.objective, self.problem.cast(theta), max_steps, self.loop, label)
        self.steps += int(state.steps)
        self.evaluations += int(state.evaluations)
        if name not in self.names:
            self.names.append(name)
        return minimum_of(self.problem, state, "+".join(self.names), self.steps, self.evaluations, self.tol)


def default_tol(problem: Problem, tight: bool) -> float:
    observation_weight = float(problem.scale.observation_weight)
    return float(stopping_decrement(observation_weight, problem.table.n, problem.model.size, problem.dtype, tight))


def stopping_decrement(observation_weight: Any, rows: Any, size: int, dtype: np.dtype, tight: bool = True) -> Any:
    """The default tolerance for that many rows and parameters. It is a JAX array if `rows` is one."""
    xp: Any = jnp if isinstance(rows, jax.Array) else np
    tol = (1e-7 if tight else 1e-2) * xp.sqrt(observation_weight)
    if dtype == np.float64:
        return tol
    # Rounding θ to float32 alone leaves a decrement of about a tenth of this.
    return xp.maximum(tol, 1e-6 * xp.sqrt(rows * size))


def _why_not_finite(estimator: Estimator) -> str:
    """`fit` replaces this message if it finds the fault in the energy."""
    return (
        f"The criterion of {estimator.name!r}, or its gradient, is NaN or infinite at the starting parameters. Check "
        "that the neighborhood lists only states that exist, the transfer, and the energy at neighboring states; or "
        "start elsewhere with init."
    )
