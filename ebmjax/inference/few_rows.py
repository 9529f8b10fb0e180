"""Errors from one image or network, or a handful: J from neighboring sites (Comets and Janžura, 1998), or from draws.

If the model is true, a site's score has mean zero given all other sites. It is then uncorrelated with the score of
any site that it does not interact with, so J = Σ s_i s_jᵀ over the pairs that interact, and over i = j.

Where most sites interact, as in a network with triangles, J is the spread of the scores of rows drawn from the fit.

Both assume the model. Several rows may differ by more than it allows, so their own disagreement counts as well.
"""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from ..engine.objective import score_function
from ..engine.reduction import map_rows
from ..errors import InputError, plural, warn
from ..estimators import Estimator
from ..estimators.consistency import is_consistent
from ..estimators.neighborhoods.single import SiteChanges
from ..estimators.row import Row
from ..estimators.row_function import Criterion, Terms
from ..estimators.sampled_likelihood import minus_energy
from ..fitting.problem import Problem
from ..runtime.precision import precision
from ..runtime.programs import program
from ..sampling.gibbs import Chains, run_chains
from .covariance import Sandwich
from .reference import Reference
from .survey import table_meat

AnySandwich = TypeVar("AnySandwich", bound=Sandwich)

FEW_ROWS = 9  # the most rows whose errors may also come from the model
_SITES_PER_PARAMETER = 10
_FEWEST_PATCHES = 20
_FEWEST_SITES = 50  # for several rows to take errors from draws
_CHAINS, _DRAWS = 32, 8  # for each row, and from each chain
_DRIFT = 0.4  # standard deviations
_STRAY = 20  # times what a sweep commonly changes the energy by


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
    if problem.is_bulk or len(table.x) > FEW_ROWS or not table.dependence.independent or table.dependence.small_sample:
        return False
    return bool((table.counts == 1).all() and (table.weights == 1).all() and table.x.min() >= 0)


def _has_enough_sites(problem: Problem) -> bool:
    return bool(problem.table.x.size >= _SITES_PER_PARAMETER * problem.free.sum())


def sandwich_kind(problem: Problem, estimator: Estimator) -> type[Sandwich]:
    """Where the errors come from: the model for one row, both the model and the rows for a few, or else the rows."""
    if not _has_plain_rows(problem) or not _has_enough_sites(problem):
        return Sandwich
    is_one_row = len(problem.table.x) == 1
    if not is_consistent(estimator, problem.model.sizes):
        return NoSandwich if is_one_row else Sandwich
    if isinstance(estimator.neighborhood, SiteChanges) and _patches(problem) >= _FEWEST_PATCHES:
        return SiteSandwich if is_one_row else RowAndSiteSandwich
    if is_one_row:
        return DrawnSandwich
    return RowAndDrawnSandwich if len(problem.model.sizes) >= _FEWEST_SITES else Sandwich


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
        "With one row, the errors come from the scores of neighboring sites. They assume that the model is true: that "
        "each site depends on the others only through those that it shares a term with."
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
                row = jax.tree.map(lambda array, place=place: array[place], problem.rows.sample.data)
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


@program
def _scores_and_energies(m: Criterion, theta: Array, rows: Row) -> tuple[Array, Array]:
    return map_rows(score_function(m, theta), rows), -map_rows(partial(minus_energy, m.model, theta), rows)


