"""A table as integer states, with the counts, weights, clusters and y that follow its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import InputError, listing, plural, warn
from .cells import Level
from .coding import Coding, coded_states, declared_levels, levels_for_sizes, observed_levels, respelled, scale_levels
from .columns import Column, Sheet, pooled
from .dependence import Dependence, checked_dependence
from .doubts import ShapeError, doubts_about_codes, doubts_about_spelling, stray_labels, transposition_hint
from .features import Covariates, covariate_notes, find_covariates, lacks_features, read_features
from .gaps import answered, filled, usable_rows, with_covariates
from .labels import alphabetical_note, yes_first_note
from .roles import apply_na, as_list, column_names, read_amounts, read_units
from .selection import (
    answers_only,
    check_level_count,
    check_not_padded,
    check_order,
    match_sites,
    varying,
    without_identifiers,
)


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
    dependence: Dependence = Dependence()  # noqa: RUF009 (immutable)
    kept: np.ndarray | None = None  # each row's place in the source, unless all rows are here
    ignoring: bool = False  # a missing cell is neither predicted nor a predictor
    doubts: tuple[str, ...] = ()  # those of the notes that a fit should raise as warnings
    covariates: Covariates | None = None  # the columns that y was made from, if some of them are categories

    @property
    def positions(self) -> np.ndarray:
        return np.arange(len(self.x)) if self.kept is None else self.kept

    @cached_property
    def has_gaps(self) -> bool:
        """Whether there are cells to sum out."""
        return not self.ignoring and bool(self.x.min() < 0)

    @property
    def is_one_row(self) -> bool:
        """Whether it is a single observation, such as one image."""
        return self.length == len(self.x) == 1

    @property
    def effective_n(self) -> float:
        """Kish's: the unweighted rows that would be as informative."""
        return self.n**2 / float(np.sum(self.counts * self.weights**2))

    @property
    def n(self) -> float:
        return float(self.counts.sum())

    @property
    def observation_weight(self) -> float:
        """One observation weighs 1, or less where counts are fractions, but never under 1e-9 of the total."""
        return max(min(float(self.counts.min()), 1), 1e-9 * self.n)

    @cached_property
    def unique_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each distinct x and y, those that lack the fewest cells first; and each row's kind."""
        x = np.packbits(self.x, axis=1) if max(self.coding.sizes) == 2 and self.x.min() >= 0 else self.x
        first, kind = distinct_rows(x) if self.y is None else distinct_rows(x, self.y)
        if not self.has_gaps:
            return first, kind
        order = np.argsort((self.x[first] < 0).sum(axis=1), kind="stable")
        return first[order], np.argsort(order)[kind]

    def merged(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
        """The distinct rows' x and y, with their sums of count·w and of count·w²."""
        first, kind = self.unique_rows
        sums = [np.bincount(kind, self.counts * self.weights**power) for power in (1, 2)]
        return self.x[first], None if self.y is None else self.y[first], sums[0], sums[1]

    @property
    def examples(self) -> np.ndarray:
        """Rows of states that include every row sum."""
        return filled(self.x)

    def imputed_sample(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
        """Rows like `merged`'s that are in memory and have nothing to sum out. They serve starts and scales."""
        x, *rest = self.merged()
        return (filled(x) if self.has_gaps else x), *rest  # type: ignore[return-value]

    def lacks(self, cells: Sequence[tuple[Sequence[int], Sequence[int]]]) -> np.ndarray:
        """Of the combinations of sites and states that the `imputed_sample` lacks, which the whole table does."""
        return np.ones(len(cells), bool)

    def warn_of_doubts(self) -> None:
        """Warn of each doubt about how the table was read."""
        for doubt in self.doubts:
            warn(doubt)

    def check_unchanged(self) -> None:
        """Refuse rows that have changed since the table was built. These are its own copy, so they cannot have."""

    def take(self, rows: np.ndarray, counts: np.ndarray) -> "Table":
        """These rows with these counts, under the same coding. Weights, clusters and y follow them."""
        weights = self.weights[rows]
        return replace(
            self,
            x=self.x[rows],
            counts=counts.astype(float),
            weights=weights / np.average(weights, weights=counts),
            y=None if self.y is None else self.y[rows],
            dependence=self.dependence.of_rows(rows),
            kept=self.positions[rows],
        )

    def recounted(self, counts: np.ndarray) -> "Table":
        """With a new count for each row, and without the rows whose count is 0."""
        return self.take(rows := np.flatnonzero(counts), counts[rows])

    def whole_counts(self, purpose: str) -> np.ndarray:
        if (self.counts % 1).any():
            raise InputError(f"{purpose} draws whole rows, but counts has fractions. If they are weights, say so.")
        return self.counts.astype(np.int64)

    def expanded(self, purpose: str) -> "Table":
        """With each row written out as often as it occurs."""
        counts = self.whole_counts(purpose)
        if self.n > max(len(counts), 10**7):
            raise InputError(f"{purpose} writes out every counted row, and the limit is 10 million; got {self.n:,.0f}.")
        return self.take(np.repeat(np.arange(len(counts)), counts), np.ones(int(self.n)))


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
    keeps_declared: bool = False,
    partial: bool = False,
    excerpt: bool = False,
    fewest_rows: int = 2,
    alike: Sequence[Sequence[int]] = (),
    columns: Any = None,
    ignore: Any = None,
    na: Any = None,
    levels: Any = None,
    counts: Any = None,
    weights: Any = None,
    y: Any = None,
    clusters: Any = None,
    strata: Any = None,
    lags: Any = None,
    small_sample: bool = False,
    missing: str = "drop",
    max_missing: int | None = None,
) -> Table:
    """Choose, code and check the columns, and drop incomplete rows. The keywords from `columns` on are `fit`'s.

    With `sizes` (and `labels`) the columns must match a given model. Without, the model will be made to fit them, and
    columns that it could not use are left out. `ordered` says that the order of the levels matters. With `partial`,
    a row is dropped only if all its cells are missing. An `excerpt` is some rows of a stream, with all its labels. The
    sites of each list in `alike` share one coding. With `keeps_declared`, a constant column that has `levels` stays.
    """
    notes = list(sheet.notes)
    roles = (counts, weights, y, clusters, strata)
    # A list of strings names y's columns, but labels each row's cluster.
    spoken_for = [*column_names(y), *(v for v in (counts, weights, clusters, strata) if isinstance(v, str))]
    sheet = apply_na(sheet, na, spare=spoken_for)
    count, weight = read_amounts(sheet, counts, "counts"), read_amounts(sheet, weights, "weights")
    lacks_y = lacks_features(sheet, y, levels)
    taken = {sheet.called(name)[0].name for name in [*as_list(ignore), *spoken_for]}
    chosen = [sheet.column(name) for name in as_list(columns)] if columns is not None else list(sheet.columns)
    if columns is not None and len({column.name for column in chosen}) < len(chosen):
        raise InputError(f"columns names a column twice: {listing(as_list(columns), 20)}.")
    # A Series taken from the table has its column's role.
    taken |= {v.name for v in roles if isinstance(getattr(v, "name", None), str) and columns is None}
    chosen = [column for column in chosen if column.name not in taken]
    live = (count > 0) & (weight > 0)
    if not live.all():
        notes += [f"Left out {plural(np.sum(weight == 0), 'row')} of weight 0."] if (weight == 0).any() else []
    if len(sheet) == 1 < fewest_rows and sizes is None and len(chosen) >= 10 and not chosen[0].named:
        raise ShapeError(
            f"The table has only one row, of {len(chosen):,} cells. If it is one image or network, pass a model whose "
            f"sites share their parameters, such as Ising({len(chosen)}, graph=…, tied=True), and not a model's name. "
            "If each cell is an observation, give each its own row."
        )
    if live.sum() < fewest_rows:
        raise InputError(f"The table has {'only one row' if live.any() else 'no rows'} to fit. It needs at least two.")

    if sizes is None:
        chosen = without_identifiers(chosen, sheet, notes) if columns is None else chosen
    else:
        chosen = match_sites(chosen, len(sizes), labels)
    offered = tuple(column.name for column in chosen)
    declared = _declared(sheet, chosen, levels, getattr(y, "columns", ()))
    chosen = answers_only(chosen, sizes or [most_levels] * len(chosen), ordered, declared, notes)
    spared = declared if keeps_declared else {}
    chosen = varying(chosen, _rows(live), "", notes, spared) if sizes is None else chosen
    sheet.check_distinct(chosen)
    if sizes is not None and not declared:
        check_not_padded(sheet, chosen, sizes)
    chosen = [respelled(column, declared[column.name]) if column.name in declared else column for column in chosen]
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
    if len(sheet) == fewest_rows == 1 and (blank := [repr(column.name) for column in chosen if column.codes[0] < 0]):
        raise ShapeError(
            f"The table has only one row, and its cells {listing(blank, 3)} are missing. One row must be complete. "
            "Make a model of the observed sites alone, such as one on their subgraph, and pass only their cells."
        )
    if partial or excerpt:
        keep = answered(np.any([column.codes >= 0 for column in chosen], axis=0), live, count, notes)
        keep = keep if excerpt or lacks_y is None else with_covariates(keep, lacks_y, count, notes)
    else:
        in_table = scale_levels(chosen, _rows(live)) if ordered else [observed_levels(c, _rows(live)) for c in chosen]
        states = max(sizes or [len(declared.get(c.name) or these) for c, these in zip(chosen, in_table, strict=True)])
        keep = usable_rows(chosen, states, lacks_y, live, count, missing, max_missing, notes)
    rows = _rows(keep)
    covariates = find_covariates(sheet, y, levels, rows)
    features, feature_names = read_features(sheet, y, covariates, rows)
    if sizes is None:
        chosen = (
            varying(chosen, rows, " in the complete rows" if missing == "drop" else " in the rows used", notes, spared)
            if keep.sum() < live.sum()
            else chosen
        )
        in_table = scale_levels(chosen, rows) if ordered else [observed_levels(column, rows) for column in chosen]
        found = [declared.get(column.name) or these for column, these in zip(chosen, in_table, strict=True)]
    else:
        free = [(column, q) for column, q in zip(chosen, sizes, strict=True) if column.name not in declared]
        inferred = iter(levels_for_sizes([column for column, _ in free], [q for _, q in free], _rows(live), ordered))
        found = [declared.get(column.name) or next(inferred) for column in chosen]
    for column, these, most in zip(chosen, found, sizes or [most_levels] * len(chosen), strict=True):
        if len(these) > most or (sizes and len(these) < most):
            raise InputError(f"levels gives {column.name!r} {len(these)} levels, but the model has {most} for it.")
        if ordered and column.name not in declared:
            check_order(sheet, column, these, notes)

    inferred_levels = {
        column.name: these
        for column, these in zip(chosen, found, strict=True)
        if not column.declared and column.name not in declared
    }
    # A file's value labels fix an order, but do not say that each of them is an answer.
    labelled = {c.name: these for c, these in zip(chosen, found, strict=True) if c.stored and c.name not in declared}
    doubts = doubts_about_codes(inferred_levels | labelled, sheet) + doubts_about_spelling(inferred_levels)
    covariate_doubts, remarks = covariate_notes(sheet, y, covariates, levels)
    doubts += covariate_doubts
    notes += remarks
    if not excerpt:
        strays, remarks = stray_labels(sheet, [c for c in chosen if c.name in inferred_levels], count * keep)
        doubts += strays
        notes += remarks
    if not partial:  # a latent model's parameters are probabilities, which have no signs
        notes += alphabetical_note(inferred_levels)
        notes += yes_first_note(
            {c.name: these for c, these in zip(chosen, found, strict=True) if c.name not in declared}
        )
    if sizes is None and not excerpt and (hint := transposition_hint(sheet, count[live].sum())):
        # A wide table may well be meant, and more surely so if its columns have names.
        (notes if any(column.named for column in chosen) else doubts).append(hint)
    notes += doubts

    coding = Coding(dict(zip(labels or [column.name for column in chosen], found, strict=True)))
    sampled = count
    count, weight = count[rows], weight[rows] / weight[rows].max()
    x = coded_states(coding, sheet, chosen, rows)
    units = {"clusters": clusters, "strata": strata}
    units = {role: read_units(sheet, given, role, keep, notes)[1] for role, given in units.items()}
    dependence = Dependence(**units, lags=lags, small_sample=bool(small_sample))
    dependence = checked_dependence(dependence, x, count, notes, sample=(keep, sampled))
    return Table(
        x,
        count,
        weight / np.average(weight, weights=count),
        features,
        coding,
        labels is not None or any(column.named for column in chosen),
        feature_names,
        offered,
        len(sheet),
        tuple(notes),
        dependence,
        None if keep.all() else np.flatnonzero(keep),
        missing == "ignore",
        tuple(doubts),
        covariates if any(covariates.values()) else None,
    )


def _rows(mask: np.ndarray) -> Any:
    return slice(None) if mask.all() else mask


def _declared(sheet: Sheet, chosen: list[Column], levels: Any, covariates: Any) -> dict[str, list[Level]]:
    if isinstance(levels, Mapping):
        own = {name: labels for name, labels in levels.items() if name in sheet.names or name not in covariates}
        return {sheet.column(name).name: declared_levels(name, labels) for name, labels in own.items()}
    return {} if levels is None else {column.name: declared_levels(column.name, levels) for column in chosen}
