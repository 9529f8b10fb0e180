"""The bootstrap."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError, listing, warn
from ...fitting import Estimates, Fit
from ...fitting.fit_errors import FitErrors
from ...fitting.result import follows_a_lasso
from ...inference.known import Known
from ...inference.reference import Reference
from ...inference.resampling_schemes import unit_name, with_replacement
from ...inference.survey import design_df
from ...latent import HMMFit, LatentFit
from ...notes import Topic, about
from ...results.estimates import Section, check_level, read_only
from ...results.sections import network_sections
from ...runtime.host import Seed, on_host
from ...runtime.progress import Progress
from ..network import is_unsigned, pairwise
from .percentiles import Percentiles, less_noise
from .refitting import Resampled, failures, remedy_for_failures, resampled, resampling_source
from .statistics import Statistic, find_statistic

_TOLERATED = 0.1  # the share of failed resamples past which the result warns
_LARGE_BIAS = 1  # in standard errors
_MOST_UNBOUNDED = 0.025  # the share of a value's draws that its standard error may leave out


def _errors_of_draws(draws: np.ndarray, design_df: float) -> Known:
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
        draws: [resamples, K], with a row of NaN for each that failed. A value is NaN too if it depends on the field of
            an answer that its resample lacks.
        statuses: each resample's status. One that only lacks an answer has `converged`.
        failed: how many resamples gave no value of this statistic.
        nonzero: [K], the share of draws that are not zero. After a lasso, this is how often each term is selected.
    """

    draws: np.ndarray
    statuses: np.ndarray
    _fit: Fit | LatentFit
    _subject: str  # such as `strength`, for a title
    _resamples: "_Resamples"
    _percentiles: Percentiles

    @property
    def failed(self) -> int:
        return int(np.isnan(self.draws).all(axis=1).sum())

    @property
    def nonzero(self) -> np.ndarray:
        return read_only((self.draws[self.statuses == "converged"] != 0).mean(axis=0))

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Percentile intervals, [K, 2], widened for few clusters and for a ridge. Those of a norm can reach 0.

        After a lasso they are the spread of its estimate, and no confidence intervals. The fit's own are.

        An end is NaN if it falls among the resamples in which the value has no bound.
        """
        check_level(level)
        return self._percentiles.interval(level)

    def _columns(self, level: float, se: bool) -> dict[str, np.ndarray]:
        columns = {name: values for name, values in super()._columns(level, se).items() if name not in ("z", "p")}
        return columns | ({"nonzero": self.nonzero} if se and (self.nonzero < 1).any() else {})

    def _marks(self) -> Any:
        return ()

    def _sections(self) -> Iterator[Section]:
        if self.names == self._fit.names and isinstance(self._fit, Fit):
            is_always_zero = (self.nonzero == 0) & (self.theta == 0)
            sections = network_sections(self._fit.model, self._fit.coding, self.theta, is_always_zero)
            yield from (own._replace(footer=own.footer.replace("The lasso", "Every lasso")) for own in sections)

    def of(
        self, statistic: Any, *, by_name: bool = False, standardised: bool | None = None, groups: Any = None
    ) -> "Bootstrap":
        """Another statistic of the same resamples, without refitting."""
        found = find_statistic(self._fit, statistic, by_name, standardised, groups)
        return _summarised(self._fit, self._resamples, found)


class _Resamples(NamedTuple):
    """What all statistics of one bootstrap share. `noise` is a ridge's part in each θ's spread, or else 0."""

    refits: Resampled
    noise: Any
    df: float
    notes: tuple[str, ...]
    heading: str


def _summarised(fit: Fit | LatentFit, resamples: _Resamples, statistic: Statistic) -> Bootstrap:
    thetas, further, statuses = resamples.refits
    estimate, draws = statistic(fit.theta[None])[0], statistic.limits(thetas, further)
    sound, names = statuses == "converged", np.array(statistic.names)
    noisy = (thetas + resamples.noise)[sound]
    widened = statistic.limits(noisy, (further + resamples.noise)[sound]) if np.ndim(resamples.noise) else draws[sound]
    notes = [*statistic.doubts, *resamples.notes]
    spread = _errors_of_draws(draws[sound], resamples.df)
    if isinstance(fit, LatentFit) and statistic.names == fit.names and fit.boundary.any():
        widened = np.where(fit.boundary, np.nan, widened)
        spread = _errors_of_draws(widened, resamples.df)
        notes.append(_BOUNDARY)
    percentiles = Percentiles(widened, resamples.df)
    if (is_unbounded := np.isinf(draws)).any():
        notes.append(_LACKING.format(is_unbounded.any(axis=1).sum(), listing(names[is_unbounded.any(axis=0)])))
    if statistic.name and is_unsigned(pairwise(fit), statistic.name):
        percentiles = percentiles._replace(least=less_noise(pairwise(fit), fit.theta, noisy, statistic))
        notes.append(_NORM)
    elif statistic.is_users:
        values = np.ma.masked_invalid(draws)
        is_biased = abs(values.mean(axis=0) - estimate) > _LARGE_BIAS * np.sqrt(spread.variances)
        if (biased := np.ma.filled(is_biased & (np.ma.ptp(values, axis=0) > 0), False)).any():
            notes.append(_BIASED.format(listing(names[biased])))
    for doubt in statistic.doubts:
        warn(doubt)
    subject = statistic.title if statistic.name else ""
    return Bootstrap(
        theta=estimate,
        draws=np.where(is_unbounded, np.nan, draws),
        statuses=statuses,
        notes=tuple(notes),
        _names=tuple(statistic.names),
        _heading=(f"Bootstrap{f' of {subject}' if subject else ''}: {resamples.heading}",),
        _subject=subject,
        errors=spread,
        _fit=fit,
        _resamples=resamples,
        _percentiles=percentiles,
    )


_NORM = "Noise adds to the size of an edge, so these estimates are biased. The intervals' lower ends allow for that."
_BIASED = (
    "The draws of {} lie mostly to one side of the estimate, as those of a norm or a maximum do. Percentile intervals "
    "then miss the truth. Resample a signed function of the parameters, or test them together by wald."
)
_LACKING = (
    "{:,} resamples lack a rare answer, and so have no finite value for {}. They count for all the other values. An "
    "error or an end of an interval that depends on them is left blank, and the fit's own intervals serve there."
)
_BOUNDARY = "A probability of 0 or 1 hardly moves in a resample, so it has no interval here. The fit's own has one."


@on_host(pure="solve")
def bootstrap(
    fit: Fit | LatentFit,
    statistic: Any = None,
    *,
    resamples: int = 1000,
    by_name: bool = False,
    standardised: bool | None = None,
    groups: Any = None,
    seed: Seed = 0,
    progress: bool | None = None,
) -> Bootstrap:
    """Repeat a fit, and any selection in it, on resamples of its table.

    It draws as the fit's errors assume: rows or whole clusters, within any strata, or with `lags` blocks of rows.
    Latent classes and HMMs are refitted from their estimate, and each refit's labels are matched to the estimate's.

    Args:
        statistic: by default the parameters. `edges`, or a centrality's name. Or any function, taken as `delta` takes
            it, but which need not be written in JAX.
        standardised, groups: for `edges` or a centrality, as `centrality` takes them.

    >>> import ebmjax as ebm
    >>> fit = ebm.fit("ising", {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, counts=[400, 100, 100, 400])
    >>> result = ebm.bootstrap(fit)
    >>> result.draws.shape, result.failed, bool(abs(result.se / fit.se - 1).max() < 0.1)
    ((1000, 3), 0, True)
    """
    fit, table = resampling_source(fit, "bootstrap", resamples=resamples, seed=seed)
    found = find_statistic(fit, statistic, by_name, standardised, groups)  # a faulty one is found before the work
    rng, draw = np.random.default_rng(seed), with_replacement(table)
    with Progress(progress) as display:
        refits = resampled(fit, (draw(rng) for _ in range(resamples)), resamples, display)
    failed, causes = int(np.sum(refits.statuses != "converged")), failures(refits.statuses)
    notes = about(fit.notes, Topic.FEW_CLUSTERS, Topic.RARE_ANSWERS_IN_CLUSTERS, Topic.SERIAL_DEPENDENCE, Topic.RIDGE)
    remedy = remedy_for_failures(fit)
    if resamples - failed < 2:
        raise InputError(
            f"Fewer than two of the {resamples:,} resamples converged ({causes or 'none failed'}). Use more. {remedy}"
        )
    noise, repeated, percentiles = 0.0, "", "percentile intervals"
    if isinstance(fit, LatentFit):
        repeated = ", with labels aligned"
    elif follows_a_lasso(fit):
        repeated = ", each with its own selection"
        percentiles = "the percentiles are the spread of the lasso's estimate"
        notes.append(_SPREAD)
    else:
        # No resample fills an empty cell, so under a ridge the draws alone would be sure of what the table leaves open.
        noise = fit.errors.sandwich.penalty_noise(rng, resamples) if isinstance(fit.errors, FitErrors) else 0.0
    if failed:
        notes.append(
            f"{failed:,} of {resamples:,} resamples failed ({causes}), and are left out. They are the most extreme "
            f"ones, so the errors may be too small. {remedy}"
        )
    if failed > _TOLERATED * resamples:
        warn(notes[-1])
    unit = "sequences" if isinstance(fit, HMMFit) else unit_name(table)
    heading = f"{resamples:,} resamples of {unit}{repeated}; {percentiles}"
    return _summarised(fit, _Resamples(refits, noise, design_df(table), tuple(notes), heading), found)


_SPREAD = (
    "This spread is no confidence interval: it need not hold the true values, and is no test of zero. The fit's own "
    "intervals and p-values are, since they come from its debiased estimates."
)


def resampled_fit(result: Bootstrap) -> Fit | LatentFit:
    """The fit whose table was resampled."""
    return result._fit


def subject_of(result: Bootstrap) -> str:
    """What was computed from each resample, such as `strength`, for a title. It is empty if that has no name."""
    return result._subject
