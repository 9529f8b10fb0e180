"""Whether groups' parameters differ, by Wald tests or by permutations."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..data.dependence import numbered
from ..data.table import Table
from ..engine.progress import Progress
from ..errors import InputError
from ..fitting import Fit
from ..fitting.survey import small_sample_factor, stratum_sizes
from ..models.pairwise import Pairwise
from .inference import HypothesisTest, quadratic_test
from .network import edge_weights
from .refitting import failures, refits

_MOST_JOINT = 8_000  # contrasts in one Wald test


class Findings(NamedTuple):
    """The `overall` tests by name. Per term, a p-value and for two groups the error of their difference."""

    overall: dict[str, HypothesisTest]
    p: np.ndarray
    se: np.ndarray
    notes: list[str]


def spans_groups(table: Table, group: np.ndarray) -> bool:
    """Whether some cluster has rows in two groups, as when the same people answer twice."""
    clusters = table.dependence.clusters
    return clusters is not None and len(np.unique(clusters * (group.max() + 1) + group)) > int(clusters.max()) + 1


def _contrast_covariance(fits: Sequence[Fit], table: Table, group: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The function from some parameters to the covariance of their differences from the first group's."""
    if not spans_groups(table, group):
        from scipy.linalg import block_diag

        def independent(own: np.ndarray) -> np.ndarray:
            first, *others = (fit.cov[np.ix_(own, own)] for fit in fits)
            return np.tile(first, (len(others),) * 2) + block_diag(*others)

        return independent
    unit, stratum, copies = table.dependence.units(table.counts)
    moves = np.array([fit._uncertainty.influences(unit[group == g], len(stratum)) for g, fit in enumerate(fits)])
    moves = (moves[1:] - moves[0]) * math.sqrt(
        small_sample_factor(table, moves.shape[1]) if table.dependence.small_sample else 1
    )
    if table.dependence.strata is not None:
        for h, (factor, centring) in enumerate(zip(*stratum_sizes(stratum, copies), strict=True)):
            own = moves[..., stratum == h]
            moves[..., stratum == h] = (own - own.mean(axis=-1, keepdims=True) * (centring > 0)) * math.sqrt(factor)
    return lambda own: (flat := moves[:, own].reshape(-1, len(stratum))) @ flat.T


def by_wald(
    fits: Sequence[Fit], table: Table, group: np.ndarray, terms: Sequence[np.ndarray], families: dict[str, np.ndarray]
) -> Findings:
    covariance, thetas = _contrast_covariance(fits, table, group), np.array([fit.theta for fit in fits])
    sound, notes = np.all([fit.se > 0 for fit in fits], axis=0), []

    def test(own: np.ndarray) -> HypothesisTest:
        df = len(own) * (len(fits) - 1)
        if not 0 < df <= _MOST_JOINT or not sound[own].all():
            return HypothesisTest(math.nan, df, math.nan)
        statistic, p = quadratic_test((thetas[1:, own] - thetas[0, own]).ravel(), covariance(own))
        return HypothesisTest(statistic, df, p)

    overall = {name: test(np.flatnonzero(members & sound)) for name, members in families.items()}
    if lacking := np.sum(families["all"] & ~sound):
        notes.append(f"Parameters that lack a standard error in some group, and so are not tested: {lacking:,}.")
    if any(math.isnan(found.p) and found.df for found in overall.values()):
        notes.append("There are too many parameters for an overall Wald test on these data. Use --test permutation.")
    if table.dependence.lags:
        notes.append(
            "The tests take the groups as independent of each other, as they are if each is a long stretch of time."
        )
    paired = [len(fits) == 2 and len(own) == 1 and sound[own[0]] for own in terms]
    se = [math.sqrt(covariance(own)[0, 0]) if single else math.nan for own, single in zip(terms, paired, strict=True)]
    return Findings(overall, np.array([test(own).p for own in terms]), np.array(se), notes)


def _mixing(cell: np.ndarray, group: np.ndarray) -> np.ndarray:
    """For each row, the share of its cell that is in other groups."""
    both = numbered(cell * (group.max() + 1) + group)
    return 1 - np.bincount(both)[both] / np.bincount(cell)[cell]


