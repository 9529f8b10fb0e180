"""Records of text to columns: finding the header among titles and notes, and refusing ragged lines."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice, takewhile, zip_longest
from typing import Any, NamedTuple

import numpy as np

from ..data.cells import key, meaning, parse, tidy
from ..data.columns import Column, Sheet, name_columns
from ..data.selection import ID_NAME
from ..errors import InputError, NoRowsError, listing, plural, printable
from .subheadings import count_subheadings

Record = tuple[int, list[str]]  # the line number and the cells

_SAMPLE = 300
_BATCH = 2**14
# A spreadsheet's last row may hold its columns' sums.
_TOTALS = {
    spelled(word) + colon
    for word in ("total", "totals", "grand total", "sum", "summe", "gesamt")
    for spelled in (str.lower, str.upper, str.title, str.capitalize)
    for colon in ("", ":")
}


class Hints(NamedTuple):
    """What is known of a table before it is read. `header` and `header_rows` are `read_table`'s."""

    header: bool | None = None
    header_rows: int | None = None
    names: Collection[str] = ()  # of columns that it should have
    checkboxes: bool = False  # a row may be blank but for its identifier


class _Shape:
    """What the table's data rows look like, learned from its first records."""

    def __init__(self, sample: list[list[str]]) -> None:
        widths = Counter(len(cells) for cells in sample)
        self.width = max(widths, key=lambda width: (widths[width], width == len(sample[-1])))
        full = [cells for cells in sample if len(cells) == self.width]
        self.filled = max(map(_filled, full))
        self.seen = Counter(k for cells in sample for k in set(map(_key, cells)))
        # Identifiers and measurements differ on every line, so they cannot tell a name from a value.
        self.repeating = [len(set(column)) <= max(3, len(full) / 2) for column in zip(*full, strict=True)]
        self.numeric = [
            2 * sum(isinstance(parse(c, None), str) for c in col) <= len(col) for col in zip(*full, strict=True)
        ]

    def votes(self, cells: list[str]) -> tuple[int, int]:
        """How many cells look like names, and how many like data."""
        names = data = 0
        for cell, repeating, numeric in zip(reversed(cells), self.repeating[::-1], self.numeric[::-1], strict=False):
            value = parse(cell)
            if value is not None and (repeating or numeric):
                is_name = isinstance(value, str) and self.seen[key(value)] <= 1 + (not repeating)
                names, data = names + is_name, data + (not is_name)
        return names, data

    def is_remark(self, cells: list[str]) -> bool:
        """A title, a comment or a footnote: some text, and too few cells for a row."""
        first = next((parse(cell) for cell in cells if cell.strip()), None)
        if isinstance(first, str) and first.startswith("#") and len(cells) != self.width:
            return True
        if not isinstance(first, str) or self.seen[key(first)] > 1:
            return False
        if len(cells) != self.width and len(first.split()) > 2:  # a sentence, split at its commas
            return True
        return self.filled > 1 and _filled(cells) == 1 and bool(cells[0].strip() or self.filled > 2)


def _key(cell: str) -> Any:
    return None if (value := parse(cell)) is None else key(value)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def from_records(records: Iterator[Record], hints: Hints, delimiter: str | None, unit: str) -> Sheet:
    """The table in these records. `unit` is what messages call one."""
    sample, found = [], 0
    for record in records:
        sample.append(record)
        if (found := found + bool(_filled(record[1]))) == _SAMPLE:
            break
    if sample and sample[0][1][:1] == ["#"] and len(sample[0][1]) == len(sample[-1][1]) + 1 and delimiter == " ":
        sample[0] = (sample[0][0], sample[0][1][1:])  # numpy.savetxt's header
    filled = [record for record in sample if _filled(record[1])]
    if not filled:
        raise NoRowsError("The file is empty: it has no rows. Give one row per observation.")
    shape, notes = _Shape([cells for _, cells in filled]), list[str]()
    start, names = _find_header(filled, shape, hints, unit, notes)
    body = (record for record in chain(sample, records) if record[0] >= start)
    return from_body(body, Layout(shape, names, delimiter, unit, hints.checkboxes), notes)


class Layout(NamedTuple):
    shape: _Shape
    names: list[str] | None
    delimiter: str | None
    unit: str
    checkboxes: bool
    kept: list[int] | None = None  # the places of the columns that are not blank and unnamed


