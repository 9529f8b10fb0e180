"""Turns a sheet into a table in four steps: choose the columns, choose the rows, code the levels, and check them.

Each step appends to `notes` whatever it decided for the user.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, listing, plural
from ..keywords import Keyword
from .cells import Level, is_number
from .coding import Coding, coded_states, declared_levels, levels_for_sizes, observed_levels, respelled, scale_levels
from .columns import Column, Sheet, pooled
from .covariates import Covariates, covariate_notes, find_covariates, lacks_covariates, read_features
from .dependence import Dependence, checked_dependence
from .identifiers import without_identifiers
from .images import FEW_ROWS, FEWEST_CELLS, may_be_images, with_shared_levels
from .labels import alphabetical_note, yes_first_note
from .missing import IncompleteRowsError, rows_with_answers, rows_with_covariates, usable_rows
from .padding import padded_y_warnings, without_padding
from .plausibility import ShapeError, missing_code_warnings, spelling_warnings, stray_labels, transposition_hint
from .roles import apply_na, as_list, column_names, read_amounts, read_groups
from .selection import (
    answers_only,
    check_level_count,
    check_order,
    match_sites,
    varying_columns,
)
from .spec import ModelNeeds, TableSpec
from .table import Table, weights_with_mean_one


class TableInput(NamedTuple):
    """A sheet with what the user and the model ask of it, and with each row's count and weight."""

    sheet: Sheet
    spec: TableSpec
    needs: ModelNeeds
    is_excerpt: bool
    counts: np.ndarray
    weights: np.ndarray
    lacks_y: np.ndarray | None  # True for a row with a missing covariate; None if there is no y

    @property
    def weighted(self) -> np.ndarray:
        """True for each row whose count and weight are both positive. The other rows are never used."""
        return (self.counts > 0) & (self.weights > 0)


class Variables(NamedTuple):
    """The columns that will be the model's sites."""

    columns: list[Column]
    offered: tuple[str, ...]  # their names, with those of the constant and empty columns that were left out
    declared: dict[str, list[Level]]  # by column, the levels that the user gave, or that a group of sites shares
    shared: list[Level] | None = None  # the levels of all the columns, if the rows are images or the like


def build_table(sheet: Sheet, spec: TableSpec, needs: ModelNeeds, *, is_excerpt: bool = False) -> Table:
    """The sheet as a table of states.

    An excerpt is a few rows of a stream that between them have all its labels. It settles the columns and their
    coding, so its incomplete rows are kept, and nothing is concluded from how often a label occurs.
    """
    notes = list(sheet.notes)
    sheet = apply_na(sheet, spec.na, spare=spec.role_columns)
    counts = read_amounts(sheet, spec.counts, "counts")
    weights = read_amounts(sheet, spec.weights, "weights")
    source = TableInput(sheet, spec, needs, is_excerpt, counts, weights, lacks_covariates(sheet, spec.y, spec.levels))

    variables = choose_columns(source, notes)
    try:
        keep = choose_rows(source, variables, notes)
    except IncompleteRowsError:
        if len(sheet) > FEW_ROWS or not may_be_images(variables.columns, needs):
            raise
        # A few images can do without whole rows.
        spec = replace(spec, missing="skip", max_missing=None)
        source = source._replace(spec=spec)
        keep = choose_rows(source, variables, notes)
    rows = _row_index(keep)
    covariates = find_covariates(sheet, spec.y, spec.levels, rows)
    y, features = read_features(sheet, spec.y, covariates, rows)
    variables, levels = code_levels(source, variables, keep, notes)
    names = [column.name for column in variables.columns]
    warnings = check_table(source, variables, dict(zip(names, levels, strict=True)), covariates, keep, notes)

    coding = Coding(dict(zip(needs.labels or names, levels, strict=True)))
    x = coded_states(coding, sheet, variables.columns, rows)
    dependence = _read_dependence(source, x, keep, notes)
    return Table(
        x=x,
        counts=counts[rows],
        weights=weights_with_mean_one(weights[rows], counts[rows]),
        y=y,
        coding=coding,
        named=needs.labels is not None or any(column.named for column in variables.columns),
        features=features,
        offered=variables.offered,
        length=len(sheet),
        notes=tuple(notes),
        dependence=dependence,
        kept=None if keep.all() else np.flatnonzero(keep),
        ignoring=spec.missing == "ignore",
        skipping=spec.missing == "skip" and bool(x.min() < 0),
        warnings=tuple(warnings),
        covariates=covariates if any(covariates.values()) else None,
    )


