"""Files to records. The format is told from the content, so standard input and misnamed files work too."""

import bz2
import csv
import gzip
import io
import lzma
import math
import os
import re
import sys
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from charset_normalizer import from_bytes

from ..errors import InputError, unknown
from .cells import tidy
from .columns import Sheet, from_memory
from .records import Record, from_body, from_records

MAX_BYTES = 2**31

_DECOMPRESSORS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook",
    b"PAR1": "a Parquet file",
    b"$FL2": "an SPSS file",
    b"<stata_dta>": "a Stata file",
    b"%PDF": "a PDF",
    b"MATLAB ": "a MATLAB file",
}
# The encodings that are read, each with a handicap on charset-normalizer's score, where lower is better. The library
# scores by prose, so without these a short table of symbols in UTF-8 can score better as Chinese in UTF-16.
_ENCODINGS = {
    **dict.fromkeys(["ascii", "utf_8"], 0.0),
    **dict.fromkeys(["cp1252", "latin_1"], 0.5),
    **dict.fromkeys(["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"], 2.5),
}


def read_table(
    source: Any,
    *,
    header: bool | None = None,
    delimiter: str | None = None,
    skip: int = 0,
    sheet: str | None = None,
    ragged: bool = False,
) -> Sheet:
    """Read a table for `fit`, which calls this with the defaults on whatever it is given.

    Args:
        source: a path to a CSV, TSV, xlsx or npy file, compressed or not; `"-"` for standard input; an open file; a
            DataFrame, a mapping of columns or an array.
        header: whether the first row holds names. By default that is told from the content.
        delimiter: the character between cells. By default a comma, tab, semicolon, bar or spaces, whichever fits.
        skip: how many lines to pass over first.
        sheet: the worksheet's name. By default the first that holds a table.
        ragged: lines may differ in length, as sequences do. Short ones end in missing cells.

    >>> read_table(io.StringIO("a;b\\nyes;1\\nno;0\\n")).names
    ['a', 'b']
    """
    if isinstance(source, Sheet):
        return source
    if hasattr(source, "_pieces"):
        raise InputError("Only fit takes a stream. This needs the table in memory: pass the file or the array itself.")
    if not isinstance(source, str | os.PathLike | io.IOBase):
        return from_memory(source)
    content, notes = _content(source), list[str]()
    if content.startswith(b"\x93NUMPY"):
        return from_memory(_array(content))
    if content.startswith(b"PK\x03\x04"):
        table = from_records(islice(_workbook(content, sheet, notes), skip, None), header, None, "row")
    else:
        records, delimiter = _delimited(_decode(content, notes), delimiter, skip, ragged)
        if ragged:
            listed = _evened(records)
            records, header = iter(listed), header if sum(bool(cells) for _, cells in listed) > 1 else False
        table = from_records(records, header, delimiter, "line")
    return replace(table, notes=(*notes, *table.notes))


def read_further(content: bytes, first: Sheet) -> Sheet:
    """More lines of the text file that began with this sheet."""
    return from_body(_delimited(_decode(content, []), first.layout.delimiter, 0)[0], first.layout, [])


@contextmanager
def open_unpacked(path: str) -> Iterator[Any]:
    """A file's bytes, to be read in turn, whether it is compressed or not."""
    try:
        with open(path, "rb") as file:
            head = file.peek(10)
            yield next((opener(file) for magic, opener in _DECOMPRESSORS.items() if re.match(magic, head)), file)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"Cannot read {path!r}: {error}. Check the file.") from None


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


def read_text(source: Any) -> str:
    return _decode(_content(source), [])


def read_lines(source: Any) -> list[Record]:
    """The lines of a delimited file that hold anything, as tidied cells. Comments are left out."""
    records = _delimited(read_text(source), None, 0)[0]
    tidied = [(line, [tidy(cell) for cell in cells]) for line, cells in records]
    return [(line, cells) for line, cells in tidied if any(cells) and not cells[0].startswith("#")]


