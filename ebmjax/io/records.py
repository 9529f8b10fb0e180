"""Turns the records of a text file or a worksheet into a sheet. Footers are left out, and ragged lines are refused."""

from collections.abc import Iterator
from itertools import chain, islice, takewhile
from typing import NamedTuple

import numpy as np

from ..data.columns import Column, Sheet, name_columns
from ..errors import InputError, NoRowsError, listing, plural
from .delimited import Record
from .headers import Hints, RowProfile, count_filled, find_header, quote_cells

_SAMPLED_RECORDS = 300  # The header and the look of a row are learned from this many records.
_ROWS_AT_A_TIME = 2**14
# A spreadsheet's last row may hold its columns' sums, under one of these words.
_TOTALS = {
    spelled(word) + colon
    for word in ("total", "totals", "grand total", "sum", "summe", "gesamt")
    for spelled in (str.lower, str.upper, str.title, str.capitalize)
    for colon in ("", ":")
}


class RecordLayout(NamedTuple):
    """How the records under a table's header are read."""

    profile: RowProfile
    names: list[str] | None
    delimiter: str | None
    record_noun: str  # what messages call a record: a line, a row or a column
    has_checkboxes: bool
    kept: list[int] | None = None  # the positions of the columns that have a name or a value, once they are known


def from_records(records: Iterator[Record], hints: Hints, delimiter: str | None, record_noun: str) -> Sheet:
    """The table in these records, which may have titles and a header above it."""
    sample = _first_records(records)
    if sample and delimiter == " ":
        line, cells = sample[0]
        if cells[:1] == ["#"] and len(cells) == len(sample[-1][1]) + 1:  # `numpy.savetxt` writes such a header.
            sample[0] = (line, cells[1:])
    filled = [(line, cells) for line, cells in sample if count_filled(cells)]
    if not filled:
        raise NoRowsError("The file is empty: it has no rows. Give one row per observation.")
    profile = RowProfile([cells for _, cells in filled])
    notes: list[str] = []
    first_line, names = find_header(filled, profile, hints, record_noun, notes)
    body = (record for record in chain(sample, records) if record[0] >= first_line)
    return from_body(body, RecordLayout(profile, names, delimiter, record_noun, hints.has_checkboxes), notes)


def _first_records(records: Iterator[Record]) -> list[Record]:
    """Take records from the iterator until `_SAMPLED_RECORDS` of them are not blank."""
    sample = []
    filled = 0
    for line, cells in records:
        sample.append((line, cells))
        if count_filled(cells):
            filled += 1
        if filled == _SAMPLED_RECORDS:
            break
    return sample


def from_body(records: Iterator[Record], layout: RecordLayout, notes: list[str]) -> Sheet:
    """The table in these records, which come after its header."""
    columns, lines = _read_columns(records, layout, notes)
    named = name_columns(columns, layout.names)
    kept = layout.kept or [position for position, column in enumerate(named) if column.named or column.values]
    if layout.names:
        named = tuple(named[position] for position in kept)
    else:  # The columns are then numbered from the first that holds anything.
        named = name_columns([columns[position] for position in kept], None)
    record_noun = layout.record_noun
    return Sheet(named, lambda row: f"{record_noun} {lines[row]}", tuple(notes), layout=layout._replace(kept=kept))


def _read_columns(records: Iterator[Record], layout: RecordLayout, notes: list[str]) -> tuple[list[Column], np.ndarray]:
    """The unnamed columns, and each row's line. Cells are coded in batches, so that only distinct texts are kept."""
    width = len(layout.names) if layout.names else layout.profile.width
    code_of_cell: list[dict[str, int]] = [{} for _ in range(width)]
    batches_of_codes: list[list[np.ndarray]] = [[np.zeros(0, np.int8)] for _ in range(width)]
    lines: list[int] = []
    rows = _data_rows(records, layout, width, notes)
    while batch := list(islice(rows, _ROWS_AT_A_TIME)):
        lines.extend(line for line, _ in batch)
        batch_columns = zip(*(cells for _, cells in batch), strict=True)
        for code_of, batches, cells in zip(code_of_cell, batches_of_codes, batch_columns, strict=True):
            for cell in dict.fromkeys(cells):
                code_of.setdefault(cell, len(code_of))
            batches.append(np.fromiter(map(code_of.__getitem__, cells), np.min_scalar_type(-len(code_of)), len(cells)))
    columns = [
        Column.of("", cells, np.concatenate(batches), layout.delimiter)
        for cells, batches in zip(code_of_cell, batches_of_codes, strict=True)
    ]
    return columns, np.array(lines)


def _data_rows(records: Iterator[Record], layout: RecordLayout, width: int, notes: list[str]) -> Iterator[Record]:
    """The records that are rows of data. Blank lines, comments and a closing footer are left out."""
    profile = layout.profile
    # A blank row, a remark or a row of totals is data if the table goes on after it, and a footer if it does not.
    pending: list[Record] = []
    comments = []
    totals = {word for word in _TOTALS if profile.occurrences(word) <= 1}
    early_cell = 1 if width > 2 else 0  # A remark fills one cell, so it cannot fill both this cell and the last.
    for line, cells in records:
        if cells and cells[0] in totals and width > 1:
            totals.remove(cells[0])  # If the word recurs, it is a label.
            pending.append((line, cells))
        elif len(cells) == width and width > 1 and cells[-1] and cells[early_cell] and not pending:
            yield line, cells  # Most rows pass here, without a look at each cell.
        elif not count_filled(cells):
            if len(cells) >= width:
                pending.append((line, [""] * width))
        elif cells[0].startswith("#") and profile.is_remark(cells):
            comments.append(line)
        elif profile.is_remark(cells):
            pending.append((line, cells))
        else:
            for record in [*pending, (line, cells)]:
                yield _cut_to_width(record, width, layout.record_noun)
            pending = []
    if layout.has_checkboxes:  # The last respondents may have ticked nothing, and they are no footer.
        respondents = list(takewhile(lambda record: _ticks_nothing(record[1], width), pending))
        yield from respondents
        pending = pending[len(respondents) :]
    if skipped := sorted(comments + [line for line, cells in pending if count_filled(cells)]):
        count = plural(len(skipped), layout.record_noun)
        notes.append(f"Skipped {count} of comments, totals or footnotes: {listing(skipped)}.")


def _ticks_nothing(cells: list[str], width: int) -> bool:
    """True if the record could be a row that is blank but for an identifier, which is one word."""
    return len(cells) == width and len(" ".join(cells).split()) <= 1 and cells[0] not in _TOTALS


def _cut_to_width(record: Record, width: int, record_noun: str) -> Record:
    """The record without blank cells beyond the table's width. Too few cells, or too many filled, are an error."""
    line, cells = record
    if len(cells) < width or count_filled(cells[width:]):
        raise InputError(
            f"The table is ragged: {record_noun} {line} has {plural(len(cells), 'cell')} ({quote_cells(cells)}) where "
            f"{width} are expected. Mend it, leave a missing cell blank between delimiters, and quote text that holds "
            "one."
        )
    return line, cells[:width]
