"""Resamples that lack a rare answer.

Such a resample has no finite estimate of that answer's field, but the other parameters have a limit. A hundredth of one
row with the answer gives that limit, and a field that is merely far out. A statistic is then evaluated there and much
further out, and it counts wherever the two agree.
"""

from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from ...fitting import Fit
from ...fitting.recipe import kept_recipe
from ...procedures.lasso.penalised import Penalised

_TRACE = 0.01  # of one observation
_FURTHER = 10  # log-odds
_GLANCE = 16  # rows of each answer, which are enough to show that a resample has most answers


class _Answer(NamedTuple):
    site: int
    rows: np.ndarray  # that have it
    direction: np.ndarray  # the places in θ that make it rarer as they move
    sign: int


class RareAnswers:
    """It mends each resample's counts in turn, and keeps track of which answers each one lacked."""

    def __init__(self, fit: Fit) -> None:
        problem, model = kept_recipe(fit).problem, fit.model
        self._trace = _TRACE * problem.table.observation_weight
        self._answers: list[_Answer] = []
        self._lacked: list[list[_Answer]] = []
        if model.definition.places is None or not model.definition.places.held or model.definition.places.tied_fields:
            return
        self._sizes = model.sizes
        # A column with one answer left says nothing of its edges, unless a penalty sends them to zero.
        is_ridged = not (problem.free_unpenalised & ~model.definition.spared_by_penalty()).any()
        self._takes_constants = is_ridged or isinstance(kept_recipe(fit).method, Penalised)
        for site, (states, places) in enumerate(zip(problem.table.x.T, model.definition.places.fields, strict=True)):
            fields = places[places >= 0]
            for state in range(model.sizes[site]):
                moving = fields[state - 1 : state] if state else fields
                rows = np.flatnonzero(states == state)
                if rows.size and problem.free_unpenalised[moving].all():
                    self._answers.append(_Answer(site, rows, moving, -1 if state else 1))

    @cached_property
    def _some_rows(self) -> np.ndarray:
        return np.array([np.resize(answer.rows, _GLANCE) for answer in self._answers], int).reshape(-1, _GLANCE)

    def mended(self, counts: np.ndarray) -> np.ndarray:
        """The counts, with a trace of each answer that they lack."""
        unseen = compress(self._answers, ~counts[self._some_rows].any(axis=1))
        lacked = [answer for answer in unseen if not counts[answer.rows].any()]
        sites = [answer.site for answer in lacked]
        lacked = [a for a in lacked if self._takes_constants or sites.count(a.site) <= self._sizes[a.site] - 2]
        self._lacked.append(lacked)
        counts = counts.astype(float)
        counts[[answer.rows[0] for answer in lacked]] = self._trace
        return counts

    def further(self, thetas: np.ndarray) -> np.ndarray:
        """The resamples' estimates, with the field of each answer that they lacked moved further out."""
        moved = thetas.copy()
        for theta, lacked in zip(moved, self._lacked, strict=True):
            for number, answer in enumerate(lacked):
                theta[answer.direction] += answer.sign * (_FURTHER + number)  # unequally, so that none cancel
        return moved
