"""Spreading small tables over the axes of a clique, when each table may go to other axes.

A clique's table is held with three axes, its *parts*: the eliminated site, and each half of the separator. A table is
spread only over the parts that it touches. A pair of sites touches one half, and so costs about the square root of the
clique's cells.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


def row_major_strides(shape: tuple[int, ...]) -> np.ndarray:
    """How far one step along each axis moves in the flattened table."""
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int32)


def _parts(rank: int) -> tuple[slice, ...]:
    """The axes in each part of a clique that has this many."""
    middle = 1 + rank // 2
    return slice(0, 1), slice(1, middle), slice(middle, rank)


def shape_in_parts(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The cells of each part of a clique of this shape."""
    return tuple(math.prod(shape[part]) for part in _parts(len(shape)))


def parts_touched(axes: np.ndarray, rank: int) -> np.ndarray:
    """Whether each table has an axis in each part, [F, 3], from its `axes` [F, k] in a clique of this rank."""
    return np.stack([((axes >= part.start) & (axes < part.stop)).any(axis=1) for part in _parts(rank)], axis=1)


def _offsets(strides: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Each cell's states times each row of `strides` [F, len(shape)], as [F, cells]."""
    return strides @ np.indices(shape, np.int32).reshape(len(shape), math.prod(shape))


@dataclass(frozen=True, eq=False)
class Alignment:
    """Where the axes of F tables of shape `source` lie in their cliques.

    Attributes:
        target: the cliques' shape, with 1 for the axes of a part that no table touches.
        shared_axes: the clique's axis for each of the tables' axes (−1 for none), if all tables agree. A transposition
            and a broadcast then align them, which is several times faster than a gather.
        offsets: otherwise, an array [F, ·] for each part. Their outer sum gives the table's cell for each aligned cell.
    """

    source: tuple[int, ...]
    target: tuple[int, ...]
    shared_axes: tuple[int, ...] | None
    offsets: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, axes: np.ndarray, source: tuple[int, ...], clique: tuple[int, ...]) -> "Alignment":
        """From each table's `axes` [F, k] in a clique of this shape. An axis along which it is constant has −1."""
        parts = _parts(len(clique))
        is_touched: Any = parts_touched(axes, len(clique)).any(axis=0).tolist()
        target = tuple(
            size if touched else 1 for part, touched in zip(parts, is_touched, strict=True) for size in clique[part]
        )
        shared = axes.max(axis=0, initial=-1)
        used = shared[shared >= 0]
        all_agree = ((axes == shared) | (axes < 0)).all() and len(set(used)) == len(used)
        if all_agree and all(axis < 0 or size >= target[axis] for axis, size in zip(shared, source, strict=True)):
            return cls(source, target, tuple(shared.tolist()), ())
        strides = (axes[:, None, :] == np.arange(len(target))[:, None]) @ row_major_strides(source)
        return cls(source, target, None, tuple(_offsets(strides[:, part], target[part]) for part in parts))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an aligned table."""
        return shape_in_parts(self.target)

    @property
    def cells(self) -> int:
        """The cells of an aligned table."""
        return math.prod(self.target)

    def __call__(self, table: Array, offsets: Any) -> Array:
        """Align one flattened table, given its rows of `offsets`."""
        if self.shared_axes is None:
            site, first_half, second_half = offsets
            # A state that a site lacks may point past the table. Its value is never used.
            cells = jnp.minimum(site[:, None, None] + first_half[:, None] + second_half, len(table) - 1)
            return table.at[cells].get(mode="promise_in_bounds", wrap_negative_indices=False)
        used = [axis for axis in self.shared_axes if axis >= 0]
        states = tuple(slice(self.target[axis]) if axis >= 0 else 0 for axis in self.shared_axes)
        table = table.reshape(self.source)[states].transpose(np.argsort(used).tolist())
        table = jnp.expand_dims(table, [axis for axis in range(len(self.target)) if axis not in used])
        return jnp.broadcast_to(table, self.target).reshape(self.shape)
