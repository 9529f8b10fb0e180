"""Tables that are read a piece at a time: memory-mapped arrays, long text files, and many files."""

import glob
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..data.columns import Sheet
from ..errors import InputError, NoRowsError, listing
from ..limits import limits
from .content import MAX_BYTES, open_unpacked
from .files import read_further, read_table


@dataclass(frozen=True)
class Stream:
    """A table that `fit` reads in pieces. `stream` makes one."""

    sources: tuple[Any, ...]
    own: bool
    options: dict[str, Any]

    def __repr__(self) -> str:
        return f"<Stream: {listing(s if isinstance(s, str) else f'array {s.shape}' for s in self.sources)}>"

    @cached_property
    def names(self) -> list[str]:
        """The columns' names."""
        for _, sheet in self._pieces(0, 1):
            return sheet.names
        raise InputError("The table has no rows. Give one row per observation and one column per variable.")

    def _array(self, rank: int, size: int) -> np.ndarray | None:
        """A process's rows, if the source is one array."""
        array = _mapped(self.sources[0]) if len(self.sources) == 1 else None
        return None if array is None else array[self._share(len(array), rank, size)]

    def _share(self, count: int, rank: int, size: int) -> slice:
        return slice(0, count) if self.own else slice(count * rank // size, count * (rank + 1) // size)

    def _pieces(self, rank: int, size: int) -> Iterator[tuple[int, Sheet]]:
        """A process's pieces, each with its first row's number. Arrays are shared out by rows, and text by files."""
        start, names = 0, None
        own = range(len(self.sources))[self._share(len(self.sources), rank, size)]
        for number, source in enumerate(self.sources):
            where = f" of {source!r}" if isinstance(source, str) and len(self.sources) > 1 else ""
            if (array := _mapped(source)) is not None:
                share = self._share(len(array), rank, size)
                start, sheets = start + share.start, _slices(array, share, self.options["checkboxes"], where)
            else:
                share, sheets = None, _blocks(source, self.options, where) if number in own else iter(())
            for sheet in sheets:
                if sheet.names != (names := names or sheet.names):
                    raise InputError(
                        f"The columns{where} are {listing(sheet.names)}, but those before were {listing(names)}. Give "
                        "every part the same columns, in the same order."
                    )
                yield start, sheet
                start += len(sheet)
            start += 0 if array is None or share is None else len(array) - share.stop


def stream(
    source: Any,
    *,
    own: bool = False,
    header: bool | None = None,
    delimiter: str | None = None,
    skip: int = 0,
    header_rows: int | None = None,
    checkboxes: Any = None,
) -> Stream:
    """A table for `fit` that is never in memory whole. Among several processes, each reads only its share.

    Args:
        source: an array, memory-mapped or not; an npy file; a text file of any length, compressed or not; a list of
            those; a folder of files; or a pattern such as `parts/*.csv`.
        own: among several processes, this one's source holds its own rows, and is not to be shared out.
        header, delimiter, skip, header_rows, checkboxes: as for `read_table`, for each text file.

    >>> import ebmjax as ebm, numpy as np
    >>> parts = [np.array([[0, 0], [0, 1], [1, 1]]), np.array([[1, 0], [1, 1], [0, 0]])]
    >>> ebm.fit("ising", ebm.stream(parts)).theta.round(4).tolist()
    [-0.6931, -0.6931, 1.3863]
    """
    if isinstance(source, Stream):
        return source
    sources = [part for item in (source if isinstance(source, list | tuple) else [source]) for part in _parts(item)]
    if not sources:
        raise InputError("There is nothing to stream: the list is empty.")
    layout = {"header": header, "delimiter": delimiter, "skip": skip, "header_rows": header_rows}
    return Stream(tuple(sources), own, layout | {"checkboxes": checkboxes})


def _parts(item: Any) -> list[Any]:
    if isinstance(item, np.ndarray):
        return [item]
    if not isinstance(item, str | os.PathLike) or item == "-":
        raise InputError("A stream is read many times, so it takes arrays and paths, not pipes or other tables.")
    path = Path(item).expanduser()
    found = path.glob("[!.]*") if path.is_dir() else [path] if path.exists() else map(Path, glob.glob(str(path)))
    if not (files := [str(path) for path in found if path.is_file() and path.name != "_SUCCESS"]):
        raise InputError(f"There is no file to stream at {str(item)!r}. Check the path.")
    # part-2 comes before part-10, since the order may be that of time.
    return sorted(files, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))


def is_large(data: Any) -> bool:
    """Whether to stream it unasked."""
    if isinstance(data, str | os.PathLike) and os.path.isfile(data):
        return os.path.getsize(data) > (MAX_BYTES if _mapped(str(data)) is None else 2**28)
    return isinstance(data, Stream) or (isinstance(data, np.memmap) and data.size > limits().streamed_cells)


def _mapped(source: Any) -> np.ndarray | None:
    if isinstance(source, str):
        try:
            with open(source, "rb") as file:
                if file.read(6) != b"\x93NUMPY":
                    return None
            source = np.load(source, mmap_mode="r", allow_pickle=False)
        except Exception as error:  # NumPy's header parser raises whatever the tokenizer does
            raise InputError(f"Cannot read {source!r}: {error}. Check the file.") from None
    if source.ndim not in (1, 2) or not source.size:
        raise InputError(f"A table must have rows and columns, but this array has shape {source.shape}.")
    return source if np.ma.isMaskedArray(source) else np.asarray(source)


def _slices(array: np.ndarray, share: slice, checkboxes: Any, where: str) -> Iterator[Sheet]:
    step = max(limits().piece_cells * len(array) // array.size // max(array.itemsize // 2, 1), 1)
    for start in range(share.start, share.stop, step):
        sheet = read_table(array[start : min(start + step, share.stop)], checkboxes=checkboxes)
        yield replace(sheet, place=lambda i, start=start: f"row {start + i}{where}")  # type: ignore[misc]


def _blocks(path: str, options: dict[str, Any], where: str) -> Iterator[Sheet]:
    """A text file, cut between lines. The first block settles the names."""
    line, first = 0, None
    with open_unpacked(path) as file:
        while block := file.read(limits().piece_bytes):
            if first is None and (b"\0" in block or b"\n" not in block):  # no plain lines, so read it whole
                block += file.read(MAX_BYTES)
            block += file.readline(limits().piece_bytes)
            while (
                block.count(b'"') % 2
                and len(block) < 2 * limits().piece_bytes
                and (more := file.readline(limits().piece_bytes))
            ):
                block += more  # a quoted cell spans lines
            context = f"{f' after line {line:,}' * bool(line)}{where}"
            try:
                if first is None:
                    sheet = read_table(io.BytesIO(block), **options)
                else:
                    sheet = read_further(block, first, options["checkboxes"])
            except InputError as error:
                if (first or where) and isinstance(error, NoRowsError):  # a footnote, or an empty part among others
                    continue
                raise InputError(f"In the part{context}: {error}" if context else str(error)) from None
            first, line = first or sheet, line + block.count(b"\n")
            yield replace(sheet, place=lambda i, s=sheet, c=context: s.place(i) + c)  # type: ignore[misc]
