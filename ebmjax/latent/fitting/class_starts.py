"""A starting point for latent classes by the method of moments.

The items are split at random into three groups, or *views*, which are independent given the class. A tensor
decomposition of the views' joint table then gives the classes' shares and profiles.

Within a view, a *block* is a few items merged into one variable, with a state for each combination of their answers.
The view's value is one of its blocks, chosen at random, together with that block's state. So a view's table is its
blocks' tables side by side.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from ..em.parameters import Parameters
from ..em.runs import EM, smoothed
from ..moments.counting import Moment, count_moments
from ..moments.views import Decomposition, decompose, stochastic, weakest_pair
from .shared_steps import no_start, weak_start

Block = tuple[int, ...]  # the numbers of its items
Grouping = list[list[Block]]  # the blocks of each of the three views

_GROUPINGS = 6  # random groupings that are tried
_MOST_BLOCKS = 3  # in one view
_BLOCK_STATES = 16  # a block takes more items while it has at most this many states
_MOST_CELLS = 2**21  # in the three views' joint table


def moment_start(em: EM, k: int, seed: int) -> tuple[np.ndarray | None, list[str]]:
    """The moment estimate of θ with the highest likelihood over several groupings, if there is one, and notes on it."""
    if k == 1:
        return None, []
    layout = em.likelihood.layout
    sizes = list(layout.graph.observed.values())
    rng = np.random.default_rng(seed)
    attempts = [_random_grouping(sizes, k, rng) for _ in range(_GROUPINGS)]
    groupings = [grouping for grouping in attempts if grouping is not None]
    if not groupings:
        return None, no_start(f"{k} classes", f"the items cannot form three views of {k} states")

    # Each scope holds the items of three blocks, one from each view.
    scopes = [a + b + c for grouping in groupings for a, b, c in product(*grouping)]
    moments = count_moments(em.host_rows.data, em.host_rows.weight.astype(float), sizes, scopes)
    groupings = [views for views in groupings if all(moments[a + b + c].n for a, b, c in product(*views))]
    if not groupings:
        return None, no_start(f"{k} classes", "too few rows have enough items together")

    starts = []
    p_values = []
    for grouping in groupings:
        first_blocks = [view[0] for view in grouping]
        rows = moments[sum(first_blocks, ())].n
        p_values.append(weakest_pair(_table_of_blocks(first_blocks, moments, sizes), k, rows).p)
        first, second, third = grouping
        joint = np.block(
            [[[_table_of_blocks([a, b, c], moments, sizes) for c in third] for b in second] for a in first]
        )
        theta = _theta_of(decompose(joint, k, seed=seed), grouping, layout)
        starts.append(em.evaluate(smoothed(theta, layout.block)).following)
    best_start = max(starts, key=lambda theta: em.evaluate(theta).value)
    return best_start, weak_start(f"{k} classes", min(1.0, *p_values))


def _states(items: Sequence[int], sizes: Sequence[int]) -> int:
    """The number of combinations of these items' answers."""
    return math.prod(sizes[item] for item in items)


def _random_grouping(sizes: Sequence[int], k: int, rng: np.random.Generator) -> Grouping | None:
    """The items split at random into three views, or None if a view's first block has fewer than k states."""
    dealt: list[list[int]] = [[], [], []]
    for item in sorted(rng.permutation(len(sizes)), key=lambda item: -min(sizes[item], k)):
        smallest_view = min(dealt, key=lambda items: _states(items[:64], sizes))
        smallest_view.append(int(item))
    grouping = [_blocks(items, sizes, k) for items in dealt]
    can_have_rank_k = all(_states(view[0], sizes) >= max(k, 2) for view in grouping)
    cells = math.prod(sum(_states(block, sizes) for block in view) for view in grouping)
    return grouping if can_have_rank_k and cells <= _MOST_CELLS else None


def _blocks(items: Sequence[int], sizes: Sequence[int], k: int) -> list[Block]:
    """One view's items, merged into blocks. The first block has k states if it can. Some items may be left out."""
    blocks: list[Block] = [()]
    for item in items:
        states = _states(blocks[-1], sizes)
        must_grow = states == 1 or (len(blocks) == 1 and states < k)
        if must_grow or states * sizes[item] <= _BLOCK_STATES:
            blocks[-1] += (item,)
        elif len(blocks) < _MOST_BLOCKS:
            blocks.append((item,))
    return blocks


def _table_of_blocks(blocks: Sequence[Block], moments: Mapping[Block, Moment], sizes: Sequence[int]) -> np.ndarray:
    """The joint frequencies of some blocks, with an axis for each."""
    return moments[sum(blocks, ())].table.reshape([_states(block, sizes) for block in blocks])


def _theta_of(decomposition: Decomposition, grouping: Grouping, layout: Parameters) -> np.ndarray:
    """θ from a decomposition. Each item's table is a margin of its block's, or uniform if it is in no block."""
    (hidden,) = layout.graph.hidden
    names = list(layout.graph.observed)
    sizes = list(layout.graph.observed.values())
    k = len(decomposition.shares)
    theta = 1 / np.bincount(layout.block)[layout.block]
    theta[layout.index[hidden]] = decomposition.shares
    for view, view_table in zip(grouping, decomposition.tables, strict=True):
        ends = np.cumsum([_states(block, sizes) for block in view])
        for block, flat_table in zip(view, np.split(view_table, ends[:-1], axis=1), strict=True):
            block_table = flat_table.reshape(k, *(sizes[item] for item in block))
            for axis, item in enumerate(block, 1):
                margin = np.moveaxis(block_table, axis, 1).reshape(k, sizes[item], -1).sum(axis=2)
                theta[layout.index[names[item]]] = stochastic(margin)
    return theta
