"""Recognises sequences that are padded to one length. Their padded positions are missing cells."""

from collections.abc import Sequence

import numpy as np

from ..errors import plural
from ..keywords import Keyword
from ..notes import Note, Topic
from .cells import Level
from .coding import describe_level
from .columns import Column, Sheet
from .labels import na_hint
from .plausibility import ShapeError

PADDING = -1
_LEAST_SHARE_AT_END = 2 / 3  # The other missing cells may be labels that are unknown.


def looks_padded(is_missing: np.ndarray) -> bool:
    """Whether most of the missing cells, a mask [N, D], run to the end of their rows, or most to the start."""
    is_missing = is_missing[~is_missing.all(axis=1)]
    at_an_end = max(np.logical_and.accumulate(cells, axis=1).sum() for cells in (is_missing, is_missing[:, ::-1]))
    return bool(is_missing.shape[1] > 2 and at_an_end > _LEAST_SHARE_AT_END * is_missing.sum())


def padding_of(columns: Sequence[Column], sizes: Sequence[int]) -> int | None:
    """The number, if any, with which sequences of a given model's states 0…q−1 are padded to one length."""
    non_states: set[Level] = set()
    for column, size in zip(columns, sizes, strict=True):
        non_states |= set(column.values) - set(range(size))
    padding = non_states.pop() if len(non_states) == 1 else None
    if not isinstance(padding, int):
        return None
    has_padding = [padding in column.values for column in columns]
    if all(has_padding):  # Any sequence has at least one state.
        return None
    is_padding = np.stack([_cells_with(column, padding) for column in columns], axis=1)
    if sum(has_padding) >= 2 and (is_padding[:, :-1] <= is_padding[:, 1:]).all():
        return padding
    # A less regular pattern may be chance, so it counts only if −1 could not be one of the levels.
    fits_as_level = all(len(columns[site].values) == sizes[site] for site in np.flatnonzero(has_padding).tolist())
    return padding if padding == PADDING and not fits_as_level and looks_padded(is_padding) else None


def is_padded_with_minus_one(columns: Sequence[Column], sizes: Sequence[int]) -> bool:
    """Whether the rows are padded with −1. The spins −1 and 1 never are."""
    if not any(PADDING in column.values for column in columns):
        return False
    are_spins = max(sizes) == 2 and not any(0 in column.values for column in columns)
    return not are_spins and padding_of(columns, sizes) == PADDING


def without_padding(sheet: Sheet, columns: Sequence[Column], sizes: Sequence[int], notes: list[str]) -> list[Column]:
    """The columns with a padding of −1 read as missing. Any other padding is refused.

    It would be coded as a state, and would shift the real states of some columns.
    """
    if is_padded_with_minus_one(columns, sizes):
        notes.append(Note(f"The rows are padded with {PADDING}, which was read as missing.", topic=Topic.PADDING))
        return [column.without([PADDING]) for column in columns]
    padding = padding_of(columns, sizes)
    if padding is None:
        return list(columns)
    column = next(column for column in columns if padding in column.values)
    raise ShapeError(
        f"The rows look padded with {padding}, which is none of the model's states: column {column.name!r} has "
        f"{describe_level(sheet, column, column.values.index(padding))}. If it is padding, use {na_hint(padding)}. If "
        f"it is a level, give all the levels with {Keyword('levels')}."
    )


def padded_y_warnings(columns: Sequence[Column], lacks_y: np.ndarray) -> list[str]:
    """A warning if every padded row is dropped for its y, which is then probably padded with NaN too."""
    if lacks_y.sum() < 2:
        return []
    is_missing = np.stack([column.codes < 0 for column in columns], axis=1)
    is_short = is_missing.any(axis=1)
    if not (looks_padded(is_missing) and lacks_y[is_short].all()):
        return []
    return [
        f"All {plural(is_short.sum(), 'padded row')} were dropped, since y is missing in them. Pad {Keyword('y')} with "
        "a number, such as 0, that the energy leaves out."
    ]


def _cells_with(column: Column, value: Level) -> np.ndarray:
    """A mask [N] of the rows in which the column has this value."""
    return column.codes == (column.values.index(value) if value in column.values else len(column.values))
