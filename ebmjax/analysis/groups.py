"""`compare_groups`: one model fitted to each group of a table under one coding, and tests of their differences."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..api import SML, NonLocal, fit
from ..data.coding import observed_levels
from ..data.columns import Column
from ..data.labels import missing_codes, na_hint
from ..data.roles import alike_labels, apply_na, as_list, read_labels
from ..data.table import Table
from ..engine.loops import HostLoop
from ..errors import InputError, collected_warnings, listing, plural, unknown, warn
from ..fitting import Fit
from ..fitting.recipe import Recipe, kept_recipe
from ..inference.survey import independent_units
from ..io import read_table
from ..models import Model
from ..models.builtin.pairwise import Pairwise
from ..notes import Topic, about
from ..procedures.lasso.penalised import Penalised
from ..results.estimates import has_errors, heading_of
from ..runtime.host import on_host
from ..runtime.progress import Progress
from ..sampling.query import check_counts
from .group_result import GroupComparison
from .group_tests import by_wald, spans_groups
from .network import edge_names, edge_weights
from .resampling.permutations import by_permutation

_MOST_GROUPS = 50
_UNITS_FOR_WALD = 10  # per parameter, in each group
_DETERMINED = 0.97


@on_host(pure="solve")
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
    if options.get("checkpoint") is not None:
        raise InputError("A checkpoint is for a single fit, so compare_groups takes none.")
    sheet = read_table(data)
    column = read_labels(apply_na(sheet, options.get("na")), by, "by")
    name = column.name or str(getattr(by, "name", None) or "group")
    if isinstance(by, str) or getattr(by, "name", None) in sheet.names:
        options["ignore"] = [*as_list(options.get("ignore")), name]
    _labels(column, slice(None), name)  # refuse a useless column before fitting
    with collected_warnings():
        pooled = fit(model, sheet, estimator, **options)
    whole = kept_recipe(pooled).problem.table
    notes = [note for note in whole.notes if note not in whole.warnings]
    table, group, labels = _grouped(whole, column, name, notes)
    parts = {f"{name}={label}": table.recounted(table.counts * (group == g)) for g, label in enumerate(labels)}
    for title, part in parts.items():
        if (count := part.n if part.dependence.clusters is None else part.dependence.clusters.max() + 1) < 2:
            raise InputError(f"The group {title} has under two rows or clusters ({count:g}). Merge it with another.")

    permutable = test != "wald" and _permutable(table, group)
    with Progress(options.get("progress")) as display:
        recipe, titled = _fitted(kept_recipe(pooled).on(table), parts, permutable, notes, display)
        problem, fits = recipe.problem, list(titled.values())
        plenty = min(independent_units(part)[0] for part in parts.values()) >= _UNITS_FOR_WALD * problem.free.sum()
        slow = recipe.options.stochastic or isinstance(recipe.method, SML | NonLocal) or not has_errors(pooled)
        test = test or ("permutation" if permutable and (_is_penalised(recipe) or not (plenty or slow)) else "wald")
        thetas = np.array([result.debiased if test == "wald" else result.theta for result in fits])
        names, terms, is_edge, estimates = _terms(problem.model, thetas)
        families = {"all": problem.free}
        if is_edge.any():
            families["edges"] = problem.free & np.isin(np.arange(len(problem.free)), np.hstack(terms[-is_edge.sum() :]))
        if test == "wald":
            found = by_wald(fits, table, group, terms, families)
            if isinstance(recipe.method, Penalised):
                notes.append(_DEBIASED)
            if problem.ridge.any():
                notes.append(_SHRUNKEN)
        else:
            same = table.n == pooled.n and np.array_equal(problem.ridge, pooled.l2)
            pooled = Fit(**vars(pooled) | {"_recipe": recipe}) if same else recipe.run(HostLoop(display))[0]
            found = by_permutation(fits, pooled, group, terms, families, permutations, recipe.options.seed, display)
            notes += [_COARSE.format(permutations, int(is_edge.sum()))] * int(is_edge.sum() > 0.05 * permutations)
            notes += [_WEIGHTED] * bool(np.ptp(table.weights))

    common = [note for note in fits[0].notes if all(note in own.notes for own in fits)]
    notes += common + [f"In {title}: {n}" for title, own in titled.items() for n in own.notes if n not in common]
    doubts = [*whole.warnings, *_doubts_about_labels(column, name, labels)]
    doubts += [*_determined(table, group, list(parts)), *found.doubts]
    for doubt in doubts + [f"In {title}: {own.notes[-1]}" for title, own in titled.items() if not own.converged]:
        warn(doubt)
    method = "Wald tests" if test == "wald" else f"{permutations:,} permutations"
    method += ", paired" * spans_groups(table, group)
    heading = (
        f"{heading_of(fits[0])[0].rpartition(': ')[0]}, compared across {name} by {method}",
        "; ".join(f"{title}: {plural(own.n, 'row')}, {own.status}" for title, own in titled.items()),
        *heading_of(fits[0])[2:],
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
        notes=(*doubts, *notes, *found.notes),
        _heading=heading,
    )


def _labels(column: Column, rows: Any, name: str) -> list[Any]:
    if not 2 <= len(labels := observed_levels(column, rows)) <= _MOST_GROUPS:
        raise InputError(
            f"{name!r} has {plural(len(labels), 'label')} ({listing(labels, 5)}), but a comparison takes from 2 to "
            f"{_MOST_GROUPS} groups. Choose another column."
        )
    return labels


def _doubts_about_labels(column: Column, name: str, labels: list[Any]) -> list[str]:
    """Warnings of groups that may not be the ones meant."""
    doubts = []
    if codes := missing_codes(labels):
        remedy = f"use {na_hint(*codes)}" if column.name else "make those labels None or NaN"
        doubts.append(f"{name!r} has a group for {listing(map(repr, codes))}. If that means missing, {remedy}.")
    pair = alike_labels(column.as_written()[0])
    if pair and not any(label.isalpha() for label in pair):
        doubts.append(
            f"Labels of {name!r} such as {pair[0]!r} and {pair[1]!r} are one number, and so one group. If they are "
            "different groups, put a letter before each label."
        )
    return doubts


def _grouped(table: Table, column: Column, name: str, notes: list[str]) -> tuple[Table, np.ndarray, list[Any]]:
    """The rows that have a label, each one's group, and the groups' labels."""
    labels = _labels(column, table.positions, name)
    group = column.look_up([labels.index(v) if v in labels else -1 for v in column.values])[table.positions].astype(int)
    if group.min() < 0:
        notes.append(f"Left out {plural(table.counts[group < 0].sum(), 'row')} with no {name!r}.")
    return replace(table.recounted(table.counts * (group >= 0)), notes=()), group[group >= 0], labels


def _is_penalised(recipe: Recipe) -> bool:
    return isinstance(recipe.method, Penalised) or bool(recipe.problem.ridge.any())


def _fitted(
    recipe: Recipe, parts: dict[str, Table], permutable: bool, notes: list[str], display: Progress
) -> tuple[Recipe, dict[str, Fit]]:
    """Each group's fit, and their recipe. If one has no estimate and permutations can follow, all get a penalty."""
    fits = {title: recipe.on(part).run(HostLoop(display))[0] for title, part in parts.items()}
    lost = next((title for title, own in fits.items() if own.status in ("unbounded", "singular")), None)
    problem, is_field = recipe.problem, recipe.problem.model.definition.spared_by_penalty()
    if lost is None or not permutable or (_is_penalised(recipe) and not problem.free_unpenalised[is_field].any()):
        return recipe, fits
    # A penalty of the user's own stays, and only the fields lack one.
    template, of_others = (_FIELDS_PENALISED, problem.ridge) if _is_penalised(recipe) else (_PENALISED, 1)
    causes = about(fits[lost].notes, Topic.EMPTY_CELLS)
    notes.append(" ".join([template.format(lost, fits[lost].status), *causes]))
    ridge = np.where(is_field, np.maximum(problem.ridge, 0.01), of_others) * problem.free
    return _fitted(replace(recipe, problem=replace(problem, ridge=ridge)), parts, False, notes, display)


