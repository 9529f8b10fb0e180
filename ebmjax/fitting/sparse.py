"""Fits with an `l1` penalty: jointly, or site by site with a rule to join the sites' answers."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import jax
import numpy as np

from ..data.dependence import numbered
from ..engine.objective import Objective
from ..engine.penalty import GroupNorm
from ..engine.progress import Progress
from ..engine.proximal import Descent, Geometry, descend
from ..engine.solvers import Status, ran_away
from ..errors import InputError, Topic, plural, unknown
from ..estimators import Estimator
from ..estimators.estimator import NAMED
from ..estimators.row_function import Criterion, Terms
from .diagnosis import Verdict
from .estimation import Outcome, Plain, Procedure, estimate
from .methods import as_procedure
from .nodewise import Nodewise, Untied, averaged, averaging, untie
from .problem import Problem
from .solving import Endpoint, Options, default_tol, starting_point
from .uncertainty import Sandwich

_MAX_STEPS, _STRIDE = 10_000, 200
_LARGE = 2_000  # parameters

_evaluate = jax.jit(Objective.value_and_gradient)


class Sparse:
    """A problem made ready for the proximal solver. If nodewise, `problem` is untied and each site is a block."""

    def __init__(self, tied: Problem, estimator: Estimator | None, progress: Progress) -> None:
        self.progress = progress
        self.tied, self.nodewise, self.estimator = tied, estimator is None, estimator or NAMED["pl"]
        self.problem = problem = untie(tied) if self.nodewise else tied
        model, size = problem.model, problem.model.size
        self.block: np.ndarray
        self.source: np.ndarray
        self.block, self.source = (
            (model.site, model.source) if isinstance(model, Untied) else (np.zeros(size, int), np.arange(size))
        )
        self.blocks = len(model.sizes) if self.nodewise else 1
        assert problem.l1 is not None
        self.penalised = problem.l1 > 0
        self.group = numbered(np.where(self.penalised, model._groups(), -1 - np.arange(size)))
        self.group_size = np.bincount(self.group)[self.group]
        self.l1 = self.of_groups(problem.l1, np.maximum)
        conditioning = problem.conditioning
        self.curvature = self.of_groups(conditioning.diagonal) / self.group_size
        metric = self.curvature + self.of_groups(2 * problem.ridge, np.maximum)
        shear = conditioning.shear(problem.free & ~self.penalised)
        self.geometry = jax.device_put(
            Geometry(
                shear, problem.cast(np.where(metric > 0, metric, 1)), self.block.astype(np.int32), problem.scale.unit
            )
        )
        self.objective = self.criterion(self.estimator)

    def criterion(self, estimator: Estimator) -> Objective:
        objective = self.problem.objective(estimator)
        assert isinstance(objective.m, Criterion)
        return replace(objective, m=Terms(objective.m, self.nodewise))

    def of_groups(self, values: np.ndarray, join: np.ufunc = np.add) -> np.ndarray:
        """For each parameter, the sum or the like over its group, of values that are at least 0."""
        joined = np.zeros(len(values))
        join.at(joined, self.group, values)
        return joined[self.group]

    def norm(self, strength: np.ndarray) -> GroupNorm:
        return GroupNorm(self.problem.cast(strength), None if self.group_size.max() == 1 else self.group)

    def descend(
        self,
        objective: Objective,
        strength: np.ndarray,
        theta: np.ndarray,
        before: Descent | None,
        running: Any,
        tol: Any,
        steps: int,
    ) -> Any:
        """A `Descent` on the host. The step lengths carry on from `before`."""
        cast, ones = self.problem.cast, np.ones(self.blocks)
        start = (cast(theta), cast(ones / 2 if before is None else before.length), running * ones > 0)
        state = self.progress.resumed(Descent._make([-1] * len(Descent._fields)))
        if state.steps < 0 or (state.running.any() and state.steps < steps):
            state = descend(objective, self.norm(strength), self.geometry, *start, cast(tol * ones), steps)
            self.progress.keep(state := jax.device_get(state))
        return state

    def solve(self, strength: np.ndarray, theta: np.ndarray, options: Options, progress: Progress) -> Endpoint:
        problem, state, steps, first = self.problem, None, 0, 0.0
        small = problem.model.size <= _LARGE
        # The metric overstates the curvature of soft directions, so the solver's decrement understates Newton's.
        tol = options.tol or default_tol(problem, small) / (1 if small or problem.dtype == np.float32 else 10)
        most = _MAX_STEPS if options.max_steps is None else options.max_steps
        while True:
            stride = 0 if state is None else min(_STRIDE, most - steps)
            state = self.descend(self.objective, strength, theta, state, True, tol, stride)
            theta, steps, loss = state.theta, steps + int(state.steps), float(state.loss.sum())
            first, decrement = first if stride else loss, float(np.linalg.norm(state.decrement))
            if not math.isfinite(loss + decrement):
                raise InputError("The criterion or its gradient is NaN or infinite. Check the energy, or give init.")
            runaway = bool(ran_away(loss, first, problem.table.n))
            if runaway or not state.running.any() or steps >= most:
                break
            progress.update(f"lasso, step {steps}: decrement {decrement:.1e}, to reach {tol:.0e}")
        status = Status.UNBOUNDED if runaway else Status.MAX_STEPS if state.running.any() else Status.CONVERGED
        theta, zeros = np.where(problem.free, theta, problem.theta), np.zeros(len(theta))
        return Endpoint(theta, math.nan, zeros, zeros, decrement, status, runaway, None, "proximal", steps, steps, tol)

    def kept(self, theta: np.ndarray, rule: str) -> np.ndarray:
        """For each copy, whether its parameter is in the graph: if all its copies are not zero, or if any is."""
        alive = ~self.penalised | (self.of_groups(abs(theta)) > 0)
        share = np.bincount(self.source, alive) / np.bincount(self.source)
        return (share == 1 if rule == "and" else share > 0)[self.source]

    def joined(self, theta: np.ndarray, rule: str) -> np.ndarray:
        """The tied model's θ."""
        return np.bincount(self.source, theta * self.kept(theta, rule)) / np.bincount(self.source) + 0.0

    def judged(self, solution: Endpoint, strength: np.ndarray, options: Options) -> tuple[Outcome, np.ndarray]:
        """With the sandwich of the parameters that are not zero, and which of the problem's the outcome has."""
        problem, theta, present = self.problem, solution.theta, np.arange(len(solution.theta))
        moving = problem.free & (~self.penalised | (self.of_groups(abs(theta)) > 0))
        problem, norm = replace(problem, theta=theta, given=np.ones_like(moving), free=moving), self.norm(strength)
        if isinstance(model := problem.model, Untied) and model._regression and model.size > _LARGE:
            present = np.flatnonzero(moving | ~self.penalised)  # H and J then span these alone
            arrays = {name: getattr(problem, name)[present] for name in ("theta", "given", "free", "ridge", "l1")}
            problem = replace(problem, model=Untied(model.model, model.site[present], model.source[present]), **arrays)
            norm = GroupNorm(norm.strength[present], None if norm.group is None else numbered(norm.group[present]))
        objective = replace(problem.objective(self.estimator), norm=norm)
        value, gradient = jax.device_get(_evaluate(objective, problem.cast(problem.theta)))
        solution = solution._replace(
            theta=problem.theta, value=float(value), gradient=gradient.astype(float), direction=gradient.astype(float)
        )
        count = self.estimator.neighborhood.count(problem.model.sizes)
        sandwich = Sandwich(problem, objective, solution, count, self.estimator._is_named)
        if not moving.any():
            return Outcome(solution, sandwich, sandwich.accept(Verdict(solution.status, problem.free, ()))), present
        verdict = sandwich.judge(sandwich.ready if options.covariance is None else options.covariance)
        return Outcome(solution, sandwich, verdict), present


