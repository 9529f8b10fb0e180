"""Copies a large table from rows to columns, or back, faster than NumPy does."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

_TILE = 512  # the side of a square that fits in the processor's cache
_FEWEST_CELLS = 2**22  # A smaller matrix is copied before the threads would have started.
_BAND_CELLS = 2**20
_THREADS = 8


def transposed(matrix: np.ndarray) -> np.ndarray:
    """A contiguous copy of `matrix.T`. NumPy's copy misses the cache at every cell, so a large one is made in tiles."""
    is_plain = type(matrix) is np.ndarray and not matrix.dtype.hasobject
    if matrix.size < _FEWEST_CELLS or matrix.flags.f_contiguous or not is_plain:
        return matrix.T.copy(order="C")
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    # The longer axis is cut into bands, and each task copies one band.
    is_tall = len(matrix) >= len(result)
    source = matrix if is_tall else matrix.T
    target = result.T if is_tall else result
    band = max(_TILE, _BAND_CELLS // source.shape[1])

    def copy_band(top: int) -> None:
        for left in range(0, source.shape[1], _TILE):
            target[top : top + band, left : left + _TILE] = source[top : top + band, left : left + _TILE]

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(copy_band, range(0, len(source), band)))
    return result
