"""Levels inside an ordinal scale that nobody chose.

Such a level keeps its score, so that the levels above it keep theirs. The estimate of its probability is 0, which
takes a field of minus infinity. The field is therefore held so low that the probability is 0 in floating point, and
the other parameters converge to their limit.
"""

from dataclasses import replace

import numpy as np

from ..data import Coding
from ..errors import InputError, listing
from ..models import Model, Ordinal
from .problem import Problem

EMPTY_FIELD = -10_000.0


def hold_empty_levels(problem: Problem) -> Problem:
    """Fix the fields of an ordinal model's empty inner levels, except those that the user fixed or penalised."""
    model = problem.model
    if not isinstance(model, Ordinal):
        return problem
    field_places = model.definition.places.fields
    is_inner = np.zeros(model.size, bool)
    is_chosen = np.zeros(model.size, bool)
    for places, states, size in zip(field_places, problem.table.examples.T, model.sizes, strict=True):
        chosen_states = np.flatnonzero(np.bincount(states, minlength=size))
        # State 0 has no field. Tied sites share their places.
        is_inner[places[chosen_states[0] : max(chosen_states[-1] - 1, 0)]] = True
        is_chosen[places[chosen_states[chosen_states > 0] - 1]] = True
    held = is_inner & ~is_chosen & problem.free_unpenalised
    if not held.any():
        return problem

    levels = [
        f"{name} = {labels[state]}"
        for (name, labels), places in zip(problem.table.coding.items(), field_places, strict=True)
        for state in range(1, len(labels))
        if held[places[state - 1]]
    ]
    note = (
        f"No row has {listing(levels)}. Such a level keeps its place on the scale, with probability 0: its field is "
        f"fixed at {EMPTY_FIELD:,.0f}."
    )
    return replace(
        problem,
        table=replace(problem.table, notes=(*problem.table.notes, note)),
        theta=np.where(held, EMPTY_FIELD, problem.theta),
        given=problem.given | held,
        free=problem.free & ~held,
    )


def check_no_empty_level(model: Model, theta: np.ndarray, coding: Coding, x: np.ndarray) -> None:
    """Refuse to score rows `x` if one has a level of probability 0. Its score would only reflect `EMPTY_FIELD`."""
    if not isinstance(model, Ordinal):
        return
    for (name, labels), places, states in zip(coding.items(), model.definition.places.fields, x.T, strict=True):
        for state in np.flatnonzero((places >= 0) & (theta[places] == EMPTY_FIELD)) + 1:
            if (states == state).any():
                raise InputError(
                    f"Column {name!r} has the level {labels[state]!r}, which no fitted row had, so its probability is "
                    "0. Leave out those rows, or fit with a penalty on the fields (l2={'fields.*': 0.1})."
                )
