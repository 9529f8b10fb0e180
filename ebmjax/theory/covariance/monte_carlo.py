"""What the spread of independent groups of draws tells: Monte Carlo errors, and whether an estimator is biased."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...engine.factor import Factor
from ...estimators import Estimator
from ...estimators.consistency import inconsistency_notes, is_consistent
from ..populations.distributions import GROUPS
from .moments import Moments
from .sigma import PopulationCovariance, covariance_of, identified_sigma

# An evaluator takes θ and the numbers of some groups, and returns the sums of those groups' moments as NumPy arrays.
Evaluator = Callable[[np.ndarray, Sequence[int]], Moments]

ALL_GROUPS = range(GROUPS)

_BIAS_TEST_LEVEL = 1e-3
_FAR_FROM_ZERO = 8  # standard errors, which the mean of 16 groups passes by chance once in a million times


class MonteCarloErrors(NamedTuple):
    """The root mean square errors of θ∞ [P], Σ [P, P] and log det Σ.

    `replicates` has a row for each group that is left out: the free parameters' log variances, and then log det Σ.
    """

    theta: np.ndarray
    sigma: np.ndarray
    log_det: float
    replicates: np.ndarray


def is_inconsistent_on_draws(
    estimator: Estimator,
    sizes: tuple[int, ...],
    evaluate: Evaluator,
    theta: np.ndarray,
    free: np.ndarray,
    whole: Moments,
) -> bool:
    """Whether the estimator does not converge to the true parameters θ, or would not at others nearby.

    `whole` holds the moments of all the groups. A test on draws can miss a small bias, so what is known about the
    estimator is used first.
    """
    if inconsistency_notes(estimator, sizes):
        return True
    if is_consistent(estimator, sizes):
        return False
    whole = whole.restricted(free)
    inverse_meat = Factor.of(whole.J.astype(float), whole.min_curvature(whole.J)).inverse
    inverse_hessian = Factor.of(-whole.H.astype(float), whole.min_curvature(whole.H)).inverse
    scores = []
    response_gaps = []
    for number in ALL_GROUPS:
        group = evaluate(theta, [number]).restricted(free)
        scores.append(group.score)
        response_gaps.append([np.vdot(inverse_hessian, group.H - group.response)])
    curves_upwards = bool(np.trace(inverse_meat @ whole.H) > 0)
    return _has_nonzero_mean(scores, inverse_meat) or _has_nonzero_mean(response_gaps, np.eye(1)) or curves_upwards


def _has_nonzero_mean(per_group: Any, metric: np.ndarray) -> bool:
    """An F test of whether the groups' vectors [groups, K] have a mean other than zero, with lengths in this metric."""
    from scipy.special import fdtrc

    mean = np.mean(per_group, axis=0)
    deviations = per_group - mean
    noise = np.sum(deviations @ metric * deviations) / (GROUPS * (GROUPS - 1))
    if not noise > 0:
        return False
    return bool(fdtrc(len(mean), len(mean) * (GROUPS - 1), mean @ metric @ mean / noise) < _BIAS_TEST_LEVEL)


def jackknife_error(total: Any, squares: Any) -> Any:
    """The root of variance plus squared bias, from the sums of the replicates' deviations and of their squares.

    The bias counts because log det Σ is biased by about P²/draws, which can exceed its standard deviation.
    """
    variance = np.maximum(squares - total**2 / GROUPS, 0) * (GROUPS - 1) / GROUPS
    bias = total * (GROUPS - 1) / GROUPS
    return np.nan_to_num(np.sqrt(variance + bias**2), nan=np.inf, posinf=np.inf)


def jackknife(
    evaluate: Evaluator,
    theta: np.ndarray,
    free: np.ndarray,
    whole: Moments,
    covariance: PopulationCovariance,
    *,
    theta_is_estimated: bool,
) -> MonteCarloErrors:
    """The errors of a `covariance` that came from the moments of the `whole` sample, by leaving out each group in turn.

    If θ was itself estimated from the draws, each replicate moves it by one Newton step. The errors are infinite if
    the draws lack a rare state on which Σ depends, although the groups then agree closely.
    """
    sigma = identified_sigma(covariance, whole, free)[0]
    group_scores = []
    replicates = []
    # The replicates of Σ may be large, so only the sums of their deviations and of their squares are kept.
    totals: list[Any] = [0, 0, 0]
    squares: list[Any] = [0, 0, 0]
    for left_out in ALL_GROUPS:
        group = evaluate(theta, [left_out])
        group_scores.append(group.score[free])
        rest = Moments(*map(np.subtract, whole, group))
        step = np.zeros_like(theta)
        if theta_is_estimated:
            step[free] = np.linalg.lstsq(-rest.restricted(free).H, rest.score[free])[0]
            rest = evaluate(theta + step, [number for number in ALL_GROUPS if number != left_out])
        replicate = covariance_of(Moments(*(array * GROUPS / (GROUPS - 1) for array in rest.restricted(free))))
        replicate_sigma = identified_sigma(replicate, rest, free)[0]
        replicates.append([*np.log(replicate_sigma.diagonal()[free]), replicate.log_det])
        log_det_change = replicate.log_det - covariance.log_det if np.isfinite(replicate.log_det) else np.nan
        for index, change in enumerate([step, replicate_sigma - sigma, log_det_change]):
            totals[index] = totals[index] + change
            squares[index] = squares[index] + change**2
    theta_error, sigma_error, log_det_error = map(jackknife_error, totals, squares)
    if not theta_is_estimated and _lacks_a_rare_state(np.array(group_scores)):
        return MonteCarloErrors(theta_error, np.full_like(sigma_error, np.inf), np.inf, np.array(replicates))
    return MonteCarloErrors(theta_error, sigma_error, float(log_det_error), np.array(replicates))


def _lacks_a_rare_state(group_scores: np.ndarray) -> bool:
    """Whether a consistent estimator's scores at the truth, summed in each group [groups, P], are far from zero.

    The large score of a rare state balances the small scores of all other states, and it makes up most of J.
    """
    standard_errors = group_scores.std(axis=0, ddof=1) / np.sqrt(GROUPS)
    return bool(np.any(abs(group_scores.mean(axis=0)) > _FAR_FROM_ZERO * standard_errors))
