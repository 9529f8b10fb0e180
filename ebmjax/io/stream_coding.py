"""A stream to a `StreamedTable`.

A first pass collects a row with each label of each column, and the one table builder codes those. A second writes all
rows' states to a temporary file, unless the source is already a mapped array of them.
"""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.building import build_table
from ..data.cells import key
from ..data.coding import Coding, coded_states, without_non_answers
from ..data.columns import Column, Sheet, column_of
from ..data.covariates import read_features
from ..data.dependence import Dependence, checked_dependence
from ..data.plausibility import covariate_code_warnings
from ..data.roles import apply_na, as_list, column_names, read_amounts, read_units, units_note
from ..data.spec import ModelNeeds, TableSpec
from ..data.streamed import StreamedTable, digest_of
from ..data.table import Table
from ..errors import InputError, plural
from ..limits import limits
from ..notes import Note, Topic, not_about
from ..pandas_labels import is_pandas
from .streams import Stream
from .writing import write_whole

_ROLES = ("counts", "weights", "y", "clusters", "strata")
_STEP = 2**20


class _Spool:
    """An array that grows in a nameless temporary file."""

    def __init__(self) -> None:
        self._file: Any = None

    def add(self, values: np.ndarray) -> None:
        try:
            if self._file is None:
                self._file, self._example = tempfile.TemporaryFile(buffering=0), values[:0].copy()  # noqa: SIM115
            write_whole(self._file, np.ascontiguousarray(values, self._example.dtype).reshape(-1).view(np.uint8))
        except OSError as error:
            raise InputError(
                f"Cannot keep the table's states in {tempfile.gettempdir()!r}: {error.strerror}. Set TMPDIR to a "
                "folder with more room."
            ) from None

    @property
    def is_empty(self) -> bool:
        return self._file is None or not self._file.tell()

    def array(self) -> Any:
        if self._file is None:
            return None
        with self._file:
            return np.asarray(np.memmap(self._file, self._example.dtype, "r+")).reshape(-1, *self._example.shape[1:])

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()


