"""Sequences from a long table, which has a row for each step, with the sequence's id and the step's time."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import permutations
from typing import NamedTuple

import numpy as np

from ..errors import InputError, listing, plural
from ..io.files import check_padded_size
from .cells import Level
from .columns import Column, Sheet
from .roles import read_units
from .selection import TIME_NAME, is_named_as_identifier

_DATE = re.compile(r"(\d{4})[-/](\d\d?)(?:[-/](\d\d?)([T ].*)?)?")
_DATE_AS_NUMBER = re.compile(r"((?:19|20)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])?()")
_QUARTER = re.compile(r"(\d{4})[- ]?Q([1-4])", re.IGNORECASE)
_NUMBERED = re.compile(r"(\D+)(\d+)")
_DAY = 86_400


class LongLayout(NamedTuple):
    """The columns of a long table by name, and the time from one step to the next, in a `unit` such as `month`."""

    id: str | None
    time: str | None
    symbol: str
    step: float | None = None
    unit: str = ""


class Steps(NamedTuple):
    """Where the `rows` of a long table go: the number of each one's sequence, and its `position` there."""

    layout: LongLayout
    rows: np.ndarray
    sequence: np.ndarray
    position: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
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
        codes = np.full(lengths.sum(), -1, np.int32)
        codes[(np.cumsum(lengths) - lengths)[self.sequence] + self.position] = column.codes[self.rows]
        return replace(column, codes=codes, labelled_missing={})

    def per_sequence(self, sheet: Sheet, values: np.ndarray, role: str) -> np.ndarray:
        """One value for each sequence, from one for each row."""
        own = values[self.first_rows]
        if (differing := np.flatnonzero(values[self.rows] != own[self.sequence])).size:
            first = self.first_rows[self.sequence[differing[0]]]
            raise InputError(
                f"{role} differ within a sequence, at {sheet.place(first)} and {sheet.place(self.rows[differing[0]])}. "
                "They apply to whole sequences, so give all the rows of one id the same value."
            )
        return own


def arrange(sheet: Sheet, layout: LongLayout, notes: list[str]) -> Steps:
    """Sort the rows into sequences, in the order in which their ids first appear. Each starts at its own first time."""
    filled = np.any([column.codes >= 0 for column in sheet.columns], axis=0)  # a spacer row is no row
    rows = np.flatnonzero(filled)
    codes = read_units(sheet, layout.id, "id", filled, notes)[1]
    ids = np.zeros(len(rows), int) if codes is None else codes[rows]
    _, first, sequence = np.unique(ids, return_index=True, return_inverse=True)
    sequence = np.argsort(np.argsort(first))[sequence]
    if layout.time is None:
        times = np.empty(len(rows))
        times[np.argsort(sequence, kind="stable")] = np.arange(len(rows))
        notes.append("Each id's rows are taken as consecutive steps, in the table's order. If not, use --time (time=).")
        unit = ""
    else:
        read_units(sheet, layout.time, "time", filled, [])  # which refuses a blank time
        times, unit = _times(sheet, sheet.column(layout.time), rows, sequence)
    step = _step(sheet, layout._replace(unit=layout.unit or unit), unit, rows, sequence, times)
    starts = np.full(len(first), np.inf)
    np.minimum.at(starts, sequence, times)
    position = np.round((times - starts[sequence]) / step)
    check_padded_size(len(first), int(position.max()) + 1)
    steps = Steps(layout._replace(step=step, unit=unit), rows, sequence, position.astype(int))
    if layout.time is not None:
        note = f"Read {plural(len(first), 'sequence')}, with steps {_span(step, unit)} apart in {layout.time!r}."
        if absent := steps.lengths.sum() - len(rows):
            note += f" Steps without a row are missing: {absent:,}. To close those gaps, number the steps 1, 2, 3…"
        notes.append(note)
    return steps


def _span(length: float, unit: str) -> str:
    if unit == "second" and length % _DAY == 0:
        return plural(length / _DAY, "day")
    return plural(length, unit) if unit else f"{length:g}"


def _step(
    sheet: Sheet, layout: LongLayout, unit: str, rows: np.ndarray, sequence: np.ndarray, times: np.ndarray
) -> float:
    """The time between steps: the layout's, or else the least between two rows of a sequence."""
    order = np.lexsort([times, sequence])
    within = np.flatnonzero(np.diff(sequence[order]) == 0)
    waits = np.diff(times[order])[within]
    if not waits.size:
        return layout.step or 1.0

    def places(wait: int) -> str:
        return f"{sheet.place(rows[order[within[wait]]])} and {sheet.place(rows[order[within[wait] + 1]])}"

    if waits.min() == 0:
        remedy = (
            "Keep one row for each id and time." if layout.id else "If there are several sequences, use --id (id=)."
        )
        raise InputError(f"One sequence has the same {layout.time!r} twice, at {places(int(waits.argmin()))}. {remedy}")
    step = layout.step or float(waits.min())
    # The allowance is for rounded times, such as months written 0.083, 0.167 and 0.25 years.
    uneven = (abs(waits / step - np.round(waits / step)) > 0.03 * np.sqrt(waits / step)) | (waits < step / 2)
    if uneven.any() or unit != layout.unit:
        wait = int(uneven.argmax())
        raise InputError(
            f"The times in {layout.time!r} are unevenly spaced: a step is {_span(step, layout.unit)}, but "
            f"{places(wait)} are {_span(waits[wait], unit)} apart. The model needs equal steps. Round the times to "
            "such steps, or sort the rows by time and leave out --time (time=), to take them as consecutive."
        )
    return step if layout.step else float(waits.sum() / np.round(waits / step).sum())


