"""The distribution against which an estimate over its standard error is judged."""

from typing import Any, NamedTuple

import numpy as np


class Reference(NamedTuple):
    """For each estimate, (estimate − truth)/se is taken to be `scale` times Student's t.

    The two tails have their own degrees of freedom: `df_above` for an estimate that is above the truth, and `df_below`
    for one that is below. In large, even samples `scale` tends to 1 and both to infinity, which is the normal
    distribution.
    """

    scale: np.ndarray
    df_above: np.ndarray
    df_below: np.ndarray

    @classmethod
    def normal(cls, size: int) -> "Reference":
        """The large-sample reference of this many estimates."""
        return cls(np.ones(size), np.full(size, np.inf), np.full(size, np.inf))

    def limits(self, level: float) -> np.ndarray:
        """Where each interval with this coverage ends, in standard errors from the estimate, [P, 2]."""
        from scipy.special import stdtrit

        tail = (1 - level) / 2
        return self.scale[:, None] * np.column_stack([stdtrit(self.df_above, tail), -stdtrit(self.df_below, tail)])

    def df(self, z: np.ndarray) -> np.ndarray:
        """The degrees of freedom of the tail in which each z lies."""
        return np.where(z > 0, self.df_above, self.df_below)

    def p(self, z: np.ndarray) -> np.ndarray:
        """The two-sided p-value of each estimate over its standard error."""
        from scipy.special import stdtr

        return 2 * stdtr(self.df(z), -abs(z) / self.scale)

    def of_combinations(self, matrix: Any, variances: np.ndarray) -> "Reference":
        """The reference of each row of `matrix` (dense or sparse) times the estimates, which have these `variances`.

        It averages the terms' squared scales and inverse degrees of freedom, each by its share of the variance. Welch's
        rule would add the degrees of freedom, but these terms rest on the same rows.
        """
        terms = np.nan_to_num(variances) * [
            np.ones(len(variances)),
            self.scale**2,
            1 / self.df_above,
            1 / self.df_below,
        ]
        added = (matrix * (matrix > 0)) ** 2 @ terms.T
        subtracted = (matrix * (matrix < 0)) ** 2 @ terms[[0, 1, 3, 2]].T  # with their tails exchanged
        total, scaled, *noises = (added + subtracted).T
        scale = np.sqrt(np.divide(scaled, total, out=np.ones(len(total)), where=total > 0))
        above, below = (np.divide(total, noise, out=np.full(len(total), np.inf), where=noise > 0) for noise in noises)
        return Reference(scale, above, below)
