"""Arranges a long table, which has a row for each step, into sequences, and recognises one that was not declared."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import numpy as np

from ...errors import InputError, listing, plural
from ...keywords import Keyword
from ...notes import Note, Remedy
from ..columns import Column, Sheet
from ..identifiers import TIME_NAME, has_identifier_name
from ..roles import read_groups
from .times import describe_duration, read_times

_MOST_PADDED_CELLS = 2**26
# An interval of k steps may be off by this times √k steps, as when months are written as 0.083, 0.167 and 0.25 years.
_ROUNDING_ALLOWANCE = 0.03
# A long table is recognised by its content only if it has few columns, and too many steps to rise by accident.
_COLUMNS_OF_LONG_TABLE = range(3, 9)
_FEWEST_RISING_STEPS = 10


class LongLayout(NamedTuple):
    """The names of a long table's columns, and the time from one step to the next, in a unit such as `month`."""

    id: str | None
    time: str | None
    symbol: str
    step: float | None = None
    time_unit: str = ""


class Steps(NamedTuple):
    """Where each of a long table's `rows` goes: the number of its `sequence`, and its `position` in that sequence."""

    layout: LongLayout
    rows: np.ndarray
    sequence: np.ndarray
    position: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        """The number of steps in each sequence, including those that have no row."""
        lengths = np.zeros(self.sequence.max() + 1, int)
        np.maximum.at(lengths, self.sequence, self.position + 1)
        return lengths

    @property
    def first_rows(self) -> np.ndarray:
        """Each sequence's first row in the table."""
        return self.rows[np.unique(self.sequence, return_index=True)[1]]

    def in_order(self, column: Column) -> Column:
        """The column's cells, sequence after sequence, with a missing cell for each step that has no row."""
        lengths = self.lengths
        starts = np.cumsum(lengths) - lengths
        codes = np.full(lengths.sum(), -1, np.int32)
        codes[starts[self.sequence] + self.position] = column.codes[self.rows]
        return replace(column, codes=codes, labelled_missing={})

    def per_sequence(self, sheet: Sheet, values: np.ndarray, role: str) -> np.ndarray:
        """Each sequence's count or weight, from `values` for each row, which must agree within a sequence."""
        first_values = values[self.first_rows]
        differing = np.flatnonzero(values[self.rows] != first_values[self.sequence])
        if differing.size:
            first = self.first_rows[self.sequence[differing[0]]]
            raise InputError(
                f"{role} differ within a sequence, at {sheet.place(first)} and {sheet.place(self.rows[differing[0]])}. "
                "They apply to whole sequences, so give all the rows of one id the same value."
            )
        return first_values


def check_padded_size(sequences: int, longest: int) -> None:
    """Refuse sequences that would take too much memory once each is padded to the length of the longest."""
    if sequences * longest > _MOST_PADDED_CELLS:
        raise InputError(
            f"{sequences:,} sequences, padded to the longest one's {longest:,} steps, pass the limit of 2^26 cells. "
            "Cut the longest into pieces, or use fewer."
        )


def arrange(sheet: Sheet, layout: LongLayout, notes: list[str]) -> Steps:
    """Sort the rows into sequences, in the order in which their ids first appear. Each starts at its own first time."""
    is_filled = sheet.filled_rows()
    rows = np.flatnonzero(is_filled)
    _, id_codes = read_groups(sheet, layout.id, "id", is_filled, notes)
    ids = np.zeros(len(rows), int) if id_codes is None else id_codes[rows]
    _, first_rows, sorted_ids = np.unique(ids, return_index=True, return_inverse=True)
    sequence = np.argsort(np.argsort(first_rows))[sorted_ids]
    if layout.time is None:
        times = np.empty(len(rows))
        times[np.argsort(sequence, kind="stable")] = np.arange(len(rows))
        time_unit = ""
        finding = "Each id's rows are taken as consecutive steps, in the table's order."
        notes.append(Note(finding, Remedy("If not, use {}.", Keyword("time"))))
    else:
        read_groups(sheet, layout.time, "time", is_filled, [])  # This refuses a blank time.
        times, time_unit = read_times(sheet, sheet.column(layout.time), rows, sequence)

    step = _step(sheet, layout._replace(time_unit=layout.time_unit or time_unit), time_unit, rows, sequence, times)
    start_times = np.full(len(first_rows), np.inf)
    np.minimum.at(start_times, sequence, times)
    position = np.round((times - start_times[sequence]) / step)
    check_padded_size(len(first_rows), int(position.max()) + 1)
    steps = Steps(layout._replace(step=step, time_unit=time_unit), rows, sequence, position.astype(int))
    if layout.time is not None:
        spacing = describe_duration(step, time_unit)
        note = f"Read {plural(len(first_rows), 'sequence')}, with steps {spacing} apart in {layout.time!r}."
        if absent := steps.lengths.sum() - len(rows):
            note += f" Steps without a row are missing: {absent:,}. To close those gaps, number the steps 1, 2, 3…"
        notes.append(note)
    return steps


