"""Tables that can be fitted as they stand, but probably should not be."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import InputError, listing, plural
from .cells import Level, key
from .coding import describe_level
from .columns import Column, Sheet
from .labels import LIKE_NO_ANSWER, MISSING_CODE, flag_value, means_no_answer, merging_hint, missing_codes, na_hint
from .roles import as_list

_FEWEST_ROWS = 30  # below which a rare label is no surprise


class ShapeError(InputError):
    """A refusal that has found what is wrong with the table's shape, so that no other guess should be added."""


def missing_code_warnings(
    levels: dict[str, list[Level]], sheet: Sheet | None = None, covariates: bool = False
) -> list[str]:
    """A warning of the levels that are fitted as answers, but look like marks of a missing one."""
    columns = {column.name: column for column in (sheet.columns if sheet else ())}
    codes = {name: found for name, own in levels.items() if (found := _likely_missing(own, columns.get(name)))}
    if not codes:
        return []
    distinct = sorted({code for found in codes.values() for code in found}, key=key)
    hint = _na_by_column(codes) if covariates else na_hint(*distinct)
    return [
        f"Fitted as an answer in {listing(map(repr, codes))}: {listing(map(repr, distinct))}. If that means missing, "
        f"use {hint}. If it is an answer, list all the levels in --levels (levels=)."
    ]


def _na_by_column(codes: Mapping[str, Level | list[Level]]) -> str:
    """A covariate's codes go by its name, since those for all the variables spare it."""
    flags = (f"--na {flag_value(as_list(own), f'{name}=')}" for name, own in codes.items())
    return f"{' '.join(flags)} (na={codes!r})"


def _likely_missing(levels: list[Level], column: Column | None) -> list[Level]:
    """Where a file gave value labels, they are judged both by their words and by the numbers behind them."""
    stored, labels = (column.stored or {}, column.labels or {}) if column else ({}, {})
    values = [stored.get(level, level) for level in levels]
    labels = {**labels, **{number: text for text, number in stored.items()}}
    usual = missing_codes(values)
    doubtful = [code for code, text in labels.items() if LIKE_NO_ANSWER.search(str(text)) or means_no_answer(text, [])]
    return [value for value in values if value in usual or value in doubtful]


def spelling_warnings(levels: dict[str, list[Level]]) -> list[str]:
    """A warning for each column whose labels may be slips of typing. They are not merged, since Aa is not aa."""
    hints = [merging_hint(name, own) for name, own in levels.items()]
    return [f"{hint} They were fitted as different levels." for hint in hints if hint]


def covariate_code_warnings(name: str, values: Sequence[Level]) -> list[str]:
    """A warning of a code for missing among a feature's numbers. A measurement may be 9, so only long codes count."""
    numbers = [key(value)[1] for value in values if key(value)[0] == 0]
    codes = [n for n in numbers if abs(n) >= 99 and MISSING_CODE.fullmatch(str(n))]
    others = [n for n in numbers if n not in codes]
    if not codes or not others:
        return []
    low, high = min(others), max(others)
    far = [code for code in codes if code < 0 <= low or not 2 * low - high <= code <= 2 * high - low]
    return [
        f"The feature {name!r} has the value {code}, far from its others. If that means missing, use "
        f"{_na_by_column({name: code})}."
        for code in far
    ]


def stray_labels(sheet: Sheet, columns: Sequence[Column], counts: np.ndarray) -> tuple[list[str], list[str]]:
    """Warnings of rare words among a column's numbers, and a note on other words that occur in only one row.

    A model with many levels would fit either as an answer. `counts` is 0 for the rows that are not used.
    """
    doubts, lone = [], []
    for column in columns if counts.sum() >= _FEWEST_ROWS else ():
        words = [code for code, value in enumerate(column.values) if isinstance(value, str)]
        if len(column.values) <= 2 or not words:
            continue
        tally = np.bincount(column.codes.astype(int) + 1, counts, len(column.values) + 1)[1:]
        known = missing_codes(column.values)  # which have a warning of their own
        words = [code for code in words if tally[code] and column.values[code] not in known]
        numbers = sum(key(value)[0] == 0 for value in column.values)
        if words and numbers >= 2 and tally[words].sum() <= max(1, 0.02 * tally.sum()):
            doubts.append(
                f"Column {column.name!r} holds numbers, but has {describe_level(sheet, column, words[0])}, which was "
                f"fitted as an answer. Correct it, or use {na_hint(*(column.values[code] for code in words))}."
            )
        else:
            lone += [(column, code) for code in words if tally[code] == 1]
    places = (
        f"{column.values[code]!r} in {column.name!r} ({sheet.place(int(np.argmax(column.codes == code)))})"
        for column, code in lone[:3]
    )
    rest = f" and {len(lone) - 3:,} more" if len(lone) > 3 else ""
    note = f"Labels that occur only once, and so may be slips: {', '.join(places)}{rest}. Each is fitted as a level."
    return doubts, [note] if lone else []


def transposition_hint(sheet: Sheet, rows: float) -> str | None:
    """For a table so wide that its rows may be the variables, as neurons are in a raster of spikes."""
    if len(sheet.columns) < max(2 * rows, 10) or any(column.declared for column in sheet.columns):
        return None
    return (
        f"The table has {len(sheet.columns):,} columns but only {plural(rows, 'row')}, so it may be transposed. If "
        "each row is a variable, use --transpose (read_table's transpose=True)."
    )


@contextmanager
def suggesting_transposition(table: Any) -> Iterator[None]:
    """Add the hint to any refusal of such a table, since the remedies that a refusal names would lead astray."""
    try:
        yield
    except InputError as error:
        hint = transposition_hint(table, len(table)) if isinstance(table, Sheet) else None
        if hint is None or isinstance(error, ShapeError):
            raise
        raise ShapeError(f"{error} {hint}") from None
