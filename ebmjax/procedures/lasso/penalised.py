"""The procedure for a fit with an `l1` penalty: solve the lasso, select the terms, and perhaps refit those."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from jax.sharding import Mesh

from ...data.table import Table
from ...engine.loops import HostLoop
from ...engine.minimise import Minimum
from ...engine.status import Status
from ...errors import InputError, plural, unknown
from ...estimators import Estimator
from ...estimators.estimator import NAMED
from ...fitting.options import Options
from ...fitting.problem import Problem
from ...fitting.procedure import Estimate, Maximise, Procedure, Traits
from ...keywords import Keyword, keyword_name
from ...notes import Note, Topic
from ...results.lasso_path import Choice
from ..nodewise import Nodewise, averaged_estimate, averaging_matrix
from ..registry import as_procedure
from ..sml.procedure import SML
from .debiased import NewtonDebiasing
from .problem import LassoProblem, mean_of_copies
from .regressions import has_small_regressions, tables_per_batch
from .solution import active_set_estimate, solve_lasso

_DEBIASED = (
    "The errors, p-values and intervals are those of the debiased estimates, which step from this fit over all the "
    "candidates, and so allow for the selection. A term that the rows cannot determine without the lasso gets none."
)


@dataclass(frozen=True)
class Penalised(Procedure):
    """An estimator, or `nodewise`, under the problem's `l1`. `Lasso` extends it to choose the strength."""

    estimator: Any = "pl"
    _: KW_ONLY
    rule: str = "and"
    refit: Any = False

    def __post_init__(self) -> None:
        inner = as_procedure(self.estimator)
        if not isinstance(inner, Maximise | Nodewise):
            name = inner.traits.settings["estimator"]
            raise InputError(f"A lasso needs an estimator or nodewise, and {name} is another procedure. Use pl.")
        if self._other_refit is not None and not isinstance(self._other_refit, Maximise | SML):
            raise InputError(f"{keyword_name('refit')} takes True, an estimator or sml; got {self.refit!r}.")
        if self.rule not in ("and", "or"):
            raise unknown("rule", self.rule, ["and", "or"])

    @property
    def _other_refit(self) -> Procedure | None:
        """The procedure that refits the selected terms, if that is not the lasso's own estimator."""
        return as_procedure(self.refit) if isinstance(self.refit, str | Estimator | Procedure) else None

    @property
    def traits(self) -> Traits:
        inner = as_procedure(self.estimator).traits._replace(selects=True, is_one_minimum=False)
        settings = {**inner.settings, "rule": None if inner.estimator else self.rule, "refit": bool(self.refit)}
        if self._other_refit is None:
            return inner._replace(settings=settings)
        refit = self._other_refit.traits
        settings |= {**refit.settings, "selected_by": inner.settings["estimator"]}
        return inner._replace(settings=settings, is_likelihood=refit.is_likelihood, refits_by_another=True)

    def run(self, problem: Problem, options: Options, loop: HostLoop) -> Estimate:
        lasso = LassoProblem(self._with_candidates(problem), self.traits.estimator, loop)
        choice, minimum = self._solve(lasso, options)
        selected = lasso.selected(minimum.theta, self.rule)
        has_converged = minimum.status == Status.CONVERGED
        refit = None
        if has_converged:
            refit = self._refit(lasso.tied, lasso.problem, lasso.source, minimum.theta, selected, options, loop)
        if refit is None:
            estimate, covered = active_set_estimate(lasso, minimum, choice.strength, options)
        else:
            estimate = refit
            covered = np.arange(len(selected))
        refitted_by = None if refit is None else self._other_refit
        if lasso.is_nodewise and refitted_by is None:
            averaging = averaging_matrix(lasso.source, selected)[:, covered]
            estimate = averaged_estimate(problem, lasso.problem, estimate, averaging)

        summary = self._selection_in_words(lasso, selected, refit is not None)
        if has_converged and estimate.diagnosis.status not in (Status.MAX_STEPS, Status.STALLED):
            estimate = estimate._replace(debiasing=NewtonDebiasing(lasso.tied, lasso.estimator, estimate.minimum))
            summary = f"{summary} {_DEBIASED}"
        notes = (*self._choice_notes(problem), Note(summary, topic=Topic.LASSO_SELECTION), *estimate.diagnosis.notes)
        extras: dict[str, Any] = {
            "l1": np.bincount(lasso.source, choice.strength) if refit is None else np.zeros(problem.model.size),
            "left_out": np.bincount(lasso.source, selected) == 0,
            "path": choice.path,
        }
        if refitted_by is not None:
            extras["estimator"] = refitted_by.traits.estimator
        return estimate._replace(diagnosis=estimate.diagnosis._replace(notes=notes), extras=extras)

    def batch_size(self, problem: Problem, mesh: Mesh | None) -> int | None:
        """How many tables `point_estimates` solves together, or None if it takes one at a time."""
        if self.traits.estimator is None and has_small_regressions(problem):
            return tables_per_batch(problem, mesh)
        return None

    def point_estimates(
        self, problem: Problem, tables: Sequence[Table], options: Options, mesh: Mesh | None = None
    ) -> list[tuple[np.ndarray, Status]]:
        """θ̂ and its status on each of the tables, which are solved together."""
        problem = self._with_candidates(problem)
        points = [(problem.theta, Status.UNBOUNDED)] * len(tables)
        bounded = [number for number, table in enumerate(tables) if not replace(problem, table=table).empty_cells]
        if not bounded:
            return points
        first, *others = (tables[number] for number in bounded)
        lasso = LassoProblem(replace(problem, table=first), self.traits.estimator, HostLoop(), others, mesh)
        minimum = self._solve(lasso, options)[1]
        if minimum.status != Status.CONVERGED and others:  # solve each table alone, to find those that fail
            return [self.point_estimates(problem, [table], options)[0] for table in tables]
        if minimum.status != Status.CONVERGED:
            points[bounded[0]] = (problem.theta, minimum.status)
            return points
        thetas = minimum.theta.reshape(len(bounded), -1)
        masks = lasso.selected(minimum.theta, self.rule).reshape(thetas.shape)
        source = lasso.source[: thetas.shape[1]]
        for number, solved, theta, selected in zip(bounded, lasso.problems, thetas, masks, strict=True):
            tied = replace(problem, table=tables[number])
            refit = self._refit(tied, solved, source, theta, selected, options, lasso.loop)
            if refit is None:
                points[number] = (mean_of_copies(theta * selected, source), Status.CONVERGED)
            elif self._other_refit is None:
                points[number] = (mean_of_copies(refit.minimum.theta, source), refit.diagnosis.status)
            else:
                points[number] = (refit.minimum.theta, refit.diagnosis.status)
        return points

    def _with_candidates(self, problem: Problem) -> Problem:
        """The problem with an `l1` that is positive for each parameter that may be left out."""
        return problem

    def _choose(self, lasso: LassoProblem, options: Options) -> Choice:
        """The strength of the penalty, which here is the user's."""
        return Choice(lasso.l1, lasso.start)

    def _choice_notes(self, problem: Problem) -> list[str]:
        """Notes on how the strength was chosen."""
        return []

    def _solve(self, lasso: LassoProblem, options: Options) -> tuple[Choice, Minimum]:
        if options.optimizer is not None:
            raise InputError(f"A lasso has its own solver, which gives exact zeros. Leave out {Keyword('optimizer')}.")
        choice = self._choose(lasso, options)
        return choice, solve_lasso(lasso, choice.strength, choice.start, options)

    def _refit(
        self,
        tied: Problem,
        solved: Problem,
        source: np.ndarray,
        theta: np.ndarray,
        selected: np.ndarray,
        options: Options,
        loop: HostLoop,
    ) -> Estimate | None:
        """The fit of the selected parameters without the lasso, or None if none is wanted or none is selected.

        The lasso's own estimator refits the problem that it `solved`, from its estimate θ. For a nodewise fit those
        are the sites' copies. Another procedure refits the `tied` problem, from its usual start.
        """
        if not self.refit:
            return None
        procedure = self._other_refit
        if procedure is None:
            procedure = Maximise(self.traits.estimator or NAMED["pl"])
            free = solved.free & selected
            problem = replace(solved.starting_at(theta * selected), free=free, l1=None)
        else:
            selected = np.bincount(source, selected) > 0
            free = tied.free & selected
            problem = replace(tied, theta=tied.theta * selected, given=tied.given | ~free, free=free, l1=None)
            options = replace(options, tol=None)  # the user's tolerance was meant for the lasso
        return procedure.run(problem, options, loop) if free.any() else None

    def _selection_in_words(self, lasso: LassoProblem, selected: np.ndarray, was_refitted: bool) -> str:
        """A sentence that says how many terms were kept, by which rule, and how they were refitted."""
        model = lasso.tied.model
        groups = model.definition.lasso_groups()
        candidates = lasso.source[lasso.penalised]
        total = len(np.unique(groups[candidates]))
        kept = len(np.unique(groups[lasso.source[lasso.penalised & selected]]))
        places = model.definition.places
        are_edges = places is not None and np.isin(candidates, places.edges).all()
        words = f"The lasso kept {kept:,} of {plural(total, 'edge' if are_edges else 'term')}"
        if lasso.is_nodewise:
            words += f", by the {self.rule.upper()} rule"
        if was_refitted:
            words += ", and those were refitted without it"
        if was_refitted and self._other_refit is not None:
            words += f", by {self.traits.settings['estimator']}"
        return f"{words}."
