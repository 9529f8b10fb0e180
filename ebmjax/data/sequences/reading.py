"""Gathers the cells of sequences from a list of them, from a wide table or from a long one."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import InputError, listing, plural
from ...keywords import Keyword
from ...notes import Note, Remedy
from ..cells import key
from ..columns import Column, Sheet, pooled
from ..identifiers import is_headed_as_identifier, without_identifiers
from ..in_memory import column_of
from ..roles import as_list
from ..spec import TableSpec
from .cells import FittedReading, SequenceCells
from .long_tables import LongLayout, arrange, check_not_long, check_padded_size, likely_id_and_time

# The marks of the R package TraMineR, for the cells after a sequence's end and for a missing step within it.
VOID = "%"
NONRESPONSE = "*"
_ITEMS_INSPECTED = 1000  # to tell a list of sequences from one sequence


def read_cells(
    data: Any, spec: TableSpec, fitted: FittedReading | None = None, *, id: Any = None, time: Any = None
) -> SequenceCells:
    """The cells of a sheet, of a list or array of sequences, or of one sequence, which may be a single column.

    A sheet is wide, unless `id` or `time` is given or it is like the long table of the `fitted` sequences.
    """
    cells = _from_source(data, spec, fitted, id, time)
    known_marks = fitted.marks if fitted else ()
    column = replace(cells.column.without([*as_list(spec.na), *known_marks]), name="symbol")
    if marks := _padding_marks(column, cells.lengths, fitted.symbols if fitted else as_list(spec.levels)):
        column = column.without(marks)
        cells.reading["marks"] = marks
        finding = f"Read {' and '.join(map(repr, marks))} as missing, as TraMineR means it."
        cells.notes.append(Note(finding, Remedy("If it is a symbol, list the symbols in {}.", Keyword("levels"))))
    if not column.values:
        raise InputError("The sequences are empty: every cell is missing.")
    cells = cells._replace(column=column)
    if cells.steps is not None:
        if cells.lengths.max() == 1 and not fitted:
            raise InputError(
                f"Each {id!r} has one row, so there are no sequences. If a row holds one, leave out {Keyword('id')}."
            )
        return cells
    if cells.lengths.max() == 1:  # A single column is one sequence, with a step in each row.
        cells = cells._replace(lengths=np.array([len(column.codes)]), sheet=_numbered_sheet(1))
    if len(cells.lengths) == 1:
        cells.notes.append(f"Read the data as one sequence of {plural(cells.lengths[0], 'step')}.")
    return cells


def _from_source(data: Any, spec: TableSpec, fitted: FittedReading | None, id: Any, time: Any) -> SequenceCells:
    is_long = id is not None or time is not None
    ignore = as_list(spec.ignore)
    if not isinstance(data, Sheet):
        if is_long:
            raise InputError("id and time name columns, but these data have none. Give a DataFrame or a file.")
        if spec.columns is not None or ignore:
            raise InputError("These sequences have no column names. Give counts and weights as numbers.")
        return _from_lists(data)
    if is_long:
        return _from_long(data, _long_layout(data, id, time, spec.columns, ignore))
    if fitted and (layout := fitted.layout(data)):
        return _from_long(data, layout)
    return _from_wide(data, spec.columns, fitted.ignored(data) if fitted else ignore, fitted)


def _padding_marks(column: Column, lengths: np.ndarray, symbols: Collection[Any]) -> list[str]:
    """TraMineR's marks, if its padding occurs and no label ever follows it. A known symbol is never a mark."""
    marks = [mark for mark in (VOID, NONRESPONSE) if mark in column.values and mark not in symbols]
    if VOID not in marks:
        return []
    is_void = column.codes == column.values.index(VOID)
    labels_after_void = np.flatnonzero(is_void[:-1] & ~is_void[1:] & (column.codes[1:] >= 0)) + 1
    sequence_starts = np.cumsum(lengths)
    return marks if np.isin(labels_after_void, sequence_starts).all() else []


def _long_layout(sheet: Sheet, id: Any, time: Any, columns: Any, ignore: list[Any]) -> LongLayout:
    if not all(name is None or isinstance(name, str | int) for name in (id, time)):
        raise InputError("id and time are each the name of one column of the table.")
    id = None if id is None else sheet.column(id).name
    time = None if time is None else sheet.column(time).name
    if id == time:
        raise InputError(f"id and time are both {id!r}. One names the sequence, and the other the step within it.")
    excluded = {id, time, *(sheet.column(name).name for name in ignore)}
    chosen = _chosen_columns(sheet, columns, excluded)
    if len(chosen) > 1 and columns is None:
        chosen = without_identifiers(chosen, sheet, [])
    if len(chosen) != 1:
        names = listing(repr(column.name) for column in chosen) or "none is left"
        raise InputError(
            f"A long table needs one column of symbols, besides its id and time, and here there are {len(chosen)}: "
            f"{names}. Name it with {Keyword('columns')}. A column of times or ids goes in {Keyword('time')} or "
            f"{Keyword('id')}."
        )
    return LongLayout(id, time, chosen[0].name)


def _chosen_columns(sheet: Sheet, names: Any, excluded: Collection[str | None]) -> list[Column]:
    """The named columns, or else all of them, without those that are excluded."""
    columns = [sheet.column(name) for name in as_list(names)] or sheet.columns
    return [column for column in columns if column.name not in excluded]


