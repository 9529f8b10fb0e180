"""`compare_groups`: one model fitted to each group of a table under one coding, and tests of their differences."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...api import fit
from ...data.roles import apply_na, as_list, read_labels
from ...data.table import Table
from ...engine.loops import HostLoop
from ...errors import InputError, collected_warnings, plural, unknown, warn
from ...fitting import Fit
from ...fitting.recipe import Recipe
from ...fitting.runs import Runs
from ...inference.known import Withheld
from ...inference.survey import independent_units
from ...io import read_table
from ...keywords import Keyword
from ...models import Model
from ...notes import Topic, about
from ...runtime.host import on_host
from ...runtime.progress import Progress
from ...sampling.query import check_counts
from .grouping import Grouping, berkson_warnings, group_labels, group_rows, label_warnings
from .permutations import by_permutation
from .result import GroupComparison
from .terms import Terms
from .wald import by_wald

_TESTS = ("wald", "permutation")
# Wald tests are the default if each group has this many independent rows or clusters for each parameter.
_UNITS_PER_PARAMETER = 10
# The ridges that all groups get if one has no finite estimate.
_FIELD_RIDGE = 0.01
_OTHER_RIDGE = 1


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
        by: a column's name, or a label per row. Rows without a label are left out.
        test: `wald`, or `permutation`, which repeats any selection. By default it is Wald's if nothing is penalised and
            each group has ten rows for each parameter. If some group then has no finite estimate, all are fitted with a
            light penalty, which a permutation test allows.
        options: the keywords of `fit`. Clusters within groups are permuted whole. Clusters that span groups make the
            test paired.

    >>> import ebmjax as ebm
    >>> result = ebm.compare_groups("ising", ebm.rochdale(), "Over38", counts="count", columns=["EconActive", "Child"])
    >>> list(result.fits), result.test, result.overall["edges"].df
    (['no', 'yes'], 'wald', 1)
    """
    if test is not None and test not in _TESTS:
        raise unknown("test", test, _TESTS)
    check_counts(permutations=permutations)
    if options.get("checkpoint") is not None:
        raise InputError("A checkpoint is for a single fit, so compare_groups takes none.")
    pooled, grouping, notes, warnings = _fit_pooled(model, data, by, estimator, options)
    if isinstance(pooled.errors, Withheld):
        raise InputError(
            "compare_groups tests each group's optimum, and a minibatch fit that stops early or trains a network seeks "
            "none. Fit each group on its own, and compare their scores."
        )
    tables = grouping.tables()
    may_permute = test != "wald" and grouping.is_permutable
    with Progress(options.get("progress")) as display:
        recipe = pooled.recipe.on(grouping.table)
        fits = _fit_each(recipe, tables, display)
        penalised = _with_penalty(recipe, fits) if may_permute else None
        if penalised:
            recipe, note = penalised
            notes.append(note)
            fits = _fit_each(recipe, tables, display)
        if test is None:
            test = "permutation" if may_permute and _prefers_permutations(pooled, recipe, tables) else "wald"
        problem = recipe.problem
        group_fits = list(fits.values())
        thetas = np.array([result.debiased if test == "wald" else result.theta for result in group_fits])
        terms = Terms.of(problem.model, problem.free, thetas)
        if test == "wald":
            findings = by_wald(group_fits, recipe, grouping, terms)
        else:
            if grouping.table.n != pooled.n or not np.array_equal(problem.ridge, pooled.l2):
                pooled = recipe.run(HostLoop(display))[0]
                recipe = pooled.recipe
            findings = by_permutation(group_fits, pooled, recipe, grouping, terms, permutations, display)

    warnings += [*berkson_warnings(grouping), *findings.warnings]
    failures = [f"In {title}: {result.notes[-1]}" for title, result in fits.items() if not result.converged]
    for warning in warnings + failures:
        warn(warning)
    return GroupComparison(
        fits=dict(zip(grouping.labels, group_fits, strict=True)),
        by=grouping.name,
        test=test,
        overall=findings.overall,
        names=terms.names,
        is_edge=terms.is_edge,
        estimates=terms.estimates,
        p=findings.p,
        se=findings.se,
        notes=(*warnings, *notes, *_notes_of_fits(fits), *findings.notes),
        heading=_heading(fits, grouping, "Wald tests" if test == "wald" else f"{permutations:,} permutations"),
    )


