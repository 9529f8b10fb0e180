"""A table whose arrays are on disk, and whose rows may be split between processes."""

import mmap
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from .table import LEAST_SHARE, Table

_ROWS_AT_A_TIME = 2**16


class Digest(NamedTuple):
    """What identifies an array's content: the size of the file that it maps (0 if none), and its checksum."""

    file_size: int
    checksum: int


@dataclass(frozen=True, kw_only=True)
class StreamedTable(Table):
    """This process's rows of a streamed table. Equal rows are not merged, and no row has a missing cell.

    Attributes:
        processes: the `Processes` that share the table.
        total_count: Σ count, over the rows of all the processes.
        total_squared_weight: Σ count·w², over the rows of all the processes.
        least_count: the least count in any process.
        row_weights: count·w and count·w², for each of this process's rows.
        sample: the x, y and count·w of some rows, the same in every process. They have every state of every column,
            and every row sum, that occurs in the table.
        digest: the digest of x when the table was built, if x is the user's own array and so could change.
    """

    processes: Any
    total_count: float
    total_squared_weight: float
    least_count: float
    row_weights: tuple[np.ndarray, np.ndarray]
    sample: tuple[np.ndarray, np.ndarray | None, np.ndarray]
    digest: Digest | None = None

    def check_unchanged(self) -> None:
        if self.digest is None:
            return
        # The size comes first, since reading a mapping past the end of its file would kill the process.
        if _file_size(self.x) != self.digest.file_size or digest_of(self.x) != self.digest:
            raise InputError(
                "The streamed file or array has changed since it was fitted, so its rows no longer belong with the "
                "estimates. Fit it again. To keep the errors of a table that will change, call summary() first."
            )

    @cached_property
    def has_missing_cells(self) -> bool:
        return False

    @property
    def n(self) -> float:
        return self.total_count

    @property
    def effective_n(self) -> float:
        return self.n**2 / self.total_squared_weight

    @property
    def observation_weight(self) -> float:
        return max(min(self.least_count, 1), LEAST_SHARE * self.n)

    @cached_property
    def unique_rows(self) -> tuple[np.ndarray, np.ndarray]:
        every_row = np.arange(len(self.x))
        return every_row, every_row

    def merged(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
        return self.x, self.y, *self.row_weights

    @property
    def examples(self) -> np.ndarray:
        return self.sample[0]

    def imputed_sample(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
        x, y, weight = self.sample
        weight = weight * (self.n / weight.sum())
        return x, y, weight, weight

    def lacks(self, cells: Sequence[tuple[Sequence[int], Sequence[int]]]) -> np.ndarray:
        lacking = np.ones(len(cells), bool)
        for start in range(0, len(self.x), _ROWS_AT_A_TIME):
            if not lacking.any():
                break
            columns = self.x[start : start + _ROWS_AT_A_TIME].T.copy()
            for cell in np.flatnonzero(lacking).tolist():
                sites, states = cells[cell]
                has_states = (columns[list(sites)] == np.c_[list(states)]).all(axis=0)
                lacking[cell] = not has_states.any()
        return np.all(self.processes.gather(lacking), axis=0)


def digest_of(x: np.ndarray) -> Digest:
    """The digest of a contiguous array of bytes."""
    return Digest(_file_size(x), zlib.crc32(x.data))


def _file_size(array: Any) -> int:
    """The present size of the file that the array maps, or 0 if it maps none."""
    while isinstance(array, np.ndarray):
        array = array.base
    try:
        return array.size() if isinstance(array, mmap.mmap) else 0
    except OSError:  # Anonymous shared memory has no file.
        return 0
