"""Finds what can be fitted as it stands but is probably a mistake: codes for missing, typos, a transposed table."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import InputError, listing, plural
from ..keywords import Keyword
from ..notes import Note, Remedy
from .cells import Level, is_number, key
from .coding import describe_level
from .columns import Column, Sheet
from .labels import LIKE_NO_ANSWER, MISSING_CODE, means_no_answer, merging_hint, missing_codes, na_hint

_FEWEST_ROWS = 30  # In a smaller table, a label that occurs once is no surprise.
_STRAY_SHARE = 0.02  # Words among numbers are taken for typos if they fill at most this share of the rows.
_LEAST_COVARIATE_CODE = 99  # A measurement may well be 9, so only longer codes are suspected among covariates.
_FEWEST_TRANSPOSED_COLUMNS = 10
_LISTED_LABELS = 3


class ShapeError(InputError):
    """An error that says what is wrong with the table's shape, so that no guess about transposing is added to it."""


def missing_code_warnings(
    levels: dict[str, list[Level]], sheet: Sheet | None = None, covariates: bool = False
) -> list[str]:
    """A warning of the levels, given by column, that are fitted as answers but look like codes for a missing one."""
    columns = {column.name: column for column in sheet.columns} if sheet else {}
    codes = {}
    for name, column_levels in levels.items():
        if suspects := _likely_missing(column_levels, columns.get(name)):
            codes[name] = suspects
    if not codes:
        return []
    distinct = sorted({code for suspects in codes.values() for code in suspects}, key=key)
    # A covariate's codes must be given under its name, since the codes for all the variables do not apply to it.
    na = Keyword("na", codes) if covariates else na_hint(*distinct)
    finding = f"Fitted as an answer in {listing(map(repr, codes))}: {listing(map(repr, distinct))}."
    remedy = Remedy(
        "If that means missing, use {}. If it is an answer, list all the levels in {}.", na, Keyword("levels")
    )
    return [Note(finding, remedy)]


def _likely_missing(levels: list[Level], column: Column | None) -> list[Level]:
    """The levels that look like codes for missing. A value label is judged by its words and by its number."""
    stored = (column and column.stored) or {}
    labels = dict((column and column.labels) or {})
    labels |= {number: label for label, number in stored.items()}
    values = [stored.get(level, level) for level in levels]
    by_number = missing_codes(values)
    by_words = [code for code, text in labels.items() if LIKE_NO_ANSWER.search(str(text)) or means_no_answer(text, [])]
    return [value for value in values if value in by_number or value in by_words]


def spelling_warnings(levels: dict[str, list[Level]]) -> list[str]:
    """A warning for each column whose labels differ only in case or formatting.

    Such labels are not merged, since the genotype Aa is not aa.
    """
    hints = [merging_hint(name, column_levels) for name, column_levels in levels.items()]
    return [Note(f"{hint.finding} They were fitted as different levels.", hint.remedy) for hint in hints if hint]


def covariate_code_warnings(name: str, values: Sequence[Level]) -> list[str]:
    """A warning for each code for missing, such as −99, that lies far from a covariate's other numbers."""
    numbers: list[Any] = list(filter(is_number, values))
    codes = [n for n in numbers if abs(n) >= _LEAST_COVARIATE_CODE and MISSING_CODE.fullmatch(str(n))]
    others = [n for n in numbers if n not in codes]
    if not codes or not others:
        return []
    low = min(others)
    high = max(others)
    # A code is far if it alone is negative, or if it is more than the others' range away from them.
    far_codes = [code for code in codes if code < 0 <= low or not 2 * low - high <= code <= 2 * high - low]
    return [
        Note(
            f"The feature {name!r} has the value {code}, far from its others.",
            Remedy("If that means missing, use {}.", Keyword("na", {name: code})),
        )
        for code in far_codes
    ]


def stray_labels(sheet: Sheet, columns: Sequence[Column], counts: np.ndarray) -> tuple[list[str], list[str]]:
    """Warnings of rare words among a column's numbers, and a note on other words that occur in only one row.

    A model with many levels would fit either kind as an answer. `counts` is 0 for the rows that are not used.
    """
    if counts.sum() < _FEWEST_ROWS:
        return [], []
    warnings: list[str] = []
    singletons = []
    for column in columns:
        words = [code for code, value in enumerate(column.values) if isinstance(value, str)]
        if len(column.values) <= 2 or not words:
            continue
        tally = np.bincount(column.codes.astype(int) + 1, counts, len(column.values) + 1)[1:]
        warned_of_elsewhere = missing_codes(column.values)
        words = [code for code in words if tally[code] and column.values[code] not in warned_of_elsewhere]
        holds_numbers = sum(map(is_number, column.values)) >= 2
        if words and holds_numbers and tally[words].sum() <= max(1, _STRAY_SHARE * tally.sum()):
            stray = describe_level(sheet, column, words[0])
            finding = f"Column {column.name!r} holds numbers, but has {stray}, which was fitted as an answer."
            na = na_hint(*(column.values[code] for code in words))
            warnings.append(Note(finding, Remedy("Correct it, or use {}.", na)))
        else:
            singletons += [(column, code) for code in words if tally[code] == 1]
    return warnings, [_singleton_note(sheet, singletons)] if singletons else []


def _singleton_note(sheet: Sheet, singletons: Sequence[tuple[Column, int]]) -> str:
    places = ", ".join(
        f"{column.values[code]!r} in {column.name!r} ({sheet.place(column.first_row(code))})"
        for column, code in singletons[:_LISTED_LABELS]
    )
    unlisted = len(singletons) - _LISTED_LABELS
    rest = f" and {unlisted:,} more" if unlisted > 0 else ""
    return f"Labels that occur only once, and so may be typos: {places}{rest}. Each is fitted as a level."


def transposition_hint(sheet: Sheet, rows: float) -> Note | None:
    """A note for a table so wide that its rows may be the variables, as neurons are in a raster of spikes."""
    is_wide = len(sheet.columns) >= max(2 * rows, _FEWEST_TRANSPOSED_COLUMNS)
    if not is_wide or any(column.declared for column in sheet.columns):
        return None
    return Note(
        f"The table has {len(sheet.columns):,} columns but only {plural(rows, 'row')}, so it may be transposed.",
        Remedy("If each row is a variable, use {}.", Keyword("transpose", True, "read_table")),
    )


@contextmanager
def suggesting_transposition(table: Any) -> Iterator[None]:
    """Add `transposition_hint` to any error about a very wide table, since the error's own remedy would mislead."""
    try:
        yield
    except InputError as error:
        hint = transposition_hint(table, len(table)) if isinstance(table, Sheet) else None
        if hint is None or isinstance(error, ShapeError):
            raise
        raise ShapeError(f"{error} {hint}") from None
