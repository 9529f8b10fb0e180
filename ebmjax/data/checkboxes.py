"""Columns that hold a label where a box was ticked, and nothing where it was not."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from .cells import BLANK, text_of
from .columns import Column, Sheet
from .labels import flag_value


def with_checkboxes(sheet: Sheet, names: Collection[str]) -> Sheet:
    """With the blanks of these columns as the label `BLANK`."""
    if not names:
        return sheet
    respondent = np.ones(len(sheet), bool)
    if not set(sheet.names) <= set(names):  # a row that lacks even the other columns is a spacer
        respondent = np.any([column.codes >= 0 for column in sheet.columns], axis=0)
    columns = (_blanks_labelled(column, respondent) if column.name in names else column for column in sheet.columns)
    return replace(sheet, columns=tuple(columns))


def _blanks_labelled(column: Column, respondent: np.ndarray) -> Column:
    blank = (column.codes < 0) & respondent
    if column.written is not None:
        # Beside true blanks, a mark such as NA still means missing. Without any, it is how a program wrote them.
        cells, codes = column.written
        is_mark = np.array([*(isinstance(cell, str) and bool(text_of(cell)) for cell in cells), False])[codes]
        if (blank & ~is_mark).any():
            blank &= ~is_mark
    if BLANK in column.values or not blank.any():
        return column
    shifted = column.look_up(range(1, len(column.values) + 1))
    return replace(column, values=(BLANK, *column.values), codes=np.where(blank, 0, shifted), written=None)


def checkbox_advice(boxes: Sequence[str], names: Sequence[str]) -> str:
    """How to read these columns, of a table with those `names`, as checkboxes."""
    first = names.index(boxes[0])
    if len(boxes) > 3 and list(boxes) == list(names[first : first + len(boxes)]):
        boxes = [f"{boxes[0]}..{boxes[-1]}"]
    return (
        f'If a blank means "not ticked", use --checkboxes {flag_value(boxes)} '
        f"(read_table's checkboxes={list(boxes)!r})."
    )
