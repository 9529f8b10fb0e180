"""The CSV files of `simulate`. A study's has a line for each model, size, estimator and parameter."""

import os
from collections.abc import Sequence
from itertools import product

import numpy as np

from ...errors import InputError
from ...io.growing_file import GrowingFile
from ...io.writing import PathLike, check_writable, csv_line, write_csv
from .result import Simulation, simulation_columns

_HEADER_OF_ONE_MODEL = b"n,estimator,name,"


def check_replaceable(path: PathLike) -> None:
    """Refuse to write one model's simulation over any other file, which may hold the results of a long sweep."""
    check_writable(path)
    if not os.path.isfile(os.path.expanduser(path)):
        return
    with open(os.path.expanduser(path), "rb") as file:
        start = file.read(len(_HEADER_OF_ONE_MODEL))
    if not _HEADER_OF_ONE_MODEL.startswith(start):
        raise InputError(f"{str(path)!r} holds something other than a simulation. Delete it, or choose another path.")


def write_simulation(path: PathLike, result: Simulation) -> None:
    """Write one model's summaries, with a line for each size, estimator and parameter."""
    columns = simulation_columns(result)
    write_csv(path, columns, zip(*(column.tolist() for column in columns.values()), strict=True))


class StudyFile(GrowingFile):
    """A study's file. Numbers are written in full, so a resumed study ends with the same values as an unbroken one.

    Args:
        axes: the sizes, the estimators' labels and the parameters' names.
        titles: the names of the T summaries.
    """

    def __init__(self, path: PathLike, axes: Sequence[Sequence[object]], titles: Sequence[str]) -> None:
        super().__init__(path, ["model", "n", "estimator", "name", *titles])
        self._openings = [csv_line(cells).removesuffix("\n") for cells in product(*axes)]
        self._width = len(titles)

    def read(self, summaries: np.ndarray) -> tuple[int, int]:
        """Read the finished models into `summaries` [M, K, E, P, T]. Return their count, and their size in bytes."""
        done = size = 0
        for lines in self.saved_lines(len(self._openings)):
            if done == len(summaries):
                raise self.not_this_sweep("it has more models")
            rows = []
            for place, (line, opening) in enumerate(zip(lines, self._openings, strict=False)):
                where = f"line {done * len(self._openings) + place + 2}"
                start, *numbers = line.rsplit(b",", self._width)
                if start != f"{done},{opening}".encode():
                    raise self.not_this_sweep(f"{where} is of another size, estimator or parameter")
                try:
                    rows.append(list(map(float, numbers)))
                except ValueError:
                    raise self.not_this_sweep(f"{where} is damaged") from None
            if len(rows) == len(self._openings):  # Otherwise the last model was cut short, and is run again.
                summaries[done] = np.reshape(rows, summaries.shape[1:])
                done += 1
                size += sum(map(len, lines))
        return done, size

    def append(self, number: int, summaries: np.ndarray) -> None:
        """Write the lines of the model with this number, from its summaries [K, E, P, T]."""
        rows = summaries.reshape(-1, self._width).tolist()
        lines = (
            f"{number},{opening},{','.join(map(str, row))}\n" for opening, row in zip(self._openings, rows, strict=True)
        )
        self.write("".join(lines).encode())
