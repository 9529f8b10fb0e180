"""The test that several estimates are all zero."""

import math
from typing import NamedTuple

import numpy as np

from ..inference.known import Known

_DF_FOR_WALD = 10  # for each restriction


class HypothesisTest(NamedTuple):
    """A `statistic`, its number of restrictions `df` (0 in a permutation test), its `p`, and `notes` that bear on it.

    `p` allows for the noise in the covariance, so it is the χ² distribution's only in large samples.
    """

    statistic: float
    df: int
    p: float
    notes: tuple[str, ...] = ()


def joint_test(values: np.ndarray, errors: Known) -> HypothesisTest:
    """Wald's test if the covariance is known well enough to invert, and otherwise Rao and Scott's.

    Wald's statistic is referred to Hotelling's F. Rao and Scott (1984) weigh the values by the working covariance, and
    use the sandwich only for the first two moments of that statistic. It is scaled so that its mean is the number of
    restrictions, as Wald's is. For one value both are the t test. The result is NaN if the values are redundant.
    """
    count = len(values)
    untested = HypothesisTest(math.nan, count, math.nan)
    if not (count and (errors.variances > 0).all()):
        return untested
    reference = errors.reference
    df = _harmonic_mean(reference.df(values))
    least_df = _harmonic_mean(np.minimum(reference.df_above, reference.df_below))
    plenty = count == 1 or least_df >= _DF_FOR_WALD * count
    whitening = _whitening(errors.cov if plenty else errors.working)
    if whitening is None:
        return untested
    length = float(np.sum((whitening @ values) ** 2))
    # The length is a sum of χ² variables, weighted by the eigenvalues of this matrix.
    effects = whitening @ (errors.cov * np.outer(reference.scale, reference.scale)) @ whitening.T
    mean = np.trace(effects)
    if plenty:
        spare = df - count + 1
        return HypothesisTest(length, count, _f_tail(length / mean * spare / df, count, spare))
    effective_count = mean**2 / np.sum(effects**2)
    p = _f_tail(length / mean, effective_count, effective_count * df)
    return HypothesisTest(float(count * length / mean), count, p, (_RAO_SCOTT.format(count, least_df),))


def _harmonic_mean(dfs: np.ndarray) -> float:
    return 1 / max(float(np.mean(1 / dfs)), 1e-12)


def _whitening(cov: np.ndarray) -> np.ndarray | None:
    """A matrix W for which W·cov·Wᵀ is the identity, or None unless `cov` has full rank."""
    if not (cov.diagonal() > 0).all():
        return None
    spread = np.sqrt(cov.diagonal())
    variances, axes = np.linalg.eigh(cov / spread / spread[:, None])
    if variances[0] < 1e-10 * variances[-1]:
        return None
    return (axes / np.sqrt(variances)).T / spread


def _f_tail(ratio: float, numerator_df: float, denominator_df: float) -> float:
    from scipy.special import chdtrc, fdtrc

    if denominator_df > 1e9:
        return float(chdtrc(numerator_df, ratio * numerator_df))
    return float(fdtrc(numerator_df, denominator_df, ratio))


_RAO_SCOTT = (
    "This is Rao and Scott's form of the test. Wald's would reject too often, with {:,} restrictions and only {:,.0f} "
    "degrees of freedom for their covariance."
)
