"""Sequences of labels, of any lengths, as a table of states with one coding for all its columns."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from io import IOBase
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, listing, plural, warn
from ..io.files import check_padded_size, read_table
from .cells import key
from .coding import Coding, coded_states, declared_levels
from .columns import Column, Sheet, column_of, pooled
from .long_tables import LongLayout, Steps, arrange, check_not_long, likely_roles
from .missing import rows_with_answers
from .plausibility import missing_code_warnings
from .roles import as_list, column_names, read_amounts
from .selection import is_named_as_identifier, without_identifiers
from .table import Table

MOST_SYMBOLS = 1024
_VOID, _NONRESPONSE = "%", "*"  # TraMineR's marks for the cells after a sequence's end, and for a gap in it


class Cells(NamedTuple):
    """All cells as one column, sequence after sequence. `sheet` has a row per sequence, or with `steps` per step."""

    column: Column
    lengths: np.ndarray
    sheet: Sheet
    notes: list[str]
    left_out: dict[str, Any]  # how the columns and marks were read, as `Fitted` takes it
    apart: tuple[str, ...]  # columns whose labels no other has
    steps: Steps | None = None  # where a long table's rows went

    def amounts(self, given: Any, role: str) -> np.ndarray:
        """Each sequence's count or weight."""
        values = read_amounts(self.sheet, given, role)
        return values if self.steps is None else self.steps.per_sequence(self.sheet, values, role)

    def states(self, coding: Coding) -> np.ndarray:
        """[N, longest], with −1 for a missing cell and after a sequence's end."""
        ends = np.cumsum(self.lengths)

        def place(cell: int) -> str:
            row = int(np.searchsorted(ends, cell, "right"))
            position = cell - ends[row] + self.lengths[row]
            if (steps := self.steps) is not None:
                return self.sheet.place(steps.rows[(steps.sequence == row) & (steps.position == position)][0])
            return f"{self.sheet.place(row)}, step {position + 1}"

        flat = coded_states(coding, Sheet((self.column,), place), [self.column])[:, 0]
        x = np.full((len(ends), self.lengths.max()), -1, flat.dtype)
        x[np.arange(x.shape[1]) < self.lengths[:, None]] = flat
        return x


class Fitted(NamedTuple):
    """What a fit knows of new sequences."""

    symbols: Collection[Any]
    left_out: Collection[str] = ()  # the columns of its table that were no steps
    identifiers: Collection[str] = ()  # those of them that had no name, and no symbol among their labels
    marks: Collection[str] = ()  # the labels that were found to mean a missing cell
    long: Sequence[Any] = ()  # a `LongLayout`, if its table was long

    def layout(self, sheet: Sheet) -> LongLayout | None:
        """How to read this table, if it is a long one like the fit's."""
        if not self.long or (own := LongLayout(*self.long)).symbol not in sheet.names:
            return None
        if own.time is not None and own.time not in sheet.names:
            own = LongLayout(own.id, None, own.symbol)
        own = own if own.id in sheet.names else own._replace(id=None)
        return own if own.id or own.time else None

    def ignored(self, sheet: Sheet) -> list[str]:
        """The columns to leave out again. Symbols where the identifiers stood are a step."""
        known = set(map(key, self.symbols))
        steps = {c.name for c in sheet.columns if c.name in self.identifiers and known & set(map(key, c.values))}
        return [name for name in sheet.names if name in self.left_out and name not in steps]


def read_cells(
    data: Any,
    columns: Any = None,
    ignore: Any = None,
    na: Any = None,
    fitted: Fitted | None = None,
    *,
    levels: Any = None,
    id: Any = None,
    time: Any = None,
) -> Cells:
    """From a table with a sequence per row, a list of sequences, or one sequence, which may be a single column.

    With `id` or `time`, the table has a row per step.
    """
    is_long = id is not None or time is not None
    if hasattr(data, "iloc") and data.ndim == 1:
        data = data.tolist()
    if isinstance(data, list | tuple) or (hasattr(data, "ndim") and not hasattr(data, "columns")):
        if is_long:
            raise InputError("id and time name columns, but these data have none. Give a DataFrame or a file.")
        if columns is not None or as_list(ignore):
            raise InputError("These sequences have no column names. Give counts and weights as numbers.")
        cells = _from_lists(data if isinstance(data, list | tuple) else np.atleast_1d(np.asanyarray(data)))
    else:
        sheet = read_table(data, ragged=isinstance(data, str | os.PathLike | IOBase))
        layout = _long_layout(sheet, id, time, columns, as_list(ignore)) if is_long else fitted and fitted.layout(sheet)
        if layout:
            cells = _from_long(sheet, layout)
        else:
            cells = _from_sheet(sheet, columns, fitted.ignored(sheet) if fitted else as_list(ignore), fitted)
    column = replace(cells.column.without([*as_list(na), *(fitted.marks if fitted else ())]), name="symbol")
    if marks := _padding_marks(column, cells.lengths, fitted.symbols if fitted else as_list(levels)):
        column = column.without(marks)
        cells.left_out["marks"] = marks
        cells.notes.append(
            f"Read {' and '.join(map(repr, marks))} as missing, as TraMineR means it. If it is a symbol, list the "
            "symbols in --levels (levels=)."
        )
    if not column.values:
        raise InputError("The sequences are empty: every cell is missing.")
    if cells.steps is not None:
        if cells.lengths.max() == 1 and not fitted:
            raise InputError(f"Each {id!r} has one row, so there are no sequences. If a row holds one, leave out --id.")
        return cells._replace(column=column)
    if cells.lengths.max() == 1:  # a column of steps
        cells = cells._replace(lengths=np.array([len(column.codes)]), sheet=_numbered(1))
    if len(cells.lengths) == 1:
        cells.notes.append(f"Read the data as one sequence of {plural(cells.lengths[0], 'step')}.")
    return cells._replace(column=column)


