"""Finds where a table's names and data start, among titles, comments and further rows of headings.

Messages call a record by `record_noun`: a line of text, a row of a worksheet, or a column of a transposed file.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from ..data.cells import Level, is_text, key, parse, tidy
from ..data.identifiers import ID_NAME
from ..errors import InputError, listing, plural, printable
from ..keywords import Keyword
from ..notes import Note, Remedy
from .delimited import Record
from .subheadings import count_subheadings


class Hints(NamedTuple):
    """What is known of a table before it is read. `header` and `header_rows` are the arguments of `read_table`."""

    header: bool | None = None
    header_rows: int | None = None
    names: Collection[str] = ()  # the names of columns that the table should have
    has_checkboxes: bool = False  # If so, a respondent's row may be blank but for its identifier.


class RowProfile:
    """What the table's rows of data look like, learned from its first records.

    Attributes:
        width: the most common number of cells.
        most_filled: the most cells that are not blank in any record of that width.
        repeating: for each column, True if its values repeat. Identifiers and measurements differ on every line, so a
            new value among them is no sign of a name.
        numeric: for each column, True if at least half of its cells are not text.
    """

    def __init__(self, sample: list[list[str]]) -> None:
        widths = Counter(len(cells) for cells in sample)
        self.width = max(widths, key=lambda width: (widths[width], width == len(sample[-1])))
        rows = [cells for cells in sample if len(cells) == self.width]
        columns = list(zip(*rows, strict=True))
        self.most_filled = max(map(count_filled, rows))
        self.repeating = [len(set(column)) <= max(3, len(rows) / 2) for column in columns]
        self.numeric = [2 * sum(isinstance(parse(cell, None), str) for cell in cells) <= len(rows) for cells in columns]
        self._records_with = Counter(value for cells in sample for value in set(map(_cell_key, cells)))

    def occurrences(self, value: Level) -> int:
        """How many of the sampled records have this value in some cell."""
        return self._records_with[key(value)]

    def votes(self, cells: list[str]) -> tuple[int, int]:
        """How many of a record's cells look like names, and how many look like data."""
        like_names = 0
        like_data = 0
        # Cells are matched to columns from the right, since a header may lack a cell above the row names.
        for cell, repeating, numeric in zip(reversed(cells), self.repeating[::-1], self.numeric[::-1], strict=False):
            value = parse(cell)
            if value is None or not (repeating or numeric):
                continue
            if isinstance(value, str) and self.occurrences(value) <= (1 if repeating else 2):
                like_names += 1
            else:
                like_data += 1
        return like_names, like_data

    def is_remark(self, cells: list[str]) -> bool:
        """True for a title, a comment or a footnote: a record with some text, and too few cells for a row."""
        first = next((parse(cell) for cell in cells if cell.strip()), None)
        if not isinstance(first, str):
            return False
        has_other_width = len(cells) != self.width
        if first.startswith("#") and has_other_width:
            return True
        if self.occurrences(first) > 1:
            return False
        if has_other_width and len(first.split()) > 2:  # It is a sentence that was split at its commas.
            return True
        return self.most_filled > 1 and count_filled(cells) == 1 and bool(cells[0].strip() or self.most_filled > 2)


def _cell_key(cell: str) -> Any:
    value = parse(cell)
    return None if value is None else key(value)


def count_filled(cells: list[str]) -> int:
    """How many of the cells are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def quote_cells(cells: list[str]) -> str:
    """A record's first few cells, quoted for a message."""
    return repr(listing((cell for cell in cells if cell.strip()), 6)[:80])


def find_header(
    records: list[Record], profile: RowProfile, hints: Hints, record_noun: str, notes: list[str]
) -> tuple[int, list[str] | None]:
    """The number of the line at which the data start, and the columns' names or None. No record may be blank."""
    if titles := _count_titles(records, profile, hints):
        line, cells = records[0]
        notes.append(
            f"Skipped {plural(titles, record_noun)} above the table, from {record_noun} {line}: {quote_cells(cells)}."
        )
    records = records[titles:]
    line, cells = records[0]
    if hints.header is False:
        return line, None
    if not (hints.header or _has_names(cells, hints.names) or _is_header(line, cells, profile, record_noun, notes)):
        finding = f"{record_noun.title()} {line} looks like data, so the columns are named x0, x1…"
        notes.append(Note(finding, Remedy("If not, use {}.", Keyword("header", True, "read_table"))))
        return line, None

    names = list(cells)
    if names[0] not in hints.names:
        names[0] = names[0].removeprefix("# ")  # `numpy.savetxt` writes its header as a comment.
    subheadings = _subheadings(records, profile, hints, record_noun, notes)
    for _, headings in subheadings:
        names = [name if name.strip() else heading for name, heading in zip_longest(names, headings, fillvalue="")]
    header_length = 1 + len(subheadings)
    last_header_line, _ = records[header_length - 1]
    return last_header_line + 1, _fitted_to_width(names, records[header_length:], profile.width)


