"""A table as it was read: named columns, each of which holds its distinct values and a code for every row."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import InputError, NoRowsError, listing, printable, unknown
from ..keywords import Keyword
from .cells import Level, decimal_mark, key, parse, text_of, tidy
from .labels import means_no_answer

_FEW_VALUES = 4  # Up to this many, a pass over the rows for each value is faster than `np.bincount`.


@dataclass(frozen=True)
class Column:
    """One column of a sheet.

    SPSS and Stata files store numbers, and may attach a value label to each. If every number in the column has a label
    of its own, the labels are the `values`, and `stored` has the numbers. Otherwise the numbers are the `values`, and
    `labels` has what labels there are. The user may name a value in either way.

    Attributes:
        values: the distinct values.
        codes: each row's index into `values`, or −1 for a missing cell.
        declared: True if the source fixed the order of the values.
        named: True if the source gave the name.
        written: for a column of text, its distinct cells and their codes before equal values (01 and 1) were merged.
        stored: the number behind each value label.
        labels: the value label of each number.
        labelled_missing: for each number that is missing only because its label is N/A or the like, its rows.
    """

    name: str
    values: tuple[Level, ...]
    codes: np.ndarray
    declared: bool = False
    named: bool = True
    written: tuple[list[Any], np.ndarray] | None = None
    stored: Mapping[Level, Level] | None = None
    labels: Mapping[Level, Level] | None = None
    labelled_missing: Mapping[Level, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, cells: Iterable[Any], codes: np.ndarray, delimiter: str | None = None) -> "Column":
        """The column whose rows are `cells[codes]`. The distinct raw cells are parsed, and equal values are merged."""
        cells = list(cells)
        decimal = decimal_mark(cells, delimiter)
        written = (cells, codes) if any(isinstance(cell, str | bytes) for cell in cells) else None
        return cls(name, (), codes, written=written).with_values([parse(cell, decimal) for cell in cells])

    def label(self, value: Level) -> Level:
        """The file's value label for one of `values`, or the value itself if it has none."""
        return (self.labels or {}).get(value, value)

    def code(self, value: Level) -> Level:
        """What the file stores for one of `values`: the number behind a value label, or else the value itself."""
        return (self.stored or {}).get(value, value)

    def as_written(self) -> tuple[list[str], np.ndarray]:
        """The distinct labels as text, and each row's index among them or −1. Here 01 differs from 1."""
        if self.written is None:
            return list(map(str, self.values)), self.codes
        cells, codes = self.written
        index_of_text: dict[str, int] = {}
        index_of_cell = np.full(len(cells) + 1, -1)
        for code in np.unique(codes[self.codes >= 0]).tolist():
            cell = cells[code]
            text = text_of(cell if isinstance(cell, str | bytes) else parse(cell))
            index_of_cell[code] = index_of_text.setdefault(text, len(index_of_text))
        return list(index_of_text), index_of_cell[codes]

    def with_values(self, values: Sequence[Level | None]) -> "Column":
        """The column with a new value for each code. Equal values are merged, and None makes a cell missing."""
        keys = [None if value is None else key(value) for value in values]
        distinct: dict[Any, Level] = {}
        for value_key, value in zip(keys, values, strict=True):
            if value is not None:
                distinct.setdefault(value_key, value)
        if len(distinct) == len(values):
            return replace(self, values=tuple(distinct.values()))
        new_code = {value_key: code for code, value_key in enumerate(distinct)}
        codes = self.look_up([new_code.get(value_key, -1) for value_key in keys])
        return replace(self, values=tuple(distinct.values()), codes=codes)

    def look_up(self, integers: Sequence[int]) -> np.ndarray:
        """For each row, the entry of `integers` at its code, or −1 if its cell is missing. The dtype is narrow."""
        dtype = np.min_scalar_type(-max([0, *integers]) - 1)
        if list(integers) == list(range(len(integers))):
            return self.codes.astype(dtype, copy=False)
        return np.array([*integers, -1], dtype).take(self.codes)

    def without(self, missing: Iterable[Any]) -> "Column":
        """The column with these values read as missing. Each may be named by its number or by its value label."""
        keys = {key(value) for value in map(parse, missing) if value is not None}
        keys |= {key(label) for label, number in (self.stored or {}).items() if key(number) in keys}
        labels = self.labels or {}
        keys |= {key(number) for number, label in labels.items() if isinstance(label, str) and key(label) in keys}
        if not keys:
            return self
        labels = {number: label for number, label in labels.items() if key(number) not in keys}
        column = self.with_values([None if key(value) in keys else value for value in self.values])
        return replace(column, labels=labels or None).labelled()

    def labelled(self) -> "Column":
        """The column with value labels in place of its numbers, if each number has a label of its own.

        A scale that labels only its ends keeps its numbers.
        """
        if not self.labels or not set(self.values) <= set(self.labels):
            return self
        uses = Counter(map(key, self.labels.values()))
        # Codebooks often label several numbers "Missing". Those that no row has need not be told apart.
        labels = {
            number: label
            for number, label in self.labels.items()
            if number in self.values or uses[key(label)] == 1 or not means_no_answer(label, [])
        }
        if len(set(map(key, labels.values()))) < len(labels):
            return self
        numbers = list(labels)
        return replace(
            self,
            values=tuple(labels.values()),
            codes=self.look_up([numbers.index(value) for value in self.values]),
            declared=not any(isinstance(number, str) for number in numbers),  # Codes in letters fix no order.
            written=None,
            stored={label: number for number, label in labels.items() if isinstance(label, str)},
            labels=None,
        )

    def with_codes_restored(self, restored: Sequence[Level]) -> "Column":
        """The column with these numbers of `labelled_missing` as values again."""
        if not restored:
            return self
        codes = self.codes.astype(np.int32)
        for code, number in enumerate(restored, len(self.values)):
            codes[self.labelled_missing[number]] = code
        return replace(self, values=(*self.values, *restored), codes=codes, labelled_missing={})

    def tally(self, rows: Any = slice(None)) -> np.ndarray:
        """How many of these rows have each value."""
        if isinstance(rows, slice) and rows == slice(None):
            return self._whole_tally
        return self._tally(self.codes[rows])

    @cached_property
    def _whole_tally(self) -> np.ndarray:
        return self._tally(self.codes)

    def _tally(self, codes: np.ndarray) -> np.ndarray:
        if len(self.values) <= _FEW_VALUES:
            return np.array([np.count_nonzero(codes == code) for code in range(len(self.values))], int)
        return np.bincount(codes[codes >= 0], minlength=len(self.values))

    def first_row(self, code: Any) -> int:
        """The number of the first row that has this code."""
        return int(np.argmax(self.codes == code))


