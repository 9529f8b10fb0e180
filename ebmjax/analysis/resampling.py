"""The bootstrap, and stability under case-dropping."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..engine.host import on_host
from ..engine.precision import precision, working_dtype
from ..engine.progress import Progress
from ..errors import InputError, Topic, listing, printable, warn
from ..fitting import Estimates, Fit
from ..fitting.estimates import Result, aligned, check_level, read_only, with_notes
from ..fitting.recipe import recipe_of
from ..fitting.reference import Reference
from ..fitting.survey import design_df
from ..fitting.uncertainty import Uncertainty
from ..sampling.query import check_counts
from .inference import flat_statistic
from .network import is_unsigned, network_statistic, pairwise
from .percentiles import Percentiles, less_noise
from .refitting import failures, refits
from .resamples import unit_name, with_replacement, without

if TYPE_CHECKING:
    import pandas as pd

_TOLERATED = 0.1  # the share of failed resamples past which the result warns
_LARGE_BIAS = 1  # in standard errors


def _statistic(fit: Fit, statistic: Any, by_name: bool) -> tuple[Sequence[str], Callable[[np.ndarray], np.ndarray]]:
    """Its names, and the function from rows of θ to rows of it. A row of NaN stays one."""
    if statistic is None:
        return fit.names, lambda thetas: thetas
    names, one = (
        network_statistic(fit, statistic) if isinstance(statistic, str) else flat_statistic(fit, statistic, by_name)
    )

    def of_rows(thetas: np.ndarray) -> np.ndarray:
        with precision(working_dtype(None)):
            return np.array([np.full(len(names), np.nan) if np.isnan(t[0]) else one(np.array(t)) for t in thetas])

    return names, of_rows


def _ready(fit: Any, purpose: str, **counts: Any) -> Fit:
    """The fit, on a table that can be resampled."""
    recipe = recipe_of(fit, purpose)
    check_counts(**counts)
    if not fit.converged:
        raise InputError(f"This fit ended as {fit.status}, so there is no estimate to resample. See its notes.")
    table = recipe.problem.table
    folded = fit.settings.get("select") in ("cv", "cv-1se")
    if folded and table.dependence.clusters is None and table.counts.max() > 1:
        return Fit(**vars(fit) | {"_recipe": recipe.on(table.expanded(purpose))})  # folds need single observations
    return fit


class _Spread(Uncertainty):
    ready = True

    def __init__(self, draws: np.ndarray, design_df: float) -> None:
        self._centred = (draws - draws.mean(axis=0)) / np.sqrt(len(draws) - 1)
        self._design_df = design_df

    @property
    def reference(self) -> Reference:
        """That of a test on this covariance, which is noisy from both the table's units and the resamples."""
        resamples, size = self._centred.shape
        df = np.full(size, 1 / (1 / self._design_df + 1 / (resamples - 1)))
        # With no H, a joint test weighs each term by its own noisy variance. It sums squares of t, whose mean is this.
        mean_square = df / np.maximum(df - 2, df / 3)
        return Reference(np.sqrt((1 + 1 / self._design_df) * mean_square), df, df, np.zeros(size))

    @property
    def variances(self) -> np.ndarray:
        return np.einsum("bk,bk->k", self._centred, self._centred)

    @cached_property
    def cov(self) -> np.ndarray:
        return self._centred.T @ self._centred


