"""Tables that are read a piece at a time: memory-mapped arrays, long text files, and many files.

A table may be shared among several processes. `rank` is then this process's number, and `size` is how many there are.
"""

import glob
import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..data.columns import Sheet
from ..errors import InputError, NoRowsError, listing
from ..limits import limits
from ..runtime.progress import with_progress
from .content import NPY_SIGNATURE, open_unpacked
from .files import read_further, read_table

_STREAMED_NPY_BYTES = 2**28  # A larger npy file is streamed without being asked for.


@dataclass(frozen=True)
class Stream:
    """A table that `fit` reads in pieces. `stream` makes one.

    Attributes:
        sources: arrays, and paths of files.
        is_local: True if the sources hold only this process's rows, and so are not to be shared out.
        options: the keywords of `read_table` for each text file.
    """

    sources: tuple[Any, ...]
    is_local: bool
    options: dict[str, Any]

    def __repr__(self) -> str:
        names = [source if isinstance(source, str) else f"array {source.shape}" for source in self.sources]
        return f"<Stream: {listing(names)}>"

    @cached_property
    def names(self) -> list[str]:
        """The names of the columns, in order."""
        for _, sheet in self.read_pieces():
            return sheet.names
        raise InputError("The table has no rows. Give one row per observation and one column per variable.")

    def single_array(self, rank: int = 0, size: int = 1) -> np.ndarray | None:
        """A process's rows if the source is one array or one npy file, and otherwise None."""
        array = _as_array(self.sources[0]) if len(self.sources) == 1 else None
        return None if array is None else array[self._share(len(array), rank, size)]

    def read_pieces(self, rank: int = 0, size: int = 1) -> Iterator[tuple[int, Sheet]]:
        """A process's pieces, each with its first row's number. Arrays are shared out by rows, and text by files."""
        start = 0
        names = None
        my_files = range(len(self.sources))[self._share(len(self.sources), rank, size)]
        for number, source in enumerate(self.sources):
            where = f" of {source!r}" if isinstance(source, str) and len(self.sources) > 1 else ""
            array = _as_array(source)
            rows_of_later_processes = 0
            if array is not None:
                share = self._share(len(array), rank, size)
                start += share.start
                rows_of_later_processes = len(array) - share.stop
                sheets = _array_pieces(array, share, self.options["checkboxes"], where)
            else:
                sheets = _text_pieces(source, self.options, where) if number in my_files else iter(())
            for sheet in sheets:
                names = names or sheet.names
                if sheet.names != names:
                    raise InputError(
                        f"The columns{where} are {listing(sheet.names)}, but those before were {listing(names)}. Give "
                        "every part the same columns, in the same order."
                    )
                yield start, sheet
                start += len(sheet)
            start += rows_of_later_processes

    def _share(self, count: int, rank: int, size: int) -> slice:
        """A process's share of this many rows or files."""
        return slice(0, count) if self.is_local else slice(count * rank // size, count * (rank + 1) // size)


@with_progress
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
        own: among several processes, True if the source holds only this process's rows, and is not to be divided.
        header, delimiter, skip, header_rows, checkboxes: as for `read_table`, for each text file.

    >>> import ebmjax as ebm, numpy as np
    >>> parts = [np.array([[0, 0], [0, 1], [1, 1]]), np.array([[1, 0], [1, 1], [0, 0]])]
    >>> ebm.fit("ising", ebm.stream(parts)).theta.round(4).tolist()
    [-0.6931, -0.6931, 1.3863]
    """
    if isinstance(source, Stream):
        return source
    items = source if isinstance(source, list | tuple) else [source]
    sources = tuple(part for item in items for part in _parts(item))
    if not sources:
        raise InputError("There is nothing to stream: the list is empty.")
    options = {
        "header": header,
        "delimiter": delimiter,
        "skip": skip,
        "header_rows": header_rows,
        "checkboxes": checkboxes,
    }
    return Stream(sources, own, options)


def _parts(item: Any) -> list[Any]:
    """An array as it is, or the files that a path, a folder or a pattern stands for."""
    if isinstance(item, np.ndarray):
        return [item]
    if not isinstance(item, str | os.PathLike) or item == "-":
        raise InputError("A stream is read many times, so it takes arrays and paths, not pipes or other tables.")
    path = Path(item).expanduser()
    if path.is_dir():
        paths = list(path.glob("[!.]*"))
    elif path.exists():
        paths = [path]
    else:
        paths = [Path(match) for match in glob.glob(str(path))]
    files = [str(path) for path in paths if path.is_file() and path.name != "_SUCCESS"]  # Spark leaves that marker.
    if not files:
        raise InputError(f"There is no file to stream at {str(item)!r}. Check the path.")
    # part-2 comes before part-10, since the order may be that of time.
    return sorted(files, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))


def is_large(data: Any) -> bool:
    """True for a stream, and for a file or a memory-mapped array so large that it is streamed without being asked."""
    if isinstance(data, str | os.PathLike) and os.path.isfile(data):
        is_npy = _as_array(str(data)) is not None
        return os.path.getsize(data) > (_STREAMED_NPY_BYTES if is_npy else limits().file_bytes)
    return isinstance(data, Stream) or (isinstance(data, np.memmap) and data.size > limits().streamed_cells)


def _as_array(source: Any) -> np.ndarray | None:
    """An array as it is, an npy file mapped into memory, and None for any other file."""
    if isinstance(source, str):
        try:
            with open(source, "rb") as file:
                if file.read(len(NPY_SIGNATURE)) != NPY_SIGNATURE:
                    return None
            source = np.load(source, mmap_mode="r", allow_pickle=False)
        except Exception as error:  # NumPy's header parser raises whatever Python's tokenizer does.
            raise InputError(f"Cannot read {source!r}: {error}. Check the file.") from None
    if source.ndim not in (1, 2) or not source.size:
        raise InputError(f"A table must have rows and columns, but this array has shape {source.shape}.")
    return source if np.ma.isMaskedArray(source) else np.asarray(source)


def _array_pieces(array: np.ndarray, share: slice, checkboxes: Any, where: str) -> Iterator[Sheet]:
    """The rows `array[share]` in pieces. A piece has fewer cells if each takes more than two bytes."""
    rows = max(limits().piece_cells * len(array) // array.size // max(array.itemsize // 2, 1), 1)
    for start in range(share.start, share.stop, rows):
        sheet = read_table(array[start : min(start + rows, share.stop)], checkboxes=checkboxes)
        yield replace(sheet, place=_place_in_stream(sheet.place, start, where))


def _text_pieces(path: str, options: dict[str, Any], where: str) -> Iterator[Sheet]:
    """A text file in pieces, cut between lines. The first piece settles the names and how the lines are read."""
    lines_read = 0
    first = None
    with open_unpacked(path) as file:
        while block := _read_block(file, is_first=first is None):
            context = f" after line {lines_read:,}{where}" if lines_read else where
            try:
                if first is None:
                    sheet = read_table(io.BytesIO(block), **options)
                else:
                    sheet = read_further(block, first, options["checkboxes"])
            except InputError as error:
                if (first or where) and isinstance(error, NoRowsError):
                    continue  # The piece is a footnote, or the file is an empty part among others.
                raise InputError(f"In the part{context}: {error}" if context else str(error)) from None
            first = first or sheet
            lines_read += block.count(b"\n")
            yield replace(sheet, place=_place_in_stream(sheet.place, 0, context))


def _read_block(file: Any, is_first: bool) -> bytes:
    """The file's next bytes, up to the end of a line that is not within a quoted cell."""
    size = limits().piece_bytes
    block = file.read(size)
    if is_first and (b"\0" in block or b"\n" not in block):  # The file has no plain lines, so it is read whole.
        block += file.read(limits().file_bytes)
    block += file.readline(size)
    while block.count(b'"') % 2 and len(block) < 2 * size and (line := file.readline(size)):
        block += line
    return block


def _place_in_stream(place: Callable[[int], str], rows_before: int, context: str) -> Callable[[int], str]:
    """A piece's `Sheet.place`, changed to say where a row is in the whole stream."""
    return lambda row: place(rows_before + row) + context
