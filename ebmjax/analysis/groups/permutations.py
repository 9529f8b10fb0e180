"""Studentised permutation tests of whether groups' parameters differ.

Permuting rows makes the groups alike in every way, while the hypothesis is only that some parameters are alike. A group
with rarer answers has noisier estimates than its permuted copies, and a penalty shrinks them more. So in each
permutation the groups' estimates are shrunk equally, and divided by their own errors (Janssen 1997; Chung and Romano
2013).
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from ...data.dependence import numbered
from ...engine.batches import concatenated, counter, itemwise, map_batches
from ...engine.objective import objective_hessian
from ...errors import InputError
from ...estimators.estimator import NAMED
from ...fitting import Fit
from ...fitting.recipe import Recipe
from ...fitting.refitting.of_fit import choose_refitter, needs_serial_batches
from ...inference.resampling_schemes import merged_weights
from ...keywords import Keyword
from ...models.builtin.pairwise import Pairwise
from ...notes import Note, Remedy, Topic
from ...runtime.precision import precision
from ...runtime.progress import Progress
from ...runtime.threads import one_blas_thread
from ..hypothesis_tests.joint import HypothesisTest
from ..networks.weights import edge_weights, is_signed
from .grouping import Grouping
from .terms import Findings, Terms

# A lasso treats two groups differently if a row of one has this many times the information of a row of the other.
_UNEQUAL_INFORMATION = 2
# A permutation that gives the observed groups again must tie with them, despite the solvers' tolerance.
_TIE = 1e-4


def by_permutation(
    fits: Sequence[Fit], pooled: Fit, recipe: Recipe, grouping: Grouping, terms: Terms, count: int, progress: Progress
) -> Findings:
    """Test by `count` permutations, each of which repeats the `recipe` in every group, from the `pooled` estimate.

    A parameter's statistic is Cochran's Q, divided by its mean over the permutations. A term's or a family's statistic
    is the sum of its parameters' statistics.
    """
    notes = _design_notes(grouping, terms, count)
    unknown = np.full(len(terms.names), np.nan)
    untested = dict.fromkeys(terms.families, HypothesisTest(math.nan, 0, math.nan))
    if not all(fit.converged for fit in fits):
        notes.append("Nothing was tested, since not every group's fit converged.")
        return Findings(untested, unknown, unknown, notes)
    seed = recipe.options.seed
    refits = choose_refitter(pooled, recipe).refit(_permuted_counts(grouping, count, seed), count * len(fits), progress)
    converged = refits.converged.reshape(count, -1).all(axis=1)
    if not converged.all():
        notes.append(
            f"Left out {np.sum(~converged):,} of {count:,} permutations, in which a fit failed ({refits.failures()})."
        )
    if not converged.any():
        return Findings(untested, unknown, unknown, notes)

    # The observed table is the first of the draws, and is treated like the others, which keeps the test exact.
    thetas = np.concatenate([[fit.theta for fit in fits], refits.thetas])
    counts = chain(grouping.counts(), _permuted_counts(grouping, count, seed))
    variances, retained = _precisions(recipe, counts, thetas, progress)
    is_used = np.append(True, converged)
    draws, variances, retained = (a.reshape(count + 1, len(fits), -1)[is_used] for a in (thetas, variances, retained))
    shrinkage = retained.min(axis=1, keepdims=True) / retained
    draws = draws * shrinkage
    variances = variances * shrinkage**2

    q = _cochrans_q(draws, variances) * ~pooled.fixed
    q /= q.mean(axis=0).clip(1e-20)
    overall = {name: _test(q[:, members].sum(axis=1)) for name, members in terms.families.items()}
    if isinstance(pooled.model, Pairwise) and "edges" in overall:
        strength = _test(_cochrans_q(*_global_strengths(pooled.model, draws, variances)))
        # The strengths can differ only if the edges do, and the edges' test holds its level more surely.
        overall["strength"] = strength._replace(p=max(strength.p, overall["edges"].p))
    p = [math.nan if pooled.fixed[places].all() else _test(q[:, places].sum(axis=1)).p for places in terms.places]
    return Findings(overall, np.array(p), unknown, notes, _selection_warnings(fits, variances[0]))


def _permuted_counts(grouping: Grouping, count: int, seed: int) -> Iterator[np.ndarray]:
    """Each group's counts in turn, for each of `count` permutations.

    A permutation exchanges the group labels of units within blocks. A cluster within one group is a unit, and its block
    is its stratum. A cluster that spans groups is a block, and its rows are the units.
    """
    table = grouping.table
    design = table.dependence
    if design.lags is not None:
        raise InputError(f"Rows in time order cannot be permuted. Use {Keyword('test', 'wald')}, without a penalty.")
    rows = np.arange(len(table.x))
    row_counts = table.counts
    if design.clusters is None or grouping.is_paired:  # each copy of a counted row is then permuted on its own
        rows = np.searchsorted(table.positions, table.expanded("A permutation test").positions)
        row_counts = np.ones(len(rows))
    group = grouping.group[rows]
    row_numbers = np.arange(len(rows))
    one_stratum = np.zeros_like(row_numbers)
    cluster = row_numbers if design.clusters is None else design.clusters[rows]
    stratum = one_stratum if design.strata is None else design.strata[rows]
    if _share_in_other_groups(stratum, group).mean() < _share_in_other_groups(one_stratum, group).mean() / 2:
        stratum = one_stratum  # the groups are all but made of strata, within which nothing would move

    # Negative numbers keep the rows apart from the clusters as units, and the clusters from the strata as blocks.
    spans_groups = _share_in_other_groups(cluster, group) > 0
    unit_of_row = numbered(np.where(spans_groups, -1 - row_numbers, cluster))
    block, label = np.zeros((2, unit_of_row.max() + 1), int)
    block[unit_of_row] = np.where(spans_groups, -1 - cluster, stratum)
    label[unit_of_row] = group
    by_block = np.argsort(block, kind="stable")
    rng = np.random.default_rng(seed)
    for _ in range(count):
        label[by_block] = label[np.lexsort([rng.random(len(block)), block])]
        for number in range(len(grouping.labels)):
            yield np.bincount(rows, row_counts * (label[unit_of_row] == number), len(table.x))


def _share_in_other_groups(block: np.ndarray, group: np.ndarray) -> np.ndarray:
    """For each row, the share of its block's rows that are in other groups than its own."""
    block_and_group = numbered(block * (group.max() + 1) + group)
    return 1 - np.bincount(block_and_group)[block_and_group] / np.bincount(block)[block]


