"""A vector over the parameters that is held as runs of equal values, such as a penalty with one strength a leaf."""

from typing import Any, NamedTuple, Self

import numpy as np


class Runs(NamedTuple):
    """Each run's value and its length.

    >>> runs = Runs.of(np.array([0.0, 0.0, 2.0, 2.0, 2.0]))
    >>> runs.values.tolist(), runs.lengths.tolist(), runs.expanded().tolist()
    ([0.0, 2.0], [2, 3], [0.0, 0.0, 2.0, 2.0, 2.0])
    """

    values: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, vector: np.ndarray) -> Self:
        """The runs of a vector that is not empty."""
        starts = np.append(0, np.flatnonzero(vector[1:] != vector[:-1]) + 1)
        return cls(vector[starts], np.diff(starts, append=len(vector)))

    def expanded(self, dtype: Any = float) -> np.ndarray:
        """The whole vector, [P]."""
        return self.values.astype(dtype).repeat(self.lengths)

    def equals(self, value: float) -> np.ndarray:
        """A mask [P] of the entries that have this value."""
        return (self.values == value).repeat(self.lengths)
