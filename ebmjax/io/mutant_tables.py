"""A table of mutants, as ProteinGym writes them. Its cells stay text, so that it can be written back unchanged."""

import io
import re
from collections import UserString
from collections.abc import Iterable, Iterator
from itertools import count, dropwhile, takewhile
from typing import Any, NamedTuple

from ..data.cells import tidy
from ..errors import InputError, listing, plural
from .content import decode, read_bytes
from .delimited import Record, split_records
from .workbooks import ZIP_SIGNATURE, read_workbook

_MUTANT_HEADINGS = ("mutant", "mutants", "mutation", "mutations")
_SCORE_HEADING = "ebmjax_score"
_COMMENT_OR_BLANK = re.compile(r"#(?![,;\t])|\s*$")  # A lone # may head a column of row numbers.
_NUMBER = re.compile(r"[-+]?([\d.,]+(e[-+]?\d+)?|inf)", re.ASCII | re.IGNORECASE)


class MutantTable(NamedTuple):
    """The `header` and the `rows` of a file, and each row's entry in the column of `mutants`."""

    header: list[str]
    rows: list[list[str]]
    mutants: list[str]

    def header_with_score(self) -> list[str]:
        """The header with one heading more. It is numbered if an earlier fit's scores are there already."""
        headings = (_SCORE_HEADING if number == 1 else f"{_SCORE_HEADING}_{number}" for number in count(1))
        return [*self.header, next(heading for heading in headings if heading not in self.header)]

    def rows_with(self, scores: Iterable[Any]) -> Iterator[list[Any]]:
        """Each row and its score. A number is no `str`, so that a CSV writer takes its minus sign for no formula."""
        for row, score in zip(self.rows, scores, strict=True):
            yield [*(UserString(cell) if _NUMBER.fullmatch(cell) else cell for cell in row), score]


def read_mutant_table(path: str) -> MutantTable:
    """Read delimited text or a workbook. Its header is the first line with a cell named `mutant`."""
    lines = [(line, cells) for line, cells in _records(path) if tidy("".join(cells))]
    lines_from_header = list(dropwhile(lambda record: _mutant_column(record[1]) is None, lines))
    if lines and not lines_from_header:
        raise InputError(
            f"{path!r} starts with {listing(map(repr, lines[0][1]))}. Give the name mutant to the column that holds "
            "changes such as A12G, in a header above them."
        )
    if len(lines_from_header) < 2:
        raise InputError(f"{path!r} has no mutants. It needs a header, and then a line for each, such as A12G.")
    (_, header), *body = lines_from_header
    column = _mutant_column(header)
    assert column is not None
    for line, cells in body:
        if len(cells) != len(header):
            raise InputError(
                f"Line {line:,} of {path!r} has {plural(len(cells), 'cell')}, but its header has {len(header):,}. "
                "Mend that line, and join a mutant's changes with colons."
            )
        if not tidy(cells[column]):
            raise InputError(f"Line {line:,} of {path!r} names no mutant. Write WT for the wild type.")
    return MutantTable(header, [cells for _, cells in body], [tidy(cells[column]) for _, cells in body])


def _records(path: str) -> Iterator[Record]:
    """The file's records. Comments at its top are skipped, since their commas and quotes are those of prose."""
    content = read_bytes(path)
    if content.startswith(ZIP_SIGNATURE):
        return read_workbook(content, None, [])
    text = decode(content, [])
    comments = takewhile(_COMMENT_OR_BLANK.match, io.StringIO(text, newline=""))
    return split_records(text, None, skip=len(list(comments)))[0]


def _mutant_column(cells: list[str]) -> int | None:
    """Which of the cells is the heading of the mutants, if any is."""
    headings = [tidy(cell).lower() for cell in cells]
    return next((headings.index(heading) for heading in _MUTANT_HEADINGS if heading in headings), None)