def _from_long(sheet: Sheet, layout: LongLayout) -> SequenceCells:
    notes = list(sheet.notes)
    steps = arrange(sheet, layout, notes)
    reading = {"left_out": sorted(set(sheet.names) - {layout.symbol}), "long": list(steps.layout)}
    return SequenceCells(steps.in_order(sheet.column(layout.symbol)), steps.lengths, sheet, notes, reading, steps=steps)


def _numbered_sheet(sequences: int) -> Sheet:
    """A sheet with an empty row for each sequence, so that messages can name one by its number."""
    return Sheet((Column("sequence", (), np.zeros(sequences, np.int8)),), "sequence {}".format)


def _from_lists(data: Any) -> SequenceCells:
    rows = list(data) if any(np.ndim(item) for item in data[:_ITEMS_INSPECTED]) else [data]
    if not all(np.ndim(row) == 1 for row in rows):
        raise InputError("Each sequence must be a list of labels, with None for a missing one.")
    rows = [np.asanyarray(row) if hasattr(row, "dtype") and not hasattr(row, "iloc") else row for row in rows]
    lengths = np.array([len(row) for row in rows])
    check_padded_size(len(rows), int(lengths.max()))
    are_arrays = all(isinstance(row, np.ndarray) for row in rows)
    column = column_of(np.ma.concatenate(rows) if are_arrays else [cell for row in rows for cell in row])
    return SequenceCells(column, lengths, _numbered_sheet(len(rows)), [], {})


def _label_uses(columns: list[Column]) -> Counter[Any]:
    """How many of the columns have each label, by its key."""
    return Counter(key(value) for column in columns for value in column.values)


def _identifiers(columns: list[Column], sheet: Sheet, notes: list[str], fitted: FittedReading | None) -> list[Column]:
    """The columns of a wide table that identify its rows.

    A step's labels may differ in every row too, but most of them are symbols, which other steps also have.
    """
    if fitted:
        symbols = set(map(key, fitted.symbols))
    else:
        symbols = {label for label, uses in _label_uses(columns).items() if uses > 1}

    def is_step(column: Column) -> bool:
        if column.codes.min() < 0:  # It is a late step, which few sequences reach.
            return True
        if is_headed_as_identifier(column, sheet) or (not fitted and _numbers_the_rows(column)):
            return False
        return 2 * len(symbols.intersection(map(key, column.values))) >= len(column.values)

    suspects = [column for column in columns if not is_step(column)]
    cleared = {column.name for column in without_identifiers(suspects, sheet, notes)}
    return [column for column in suspects if column.name not in cleared]


def _numbers_the_rows(column: Column) -> bool:
    """True if the column's cells are 0, 1, 2… or 1, 2, 3…"""
    rows = len(column.codes)
    if len(column.values) != rows:
        return False
    cells = [column.values[code] for code in column.codes]
    return cells in (list(range(rows)), list(range(1, rows + 1)))


def _from_wide(sheet: Sheet, columns: Any, ignore: list[Any], fitted: FittedReading | None) -> SequenceCells:
    notes = list(sheet.notes)
    ignored = {sheet.column(name).name for name in ignore}
    steps = _chosen_columns(sheet, columns, ignored)
    if fitted and ignore:
        notes.append(f"Left out {listing(map(repr, ignore))}, as the fit did.")
    are_steps_inferred = columns is None and len(steps) > 1
    identifiers = _identifiers(steps, sheet, notes, fitted) if are_steps_inferred else []
    identifier_names = {column.name for column in identifiers}
    steps = [column for column in steps if column.name not in identifier_names]
    if not steps:
        raise InputError(
            f"No column is left to hold the sequences. {' '.join(notes)} Name them with {Keyword('columns')}."
        )
    if fitted:  # Only a repeating id beside a time is clear enough to overrule how the fit's table was read.
        if len(steps) > 1 and all(likely_id_and_time(sheet.columns)):
            check_not_long(sheet.columns, steps, notes)
    elif columns is None or len(steps) == 1:
        check_not_long([column for column in sheet.columns if column.name not in ignored], steps, notes)

    uses = _label_uses(steps)
    unrelated: tuple[str, ...] = ()
    if are_steps_inferred and not fitted and len(steps) > 1 and len(sheet) > 1:
        unrelated = _unrelated_columns(steps, uses, notes)
    reading = {
        "left_out": sorted(set(sheet.names) - {column.name for column in steps}),
        "identifiers": [
            column.name for column in identifiers if not column.named and not uses.keys() & map(key, column.values)
        ],
    }
    return SequenceCells(pooled(steps), np.full(len(sheet), len(steps)), sheet, notes, reading, unrelated)


def _unrelated_columns(steps: list[Column], uses: Counter[Any], notes: list[str]) -> tuple[str, ...]:
    """The names of the varying columns that share no label with another. A constant one gets a note instead."""
    unrelated = [column for column in steps if column.values and all(uses[key(value)] == 1 for value in column.values)]
    if constant := [repr(column.name) for column in unrelated if len(column.values) == 1 and column.codes.min() >= 0]:
        finding = f"{listing(constant)} is taken as a step, though it has one label, which no other column has."
        notes.append(Note(finding, Remedy("If not, use {}.", Keyword("ignore"))))
    return tuple(column.name for column in unrelated if len(column.values) > 1)
