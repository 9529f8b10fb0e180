"""Weighted rows, in the shapes that compiled programs take."""

from collections.abc import Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Rows(NamedTuple):
    """Weighted rows. `data` is a pytree whose leaves share a leading axis.

    `weight` (count·w) weights the criterion and H, and `weight2` (count·w²) weights J. When `used` is given, rows from
    that position on are padding, whose chunks are skipped. It is traced, so tables of different lengths share one
    program; the reduction is then differentiable in forward mode only. `rest` holds further rows with other shapes.
    With a `placement`, the rows are spread over devices or streamed, and only `reduce_rows` and `host` may read them.
    """

    data: Any
    weight: Any
    weight2: Any
    used: Any = None
    rest: Any = None
    placement: Any = None

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        return parts[0]._replace(rest=cls.joined(parts[1:]) if len(parts) > 1 else None)

    def parts(self) -> list["Rows"]:
        return [self._replace(rest=None), *([] if self.rest is None else self.rest.parts())]

    def spans(self) -> list[slice]:
        """Where each part's rows fall, when all are numbered in turn without their padding."""
        parts = (part if part.placement is None else part.placement.rows for part in self.parts())
        ends = np.cumsum([0, *(len(part.weight) if part.used is None else int(part.used) for part in parts)])
        return [slice(a, b) for a, b in pairwise(ends.tolist())]

    def host(self) -> "Rows":
        """As NumPy arrays. Of rows that are split between processes, these are this one's own."""
        return self.joined([jax.device_get(p) if p.placement is None else p.placement.rows for p in self.parts()])

    def bare(self) -> "Rows":
        """The arrays alone."""
        return Rows(self.data, self.weight, self.weight2)

    @property
    def mass(self) -> Any:
        """The sum of the weights."""
        return sum(part.weight.sum() if part.placement is None else part.placement.mass for part in self.parts())

    def trimmed(self) -> "Rows":
        """With little padding left, for rows that will be summed so often that a program of their own pays."""
        parts = zip(self.host().parts(), self.spans(), strict=True)
        bare = [jax.tree.map(itemgetter(slice(s.stop - s.start)), part._replace(used=None)) for part, s in parts]
        return self.joined([part.packed(steps=8) for part in bare])

    def laid_out(self, weights: np.ndarray) -> list[np.ndarray]:
        """Host weights […, rows] as one padded array per part, for `reweighted`."""
        arrays = []
        for part, span in zip(self.parts(), self.spans(), strict=True):
            arrays.append(np.zeros((*weights.shape[:-1], len(part.weight)), part.weight.dtype))
            arrays[-1][..., : span.stop - span.start] = weights[..., span]
        return arrays

    def reweighted(self, weights: Sequence[Any]) -> "Rows":
        return self.joined([part._replace(weight=w, weight2=w) for part, w in zip(self.parts(), weights, strict=True)])

    @classmethod
    def unweighted(cls, data: Any, dtype: Any) -> "Rows":
        ones = jnp.ones(len(jax.tree.leaves(data)[0]), dtype)
        return cls(data, ones, ones)

    def padded(self, length: int) -> "Rows":
        """Lengthened with weightless copies of the last row, on which `m` is finite if it is on the data."""
        extra = length - len(self.weight)

        def pad(a: Any, mode: Any) -> Any:
            xp: Any = np if isinstance(a, np.ndarray) else jnp
            return xp.pad(a, [(0, extra)] + [(0, 0)] * (a.ndim - 1), mode) if extra else a

        data = jax.tree.map(lambda a: pad(a, "edge"), self.data)
        return Rows(data, pad(self.weight, "constant"), pad(self.weight2, "constant"), self.used)

    def packed(self, row_capacity: int = 0, steps: int = 1) -> "Rows":
        """Host rows on the device, in arrays whose shape depends only on `row_capacity`, the most rows to be expected.

        The length is a power of two from 64, or with more `steps` a multiple of that fraction of one.
        """
        n = len(self.weight)
        unit = max(64 if steps == 1 else 1, (1 << (max(n, row_capacity) - 1).bit_length()) // steps)
        length = -(-max(n, row_capacity) // unit) * unit
        return jax.device_put(self.padded(length)._replace(used=np.int32(n)))
