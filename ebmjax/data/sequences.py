"""Sequences of labels, of any lengths, as a table of states with one coding for all its columns."""

import os
from collections.abc import Sequence
from dataclasses import replace
from io import IOBase
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, listing
from .cells import key
from .coding import Coding, declared_levels
from .columns import Column, Sheet, column_of
from .files import check_padded_size, read_table
from .roles import as_list, column_names, read_amounts
from .selection import without_identifiers
from .table import Table, answered

MOST_SYMBOLS = 1024


class Cells(NamedTuple):
    """All cells as one column, sequence after sequence. `sheet` has a row per sequence."""

    column: Column
    lengths: np.ndarray
    sheet: Sheet
    notes: list[str]
    names: tuple[str, ...]  # of the columns, if any were left out

    def states(self, coding: Coding) -> np.ndarray:
        """[N, longest], with −1 for a missing cell and after a sequence's end."""
        ends = np.cumsum(self.lengths)

        def place(cell: int) -> str:
            row = int(np.searchsorted(ends, cell, "right"))
            return f"{self.sheet.place(row)}, step {cell - ends[row] + self.lengths[row] + 1}"

        flat = coding.states(Sheet((self.column,), place), [self.column])[:, 0]
        x = np.full((len(ends), self.lengths.max()), -1, flat.dtype)
        x[np.arange(x.shape[1]) < self.lengths[:, None]] = flat
        return x


def read_cells(data: Any, columns: Any = None, ignore: Any = None, na: Any = None, usual: Sequence[str] = ()) -> Cells:
    """From a table with a sequence per row, a list of sequences, or one sequence.

    A table that has all the `usual` columns gives just those.
    """
    if hasattr(data, "tolist") and (np.ndim(data) == 1 or isinstance(data, np.ndarray)):
        data = data if isinstance(data, np.ndarray) and data.ndim == 2 else data.tolist()
    if isinstance(data, list | tuple | np.ndarray):
        if columns is not None or as_list(ignore):
            raise InputError("These sequences have no column names. Give counts and weights as numbers.")
        nested = any(np.ndim(item) for item in data[:1000])
        rows = list(data) if nested else [data]
        if not all(np.ndim(row) == 1 for row in rows):
            raise InputError("Each sequence must be a list of labels, with None for a missing one.")
        lengths, notes = np.array([len(row) for row in rows]), list[str]()
        check_padded_size(len(rows), int(lengths.max()))
        numeric = all(isinstance(row, np.ndarray) and row.dtype.kind in "biuf" for row in rows)
        column = column_of(np.concatenate(rows) if numeric else [cell for row in rows for cell in row])
        sheet = Sheet((Column("length", (), lengths),), "sequence {}".format)
        names: tuple[str, ...] = ()
    else:
        sheet = read_table(data, ragged=isinstance(data, str | os.PathLike | IOBase))
        columns = usual if usual and set(usual) <= set(sheet.names) else columns
        notes, left_out = list(sheet.notes), {sheet.column(name).name for name in as_list(ignore)}
        chosen = [sheet.column(name) for name in as_list(columns)] or list(sheet.columns)
        chosen = [column for column in chosen if column.name not in left_out]
        if columns is None:  # late steps may have a few cells, all different, and are no identifiers for that
            first = without_identifiers([c for c in chosen if c.codes.min() >= 0], sheet, notes)
            chosen = [c for c in chosen if c.codes.min() < 0 or any(c is other for other in first)]
        column, lengths = _joined(chosen), np.full(len(sheet), len(chosen))
        names = tuple(c.name for c in chosen)
        names = () if list(names) == sheet.names else names
    if not column.values:
        raise InputError("The sequences are empty: every cell is missing.")
    return Cells(replace(column.without(as_list(na)), name="symbol"), lengths, sheet, notes, names)


def _joined(columns: Sequence[Column]) -> Column:
    if not columns:
        raise InputError("No column is left to hold the sequences.")
    starts = np.cumsum([0, *(len(column.values) for column in columns)])
    codes = np.stack([np.where(c.codes < 0, -1, c.codes + start) for c, start in zip(columns, starts, strict=False)], 1)
    values = [value for column in columns for value in column.values]
    return Column("", (), codes.ravel(), all(column.declared for column in columns))._with(values)


def build_sequences(data: Any, columns: Any, ignore: Any, na: Any, levels: Any, counts: Any, weights: Any) -> Table:
    """The keywords are `fit`'s, except that `na` and `levels` are lists that serve all columns."""
    cells = read_cells(data, columns, [*as_list(ignore), *column_names(counts), *column_names(weights)], na)
    column = cells.column
    found = list(column.values) if column.declared else sorted(column.values, key=key)
    found = found if levels is None else declared_levels("the sequences", levels)
    if not 2 <= len(found) <= MOST_SYMBOLS:
        raise InputError(
            f"The sequences need from 2 to {MOST_SYMBOLS:,} different labels, and have {len(found):,}: "
            f"{listing(found)}. Put each step in a cell of its own, and leave out other columns with --ignore "
            "(ignore=)."
        )
    coding = Coding({column.name: found})
    x, count, weight = (
        cells.states(coding),
        *(read_amounts(cells.sheet, *a) for a in [(counts, "counts"), (weights, "weights")]),
    )
    keep = answered(x.max(axis=1) >= 0, (count > 0) & (weight > 0), count, cells.notes)
    count, weight = count[keep], weight[keep] / weight[keep].max()
    return Table(
        x[keep],
        count,
        weight / np.average(weight, weights=count),
        None,
        coding,
        False,
        None,
        cells.names,
        len(x),
        tuple(cells.notes),
    )
