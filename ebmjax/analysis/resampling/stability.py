"""Stability under case-dropping."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import InputError, printable, warn
from ...fitting import Fit
from ...fitting.refitting.refitter import refitter_of
from ...inference.resampling_schemes import without
from ...notes import Note
from ...results.estimates import Result, aligned, with_notes
from ...runtime.host import Seed, on_host
from ...runtime.progress import Progress
from ...sampling.query import check_counts
from .rare_answers import refit_with_rare_answers
from .statistics import as_statistic

if TYPE_CHECKING:
    import pandas as pd

# Epskamp, Borsboom and Fried call a statistic stable while this share of the subsamples has this correlation or more.
_STABLE_SHARE = 0.95
_STABLE_CORRELATION = 0.7


class Stability(Result):
    """How well a statistic's pattern survives the loss of part of the table.

    Attributes:
        fractions: [F], the shares of the rows or clusters that were dropped.
        correlations: [F, resamples], the correlation of each subsample's statistic with the whole table's. It is NaN
            where the fit failed or the statistic was constant.
        coefficient: the largest fraction up to which 95% of the subsamples correlate at least 0.7 (Epskamp, Borsboom
            and Fried's CS coefficient). A NaN counts against it. Below 0.25, the order of the values means little.
    """

    statistic: str
    fractions: np.ndarray
    correlations: np.ndarray
    notes: tuple[str, ...]

    @property
    def coefficient(self) -> float:
        is_stable = stability_columns(self)["above"] >= _STABLE_SHARE
        return float(self.fractions[np.logical_and.accumulate(is_stable)].max(initial=0))

    def to_frame(self) -> "pd.DataFrame":
        """A row per fraction: the correlations' `median` and 95% range, and the shares `above` 0.7 and `failed`."""
        import pandas as pd

        return pd.DataFrame(stability_columns(self)).set_index("dropped")

    def summary(self, *, notes: bool = True) -> str:
        """The coefficient and the table of `to_frame`, as text."""
        titles = {"lower": "2.5%", "upper": "97.5%", "above": f"≥ {_STABLE_CORRELATION}"}
        columns = []
        for name, values in stability_columns(self).items():
            cells = ["-" if np.isnan(value) else f"{value:.2f}" for value in values]
            columns.append([titles.get(name, name), *cells])
        title = f"Case-dropping stability of {printable(self.statistic)}: coefficient {self.coefficient:.2f}"
        return with_notes([title, "", *aligned(columns)], self.notes if notes else ())

    __repr__ = summary


@on_host(pure="solve")
def stability(
    fit: Fit,
    statistic: Any = "strength",
    *,
    fractions: Sequence[float] = (0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75),
    resamples: int = 100,
    by_name: bool = False,
    standardised: bool | None = None,
    groups: Any = None,
    seed: Seed = 0,
    progress: bool | None = None,
) -> Stability:
    """Repeat a fit `resamples` times without each fraction of its rows, and correlate a statistic with the original.

    The statistic is as for `bootstrap`, and must have three or more values. Clusters are dropped whole.
    """
    refitter = refitter_of(fit, "stability")
    check_counts(resamples=resamples, seed=seed)
    chosen = as_statistic(fit, statistic, by_name, standardised, groups)
    dropped = np.unique(np.asarray(fractions, float))
    if not dropped.size or not 0 < dropped[0] <= dropped[-1] < 1:
        raise InputError(f"fractions must be shares of the table to drop, between 0 and 1; got {fractions!r}.")
    original = chosen(fit.theta[None])[0]
    if len(original) < 3 or not np.ptp(original) > 0:
        raise InputError(
            "Stability is a correlation, so the statistic needs three or more values that are not all equal."
        )
    rng = np.random.default_rng(seed)
    draws = [without(refitter.table, fraction) for fraction in dropped]
    with Progress(progress) as display:
        counts = (draw(rng) for draw in draws for _ in range(resamples))
        refits, further = refit_with_rare_answers(fit, refitter, counts, len(draws) * resamples, display)
    values = chosen.limits(refits.thetas, further)

    notes = list(chosen.warnings)
    if not refits.converged.all():
        notes.append(Note(f"Subsamples that failed, and count as unstable: {refits.failures()}.", refitter.remedy))
    lacking = int(np.isinf(values).any(axis=1).sum())
    if lacking:
        notes.append(f"{lacking:,} subsamples lack a rare answer that this statistic needs, and count as unstable.")
    for warning in chosen.warnings:
        warn(warning)
    return Stability(
        statistic=chosen.name if chosen.name and not standardised else chosen.title,
        fractions=dropped,
        correlations=_correlations(values, original).reshape(len(dropped), resamples),
        notes=tuple(notes),
    )


def _correlations(values: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Each row's correlation with the original values. It is NaN for a row that is constant or not finite."""
    values = np.where(np.isinf(values), np.nan, values)
    values = values - values.mean(axis=1, keepdims=True)
    original = original - original.mean()
    norms = np.linalg.norm(values, axis=1) * np.linalg.norm(original)
    return values @ original / np.where(norms > 0, norms, np.nan)


def stability_columns(stability: Stability) -> dict[str, np.ndarray]:
    """The columns of a stability's table, which has a row for each share of rows dropped."""
    correlations = stability.correlations
    quantiles = np.full((3, len(stability.fractions)), np.nan)
    has_any = ~np.isnan(correlations).all(axis=1)
    quantiles[:, has_any] = np.nanquantile(correlations[has_any], [0.025, 0.5, 0.975], axis=1)
    lower, median, upper = quantiles
    return {
        "dropped": stability.fractions,
        "median": median,
        "lower": lower,
        "upper": upper,
        "above": (correlations >= _STABLE_CORRELATION).mean(axis=1),
        "failed": np.isnan(correlations).mean(axis=1),
    }
