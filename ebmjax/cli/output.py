"""Prints results to standard output and notes to standard error, and checks the paths of output files."""

import json
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import typer

from ..errors import InputError, collected_warnings, printable

UNTRUSTWORTHY = 3  # the exit code of a result that was printed, but should not be relied on


def check_outputs(outputs: dict[str, str | None], inputs: list[str | None]) -> None:
    """Refuse a bad output path before any work is done. The keys of `outputs` are the flags' names."""
    from ..io.writing import EXPORT_FORMATS, FIGURE_FORMATS, check_writable, file_format

    formats = {"csv": ("csv",), "edges": EXPORT_FORMATS, "plot": FIGURE_FORMATS, "check": FIGURE_FORMATS}
    given = {flag: path for flag, path in outputs.items() if path is not None}
    for flag, path in given.items():
        check_writable(path, sparing=inputs)
        if flag in formats:
            file_format(path, formats[flag], f"--{flag}")
    if len({Path(path).resolve() for path in given.values()}) < len(given):
        raise InputError("Two outputs have the same path. Give each its own.")


def json_number(value: Any) -> float | None:
    """A number as JSON can hold it, with None in place of NaN and infinity."""
    return float(value) if math.isfinite(value) else None


def json_ready(value: Any) -> Any:
    """Nested lists and dicts, with `json_number` applied to every number that is not an integer."""
    if isinstance(value, dict):
        return {name: json_ready(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    return value if value is None or isinstance(value, str | int) else json_number(value)


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(json_ready(result), allow_nan=False), flush=True)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"Note: {printable(note)}", file=sys.stderr)


def print_csv(names: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    from ..io.writing import write_rows

    write_rows(sys.stdout, names, rows)


def frame_rows(frame: Any) -> list[dict[str, Any]]:
    """A DataFrame's rows, each as a dict that starts with its index."""
    return frame.reset_index().to_dict("records")


def rows_of(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Named columns of equal length as rows, each a dict by those names."""
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def table_text(title: str, rows: list[dict[str, Any]]) -> str:
    """A title, and under it the rows as a table with aligned columns."""
    from ..results.estimates import aligned, cell

    def cell_text(name: str, value: Any) -> str:
        return cell(name, value) if isinstance(value, float) else printable(value)

    if not rows:
        return title
    columns = [[name, *(cell_text(name, row[name]) for row in rows)] for name in rows[0]]
    return "\n".join([title, "", *aligned(columns)])


@dataclass
class Printout:
    """What a command has found so far, both as text and as JSON.

    Attributes:
        texts: the sections of the text.
        record: the JSON object.
        notes_first: True if the notes are printed before the text, since after a long text they would be missed.
        results: the results of further analyses, for a report.
    """

    texts: list[str]
    record: dict[str, Any]
    notes: list[str]
    notes_first: bool = False
    results: list[Any] = field(default_factory=list)

    def add_notes(self, notes: Iterable[str]) -> None:
        """Add the notes that are not here already."""
        self.notes += [note for note in dict.fromkeys(notes) if note not in self.notes]

    @contextmanager
    def printed_at_end(self, as_json: bool) -> Iterator[None]:
        """Print everything when the scope ends, with any warnings as notes.

        It is printed even after an error, so that the result is not lost when a file cannot be written.
        """
        with collected_warnings() as warnings:
            try:
                yield
            finally:
                self.add_notes(warning for warning in warnings if warning not in map(printable, self.notes))
                if self.notes_first:
                    print_notes(self.notes)
                if as_json:
                    print_json(self.record | {"notes": self.notes})
                else:
                    print(*self.texts, sep="\n\n", flush=True)
                if not self.notes_first:
                    print_notes(self.notes)


@dataclass
class UsageNotes:
    """The notes on one use of a saved fit: the command's own `remarks`, and the `warnings` that were raised."""

    remarks: list[str]
    warnings: list[str]

    def all(self) -> list[str]:
        return self.remarks + self.warnings


@contextmanager
def using_saved_fit(fit: Any) -> Iterator[UsageNotes]:
    """Gather notes while a saved fit is used, and print them at the end.

    The command then exits as `UNTRUSTWORTHY` if there was a warning, or if the fit failed. To stop early is no failure.
    """
    from ..fitting.result.fit import ended_as_asked

    is_sound = ended_as_asked(fit)
    remarks = [] if is_sound else [f"This fit ended as {fit.status}, so results from it are not trustworthy."]
    with collected_warnings() as warnings:
        notes = UsageNotes(remarks, warnings)
        yield notes
    print_notes(notes.all())
    if warnings or not is_sound:
        raise typer.Exit(UNTRUSTWORTHY)
