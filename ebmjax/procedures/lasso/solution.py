"""The lasso's solution at given strengths, and the diagnosis of that solution by its non-zero parameters."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ...data.dependence import numbered
from ...engine.loops import HostLoop, Report
from ...engine.minimise import Minimum
from ...engine.objective import evaluate
from ...engine.penalty import GroupNorm
from ...engine.status import Status, ran_away
from ...errors import InputError
from ...fitting.checks.diagnosis import Diagnosis, diagnose
from ...fitting.checks.fitted_problem import FittedProblem
from ...fitting.options import Options
from ...fitting.problem import Problem
from ...fitting.procedure import Estimate
from ...inference.meat import RowMeat
from ...inference.sandwich import Sandwich
from ...keywords import Keyword
from ...models.untied import Untied
from .problem import LassoProblem

_MAX_STEPS = 10_000
_STRIDE = 200  # steps between returns to the host
_LARGE_MODEL = 2_000  # parameters


class _Progress(NamedTuple):
    """The latest of several descents, each from where the one before it ended, and the `steps` of them all."""

    descent: Any
    steps: int
    runaway: bool

    @property
    def running(self) -> bool:
        return not self.runaway and self.descent.running.any()

    @property
    def decrement(self) -> float:
        return float(np.linalg.norm(self.descent.decrement))

    @property
    def status(self) -> Status:
        if self.runaway:
            return Status.UNBOUNDED
        return Status.MAX_STEPS if self.running else Status.CONVERGED


def solve_lasso(lasso: LassoProblem, strength: np.ndarray, start: np.ndarray, options: Options) -> Minimum:
    """Minimise the penalised objective at these strengths [P]. The result holds no value or gradient."""
    problem = lasso.problem
    tol = options.tol or _final_tolerance(lasso)
    least_tol = float(np.min(tol))
    max_steps = _MAX_STEPS if options.max_steps is None else options.max_steps
    first = lasso.descend(strength, start, tol, 0)

    def checked(descent: Any, steps: int) -> _Progress:
        loss = float(descent.loss.sum())
        progress = _Progress(descent, steps, bool(ran_away(loss, float(first.loss.sum()), problem.table.n)))
        if not math.isfinite(loss + progress.decrement):
            raise InputError(
                f"The criterion or its gradient is NaN or infinite. Check the energy, or give {Keyword('init')}."
            )
        return progress

    def advance(progress: _Progress, last_step: int) -> _Progress:
        previous = progress.descent
        descent = lasso.descend(strength, previous.theta, tol, last_step - progress.steps, previous=previous)
        return checked(descent, progress.steps + int(descent.steps))

    def report(progress: _Progress) -> Report:
        return Report(f"lasso, step {progress.steps}: decrement {progress.decrement:.1e}, to reach {least_tol:.0e}")

    # This loop has no checkpoint, since each descent is recorded by itself.
    end = HostLoop(lasso.loop.progress).drive(advance, checked(first, int(first.steps)), max_steps, report, _STRIDE)
    theta = np.where(problem.free, end.descent.theta.reshape(len(lasso.problems), -1), problem.theta).ravel()
    zeros = np.zeros(len(theta))
    return Minimum(
        theta=theta,
        value=math.nan,
        gradient=zeros,
        direction=zeros,
        decrement=end.decrement,
        status=end.status,
        runaway=end.runaway,
        hessian=None,
        optimizer="proximal",
        steps=end.steps,
        evaluations=end.steps,
        tol=least_tol,
    )


def _final_tolerance(lasso: LassoProblem) -> np.ndarray:
    """The default tolerance of each block, for the fit that is reported."""
    if lasso.problem.model.size <= _LARGE_MODEL:
        return lasso.tolerance(tight=True)
    # The metric overstates the curvature of soft directions, so the solver's decrement understates Newton's.
    return lasso.tolerance(tight=False) / (1 if lasso.problem.dtype == np.float32 else 10)


def active_set_estimate(
    lasso: LassoProblem, minimum: Minimum, strength: np.ndarray, options: Options
) -> tuple[Estimate, np.ndarray]:
    """Diagnose the solution as a smooth fit of its active set, the parameters that are non-zero or unpenalised.

    Returns:
        The estimate, and the indices of the parameters that it covers. A large nodewise fit's zeros are left out, so
        that its H and J are small.
    """
    is_present = ~lasso.penalised | lasso.in_nonzero_group(minimum.theta)
    active = lasso.problem.free & is_present
    problem = replace(lasso.problem.starting_at(minimum.theta), free=active)
    norm = lasso.norm(strength)
    covered = np.arange(problem.model.size)
    if lasso.is_nodewise and problem.model.definition.regressions is not None and problem.model.size > _LARGE_MODEL:
        covered = np.flatnonzero(active | ~lasso.penalised)
        problem = _with_only_copies(problem, covered)
        norm = GroupNorm(norm.strength[covered], None if norm.group is None else numbered(norm.group[covered]))
    objective = replace(problem.objective(lasso.estimator), norm=norm)
    value, gradient = jax.device_get(evaluate(objective, problem.cast(problem.theta)))
    gradient = gradient.astype(float)
    minimum = minimum._replace(theta=problem.theta, value=float(value), gradient=gradient, direction=gradient)
    fitted = FittedProblem(problem, minimum, lasso.estimator, objective)
    diagnosis = Diagnosis(minimum.status, problem.free)
    if active.any():
        diagnosis = diagnose(fitted, fitted.is_affordable if options.covariance is None else options.covariance)
    # This sandwich gives H and J, but ignores the selection. Only a debiased estimate gets standard errors.
    return Estimate(minimum, Sandwich(fitted, RowMeat(fitted)), diagnosis._replace(withheld=problem.free)), covered


def _with_only_copies(untied: Problem, copies: np.ndarray) -> Problem:
    """The problem of an untied model that has only the copies with these indices. The others are zero."""
    model = untied.model
    assert isinstance(model, Untied)
    arrays = {name: getattr(untied, name)[copies] for name in ("theta", "given", "free", "ridge", "l1")}
    return replace(untied, model=Untied(model.model, model.site[copies], model.source[copies], model.theta), **arrays)
