"""Files written whole or not at all. The saved-file container is a zip of `meta.json` and plain npy arrays."""

import codecs
import csv
import io
import json
import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ..errors import InputError, inert
from ..version import __version__
from .partial_files import replacing

FORMAT_VERSION = 1
FIGURE_FORMATS, EXPORT_FORMATS = ("png", "pdf", "svg"), ("csv", "graphml")

PathLike = str | os.PathLike[str]


class Container(NamedTuple):
    path: str
    meta: dict[str, Any]
    arrays: dict[str, np.ndarray]


def _unwritable(path: PathLike, reason: object) -> InputError:
    return InputError(f"Cannot write {str(path)!r}: {reason}. Choose another path; no earlier file was changed.")


def _target(path: PathLike) -> Path:
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise _unwritable(path, "it is a folder" if target.is_dir() else "it is not a regular file")
    if target.exists() and not os.access(target, os.W_OK):
        raise _unwritable(path, "it is read-only")
    return target


def check_writable(path: PathLike, sparing: Iterable[PathLike | None] = ()) -> None:
    """Find an unwritable path now, and not after a long fit. `sparing` are inputs, which it must not be."""
    for source in sparing:
        if source is not None and os.path.exists(path) and os.path.exists(source) and os.path.samefile(path, source):
            raise InputError(f"The output would overwrite the input {str(source)!r}. Choose another path.")
    try:
        tempfile.TemporaryFile(dir=_target(path).parent).close()
    except OSError as error:
        raise _unwritable(path, error.strerror) from None


def file_format(path: PathLike, formats: Sequence[str], what: str) -> str:
    """Which of these formats a path's ending names."""
    if (ending := Path(path).suffix.lower().removeprefix(".")) not in formats:
        raise InputError(f"The file of {what} must end in .{' or .'.join(formats)}; got {str(path)!r}.")
    return ending


@contextmanager
def atomic_writer(path: PathLike) -> Iterator[IO[bytes]]:
    """A file that replaces `path` only once it is whole and on disk."""
    try:
        with replacing(_target(path)) as file:
            yield file
    except OSError as error:
        raise _unwritable(path, error.strerror) from None


def write_whole(file: Any, data: Any) -> None:
    """To an unbuffered file, which may take only some of the bytes at a time."""
    view = memoryview(data)
    while view:
        view = view[file.write(view) :]


def csv_line(row: Iterable[Any]) -> str:
    """A line of CSV with no cell that a spreadsheet would run, or would split by its own country's delimiter."""
    cells = [inert(cell) for cell in row]
    # A lone cell shows no delimiter, so a reader could take its spaces for one.
    also_quoted = ";|\r\n " if len(cells) == 1 else ";|\r\n"
    line = io.StringIO()
    csv.writer(line, lineterminator=also_quoted).writerow(cells)  # It quotes a cell with any of these characters.
    return line.getvalue().removesuffix(also_quoted) + "\n"


def write_rows(file: Any, names: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    for row in chain([names], rows):
        file.write(csv_line(row))
    file.flush()


def write_csv(path: PathLike, names: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    with atomic_writer(path) as file:
        write_rows(codecs.getwriter("utf-8")(file), names, rows)


def write_container(path: PathLike, kind: str, meta: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    head = {
        "format": "ebmjax",
        "version": FORMAT_VERSION,
        "written_by": __version__,
        "kind": kind,
        "arrays": list(arrays),
    }
    with atomic_writer(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("meta.json"), json.dumps({**head, **meta}, allow_nan=False, indent=1))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


@contextmanager
def damage_reported(path: PathLike) -> Iterator[None]:
    """Whatever goes wrong while a file's content is read means that the file is not whole."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{str(path)!r} is truncated, damaged or not a saved ebmjax result ({type(error).__name__}: {error}). "
            "Copy it again, or refit and save."
        ) from None


def check_shapes(arrays: Iterable[Any], shape: tuple[int, ...], kinds: str = "biuf") -> None:
    """Within `damage_reported`. An array that is None is absent."""
    if any(array is not None and (array.shape != shape or array.dtype.kind not in kinds) for array in arrays):
        raise ValueError("its arrays do not fit its model")


def is_container(path: PathLike) -> bool:
    return os.path.isfile(path) and zipfile.is_zipfile(path)


def read_container(path: PathLike, kinds: Sequence[str]) -> Container:
    try:
        file = Path(path).expanduser().open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path.") from None
    with file, damage_reported(path), zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > 1000 * os.fstat(file.fileno()).st_size:
            raise ValueError("its members are far larger than it is")
        meta = json.loads(archive.read("meta.json"))
        if meta["format"] != "ebmjax":
            raise ValueError(f"its format is {meta['format']!r}")
        if meta["kind"] == "checkpoint" and "checkpoint" not in kinds:
            raise InputError(f"{str(path)!r} is a checkpoint. Run its fit again with it, and save the result.")
        if meta["version"] > FORMAT_VERSION or meta["kind"] not in kinds:
            raise InputError(
                f"{str(path)!r} was saved by a newer ebmjax ({meta.get('written_by')}, format {meta['version']}); this "
                f"is {__version__}, which reads formats up to {FORMAT_VERSION}. Upgrade ebmjax to open it."
            )
        # Reading a member whole checks its CRC.
        arrays = {
            name: np.lib.format.read_array(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
            for name in meta["arrays"]
        }
    return Container(str(path), meta, arrays)
