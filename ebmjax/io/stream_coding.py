"""Builds a `StreamedTable`. Each process makes two passes over its share of the stream, and they pool the results."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..data.building import build_table
from ..data.columns import Sheet
from ..data.dependence import Dependence, checked_dependence
from ..data.in_memory import column_of
from ..data.roles import as_list
from ..data.spec import ModelNeeds, TableSpec
from ..data.streamed import StreamedTable
from ..data.table import Table
from ..errors import InputError, plural
from ..keywords import Keyword
from ..limits import limits
from ..notes import Note, Topic, not_about
from .stream_passes import CodedRows, DiskArray, Excerpt, StreamShare
from .streams import Stream

_ROWS_AT_A_TIME = 2**20
_CELLS_AT_A_TIME = 2**22
# The excerpt has up to this many more labels of a column than the model takes: enough to show an error or an id.
_SPARE_LABELS = 200


class _Totals(NamedTuple):
    """What one process tells the others about its coded rows."""

    weight_sums: np.ndarray  # Σ count, Σ count·w and Σ count·w²
    least_count: float
    dropped: float
    length: int
    sample: tuple[np.ndarray, np.ndarray | None, np.ndarray]  # the x, y and count·w of some rows
    notes: list[str]


def build_streamed_table(stream: Stream, spec: TableSpec, needs: ModelNeeds, processes: Any) -> StreamedTable:
    """This process's part of the table that `build_table` would make. All the `Processes` must make the same call."""
    _check_streamable(spec, processes.size)
    share = StreamShare(stream, spec, processes.rank, processes.size)
    most_labels = max(needs.sizes or [0]) + _SPARE_LABELS
    excerpts: list[Excerpt] = processes.each(lambda: share.collect_excerpt(most_labels))
    excerpt_table = _code_excerpts(excerpts, spec, needs)
    coding = excerpt_table.coding
    names = list(excerpt_table.offered if needs.sizes else coding)
    rows: CodedRows

    def code_share() -> _Totals:
        nonlocal rows
        rows = share.code_rows(names, coding, excerpts[processes.rank])
        return _totals(rows, coding.sizes, processes.size)

    totals: list[_Totals] = processes.each(code_share)
    n, total_weight, total_squared_weight = np.sum([part.weight_sums for part in totals], axis=0)
    row_weights = (rows.counts, rows.counts)
    if spec.weights is not None:
        np.multiply(rows.weights, n / total_weight, out=rows.weights)
        row_weights = (_weighted_counts(rows, 1), _weighted_counts(rows, 2))

    warnings = _distinct(excerpt.warnings for excerpt in excerpts)
    notes = _distinct(excerpt.notes + part.notes for excerpt, part in zip(excerpts, totals, strict=True))
    notes += warnings
    notes += not_about(excerpt_table.notes, Topic.BLANK_ROWS)
    if dropped := sum(part.dropped for part in totals):
        finding = f"Used {n:,.10g} of {plural(n + dropped, 'row')}, and dropped {dropped:,.10g} with missing cells."
        notes.append(Note(finding, topic=Topic.DROPPED_ROWS))
    design = Dependence(rows.clusters, rows.strata, spec.lags, bool(spec.small_sample))
    dependence = checked_dependence(design, rows.x, rows.counts, notes, sample=(rows.is_kept, rows.source_counts))
    return StreamedTable(
        x=rows.x,
        counts=rows.counts,
        weights=rows.weights,
        y=rows.y,
        coding=coding,
        named=excerpt_table.named,
        features=rows.features,
        offered=excerpt_table.offered,
        length=sum(part.length for part in totals),
        notes=tuple(notes),
        dependence=dependence,
        kept=rows.kept,
        warnings=(*warnings, *excerpt_table.warnings),
        processes=processes,
        total_count=float(n),
        total_squared_weight=float(total_squared_weight * (n / total_weight) ** 2),
        least_count=min(part.least_count for part in totals),
        row_weights=row_weights,
        sample=_pooled_sample(totals),
        digest=rows.digest,
    )


