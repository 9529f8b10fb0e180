"""A table as named columns of distinct values, from arrays, DataFrames and mappings."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import InputError, NoRowsError, listing, printable, unknown
from .cells import Level, decimal_mark, key, parse, text_of, tidy
from .labels import means_no_answer
from .transposing import transposed


@dataclass(frozen=True)
class Column:
    """`codes` index `values`, the distinct cells, and are −1 for a missing cell.

    `declared` says that the source fixed the order of the values, and `named` that it gave the name. For a
    column of text, `written` has the distinct cells and their codes from before those that mean the same were merged.
    Where the values are a file's value labels, `stored` has the number behind each, by which it may be named too.
    `labels` has those of a column that keeps its numbers, since some have none. `labelled_missing` has the rows of each
    code that is missing only because its label is N/A or the like.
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
        """From distinct raw cells, merging those that mean the same."""
        cells = list(cells)
        decimal = decimal_mark(cells, delimiter)
        written = (cells, codes) if any(isinstance(cell, str | bytes) for cell in cells) else None
        return cls(name, (), codes, written=written)._with([parse(cell, decimal) for cell in cells])

    def label(self, value: Level) -> Level:
        """The file's value label for one of `values`, or the value itself if it has none."""
        return (self.labels or {}).get(value, value)

    def code(self, value: Level) -> Level:
        """What the file stores for one of `values`: the code behind a value label, or else the value itself."""
        return (self.stored or {}).get(value, value)

    def as_written(self) -> tuple[list[str], np.ndarray]:
        """The distinct labels as text, and each row's place among them or −1. Here 01 is not 1, nor 1.10 1.1."""
        if self.written is None:
            return list(map(str, self.values)), self.codes
        cells, codes = self.written
        places: dict[str, int] = {}
        numbers = np.full(len(cells) + 1, -1)
        for code in np.unique(codes[self.codes >= 0]).tolist():
            cell = cells[code]
            text = text_of(cell if isinstance(cell, str | bytes) else parse(cell))
            numbers[code] = places.setdefault(text, len(places))
        return list(places), numbers[codes]

    def _with(self, values: Sequence[Level | None]) -> "Column":
        keys = [None if value is None else key(value) for value in values]
        first: dict[Any, Level] = {}
        for k, value in zip(keys, values, strict=True):
            if value is not None:
                first.setdefault(k, value)
        if len(first) == len(values):
            return replace(self, values=tuple(first.values()))
        position = {k: i for i, k in enumerate(first)}
        return replace(self, values=tuple(first.values()), codes=self.look_up([position.get(k, -1) for k in keys]))

    def look_up(self, integers: Sequence[int]) -> np.ndarray:
        """One integer per value, spread over the rows, and −1 where the cell is missing."""
        dtype = np.min_scalar_type(-max([0, *integers]) - 1)
        if list(integers) == list(range(len(integers))):
            return self.codes.astype(dtype, copy=False)
        return np.array([*integers, -1], dtype).take(self.codes)

    def without(self, missing: Iterable[Any]) -> "Column":
        """With these values read as missing."""
        keys = {key(value) for cell in missing if (value := parse(cell)) is not None}
        keys |= {key(label) for label, number in (self.stored or {}).items() if key(number) in keys}
        keys |= {key(code) for code, text in (self.labels or {}).items() if isinstance(text, str) and key(text) in keys}
        if not keys:
            return self
        labels = {code: text for code, text in (self.labels or {}).items() if key(code) not in keys}
        kept = self._with([None if key(value) in keys else value for value in self.values])
        return replace(kept, labels=labels or None).labelled()

    def labelled(self) -> "Column":
        """With `labels` in place of its numbers, if each has its own. A scale that labels only its ends keeps them."""
        if not self.labels or not set(self.values) <= set(self.labels):
            return self
        uses = Counter(map(key, self.labels.values()))
        # Codebooks often label several codes "Missing". Those that no row has need not be told apart.
        numbers = [
            number
            for number, text in self.labels.items()
            if number in self.values or uses[key(text)] == 1 or not means_no_answer(text, [])
        ]
        texts = tuple(self.labels[number] for number in numbers)
        if len(set(map(key, texts))) < len(texts):
            return self
        codes = self.look_up([numbers.index(value) for value in self.values])
        stored: dict[Level, Level] = {t: number for t, number in zip(texts, numbers, strict=True) if isinstance(t, str)}
        is_in_order = not any(isinstance(number, str) for number in numbers)  # Codes in letters fix no order.
        return replace(self, values=texts, codes=codes, declared=is_in_order, written=None, stored=stored, labels=None)

    def with_codes_restored(self, restored: Sequence[Level]) -> "Column":
        """With these codes of `labelled_missing` as values again."""
        if not restored:
            return self
        codes = self.codes.astype(np.int32)
        for position, code in enumerate(restored, len(self.values)):
            codes[self.labelled_missing[code]] = position
        return replace(self, values=(*self.values, *restored), codes=codes, labelled_missing={})

    def tally(self, rows: Any = slice(None)) -> np.ndarray:
        """How many of these rows have each value."""
        return self._whole_tally if isinstance(rows, slice) and rows == slice(None) else self._tally(self.codes[rows])

    @cached_property
    def _whole_tally(self) -> np.ndarray:
        return self._tally(self.codes)

    def _tally(self, codes: np.ndarray) -> np.ndarray:
        if len(self.values) <= 4:
            return np.array([np.count_nonzero(codes == i) for i in range(len(self.values))], int)
        return np.bincount(codes[codes >= 0], minlength=len(self.values))


