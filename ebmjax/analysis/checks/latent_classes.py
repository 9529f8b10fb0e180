"""The check of latent classes: their frequencies, G² and the bivariate residuals."""

import math
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from ...data.table import Table, distinct_rows
from ...errors import listing, printable
from ...keywords import Keyword
from ...latent import ClassFit
from ...latent.inference.recipe import LatentRecipe
from ...latent.results.imputation import completed_rows
from ...notes import Note, Remedy
from ...results.estimates import aligned, cell
from .frequencies import CHUNK_ROWS, compared_frequencies, representative_rows
from .result import MISFIT_Z, FitCheck

if TYPE_CHECKING:
    import pandas as pd

_SIGNIFICANCE = 0.01  # the level of the test by G², and of all the bivariate residuals together
_ROWS_PER_PATTERN = 5  # with fewer rows for each possible pattern, G² is not χ²
_SHOWN_PAIRS = 5
_MOST_LOG_PATTERNS = 700  # the log of the number of patterns is capped here, so that the number fits a float


class ClassCheck(FitCheck):
    """A `FitCheck` of latent classes.

    Attributes:
        g2, df, p: the likelihood ratio statistic G² against the full table of the complete rows, its degrees of
            freedom and its χ² p-value. The p-value is NaN where it would not hold, and a note says why.
        residuals: [D, D], each pair of items' Pearson χ² against the fit, divided by its degrees of freedom. If the
            items are independent within the classes, these bivariate residuals are no larger than χ² variables would
            be. The check fails only on one that is significant at 1% after Bonferroni's correction, since among many
            pairs some pass the customary 3.84.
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

    def _further_lines(self) -> list[str]:
        pairs = sorted(combinations(range(len(self._items)), 2), key=lambda pair: -self.residuals[pair])[:_SHOWN_PAIRS]
        names = [printable(f"{self._items[i]}:{self._items[j]}") for i, j in pairs]
        values = [f"{self.residuals[pair]:.2f}" for pair in pairs]
        return ["", g2_in_words(self), "", *aligned([["largest bivariate residuals", *names], ["", *values]])]


def g2_in_words(check: ClassCheck) -> str:
    """The test by G², as one line."""
    line = f"G² = {check.g2:.2f} on {check.df:,.15g} degrees of freedom"
    return line if math.isnan(check.p) else f"{line}; p {cell('p', check.p)}"


def check_classes(
    fit: ClassFit, recipe: LatentRecipe, draws: int | None, rng: np.random.Generator, caveats: list[str]
) -> ClassCheck:
    """Check latent classes against their table. The `caveats` join the result's notes."""
    table = recipe.table
    rows = representative_rows(table, draws)
    drawn = recipe.drawn(table.take(rows, np.ones(len(rows))), rng)
    figures = compared_frequencies(table, drawn, lambda partial_rows: completed_rows(recipe, partial_rows, rng))
    g2_test, g2_notes = _g2_test(fit, table)
    figures |= {"residuals": _bivariate_residuals(fit, recipe), "_items": tuple(fit.coding), **g2_test}
    faults = _faults(fit, ClassCheck(**figures))
    return ClassCheck(**figures, notes=(*faults, *caveats, *g2_notes), faults=faults)


def _faults(fit: ClassFit, check: ClassCheck) -> tuple[str, ...]:
    """A note on the way in which the classes do not fit, if there is one."""
    one_more = Keyword("k", len(fit.shares) + 1)
    dependent = _dependent_pairs(fit, check)
    if dependent:
        finding = (
            "Some items still depend on each other within the classes: the bivariate residuals of "
            f"{listing(dependent, _SHOWN_PAIRS)} are too large for chance."
        )
        advice = "Try more classes, as with {}, or leave out one item of each such pair with {}."
        return (Note(finding, Remedy(advice, one_more, Keyword("ignore"))),)
    if check.p < _SIGNIFICANCE or np.any(abs(check.z[check.kinds == "sum"]) > MISFIT_Z):
        finding = "The classes do not reproduce the table's patterns of answers."
        return (Note(finding, Remedy("Try more, as with {}.", one_more)),)
    return ()