@dataclass(frozen=True)
class Sheet:
    """A table as it was read, before any column is chosen or coded. `fit` takes it in place of a file.

    Attributes:
        place: gives the words by which a message names a row, such as "line 7", from the row's number.
        notes: what was decided for the user while the table was read.
        index: a DataFrame's row labels.
        layout: how a text file's lines were read, so that more of its lines can be read in the same way.
    """

    columns: tuple[Column, ...]
    place: Callable[[int], str]
    notes: tuple[str, ...] = ()
    index: Any = None
    layout: Any = None

    def __post_init__(self) -> None:
        if not self.columns or not len(self):
            raise NoRowsError("The table has no rows. Give one row per observation and one column per variable.")

    def __len__(self) -> int:
        return len(self.columns[0].codes)

    def __repr__(self) -> str:
        return f"<table of {len(self):,} rows: {listing(self.names)}>"

    @property
    def names(self) -> list[str]:
        """The names of the columns, in order."""
        return [column.name for column in self.columns]

    def filled_rows(self) -> np.ndarray:
        """True for each row that has a value in some column. The other rows are spacers."""
        return np.any([column.codes >= 0 for column in self.columns], axis=0)

    def column(self, name: Any) -> Column:
        """The one column with this name. Letter case matters only if it must. An unnamed column goes by its number."""
        matches = self.called(name)
        if len(matches) > 1:
            self.check_distinct(matches)
        return matches[0]

    def called(self, name: Any) -> list[Column]:
        """All the columns that share this name, which is matched as `column` matches it."""
        text = tidy(str(name))
        matches = [column for column in self.columns if column.name == text]
        if not matches:
            matches = [column for i, column in enumerate(self.columns) if not column.named and text == str(i)]
        if not matches:
            folded = printable(text).casefold()
            matches = [column for column in self.columns if printable(column.name).casefold() == folded]
        if len({column.name for column in matches}) != 1:
            raise unknown("column", name, self.names)
        return matches

    def check_distinct(self, used: Sequence[Column]) -> None:
        """Refuse a name that several columns have, if one of those columns is used."""
        uses = Counter(self.names)
        for column in used:
            if uses[column.name] > 1:
                places = listing(number for number, name in enumerate(self.names, 1) if name == column.name)
                raise InputError(
                    f"Duplicate column name {column.name!r}, at columns {places}. Give each its own name, or leave "
                    f"them out with {Keyword('ignore')}."
                )


def with_ranges(items: Iterable[Any], names: list[str]) -> list[Any]:
    """Column names, with each FIRST..LAST replaced by those two columns and all that lie between them."""
    chosen: list[Any] = []
    for item in items:
        first, _, last = str(item).partition("..")
        is_range = item not in names and first in names and last in names[names.index(first) :]
        chosen += names[names.index(first) : names.index(last) + 1] if is_range else [item]
    return chosen


def pooled(columns: Sequence[Column]) -> Column:
    """The cells of several columns as one column, row after row. It keeps an order only if they all declare it."""
    values: list[Level] = []
    codes = []
    for column in columns:
        codes.append(np.where(column.codes < 0, -1, column.codes + np.int64(len(values))))
        values += column.values
    declared = all(column.declared and column.values == columns[0].values for column in columns)
    return Column(columns[0].name, (), np.stack(codes, axis=1).ravel(), declared).with_values(values)


def name_columns(columns: Sequence[Column], names: Sequence[Any] | None) -> tuple[Column, ...]:
    """The columns with these names. One that has no name is called x0, x1… by its position."""
    if names is None:
        names = [None] * len(columns)
    texts = ["" if name is None else tidy(str(name)) for name in names]
    taken = set(texts)
    result = []
    for position, (column, text) in enumerate(zip(columns, texts, strict=True)):
        default = f"x{position}_" if f"x{position}" in taken else f"x{position}"
        result.append(replace(column, name=text or default, named=bool(text)))
    return tuple(result)