@dataclass(frozen=True)
class Penalised(Procedure):
    """An estimator, or `nodewise`, under the problem's `l1`."""

    estimator: Any = "pl"
    _: KW_ONLY
    rule: str = "and"
    refit: bool = False

    def __post_init__(self) -> None:
        if not isinstance(inner := as_procedure(self.estimator), Plain | Nodewise):
            name = inner._settings()["estimator"]
            raise InputError(f"A lasso needs an estimator or nodewise, and {name} is another procedure. Use pl.")
        if self.rule not in ("and", "or"):
            raise unknown("rule", self.rule, ["and", "or"])

    @property
    def _estimator(self) -> Estimator | None:
        return as_procedure(self.estimator)._estimator

    def _settings(self) -> dict[str, Any]:
        own = {"rule": None if self._estimator else self.rule, "refit": bool(self.refit)}
        return {**as_procedure(self.estimator)._settings(), **own}

    def _prepared(self, problem: Problem) -> Problem:
        return problem

    def _choose(self, sparse: Sparse, options: Options, progress: Progress) -> tuple[np.ndarray, np.ndarray, Any]:
        """The strengths, a start, and the path that led to them."""
        return sparse.l1, starting_point(sparse.problem), None

    def _notes(self, problem: Problem) -> list[str]:
        return []

    def _solved(
        self, problem: Problem, options: Options, progress: Progress
    ) -> tuple[Sparse, np.ndarray, Endpoint, Any]:
        if options.optimizer is not None:
            raise InputError("A lasso has its own solver, which gives exact zeros. Leave out optimizer.")
        sparse = Sparse(self._prepared(problem), self._estimator, progress)
        strength, theta, path = self._choose(sparse, options, progress)
        return sparse, strength, sparse.solve(strength, theta, options, progress), path

    def _refitted(self, sparse: Sparse, theta: np.ndarray, options: Options, progress: Progress) -> Outcome | None:
        kept = sparse.kept(theta, self.rule)
        if not self.refit or not (free := sparse.problem.free & kept).any():
            return None
        problem = replace(sparse.problem, theta=theta * kept, given=np.ones_like(free), free=free, l1=None)
        return estimate(problem, sparse.estimator, options, progress)

    def _point(self, problem: Problem, options: Options) -> tuple[np.ndarray, Status]:
        sparse, _, solution, _ = self._solved(problem, options, Progress(False))
        if (status := Status.UNBOUNDED if sparse.tied.empty_cells else solution.status) != Status.CONVERGED:
            return problem.theta, status
        if (refit := self._refitted(sparse, solution.theta, options, Progress(False))) is not None:
            return sparse.joined(refit.solution.theta, "or"), refit.verdict.status
        return sparse.joined(solution.theta, self.rule), solution.status

    def _run(self, problem: Problem, options: Options, progress: Progress) -> Outcome:
        sparse, strength, solution, path = self._solved(problem, options, progress)
        kept = sparse.kept(solution.theta, self.rule)
        refit = (
            self._refitted(sparse, solution.theta, options, progress) if solution.status == Status.CONVERGED else None
        )
        outcome, present = (refit, slice(None)) if refit else sparse.judged(solution, strength, options)
        if sparse.nodewise:
            outcome = averaged(problem, outcome, averaging(sparse.source, kept)[:, present])
        left_out = np.bincount(sparse.source, kept) == 0
        groups = problem.model._groups()
        total, chosen = (len(np.unique(groups[sparse.source[sparse.penalised & mask]])) for mask in (True, kept))
        edges = getattr(problem.model, "_edge_parameters", [])
        noun = "edge" if np.isin(sparse.source[sparse.penalised], edges).all() else "term"
        notes = [
            *self._notes(problem),
            f"{Topic.SELECTED} {chosen:,} of {plural(total, noun)}"
            + (f", by the {self.rule.upper()} rule" if sparse.nodewise else "")
            + (_REFITTED if refit else _SHRUNKEN),
        ]
        extras = {"l1": np.bincount(sparse.source, strength) * (refit is None), "left_out": left_out, "path": path}
        verdict = outcome.verdict._replace(notes=(*notes, *outcome.verdict.notes))
        return outcome._replace(verdict=verdict, extras=extras)


_SELECTION = "The errors and p-values take that choice as given, and do not account for the selection"
_REFITTED = f", and those were refitted without it. {_SELECTION}; a bootstrap repeats it."
_SHRUNKEN = f". {_SELECTION} or for the shrinkage; a bootstrap repeats the selection."
