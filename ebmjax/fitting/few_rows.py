"""Errors from one image, or a handful: J from the scores of neighboring sites (Comets and Janžura, 1998).

If the model is true, a site's score has mean zero given all other sites. It is then uncorrelated with the score of
any site that it does not interact with, so J = Σ s_i s_jᵀ over the pairs that interact, and over i = j.
"""

from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array

from ..engine.precision import precision
from ..engine.programs import program
from ..errors import InputError, plural
from ..estimators import Estimator
from ..estimators.neighborhoods.single import SiteChanges
from ..estimators.row import Row
from ..estimators.row_function import Criterion, Terms
from .problem import Problem
from .reference import Reference
from .uncertainty import Sandwich

_HANDFUL = 9  # rows
_SITES_PER_PARAMETER = 10
_FEWEST_PATCHES = 20


def check_one_row(problem: Problem, is_plain: bool) -> None:
    """Refuse a fit to a single row that could not be trusted. `is_plain` says that it has one smooth criterion."""
    table, size = problem.table, int(problem.free.sum())
    if not is_plain or not _has_plain_rows(problem):
        raise InputError(
            "The table has only one row. That can be fitted by an estimator such as pl, with no lasso, counts, "
            "design or missing cells. Leave those out, or give more rows."
        )
    if not _has_enough_sites(problem):
        raise InputError(
            f"The table has only one row, of {plural(table.x.size, 'site')}, and the model has "
            f"{plural(size, 'free parameter')}. One row needs {_SITES_PER_PARAMETER} sites for each. Share parameters "
            "among the sites (tied=True), or give more rows."
        )


def _has_plain_rows(problem: Problem) -> bool:
    table = problem.table
    if problem.is_bulk or len(table.x) > _HANDFUL or not table.dependence.independent or table.dependence.small_sample:
        return False
    return bool((table.counts == 1).all() and (table.weights == 1).all() and table.x.min() >= 0)


def _has_enough_sites(problem: Problem) -> bool:
    return bool(problem.table.x.size >= _SITES_PER_PARAMETER * problem.free.sum())


def sandwich_kind(problem: Problem, estimator: Estimator) -> type[Sandwich]:
    """Where the errors come from: the rows, if there are enough or nothing else serves, or else the sites."""
    if not _has_plain_rows(problem) or not _has_enough_sites(problem):
        return Sandwich
    is_centred = isinstance(estimator.neighborhood, SiteChanges) and estimator._is_consistent(problem.model.sizes)
    if is_centred and _patches(problem) >= _FEWEST_PATCHES:
        return SiteSandwich
    return NoSandwich if len(problem.table.x) == 1 else Sandwich


def _patches(problem: Problem) -> float:
    """Into how many sets of a site and its neighbors the table could be cut."""
    graph = problem.interactions
    return 0 if graph is None else len(problem.table.x) * graph.shape[0] ** 2 / max(graph.nnz, 1)


@program
def _component_scores(m: Criterion, theta: Array, row: Row) -> Array:
    """The score of each of a row's components, [C, P]."""
    terms = Terms(m, split=True)
    return jax.jacfwd(lambda theta: terms(terms.prepare(theta), row))(theta)


class SiteSandwich(Sandwich):
    """A sandwich whose units are the sites."""

    errors_from = "errors from neighboring sites"
    note = (
        "With so few rows, the errors come from the scores of neighboring sites. They assume that the model is true: "
        "that each site depends on the others only through those that it shares a term with."
    )
    no_spread = (
        "No standard error for {}: the neighboring sites' scores give it no positive variance, as can happen in a "
        "small image. Give a larger one, or more rows."
    )

    @cached_property
    def _site_scores(self) -> np.ndarray:
        """[rows, D, P]."""
        problem, m = self.problem, self.objective.m
        assert isinstance(m, Criterion) and isinstance(m.estimator.neighborhood, SiteChanges)
        table, theta = problem.table, problem.cast(self.solution.theta)
        site, _ = m.estimator.neighborhood.shifts(problem.model.sizes)
        scores = np.zeros((*table.x.shape, len(theta)))
        with precision(problem.dtype):
            for own, place in zip(scores, table.unique_rows[1], strict=True):
                row = jax.tree.map(lambda array, place=place: array[place], problem.host_rows.data)
                np.add.at(own, site, np.asarray(_component_scores(m, theta, row)))
        return scores

    @cached_property
    def _meat(self) -> np.ndarray:
        return np.sum([scores.T @ (self.problem.interactions @ scores) for scores in self._site_scores], axis=0)

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return True

    @cached_property
    def reference(self) -> Reference:
        """Student's t, by Satterthwaite's rule. A variance is a sum of shares, one from each site."""
        influences = self._site_scores @ self.working
        shares = np.concatenate([own * (self.problem.interactions @ own) for own in influences])
        df = (2 * len(shares) * shares.mean(axis=0) ** 2 / shares.var(axis=0).clip(1e-200)).clip(1)
        return Reference(np.ones(len(df)), df, df, 2 * self.problem.ridge * self.working.diagonal())


class NoSandwich(Sandwich):
    """One row whose sites give no estimate of J."""

    errors_from = "no standard errors"
    note = (
        "One row gives standard errors only where each site interacts with few others, and for a consistent estimator "
        "of single sites such as pl. For this fit, draw rows from it with sample, and use the spread of their fits."
    )

    @cached_property
    def _withheld(self) -> np.ndarray:
        return self.problem.free

    @cached_property
    def _meat(self) -> Any:
        return np.full((self.problem.model.size,) * 2, np.nan)
