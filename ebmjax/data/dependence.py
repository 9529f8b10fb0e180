"""How a table's rows depend on each other: clusters, strata, or order in time."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import InputError, plural
from ..notes import Note, Topic

_SAMPLED_CELLS = 2**19  # of the table's start, from which autocorrelations are taken
MOST_LAGS = 10_000


@dataclass(frozen=True)
class Dependence:
    """`clusters` and `strata` number the rows' own from 0. `lags` is not None for rows in time order.

    `sampled` counts the units that were drawn from each stratum, with those that have no row in this table. They add a
    score of zero, so that a subpopulation's errors allow for the chance that a unit falls outside it.
    """

    clusters: np.ndarray | None = None
    strata: np.ndarray | None = None
    lags: int | None = None
    small_sample: bool = False
    sampled: np.ndarray | None = None

    @property
    def independent(self) -> bool:
        return self.clusters is None and self.strata is None and self.lags is None

    def of_rows(self, rows: Any) -> "Dependence":
        clusters, strata = (None if a is None else numbered(a[rows]) for a in (self.clusters, self.strata))
        sampled = self.sampled
        if sampled is not None and self.strata is not None:
            sampled = sampled[np.unique(self.strata[rows])]
        return replace(self, clusters=clusters, strata=strata, sampled=sampled)

    def units(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What was sampled independently: each row's unit, and per unit its stratum and how many it stands for."""
        unit = np.arange(len(counts)) if self.clusters is None else self.clusters
        stratum = np.zeros(unit.max() + 1, int)
        stratum[unit] = 0 if self.strata is None else self.strata
        return unit, stratum, counts if self.clusters is None else np.ones(len(stratum))

    def settings(self) -> dict[str, Any]:
        """As a result records it."""
        counted = {name: getattr(self, name) for name in ("clusters", "strata")}
        sizes = {name: None if labels is None else int(labels.max()) + 1 for name, labels in counted.items()}
        return {**sizes, "lags": self.lags, "small_sample": self.small_sample}


def numbered(labels: np.ndarray) -> np.ndarray:
    return np.unique(labels, return_inverse=True)[1]


def describe_errors(settings: Any) -> str:
    """The kind of standard errors that `Dependence.settings` give, in words."""
    if settings.get("errors"):
        return str(settings["errors"])
    parts = [plural(settings["clusters"], "cluster")] if settings.get("clusters") else []
    parts += [f"{settings['strata']:,} strata"] if settings.get("strata") else []
    parts += [f"rows in time order ({plural(settings['lags'], 'lag')})"] if settings.get("lags") is not None else []
    return "sandwich standard errors" + (f" for {' in '.join(parts)}" if parts else "")


def checked_dependence(
    given: Dependence, x: np.ndarray, counts: np.ndarray, notes: list[str], sample: Any = None
) -> Dependence:
    """The design of the table's rows, with clusters nested in strata and `lags="auto"` resolved.

    `x` and `counts` are the table's. `given` labels all the source's rows, with −1 for a blank, and `sample` is a mask
    of those that are in the table, and the counts of them all.
    """
    kept, source_counts = (slice(None), counts) if sample is None else sample
    if given.lags is not None:
        return replace(given, lags=_lags(given, x, counts))
    if given.strata is not None:
        given = _stratified(given, given.strata, source_counts, notes)
    design = given.of_rows(kept)
    if design.clusters is not None and design.clusters.max() == 0:
        raise InputError("All rows are in one cluster, so there is no variation between clusters. Give two or more.")
    if design.sampled is not None and (alone := int(np.sum(design.sampled < 2))):
        notes.append(
            f"Strata with a single {'row' if design.clusters is None else 'cluster'}: {alone:,}. They are centred on "
            "the overall mean, which errs towards larger standard errors."
        )
    return design


