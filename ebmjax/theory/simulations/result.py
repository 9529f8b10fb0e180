"""The result of `simulate`."""

import math
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ...engine.status import Status
from ...errors import listing, plural, printable
from ...results.estimates import Result, aligned, read_only, with_notes

if TYPE_CHECKING:
    import pandas as pd


class Simulation(Result):
    """The fits of E estimators to R tables of each of K sizes. Summaries are [K, E, P], over the fits that converged.

    Attributes:
        n, labels, names: the sizes, the estimators and the parameters.
        target: what is estimated, [E, P]: the true parameters, or under a `truth` each estimator's θ∞.
        sigma: the asymptotic covariance, [E, P, P]. It is NaN for `sml`, `nodewise` and a `Lasso`.
        theta, se, status: each fit's estimates and errors, [K, E, R, P], and its status, [K, E, R]. A failed fit's
            numbers are NaN. After a lasso, so is the error of a term that the table cannot determine without it.
        intervals, level: each fit's `conf_int`, [K, E, R, P, 2], and their nominal coverage.
        failed: how many fits did not converge, [K, E].
        bias, variance, coverage: the mean of θ̂ − target, Var(θ̂), and the share of intervals that hold the target.
            Where a fit gives no interval, the estimate alone stands for it.
        rmse: the root of the mean of (θ̂ − target)².
        power: the share of those intervals that exclude 0. Where the target is 0, that is the rate of false alarms.
        sensitivity, specificity: for a `Lasso`, the share of the true edges that it keeps, and of the absent ones that
            it leaves out, [K, E]. They are NaN for other estimators, and where there is no such edge.
        bias_error, variance_error, coverage_error, rmse_error, power_error, sensitivity_error, specificity_error: their
            Monte Carlo standard errors.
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
    _codes: np.ndarray  # each fit's `Status`
    _free: np.ndarray  # which parameters are estimated
    _has_lasso: bool
    _selection: np.ndarray  # each table's sensitivity and specificity, [K, E, R, 2]

    @cached_property
    def status(self) -> np.ndarray:
        return read_only(np.array([status.name.lower() for status in Status], object)[self._codes])

    @property
    def failed(self) -> np.ndarray:
        return np.sum(self._codes != Status.CONVERGED, axis=2)

    @property
    def _converged_count(self) -> np.ndarray:
        """How many fits converged, [K, E], or NaN if they are too few for a variance."""
        count = np.sum(self._codes == Status.CONVERGED, axis=2)
        return np.where(count > 1, count, np.nan)

    def _mean_and_error(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean of values [K, E, R, X] over the fits that converged, and its standard error, both [K, E, X]."""
        converged = (self._codes == Status.CONVERGED)[..., None]
        count = self._converged_count[..., None]
        mean = np.sum(values, axis=2, where=converged) / count
        squares = np.sum((values - mean[:, :, None]) ** 2, axis=2, where=converged)
        return mean, np.sqrt(squares / (count * (count - 1)))

    @cached_property
    def _summaries(self) -> np.ndarray:
        """The bias, variance, coverage, power and RMSE, each followed by its Monte Carlo error, [10, K, E, P]."""
        target = self.target[:, None]
        deviations = self.theta - target
        count = self._converged_count[..., None, None]
        bias = self._mean_and_error(deviations)
        # Measured from the least estimate, equal estimates have a variance of exactly 0, with no rounding error.
        shifted = self.theta - np.fmin.reduce(self.theta, axis=2, keepdims=True)
        centred = shifted - self._mean_and_error(shifted)[0][:, :, None]
        variance = self._mean_and_error(centred**2 * count / (count - 1))
        lower, upper = (np.where(np.isnan(end), self.theta, end) for end in np.moveaxis(self.intervals, -1, 0))
        coverage = self._mean_and_error((lower <= target) & (target <= upper))
        power = self._mean_and_error((lower < upper) & ((lower > 0) | (upper < 0)))
        mean_square, its_error = self._mean_and_error(deviations**2)
        rmse = np.sqrt(mean_square)
        rmse_error = its_error / np.where(rmse == 0, 1, 2 * rmse)
        return read_only(np.array([*bias, *variance, *coverage, *power, rmse, rmse_error]))

    @cached_property
    def _rates(self) -> np.ndarray:
        """The means and then the Monte Carlo errors of the sensitivity and specificity, [2, K, E, 2]."""
        return read_only(np.array(self._mean_and_error(self._selection)))

    bias = property(lambda self: self._summaries[0])
    bias_error = property(lambda self: self._summaries[1])
    variance = property(lambda self: self._summaries[2])
    variance_error = property(lambda self: self._summaries[3])
    coverage = property(lambda self: self._summaries[4])
    coverage_error = property(lambda self: self._summaries[5])
    power = property(lambda self: self._summaries[6])
    power_error = property(lambda self: self._summaries[7])
    rmse = property(lambda self: self._summaries[8])
    rmse_error = property(lambda self: self._summaries[9])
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
        if self._has_lasso:
            titles += ["sensitivity", "specificity"]
        rows = [titles]
        for e, k in np.ndindex(self.failed.T.shape):
            cells = ["-" if math.isnan(value) else format(value, spec) for value, spec in self._figures(k, e)]
            rows.append([printable(self.labels[e]), f"{self.n[k]:,}", f"{self.failed[k, e]:,}", *cells])
        title = f"{plural(self.theta.shape[2], 'table')} of each size, and {plural(len(self.names), 'parameter')}"
        return with_notes([title, "", *aligned(list(zip(*rows, strict=True)))], self.notes if notes else ())

    def _figures(self, k: int, e: int) -> list[tuple[float, str]]:
        """The summary's figures for the k-th size and the e-th estimator, each with its format."""
        free = self._free
        variance = self.variance[k, e, free]
        varies = variance != 0  # a lasso may leave a parameter out of every fit
        has_nonzero_target = free & (abs(self.target[e]) > 1e-9)
        with np.errstate(all="ignore"):
            biases = abs(self.bias[k, e, free][varies]) / np.sqrt(variance[varies])
            figures = [
                (biases.max() if biases.size else np.nan, ".2f"),
                (np.mean(self.n[k] * variance / self.sigma[e].diagonal()[free]), ".3f"),
                (np.mean(self.coverage[k, e, free]), ".1%"),
                (self.power[k, e, has_nonzero_target].sum() / has_nonzero_target.sum(), ".1%"),
            ]
        if self._has_lasso:
            figures += [(self.sensitivity[k, e], ".1%"), (self.specificity[k, e], ".1%")]
        return figures


def simulation_columns(result: Simulation) -> dict[str, np.ndarray]:
    """The columns of a simulation's table, which has a row for each size, estimator and parameter."""
    n, label, name = np.meshgrid(
        result.n, np.array(result.labels, object), np.array(result.names, object), indexing="ij"
    )
    columns = {
        "n": n,
        "estimator": label,
        "name": name,
        "target": result.target,
        "bias": result.bias,
        "bias_error": result.bias_error,
        "variance": result.variance,
        "variance_error": result.variance_error,
        "coverage": result.coverage,
        "coverage_error": result.coverage_error,
        "asymptotic_variance": result.sigma.diagonal(0, 1, 2) / n,
        "failed": result.failed[..., None],
        "power": result.power,
        "power_error": result.power_error,
    }
    if result._has_lasso:
        columns |= {"sensitivity": result.sensitivity[..., None], "specificity": result.specificity[..., None]}
    columns |= {"rmse": result.rmse, "rmse_error": result.rmse_error}
    return {title: np.broadcast_to(values, n.shape).ravel() for title, values in columns.items()}
