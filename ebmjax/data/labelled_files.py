"""SPSS, Stata and Parquet files, with their value labels, the order of those, and their codes for missing."""

import io
import re
from dataclasses import replace
from typing import Any

from ..errors import InputError, listing
from .cells import Level, key, parse
from .columns import Column, Sheet, column_of, name_columns
from .content import check_size

_SIGNATURES = {
    "SPSS": rb"\$FL[23]@\(#\)",
    "Stata": rb"<stata_dta>|[\x6e-\x73][\x01\x02]\x01",
    "Parquet": rb"PAR1[\x00-\x1f]",
}


def labelled_format(content: bytes) -> str | None:
    """The name of the format that these bytes are in, if it is one of the three."""
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, content)), None)


def read_labelled(content: bytes, kind: str) -> Sheet:
    notes: list[str] = []
    try:
        columns = _parquet(content, notes) if kind == "Parquet" else _statistical(content, kind, notes)
    except ImportError as error:
        raise InputError(
            f"Reading {kind} files needs {error.name}. Install ebmjax with its extra: pip install '.[files]'."
        ) from None
    except InputError:
        raise
    except Exception as error:  # each reader has errors of its own
        raise InputError(f"Cannot read this {kind} file: {error}. It may be cut short. Save it again.") from None
    return Sheet(name_columns(list(columns.values()), list(columns)), lambda row: f"row {row + 1:,}", tuple(notes))


def _parquet(content: bytes, notes: list[str]) -> dict[str, Column]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
    check_size(file.metadata.num_rows * file.metadata.num_columns)
    fields = [field for field in file.schema_arrow if not field.name.startswith("__index_level_")]
    if nested := [repr(field.name) for field in fields if pyarrow.types.is_nested(field.type)]:
        notes.append(f"Left out {listing(nested)}, whose cells are lists or the like.")
    table = file.read([field.name for field in fields if not pyarrow.types.is_nested(field.type)])
    frame = table.to_pandas(ignore_metadata=True, integer_object_nulls=True)
    # A dictionary that is not marked as ordered may list its labels as they first appeared.
    is_ordered = {field.name: getattr(field.type, "ordered", False) for field in fields}
    return {name: replace(column_of(cells), declared=is_ordered[name]) for name, cells in frame.items()}


def _statistical(content: bytes, kind: str, notes: list[str]) -> dict[str, Column]:
    import pyreadstat

    read = pyreadstat.read_sav if kind == "SPSS" else pyreadstat.read_dta
    frame, meta = read(io.BytesIO(content), user_missing=True)  # Stata's .a to .z then come as letters
    columns, declared_missing = {}, []
    for name, cells in frame.items():
        column, labels = column_of(cells), meta.variable_value_labels.get(name, {})
        ranges = [(parse(span["lo"]), parse(span["hi"])) for span in meta.missing_ranges.get(name, ())]
        letters = meta.missing_user_values.get(name, ())
        codes = [value for value in map(parse, [*column.values, *labels]) if _is_declared(value, ranges, letters)]
        if found := [value for value in column.values if value in codes]:
            declared_missing.append(f"{name} ({listing(sorted(found, key=key))})")
        numbers = sorted(code for code in labels if not isinstance(code, str) and code not in codes)
        answers: dict[Any, Any] = {parse(code): parse(labels[code]) for code in numbers}
        columns[name] = replace(column.without(codes), labels=None if None in answers.values() else answers).labelled()
    if declared_missing:
        notes.append(f"The file declares these codes as missing: {listing(declared_missing, 5)}.")
    return columns


def _is_declared(value: Level | None, ranges: list[Any], letters: Any) -> bool:
    if isinstance(value, str):
        return value in letters or (value, value) in ranges
    # An open end of a range is parsed as the text `inf`.
    numbers = [span for span in ranges if all(not isinstance(end, str) or "inf" in end for end in span)]
    return value is not None and any(float(low) <= value <= float(high) for low, high in numbers if low is not None)
