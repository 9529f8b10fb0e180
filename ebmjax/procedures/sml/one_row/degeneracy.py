"""Two signs that a model is degenerate: that it puts probability on states quite unlike the observation.

Both compare the statistics of the K free parameters. Modes that agree in those give the same likelihood, as the two
phases of an Ising model without a field do, so chains need not pass between them.
"""

from typing import NamedTuple

import numpy as np

from ....sampling.from_rows import Draw, RowChains

_FAR = 15  # standard deviations within one chain, by which two modes are apart
_TOO_FAR_TO_CROSS = 50  # Between nearer modes, as in a small image, longer chains may yet mix.
_FEWEST_DRAWS = 8
_FIRST_PROBE_SWEEPS = 8


class UsualMode(NamedTuple):
    """The `mean` and the standard `deviation` of each statistic in the median chain, [K]."""

    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def of(cls, statistics: np.ndarray, logit_scale: np.ndarray) -> "UsualMode":
        """From statistics [draws, chains, K]. A deviation is at least `logit_scale`, which is one site's change."""
        deviation = np.median(statistics.std(axis=0), axis=0)
        return cls(np.median(statistics.mean(axis=0), axis=0), np.maximum(deviation, logit_scale))

    def distances(self, statistics: np.ndarray) -> np.ndarray:
        """How many deviations each of the statistics […, K] is from its mean."""
        return np.asarray(abs(statistics - self.mean) / self.deviation)


def parted_chains(statistics: np.ndarray, logit_scale: np.ndarray) -> np.ndarray | None:
    """Each chain's recent mean [chains, K] of its statistics, or None unless some have left for a remote mode."""
    recent = statistics[len(statistics) // 2 :]
    means = recent.mean(axis=0)
    if len(recent) < _FEWEST_DRAWS or UsualMode.of(recent, logit_scale).distances(means).max() <= _TOO_FAR_TO_CROSS:
        return None
    return np.asarray(means)


def distant_modes(
    chains: RowChains, theta: np.ndarray, is_free: np.ndarray, usual: UsualMode, sweeps: int
) -> np.ndarray | None:
    """The statistics [B, K] of states in modes that the chains have missed, or None if there is no sign of one.

    A network's chains may stay near the observation for ever, though the complete graph has nearly all the
    probability. So the chains are moved to the corners, where all sites have one state. A mode counts if they stay in
    it for as many `sweeps` as sufficed to mix, and if it is heavy enough to double the variance of a statistic.
    """
    sizes = np.array(chains.model.sizes)
    usual_weight = np.median(_log_weights(chains.advance(theta, 0)))
    corners = np.resize(np.arange(sizes.max()), len(chains.x))
    chains.x = np.minimum(corners[:, None], sizes - 1).astype(chains.x.dtype)
    done = 0
    while True:
        stretch = max(done, _FIRST_PROBE_SWEEPS)
        draw = chains.advance(theta, stretch)
        done += stretch
        statistics = draw.statistics[:, is_free]
        distance = usual.distances(statistics).max(axis=1, initial=1)
        is_suspect = (distance > _FAR) & (_log_weights(draw) > usual_weight - 2 * np.log(distance))
        if not is_suspect.any():
            return None
        if done >= sweeps:
            return np.asarray(statistics[is_suspect])


def _log_weights(draw: Draw) -> np.ndarray:
    """About the log weight of each chain's mode: the entropy of independent sites like its own, less its energy."""
    from scipy.stats import entropy

    entropies = [len(x) * entropy(np.bincount(x.astype(int))) for x in draw.x]
    return np.asarray(entropies - draw.energies)
