"""Reads a table from any source. A file's format is told from its content, so pipes and misnamed files work too."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from ..data.cells import BLANK, Level
from ..data.checkboxes import with_checkboxes
from ..data.columns import Sheet, with_ranges
from ..data.in_memory import from_memory
from ..data.roles import as_list
from ..data.sequences import check_padded_size
from ..errors import InputError, plural
from ..keywords import Keyword
from ..runtime.progress import with_progress
from .content import NPY_SIGNATURE, decode, read_bytes
from .delimited import Record, split_records
from .headers import Hints
from .labelled_files import labelled_format, read_labelled
from .records import from_body, from_records
from .workbooks import ZIP_SIGNATURE, read_workbook


@with_progress
def read_table(
    source: Any,
    *,
    header: bool | None = None,
    delimiter: str | None = None,
    skip: int = 0,
    sheet: str | None = None,
    ragged: bool = False,
    header_rows: int | None = None,
    checkboxes: Any = None,
    transpose: bool = False,
) -> Sheet:
    """Read a table for `fit`, which calls this with the defaults on whatever it is given.

    Args:
        source: a path to a CSV, TSV, xlsx, npy, SPSS, Stata or Parquet file, compressed or not; `"-"` for standard
            input; an open file; a DataFrame, a mapping of columns or an array.
        header: whether the first row holds names. By default that is told from the content.
        delimiter: the character between cells. By default a comma, tab, semicolon, bar or spaces, whichever fits.
        skip: how many lines to pass over first.
        sheet: the worksheet's name. By default the first that holds a table.
        ragged: lines may differ in length, as sequences do. Short ones end in missing cells.
        header_rows: how many rows the header has. The first holds the names. By default that is told from the content.
        checkboxes: the columns in which a blank means "not ticked", and not missing. `"A..B"` is a range.
        transpose: the source has a row per variable and a column per observation.

    >>> read_table(io.StringIO("a;b\\nyes;1\\nno;0\\n")).names
    ['a', 'b']
    """
    hints = _hints(header, header_rows, checkboxes)
    return _with_named_checkboxes(_read(source, hints, delimiter, skip, sheet, ragged, transpose), checkboxes)


def read_new_rows(source: Any, coding: Mapping[str, Sequence[Level]], **options: Any) -> Sheet:
    """Read a table for a fit that has this coding. The `options` are those of `read_table`.

    The coding's names show where the header is, and its checkbox columns are read as checkboxes again.
    """
    given_checkboxes = options.pop("checkboxes", None)
    fitted_checkboxes = [name for name, levels in coding.items() if BLANK in levels]
    hints = _hints(options.pop("header", None), options.pop("header_rows", None), given_checkboxes or fitted_checkboxes)
    if not options.get("ragged"):  # A coding of sequences names no columns.
        hints = hints._replace(names=list(coding))
    table = _read(source, hints, **options)
    present_checkboxes = [name for name in fitted_checkboxes if name in table.names]
    return _with_named_checkboxes(table, given_checkboxes or present_checkboxes)


def read_sequences(source: Any) -> Sheet | Sequence[Any] | np.ndarray:
    """Sequences as `data.sequences` takes them: a sheet if the source has columns, and otherwise a list or an array."""
    if hasattr(source, "iloc") and source.ndim == 1:
        return source.tolist()
    if isinstance(source, list | tuple):
        return source
    if hasattr(source, "ndim") and not hasattr(source, "columns"):
        return np.atleast_1d(np.asanyarray(source))
    return read_table(source, ragged=_is_file(source))


def read_further(content: bytes, first: Sheet, checkboxes: Any) -> Sheet:
    """Read more lines of the text file whose first lines gave the sheet `first`."""
    records, _ = split_records(decode(content, []), first.layout.delimiter, 0)
    return _with_named_checkboxes(from_body(records, first.layout, []), checkboxes)


def _is_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | io.IOBase)


def _hints(header: bool | None, header_rows: int | None, checkboxes: Any) -> Hints:
    if header_rows is not None:
        if isinstance(header_rows, bool) or not isinstance(header_rows, int | np.integer) or header_rows < 0:
            raise InputError(f"{Keyword('header_rows')} must be a whole number of at least 0; got {header_rows!r}.")
        if header is not None and header != (header_rows > 0):
            raise InputError(
                f"{Keyword('header_rows', int(header_rows))} contradicts {Keyword('header', bool(header))}. Give one."
            )
        header = bool(header_rows > 0)
    return Hints(header, header_rows, has_checkboxes=bool(as_list(checkboxes)))


def _with_named_checkboxes(table: Sheet, checkboxes: Any) -> Sheet:
    """The table with the columns that `checkboxes` gives, by name or by range, read as checkboxes."""
    names = {table.called(name)[0].name for name in with_ranges(as_list(checkboxes), table.names)}
    return with_checkboxes(table, names)


def _read(
    source: Any,
    hints: Hints,
    delimiter: str | None = None,
    skip: int = 0,
    sheet: str | None = None,
    ragged: bool = False,
    transpose: bool = False,
) -> Sheet:
    if hasattr(source, "read_pieces"):  # It is a `Stream`, whose module imports this one.
        raise InputError("Only fit takes a stream. This needs the table in memory: pass the file or the array itself.")
    if not _is_file(source):
        source = _transposed_in_memory(source) if transpose else source
        return source if isinstance(source, Sheet) else from_memory(source)
    content = read_bytes(source)
    if content.startswith(NPY_SIGNATURE):
        array = _read_npy(content)
        return from_memory(array.T if transpose else array)
    if kind := labelled_format(content):
        if transpose:
            raise InputError(f"A {kind} file has a column for each variable. Leave out {Keyword('transpose')}.")
        return read_labelled(content, kind)

    notes: list[str] = []
    records: Iterator[Record]
    if content.startswith(ZIP_SIGNATURE):
        records = islice(read_workbook(content, sheet, notes), skip, None)
        delimiter = None
        record_noun = "row"
    else:
        records, delimiter = split_records(decode(content, notes), delimiter, skip, ragged)
        record_noun = "line"
        if ragged:
            padded = _padded(records)
            records = iter(padded)
            if sum(bool(cells) for _, cells in padded) <= 1:  # A single line is a sequence, and not a header.
                hints = hints._replace(header=False)
    if transpose:
        records = _transposed(records, record_noun)
        record_noun = "column"
    table = from_records(records, hints, delimiter, record_noun)
    if ragged:  # Every column is then a step, so every column is used.
        table.check_distinct(table.columns)
    return replace(table, notes=(*notes, *table.notes))


def _transposed_in_memory(data: Any) -> Any:
    if isinstance(data, Sheet | Mapping):
        raise InputError("transpose takes a file, an array, a list of rows or a DataFrame. Pass one of those.")
    return data.T if hasattr(data, "T") else np.array(data, object).T


def _transposed(records: Iterator[Record], record_noun: str) -> Iterator[Record]:
    """A record for each column of the file. Blank lines and comments are left out."""
    lines = [(line, cells) for line, cells in records if "".join(cells).strip() and not cells[0].startswith("# ")]
    for line, cells in lines:
        if len(cells) != len(lines[-1][1]):
            raise InputError(
                f"Cannot transpose the table: {record_noun} {line} has {plural(len(cells), 'cell')}, and the last has "
                f"{len(lines[-1][1]):,}. Pass over titles with {Keyword('skip', function='read_table')}, or mend the "
                f"{record_noun}."
            )
    columns = zip(*(cells for _, cells in lines), strict=True)
    return enumerate(map(list, columns), 1)


def _padded(records: Iterator[Record]) -> list[Record]:
    """The records, each padded with blank cells to the length of the longest. An empty line stays empty."""
    listed = list(records)
    width = max((len(cells) for _, cells in listed), default=0)
    check_padded_size(len(listed), width)
    return [(line, cells + [""] * (width - len(cells)) if cells else []) for line, cells in listed]


def _read_npy(content: bytes) -> np.ndarray:
    try:
        return np.load(io.BytesIO(content), allow_pickle=False)
    except Exception as error:  # NumPy's header parser raises whatever Python's tokenizer does.
        raise InputError(f"Cannot read the npy file: {error}. Save it again as an array of numbers.") from None
