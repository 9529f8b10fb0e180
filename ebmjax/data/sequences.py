"""Sequences of labels, of any lengths, as a table of states with one coding for all its columns."""

import os
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from io import IOBase
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, listing, plural, warn
from .cells import key
from .coding import Coding, declared_levels
from .columns import Column, Sheet, column_of, pooled
from .doubts import doubts_about_codes
from .files import check_padded_size, read_table
from .gaps import answered
from .roles import as_list, column_names, read_amounts
from .selection import is_named_as_identifier, without_identifiers
from .table import Table

MOST_SYMBOLS = 1024


class Cells(NamedTuple):
    """All cells as one column, sequence after sequence. `sheet` has a row per sequence."""

    column: Column
    lengths: np.ndarray
    sheet: Sheet
    notes: list[str]
    left_out: dict[str, list[str]]  # the columns, as `Fitted` takes them
    apart: tuple[str, ...]  # columns whose labels no other has

    def states(self, coding: Coding) -> np.ndarray:
        """[N, longest], with −1 for a missing cell and after a sequence's end."""
        ends = np.cumsum(self.lengths)

        def place(cell: int) -> str:
            row = int(np.searchsorted(ends, cell, "right"))
            return f"{self.sheet.place(row)}, step {cell - ends[row] + self.lengths[row] + 1}"

        flat = coding._states(Sheet((self.column,), place), [self.column])[:, 0]
        x = np.full((len(ends), self.lengths.max()), -1, flat.dtype)
        x[np.arange(x.shape[1]) < self.lengths[:, None]] = flat
        return x


class Fitted(NamedTuple):
    """What a fit knows of new sequences."""

    symbols: Collection[Any]
    left_out: Collection[str] = ()  # the columns of its table that were no steps
    identifiers: Collection[str] = ()  # those of them that had no name, and no symbol among their labels

    def ignored(self, sheet: Sheet) -> list[str]:
        """The columns to leave out again. Symbols where the identifiers stood are a step."""
        known = set(map(key, self.symbols))
        steps = {c.name for c in sheet.columns if c.name in self.identifiers and known & set(map(key, c.values))}
        return [name for name in sheet.names if name in self.left_out and name not in steps]


def read_cells(
    data: Any, columns: Any = None, ignore: Any = None, na: Any = None, fitted: Fitted | None = None
) -> Cells:
    """From a table with a sequence per row, a list of sequences, or one sequence, which may be a single column."""
    if hasattr(data, "iloc") and data.ndim == 1:
        data = data.tolist()
    if isinstance(data, list | tuple) or (hasattr(data, "ndim") and not hasattr(data, "columns")):
        if columns is not None or as_list(ignore):
            raise InputError("These sequences have no column names. Give counts and weights as numbers.")
        cells = _from_lists(data if isinstance(data, list | tuple) else np.atleast_1d(np.asanyarray(data)))
    else:
        sheet = read_table(data, ragged=isinstance(data, str | os.PathLike | IOBase))
        cells = _from_sheet(sheet, columns, fitted.ignored(sheet) if fitted else as_list(ignore), fitted)
    column = replace(cells.column.without(as_list(na)), name="symbol")
    if not column.values:
        raise InputError("The sequences are empty: every cell is missing.")
    if cells.lengths.max() == 1:  # a column of steps
        cells = cells._replace(lengths=np.array([len(column.codes)]), sheet=_numbered(1))
    if len(cells.lengths) == 1:
        cells.notes.append(f"Read the data as one sequence of {plural(cells.lengths[0], 'step')}.")
    return cells._replace(column=column)


def _numbered(count: int) -> Sheet:
    return Sheet((Column("sequence", (), np.zeros(count, np.int8)),), "sequence {}".format)


def _from_lists(data: Any) -> Cells:
    rows = list(data) if any(np.ndim(item) for item in data[:1000]) else [data]
    if not all(np.ndim(row) == 1 for row in rows):
        raise InputError("Each sequence must be a list of labels, with None for a missing one.")
    rows = [np.asanyarray(row) if hasattr(row, "dtype") and not hasattr(row, "iloc") else row for row in rows]
    lengths = np.array([len(row) for row in rows])
    check_padded_size(len(rows), int(lengths.max()))
    arrays = all(isinstance(row, np.ndarray) for row in rows)
    column = column_of(np.ma.concatenate(rows) if arrays else [cell for row in rows for cell in row])
    return Cells(column, lengths, _numbered(len(rows)), [], {}, ())


def _uses(columns: list[Column]) -> Counter[Any]:
    """How many of the columns have each label, by its key."""
    return Counter(key(value) for column in columns for value in column.values)