class Bootstrap(Estimates):
    """A statistic of the whole table's fit, with errors and percentile intervals from the resamples that converged.

    Attributes:
        draws: [resamples, K], with a row of NaN for each that failed.
        statuses, failed: each resample's status, and how many are not `converged`.
        nonzero: [K], the share of draws that are not zero. After a lasso, this is how often each term is selected.
    """

    draws: np.ndarray
    statuses: np.ndarray
    _fit: Fit
    _resamples: "_Resamples"
    _percentiles: Percentiles

    @property
    def failed(self) -> int:
        return int(np.sum(self.statuses != "converged"))

    @property
    def _sound(self) -> np.ndarray:
        return self.draws[self.statuses == "converged"]

    @property
    def nonzero(self) -> np.ndarray:
        return read_only((self._sound != 0).mean(axis=0))

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Percentile intervals, [K, 2], widened for few clusters and for a ridge. Those of a norm can reach 0."""
        check_level(level)
        return self._percentiles.interval(level)

    def _columns(self, level: float, se: bool) -> dict[str, np.ndarray]:
        columns = {name: values for name, values in super()._columns(level, se).items() if name not in ("z", "p")}
        return columns | ({"nonzero": self.nonzero} if se and (self.nonzero < 1).any() else {})

    def _marks(self) -> Any:
        return ()

    def of(self, statistic: Any, *, by_name: bool = False) -> "Bootstrap":
        """Another statistic of the same resamples, without refitting."""
        return _summarised(self._fit, self._resamples, statistic, by_name)


class _Resamples(NamedTuple):
    """What all statistics of one bootstrap share. `noise` is a ridge's part in each θ's spread, or else 0."""

    thetas: np.ndarray
    statuses: np.ndarray
    noise: Any
    df: float
    notes: tuple[str, ...]
    heading: tuple[str, ...]


def _summarised(fit: Fit, resamples: _Resamples, statistic: Any, by_name: bool) -> Bootstrap:
    names, function = _statistic(fit, statistic, by_name)
    estimate = function(fit.theta[None])[0]
    draws = function(resamples.thetas)
    sound = resamples.statuses == "converged"
    spread = _Spread(draws[sound], resamples.df)
    thetas = (resamples.thetas + resamples.noise)[sound]
    percentiles = Percentiles(function(thetas) if np.ndim(resamples.noise) else draws[sound], resamples.df)
    notes = resamples.notes
    if isinstance(statistic, str) and is_unsigned(pairwise(fit), statistic):
        percentiles = percentiles._replace(least=less_noise(pairwise(fit), fit.theta, thetas, function))
        notes += (_NORM,)
    elif callable(statistic):
        bias = abs(draws[sound].mean(axis=0) - estimate)
        if (biased := (bias > _LARGE_BIAS * np.sqrt(spread.variances)) & (np.ptp(draws[sound], axis=0) > 0)).any():
            notes += (_BIASED.format(listing(np.array(names)[biased])),)
    return Bootstrap(
        theta=estimate,
        draws=draws,
        statuses=resamples.statuses,
        notes=notes,
        _names=tuple(names),
        _heading=resamples.heading,
        _uncertainty=spread,
        _fit=fit,
        _resamples=resamples,
        _percentiles=percentiles,
    )


_NORM = "Noise adds to the size of an edge, so these estimates are biased. The intervals' lower ends allow for that."
_BIASED = (
    "The draws of {} lie mostly to one side of the estimate, as those of a norm or a maximum do. Percentile intervals "
    "then miss the truth. Resample a signed function of the parameters, or test them together by wald."
)


@on_host(pure="solve")
def bootstrap(
    fit: Fit,
    statistic: Any = None,
    *,
    resamples: int = 1000,
    by_name: bool = False,
    seed: int = 0,
    progress: bool | None = None,
) -> Bootstrap:
    """Repeat a fit, and any selection in it, on resamples of its table.

    It draws as the fit's errors assume: rows or whole clusters, within any strata, or with `lags` blocks of rows.

    Args:
        statistic: by default the parameters. `edges`, or a centrality's name. Or any function, taken as `delta` takes
            it, but which need not be written in JAX.

    >>> import ebmjax as ebm
    >>> fit = ebm.fit("ising", {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, counts=[400, 100, 100, 400])
    >>> result = ebm.bootstrap(fit)
    >>> result.draws.shape, result.failed, bool(abs(result.se / fit.se - 1).max() < 0.1)
    ((1000, 3), 0, True)
    """
    fit = _ready(fit, "bootstrap", resamples=resamples, seed=seed)
    _statistic(fit, statistic, by_name)  # a faulty one is found before the work
    table, rng = fit._recipe.problem.table, np.random.default_rng(seed)
    draw = with_replacement(table)
    with Progress(progress) as display:
        thetas, statuses = refits(fit, (draw(rng) for _ in range(resamples)), resamples, display)
    failed = int(np.sum(statuses != "converged"))
    notes = [note for note in fit.notes if note.startswith((Topic.FEW_CLUSTERS, Topic.SERIAL, Topic.PENALISED))]
    if resamples - failed < 2:
        raise InputError(
            f"Fewer than two of the {resamples:,} resamples converged ({failures(statuses) or 'none failed'}). Use "
            "more resamples, add a penalty (--l2 1, or l2=1), or leave out rare columns."
        )
    selected = fit.l1.any() or fit.left_out.any()
    if fit.l1.any():
        notes.append(
            "The intervals show how the shrunken estimates vary. They need not hold the true values, and are no test "
            "of zero. For intervals that do, resample a fit without the lasso."
        )
    if failed:
        notes.append(
            f"{failed:,} of {resamples:,} resamples failed ({failures(statuses)}), and are left out. They are the most "
            "extreme ones, so the errors may be too small. A penalty (--l2 1, or l2=1) keeps more."
        )
    if failed > _TOLERATED * resamples:
        warn(notes[-1])
    repeated = ", each with its own selection" * bool(fit.path is not None or fit.left_out.any())
    heading = (f"Bootstrap: {resamples:,} resamples of {unit_name(table)}{repeated}; percentile intervals",)
    # No resample fills an empty cell, so under a ridge the draws alone would be sure of what the table leaves open.
    noise = 0.0 if selected else fit._uncertainty.penalty_noise(rng, resamples)
    found = _Resamples(thetas, statuses, noise, design_df(table), tuple(notes), heading)
    return _summarised(fit, found, statistic, by_name)


class Stability(Result):
    """How well a statistic's pattern survives the loss of part of the table.

    Attributes:
        fractions: [F], the shares of the rows or clusters that were dropped.
        correlations: [F, resamples], each subsample's statistic with the whole table's. It is NaN where the fit failed
            or the statistic was constant.
        coefficient: the largest fraction up to which 95% of the subsamples correlate at least 0.7 (Epskamp, Borsboom
            and Fried's CS coefficient). A NaN counts against it. Below 0.25, the order of the values means little.
    """

    statistic: str
    fractions: np.ndarray
    correlations: np.ndarray
    notes: tuple[str, ...]

    @property
    def coefficient(self) -> float:
        return float(self.fractions[np.logical_and.accumulate(self._columns()["above"] >= 0.95)].max(initial=0))

    def _columns(self) -> dict[str, np.ndarray]:
        lower, median, upper = quantiles = np.full((3, len(self.fractions)), np.nan)
        some = ~np.isnan(self.correlations).all(axis=1)
        quantiles[:, some] = np.nanquantile(self.correlations[some], [0.025, 0.5, 0.975], axis=1)
        shares = {"above": (self.correlations >= 0.7).mean(axis=1), "failed": np.isnan(self.correlations).mean(axis=1)}
        return {"dropped": self.fractions, "median": median, "lower": lower, "upper": upper, **shares}

    def to_frame(self) -> "pd.DataFrame":
        """A row per fraction: the correlations' `median` and 95% range, and the shares `above` 0.7 and `failed`."""
        import pandas as pd

        return pd.DataFrame(self._columns()).set_index("dropped")

    def summary(self, *, notes: bool = True) -> str:
        """The same as text."""
        titles = {"lower": "2.5%", "upper": "97.5%", "above": "≥ 0.7"}
        cells = [[titles.get(k, k), *(f"{v:.2f}".replace("nan", "-") for v in vs)] for k, vs in self._columns().items()]
        title = f"Case-dropping stability of {printable(self.statistic)}: coefficient {self.coefficient:.2f}"
        return with_notes([title, "", *aligned(cells)], self.notes if notes else ())

    __repr__ = summary


@on_host(pure="solve")
def stability(
    fit: Fit,
    statistic: Any = "strength",
    *,
    fractions: Sequence[float] = (0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75),
    resamples: int = 100,
    by_name: bool = False,
    seed: int = 0,
    progress: bool | None = None,
) -> Stability:
    """Repeat a fit `resamples` times without each fraction of its rows, and correlate a statistic with the original.

    The statistic is as for `bootstrap`, and must have three or more values. Clusters are dropped whole.
    """
    fit = _ready(fit, "stability", resamples=resamples, seed=seed)
    names, function = _statistic(fit, statistic, by_name)
    shares = np.unique(np.asarray(fractions, float))
    if not shares.size or not 0 < shares[0] <= shares[-1] < 1:
        raise InputError(f"fractions must be shares of the table to drop, between 0 and 1; got {fractions!r}.")
    if len(names) < 3 or not np.ptp(whole := function(fit.theta[None])[0]) > 0:
        raise InputError(
            "Stability is a correlation, so the statistic needs three or more values that are not all equal."
        )
    rng, draws = np.random.default_rng(seed), [without(fit._recipe.problem.table, share) for share in shares]
    with Progress(progress) as display:
        counts = (draw(rng) for draw in draws for _ in range(resamples))
        thetas, statuses = refits(fit, counts, len(draws) * resamples, display)
    values, whole = function(thetas), whole - whole.mean()
    values = values - values.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(values, axis=1) * np.linalg.norm(whole)
    title = statistic if isinstance(statistic, str) else "the parameters" if statistic is None else "the statistic"
    return Stability(
        statistic=title,
        fractions=shares,
        correlations=(values @ whole / np.where(lengths > 0, lengths, np.nan)).reshape(len(shares), resamples),
        notes=(f"Subsamples that failed, and count as unstable: {failures(statuses)}.",) * bool(failures(statuses)),
    )
