"""Empty cells in the one-way and two-way tables of a pairwise model, which are the commonest proof of separation.

There are D sites with at most Q states, and E edges. State 0 is the reference, and has no parameters.
"""

from functools import partial
from operator import add
from typing import Any

import jax
import numpy as np

from ...runtime.blocks import fold_blocks
from ...runtime.programs import program
from ..definition import Definition, EmptyCell
from ..places import Places

# The most empty cells of two-way tables that are listed.
_MOST_CELLS = 20_000
# A block has at most this many rows, and its indicators hold at most this many numbers.
_BLOCK_ROWS = 2**14
_BLOCK_NUMBERS = 2**24
# Among the indicators of a site's states, this number stands for the constant 1.
_CONSTANT = -1


def empty_cells(definition: Definition, x: Any, free_unpenalised: np.ndarray) -> list[EmptyCell]:
    """The cells that no row of x [N, D] has, and whose directions move only free, unpenalised parameters.

    The rows are counted where they are, on the host or on the device.
    """
    places = _places(definition)
    if not places.held or places.tied_fields:
        return []
    sizes = np.array(places.sizes)
    has_whole_tables = not places.tied_couplings and (not places.scored or sizes.max() == 2)
    with_pairs = bool(has_whole_tables and free_unpenalised[definition.layout.groups()["couplings"]].any())
    find_unseen = _unseen if isinstance(x, np.ndarray) else _unseen_on_device
    unseen_states, unseen_pairs = jax.device_get(find_unseen(definition, x, with_pairs))

    is_state = np.arange(sizes.max()) < sizes[:, None]
    cells = [_state_cell(places, *cell) for cell in np.argwhere(unseen_states & is_state).tolist()]
    if with_pairs and unseen_pairs.any():
        cells += [_pair_cell(places, *cell) for cell in np.argwhere(unseen_pairs)[:_MOST_CELLS].tolist()]
    return [cell for cell in cells if free_unpenalised[list(cell.direction)].all()]


def _places(definition: Definition) -> Places:
    assert definition.places is not None
    return definition.places


def _indicator_terms(size: int, state: int) -> list[tuple[int, int]]:
    """A state's indicator as (indicator, sign) terms. That of state 0 is the constant less all the other states'."""
    if state:
        return [(state - 1, 1)]
    return [(_CONSTANT, 1), *((other, -1) for other in range(size - 1))]


def _state_cell(places: Places, site: int, state: int) -> EmptyCell:
    terms = _indicator_terms(places.sizes[site], state)
    direction = {int(places.fields[site, term]): -sign for term, sign in terms if term != _CONSTANT}
    return EmptyCell((site,), (state,), direction)


def _pair_cell(places: Places, edge: int, first_state: int, second_state: int) -> EmptyCell:
    """The cell's indicator is the product of its two states' indicators, and each term of that has a parameter."""
    first, second = places.pairs[edge].tolist()
    direction = {}
    for a, first_sign in _indicator_terms(places.sizes[first], first_state):
        for b, second_sign in _indicator_terms(places.sizes[second], second_state):
            if a == b == _CONSTANT:
                continue
            if a == _CONSTANT:
                place = places.fields[second, b]
            elif b == _CONSTANT:
                place = places.fields[first, a]
            else:
                place = places.edges[edge, a, b]
            direction[int(place)] = -first_sign * second_sign
    return EmptyCell((first, second), (first_state, second_state), direction)


def _unseen(definition: Definition, x: Any, with_pairs: bool) -> tuple[Any, Any]:
    """Which states [D, Q] no row has, and which pairs of states [E, Q, Q] none has although each of the two occurs."""
    places = _places(definition)
    xp = x.__array_namespace__()
    sites = len(places.sizes)
    numbers_per_row = max(places.sizes) * (sites if places.graph is None else max(len(places.pairs), sites))
    length = int(np.clip(_BLOCK_NUMBERS // numbers_per_row, 1, _BLOCK_ROWS))
    count = partial(_counts, places, with_pairs)
    total, singles, pairs = fold_blocks(count, partial(jax.tree.map, add), x, None, length)
    # State 0 has the rows that the other states leave.
    singles = xp.concatenate([total - singles.sum(axis=1, keepdims=True), singles], axis=1)
    if not with_pairs:
        return singles == 0, None
    first, second = (singles[ends] for ends in places.pairs.T)
    pairs = xp.concatenate([first[:, 1:, None] - pairs.sum(axis=2, keepdims=True), pairs], axis=2)
    pairs = xp.concatenate([second[:, None] - pairs.sum(axis=1, keepdims=True), pairs], axis=1)
    return singles == 0, (pairs == 0) & (first[:, :, None] > 0) & (second[:, None] > 0)


_unseen_on_device = program(_unseen, static_argnums=2)


def _counts(places: Places, with_pairs: bool, x: Any, _weight: None) -> tuple[Any, Any, Any]:
    """The number of rows, and how many have each state [D, Q − 1] and pair [E, Q − 1, Q − 1] other than state 0.

    Padding repeats a real row, so it fills no empty cell. A block's counts are exact in float32.
    """
    xp = x.__array_namespace__()
    z = places.indicators(x.astype(np.float32))
    rows, sites, states = z.shape
    singles = z.sum(axis=0).astype(np.int32)
    if not with_pairs:
        return np.int32(rows), singles, None
    first, second = places.pairs.T
    if places.graph is None:
        z = z.reshape(rows, -1)
        pairs = (z.T @ z).reshape(sites, states, sites, states)[first, :, second]
    else:
        pairs = xp.einsum("nea,neb->eab", z[:, first], z[:, second])
    return np.int32(rows), singles, pairs.astype(np.int32)