def _dependent_pairs(fit: ClassFit, check: ClassCheck) -> list[str]:
    """The pairs of items whose residuals are too large for chance, in order of their p-values."""
    from scipy.special import chdtrc

    items = list(fit.coding)
    first, second = np.triu_indices(len(items), 1)
    item_df = np.array(fit.coding.sizes) - 1
    df = item_df[first] * item_df[second]
    p = chdtrc(df, check.residuals[first, second] * df)
    significant = [pair for pair in np.argsort(p) if p[pair] * len(p) < _SIGNIFICANCE]
    return [f"{items[first[pair]]}:{items[second[pair]]}" for pair in significant]


def _bivariate_residuals(fit: ClassFit, recipe: LatentRecipe) -> np.ndarray:
    """Vermunt and Magidson's bivariate residuals [D, D], each from the rows that have both items of its pair.

    Observed less expected counts are written as the items' covariance about each class's profile. That is the same for
    a complete table, and it keeps a mean of zero when one answer decides whether another is missing.
    """
    table = recipe.table
    sizes = np.array(fit.coding.sizes)
    x = table.x[table.unique_rows[0]]
    weight, posteriors = recipe.memberships
    item, state = np.nonzero(np.arange(sizes.max()) < sizes[:, None])
    excess, expected, expected_by_margins = np.zeros((3, len(item), len(item)))
    for profile, membership in zip(np.hstack(list(fit.profiles.values())), posteriors.T * weight, strict=True):
        members = np.zeros((len(sizes), len(sizes)))
        margins = np.zeros((len(item), len(sizes)))
        for start in range(0, len(x), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            answers = (x[chunk, item] == state).astype(float)
            is_present = (x[chunk] >= 0).astype(float)
            deviations = (answers - profile) * is_present[:, item]
            excess += deviations.T * membership[chunk] @ deviations
            members += is_present.T * membership[chunk] @ is_present
            margins += answers.T * membership[chunk] @ is_present
        members = members[np.ix_(item, item)]
        expected += members * np.outer(profile, profile)
        expected_by_margins += margins[:, item] * margins[:, item].T / members.clip(1e-300)
    # An answer that leads to a follow-up question is more common among the rows that have both, and so varies more.
    terms = excess**2 / np.maximum(expected, expected_by_margins).clip(1e-12)
    first_states = sizes.cumsum() - sizes
    pearson = np.add.reduceat(np.add.reduceat(terms, first_states, axis=0), first_states, axis=1)
    residuals = pearson * table.effective_n / table.n / np.outer(sizes - 1, sizes - 1)
    np.fill_diagonal(residuals, np.nan)
    return residuals


def _g2_test(fit: ClassFit, table: Table) -> tuple[dict[str, float], list[str]]:
    """The `g2`, `df` and `p` of a `ClassCheck`, and a note on why any of them is NaN."""
    from scipy.special import chdtrc, logsumexp

    patterns = math.exp(min(np.log(fit.coding.sizes).sum(), _MOST_LOG_PATTERNS))
    df = round(patterns) - 1.0 - fit.graph.size
    is_complete = (table.x >= 0).all(axis=1)
    if not is_complete.any():
        return {"g2": math.nan, "df": df, "p": math.nan}, ["There is no G², since no row is complete."]
    first, pattern = distinct_rows(table.x[is_complete])
    x = table.x[is_complete][first]
    counts = np.bincount(pattern, (table.counts * table.weights)[is_complete])
    log_profiles = (np.log(profile.clip(1e-300)) for profile in fit.profiles.values())
    given_class = sum(log_profile[:, answers] for log_profile, answers in zip(log_profiles, x.T, strict=True))
    log_probabilities = logsumexp(given_class, axis=0, b=fit.shares[:, None])
    g2 = max(2 * float(counts @ (np.log(counts / counts.sum()) - log_probabilities)), 0)
    obstacles = {
        "the model has as many parameters as the table has patterns": df <= 0,
        "the table has under five rows for each possible pattern": table.n < _ROWS_PER_PATTERN * patterns,
        "it covers only the complete rows": not is_complete.all(),
        "it ignores the covariates": table.y is not None,
        "it ignores the weights or the design": bool(np.ptp(table.weights)) or not table.dependence.independent,
    }
    for obstacle, holds in obstacles.items():
        if holds:
            note = f"G² has no p-value, since {obstacle}. Judge by the bivariate residuals."
            return {"g2": g2, "df": df, "p": math.nan}, [note]
    return {"g2": g2, "df": df, "p": float(chdtrc(df, g2))}, []
