"""The result of `check_fit`, and the frequencies that it compares."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data.table import Table
from ..errors import InputError, printable
from ..results.estimates import Result, aligned, cell, with_notes
from ..sampling.draws import check_draws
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
        observed, simulated: the shares in the table, with its weights, and in the draws. A missing cell counts as
            drawn from the fit, given the rest of its row. An HMM's are those that it predicts for each next step.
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

    @property
    def _compared_with(self) -> str:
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
        title = f"Check of the fit, against {self._compared_with}"
        lines = [title + ": FAILED" * (not self.passed), "", *aligned(list(zip(*rows, strict=True))), *self._more()]
        return with_notes(lines, self.notes if notes else ())

    def _more(self) -> list[str]:
        """Further lines of its summary."""
        return []

    __repr__ = summary


def frequencies(x: np.ndarray, weight: np.ndarray, sizes: tuple[int, ...], totals: Any = None) -> np.ndarray:
    """The weight of the rows that have each state, pair of states and sum score. A cell of −1 has no state.

    The sum scores are the complete rows' own, unless `totals` gives each row's, or −1.
    """
    site, state = later_states(sizes)
    together = _weighted_products(x, weight, lambda rows: rows[:, site] == state)
    totals = np.where((x >= 0).all(axis=1), x.sum(axis=1), -1) if totals is None else totals
    sums = np.bincount(totals + 1, weight, len(site) + 2)[1:]
    return np.concatenate([together.diagonal(), together[site[:, None] < site], sums])


def _fully_observed(x: np.ndarray, weight: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    """For each of the `frequencies`, the weight of the rows that have all of its cells."""
    site = later_states(sizes)[0]
    together = _weighted_products(x, weight, lambda rows: rows >= 0)[np.ix_(site, site)]
    sums = np.full(len(site) + 1, weight @ (x >= 0).all(axis=1))
    return np.concatenate([together.diagonal(), together[site[:, None] < site], sums])


def _weighted_products(x: np.ndarray, weight: np.ndarray, indicators: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    products: Any = 0
    for start in range(0, len(x), 4096):
        columns = indicators(x[start : start + 4096]) * 1.0
        products += columns.T * weight[start : start + 4096] @ columns
    return products


def later_states(sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    site, state = np.nonzero(np.arange(1, max(sizes)) < np.array(sizes)[:, None])
    return site, state + 1


def _completed_shares(
    table: Table, draws: int, complete: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The table's shares with its missing cells drawn from the fit, and their variances over a complete table's.

    Each partial row is completed twice. As far as the two disagree, the share comes from the fit and not the row, and
    it does not vary from table to table.
    """
    sizes = table.coding.sizes
    weight = table.counts * table.weights / np.sum(table.counts * table.weights)
    is_partial = (table.x < 0).any(axis=1)
    shares = frequencies(table.x[~is_partial], weight[~is_partial], sizes) if not is_partial.all() else 0
    if not is_partial.any():
        return np.asarray(shares), np.ones_like(shares)

    partial_share = weight[is_partial].sum()
    rows = _in_proportion(weight * is_partial, math.ceil(draws * partial_share))
    each = np.full(len(rows), partial_share / len(rows))
    first, second = np.split(complete(np.tile(rows, 2)), 2)
    in_either = (frequencies(first, each, sizes) + frequencies(second, each, sizes)) / 2
    agreed_totals = np.where(first.sum(axis=1) == second.sum(axis=1), first.sum(axis=1), -1)
    in_both = frequencies(np.where(first == second, first, -1), each, sizes, agreed_totals)
    shares = shares + in_either
    from_the_fit = (in_either - in_both) / (shares * (1 - shares)).clip(1e-12)
    noise_of_completing = partial_share * table.effective_n / draws
    return shares, np.maximum(1 - from_the_fit, _fully_observed(table.x, weight, sizes)) + noise_of_completing


def compared(table: Table, rows: np.ndarray, complete: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
    """A `FitCheck`'s figures, for a table and complete rows that were drawn from its fit.

    `complete` takes the numbers of some rows of the table, and gives them with their missing cells drawn from the fit.
    Where an answer decides what is missing, only rows so completed are like the model's.
    """
    sizes, draws, n = table.coding.sizes, len(rows), table.effective_n
    site, state = later_states(sizes)
    observed, variance_ratio = _completed_shares(table, draws, complete)
    simulated = frequencies(rows, np.ones(draws), sizes) / draws
    # Half an observation keeps a state that is never drawn from having no error at all.
    share = (simulated * n + 0.5) / (n + 1)
    se = np.sqrt(share * (1 - share) * (variance_ratio / n + 1 / draws))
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
    check_draws(draws, len(table.coding))
    return _in_proportion(table.counts * table.weights, draws)


def _in_proportion(weight: np.ndarray, count: int) -> np.ndarray:
    mass = np.cumsum(weight)
    return np.searchsorted(mass, (np.arange(count) + 0.5) / count * mass[-1])


def compared_with(check: FitCheck) -> str:
    """What of the fit the table was compared with, in words."""
    return check._compared_with
