"""An estimate of log Z between two bounds, from the weights of annealed chains.

A forward chain's weight w has mean Z. So the log of the mean weight is seldom far above log Z, however badly the chains
mix, and with a margin for its noise it is the lower bound. A reverse chain that starts at an exact draw has
E[log w] ≥ log Z, by Jensen's inequality, and with a margin the mean of log w is the upper bound. Rows of data are not
exact draws. From them, the upper bound holds only if they cover the model's modes (Burda, Grosse and Salakhutdinov
2015).

Narrow modes are weighed apart, and the chains then bound the part of Z that lies outside them.
"""

import math
from typing import NamedTuple

import numpy as np

from .narrow_modes import Modes, Weighted

# Each margin has this one-sided level. That is more than 95% coverage needs of normal noise, since weights are skewed,
# and since annealing stops at the first length whose bounds are close.
_LEVEL = 0.99
# With fewer than this share of the reverse chains outside the narrow modes, their count bounds the mass there.
_FEW_OUTSIDE = 0.1
_NOTABLE_SHARE = 0.01  # of Z
# Up to this many nats between the estimate and the reverse chains' mean can be put down to Jensen's inequality.
_MOST_JENSEN_GAP = 1


class Estimate(NamedTuple):
    """The `values` of log Z and the entropy, [2], their standard `errors`, and the bounds on log Z.

    Attributes:
        has_crossed: True if the forward chains found more mass than the reverse chains allow. `lower` is then from the
            reverse chains, and `upper` is the forward estimate with its margin.
    """

    values: np.ndarray
    errors: np.ndarray
    lower: float
    upper: float = math.inf
    has_crossed: bool = False

    @property
    def gap(self) -> float:
        return self.upper - self.lower

    def shifted(self, nats: float) -> "Estimate":
        """The estimate for an energy that is lower by a constant, which leaves the entropy as it is."""
        return self._replace(values=self.values + np.array([nats, 0]), lower=self.lower + nats, upper=self.upper + nats)


def from_below(chains: Weighted, modes: Modes | None, shared_error: float = 0) -> Estimate:
    """The estimate and the lower bound, from importance samples and the narrow modes that they seldom reach.

    `shared_error` is the standard error of a term that all the chains' log weights have in common.
    """
    count = len(chains.log_weights)
    if modes is None:
        values, errors = _importance_estimate([chains])
    else:
        outside = chains._replace(log_weights=np.where(modes.contain(chains.x), -np.inf, chains.log_weights))
        values, errors = _importance_estimate([outside, modes.samples])
        # A mode that holds less than one chain's share may lack a chain by chance, and is then counted twice.
        log_mass_of_one_chain = _log_mean(outside.log_weights) - np.log(count)
        errors = np.hypot(errors, np.exp(min(_log_mean(modes.samples.log_weights), log_mass_of_one_chain) - values[0]))
    errors = np.hypot(errors, shared_error)
    return Estimate(values, errors, values[0] - _margin(errors[0], count))


def from_both_sides(
    forward: Weighted, reverse: Weighted, modes: Modes | None, shared_error: float, origins: np.ndarray, has_rows: bool
) -> Estimate:
    """The estimate between both bounds. `reverse` holds the states at which the reverse chains left the model.

    `origins` numbers the state from which each of them started. A negative number is a corner, whose chains are
    *probes*: they are no draws of the model, but can show a phase that the other chains missed. Without rows, `upper`
    only says how far the two directions agree, and the bounds cannot cross.
    """
    estimate = from_below(forward, modes, shared_error)
    log_z = estimate.values[0]
    forward_upper = 2 * log_z - estimate.lower

    def range_from(is_chosen: np.ndarray) -> _Range:
        is_chosen = is_chosen & np.isfinite(reverse.log_weights)
        if not is_chosen.any():
            return _Range(-math.inf, math.inf, math.nan)
        chosen = Weighted(*(part[is_chosen] for part in reverse))
        return _Range(
            *_reverse_range(forward, chosen, abs(origins[is_chosen]), modes, shared_error), chosen.energies.mean()
        )

    largest = of_draws = range_from(origins >= 0)
    # A probe's weight also grows with the depth of a trap that has no mass. So where rows show what matters, probes
    # count only if the narrow modes have mass, since those may then be parts of a broader phase.
    modes_matter = modes is not None and _log_mean(modes.samples.log_weights) > log_z + math.log(_NOTABLE_SHARE)
    if modes_matter or not has_rows:
        for corner in np.unique(origins[origins < 0]):
            of_probes = range_from(origins == corner)
            if of_probes.at_least > max(largest.at_most, forward_upper):
                largest = of_probes

    # Across a first-order transition the forward chains can all miss a phase, and yet agree with each other. The
    # reverse chains then show more mass than their noise explains, and the errors must count it.
    errors = estimate.errors
    if largest.at_least > log_z:
        missed = largest.at_least - log_z
        mean_energy = estimate.values[1] - log_z
        errors = np.hypot(errors, [missed, missed + abs(largest.mean_energy - mean_energy)])
    upper = max(largest.at_most, forward_upper)
    if has_rows and of_draws.at_most < estimate.lower:
        errors = np.hypot(errors, log_z - of_draws.at_most)
        return Estimate(estimate.values, errors, of_draws.at_most, upper, has_crossed=True)
    return Estimate(estimate.values, errors, estimate.lower, upper)


