"""Empty cells in the one-way and two-way tables of a pairwise model: the commonest proof of separation."""

from typing import TYPE_CHECKING

import numpy as np

from .model import EmptyCell

if TYPE_CHECKING:
    from .pairwise import Pairwise

_MOST_CELLS = 20_000


def empty_cells(model: "Pairwise", x: np.ndarray, loose: np.ndarray) -> list[EmptyCell]:
    """Those whose direction moves only `loose` parameters. The model has a reference state and untied fields."""
    fields, tables = model._places
    sizes, offset = np.array(model.sizes), fields.max() + 1
    seen = np.stack([np.count_nonzero(x == a, axis=0) for a in range(sizes.max())], axis=1)

    def indicator(site: int, state: int) -> list[tuple[int, int]]:
        """A state's indicator as signed terms: state 0 is the constant (numbered −1) less all the others."""
        return [(state - 1, 1)] if state else [(-1, 1), *((a, -1) for a in range(sizes[site] - 1))]

    cells = [
        EmptyCell((i,), (a,), {int(fields[i, s]): -sign for s, sign in indicator(i, a) if s >= 0})
        for i, a in np.argwhere((seen == 0) & (np.arange(sizes.max()) < sizes[:, None])).tolist()
    ]
    whole_tables = not model._tied_couplings and (not model._scored or sizes.max() == 2)
    if whole_tables and loose[offset : offset + tables.max(initial=-1) + 1].any():
        first, second = model.pairs.T
        empty = (_pair_counts(model, x, seen) == 0) & (seen[first, :, None] > 0) & (seen[second, None] > 0)
        for edge, a, b in np.argwhere(empty)[:_MOST_CELLS].tolist():
            i, j = model.pairs[edge].tolist()
            direction = {
                int(fields[j, t] if s < 0 else fields[i, s] if t < 0 else offset + tables[edge, s, t]): -u * v
                for s, u in indicator(i, a)
                for t, v in indicator(j, b)
                if max(s, t) >= 0
            }
            cells.append(EmptyCell((i, j), (a, b), dict(direction)))
    return [cell for cell in cells if loose[list(cell.direction)].all()]


def _pair_counts(model: "Pairwise", x: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """[E, Q, Q]."""
    (i, j), (d, q) = model.pairs.T, seen.shape
    counts = np.zeros((len(i), q, q))
    rows = int(np.clip(2**24 // ((d if model._edges is None else max(len(i), d)) * q), 1, 2**14))
    for start in range(0, len(x), rows):  # counts this small are exact in float32
        z = model._indicators(x[start : start + rows].astype(np.float32))
        if model._edges is None:
            z = z.reshape(len(z), -1)
            counts[:, 1:, 1:] += (z.T @ z).reshape(d, q - 1, d, q - 1)[i, :, j]
        else:
            counts[:, 1:, 1:] += np.einsum("nea,neb->eab", z[:, i], z[:, j])
    counts[:, 1:, 0] = seen[i, 1:] - counts[:, 1:].sum(axis=2)
    counts[:, 0] = seen[j] - counts.sum(axis=1)
    return counts
