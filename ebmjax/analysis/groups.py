"""`compare_groups`: one model fitted to each group of a table under one coding, and tests of their differences."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data import Coding, read_table
from ..data.coding import observed_levels
from ..data.columns import Column
from ..data.roles import apply_na, as_list, read_labels
from ..data.table import Table
from ..engine.progress import Progress
from ..errors import FitWarning, InputError, listing, plural, printable, unknown
from ..fitting import SML, Fit, NonLocal, fit
from ..fitting.estimates import Result, aligned, cell, with_notes
from ..fitting.recipe import Recipe
from ..fitting.sparse import Penalised
from ..fitting.survey import independent_units
from ..models import Model
from ..models.pairwise import Pairwise
from ..sampling.query import check_counts
from .group_tests import by_permutation, by_wald, spans_groups
from .inference import HypothesisTest, adjust
from .network import edge_names, edge_weights

if TYPE_CHECKING:
    import pandas as pd

_MOST_GROUPS = 50
_UNITS_FOR_WALD = 10  # per parameter, in each group
_DETERMINED = 0.97
_TITLES = {"all": "all parameters", "edges": "all edges", "strength": "global strength"}


class GroupComparison(Result):
    """A fit per group, and tests that they are equal. A term is one parameter, or a Potts edge's whole table.

    Attributes:
        fits: by the groups' labels, in order. `comparison[label]` is the same.
        test: `wald` or `permutation`.
        overall: tests of `all` parameters, of all `edges` and, by permutation, of the global `strength` Σ|weight|.
        names, is_edge, estimates, p: for the terms. `estimates` is [groups, terms].
        se: the Wald errors of the second group's estimates less the first's, if there are two.
        status: `converged` if every fit is, and otherwise the first other status.
    """

    fits: Mapping[Any, Fit]
    by: str
    test: str
    overall: Mapping[str, HypothesisTest]
    names: tuple[str, ...]
    is_edge: np.ndarray
    estimates: np.ndarray
    p: np.ndarray
    se: np.ndarray
    notes: tuple[str, ...]
    _heading: tuple[str, ...]

    def __getitem__(self, label: Any) -> Fit:
        if label not in self.fits:
            raise unknown("group", label, map(repr, self.fits))
        return self.fits[label]

    def __repr__(self) -> str:
        return f"<GroupComparison: {printable(self._heading[0])}>"

    @property
    def coding(self) -> Coding:
        return next(iter(self.fits.values())).coding

    @property
    def status(self) -> str:
        return next((own.status for own in self.fits.values() if not own.converged), "converged")

    @property
    def converged(self) -> bool:
        return self.status == "converged"

    def _columns(self) -> dict[str, np.ndarray]:
        columns = {f"{self.by}={label}": own for label, own in zip(self.fits, self.estimates, strict=True)}
        if len(self.fits) == 2:
            columns |= {"difference": self.estimates[1] - self.estimates[0]} | (
                {"se": self.se} if self.test == "wald" else {}
            )
        columns["p"] = self.p
        for method in ("holm", "fdr"):
            columns[f"p_{method}"] = corrected = np.zeros(len(self.p))
            for family in (self.is_edge, ~self.is_edge):
                corrected[family] = adjust(self.p[family], method)
        return columns

    def to_frame(self) -> "pd.DataFrame":
        """A row per term: each group's estimate, their difference, and p-values.

        `p_holm` and `p_fdr` are corrected over the edges, and separately over the other terms.
        """
        import pandas as pd

        return pd.DataFrame({"is_edge": self.is_edge, **self._columns()}, index=pd.Index(self.names, name="name"))

    def _overall_rows(self) -> list[list[str]]:
        rows = [["test that the groups have equal", "statistic", "df", "p"]]
        for name, found in self.overall.items():
            rows.append([_TITLES[name], cell("z", found.statistic), f"{found.df or '-'}", cell("p", found.p)])
        return rows

    def summary(self, *, notes: bool = True) -> str:
        """The overall tests, and the table of terms."""
        terms = [["term", *map(printable, self.names)]]
        terms += [
            [printable(name), *(cell("" if "=" in name else name, v) for v in values)]
            for name, values in self._columns().items()
        ]
        overall = aligned(list(zip(*self._overall_rows(), strict=True)))
        return with_notes(
            [*map(printable, self._heading), "", *overall, "", *aligned(terms)], self.notes if notes else ()
        )


def compare_groups(
    model: Model | str,
    data: Any,
    by: Any,
    estimator: Any = "pl",
    *,
    test: str | None = None,
    permutations: int = 1000,
    **options: Any,
) -> GroupComparison:
    """Fit each group of a table under the whole table's coding, and test for differences overall and term by term.

    Args:
        by: a column's name, or a label per row. Rows without one are left out.
        test: `wald`, or `permutation`, which repeats any selection. By default it is Wald's if nothing is penalised and
            each group has ten rows a parameter. If some group then has no finite estimate, all are fitted with a light
            penalty, which a permutation test allows.
        options: those of `fit`. Clusters within groups are permuted whole. Those that span groups make the test paired.

    >>> import ebmjax as ebm
    >>> result = ebm.compare_groups("ising", ebm.rochdale(), "Over38", counts="count", columns=["EconActive", "Child"])
    >>> list(result.fits), result.test, result.overall["edges"].df
    (['no', 'yes'], 'wald', 1)
    """
    if test not in (None, "wald", "permutation"):
        raise unknown("test", test, ["wald", "permutation"])
    check_counts(permutations=permutations)
    sheet = read_table(data)
    column = read_labels(apply_na(sheet, options.get("na")), by, "by")
    name = column.name or str(getattr(by, "name", None) or "group")
    if isinstance(by, str) or getattr(by, "name", None) in sheet.names:
        options["ignore"] = [*as_list(options.get("ignore")), name]
    _labels(column, slice(None), name)
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        pooled = fit(model, sheet, estimator, **options)
    recipe: Recipe = pooled._recipe
    table, notes = recipe.problem.table, list(recipe.problem.table.notes)
    labels = _labels(column, table.positions, name)
    group = column.look_up([labels.index(v) if v in labels else -1 for v in column.values])[table.positions].astype(int)
    if group.min() < 0:
        notes.append(f"Left out {plural(table.counts[group < 0].sum(), 'row')} with no {name!r}.")
    changed, table, group = (
        group.min() < 0,
        replace(table.recounted(table.counts * (group >= 0)), notes=()),
        group[group >= 0],
    )
    recipe, parts = recipe.on(table), [table.recounted(table.counts * (group == g)) for g in range(len(labels))]
    for label, part in zip(labels, parts, strict=True):
        if (count := part.n if part.dependence.clusters is None else part.dependence.clusters.max() + 1) < 2:
            raise InputError(
                f"The group {name}={label} has under two rows or clusters ({count:g}). Merge it with another."
            )

    with Progress(options.get("progress")) as display:
        fits = [recipe.on(part).run(display)[0] for part in parts]
        penalised, permutable = (
            isinstance(recipe.method, Penalised) or recipe.problem.ridge.any(),
            _permutable(recipe, group),
        )
        lost = [
            (label, own) for label, own in zip(labels, fits, strict=True) if own.status in ("unbounded", "singular")
        ]
        if lost and test != "wald" and permutable and not penalised:
            notes.append(
                _PENALISED.format(name, lost[0][0], lost[0][1].status)
                + "".join(f" {n}" for n in lost[0][1].notes if n.startswith("In the data"))
            )
            ridge = np.where(recipe.problem.model._unpenalised(), 0.01, 1) * recipe.problem.free
            recipe, penalised, changed = replace(recipe, problem=replace(recipe.problem, ridge=ridge)), True, True
            fits = [recipe.on(part).run(display)[0] for part in parts]
        plenty = min(independent_units(part)[0] for part in parts) >= _UNITS_FOR_WALD * recipe.problem.free.sum()
        slow = recipe.options.stochastic or isinstance(recipe.method, SML | NonLocal) or not pooled._uncertainty.ready
        test = test or ("permutation" if permutable and (penalised or not (plenty or slow)) else "wald")
        names, terms, is_edge, estimates = _terms(fits)
        families = {"all": recipe.problem.free}
        if is_edge.any():
            families["edges"] = recipe.problem.free & np.isin(
                np.arange(pooled.model.size), np.concatenate([terms[i] for i in np.flatnonzero(is_edge)])
            )
        if test == "wald":
            found = by_wald(fits, table, group, terms, families)
            notes += [_SHRUNKEN] * bool(penalised) + [_FEW] * (not plenty)
        else:
            pooled = recipe.run(display)[0] if changed else Fit(**vars(pooled) | {"_recipe": recipe})
            found = by_permutation(fits, pooled, group, terms, families, permutations, recipe.options.seed, display)
            notes += [_COARSE.format(permutations, int(is_edge.sum()))] * int(is_edge.sum() > 0.05 * permutations)
            notes += [_WEIGHTED] * bool(np.ptp(table.weights))

    common = [note for note in fits[0].notes if all(note in own.notes for own in fits)]
    notes += common + [
        f"In {name}={label}: {n}" for label, own in zip(labels, fits, strict=True) for n in own.notes if n not in common
    ]
    doubts = _determined(table, group, name, labels) + [
        f"In {name}={label}: {own.notes[-1]}" for label, own in zip(labels, fits, strict=True) if not own.converged
    ]
    for doubt in doubts:
        warnings.warn(printable(doubt), FitWarning, stacklevel=2)
    method = "Wald tests" if test == "wald" else f"{permutations:,} permutations"
    heading = (
        f"{fits[0]._title()[0].rpartition(': ')[0]}, compared across {name} by "
        f"{method}{', paired' * spans_groups(table, group)}",
        listing(
            (f"{name}={label}: {plural(own.n, 'row')}, {own.status}" for label, own in zip(labels, fits, strict=True)),
            _MOST_GROUPS,
            "; ",
        ),
        *fits[0]._heading[2:],
    )
    return GroupComparison(
        fits=dict(zip(labels, fits, strict=True)),
        by=name,
        test=test,
        overall=found.overall,
        names=tuple(names),
        is_edge=is_edge,
        estimates=estimates,
        p=found.p,
        se=found.se,
        notes=tuple(dict.fromkeys([*doubts[:1], *notes, *found.notes])),
        _heading=heading,
    )


def _labels(column: Column, rows: Any, name: str) -> list[Any]:
    if not 2 <= len(labels := observed_levels(column, rows)) <= _MOST_GROUPS:
        raise InputError(
            f"{name!r} has {plural(len(labels), 'label')} ({listing(labels, 5)}), but a comparison takes from 2 to "
            f"{_MOST_GROUPS} groups. Choose another column."
        )
    return labels


def _permutable(recipe: Recipe, group: np.ndarray) -> bool:
    """Whether the groups' rows or clusters could be exchanged, if the groups were alike."""
    table = recipe.problem.table
    whole = not (table.counts % 1).any() and table.n <= 10**7
    return table.dependence.lags is None and (
        whole or (table.dependence.clusters is not None and not spans_groups(table, group))
    )