def _fit_pooled(
    model: Model | str, data: Any, by: Any, estimator: Any, options: dict[str, Any]
) -> tuple[Fit, Grouping, list[str], list[str]]:
    """The fit of the whole table, which sets the coding; its rows' groups; and notes and warnings about the table."""
    sheet = read_table(data)
    column = read_labels(apply_na(sheet, options.get("na")), by, "by")
    name = column.name or str(getattr(by, "name", None) or "group")
    if isinstance(by, str) or getattr(by, "name", None) in sheet.names:
        options = options | {"ignore": [*as_list(options.get("ignore")), name]}
    group_labels(column, slice(None), name)  # refuses a useless column before any fitting
    with collected_warnings():
        pooled = fit(model, sheet, estimator, **options)
    table = pooled.recipe.problem.table
    grouping, grouping_notes = group_rows(table, column, name)
    notes = [note for note in table.notes if note not in table.warnings]
    return pooled, grouping, [*notes, *grouping_notes], [*table.warnings, *label_warnings(column, grouping)]


def _fit_each(recipe: Recipe, tables: dict[str, Table], progress: Progress) -> dict[str, Fit]:
    return {title: recipe.on(table).run(HostLoop(progress))[0] for title, table in tables.items()}


def _is_penalised(recipe: Recipe) -> bool:
    return recipe.procedure.traits.selects or bool(recipe.problem.ridge.any())


def _with_penalty(recipe: Recipe, fits: dict[str, Fit]) -> tuple[Recipe, str] | None:
    """The recipe with a light ridge, and a note that says so, if some group has no estimate and a ridge can help."""
    title = next((title for title, result in fits.items() if result.status in ("unbounded", "singular")), None)
    problem = recipe.problem
    is_field = problem.model.definition.spared_by_penalty()
    if title is None or (_is_penalised(recipe) and not problem.free_unpenalised[is_field].any()):
        return None
    status = fits[title].status
    other_ridge: Any
    if _is_penalised(recipe):  # The user's own penalty stays, and only the fields lack one.
        other_ridge = problem.ridge
        note = f"The fit to {title} is {status}, so every group's fields were given a penalty of l2 = {_FIELD_RIDGE}."
    else:
        other_ridge = _OTHER_RIDGE
        note = (
            f"Without a penalty the fit to {title} is {status}. So every group was fitted with l2 = {_OTHER_RIDGE} "
            f"({_FIELD_RIDGE} on the fields), and compared by permutations, which stay valid under it. To choose for "
            f"yourself, give {Keyword('l2')}, {Keyword('select', function='Lasso')} or {Keyword('test', 'wald')}."
        )
    ridge = np.where(is_field, np.maximum(problem.ridge, _FIELD_RIDGE), other_ridge) * problem.free
    causes = about(fits[title].notes, Topic.EMPTY_CELLS)
    return replace(recipe, problem=replace(problem, l2=Runs.of(ridge))), " ".join([note, *causes])


def _prefers_permutations(pooled: Fit, recipe: Recipe, tables: dict[str, Table]) -> bool:
    """True under a penalty, or if some group is too small for Wald tests and a refit is quick."""
    if _is_penalised(recipe):
        return True
    fewest_units = min(independent_units(table)[0] for table in tables.values())
    is_small = fewest_units < _UNITS_PER_PARAMETER * recipe.problem.free.sum()
    is_quick = recipe.procedure.traits.is_one_minimum and not recipe.options.stochastic and pooled.errors.ready
    return bool(is_small and is_quick)


def _notes_of_fits(fits: dict[str, Fit]) -> list[str]:
    """The notes that all the fits share, and then each fit's other notes under its group's title."""
    first = next(iter(fits.values()))
    shared = [note for note in first.notes if all(note in result.notes for result in fits.values())]
    others = [f"In {title}: {note}" for title, result in fits.items() for note in result.notes if note not in shared]
    return shared + others


def _heading(fits: dict[str, Fit], grouping: Grouping, method: str) -> tuple[str, ...]:
    title_line, _, *details = next(iter(fits.values())).heading
    model_and_estimator = title_line.rpartition(": ")[0]  # without that one fit's status
    if grouping.is_paired:
        method += ", paired"
    sizes = "; ".join(f"{title}: {plural(result.n, 'row')}, {result.status}" for title, result in fits.items())
    return f"{model_and_estimator}, compared across {grouping.name} by {method}", sizes, *details