def choose_columns(source: TableInput, notes: list[str]) -> Variables:
    """The columns to model, with labels such as "Refused" read as missing. One with too many levels is an error."""
    sheet = source.sheet
    needs = source.needs
    rows = _row_index(source.weighted)
    columns = _requested_columns(sheet, source.spec)
    _check_row_count(source, columns, notes)
    if needs.sizes is not None:
        columns = match_sites(columns, len(needs.sizes), needs.labels)
    elif source.spec.columns is None:
        columns = without_identifiers(columns, sheet, notes)
    offered = tuple(column.name for column in columns)

    declared = _levels_by_column(sheet, columns, source.spec)
    columns = answers_only(columns, needs.level_limits(len(columns)), needs.ordered, declared, notes)
    shared = None
    if not declared and not needs.partial and not source.is_excerpt:
        columns, shared = with_shared_levels(columns, needs, notes)
    if needs.sizes is None and not _keeps_all_columns(needs, columns, declared, shared):
        columns = varying_columns(columns, rows, "", notes, spared=declared if needs.keeps_declared else ())
    sheet.check_distinct(columns)
    if needs.sizes is not None and not declared:
        columns = without_padding(sheet, columns, needs.sizes, notes)
    columns = [respelled(column, declared[column.name]) if column.name in declared else column for column in columns]
    for column, most_levels in zip(columns, needs.level_limits(len(columns)), strict=True):
        check_level_count(sheet, column, rows, most_levels)
    if needs.sizes:
        for group in needs.alike:
            declared |= _shared_levels([columns[site] for site in group], needs.sizes[group[0]], declared)
    return Variables(columns, offered, declared, shared)


def _keeps_all_columns(
    needs: ModelNeeds, columns: Sequence[Column], declared: Mapping[str, list[Level]], shared: list[Level] | None
) -> bool:
    """True if the sites are tied and all their levels are known. A constant column is then as good as any other."""
    return needs.is_tied and (shared is not None or all(column.name in declared for column in columns))


def choose_rows(source: TableInput, variables: Variables, notes: list[str]) -> np.ndarray:
    """A mask of the rows to fit: those with a count, a weight, their covariates, and few enough missing cells."""
    needs = source.needs
    columns = variables.columns
    if needs.partial or source.is_excerpt:
        has_answer = np.any([column.codes >= 0 for column in columns], axis=0)
        keep = rows_with_answers(has_answer, source.weighted, source.counts, notes)
        if source.is_excerpt or source.lacks_y is None:
            return keep
        return rows_with_covariates(keep, source.lacks_y, source.counts, notes)
    sizes = needs.sizes or list(map(len, _levels_in_rows(variables, source.weighted, needs.ordered)))
    return usable_rows(
        columns, max(sizes), source.lacks_y, source.weighted, source.counts, source.spec, notes, needs.takes_any_missing
    )


