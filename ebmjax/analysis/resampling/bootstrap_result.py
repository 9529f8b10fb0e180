"""The result of `bootstrap`: a statistic's draws, with their standard errors and intervals."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...errors import listing, warn
from ...fitting import Estimates, Fit
from ...fitting.refitting.refitter import Refits
from ...inference.known import Known
from ...inference.reference import Reference
from ...latent import LatentFit
from ...results.estimates import Layout, Section, check_level, read_only
from ...results.sections import network_sections
from ...runtime.progress import with_progress
from ..networks.weights import pairwise
from .percentiles import Percentiles, denoised_norms
from .statistics import Statistic, as_statistic

# A user's statistic gets a note if the mean of its draws is over this many standard errors from its estimate.
_LARGE_BIAS = 1
# A value has no standard error if more than this share of its draws are not finite.
_MOST_UNBOUNDED = 0.025

_BIASED_NORM = (
    "Noise adds to the size of an edge, so these estimates are biased. The intervals' lower ends allow for that."
)
_BOUNDARY = "A probability of 0 or 1 hardly moves in a resample, so it has no interval here. The fit's own has one."


class Resamples(NamedTuple):
    """What all the statistics of one bootstrap share.

    Attributes:
        further: the refits' estimates, with the field of each answer that a resample lacks moved further out.
        penalty_noise: noise to add to each refit before percentiles are taken, which widens them under a ridge
            penalty. It is 0 if there is none.
        on_boundary: a mask of a latent fit's probabilities that are at 0 or 1.
        df: the degrees of freedom of the design that was resampled.
    """

    refits: Refits
    further: np.ndarray
    penalty_noise: Any
    on_boundary: Any
    df: float
    notes: tuple[str, ...]
    heading: str


def errors_of_draws(draws: np.ndarray, design_df: float) -> Known:
    """The covariance of the finite draws [B, K]. A value with many draws that are not finite has no standard error."""
    resamples, size = draws.shape
    is_finite = np.isfinite(draws)
    counts = is_finite.sum(axis=0).clip(2)
    centred = np.where(is_finite, draws - draws.sum(axis=0, where=is_finite) / counts, 0)
    is_withheld = is_finite.mean(axis=0) < 1 - _MOST_UNBOUNDED
    # The covariance is noisy both from the table's rows or clusters and from the resamples.
    df = np.full(size, 1 / (1 / design_df + 1 / max(resamples - 1, 1)))
    # With no H, a joint test weighs each term by its own noisy variance. It sums squares of t, whose mean is this.
    mean_square = df / np.maximum(df - 2, df / 3)
    reference = Reference(np.sqrt((1 + 1 / design_df) * mean_square), df, df, np.zeros(size))
    return Known(reference=reference, root=np.where(is_withheld, np.nan, centred / np.sqrt(counts - 1)))


class Bootstrap(Estimates):
    """A statistic of the whole table's fit, with errors and percentile intervals from the resamples that converged.

    Attributes:
        draws: [resamples, K], with a row of NaN for each resample that failed. A value is NaN too if it depends on the
            field of an answer that its resample lacks.
        statuses: each resample's status. A resample that only lacks an answer has `converged`.
        failed: how many resamples gave no value of this statistic.
        nonzero: [K], the share of draws that are not zero. After a lasso, this is how often each term is selected.
        fit: the fit whose table was resampled.
        subject: the statistic in words, such as `strength`, if it is the edges or a centrality. Otherwise it is empty.
    """

    draws: np.ndarray
    statuses: np.ndarray
    fit: Fit | LatentFit
    subject: str
    _resamples: Resamples
    _percentiles: Percentiles

    @property
    def failed(self) -> int:
        return int(np.isnan(self.draws).all(axis=1).sum())

    @property
    def nonzero(self) -> np.ndarray:
        return read_only((self.draws[self.statuses == "converged"] != 0).mean(axis=0))

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Percentile intervals, [K, 2], widened for few clusters and for a ridge. A norm's interval can reach 0.

        After a lasso they show the spread of its estimate, and are not confidence intervals. The fit's own intervals
        are.

        An end is NaN if it falls among the resamples in which the value has no bound.
        """
        check_level(level)
        return self._percentiles.interval(level)

    @with_progress
    def of(
        self, statistic: Any, *, by_name: bool = False, standardised: bool | None = None, groups: Any = None
    ) -> "Bootstrap":
        """The bootstrap of another statistic, from the same resamples and without refitting."""
        return summarise(self.fit, self._resamples, as_statistic(self.fit, statistic, by_name, standardised, groups))

    def to_dict(self, level: float = 0.95, *, se: bool = True) -> dict[str, np.ndarray]:
        columns = {name: values for name, values in super().to_dict(level, se=se).items() if name not in ("z", "p")}
        if se and (self.nonzero < 1).any():
            columns["nonzero"] = self.nonzero
        return columns

    def layout(self, se: bool) -> Layout:
        """An error of 0 is no sign of a fixed parameter here, so nothing is marked."""
        return Layout(tuple(self._sections()), {})

    def _sections(self) -> Iterator[Section]:
        if self.names == self.fit.names and isinstance(self.fit, Fit):
            is_always_zero = (self.nonzero == 0) & (self.theta == 0)
            yield from network_sections(self.fit.model, self.fit.coding, self.theta, is_always_zero, "Every lasso")