def _fitted_to_width(names: list[str], body: list[Record], width: int) -> list[str]:
    """The names without spare blanks at their end, and with a blank for a first or last column that has no heading."""
    while len(names) > width and not names[-1].strip():
        names = names[:-1]
    if len(names) != width - 1:
        return names
    rows = [cells for _, cells in body if len(cells) == width]
    if not any(row[-1].strip() for row in rows):  # A delimiter ends each row.
        return [*names, ""]
    if len({row[0] for row in rows}) == len(rows):  # R's `write.table` gives the row names no heading.
        return ["", *names]
    return names


def _count_titles(records: list[Record], profile: RowProfile, hints: Hints) -> int:
    """How many of the first records are above the table."""
    count = 0
    while count + 1 < len(records) and _is_title(records[count][1], records[count + 1][1], profile, hints):
        count += 1
    return count


def _is_title(cells: list[str], next_cells: list[str], profile: RowProfile, hints: Hints) -> bool:
    if _has_names(cells, hints.names):
        return False
    filled = count_filled(cells)
    # The first of several header rows has blanks wherever a question spans columns, but it is no title.
    starts_with_id = filled > 1 and ID_NAME.fullmatch(tidy(cells[0]))
    if len(cells) == profile.width and (starts_with_id or (hints.header_rows or 0) > 1):
        return False
    if profile.is_remark(cells):
        return True
    # A line of several cells is a title only if it is short, and a header or another title follows it.
    is_short = filled < count_filled(next_cells) or len(cells) != profile.width
    is_short |= 2 * filled <= profile.width and profile.is_remark(next_cells)
    like_names, like_data = profile.votes(next_cells)
    return is_short and like_names > like_data and hints.header is not False


def _has_names(cells: list[str], names: Collection[str]) -> bool:
    return bool(names) and {printable(name) for name in names} <= {printable(tidy(cell)) for cell in cells}


def _subheadings(
    records: list[Record], profile: RowProfile, hints: Hints, record_noun: str, notes: list[str]
) -> list[Record]:
    """The rows of the header after its first, which is the first of the `records`."""
    line, names = records[0]
    below = records[1:]
    if hints.header_rows is not None:
        return below[: hints.header_rows - 1]
    subheadings = below[: count_subheadings(names, [cells for _, cells in below])]
    if subheadings:
        second, cells = subheadings[0]
        finding = (
            f"The names are from {record_noun} {line}. Passed over "
            f"{plural(len(subheadings), f'more header {record_noun}')}, from {record_noun} {second}: "
            f"{quote_cells(cells)}."
        )
        notes.append(Note(finding, Remedy("If that is data, use {}.", Keyword("header_rows", 1, "read_table"))))
    elif hints.header is None and len(below) > 2 and not _has_names(names, hints.names):
        second, cells = below[0]
        like_names, like_data = profile.votes(cells)
        if like_names > max(like_data, 1):
            raise InputError(
                f"{record_noun.title()}s {line} and {second} both look like headers. Use "
                f"{Keyword('header_rows', 2, 'read_table')} to take the names from {record_noun} {line} and pass over "
                f"{record_noun} {second}, {Keyword('header_rows', 1)} if {record_noun} {second} is data, or "
                f"{Keyword('skip', second - 1)} to take the names from it."
            )
    return subheadings


def _is_header(line: int, cells: list[str], profile: RowProfile, record_noun: str, notes: list[str]) -> bool:
    """True if the record holds names, and False if it holds data. If that is unclear, the user is asked."""
    like_names, like_data = profile.votes(cells)
    values = [value for value in map(parse, cells) if value is not None]
    are_distinct = len(set(values)) == len(values)
    is_close_vote = like_names > 0 and like_names + 2 >= like_data
    if like_names > like_data or (is_close_vote and are_distinct) or like_names == like_data == 0:
        return True
    if not like_names:
        # Numbers can be names too, as pandas's 0, 1, 2… are. They then differ, and some occur nowhere else.
        novel = _count_novel(cells, profile)
        are_counting = len(values) > 1 and values in (list(range(len(values))), list(range(1, len(values) + 1)))
        has_blank_corner = not cells[0].strip()
        number_the_columns = are_counting and (novel or len(values) > 2 or has_blank_corner)
        if are_distinct and (2 * novel > len(values) or number_the_columns):
            if not novel and not has_blank_corner:
                remedy = Remedy("If it is data, use {}.", Keyword("header", False, "read_table"))
                notes.append(Note(f"{record_noun.title()} {line} is taken as column names.", remedy))
            return True
        # Columns of male/female or smoker/nonsmoker are often named after one of their own labels.
        could_be_named_by_labels = are_distinct and len(values) > 2 and all(map(is_text, values))
        if not are_counting and not could_be_named_by_labels:
            return False
    raise InputError(
        f"Cannot tell whether {record_noun} {line} ({quote_cells(cells)}) holds column names or data. Use "
        f"{Keyword('header', True, 'read_table')} or {Keyword('header', False)}."
    )


def _count_novel(cells: Sequence[str], profile: RowProfile) -> int:
    """How many of the cells, in columns whose values repeat, have a value that no other record has."""
    pairs = zip(reversed(cells), profile.repeating[::-1], strict=False)
    values = [parse(cell) for cell, repeating in pairs if repeating]
    return sum(value is not None and profile.occurrences(value) == 1 for value in values)
