"""Whether groups' parameters differ, by studentised permutations.

Permuting rows makes the groups alike in every way, while the hypothesis is only that some parameters are. A group with
rarer answers has noisier estimates than its permuted copies, and a penalty shrinks them more. So each permutation's
estimates are shrunk alike, and divided by their own errors (Janssen 1997; Chung and Romano 2013).
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...data.dependence import numbered
from ...data.table import Table
from ...errors import InputError
from ...fitting import Fit
from ...fitting.recipe import kept_recipe
from ...models.builtin.pairwise import Pairwise
from ...runtime.progress import Progress
from ..group_tests import Findings, spans_groups
from ..joint_tests import HypothesisTest
from ..network import edge_weights, is_signed
from .refitting import failures, precisions, refits

_UNEQUAL_INFORMATION = 2  # the ratio, for a row, past which a lasso treats two groups differently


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
    """A parameter's statistic is Cochran's Q, over its mean across the permutations. An overall one sums those."""
    table = kept_recipe(pooled).problem.table
    blank = np.full(len(terms), np.nan)
    untested = Findings(dict.fromkeys(families, HypothesisTest(math.nan, 0, math.nan)), blank, blank, [])
    if not all(fit.converged for fit in fits):
        return untested._replace(notes=["Nothing was tested, since not every group's fit converged."])
    thetas, statuses = refits(pooled, _shuffles(table, group, count, seed), count * len(fits), progress)
    sound = (statuses == "converged").reshape(count, -1).all(axis=1)
    notes = [f"Left out {np.sum(~sound):,} of {count:,} permutations, in which a fit failed ({failures(statuses)})."]
    if not sound.any():
        return untested._replace(notes=notes)

    # The observed table is the first of the draws, and is treated like the others, which keeps the test exact.
    def all_counts() -> Iterator[np.ndarray]:
        yield from (table.counts * (group == g) for g in range(len(fits)))
        yield from _shuffles(table, group, count, seed)

    thetas = np.concatenate([[fit.theta for fit in fits], thetas])
    arrays = (thetas, *precisions(pooled, all_counts(), thetas, progress))
    draws, variances, retained = (a.reshape(count + 1, len(fits), -1)[np.append(True, sound)] for a in arrays)
    shrinkage = retained.min(axis=1, keepdims=True) / retained
    draws = draws * shrinkage
    variances = variances * shrinkage**2

    spread = _cochrans_q(draws, variances) * ~pooled.fixed
    spread /= spread.mean(axis=0).clip(1e-20)
    overall = {name: _test(spread[:, members].sum(axis=1)) for name, members in families.items()}
    if isinstance(pooled.model, Pairwise) and "edges" in families:
        strength = _test(_cochrans_q(*_strengths(pooled.model, draws, variances)))
        # The strengths can differ only if the edges do, and that test's level is the surer.
        overall["strength"] = strength._replace(p=max(strength.p, overall["edges"].p))
    p = np.array([math.nan if pooled.fixed[own].all() else _test(spread[:, own].sum(axis=1)).p for own in terms])
    return Findings(overall, p, blank, [] if sound.all() else notes, _selection_doubts(fits, variances[0]))


def _test(statistics: np.ndarray) -> HypothesisTest:
    # A permutation that gives the observed groups again must tie with them, despite the solvers' tolerance.
    return HypothesisTest(float(statistics[0]), 0, float(np.mean(statistics >= statistics[0] * (1 - 1e-4))))


def _cochrans_q(values: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The precision-weighted sum of squares between the groups, which are the second axis."""
    mean = np.average(values, axis=1, weights=1 / variances, keepdims=True)
    return np.sum((values - mean) ** 2 / variances, axis=1)


def _strengths(model: Pairwise, draws: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's Σ|weight| and about its variance, [draws, groups].

    Noise adds to a norm. So each edge's is replaced by its mean under as much noise as the noisiest group has, which is
    that of a noncentral χ variable.
    """
    from scipy.special import hyp1f1, poch

    index = model.definition.places.edges
    noise = np.sum(variances[..., index] * (index >= 0), axis=(-2, -1))
    # The permutations give the variances their scale, which H alone does not.
    squared_gaps = edge_weights(model, draws[1:, 1] - draws[1:, 0]) ** 2
    noise = noise * squared_gaps.mean(axis=0) / (noise[1:, 1] + noise[1:, 0]).mean(axis=0)
    dimensions = 1 if is_signed(model) else np.prod(np.array(model.sizes)[model.pairs] - 1, axis=1).clip(1)
    squares = edge_weights(model, draws) ** 2
    added = np.maximum((noise.max(axis=1, keepdims=True) - noise) / dimensions, 1e-8 * squares + 1e-30)
    norms = np.sqrt(2 * added) * poch(dimensions / 2, 0.5) * hyp1f1(-0.5, dimensions / 2, -squares / (2 * added))
    return norms.sum(axis=-1), noise.sum(axis=-1).clip(1e-30)


def _selection_doubts(fits: Sequence[Fit], variances: np.ndarray) -> tuple[str, ...]:
    """A warning if a lasso has far more to go on, row for row, in one group than in another."""
    selected = np.any([(fit.l1 > 0) | fit.left_out for fit in fits], axis=0)
    selected &= ~np.all([fit.left_out for fit in fits], axis=0)
    for_a_row = variances[:, selected] * np.array([[fit.n] for fit in fits])
    uneven = for_a_row.max(axis=0) > _UNEQUAL_INFORMATION * for_a_row.min(axis=0)
    return (_UNEVEN_SELECTION,) if uneven.any() else ()


_UNEVEN_SELECTION = (
    "Some answers are much rarer in one group, where the lasso then drops edges that it keeps in another. The tests "
    "take that for a difference, and reject too often. Compare the groups without a lasso, with --l2 1 (l2=1) if need "
    "be."
)
