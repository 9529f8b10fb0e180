"""The coding of rows that are images, maps or networks, in which a label means the same at every site.

A survey's columns are coded one by one. An image's cannot be: in one row each column has a single label, and in a few
rows many columns lack some. So all the cells are pooled, and the columns share the levels that they hold between them.
"""

from collections.abc import Sequence

from ..errors import InputError, listing, plural
from ..keywords import Keyword
from ..notes import Note, Remedy, Topic
from .cells import Level, is_number
from .coding import observed_levels, scale_levels
from .columns import Column, pooled
from .labels import na_hint
from .plausibility import ShapeError
from .spec import ModelNeeds

FEW_ROWS = 9  # the most rows whose errors may also come from the model
FEWEST_CELLS = 10  # A row with fewer cells is not taken for an image.
MASK = -1  # the value that may mark a missing cell among the states 0, 1…


def may_be_images(columns: Sequence[Column], needs: ModelNeeds) -> bool:
    """Whether the model may share its parameters among these columns, so that one row could be fitted."""
    return needs.is_tied or (needs.sizes is not None and len(columns) >= FEWEST_CELLS)


def with_shared_levels(
    columns: list[Column], needs: ModelNeeds, notes: list[str]
) -> tuple[list[Column], list[Level] | None]:
    """The columns with any mask of −1 read as missing, and the levels that they share.

    The levels are None if each column is to have its own: if each shows all of its states, or if the labels differ
    between columns.
    """
    if not columns or not may_be_images(columns, needs) or len(set(needs.sizes or ())) > 1:
        return columns, None
    is_few = len(columns[0].codes) <= FEW_ROWS
    counts = {len(column.values) for column in columns}
    size = needs.sizes[0] if needs.sizes else None
    shows_all_states = counts == {size} if size else len(counts) == 1 and min(counts) > 1 and not is_few
    if shows_all_states:
        return columns, None

    # Among many rows, a −1 may be one column's own label. A mask hides some column in all of them.
    may_have_mask = is_few or any(column.values == (MASK,) for column in columns)
    if may_have_mask and _is_mask(_levels_between(columns, needs.ordered), size, needs.most_levels):
        notes.append(_mask_note(columns))
        columns = [column.without([MASK]) for column in columns]

    levels = _levels_between(columns, needs.ordered)
    if size is not None:
        are_states = set(levels) <= set(range(size)) and all(map(is_number, levels))
        if len(levels) > size and len(columns[0].codes) == 1 and all(map(is_number, levels)):
            raise _level_count_error(levels, size)
        return columns, levels if len(levels) == size and not are_states else None
    if 2 <= len(levels) <= needs.most_levels:
        return columns, levels
    if is_few:
        raise _level_count_error(levels, needs.most_levels)
    return columns, None


def _levels_between(columns: Sequence[Column], ordered: bool) -> list[Level]:
    """The levels that the columns hold between them, in the order of their states."""
    # Only the labels matter, so one column stands for all those that have the same.
    distinct = {(column.values, column.declared): column for column in columns}
    cells = pooled(list(distinct.values()))
    if cells.declared:
        return list(cells.values)
    return scale_levels([cells], slice(None))[0] if ordered else observed_levels(cells, slice(None))


def _is_mask(levels: list[Level], size: int | None, most_levels: int) -> bool:
    """Whether −1 stands beside the states 0, 1… and is not a level itself, as it is among the spins −1 and 1."""
    states = set(levels) - {MASK}
    if MASK not in levels or 0 not in states or not states <= set(range(size or most_levels)):
        return False
    if size is not None:
        return size == 2 or levels != list(range(MASK, size - 1))
    if most_levels > 2 and states == {0, 1}:
        raise ShapeError(
            f"The cells hold -1, 0 and 1, so -1 may be a state or a mask. If it means missing, use {na_hint(MASK)}. "
            f"If it is a state, use {Keyword('levels', [-1, 0, 1])}."
        )
    return True


def _mask_note(columns: Sequence[Column]) -> Note:
    count = sum(column.tally()[column.values.index(MASK)] for column in columns if MASK in column.values)
    return Note(
        f"Read -1 as missing in {plural(count, 'cell')}, since the others hold the states 0, 1…",
        Remedy("If another value means missing, give it in {}.", Keyword("na")),
        topic=Topic.MASK,
    )


def _level_count_error(levels: list[Level], most_levels: int) -> InputError:
    labels = listing(map(repr, levels), 6)
    if not levels:
        return ShapeError("Every cell is missing, so there is nothing to fit.")
    if len(levels) == 1:
        return ShapeError(f"Every observed cell is {labels}, so there is nothing to fit: a variable needs two levels.")
    return ShapeError(
        f"Tied sites share their levels. Between them the cells hold {len(levels):,} ({labels}), but the model allows "
        f"{most_levels}. If one means missing, give it in {Keyword('na')}. If all are states, use a model with more."
    )


def check_not_one_image(rows: int, columns: int, sites: int, owner: str) -> None:
    """Refuse a table of several rows that has one cell for each of the `sites` of its `owner`, a model or a graph."""
    if rows > 1 and rows * columns == sites:
        raise ShapeError(
            f"The {owner} has {sites:,} sites, and the table has as many cells, in {rows:,} rows. A row is one "
            "observation, so give an image or the like as one row: x.reshape(1, -1), or one line of a file."
        )
