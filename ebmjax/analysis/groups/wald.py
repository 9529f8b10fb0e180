"""Wald tests of whether groups' parameters differ."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...fitting import Fit
from ...fitting.recipe import Recipe
from ...fitting.result.fit_errors import FitErrors
from ...inference.known import Known
from ...inference.reference import Reference
from ...inference.survey import small_sample_factor, stratum_factors
from ...keywords import Keyword
from ...limits import limits
from ...notes import Note, Remedy, Topic
from ..hypothesis_tests.joint import HypothesisTest, joint_test
from .grouping import Grouping
from .terms import Findings, Terms

_USE_PERMUTATIONS = Remedy("Use {}.", Keyword("test", "permutation"))


def by_wald(fits: Sequence[Fit], recipe: Recipe, grouping: Grouping, terms: Terms) -> Findings:
    """Test each term, and each family of parameters, by the covariance of the groups' differences."""
    errors_of_differences = _errors_of_differences(fits, grouping)
    thetas = np.array([fit.debiased for fit in fits])
    has_error = np.all([fit.se > 0 for fit in fits], axis=0)

    def test(places: np.ndarray) -> HypothesisTest:
        df = len(places) * (len(fits) - 1)
        if not 0 < df <= limits().joint_test_parameters or not has_error[places].all():
            return HypothesisTest(math.nan, df, math.nan)
        return joint_test((thetas[1:, places] - thetas[0, places]).ravel(), errors_of_differences(places))

    def variance(places: np.ndarray) -> float:
        is_one_difference = len(fits) == 2 and len(places) == 1 and has_error[places[0]]
        return errors_of_differences(places).cov[0, 0] if is_one_difference else math.nan

    overall = {name: test(np.flatnonzero(members & has_error)) for name, members in terms.families.items()}
    notes = _penalty_notes(recipe)
    notes += [f"For {name}: {note}" for name, result in overall.items() for note in result.notes]
    if lacking := np.sum(terms.families["all"] & ~has_error):
        notes.append(f"Parameters that lack a standard error in some group, and so are not tested: {lacking:,}.")
    if any(math.isnan(result.p) and result.df for result in overall.values()):
        notes.append(Note("There are too many parameters for an overall Wald test on these data.", _USE_PERMUTATIONS))
    if grouping.table.dependence.lags:
        notes.append(
            "The tests take the groups as independent of each other, as they are if each is a long stretch of time."
        )
    p = np.array([test(places).p for places in terms.places])
    se = np.sqrt(np.maximum([variance(places) for places in terms.places], 0))
    return Findings(overall, p, se, notes)


def _penalty_notes(recipe: Recipe) -> list[str]:
    notes = []
    if recipe.procedure.traits.selects:
        notes.append(
            "The terms shown and tested are each group's debiased estimates. Each group's fit has its selected network."
        )
    if recipe.problem.ridge.any():
        finding = "A penalty shrinks a smaller group more, and Wald tests take that for a difference."
        notes.append(Note(finding, _USE_PERMUTATIONS, Topic.UNEQUAL_SHRINKAGE))
    return notes


def _errors_of_differences(fits: Sequence[Fit], grouping: Grouping) -> Callable[[np.ndarray], Known]:
    """The function from some places in θ to the covariance of each later group's differences from the first there."""
    from scipy.linalg import block_diag

    influences, factors = _shared_influences(fits, grouping)
    later_groups = len(fits) - 1

    def of_differences(cov: np.ndarray, size: int) -> np.ndarray:
        """The covariance of the differences, given that of all the groups' `size` estimates in turn."""
        rows = cov[size:] - np.tile(cov[:size], (later_groups, 1))
        return rows[:, size:] - np.tile(rows[:, :size], later_groups)

    def errors_at(places: np.ndarray) -> Known:
        size = len(places)
        by_group = [fit.errors.of_parameters(places) for fit in fits]
        stacked = influences[:, places].reshape(len(fits) * size, -1)
        is_within_group = np.kron(np.eye(len(fits), dtype=bool), np.ones((size, size), bool))
        within = block_diag(*(errors.cov for errors in by_group))
        cov = np.where(is_within_group, within, stacked * factors @ stacked.T)
        working = block_diag(*(errors.working for errors in by_group))
        contrasts = np.hstack([-np.tile(np.eye(size), (later_groups, 1)), np.eye(later_groups * size)])
        references = Reference(*np.hstack([errors.reference for errors in by_group]))
        reference = references.of_combinations(contrasts, cov.diagonal())
        return Known(of_differences(cov, size), of_differences(working, size), reference)

    return errors_at


def _shared_influences(fits: Sequence[Fit], grouping: Grouping) -> tuple[np.ndarray, np.ndarray]:
    """What each of K shared clusters or strata adds to each group's θ̂, [groups, P, K], and its factor in J, [K].

    The groups' estimates covary through a cluster that spans them, and through a stratum, whose sampling units are
    centred together.
    """
    design = grouping.table.dependence
    unit_of_row, stratum_of_unit, _ = design.units(grouping.table.counts)
    unit_factor, centring_factor = stratum_factors(design)
    shared = []  # for the clusters and then for the strata: the one that each row is in, and each one's factor
    if grouping.is_paired:
        shared.append((unit_of_row, unit_factor[stratum_of_unit]))
    if design.strata is not None:
        shared.append((stratum_of_unit[unit_of_row], -centring_factor))
    influences = []
    for number, fit in enumerate(fits):
        assert isinstance(fit.errors, FitErrors)
        is_member = grouping.group == number
        parts = [fit.errors.influences(of_row[is_member], len(factors)) for of_row, factors in shared]
        influence = np.hstack([np.zeros((len(fit.theta), 0)), *parts])
        if design.small_sample:
            influence *= math.sqrt(small_sample_factor(fit.recipe.problem.table, int(np.sum(~fit.fixed))))
        influences.append(influence)
    return np.array(influences), np.concatenate([[], *(factors for _, factors in shared)])
