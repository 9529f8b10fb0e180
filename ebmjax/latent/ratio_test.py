"""The bootstrap likelihood ratio test of the number of classes or states (McLachlan 1987)."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..data.table import Table
from ..errors import InputError
from ..runtime.host import Seed, on_host
from ..runtime.precision import precision
from ..runtime.progress import Progress
from ..runtime.threads import in_parallel, one_blas_thread
from ..sampling.query import check_counts
from .em import em_on, smoothed
from .likelihoods import ChainLikelihood
from .recipe import LatentRecipe, latent_recipe
from .starts import best_of

_MAX_STEPS = 2000


class RatioTest(NamedTuple):
    """Twice the gain in log-likelihood, its p-value, and its `draws` on tables from the smaller model."""

    statistic: float
    p: float
    draws: np.ndarray


@on_host()
def likelihood_ratio_test(
    fewer: Any, more: Any, *, resamples: int = 99, starts: int = 20, seed: Seed = 0, progress: bool | None = None
) -> RatioTest:
    """Test a fit against one of the same table with `more` classes or states.

    The statistic is not χ², so both are refitted to `resamples` tables drawn from the one with `fewer`. These keep the
    table's covariates and missing cells. The larger model gets `starts` random starts on each, and the smaller a
    quarter of that. Too few starts would make p too small. The least possible p is 1/(resamples + 1).

    >>> import ebmjax as ebm
    >>> fits = ebm.latent.fit_classes(ebm.rochdale(), [1, 2], counts="count")
    >>> ebm.latent.likelihood_ratio_test(fits[1], fits[2], resamples=19, starts=4).p
    0.05
    """
    null, larger = (latent_recipe(fit, "The likelihood ratio test") for fit in (fewer, more))
    check_counts(resamples=resamples, starts=starts, seed=seed)
    table = larger.table
    parts = ("x", "y", "counts")
    is_same_table = all(np.array_equal(getattr(null.table, name), getattr(table, name)) for name in parts)
    if not is_same_table or fewer._noun != more._noun or fewer._count >= more._count:
        raise InputError("The test takes two fits of the same rows and covariates, the one with the lower k first.")
    if np.ptp(table.weights) or not table.dependence.independent:
        raise InputError(
            "The likelihood ratio test draws independent rows of equal weight, so it does not hold under weights, "
            "clusters, strata or lags. Compare the fits by BIC."
        )
    table = table.expanded("The likelihood ratio test")

    def statistic(number: int) -> float:
        rng = np.random.default_rng([seed, number])
        drawn = null.simulated(table, rng)
        smaller = _log_likelihood(null, drawn, starts // 4 * (fewer._count > 1), rng)
        return max(2 * (_log_likelihood(larger, drawn, starts, rng) - smaller), 0)

    draws: list[float] = []
    with precision(larger.em.dtype), one_blas_thread(), Progress(progress) as display:
        for draw in in_parallel(statistic, range(resamples), serial=larger.em.likelihood.has_covariates):
            draws.append(draw)
            display.update(f"testing k = {more._count}: table {len(draws):,} of {resamples:,}", len(draws) / resamples)
    observed = max(2 * (more.log_likelihood - fewer.log_likelihood), 0)
    as_large = int(np.sum(np.array(draws) >= observed - 1e-4))
    return RatioTest(observed, (1 + as_large) / (1 + resamples), np.array(draws))


def _log_likelihood(recipe: LatentRecipe, table: Table, starts: int, rng: np.random.Generator) -> float:
    """The best of EM's runs on this table, from the fit's own estimate and from random starts."""
    likelihood, capacity = recipe.em.likelihood, len(table.x)
    if table.y is None and not isinstance(likelihood, ChainLikelihood):
        capacity = min(capacity, math.prod(size + int(table.x.min() < 0) for size in table.coding.sizes))
    em = em_on(likelihood, table, Progress(False), capacity)
    points = {"estimate": smoothed(recipe.theta, em.block)}
    points |= {f"random {number}": recipe.draw(likelihood, rng) for number in range(starts)}
    return best_of(em, points, 0, _MAX_STEPS).log_likelihood
