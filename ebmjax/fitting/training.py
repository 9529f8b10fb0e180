"""The host's side of a minibatch fit: its learning curve, its callback, and early stopping on validation rows."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from ..engine.loops import HostLoop, Report, device_loop
from ..engine.minimise import Minimum
from ..engine.objective import Objective
from ..engine.status import Status
from ..errors import InputError, plural
from ..estimators import Estimator
from ..inference.meat import RowMeat
from ..inference.sandwich import Sandwich
from ..keywords import Keyword
from ..notes import Note, Remedy
from ..runtime.programs import program
from ..runtime.running_time import running_time
from .checks.diagnosis import Diagnosis
from .checks.fitted_problem import FittedProblem
from .estimate import Estimate
from .networks import is_network
from .options import Options
from .problem import Problem
from .result.history import COLUMNS, best_row
from .scoring import Scorer
from .stochastic import CriterionLoss, Minibatches, MinibatchState

_DEFAULT_STEPS = 10_000
_STRIDE = 50  # the most steps between returns to the host
_EARLY_SCORINGS = (25, 50)  # A small table may be overfitted within the first interval.
_INTERVAL = 100  # steps between the later scorings
_SCORING_SHARE = 0.1  # of the time of an interval's steps
_LEAST_SCORING_TIME = 5e6  # nanoseconds on a CPU, which a small model may take whatever its steps take

# A fit stops once its validation score has made no gain for this many steps, and for this share of all its steps.
_PATIENCE = 500
_PATIENCE_SHARE = 0.2
_LEAST_GAIN = 1e-4  # relative to the score. Averaging alone brings ever smaller gains without end.

_step = jax.jit(Minibatches.step)  # Its one trace serves both the estimate of its time and the loop.
_compiled_loop = program(device_loop)


def is_trained_without_checks(problem: Problem, options: Options) -> bool:
    """Whether a minibatch fit seeks no optimum, and so forms no Hessian: it has validation rows, or is a network's.

    A network is checked like any other model if the user gives `tol` or asks for the covariance.
    """
    if problem.validation is not None:
        return True
    return options.tol is None and not options.covariance and is_network(problem)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainingState:
    """All that a checkpoint keeps of a `Training`.

    Attributes:
        history: a row for each scoring so far, with the `COLUMNS` of `Fit.history`. A score that is not taken is NaN.
        best: the running average that had the best validation score, or the latest without validation rows, [P].
        is_stopped: whether the callback asked to stop. It is static, so a fit that is resumed goes on.
    """

    solver: MinibatchState
    history: np.ndarray
    best: Any
    is_stopped: bool = field(default=False, metadata={"static": True})

    @property
    def steps(self) -> Any:
        return self.solver.steps

    @property
    def running(self) -> bool:
        return bool(self.solver.running) and not self.is_stopped and not _is_out_of_patience(self.history)


def _is_out_of_patience(history: np.ndarray) -> bool:
    """Whether the validation score has gone too long without a gain."""
    if not len(history) or np.isnan(history[0, 2]):
        return False
    steps, _, scores = history.T
    patience = max(_PATIENCE, _PATIENCE_SHARE * steps[-1])
    earlier = scores[steps <= steps[-1] - patience]
    if not earlier.size:
        return False
    earlier_best = np.nanmax(earlier)
    return bool(np.nanmax(scores) <= earlier_best + _LEAST_GAIN * abs(earlier_best))


class Training:
    """Runs a `Minibatches` solver, and at fixed steps scores the running average of its iterates.

    `estimate` is the whole of a fit that seeks no optimum. A fit that does seek one calls `run_window` and checks.

    Args:
        scored_by: the estimator whose criterion gives the scores.
        label: what is being fitted, for the line of progress.
    """

    def __init__(
        self,
        problem: Problem,
        solver: Minibatches,
        start: MinibatchState,
        *,
        scored_by: Estimator,
        options: Options,
        loop: HostLoop,
        label: str,
    ) -> None:
        self.problem = problem
        self.solver = solver
        self.loop = loop
        self.label = label
        self.max_steps = _DEFAULT_STEPS if options.max_steps is None else max(options.max_steps, 1)
        self.state = TrainingState(start, np.zeros((0, len(COLUMNS))), start.average)
        self._callback = options.callback
        self._scorer = None
        # Otherwise the minibatches' own losses give the training score, and nothing more is compiled.
        if problem.validation is not None or not isinstance(solver.loss, CriterionLoss):
            step_time = running_time(_step.trace(solver, start).jaxpr.jaxpr)
            budget = max(_SCORING_SHARE * _INTERVAL * step_time, _LEAST_SCORING_TIME)
            self._scorer = Scorer.within(budget, problem, scored_by)

    @property
    def is_stopped(self) -> bool:
        """Whether the callback or the validation rows have ended the training."""
        return not self.state.running

    def run_window(self, length: int) -> np.ndarray:
        """Take `length` steps, or fewer if the training is stopped, and give the mean of their iterates, [P]."""
        solver = self.state.solver
        first_step = int(solver.steps)
        solver = solver._replace(origin=solver.theta, displacements=self.problem.cast(np.zeros(len(solver.theta))))
        state = replace(self.state, solver=solver)
        self.state = self.loop.drive(self._advance, state, first_step + length, self._report, _STRIDE)
        solver = self.state.solver
        steps = int(solver.steps)
        if not solver.running:
            raise InputError(f"The parameters became NaN or infinite by step {steps}. Lower the learning rate.")
        return np.asarray(solver.origin, float) + np.asarray(solver.displacements, float) / max(steps - first_step, 1)

    def history(self) -> np.ndarray:
        """The scores so far, with those of the last step. No checkpoint holds that one, which a longer run may skip."""
        if _last_scored_step(self.state) < int(self.state.steps):
            self.state = self._scored(self.state)
        return self.state.history

    def estimate(self, estimator: Estimator | None = None, objective: Objective | None = None) -> Estimate:
        """Train to the end, and give the best average with no errors. The arguments are those of `FittedProblem`."""
        if not self.is_stopped:
            self.run_window(self.max_steps - int(self.state.steps))
        history = self.history()
        status, note = self._ending(history)
        problem = self.problem
        zeros = np.zeros(problem.model.size)
        steps = int(self.state.steps)
        minimum = Minimum(
            theta=np.where(problem.free, np.asarray(self.state.best, float), problem.theta),
            value=math.nan,
            gradient=zeros,
            direction=zeros,
            decrement=math.nan,
            status=status,
            runaway=False,
            hessian=None,
            optimizer="optax",
            steps=steps,
            evaluations=steps,
            tol=None,
        )
        fitted = FittedProblem(problem, minimum, estimator, objective)
        diagnosis = Diagnosis(status, problem.free, (note,), seeks_optimum=False)
        return Estimate(minimum, Sandwich(fitted, RowMeat(fitted)), diagnosis, {"_history": history})

    def _advance(self, state: TrainingState, last_step: int) -> TrainingState:
        """Go on to `last_step` or to the next scoring, whichever comes first."""
        if self._scorer is not None and not len(state.history):
            return self._scored(state)  # The start is a candidate too, since training may only make it worse.
        step = int(state.steps)
        next_scoring = next((early for early in _EARLY_SCORINGS if early > step), (step // _INTERVAL + 1) * _INTERVAL)
        solver = _compiled_loop(Partial(_step, self.solver), state.solver, min(last_step, next_scoring))
        state = replace(state, solver=solver)
        return self._scored(state) if solver.running and int(solver.steps) == next_scoring else state

    def _scored(self, state: TrainingState) -> TrainingState:
        """The state with its running average scored, and shown to the callback."""
        solver = state.solver
        step = int(solver.steps)
        if self._scorer is None:
            scores = [-float(solver.loss_sum) / (step - _last_scored_step(state))]
        else:
            scores = self._scorer(solver.average).tolist()
        if step == 0 and not np.isfinite(scores).all():
            rows = "validation" if math.isfinite(scores[0]) else "training"
            raise InputError(
                f"The score of the {rows} rows is NaN or infinite at the starting parameters. Leave out any row whose "
                f"energy is not finite, or start elsewhere with {Keyword('init')}."
            )
        is_by_chains = not isinstance(self.solver.loss, CriterionLoss)
        if step == 0 and is_by_chains and self.problem.validation is not None and scores[1] == 0:
            raise InputError(
                "The energy forbids every change of one site from the validation rows, so their pseudolikelihood is 1 "
                f"whatever the parameters, and cannot tell when to stop. Leave out {Keyword('validation')}, and give "
                f"{Keyword('optimizer')}."
            )
        history = np.vstack([state.history, [step, *scores, math.nan][: len(COLUMNS)]])
        best = solver.average if best_row(history) == len(history) - 1 else state.best

        answer = None
        if self._callback is not None:
            theta = np.where(self.problem.free, np.asarray(solver.average, float), self.problem.theta)
            params = self.problem.model.unflatten(self.problem.with_infinities(theta))
            answer = self._callback(step, params, dict(zip(COLUMNS[1:], scores, strict=False)))
        is_stopped = answer is True or (getattr(answer, "dtype", None) == np.dtype(bool) and bool(answer))
        return TrainingState(solver._replace(loss_sum=self.problem.cast(0)), history, best, is_stopped)

    def _report(self, state: TrainingState) -> Report:
        text = f"{self.label} by minibatches, step {int(state.steps)}"
        if self.problem.validation is not None and len(state.history):
            text += f": validation score {state.history[-1, 2]:.5g}"
        return Report(text)

    def _ending(self, history: np.ndarray) -> tuple[Status, Note]:
        """The status, and the note that explains it."""
        steps = int(self.state.steps)
        best_step, _, best_score = history[best_row(history)]
        estimate = "The estimate is the running average of the iterates"
        if self.problem.validation is not None:
            estimate += f" at step {best_step:,.0f}, whose validation score of {best_score:.5g} was the best"
        estimate += ". It is not an optimum of the criterion, so it has no standard errors."

        if self.state.is_stopped:
            return Status.STOPPED_EARLY, Note(f"Stopped early by the callback, at step {steps:,}. {estimate}")
        if self.problem.validation is None:
            remedy = Remedy("To stop before it overfits, give {}.", Keyword("validation", 0.1))
            finding = f"The network took its {plural(steps, 'step')}, with no check of convergence. {estimate}"
            return Status.MAX_STEPS, Note(finding, remedy)
        if _is_out_of_patience(history):
            finding = f"Stopped early at step {steps:,}, since the validation score had ceased to rise. {estimate}"
            advice = "Training brought no gain on the start, so try another learning rate." if best_step == 0 else ""
            return Status.STOPPED_EARLY, Note(finding, advice)
        finding = f"The steps ran out at {steps:,}, while the validation score might still have risen. {estimate}"
        return Status.MAX_STEPS, Note(finding, Remedy("To train for longer, raise {}.", Keyword("max_steps")))


def _last_scored_step(state: TrainingState) -> int:
    return int(state.history[-1, 0]) if len(state.history) else 0