def _step(
    sheet: Sheet, layout: LongLayout, time_unit: str, rows: np.ndarray, sequence: np.ndarray, times: np.ndarray
) -> float:
    """The time between steps: the layout's, or else that of the shortest interval between two rows of a sequence.

    Every interval must be a whole number of steps. The `times` of the `rows` are in `time_unit`.
    """
    order = np.lexsort([times, sequence])
    within_sequence = np.flatnonzero(np.diff(sequence[order]) == 0)
    intervals = np.diff(times[order])[within_sequence]
    if not intervals.size:
        return layout.step or 1.0

    def places(interval: int) -> str:
        start = within_sequence[interval]
        return f"{sheet.place(rows[order[start]])} and {sheet.place(rows[order[start + 1]])}"

    if intervals.min() == 0:
        if layout.id:
            remedy = "Keep one row for each id and time."
        else:
            remedy = f"If there are several sequences, use {Keyword('id')}."
        repeated = int(intervals.argmin())
        raise InputError(f"One sequence has the same {layout.time!r} twice, at {places(repeated)}. {remedy}")
    step = layout.step or float(intervals.min())
    in_steps = intervals / step
    is_uneven = (abs(in_steps - np.round(in_steps)) > _ROUNDING_ALLOWANCE * np.sqrt(in_steps)) | (intervals < step / 2)
    if is_uneven.any() or time_unit != layout.time_unit:
        uneven = int(is_uneven.argmax())
        raise InputError(
            f"The times in {layout.time!r} are unevenly spaced: a step is {describe_duration(step, layout.time_unit)}, "
            f"but {places(uneven)} are {describe_duration(intervals[uneven], time_unit)} apart. The model needs equal "
            f"steps. Round the times to such steps, or sort the rows by time and leave out {Keyword('time')}, to take "
            "them as consecutive."
        )
    # The mean over all the intervals has less rounding error than the shortest has.
    return step if layout.step else float(intervals.sum() / np.round(in_steps).sum())


def _has_repeats(column: Column) -> bool:
    return len(column.values) < int(np.count_nonzero(column.codes >= 0))


def _rises_within_ids(ids: Column, times: Column) -> bool:
    """True if each id has one run of rows, along which the numbers in `times` rise."""
    same_id = np.diff(ids.codes) == 0
    has_one_run_each = np.sum(~same_id) + 1 == len(ids.values)
    are_numbers = not any(isinstance(value, str) for value in times.values)
    if same_id.sum() < _FEWEST_RISING_STEPS or not has_one_run_each or not are_numbers:
        return False
    numbers = np.array([*times.values, np.nan], float)[times.codes]
    return bool(np.all(np.diff(numbers)[same_id] > 0))


def likely_id_and_time(columns: Sequence[Column]) -> tuple[Column | None, Column | None]:
    """The columns that look like a long table's repeating id and its time, by their content or else by their names."""
    if len(columns) in _COLUMNS_OF_LONG_TABLE:
        for ids, times in permutations(columns, 2):
            if len(ids.values) > 1 and _rises_within_ids(ids, times):
                return ids, times
    named_as_ids = (column for column in columns if has_identifier_name(column) and _has_repeats(column))
    named_as_times = (column for column in columns if TIME_NAME.fullmatch(column.name) and len(column.values) > 1)
    return next(named_as_ids, None), next(named_as_times, None)


def check_not_long(offered: Sequence[Column], chosen: Sequence[Column], notes: list[str]) -> None:
    """Refuse a long table that is being read as wide, with the `chosen` among its `offered` columns as the steps.

    Its times would pass for symbols, or its sequences would be joined into one.
    """
    ids, times = likely_id_and_time(offered)
    steps = [column for column in chosen if column is not ids]
    if len(steps) == 1:
        is_long = (ids is not None and len(ids.values) > 1) or (times is not None and _has_repeats(times))
    elif any(column is times for column in steps):
        is_long = ids is not None or len(steps) <= 3
    else:
        is_long = ids is not None and len(steps) == 2
    if not is_long:
        if len(steps) == 1 and times is not None and times is not steps[0]:
            remedy = Remedy("To go by {}, use {}.", repr(times.name), Keyword("time"))
            notes.append(Note("The rows are taken as consecutive steps.", remedy))
        return
    names = {role: column.name for role, column in [("id", ids), ("time", times)] if column is not None}
    cause = f"the id {ids.name!r} repeats" if ids is not None else f"{names['time']!r} looks like a time"
    raise InputError(
        f"This looks like a long table, with a row for each step, since {cause}. Fit it with "
        f"{Keyword('id', names.get('id', 'COLUMN'))} and {Keyword('time', names.get('time', 'COLUMN'))}. If it is not "
        f"one, name the steps in {Keyword('columns')} and leave out {listing(map(repr, names.values()))} with "
        f"{Keyword('ignore')}."
    )
