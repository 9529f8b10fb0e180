"""Which solvers a smooth fit uses, and when they stop. `choose_plan` is the only code that builds a smooth solver."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..engine.minimise import ANY_ENDING, Plan, Stage
from ..engine.objective import Objective
from ..engine.scale import Scale
from ..engine.sizes import hessian_is_affordable
from ..engine.solvers import NAMED_SOLVERS
from ..engine.solvers.base import SHORT_STEP, Solver
from ..engine.solvers.bfgs import BFGS
from ..engine.solvers.lbfgs import LBFGS
from ..engine.solvers.newton import Newton
from ..engine.solvers.newton_cg import NewtonCG
from ..engine.status import Status
from ..limits import limits
from .options import Options
from .problem import Problem

# Default tolerances, for observations of weight 1. A decrement is about a distance in standard errors.
TIGHT_TOL = 1e-7  # where Newton's method is affordable, so that further digits are cheap
LOOSE_TOL = 1e-2  # for a large model
_HANDOVER_TOL = 1e-3  # where Newton's method takes over from another solver
_REFIT_TOL = 3e-3  # A refit then takes one more Newton step, which leaves a decrement of about the square of this.
_MINIBATCH_TOL = 0.2  # It is multiplied by √P, the typical length of the sampling error in standard errors.

_FIRST_RESTART = 50  # the step at which a nonlinear energy's preconditioner is first recomputed
_GRADIENT_STEPS = 2_000  # the default `max_steps` of a solver that does not form the Hessian
_GRADIENTS_PER_HESSIAN = 8  # Newton's method alone is the fastest while a Hessian costs no more gradients than this.
_GRADIENTS_SAVED = 4  # L-BFGS before Newton-CG saves about this many gradients for each of Newton's steps.
_QUICK_HESSIAN_WORK = 2e9  # the most work of a Hessian that is formed after each window of minibatches
# The longest Newton step, in log-odds, that a converged minibatch fit may have left. Under separation the step stays
# about one log-odds long, so separation is still detected.
MINIBATCH_SETTLED = 0.3


class Task(NamedTuple):
    """What `choose_plan` needs to know about a minimisation.

    Attributes:
        size: the number of parameters.
        total_weight: the sum of the rows' weights. It may be traced, as may `scale`.
        work: gives the work of one gradient and of one factored Hessian, in nanoseconds on a CPU. It needs a JAX
            trace, so it is called only if it decides something.
        free_count: how many parameters are free. Only minibatches need it.
        is_linear: whether the energy is linear in θ. If so, one preconditioner serves every θ.
        has_one_optimum: whether the objective is known to be strictly convex, so that the data cannot be separated.
        has_missing_cells: whether missing cells are summed out.
        has_newton_basis: whether the preconditioner comes from nearly the true Hessian.
        is_traced: whether the plan runs under `device_loop`, where no Python code can recompute the preconditioner
            or diagnose the result.
        is_refit: whether this is one of many small fits that start near their optima, such as a resample's.
        inverse_hessian: for a refit, an approximation of H⁻¹ [P, P], if one is known.
    """

    size: int
    dtype: Any
    total_weight: Any
    scale: Scale
    work: Callable[[], tuple[float, float]] = lambda: (0.0, 0.0)
    free_count: int = 0
    is_linear: bool = True
    has_one_optimum: bool = False
    has_missing_cells: bool = False
    has_newton_basis: bool = False
    is_traced: bool = False
    is_refit: bool = False
    inverse_hessian: Any = None

    @classmethod
    def of(cls, problem: Problem, objective: Objective) -> "Task":
        """The task of minimising one of a problem's objectives from the host."""
        return cls(
            size=problem.model.size,
            dtype=problem.dtype,
            total_weight=problem.table.n,
            scale=problem.scale,
            work=cache(partial(problem.work, objective)),
            free_count=int(np.count_nonzero(problem.free)),
            is_linear=problem.has_linear_model,
            has_one_optimum=problem.has_one_optimum(objective.m),
            has_missing_cells=problem.table.has_missing_cells,
        )

    @property
    def is_affordable(self) -> bool:
        """Whether the Hessian may be formed without being asked for."""
        return hessian_is_affordable(self.size, lambda: self.work()[1])


