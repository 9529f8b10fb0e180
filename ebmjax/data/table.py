"""A table as integer states, with the counts, weights and y that follow its rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import InputError, listing, plural
from .cells import Level, key
from .coding import Coding, declared_levels, levels_for_sizes, observed_levels
from .columns import Column, Sheet
from .selection import check_level_count, check_not_counts, is_identifier, match_sites


@dataclass(frozen=True)
class Table:
    """Complete rows: states `x` [N, D], `counts` [N], `weights` [N] of mean 1, and `y` [N, …] or None."""

    x: np.ndarray
    counts: np.ndarray
    weights: np.ndarray
    y: np.ndarray | None
    coding: Coding
    named: bool  # the source named its columns
    features: tuple[str, ...] | None  # the names of y's columns, if it had any
    length: int  # rows in the source
    notes: tuple[str, ...]

    @property
    def n(self) -> float:
        return float(self.counts.sum())

    def merged(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
        """The distinct rows' x and y, with their sums of count·w and of count·w²."""
        x = np.packbits(self.x, axis=1) if max(self.coding.sizes) == 2 else self.x
        first, group = distinct_rows(x) if self.y is None else distinct_rows(x, self.y)
        sums = [np.bincount(group, self.counts * self.weights**power) for power in (1, 2)]
        return self.x[first], None if self.y is None else self.y[first], sums[0], sums[1]