def _permutable(table: Table, group: np.ndarray) -> bool:
    """Whether the groups' rows or clusters could be exchanged, if the groups were alike."""
    whole = not (table.counts % 1).any() and table.n <= 10**7
    return table.dependence.lags is None and (
        whole or (table.dependence.clusters is not None and not spans_groups(table, group))
    )


def _terms(model: Model, thetas: np.ndarray) -> tuple[list[str], list[np.ndarray], np.ndarray, np.ndarray]:
    """Their names, their parameters, whether each is an edge, and their estimates in each group."""
    tables, names, weights = [], [], thetas[:, :0]
    if isinstance(model, Pairwise) and not model.definition.places.tied_couplings:
        tables = [table[table >= 0] for table in model.definition.places.edges]
        names, weights = edge_names(model), edge_weights(model, thetas)
    others = np.setdiff1d(np.arange(model.size), np.concatenate([[], *tables]))
    is_edge = np.arange(len(others) + len(tables)) >= len(others)
    names = [*(model.names[i] for i in others), *names]
    return names, [*others[:, None], *tables], is_edge, np.hstack([thetas[:, others], weights])


def _determined(table: Table, group: np.ndarray, titles: list[str]) -> list[str]:
    """A warning if a linear score of the items, fitted without each row in turn, tells a group from the rest."""
    rows = np.random.default_rng(0).permutation(len(group))[:20_000]
    x, count, sizes = table.x[rows], table.counts[rows], table.coding.sizes
    if sum(sizes) > 2000:
        return []
    z = np.column_stack([np.ones(len(x)), *(x[:, i] == a for i, q in enumerate(sizes) for a in range(1, q))])
    projector = z @ np.linalg.inv(z.T * count @ z + np.eye(z.shape[1]))
    leverage = np.einsum("nk,nk->n", projector, z) * count.clip(max=1)
    for g, title in enumerate(titles):
        inside = group[rows] == g
        score = (projector @ (z.T @ (count * inside)) - leverage * inside) / (1 - leverage)
        rank = np.unique(score.round(9), return_inverse=True)[1]
        own, rest = (np.bincount(rank, count * side) for side in (inside, ~inside))
        if (
            min(own.sum(), rest.sum()) >= 10
            and (area := own @ (rest.cumsum() - rest / 2) / own.sum() / rest.sum()) >= _DETERMINED
        ):
            return [_ITEMS_DETERMINE.format(title, area)]
    return []


_ITEMS_DETERMINE = (
    "The items all but determine the group: a score of them tells {} from the rest with an AUC of {:.3f}. If the "
    "groups were formed from these items, as a diagnosis is, that alone distorts each group's network, and makes them "
    "differ (Berkson's bias). Do not read the differences as differences in how the items interact."
)
_PENALISED = (
    "Without a penalty the fit to {} is {}. So every group was fitted with l2 = 1 (0.01 on the fields), and "
    "compared by permutations, which stay valid under it. To choose for yourself, give --l2, --select or --test wald."
)
_FIELDS_PENALISED = "The fit to {} is {}, so every group's fields were given a penalty of l2 = 0.01."
_DEBIASED = "The terms shown and tested are each group's debiased estimates. Each group's fit has its selected network."
_SHRUNKEN = "A penalty shrinks a smaller group more, and Wald tests take that for a difference. Use --test permutation."
_COARSE = "With {:,} permutations and {:,} edges, no p_holm can fall below 0.05. Raise --permutations for that."
_WEIGHTED = "Permutations take the weights, too, as alike across the groups. If they are not, use --test wald."