def default_tol(unit_tol: float, scale: Scale, total_weight: Any, size: int, dtype: Any) -> Any:
    """The default tolerance: `unit_tol` times the root of one observation's weight, or more if float32 needs it."""
    weight = scale.observation_weight
    is_on_device = isinstance(weight, jax.Array) or isinstance(total_weight, jax.Array)
    xp: Any = jnp if is_on_device else np
    tol = unit_tol * xp.sqrt(weight if is_on_device else float(weight))
    if dtype == np.float64:
        return tol
    return xp.maximum(tol, least_float32_tol(total_weight, size))


def least_float32_tol(total_weight: Any, size: int) -> Any:
    """The least tolerance that float32 can reach. Rounding θ alone leaves a decrement of about a tenth of it."""
    return 1e-6 * total_weight**0.5 * math.sqrt(size)


def choose_plan(task: Task, options: Options = Options()) -> Plan:  # noqa: B008 (immutable)
    """The solver that the user named, or else as much of Newton's method as the Hessian's cost allows.

    | The Hessian is | The plan is                                         |
    |----------------|-----------------------------------------------------|
    | cheap          | Newton                                              |
    | affordable     | L-BFGS, finished by Newton                          |
    | costly         | L-BFGS. If traced, it is finished by Newton-CG      |

    Long sums in float32 may round by more than the default tolerance allows for. So by default a solver that can get no
    further has converged, if it is within `LOOSE_TOL`.
    """
    plan = _stages(task, options)
    if task.dtype == np.float64 or options.tol is not None:
        return plan
    enough = LOOSE_TOL * task.scale.observation_weight**0.5
    return tuple(stage._replace(solver=replace(stage.solver, tol_if_stuck=enough)) for stage in plan)


def _stages(task: Task, options: Options) -> Plan:
    if task.is_refit:
        return _refit_plan(task, options)
    if options.stochastic:
        return _minibatch_check(task, options)
    named = NAMED_SOLVERS.get(options.optimizer)
    if (named is None and _is_cheap(task)) or (named is not None and named.forms_hessian):
        return (_newton_stage(named or Newton, task, options),)
    if task.is_traced and not _repays_traced_lbfgs(task):
        return (_newton_stage(Newton if task.is_affordable else NewtonCG, task, options),)

    is_tight = task.is_traced or (task.is_affordable and options.covariance is not False)
    tol = _tol(task, options, TIGHT_TOL if is_tight else LOOSE_TOL)
    wants_hessian = task.is_affordable if options.covariance is None else options.covariance
    if named is None and wants_hessian:
        return _lbfgs_then_newton(task, options, tol)
    stages = _gradient_stages(named or LBFGS, task, options, tol, detects_separation=True)
    if not task.is_traced:
        return stages
    # L-BFGS can take separation for convergence. On the host the table's empty cells show it, and here Newton's step
    # must. After a true convergence, Newton-CG computes that step and takes none.
    first = stages[0]._replace(max_steps=limits().newton_steps) if options.max_steps is None else stages[0]
    return first, _newton_stage(NewtonCG, task, options)


def _tol(task: Task, options: Options, unit_tol: float) -> Any:
    if options.tol is not None:
        return options.tol
    return default_tol(unit_tol, task.scale, task.total_weight, task.size, task.dtype)


def _is_cheap(task: Task) -> bool:
    """Whether Newton's method alone takes less time than L-BFGS and then Newton's would."""
    if not task.is_affordable:
        return False
    gradient_work, hessian_work = task.work()
    if hessian_work <= limits().cheap_hessian_work:
        return True
    # With missing cells, L-BFGS gets a nearly exact basis from the filled table, and needs few gradients.
    return not task.has_missing_cells and hessian_work <= _GRADIENTS_PER_HESSIAN * gradient_work


