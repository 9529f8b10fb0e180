"""Fits with an `l1` penalty: jointly, or site by site with a rule to join the sites' answers."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from ...data.dependence import numbered
from ...data.table import Table
from ...engine.loops import HostLoop, Report
from ...engine.minimise import Minimum
from ...engine.objective import Objective, evaluate
from ...engine.penalty import GroupNorm
from ...engine.solvers.proximal import Descent, Geometry, descend
from ...engine.status import Status, ran_away
from ...errors import InputError, plural, unknown
from ...estimators import Estimator
from ...estimators.estimator import NAMED
from ...estimators.row_function import Criterion, Terms
from ...fitting.diagnosis import Diagnosis, diagnose
from ...fitting.fitted_problem import FittedProblem
from ...fitting.options import Options
from ...fitting.plan import LOOSE_TOL, TIGHT_TOL, default_tol
from ...fitting.problem import Problem
from ...fitting.procedure import Estimate, Maximise, Procedure, Traits
from ...inference.meat import RowMeat
from ...inference.sandwich import Sandwich
from ...models.untied import Untied
from ...notes import Note, Topic
from ...runtime.devices import on_device
from ..nodewise import Nodewise, averaged, averaging, untie
from ..registry import as_procedure
from ..sml.procedure import SML
from .debiased import NewtonDebiasing
from .regressions import Regressions, batch_size, has_small_regressions

_MAX_STEPS, _STRIDE = 10_000, 200
_LARGE = 2_000  # parameters


class _Way(NamedTuple):
    """The latest of several descents, each from where the last ended, and the steps of all."""

    descent: Any
    steps: int
    runaway: bool

    @property
    def running(self) -> bool:
        return not self.runaway and self.descent.running.any()

    @property
    def decrement(self) -> float:
        return float(np.linalg.norm(self.descent.decrement))


class Sparse:
    """A problem made ready for a proximal solver. If nodewise, `problem` is untied and each site is a block.

    Small regressions take proximal Newton steps, and all else takes proximal gradient steps.

    Small regressions may be given `others`, which are further tables for the same problem. Their parameters and blocks
    follow those of the first table, and `mesh` shares the tables among its devices.
    """

    def __init__(
        self,
        tied: Problem,
        estimator: Estimator | None,
        loop: HostLoop,
        others: Sequence[Table] = (),
        mesh: Mesh | None = None,
    ) -> None:
        self.loop = loop
        self.tied, self.nodewise, self.estimator = tied, estimator is None, estimator or NAMED["pl"]
        self.problem = problem = untie(tied) if self.nodewise else tied
        self.problems = [problem, *(replace(problem, table=table) for table in others)]
        self.regressions = Regressions(self.problems, mesh) if self.nodewise and has_small_regressions(tied) else None
        assert self.regressions or not others
        model, size, tables = problem.model, problem.model.size, len(self.problems)
        block, source = (
            (model.site, model.source) if isinstance(model, Untied) else (np.zeros(size, int), np.arange(size))
        )

        def renumbered(numbers: np.ndarray, count: int) -> np.ndarray:
            return (numbers + count * np.arange(tables)[:, None]).ravel()

        blocks = len(model.sizes) if self.nodewise else 1
        self.blocks = blocks * tables
        self.block = renumbered(block, blocks)
        self.source = renumbered(source, tied.model.size)
        assert problem.l1 is not None
        self.penalised = np.tile(problem.l1 > 0, tables)
        self.group = renumbered(
            numbered(np.where(problem.l1 > 0, model.definition.lasso_groups(), -1 - np.arange(size))), size
        )
        self.group_size = np.bincount(self.group)[self.group]
        self.l1 = self.of_groups(np.tile(problem.l1, tables), np.maximum)
        diagonal = np.concatenate([own.preconditioner.diagonal for own in self.problems])
        self.curvature = self.of_groups(diagonal) / self.group_size

    @cached_property
    def start(self) -> np.ndarray:
        return np.concatenate([problem.start.astype(float) for problem in self.problems])

    @cached_property
    def geometry(self) -> Geometry:
        problem = self.problem
        metric = self.curvature + self.of_groups(2 * problem.ridge, np.maximum)
        metric = problem.cast(np.where(metric > 0, metric, 1))
        shear = problem.preconditioner.shear(problem.free & ~self.penalised)
        return jax.device_put(Geometry(shear, metric, self.block.astype(np.int32), problem.scale.logit_scale))

    @cached_property
    def objective(self) -> Objective:
        return self.criterion(self.estimator)

    def by_block(self, function: Callable[[Problem], float]) -> np.ndarray:
        """A number that depends on the table, for each block."""
        return np.repeat([function(problem) for problem in self.problems], self.blocks // len(self.problems))

    def tolerance(self, tight: bool) -> np.ndarray:
        """The default tolerance of each block."""
        unit_tol = TIGHT_TOL if tight else LOOSE_TOL
        return self.by_block(
            lambda problem: default_tol(unit_tol, problem.scale, problem.table.n, problem.model.size, problem.dtype)
        )

    def criterion(self, estimator: Estimator) -> Objective:
        objective = self.problem.objective(estimator)
        assert isinstance(objective.m, Criterion)
        return replace(objective, m=Terms(objective.m, self.nodewise))

    def reweighted(self, weights: np.ndarray) -> "Sparse":
        """The same problem with other weights for its table's distinct rows. The penalty keeps its scales."""
        other = copy(self)
        rows = self.objective.rows
        other.objective = replace(self.objective, rows=on_device(rows.reweighted(rows.laid_out(weights))))
        other.regressions = self.regressions and self.regressions.reweighted(weights)
        return other

    def of_groups(self, values: np.ndarray, join: np.ufunc = np.add) -> np.ndarray:
        """For each parameter, the sum or the like over its group, of values that are at least 0."""
        if self.group_size.max() == 1:
            return values
        joined = np.zeros(len(values))
        join.at(joined, self.group, values)
        return joined[self.group]

    def norm(self, strength: np.ndarray) -> GroupNorm:
        return GroupNorm(self.problem.cast(strength), None if self.group_size.max() == 1 else self.group)

    def descend(
        self, strength: np.ndarray, theta: np.ndarray, before: Descent | None, running: Any, tol: Any, steps: int
    ) -> Any:
        """Return a `Descent` on the host. Its loss holds for the blocks that ran. Step lengths go on from `before`."""
        state = self.loop.checkpoint.resumed(Descent._make([-1] * len(Descent._fields)))
        if state.steps >= 0 and not (state.running.any() and state.steps < steps):
            return state
        cast = self.problem.cast
        running = np.full(self.blocks, running)
        tol = cast(np.full(self.blocks, tol))
        if self.regressions:
            state = self.regressions.descend(cast(strength), cast(theta), running, tol, steps)
        else:
            length = cast(np.full(self.blocks, 0.5) if before is None else before.length)
            norm = self.norm(strength)
            state = jax.device_get(
                descend(self.objective, norm, self.geometry, cast(theta), length, running, tol, steps)
            )
        self.loop.checkpoint.keep(state)
        return state

    def solve(self, strength: np.ndarray, theta: np.ndarray, options: Options) -> Minimum:
        problem = self.problem
        small = problem.model.size <= _LARGE
        # The metric overstates the curvature of soft directions, so the solver's decrement understates Newton's.
        tol = options.tol or self.tolerance(small) / (1 if small or problem.dtype == np.float32 else 10)
        most = _MAX_STEPS if options.max_steps is None else options.max_steps
        start = self.descend(strength, theta, None, True, tol, 0)

        def judged(descent: Descent, steps: int) -> _Way:
            loss = float(descent.loss.sum())
            way = _Way(descent, steps, bool(ran_away(loss, float(start.loss.sum()), problem.table.n)))
            if not math.isfinite(loss + way.decrement):
                raise InputError("The criterion or its gradient is NaN or infinite. Check the energy, or give init.")
            return way

        def advance(way: _Way, last_step: int) -> _Way:
            descent = self.descend(strength, way.descent.theta, way.descent, True, tol, last_step - way.steps)
            return judged(descent, way.steps + int(descent.steps))

        def report(way: _Way) -> Report:
            return Report(f"lasso, step {way.steps}: decrement {way.decrement:.1e}, to reach {np.min(tol):.0e}")

        # Each descent keeps its own checkpoint.
        way = HostLoop(self.loop.progress).drive(advance, judged(start, int(start.steps)), most, report, _STRIDE)
        theta, steps, runaway, decrement = way.descent.theta, way.steps, way.runaway, way.decrement
        status = Status.UNBOUNDED if runaway else Status.MAX_STEPS if way.running else Status.CONVERGED
        theta = np.where(problem.free, theta.reshape(len(self.problems), -1), problem.theta).ravel()
        zeros = np.zeros(len(theta))
        tol = float(np.min(tol))
        return Minimum(theta, math.nan, zeros, zeros, decrement, status, runaway, None, "proximal", steps, steps, tol)

    def kept(self, theta: np.ndarray, rule: str) -> np.ndarray:
        """For each copy, whether its parameter is in the graph: if all its copies are not zero, or if any is."""
        alive = ~self.penalised | (self.of_groups(abs(theta)) > 0)
        share = np.bincount(self.source, alive) / np.bincount(self.source)
        return (share == 1 if rule == "and" else share > 0)[self.source]

    def joined(self, theta: np.ndarray, rule: str) -> np.ndarray:
        """The tied model's θ."""
        return _mean_of_copies(theta * self.kept(theta, rule), self.source)

    def judged(self, solution: Minimum, strength: np.ndarray, options: Options) -> tuple[Estimate, np.ndarray]:
        """The status, by the Hessian of the parameters that are not zero, and which parameters the outcome has."""
        problem, theta, present = self.problem, solution.theta, np.arange(len(solution.theta))
        moving = problem.free & (~self.penalised | (self.of_groups(abs(theta)) > 0))
        problem, norm = replace(problem, theta=theta, given=np.ones_like(moving), free=moving), self.norm(strength)
        if (
            isinstance(model := problem.model, Untied)
            and problem.model.definition.regressions is not None
            and model.size > _LARGE
        ):
            present = np.flatnonzero(moving | ~self.penalised)  # H and J then span these alone
            arrays = {name: getattr(problem, name)[present] for name in ("theta", "given", "free", "ridge", "l1")}
            smaller = Untied(model.model, model.site[present], model.source[present], model.theta)
            problem = replace(problem, model=smaller, **arrays)
            norm = GroupNorm(norm.strength[present], None if norm.group is None else numbered(norm.group[present]))
        objective = replace(problem.objective(self.estimator), norm=norm)
        value, gradient = jax.device_get(evaluate(objective, problem.cast(problem.theta)))
        solution = solution._replace(
            theta=problem.theta, value=float(value), gradient=gradient.astype(float), direction=gradient.astype(float)
        )
        fitted = FittedProblem(problem, solution, self.estimator, objective)
        diagnosis = Diagnosis(solution.status, problem.free)
        if moving.any():
            diagnosis = diagnose(fitted, fitted.is_affordable if options.covariance is None else options.covariance)
        # This sandwich gives H and J, but ignores the selection. Only a debiased estimate gets standard errors.
        return Estimate(solution, Sandwich(fitted, RowMeat(fitted)), diagnosis._replace(withheld=problem.free)), present


