"""Results to standard output, and notes to standard error."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from ..errors import InputError, collected_warnings, printable


def check_outputs(outputs: dict[str, str | None], inputs: list[str | None]) -> None:
    """Find a bad path before the work. `outputs` are by flag."""
    from ..io.writing import EXPORT_FORMATS, FIGURE_FORMATS, check_writable, file_format

    formats = {"csv": ("csv",), "edges": EXPORT_FORMATS, "plot": FIGURE_FORMATS, "check": FIGURE_FORMATS}
    given = {flag: path for flag, path in outputs.items() if path is not None}
    for flag, path in given.items():
        check_writable(path, sparing=inputs)
        if flag in formats:
            file_format(path, formats[flag], f"--{flag}")
    if len({Path(path).resolve() for path in given.values()}) < len(given):
        raise InputError("Two outputs have the same path. Give each its own.")


def strict(value: Any) -> Any:
    """A number as JSON can hold it: null in place of NaN and infinity."""
    return float(value) if math.isfinite(value) else None


def plain(value: Any) -> Any:
    """Nested lists and dicts with `strict` numbers."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None or isinstance(value, str | int) else strict(value)


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, allow_nan=False), flush=True)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"Note: {printable(note)}", file=sys.stderr)


def print_csv(names: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    from ..io.writing import write_rows

    write_rows(sys.stdout, names, rows)


@contextmanager
def using(fit: Any) -> Iterator[Callable[..., list[str]]]:
    """Around the use of a saved fit: gives a function that adds and lists notes, and prints them at the end.

    Warnings become notes. With one, or with a fit that did not converge, the exit code is 3.
    """
    added = [] if fit.converged else [f"This fit ended as {fit.status}, so results from it are not trustworthy."]
    with collected_warnings() as doubts:

        def notes(*more: str) -> list[str]:
            added.extend(more)
            return added + doubts

        yield notes
    print_notes(notes())
    if doubts or not fit.converged:
        raise typer.Exit(3)
