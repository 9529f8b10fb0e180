"""Files to records. The format is told from the content, so standard input and misnamed files work too."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from ..data.cells import BLANK, Level, tidy
from ..data.checkboxes import with_checkboxes
from ..data.columns import Sheet, from_memory, with_ranges
from ..data.roles import as_list
from ..errors import InputError, plural
from .content import decode, read_bytes
from .labelled_files import labelled_format, read_labelled
from .records import Hints, Record, from_body, from_records
from .workbooks import read_workbook

_QUOTED = re.compile(r'(?<![^\s,;|])"(?:[^"]|"")*"(?![^\s,;|])')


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
    return _ticked(_read(source, hints, delimiter, skip, sheet, ragged, transpose), checkboxes)


def read_new_rows(source: Any, coding: Mapping[str, Sequence[Level]], **options: Any) -> Sheet:
    """As `read_table`, for a fit with this coding. Its names show where the header is, and its checkboxes stay so."""
    given = options.pop("checkboxes", None)
    boxes = [name for name, levels in coding.items() if BLANK in levels]
    hints = _hints(options.pop("header", None), options.pop("header_rows", None), given or boxes)
    if not options.get("ragged"):  # a coding of sequences names no columns
        hints = hints._replace(names=list(coding))
    table = _read(source, hints, **options)
    return _ticked(table, given or [name for name in boxes if name in table.names])


def read_further(content: bytes, first: Sheet, checkboxes: Any) -> Sheet:
    """More lines of the text file that began with this sheet."""
    records = _delimited(decode(content, []), first.layout.delimiter, 0)[0]
    return _ticked(from_body(records, first.layout, []), checkboxes)


def _hints(header: bool | None, header_rows: int | None, checkboxes: Any) -> Hints:
    if header_rows is not None:
        if isinstance(header_rows, bool) or not isinstance(header_rows, int | np.integer) or header_rows < 0:
            raise InputError(f"header_rows must be a whole number of at least 0; got {header_rows!r}.")
        if header is not None and header != (header_rows > 0):
            raise InputError(f"--header-rows {header_rows} contradicts --{'' if header else 'no-'}header. Give one.")
        header = bool(header_rows > 0)
    return Hints(header, header_rows, checkboxes=bool(as_list(checkboxes)))


def _ticked(table: Sheet, checkboxes: Any) -> Sheet:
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
    if hasattr(source, "_pieces"):
        raise InputError("Only fit takes a stream. This needs the table in memory: pass the file or the array itself.")
    if not isinstance(source, str | os.PathLike | io.IOBase):
        source = _transposed_in_memory(source) if transpose else source
        return source if isinstance(source, Sheet) else from_memory(source)
    content = read_bytes(source)
    if content.startswith(b"\x93NUMPY"):
        return from_memory(_array(content).T if transpose else _array(content))
    if kind := labelled_format(content):
        if transpose:
            raise InputError(f"A {kind} file has a column for each variable. Leave out --transpose (transpose=).")
        return read_labelled(content, kind)
    notes: list[str] = []
    records: Iterator[Record]
    is_workbook = content.startswith(b"PK\x03\x04")
    if is_workbook:
        records, delimiter = islice(read_workbook(content, sheet, notes), skip, None), None
    else:
        records, delimiter = _delimited(decode(content, notes), delimiter, skip, ragged)
    if ragged and not is_workbook:
        listed = _evened(records)
        records = iter(listed)
        if sum(bool(cells) for _, cells in listed) <= 1:
            hints = hints._replace(header=False)
    unit = "row" if is_workbook else "line"
    if transpose:
        records, unit = _transposed(records, unit), "column"
    table = from_records(records, hints, delimiter, unit)
    if ragged:  # every column is a step
        table.check_distinct(table.columns)
    return replace(table, notes=(*notes, *table.notes))


def _transposed_in_memory(data: Any) -> Any:
    if isinstance(data, Sheet | Mapping):
        raise InputError("transpose takes a file, an array, a list of rows or a DataFrame. Pass one of those.")
    return data.T if hasattr(data, "T") else np.array(data, object).T


def _transposed(records: Iterator[Record], unit: str) -> Iterator[Record]:
    """A record for each column of the file."""
    lines = [(line, cells) for line, cells in records if "".join(cells).strip() and not cells[0].startswith("# ")]
    for line, cells in lines:
        if len(cells) != len(lines[-1][1]):
            raise InputError(
                f"Cannot transpose the table: {unit} {line} has {plural(len(cells), 'cell')}, and the last has "
                f"{len(lines[-1][1]):,}. Pass over titles with --skip (read_table's skip=), or mend the {unit}."
            )
    return enumerate(map(list, zip(*(cells for _, cells in lines), strict=True)), 1)


def _evened(records: Iterator[Record]) -> list[Record]:
    listed = list(records)
    width = max((len(cells) for _, cells in listed), default=0)
    check_padded_size(len(listed), width)
    return [(line, cells + [""] * (width - len(cells)) * bool(cells)) for line, cells in listed]


def check_padded_size(rows: int, longest: int) -> None:
    if rows * longest > 2**26:
        raise InputError(
            f"{rows:,} sequences, padded to the longest one's {longest:,} steps, pass the limit of 2^26 cells. Cut the "
            "longest into pieces, or use fewer."
        )


def split_lines(text: str) -> list[Record]:
    """The lines of delimited text that hold anything, as tidied cells."""
    tidied = [(line, [tidy(cell) for cell in cells]) for line, cells in _delimited(text, None, 0)[0]]
    return [(line, cells) for line, cells in tidied if any(cells)]


def _array(content: bytes) -> np.ndarray:
    try:
        return np.load(io.BytesIO(content), allow_pickle=False)
    except Exception as error:  # NumPy's header parser raises whatever the tokenizer does
        raise InputError(f"Cannot read the npy file: {error}. Save it again as an array of numbers.") from None


def _reader(lines: Any, delimiter: str) -> Any:
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _guess_delimiter(lines: list[str], ragged: bool) -> str:
    """The one that splits most lines into the same number of cells. Commas may be decimal, so they lose ties."""
    lines = [_QUOTED.sub('""', line) for line in lines]  # a delimiter within quotes splits nothing

    def agreement(delimiter: str) -> int:
        try:
            widths = Counter(len(cells) for cells in _reader(lines, delimiter) if len(cells) > 1)
        except csv.Error:
            return 0
        return widths.total() if ragged else max(widths.values(), default=0)

    filled = sum(bool(line.strip()) for line in lines)
    best = max("\t;,|", key=agreement)
    return " " if 2 * agreement(best) < filled and agreement(" ") > (0.5 if ragged else 0.8) * filled else best


def _delimited(text: str, delimiter: str | None, skip: int, ragged: bool = False) -> tuple[Iterator[Record], str]:
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"This is not a text file, or it is damaged: line {line:,} has a null byte. Save it again as CSV in UTF-8. "
            "The other formats are TSV, xlsx, npy, SPSS, Stata and Parquet, compressed or not."
        )
    file = io.StringIO(text, newline="")
    sample = list(islice(file, skip, skip + 200))
    if sample and (declared := re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE)):  # Excel's hint
        delimiter, skip = delimiter or declared[1], skip + 1
    delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(delimiter or "", delimiter) or _guess_delimiter(
        sample, ragged
    )
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise InputError(f"The delimiter must be one character, or `tab` or `space`; got {delimiter!r}.")

    def records() -> Iterator[Record]:
        file.seek(0)
        reader, line = _reader(islice(file, skip, None), delimiter), skip + 1
        try:
            for cells in reader:
                if skip + reader.line_num > line:
                    _check_no_rows_inside(cells, delimiter)
                yield line, cells
                line = skip + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"Cannot read line {line} ({error}). Look there for a quote left open.") from None

    return records(), delimiter


def _check_no_rows_inside(cells: list[str], delimiter: str) -> None:
    """A quoted cell may span lines, but a quote left open would swallow the rows after it."""
    separator = re.escape(delimiter) + ("" if delimiter == " " else "(?! )")  # in prose a space follows
    for cell in cells:
        lines = cell.splitlines()[1:]
        if any(len(re.findall(separator, line)) >= max(len(cells) - 1, 1) for line in lines) or len(lines) > 200:
            raise csv.Error("a quoted cell runs on over other rows")
