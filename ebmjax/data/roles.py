"""Reads the values that go with each row: its count, its weight, its y, and labels such as its cluster.

Each of these is a role. The user gives a role either a column's name or a value for each row, and messages call it by
its keyword.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import InputError, plural
from ..keywords import Keyword
from .cells import is_text, key, parse
from .columns import Column, Sheet
from .in_memory import column_of

_LARGEST_NUMBER = 1e300  # A larger integer may not fit in a float.
_LARGEST_INTEGER = 2**31  # A device may hold integers in 32 bits.


def as_list(items: Any) -> list[Any]:
    """None as an empty list, a string or a single value as a list of one, and any other iterable as a list."""
    if items is None:
        return []
    if isinstance(items, str) or not isinstance(items, Iterable):
        return [items]
    return list(items)


def column_names(argument: Any) -> list[str]:
    """The columns that an argument names, or an empty list if the argument is itself data."""
    if isinstance(argument, str):
        return [argument]
    is_names = isinstance(argument, list | tuple) and all(isinstance(name, str) for name in argument)
    return list(argument) if is_names else []


def apply_na(sheet: Sheet, na: Any, spare: Sequence[str] = ()) -> Sheet:
    """The sheet with the values in `na` read as missing.

    A list applies to all the columns but those to `spare`, such as the counts, where a 9 may be real. A mapping gives
    values by column, and its key `*` acts as a list does.
    """
    by_column = dict(na) if isinstance(na, Mapping) else {}
    general = [] if isinstance(na, Mapping) else as_list(na)
    if "*" in by_column and "*" not in sheet.names:
        general = as_list(by_column.pop("*"))
    spared = {sheet.column(name).name for name in spare}
    codes = {name: general for name in sheet.names if name not in spared}
    for given_name, values in by_column.items():
        name = sheet.called(given_name)[0].name
        codes[name] = [*codes.get(name, []), *as_list(values)]
    return replace(sheet, columns=tuple(column.without(codes.get(column.name, ())) for column in sheet.columns))


def parsed_na(na: Any) -> Any:
    """The argument `na` in values that JSON can hold, as a result keeps it."""
    if isinstance(na, Mapping):
        return {str(name): parsed_na(values) for name, values in na.items()}
    return [parse(value) for value in as_list(na)]


def read_numbers(sheet: Sheet, name: str) -> np.ndarray:
    """A column's numbers, with NaN where missing. Yes and no are 1 and 0."""
    column = sheet.column(name)
    numbers = [key(value)[1] for value in column.values]
    for code, value in enumerate(column.values):
        if is_text(value) or abs(numbers[code]) > _LARGEST_NUMBER:
            raise InputError(
                f"Column {name!r} must hold numbers, but {sheet.place(column.first_row(code))} has {value!r}. "
                "Write plain numbers, with no thousands separator. If it is a covariate of categories, list them in "
                f"{Keyword('levels', {name: ['A', 'B']})}."
            )
    return np.array([*numbers, np.nan], float)[column.codes]


def aligned_numbers(sheet: Sheet, values: Any, role: str) -> np.ndarray:
    """A role's values as an array of float64 or int64, once they are found to have a row for each of the sheet's."""
    try:
        if np.ma.is_masked(values):
            values = values.astype(float).filled(np.nan)
        array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        if array.dtype == object and hasattr(values, "iloc"):
            array = values.to_numpy(float, na_value=np.nan)
        # Integers stay integers, since an energy may index by them. They are widened, or they could overflow there.
        are_integers = array.dtype.kind in "iu" and abs(array.astype(float)).max(initial=0) < _LARGEST_INTEGER
        array = array.astype(np.int64 if are_integers else float)
    except (TypeError, ValueError):
        raise InputError(f"{role} must be numbers, one per row, or the name of a column.") from None
    check_rows(sheet, values, array.shape, role)
    return array


def check_rows(sheet: Sheet, values: Any, shape: tuple[int, ...], role: str) -> None:
    """Refuse values of this shape unless they have the sheet's number of rows and, in pandas, its row labels."""
    if shape[:1] != (len(sheet),):
        raise InputError(f"{role} has shape {shape}, but the table has {plural(len(sheet), 'row')}.")
    index = getattr(values, "index", None)
    if hasattr(index, "equals") and sheet.index is not None and not sheet.index.equals(index):
        raise InputError(f"{role} and the table have different row labels. Align them, or pass {role}.to_numpy().")


def read_labels(sheet: Sheet, given: Any, role: str) -> Column:
    """The column that `given` names, or else a column made of its label for each row."""
    if isinstance(given, str):
        return sheet.column(given)
    if np.ndim(given) != 1:
        raise InputError(f"{role} must be one label per row, or the name of a column.")
    check_rows(sheet, given, np.shape(given), role)
    return column_of(given)


def read_groups(
    sheet: Sheet, given: Any, role: str, keep: np.ndarray, notes: list[str]
) -> tuple[list[str], np.ndarray | None]:
    """The distinct labels of a role such as clusters, and each row's index among them. Rows to `keep` must have one."""
    if given is None:
        return [], None
    column = read_labels(sheet, given, role)
    labels, codes = column.as_written()
    if len(labels) > len(column.values):
        notes += alike_labels_note(labels, role)
    blank = np.flatnonzero(keep & (codes < 0))
    if blank.size:
        raise InputError(
            f"{role} is missing for {plural(len(blank), 'row')}, first at {sheet.place(blank[0])}. Give each a label, "
            "or remove those rows."
        )
    return labels, codes


def alike_labels_note(labels: Iterable[str], role: str) -> list[str]:
    """A note if two labels of clusters or strata are kept apart, although in a variable they would be one level."""
    pair = alike_labels(labels)
    return [f"Labels such as {pair[0]!r} and {pair[1]!r} are taken as different {role}."] if pair else []


def alike_labels(labels: Iterable[str]) -> tuple[str, str] | None:
    """The first two labels that are written differently but have one value, such as 1.1 and 1.10."""
    first_label: dict[Any, str] = {}
    for label in labels:
        value = parse(label)
        if value is not None and first_label.setdefault(key(value), label) != label:
            return first_label[key(value)], label
    return None


def read_amounts(sheet: Sheet, given: Any, role: str) -> np.ndarray:
    """The counts or the weights, [N], which must be finite and at least 0. If none are given, they are all 1."""
    if given is None:
        return np.ones(len(sheet))
    values = read_numbers(sheet, given) if isinstance(given, str) else aligned_numbers(sheet, given, role).astype(float)
    if values.ndim != 1:
        raise InputError(f"{role} must be one number per row, but it has shape {values.shape}.")
    if isinstance(given, str) and np.isnan(values).any():
        values[~sheet.filled_rows()] = 0  # A wholly blank row is a spacer, which needs no count.
    invalid = np.flatnonzero(~(np.isfinite(values) & (values >= 0)))
    if invalid.size:
        fault = _describe_invalid(values[invalid[0]])
        raise InputError(f"{role} must be finite and at least 0, but {sheet.place(invalid[0])} is {fault}. Correct it.")
    return values


def _describe_invalid(amount: float) -> str:
    if np.isnan(amount):
        return "missing (NaN)"
    return f"negative ({amount:g})" if amount < 0 else "infinite"
