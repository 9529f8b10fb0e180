"""Choosing the solvers and the start, and stepping them from the host, where a fit can be watched and interrupted."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine.callbacks import Callbacks
from ..engine.devices import Team, on_device, replicated
from ..engine.memory import check_memory, gigabytes
from ..engine.objective import Objective
from ..engine.programs import program
from ..engine.solvers import LBFGS, Newton, Solver, State, Status, ran_away
from ..errors import InputError, unknown
from ..estimators import Estimator
from ..estimators.estimator import NAMED
from ..sampling.query import check_counts
from .problem import Problem

MAX_COVARIANCE = 15_000  # parameters; a matrix then takes 1.8 GB, and the sandwich holds five

_CHEAP_WORK = 2e8  # Newton throughout: a few Hessians cost less than compiling a second solver
_AFFORDABLE_WORK, _AFFORDABLE_SIZE = 2e10, 2_000  # H is formed without being asked for
NEWTON_STEPS, _LBFGS_STEPS = 200, 2_000
# The log-odds by which an empty cell is lowered at the start. L-BFGS would otherwise crawl there, cell by cell.
_EMPTY = 25
_VISIT_INTERVAL = 0.1  # seconds, about, for which a solver runs before the host can show, save or stop it


class Endpoint(NamedTuple):
    """Where the solvers ended, on the host. `hessian` is the minimised objective's, if Newton's method formed it."""

    theta: np.ndarray
    value: float
    gradient: np.ndarray
    direction: np.ndarray
    decrement: float
    status: Status
    runaway: bool
    hessian: np.ndarray | None
    optimizer: str
    steps: int
    evaluations: int
    tol: float
    settled: float = 0.1  # the longest true Newton step, in log-odds, that this solver's end may leave

    @classmethod
    def of(cls, problem: Problem, state: Any, optimizer: str, steps: int, evaluations: int, tol: float) -> "Endpoint":
        """From a solver's last state."""
        theta = state.point.theta.astype(float)
        theta[~problem.free] = problem.theta[~problem.free]
        return cls(
            theta,
            float(state.point.value),
            state.point.gradient,
            state.direction,
            float(state.decrement),
            Status(int(state.status)) or Status.MAX_STEPS,
            bool(ran_away(state.point.value, state.first_value, problem.table.n)),
            np.asarray(state.memory, float) if isinstance(state.memory, np.ndarray) else None,
            optimizer,
            steps,
            evaluations,
            float(tol),
        )


@dataclass(frozen=True)
class Options:
    optimizer: Any = None
    tol: float | None = None
    max_steps: int | None = None
    covariance: bool | None = None
    batch_size: int | None = None
    components: int | None = None
    seed: int = 0

    @property
    def stochastic(self) -> bool:
        return hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")

    def __post_init__(self) -> None:
        if not self.stochastic and self.optimizer not in (None, "newton", "lbfgs"):
            raise unknown("optimizer", self.optimizer, ["newton", "lbfgs", "any optax optimiser"])
        batches = {name: v for name in ("batch_size", "components") if (v := getattr(self, name)) is not None}
        check_counts(seed=self.seed, **batches)
        if batches and not self.stochastic:
            raise InputError("batch_size and components need a stochastic optimizer, such as optax.adam(0.01).")
        if self.tol is not None and not (isinstance(self.tol, int | float | np.number) and 0 < self.tol < math.inf):
            raise InputError(f"tol must be a positive number, not {self.tol!r}.")
        if self.max_steps is not None and not (isinstance(self.max_steps, int | np.integer) and self.max_steps >= 0):
            raise InputError(f"max_steps must be a whole number, at least 0, not {self.max_steps!r}.")


def check_covariance_size(size: int) -> None:
    remedy = "For the errors of chosen parameters use contrasts (--errors), which never forms it."
    if size > MAX_COVARIANCE:
        raise InputError(
            f"A Hessian of {size:,} parameters would take {gigabytes(8 * size**2)}, and the limit is "
            f"{MAX_COVARIANCE:,} parameters. {remedy}"
        )
    check_memory(5 * 8 * size**2, f"The covariance of {size:,} parameters", remedy)


