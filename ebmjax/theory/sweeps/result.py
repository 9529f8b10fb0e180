"""The result of a sweep, and its summary."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import listing, plural, printable
from ...keywords import Keyword
from ...notes import Note, Remedy
from ...results.estimates import Result, aligned, read_only, with_notes
from ..covariance.sigma import SigmaStatus
from .blocks import STATUS_NAMES
from .csv_file import headings

if TYPE_CHECKING:
    import pandas as pd

_TIE = 1e-9  # a smaller difference in log det Σ may be rounding error


class Sweep(Result):
    """The log determinant of Σ for each of M models and E estimators.

    Attributes:
        labels, names, theta: the estimators, the parameters and their values [M, P].
        log_det: log det Σ over the parameters that are not fixed, [M, E]. It is infinite unless the status is `ok`.
        exact, log_det_error: whether the states were enumerated, and otherwise the Monte Carlo errors, [M, E].
        status: [M, E] of `ok`, `inconsistent` (the truth is not the criterion's maximum), `singular`, `not_finite` or
            `unmixed` (the chains did not mix).
        best: the label with the least `log_det` for each model. It is None if no estimator is `ok`, or if one whose Σ
            could not be computed might be better.
        statistics: each statistic's values, [M, …]. An estimator that is not `ok` gives them a Σ of NaN.
        resumed: how many models were read back from the file.
        device: the device on which the sweep ran.
    """

    labels: tuple[str, ...]
    names: tuple[str, ...]
    theta: np.ndarray
    log_det: np.ndarray
    log_det_error: np.ndarray
    exact: bool
    statistics: Mapping[str, np.ndarray]
    resumed: int
    device: str
    _codes: np.ndarray  # the values of `SigmaStatus`, [M, E]
    _is_likelihood: np.ndarray  # which estimators are the likelihood, which none can beat, [E]

    @cached_property
    def status(self) -> np.ndarray:
        return read_only(np.array(STATUS_NAMES, object)[self._codes])

    @cached_property
    def _is_ok(self) -> np.ndarray:
        return self._codes == SigmaStatus.OK

    @cached_property
    def _is_ranked(self) -> np.ndarray:
        """Whether each estimator's rank is known, [M, E]. An inconsistent one is last, but a singular Σ has no rank."""
        return self._is_ok | (self._codes == SigmaStatus.INCONSISTENT)

    @cached_property
    def _has_best(self) -> np.ndarray:
        """Whether each model's best estimator is known, [M]: all are ranked, or the likelihood is among the `ok`."""
        all_are_ranked = self._is_ok.any(axis=1) & self._is_ranked.all(axis=1)
        return all_are_ranked | (self._is_ok & self._is_likelihood).any(axis=1)

    @cached_property
    def best(self) -> np.ndarray:
        # Rounding error can put an estimator that ties with the likelihood just ahead of it.
        values = np.where(self._is_ok & self._is_likelihood, -np.inf, self.log_det)
        choice = np.where(self._has_best, values.argmin(axis=1), -1)
        return read_only(np.array([*self.labels, None], object)[choice])

    @property
    def wins(self) -> np.ndarray:
        """The number of models in which the row's estimator has a lower `log_det` than the column's, [E, E].

        A model counts for neither if either has no Σ to rank, or if they differ by under two Monte Carlo errors.
        """
        values = np.where(self._is_ranked, self.log_det, np.nan).T
        errors = np.nan_to_num(self.log_det_error).T
        wins = np.zeros((len(values), len(values)), int)
        for winner, loser in np.ndindex(wins.shape):
            if not self._is_likelihood[loser]:
                margin = _TIE + 2 * np.hypot(errors[winner], errors[loser])
                wins[winner, loser] = np.sum(values[winner] + margin < values[loser])
        return wins

    def __repr__(self) -> str:
        return f"<Sweep: {plural(len(self.theta), 'model')} by {printable(listing(self.labels))}>"

    def to_frame(self) -> "pd.DataFrame":
        """The results as a DataFrame, with a row per model and the columns of the CSV file."""
        import pandas as pd

        shapes = {name: values.shape[1:] for name, values in self.statistics.items()}
        parts = [self.theta, self.log_det, self.status]
        if not self.exact:
            parts.append(self.log_det_error)
        parts += [values.reshape(len(values), -1) for values in self.statistics.values()]
        frame = pd.concat(map(pd.DataFrame, parts), axis=1)
        return frame.set_axis(headings(self.names, self.labels, shapes, not self.exact), axis=1)

    def summary(self, *, notes: bool = True) -> str:
        """Each estimator's median excess in log det Σ over the best, and how often it beats each other one."""
        digest = sweep_digest(self)
        excesses = [row["median_excess"] for row in digest]
        columns = [
            ["estimator", *map(printable, self.labels)],
            ["median excess", *("-" if math.isnan(excess) else f"{excess:z.4f}" for excess in excesses)],
        ]
        for other in self.labels:
            cells = ["-" if row["label"] == other else f"{row['beats'][other]:,}" for row in digest]
            columns.append([printable(f"beats {other}"), *cells])
        for status in STATUS_NAMES:
            counts = [row["statuses"][status] for row in digest]
            if status != "ok" and any(counts):
                columns.append([status, *(f"{count:,}" for count in counts)])
        title = f"log det Σ of {plural(len(self.theta), 'model')}, each of {plural(len(self.names), 'parameter')}"
        return with_notes([title, "", *aligned(columns)], sweep_notes(self) if notes else ())


def sweep_digest(result: Sweep) -> list[dict[str, Any]]:
    """For each estimator: how often it has each status, its median excess over the best one, and its wins."""
    least = result.log_det.min(axis=1)
    wins = result.wins.tolist()
    digest = []
    for index, label in enumerate(result.labels):
        is_compared = result._is_ok[:, index] & result._has_best
        excess = result.log_det[is_compared, index] - least[is_compared]
        counts = np.bincount(result._codes[:, index], minlength=len(STATUS_NAMES)).tolist()
        digest.append(
            {
                "label": label,
                "statuses": dict(zip(STATUS_NAMES, counts, strict=True)),
                "median_excess": float(np.median(excess)) if excess.size else math.nan,
                "beats": {other: n for other, n in zip(result.labels, wins[index], strict=True) if other != label},
            }
        )
    return digest


def sweep_notes(result: Sweep) -> list[str]:
    """The notes on a sweep: the models that have no best estimator, and the size of any Monte Carlo error."""
    is_unmixed = (result._codes == SigmaStatus.UNMIXED).any(axis=1)
    is_undecided = ~result._has_best & ~result._is_ranked.all(axis=1) & ~is_unmixed
    notes = []
    if is_undecided.any():
        notes.append(
            f"There is no best estimator in {plural(int(is_undecided.sum()), 'model')}, where some Σ is singular or "
            "not finite, and so cannot be ranked. The median excess leaves those out. Use smaller parameters, or leave "
            "out an estimator that does not determine them."
        )
    if is_unmixed.any():
        finding = f"The tempered chains did not mix in {plural(int(is_unmixed.sum()), 'model')}, so those have no Σ."
        notes.append(Note(finding, Remedy("Raise {}, and write to a new file.", Keyword("sweeps"))))
    if not result.exact and result._is_ok.any():
        finding = (
            "The figures come from draws. The median Monte Carlo error of log det Σ is "
            f"{np.median(result.log_det_error[result._is_ok]):.2g}, and a win needs two errors."
        )
        notes.append(Note(finding, Remedy("Raise {} to lower it.", Keyword("draws"))))
    return notes
