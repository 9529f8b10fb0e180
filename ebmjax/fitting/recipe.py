"""All that goes into a fit, so that it can be run again on other rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.table import Table
from ..engine.loops import HostLoop
from ..errors import InputError
from ..inference.survey import sample_notes
from ..notes import Note, Topic
from ..runtime.devices import device_name
from ..runtime.precision import precision
from .fit_errors import FitErrors
from .options import Options
from .parameters import describe
from .problem import Problem
from .procedure import Estimate, Procedure
from .refitting.of_fit import choose_refitter
from .refitting.refitter import Refitter, required_recipe
from .result import Fit


@dataclass(frozen=True)
class Recipe:
    """`settings` say how the table was read. `doubts` are about the estimator."""

    problem: Problem
    method: Procedure
    options: Options
    settings: dict[str, Any]
    doubts: tuple[str, ...]

    def __reduce__(self) -> Any:
        """A copy of a result holds no rows."""
        return type(None), ()

    def on(self, table: Table) -> "Recipe":
        return replace(self, problem=replace(self.problem, table=table))

    def refitter(self, fit: Fit, purpose: str) -> Refitter:
        """What repeats the fit under other counts for its rows. `purpose` names the caller in errors."""
        in_memory = recipe_of(fit, purpose)
        table = in_memory.problem.table
        is_cross_validated = fit.settings.get("select") in ("cv", "cv-1se")
        if is_cross_validated and table.dependence.clusters is None and table.counts.max() > 1:
            return choose_refitter(fit, in_memory.on(table.expanded(purpose)))  # folds need single observations
        return choose_refitter(fit, self)

    def run(self, loop: HostLoop) -> tuple[Fit, list[str]]:
        """The result, and what should be raised as warnings."""
        table = self.problem.table
        steps = self.options.max_steps
        with precision(self.problem.dtype):
            problem, (solution, sandwich, verdict, extras, debiasing) = self._solve(loop)
            notes_on_model = problem.model.definition.notes()
        extras = {"l1": np.zeros(len(problem.free)), "left_out": np.zeros_like(problem.free), "path": None, **extras}
        extras.setdefault("estimator", self.method.traits.estimator)
        size = int(problem.free.sum())  # after a lasso too, whose errors span all the candidates
        errors = FitErrors(sandwich, verdict, debiasing)
        meat = errors.meat
        doubts, remarks = ([], [meat.note]) if meat.description else sample_notes(table, size)
        settings = {
            **self.method.traits.settings,
            "seed": int(problem.seed),
            "optimizer": solution.optimizer,
            "tol": solution.tol,
            "max_steps": None if steps is None else int(steps),
            "dtype": problem.dtype.name,
            "device": device_name(problem.mesh),
            **self.settings,
            **table.dependence.settings(),
            **({"errors": meat.description} if meat.description else {}),
        }
        notes = [
            *table.notes,
            *self._missing_note(),
            *notes_on_model,
            *self.doubts,
            *doubts,
            *remarks,
        ]
        result = Fit(
            model=problem.model,
            theta=solution.theta,
            status=verdict.status.name.lower(),
            notes=(*notes, *_penalty_note(problem), *verdict.notes),
            n=int(table.n) if table.n.is_integer() else table.n,
            coding=table.coding,
            objective=solution.value,
            l2=problem.ridge,
            fixed=~problem.free,
            steps=solution.steps,
            evaluations=solution.evaluations,
            decrement=solution.decrement,
            _settings=settings,
            errors=errors,
            _example_y=None if table.y is None else table.y[0],
            recipe=replace(self, problem=problem),
            **extras,
        )
        return result, [*doubts, *([] if result.converged else [" ".join(verdict.notes)])]

    def _solve(self, loop: HostLoop) -> tuple[Problem, Estimate]:
        """The problem that was solved, and its outcome.

        A derived shortcut must agree with the energy at the start and at the estimate. Otherwise the plain energy is
        fitted from the start.
        """
        problem = self.problem.guarded_at(self.problem.theta)
        outcome = self.method.run(problem, self.options, loop)
        guarded = problem.guarded_at(outcome.minimum.theta)
        if guarded is problem:
            return problem, outcome
        return guarded, self.method.run(guarded, self.options, loop)

    def _missing_note(self) -> list[str]:
        if not self.problem.table.has_gaps:
            return []
        return [_AT_RANDOM if self.method.traits.is_likelihood else _COMPLETELY_AT_RANDOM]


def recipe_of(fit: Any, purpose: str) -> Recipe:
    if not isinstance(fit, Fit):
        raise InputError(f"{purpose} takes the result of fit, not a {type(fit).__name__}.")
    recipe = required_recipe(fit, purpose)
    if recipe.problem.table.is_one_row:
        raise InputError(f"{purpose} needs several rows, and this fit has one. Draw rows from the fit with sample.")
    fit.model.definition.check_callbacks()
    return replace(recipe, problem=recipe.problem.in_memory(purpose))


def _penalty_note(problem: Problem) -> list[str]:
    ridge = problem.ridge
    changes = np.flatnonzero(ridge[1:] != ridge[:-1])  # which are few, and sorting millions of strengths is slow
    strengths = np.setdiff1d(np.append(ridge[changes], ridge[-1]), [0])
    if not strengths.size:
        return []
    if len(strengths) > 4:
        what = f"l2 from {strengths[0]:g} to {strengths[-1]:g} on {describe(problem.model, problem.ridge > 0)}"
    else:
        what = "; ".join(f"l2 = {s:g} on {describe(problem.model, problem.ridge == s)}" for s in strengths)
    two_prior_deviations = 2 / np.sqrt(2 * strengths[-1])
    finding = (
        f"Penalised: {what}. The errors take it as a normal prior. Where the data are few, intervals may lie "
        f"too near 0 for a true value beyond ±{two_prior_deviations:.2g}."
    )
    return [Note(finding, "Lower l2 if you expect such values.", topic=Topic.RIDGE)]


_AT_RANDOM = (
    "Maximum likelihood stays consistent if whether a cell is missing depends only on observed values (missing at "
    "random), so long as few rows are dropped."
)
_COMPLETELY_AT_RANDOM = (
    "This estimator needs the cells to be missing completely at random. If that depends on the observed answers, only "
    "maximum likelihood (ml or sml) stays consistent."
)
