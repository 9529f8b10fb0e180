"""The result of `simulate` at a matrix of true parameters."""

from typing import TYPE_CHECKING

import numpy as np

from ...errors import listing, plural, printable
from ...results.estimates import Result, aligned, with_notes
from .result import Simulation

if TYPE_CHECKING:
    import pandas as pd

_WITH_ERRORS = ("bias", "variance", "rmse", "coverage", "power")
_TITLES = ("target", *(name + end for name in _WITH_ERRORS for end in ("", "_error")), "asymptotic_variance", "failed")
_OF_A_LASSO = ("sensitivity", "specificity")


def summary_titles(has_lasso: bool) -> tuple[str, ...]:
    """The names of the summaries that a study keeps for each model, size, estimator and parameter."""
    return (*_TITLES, *(_OF_A_LASSO if has_lasso else ()), "unmixed")


class Study(Result):
    """The summaries of E estimators on `datasets` tables of each of K sizes, from each of M models.

    Attributes:
        n, labels, names: the sizes, the estimators and the parameters.
        theta: the true parameters, [M, P].
        seeds: each model's seed, [M]. With it, `simulate` at that model alone gives the same tables, and every fit.
        bias, variance, rmse, coverage, power: as for a `Simulation`, [M, K, E, P]. Each has a Monte Carlo standard
            error, such as `rmse_error`.
        asymptotic_variance: the diagonal of Σ over the size, [M, K, E, P].
        failed: how many fits did not converge, [M, K, E]. Where an estimator has no Σ, all of them count as failed.
        sensitivity, specificity: as for a `Simulation`, [M, K, E]. They are NaN but for a `Lasso`.
        unmixed: whether each model's draws failed their check of mixing, [M].
        resumed: how many models were read from the file.
        simulations: with `keep_fits`, each model's `Simulation`, which holds its fits. Otherwise it is empty.
    """

    n: np.ndarray
    labels: tuple[str, ...]
    names: tuple[str, ...]
    theta: np.ndarray
    seeds: np.ndarray
    datasets: int
    level: float
    resumed: int
    simulations: tuple[Simulation, ...]
    notes: tuple[str, ...]
    _free: np.ndarray
    _titles: tuple[str, ...]
    _summaries: np.ndarray  # [M, K, E, P, titles]

    def _column(self, title: str) -> np.ndarray:
        return self._summaries[..., self._titles.index(title)]

    def _selection_rate(self, title: str) -> np.ndarray:
        return self._column(title)[..., 0] if title in self._titles else np.full(self.failed.shape, np.nan)

    bias = property(lambda self: self._column("bias"))
    bias_error = property(lambda self: self._column("bias_error"))
    variance = property(lambda self: self._column("variance"))
    variance_error = property(lambda self: self._column("variance_error"))
    rmse = property(lambda self: self._column("rmse"))
    rmse_error = property(lambda self: self._column("rmse_error"))
    coverage = property(lambda self: self._column("coverage"))
    coverage_error = property(lambda self: self._column("coverage_error"))
    power = property(lambda self: self._column("power"))
    power_error = property(lambda self: self._column("power_error"))
    asymptotic_variance = property(lambda self: self._column("asymptotic_variance"))
    failed = property(lambda self: self._column("failed")[..., 0].astype(int))
    sensitivity = property(lambda self: self._selection_rate("sensitivity"))
    specificity = property(lambda self: self._selection_rate("specificity"))
    unmixed = property(lambda self: self._column("unmixed")[:, 0, 0, 0].astype(bool))

    def __repr__(self) -> str:
        tables = f"{plural(self.datasets, 'table')} of {listing(self.n)} rows"
        return f"<Study: {plural(len(self.theta), 'model')}, {tables}, by {printable(listing(self.labels))}>"

    def to_frame(self) -> "pd.DataFrame":
        """A row per model, size, estimator and parameter, as in the CSV file."""
        import pandas as pd

        axes = [range(len(self.theta)), self.n, self.labels, self.names]
        index = pd.MultiIndex.from_product(axes, names=["model", "n", "estimator", "name"])
        values = self._summaries.reshape(len(index), -1)
        return pd.DataFrame(values, index, list(self._titles), copy=True).astype({"failed": int}).reset_index()

    def summary(self, *, notes: bool = True) -> str:
        """A line per size and estimator, with medians over the models of figures averaged over the parameters."""
        rows = [["estimator", "rows", "failed", "RMSE", "N·Var/Σ", f"{self.level:.0%} coverage"]]
        free = self._free
        figures = [
            (np.sqrt(np.mean(self.rmse[..., free] ** 2, axis=-1)), ".4g"),
            (np.mean(self.variance[..., free] / self.asymptotic_variance[..., free], axis=-1), ".3f"),
            (np.mean(self.coverage[..., free], axis=-1), ".1%"),
        ]
        for title in _OF_A_LASSO:
            if title in self._titles:
                rows[0].append(title)
                figures.append((self._selection_rate(title), ".1%"))
        for e, k in np.ndindex(len(self.labels), len(self.n)):
            cells = [_median_text(values[:, k, e], spec) for values, spec in figures]
            rows.append([printable(self.labels[e]), f"{self.n[k]:,}", f"{self.failed[:, k, e].sum():,}", *cells])
        title = f"Medians over {plural(len(self.theta), 'model')}, with {plural(self.datasets, 'table')} of each size"
        return with_notes([title, "", *aligned(list(zip(*rows, strict=True)))], self.notes if notes else ())


def _median_text(values: np.ndarray, spec: str) -> str:
    known = values[~np.isnan(values)]
    return format(np.median(known), spec) if known.size else "-"
