"""Reads y, the covariates of a conditional model, as an array whose columns are the model's features.

A column of numbers is one feature. A column of categories gives an indicator for each level but its first.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError, listing
from ..keywords import Keyword
from ..notes import Note, Remedy
from .cells import MOST_LEVELS, Level, is_number, is_text, key
from .coding import Coding, coded_states, declared_levels, observed_levels, without_non_answers
from .columns import Column, Sheet
from .in_memory import from_memory
from .plausibility import covariate_code_warnings, missing_code_warnings, spelling_warnings
from .roles import aligned_numbers, check_rows, column_names, read_numbers

# The columns of y by name, each with its levels, or with None if it holds numbers.
Covariates = Mapping[str, Sequence[Level] | None]

_LARGEST_INDEX = 2**15  # Smaller whole numbers stay integers, so that an energy can index by them.
_LIKE_A_NUMBER = re.compile(r"[+-]?[\d.,' ]+")


def _sheet_of_y(sheet: Sheet, y: Any, levels: Any = None) -> tuple[Sheet, list[str]]:
    """The sheet that has y's columns, and their names. There are no names if y is to be read as a plain array.

    A pandas y is a sheet of its own if it holds text, or if the mapping `levels` names one of its columns.
    """
    names = map(str, getattr(y, "columns", [getattr(y, "name", None)]))
    has_levels = isinstance(levels, Mapping) and any(levels.get(name) is not None for name in names)
    if hasattr(y, "iloc") and (has_levels or not _has_only_numbers(y)):
        check_rows(sheet, y, y.shape, "y")
        separate_sheet = from_memory(y)
        return separate_sheet, separate_sheet.names
    return sheet, column_names(y)


def _has_only_numbers(frame: Any) -> bool:
    try:
        frame.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError):
        return False
    return True


def _categoricals(y: Any) -> Sequence[Column]:
    """The categorical columns of a Series or DataFrame. Its other columns may be many, and are not read."""
    frame = y if hasattr(y, "columns") else y.to_frame()
    categoricals = frame.select_dtypes("category")
    return from_memory(categoricals).columns if categoricals.size else ()


def _holds_categories(column: Column) -> bool:
    """True for a column of words. Unless its order is declared, words among numbers are taken for typos instead."""
    has_numbers = any(is_number(value) or _LIKE_A_NUMBER.fullmatch(str(value)) for value in column.values)
    return any(map(is_text, column.values)) and (column.declared or not has_numbers)


def find_covariates(sheet: Sheet, y: Any, levels: Any, rows: Any = slice(None)) -> Covariates:
    """y's columns, with the levels that each has in these rows if it holds words or is in the mapping `levels`."""
    source, names = _sheet_of_y(sheet, y, levels)
    given = {str(name).casefold(): labels for name, labels in levels.items()} if isinstance(levels, Mapping) else {}
    covariates: dict[str, list[Level] | None] = dict.fromkeys(names)
    for name in names:
        column = source.column(name)
        if name.casefold() in given:
            order = declared_levels(name, given[name.casefold()])
            states = coded_states(Coding({name: order}), source, [column], rows)
            used = [level for state, level in enumerate(order) if (states == state).any()]
        elif _holds_categories(column):
            used = observed_levels(column, rows)
        else:
            continue
        if not 2 <= len(used) <= MOST_LEVELS:
            raise InputError(
                f"A covariate of categories needs from 2 to {MOST_LEVELS} levels, and in the rows used {name!r} has "
                f"{len(used):,}: {listing(map(repr, used), 4)}. Leave it out of {Keyword('y')}."
            )
        covariates[name] = used
    return covariates


def _measurements(column: Column) -> Column:
    """A column of numbers without the codes whose labels mean no answer, such as an age of 98 for "Refused"."""
    return without_non_answers(column) if column.labels else column


