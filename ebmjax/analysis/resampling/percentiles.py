"""Percentile intervals from a bootstrap's draws."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...models.builtin.pairwise import Pairwise
from ..networks.weights import edge_weights

# This stands for an infinite draw, which would make the quantiles beside it NaN.
_HUGE = 1e300
# An edge is clearly present if its weight is this many times the root mean square of its own noise.
_CLEAR_EDGE = 3


class Percentiles(NamedTuple):
    """A statistic's `draws` [resamples, K], and the degrees of freedom `df` of the design that was resampled.

    For a statistic that is built from norms, `denoised` [resamples, K] is its estimate less what noise may have added.
    """

    draws: np.ndarray
    df: float
    denoised: np.ndarray | None = None

    def interval(self, level: float) -> np.ndarray:
        """Hesterberg's (2015) expanded percentile intervals, [K, 2]. For a mean they are as wide as Student's."""
        from scipy.special import ndtr, stdtrit

        tail = ndtr(np.sqrt(1 + 1 / self.df) * stdtrit(self.df, (1 - level) / 2))
        ends = np.quantile(self.draws.clip(-_HUGE, _HUGE), [tail, 1 - tail], axis=0)
        lower, upper = np.where(abs(ends) < np.sqrt(_HUGE), ends, np.nan)
        if self.denoised is not None:
            lower = np.minimum(lower, np.quantile(self.denoised, tail, axis=0)).clip(0)
        return np.column_stack([lower, upper])


def denoised_norms(
    model: Pairwise, theta: np.ndarray, thetas: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """A statistic of the edges' sizes at θ̂, less what each resample's noise would add to it, [resamples, K].

    Noise adds to a norm, and most where the truth is 0, so percentiles never reach a true 0. Here the noise is added to
    a network in which every edge that is not clearly present is absent, which is the least favourable case (Fang and
    Santos 2019).
    """
    noise = thetas - theta
    typical_noise = np.sqrt(np.mean(edge_weights(model, noise) ** 2, axis=0))
    unclear = model.definition.places.edges[abs(edge_weights(model, theta)) < _CLEAR_EDGE * typical_noise]
    pruned = theta.copy()
    pruned[unclear[unclear >= 0]] = 0
    return statistic(theta[None]) - (statistic(pruned + noise) - statistic(pruned[None]))