@dataclass(frozen=True)
class Sheet:
    """A table as it was read, before any column is chosen or coded. `fit` takes it in place of a file."""

    columns: tuple[Column, ...]
    place: Callable[[int], str]  # where a row is, for messages: "line 7"
    notes: tuple[str, ...] = ()
    index: Any = None  # a DataFrame's row labels
    layout: Any = None  # how a text file's lines were read, so that more of them can be

    def __post_init__(self) -> None:
        if not self.columns or not len(self):
            raise NoRowsError("The table has no rows. Give one row per observation and one column per variable.")

    def __len__(self) -> int:
        return len(self.columns[0].codes)

    def __repr__(self) -> str:
        return f"<table of {len(self):,} rows: {listing(self.names)}>"

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def column(self, name: Any) -> Column:
        """By name, in any letter case if that is clear; or in a table without names, by position."""
        found = self.called(name)
        if len(found) > 1:
            self.check_distinct(found)
        return found[0]

    def called(self, name: Any) -> list[Column]:
        """Like `column`, but all the columns that share the name."""
        text = tidy(str(name))
        found = [column for column in self.columns if column.name == text]
        found = found or [column for i, column in enumerate(self.columns) if not column.named and text == str(i)]
        found = found or [c for c in self.columns if printable(c.name).casefold() == printable(text).casefold()]
        if len({column.name for column in found}) != 1:
            raise unknown("column", name, self.names)
        return found

    def check_distinct(self, used: Sequence[Column]) -> None:
        """Refuse a name that several columns have, if one of those is used."""
        uses = Counter(self.names)
        for name in (column.name for column in used if uses[column.name] > 1):
            places = listing(i + 1 for i, other in enumerate(self.names) if other == name)
            raise InputError(
                f"Duplicate column name {name!r}, at columns {places}. Give each its own name, or leave them out with "
                "--ignore (ignore=)."
            )


def with_ranges(items: Iterable[Any], names: list[str]) -> list[Any]:
    """Column names, with each FIRST..LAST replaced by those columns and all between."""
    chosen: list[Any] = []
    for item in items:
        first, _, last = str(item).partition("..")
        is_range = item not in names and first in names and last in names[names.index(first) :]
        chosen += names[names.index(first) : names.index(last) + 1] if is_range else [item]
    return chosen


def pooled(columns: Sequence[Column]) -> Column:
    """The cells of several columns as one, row after row. A declared order holds if they all declare the same."""
    starts = np.cumsum([0, *(len(column.values) for column in columns)])
    codes = np.stack([np.where(c.codes < 0, -1, c.codes + start) for c, start in zip(columns, starts, strict=False)], 1)
    declared = all(column.declared and column.values == columns[0].values for column in columns)
    return Column(columns[0].name, (), codes.ravel(), declared)._with([v for column in columns for v in column.values])


def name_columns(columns: Sequence[Column], names: Sequence[Any] | None) -> tuple[Column, ...]:
    """Give columns their names. One that has none is called x0, x1… by position."""
    texts = [""] * len(columns) if names is None else ["" if name is None else tidy(str(name)) for name in names]
    taken = set(texts)
    spare = [f"x{i}" + ("_" if f"x{i}" in taken else "") for i in range(len(texts))] if "" in taken else texts
    return tuple(replace(c, name=text or x, named=bool(text)) for c, text, x in zip(columns, texts, spare, strict=True))


