"""Checks of fitted latent classes and HMMs."""

import math
from itertools import combinations, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data.table import Table, distinct_rows
from ..errors import InputError, listing, printable
from ..fitting.estimates import aligned, cell
from ..latent import ClassFit, LatentFit
from ..latent.recipe import LatentRecipe, latent_recipe
from ..sampling.query import check_counts
from .fit_check import MISFIT, MOST_STATES, FitCheck, compared, representative_rows

if TYPE_CHECKING:
    import pandas as pd

_FALSE_ALARMS = 0.01  # of G², and of all the bivariate residuals together
_ROWS_PER_PATTERN = 5  # below which G² is not χ²
_SHOWN = 5
_RUNS = (1, 2, 3, 5, 9, 17)  # the least length in each band
_SIMULATED_STEPS = 2e7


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
        return _check_sequences(recipe, draws, rng, notes)

    rows = representative_rows(table, draws)
    figures = compared(table, recipe.simulated(table.take(rows, np.ones(len(rows))), rng).x)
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
    """Vermunt and Magidson's. A pair's expected counts use the posteriors of the rows that have both items."""
    table, sizes = recipe.table, np.array(fit.coding.sizes)
    x, (weight, posteriors) = table.x[table.unique_rows[0]], recipe.memberships
    item, state = np.nonzero(np.arange(sizes.max()) < sizes[:, None])
    observed, expected = np.zeros((2, len(item), len(item)))
    profiles = np.hstack(list(fit.profiles.values()))
    for start in range(0, len(x), 4096):
        part = slice(start, start + 4096)
        answers, is_present = (x[part, item] == state) * 1.0, (x[part] >= 0) * 1.0
        observed += answers.T * weight[part] @ answers
        for profile, p in zip(profiles, posteriors[part].T, strict=True):
            members = is_present.T * (weight[part] * p) @ is_present
            expected += members[np.ix_(item, item)] * np.outer(profile, profile)
    terms, starts = (observed - expected) ** 2 / expected.clip(1e-12), sizes.cumsum() - sizes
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


class _SequenceCheck(FitCheck):
    _unit = "sequences"


def _sequence_counts(x: np.ndarray, weight: np.ndarray, symbols: int) -> list[np.ndarray]:
    """The weighted counts of each symbol, of each consecutive pair, and of the runs in each band of lengths."""
    x = np.pad(x.astype(int), [(0, 0), (0, 1)], constant_values=-1)
    steps, each = x.ravel(), np.repeat(weight, x.shape[1])
    is_pair = (steps[:-1] >= 0) & (steps[1:] >= 0)
    starts = np.flatnonzero(np.diff(steps, prepend=-2))
    bands, is_run = np.searchsorted(_RUNS, np.diff(starts, append=len(steps)), "right") - 1, steps[starts] >= 0
    return [
        np.bincount(steps[steps >= 0], each[steps >= 0], symbols),
        np.bincount((steps[:-1] * symbols + steps[1:])[is_pair], each[:-1][is_pair], symbols**2),
        np.bincount(bands[is_run], each[starts][is_run], len(_RUNS)),
    ]


def _check_sequences(recipe: LatentRecipe, draws: int | None, rng: np.random.Generator, notes: list[str]) -> FitCheck:
    """Steps depend on each other, so the errors are the spread over whole tables that are drawn from the fit."""
    table, symbols = recipe.table.expanded("check_fit"), recipe.table.coding["symbol"]
    if len(symbols) ** 2 > 10 * MOST_STATES:
        raise InputError(f"The check would pair {len(symbols):,} symbols, and the limit is 141.")
    check_counts(draws=1 if draws is None else draws)
    copies = int(np.clip(_SIMULATED_STEPS / table.x.size if draws is None else draws / len(table.x), 20, 200))
    at_once = int(np.clip(_SIMULATED_STEPS / table.x.size, 1, copies))
    rows, drawn = np.tile(np.arange(len(table.x)), at_once), list[Any]()

    def shares(x: np.ndarray) -> np.ndarray:
        return np.concatenate([own / (own.sum() or np.nan) for own in _sequence_counts(x, table.weights, len(symbols))])

    while len(drawn) < copies:
        drawn += map(shares, np.split(recipe.simulated(table.take(rows, np.ones(len(rows))), rng).x, at_once))
    counts = _sequence_counts(table.x, table.weights, len(symbols))
    one_event = np.concatenate([np.full(len(own), 1 / max(own.sum(), 1)) for own in counts])
    ends = [f"–{after - 1}" * (after - 1 > least) for least, after in pairwise(_RUNS)]
    runs = [f"run of {least}{end}" for least, end in zip(_RUNS, [*ends, " or more"], strict=True)]
    figures = {
        "names": (*map(str, symbols), *(f"{a}→{b}" for a in symbols for b in symbols), *runs),
        "kinds": np.repeat(["mean", "pair", "run"], list(map(len, counts))),
        "observed": shares(table.x),
        "simulated": np.mean(drawn, axis=0),
        # One event's worth keeps what is never drawn from having no error at all.
        "se": np.sqrt(np.var(drawn, axis=0, ddof=1) * (1 + 1 / len(drawn)) + one_event**2),
        "draws": len(drawn) * len(table.x),
    }
    off = np.array(figures["names"])[abs(FitCheck(**figures).z) > MISFIT]
    faults = (_SEQUENCES.format(listing(off, _SHOWN), MISFIT),) if off.size else ()
    return _SequenceCheck(**figures, notes=(*faults, *notes), faults=faults)


_DEPENDENT = (
    "Some items still depend on each other within the classes: the bivariate residuals of {} are too large for chance. "
    "Try more classes, as with -k {}, or leave out one item of each such pair (--ignore, or ignore=)."
)
_PATTERNS = "The classes do not reproduce the table's patterns of answers. Try more, as with -k {}."
_SEQUENCES = (
    "Sequences drawn from the fit are unlike the table's: {} are off by over {} errors. More states may fit better. "
    "But in any HMM the chance of leaving a state does not depend on the time spent in it, or on the date."
)


def g2_in_words(check: ClassCheck) -> str:
    """The test of G² as one line."""
    return f"G² = {check.g2:.2f} on {check.df:,.15g} degrees of freedom; p {cell('p', check.p)}".removesuffix("; p -")
