"""A CSV file that grows as a long run goes, and from which that run resumes."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Self

from ..errors import InputError
from .writing import PathLike, check_writable, csv_line, write_whole


class GrowingFile:
    """A sweep's CSV file, which is open and locked within a `with` block."""

    def __init__(self, path: PathLike, columns: Sequence[str]) -> None:
        check_writable(path)
        self._path = str(path)
        self._header = csv_line(columns).encode()

    def __enter__(self) -> Self:
        self._file = Path(self._path).expanduser().open("a+b", buffering=0)
        if os.name == "posix":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise InputError(f"Another sweep is writing {self._path!r}. Wait, or choose another path.") from None
            except OSError:  # a file system without locks
                pass
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def not_this_sweep(self, reason: str) -> InputError:
        return InputError(
            f"{self._path!r} exists and is not the start of this sweep: {reason}. It was left as it is. Delete it, or "
            "choose another path."
        )

    def saved_lines(self, at_a_time: int) -> Iterator[list[bytes]]:
        """The lines below the header, in groups of so many. A last line that was cut short is left out."""
        with Path(self._path).expanduser().open("rb") as file:
            if not self._header.startswith(file.read(len(self._header))):
                raise self.not_this_sweep("its columns differ")
            while lines := [line for line in islice(file, at_a_time) if line.endswith(b"\n")]:
                yield lines

    def keep(self, size: int) -> None:
        """Keep the header and so many bytes below it, and drop the rest."""
        self._file.truncate(len(self._header) + size if size else 0)
        if not size:
            self.write(self._header)

    def write(self, data: bytes) -> None:
        try:
            write_whole(self._file, data)
        except OSError as error:
            raise InputError(
                f"Cannot write {self._path!r}: {error.strerror}. The finished rows are kept: run the same sweep again "
                "to go on from them."
            ) from None
