"""Splits delimited text into records, and guesses the delimiter if none is given."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ..data.cells import tidy
from ..errors import InputError

Record = tuple[int, list[str]]  # the number of a line, from 1, and its cells

_QUOTED_CELL = re.compile(r'(?<![^\s,;|])"(?:[^"]|"")*"(?![^\s,;|])')
_EXCEL_DELIMITER_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_SAMPLED_LINES = 200  # The delimiter is guessed from this many lines.
_MOST_LINES_IN_CELL = 200


def split_records(text: str, delimiter: str | None, skip: int, ragged: bool = False) -> tuple[Iterator[Record], str]:
    """The records after the first `skip` lines, and their delimiter. If `ragged`, the lines may differ in length."""
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"This is not a text file, or it is damaged: line {line:,} has a null byte. Save it again as CSV in UTF-8. "
            "The other formats are TSV, xlsx, npy, SPSS, Stata and Parquet, compressed or not."
        )
    file = io.StringIO(text, newline="")
    sample = list(islice(file, skip, skip + _SAMPLED_LINES))
    if sample and (declared := _EXCEL_DELIMITER_LINE.fullmatch(sample[0])):
        delimiter = delimiter or declared[1]
        skip += 1
    delimiter = _DELIMITER_NAMES.get(delimiter, delimiter) if delimiter else _guess_delimiter(sample, ragged)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise InputError(f"The delimiter must be one character, or `tab` or `space`; got {delimiter!r}.")
    file.seek(0)
    return _records(islice(file, skip, None), delimiter, skip), delimiter


def split_lines(text: str) -> list[Record]:
    """The lines of delimited text that hold anything, as records of tidied cells."""
    records, _ = split_records(text, None, 0)
    tidied = [(line, [tidy(cell) for cell in cells]) for line, cells in records]
    return [(line, cells) for line, cells in tidied if any(cells)]


def _csv_reader(lines: Iterable[str], delimiter: str) -> Any:
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _records(lines: Iterable[str], delimiter: str, lines_before: int) -> Iterator[Record]:
    reader = _csv_reader(lines, delimiter)
    line = lines_before + 1
    try:
        for cells in reader:
            last_line = lines_before + reader.line_num
            if last_line > line:
                _check_no_rows_inside(cells, delimiter)
            yield line, cells
            line = last_line + 1
    except csv.Error as error:
        raise InputError(f"Cannot read line {line} ({error}). Look there for a quote left open.") from None


def _guess_delimiter(lines: list[str], ragged: bool) -> str:
    """The delimiter that splits most lines into the same number of cells. Commas may be decimal, so they lose ties."""
    lines = [_QUOTED_CELL.sub('""', line) for line in lines]  # A delimiter within quotes splits nothing.

    def agreeing_lines(delimiter: str) -> int:
        try:
            widths = Counter(len(cells) for cells in _csv_reader(lines, delimiter) if len(cells) > 1)
        except csv.Error:
            return 0
        return widths.total() if ragged else max(widths.values(), default=0)

    filled_lines = sum(bool(line.strip()) for line in lines)
    best = max("\t;,|", key=agreeing_lines)
    # Labels often hold spaces, so spaces are the delimiter only if no other splits half the lines, and they split most.
    least_share_for_spaces = 0.5 if ragged else 0.8
    if 2 * agreeing_lines(best) < filled_lines and agreeing_lines(" ") > least_share_for_spaces * filled_lines:
        return " "
    return best


def _check_no_rows_inside(cells: list[str], delimiter: str) -> None:
    """Refuse a quoted cell whose lines look like rows. A cell may span lines, but a quote left open swallows rows."""
    separator = " " if delimiter == " " else re.escape(delimiter) + "(?! )"  # In prose, a space follows a comma.
    separators_in_row = max(len(cells) - 1, 1)
    for cell in cells:
        later_lines = cell.splitlines()[1:]
        has_row = any(len(re.findall(separator, line)) >= separators_in_row for line in later_lines)
        if has_row or len(later_lines) > _MOST_LINES_IN_CELL:
            raise csv.Error("a quoted cell runs on over other rows")