def check_fit_size(size: int, dtype: np.dtype) -> None:
    """The host keeps about 20 numbers a parameter, and the solver about 30."""
    check_memory(size * (20 * 8 + 30 * dtype.itemsize), f"A fit of {size:,} parameters", "Use fewer columns.")


def is_affordable(problem: Problem, objective: Objective) -> bool:
    """Whether H and J may be formed unasked."""
    return hessian_is_affordable(problem.model.size, lambda: problem.work(objective)[1])


def hessian_is_affordable(size: int, work: Callable[[], float]) -> bool:
    """Whether a Hessian of that many parameters is. Its `work` takes a trace, so it is asked for only if it decides."""
    return size <= 64 or (size <= _AFFORDABLE_SIZE and work() <= _AFFORDABLE_WORK)


def starting_point(problem: Problem) -> np.ndarray:
    return problem.matched_start.astype(float)


def pl_start(problem: Problem, theta: np.ndarray, options: Options, callbacks: Callbacks) -> np.ndarray | None:
    """The pseudolikelihood estimate from θ, unless the user gave a start."""
    if problem.given[problem.free].any():
        return None
    # Where pseudolikelihood has many optima too, it need only lead the way.
    rough = Options(None if options.stochastic else options.optimizer, None, None if problem.is_linear else 100, False)
    first = _descend(problem, NAMED["pl"], theta, rough, callbacks)
    return first.theta if math.isfinite(first.value) else None


def maximise(problem: Problem, estimator: Estimator, options: Options, callbacks: Callbacks) -> Endpoint:
    """Maximise the criterion. One that may have several maxima starts from the pseudolikelihood estimate."""
    theta = problem.matched_start
    if not estimator.transfer.concave and (first := pl_start(problem, theta, options, callbacks)) is not None:
        solution = _descend(problem, estimator, first, options, callbacks, moved=True)
        if math.isfinite(solution.value):
            return solution
    solution = _descend(problem, estimator, theta, options, callbacks, moved=bool((problem.given & problem.free).any()))
    if not math.isfinite(solution.value):
        raise InputError(_why_not_finite(problem, estimator, theta))
    return solution


def _descend(
    problem: Problem,
    estimator: Estimator,
    theta: np.ndarray,
    options: Options,
    callbacks: Callbacks,
    moved: bool = False,
) -> Endpoint:
    objective, scale = problem.objective(estimator), problem.scale
    small = is_affordable(problem, objective)
    newton_only = options.optimizer == "newton"
    if options.optimizer is None and small:
        gradient, hessian = problem.work(objective)
        newton_only = hessian <= max(_CHEAP_WORK, 8 * gradient)
    finish = options.optimizer is None and (small if options.covariance is None else options.covariance)
    tol = options.tol or default_tol(problem, newton_only or (small and options.covariance is not False))

    steps = evaluations = 0
    names: list[str] = []

    def run(name: str, solver: Solver, theta: np.ndarray, most: int) -> Endpoint:
        nonlocal steps, evaluations
        if options.max_steps is not None:
            most = min(most, options.max_steps - steps)
        state = run_solver(solver, objective, problem.cast(theta), most, callbacks, f"{estimator.name} by {name}")
        steps, evaluations = steps + int(state.steps), evaluations + int(state.evaluations)
        names.append(name)
        return Endpoint.of(problem, state, "+".join(dict.fromkeys(names)), steps, evaluations, tol)

    newton = Newton(problem.cast(tol), scale, problem.cast(1e-3))
    if newton_only:
        return run("newton", newton, theta, options.max_steps or NEWTON_STEPS)
    if estimator._is_named and not moved and problem.empty_cells:
        theta = theta.copy()
        for cell in problem.empty_cells:
            theta[list(cell.direction)] += _EMPTY * np.array(list(cell.direction.values()))
    # Before Newton's method, L-BFGS need only come close, and may leave separation to it.
    rough_tol, settled = (max(tol, 1e-3 * math.sqrt(scale.observation_weight)), np.inf) if finish else (tol, 1e-3)
    settled = np.inf if problem.has_one_optimum(objective.m) else settled
    budget = _LBFGS_STEPS if options.max_steps is None else options.max_steps
    while True:
        # A nonlinear energy's scales change as it moves, so its variables are chosen afresh from time to time.
        lbfgs = LBFGS(problem.cast(rough_tol), scale, problem.cast(settled), problem.basis(theta))
        solution = run("lbfgs", lbfgs, theta, min(budget - steps, budget if problem.is_linear else 50 + 2 * steps))
        if solution.status != Status.MAX_STEPS or steps >= budget:
            break
        theta = solution.theta
    if not finish or solution.runaway or not math.isfinite(solution.value):
        return solution
    # Newton's method gets the time of a few affordable Hessians, and none of that if L-BFGS is still far off.
    most = int(np.clip(10 * _AFFORDABLE_WORK / problem.work(objective)[1], 25, NEWTON_STEPS))
    if solution.status == Status.MAX_STEPS and most < NEWTON_STEPS:
        return solution
    return run("newton", newton, solution.theta, most)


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


