"""A sweep's CSV file, which grows as the sweep goes and from which it resumes."""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np

from ..errors import InputError
from ..io.writing import PathLike, check_writable, csv_line, write_whole
from .sweep_batch import OK, STATUSES, UNMIXED, Block


def headings(
    names: Sequence[str], labels: Sequence[str], shapes: Mapping[str, tuple[int, ...]], sampled: bool
) -> list[str]:
    entries = [
        f"{name}[{','.join(map(str, index))}]" if index else name
        for name, shape in shapes.items()
        for index in np.ndindex(shape)
    ]
    kinds = ("log_det", "status", "log_det_error") if sampled else ("log_det", "status")
    return [*names, *(f"{kind}[{label}]" for kind in kinds for label in labels), *entries]


def _rows_to_check(whole: Block, done: int) -> list[int]:
    """A few of an exact sweep. Of a sampled one, a model that has a Σ and one whose chains did not mix."""
    if not whole.errors.size:
        return np.unique(np.linspace(0, done - 1, 4 * bool(done)).astype(int)).tolist()
    kinds = ((whole.codes[:done] == code).any(axis=1) for code in (OK, UNMIXED))
    return [int(own.argmax()) for own in kinds if own.any()]


def _agrees(again: Block, whole: Block, row: int) -> bool:
    """Whether a model's results are those of the row. Another machine's rounding leads to other draws."""
    pairs = zip(again.arrays(), whole.arrays(), strict=True)
    same = [np.allclose(new, old[row], 1e-5, 1e-9, equal_nan=True) for new, old in pairs]
    if not whole.errors.size or same[0] or not same[1]:
        return all(same)
    known = again.codes[0] == OK
    new, old = again.errors[0, known], whole.errors[row, known]
    gaps = abs(again.log_det[0, known] - whole.log_det[row, known])
    return bool(np.all((gaps <= 6 * np.hypot(new, old)) & (new < 2.5 * old) & (old < 2.5 * new)))


class SweepFile:
    """Numbers are written in full, so a resumed sweep ends with the same values as an unbroken one."""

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

    def _foreign(self, reason: str) -> InputError:
        return InputError(
            f"{self._path!r} exists and is not the start of this sweep: {reason}. It was left as it is. Delete it, or "
            "choose another path."
        )

    def resume(self, thetas: np.ndarray, whole: Block, work: Callable[[np.ndarray, int], Block]) -> int:
        """Read the finished models into `whole` and count them. A last line that was cut short is dropped."""
        with Path(self._path).expanduser().open("rb") as file:
            if not self._header.startswith(first := file.read(len(self._header))):
                raise self._foreign("its columns differ")
            done, end = 0, len(first) * (first == self._header)
            while lines := [line for line in islice(file, 2**14) if line.endswith(b"\n")]:
                self._read(lines, done, thetas, whole)
                done, end = done + len(lines), end + sum(map(len, lines))
        # The same names and parameters could still belong to another energy, transfer or statistic.
        for row in _rows_to_check(whole, done):
            if not _agrees(work(thetas[row : row + 1], row), whole, row):
                raise self._foreign(f"line {row + 2} has other results")
        self._file.truncate(end)
        if not end:
            self._write(self._header)
        return done

    def _read(self, lines: list[bytes], start: int, thetas: np.ndarray, whole: Block) -> None:
        text = b"".join(lines)
        for code, status in enumerate(STATUSES):
            text = text.replace(status.encode(), b"%d" % code)
        widths = [thetas.shape[1], *(a.shape[1] for a in whole.arrays())]
        try:
            table = np.loadtxt(io.BytesIO(text), delimiter=",", ndmin=2).reshape(len(lines), sum(widths))
        except ValueError:
            raise self._foreign(f"a line from {start + 2} to {start + len(lines) + 1} is damaged") from None
        then, *parts = np.split(table, np.cumsum(widths)[:-1], axis=1)
        if not np.array_equal(then, thetas[start : start + len(lines)]):
            raise self._foreign("it has other parameters, or more of them")
        for target, source in zip(whole.arrays(), parts, strict=True):
            target[start : start + len(lines)] = source

    def append(self, thetas: np.ndarray, block: Block) -> None:
        log_det, codes, *more = block.arrays()
        cells = np.hstack([thetas.astype(float), log_det, np.array(STATUSES, object)[codes], *more]).tolist()
        self._write("".join(",".join(map(str, row)) + "\n" for row in cells).encode())

    def _write(self, data: bytes) -> None:
        try:
            write_whole(self._file, data)
        except OSError as error:
            raise InputError(
                f"Cannot write {self._path!r}: {error.strerror}. The finished rows are kept: run the same sweep again "
                "to go on from them."
            ) from None
