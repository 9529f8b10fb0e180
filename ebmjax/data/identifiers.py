"""Recognises the columns that are not variables: identifiers, row indexes, times, counts and weights."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from ..errors import InputError, listing
from ..keywords import Keyword
from .cells import is_number, key
from .columns import Column, Sheet

ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|respondent|participant|subject|caseid|respid)|id[\W_].*)|.*[a-z]I[dD]")
TIME_NAME = re.compile(
    r"(.*[\W_])?(t|time|timepoint|timestamp|date|datetime|day|week|month|year|wave|step|visit|period|occasion)",
    re.IGNORECASE,
)
_INDEX_NAME = re.compile(r"unnamed: \d+|\.\.\.1|index|row(names?)?", re.IGNORECASE)
_ROLE_NAMES = {
    "counts": re.compile(r"counts?|freq(uency)?|n", re.IGNORECASE),
    "weights": re.compile(r"(.*[\W_])?(weights?|wt|wgt)", re.IGNORECASE),
}
_PLAIN_ROLE_NAMES = ("count", "counts", "freq", "frequency", "weight", "weights")

# A variable's labels may all differ by chance in fewer rows than these. The first column is the likeliest identifier.
_FEWEST_UNIQUE_ROWS = 12
_FEWEST_UNIQUE_ROWS_IF_FIRST = 4


def role_hint(column: Column) -> str | None:
    """Advice to use a column of numbers as the counts or the weights, if its name suggests that. Otherwise None."""
    if all(map(is_number, column.values)):
        for role, pattern in _ROLE_NAMES.items():
            if pattern.fullmatch(column.name):
                return f"If it holds {role}, use {Keyword(role, column.name)}."
    return None


def has_identifier_name(column: Column) -> bool:
    """True if the column has a name such as `id`, `respondent` or `index`."""
    return bool(ID_NAME.fullmatch(column.name) or _INDEX_NAME.fullmatch(column.name))


def is_headed_as_identifier(column: Column, sheet: Sheet) -> bool:
    """True for an identifier's name, or an unnamed first column among named ones, as pandas and R write an index."""
    is_unnamed_first = column is sheet.columns[0] and not column.named
    return has_identifier_name(column) or (is_unnamed_first and any(other.named for other in sheet.columns))


def _is_identifier(column: Column, sheet: Sheet) -> bool:
    """True for a row index or a respondent's id, but not for labels that merely happen to differ in a few rows."""
    filled = int(np.count_nonzero(column.codes >= 0))
    is_unique = len(column.values) == filled
    if is_headed_as_identifier(column, sheet):
        # An id may repeat, but it has more values than a variable would: over 10, or over a third of a few rows.
        return is_unique or len(column.values) > np.clip(filled / 3, 2, 10)
    if not is_unique or role_hint(column) or any(isinstance(value, float) for value in column.values):
        return False
    return filled >= (_FEWEST_UNIQUE_ROWS_IF_FIRST if column is sheet.columns[0] else _FEWEST_UNIQUE_ROWS)


def identifying_columns(sheet: Sheet, used: Collection[str], given: Collection[Any]) -> dict[str, list[str | None]]:
    """By name, the cells as written of the `given` columns, and of any id or time that is not among those `used`."""
    cells = {}
    for column in sheet.columns:
        is_id = is_headed_as_identifier(column, sheet) or _is_identifier(column, sheet)
        if column.name in given or (column.name not in used and (is_id or TIME_NAME.fullmatch(column.name))):
            labels, codes = column.as_written()
            cells[column.name] = [None if code < 0 else labels[code] for code in codes.tolist()]
    return cells


def without_identifiers(columns: list[Column], sheet: Sheet, notes: list[str]) -> list[Column]:
    """The columns that are not identifiers. One that looks like counts or weights is an error."""
    kept = []
    for column in columns:
        if column.values and _is_identifier(column, sheet):
            description = f"column {column.name!r}" if column.named else f"the unnamed column ({column.name})"
            notes.append(f"Left out {description}: it looks like a row index or an identifier.")
        else:
            _check_not_counts(column)
            kept.append(column)
    return kept


def _check_not_counts(column: Column) -> None:
    """Refuse counts such as 40, 10, 10, 40, which have two levels and would otherwise pass for a variable."""
    hint = role_hint(column)
    # An item coded 1 and 2 may well be called `N` or `lost_weight`, but hardly `count`.
    highest_code = 1 if column.name.casefold() in _PLAIN_ROLE_NAMES else 2
    if hint and any(isinstance(value, float) or int(value) > highest_code for value in column.values):
        raise InputError(
            f"Column {column.name!r} ({listing(sorted(column.values, key=key), 5)}) does not look like a variable. "
            f"{hint} Otherwise leave it out with {Keyword('ignore')}, or name it in {Keyword('columns')}."
        )
