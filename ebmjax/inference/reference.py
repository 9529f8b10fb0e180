"""The reference distribution of a z statistic, which gives its p-value and its confidence interval."""

from typing import Any, NamedTuple

import numpy as np

_MANY_QUANTILES = 1000  # from this many on, interpolating them is quicker
_DEGREE = 24  # of the Chebyshev series that interpolates them


class Reference(NamedTuple):
    """For each estimate, (estimate − truth)/se is taken to be `scale` times Student's t.

    The two tails have their own degrees of freedom: `df_above` for an estimate that is above the truth, and `df_below`
    for one that is below. In large, even samples `scale` tends to 1 and both to infinity, which is the normal
    distribution. `shrinkage` is the share of each true value that a ridge takes from its estimate.
    """

    scale: np.ndarray
    df_above: np.ndarray
    df_below: np.ndarray
    shrinkage: np.ndarray

    @classmethod
    def normal(cls, size: int) -> "Reference":
        """The large-sample reference of this many estimates."""
        return cls(np.ones(size), np.full(size, np.inf), np.full(size, np.inf), np.zeros(size))

    def interval(self, estimates: np.ndarray, se: np.ndarray, level: float) -> np.ndarray:
        """The confidence intervals with this coverage, [P, 2]."""
        tail = (1 - level) / 2
        quantiles = np.column_stack([t_quantiles(self.df_above, tail), -t_quantiles(self.df_below, tail)])
        return unshrunk(estimates[:, None] + (self.scale * se)[:, None] * quantiles, self.shrinkage)

    def df(self, z: np.ndarray) -> np.ndarray:
        """The degrees of freedom of the tail in which each z lies."""
        return np.where(z > 0, self.df_above, self.df_below)

    def p(self, z: np.ndarray) -> np.ndarray:
        """The two-sided p-value of each estimate over its standard error."""
        from scipy.special import stdtr

        return 2 * stdtr(self.df(z), -abs(z) / self.scale)

    def of_combinations(self, matrix: Any, variances: np.ndarray) -> "Reference":
        """The reference of each row of `matrix` (dense or sparse) times the estimates, which have these `variances`.

        It averages the terms' squared scales, shrinkage and inverse degrees of freedom, each by its share of the
        variance. Welch's rule would add the degrees of freedom, but these terms rest on the same rows.
        """
        weights = np.nan_to_num(variances)
        shared = [np.ones(len(variances)), self.scale**2, self.shrinkage]
        tails = [1 / self.df_above, 1 / self.df_below]
        added = (matrix * (matrix > 0)) ** 2 @ (weights * [*shared, *tails]).T
        # A term that is subtracted has its two tails exchanged.
        subtracted = (matrix * (matrix < 0)) ** 2 @ (weights * [*shared, *reversed(tails)]).T
        total, *sums = (added + subtracted).T
        squared_scale, shrinkage, *inverse_dfs = sums / np.where(total > 0, total, 1)
        with np.errstate(divide="ignore"):
            df_above, df_below = np.reciprocal(inverse_dfs)
        return Reference(np.sqrt(squared_scale).clip(1), df_above, df_below, shrinkage)


def t_quantiles(df: np.ndarray, tail: float) -> np.ndarray:
    """The quantile of Student's t at `tail`, which is under ½, for each of these degrees of freedom.

    Its logarithm is smooth in 1/df, so many are interpolated, if the series reaches ten digits.
    """
    from scipy.special import stdtrit

    df = np.asarray(df, float)  # With float32, SciPy would round the tail too.
    if len(df) >= _MANY_QUANTILES and tail < 0.5 and not np.any(df < 2):
        series = np.polynomial.Chebyshev.interpolate(lambda u: np.log(-stdtrit(1 / u, tail)), _DEGREE, [0, 0.5])
        if np.all(np.abs(series.coef[-4:]) < 1e-11):
            return -np.exp(series(1 / df))
    return stdtrit(df, tail)


def unshrunk(bounds: np.ndarray, shrinkage: np.ndarray) -> np.ndarray:
    """Intervals [P, 2] with each end that faces away from 0 moved out by a ridge's bias at that value.

    A true 0 has no bias, so whether an interval holds 0 does not change.
    """
    faces_away_from_zero = bounds * [-1, 1] > 0
    return bounds * (1 + shrinkage[:, None] * faces_away_from_zero)
