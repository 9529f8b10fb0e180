"""A large table's rows as columns, or back."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

_TILE = 512


def transposed(matrix: np.ndarray) -> np.ndarray:
    """A contiguous copy of `matrix.T`. NumPy's own misses the cache at every cell, so a large one goes by tiles."""
    if matrix.size < 2**22 or matrix.flags.f_contiguous or matrix.dtype.hasobject or type(matrix) is not np.ndarray:
        return matrix.T.copy(order="C")
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    # Each thread fills a band across the longer axis.
    source, target = (matrix, result.T) if len(matrix) >= len(result) else (matrix.T, result)
    band = max(_TILE, 2**20 // source.shape[1])

    def copy_band(top: int) -> None:
        for left in range(0, source.shape[1], _TILE):
            target[top : top + band, left : left + _TILE] = source[top : top + band, left : left + _TILE]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(copy_band, range(0, len(source), band)))
    return result