def code_levels(
    source: TableInput, variables: Variables, keep: np.ndarray, notes: list[str]
) -> tuple[Variables, list[list[Level]]]:
    """The variables that still vary in the rows to `keep`, and each one's levels in the order of their states."""
    needs = source.needs
    declared = variables.declared
    if needs.sizes is not None:
        levels = _levels_of_sites(variables, needs.sizes, source.weighted, needs.ordered)
    else:
        keeps_all = _keeps_all_columns(needs, variables.columns, declared, variables.shared)
        if keep.sum() < source.weighted.sum() and not keeps_all:
            where = " in the complete rows" if source.spec.missing == "drop" else " in the rows used"
            spared = declared if needs.keeps_declared else ()
            variables = variables._replace(
                columns=varying_columns(variables.columns, _row_index(keep), where, notes, spared)
            )
        levels = _levels_in_rows(variables, keep, needs.ordered)

    columns = variables.columns
    for column, column_levels, most_levels in zip(columns, levels, needs.level_limits(len(columns)), strict=True):
        count = len(column_levels)
        if count > most_levels or (needs.sizes and count < most_levels):
            raise InputError(
                f"{Keyword('levels')} gives {column.name!r} {count} levels, but the model has {most_levels} for it."
            )
        if needs.ordered and column.name not in declared and variables.shared is None:
            check_order(source.sheet, column, column_levels, notes)
    if needs.ordered and variables.shared is not None:
        # An error would point to the first word among the levels, so the column that is checked must have it.
        first_word = next((level for level in variables.shared if not is_number(level)), None)
        column = next((column for column in columns if first_word in column.values), columns[0])
        check_order(source.sheet, column, variables.shared, notes)
    return variables, levels


def check_table(
    source: TableInput,
    variables: Variables,
    levels: Mapping[str, list[Level]],
    covariates: Covariates,
    keep: np.ndarray,
    notes: list[str],
) -> list[str]:
    """Warnings of what can be fitted but is probably a mistake, such as 99 for an answer. They also join the notes."""
    sheet = source.sheet
    undeclared = [column for column in variables.columns if column.name not in variables.declared]
    inferred_columns = [column for column in undeclared if not column.declared]
    inferred = {column.name: levels[column.name] for column in inferred_columns}
    if inferred and variables.shared is not None:
        inferred = {"all columns": variables.shared}
    # A file's value labels fix an order, but do not say that each of them is an answer.
    labelled = {column.name: levels[column.name] for column in undeclared if column.stored}
    warnings = missing_code_warnings(inferred | labelled, sheet) + spelling_warnings(inferred)

    covariate_warnings, remarks = covariate_notes(sheet, source.spec.y, covariates, source.spec.levels)
    warnings += covariate_warnings
    if source.needs.sizes is not None and source.lacks_y is not None and not column_names(source.spec.y):
        warnings += padded_y_warnings(variables.columns, source.lacks_y)
    notes += remarks
    if not source.is_excerpt:
        stray_warnings, remarks = stray_labels(sheet, inferred_columns, source.counts * keep)
        warnings += stray_warnings
        notes += remarks
    if not source.needs.partial:  # A latent model's parameters are probabilities, which have no signs to reverse.
        notes += alphabetical_note(inferred)
        notes += yes_first_note({column.name: levels[column.name] for column in undeclared})
    if source.needs.sizes is None and not source.needs.is_tied and not source.is_excerpt:
        hint = transposition_hint(sheet, source.counts[source.weighted].sum())
        if hint and any(column.named for column in variables.columns):
            notes.append(hint)  # A wide table whose columns have names is probably meant, so it gets no warning.
        elif hint:
            warnings.append(hint)
    notes += warnings
    return warnings


def _row_index(mask: np.ndarray) -> Any:
    """An index for the masked rows. It is a slice if the mask selects every row, since a slice copies nothing."""
    return slice(None) if mask.all() else mask


def _requested_columns(sheet: Sheet, spec: TableSpec) -> list[Column]:
    """The columns that the user listed, or else all of them, without those that are ignored or have another role."""
    excluded = {sheet.called(name)[0].name for name in [*as_list(spec.ignore), *spec.role_columns]}
    if spec.columns is None:
        columns = list(sheet.columns)
        # A pandas Series that was taken from the table gives its role to the column of the same name.
        excluded |= {given.name for given in spec.roles.values() if isinstance(getattr(given, "name", None), str)}
    else:
        columns = [sheet.column(name) for name in as_list(spec.columns)]
        if len({column.name for column in columns}) < len(columns):
            raise InputError(f"{Keyword('columns')} names a column twice: {listing(as_list(spec.columns), 20)}.")
    return [column for column in columns if column.name not in excluded]


