"""y, the covariates of a conditional model. A column of text becomes an indicator for each level after its first."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError, listing
from .cells import Level, key
from .coding import Coding, coded_states, declared_levels, observed_levels, without_non_answers
from .columns import Column, Sheet, from_memory
from .plausibility import covariate_code_warnings, missing_code_warnings, spelling_warnings
from .roles import aligned_numbers, check_rows, column_names, read_numbers

# The columns of y by name, each with its levels, or with None if it holds numbers.
Covariates = Mapping[str, Sequence[Level] | None]

_MOST_LEVELS = 64
_LIKE_A_NUMBER = re.compile(r"[+-]?[\d.,' ]+")


def _source(sheet: Sheet, y: Any, levels: Any = None) -> tuple[Sheet, list[str]]:
    """The table that has y's columns, and their names. Numbers have none, unless the mapping `levels` names some."""
    names = map(str, getattr(y, "columns", [getattr(y, "name", None)]))
    has_levels = isinstance(levels, Mapping) and any(levels.get(name) is not None for name in names)
    if hasattr(y, "iloc") and (has_levels or not _has_only_numbers(y)):
        check_rows(sheet, y, y.shape, "y")
        own = from_memory(y)
        return own, own.names
    return sheet, column_names(y)


def _has_only_numbers(frame: Any) -> bool:
    try:
        frame.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError):
        return False
    return True


def _categoricals(y: Any) -> Sequence[Column]:
    """The categorical columns of a Series or DataFrame. Its other columns may be many, and are not read."""
    frame = (y if hasattr(y, "columns") else y.to_frame()).select_dtypes("category")
    return from_memory(frame).columns if frame.size else ()


def _is_text(column: Column) -> bool:
    """Words among numbers are likelier slips than categories, and so are numbers whose separators are unclear."""
    words = [value for value in column.values if key(value)[0] == 2]
    has_numbers = any(key(value)[0] == 0 or _LIKE_A_NUMBER.fullmatch(str(value)) for value in column.values)
    return bool(words) and (column.declared or not has_numbers)


def find_covariates(sheet: Sheet, y: Any, levels: Any, rows: Any = slice(None)) -> Covariates:
    """The levels that y's categories have in these rows. A column in the mapping `levels` is a category too."""
    source, names = _source(sheet, y, levels)
    given = {str(name).casefold(): own for name, own in levels.items()} if isinstance(levels, Mapping) else {}
    found: dict[str, list[Level] | None] = dict.fromkeys(names)
    for name in names:
        column = source.column(name)
        if name.casefold() in given:
            order = declared_levels(name, given[name.casefold()])
            states = coded_states(Coding({name: order}), source, [column], rows)
            own = [level for state, level in enumerate(order) if (states == state).any()]
        elif _is_text(column):
            own = observed_levels(column, rows)
        else:
            continue
        if not 2 <= len(own) <= _MOST_LEVELS:
            raise InputError(
                f"A covariate of categories needs from 2 to {_MOST_LEVELS} levels, and in the rows used {name!r} has "
                f"{len(own):,}: {listing(map(repr, own), 4)}. Leave it out of --features (y=)."
            )
        found[name] = own
    return found


def _measured(column: Column) -> Column:
    """A column of numbers without the codes whose labels mean no answer, such as an age of 98 for "Refused"."""
    return without_non_answers(column) if column.labels else column


def lacks_covariates(sheet: Sheet, y: Any, levels: Any) -> np.ndarray | None:
    """Which rows lack some of y, if there is one. A column in the mapping `levels` is a category."""
    source, names = _source(sheet, y)
    if names:
        categories = {str(name).casefold() for name in levels} if isinstance(levels, Mapping) else set()
        columns = [
            column if column.name.casefold() in categories or _is_text(column) else _measured(column)
            for column in map(source.column, names)
        ]
        return np.any([column.codes < 0 for column in columns], axis=0)
    return None if y is None else np.isnan(aligned_numbers(sheet, y, "y").reshape(len(sheet), -1)).any(axis=1)


def read_features(
    sheet: Sheet, y: Any, covariates: Covariates | None = None, rows: Any = slice(None)
) -> tuple[np.ndarray | None, tuple[str, ...] | None]:
    """y as an array for these rows of the table, and its columns' names if it has them."""
    if y is None:
        return None, None
    source, names = _source(sheet, y, covariates)
    if not names:
        values = aligned_numbers(sheet, y, "y")
        if (bad := np.argwhere(np.isinf(values))).size:
            raise InputError(f"y is infinite at {sheet.place(bad[0, 0])}. Correct it, or make it NaN to drop the row.")
        return values[rows], tuple(map(str, y.columns)) if hasattr(y, "columns") else None
    columns, features = [], []
    for name in names:
        if (levels := (covariates or {}).get(name)) is None:
            is_missing = _measured(source.column(name)).codes < 0
            columns.append(np.where(is_missing, np.nan, read_numbers(source, name))[rows])
            features.append(name)
        else:
            states = coded_states(Coding({name: levels}), source, [source.column(name)], rows)[:, 0]
            columns += [np.where(states < 0, np.nan, states == state) for state in range(1, len(levels))]
            features += [f"{name}={level}" for level in levels[1:]]
    values = np.column_stack(columns)
    if all(isinstance(v, int) and abs(v) < 2**15 for name in names for v in source.column(name).values):
        values = values if np.isnan(values).any() else values.astype(np.int64)  # so that it can index
    return values[:, 0] if isinstance(y, str) and features == names else values, tuple(features)


def covariate_notes(sheet: Sheet, y: Any, covariates: Covariates, levels: Any) -> tuple[list[str], list[str]]:
    """Doubts about y's values, and a note on the level against which each category's indicators are measured."""
    source = _source(sheet, y, covariates)[0]
    categories = {name: list(own) for name, own in covariates.items() if own is not None}
    inferred = {name: own for name, own in categories.items() if not isinstance(levels, Mapping) or name not in levels}
    doubts = missing_code_warnings(inferred, source, covariates=True) + spelling_warnings(inferred)
    non_answers = []
    for name, own in covariates.items():
        if own is None:
            column = source.column(name)
            numbers = _measured(column).values
            codes = sorted(set(column.values) - set(numbers), key=key)
            non_answers += [f"{name} = {code} ({column.label(code)!r})" for code in codes]
            doubts += covariate_code_warnings(name, numbers)
    references = listing(f"{name} = {own[0]}" for name, own in categories.items())
    note = f"Categories among the covariates are compared with {references}. For another reference, put it first in "
    notes = [note + "--levels (levels=)."] if categories else []
    if non_answers:
        notes.append(f"These covariates' codes mean no answer, so they are missing: {listing(non_answers, 5)}.")
    offered = _categoricals(y) if hasattr(y, "iloc") else map(source.column, covariates)
    if slopes := [repr(c.name) for c in offered if c.name not in categories and c.declared and len(c.values) > 2]:
        notes.append(f"The categories of {listing(slopes)} are numbers, so they get one slope. For more, give levels=.")
    return doubts, notes
