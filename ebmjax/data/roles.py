"""What goes with each row: its count, its weight, its y, and labels such as its cluster."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import InputError, plural
from .cells import key, parse
from .columns import Column, Sheet, column_of
from .labels import flag_value


def as_list(names: Any) -> list[Any]:
    return (
        [] if names is None else [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    )


def column_names(argument: Any) -> list[str]:
    """The columns that an argument names, if it is not itself data."""
    if isinstance(argument, list | tuple):
        return list(argument) if argument and all(isinstance(name, str) for name in argument) else []
    return [argument] if isinstance(argument, str) else []


def apply_na(sheet: Sheet, na: Any, spare: Sequence[str] = ()) -> Sheet:
    """Read more values as missing: per column from a mapping, or else in all but `spare`, where a 9 may be real.

    In a mapping, `*` stands for all the columns but `spare`.
    """
    by_column = dict(na) if isinstance(na, Mapping) else {}
    general = [] if isinstance(na, Mapping) else as_list(na)
    if "*" in by_column and "*" not in sheet.names:
        general = as_list(by_column.pop("*"))
    spared = {sheet.column(name).name for name in spare}
    codes = {name: general for name in sheet.names if name not in spared}
    for name, values in by_column.items():
        own = sheet.called(name)[0].name
        codes[own] = [*codes.get(own, []), *as_list(values)]
    return replace(sheet, columns=tuple(column.without(codes.get(column.name, ())) for column in sheet.columns))


def parsed_na(na: Any) -> Any:
    """The argument `na` in plain values, as a result keeps it."""
    if isinstance(na, Mapping):
        return {str(name): parsed_na(values) for name, values in na.items()}
    return [parse(value) for value in as_list(na)]


def read_numbers(sheet: Sheet, name: str) -> np.ndarray:
    """A column's numbers, NaN where missing. Yes and no are 1 and 0."""
    column = sheet.column(name)
    for code, value in enumerate(column.values):
        if key(value)[0] == 2 or abs(key(value)[1]) > 1e300:
            line = int(np.argmax(column.codes == code))
            raise InputError(
                f"Column {name!r} must hold numbers, but {sheet.place(line)} has {value!r}. "
                "Write plain numbers, with no thousands separator. If it is a covariate of categories, list them in "
                f"--levels {flag_value(['A', 'B'], f'{name}=')} (levels=)."
            )
    return np.array([*(key(value)[1] for value in column.values), np.nan], float)[column.codes]


def aligned_numbers(sheet: Sheet, values: Any, role: str) -> np.ndarray:
    try:
        array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        if array.dtype == object and hasattr(values, "iloc"):
            array = values.to_numpy(float, na_value=np.nan)
        # Integers may index. Narrow ones would overflow in an energy, and huge ones on a device.
        whole = array.dtype.kind in "iu" and abs(array.astype(float)).max(initial=0) < 2**31
        array = array.astype(np.int64 if whole else float)
    except (TypeError, ValueError):
        raise InputError(f"{role} must be numbers, one per row, or the name of a column.") from None
    check_rows(sheet, values, array.shape, role)
    return array


def check_rows(sheet: Sheet, values: Any, shape: tuple[int, ...], role: str) -> None:
    if shape[:1] != (len(sheet),):
        raise InputError(f"{role} has shape {shape}, but the table has {plural(len(sheet), 'row')}.")
    index = getattr(values, "index", None)
    if hasattr(index, "equals") and sheet.index is not None and not sheet.index.equals(index):
        raise InputError(f"{role} and the table have different row labels. Align them, or pass {role}.to_numpy().")


def read_labels(sheet: Sheet, given: Any, role: str) -> Column:
    """A column by name, or from a label per row."""
    if isinstance(given, str):
        return sheet.column(given)
    if np.ndim(given) != 1:
        raise InputError(f"{role} must be one label per row, or the name of a column.")
    check_rows(sheet, given, np.shape(given), role)
    return column_of(given)


def read_units(
    sheet: Sheet, given: Any, role: str, keep: np.ndarray, notes: list[str]
) -> tuple[list[str], np.ndarray | None]:
    """The labels of the clusters or strata, and each row's place among them. The rows to `keep` must have one."""
    if given is None:
        return [], None
    column = read_labels(sheet, given, role)
    labels, codes = column.as_written()
    if len(labels) > len(column.values):
        notes += units_note(labels, role)
    if (blank := np.flatnonzero(keep & (codes < 0))).size:
        raise InputError(
            f"{role} is missing for {plural(len(blank), 'row')}, first at {sheet.place(blank[0])}. Give each a label, "
            "or remove those rows."
        )
    return labels, codes


def units_note(labels: Iterable[str], role: str) -> list[str]:
    """A note if two labels of clusters or strata would be one level of a variable."""
    pair = alike_labels(labels)
    return [f"Labels such as {pair[0]!r} and {pair[1]!r} are taken as different {role}."] if pair else []


def alike_labels(labels: Iterable[str]) -> tuple[str, str] | None:
    """The first two labels that are written differently but have one value, such as 1.1 and 1.10."""
    first: dict[Any, str] = {}
    for label in labels:
        value = parse(label)
        if value is not None and first.setdefault(key(value), label) != label:
            return first[key(value)], label
    return None


def read_amounts(sheet: Sheet, given: Any, role: str) -> np.ndarray:
    if given is None:
        return np.ones(len(sheet))
    values = read_numbers(sheet, given) if isinstance(given, str) else aligned_numbers(sheet, given, role).astype(float)
    if values.ndim != 1:
        raise InputError(f"{role} must be one number per row, but it has shape {values.shape}.")
    if isinstance(given, str) and np.isnan(values).any():  # a spacer row is no row
        values[np.all([column.codes < 0 for column in sheet.columns], axis=0)] = 0
    if (bad := np.flatnonzero(~(np.isfinite(values) & (values >= 0)))).size:
        value = values[bad[0]]
        cause = "missing (NaN)" if np.isnan(value) else f"negative ({value:g})" if value < 0 else "infinite"
        raise InputError(f"{role} must be finite and at least 0, but {sheet.place(bad[0])} is {cause}. Correct it.")
    return values
