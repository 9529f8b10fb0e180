"""The result of `check_fit`."""

from typing import TYPE_CHECKING

import numpy as np

from ...errors import printable
from ...results.estimates import Result, aligned, cell, with_notes

if TYPE_CHECKING:
    import pandas as pd

KINDS = ("mean", "pair", "sum", "run")
# A frequency counts as a misfit if it is off by more than this many standard errors.
MISFIT_Z = 4


class FitCheck(Result):
    """Frequencies in the table and under the model, as aligned arrays.

    Attributes:
        names, kinds: each frequency's name and kind. A `mean` is the share of a state other than a column's first, a
            `pair` is the share of two such states together, and a `sum` is the share of one total of the states. For an
            HMM they are the shares of each symbol, of each pair of consecutive symbols, and of the `run`s of one symbol
            that have each length. A `statistic` is the mean of one that you named.
        observed, simulated: the shares in the table, with its weights, and in the draws. A missing cell counts as
            drawn from the fit, given the rest of its row. For an HMM, `simulated` holds the shares that it predicts for
            each next step.
        se, z: the standard error of their difference if the rows are independent, and the difference divided by it.
            Fitting pulls the model's means and pairs towards the table's, so a sound model has most |z| < 1 there.
        faults: those of the `notes` that say that the model does not fit. It has `passed` if there are none.
    """

    names: tuple[str, ...]
    kinds: np.ndarray
    observed: np.ndarray
    simulated: np.ndarray
    se: np.ndarray
    draws: int
    notes: tuple[str, ...]
    faults: tuple[str, ...] = ()

    @property
    def compared_with(self) -> str:
        """What the table was compared with, in words that follow "Check of the fit, against"."""
        return f"{self.draws:,} rows drawn from it"

    @property
    def passed(self) -> bool:
        return not self.faults

    @property
    def z(self) -> np.ndarray:
        return (self.observed - self.simulated) / self.se

    def to_frame(self) -> "pd.DataFrame":
        """A row per frequency, indexed by name: `kind`, `observed`, `simulated`, `se` and `z`."""
        import pandas as pd

        columns = {"kind": self.kinds, **{name: getattr(self, name) for name in ("observed", "simulated", "se", "z")}}
        return pd.DataFrame(columns, index=pd.Index(self.names, name="name"))

    def summary(self, *, notes: bool = True) -> str:
        """For each kind of frequency, the root mean square of z and the frequency that fits worst."""
        rows = [["kind", "count", "rms z", "worst", "observed", "simulated", "z"]]
        for kind in KINDS:
            members = np.flatnonzero((self.kinds == kind) & np.isfinite(self.z))
            if not members.size:
                continue
            z = self.z[members]
            worst = members[abs(z).argmax()]
            figures = (cell(name, float(getattr(self, name)[worst])) for name in ("observed", "simulated", "z"))
            rms_z = np.sqrt(np.mean(z**2))
            rows.append([kind, f"{len(members):,}", f"{rms_z:.2f}", printable(self.names[worst]), *figures])
        title = f"Check of the fit, against {self.compared_with}"
        if not self.passed:
            title += ": FAILED"
        lines = [title, "", *aligned(list(zip(*rows, strict=True))), *self._statistic_lines(), *self._further_lines()]
        return with_notes(lines, self.notes if notes else ())

    def _statistic_lines(self) -> list[str]:
        """A table with a line for each of the model's terms and the user's statistics, if there are any."""
        columns = {name: getattr(self, name) for name in ("observed", "simulated", "se", "z")}
        rows = [
            [printable(self.names[place]), *(cell(name, float(values[place])) for name, values in columns.items())]
            for place in np.flatnonzero(~np.isin(self.kinds, KINDS))
        ]
        return ["", *aligned(list(zip(["statistic", *columns], *rows, strict=True)))] if rows else []

    def _further_lines(self) -> list[str]:
        """The lines that a subclass adds to the summary."""
        return []

    __repr__ = summary
