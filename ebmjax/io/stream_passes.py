"""One process's two passes over its share of a stream.

The first pass collects an excerpt that has every label of every column, from which the coding is found. The second
writes the states of all the rows to a temporary file, unless the source is already an array of those states.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..data.cells import key
from ..data.coding import Coding, coded_states, without_non_answers
from ..data.columns import Column, Sheet
from ..data.covariates import read_features
from ..data.plausibility import covariate_code_warnings
from ..data.roles import alike_labels_note, apply_na, column_names, read_amounts, read_groups
from ..data.spec import TableSpec
from ..data.streamed import Digest, digest_of
from ..errors import InputError
from ..keywords import Keyword
from ..pandas_labels import is_pandas
from .streams import Stream
from .writing import write_whole

_LEADING_ROWS = 64  # The excerpt always has this many of the first rows.
_ROWS_PER_LABEL = 4  # If each label had one row in the excerpt, a column could pass for an identifier.


class DiskArray:
    """An array that grows along its first axis, in a nameless temporary file."""

    def __init__(self) -> None:
        self._file: Any = None

    def extend(self, rows: np.ndarray) -> None:
        """Add rows to the end. The first call fixes the dtype and the shape of a row."""
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed by `finish` or `__del__`)
                self._dtype = rows.dtype
                self._row_shape = rows.shape[1:]
            write_whole(self._file, np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8))
        except OSError as error:
            raise InputError(
                f"Cannot keep the table's states in {tempfile.gettempdir()!r}: {error.strerror}. Set TMPDIR to a "
                "folder with more room."
            ) from None

    @property
    def is_empty(self) -> bool:
        """True if no row has been added."""
        return self._file is None or not self._file.tell()

    def finish(self) -> np.ndarray:
        """The array, mapped into memory. No more rows can be added."""
        with self._file:
            return np.asarray(np.memmap(self._file, self._dtype, "r+")).reshape(-1, *self._row_shape)

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()


class Piece(NamedTuple):
    """Some rows of a stream. `groups` has their clusters and strata, each as None, a column's name or an array."""

    sheet: Sheet
    counts: np.ndarray
    weights: np.ndarray
    y: np.ndarray | None
    features: tuple[str, ...] | None
    groups: dict[str, Any]

    @property
    def weighted(self) -> np.ndarray:
        """True for each row whose count and weight are both positive."""
        return (self.counts > 0) & (self.weights > 0)

    def usable_rows(self, columns: Sequence[Column]) -> np.ndarray:
        """True for each weighted row that has its y, and has a value in each of these columns."""
        usable = self.weighted
        if self.y is not None:
            usable &= ~np.isnan(self.y.reshape(len(self.y), -1)).any(axis=1)
        for column in columns:
            if column.codes.min() < 0:
                usable &= column.codes >= 0
        return usable


@dataclass
class Excerpt:
    """What the first pass finds.

    Attributes:
        heading: each column's name, and whether the source gave that name.
        rows: the cells of the first rows, and of a few rows with each label of each column.
        places: where each of those rows is, in words.
        is_complete: True if no row of the process's whole share can be dropped.
        is_y_integer: True if y holds integers throughout that share.
    """

    heading: list[tuple[str, bool]] = field(default_factory=list)
    rows: list[list[Any]] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    is_complete: bool = True
    is_y_integer: bool = True
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class CodedRows:
    """What the second pass makes of a process's rows. The arrays are on disk.

    Attributes:
        x, counts, weights, y: the arrays of the rows that are used. The weights are not yet scaled.
        kept: each of those rows' number in the source, or None if no row could be dropped.
        is_kept, source_counts, clusters, strata: arrays for all the source's rows, since a cluster was sampled even if
            none of its rows is used.
        dropped: the sum of the counts of the rows that were dropped for missing cells.
        digest: the digest of x, if x is the user's own array.
    """

    x: np.ndarray
    counts: np.ndarray
    weights: np.ndarray
    y: np.ndarray | None
    features: tuple[str, ...] | None
    kept: np.ndarray | None
    is_kept: np.ndarray
    source_counts: np.ndarray
    clusters: np.ndarray | None
    strata: np.ndarray | None
    dropped: float
    digest: Digest | None
    notes: list[str]