class _Reader:
    """One process's two passes over its pieces."""

    def __init__(self, stream: Stream, team: Any, na: Any, roles: dict[str, Any]) -> None:
        self.stream, self.team, self.na, self.roles = stream, team, na, roles
        self.named = [*column_names(roles["y"]), *(v for k, v in roles.items() if k != "y" and isinstance(v, str))]
        self.given = {k: v for k, v in roles.items() if v is not None and not set(column_names(v)) & set(self.named)}
        if self.given and team.size > 1 and not stream.own and stream._array(0, 1) is None:
            raise InputError(f"With files shared among processes, {next(iter(self.given))} must name a column.")

    def pieces(self) -> Iterator[tuple[Sheet, dict[str, Any], np.ndarray]]:
        """Each one's sheet, roles, and which rows have a count and a weight. Counts, weights and y are arrays."""
        stop = 0
        for start, sheet in self.stream._pieces(*self.team):
            sheet, stop = apply_na(sheet, self.na, spare=self.named), start + len(sheet)
            roles = self.roles | {name: np.asarray(values[start:stop]) for name, values in self.given.items()}
            if is_pandas(y := self.roles["y"]) and y.ndim == 2:  # whose columns name the features
                roles["y"] = y.iloc[start:stop]
            roles |= {name: read_amounts(sheet, roles[name], name) for name in ("counts", "weights")}
            roles["y"], roles["features"] = read_features(sheet, roles["y"])
            yield sheet, roles, (roles["counts"] > 0) & (roles["weights"] > 0)
        whole = self.stream._array(0, 1)
        for name, values in self.given.items():
            if len(values) != (length := stop if whole is None else len(whole)):
                raise InputError(f"{name} has {len(values):,} rows, but the table has {length:,}.")

    def witnesses(self, most: int) -> tuple[list[tuple[str, bool]], list[tuple[str, list[Any]]]]:
        """The columns; and the place and cells of the first rows, and of a few with each label, to `most` a column."""
        seen: dict[str, set[Any]] = {}
        found: list[tuple[str, list[Any]]] = []
        heading, self.whole, self.notes, self.whole_y = [], True, list[str](), True
        self.doubts: dict[str, None] = {}
        for sheet, roles, live in self.pieces():
            wanted = set() if found else set(np.flatnonzero(live)[:64].tolist())
            spared = {sheet.column(name).name for name in self.named}
            for column in (column for column in sheet.columns if column.name not in spared):
                known = seen.setdefault(column.name, set())
                for code, value in enumerate(column.values):
                    if len(known) >= most:
                        break
                    if key(value) not in known and (rows := (column.codes == code) & live).any():
                        known.add(key(value))
                        wanted.update(np.flatnonzero(rows)[:4].tolist())  # several, or it would pass for an id
            found += [(sheet.place(i), [(*c.values, None)[c.codes[i]] for c in sheet.columns]) for i in sorted(wanted)]
            heading = [(column.name, column.named) for column in sheet.columns]
            answers = [without_non_answers(column) if column.name not in spared else column for column in sheet.columns]
            self.whole &= bool(_complete(answers, roles["y"], live).all())
            self.whole_y &= roles["y"] is None or roles["y"].dtype.kind == "i"
            self.notes += [note for note in sheet.notes if note not in self.notes]
            for name in column_names(self.roles["y"]):
                self.doubts |= dict.fromkeys(covariate_code_warnings(name, sheet.column(name).values))
        if not found:
            raise InputError("There are no rows to fit. Among several processes, each needs a text file of its own.")
        return heading, found

    def code(self, table: Table, columns: list[str]) -> dict[str, Any]:
        """Fill `arrays`, and return this process's totals and its sample."""
        mapped, coding = self.stream._array(*self.team), table.coding
        as_is = self.whole and _holds_states(mapped, columns, coding)
        spools = {name: _Spool() for name in ("x", "kept", "keep", "all counts", *_ROLES)}
        numbers: dict[str, dict[str, int]] = {"clusters": {}, "strata": {}}
        length, dropped, self.features = 0, 0.0, None
        for sheet, roles, live in () if as_is and not (self.named or self.given) else self.pieces():
            chosen = [
                without_non_answers(sheet.column(n), levels) for n, levels in zip(columns, coding.values(), strict=True)
            ]
            keep = _complete(chosen, roles["y"], live)
            if not as_is:
                spools["x"].add(coded_states(coding, sheet, chosen, keep))
            for name, known in numbers.items():
                labels, codes = read_units(sheet, roles[name], name, keep, notes=[])  # noted once all are known
                if codes is not None:  # of all the rows, since a unit was sampled even if none of its rows is kept
                    spools[name].add(np.array([*(known.setdefault(label, len(known)) for label in labels), -1])[codes])
            if roles["y"] is not None:
                roles["y"] = roles["y"].astype(np.int32 if self.whole_y else float)
            for name in (name for name in ("counts", "weights", "y") if self.roles[name] is not None):
                spools[name].add(roles[name][keep])
            if not self.whole:
                spools["kept"].add(length + np.flatnonzero(keep))
                spools["keep"].add(keep)
                if self.roles["counts"] is not None:
                    spools["all counts"].add(roles["counts"])
            length, dropped = length + len(sheet), dropped + roles["counts"][live & ~keep].sum()
            self.features = roles["features"]
        if not as_is and spools["x"].is_empty:
            raise InputError("No row is complete. Leave out the columns with most blanks (--ignore).")
        self.arrays = {name: spool.array() for name, spool in spools.items()}
        x = self.arrays["x"] = np.asarray(mapped).view(np.int8) if as_is else self.arrays["x"]
        for name in ("counts", "weights"):
            self.arrays[name] = np.broadcast_to(1.0, len(x)) if self.arrays[name] is None else self.arrays[name]
        self.digest = digest_of(x) if as_is else None
        if self.whole:
            self.sampled = np.broadcast_to(True, len(x)), self.arrays["counts"]
        else:
            counted = self.roles["counts"] is not None
            self.sampled = self.arrays["keep"], self.arrays["all counts"] if counted else np.broadcast_to(1.0, length)
        self.notes += [note for name, known in numbers.items() for note in units_note(known, name)]
        count, weight, y = (self.arrays[name] for name in ("counts", "weights", "y"))
        wanted = max(limits().sampled_cells // (x.shape[1] + (0 if y is None else y[0].size)), limits().sampled_rows)
        rows = _telling_rows(x, coding.sizes, wanted // self.team.size + 1)
        spans = [slice(start, start + _STEP) for start in range(0, len(x), _STEP)]
        return {
            "powers": sum(np.array([count[s] @ weight[s] ** power for power in range(3)]) for s in spans),
            "least": float(count.min()),
            "dropped": dropped,
            "length": length or len(x),
            "sample": (x[rows], None if y is None else y[rows], count[rows] * weight[rows]),
            "notes": self.notes,
            "doubts": list(self.doubts),
        }


def _holds_states(array: np.ndarray | None, columns: list[str], coding: Coding) -> bool:
    """Whether the array is already what a temporary file would be."""
    if array is None or array.ndim != 2 or array.dtype not in (bool, np.int8, np.uint8) or not array.flags.c_contiguous:
        return False
    in_order = columns == [f"x{i}" for i in range(array.shape[1])]
    return in_order and all(labels == tuple(range(len(labels))) and len(labels) < 128 for labels in coding.values())


def _complete(columns: Sequence[Column], y: np.ndarray | None, live: np.ndarray) -> np.ndarray:
    keep = live if y is None else live & ~np.isnan(y.reshape(len(y), -1)).any(axis=1)
    return np.all([keep, *(column.codes >= 0 for column in columns if column.codes.min() < 0)], axis=0)


def _telling_rows(x: np.ndarray, sizes: Sequence[int], count: int) -> np.ndarray:
    """About that many at random, and one with each state of each column and with each row sum."""
    rows = np.random.default_rng(0).choice(len(x), min(count, len(x)), replace=False)
    unseen = {(i, a) for i, q in enumerate(sizes) for a in np.setdiff1d(range(q), x[rows, i]).tolist()}
    sums: dict[int, int] = {}
    for start in range(0, len(x), step := max(2**22 // x.shape[1], 1)):
        part = x[start : start + step]
        values, first = np.unique(part.sum(axis=1, dtype=np.int32), return_index=True)
        sums = dict(zip(values.tolist(), (start + first).tolist(), strict=True)) | sums
        for i, a in [(i, a) for i, a in unseen if a in part[:, i]]:
            rows = np.append(rows, start + np.argmax(part[:, i] == a))
            unseen.remove((i, a))
    return np.union1d(rows, list(sums.values()))


def build_streamed_table(stream: Stream, spec: TableSpec, needs: ModelNeeds, team: Any) -> StreamedTable:
    """As `build_table` does. `team` is the engine's `Processes`."""
    if spec.missing != "drop" or spec.max_missing is not None:
        raise InputError("A streamed table drops its incomplete rows. To use them, fit the table in memory.")
    roles = spec.roles
    lags, small_sample = spec.lags, bool(spec.small_sample)
    if team.size > 1 and any(v is not None for v in (roles["clusters"], roles["strata"], lags, small_sample or None)):
        raise InputError(
            "Clusters, strata, lags and small_sample need all the rows in each process. Do not stream them."
        )
    reader = _Reader(stream, team, spec.na, roles)
    most = max(needs.sizes or [0]) + 200
    headings, found = zip(*team.each(lambda: reader.witnesses(most)), strict=True)
    if len(set(map(tuple, headings))) > 1:
        raise InputError("The processes' files have different columns. Give each the same, in the same order.")
    places, cells = zip(*(row for rows in found for row in rows), strict=True)
    pairs = zip(headings[0], zip(*cells, strict=True), strict=True)
    sheet = Sheet(
        tuple(replace(column_of(own), name=name, named=named) for (name, named), own in pairs), places.__getitem__
    )
    excerpt_spec = TableSpec(columns=spec.columns, ignore=[*as_list(spec.ignore), *reader.named], levels=spec.levels)
    try:
        table = build_table(sheet, excerpt_spec, needs, is_excerpt=True)
    except InputError as error:
        raise InputError(f"{error} (Any counts here are from a sample of the stream.)") from None
    columns = list(table.offered if needs.sizes else table.coding)
    parts = team.each(lambda: reader.code(table, columns))

    arrays, (n, mass, squares) = reader.arrays, np.sum([part["powers"] for part in parts], axis=0)
    count, weight = arrays["counts"], arrays["weights"]
    masses = [count, count]
    if roles["weights"] is not None:
        weight *= n / mass
        spools = _Spool(), _Spool()
        for start in range(0, len(count), _STEP):
            for power, spool in enumerate(spools, 1):
                spool.add(count[start : start + _STEP] * weight[start : start + _STEP] ** power)
        masses = [spool.array() for spool in spools]
    notes = [*dict.fromkeys(note for part in parts for note in part["notes"])]
    doubts = [*dict.fromkeys(doubt for part in parts for doubt in part["doubts"])]
    notes += doubts
    notes += not_about(table.notes, Topic.BLANK_ROWS)
    if dropped := sum(part["dropped"] for part in parts):
        finding = f"Used {n:,.10g} of {plural(n + dropped, 'row')}, and dropped {dropped:,.10g} with missing cells."
        notes.append(Note(finding, topic=Topic.DROPPED_ROWS))
    dependence = Dependence(arrays["clusters"], arrays["strata"], lags, small_sample)
    dependence = checked_dependence(dependence, arrays["x"], count, notes, sample=reader.sampled)
    sample = tuple(
        None if a[0] is None else np.concatenate(a) for a in zip(*(part["sample"] for part in parts), strict=True)
    )
    own = {"x": arrays["x"], "counts": count, "weights": weight, "y": arrays["y"], "kept": arrays["kept"]}
    own |= {"features": reader.features, "notes": tuple(notes), "dependence": dependence}
    return StreamedTable(
        **{name: getattr(table, name) for name in ("coding", "named", "offered")},
        **own,
        length=sum(part["length"] for part in parts),
        warnings=(*doubts, *table.warnings),
        team=team,
        digest=reader.digest,
        sums=(float(n), float(squares * (n / mass) ** 2), min(part["least"] for part in parts)),
        masses=(masses[0], masses[1]),
        sample=sample,  # type: ignore[arg-type]
    )
