"""Reads SPSS, Stata and Parquet files, with their value labels, the labels' order, and their codes for missing."""

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from ..data.cells import Level, key, parse, tidy
from ..data.columns import Column, Sheet, name_columns
from ..data.in_memory import column_of
from ..errors import InputError, listing
from ..keywords import Keyword
from ..notes import Note, Remedy
from .content import check_size

_SIGNATURES = {
    "SPSS": rb"\$FL[23]@\(#\)",
    "Stata": rb"<stata_dta>|[\x6e-\x73][\x01\x02]\x01",
    "Parquet": rb"PAR1[\x00-\x1f]",
}
# For each pattern of a display format, the day from which its numbers count, and their unit.
_DATE_FORMATS = {
    r"([AEJS]?DATE|DATETIME|YMDHMS)\d": (datetime(1582, 10, 14), timedelta(seconds=1)),
    r"%-?t?d": (datetime(1960, 1, 1), timedelta(days=1)),
    r"%-?t[cC]": (datetime(1960, 1, 1), timedelta(milliseconds=1)),
}


def labelled_format(content: bytes) -> str | None:
    """The name of the format that these bytes are in, if it is SPSS, Stata or Parquet. Otherwise None."""
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, content)), None)


def read_labelled(content: bytes, kind: str) -> Sheet:
    """The table in a file of the kind that `labelled_format` found."""
    notes: list[str] = []
    try:
        columns = _read_parquet(content, notes) if kind == "Parquet" else _read_spss_or_stata(content, kind, notes)
    except ImportError as error:
        raise InputError(
            f"Reading {kind} files needs {error.name}. Install ebmjax with its extra: pip install '.[files]'."
        ) from None
    except InputError:
        raise
    except Exception as error:  # Each library has errors of its own.
        raise InputError(f"Cannot read this {kind} file: {error}. It may be cut short. Save it again.") from None
    names = [column.name for column in columns]
    return Sheet(name_columns(columns, names), lambda row: f"row {row + 1:,}", tuple(notes))


def _read_parquet(content: bytes, notes: list[str]) -> list[Column]:
    """The columns of the DataFrame that was saved, without its index."""
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
    check_size(file.metadata.num_rows * file.metadata.num_columns)
    saved = file.schema_arrow.pandas_metadata or {}
    index_names = saved.get("index_columns", ())
    categoricals = {
        entry.get("field_name"): entry["metadata"]
        for entry in saved.get("columns", ())
        if entry["pandas_type"] == "categorical"
    }
    row_groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = [group.column(i) for group in row_groups for i in range(group.num_columns)]
    without_dictionary = {chunk.path_in_schema for chunk in chunks if not chunk.has_dictionary_page}

    table = file.read()
    columns = []
    nested = []
    order_lost = []
    for field, array in zip(table.schema, table.columns, strict=True):
        if field.name in index_names or field.name.startswith("__index_level_"):
            continue
        if pyarrow.types.is_nested(field.type):
            nested.append(repr(field.name))
            continue
        column = column_of(array.to_pandas(integer_object_nulls=True))
        is_ordered = getattr(field.type, "ordered", False) or categoricals.get(field.name, {}).get("ordered", False)
        has_categories = pyarrow.types.is_dictionary(field.type) and field.name not in without_dictionary
        if is_ordered and not has_categories:
            order_lost.append(repr(field.name))
        # Unless pandas wrote it, a dictionary that is not marked as ordered may list its labels as they first appeared.
        declared = column.declared and has_categories and (is_ordered or field.name in categoricals)
        columns.append(replace(column, name=field.name, declared=declared))
    if nested:
        notes.append(f"Left out {listing(nested)}, whose cells are lists or the like.")
    if order_lost:
        finding = (
            f"The file does not give back the order of the categories of {listing(order_lost)}, so they are read as "
            "plain numbers or text."
        )
        notes.append(Note(finding, Remedy("For another order, give {}.", Keyword("levels"))))
    return columns


def _read_spss_or_stata(content: bytes, kind: str, notes: list[str]) -> list[Column]:
    import pyreadstat

    read = pyreadstat.read_sav if kind == "SPSS" else pyreadstat.read_dta
    # Stata's .a to .z come as letters. Dates come as numbers, since the reader fails on any that is out of range.
    frame, meta = read(io.BytesIO(content), user_missing=True, disable_datetime_conversion=True)
    columns = []
    missing_by_column = []
    labelled_by_column = []
    for name, cells in frame.items():
        column = replace(column_of(cells), name=name)
        labels = _value_labels(meta.variable_value_labels.get(name, {}), meta.readstat_variable_types[name] == "string")
        ranges = meta.missing_ranges.get(name, ())
        missing = [code for code in (*column.values, *labels) if _is_in_ranges(code, ranges)]
        missing += meta.missing_user_values.get(name, ())
        if present := [value for value in column.values if value in missing]:
            missing_by_column.append(f"{name} ({listing(sorted(present, key=key))})")
        labelled_missing = {
            code: np.flatnonzero(column.codes == position)
            for position, code in enumerate(column.values)
            if labels.get(code, code) is None and code not in missing
        }
        if labelled_missing:
            labelled_by_column.append(f"{name} ({listing(labelled_missing)})")
        answers = {code: label for code, label in labels.items() if label is not None and code not in missing}
        column = column.without([*missing, *labelled_missing])
        column = replace(column, labels=answers or None, labelled_missing=labelled_missing).labelled()
        columns.append(_with_dates(column, meta.original_variable_types.get(name) or ""))
    if missing_by_column:
        notes.append(f"The file declares these codes as missing: {listing(missing_by_column, 5)}.")
    if labelled_by_column:
        finding = f"These codes are labelled N/A or the like, so they are missing: {listing(labelled_by_column, 5)}."
        notes.append(Note(finding, Remedy("To keep one as an answer, list it in {}.", Keyword("levels"))))
    return columns


def _value_labels(labels: dict[Any, str], has_text: bool) -> dict[Level, Level | None]:
    """A variable's labels in the order of their codes. One that reads as a missing cell is None."""
    parsed = {}
    for code, label in labels.items():
        value = parse(code)
        # In a numeric variable, a letter is one of Stata's kinds of missing. A lone mark stands for no label.
        if value is not None and (has_text or not isinstance(code, str)) and tidy(label) not in ("", "."):
            parsed[value] = parse(label)
    return {code: parsed[code] for code in sorted(parsed, key=key)}


def _is_in_ranges(value: Level, ranges: Sequence[dict[str, Any]]) -> bool:
    """True if the value is in one of SPSS's ranges of missing codes. A string variable's ranges each hold one code."""
    for span in ranges:
        if isinstance(span["lo"], str):
            if parse(span["lo"]) == value:
                return True
        elif not isinstance(value, str) and span["lo"] <= value <= span["hi"]:
            return True
    return False


def _with_dates(column: Column, display_format: str) -> Column:
    """The column with its numbers as dates, if its format is a date's. One beyond the calendar stays a number."""
    calendar = next((rule for pattern, rule in _DATE_FORMATS.items() if re.match(pattern, display_format)), None)
    if calendar is None or column.stored:
        return column
    epoch, tick = calendar

    def as_date(value: Any) -> Any:
        try:
            return epoch + value * tick
        except (OverflowError, TypeError):
            return value

    cells = [as_date(value) for value in column.values]
    if all(cell.time() == epoch.time() for cell in cells if isinstance(cell, datetime)):
        cells = [cell.date() if isinstance(cell, datetime) else cell for cell in cells]
    return Column.of(column.name, cells, column.codes)