class StreamShare:
    """The share of a stream that process number `rank` of `size` reads."""

    def __init__(self, stream: Stream, spec: TableSpec, rank: int, size: int) -> None:
        self._stream = stream
        self._spec = spec
        self._rank = rank
        self._size = size
        # The roles that were given as a value for each row, and not as the names of columns.
        self._role_arrays = {
            role: given
            for role, given in spec.roles.items()
            if given is not None and not set(column_names(given)) & set(spec.role_columns)
        }
        if self._role_arrays and size > 1 and not stream.is_local and stream.single_array() is None:
            raise InputError(f"With files shared among processes, {next(iter(self._role_arrays))} must name a column.")

    def _pieces(self) -> Iterator[Piece]:
        spec = self._spec
        stop = 0
        for start, sheet in self._stream.read_pieces(self._rank, self._size):
            sheet = apply_na(sheet, spec.na, spare=spec.role_columns)
            stop = start + len(sheet)
            roles = spec.roles | {role: np.asarray(values[start:stop]) for role, values in self._role_arrays.items()}
            if is_pandas(spec.y) and spec.y.ndim == 2:  # It stays a DataFrame, since its columns name the features.
                roles["y"] = spec.y.iloc[start:stop]
            counts = read_amounts(sheet, roles["counts"], "counts")
            weights = read_amounts(sheet, roles["weights"], "weights")
            y, features = read_features(sheet, roles["y"])
            yield Piece(sheet, counts, weights, y, features, {role: roles[role] for role in ("clusters", "strata")})
        whole_array = self._stream.single_array()
        length = stop if whole_array is None else len(whole_array)
        for role, values in self._role_arrays.items():
            if len(values) != length:
                raise InputError(f"{role} has {len(values):,} rows, but the table has {length:,}.")

    def collect_excerpt(self, most_labels: int) -> Excerpt:
        """The first pass. It stops looking for a column's labels once it has `most_labels` of them."""
        excerpt = Excerpt()
        labels_seen: dict[str, set[Any]] = defaultdict(set)
        for piece in self._pieces():
            sheet = piece.sheet
            weighted = piece.weighted
            role_names = {sheet.column(name).name for name in self._spec.role_columns}
            wanted = set() if excerpt.rows else set(np.flatnonzero(weighted)[:_LEADING_ROWS].tolist())
            for column in sheet.columns:
                if column.name not in role_names:
                    wanted.update(_rows_with_new_labels(column, weighted, labels_seen[column.name], most_labels))
            for row in sorted(wanted):
                excerpt.places.append(sheet.place(row))
                excerpt.rows.append([(*column.values, None)[column.codes[row]] for column in sheet.columns])
            excerpt.heading = [(column.name, column.named) for column in sheet.columns]

            answers = [column if column.name in role_names else without_non_answers(column) for column in sheet.columns]
            excerpt.is_complete &= bool(piece.usable_rows(answers).all())
            excerpt.is_y_integer &= piece.y is None or piece.y.dtype.kind == "i"
            excerpt.notes += sheet.notes
            for name in column_names(self._spec.y):
                excerpt.warnings += covariate_code_warnings(name, sheet.column(name).values)
        if not excerpt.rows:
            raise InputError("There are no rows to fit. Among several processes, each needs a text file of its own.")
        return excerpt

    def code_rows(self, names: list[str], coding: Coding, excerpt: Excerpt) -> CodedRows:
        """The second pass. It codes the columns with these names, in this order, and drops the incomplete rows."""
        source_array = self._stream.single_array(self._rank, self._size)
        is_coded = excerpt.is_complete and _holds_states(source_array, names, coding)
        has_roles = any(given is not None for given in self._spec.roles.values())
        on_disk: dict[str, DiskArray] = defaultdict(DiskArray)
        group_numbers: dict[str, dict[str, int]] = {"clusters": {}, "strata": {}}
        length = 0
        dropped = 0.0
        features = None
        for piece in self._pieces() if has_roles or not is_coded else ():
            pairs = zip(names, coding.values(), strict=True)
            columns = [without_non_answers(piece.sheet.column(name), levels) for name, levels in pairs]
            keep = piece.usable_rows(columns)
            if not is_coded:
                on_disk["x"].extend(coded_states(coding, piece.sheet, columns, keep))
            arrays = _numbered_groups(piece, keep, group_numbers) | self._row_arrays(piece, keep, excerpt, length)
            for name, array in arrays.items():
                on_disk[name].extend(array)
            length += len(piece.sheet)
            dropped += piece.counts[piece.weighted & ~keep].sum()
            features = piece.features
        if not is_coded and on_disk["x"].is_empty:
            raise InputError(f"No row is complete. Leave out the columns with most blanks, with {Keyword('ignore')}.")

        arrays = {name: array.finish() for name, array in on_disk.items()}
        x = np.asarray(source_array).view(np.int8) if is_coded else arrays["x"]
        ones = np.broadcast_to(1.0, len(x))
        is_kept = arrays.get("is_kept", np.broadcast_to(True, len(x)))
        all_counts = arrays.get("counts" if excerpt.is_complete else "source_counts")
        return CodedRows(
            x=x,
            counts=arrays.get("counts", ones),
            weights=arrays.get("weights", ones),
            y=arrays.get("y"),
            features=features,
            kept=arrays.get("kept"),
            is_kept=is_kept,
            source_counts=np.broadcast_to(1.0, len(is_kept)) if all_counts is None else all_counts,
            clusters=arrays.get("clusters"),
            strata=arrays.get("strata"),
            dropped=dropped,
            digest=digest_of(x) if is_coded else None,
            notes=[note for role, labels in group_numbers.items() for note in alike_labels_note(labels, role)],
        )

    def _row_arrays(self, piece: Piece, keep: np.ndarray, excerpt: Excerpt, rows_before: int) -> dict[str, np.ndarray]:
        """The piece's part of each array of `CodedRows` that needs storing, other than x and the groups."""
        arrays = {}
        if self._spec.counts is not None:
            arrays["counts"] = piece.counts[keep]
        if self._spec.weights is not None:
            arrays["weights"] = piece.weights[keep]
        if piece.y is not None:
            arrays["y"] = piece.y.astype(np.int32 if excerpt.is_y_integer else float)[keep]
        if not excerpt.is_complete:
            arrays["kept"] = rows_before + np.flatnonzero(keep)
            arrays["is_kept"] = keep
            if self._spec.counts is not None:
                arrays["source_counts"] = piece.counts
        return arrays