def summarise(fit: Fit | LatentFit, resamples: Resamples, statistic: Statistic) -> Bootstrap:
    """Evaluate a statistic on the refits, and give it errors, intervals and notes."""
    thetas = resamples.refits.thetas
    converged = resamples.refits.converged
    estimate = statistic(fit.theta[None])[0]
    draws = statistic.limits(thetas, resamples.further)
    errors = errors_of_draws(draws[converged], resamples.df)
    notes = [*statistic.warnings, *resamples.notes]

    noisy_thetas = (thetas + resamples.penalty_noise)[converged]
    interval_draws = draws[converged]
    if np.ndim(resamples.penalty_noise):
        interval_draws = statistic.limits(noisy_thetas, (resamples.further + resamples.penalty_noise)[converged])
    if statistic.names == fit.names and np.any(resamples.on_boundary):
        interval_draws = np.where(resamples.on_boundary, np.nan, interval_draws)
        errors = errors_of_draws(interval_draws, resamples.df)
        notes.append(_BOUNDARY)
    notes += _unbounded_notes(statistic, draws, estimate)
    denoised = None
    if statistic.is_norm:
        denoised = denoised_norms(pairwise(fit), fit.theta, noisy_thetas, statistic)
        notes.append(_BIASED_NORM)
    if statistic.is_users:
        notes += _bias_notes(statistic, draws, estimate, np.sqrt(errors.variances))

    for warning in statistic.warnings:
        warn(warning)
    subject = statistic.title if statistic.name else ""
    title = f"Bootstrap of {subject}" if subject else "Bootstrap"
    return Bootstrap(
        theta=estimate,
        draws=np.where(np.isinf(draws), np.nan, draws),
        statuses=resamples.refits.statuses,
        notes=tuple(notes),
        fit=fit,
        subject=subject,
        names=tuple(statistic.names),
        heading=(f"{title}: {resamples.heading}",),
        errors=errors,
        _resamples=resamples,
        _percentiles=Percentiles(interval_draws, resamples.df, denoised),
    )


def _unbounded_notes(statistic: Statistic, draws: np.ndarray, estimate: np.ndarray) -> list[str]:
    """A note on the values that are infinite in some resamples but not in the fit, if there are any."""
    is_unbounded = np.isinf(draws) & ~np.isinf(estimate)
    if not is_unbounded.any():
        return []
    names = listing(np.array(statistic.names)[is_unbounded.any(axis=0)])
    return [
        f"{is_unbounded.any(axis=1).sum():,} resamples lack a rare answer, and so have no finite value for {names}. "
        "They count for all the other values. An error or an end of an interval that depends on them is left blank, "
        "and the fit's own intervals serve there."
    ]


def _bias_notes(statistic: Statistic, draws: np.ndarray, estimate: np.ndarray, se: np.ndarray) -> list[str]:
    """A note on the values whose draws are centred far from their estimates, if there are any."""
    finite_draws = np.ma.masked_invalid(draws)
    is_far = abs(finite_draws.mean(axis=0) - estimate) > _LARGE_BIAS * se
    is_biased = np.ma.filled(is_far & (np.ma.ptp(finite_draws, axis=0) > 0), False)
    if not is_biased.any():
        return []
    return [
        f"The draws of {listing(np.array(statistic.names)[is_biased])} lie mostly to one side of the estimate, as "
        "those of a norm or a maximum do. Percentile intervals then miss the truth. Resample a signed function of the "
        "parameters, or test them together by wald."
    ]