def _check_streamable(spec: TableSpec, process_count: int) -> None:
    if spec.missing != "drop" or spec.max_missing is not None:
        raise InputError("A streamed table drops its incomplete rows. To use them, fit the table in memory.")
    has_design = spec.small_sample or any(given is not None for given in (spec.clusters, spec.strata, spec.lags))
    if process_count > 1 and has_design:
        raise InputError(
            f"Clusters, strata, lags and {Keyword('small_sample')} need all the rows in each process. Do not stream "
            "them."
        )


def _code_excerpts(excerpts: Sequence[Excerpt], spec: TableSpec, needs: ModelNeeds) -> Table:
    """The table of all the processes' excerpts together, which has the columns and the coding of the whole stream."""
    heading = excerpts[0].heading
    if any(excerpt.heading != heading for excerpt in excerpts):
        raise InputError("The processes' files have different columns. Give each the same, in the same order.")
    places = [place for excerpt in excerpts for place in excerpt.places]
    cells_by_column = zip(*(row for excerpt in excerpts for row in excerpt.rows), strict=True)
    columns = tuple(
        replace(column_of(cells), name=name, named=named)
        for (name, named), cells in zip(heading, cells_by_column, strict=True)
    )
    variables = TableSpec(columns=spec.columns, ignore=[*as_list(spec.ignore), *spec.role_columns], levels=spec.levels)
    try:
        return build_table(Sheet(columns, places.__getitem__), variables, needs, is_excerpt=True)
    except InputError as error:
        raise InputError(f"{error} (Any counts here are from a sample of the stream.)") from None


def _spans(rows: int) -> list[slice]:
    return [slice(start, start + _ROWS_AT_A_TIME) for start in range(0, rows, _ROWS_AT_A_TIME)]


def _totals(rows: CodedRows, sizes: Sequence[int], process_count: int) -> _Totals:
    weight_sums = np.zeros(3)
    for span in _spans(len(rows.x)):
        weight_sums += [rows.counts[span] @ rows.weights[span] ** power for power in range(3)]
    cells_in_row = rows.x.shape[1] + (0 if rows.y is None else rows.y[0].size)
    sample_size = max(limits().sampled_cells // cells_in_row, limits().sampled_rows)
    sampled = _representative_rows(rows.x, sizes, sample_size // process_count + 1)
    sampled_y = None if rows.y is None else rows.y[sampled]
    sample = (rows.x[sampled], sampled_y, rows.counts[sampled] * rows.weights[sampled])
    return _Totals(weight_sums, float(rows.counts.min()), rows.dropped, len(rows.is_kept), sample, rows.notes)


def _representative_rows(x: np.ndarray, sizes: Sequence[int], count: int) -> np.ndarray:
    """The numbers of `count` random rows, and of more so that each column's every state and every row sum occurs."""
    rows = np.random.default_rng(0).choice(len(x), min(count, len(x)), replace=False)
    unseen = set()
    for site, size in enumerate(sizes):
        unseen |= {(site, state) for state in np.setdiff1d(range(size), x[rows, site]).tolist()}
    first_row_by_sum: dict[int, int] = {}
    step = max(_CELLS_AT_A_TIME // x.shape[1], 1)
    for start in range(0, len(x), step):
        part = x[start : start + step]
        row_sums, first_rows = np.unique(part.sum(axis=1, dtype=np.int32), return_index=True)
        for row_sum, row in zip(row_sums.tolist(), first_rows.tolist(), strict=True):
            first_row_by_sum.setdefault(row_sum, start + row)
        for site, state in list(unseen):
            if state in part[:, site]:
                rows = np.append(rows, start + np.argmax(part[:, site] == state))
                unseen.remove((site, state))
    return np.union1d(rows, list(first_row_by_sum.values()))


def _weighted_counts(rows: CodedRows, power: int) -> np.ndarray:
    """count·w^power for each row, in an array on disk."""
    result = DiskArray()
    for span in _spans(len(rows.x)):
        result.extend(rows.counts[span] * rows.weights[span] ** power)
    return result.finish()


def _pooled_sample(totals: Sequence[_Totals]) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    x, y, weights = zip(*(part.sample for part in totals), strict=True)
    return np.concatenate(x), None if y[0] is None else np.concatenate(y), np.concatenate(weights)


def _distinct(lists: Iterable[list[str]]) -> list[str]:
    """The notes of all the lists in order, each only once."""
    return list(dict.fromkeys(note for notes in lists for note in notes))