def _rows_with_new_labels(column: Column, weighted: np.ndarray, seen: set[Any], most_labels: int) -> list[int]:
    """A few weighted rows for each of the column's labels whose key is not yet in `seen`. Those keys are added."""
    rows = []
    for code, value in enumerate(column.values):
        if len(seen) >= most_labels:
            break
        if key(value) in seen:
            continue
        has_label = (column.codes == code) & weighted
        if has_label.any():
            seen.add(key(value))
            rows += np.flatnonzero(has_label)[:_ROWS_PER_LABEL].tolist()
    return rows


def _numbered_groups(piece: Piece, keep: np.ndarray, numbers: dict[str, dict[str, int]]) -> dict[str, np.ndarray]:
    """Each row's cluster and stratum, or −1. `numbers` has those of the labels seen so far, and gains the new ones."""
    arrays = {}
    for role, number_of in numbers.items():
        labels, codes = read_groups(piece.sheet, piece.groups[role], role, keep, notes=[])  # Notes wait for all labels.
        if codes is not None:
            label_numbers = [number_of.setdefault(label, len(number_of)) for label in labels]
            arrays[role] = np.array([*label_numbers, -1])[codes]
    return arrays


def _holds_states(array: np.ndarray | None, names: list[str], coding: Coding) -> bool:
    """True if the array's bytes are already the states of the named columns, so that no copy of them is needed."""
    if array is None or array.ndim != 2 or array.dtype not in (bool, np.int8, np.uint8) or not array.flags.c_contiguous:
        return False
    has_all_in_order = names == [f"x{i}" for i in range(array.shape[1])]
    labels_are_states = all(labels == tuple(range(len(labels))) for labels in coding.values())
    return has_all_in_order and labels_are_states and max(coding.sizes) <= np.iinfo(np.int8).max
