"""The scores of a learning curve: an estimator's criterion on training and validation rows, within a budget of time.

The rows and their components are chosen once. Most of the sampling error then cancels between two steps' scores.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.table import Table
from ..engine.rows import Rows
from ..estimators import Estimator
from ..estimators.row import Row, Shared
from ..estimators.row_function import Criterion
from ..models.regression import for_criterion
from ..runtime.programs import program
from ..runtime.running_time import running_time
from .problem import Problem
from .table_rows import TableRows

_FEWEST_VALIDATION_ROWS = 512  # If the budget does not cover them, only some of each row's components are scored.
_VALIDATION_PER_TRAINING_ROW = 3  # Only the validation score decides anything, so it gets most of the budget.
_TIMED_ROWS = 128


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scorer:
    """The mean of the criterion m over fixed rows of one or two tables.

    Attributes:
        rows: their data are a `Row`, the row's number, and its share in each table's mean, [tables].
        components: how many of each row's components are scored, or None for all.
    """

    criterion: Criterion
    rows: Rows
    components: int | None = field(metadata={"static": True})

    @classmethod
    def within(cls, budget: float, problem: Problem, estimator: Estimator) -> "Scorer":
        """The scorer of the problem's table and its validation rows, which takes about `budget` nanoseconds."""
        criterion = Criterion(for_criterion(problem.model, problem.dtype), estimator)
        tables = [problem.table] if problem.validation is None else [problem.table, problem.validation]
        sources = _with_same_shapes([_distinct_rows(problem, table, estimator) for table in tables])
        row_time = _time_of_row(criterion, problem.cast(problem.theta), sources[0].data)
        affordable = budget / row_time

        # The training rows take a fixed share of the budget, and any that the validation rows leave.
        lengths = [len(rows.weight) for rows in sources]
        allowed = max(affordable, _FEWEST_VALIDATION_ROWS * (1 + 1 / _VALIDATION_PER_TRAINING_ROW))
        share = int(allowed / (1 + _VALIDATION_PER_TRAINING_ROW))
        validation_counts = [min(length, share * _VALIDATION_PER_TRAINING_ROW) for length in lengths[1:]]
        training_count = min(lengths[0], max(share, int(affordable) - sum(validation_counts)))
        counts = [training_count, *validation_counts]

        component_count = estimator.neighborhood.count(problem.model.sizes)
        components = int(np.ceil(component_count * affordable / sum(counts)))
        rng = np.random.default_rng(problem.seed)
        samples = [_sample(rows, count, rng) for rows, count in zip(sources, counts, strict=True)]
        return cls(criterion, _joined(samples), components if 2 * components <= component_count else None)

    def __call__(self, theta: Any) -> np.ndarray:
        """The training rows' score, and then the validation rows' if there are any."""
        return np.asarray(_scores(self, theta), float)


@program
def _scores(scorer: Scorer, theta: Array) -> Array:
    shared = scorer.criterion.prepare(theta)

    def kernel(chunk: Rows) -> Array:
        rows, numbers, shares = chunk.data
        values = _row_scores(scorer.criterion, shared, rows, numbers, scorer.components)
        weights = chunk.weight[:, None] * shares
        return jnp.where(weights > 0, weights * values[:, None], 0).sum(axis=0)  # One table's NaN stays in its score.

    return scorer.rows.reduce(kernel)


def _row_scores(criterion: Criterion, shared: Shared, rows: Row, numbers: Any, components: int | None) -> Array:
    """Each row's m, from components that depend only on its number."""
    keys = jax.vmap(partial(jax.random.fold_in, jax.random.key(0)))(numbers)
    mean = partial(criterion.sampled_mean, shared, components=components, batch_size=_TIMED_ROWS)
    return jax.vmap(mean)(rows, keys)


def _time_of_row(criterion: Criterion, theta: np.ndarray, rows: Row) -> float:
    """The estimated nanoseconds for all the components of one row. It depends on no clock, so fits are repeatable."""

    def scores(theta: Array, rows: Row) -> Array:
        return _row_scores(criterion, criterion.prepare(theta), rows, np.arange(_TIMED_ROWS), None)

    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct((_TIMED_ROWS, *array.shape[1:]), array.dtype), rows)
    return max(running_time(jax.make_jaxpr(scores)(theta, shapes).jaxpr) / _TIMED_ROWS, 1)


def _distinct_rows(problem: Problem, table: Table, estimator: Estimator) -> Rows:
    """The table's distinct rows as NumPy arrays, without padding."""
    source = TableRows(problem.model, table, problem.dtype, mesh=None, grouped=False).source_for(estimator.neighborhood)
    rows = source.as_numpy().as_rows()
    return rows.sliced(0, rows.row_count())


def _with_same_shapes(sources: list[Rows]) -> list[Rows]:
    """The tables' rows, with their lists of missing sites padded to one length."""
    widths = [0 if rows.data.missing_sites is None else rows.data.missing_sites.shape[1] for rows in sources]
    if not max(widths):
        return sources
    padded = []
    for rows, width in zip(sources, widths, strict=True):
        missing_sites = np.full((len(rows.weight), max(widths)), -1, np.int32)
        if width:
            missing_sites[:, :width] = rows.data.missing_sites
        padded.append(rows._replace(data=rows.data._replace(missing_sites=missing_sites)))
    return padded


def _sample(rows: Rows, count: int, rng: np.random.Generator) -> Rows:
    """At most `count` of the rows, with weights that sum to 1 and give an unbiased estimate of the rows' mean.

    The sample is systematic, in proportion to the weights. Rows that are all alike in weight are drawn at most once.
    """
    shares = rows.weight.astype(float) / rows.weight.sum(dtype=float)
    chosen = np.arange(len(shares))
    if count < len(shares):
        order = rng.permutation(len(shares))
        points = (np.arange(count) + rng.random()) / count
        chosen = order[np.searchsorted(np.cumsum(shares[order])[:-1], points)]
        shares = np.full(count, 1 / count)
    shares = shares.astype(rows.weight.dtype)
    return Rows(jax.tree.map(lambda array: array[chosen], rows.data), shares, shares)


def _joined(samples: list[Rows]) -> Rows:
    """The samples as the rows of one `Scorer`, so that one compiled program scores them all."""
    rows: Rows = jax.tree.map(lambda *arrays: np.concatenate(arrays), *samples)
    table_of_row = np.repeat(np.arange(len(samples)), [len(sample.weight) for sample in samples])
    shares = np.eye(len(samples), dtype=rows.weight.dtype)[table_of_row] * rows.weight[:, None]
    numbers = np.arange(len(shares), dtype=np.int32)
    ones = np.ones_like(rows.weight)
    return jax.device_put(Rows((rows.data, numbers, shares), ones, ones))