def _mean_of_copies(theta: np.ndarray, source: np.ndarray) -> np.ndarray:
    return np.bincount(source, theta) / np.bincount(source) + 0.0  # the sum turns −0 into 0


@dataclass(frozen=True)
class Penalised(Procedure):
    """An estimator, or `nodewise`, under the problem's `l1`."""

    estimator: Any = "pl"
    _: KW_ONLY
    rule: str = "and"
    refit: Any = False

    def __post_init__(self) -> None:
        if not isinstance(inner := as_procedure(self.estimator), Maximise | Nodewise):
            name = inner.traits.settings["estimator"]
            raise InputError(f"A lasso needs an estimator or nodewise, and {name} is another procedure. Use pl.")
        if self._refitter is not None and not isinstance(self._refitter, Maximise | SML):
            raise InputError(f"refit takes True, an estimator or sml; got {self.refit!r}.")
        if self.rule not in ("and", "or"):
            raise unknown("rule", self.rule, ["and", "or"])

    @property
    def _refitter(self) -> Procedure | None:
        """What refits the chosen graph, if that is not the lasso's own estimator."""
        return as_procedure(self.refit) if isinstance(self.refit, str | Estimator | Procedure) else None

    @property
    def traits(self) -> Traits:
        inner = as_procedure(self.estimator).traits._replace(selects=True, is_one_minimum=False)
        settings = {**inner.settings, "rule": None if inner.estimator else self.rule, "refit": bool(self.refit)}
        if self._refitter is None:
            return inner._replace(settings=settings)
        refit = self._refitter.traits
        settings |= {**refit.settings, "selected_by": inner.settings["estimator"]}
        return inner._replace(settings=settings, is_likelihood=refit.is_likelihood)

    @property
    def _chooses_in_batches(self) -> bool:
        """Whether `_choose` serves several tables at once."""
        return True

    def _prepared(self, problem: Problem) -> Problem:
        return problem

    def _choose(self, sparse: Sparse, options: Options) -> tuple[np.ndarray, np.ndarray, Any]:
        """The strengths, a start, and the path that led to them."""
        return sparse.l1, sparse.start, None

    def _notes(self, problem: Problem) -> list[str]:
        return []

    def _solved(self, sparse: Sparse, options: Options) -> tuple[np.ndarray, Minimum, Any]:
        if options.optimizer is not None:
            raise InputError("A lasso has its own solver, which gives exact zeros. Leave out optimizer.")
        strength, theta, path = self._choose(sparse, options)
        return strength, sparse.solve(strength, theta, options), path

    def _refitted(
        self,
        tied: Problem,
        problem: Problem,
        source: np.ndarray,
        theta: np.ndarray,
        kept: np.ndarray,
        options: Options,
        loop: HostLoop,
    ) -> Estimate | None:
        """The fit of the kept parameters. Another estimator's is of the `tied` problem, and not of sites' copies."""
        if self._refitter is not None:
            kept = np.bincount(source, kept) > 0
            problem, theta = tied, tied.theta
        if not self.refit or not (free := problem.free & kept).any():
            return None
        given = np.ones_like(free) if self._refitter is None else tied.given | ~free
        problem = replace(problem, theta=theta * kept, given=given, free=free, l1=None)
        options = options if self._refitter is None else replace(options, tol=None)  # which was the lasso's
        return (self._refitter or Maximise(self.traits.estimator or NAMED["pl"])).run(problem, options, loop)

    def point_estimates(
        self, problem: Problem, tables: Sequence[Table], options: Options, mesh: Mesh | None = None
    ) -> list[tuple[np.ndarray, Status]]:
        """Find θ̂ and its status for each of the tables, by solving them together."""
        problem = self._prepared(problem)
        points = [(problem.theta, Status.UNBOUNDED)] * len(tables)
        bounded = [t for t, table in enumerate(tables) if not replace(problem, table=table).empty_cells]
        if not bounded:
            return points
        first, *others = (tables[t] for t in bounded)
        sparse = Sparse(replace(problem, table=first), self.traits.estimator, HostLoop(), others, mesh)
        solution = self._solved(sparse, options)[1]
        if solution.status != Status.CONVERGED and others:  # find which of the tables failed
            return [self.point_estimates(problem, [table], options)[0] for table in tables]
        if solution.status != Status.CONVERGED:
            return [(problem.theta, solution.status)]
        thetas = solution.theta.reshape(len(bounded), -1)
        kept = sparse.kept(solution.theta, self.rule).reshape(thetas.shape)
        source = sparse.source[: thetas.shape[1]]
        for t, own, theta, own_kept in zip(bounded, sparse.problems, thetas, kept, strict=True):
            refit = self._refitted(
                replace(problem, table=tables[t]), own, source, theta, own_kept, options, sparse.loop
            )
            found = theta * own_kept if refit is None else refit.minimum.theta
            found = found if refit and self._refitter else _mean_of_copies(found, source)
            points[t] = found, Status.CONVERGED if refit is None else refit.diagnosis.status
        return points

    def batch_size(self, problem: Problem, mesh: Mesh | None) -> int | None:
        takes_batches = self._chooses_in_batches and self.traits.estimator is None and has_small_regressions(problem)
        return batch_size(problem, mesh) if takes_batches else None

    def run(self, problem: Problem, options: Options, loop: HostLoop) -> Estimate:
        sparse = Sparse(self._prepared(problem), self.traits.estimator, loop)
        strength, solution, path = self._solved(sparse, options)
        kept = sparse.kept(solution.theta, self.rule)
        converged = solution.status == Status.CONVERGED
        refit = (
            self._refitted(sparse.tied, sparse.problem, sparse.source, solution.theta, kept, options, loop)
            if converged
            else None
        )
        outcome, present = (refit, slice(None)) if refit else sparse.judged(solution, strength, options)
        if sparse.nodewise and not (refit and self._refitter):
            outcome = averaged(problem, sparse.problem, outcome, averaging(sparse.source, kept)[:, present])
        left_out = np.bincount(sparse.source, kept) == 0
        groups = problem.model.definition.lasso_groups()
        total, chosen = (len(np.unique(groups[sparse.source[sparse.penalised & mask]])) for mask in (True, kept))
        edges = problem.model.definition.places.edges if problem.model.definition.places is not None else np.empty(0)
        noun = "edge" if np.isin(sparse.source[sparse.penalised], edges).all() else "term"
        by = "" if self._refitter is None else f", by {self.traits.settings['estimator']}"
        selection = f"The lasso kept {chosen:,} of {plural(total, noun)}"
        selection += f", by the {self.rule.upper()} rule" if sparse.nodewise else ""
        selection += f", and those were refitted without it{by}." if refit else "."
        if converged and outcome.diagnosis.status not in (Status.MAX_STEPS, Status.STALLED):
            outcome = outcome._replace(debiasing=NewtonDebiasing(sparse.tied, sparse.estimator, outcome.minimum))
            selection += _DEBIASED
        notes = [*self._notes(problem), Note(selection, topic=Topic.LASSO_SELECTION)]
        extras = {"l1": np.bincount(sparse.source, strength) * (refit is None), "left_out": left_out, "path": path}
        if refit and self._refitter:
            extras["estimator"] = self._refitter.traits.estimator
        verdict = outcome.diagnosis._replace(notes=(*notes, *outcome.diagnosis.notes))
        return outcome._replace(diagnosis=verdict, extras=extras)


_DEBIASED = (
    " The errors, p-values and intervals are those of the debiased estimates, which step from this fit over all the "
    "candidates, and so allow for the selection. A term that the rows cannot determine without the lasso gets none."
)