def _terms(fits: list[Fit]) -> tuple[list[str], list[np.ndarray], np.ndarray, np.ndarray]:
    """Their names, their parameters, whether each is an edge, and their estimates in each group."""
    model, thetas = fits[0].model, np.array([own.theta for own in fits])
    tables, names, weights = [], [], thetas[:, :0]
    if isinstance(model, Pairwise) and not model._tied_couplings:
        tables, names, weights = (
            [t[t >= 0] for t in model._edge_parameters],
            edge_names(model),
            edge_weights(model, thetas),
        )
    others = np.setdiff1d(np.arange(model.size), np.concatenate([[], *tables]))
    is_edge = np.arange(len(others) + len(tables)) >= len(others)
    return (
        [*(model.names[i] for i in others), *names],
        [*others[:, None], *tables],
        is_edge,
        np.hstack([thetas[:, others], weights]),
    )


def _determined(table: Table, group: np.ndarray, name: str, labels: list[Any]) -> list[str]:
    """A warning if a linear score of the items, fitted without each row in turn, tells a group from the rest."""
    rows = np.random.default_rng(0).permutation(len(group))[:20_000]
    x, count, sizes = table.x[rows], table.counts[rows], table.coding.sizes
    if sum(sizes) > 2000:
        return []
    z = np.column_stack([np.ones(len(x)), *(x[:, i] == a for i, q in enumerate(sizes) for a in range(1, q))])
    reach = z @ np.linalg.inv(z.T * count @ z + np.eye(z.shape[1]))
    leverage = np.einsum("nk,nk->n", reach, z) * count.clip(max=1)
    for g, label in enumerate(labels):
        inside = group[rows] == g
        score = (reach @ (z.T @ (count * inside)) - leverage * inside) / (1 - leverage)
        rank = np.unique(score.round(9), return_inverse=True)[1]
        own, rest = (np.bincount(rank, count * side) for side in (inside, ~inside))
        if (
            min(own.sum(), rest.sum()) >= 10
            and (area := own @ (rest.cumsum() - rest / 2) / own.sum() / rest.sum()) >= _DETERMINED
        ):
            return [_ITEMS_DETERMINE.format(f"{name}={label}", area)]
    return []


_ITEMS_DETERMINE = (
    "The items all but determine the group: a score of them tells {} from the rest with an AUC of {:.3f}. If the "
    "groups were formed from these items, as a diagnosis is, that alone distorts each group's network, and makes them "
    "differ (Berkson's bias). Do not read the differences as differences in how the items interact."
)
_PENALISED = (
    "Without a penalty the fit to {}={} is {}. So every group was fitted with l2 = 1 (0.01 on the fields), and "
    "compared by permutations, which stay valid under it. To choose for yourself, give --l2, --select or --test wald."
)
_SHRUNKEN = "A penalty shrinks a smaller group more, and Wald tests take that for a difference. Use --test permutation."
_FEW = "Some group has under ten rows or clusters a parameter, so the overall Wald tests may reject too often."
_COARSE = "With {:,} permutations and {:,} edges, no p_holm can fall below 0.05. Raise --permutations for that."
_WEIGHTED = "Permutations take the weights, too, as alike across the groups. If they are not, use --test wald."
