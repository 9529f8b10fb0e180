"""An estimator's criterion for rows with missing cells, which are summed out as they are in a fit."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from ...data.missing import DEFAULT_COMPLETIONS
from ...engine.reduction import map_rows
from ...estimators import Estimator
from ...estimators.arguments import frozen_criterion
from ...estimators.row import Row
from ...estimators.row_function import Criterion
from ...models import Model
from ...models.marginal import narrow_elimination
from ...runtime.precision import working_dtype
from ...runtime.programs import program


def observed_criteria(model: Model, estimator: Estimator, theta: np.ndarray, x: np.ndarray, y: Any) -> np.ndarray:
    """The paper's m for the observed cells of each row, [N], where x [N, D] has −1 at the missing ones.

    It is NaN for a row with no observed cell. Unless the graph is narrow, it is also NaN for one that lacks more cells
    than a fit sums out by default.
    """
    dtype = working_dtype(None)
    theta = theta.astype(dtype)
    y = y.astype(dtype) if y is not None and y.dtype.kind == "f" else y
    is_missing = x < 0
    rows = Row(np.maximum(x, 0), y)
    m = frozen_criterion(model, estimator, rows, jax.device_put(theta))
    missing_counts = is_missing.sum(axis=1)
    most_listed = max(np.log2(DEFAULT_COMPLETIONS) / np.log2(max(*model.sizes, 2)), 1)
    is_scored = missing_counts < len(model.sizes)
    if (missing_counts > most_listed).any() and narrow_elimination(m.model, None if y is None else y[0]) is None:
        is_scored &= missing_counts <= most_listed
    values = np.full(len(x), np.nan)
    if is_scored.any():
        sites = np.argsort(~is_missing, axis=1, kind="stable")[:, : missing_counts[is_scored].max()].astype(np.int32)
        rows = rows._replace(missing_sites=np.where(np.take_along_axis(is_missing, sites, axis=1), sites, -1))
        values[is_scored] = _criteria(m, theta, jax.tree.map(lambda array: array[is_scored], rows))
    return values


@program
def _criteria(m: Criterion, theta: Array, rows: Row) -> Array:
    with jax.default_matmul_precision("highest"):
        return map_rows(partial(m, m.prepare(theta)), rows) / m.estimator.neighborhood.count(m.model.sizes)
