"""How a table's rows depend on each other: through clusters, strata, or their order in time.

A sampling unit is what was drawn independently: a cluster if there are clusters, and otherwise a row.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import InputError, plural
from ..keywords import Keyword, keyword_name
from ..notes import Note, Remedy, Topic

MOST_LAGS = 10_000
# Autocorrelations come from the table's first rows: as many as hold this many cells, but at least this many rows.
_LEADING_CELLS = 2**19
_LEADING_ROWS = 2000
_FEWEST_ROWS_TO_JUDGE = 100  # for a note on serial dependence


@dataclass(frozen=True)
class Dependence:
    """The sampling design, on which the standard errors depend.

    Attributes:
        clusters: each row's cluster, numbered from 0, or None.
        strata: each row's stratum, numbered from 0, or None.
        lags: for rows in time order, how many lags the errors span. Otherwise None.
        small_sample: True if the errors are widened by a small-sample factor.
        sampled: the number of sampling units drawn from each stratum, including those that have no row in this table.
            Those add a score of zero, so that a subpopulation's errors allow for the chance of falling outside it.
    """

    clusters: np.ndarray | None = None
    strata: np.ndarray | None = None
    lags: int | None = None
    small_sample: bool = False
    sampled: np.ndarray | None = None

    @property
    def independent(self) -> bool:
        """True if the rows are a simple random sample."""
        return self.clusters is None and self.strata is None and self.lags is None

    def of_rows(self, rows: Any) -> "Dependence":
        """The design of these rows alone, with their clusters and strata numbered from 0 again."""
        clusters = None if self.clusters is None else numbered(self.clusters[rows])
        strata = None if self.strata is None else numbered(self.strata[rows])
        sampled = self.sampled
        if sampled is not None and self.strata is not None:
            sampled = sampled[np.unique(self.strata[rows])]
        return replace(self, clusters=clusters, strata=strata, sampled=sampled)

    def units(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's sampling unit, [N]; each unit's stratum, [U]; and how many equal units each stands for, [U]."""
        unit_of_row = np.arange(len(counts)) if self.clusters is None else self.clusters
        stratum_of_unit = np.zeros(unit_of_row.max() + 1, int)
        stratum_of_unit[unit_of_row] = 0 if self.strata is None else self.strata
        copies = counts if self.clusters is None else np.ones(len(stratum_of_unit))
        return unit_of_row, stratum_of_unit, copies

    def settings(self) -> dict[str, Any]:
        """The design as a result's `settings` record it, with the numbers of clusters and strata."""
        return {
            "clusters": None if self.clusters is None else int(self.clusters.max()) + 1,
            "strata": None if self.strata is None else int(self.strata.max()) + 1,
            "lags": self.lags,
            "small_sample": self.small_sample,
        }


def numbered(labels: np.ndarray) -> np.ndarray:
    """The labels replaced by 0, 1, 2…, in their sorted order."""
    return np.unique(labels, return_inverse=True)[1]


def describe_errors(settings: Any) -> str:
    """The kind of standard errors that a result with these settings has, in words."""
    if settings.get("errors"):
        return str(settings["errors"])
    parts = []
    if settings.get("clusters"):
        parts.append(plural(settings["clusters"], "cluster"))
    if settings.get("strata"):
        parts.append(f"{settings['strata']:,} strata")
    if settings.get("lags") is not None:
        parts.append(f"rows in time order ({plural(settings['lags'], 'lag')})")
    return f"sandwich standard errors for {' in '.join(parts)}" if parts else "sandwich standard errors"


def checked_dependence(
    given: Dependence, x: np.ndarray, counts: np.ndarray, notes: list[str], sample: Any = None
) -> Dependence:
    """The design of the table's rows, with clusters nested in strata and `lags="auto"` resolved.

    Args:
        given: the design of all the source's rows, dropped or not, with −1 for a missing cluster or stratum.
        x, counts: the states and the counts of the table's rows.
        sample: a mask of the source's rows that are in the table, and the counts of all the source's rows. If None,
            the table has all the source's rows.
    """
    kept, source_counts = (slice(None), counts) if sample is None else sample
    if given.lags is not None:
        return replace(given, lags=_resolved_lags(given, x, counts))
    if given.strata is not None:
        given = _stratified(given, given.strata, source_counts, notes)
    design = given.of_rows(kept)
    if design.clusters is not None and design.clusters.max() == 0:
        raise InputError("All rows are in one cluster, so there is no variation between clusters. Give two or more.")
    singletons = 0 if design.sampled is None else int(np.sum(design.sampled < 2))
    if singletons:
        notes.append(
            f"Strata with a single {'row' if design.clusters is None else 'cluster'}: {singletons:,}. They are centred "
            "on the overall mean, which errs towards larger standard errors."
        )
    return design


