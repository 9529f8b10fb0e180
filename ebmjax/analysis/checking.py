"""A check of a fit: the table's means, pair frequencies and sum scores beside those of rows drawn from the model."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..data.table import Table
from ..engine.host import on_host
from ..errors import InputError, collected_warnings, printable
from ..fitting import Fit
from ..fitting.estimates import Result, aligned, cell, with_notes
from ..fitting.means import remedy
from ..fitting.recipe import recipe_of
from ..sampling import sample
from ..sampling.query import check_counts

if TYPE_CHECKING:
    import pandas as pd

KINDS = ("mean", "pair", "sum")
_MOST_STATES = 2000
_MISFIT = 4  # standard errors


class FitCheck(Result):
    """Frequencies in the table and under the model, aligned.

    Attributes:
        names, kinds: what each is. A `mean` is the share of a state above a column's first, a `pair` that of two such
            states together, and a `sum` that of a total of the states.
        observed, simulated: the shares in the table, with its weights, and in the draws.
        se, z: the error of their difference if the rows are independent, and the difference over it. Fitting draws the
            means and pairs together, so a sound model's z are mostly under 1 there.
    """

    names: tuple[str, ...]
    kinds: np.ndarray
    observed: np.ndarray
    simulated: np.ndarray
    se: np.ndarray
    draws: int
    notes: tuple[str, ...]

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
        title = f"Check of the fit, against {self.draws:,} rows drawn from it"
        return with_notes([title, "", *aligned(list(zip(*rows, strict=True)))], self.notes if notes else ())

    __repr__ = summary


def _frequencies(x: np.ndarray, weight: np.ndarray, sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each share, among the rows that have its cells, and the effective number of those rows."""
    site, state = _states(sizes)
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


def _states(sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    site, state = np.nonzero(np.arange(1, max(sizes)) < np.array(sizes)[:, None])
    return site, state + 1


def _drawn(fit: Fit, table: Table, draws: int, **options: Any) -> np.ndarray:
    if table.y is None:
        return sample(fit.model, fit.params, draws, **options)
    mass = np.cumsum(table.counts * table.weights)
    rows = np.searchsorted(mass, (np.arange(draws) + 0.5) / draws * mass[-1])
    return sample(fit.model, fit.params, y=table.y[rows], **options)


@on_host()
def check_fit(fit: Fit, *, draws: int | None = None, seed: int = 0, sweeps: int = 200) -> FitCheck:
    """Compare a fit's table with `draws` rows from the fitted model, by default ten for each, from 20,000 to 200,000.

    The sum scores are the sharpest test, since a pairwise model does not fit them directly. `sweeps` is `sample`'s.

    >>> import ebmjax as ebm
    >>> check = ebm.check_fit(ebm.fit("ising", ebm.rochdale(), counts="count"))
    >>> check.to_frame().kind.value_counts().to_dict()
    {'pair': 28, 'sum': 9, 'mean': 8}
    """
    table, sizes = recipe_of(fit, "check_fit").problem.table, fit.model.sizes
    site, state = _states(sizes)
    if len(site) > _MOST_STATES:
        raise InputError(f"The check would pair {len(site):,} states, and the limit is {_MOST_STATES:,}.")
    draws = int(np.clip(10 * table.n, 20_000, 200_000)) if draws is None else draws
    check_counts(draws=draws)
    with collected_warnings() as notes:
        rows = _drawn(fit, table, draws, seed=seed, sweeps=sweeps)
    observed, n = _frequencies(table.x, table.counts * table.weights ** np.array([[1], [2]]), sizes)
    simulated = _frequencies(rows, np.ones((2, draws)), sizes)[0]
    # Half an observation keeps a state that is never drawn from having no error at all.
    share = (simulated * n + 0.5) / (n + 1)
    se = np.sqrt(share * (1 - share) * (1 / n + 1 / draws))
    levels = list(fit.coding.items())
    labels = [levels[i][0] + f"={levels[i][1][a]}" * (sizes[i] > 2) for i, a in zip(site, state, strict=True)]
    pairs = [f"{labels[a]}:{labels[b]}" for a, b in np.argwhere(site[:, None] < site).tolist()]
    sums = [f"sum={total}" for total in range(len(site) + 1)]
    kinds, off = np.repeat(KINDS, [len(labels), len(pairs), len(sums)]), abs(observed - simulated) > _MISFIT * se
    if not fit.converged:
        notes.append(f"This fit ended as {fit.status}, so draws from it are not trustworthy.")
    if off[kinds != "sum"].mean() > 0.02:
        notes.append(_MOMENTS.format(off[kinds != "sum"].mean(), _MISFIT) + remedy(fit.settings))
    elif off[kinds == "sum"].any():
        notes.append(_SUMS.format(_MISFIT))
    if table.dependence.clusters is not None or table.dependence.lags:
        notes.append("z takes the rows as independent, so here it overstates any misfit.")
    figures = {"observed": observed, "simulated": simulated, "se": se}
    return FitCheck(names=(*labels, *pairs, *sums), kinds=kinds, draws=draws, notes=tuple(notes), **figures)


_MOMENTS = (
    "The model's draws are unlike the table: {:.0%} of the means and pair frequencies are off by over {} errors. "
)
_SUMS = (
    "The sum scores are off by over {} errors, so the table has dependence that this model lacks. Try kpairwise, or "
    "latent classes."
)