def _padding_marks(column: Column, lengths: np.ndarray, symbols: Collection[Any]) -> list[str]:
    """TraMineR's marks, if its padding is here and no symbol ever follows that. Those among `symbols` are no marks."""
    marks = [mark for mark in (_VOID, _NONRESPONSE) if mark in column.values and mark not in symbols]
    if _VOID not in marks:
        return []
    void = column.codes == column.values.index(_VOID)
    followed = void[:-1] & ~void[1:] & (column.codes[1:] >= 0)
    return marks if np.isin(np.flatnonzero(followed) + 1, np.cumsum(lengths)).all() else []


def _long_layout(sheet: Sheet, id: Any, time: Any, columns: Any, ignore: list[Any]) -> LongLayout:
    if not all(name is None or isinstance(name, str | int) for name in (id, time)):
        raise InputError("id and time are each the name of one column of the table.")
    id, time = (None if name is None else sheet.column(name).name for name in (id, time))
    if id == time:
        raise InputError(f"id and time are both {id!r}. One names the sequence, and the other the step within it.")
    taken = {id, time, *(sheet.column(name).name for name in ignore)}
    chosen = [sheet.column(name) for name in as_list(columns)] or sheet.columns
    chosen = [column for column in chosen if column.name not in taken]
    if len(chosen) > 1 and columns is None:
        chosen = without_identifiers(chosen, sheet, [])
    if len(chosen) != 1:
        names = listing(repr(column.name) for column in chosen) or "none is left"
        raise InputError(
            f"A long table needs one column of symbols, besides its id and time, and here there are {len(chosen)}: "
            f"{names}. Name it with --columns (columns=). A column of times or ids goes in --time or --id (time=, id=)."
        )
    return LongLayout(id, time, chosen[0].name)


def _from_long(sheet: Sheet, layout: LongLayout) -> Cells:
    notes = list(sheet.notes)
    steps = arrange(sheet, layout, notes)
    reading = {"left_out": sorted(set(sheet.names) - {layout.symbol}), "long": list(steps.layout)}
    return Cells(steps.in_order(sheet.column(layout.symbol)), steps.lengths, sheet, notes, reading, (), steps)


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
    if fitted:  # only a repeating id beside a time is plain enough to overrule how the fit's table was read
        if len(chosen) > 1 and all(likely_roles(sheet.columns)):
            check_not_long(sheet.columns, chosen, notes)
    elif columns is None or len(chosen) == 1:
        check_not_long([column for column in sheet.columns if column.name not in ignored], chosen, notes)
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
    data: Any,
    columns: Any,
    ignore: Any,
    na: Any,
    levels: Any,
    counts: Any,
    weights: Any,
    id: Any = None,
    time: Any = None,
) -> tuple[Table, dict[str, Any]]:
    """The table, and how it was read, as `Fitted` takes that. The keywords are `fit_hmm`'s."""
    ignore = [*as_list(ignore), *column_names(counts), *column_names(weights)]
    cells = read_cells(data, columns, ignore, na, levels=levels, id=id, time=time)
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
    for doubt in missing_code_warnings(
        {column.name: [label for label in found if label != -1]} if levels is None else {}
    ):
        warn(doubt)
        cells.notes.append(doubt)
    spellings = Counter(str(label).casefold() for label in found)
    if alike := [repr(label) for label in found if spellings[str(label).casefold()] > 1]:
        cells.notes.append(
            f"The labels {listing(alike)} differ only in letter case, and are taken as different symbols."
        )
    if -1 in found and levels is None:
        cells.notes.append("The label -1 is taken as a symbol. If it is padding, use --na -1 (na=-1).")
    for mark in (_VOID, _NONRESPONSE):
        if mark in found and levels is None:
            cells.notes.append(
                f"The label {mark!r} is taken as a symbol. If it is TraMineR's mark for a missing step, use "
                f"--na '{mark}' (na={mark!r})."
            )
    count = cells.amounts(counts, "counts")
    weight = cells.amounts(weights, "weights")
    keep = rows_with_answers(x.max(axis=1) >= 0, (count > 0) & (weight > 0), count, cells.notes)
    count, weight = count[keep], weight[keep] / weight[keep].max()
    weight /= np.average(weight, weights=count)
    return Table(x[keep], count, weight, None, coding, False, None, (), len(x), tuple(cells.notes)), cells.left_out
