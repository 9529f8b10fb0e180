"""The limit θ∞ of an estimator, which maximises its expected criterion in a population.

θ∞ is the true parameters if the model is true and the estimator is consistent. Otherwise it is found by an ordinary
fit, in which the states' probabilities serve as counts.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ...api import fit
from ...errors import InputError, collected_warnings
from ...estimators import Estimator
from ...estimators.consistency import is_consistent
from ...estimators.estimator import NAMED, is_likelihood
from ...fitting.parameters import start_and_free
from ...models.offsets import finite
from ..populations.distributions import Drawn, Enumerated, Population
from .information import is_affordable, mean_likelihood_moments
from .moments import Moments, likelihood_moments_from_runs, moments
from .monte_carlo import ALL_GROUPS, Evaluator, is_inconsistent_on_draws
from .sigma import SigmaStatus, covariance_of

_NEGLIGIBLE_PROBABILITY = 1e-30  # the search leaves out states that are rarer than this
_JITTER = 1e-6  # the search starts this far from the given parameters, since they may be a saddle point


class Limit(NamedTuple):
    """Where an estimator converges, and its moments there.

    Attributes:
        theta: θ∞, or the point at which a failed search stopped.
        bias: θ∞ minus the true parameters, or minus the likelihood's θ∞ if none were given. NaN if neither is known.
        free: a mask of the parameters that are estimated.
        is_truth: True if θ∞ is the true parameters, so that no search was needed.
        search_status: the status of the search's fit, and `converged` if there was none.
        evaluate: the function that gives the moments of some groups of draws, at θ∞ or near it.
        is_exact: True if the moments owe nothing to draws.
    """

    theta: np.ndarray
    bias: np.ndarray
    free: np.ndarray
    is_truth: bool
    search_status: str
    moments: Moments
    evaluate: Evaluator
    is_exact: bool

    @property
    def is_found(self) -> bool:
        """True if `theta` maximises the expected criterion, although perhaps not uniquely."""
        return self.search_status in ("converged", "singular")


def find_limit(distribution: Population, estimator: Estimator, label: str, fixed: Any) -> Limit:
    """The estimator's limit in this population. `fixed` is as for `fit`, and `label` names the estimator in errors."""
    start, _, free = start_and_free(distribution.model, distribution.theta, fixed)
    start = finite(start)
    theta = start.astype(distribution.dtype)
    if distribution.well_specified and np.all(theta == distribution.theta):
        evaluate, is_exact = _evaluator(distribution, estimator, at_truth=True)
        whole = evaluate(theta, ALL_GROUPS)
        at_truth = Limit(theta, np.zeros_like(theta), free, True, "converged", whole, evaluate, is_exact)
        if not at_truth.moments.is_finite():
            raise InputError(
                f"The derivatives of {label} are NaN or infinite at these parameters. Check the energy and the "
                "transfer, or use smaller parameters."
            )
        if not _is_inconsistent(distribution, estimator, at_truth):
            return at_truth

    theta, status = _maximiser(distribution, estimator, start, free)
    origin = distribution.theta
    if origin is None and _has_likelihood(distribution):
        by_likelihood = (theta, status)
        if not is_likelihood(estimator):
            by_likelihood = _maximiser(distribution, NAMED["ml"], start, free)
        closest, closest_status = by_likelihood
        origin = closest if closest_status == "converged" else None
    bias = theta - (np.nan if origin is None else origin)
    evaluate, is_exact = _evaluator(distribution, estimator, at_truth=False)
    return Limit(theta, bias, free, False, status, evaluate(theta, ALL_GROUPS), evaluate, is_exact)


def _has_likelihood(distribution: Population) -> bool:
    """Whether the fitted model's log Z can be summed exactly."""
    if isinstance(distribution, Enumerated):
        return True
    return distribution.model.definition.elimination(distribution.example_y) is not None


def _evaluator(distribution: Population, estimator: Estimator, at_truth: bool) -> tuple[Evaluator, bool]:
    """The estimator's moments as a function of θ and the groups, and whether they are exact.

    `at_truth` promises that θ is the true parameters.
    """
    if not isinstance(distribution, Drawn):
        m = distribution.criterion(estimator)
        return lambda theta, _: jax.device_get(moments(m, theta, distribution.device_rows, at_truth)), True
    sampler = distribution.sampler
    if at_truth and is_likelihood(estimator) and sampler is not None and is_affordable(sampler):
        exact_moments = mean_likelihood_moments(sampler)
        return lambda *_: exact_moments, True

    groups = distribution.groups()
    if at_truth and is_likelihood(estimator):  # its criterion would need Z
        model = distribution.model
        of_group = partial(likelihood_moments_from_runs, model, run_length=distribution.run_length)
    else:
        of_group = partial(moments, distribution.criterion(estimator))

    def evaluate(theta: np.ndarray, numbers: Sequence[int]) -> Moments:
        total = Moments(0, 0, 0, 0, 0)
        for number in numbers:
            total = Moments(*map(np.add, total, jax.device_get(of_group(theta, groups[number]))))
        return total

    return evaluate, False


def _is_inconsistent(distribution: Population, estimator: Estimator, at_truth: Limit) -> bool:
    """Whether the expected criterion's maximum is not at the true parameters, or would not stay there as they move."""
    sizes = distribution.model.sizes
    if isinstance(distribution, Drawn):
        return is_inconsistent_on_draws(
            estimator, sizes, at_truth.evaluate, at_truth.theta, at_truth.free, at_truth.moments
        )
    if is_consistent(estimator, sizes):
        return False
    covariance = covariance_of(at_truth.moments.restricted(at_truth.free), test_consistency=True)
    return bool(covariance.status == SigmaStatus.INCONSISTENT)


def _maximiser(
    distribution: Population, estimator: Estimator, start: np.ndarray, free: np.ndarray
) -> tuple[np.ndarray, str]:
    """The maximiser of the expected criterion, and the status of the fit that searched for it."""
    model = distribution.model
    rows = distribution.rows
    weight = rows.weight.astype(float)
    is_kept = weight > _NEGLIGIBLE_PROBABILITY
    x = rows.data.x[is_kept]
    y = None if rows.data.y is None else rows.data.y[is_kept]
    counts = weight[is_kept]
    init = start + free * _JITTER * np.random.default_rng(0).normal(size=len(start))
    if distribution.theta is None and model.definition.is_linear(distribution.example_y):
        init = {model.names[i]: start[i] for i in np.flatnonzero(~free)} or None  # `fit` chooses the other starts
    elif distribution.theta is None:
        init += free * (model.definition.start(x, counts, 0) - start)
    with collected_warnings():
        result = fit(model, x, estimator, y=y, counts=counts, init=init, fixed=~free, covariance=True)
    return result.theta.astype(distribution.dtype), result.status
