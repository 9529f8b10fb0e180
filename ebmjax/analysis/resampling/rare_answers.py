"""Refits to resamples that lack a rare answer.

Such a resample has no finite estimate of that answer's field, but the other parameters have a limit. Adding a hundredth
of one row with the answer gives that limit, and a field that is finite but far from zero. A statistic is then evaluated
both there and with the field much further out, and it has a value wherever the two agree.
"""

from collections.abc import Iterable
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from ...data.table import Table
from ...fitting import Fit
from ...fitting.refitting.refitter import Refits, Refitter
from ...runtime.progress import Progress

_ADDED_COUNT = 0.01  # of one observation
_FURTHER_LOG_ODDS = 10
# So many rows of each answer are looked at first. They are enough to show that a resample has most answers.
_SCREENED_ROWS = 16


class _Answer(NamedTuple):
    """One state of one site, whose field has no penalty."""

    site: int
    rows: np.ndarray  # the rows of the table that have it
    fields: np.ndarray  # the places in θ of the fields that set how rare it is
    sign: int  # the direction in which those fields make it rarer


def refit_with_rare_answers(
    fit: Any, refitter: Refitter, counts: Iterable[np.ndarray], total: int, progress: Progress
) -> tuple[Refits, np.ndarray]:
    """The refits under these counts, and their estimates with the field of each absent answer moved further out."""
    answers = _unpenalised_answers(fit, refitter.table)
    if not answers:
        refits = refitter.refit(counts, total, progress)
        return refits, refits.thetas
    screened_rows = np.array([np.resize(answer.rows, _SCREENED_ROWS) for answer in answers])
    # A column with one answer left says nothing of its edges, unless a penalty sends them to zero.
    has_unpenalised_edges = (fit.recipe.problem.free_unpenalised & ~fit.model.definition.spared_by_penalty()).any()
    takes_constant_columns = fit.recipe.procedure.traits.selects or not has_unpenalised_edges
    added_count = _ADDED_COUNT * refitter.table.observation_weight
    absent_by_resample: list[list[_Answer]] = []

    def with_absent_answers(row_counts: np.ndarray) -> np.ndarray:
        unseen = compress(answers, ~row_counts[screened_rows].any(axis=1))
        absent = [answer for answer in unseen if not row_counts[answer.rows].any()]
        if not takes_constant_columns:
            sites = [answer.site for answer in absent]
            absent = [answer for answer in absent if fit.model.sizes[answer.site] - sites.count(answer.site) >= 2]
        absent_by_resample.append(absent)
        row_counts = row_counts.astype(float)
        row_counts[[answer.rows[0] for answer in absent]] = added_count
        return row_counts

    refits = refitter.refit(map(with_absent_answers, counts), total, progress)
    further = refits.thetas.copy()
    for theta, absent in zip(further, absent_by_resample, strict=True):
        for number, answer in enumerate(absent):
            theta[answer.fields] += answer.sign * (_FURTHER_LOG_ODDS + number)  # unequal, so that no two moves cancel
    return refits, further


def _unpenalised_answers(fit: Any, table: Table) -> list[_Answer]:
    """The answers in the table whose fields are free and have no penalty. Only a pairwise model has any."""
    places = fit.model.definition.places if isinstance(fit, Fit) else None
    if places is None or not places.held or places.tied_fields:
        return []
    is_unpenalised = fit.recipe.problem.free_unpenalised
    answers = []
    for site, (states, field_places) in enumerate(zip(table.x.T, places.fields, strict=True)):
        site_fields = field_places[field_places >= 0]
        for state in range(fit.model.sizes[site]):
            # The first state has no field. It gets rarer as all the other states' fields rise.
            fields = site_fields[state - 1 : state] if state else site_fields
            rows = np.flatnonzero(states == state)
            if rows.size and is_unpenalised[fields].all():
                answers.append(_Answer(site, rows, fields, -1 if state else 1))
    return answers
