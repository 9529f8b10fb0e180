"""The check of a latent fit, and of latent classes in particular."""

import math
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from ..data.table import Table, distinct_rows
from ..errors import listing, printable
from ..latent import ClassFit, LatentFit
from ..latent.imputation import completed_rows
from ..latent.recipe import LatentRecipe, latent_recipe
from ..results.estimates import aligned, cell
from ..sampling.query import check_counts
from .fit_check import MISFIT, FitCheck, compared, representative_rows
from .sequence_check import check_sequences

if TYPE_CHECKING:
    import pandas as pd

_FALSE_ALARMS = 0.01  # of G², and of all the bivariate residuals together
_ROWS_PER_PATTERN = 5  # below which G² is not χ²
_SHOWN = 5


class ClassCheck(FitCheck):
    """A `FitCheck` of latent classes.

    Attributes:
        g2, df, p: the likelihood ratio statistic G² against the full table of the complete rows, its degrees of
            freedom and its χ² p-value. That is NaN where it would not hold, and a note says why.
        residuals: [D, D], each pair of items' Pearson χ² against the fit, over its degrees of freedom. These bivariate
            residuals are at most χ² if the items are independent within the classes. The check fails only on one that
            is significant at 1% after Bonferroni's correction, since among many pairs some pass the customary 3.84.
    """

    g2: float
    df: float
    p: float
    residuals: np.ndarray
    _items: tuple[str, ...]

    def residual_table(self) -> "pd.DataFrame":
        """The bivariate residuals, by the items' names."""
        import pandas as pd

        return pd.DataFrame(self.residuals, self._items, self._items)

    def _largest(self) -> list[tuple[str, float]]:
        """The pairs of items, from the largest residual down."""
        places = combinations(range(len(self._items)), 2)
        pairs = [(f"{self._items[i]}:{self._items[j]}", self.residuals[i, j]) for i, j in places]
        return sorted(pairs, key=lambda pair: -pair[1])

    def _more(self) -> list[str]:
        largest = self._largest()[:_SHOWN]
        columns = [["largest bivariate residuals", *(printable(name) for name, _ in largest)]]
        columns.append(["", *(f"{value:.2f}" for _, value in largest)])
        return ["", g2_in_words(self), "", *aligned(columns)]


def check_latent_fit(fit: LatentFit, draws: int | None, seed: int) -> FitCheck:
    recipe = latent_recipe(fit, "check_fit")
    check_counts(seed=seed)
    table, rng = recipe.table, np.random.default_rng(seed)
    notes = [] if fit.converged else [f"This fit ended as {fit.status}, so draws from it are not trustworthy."]
    if table.dependence.clusters is not None or table.dependence.lags:
        notes.append("The check takes the rows as independent, so here it overstates any misfit.")
    if not isinstance(fit, ClassFit):
        return check_sequences(recipe, draws, rng, notes)

    rows = representative_rows(table, draws)
    drawn = recipe.drawn(table.take(rows, np.ones(len(rows))), rng)
    figures = compared(table, drawn, lambda partial: completed_rows(recipe, partial, rng))
    figures |= {"residuals": _bivariate_residuals(fit, recipe), "_items": tuple(fit.coding), **_g2(fit, table, notes)}
    check, faults = ClassCheck(**figures), []
    if dependent := _dependent_pairs(check, fit):
        faults.append(_DEPENDENT.format(listing(dependent, _SHOWN), len(fit.shares) + 1))
    elif check.p < _FALSE_ALARMS or np.any(abs(check.z[check.kinds == "sum"]) > MISFIT):
        faults.append(_PATTERNS.format(len(fit.shares) + 1))
    return ClassCheck(**figures, notes=(*faults, *notes), faults=tuple(faults))


def _dependent_pairs(check: ClassCheck, fit: ClassFit) -> list[str]:
    """The pairs whose residuals are too large for chance, from the least likely on."""
    from scipy.special import chdtrc

    first, second = np.triu_indices(len(fit.coding), 1)
    steps, items = np.array(fit.coding.sizes) - 1, list(fit.coding)
    df = steps[first] * steps[second]
    p = chdtrc(df, check.residuals[first, second] * df)
    return [f"{items[first[n]]}:{items[second[n]]}" for n in np.argsort(p) if p[n] * len(p) < _FALSE_ALARMS]