def _repays_traced_lbfgs(task: Task) -> bool:
    """Whether a traced plan should begin with L-BFGS. That adds a compilation, and keeps one preconditioner."""
    if not task.is_linear:
        return False
    return task.is_affordable or _GRADIENTS_SAVED * task.work()[0] > limits().cheap_hessian_work


def _newton_stage(kind: type[Solver], task: Task, options: Options) -> Stage:
    """A stage of Newton's method or a variant of it. A user's `max_steps` covers the earlier stages too."""
    solver = kind(_tol(task, options, TIGHT_TOL), task.scale)
    if options.max_steps is None:
        return Stage(solver, limits().newton_steps)
    return Stage(solver, options.max_steps, counts_earlier_steps=True)


def _gradient_stages(kind: type[Solver], task: Task, options: Options, tol: Any, detects_separation: bool) -> Plan:
    """The stages of a solver that does not form the Hessian. It detects separation by waiting for a short step."""
    settled = SHORT_STEP if detects_separation and not task.has_one_optimum else math.inf
    solver = kind(tol, task.scale, settled)
    max_steps = _GRADIENT_STEPS if options.max_steps is None else options.max_steps
    # The curvature of a nonlinear energy changes as θ moves. So its solver restarts with a new basis, ever more rarely.
    restarts = []
    restart = _FIRST_RESTART
    while not task.is_linear and restart < max_steps:
        restarts.append(restart)
        restart = 3 * restart + _FIRST_RESTART
    return tuple(Stage(solver, end, True, after=(Status.MAX_STEPS,)) for end in [*restarts, max_steps])


def _lbfgs_then_newton(task: Task, options: Options, tol: Any) -> Plan:
    """L-BFGS comes close, and Newton's method gives the last digits and detects separation."""
    after = set(ANY_ENDING)
    if task.has_newton_basis:  # L-BFGS then converges as fast as Newton's method, which is needed only if it fails.
        first_stages = _gradient_stages(LBFGS, task, options, tol, detects_separation=True)
        after.remove(Status.CONVERGED)
    else:
        xp: Any = jnp if task.is_traced else np
        handover = xp.maximum(tol, _HANDOVER_TOL * xp.sqrt(task.scale.observation_weight))
        first_stages = _gradient_stages(LBFGS, task, options, handover, detects_separation=False)

    # By default Newton's method gets the time of ten affordable Hessians. If that allows only a few steps, it is
    # skipped when L-BFGS runs out of steps, since the optimum is then still far off.
    most_steps = limits().newton_steps
    affordable_steps = int(np.clip(10 * limits().affordable_hessian_work / task.work()[1], 25, most_steps))
    if affordable_steps < most_steps:
        after.remove(Status.MAX_STEPS)
    has_budget = options.max_steps is not None
    max_steps = options.max_steps if has_budget else affordable_steps
    return *first_stages, Stage(Newton(tol, task.scale), max_steps, has_budget, tuple(sorted(after)))


def _refit_plan(task: Task, options: Options) -> Plan:
    """BFGS comes first if H⁻¹ is known. Newton's method comes last, since only a true Hessian shows separation."""
    newton = Stage(Newton(_tol(task, options, _REFIT_TOL), task.scale, settled=1e-2), max_steps=60)
    if task.inverse_hessian is None:
        return (newton,)
    bfgs = BFGS(_HANDOVER_TOL, task.scale, settled=3e-3, inverse_hessian=task.inverse_hessian)
    return Stage(bfgs, max_steps=100), newton


def _minibatch_check(task: Task, options: Options) -> Plan:
    """A plan of no steps, which judges a minibatch optimiser's point by the whole criterion."""
    tol = options.tol or _MINIBATCH_TOL * math.sqrt(task.free_count)
    kind = Newton if task.is_affordable and task.work()[1] <= _QUICK_HESSIAN_WORK else LBFGS
    return (Stage(kind(tol, task.scale, MINIBATCH_SETTLED), max_steps=0),)
