"""The container in which results and checkpoints are saved: a zip of `meta.json` and plain npy arrays."""

import io
import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..version import __version__
from .writing import PathLike, atomic_writer

FORMAT_VERSION = 2
_MOST_EXPANSION = 1000  # The library compresses nothing, so a file that expands further is not its own.


class Container(NamedTuple):
    """A saved file's path, the content of its `meta.json`, and its arrays by name."""

    path: str
    meta: dict[str, Any]
    arrays: dict[str, np.ndarray]


def write_container(path: PathLike, kind: str, meta: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Save a result of this kind, whole or not at all. `meta` must hold only what JSON can."""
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
    """Report any exception within the scope as damage to the file at `path`. Use it around the reading of content."""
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
    """Raise, for `damage_reported` to catch, unless each array but None has this shape and a dtype of `kinds`."""
    if any(array is not None and (array.shape != shape or array.dtype.kind not in kinds) for array in arrays):
        raise ValueError("its arrays do not fit its model")


def is_container(path: PathLike) -> bool:
    """True if the path is a zip file, as a saved result is."""
    return os.path.isfile(path) and zipfile.is_zipfile(path)


def read_container(path: PathLike, kinds: Sequence[str]) -> Container:
    """Read a saved file, which must be of one of these kinds. Nothing in it is unpickled or run."""
    try:
        file = Path(path).expanduser().open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path.") from None
    with file, damage_reported(path), zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > _MOST_EXPANSION * os.fstat(file.fileno()).st_size:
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