def _identifiers(chosen: list[Column], sheet: Sheet, notes: list[str], fitted: Fitted | None) -> dict[str, Column]:
    """A step's labels may differ in every row too, but most of them are symbols, which other steps have."""
    named = any(column.named for column in sheet.columns)
    symbols = set(map(key, fitted.symbols)) if fitted else {label for label, n in _uses(chosen).items() if n > 1}

    def is_step(column: Column) -> bool:
        if column.codes.min() < 0:  # a late step, which few sequences reach
            return True
        if is_named_as_identifier(column, column is sheet.columns[0], named):
            return False
        cells = [column.values[code] for code in column.codes] if len(column.values) == len(sheet) else []
        counts_rows = not fitted and cells in (list(range(len(sheet))), list(range(1, len(sheet) + 1)))
        return not counts_rows and 2 * len(symbols.intersection(map(key, column.values))) >= len(column.values)

    doubtful = [column for column in chosen if not is_step(column)]
    kept = {column.name for column in without_identifiers(doubtful, sheet, notes)}
    return {column.name: column for column in doubtful if column.name not in kept}


def _from_sheet(sheet: Sheet, columns: Any, ignore: list[Any], fitted: Fitted | None) -> Cells:
    notes, ignored = list(sheet.notes), {sheet.column(name).name for name in ignore}
    chosen = [sheet.column(name) for name in as_list(columns)] or list(sheet.columns)
    chosen = [column for column in chosen if column.name not in ignored]
    if fitted and ignore:
        notes.append(f"Left out {listing(map(repr, ignore))}, as the fit did.")
    judging = columns is None and len(chosen) > 1
    identifiers = _identifiers(chosen, sheet, notes, fitted) if judging else {}
    chosen = [column for column in chosen if column.name not in identifiers]
    if not chosen:
        raise InputError(
            f"No column is left to hold the sequences. {' '.join(notes)} Name them with --columns (columns=)."
        )
    uses = _uses(chosen)
    judged = chosen if judging and not fitted and len(chosen) > 1 and len(sheet) > 1 else []
    alone = [c for c in judged if c.values and all(uses[key(value)] == 1 for value in c.values)]
    apart = [c.name for c in alone if len(c.values) > 1]
    if constant := [repr(c.name) for c in alone if len(c.values) == 1 and c.codes.min() >= 0]:
        notes.append(
            f"{listing(constant)} is taken as a step, though its one label is its own. If not, use --ignore (ignore=)."
        )
    left_out = {
        "left_out": sorted(set(sheet.names) - {column.name for column in chosen}),
        "identifiers": [n for n, c in identifiers.items() if not c.named and not uses.keys() & map(key, c.values)],
    }
    return Cells(pooled(chosen), np.full(len(sheet), len(chosen)), sheet, notes, left_out, tuple(apart))


def build_sequences(
    data: Any, columns: Any, ignore: Any, na: Any, levels: Any, counts: Any, weights: Any
) -> tuple[Table, dict[str, list[str]]]:
    """The table, and the columns left out of it. The keywords are `fit`'s, but `na` and `levels` serve all columns."""
    cells = read_cells(data, columns, [*as_list(ignore), *column_names(counts), *column_names(weights)], na)
    column = cells.column
    if cells.apart:
        raise InputError(
            f"The column {cells.apart[0]!r} shares no label with the others, so it does not look like a step. Give one "
            "sequence a row, and leave other columns out with --ignore (ignore=), or name the steps in --columns."
        )
    if isinstance(na, dict):
        raise InputError("All the steps share their symbols, so give --na (na=) as a list, with no column's name.")
    found = list(column.values) if column.declared else sorted(column.values, key=key)
    found = found if levels is None else declared_levels("the sequences", levels)
    run_together = len(found) > max(3, len(column.codes) / 2) and levels is None and len(cells.lengths) == 1
    if run_together or not 2 <= len(found) <= MOST_SYMBOLS:
        raise InputError(
            f"The sequences need from 2 to {MOST_SYMBOLS:,} labels that recur, and their {len(column.codes):,} cells "
            f"have {len(found):,}: {listing(found, 4)[:80]}. Put each step in a cell of its own; in Python, split "
            "strings with list(text)."
        )
    coding = Coding({column.name: found})
    x = cells.states(coding)
    for doubt in doubts_about_codes({column.name: [label for label in found if label != -1]} if levels is None else {}):
        warn(doubt, stacklevel=3)
        cells.notes.append(doubt)
    spellings = Counter(str(label).casefold() for label in found)
    if alike := [repr(label) for label in found if spellings[str(label).casefold()] > 1]:
        cells.notes.append(
            f"The labels {listing(alike)} differ only in letter case, and are taken as different symbols."
        )
    if -1 in found and levels is None:
        cells.notes.append("The label -1 is taken as a symbol. If it is padding, use --na -1 (na=-1).")
    count, weight = read_amounts(cells.sheet, counts, "counts"), read_amounts(cells.sheet, weights, "weights")
    keep = answered(x.max(axis=1) >= 0, (count > 0) & (weight > 0), count, cells.notes)
    count, weight = count[keep], weight[keep] / weight[keep].max()
    weight /= np.average(weight, weights=count)
    return Table(x[keep], count, weight, None, coding, False, None, (), len(x), tuple(cells.notes)), cells.left_out
