"""The test that several estimates are all zero."""

import math
from typing import NamedTuple

import numpy as np

from ...inference.known import Known

# Wald's test needs this many degrees of freedom for each restriction. With fewer, it rejects too often.
_DF_PER_RESTRICTION = 10
# A correlation matrix is taken as singular if its eigenvalues' ratio is below this.
_SINGULAR_RATIO = 1e-10
# Past this many degrees of freedom in its denominator, the F distribution is taken as a scaled χ².
_INFINITE_DF = 1e9


class HypothesisTest(NamedTuple):
    """A `statistic`, its number of restrictions `df` (0 in a permutation test), its `p`, and `notes` that bear on it.

    `p` allows for the noise in the covariance, so it is the χ² distribution's p-value only in large samples.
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
    uses_wald = count == 1 or least_df >= _DF_PER_RESTRICTION * count
    whitening = _whitening(errors.cov if uses_wald else errors.working)
    if whitening is None:
        return untested
    quadratic_form = float(np.sum((whitening @ values) ** 2))
    # The quadratic form is a sum of χ² variables, weighted by the eigenvalues of this matrix.
    design_effects = whitening @ (errors.cov * np.outer(reference.scale, reference.scale)) @ whitening.T
    null_mean = np.trace(design_effects)
    if uses_wald:
        denominator_df = df - count + 1
        p = _f_tail(quadratic_form / null_mean * denominator_df / df, count, denominator_df)
        return HypothesisTest(quadratic_form, count, p)
    effective_count = null_mean**2 / np.sum(design_effects**2)
    p = _f_tail(quadratic_form / null_mean, effective_count, effective_count * df)
    note = (
        f"This is Rao and Scott's form of the test. Wald's would reject too often, with {count:,} restrictions and "
        f"only {least_df:,.0f} degrees of freedom for their covariance."
    )
    return HypothesisTest(float(count * quadratic_form / null_mean), count, p, (note,))


def _harmonic_mean(dfs: np.ndarray) -> float:
    """The harmonic mean of some degrees of freedom. It is 10¹² if they are all infinite."""
    return 1 / max(float(np.mean(1 / dfs)), 1e-12)


def _whitening(cov: np.ndarray) -> np.ndarray | None:
    """A matrix W for which W·cov·Wᵀ is the identity, or None unless `cov` has full rank."""
    if not (cov.diagonal() > 0).all():
        return None
    se = np.sqrt(cov.diagonal())
    eigenvalues, eigenvectors = np.linalg.eigh(cov / se / se[:, None])
    if eigenvalues[0] < _SINGULAR_RATIO * eigenvalues[-1]:
        return None
    return (eigenvectors / np.sqrt(eigenvalues)).T / se


def _f_tail(ratio: float, numerator_df: float, denominator_df: float) -> float:
    """The probability that an F variable exceeds `ratio`."""
    from scipy.special import chdtrc, fdtrc

    if denominator_df > _INFINITE_DF:
        return float(chdtrc(numerator_df, ratio * numerator_df))
    return float(fdtrc(numerator_df, denominator_df, ratio))
