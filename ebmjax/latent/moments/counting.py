"""Moments: the joint frequencies of a few columns at a time, all counted in one pass over the rows."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_CHUNK_ROWS = 2**16


class Moment(NamedTuple):
    """The joint frequencies of some columns, and the weight `n` of the rows in which all of them were observed.

    The frequencies sum to 1. If there was no such row, they are all zero.
    """

    table: np.ndarray
    n: float


def count_moments(
    x: np.ndarray, weight: np.ndarray, sizes: Sequence[int], scopes: Iterable[tuple[int, ...]]
) -> dict[tuple[int, ...], Moment]:
    """The moment of each scope, which is a tuple of column numbers. In the states x [N, D], −1 marks a missing cell."""
    totals = {scope: np.zeros(math.prod(sizes[i] for i in scope)) for scope in scopes}
    for start in range(0, len(x), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        columns = np.ascontiguousarray(x[chunk].T)
        has_missing = columns.min(axis=1) < 0
        for scope, total in totals.items():
            row_weights = weight[chunk]
            cell = np.zeros(len(row_weights), np.int32)
            for i in scope:
                states = columns[i]
                if has_missing[i]:
                    row_weights = row_weights * (states >= 0)
                    states = np.maximum(states, 0)
                cell *= sizes[i]
                cell += states
            total += np.bincount(cell, row_weights, len(total))
    return {
        scope: Moment(total.reshape([sizes[i] for i in scope]) / (total.sum() or 1), float(total.sum()))
        for scope, total in totals.items()
    }
