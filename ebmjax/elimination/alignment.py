"""Spreading small tables over the axes of a clique, when each table may go to other axes."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


def row_major_strides(shape: tuple[int, ...]) -> np.ndarray:
    """How far one step along each axis moves in the flattened table."""
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int32)


def _offsets(strides: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Each cell's states times each row of `strides` [F, len(shape)], as [F, cells]."""
    states = np.indices(shape, np.int32).reshape(len(shape), math.prod(shape))
    return strides @ states


@dataclass(frozen=True, eq=False)
class Alignment:
    """Where the axes of F tables of shape `source` lie in cliques of shape `target`.

    Attributes:
        shared_axes: the clique's axis for each of the tables' axes (−1 for none), if all tables agree. A transposition
            and a broadcast then align them, which is several times faster than a gather.
        offsets: otherwise, two arrays [F, ·] whose outer sum gives, for each cell of a clique, the table's cell. They
            take about the square root of the memory that the sum would.
    """

    source: tuple[int, ...]
    target: tuple[int, ...]
    shared_axes: tuple[int, ...] | None
    offsets: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, axes: np.ndarray, source: tuple[int, ...], target: tuple[int, ...]) -> "Alignment":
        """From each table's `axes` [F, k] in its clique. An axis along which a table is constant has −1."""
        shared = axes.max(axis=0, initial=-1)
        used = shared[shared >= 0]
        all_agree = ((axes == shared) | (axes < 0)).all() and len(set(used)) == len(used)
        if all_agree and all(axis < 0 or size >= target[axis] for axis, size in zip(shared, source, strict=True)):
            return cls(source, target, tuple(shared.tolist()), ())
        strides = (axes[:, None, :] == np.arange(len(target))[:, None]) @ row_major_strides(source)
        half = len(target) // 2
        offsets = _offsets(strides[:, :half], target[:half]), _offsets(strides[:, half:], target[half:])
        return cls(source, target, None, offsets)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of an aligned table: the eliminated site's states, by the separator's cells or by 1."""
        only_first_axis = self.shared_axes is not None and max(self.shared_axes, default=0) <= 0
        return self.target[0], 1 if only_first_axis else math.prod(self.target[1:])

    def __call__(self, table: Array, offsets: Any) -> Array:
        """Align one flattened table, given its rows of `offsets`."""
        if self.shared_axes is None:
            # A state that a site lacks may point past the table. Its value is never used.
            cells = jnp.minimum(offsets[0][:, None] + offsets[1], len(table) - 1)
            return table.at[cells].get(mode="promise_in_bounds", wrap_negative_indices=False).reshape(self.shape)
        used = [axis for axis in self.shared_axes if axis >= 0]
        states = tuple(slice(self.target[axis]) if axis >= 0 else 0 for axis in self.shared_axes)
        table = table.reshape(self.source)[states].transpose(np.argsort(used).tolist())
        table = jnp.expand_dims(table, [axis for axis in range(len(self.target)) if axis not in used])
        if self.shape[1] == 1:
            return jnp.broadcast_to(table.reshape(-1, 1), self.shape)
        return jnp.broadcast_to(table, self.target).reshape(self.shape)
