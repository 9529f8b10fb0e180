"""`Lasso`: the procedure that chooses the strength of an `l1` penalty, by EBIC or cross-validation."""

import math
from dataclasses import dataclass, replace

import numpy as np
from jax.sharding import Mesh

from ...errors import InputError, unknown
from ...fitting.options import Options
from ...fitting.parameters import penalty
from ...fitting.problem import Problem
from ...fitting.procedure import Traits
from ...keywords import Keyword, keyword_name
from ...notes import Note, Remedy
from ...results.lasso_path import Choice
from .criteria import EBIC, CrossValidation, PathCriterion
from .penalised import Penalised
from .problem import LassoProblem
from .search import search_path
from .warm_starts import WarmStartedFits, check_slopes_at_zero

_CRITERIA = {"ebic": "EBIC", "cv": "cross-validation", "cv-1se": "cross-validation's one-standard-error rule"}
_MOST_STORED = 2**27  # numbers in a path's estimates


@dataclass(frozen=True, kw_only=True)
class Lasso(Penalised):
    """Select a sparse model along a warm-started lasso path. `fit` takes it in place of an estimator.

    The path falls from the least penalty that selects nothing to 1e-4 of it, or 0.01 where rows are fewer than
    candidates. Dense pairwise models penalise each term on its standardised scale. `fit`'s `l1`, if given, says which
    parameters are candidates and how much each is penalised beside the others. Otherwise all are, but for a built-in
    model's fields and the covariates of an ordinal or Potts model.

    Args:
        estimator: any estimator, for a joint fit; or `nodewise`, where each site chooses its own penalty.
        select: `ebic`; `cv`, for the least held-out deviance; `cv-1se`, for the sparsest fit within a standard error of
            that; or None, to take `l1` as it is.
        rule: for `nodewise`, whether an edge needs both its sites' slopes to be non-zero (`and`), or either (`or`).
        refit: fit the chosen graph again without the lasso, which undoes its shrinkage. Or the estimator by which to
            do that: `ml` or `sml` gives a model whose draws have the table's means.
        gamma: EBIC's γ. At 0 it is BIC.
        folds: for cross-validation. They keep clusters whole, and with `lags` they are contiguous.
        penalties: the most that are tried.

    `Lasso("nodewise")` is R's IsingFit with its defaults.

    >>> import ebmjax as ebm
    >>> result = ebm.fit("ising", ebm.rochdale(), ebm.Lasso("nodewise"), counts="count")
    >>> int(result.left_out.sum())
    13
    """

    select: str | None = "ebic"
    gamma: float = 0.25
    folds: int = 10
    penalties: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.select is not None and self.select not in _CRITERIA:
            raise unknown("way to select called", self.select, _CRITERIA)
        if not (isinstance(self.gamma, int | float | np.number) and 0 <= self.gamma < math.inf):
            raise InputError(f"{keyword_name('gamma')} must be a number, at least 0, such as 0.25; got {self.gamma!r}.")
        for name, value in [("folds", self.folds), ("penalties", self.penalties)]:
            if not isinstance(value, int | np.integer) or not 2 <= value <= 1000:
                raise InputError(f"{name} must be a whole number from 2 to 1,000; got {value!r}.")

    @property
    def _cross_validates(self) -> bool:
        return self.select in ("cv", "cv-1se")

    @property
    def traits(self) -> Traits:
        traits = super().traits
        settings = {**traits.settings, "select": self.select}
        if self.select == "ebic":
            settings["gamma"] = float(self.gamma)
        if self._cross_validates:
            settings["folds"] = int(self.folds)
        return traits._replace(settings=settings, cross_validates=self._cross_validates)

    def batch_size(self, problem: Problem, mesh: Mesh | None) -> int | None:
        return None if self._cross_validates else super().batch_size(problem, mesh)

    def _with_candidates(self, problem: Problem) -> Problem:
        l1 = Keyword("l1")
        if self.select is None and problem.l1 is None:
            raise InputError(f"Without {Keyword('select')}, a lasso needs its strength: give {l1}.")
        if self.select is not None and not problem.model.definition.is_identifiable:
            raise InputError(
                f"A path starts with all weights at zero, which hidden units never leave. Give {l1} instead."
            )
        if self.select is not None and problem.model.size * self.penalties > _MOST_STORED:
            raise InputError(
                f"The path would hold over 2^27 numbers. Lower {Keyword('penalties')} from {self.penalties}, or give "
                f"{l1}."
            )
        if self._cross_validates:
            problem.in_memory("Cross-validation")  # this refuses a streamed table
        if problem.l1 is None:
            problem = replace(problem, l1=penalty(problem.model, 1, "l1") * problem.free)
        if not np.any(problem.l1):
            raise InputError("There is nothing to select: the model has no free parameters but its fields.")
        return problem

    def _choose(self, lasso: LassoProblem, options: Options) -> Choice:
        if self.select is None:
            return super()._choose(lasso, options)
        fits = WarmStartedFits(lasso)
        if not lasso.problem.has_linear_model:
            check_slopes_at_zero(fits)
        criterion: PathCriterion
        if self._cross_validates:
            criterion = CrossValidation(lasso, self.folds, options.seed, self.select == "cv-1se")
        else:
            criterion = EBIC(lasso, self.gamma)
        return search_path(fits, criterion, self.penalties, self.rule)

    def _choice_notes(self, problem: Problem) -> list[str]:
        if self.select is None:
            return []
        design = problem.table.dependence
        if self.select == "ebic":
            setting = f"γ = {self.gamma:g}"
        else:
            setting = f"{self.folds} folds" if design.lags is None else f"{self.folds} contiguous folds"
        penalty_name = "Each site's penalty" if self.traits.estimator is None else "The penalty"
        finding = f"{penalty_name} was chosen by {_CRITERIA[self.select]} ({setting})."
        if self.select == "ebic" and (design.clusters is not None or design.lags):
            finding += " EBIC counts the rows as independent, so here it keeps too much."
            return [Note(finding, Remedy("Use {}.", Keyword("select", "cv-1se", "Lasso")))]
        return [finding]