def _precisions(recipe: Recipe, counts: Iterable[np.ndarray], thetas: np.ndarray, progress: Progress) -> np.ndarray:
    """Each refit's variances up to a common factor, and the share of each estimate that a ridge retains, [2, B, P].

    The variances are the sandwich's with the data's curvature as J, which rare answers do not make erratic. With R the
    ridge's diagonal curvature, J = H − R, so they are the diagonal of H⁻¹ − H⁻¹RH⁻¹. Any procedure but the maximisation
    of one criterion is taken to be as precise as pseudolikelihood. A refit that failed gets NaN.
    """
    problem = recipe.problem
    traits = recipe.procedure.traits
    free = problem.free
    ridge_curvature = 2 * problem.ridge[free]

    def of_refit(refit: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        row_counts, theta = refit
        if np.isnan(theta).any():
            return np.full((2, len(theta)), np.nan)
        rows = objective.rows.reweighted(objective.rows.laid_out(merged_weights(problem.table, row_counts)))
        hessian = np.asarray(objective_hessian(replace(objective, rows=rows), problem.cast(theta)), float)
        min_curvature = problem.scale.min_curvature(hessian.diagonal(), problem.dtype)
        inverse = np.linalg.inv((hessian + np.diag(min_curvature))[np.ix_(free, free)])
        variances, retained = np.ones((2, len(theta)))
        variances[free] = inverse.diagonal() - inverse**2 @ ridge_curvature
        retained[free] = 1 - inverse.diagonal() * ridge_curvature
        return np.clip([variances, retained], 1e-30, None)

    report = counter(progress, "errors of refit {}", len(thetas))
    with precision(problem.dtype), one_blas_thread():
        objective = problem.objective(traits.estimator if traits.is_one_minimum and traits.estimator else NAMED["pl"])
        refits = zip(counts, thetas, strict=True)
        batches = map_batches(itemwise(of_refit), refits, serial=needs_serial_batches(recipe), report=report)
        return concatenated(batches, len(thetas)).swapaxes(0, 1)


def _test(statistics: np.ndarray) -> HypothesisTest:
    """The test of the observed statistic, which comes first, against all of them."""
    return HypothesisTest(float(statistics[0]), 0, float(np.mean(statistics >= statistics[0] * (1 - _TIE))))


def _cochrans_q(values: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The precision-weighted sum of squares between the groups, which are the second axis."""
    mean = np.average(values, axis=1, weights=1 / variances, keepdims=True)
    return np.sum((values - mean) ** 2 / variances, axis=1)


def _global_strengths(model: Pairwise, draws: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's Σ|weight| and its approximate variance, both [draws, groups].

    Noise adds to a norm. So each edge's norm is replaced by its mean under as much noise as the noisiest group has,
    which is the mean of a noncentral χ variable.
    """
    from scipy.special import hyp1f1, poch

    places = model.definition.places.edges
    noise = np.sum(variances[..., places] * (places >= 0), axis=(-2, -1))
    # The permutations give the variances their scale, which H alone does not.
    squared_differences = edge_weights(model, draws[1:, 1] - draws[1:, 0]) ** 2
    noise = noise * squared_differences.mean(axis=0) / (noise[1:, 1] + noise[1:, 0]).mean(axis=0)
    dimensions = 1 if is_signed(model) else np.prod(np.array(model.sizes)[model.pairs] - 1, axis=1).clip(1)
    squares = edge_weights(model, draws) ** 2
    added = np.maximum((noise.max(axis=1, keepdims=True) - noise) / dimensions, 1e-8 * squares + 1e-30)
    norms = np.sqrt(2 * added) * poch(dimensions / 2, 0.5) * hyp1f1(-0.5, dimensions / 2, -squares / (2 * added))
    return norms.sum(axis=-1), noise.sum(axis=-1).clip(1e-30)


def _design_notes(grouping: Grouping, terms: Terms, count: int) -> list[str]:
    """Notes on too few permutations for the edges, and on sampling weights."""
    notes: list[str] = []
    edges = int(terms.is_edge.sum())
    if edges > 0.05 * count:
        finding = f"With {count:,} permutations and {edges:,} edges, no p_holm can fall below 0.05."
        notes.append(Note(finding, Remedy("Raise {} for that.", Keyword("permutations"))))
    if np.ptp(grouping.table.weights):
        finding = "Permutations take the weights, too, as alike across the groups."
        notes.append(Note(finding, Remedy("If they are not, use {}.", Keyword("test", "wald"))))
    return notes


def _selection_warnings(fits: Sequence[Fit], variances: np.ndarray) -> tuple[str, ...]:
    """A warning if a row gives a lasso far more information about some term in one group than in another."""
    is_candidate = np.any([(fit.l1 > 0) | fit.left_out for fit in fits], axis=0)
    is_selected = is_candidate & ~np.all([fit.left_out for fit in fits], axis=0)
    for_one_row = variances[:, is_selected] * np.array([[fit.n] for fit in fits])
    if not np.any(for_one_row.max(axis=0) > _UNEQUAL_INFORMATION * for_one_row.min(axis=0)):
        return ()
    finding = (
        "Some answers are much rarer in one group, where the lasso then drops edges that it keeps in another. The "
        "tests take that for a difference, and reject too often."
    )
    remedy = Remedy("Compare the groups without a lasso, with {} if need be.", Keyword("l2", 1))
    return (Note(finding, remedy, Topic.UNEQUAL_SHRINKAGE),)
