"""`simulate`: finite-sample sweeps, which draw and fit many tables of each size."""

import math
from collections.abc import Iterable
from functools import cached_property
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ..engine.host import on_host
from ..engine.objective import Objective
from ..engine.parallel import in_parallel
from ..engine.progress import Progress
from ..engine.solvers import Scale, Status
from ..errors import InputError, listing, plural, printable
from ..fitting.batches import Refits, refit, stacked
from ..fitting.conditioning import conditioning_for
from ..fitting.estimates import Result, aligned, check_level, frozen, with_notes
from ..fitting.parameters import penalty
from ..models.model import Model, check_model
from ..sampling.query import check_counts
from .common import criteria
from .covariance import limit
from .population import Enumerated, Population, population

if TYPE_CHECKING:
    import pandas as pd

_MOST_NUMBERS = 2**27
_MOST_PARAMETERS = 2_000


class Simulation(Result):
    """K table sizes by E estimators by R tables. Summaries are [K, E, P], over the fits that converged.

    Attributes:
        n, labels, names: the sizes, the estimators and the parameters.
        target: what is estimated, [E, P]: the true parameters, or under a `truth` each estimator's θ∞.
        sigma: the asymptotic covariance, [E, P, P].
        theta, se, status: each fit's, [K, E, R, P] and [K, E, R]. A failed fit's numbers are NaN.
        level: the intervals' nominal coverage.
        failed: how many fits did not converge, [K, E].
        bias, variance, coverage: the mean of θ̂ − target, Var(θ̂), and the share of intervals that hold the target.
            These are the normal intervals θ̂ ± z·se of the asymptotic theory. A fit's own are a little wider.
        bias_error, variance_error, coverage_error: their Monte Carlo standard errors.
    """

    n: np.ndarray
    labels: tuple[str, ...]
    names: tuple[str, ...]
    target: np.ndarray
    sigma: np.ndarray
    theta: np.ndarray
    se: np.ndarray
    level: float
    notes: tuple[str, ...]
    _codes: np.ndarray

    @cached_property
    def status(self) -> np.ndarray:
        return frozen(np.array([status.name.lower() for status in Status], object)[self._codes])

    @property
    def failed(self) -> np.ndarray:
        return np.sum(self._codes != Status.CONVERGED, axis=2)

    @cached_property
    def _summaries(self) -> np.ndarray:
        """Bias, variance and coverage, each with its error."""
        used = (self._codes == Status.CONVERGED)[..., None]
        count = np.where(used.sum(axis=2) > 1, used.sum(axis=2), np.nan)

        def mean_and_error(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            mean = np.sum(values, axis=2, where=used) / count
            return mean, np.sqrt(np.sum((values - mean[:, :, None]) ** 2, axis=2, where=used) / (count * (count - 1)))

        misses = self.theta - self.target[:, None]
        bias = mean_and_error(misses)
        variance = mean_and_error((misses - bias[0][:, :, None]) ** 2 * (count / (count - 1))[:, :, None])
        covered = abs(misses) <= NormalDist().inv_cdf((1 + self.level) / 2) * self.se
        return frozen(np.array([*bias, *variance, *mean_and_error(covered)]))

    bias = property(lambda self: self._summaries[0])
    bias_error = property(lambda self: self._summaries[1])
    variance = property(lambda self: self._summaries[2])
    variance_error = property(lambda self: self._summaries[3])
    coverage = property(lambda self: self._summaries[4])
    coverage_error = property(lambda self: self._summaries[5])

    def __repr__(self) -> str:
        tables = plural(self.theta.shape[2], "table")
        return f"<Simulation: {tables} of {listing(self.n)} rows, by {printable(listing(self.labels))}>"

    def _columns(self) -> dict[str, np.ndarray]:
        n, label, name = np.meshgrid(self.n, *(np.array(a, object) for a in (self.labels, self.names)), indexing="ij")
        kinds = [f"{kind}{suffix}" for kind in ("bias", "variance", "coverage") for suffix in ("", "_error")]
        columns = {
            "n": n,
            "estimator": label,
            "name": name,
            "target": self.target,
            **dict(zip(kinds, self._summaries, strict=True)),
            "asymptotic_variance": self.sigma.diagonal(0, 1, 2) / n,
            "failed": self.failed[..., None],
        }
        return {title: np.broadcast_to(values, n.shape).ravel() for title, values in columns.items()}

    def to_frame(self) -> "pd.DataFrame":
        """A row per size, estimator and parameter."""
        import pandas as pd

        return pd.DataFrame(self._columns())

    def summary(self, *, notes: bool = True) -> str:
        """A line per size and estimator, averaged over the parameters."""
        rows = [["estimator", "rows", "failed", "largest |bias|/sd", "N·Var/Σ", f"{self.level:.0%} coverage"]]
        for e, k in np.ndindex(self.failed.T.shape):
            free = self.sigma[e].diagonal() > 0
            variance = self.variance[k, e, free]
            with np.errstate(all="ignore"):
                figures = [
                    (np.max(abs(self.bias[k, e, free]) / np.sqrt(variance)), ".2f"),
                    (np.mean(self.n[k] * variance / self.sigma[e].diagonal()[free]), ".3f"),
                    (np.mean(self.coverage[k, e, free]), ".1%"),
                ]
            cells = ["-" if math.isnan(value) else format(value, form) for value, form in figures]
            rows.append([printable(self.labels[e]), f"{self.n[k]:,}", f"{self.failed[k, e]:,}", *cells])
        title = f"{plural(self.theta.shape[2], 'table')} of each size, and {plural(len(self.names), 'parameter')}"
        return with_notes([title, "", *aligned(list(zip(*rows, strict=True)))], self.notes if notes else ())


@on_host(pure="solve")
def simulate(
    model: Model,
    estimators: Any,
    params: Any,
    n: int | Iterable[int],
    *,
    datasets: int = 1000,
    level: float = 0.95,
    l2: Any = None,
    fixed: Any = None,
    seed: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Simulation:
    """Draw `datasets` tables of each size in n, and fit each by every estimator: bias, variance and coverage against N.

    All estimators see the same tables. Each fit is by Newton's method from the estimator's θ∞, so where a criterion has
    several maxima it finds the nearest. `l2` and `fixed` are as for `fit`, and the other options (`truth`, `y`…) as for
    `asymptotics`. With a `truth`, `params` may be None.

    >>> import ebmjax as ebm
    >>> result = ebm.simulate(ebm.Ising(2), "pl", [0, 0, 1], [200, 2000], datasets=400)
    >>> result.failed.tolist(), bool(abs(result.coverage - 0.95).max() < 0.04)
    ([[0], [0]], True)
    """
    chosen, sizes = criteria(estimators), list(n) if isinstance(n, Iterable) else [n]
    check_level(level)
    check_counts(datasets=datasets)
    for size in sizes or [None]:  # type: ignore[list-item]
        check_counts(n=size)
    check_model(model)
    shape = (len(sizes), len(chosen), datasets)
    if model.size > _MOST_PARAMETERS or math.prod(shape) * model.size > _MOST_NUMBERS:
        raise InputError(
            f"That would be {math.prod(shape):,} fits of {model.size:,} parameters. The limits are "
            f"{_MOST_PARAMETERS:,} parameters and 2^27 estimates in all. Use fewer datasets, or a smaller model."
        )
    with population(model, params, **{"method": "auto", **options}, seed=seed) as rows, Progress(progress) as display:
        limits = [limit(rows, estimator, name, fixed, jackknife=False) for name, estimator in chosen.items()]
        for found in limits:
            if not np.isfinite(found.log_det):
                raise InputError(f"No table could be fitted. {found.notes[-1]}")
        free = limits[0]._free
        ridge = (penalty(model, l2, "l2") * free).astype(rows.dtype)
        unit = conditioning_for(model)(rows.model, rows.rows, limits[0].theta, ridge, free, len(rows.rows.weight)).unit
        scale = Scale(unit.astype(rows.dtype), np.ones((), rows.dtype))
        criterions = [rows.criterion(estimator) for estimator in chosen.values()]
        serial = rows.model._uses_lapack(rows.example_y) or not isinstance(rows, Enumerated)
        whole = Refits(np.zeros((*shape, model.size)), np.zeros((*shape, model.size)), np.zeros(shape, np.int8))
        for k, size in enumerate(sizes):
            length = _room(rows, size)
            width = int(np.clip(2**22 // (length * model.size), 1, 64))

            def batch(first: int, size: int = size, length: int = length, width: int = width) -> list[Refits]:
                numbers = np.arange(first, first + width).clip(max=datasets - 1)
                tables = [rows.table(size, np.random.default_rng([seed, size, i])) for i in numbers]
                many = stacked(tables, max(length, *(len(counts) for _, counts in tables)), rows.dtype)
                pairs = zip(criterions, limits, strict=True)
                return jax.device_get([refit(Objective(m, many, ridge, free), at.theta, scale) for m, at in pairs])

            starts = range(0, datasets, width)
            for first, results in zip(starts, in_parallel(batch, starts, serial=serial), strict=True):
                for e, result in enumerate(results):
                    for target, values in zip(whole, result, strict=True):
                        target[k, e, first : first + width] = values[: datasets - first]
                display.update(f"{size:,} rows: {min(first + width, datasets):,} of {datasets:,} tables")

    notes = list(dict.fromkeys(note for found in limits for note in found.notes))
    if failed := np.sum(whole.status != Status.CONVERGED):
        notes.append(
            f"{failed:,} of {plural(whole.status.size, 'fit')} failed, most often because a table was separated. The "
            "summaries leave them out, which flatters an estimator that fails often. A penalty (--l2, or l2=) helps."
        )
    return Simulation(
        n=np.array(sizes),
        labels=tuple(chosen),
        names=model.names,
        target=np.array([rows.theta if rows.well_specified else found.theta for found in limits], float),
        sigma=np.array([found.sigma for found in limits]),
        theta=whole.theta,
        se=np.sqrt(whole.variances.clip(0)),
        level=level,
        notes=tuple(notes),
        _codes=whole.status,
    )


def _room(rows: Population, n: int) -> int:
    """A length that a table's distinct rows all but never exceed, so that one compiled program serves."""
    if not isinstance(rows, Enumerated):
        return n
    seen = -np.expm1(n * np.log1p(-rows.rows.weight.astype(float).clip(max=1 - 1e-12)))
    return min(n, len(seen), 16 * math.ceil((seen.sum() + 6 * math.sqrt(seen @ (1 - seen)) + 2) / 16))
