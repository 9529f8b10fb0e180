"""The bootstrap likelihood ratio test of the number of classes or states (McLachlan 1987)."""

from typing import Any, NamedTuple

import numpy as np

from ...engine.batches import concatenated, counter, itemwise, map_batches
from ...errors import InputError
from ...runtime.host import Seed, on_host
from ...runtime.precision import precision
from ...runtime.progress import Progress
from ...runtime.threads import one_blas_thread
from ...sampling.query import check_counts
from ..results.hmm_fit import HMMFit
from .recipe import latent_recipe

_PURPOSE = "The likelihood ratio test"
# A simulated statistic within this of the observed one ties with it, since EM finds neither exactly.
_TIE = 1e-4


class RatioTest(NamedTuple):
    """The `statistic`, twice the gain in log-likelihood; its `p`; and its `draws` on tables from the smaller model."""

    statistic: float
    p: float
    draws: np.ndarray


@on_host()
def likelihood_ratio_test(
    fewer: Any, more: Any, *, resamples: int = 99, starts: int = 20, seed: Seed = 0, progress: bool | None = None
) -> RatioTest:
    """Test a fit against a fit of the same table with `more` classes or states.

    The statistic is not χ², so both models are refitted to `resamples` tables drawn from the one with `fewer`. These
    tables keep the original's covariates and missing cells. The larger model gets `starts` random starts on each, and
    the smaller model a quarter as many. Too few starts would make p too small. The least possible p is
    1/(resamples + 1).

    >>> import ebmjax as ebm
    >>> fits = ebm.latent.fit_classes(ebm.rochdale(), [1, 2], counts="count")
    >>> ebm.latent.likelihood_ratio_test(fits[1], fits[2], resamples=19, starts=4).p
    0.05
    """
    null = latent_recipe(fewer, _PURPOSE)
    alternative = latent_recipe(more, _PURPOSE)
    check_counts(resamples=resamples, starts=starts, seed=seed)
    table = alternative.table
    null_k = len(fewer.shares)
    alternative_k = len(more.shares)
    same_rows = all(np.array_equal(getattr(null.table, name), getattr(table, name)) for name in ("x", "y", "counts"))
    same_kind = isinstance(fewer, HMMFit) == isinstance(more, HMMFit)
    if not same_rows or not same_kind or null_k >= alternative_k:
        raise InputError("The test takes two fits of the same rows and covariates, the one with the lower k first.")
    if np.ptp(table.weights) or not table.dependence.independent:
        raise InputError(
            "The likelihood ratio test draws independent rows of equal weight, so it does not hold under weights, "
            "clusters, strata or lags. Compare the fits by BIC."
        )
    table = table.expanded(_PURPOSE)
    null_starts = starts // 4 if null_k > 1 else 0  # one class has only one maximum

    def simulated_statistic(number: np.integer) -> float:
        rng = np.random.default_rng([seed, int(number)])
        simulated = null.simulated(table, rng)
        under_null = null.best_log_likelihood(simulated, null_starts, rng)
        under_alternative = alternative.best_log_likelihood(simulated, starts, rng)
        return max(2 * (under_alternative - under_null), 0.0)

    serial = alternative.em.likelihood.has_covariates  # the coefficients' M-step calls LAPACK
    with precision(alternative.em.dtype), one_blas_thread(), Progress(progress) as display:
        report = counter(display, f"testing k = {alternative_k}: table {{}}", resamples)
        batches = map_batches(itemwise(simulated_statistic), range(resamples), serial=serial, report=report)
        draws = concatenated(batches, resamples)
    observed = max(2 * (more.log_likelihood - fewer.log_likelihood), 0)
    as_large = int(np.sum(draws >= observed - _TIE))
    return RatioTest(observed, (1 + as_large) / (1 + resamples), draws)
