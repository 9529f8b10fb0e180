"""A table whose arrays are on disk, and whose rows may be split between processes."""

import mmap
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import InputError
from .table import Table


@dataclass(frozen=True, kw_only=True)
class StreamedTable(Table):
    """This process's rows, none of them merged. `n` and the like are totals over the `team` of processes.

    `sample` is some rows' x, y and weights, the same in every process. It has every state and every row sum that
    occurs. Where x is the user's own array, `digest` is its `digest_of` when the table was built.
    """

    team: Any
    sums: tuple[float, float, float]  # Σ count, Σ count·w², and the least count
    masses: tuple[np.ndarray, np.ndarray]  # count·w and count·w²
    sample: tuple[np.ndarray, np.ndarray | None, np.ndarray]
    digest: tuple[int, int] | None = None

    def check_unchanged(self) -> None:
        if self.digest is None:
            return
        # The size comes first, since reading a mapping past the end of its file would kill the process.
        if _file_size(self.x) != self.digest[0] or digest_of(self.x) != self.digest:
            raise InputError(
                "The streamed file or array has changed since it was fitted, so its rows no longer belong with the "
                "estimates. Fit it again. To keep the errors of a table that will change, call summary() first."
            )

    @cached_property
    def has_gaps(self) -> bool:
        return False

    @property
    def n(self) -> float:
        return self.sums[0]

    @property
    def effective_n(self) -> float:
        return self.n**2 / self.sums[1]

    @property
    def observation_weight(self) -> float:
        return max(min(self.sums[2], 1), 1e-9 * self.n)

    @cached_property
    def unique_rows(self) -> tuple[np.ndarray, np.ndarray]:
        return (np.arange(len(self.x)),) * 2

    def merged(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
        return self.x, self.y, *self.masses

    @property
    def examples(self) -> np.ndarray:
        return self.sample[0]

    def imputed_sample(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
        x, y, weight = self.sample
        weight = weight * (self.n / weight.sum())
        return x, y, weight, weight

    def lacks(self, cells: Sequence[tuple[Sequence[int], Sequence[int]]]) -> np.ndarray:
        lacking = np.ones(len(cells), bool)
        for start in range(0, len(self.x) * bool(cells), 2**16):
            columns = self.x[start : start + 2**16].T.copy()
            for i in np.flatnonzero(lacking).tolist():
                lacking[i] = not (columns[list(cells[i][0])] == np.c_[list(cells[i][1])]).all(axis=0).any()
            if not lacking.any():
                break
        return np.all(self.team.gather(lacking), axis=0)


def digest_of(x: np.ndarray) -> tuple[int, int]:
    """The size of the file behind a contiguous array of bytes, and a checksum of the array."""
    return _file_size(x), zlib.crc32(x.data)


def _file_size(array: Any) -> int:
    """Of the file that the array maps, as it is now, and 0 if there is none."""
    while isinstance(array, np.ndarray):
        array = array.base
    try:
        return array.size() if isinstance(array, mmap.mmap) else 0
    except OSError:  # anonymous shared memory
        return 0
