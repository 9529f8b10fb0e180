"""Ways to resample a table. Each gives new counts for its rows, so that weights, clusters and y follow them."""

from collections.abc import Callable

import numpy as np

from ..data.table import Table
from ..errors import InputError, plural
from .survey import summing

Draw = Callable[[np.random.Generator], np.ndarray]


def unit_name(table: Table) -> str:
    design = table.dependence
    unit = f"blocks of {design.lags + 1} rows" if design.lags else "rows" if design.clusters is None else "clusters"
    return unit + " within strata" * (design.strata is not None)


def _units(table: Table, purpose: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Those of `Dependence.units`, and each row's count when its unit is drawn once."""
    clustered = table.dependence.clusters is not None
    unit, stratum, copies = table.dependence.units(table.counts if clustered else table.whole_counts(purpose))
    return unit, stratum, copies.astype(np.int64), table.counts if clustered else np.ones(len(unit))


def with_replacement(table: Table) -> Draw:
    """Rows or clusters; n − 1 of a stratum's n, weighted up (Rao and Wu); or circular blocks of rows in time order."""
    n, design = len(table.x), table.dependence
    if design.lags:
        block = np.arange(design.lags + 1)
        return lambda rng: np.bincount(
            (rng.integers(n, size=(-(-n // len(block)), 1)) + block).ravel()[:n] % n, None, n
        )
    unit, stratum, copies, each = _units(table, "A bootstrap")
    members = np.split(np.argsort(stratum, kind="stable"), np.cumsum(np.bincount(stratum))[:-1])

    sizes = [copies.sum()] if design.sampled is None else design.sampled.round().astype(np.int64)

    def draw(rng: np.random.Generator) -> np.ndarray:
        times = np.zeros(len(stratum))
        for own, size in zip(members, sizes, strict=True):
            drawn = size - (design.strata is not None)
            if not drawn:  # A stratum's only unit counts twice or not at all, which varies as the sandwich takes it to.
                times[own] = 2 * rng.integers(2)
                continue
            # Units that have no row in the table are drawn too, as one last category.
            absent = [size - copies[own].sum()] if size > copies[own].sum() else []
            times[own] = rng.multinomial(drawn, np.append(copies[own], absent) / size)[: len(own)] * (size / drawn)
        return times[unit] * each

    return draw


def without(table: Table, fraction: float) -> Draw:
    """The table less that fraction of its rows or clusters, or less one stretch of its time."""
    n = len(table.x)
    if table.dependence.lags:
        return lambda rng: np.roll(np.arange(n) < max(round(n * (1 - fraction)), 2), rng.integers(n)) * 1.0
    unit, _, copies, each = _units(table, "Case-dropping")
    if copies.sum() >= 10**9:
        raise InputError("Case-dropping takes at most a billion counted rows.")
    kept = max(round(copies.sum() * (1 - fraction)), 2)
    return lambda rng: (
        rng.multivariate_hypergeometric(copies, kept, method="count" if copies.max() == 1 else "marginals")[unit] * each
    )


def merged_weights(table: Table, counts: np.ndarray) -> np.ndarray:
    """Each distinct row's weight under new counts, with the sampling weights rescaled to mean 1."""
    weights = np.bincount(table.unique_rows[1], counts * table.weights)
    return weights * (counts.sum() / weights.sum())


def fold_weights(table: Table, folds: int, rng: np.random.Generator) -> np.ndarray:
    """Each fold's share of each distinct row's weight, [folds, rows]."""
    design, rows = table.dependence, np.arange(len(table.x))
    unit, stratum, _ = design.units(table.counts)
    split = design.clusters is None and design.lags is None and table.counts.max() > 1 and not (table.counts % 1).any()
    if (count := table.n if split else len(stratum)) < folds:
        noun = "row" if design.clusters is None else "cluster"
        raise InputError(f"There are {folds} folds, but only {plural(count, noun)}. Lower --folds (folds=).")
    if split:  # a counted row's copies are separate observations
        parts = rng.multinomial(table.counts.astype(np.int64), np.full(folds, 1 / folds)).T
        held = np.array([np.bincount(table.unique_rows[1], part * table.weights) for part in parts])
        return held[held.any(axis=1)]
    if design.lags is not None:
        fold = rows * folds // len(rows)
    else:  # dealt in turn, stratum by stratum
        fold = (np.argsort(np.lexsort([rng.random(len(stratum)), stratum])) % folds)[unit]
    return summing(table, fold, table.counts * table.weights, folds).toarray()
