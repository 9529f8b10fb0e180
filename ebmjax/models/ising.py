"""The Ising model."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from .builtin import Design, EmptyCell, SiteRegression, count_sites, zeros


class IsingParams(NamedTuple):
    """`fields` [D], and `couplings` [D(D−1)/2] for the pairs i < j, row by row."""

    fields: Any
    couplings: Any


def _to_spins(model: "Ising", theta: np.ndarray) -> np.ndarray:
    """x = (1 + s)/2 gives J = coupling/4 and h_i = field_i/2 + Σ_j J_ij."""
    d = len(model.sizes)
    result = np.concatenate([theta[:d] / 2, theta[d:] / 4])
    for ends in model.pairs.T:
        np.add.at(result, ends, theta[d:] / 4)
    return result


def _to_w(model: "Ising", theta: np.ndarray) -> np.ndarray:
    """E = −xᵀWx has the fields on its diagonal, and half of each coupling on either side of it."""
    d = len(model.sizes)
    return np.concatenate([theta[:d], theta[d:] / 2])


class Ising(SiteRegression):
    """E(x) = −Σ_i fields_i·x_i − Σ_{i<j} couplings_ij·x_i·x_j, with x ∈ {0, 1}.

    Args:
        d: the number of sites, or their names.

    >>> Ising(["a", "b", "c"]).names
    ('a', 'b', 'c', 'a:b', 'a:c', 'b:c')
    """

    kind = "ising"
    _conversions: ClassVar = {"spins": _to_spins, "w": _to_w}

    def __init__(self, d: int | Sequence[str]) -> None:
        d, labels = count_sites(d)
        couplings = zeros(d * (d - 1) // 2)
        super().__init__(IsingParams(zeros(d), couplings), [2] * d, labels, {"d": d})

    @classmethod
    def _for_table(cls, sizes: Sequence[int], y: np.ndarray | None) -> Self:
        return cls(len(sizes))

    @cached_property
    def pairs(self) -> np.ndarray:
        """The two sites of each coupling, [number of couplings, 2]."""
        return np.transpose(np.triu_indices(len(self.sizes), 1))

    def coupling_matrix(self, params: IsingParams) -> Any:
        """The couplings as a symmetric [D, D] matrix with a zero diagonal."""
        d, (i, j) = len(self.sizes), self.pairs.T
        if isinstance(params.couplings, Array):
            upper: Any = jnp.zeros((d, d), params.couplings.dtype).at[i, j].set(params.couplings, unique_indices=True)
        else:
            upper = np.zeros((d, d))
            upper[i, j] = params.couplings
        return upper + upper.T

    def _formula(self, params: IsingParams, x: Array, *y: Any) -> Array:
        return -x @ (params.fields + self.coupling_matrix(params) @ x / 2)

    def _features(self, x: Any, y: Any) -> Any:
        xp = x.__array_namespace__()
        return xp.concatenate([xp.ones_like(x[..., :1]), x], axis=-1)

    def _weights(self, params: IsingParams) -> Array:
        return jnp.concatenate([params.fields[:, None], self.coupling_matrix(params)], axis=1)[:, None]

    @cached_property
    def _design(self) -> Design:
        d = len(self.sizes)
        positions = self.coupling_matrix(self.unflatten(np.arange(self.size)))
        index = np.column_stack([np.arange(d), positions]).astype(np.int32)
        return Design(index[:, None], np.column_stack([np.ones(d), positions > 0])[:, None])

    def _names(self) -> Iterator[str]:
        sites = self._site_names()
        yield from sites
        yield from (f"{sites[i]}:{sites[j]}" for i, j in self.pairs.tolist())

    def _empty_cells(self, x: np.ndarray) -> list[EmptyCell]:
        d, (i, j) = len(self.sizes), self.pairs.T
        both = np.zeros((d, d))
        for start in range(0, len(x), 2**14):  # counts this small are exact in float32
            part = x[start : start + 2**14].astype(np.float32)
            both += part.T @ part
        ones, n = both.diagonal(), len(x)
        varies = (ones > 0) & (ones < n)
        cells = [
            EmptyCell((s,), (int(ones[s] == 0),), {s: np.sign(ones[s] - 0.5)}) for s in np.flatnonzero(~varies).tolist()
        ]
        n11 = both[i, j]
        counts = {(0, 0): n - ones[i] - ones[j] + n11, (0, 1): ones[j] - n11, (1, 0): ones[i] - n11, (1, 1): n11}
        for (a, b), count in counts.items():
            # Minus the coefficients of the cell's indicator, (1 − a + s·x_i)(1 − b + t·x_j).
            s, t = 2 * a - 1, 2 * b - 1
            for k in np.flatnonzero((count == 0) & varies[i] & varies[j]):
                terms = {i[k]: -s * (1 - b), j[k]: -t * (1 - a), d + k: -s * t}
                cells.append(EmptyCell((i[k], j[k]), (a, b), {p: v for p, v in terms.items() if v}))
        return cells