def _times(sheet: Sheet, column: Column, rows: np.ndarray, sequence: np.ndarray) -> tuple[np.ndarray, str]:
    """The rows' times as numbers, and their unit if they are dates."""
    values, codes = column.values, column.codes[rows]
    dates = [_date(value) for value in values]
    if all(dates):
        return _calendar_times([date for date in dates if date], codes, sequence)
    if not any(isinstance(value, str) for value in values):
        return np.array(values, float)[codes], ""
    if column.declared:
        return codes.astype(float), ""
    numbered = [_NUMBERED.fullmatch(str(value)) for value in values]
    if all(numbered) and len({match[1] for match in numbered if match}) == 1:
        return np.array([float(match[2]) for match in numbered if match])[codes], ""
    odd = next(code for code, value in enumerate(values) if isinstance(value, str) and not dates[code])
    raise InputError(
        f"The order of the times in {column.name!r} is unclear: {sheet.place(int(np.argmax(column.codes == odd)))} has "
        f"{values[odd]!r}. Write numbers, or dates with the year first, such as 2024-03-31."
    )


def _date(value: Level) -> datetime | None:
    if quarter := _QUARTER.fullmatch(str(value)):
        return datetime(int(quarter[1]), 3 * int(quarter[2]), 1)
    if not (match := _DATE.fullmatch(str(value)) or _DATE_AS_NUMBER.fullmatch(str(value))):
        return None
    year, month, day, clock = match.groups()
    try:
        return datetime.fromisoformat(f"{year}-{month:0>2}-{day or 1:0>2}{clock or ''}")
    except ValueError:
        return None


def _calendar_times(dates: list[datetime], codes: np.ndarray, sequence: np.ndarray) -> tuple[np.ndarray, str]:
    """In months if each sequence keeps to one day of the month, since months differ in length. Otherwise in seconds."""
    if len({date.time() for date in dates}) > 1:
        return np.array([date.replace(tzinfo=date.tzinfo or UTC).timestamp() for date in dates])[codes], "second"
    day = np.array([date.day for date in dates])[codes]
    last = np.array([(date + timedelta(days=1)).day == 1 for date in dates])[codes]
    latest = np.zeros(sequence.max() + 1, int)
    np.maximum.at(latest, sequence, day)
    if np.all((day == latest[sequence]) | last):
        months = np.array([12.0 * date.year + date.month for date in dates])[codes]
        if len(np.unique([sequence, months], axis=1).T) == len(np.unique([sequence, codes], axis=1).T):
            return months, "month"
    return np.array([float(_DAY * date.toordinal()) for date in dates])[codes], "second"


def _repeats(column: Column) -> bool:
    return len(column.values) < int(np.count_nonzero(column.codes >= 0))


def _counts_within(ids: Column, times: Column) -> bool:
    """Whether each id has one run of rows, along which the other column's numbers rise."""
    same = np.diff(ids.codes) == 0
    if same.sum() < 10 or np.sum(~same) + 1 != len(ids.values) or any(isinstance(v, str) for v in times.values):
        return False
    return bool(np.all(np.diff(np.array([*times.values, np.nan], float)[times.codes])[same] > 0))


def likely_roles(columns: Sequence[Column]) -> tuple[Column | None, Column | None]:
    """The columns that look like a long table's repeating id and its time, by their content or else their names."""
    for ids, times in permutations(columns, 2) if 3 <= len(columns) <= 8 else ():
        if len(ids.values) > 1 and _counts_within(ids, times):
            return ids, times
    return (
        next((c for c in columns if is_named_as_identifier(c, False, True) and _repeats(c)), None),
        next((c for c in columns if TIME_NAME.fullmatch(c.name) and len(c.values) > 1), None),
    )


def check_not_long(offered: Sequence[Column], chosen: Sequence[Column], notes: list[str]) -> None:
    """Refuse a long table, whose times would pass for symbols, or whose sequences would be joined into one."""
    ids, times = likely_roles(offered)
    steps = [column for column in chosen if column is not ids]
    if len(steps) == 1:
        long = (ids is not None and len(ids.values) > 1) or (times is not None and _repeats(times))
    elif any(column is times for column in steps):
        long = ids is not None or len(steps) <= 3
    else:
        long = ids is not None and len(steps) == 2
    if not long:
        if len(steps) == 1 and times is not None and times is not steps[0]:
            notes.append(f"The rows are taken as consecutive steps. To go by {times.name!r}, use --time (time=).")
        return
    found = {role: column.name for role, column in [("id", ids), ("time", times)] if column is not None}
    cause = f"the id {ids.name!r} repeats" if ids is not None else f"{found['time']!r} looks like a time"
    flags = " ".join(f"--{role} {found.get(role, 'COLUMN')}" for role in ("id", "time"))
    raise InputError(
        f"This looks like a long table, with a row for each step, since {cause}. Fit it with {flags} (id=, time=). If "
        f"it is not one, name the steps in --columns (columns=) and leave out {listing(map(repr, found.values()))} "
        "with --ignore (ignore=)."
    )