def _check_row_count(source: TableInput, columns: Sequence[Column], notes: list[str]) -> None:
    needs = source.needs
    if weightless := np.sum(source.weights == 0):
        notes.append(f"Left out {plural(weightless, 'row')} of weight 0.")
    looks_like_image = len(source.sheet) == 1 and len(columns) >= FEWEST_CELLS and not columns[0].named
    if looks_like_image and needs.fewest_rows > 1 and needs.sizes is None:
        if source.spec.y is not None:
            raise ShapeError(
                "The table has only one row, and a built-in model gives each site its own weights on the covariates. "
                "Write a conditional Model whose sites share them, or give more rows."
            )
        raise ShapeError(
            f"The table has only one row, of {len(columns):,} cells. If it is one image or network, its sites must "
            f"share their parameters: give {Keyword('model_options', {'tied': True})}, with the graph of its sites. "
            "If each cell is an observation, give each its own row."
        )
    if source.weighted.sum() < needs.fewest_rows:
        rows = "only one row" if source.weighted.any() else "no rows"
        raise InputError(f"The table has {rows} to fit. It needs at least two.")


def _levels_by_column(sheet: Sheet, columns: Sequence[Column], spec: TableSpec) -> dict[str, list[Level]]:
    """The levels that the user declared, by column. A single list of levels applies to all the `columns`."""
    if spec.levels is None:
        return {}
    if not isinstance(spec.levels, Mapping):
        return {column.name: declared_levels(column.name, spec.levels) for column in columns}
    separate_covariates = getattr(spec.y, "columns", ())  # y may be a DataFrame of its own
    return {
        sheet.column(name).name: declared_levels(name, labels)
        for name, labels in spec.levels.items()
        if name in sheet.names or name not in separate_covariates
    }


def _shared_levels(group: Sequence[Column], size: int, declared: Mapping[str, list[Level]]) -> dict[str, list[Level]]:
    """The levels of each column of the group that has none declared: another member's, or else all that they hold."""
    undeclared = [column for column in group if column.name not in declared]
    if not undeclared:
        return {}
    given = [declared[column.name] for column in group if column.name in declared]
    shared = given[0] if given else levels_for_sizes([pooled(undeclared)], [size], slice(None))[0]
    names = [column.name for column in undeclared]
    if len(shared) > size:
        raise InputError(
            f"The columns {listing(names)} share a table of {size} states, but between them they have the labels "
            f"{listing(map(repr, shared), 12)}. Correct them, or give each its levels."
        )
    return dict.fromkeys(names, shared)


def _levels_in_rows(variables: Variables, mask: np.ndarray, ordered: bool) -> list[list[Level]]:
    """Each variable's declared levels, or else the levels that it has in the masked rows."""
    columns = variables.columns
    rows = _row_index(mask)
    if variables.shared is not None:
        return [variables.shared] * len(columns)
    observed = scale_levels(columns, rows) if ordered else [observed_levels(column, rows) for column in columns]
    return [variables.declared.get(column.name) or levels for column, levels in zip(columns, observed, strict=True)]


def _levels_of_sites(variables: Variables, sizes: Sequence[int], mask: np.ndarray, ordered: bool) -> list[list[Level]]:
    """Each variable's declared levels, or else levels for as many states as its site has in an existing model."""
    columns = variables.columns
    if variables.shared is not None:
        return [variables.shared] * len(columns)
    sites = [site for site, column in enumerate(columns) if column.name not in variables.declared]
    inferred = levels_for_sizes([columns[i] for i in sites], [sizes[i] for i in sites], _row_index(mask), ordered)
    by_site = dict(zip(sites, inferred, strict=True))
    return [variables.declared.get(column.name) or by_site[site] for site, column in enumerate(columns)]


def _read_dependence(source: TableInput, x: np.ndarray, keep: np.ndarray, notes: list[str]) -> Dependence:
    spec = source.spec
    _, clusters = read_groups(source.sheet, spec.clusters, "clusters", keep, notes)
    _, strata = read_groups(source.sheet, spec.strata, "strata", keep, notes)
    given = Dependence(clusters, strata, spec.lags, bool(spec.small_sample))
    return checked_dependence(given, x, source.counts[_row_index(keep)], notes, sample=(keep, source.counts))