def lacks_covariates(sheet: Sheet, y: Any, levels: Any) -> np.ndarray | None:
    """True for each row in which a covariate is missing, or None if there is no y."""
    if y is None:
        return None
    source, names = _sheet_of_y(sheet, y)
    if not names:
        return np.isnan(aligned_numbers(sheet, y, "y").reshape(len(sheet), -1)).any(axis=1)
    declared = {str(name).casefold() for name in levels} if isinstance(levels, Mapping) else set()
    lacking = np.zeros(len(sheet), bool)
    for column in map(source.column, names):
        is_category = column.name.casefold() in declared or _holds_categories(column)
        lacking |= (column if is_category else _measurements(column)).codes < 0
    return lacking


def read_features(
    sheet: Sheet, y: Any, covariates: Covariates | None = None, rows: Any = slice(None)
) -> tuple[np.ndarray | None, tuple[str, ...] | None]:
    """y as an array for these rows, with NaN where it is missing, and the features' names if it has any."""
    if y is None:
        return None, None
    source, names = _sheet_of_y(sheet, y, covariates)
    if not names:
        values = aligned_numbers(sheet, y, "y")
        infinite = np.argwhere(np.isinf(values))
        if infinite.size:
            place = sheet.place(infinite[0, 0])
            raise InputError(f"y is infinite at {place}. Correct it, or make it NaN to drop the row.")
        return values[rows], tuple(map(str, y.columns)) if hasattr(y, "columns") else None

    columns = []
    features = []
    for name in names:
        levels = (covariates or {}).get(name)
        if levels is None:
            is_missing = _measurements(source.column(name)).codes < 0
            columns.append(np.where(is_missing, np.nan, read_numbers(source, name))[rows])
            features.append(name)
        else:
            states = coded_states(Coding({name: levels}), source, [source.column(name)], rows)[:, 0]
            columns += [np.where(states < 0, np.nan, states == state) for state in range(1, len(levels))]
            features += [f"{name}={level}" for level in levels[1:]]
    values = np.column_stack(columns)
    cells = (value for name in names for value in source.column(name).values)
    if all(isinstance(cell, int) and abs(cell) < _LARGEST_INDEX for cell in cells) and not np.isnan(values).any():
        values = values.astype(np.int64)
    is_one_number = isinstance(y, str) and features == names
    return values[:, 0] if is_one_number else values, tuple(features)


def covariate_notes(sheet: Sheet, y: Any, covariates: Covariates, levels: Any) -> tuple[list[str], list[str]]:
    """Warnings about y's values, and notes on how its columns were read, such as each category's reference level."""
    source, _ = _sheet_of_y(sheet, y, covariates)
    categories = {name: list(labels) for name, labels in covariates.items() if labels is not None}
    declared = levels if isinstance(levels, Mapping) else {}
    inferred = {name: labels for name, labels in categories.items() if name not in declared}
    warnings = missing_code_warnings(inferred, source, covariates=True) + spelling_warnings(inferred)
    non_answers = []
    for name in covariates:
        if name not in categories:
            column = source.column(name)
            numbers = _measurements(column).values
            codes = sorted(set(column.values) - set(numbers), key=key)
            non_answers += [f"{name} = {code} ({column.label(code)!r})" for code in codes]
            warnings += covariate_code_warnings(name, numbers)

    notes: list[str] = []
    if categories:
        references = listing(f"{name} = {labels[0]}" for name, labels in categories.items())
        finding = f"Categories among the covariates are compared with {references}."
        notes.append(Note(finding, Remedy("For another reference, put it first in {}.", Keyword("levels"))))
    if non_answers:
        notes.append(f"These covariates' codes mean no answer, so they are missing: {listing(non_answers, 5)}.")
    columns = _categoricals(y) if hasattr(y, "iloc") else map(source.column, covariates)
    numeric_categories = [
        repr(column.name)
        for column in columns
        if column.name not in categories and column.declared and len(column.values) > 2
    ]
    if numeric_categories:
        finding = f"The categories of {listing(numeric_categories)} are numbers, so they get one slope."
        notes.append(Note(finding, Remedy("For more, give {}.", Keyword("levels"))))
    return warnings, notes