def distinct_rows(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each kind, and each row's kind."""
    raw = np.hstack([np.ascontiguousarray(a).reshape(len(a), -1).view(np.uint8) for a in arrays])
    return np.unique(raw.view(f"V{raw.shape[1]}").ravel(), return_index=True, return_inverse=True)[1:]


def as_list(names: Any) -> list[Any]:
    return (
        [] if names is None else [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    )


def build_table(
    sheet: Sheet,
    *,
    sizes: Sequence[int] | None = None,
    labels: Sequence[str] | None = None,
    most_levels: int = 2,
    columns: Any = None,
    ignore: Any = None,
    na: Any = None,
    levels: Any = None,
    counts: Any = None,
    weights: Any = None,
    y: Any = None,
) -> Table:
    """Choose, code and check the columns, and drop incomplete rows. The keywords from `columns` on are `fit`'s.

    With `sizes` (and `labels`) the columns must match a given model. Without, the model will be made to fit them, and
    columns that it could not use are left out.
    """
    notes = list(sheet.notes)
    sheet = apply_na(sheet, na, spare=[*_column_names(counts), *_column_names(weights), *_column_names(y)])
    count, weight = _amounts(sheet, counts, "counts"), _amounts(sheet, weights, "weights")
    features, feature_names = read_features(sheet, y)
    taken = {
        sheet.column(n).name for n in [*as_list(ignore), *(n for v in (counts, weights, y) for n in _column_names(v))]
    }
    chosen = [sheet.column(name) for name in as_list(columns)] if columns is not None else list(sheet.columns)
    if len({column.name for column in chosen}) < len(chosen):
        raise InputError(f"columns names a column twice: {listing(as_list(columns), 20)}.")
    chosen = [column for column in chosen if column.name not in taken]
    live = (count > 0) & (weight > 0)
    if not live.all():
        notes += [f"Left out {plural(np.sum(weight == 0), 'row')} of weight 0."] if (weight == 0).any() else []
    if live.sum() < 2:
        raise InputError(f"The table has {'only one row' if live.any() else 'no rows'} to fit. It needs at least two.")

    if sizes is None:
        chosen = _usable(chosen, sheet, live, columns is None, notes)
    else:
        chosen = match_sites(chosen, len(sizes), labels)
    declared = _declared(sheet, chosen, levels)
    for column, most in zip(chosen, sizes or [most_levels] * len(chosen), strict=True):
        check_level_count(sheet, column, _rows(live), most)
    keep = _complete(chosen, features, live, count, notes)
    rows = _rows(keep)
    if sizes is None:
        chosen = _varying(chosen, rows, " in the complete rows", notes) if keep.sum() < live.sum() else chosen
        found = [declared.get(column.name) or observed_levels(column, rows) for column in chosen]
    else:
        free = [(column, q) for column, q in zip(chosen, sizes, strict=True) if column.name not in declared]
        inferred = iter(levels_for_sizes([column for column, _ in free], [q for _, q in free], _rows(live)))
        found = [declared.get(column.name) or next(inferred) for column in chosen]
    for column, these, most in zip(chosen, found, sizes or [most_levels] * len(chosen), strict=True):
        if len(these) > most or (sizes and len(these) < most):
            raise InputError(f"levels gives {column.name!r} {len(these)} levels, but the model has {most} for it.")

    coding = Coding(dict(zip(labels or [column.name for column in chosen], found, strict=True)))
    count, weight = count[rows], weight[rows] / weight[rows].max()
    return Table(
        coding.states(sheet, chosen, rows),
        count,
        weight / np.average(weight, weights=count),
        None if features is None else features[rows],
        coding,
        labels is not None or any(column.named for column in chosen),
        feature_names,
        len(sheet),
        tuple(notes),
    )


def _rows(mask: np.ndarray) -> Any:
    return slice(None) if mask.all() else mask


def _column_names(argument: Any) -> list[str]:
    """The columns that an argument names, if it is not itself data."""
    if isinstance(argument, list | tuple):
        return list(argument) if argument and all(isinstance(name, str) for name in argument) else []
    return [argument] if isinstance(argument, str) else []


def apply_na(sheet: Sheet, na: Any, spare: Sequence[str] = ()) -> Sheet:
    """Read more values as missing: per column from a mapping, or else in all but `spare`, where a 9 may be real."""
    if isinstance(na, Mapping):
        codes = {sheet.column(name).name: as_list(values) for name, values in na.items()}
    else:
        codes = {name: as_list(na) for name in sheet.names if name not in spare}
    return replace(sheet, columns=tuple(column.without(codes.get(column.name, ())) for column in sheet.columns))


def _numbers(sheet: Sheet, name: str) -> np.ndarray:
    """A column's numbers, NaN where missing. Yes and no are 1 and 0."""
    column = sheet.column(name)
    for code, value in enumerate(column.values):
        if key(value)[0] == 2 or abs(key(value)[1]) > 1e300:
            line = int(np.argmax(column.codes == code))
            raise InputError(
                f"Column {name!r} must hold numbers, but {sheet.place(line)} has {value!r}. "
                "Write plain numbers, with no thousands separator."
            )
    return np.array([*(key(value)[1] for value in column.values), np.nan], float)[column.codes]


def _aligned(sheet: Sheet, values: Any, role: str) -> np.ndarray:
    index = getattr(values, "index", None)
    try:
        array = np.asarray(values.to_numpy(float, na_value=np.nan) if hasattr(values, "iloc") else values)
        array = array if array.dtype.kind in "iu" else array.astype(float)
    except (TypeError, ValueError):
        raise InputError(f"{role} must be numbers, one per row, or the name of a column.") from None
    if array.shape[:1] != (len(sheet),):
        raise InputError(f"{role} has shape {array.shape}, but the table has {plural(len(sheet), 'row')}.")
    if hasattr(index, "equals") and sheet.index is not None and not sheet.index.equals(index):
        raise InputError(f"{role} and the table have different row labels. Align them, or pass {role}.to_numpy().")
    return array


def _amounts(sheet: Sheet, given: Any, role: str) -> np.ndarray:
    if given is None:
        return np.ones(len(sheet))
    values = _numbers(sheet, given) if isinstance(given, str) else _aligned(sheet, given, role).astype(float)
    if values.ndim != 1:
        raise InputError(f"{role} must be one number per row, but it has shape {values.shape}.")
    if (bad := np.flatnonzero(~(np.isfinite(values) & (values >= 0)))).size:
        value = values[bad[0]]
        cause = "missing (NaN)" if np.isnan(value) else f"negative ({value:g})" if value < 0 else "infinite"
        raise InputError(f"{role} must be finite and at least 0, but {sheet.place(bad[0])} is {cause}. Correct it.")
    return values


def read_features(sheet: Sheet, y: Any) -> tuple[np.ndarray | None, tuple[str, ...] | None]:
    """y as an array with a row per row of the table, and its columns' names if it has them."""
    if y is None:
        return None, None
    if names := _column_names(y):
        values = np.column_stack([_numbers(sheet, name) for name in names])
        return values[:, 0] if isinstance(y, str) else values, tuple(names)
    values = _aligned(sheet, y, "y")
    if (bad := np.argwhere(np.isinf(values))).size:
        raise InputError(f"y is infinite at {sheet.place(bad[0, 0])}. Correct it, or make it NaN to drop the row.")
    return values, tuple(map(str, y.columns)) if hasattr(y, "columns") else None


def _usable(chosen: list[Column], sheet: Sheet, live: np.ndarray, guess: bool, notes: list[str]) -> list[Column]:
    if guess:
        named = any(column.named for column in sheet.columns)
        ids = [
            column.name
            for column in chosen
            if column.values and is_identifier(column, column is sheet.columns[0], named)
        ]
        for name in ids:
            what = f"column {name!r}" if sheet.column(name).named else f"the unnamed column ({name})"
            notes.append(f"Left out {what}: it looks like a row index or an identifier.")
        chosen = [column for column in chosen if column.name not in ids]
        for column in chosen:
            check_not_counts(column)
    return _varying(chosen, _rows(live), "", notes)


def _varying(chosen: list[Column], rows: Any, where: str, notes: list[str]) -> list[Column]:
    kept = []
    for column in chosen:
        if len(levels := observed_levels(column, rows)) > 1:
            kept.append(column)
        else:
            blanks = ", and a blank is missing, never 0" if (column.codes[rows] < 0).any() else ""
            reason = f"constant{where} (always {levels[0]!r}{blanks})" if levels else "empty"
            notes.append(f"Left out column {column.name!r}: it is {reason}.")
    if not kept:
        raise InputError(f"No column is left to fit: a variable needs two levels. {listing(notes, 4, ' ')}".strip())
    return kept


def _declared(sheet: Sheet, chosen: list[Column], levels: Any) -> dict[str, list[Level]]:
    if isinstance(levels, Mapping):
        return {sheet.column(name).name: declared_levels(name, labels) for name, labels in levels.items()}
    return {} if levels is None else {column.name: declared_levels(column.name, levels) for column in chosen}


def _complete(
    chosen: list[Column], y: np.ndarray | None, live: np.ndarray, count: np.ndarray, notes: list[str]
) -> np.ndarray:
    """The rows with no missing cell."""
    gaps = {repr(column.name): column.codes < 0 for column in chosen if column.codes.min() < 0}
    if y is not None:
        gaps["y"] = np.isnan(y.reshape(len(y), -1)).any(axis=1)
    keep = live & ~np.any(list(gaps.values()), axis=0)
    if keep.sum() < live.sum():
        lacking = sorted(((count[gap & live].sum(), name) for name, gap in gaps.items()), key=lambda pair: -pair[0])
        worst = listing((f"{name} ({n:,.10g})" for n, name in lacking if n), 3)
        if keep.sum() < 2:
            raise InputError(
                f"{'Only one row is' if keep.any() else 'No row is'} complete. Most cells are missing in {worst}; "
                "leave such columns out with --ignore (ignore=)."
            )
        notes.append(
            f"Used {count[keep].sum():,.10g} of {plural(count[live].sum(), 'row')}, and dropped "
            f"{count[live & ~keep].sum():,.10g} with missing cells: {worst}."
        )
    return keep