def _shuffles(table: Table, group: np.ndarray, count: int, seed: int) -> Iterator[np.ndarray]:
    """Each group's counts in turn, for each of `count` permutations, which exchange units' labels within cells.

    A cluster within one group is a unit, and its cell is its stratum. One that spans groups is a cell of its rows.
    """
    design, rows, amount = table.dependence, np.arange(len(group)), table.counts
    if design.lags is not None:
        raise InputError("Rows in time order cannot be permuted. Use --test wald, without a penalty.")
    if design.clusters is None or spans_groups(table, group):
        rows = np.searchsorted(table.positions, table.expanded("A permutation test").positions)
        amount = np.ones(len(rows))
    own = np.arange(len(rows))
    cluster, stratum = (
        none if a is None else a[rows] for a, none in [(design.clusters, own), (design.strata, 0 * own)]
    )
    mixed = _mixing(cluster, group[rows]) > 0
    if _mixing(stratum, group[rows]).mean() < _mixing(0 * own, group[rows]).mean() / 2:
        stratum = 0 * own  # the groups are all but made of strata, within which nothing would move
    unit = numbered(np.where(mixed, -1 - own, cluster))
    cell, label, rng = *np.zeros((2, unit.max() + 1), int), np.random.default_rng(seed)
    cell[unit], label[unit] = np.where(mixed, -1 - cluster, stratum), group[rows]
    in_order = np.argsort(cell, kind="stable")
    for _ in range(count):
        label[in_order] = label[np.lexsort([rng.random(len(cell)), cell])]
        yield from (np.bincount(rows, amount * (label[unit] == g), len(group)) for g in range(group.max() + 1))


def by_permutation(
    fits: Sequence[Fit],
    pooled: Fit,
    group: np.ndarray,
    terms: Sequence[np.ndarray],
    families: dict[str, np.ndarray],
    count: int,
    seed: int,
    progress: Progress,
) -> Findings:
    """Each statistic is a variance between the groups. An overall one sums the parameters', each over its own mean."""
    table, blank = pooled._recipe.problem.table, np.full(len(terms), np.nan)
    untested = Findings(dict.fromkeys(families, HypothesisTest(math.nan, 0, math.nan)), blank, blank, [])
    if not all(fit.converged for fit in fits):
        return untested._replace(notes=["Nothing was tested, since not every group's fit converged."])
    thetas, statuses = refits(pooled, _shuffles(table, group, count, seed), count * len(fits), progress)
    sound = (statuses == "converged").reshape(count, -1).all(axis=1)
    notes = [f"Left out {np.sum(~sound):,} of {count:,} permutations, in which a fit failed ({failures(statuses)})."]
    if not sound.any():
        return untested._replace(notes=notes)
    # The observed table is the first of the draws, and is treated like the others, which keeps the test exact.
    draws = np.concatenate([[[fit.theta for fit in fits]], thetas.reshape(count, len(fits), -1)[sound]])
    shares = np.array([fit.n for fit in fits]) / table.n

    def between(values: np.ndarray) -> np.ndarray:
        return shares @ (values - (shares @ values)[:, None]) ** 2

    def test(statistics: np.ndarray) -> HypothesisTest:
        # A permutation that gives the observed groups again must tie with them, despite the solvers' tolerance.
        return HypothesisTest(float(statistics[0]), 0, float(np.mean(statistics >= statistics[0] * (1 - 1e-4))))

    spread = between(draws)
    spread /= spread.mean(axis=0).clip(1e-20)
    overall = {name: test(spread[:, members].sum(axis=1)) for name, members in families.items()}
    if isinstance(pooled.model, Pairwise) and "edges" in families:
        overall["strength"] = test(between(abs(edge_weights(pooled.model, draws)).sum(axis=-1, keepdims=True))[:, 0])
    p = np.array([math.nan if pooled.fixed[own].all() else test(spread[:, own].sum(axis=1)).p for own in terms])
    return Findings(overall, p, blank, notes * (not sound.all()))
