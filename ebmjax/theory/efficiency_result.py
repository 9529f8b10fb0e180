"""The result of `efficiency`, and its summary."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import printable
from ..fitting import Fit
from ..results.estimates import Result, aligned, with_notes
from .comparison import Comparison

if TYPE_CHECKING:
    import pandas as pd


class Trial(NamedTuple):
    """One estimator's result on the table.

    Attributes:
        fit, status: the fit and its status. They are None and `refused` if the estimator cannot be used here.
        seconds: the time that the fit took.
        comparison: its covariance against that of `ml`, if both could be computed.
        verdict: the conclusion about this estimator, in a sentence or two.
    """

    fit: Fit | None
    status: str
    seconds: float
    comparison: Comparison | None
    verdict: str


class Efficiency(Result):
    """Several estimators' fits of one table, their efficiencies, and advice on which to use.

    Attributes:
        trials: by label, each estimator's `fit`, `status`, `seconds`, `comparison` against `ml` and `verdict` in words.
        reference: the label of the fit that stands for the truth, or None if no fit converged.
        recommended: the label of the estimator to use, or None.
        advice: the reason for that choice, in a sentence or two.
        notes: remarks on the table, and on what the comparison assumes.
    """

    names: tuple[str, ...]
    trials: Mapping[str, Trial]
    reference: str | None
    recommended: str | None
    advice: str
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<Efficiency: {printable(self.advice)}>"

    def to_frame(self) -> "pd.DataFrame":
        """The times and efficiencies as a DataFrame, with a row per estimator."""
        import pandas as pd

        return pd.DataFrame(efficiency_rows(self)).set_index("estimator")

    def summary(self, *, notes: bool = True) -> str:
        """The estimates side by side, then each estimator's time and efficiency, and the advice."""
        lines = [*self._estimate_lines(), *self._efficiency_lines(), ""]
        lines += [printable(f"{label}: {trial.verdict}") for label, trial in self.trials.items()]
        lines += ["", printable(self.advice)]
        return with_notes(lines, self.notes if notes else ())

    def _estimate_lines(self) -> list[str]:
        fits = converged_fits(self)
        if not fits:
            return []
        columns = [["parameter", *map(printable, self.names)]]
        for label, fit in fits.items():
            cells = [f"{estimate:z.3f}" for estimate in fit.theta]
            if fit.errors.ready:
                cells = [f"{cell} ({error:.3f})" for cell, error in zip(cells, fit.se, strict=True)]
            columns.append([printable(label), *cells])
        return ["Estimates (standard errors)", "", *aligned(columns), ""]

    def _efficiency_lines(self) -> list[str]:
        def cell(value: float, form: str) -> str:
            return "-" if math.isnan(value) else format(value, form)

        table = [["estimator", "fit", "seconds", "efficiency", "at worst"]]
        for row in efficiency_rows(self):
            overall = cell(row["efficiency"], ".1%")
            if row["efficiency_error"] > 0:
                overall += f" ± {row['efficiency_error']:.1%}"
            seconds = cell(row["seconds"], ".2f")
            least = cell(row["least_efficiency"], ".1%")
            table.append([printable(row["estimator"]), row["status"], seconds, overall, least])
        return aligned(list(zip(*table, strict=True)))


def efficiency_rows(result: Efficiency) -> list[dict[str, Any]]:
    """Each estimator's status, time, efficiencies and conclusion. An efficiency that is not known is NaN."""
    rows = []
    for label, trial in result.trials.items():
        row: dict[str, Any] = {"estimator": label, "status": trial.status, "seconds": trial.seconds}
        row |= dict.fromkeys(["efficiency", "efficiency_error", "least_efficiency"], math.nan)
        row |= {"least_efficient": None, "verdict": trial.verdict}
        against_ml = trial.comparison
        if against_ml is not None:
            row["efficiency"] = against_ml.overall_efficiency
            free_parameters = len(against_ml.ratios)
            row["efficiency_error"] = row["efficiency"] * against_ml.log_det_difference_error / free_parameters
            row["least_efficiency"] = 1 / float(against_ml.ratios[-1])
            row["least_efficient"] = result.names[int(np.nanargmin(against_ml.efficiency))]
        rows.append(row)
    return rows


def converged_fits(result: Efficiency) -> dict[str, Fit]:
    """The fits that converged, by label."""
    return {label: trial.fit for label, trial in result.trials.items() if trial.fit and trial.fit.converged}
