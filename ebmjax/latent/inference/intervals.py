"""Confidence intervals for probabilities that hold near and on the boundary.

A probability's estimate varies for two reasons. It would vary as a binomial share even if the hidden states were seen,
and that part vanishes at 0 and 1. The rest comes from not seeing them, and does not vanish. So the interval
holds each p with

    (p − estimate)² ≤ t²·(hidden_variance + p(1 − p)/trials),

which is Wilson's interval if the states are certain, and the estimate ± t standard errors in a large sample.
"""

from typing import NamedTuple

import numpy as np

from ...inference.reference import Reference
from ...runtime.progress import Progress
from ..em.runs import EM, smoothed


class IntervalBasis(NamedTuple):
    """The arrays from which intervals at any level are made. Each has an entry for each cell of the model's tables.

    Attributes:
        centre: the estimate after a few pseudo-counts are added, which keep it off the boundary.
        variance: the variance of `centre`, with no cell held fixed.
        trials: the effective number of observations behind a probability, and infinity for a log-potential.
        df_above, df_below: t's degrees of freedom for an estimate that is above the truth, and for one below it.
    """

    centre: np.ndarray
    variance: np.ndarray
    trials: np.ndarray
    df_above: np.ndarray
    df_below: np.ndarray

    def reference(self, variances: np.ndarray) -> Reference:
        """The t distribution for tests on estimates with these sandwich variances, scaled up to `variance`."""
        known = (variances > 0) & np.isfinite(self.variance)
        inflation = np.divide(self.variance, variances, out=np.ones(len(known)), where=known)
        scale = np.sqrt(inflation.clip(1))
        return Reference.normal(len(known))._replace(scale=scale, df_above=self.df_above, df_below=self.df_below)

    def limits(self, estimate: np.ndarray, level: float) -> np.ndarray:
        """The intervals, [P, 2]. Each covers both the interval around the estimate and that around the `centre`."""
        from scipy.special import stdtrit

        hidden_variance = np.maximum(self.variance - self.centre * (1 - self.centre) / self.trials, 0)

        def root(point: np.ndarray, df: np.ndarray, sign: int) -> np.ndarray:
            """The lower or the upper p at which the module's inequality is an equality."""
            t_squared = stdtrit(df, (1 + level) / 2) ** 2
            pseudo_share = t_squared / self.trials
            binomial = pseudo_share * point * (1 - point) + pseudo_share**2 / 4
            square = (1 + pseudo_share) * t_squared * hidden_variance + binomial
            return (point + pseudo_share / 2 + sign * np.sqrt(square)) / (1 + pseudo_share)

        lower = root(np.minimum(estimate, self.centre), self.df_above, -1)
        upper = root(np.maximum(estimate, self.centre), self.df_below, 1)
        # Rounding must not put an estimate of 0 or 1 outside its own interval.
        ends = np.column_stack([np.minimum(lower, estimate), np.maximum(upper, estimate)])
        return np.where(np.isfinite(self.trials)[:, None], ends.clip(0, 1), ends)


class SmoothedEM(EM):
    """EM for the posterior mode under a weak Dirichlet prior.

    The prior adds half an observation to each probability, but at most two observations to each distribution.
    """

    def __init__(self, em: EM, observation_weight: float) -> None:
        vars(self).update(vars(em), progress=Progress(False))
        self._observation_weight = observation_weight
        self.pseudo_counts = observation_weight * np.minimum(0.5, 2 / np.bincount(self.block))[self.block]

    def mode(self, theta: np.ndarray) -> np.ndarray:
        """The mode nearest to the estimate θ."""
        start = smoothed(theta, self.block, 1e-4)
        tol = 1e-5 * self._observation_weight / self.n
        return self.run(start[None], tol, max_steps=2000).point.theta[0]

    def prior_information(self, theta: np.ndarray) -> np.ndarray:
        """Minus the log-prior's Hessian in the logits and contrasts."""
        block = self.block
        p = theta[: len(block)]
        same_block = block[:, None] == block
        information = np.bincount(block, self.pseudo_counts)[block] * (np.diag(p) - same_block * np.outer(p, p))
        return np.pad(information, (0, len(theta) - len(block)))