def column_of(cells: Any) -> Column:
    """One column, from a list, an array or a pandas Series."""
    if hasattr(cells, "factorize"):
        if hasattr(cells, "cat"):
            categories = list(cells.cat.categories)
            # pandas sorts the categories unless it is told otherwise, and that order declares nothing.
            declared = bool(cells.cat.ordered) or not cells.cat.categories.is_monotonic_increasing
            return replace(Column.of("", categories, cells.cat.codes.to_numpy()), declared=declared)
        if not isinstance(cells.dtype, np.dtype) or cells.dtype.kind not in "biuf":
            cells = cells.astype(object).where(cells.notna(), None)
    array = np.asanyarray(cells, object if isinstance(cells, list | tuple) else None)
    if np.ma.is_masked(array):
        array = np.where(np.ma.getmaskarray(array), np.array(None), array.data)
    if array.ndim != 1:
        raise InputError(f"A column must hold one value per row, but one has shape {array.shape}.")
    if array.dtype.kind in "biuf" and array.size:
        # Sorting is slow, and most columns hold two numbers.
        low, high = array.min(), array.max()
        if low < high and np.all((top := array == high) | (array == low)):
            return Column.of("", [low, high], top.view(np.int8))
        return Column.of("", *np.unique(array, return_inverse=True))
    listed = array.tolist()
    try:
        position = {cell: i for i, cell in enumerate(dict.fromkeys(listed))}
    except TypeError:
        raise InputError("A cell holds a list or the like. Each cell must be one number or label.") from None
    return Column.of("", position, np.fromiter(map(position.__getitem__, listed), np.int32, len(listed)))


def from_memory(data: Any) -> Sheet:
    """From a DataFrame, a mapping of columns, or anything that NumPy reads as rows."""
    pandas = sys.modules.get("pandas")
    names: list[Any] | None
    indexes = []
    if pandas and isinstance(data, pandas.Series):
        data = data.to_frame()
    if pandas and isinstance(data, pandas.DataFrame):
        names = None if data.columns.equals(pandas.RangeIndex(data.shape[1])) else list(data.columns)
        columns = name_columns([column_of(series) for _, series in data.items()], names)
        return Sheet(columns, lambda i: f"row {data.index[i]}", index=data.index)
    if isinstance(data, Mapping):
        names, cells = list(data), list(data.values())
        indexes = [column.index for column in cells if hasattr(column, "iloc")]
        if not all(indexes[0].equals(index) for index in indexes):
            raise InputError(
                "The columns are Series with different row labels. Make them one DataFrame, to align them."
            )
    elif names := list(getattr(data, "columns", None) or getattr(getattr(data, "dtype", None), "names", None) or ()):
        cells = [data[name] for name in names]
    else:
        names, cells = None, list(_columns_of(data))
    read = [column_of(column) for column in cells]
    if len({len(column.codes) for column in read}) > 1:
        raise InputError(f"The columns differ in length: {listing(len(column.codes) for column in read)}.")
    return Sheet(name_columns(read, names), "row {}".format, index=indexes[0] if indexes else None)


def _columns_of(data: Any) -> np.ndarray:
    if hasattr(data, "toarray"):
        data = data.toarray()
    if isinstance(data, np.matrix):  # as `todense` gives; its rows would keep two axes
        data = np.asarray(data)
    if isinstance(data, list | tuple) and data and all(isinstance(row, list | tuple | np.ndarray) for row in data):
        for i, row in enumerate(data):
            if len(row) != len(data[0]):
                raise InputError(f"The table is ragged: row {i} has {len(row)} cells, but row 0 has {len(data[0])}.")
    array = np.asanyarray(data, object if isinstance(data, list | tuple) else None)
    if array.ndim not in (1, 2):
        advice = " Make each image or the like one row: x.reshape(len(x), -1)." if array.ndim > 2 else ""
        raise InputError(
            "A table must be a file, a DataFrame or an array of rows by columns, but this is a "
            f"{type(data).__name__} of shape {array.shape}.{advice}"
        )
    return transposed(array[:, None] if array.ndim == 1 else array)
