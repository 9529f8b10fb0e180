"""The result of `simulate`."""

import math
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ..engine.status import Status
from ..errors import listing, plural, printable
from ..results.estimates import Result, aligned, read_only, with_notes

if TYPE_CHECKING:
    import pandas as pd


class Simulation(Result):
    """K table sizes by E estimators by R tables. Summaries are [K, E, P], over the fits that converged.

    Attributes:
        n, labels, names: the sizes, the estimators and the parameters.
        target: what is estimated, [E, P]: the true parameters, or under a `truth` each estimator's θ∞.
        sigma: the asymptotic covariance, [E, P, P]. It is NaN for `nodewise` and a `Lasso`.
        theta, se, status: each fit's, [K, E, R, P] and [K, E, R]. A failed fit's numbers are NaN, and so is
            the error of a parameter that a lasso left out.
        intervals, level: each fit's `conf_int`, [K, E, R, P, 2], and their nominal coverage.
        failed: how many fits did not converge, [K, E].
        bias, variance, coverage: the mean of θ̂ − target, Var(θ̂), and the share of intervals that hold the target.
            Where a fit gives no interval, the estimate alone stands for it.
        power: the share of those intervals that exclude 0. Where the target is 0, that is the rate of false alarms.
        sensitivity, specificity: for a `Lasso`, the share of the true edges that it keeps, and of the absent ones that
            it leaves out, [K, E]. They are NaN for other estimators, and where there is no such edge.
        bias_error, variance_error, coverage_error, power_error, sensitivity_error, specificity_error: their Monte Carlo
            standard errors.
    """

    n: np.ndarray
    labels: tuple[str, ...]
    names: tuple[str, ...]
    target: np.ndarray
    sigma: np.ndarray
    theta: np.ndarray
    se: np.ndarray
    intervals: np.ndarray
    level: float
    notes: tuple[str, ...]
    _codes: np.ndarray
    _free: np.ndarray
    _selection: np.ndarray  # each table's sensitivity and specificity, [K, E, R, 2]

    @cached_property
    def status(self) -> np.ndarray:
        return read_only(np.array([status.name.lower() for status in Status], object)[self._codes])

    @property
    def failed(self) -> np.ndarray:
        return np.sum(self._codes != Status.CONVERGED, axis=2)

    def _mean_and_error(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of values [K, E, R, …], over the fits that converged."""
        used, count = (self._codes == Status.CONVERGED)[..., None], self._converged[..., None]
        mean = np.sum(values, axis=2, where=used) / count
        return mean, np.sqrt(np.sum((values - mean[:, :, None]) ** 2, axis=2, where=used) / (count * (count - 1)))

    @property
    def _converged(self) -> np.ndarray:
        """How many fits did, [K, E], or NaN if they are too few for a variance."""
        count = np.sum(self._codes == Status.CONVERGED, axis=2)
        return np.where(count > 1, count, np.nan)

    @cached_property
    def _summaries(self) -> np.ndarray:
        """Bias, variance, coverage and power, each with its error."""
        misses, count = self.theta - self.target[:, None], self._converged[..., None, None]
        bias = self._mean_and_error(misses)
        variance = self._mean_and_error((misses - bias[0][:, :, None]) ** 2 * count / (count - 1))
        lower, upper = (np.where(np.isnan(end), self.theta, end) for end in np.moveaxis(self.intervals, -1, 0))
        coverage = self._mean_and_error((lower <= self.target[:, None]) & (self.target[:, None] <= upper))
        power = self._mean_and_error((lower < upper) & ((lower > 0) | (upper < 0)))
        return read_only(np.array([*bias, *variance, *coverage, *power]))

    @cached_property
    def _rates(self) -> np.ndarray:
        """The means and then the errors of `_selection`, [2, K, E, 2]."""
        return read_only(np.array(self._mean_and_error(self._selection)))

    @property
    def _selects(self) -> bool:
        return not np.isnan(self._selection).all()

    bias = property(lambda self: self._summaries[0])
    bias_error = property(lambda self: self._summaries[1])
    variance = property(lambda self: self._summaries[2])
    variance_error = property(lambda self: self._summaries[3])
    coverage = property(lambda self: self._summaries[4])
    coverage_error = property(lambda self: self._summaries[5])
    power = property(lambda self: self._summaries[6])
    power_error = property(lambda self: self._summaries[7])
    sensitivity = property(lambda self: self._rates[0, ..., 0])
    sensitivity_error = property(lambda self: self._rates[1, ..., 0])
    specificity = property(lambda self: self._rates[0, ..., 1])
    specificity_error = property(lambda self: self._rates[1, ..., 1])

    def __repr__(self) -> str:
        tables = plural(self.theta.shape[2], "table")
        return f"<Simulation: {tables} of {listing(self.n)} rows, by {printable(listing(self.labels))}>"

    def to_frame(self) -> "pd.DataFrame":
        """A row per size, estimator and parameter."""
        import pandas as pd

        return pd.DataFrame(simulation_columns(self))

    def summary(self, *, notes: bool = True) -> str:
        """A line per size and estimator, averaged over the parameters. Power is over those whose target is not 0."""
        titles = ["estimator", "rows", "failed", "largest |bias|/sd", "N·Var/Σ", f"{self.level:.0%} coverage", "power"]
        rows = [[*titles, "sensitivity", "specificity"] if self._selects else titles]
        for e, k in np.ndindex(self.failed.T.shape):
            cells = ["-" if math.isnan(value) else format(value, form) for value, form in self._figures(k, e)]
            rows.append([printable(self.labels[e]), f"{self.n[k]:,}", f"{self.failed[k, e]:,}", *cells])
        title = f"{plural(self.theta.shape[2], 'table')} of each size, and {plural(len(self.names), 'parameter')}"
        return with_notes([title, "", *aligned(list(zip(*rows, strict=True)))], self.notes if notes else ())

    def _figures(self, k: int, e: int) -> list[tuple[float, str]]:
        """A line of the summary, with each figure's format."""
        free = self._free
        variance, nonzero = self.variance[k, e, free], free & (abs(self.target[e]) > 1e-9)
        varying = variance != 0  # a lasso may leave a parameter out of every fit
        with np.errstate(all="ignore"):
            biases = abs(self.bias[k, e, free][varying]) / np.sqrt(variance[varying])
            figures = [
                (biases.max() if biases.size else np.nan, ".2f"),
                (np.mean(self.n[k] * variance / self.sigma[e].diagonal()[free]), ".3f"),
                (np.mean(self.coverage[k, e, free]), ".1%"),
                (self.power[k, e, nonzero].sum() / nonzero.sum(), ".1%"),
            ]
        rates = [(self.sensitivity[k, e], ".1%"), (self.specificity[k, e], ".1%")]
        return figures + rates if self._selects else figures


def simulation_columns(result: Simulation) -> dict[str, np.ndarray]:
    """The columns of its table, which has a row for each size, estimator and parameter."""
    n, label, name = np.meshgrid(result.n, *(np.array(a, object) for a in (result.labels, result.names)), indexing="ij")
    kinds = [f"{kind}{suffix}" for kind in ("bias", "variance", "coverage") for suffix in ("", "_error")]
    columns = {
        "n": n,
        "estimator": label,
        "name": name,
        "target": result.target,
        **dict(zip(kinds, result._summaries[:6], strict=True)),
        "asymptotic_variance": result.sigma.diagonal(0, 1, 2) / n,
        "failed": result.failed[..., None],
        "power": result.power,
        "power_error": result.power_error,
    }
    if result._selects:
        columns |= {name: getattr(result, name)[..., None] for name in ("sensitivity", "specificity")}
    return {title: np.broadcast_to(values, n.shape).ravel() for title, values in columns.items()}
