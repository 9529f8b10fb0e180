"""Checkbox columns, which hold a label where a box was ticked and nothing where it was not."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ..keywords import Keyword
from ..notes import Note, Remedy
from .cells import BLANK, text_of
from .columns import Column, Sheet


def with_checkboxes(sheet: Sheet, names: Collection[str]) -> Sheet:
    """The sheet with the blanks of the named columns read as the label `BLANK`, and not as missing."""
    if not names:
        return sheet
    is_respondent = np.ones(len(sheet), bool)
    if not set(sheet.names) <= set(names):  # A row that is blank in the other columns too is only a spacer.
        is_respondent = sheet.filled_rows()
    columns = [_blanks_labelled(column, is_respondent) if column.name in names else column for column in sheet.columns]
    return replace(sheet, columns=tuple(columns))


def _blanks_labelled(column: Column, is_respondent: np.ndarray) -> Column:
    blank = (column.codes < 0) & is_respondent
    if column.written is not None:
        # Beside true blanks, a mark such as NA still means missing. Without any, it is how a program wrote a blank.
        cells, codes = column.written
        has_text = [isinstance(cell, str) and bool(text_of(cell)) for cell in cells]
        is_mark = np.array([*has_text, False])[codes]
        if (blank & ~is_mark).any():
            blank &= ~is_mark
    if BLANK in column.values or not blank.any():
        return column
    shifted_codes = column.look_up(range(1, len(column.values) + 1))
    return replace(column, values=(BLANK, *column.values), codes=np.where(blank, 0, shifted_codes), written=None)


def checkbox_advice(boxes: Sequence[str], names: Sequence[str]) -> Note:
    """A note on how to read the columns `boxes` as checkboxes. A long run of the table's `names` becomes a range."""
    first = names.index(boxes[0])
    if len(boxes) > 3 and list(boxes) == list(names[first : first + len(boxes)]):
        boxes = [f"{boxes[0]}..{boxes[-1]}"]
    return Note("", Remedy('If a blank means "not ticked", use {}.', Keyword("checkboxes", list(boxes), "read_table")))