class DrawnSandwich(Sandwich):
    """A sandwich whose J comes from rows drawn at the estimate.

    Their chains start at the table's own rows. If the model is true those are draws already, and need no burn-in.
    """

    errors_from = "errors from draws"
    note = (
        "With one row, the errors come from the scores of rows drawn from the fit, by chains that start at yours. They "
        "assume that the model is true."
    )

    @cached_property
    def _drawn(self) -> tuple[np.ndarray, bool]:
        """The scores [chains, draws, P], and whether the chains stayed like their starts."""
        problem, m = self.problem, self.objective.m
        assert isinstance(m, Criterion)
        table, theta = problem.table, problem.cast(self.solution.theta)
        of_chain = np.repeat(np.arange(len(table.x)), max(_CHAINS // len(table.x), 8))
        y = None if table.y is None else problem.rows.sample.data.y[table.unique_rows[1]][of_chain]
        chains = Chains.at(problem.cast(table.x[of_chain]), y)
        with precision(problem.dtype):
            draws = run_chains(problem.model, theta, jax.random.key(problem.seed), chains, 1, 1, _DRAWS).draws
            x = np.concatenate([table.x[of_chain, None], draws], axis=1).reshape(-1, table.x.shape[1])
            rows = Row(x, None if y is None else np.repeat(y, 1 + _DRAWS, axis=0))
            scores, energies = jax.device_get(_scores_and_energies(replace(m, contexts=None), theta, rows))
        energies = energies.reshape(len(of_chain), 1 + _DRAWS)
        strays = abs(energies[:, -1] - energies[:, 0]) > _STRAY * np.quantile(abs(np.diff(energies)), 0.75)
        scores = scores.reshape(len(of_chain), 1 + _DRAWS, -1)[:, 1:].astype(float)
        drifts = abs(scores.mean(axis=(0, 1))) > _DRIFT * scores.std(axis=(0, 1))  # a score's mean should be zero
        return scores, not strays.any() and not drifts.any()

    @cached_property
    def _meat(self) -> np.ndarray:
        scores = self._drawn[0].reshape(-1, self.problem.model.size)
        return len(self.problem.table.x) * scores.T @ scores / len(scores)

    @cached_property
    def _withheld(self) -> np.ndarray:
        withheld = super()._withheld
        if withheld[self.problem.free].all() or self._drawn[1]:
            return withheld
        warn(_DEGENERATE)
        return self.problem.free

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return True

    @cached_property
    def reference(self) -> Reference:
        """Student's t, for the noise in J. The chains give independent estimates of each variance."""
        variances = np.mean((self._drawn[0] @ self.working) ** 2, axis=1)
        df = (2 * len(variances) * variances.mean(axis=0) ** 2 / variances.var(axis=0).clip(1e-200)).clip(1)
        return Reference(np.ones(len(df)), df, df, 2 * self.problem.ridge * self.working.diagonal())


_DEGENERATE = (
    "No standard errors: rows drawn from this fit soon become quite unlike yours, so the model is degenerate here. "
    "For a network, let each further triangle or star count less, as geometrically weighted terms do."
)


class _RowsAndModel(Sandwich):
    """A sandwich for a few rows, whose J is at least the rows' own and at least the one that the model implies.

    The rows' J holds however they differ, so it sets the degrees of freedom. But it rests on so few rows that it may be
    near zero by chance, and the model's J keeps the errors from looking smaller than they can be.
    """

    note = (
        "With so few rows, the errors are the larger of those from the rows' disagreement and those that the model "
        "implies. So few rows say little of how rows differ, and the intervals are wide for that."
    )

    def _meat_by_model(self) -> np.ndarray:
        raise NotImplementedError

    def _of_kind(self, kind: type[AnySandwich]) -> AnySandwich:
        """The same fit's sandwich with another J."""
        return kind(self.problem, self.objective, self.solution, self._count, self._empty_means_unbounded)

    @cached_property
    def _meat_by_rows(self) -> np.ndarray:
        with precision(self.problem.dtype):
            return table_meat(*self._scored, self.problem.table, int(self.problem.free.sum()))

    @cached_property
    def _meat(self) -> np.ndarray:
        from scipy.linalg import eigh

        rows = len(self.problem.table.x)
        by_rows = self._meat_by_rows * rows / (rows - 1)
        # The model adds to J along the axes where it implies more. In H's metric, no parameter's scale affects them.
        variances, axes = eigh(self.working * np.outer(self.problem.scale.logit_scale, self.problem.scale.logit_scale))
        is_estimated = variances > 1e-14 * variances.max()
        to_standard = axes[:, is_estimated] * np.sqrt(variances[is_estimated]) / self.problem.scale.logit_scale[:, None]
        from_standard = (
            axes[:, is_estimated] / np.sqrt(variances[is_estimated]) * self.problem.scale.logit_scale[:, None]
        )
        excess, directions = eigh(to_standard.T @ (self._meat_by_model() - by_rows) @ to_standard)
        added = from_standard @ directions * np.sqrt(excess.clip(0))
        return by_rows + added @ added.T

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return True

    @cached_property
    def reference(self) -> Reference:
        """The rows' jackknife, whose error takes the place of the standard error only where it is the larger."""
        reference = super().reference
        by_rows = np.diag(self.working @ (self._meat_by_rows + np.diag(self._penalty_meat)) @ self.working)
        share = np.divide(by_rows, self.variances, out=np.zeros(len(by_rows)), where=self.variances > 0)
        return reference._replace(scale=(reference.scale * np.sqrt(share.clip(0))).clip(1))


class RowAndSiteSandwich(_RowsAndModel):
    """A few rows of a model in which each site has few neighbors."""

    errors_from = "errors from the rows and from neighboring sites"

    def _meat_by_model(self) -> np.ndarray:
        return self._of_kind(SiteSandwich)._meat


class RowAndDrawnSandwich(_RowsAndModel):
    """A few rows of any other model. Draws that stray from the rows say nothing of them, and do not count."""

    errors_from = "errors from the rows and from draws"

    def _meat_by_model(self) -> np.ndarray:
        drawn = self._of_kind(DrawnSandwich)
        _, has_stayed_alike = drawn._drawn
        return drawn._meat if has_stayed_alike else np.zeros_like(self._meat_by_rows)


class NoSandwich(Sandwich):
    """One row, fitted by an estimator whose score need not have mean zero."""

    errors_from = "no standard errors"
    note = (
        "One row gives standard errors only for an estimator that is known to be consistent, such as pl, rm, mpf or "
        "composite. Use one of those."
    )

    @cached_property
    def _withheld(self) -> np.ndarray:
        return self.problem.free

    @cached_property
    def _meat(self) -> Any:
        return np.full((self.problem.model.size,) * 2, np.nan)
