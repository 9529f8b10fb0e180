"""A table as integer states, with the counts, weights and y that follow its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InputError, listing, plural
from .cells import Level
from .coding import Coding, declared_levels, levels_for_sizes, observed_levels
from .columns import Column, Sheet, pooled
from .roles import apply_na, as_list, column_names, read_amounts, read_features
from .selection import check_level_count, check_order, match_sites, varying, without_identifiers


@dataclass(frozen=True)
class Table:
    """States `x` [N, D] (−1 where missing), `counts` [N], `weights` [N] of mean 1, and `y` [N, …] or None."""

    x: np.ndarray
    counts: np.ndarray
    weights: np.ndarray
    y: np.ndarray | None
    coding: Coding
    named: bool  # the source named its columns
    features: tuple[str, ...] | None  # the names of y's columns, if it had any
    offered: tuple[str, ...]  # the columns that had no other role, constant ones included
    length: int  # rows in the source
    notes: tuple[str, ...]

    @property
    def n(self) -> float:
        return float(self.counts.sum())

    @property
    def grain(self) -> float:
        """One observation weighs 1, or less where counts are fractions, but never under 1e-9 of the total."""
        return max(min(float(self.counts.min()), 1), 1e-9 * self.n)

    def merged(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
        """The distinct rows' x and y, with their sums of count·w and of count·w²."""
        x = np.packbits(self.x, axis=1) if max(self.coding.sizes) == 2 and self.x.min() >= 0 else self.x
        first, group = distinct_rows(x) if self.y is None else distinct_rows(x, self.y)
        sums = [np.bincount(group, self.counts * self.weights**power) for power in (1, 2)]
        return self.x[first], None if self.y is None else self.y[first], sums[0], sums[1]


def distinct_rows(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each kind, and each row's kind."""
    raw = np.hstack([np.ascontiguousarray(a).reshape(len(a), -1).view(np.uint8) for a in arrays])
    return np.unique(raw.view(f"V{raw.shape[1]}").ravel(), return_index=True, return_inverse=True)[1:]


def build_table(
    sheet: Sheet,
    *,
    sizes: Sequence[int] | None = None,
    labels: Sequence[str] | None = None,
    most_levels: int = 2,
    ordered: bool = False,
    partial: bool = False,
    alike: Sequence[Sequence[int]] = (),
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
    columns that it could not use are left out. `ordered` says that the order of the levels matters. With `partial`,
    a row is dropped only if all its cells are missing. The sites of each list in `alike` share one coding.
    """
    notes = list(sheet.notes)
    sheet = apply_na(sheet, na, spare=[*column_names(counts), *column_names(weights), *column_names(y)])
    count, weight = read_amounts(sheet, counts, "counts"), read_amounts(sheet, weights, "weights")
    features, feature_names = read_features(sheet, y)
    taken = {
        sheet.column(n).name for n in [*as_list(ignore), *(n for v in (counts, weights, y) for n in column_names(v))]
    }
    chosen = [sheet.column(name) for name in as_list(columns)] if columns is not None else list(sheet.columns)
    if len({column.name for column in chosen}) < len(chosen):
        raise InputError(f"columns names a column twice: {listing(as_list(columns), 20)}.")
    # A Series taken from the table has its column's role.
    taken |= {v.name for v in (counts, weights, y) if isinstance(getattr(v, "name", None), str) and columns is None}
    chosen = [column for column in chosen if column.name not in taken]
    live = (count > 0) & (weight > 0)
    if not live.all():
        notes += [f"Left out {plural(np.sum(weight == 0), 'row')} of weight 0."] if (weight == 0).any() else []
    if live.sum() < 2:
        raise InputError(f"The table has {'only one row' if live.any() else 'no rows'} to fit. It needs at least two.")

    if sizes is None:
        chosen = without_identifiers(chosen, sheet, notes) if columns is None else chosen
    else:
        chosen = match_sites(chosen, len(sizes), labels)
    offered = tuple(column.name for column in chosen)
    chosen = varying(chosen, _rows(live), "", notes) if sizes is None else chosen
    declared = _declared(sheet, chosen, levels)
    for column, most in zip(chosen, sizes or [most_levels] * len(chosen), strict=True):
        check_level_count(sheet, column, _rows(live), most)
    for group in alike:
        if sizes and (rest := [chosen[i] for i in group if chosen[i].name not in declared]):
            given = [declared[chosen[i].name] for i in group if chosen[i].name in declared]
            (shared,) = given[:1] or levels_for_sizes([pooled(rest)], [sizes[group[0]]], slice(None))
            if len(shared) > sizes[group[0]]:
                raise InputError(
                    f"The columns {listing(c.name for c in rest)} share a table of {sizes[group[0]]} states, but "
                    f"between them they have the labels {listing(map(repr, shared), 12)}. Correct them, or give each "
                    "its levels."
                )
            declared |= dict.fromkeys((column.name for column in rest), shared)
    if partial:
        keep = answered(np.any([column.codes >= 0 for column in chosen], axis=0), live, count, notes)
    else:
        keep = _complete(chosen, features, live, count, notes)
    rows = _rows(keep)
    if sizes is None:
        chosen = varying(chosen, rows, " in the complete rows", notes) if keep.sum() < live.sum() else chosen
        found = [declared.get(column.name) or observed_levels(column, rows) for column in chosen]
    else:
        free = [(column, q) for column, q in zip(chosen, sizes, strict=True) if column.name not in declared]
        inferred = iter(levels_for_sizes([column for column, _ in free], [q for _, q in free], _rows(live)))
        found = [declared.get(column.name) or next(inferred) for column in chosen]
    for column, these, most in zip(chosen, found, sizes or [most_levels] * len(chosen), strict=True):
        if len(these) > most or (sizes and len(these) < most):
            raise InputError(f"levels gives {column.name!r} {len(these)} levels, but the model has {most} for it.")
        if ordered and not column.declared and column.name not in declared:
            check_order(column, these, notes)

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
        offered,
        len(sheet),
        tuple(notes),
    )


def _rows(mask: np.ndarray) -> Any:
    return slice(None) if mask.all() else mask


def _declared(sheet: Sheet, chosen: list[Column], levels: Any) -> dict[str, list[Level]]:
    if isinstance(levels, Mapping):
        return {sheet.column(name).name: declared_levels(name, labels) for name, labels in levels.items()}
    return {} if levels is None else {column.name: declared_levels(column.name, levels) for column in chosen}


def answered(filled: np.ndarray, live: np.ndarray, count: np.ndarray, notes: list[str]) -> np.ndarray:
    """The live rows that have some cell filled."""
    if not (keep := live & filled).any():
        raise InputError("Every cell is missing, so there is nothing to fit.")
    if keep.sum() < live.sum():
        notes.append(f"Left out {plural(count[live & ~keep].sum(), 'row')} in which every cell is missing.")
    return keep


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
