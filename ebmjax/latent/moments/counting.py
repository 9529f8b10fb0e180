"""Moments: the joint frequencies of a few columns at a time, all counted in one pass over the rows."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_CHUNK = 2**16


class Moment(NamedTuple):
    """Frequencies that sum to 1, or all zero if no row had these columns, and the rows behind them."""

    table: np.ndarray
    n: float


def count_moments(
    x: np.ndarray, weight: np.ndarray, sizes: Sequence[int], scopes: Iterable[tuple[int, ...]]
) -> dict[tuple[int, ...], Moment]:
    """A table per scope of column numbers, from the rows in which none of those is missing."""
    sums = {scope: np.zeros(math.prod(sizes[i] for i in scope)) for scope in scopes}
    for start in range(0, len(x), _CHUNK):
        columns, weights = np.ascontiguousarray(x[start : start + _CHUNK].T), weight[start : start + _CHUNK]
        gaps = columns.min(axis=1) < 0
        for scope, total in sums.items():
            cell, own = np.zeros(len(weights), np.int32), weights
            for i in scope:
                cell *= sizes[i]
                cell += np.maximum(columns[i], 0) if gaps[i] else columns[i]
                own = own * (columns[i] >= 0) if gaps[i] else own
            total += np.bincount(cell, own, len(total))
    return {
        scope: Moment(total.reshape([sizes[i] for i in scope]) / (total.sum() or 1), float(total.sum()))
        for scope, total in sums.items()
    }