def _content(source: Any) -> bytes:
    try:
        if hasattr(source, "read"):
            content = source.read(MAX_BYTES + 1)
        elif source == "-":
            content = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            path = Path(source).expanduser()
            _check_size(path.stat().st_size)
            content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {str(source)[:200]!r}: {error.strerror or error}. Check the path.") from None
    content = content.encode() if isinstance(content, str) else content
    for magic, opener in _DECOMPRESSORS.items():
        if re.match(magic, content):
            try:
                content = b"".join(_blocks(opener(io.BytesIO(content))))
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise InputError(f"The compressed file is damaged or cut short ({error}). Copy it again.") from None
    _check_size(len(content))
    for magic, kind in _FOREIGN.items():
        if content.startswith(magic) and b"\0" in content:
            raise InputError(f"This is {kind}. Save it as CSV or xlsx, or in Python pass a DataFrame.")
    return content


def _blocks(file: Any) -> Iterator[bytes]:
    size = 0
    while block := file.read(2**24):
        _check_size(size := size + len(block))
        yield block


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            "The file holds over 2 GiB, which is the limit. To fit a longer table, use --stream (ebmjax.stream)."
        )


def _array(content: bytes) -> np.ndarray:
    try:
        return np.load(io.BytesIO(content), allow_pickle=False)
    except Exception as error:  # NumPy's header parser raises whatever the tokenizer does
        raise InputError(f"Cannot read the npy file: {error}. Save it again as an array of numbers.") from None


def _decode(content: bytes, notes: list[str]) -> str:
    readings = from_bytes(content, cp_isolation=list(_ENCODINGS), threshold=math.inf, preemptive_behaviour=False)
    best = min(readings, key=lambda reading: reading.chaos + _ENCODINGS[reading.encoding])
    if best.encoding in ("cp1252", "latin_1"):
        notes.append("The file is not UTF-8, so it was read as Windows-1252 (Latin-1).")
    return str(best).rstrip("\0\x1a")


def _reader(lines: Any, delimiter: str) -> Any:
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _guess_delimiter(lines: list[str], ragged: bool) -> str:
    """The one that splits most lines into the same number of cells. Commas may be decimal, so they lose ties."""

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
        raise InputError(
            "This is not a text file, or it is cut short. The formats are CSV, TSV, xlsx and npy, compressed or not."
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


def _workbook(content: bytes, sheet: str | None, notes: list[str]) -> Iterator[Record]:
    import openpyxl

    def read(values: bool) -> dict[str, list[tuple[Any, ...]]]:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and other things that hold no data
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=values)
            for page in book.worksheets:
                page.reset_dimensions()  # some programs record a wrong size
            visible = [page for page in book.worksheets if page.sheet_state == "visible" or page.title == sheet]
            return {page.title: [tuple(row) for row in page.iter_rows(values_only=True)] for page in visible}

    try:
        pages = read(values=True)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on the errors of zipfile, zlib and the XML parser
        raise InputError(
            f"This zip file is not a whole xlsx workbook ({error}). Unpack it, or save it again."
        ) from None
    if sheet is None:
        filled = {name: sum(cell is not None for row in rows for cell in row) for name, rows in pages.items()}
        sheet = next((name for name, size in filled.items() if 10 * size >= max(filled.values())), "")
        if sum(map(bool, filled.values())) > 1:
            notes.append(f"Read the worksheet {sheet!r}; choose another with --sheet (read_table's sheet=).")
    if sheet not in pages:
        raise unknown("worksheet", sheet, pages)
    rows = pages[sheet]
    if any(None in row for row in rows):
        cells = zip(chain(*rows), chain(*read(values=False)[sheet]), strict=True)
        results = [value for value, written in cells if isinstance(written, str) and written.startswith("=")]
        # A formula may rightly give a blank, but a workbook that was never calculated gives nothing else.
        if results and all(value is None for value in results):
            raise InputError("The worksheet's formulas have no saved values. Open it in a spreadsheet and save it.")
    width = max(map(len, rows), default=0)
    for number, row in enumerate(rows, 1):
        yield number, ["" if cell is None else str(cell) for cell in (*row, *[None] * (width - len(row)))]