def _bivariate_residuals(fit: ClassFit, recipe: LatentRecipe) -> np.ndarray:
    """Vermunt and Magidson's, from the rows that have both items of a pair.

    Observed less expected counts are written as the items' covariance about each class's profile. That is the same for
    a complete table, and it keeps a mean of zero when one answer decides whether another is missing.
    """
    table, sizes = recipe.table, np.array(fit.coding.sizes)
    x, (weight, posteriors) = table.x[table.unique_rows[0]], recipe.memberships
    item, state = np.nonzero(np.arange(sizes.max()) < sizes[:, None])
    excess, expected, expected_by_margins = np.zeros((3, len(item), len(item)))
    for profile, membership in zip(np.hstack(list(fit.profiles.values())), posteriors.T * weight, strict=True):
        members = np.zeros((len(sizes), len(sizes)))
        margins = np.zeros((len(item), len(sizes)))
        for start in range(0, len(x), 4096):
            part = slice(start, start + 4096)
            answers = (x[part, item] == state) * 1.0
            is_present = (x[part] >= 0) * 1.0
            deviations = (answers - profile) * is_present[:, item]
            excess += deviations.T * membership[part] @ deviations
            members += is_present.T * membership[part] @ is_present
            margins += answers.T * membership[part] @ is_present
        members = members[np.ix_(item, item)]
        expected += members * np.outer(profile, profile)
        expected_by_margins += margins[:, item] * margins[:, item].T / members.clip(1e-300)
    # An answer that leads to a follow-up question is more common among the rows that have both, and so varies more.
    terms = excess**2 / np.maximum(expected, expected_by_margins).clip(1e-12)
    starts = sizes.cumsum() - sizes
    pearson = np.add.reduceat(np.add.reduceat(terms, starts, axis=0), starts, axis=1)
    residuals = pearson * table.effective_n / table.n / np.outer(sizes - 1, sizes - 1)
    np.fill_diagonal(residuals, np.nan)
    return residuals


def _g2(fit: ClassFit, table: Table, notes: list[str]) -> dict[str, float]:
    from scipy.special import chdtrc, logsumexp

    patterns = math.exp(min(np.log(fit.coding.sizes).sum(), 700))
    df = round(patterns) - 1.0 - fit.graph.size
    is_complete = (table.x >= 0).all(axis=1)
    if not is_complete.any():
        notes.append("There is no G², since no row is complete.")
        return {"g2": math.nan, "df": df, "p": math.nan}
    first, pattern = distinct_rows(table.x[is_complete])
    x, counts = table.x[is_complete][first], np.bincount(pattern, (table.counts * table.weights)[is_complete])
    logs = sum(np.log(profile.clip(1e-300))[:, own] for profile, own in zip(fit.profiles.values(), x.T, strict=True))
    g2 = 2 * float(counts @ (np.log(counts / counts.sum()) - logsumexp(logs, axis=0, b=fit.shares[:, None])))
    obstacles = {
        "the model has as many parameters as the table has patterns": df <= 0,
        "the table has under five rows for each possible pattern": table.n < _ROWS_PER_PATTERN * patterns,
        "it covers only the complete rows": not is_complete.all(),
        "it ignores the covariates": table.y is not None,
        "it ignores the weights or the design": bool(np.ptp(table.weights)) or not table.dependence.independent,
    }
    if obstacle := next((text for text, holds in obstacles.items() if holds), None):
        notes.append(f"G² has no p-value, since {obstacle}. Judge by the bivariate residuals.")
    return {"g2": max(g2, 0), "df": df, "p": math.nan if obstacle else float(chdtrc(df, max(g2, 0)))}


_DEPENDENT = (
    "Some items still depend on each other within the classes: the bivariate residuals of {} are too large for chance. "
    "Try more classes, as with -k {}, or leave out one item of each such pair (--ignore, or ignore=)."
)
_PATTERNS = "The classes do not reproduce the table's patterns of answers. Try more, as with -k {}."


def g2_in_words(check: ClassCheck) -> str:
    """The test of G² as one line."""
    return f"G² = {check.g2:.2f} on {check.df:,.15g} degrees of freedom; p {cell('p', check.p)}".removesuffix("; p -")
