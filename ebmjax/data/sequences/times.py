"""Reads the times of a long table as numbers: from numbers, dates, quarters, or labels such as wave1, wave2."""

import re
from datetime import UTC, datetime, timedelta

import numpy as np

from ...errors import InputError, plural
from ..cells import Level
from ..columns import Column, Sheet

_DATE = re.compile(r"(\d{4})[-/](\d\d?)(?:[-/](\d\d?)([T ].*)?)?")
_DATE_AS_NUMBER = re.compile(r"((?:19|20)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])?()")
_QUARTER = re.compile(r"(\d{4})[- ]?Q([1-4])", re.IGNORECASE)
_NUMBERED = re.compile(r"(\D+)(\d+)")
_SECONDS_IN_DAY = 86_400


def read_times(sheet: Sheet, column: Column, rows: np.ndarray, sequence: np.ndarray) -> tuple[np.ndarray, str]:
    """The times of these rows, whose sequences are numbered in `sequence`, and their unit: month, second or none."""
    values = column.values
    codes = column.codes[rows]
    dates = [_parse_date(value) for value in values]
    if all(dates):
        return _calendar_times([date for date in dates if date], codes, sequence)
    if not any(isinstance(value, str) for value in values):
        return np.array(values, float)[codes], ""
    if column.declared:
        return codes.astype(float), ""
    numbered = [_NUMBERED.fullmatch(str(value)) for value in values]
    if all(numbered) and len({match[1] for match in numbered if match}) == 1:
        return np.array([float(match[2]) for match in numbered if match])[codes], ""
    unclear = next(code for code, value in enumerate(values) if isinstance(value, str) and not dates[code])
    raise InputError(
        f"The order of the times in {column.name!r} is unclear: {sheet.place(column.first_row(unclear))} has "
        f"{values[unclear]!r}. Write numbers, or dates with the year first, such as 2024-03-31."
    )


def describe_duration(length: float, time_unit: str) -> str:
    """A length of time in words, such as "3 months"."""
    if time_unit == "second" and length % _SECONDS_IN_DAY == 0:
        return plural(length / _SECONDS_IN_DAY, "day")
    return plural(length, time_unit) if time_unit else f"{length:g}"


def _parse_date(value: Level) -> datetime | None:
    if quarter := _QUARTER.fullmatch(str(value)):
        return datetime(int(quarter[1]), 3 * int(quarter[2]), 1)
    match = _DATE.fullmatch(str(value)) or _DATE_AS_NUMBER.fullmatch(str(value))
    if not match:
        return None
    year, month, day, clock = match.groups()
    try:
        return datetime.fromisoformat(f"{year}-{month:0>2}-{day or 1:0>2}{clock or ''}")
    except ValueError:
        return None


def _calendar_times(dates: list[datetime], codes: np.ndarray, sequence: np.ndarray) -> tuple[np.ndarray, str]:
    """The times of `dates[codes]`, and their unit.

    Months differ in length, so the times are in months if each sequence keeps to one day of the month, or to the
    month's last day where that is earlier. Otherwise they are in seconds.
    """
    if len({date.time() for date in dates}) > 1:
        return np.array([date.replace(tzinfo=date.tzinfo or UTC).timestamp() for date in dates])[codes], "second"
    day = np.array([date.day for date in dates])[codes]
    ends_month = np.array([(date + timedelta(days=1)).day == 1 for date in dates])[codes]
    usual_day = np.zeros(sequence.max() + 1, int)
    np.maximum.at(usual_day, sequence, day)
    if np.all((day == usual_day[sequence]) | ends_month):
        months = np.array([12.0 * date.year + date.month for date in dates])[codes]
        distinct_months = np.unique([sequence, months], axis=1).shape[1]
        distinct_dates = np.unique([sequence, codes], axis=1).shape[1]
        if distinct_months == distinct_dates:
            return months, "month"
    return np.array([float(_SECONDS_IN_DAY * date.toordinal()) for date in dates])[codes], "second"