@program
def _init(solver: Solver, theta: Array) -> State:
    return solver.init(theta)


@partial(program, donate_argnames="state")
def _advance(solver: Solver, objective: Objective, state: State, last_step: int) -> State:
    return solver.advance(objective, state, last_step)


def run_solver(
    solver: Solver, objective: Objective, theta: np.ndarray, steps: int, callbacks: Callbacks, label: str
) -> Any:
    """The last state, as NumPy arrays and without an L-BFGS history."""
    mesh = objective.rows.placement and objective.rows.placement.mesh
    tol, solver = float(solver.tol), on_device(solver)
    state = replicated(callbacks.checkpoint.resumed(_init(solver, theta)), mesh)
    stride = 1
    decrements: list[float] = []
    while int(state.status) == Status.RUNNING and (step := int(state.steps)) < steps:
        if step >= 0:
            decrements.append(float(state.decrement))
            text = f"{label}, step {step}: decrement {decrements[-1]:.1e}, to reach {tol:.0e}"
            callbacks.progress.update(text, _share_of_the_way(decrements[0], min(decrements), tol))
        began = time.monotonic()
        state = _advance(solver, objective, state, int(min(step + stride, steps)))
        callbacks.checkpoint.keep(state)
        if Team.of(mesh).size == 1:  # several processes must take the same strides, and their clocks differ
            state.status.block_until_ready()
            stride = int(np.clip(stride * _VISIT_INTERVAL / max(time.monotonic() - began, 1e-4), 1, 4 * stride))
    return jax.device_get(state._replace(memory=state.memory if isinstance(solver, Newton) else None))


def _share_of_the_way(first: float, least: float, tol: float) -> float | None:
    """A solver shrinks the decrement by a roughly steady factor a step, so its way is measured in logarithms."""
    return math.log(first / least) / math.log(first / tol) if 0 < tol < least <= first < math.inf else None


def _why_not_finite(problem: Problem, estimator: Estimator, theta: np.ndarray) -> str:
    model, (x, y, *_) = problem.model, problem.host_rows.data
    params = model.unflatten(jax.numpy.asarray(problem.cast(theta)))
    energies = jax.lax.map(lambda row: model._energy(params, *row), (problem.cast(x), y), batch_size=256)
    if (bad := np.flatnonzero(~np.isfinite(energies))).size:
        return (
            f"The energy is {'NaN' if np.isnan(energies[bad[0]]) else 'infinite'} at the starting parameters for the "
            f"row with states {np.array2string(x[bad[0]], threshold=20)}. Check the energy, or give another init."
        )
    return (
        f"The criterion of {estimator.name!r}, or its gradient, is NaN or infinite at the starting parameters, though "
        "the rows' energies are finite. Check the energy at neighboring states, that the neighborhood lists only "
        "states that exist, and the transfer; or start elsewhere with init."
    )