def _stratified(given: Dependence, strata: np.ndarray, counts: np.ndarray, notes: list[str]) -> Dependence:
    """The design with each stratum's sampling units counted, and its clusters told apart from other strata's."""
    drawn = (counts > 0) & (strata >= 0)
    if given.clusters is None:
        return replace(given, sampled=np.bincount(strata[drawn], counts[drawn]))
    drawn &= given.clusters >= 0
    label_count = int(given.clusters.max()) + 1
    nested = strata.astype(np.int64) * label_count + given.clusters
    drawn_clusters = np.unique(nested[drawn])
    if len(drawn_clusters) > len(np.unique(given.clusters[drawn])):
        notes.append("Cluster labels recur across strata. Each stratum's are taken as different clusters.")
    return replace(given, clusters=nested, sampled=np.bincount(drawn_clusters // label_count))


def _resolved_lags(given: Dependence, x: np.ndarray, counts: np.ndarray) -> int:
    lags: Any = given.lags
    if given.clusters is not None or given.strata is not None:
        raise InputError(
            f"Give {keyword_name('lags')} for one series in time order, or {keyword_name('clusters')} for many "
            "independent series, not both."
        )
    if (counts != 1).any():
        raise InputError(
            f"{keyword_name('lags')} needs one row per time step, but counts repeat rows. "
            "Write each step on its own row."
        )
    most_lags = min(len(x) // 2, MOST_LAGS)
    if isinstance(lags, str) and lags == "auto":
        # Andrews's (1991) bandwidth for Bartlett's kernel, for the most persistent series. It is infinite at ρ = 1.
        rho = min(abs(_autocorrelations(x)).max(), 0.99)
        bandwidth = 1.1447 * (4 * rho**2 / (1 - rho**2) ** 2 * len(x)) ** (1 / 3)
        return min(math.ceil(bandwidth), most_lags)
    if isinstance(lags, bool) or not isinstance(lags, int | np.integer) or not 0 <= lags <= most_lags:
        raise InputError(
            f'{keyword_name("lags")} must be "auto" or a whole number from 0 to {most_lags:,} for this table; '
            f"got {lags!r}."
        )
    return int(lags)


def _leading_rows(x: np.ndarray) -> np.ndarray:
    return x[: max(_LEADING_CELLS // x.shape[1], _LEADING_ROWS)]


def _autocorrelations(x: np.ndarray) -> np.ndarray:
    """The lag-1 autocorrelation of each column and of the row sum, [D + 1]. A missing cell has its column's mean."""
    x = _leading_rows(x)
    observed = x >= 0
    means = (x * observed).sum(axis=0) / observed.sum(axis=0).clip(1)
    centred = (x - means).astype(np.float32) * observed
    series = np.column_stack([centred, centred.sum(axis=1)])
    return np.einsum("nd,nd->d", series[1:], series[:-1]) / np.einsum("nd,nd->d", series, series).clip(1e-6)


def serial_note(x: np.ndarray, counts: np.ndarray, names: list[str]) -> list[str]:
    """A note if neighboring rows are correlated, and not merely because the table is sorted by its columns."""
    if len(x) < _FEWEST_ROWS_TO_JUDGE or not counts.min() == counts.max() == 1:
        return []
    leading = _leading_rows(x)
    rows = len(leading)
    rho = _autocorrelations(x)
    # An autocorrelation must be five standard errors from zero, and at least 0.1. For a rare state it is far from
    # normal, since two neighbors by chance would pass any z test, so it must also amount to eight pairs of neighbors.
    rarer_counts = np.append(np.minimum((leading > 0).sum(axis=0), (leading == 0).sum(axis=0)), rows)
    thresholds = np.maximum(max(5 / math.sqrt(rows), 0.1), 8 / rarer_counts.clip(1))
    rho = np.where(abs(rho) > thresholds, rho, 0)
    if not rho.any() or _is_sorted(x[:: math.ceil(len(x) / rows)]):
        return []
    worst = int(abs(rho).argmax())
    series_name = [*map(repr, names), "the sum score"][worst]
    finding = (
        f"The rows look serially dependent: the lag-1 autocorrelation of {series_name} is {rho[worst]:.2f}, and the "
        "errors assume independent rows."
    )
    remedy = Remedy(
        "For rows in time order use {}, or for groups of related rows {}. If the table is merely sorted, ignore this.",
        Keyword("lags", "auto"),
        Keyword("clusters"),
    )
    return [Note(finding, remedy, topic=Topic.SERIAL_DEPENDENCE)]


def _is_sorted(x: np.ndarray) -> bool:
    """True if some column, or the row sum, changes down the rows but only ever in one direction."""
    changes = np.diff(np.column_stack([x, x.sum(axis=1)]), axis=0)
    is_monotone = (changes >= 0).all(axis=0) | (changes <= 0).all(axis=0)
    return bool(np.any(is_monotone & changes.any(axis=0)))
