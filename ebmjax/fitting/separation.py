"""Empty cells in the one-way and two-way tables of a pairwise model: the commonest proof of separation."""

from functools import partial
from operator import add
from typing import Any, NamedTuple

import jax
import numpy as np

from ..engine.rows import Rows
from ..models import Model
from ..models.builtin.pairwise import Pairwise
from ..runtime.blocks import fold_blocks
from ..runtime.programs import program

_MOST_CELLS = 20_000


class EmptyCell(NamedTuple):
    """A combination of states that no row has, and a direction in θ that lowers its probability alone."""

    sites: tuple[int, ...]
    states: tuple[int, ...]
    direction: dict[int, int]


def empty_cells(model: Model, rows: Rows, free_unpenalised: np.ndarray) -> list[EmptyCell]:
    """The empty cells that move only free, unpenalised parameters. Rows are counted on the host or the device."""
    if not isinstance(model, Pairwise) or not model.definition.places.held or model.definition.places.tied_fields:
        return []
    sizes, fields = np.array(model.sizes), model.definition.places.fields
    offset = fields.max() + 1
    whole_tables = not model.definition.places.tied_couplings and (
        not model.definition.places.scored or sizes.max() == 2
    )
    with_pairs = bool(whole_tables and free_unpenalised[model.definition.layout.groups()["couplings"]].any())
    count = _unseen if isinstance(rows.weight, np.ndarray) else _unseen_on_device
    states, pairs = jax.device_get(count(model, rows, with_pairs))

    def indicator(site: int, state: int) -> list[tuple[int, int]]:
        """A state's indicator as signed terms: state 0 is the constant (numbered −1) less all the others."""
        return [(state - 1, 1)] if state else [(-1, 1), *((a, -1) for a in range(sizes[site] - 1))]

    cells = [
        EmptyCell((i,), (a,), {int(fields[i, s]): -sign for s, sign in indicator(i, a) if s >= 0})
        for i, a in np.argwhere(states & (np.arange(sizes.max()) < sizes[:, None])).tolist()
    ]
    for edge, a, b in np.argwhere(pairs)[:_MOST_CELLS].tolist() if with_pairs and pairs.any() else ():
        i, j = model.pairs[edge].tolist()
        table = model.definition.places.tables[edge]
        direction = {
            int(fields[j, t] if s < 0 else fields[i, s] if t < 0 else offset + table[s, t]): -u * v
            for s, u in indicator(i, a)
            for t, v in indicator(j, b)
            if max(s, t) >= 0
        }
        cells.append(EmptyCell((i, j), (a, b), direction))
    return [cell for cell in cells if free_unpenalised[list(cell.direction)].all()]


def _unseen(model: Pairwise, rows: Rows, with_pairs: bool) -> tuple[Any, Any]:
    """Which states [D, Q] no row has, and which pairs of states [E, Q, Q] none has although each of the two occurs."""
    xp, d, q = rows.weight.__array_namespace__(), len(model.sizes), max(model.sizes)
    width = q * (d if model.definition.places.graph is None else max(len(model.pairs), d))
    length = int(np.clip(2**24 // width, 1, 2**14))
    count = partial(_counts, model, with_pairs)
    total, singles, pairs = fold_blocks(count, partial(jax.tree.map, add), rows.data.x, None, length)
    # State 0 has what the other states leave.
    singles = xp.concatenate([total - singles.sum(axis=1, keepdims=True), singles], axis=1)
    if not with_pairs:
        return singles == 0, None
    first, second = (singles[ends] for ends in model.pairs.T)
    pairs = xp.concatenate([first[:, 1:, None] - pairs.sum(axis=2, keepdims=True), pairs], axis=2)
    pairs = xp.concatenate([second[:, None] - pairs.sum(axis=1, keepdims=True), pairs], axis=1)
    return singles == 0, (pairs == 0) & (first[:, :, None] > 0) & (second[:, None] > 0)


_unseen_on_device = program(_unseen, static_argnums=2)


def _counts(model: Pairwise, with_pairs: bool, x: Any, _: None) -> tuple[Any, Any, Any]:
    """The number of rows, and how many have each state [D, Q − 1] and pair [E, Q − 1, Q − 1] other than state 0.

    Padding repeats a real row, so it fills no empty cell. A block's counts are exact in float32.
    """
    xp = x.__array_namespace__()
    z = model.definition.places.indicators(x.astype(np.float32))
    rows, d, states = z.shape
    singles = z.sum(axis=0).astype(np.int32)
    if not with_pairs:
        return np.int32(rows), singles, None
    i, j = model.pairs.T
    if model.definition.places.graph is None:
        z = z.reshape(rows, -1)
        pairs = (z.T @ z).reshape(d, states, d, states)[i, :, j]
    else:
        pairs = xp.einsum("nea,neb->eab", z[:, i], z[:, j])
    return np.int32(rows), singles, pairs.astype(np.int32)
