"""The records of how sequences were read: their cells, and what a fit remembers for reading new ones."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..cells import key
from ..coding import Coding, coded_states
from ..columns import Column, Sheet
from ..roles import read_amounts
from .long_tables import LongLayout, Steps


class SequenceCells(NamedTuple):
    """The cells of all the sequences, before they are coded.

    Attributes:
        column: all the cells as one column, sequence after sequence.
        lengths: the number of steps in each sequence.
        sheet: the source, which has a row for each sequence, or a row for each step if there are `steps`.
        reading: how the source was read, as keywords of `FittedReading`.
        unrelated_columns: the names of the columns that share no label with any other.
        steps: where the rows of a long table went, or None if the source is not one.
    """

    column: Column
    lengths: np.ndarray
    sheet: Sheet
    notes: list[str]
    reading: dict[str, Any]
    unrelated_columns: tuple[str, ...] = ()
    steps: Steps | None = None

    def amounts(self, given: Any, role: str) -> np.ndarray:
        """Each sequence's count or weight."""
        values = read_amounts(self.sheet, given, role)
        return values if self.steps is None else self.steps.per_sequence(self.sheet, values, role)

    def states(self, coding: Coding) -> np.ndarray:
        """The states, [N, longest length], with −1 for a missing cell and after a sequence's end."""
        flat = coded_states(coding, Sheet((self.column,), self._place), [self.column])[:, 0]
        x = np.full((len(self.lengths), self.lengths.max()), -1, flat.dtype)
        x[np.arange(x.shape[1]) < self.lengths[:, None]] = flat
        return x

    def _place(self, cell: int) -> str:
        """Where a cell of `column` is in the source, in words."""
        ends = np.cumsum(self.lengths)
        sequence = int(np.searchsorted(ends, cell, "right"))
        position = cell - ends[sequence] + self.lengths[sequence]
        if self.steps is None:
            return f"{self.sheet.place(sequence)}, step {position + 1}"
        is_cell = (self.steps.sequence == sequence) & (self.steps.position == position)
        return self.sheet.place(self.steps.rows[is_cell][0])


class FittedReading(NamedTuple):
    """How a fit's sequences were read, so that new ones are read in the same way. Saved files hold these names.

    Attributes:
        symbols: the fit's symbols.
        left_out: the names of its table's columns that were not steps.
        identifiers: the columns of `left_out` that had no name, and had no symbol among their labels.
        marks: the labels that were found to mean a missing cell.
        long: the fields of a `LongLayout`, if its table was long.
    """

    symbols: Collection[Any]
    left_out: Collection[str] = ()
    identifiers: Collection[str] = ()
    marks: Collection[str] = ()
    long: Sequence[Any] = ()

    def layout(self, sheet: Sheet) -> LongLayout | None:
        """How to read this table if it is a long one like the fit's, or else None."""
        if not self.long:
            return None
        layout = LongLayout(*self.long)
        if layout.symbol not in sheet.names:
            return None
        if layout.time is not None and layout.time not in sheet.names:
            layout = LongLayout(layout.id, None, layout.symbol)
        if layout.id not in sheet.names:
            layout = layout._replace(id=None)
        return layout if layout.id or layout.time else None

    def ignored(self, sheet: Sheet) -> list[str]:
        """The columns to leave out again. A column of symbols is a step, even where the fit's identifiers stood."""
        symbols = set(map(key, self.symbols))
        steps = {
            column.name
            for column in sheet.columns
            if column.name in self.identifiers and symbols.intersection(map(key, column.values))
        }
        return [name for name in sheet.names if name in self.left_out and name not in steps]
