"""The result of `check_fit`, and the frequencies that it compares."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..data.table import Table
from ..errors import InputError, printable
from ..fitting.estimates import Result, aligned, cell, with_notes
from ..sampling.query import check_counts

if TYPE_CHECKING:
    import pandas as pd

KINDS = ("mean", "pair", "sum", "run")
MOST_STATES = 2000
MISFIT = 4  # standard errors


class FitCheck(Result):
    """Frequencies in the table and under the model, aligned.

    Attributes:
        names, kinds: what each is. A `mean` is the share of a state above a column's first, a `pair` that of two such
            states together, and a `sum` that of a total of the states. For an HMM they are the shares of each
            symbol, of each pair of consecutive ones, and of the `run`s of one symbol that have each length.
        observed, simulated: the shares in the table, with its weights, and in the draws.
        se, z: the error of their difference if the rows are independent, and the difference over it. Fitting draws the
            means and pairs together, so a sound model's z are mostly under 1 there.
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
    _unit = "rows"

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

    def _digest(self) -> list[dict[str, Any]]:
        rows = []
        for kind in KINDS:
            if (own := np.flatnonzero((self.kinds == kind) & np.isfinite(self.z))).size:
                worst = own[abs(self.z[own]).argmax()]
                figures = {name: float(getattr(self, name)[worst]) for name in ("observed", "simulated", "z")}
                spread = float(np.sqrt(np.mean(self.z[own] ** 2)))
                rows.append({"kind": kind, "count": len(own), "rms_z": spread, "worst": self.names[worst], **figures})
        return rows

    def summary(self, *, notes: bool = True) -> str:
        """For each kind, the root mean square of z and the frequency that fits worst."""
        rows = [["kind", "count", "rms z", "worst", "observed", "simulated", "z"]]
        for row in self._digest():
            figures = (cell(name, row[name]) for name in ("observed", "simulated", "z"))
            rows.append([row["kind"], f"{row['count']:,}", f"{row['rms_z']:.2f}", printable(row["worst"]), *figures])
        title = f"Check of the fit, against {self.draws:,} {self._unit} drawn from it"
        lines = [title + ": FAILED" * (not self.passed), "", *aligned(list(zip(*rows, strict=True))), *self._more()]
        return with_notes(lines, self.notes if notes else ())

    def _more(self) -> list[str]:
        """Further lines of its summary."""
        return []

    __repr__ = summary


def frequencies(x: np.ndarray, weight: np.ndarray, sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each share, among the rows that have its cells, and the effective number of those rows."""
    site, state = later_states(sizes)
    together, present, squares = np.zeros((len(site),) * 2), *np.zeros((2, len(sizes), len(sizes)))
    for start in range(0, len(x), 4096):
        part, w = x[start : start + 4096], weight[:, start : start + 4096]
        on, seen = (part[:, site] == state) * 1.0, (part >= 0) * 1.0
        together, present, squares = (
            together + on.T * w[0] @ on,
            present + seen.T * w[0] @ seen,
            squares + seen.T * w[1] @ seen,
        )
    whole = (x >= 0).all(axis=1)
    sums = np.bincount(x[whole].sum(axis=1), weight[0, whole], len(site) + 1)
    first, second = np.nonzero(site[:, None] < site)
    mass, mass2 = (
        np.concatenate([a[site, site], a[site[first], site[second]], np.full(len(sums), w[whole].sum())])
        for a, w in zip((present, squares), weight, strict=True)
    )
    mass = np.where(mass > 0, mass, np.nan)
    return np.concatenate([together.diagonal(), together[first, second], sums]) / mass, mass**2 / mass2.clip(1e-300)


def later_states(sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    site, state = np.nonzero(np.arange(1, max(sizes)) < np.array(sizes)[:, None])
    return site, state + 1


def compared(table: Table, rows: np.ndarray) -> dict[str, Any]:
    """A `FitCheck`'s figures, for a table and rows that were drawn from its fit."""
    sizes, draws = table.coding.sizes, len(rows)
    site, state = later_states(sizes)
    observed, n = frequencies(table.x, table.counts * table.weights ** np.array([[1], [2]]), sizes)
    simulated = frequencies(rows, np.ones((2, draws)), sizes)[0]
    # Half an observation keeps a state that is never drawn from having no error at all.
    share = (simulated * n + 0.5) / (n + 1)
    se = np.sqrt(share * (1 - share) * (1 / n + 1 / draws))
    levels = list(table.coding.items())
    labels = [levels[i][0] + f"={levels[i][1][a]}" * (sizes[i] > 2) for i, a in zip(site, state, strict=True)]
    pairs = [f"{labels[a]}:{labels[b]}" for a, b in np.argwhere(site[:, None] < site).tolist()]
    sums = [f"sum={total}" for total in range(len(site) + 1)]
    return {
        "names": (*labels, *pairs, *sums),
        "kinds": np.repeat(["mean", "pair", "sum"], [len(labels), len(pairs), len(sums)]),
        **{"observed": observed, "simulated": simulated, "se": se, "draws": draws},
    }


def representative_rows(table: Table, draws: int | None) -> np.ndarray:
    """So many rows of the table, in proportion to their weights. By default ten for each, from 20,000 to 200,000."""
    if (states := sum(table.coding.sizes) - len(table.coding)) > MOST_STATES:
        raise InputError(f"The check would pair {states:,} states, and the limit is {MOST_STATES:,}.")
    draws = int(np.clip(10 * table.n, 20_000, 200_000)) if draws is None else draws
    check_counts(draws=draws)
    mass = np.cumsum(table.counts * table.weights)
    return np.searchsorted(mass, (np.arange(draws) + 0.5) / draws * mass[-1])


def unit_of(check: FitCheck) -> str:
    """What its draws are: rows or sequences."""
    return check._unit
