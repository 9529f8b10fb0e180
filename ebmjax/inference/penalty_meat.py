"""What a ridge penalty adds to J."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..engine.objective import Objective
from ..estimators.log_ratio import Ratio
from ..estimators.row_function import Criterion
from ..runtime.programs import program

_EMPTY_CELL_LOG_ODDS = math.log(0.01)  # about what a penalised fit gives to a row that the table lacks


@program
def penalty_meat(objective: Objective, theta: Array, logit_scale: Any) -> Array:
    """The diagonal [P] that the ridge adds to the summed J. `logit_scale` is that of the problem's `Scale`.

    A ridge is a normal prior, and so adds its curvature. It also stands in for the rows of an empty cell, which leave J
    near 0. Its gradient equals the score of some fraction of such a row, so it adds that fraction of the squared score.
    """
    curvature = 2 * objective.ridge
    score = _score_of_unlikely_row(objective.m, theta.dtype) if isinstance(objective.m, Criterion) else 1
    return jnp.where(objective.free, curvature + abs(curvature * theta * logit_scale) * score, 0)


def _score_of_unlikely_row(m: Criterion, dtype: Any) -> Array:
    """The transfer's slope at the log-odds of an empty cell. It is at least 1, as for `pl`, and is 5 for `mpf`."""
    log_odds = jnp.full(m.estimator.neighborhood.count(m.model.sizes), _EMPTY_CELL_LOG_ODDS, dtype)
    slopes = jax.grad(lambda t: m.estimator.transfer(Ratio.from_log_odds(t)).sum())(log_odds)
    return jnp.maximum(abs(slopes).max(), 1)
