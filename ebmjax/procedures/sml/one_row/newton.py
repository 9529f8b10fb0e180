"""One row's log-likelihood near θ, from the statistics T = −∂E/∂θ of draws at θ.

Its gradient is the mean of T given the observed cells, less the mean of T over free draws. Its information is the
difference of the two covariances, the other way round. Reweighting the draws by exp(δ·T) gives both at θ + δ (Geyer
and Thompson 1992). Everything here is over the K free parameters.
"""

from typing import NamedTuple

import numpy as np

from ....engine.factor import Factor

# Missing cells may seem, by chance, to hide all of the information in some direction. A step takes at least this share
# as observed: a generous one while chains are short, and a small one in the last solve.
_LEAST_OBSERVED_SHARE = 0.2
_LEAST_OBSERVED_SHARE_AT_END = 0.02
_HIDING_INFLATION = 15  # Missing cells hide a parameter if they multiply its variance by more than this.
_FLAT_VARIANCE = 1e6  # A step takes a flat direction's variance as that of one site, which is this times the threshold.
_MOST_ITERATIONS = 60
_SOLVED = 1e-10  # a squared decrement
_LEAST_EFFECTIVE_SHARE = 0.4  # of the draws, once they are reweighted


class Slope(NamedTuple):
    """The `gradient` [K] at θ, the Newton `step` [K], and the squared decrement that `noise` alone would give."""

    gradient: np.ndarray
    step: np.ndarray
    noise: float

    @property
    def squared_decrement(self) -> float:
        return float(self.gradient @ self.step)


class Maximum(NamedTuple):
    """The maximum of the reweighted likelihood.

    Attributes:
        step: the way there from θ, [K].
        information: minus the log-likelihood's Hessian there, without the ridge, [K, K].
        factor: the inverse and the flat directions of that matrix with the ridge.
        noise: the Monte Carlo covariance of the gradient, [K, K].
        variances: each chain's own estimate of the variance of each parameter, [chains, K].
    """

    step: np.ndarray
    information: np.ndarray
    factor: Factor
    noise: np.ndarray
    variances: np.ndarray


class SampledLikelihood(NamedTuple):
    """The penalised log-likelihood near θ [K].

    Attributes:
        observed: the row's statistics, or their mean over draws of its missing cells, [K].
        free: the statistics of free chains, less those, [draws, chains, K].
        held: those of chains that hold the observed cells, in the same shape. A complete row's are all the same.
        min_curvature: the threshold of a flat direction, as a `Scale` gives it, [K].
    """

    theta: np.ndarray
    observed: np.ndarray
    free: np.ndarray
    held: np.ndarray
    ridge: np.ndarray
    min_curvature: np.ndarray

    def slope(self) -> Slope:
        """The Newton step. Its covariances are across the chains, so that a drift which they share adds nothing."""
        gradients = (self.held - self.free).mean(axis=0) - 2 * self.ridge * self.theta
        free, held = (_mean_square(each - each.mean(axis=1, keepdims=True)) for each in (self.free, self.held))
        inverse, _ = self._inverse(free, held, _LEAST_OBSERVED_SHARE)
        gradient = gradients.mean(axis=0)
        noise = _mean_square(gradients - gradient) / (len(gradients) - 1)
        return Slope(gradient, inverse @ gradient, float(np.sum(inverse * noise)))

    def maximum(self) -> Maximum | None:
        """The maximum by reweighting, or None if that is too far from θ for these draws to show it.

        If the observed statistics are at the edge of the draws' range, the weights gather on that edge. The step is
        then long, and the information is flat along it.
        """
        step = np.zeros(len(self.theta))
        for _ in range(_MOST_ITERATIONS):
            free = _Reweighted.of(self.free, step)
            held = _Reweighted.of(self.held, step)
            if min(free.effective_share, held.effective_share) < _LEAST_EFFECTIVE_SHARE:
                return None
            gradient = held.mean - free.mean - 2 * self.ridge * (self.theta + step)
            inverse, flat = self._inverse(free.covariance, held.covariance, _LEAST_OBSERVED_SHARE_AT_END)
            if gradient @ inverse @ gradient < _SOLVED:
                break
            step = step + inverse @ gradient
        else:
            return None
        information = free.covariance - held.covariance
        factor = Factor.of(information + np.diag(2 * self.ridge), self.min_curvature)
        if factor.flat.shape[1] > flat.shape[1]:  # The difference of two noisy covariances is not yet positive.
            return None
        gradients = held.chain_means() - free.chain_means()
        variances = free.chain_variances(factor.inverse) - held.chain_variances(factor.inverse)
        variances += 2 * self.ridge @ factor.inverse**2
        return Maximum(step, information, factor, _mean_square(gradients) / (len(gradients) - 1), variances)

    def hidden_parameters(self) -> np.ndarray:
        """A mask [K] of the parameters about which the missing cells hold nearly all of the information."""
        free, held = (_mean_square(each - each.mean(axis=(0, 1))) for each in (self.free, self.held))
        inverse, _ = self._inverse(free, held, 1 / _HIDING_INFLATION**2)
        inverse_if_complete, _ = self._inverse(free, np.zeros_like(held), 1)
        return np.asarray(inverse.diagonal() > _HIDING_INFLATION * inverse_if_complete.diagonal())

    def _inverse(self, free: np.ndarray, held: np.ndarray, least_share: float) -> tuple[np.ndarray, np.ndarray]:
        """A positive definite stand-in for the inverse information, and the free draws' flat directions."""
        from scipy.linalg import eigh

        values, vectors = eigh(free + np.diag(2 * self.ridge), np.diag(self.min_curvature))
        is_flat = values < 1
        whitening = vectors[:, ~is_flat] / np.sqrt(values[~is_flat])
        hidden_shares, axes = np.linalg.eigh(whitening.T @ held @ whitening)
        root = whitening @ axes / np.sqrt(np.maximum(1 - hidden_shares, least_share))
        flat = vectors[:, is_flat]
        return root @ root.T + flat @ flat.T / _FLAT_VARIANCE, flat


class _Reweighted(NamedTuple):
    """Draws' `weights` [draws, chains, 1], which average 1, and their statistics' `deviations` from their `mean`."""

    weights: np.ndarray
    mean: np.ndarray
    deviations: np.ndarray

    @classmethod
    def of(cls, statistics: np.ndarray, step: np.ndarray) -> "_Reweighted":
        log_weights = (statistics @ step)[..., None]
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.mean()
        mean = np.mean(weights * statistics, axis=(0, 1))
        return cls(weights, mean, statistics - mean)

    @property
    def effective_share(self) -> float:
        return float(1 / np.mean(self.weights**2))

    @property
    def covariance(self) -> np.ndarray:
        return _mean_square(np.sqrt(self.weights) * self.deviations)

    def chain_means(self) -> np.ndarray:
        """Each chain's mean deviation, [chains, K]. The chains are independent, however slowly each one mixes."""
        return np.asarray(np.mean(self.weights * self.deviations, axis=0))

    def chain_variances(self, matrix: np.ndarray) -> np.ndarray:
        """Each chain's estimate of the variances of the statistics times this matrix, [chains, K]."""
        return np.asarray(np.mean(self.weights * (self.deviations @ matrix) ** 2, axis=0))


def _mean_square(vectors: np.ndarray) -> np.ndarray:
    """The mean outer product of vectors […, K]."""
    flat = vectors.reshape(-1, vectors.shape[-1])
    return flat.T @ flat / len(flat)
