"""A table of mutants, as ProteinGym writes them. Its cells stay text, so that it can be written back unchanged."""

import re
from collections import UserString
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple

from ..errors import InputError, listing, plural
from .content import read_text
from .delimited import split_records

_MUTANT_HEADINGS = ("mutant", "mutants", "mutation", "mutations")
_SCORE_HEADING = "ebmjax_score"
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
    """Read delimited text that has a header, and a column named `mutant`. Comments above the header are left out."""
    text = read_text(path)
    comments = re.match(r"(#.*\n)*", text)
    records, _ = split_records(text, None, comments[0].count("\n") if comments else 0)
    lines = [(line, cells) for line, cells in records if "".join(cells).strip()]
    if len(lines) < 2:
        raise InputError(f"{path!r} has no mutants. It needs a header, and then a line for each, such as A12G.")
    (_, header), *body = lines
    headings = [heading.strip().lower() for heading in header]
    column = next((headings.index(heading) for heading in _MUTANT_HEADINGS if heading in headings), None)
    if column is None:
        raise InputError(
            f"{path!r} has the columns {listing(map(repr, header))}. Give the name mutant to the one that holds "
            "changes such as A12G."
        )
    for line, cells in body:
        if len(cells) != len(header):
            raise InputError(
                f"Line {line:,} of {path!r} has {plural(len(cells), 'cell')}, but its header has {len(header):,}. "
                "Mend that line, and join a mutant's changes with colons."
            )
        if not cells[column].strip():
            raise InputError(f"Line {line:,} of {path!r} names no mutant. Write WT for the wild type.")
    return MutantTable(header, [cells for _, cells in body], [cells[column] for _, cells in body])