def from_body(records: Iterator[Record], layout: Layout, notes: list[str]) -> Sheet:
    names, unit = layout.names, layout.unit
    columns, lines = _read_body(records, layout, notes)
    named = name_columns(columns, names)
    kept = layout.kept or [i for i, column in enumerate(named) if column.named or column.values]
    # Without names, the columns are numbered from the first that holds anything.
    named = tuple(named[i] for i in kept) if names else name_columns([columns[i] for i in kept], None)
    return Sheet(named, lambda i: f"{unit} {lines[i]}", tuple(notes), layout=layout._replace(kept=kept))


def _count_titles(filled: list[Record], shape: _Shape, hints: Hints) -> int:
    """How many of the lines are above the table."""
    top = 0
    while top + 1 < len(filled) and not _has_names(filled[top][1], hints.names):
        cells, following = filled[top][1], filled[top + 1][1]
        # The first of several header rows has blanks wherever a question spans columns.
        if len(cells) == shape.width and _filled(cells) > 1 and ID_NAME.fullmatch(tidy(cells[0])):
            break
        if len(cells) == shape.width and (hints.header_rows or 0) > 1:
            break
        like_names, like_data = shape.votes(following)
        # A line of several cells is a title only when it is short and a header or another title follows it.
        short = _filled(cells) < _filled(following) or len(cells) != shape.width
        short |= 2 * _filled(cells) <= shape.width and shape.is_remark(following)
        if not (shape.is_remark(cells) or (short and like_names > like_data and hints.header is not False)):
            break
        top += 1
    return top


def _has_names(cells: list[str], names: Collection[str]) -> bool:
    return bool(names) and {printable(name) for name in names} <= {printable(tidy(cell)) for cell in cells}


def _subheadings(table: list[Record], shape: _Shape, hints: Hints, unit: str, notes: list[str]) -> list[Record]:
    """The header's rows after its first, with which `table` starts."""
    (line, names), below = table[0], table[1:]
    if hints.header_rows is not None:
        return below[: hints.header_rows - 1]
    found = below[: count_subheadings(names, [cells for _, cells in below])]
    if found:
        notes.append(
            f"The names are from {unit} {line}. Passed over {plural(len(found), f'more header {unit}')}, from {unit} "
            f"{found[0][0]}: {_quote(found[0][1])}. If that is data, use --header-rows 1 (read_table's header_rows=)."
        )
    elif hints.header is None and len(below) > 2 and not _has_names(names, hints.names):
        second, cells = below[0]
        like_names, like_data = shape.votes(cells)
        if like_names > max(like_data, 1):
            raise InputError(
                f"{unit.title()}s {line} and {second} both look like headers. Use --header-rows 2 to take the names "
                f"from {unit} {line} and pass over {unit} {second}, --header-rows 1 if {unit} {second} is data, or "
                f"--skip {second - 1} to take the names from it (read_table's header_rows= and skip=)."
            )
    return found


def _find_header(
    filled: list[Record], shape: _Shape, hints: Hints, unit: str, notes: list[str]
) -> tuple[int, list[str] | None]:
    """The line at which the data start, and the names if there are any."""
    top = _count_titles(filled, shape, hints)
    if top:
        notes.append(
            f"Skipped {plural(top, unit)} above the table, from {unit} {filled[0][0]}: {_quote(filled[0][1])}."
        )
    line, cells = filled[top]
    if hints.header is False:
        return line, None
    if not (hints.header or _has_names(cells, hints.names) or _is_header(line, cells, shape, unit, notes)):
        notes.append(f"{unit.title()} {line} looks like data, so the columns are named x0, x1… If not, use --header.")
        return line, None
    names = list(cells)
    if names[0] not in hints.names:
        names[0] = names[0].removeprefix("# ")  # numpy.savetxt marks its header
    more = _subheadings(filled[top:], shape, hints, unit, notes)
    for _, subheading in more:
        names = [name if name.strip() else own for name, own in zip_longest(names, subheading, fillvalue="")]
    while len(names) > shape.width and not names[-1].strip():
        names.pop()
    if len(names) == shape.width - 1:
        rows = [cells for _, cells in filled[top + 1 + len(more) :] if len(cells) == shape.width]
        if not any(row[-1].strip() for row in rows):  # a delimiter ends each row
            names.append("")
        elif len({row[0] for row in rows}) == len(rows):  # R's write.table gives row names no heading
            names.insert(0, "")
    return filled[top + len(more)][0] + 1, names


