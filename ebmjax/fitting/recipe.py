"""All that goes into a fit, so that it can be run again on other rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.table import Table
from ..engine.loops import HostLoop
from ..engine.minimise import Minimum
from ..engine.status import Status
from ..errors import InputError
from ..inference.known import Withheld
from ..inference.survey import sample_notes
from ..keywords import Keyword
from ..notes import Note, Remedy, Topic
from ..runtime.devices import Processes, device_name
from ..runtime.precision import precision
from .checks.not_finite import refuse_faulty_energy
from .estimate import Estimate
from .networks import has_hidden_layer
from .options import Options
from .parameters import describe
from .problem import Problem
from .procedure import Maximise, Procedure
from .refitting.of_fit import choose_refitter
from .refitting.refitter import Refitter, required_recipe
from .result.fit import Fit
from .result.fit_errors import FitErrors

_MOST_LISTED_STRENGTHS = 4  # A note gives only the range of more values of l2 than this.


@dataclass(frozen=True)
class Recipe:
    """A problem, with the procedure and the options by which it is fitted.

    Attributes:
        procedure: the way to fit, such as maximising one criterion.
        settings: how the table was read, as the result records it.
        estimator_warnings: what is known against the estimator for this model, such as that it is inconsistent.
    """

    problem: Problem
    procedure: Procedure
    options: Options
    settings: dict[str, Any]
    estimator_warnings: tuple[str, ...]

    def __reduce__(self) -> Any:
        """A recipe is pickled and copied as None, so that a copy of a result holds no rows."""
        return type(None), ()

    def on(self, table: Table) -> "Recipe":
        """This recipe, with another table in place of its own."""
        return replace(self, problem=replace(self.problem, table=table))

    def refitter(self, fit: Fit, purpose: str) -> Refitter:
        """The object that repeats the fit with other counts for its rows. `purpose` names the caller in errors."""
        in_memory = recipe_of(fit, purpose)
        table = in_memory.problem.table
        if self.procedure.traits.cross_validates and table.dependence.clusters is None and table.counts.max() > 1:
            return choose_refitter(fit, in_memory.on(table.expanded(purpose)))  # folds need single observations
        return choose_refitter(fit, self)

    def run(self, loop: HostLoop) -> tuple[Fit, list[str]]:
        """Run the procedure. Gives the result, and the messages that `fit` raises as warnings."""
        try:
            with precision(self.problem.dtype):
                # A faster form derived from the energy must agree with it at the start and at the estimate. If it
                # fails at the estimate, the plain energy is fitted from the start.
                problem = self.problem.guarded_at(self.problem.theta)
                estimate = self.procedure.run(problem, self.options, loop)
                guarded = problem.guarded_at(estimate.minimum.theta)
                if guarded is not problem:
                    estimate = self.procedure.run(guarded, self.options, loop)
        except (InputError, np.linalg.LinAlgError):
            # Searching the energy for a NaN takes a compilation, so it waits until a fit has failed.
            refuse_faulty_energy(self.problem, self.procedure.traits.estimator)
            raise
        if estimate.diagnosis.status == Status.STALLED:
            refuse_faulty_energy(self.problem, self.procedure.traits.estimator)
        options = replace(self.options, callback=None)  # Refits are not shown to the user's callback.
        return replace(self, problem=guarded, options=options)._result(estimate, loop.checkpoint.was_resumed)

    def _result(self, estimate: Estimate, was_resumed: bool) -> tuple[Fit, list[str]]:
        """The estimate as a `Fit` with all its notes, and the messages to raise as warnings."""
        problem = self.problem
        table = problem.table
        minimum = estimate.minimum
        errors = FitErrors(estimate.covariance, estimate.diagnosis, estimate.debiasing)
        seeks_optimum = estimate.diagnosis.seeks_optimum
        if Processes.of(problem.mesh).size > 1 and errors.ready:
            errors.arrays()  # Every process must take part, so the covariance cannot wait until one of them reads it.

        warnings: list[str] = []
        notes_on_errors = [errors.meat.note] if seeks_optimum else []
        if seeks_optimum and not errors.meat.description:
            # After a lasso too this counts every free parameter, since the errors span all the candidates.
            warnings, notes_on_errors = sample_notes(table, int(np.count_nonzero(problem.free)))
        with precision(problem.dtype):
            notes_on_model = problem.model.definition.notes()
            if not (problem.tabulation.is_in_use or problem.sums_whole_rows):
                notes_on_model += problem.model.definition.notes_on_speed()
        notes_on_status, is_failure = self._notes_on_status(estimate)
        notes = [
            *table.notes,
            *self._missing_note(),
            *notes_on_model,
            *self.estimator_warnings,
            *warnings,
            *notes_on_errors,
            *_penalty_note(problem, has_errors=seeks_optimum),
            *notes_on_status,
        ]
        if was_resumed:
            notes.append("Resumed from a checkpoint.")

        extras: dict[str, Any] = {
            "estimator": self.procedure.traits.estimator,
            "l1": np.zeros(len(problem.free)),
            "left_out": np.zeros(len(problem.free), bool),
            "path": None,
            **estimate.extras,
        }
        result = Fit(
            model=problem.model,
            theta=problem.with_infinities(minimum.theta),
            status=estimate.diagnosis.status.name.lower(),
            notes=tuple(notes),
            n=int(table.n) if table.n.is_integer() else table.n,
            coding=table.coding,
            objective=minimum.value,
            _l2=problem.l2,
            fixed=~problem.free,
            steps=minimum.steps,
            evaluations=minimum.evaluations,
            decrement=minimum.decrement,
            _settings=self._recorded_settings(minimum, errors),
            errors=errors if seeks_optimum else Withheld(problem.free),
            _example_y=None if table.y is None else table.y[0],
            recipe=self,
            **extras,
        )
        if is_failure:
            warnings.append(" ".join(notes_on_status))
        return result, warnings

    def _notes_on_status(self, estimate: Estimate) -> tuple[tuple[str, ...], bool]:
        """The notes that explain the status, and whether the fit failed to do what was asked of it.

        A neural network is singular at any maximum. That is no failure, unless the user asked for its errors.
        """
        diagnosis = estimate.diagnosis
        options = self.options
        is_failure = diagnosis.seeks_optimum and diagnosis.status != Status.CONVERGED
        if not is_failure or not isinstance(self.procedure, Maximise) or options.tol is not None or options.covariance:
            return diagnosis.notes, is_failure
        with precision(self.problem.dtype):
            if self.problem.table.is_one_row or not has_hidden_layer(self.problem):
                return diagnosis.notes, True
        advice = Remedy(_STOP_EARLY, Keyword("validation", 0.1))
        if diagnosis.status == Status.SINGULAR and estimate.minimum.steps > 0:  # With no step, the start was a saddle.
            return (Note(_UNIDENTIFIED_WEIGHTS, advice),), False
        return (*diagnosis.notes, Note("The energy is a neural network.", advice)), True

    def _recorded_settings(self, minimum: Minimum, errors: FitErrors) -> dict[str, Any]:
        """How the fit was made, as `Fit.settings` reports it."""
        problem = self.problem
        max_steps = self.options.max_steps
        settings = {
            **self.procedure.traits.settings,
            "seed": int(problem.seed),
            "optimizer": minimum.optimizer,
            "tol": minimum.tol,
            "max_steps": None if max_steps is None else int(max_steps),
            "dtype": problem.dtype.name,
            "device": device_name(problem.mesh),
            **self.settings,
            **problem.table.dependence.settings(),
        }
        if errors.meat.description:
            settings["errors"] = errors.meat.description
        return settings

    def _missing_note(self) -> list[str]:
        """The note on what the estimate assumes about missing cells, if any are summed out."""
        if not self.problem.table.has_missing_cells:
            return []
        return [_AT_RANDOM if self.procedure.traits.is_likelihood else _COMPLETELY_AT_RANDOM]


def recipe_of(fit: Any, purpose: str) -> Recipe:
    """The recipe of a `Fit` that can be refitted, with its rows on one device. `purpose` names the caller in errors."""
    if not isinstance(fit, Fit):
        raise InputError(f"{purpose} takes the result of fit, not a {type(fit).__name__}.")
    recipe = required_recipe(fit, purpose)
    if recipe.problem.table.is_one_row:
        raise InputError(f"{purpose} needs several rows, and this fit has one. Draw rows from the fit with sample.")
    fit.model.definition.check_callbacks()
    return replace(recipe, problem=recipe.problem.in_memory(purpose))


def _penalty_note(problem: Problem, has_errors: bool) -> list[str]:
    """The note that says which parameters have a ridge penalty, if any do."""
    strengths = np.setdiff1d(problem.l2.values, [0])
    if not strengths.size:
        return []
    if len(strengths) > _MOST_LISTED_STRENGTHS:
        what = f"l2 from {strengths[0]:g} to {strengths[-1]:g} on {describe(problem.model, ~problem.l2.equals(0))}"
    else:
        what = "; ".join(f"l2 = {l2:g} on {describe(problem.model, problem.l2.equals(l2))}" for l2 in strengths)
    if not has_errors:
        return [Note(f"Penalised: {what}.", topic=Topic.RIDGE)]
    two_prior_deviations = 2 / np.sqrt(2 * strengths[-1])
    finding = (
        f"Penalised: {what}. The errors take it as a normal prior. Where the data are few, intervals may lie "
        f"too near 0 for a true value beyond ±{two_prior_deviations:.2g}."
    )
    return [Note(finding, Remedy("Lower {} if you expect such values.", Keyword("l2")), topic=Topic.RIDGE)]


_UNIDENTIFIED_WEIGHTS = (
    "As for any neural network, other weights fit these rows equally well, so those concerned have no standard errors."
)
_STOP_EARLY = "To stop before it overfits, give an optimizer such as optax.adam(0.01), and {}."
_AT_RANDOM = (
    "Maximum likelihood stays consistent if whether a cell is missing depends only on observed values (missing at "
    "random), so long as few rows are dropped."
)
_COMPLETELY_AT_RANDOM = (
    "This estimator needs the cells to be missing completely at random. If that depends on the observed answers, only "
    "maximum likelihood (ml or sml) stays consistent."
)