class _Range(NamedTuple):
    """What some reverse chains say of log Z, and the mean energy of the states at which they left the model."""

    at_least: float
    at_most: float
    mean_energy: float


def _reverse_range(
    forward: Weighted, reverse: Weighted, origins: np.ndarray, modes: Modes | None, shared_error: float
) -> tuple[float, float]:
    """The least log Z that would explain the reverse chains' weights, and the largest that they allow."""
    from scipy.stats import beta

    forward_weights = forward.log_weights
    reverse_weights = reverse.log_weights
    in_modes = at_most_in_modes = -np.inf
    if modes is not None:
        forward_weights = forward_weights[~modes.contain(forward.x)]
        is_outside = ~modes.contain(reverse.x)
        reverse_weights = reverse_weights[is_outside]
        origins = origins[is_outside]
        values, errors = _importance_estimate([modes.samples])
        in_modes = values[0]
        at_most_in_modes = in_modes + _margin(errors[0], len(modes.samples.log_weights))
        outside = len(reverse_weights)
        if outside < _FEW_OUTSIDE * len(reverse.log_weights):
            least_share_inside = beta.ppf(1 - _LEVEL, len(reverse.log_weights) - outside, outside + 1)
            return in_modes, at_most_in_modes - np.log(least_share_inside)

    # For any set of states, log Z(set) ≤ E[log w | the draw is in the set] + log P(a forward chain ends in the set).
    forward_weights = forward_weights[np.isfinite(forward_weights)]
    arrivals = max(len(forward_weights), 1)
    share = arrivals / len(forward.log_weights)
    mean = reverse_weights.mean() + np.log(share)
    variance = _variance_of_mean(reverse_weights, origins) + (1 - share) / arrivals + shared_error**2
    margin = _margin(np.sqrt(variance), len(reverse_weights))
    jensen_gap = min(forward_weights.var() / 2, _MOST_JENSEN_GAP) if len(forward_weights) else 0
    return np.logaddexp(in_modes, mean - margin - jensen_gap), np.logaddexp(at_most_in_modes, mean + margin)


def _variance_of_mean(values: np.ndarray, origins: np.ndarray) -> float:
    """The variance of the values' mean, where those of one origin may be alike, as chains from one row are."""
    deviations = values - values.mean()
    squares = max(np.sum(deviations**2), np.sum(np.bincount(origins, deviations) ** 2))
    return squares / max(len(values) * (len(values) - 1), 1)


def _margin(error: float, chains: int) -> float:
    """The distance from an estimate to its bound. It includes one chain's share, for states too rare to be seen."""
    from scipy.special import stdtrit

    return float(stdtrit(chains - 1, _LEVEL) * error + 1 / chains) if chains > 1 else math.inf


def _log_mean(log_weights: np.ndarray) -> float:
    return float(np.logaddexp.reduce(log_weights) - np.log(len(log_weights)))


def _importance_estimate(parts: list[Weighted]) -> tuple[np.ndarray, np.ndarray]:
    """log Z and the entropy, and their errors, from samples of disjoint sets of states whose masses add up to Z."""
    largest = np.max([part.log_weights.max() for part in parts])
    shares = [np.exp(part.log_weights - largest) / len(part.log_weights) for part in parts]
    total = sum(share.sum() for share in shares)
    shares = [share / total for share in shares]
    energies = [np.where(share > 0, part.energies, 0) for share, part in zip(shares, parts, strict=True)]
    mean_energy = sum(share @ energy for share, energy in zip(shares, energies, strict=True))
    # By the delta method, from each sample's influence on log Z and on the entropy.
    variances = sum(
        np.var([share, share * (1 + energy - mean_energy)], axis=1) * len(share) ** 2 / max(len(share) - 1, 1)
        for share, energy in zip(shares, energies, strict=True)
    )
    log_z = largest + np.log(total)
    return np.array([log_z, log_z + mean_energy]), np.sqrt(variances)
