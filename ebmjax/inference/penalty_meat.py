"""What a penalty adds to J."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..engine.objective import Objective
from ..estimators.log_ratio import Ratio
from ..estimators.row_function import Criterion
from ..runtime.programs import program

_EMPTY_CELL_LOG_ODDS = math.log(0.01)  # about what a penalised fit gives a row that the table lacks


@program
def penalty_meat(objective: Objective, theta: Array, unit: Any) -> Array:
    """The diagonal [P] that it adds to the summed J. One `unit` of a parameter moves a log-odds by about 1.

    A ridge is a normal prior, which adds its curvature. A penalty also stands in for the rows of an empty cell, which
    leave J near 0: it pulls as a fraction of such a row would, and adds that fraction of the row's squared score.
    """
    pull = 2 * objective.ridge * theta
    if objective.norm is not None:
        pull = pull + objective.norm.gradient(theta)
    score = _unlikely_score(objective.m, theta.dtype) if isinstance(objective.m, Criterion) else 1
    return jnp.where(objective.free, 2 * objective.ridge + abs(pull * unit) * score, 0)


def _unlikely_score(m: Criterion, dtype: Any) -> Array:
    """The transfer's slope in the log-odds of such a row, and at least the logarithm's 1. That of `mpf` is 5."""
    log_odds = jnp.full(m.estimator.neighborhood.count(m.model.sizes), _EMPTY_CELL_LOG_ODDS, dtype)
    slopes = jax.grad(lambda t: m.estimator.transfer(Ratio.from_log_odds(t)).sum())(log_odds)
    return jnp.maximum(abs(slopes).max(), 1)
