"""Whether groups' parameters differ, by Wald tests."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..data.table import Table
from ..fitting import Fit
from ..fitting.fit_errors import FitErrors
from ..fitting.recipe import kept_recipe
from ..inference.known import Known
from ..inference.reference import Reference
from ..inference.survey import small_sample_factor, stratum_factors
from ..limits import limits
from .joint_tests import HypothesisTest, joint_test


class Findings(NamedTuple):
    """The `overall` tests by name. Per term, a p-value and for two groups the error of their difference.

    `doubts` are notes that deserve a warning.
    """

    overall: dict[str, HypothesisTest]
    p: np.ndarray
    se: np.ndarray
    notes: list[str]
    doubts: tuple[str, ...] = ()


def spans_groups(table: Table, group: np.ndarray) -> bool:
    """Whether some cluster has rows in two groups, as when the same people answer twice."""
    clusters = table.dependence.clusters
    return clusters is not None and len(np.unique(clusters * (group.max() + 1) + group)) > int(clusters.max()) + 1


def _shared_moves(fits: Sequence[Fit], table: Table, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What each of K shared units adds to each group's θ̂, [groups, P, K], and the factors [K] on their products.

    The groups' estimates covary through a cluster that spans them, and through a stratum, whose units are centred
    together.
    """
    design = table.dependence
    unit, stratum, _ = design.units(table.counts)
    factor, centring = stratum_factors(design)
    shared = [(unit, factor[stratum])] if spans_groups(table, group) else []
    if design.strata is not None:
        shared.append((stratum[unit], -centring))
    moves = []
    for g, fit in enumerate(fits):
        assert isinstance(fit.errors, FitErrors)
        parts = [fit.errors.influences(labels[group == g], len(factors)) for labels, factors in shared]
        moves.append(np.hstack([np.zeros((len(fit.theta), 0)), *parts]))
        if design.small_sample:
            moves[-1] *= math.sqrt(small_sample_factor(kept_recipe(fit).problem.table, int(np.sum(~fit.fixed))))
    return np.array(moves), np.concatenate([[], *(factors for _, factors in shared)])


def _differences(fits: Sequence[Fit], table: Table, group: np.ndarray) -> Callable[[np.ndarray], Known]:
    """The function from some parameters to the uncertainty of their differences from the first group's."""
    from scipy.linalg import block_diag

    moves, factors = _shared_moves(fits, table, group)

    def from_first(matrix: np.ndarray, size: int) -> np.ndarray:
        """The covariance of the differences, from that of all the groups' estimates in turn."""
        rows = matrix[size:] - np.tile(matrix[:size], (len(fits) - 1, 1))
        return rows[:, size:] - np.tile(rows[:, :size], len(fits) - 1)

    def uncertainty(own: np.ndarray) -> Known:
        each = [fit.errors.of_parameters(own) for fit in fits]
        flat = moves[:, own].reshape(len(fits) * len(own), -1)
        within = np.kron(np.eye(len(fits), dtype=bool), np.ones((len(own), len(own)), bool))
        cov = np.where(within, block_diag(*(errors.cov for errors in each)), flat * factors @ flat.T)
        working = block_diag(*(errors.working for errors in each))
        terms = np.hstack([-np.tile(np.eye(len(own)), (len(fits) - 1, 1)), np.eye(len(cov) - len(own))])
        reference = Reference(*np.hstack([errors.reference for errors in each])).of_combinations(terms, cov.diagonal())
        return Known(from_first(cov, len(own)), from_first(working, len(own)), reference)

    return uncertainty


def by_wald(
    fits: Sequence[Fit], table: Table, group: np.ndarray, terms: Sequence[np.ndarray], families: dict[str, np.ndarray]
) -> Findings:
    differences = _differences(fits, table, group)
    thetas = np.array([fit.debiased for fit in fits])
    sound = np.all([fit.se > 0 for fit in fits], axis=0)

    def test(own: np.ndarray) -> HypothesisTest:
        df = len(own) * (len(fits) - 1)
        if not 0 < df <= limits().joint_test_parameters or not sound[own].all():
            return HypothesisTest(math.nan, df, math.nan)
        return joint_test((thetas[1:, own] - thetas[0, own]).ravel(), differences(own))

    overall = {name: test(np.flatnonzero(members & sound)) for name, members in families.items()}
    notes = [f"For {name}: {note}" for name, found in overall.items() for note in found.notes]
    if lacking := np.sum(families["all"] & ~sound):
        notes.append(f"Parameters that lack a standard error in some group, and so are not tested: {lacking:,}.")
    if any(math.isnan(found.p) and found.df for found in overall.values()):
        notes.append("There are too many parameters for an overall Wald test on these data. Use --test permutation.")
    if table.dependence.lags:
        notes.append(
            "The tests take the groups as independent of each other, as they are if each is a long stretch of time."
        )
    paired = [len(fits) == 2 and len(own) == 1 and sound[own[0]] for own in terms]
    variances = [differences(own).cov[0, 0] if one else math.nan for own, one in zip(terms, paired, strict=True)]
    return Findings(overall, np.array([test(own).p for own in terms]), np.sqrt(np.maximum(variances, 0)), notes)