def _is_header(line: int, cells: list[str], shape: _Shape, unit: str, notes: list[str]) -> bool:
    names, data = shape.votes(cells)
    values = [value for cell in cells if (value := parse(cell)) is not None]
    distinct = len(set(values)) == len(values)
    if names > data or (names and distinct and names + 2 >= data) or not (names or data):
        return True
    if not names:
        # Numbers can be names too, as pandas's 0, 1, 2… are: then they differ, and some occur nowhere else.
        new = [
            value
            for cell, repeating in zip(reversed(cells), shape.repeating[::-1], strict=False)
            if repeating and (value := parse(cell)) is not None and shape.seen[key(value)] == 1
        ]
        counting = len(values) > 1 and values in (list(range(len(values))), list(range(1, len(values) + 1)))
        if distinct and (2 * len(new) > len(values) or (counting and (new or len(values) > 2 or not cells[0].strip()))):
            if not new and cells[0].strip():
                notes.append(f"{unit.title()} {line} is taken as column names. If it is data, use --no-header.")
            return True
        # Columns of male/female or smoker/nonsmoker are often named after one of their own labels.
        words = distinct and all(isinstance(value, str) and meaning(value) is None for value in values)
        if not counting and not (words and len(values) > 2):
            return False
    raise InputError(
        f"Cannot tell whether {unit} {line} ({_quote(cells)}) holds column names or data. Use --header or --no-header "
        "(read_table's header=)."
    )


def _quote(cells: list[str]) -> str:
    return repr(listing((cell for cell in cells if cell.strip()), 6)[:80])


def _read_body(records: Iterator[Record], layout: Layout, notes: list[str]) -> tuple[list[Column], np.ndarray]:
    """Code the cells a batch of rows at a time, so that only the distinct texts are kept."""
    width, delimiter = len(layout.names or ()) or layout.shape.width, layout.delimiter
    positions: list[dict[str, int]] = [{} for _ in range(width)]
    codes: list[list[np.ndarray]] = [[np.zeros(0, np.int8)] for _ in range(width)]
    lines: list[int] = []
    rows = _rows(records, layout, width, notes)
    while batch := list(islice(rows, _BATCH)):
        lines.extend(line for line, _ in batch)
        for position, parts, cells in zip(positions, codes, zip(*(row for _, row in batch), strict=True), strict=True):
            for cell in dict.fromkeys(cells):
                position.setdefault(cell, len(position))
            parts.append(np.fromiter(map(position.__getitem__, cells), np.min_scalar_type(-len(position)), len(cells)))
    columns = [Column.of("", p, np.concatenate(parts), delimiter) for p, parts in zip(positions, codes, strict=True)]
    return columns, np.array(lines)


def _rows(records: Iterator[Record], layout: Layout, width: int, notes: list[str]) -> Iterator[Record]:
    """The records that are rows. Blank lines, comments and a closing footnote are left out."""
    shape, unit = layout.shape, layout.unit
    pending: list[Record] = []  # rows of nothing, a remark or totals: data if the table goes on, and a footer if not
    comments = []
    totals = {word for word in _TOTALS if shape.seen[_key(word)] <= 1}
    for line, cells in records:
        if cells and cells[0] in totals and width > 1:
            totals.remove(cells[0])  # if it recurs, it is a label
            pending.append((line, cells))
        elif len(cells) == width and width > 1 and cells[-1] and cells[1 if width > 2 else 0] and not pending:
            yield line, cells  # most rows, without a look at each cell
        elif not _filled(cells):
            pending += [(line, [""] * width)] if len(cells) >= width else []
        elif cells[0].startswith("#") and shape.is_remark(cells):
            comments.append(line)
        elif shape.is_remark(cells):
            pending.append((line, cells))
        else:
            for held in [*pending, (line, cells)]:
                yield _fitted(held, width, unit)
            pending = []
    if layout.checkboxes:  # the last respondents are no footer
        last = list(takewhile(lambda held: _ticks_nothing(held[1], width), pending))
        yield from last
        pending = pending[len(last) :]
    if skipped := sorted(comments + [line for line, cells in pending if _filled(cells)]):
        notes.append(f"Skipped {plural(len(skipped), unit)} of comments, totals or footnotes: {listing(skipped)}.")


def _ticks_nothing(cells: list[str], width: int) -> bool:
    """Whether the line could be a row that is blank but for an identifier, which is one word."""
    return len(cells) == width and len(" ".join(cells).split()) <= 1 and cells[0] not in _TOTALS


def _fitted(record: Record, width: int, unit: str) -> Record:
    line, cells = record
    if len(cells) < width or _filled(cells[width:]):
        raise InputError(
            f"The table is ragged: {unit} {line} has {plural(len(cells), 'cell')} ({_quote(cells)}) where {width} are "
            "expected. Mend it, leave a missing cell blank between delimiters, and quote text that holds one."
        )
    return line, cells[:width]
