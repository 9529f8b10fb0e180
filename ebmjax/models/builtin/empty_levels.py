"""Levels inside an ordinal scale that nobody chose.

Such a level keeps its score, so that the levels above it keep theirs. The estimate of its probability is 0, which
takes a field of minus infinity. The field is therefore held so low that the probability is 0 in floating point, and
the other parameters converge to their limit.
"""

import numpy as np

from ...data import Coding
from ...data.table import Table
from ...errors import InputError, listing
from ...keywords import Keyword
from ..definition import Held
from ..places import Places

EMPTY_FIELD = -10_000.0


def held_empty_levels(places: Places, table: Table, free_unpenalised: np.ndarray) -> Held | None:
    """The fields of the empty inner levels, except those that the user fixed or penalised."""
    is_inner = np.zeros(len(free_unpenalised), bool)
    is_chosen = np.zeros(len(free_unpenalised), bool)
    for fields, states, size in zip(places.fields, table.examples.T, places.sizes, strict=True):
        chosen_states = np.flatnonzero(np.bincount(states, minlength=size))
        # State 0 has no field. Tied sites share their fields.
        is_inner[fields[chosen_states[0] : max(chosen_states[-1] - 1, 0)]] = True
        is_chosen[fields[chosen_states[chosen_states > 0] - 1]] = True
    is_held = is_inner & ~is_chosen & free_unpenalised
    if not is_held.any():
        return None

    levels = [
        f"{name} = {labels[state]}"
        for (name, labels), fields in zip(table.coding.items(), places.fields, strict=True)
        for state in range(1, len(labels))
        if is_held[fields[state - 1]]
    ]
    note = (
        f"No row has {listing(levels)}. Such a level keeps its place on the scale, with probability 0: its field is "
        f"fixed at {EMPTY_FIELD:,.0f}."
    )
    return Held(is_held, EMPTY_FIELD, note)


def check_no_empty_level(places: Places, theta: np.ndarray, coding: Coding, x: np.ndarray) -> None:
    """Refuse to score the rows x if one has a level of probability 0. Its score would only reflect `EMPTY_FIELD`."""
    for (name, labels), fields, states in zip(coding.items(), places.fields, x.T, strict=True):
        for state in np.flatnonzero((fields >= 0) & (theta[fields] == EMPTY_FIELD)) + 1:
            if (states == state).any():
                penalty = Keyword("l2", {"fields.*": 0.1})
                raise InputError(
                    f"Column {name!r} has the level {labels[state]!r}, which no fitted row had, so its probability is "
                    f"0. Leave out those rows, or fit with a penalty on the fields ({penalty})."
                )
