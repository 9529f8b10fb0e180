"""Stability under case-dropping."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import InputError, printable, warn
from ...fitting import Fit
from ...inference.resampling_schemes import without
from ...results.estimates import Result, aligned, with_notes
from ...runtime.host import Seed, on_host
from ...runtime.progress import Progress
from .refitting import failures, remedy_for_failures, resampled, resampling_source
from .statistics import find_statistic

if TYPE_CHECKING:
    import pandas as pd


class Stability(Result):
    """How well a statistic's pattern survives the loss of part of the table.

    Attributes:
        fractions: [F], the shares of the rows or clusters that were dropped.
        correlations: [F, resamples], each subsample's statistic with the whole table's. It is NaN where the fit failed
            or the statistic was constant.
        coefficient: the largest fraction up to which 95% of the subsamples correlate at least 0.7 (Epskamp, Borsboom
            and Fried's CS coefficient). A NaN counts against it. Below 0.25, the order of the values means little.
    """

    statistic: str
    fractions: np.ndarray
    correlations: np.ndarray
    notes: tuple[str, ...]

    @property
    def coefficient(self) -> float:
        return float(self.fractions[np.logical_and.accumulate(stability_columns(self)["above"] >= 0.95)].max(initial=0))

    def to_frame(self) -> "pd.DataFrame":
        """A row per fraction: the correlations' `median` and 95% range, and the shares `above` 0.7 and `failed`."""
        import pandas as pd

        return pd.DataFrame(stability_columns(self)).set_index("dropped")

    def summary(self, *, notes: bool = True) -> str:
        """The same as text."""
        titles = {"lower": "2.5%", "upper": "97.5%", "above": "≥ 0.7"}
        cells = [
            [titles.get(k, k), *(f"{v:.2f}".replace("nan", "-") for v in vs)]
            for k, vs in stability_columns(self).items()
        ]
        title = f"Case-dropping stability of {printable(self.statistic)}: coefficient {self.coefficient:.2f}"
        return with_notes([title, "", *aligned(cells)], self.notes if notes else ())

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
    source, table = resampling_source(fit, "stability", resamples=resamples, seed=seed)
    found = find_statistic(source, statistic, by_name, standardised, groups)
    shares = np.unique(np.asarray(fractions, float))
    if not shares.size or not 0 < shares[0] <= shares[-1] < 1:
        raise InputError(f"fractions must be shares of the table to drop, between 0 and 1; got {fractions!r}.")
    whole = found(fit.theta[None])[0]
    if len(whole) < 3 or not np.ptp(whole) > 0:
        raise InputError(
            "Stability is a correlation, so the statistic needs three or more values that are not all equal."
        )
    rng, draws = np.random.default_rng(seed), [without(table, share) for share in shares]
    with Progress(progress) as display:
        counts = (draw(rng) for draw in draws for _ in range(resamples))
        thetas, further, statuses = resampled(source, counts, len(draws) * resamples, display)
    values, whole = found.limits(thetas, further), whole - whole.mean()
    notes = list(found.doubts)
    if causes := failures(statuses):
        notes.append(f"Subsamples that failed, and count as unstable: {causes}. {remedy_for_failures(source)}")
    if lacking := int(np.isinf(values).any(axis=1).sum()):
        notes.append(f"{lacking:,} subsamples lack a rare answer that this statistic needs, and count as unstable.")
    for doubt in found.doubts:
        warn(doubt)
    values[np.isinf(values)] = np.nan
    values = values - values.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(values, axis=1) * np.linalg.norm(whole)
    return Stability(
        statistic=found.title if standardised else found.name or found.title,
        fractions=shares,
        correlations=(values @ whole / np.where(lengths > 0, lengths, np.nan)).reshape(len(shares), resamples),
        notes=tuple(notes),
    )


def stability_columns(stability: Stability) -> dict[str, np.ndarray]:
    """The columns of its table, which has a row for each share of rows dropped."""
    lower, median, upper = quantiles = np.full((3, len(stability.fractions)), np.nan)
    some = ~np.isnan(stability.correlations).all(axis=1)
    quantiles[:, some] = np.nanquantile(stability.correlations[some], [0.025, 0.5, 0.975], axis=1)
    shares = {
        "above": (stability.correlations >= 0.7).mean(axis=1),
        "failed": np.isnan(stability.correlations).mean(axis=1),
    }
    return {"dropped": stability.fractions, "median": median, "lower": lower, "upper": upper, **shares}
