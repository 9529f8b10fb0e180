"""Writing a file whole or not at all, and writing CSV that is safe to open in a spreadsheet."""

import codecs
import csv
import io
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from ..errors import InputError, inert
from .partial_files import replacing

FIGURE_FORMATS = ("png", "pdf", "svg")
EXPORT_FORMATS = ("csv", "graphml")

PathLike = str | os.PathLike[str]


def _unwritable(path: PathLike, reason: object) -> InputError:
    return InputError(f"Cannot write {str(path)!r}: {reason}. Choose another path; no earlier file was changed.")


def _resolved_target(path: PathLike) -> Path:
    """The absolute path, with links followed. Anything that is there already must be a writable, regular file."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise _unwritable(path, "it is a folder" if target.is_dir() else "it is not a regular file")
    if target.exists() and not os.access(target, os.W_OK):
        raise _unwritable(path, "it is read-only")
    return target


def check_writable(path: PathLike, sparing: Iterable[PathLike | None] = ()) -> None:
    """Refuse an unwritable path before a long fit, and not after it. The path must be none of the inputs `sparing`."""
    for source in sparing:
        if source is not None and os.path.exists(path) and os.path.exists(source) and os.path.samefile(path, source):
            raise InputError(f"The output would overwrite the input {str(source)!r}. Choose another path.")
    try:
        tempfile.TemporaryFile(dir=_resolved_target(path).parent).close()
    except OSError as error:
        raise _unwritable(path, error.strerror) from None


def file_format(path: PathLike, formats: Sequence[str], what: str) -> str:
    """The format that the path's ending names, which must be one of `formats`. An error calls the content `what`."""
    ending = Path(path).suffix.lower().removeprefix(".")
    if ending not in formats:
        raise InputError(f"The file of {what} must end in .{' or .'.join(formats)}; got {str(path)!r}.")
    return ending


@contextmanager
def atomic_writer(path: PathLike) -> Iterator[IO[bytes]]:
    """A file that replaces `path` only once it is whole and on disk."""
    try:
        with replacing(_resolved_target(path)) as file:
            yield file
    except OSError as error:
        raise _unwritable(path, error.strerror) from None


def write_whole(file: Any, data: Any) -> None:
    """Write all the bytes to an unbuffered file, which may take only some of them at a time."""
    remaining = memoryview(data)
    while remaining:
        written = file.write(remaining)
        remaining = remaining[written:]


def csv_line(row: Iterable[Any]) -> str:
    """A line of CSV with no cell that a spreadsheet would run, or would split by its own country's delimiter."""
    cells = [inert(cell) for cell in row]
    # A lone cell shows no delimiter, so a reader could take its spaces for one.
    also_quoted = ";|\r\n " if len(cells) == 1 else ";|\r\n"
    line = io.StringIO()
    # The writer quotes any cell that has a character of its line terminator.
    csv.writer(line, lineterminator=also_quoted).writerow(cells)
    return line.getvalue().removesuffix(also_quoted) + "\n"


def write_rows(file: Any, names: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a header and rows of CSV to an open text file."""
    for row in chain([names], rows):
        file.write(csv_line(row))
    file.flush()


def write_csv(path: PathLike, names: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a header and rows of CSV to a path, in UTF-8, whole or not at all."""
    with atomic_writer(path) as file:
        write_rows(codecs.getwriter("utf-8")(file), names, rows)