def _stratified(given: Dependence, strata: np.ndarray, counts: np.ndarray, notes: list[str]) -> Dependence:
    """With each stratum's units counted, and its clusters told apart from those of other strata."""
    drawn = (counts > 0) & (strata >= 0)
    if given.clusters is None:
        return replace(given, sampled=np.bincount(strata[drawn], counts[drawn]))
    drawn &= given.clusters >= 0
    width = int(given.clusters.max()) + 1
    nested = strata.astype(np.int64) * width + given.clusters
    units = np.unique(nested[drawn])
    if len(units) > len(np.unique(given.clusters[drawn])):
        notes.append("Cluster labels recur across strata. Each stratum's are taken as different clusters.")
    return replace(given, clusters=nested, sampled=np.bincount(units // width))


def _lags(given: Dependence, x: np.ndarray, counts: np.ndarray) -> int:
    lags: Any = given.lags
    if given.clusters is not None or given.strata is not None:
        raise InputError("Give lags for one series in time order, or clusters for many independent series, not both.")
    if (counts != 1).any():
        raise InputError("lags needs one row per time step, but counts repeat rows. Write each step on its own row.")
    most = min(len(x) // 2, MOST_LAGS)
    if isinstance(lags, str) and lags == "auto":
        # Andrews's (1991) bandwidth for Bartlett's kernel, for the most persistent series.
        rho = min(abs(_autocorrelations(x)).max(), 0.99)
        return min(math.ceil(1.1447 * (4 * rho**2 / (1 - rho**2) ** 2 * len(x)) ** (1 / 3)), most)
    if isinstance(lags, bool) or not isinstance(lags, int | np.integer) or not 0 <= lags <= most:
        raise InputError(f'lags must be "auto" or a whole number from 0 to {most:,} for this table; got {lags!r}.')
    return int(lags)


def _series(x: np.ndarray) -> np.ndarray:
    """The table's first rows, centred and with 0 in missing cells, and their sum as a last column."""
    x = x[: max(_SAMPLED_CELLS // x.shape[1], 2000)]
    seen = x >= 0
    centred = (x - (x * seen).sum(axis=0) / seen.sum(axis=0).clip(1)).astype(np.float32) * seen
    return np.column_stack([centred, centred.sum(axis=1)])


def _autocorrelations(x: np.ndarray) -> np.ndarray:
    z = _series(x)
    return np.einsum("nd,nd->d", z[1:], z[:-1]) / np.einsum("nd,nd->d", z, z).clip(1e-6)


def serial_note(x: np.ndarray, counts: np.ndarray, names: list[str]) -> list[str]:
    """A note if neighboring rows are correlated, and not merely because the table is sorted by its columns."""
    if len(x) < 100 or not counts.min() == counts.max() == 1:
        return []
    rho, rows = _autocorrelations(x), min(len(x), max(_SAMPLED_CELLS // x.shape[1], 2000))
    # A rare state's autocorrelation is far from normal: two chance neighbors would pass any z test.
    rarer = np.append(np.minimum((x[:rows] > 0).sum(axis=0), (x[:rows] == 0).sum(axis=0)), rows)
    rho = np.where(abs(rho) > np.maximum(max(5 / math.sqrt(rows), 0.1), 8 / rarer.clip(1)), rho, 0)
    if not rho.any():
        return []
    spread = x[:: -(-len(x) // rows)]
    steps = np.diff(np.column_stack([spread, spread.sum(axis=1)]), axis=0)
    if np.any(((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)) & steps.any(axis=0)):
        return []
    where = [*map(repr, names), "the sum score"][worst := int(abs(rho).argmax())]
    finding = (
        f"The rows look serially dependent: the lag-1 autocorrelation of {where} is {rho[worst]:.2f}, and the errors "
        "assume independent rows."
    )
    remedy = (
        'For rows in time order use --lags auto (lags="auto"), or for groups of related rows --clusters. If the table '
        "is merely sorted, ignore this."
    )
    return [Note(finding, remedy, topic=Topic.SERIAL_DEPENDENCE)]
