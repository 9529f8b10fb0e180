"""Finds the clamps that an infinite parameter forbids. Its finite stand-in alone would give them an answer."""

import math
from dataclasses import replace

import numpy as np

from ..errors import InputError
from .exact import exact_sums
from .query import Query

_LEAST_PENALTY = 1


def forbidden_rows(query: Query) -> np.ndarray:
    """A mask [N] of the rows in which every state of the free sites is forbidden. It needs exact sums to find any."""
    is_forbidden = np.zeros(len(query.clamp), bool)
    if query.at_double is None or query.clamp.max() < 0:
        return is_forbidden
    unclamped = _least_penalties(replace(query, clamp=np.full_like(query.clamp, -1)))
    clamped = None if unclamped is None else _least_penalties(query)
    if unclamped is None or clamped is None:
        return is_forbidden
    return np.asarray(clamped - unclamped > _LEAST_PENALTY + 1e-4 * abs(unclamped))


def refuse_forbidden_clamps(query: Query) -> None:
    """Raise `InputError` if a row's clamped states have no probability."""
    rows = np.flatnonzero(forbidden_rows(query))
    if rows.size:
        place = "" if query.single else f" in row {rows[0] + 1:,}"
        raise InputError(f"An infinite parameter forbids the states of clamp{place}. Correct them, or free a site.")


def _least_penalties(query: Query) -> np.ndarray | None:
    """For each row, the least energy that the stand-ins add to a state, [N]. None if the sums cannot be exact."""
    assert query.at_double is not None
    usual, doubled = (
        exact_sums(replace(query, theta=theta), "auto", (), math.inf) for theta in (query.theta, query.at_double)
    )
    if usual is None or doubled is None:
        return None
    with np.errstate(invalid="ignore"):  # The energy itself may forbid a row, which the exact sums report.
        return np.asarray(usual.log_sums() - doubled.log_sums())
