"""Checks that no row has a state that an infinite parameter forbids, and that its finite stand-in is large enough.

Both compare the stand-in with twice itself. At the limit that would change no probability.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...engine.objective import evaluate
from ...engine.reduction import map_rows
from ...errors import InputError
from ...estimators.estimator import NAMED
from ...estimators.row import Row
from ...estimators.row_function import Criterion
from ...keywords import Keyword
from ...models import Model
from ...models.energy import Energy
from ...models.offsets import TOO_FAINT, doubled, finite
from ...runtime.precision import precision
from ...runtime.programs import program
from ..parameters import describe
from ..problem import Problem

_LEAST_PENALTY = 1  # A state is forbidden if doubling the stand-in raises its energy by this much more than another's.
_TOLERANCE = {"float64": 1e-8, "float32": 1e-4}  # on the relative change in the criterion
_MOST_CHECKED_CELLS = 2**22


def check_infinite_parameters(problem: Problem) -> None:
    """Raise `InputError` if the parameters that are fixed at ±∞ forbid a row, or would not be infinite in effect."""
    if problem.infinite is None:
        return
    model = problem.model
    table = problem.table
    names = describe(model, problem.infinite)
    with precision(problem.dtype):
        theta = problem.cast(problem.theta)
        # The first complete rows are checked singly, so that an error can name a cell. The criterion covers all.
        rows = np.flatnonzero((table.x[: max(_MOST_CHECKED_CELLS // len(model.sizes), 1)] >= 0).all(axis=1))
        y = None if table.y is None else table.y[rows]
        infinite_theta = problem.cast(problem.with_infinities(theta))
        penalties = refuse_forbidden_rows(model, infinite_theta, table.x[rows], y, table.positions[rows])
        objective = problem.objective(NAMED["pl"])
        value = float(evaluate(objective, theta)[0])
        at_double = float(evaluate(objective, doubled(infinite_theta))[0])

    if at_double - value > _LEAST_PENALTY * table.observation_weight * table.weights.min() + 1e-4 * abs(value):
        raise InputError(f"Some row has a state that is forbidden by {_at_infinity(names)} {_REMEDY}")
    if problem.dtype != np.float64 and (abs(penalties) > _LEAST_PENALTY).any():
        raise InputError(
            f"The statistic of {names}, which is fixed at infinity, is not 0 in the rows, and float32 would lose the "
            f"rest of their energy beside it. Use {Keyword('dtype', 'float64')}."
        )
    if abs(at_double - value) > _TOLERANCE[problem.dtype.name] * abs(value):
        raise InputError(TOO_FAINT.format(names))
    if problem.validation is not None:
        try:
            check_infinite_parameters(replace(problem, table=problem.validation, validation=None))
        except InputError as error:
            raise InputError(f"In the validation rows: {error}") from None


def refuse_forbidden_rows(model: Model, theta: np.ndarray, x: np.ndarray, y: Any, numbers: Any = None) -> np.ndarray:
    """Raise `InputError` if θ's infinite entries forbid one of the complete rows x, which may have `numbers`.

    A row is forbidden if those entries prefer one of its single-site changes, or the state with all sites lowest or all
    highest. The result is the part of each row's energy that is due to their stand-ins, [N].
    """
    is_infinite = np.isinf(theta)
    if not is_infinite.any() or not len(x):
        return np.zeros(len(x))
    penalties, least, gains, sites = jax.device_get(_penalties(model, finite(theta), doubled(theta), Row(x, y)))
    is_local = gains > _LEAST_PENALTY
    is_forbidden = is_local | (penalties - least > _LEAST_PENALTY + 1e-4 * abs(least))
    if not is_forbidden.any():
        return np.asarray(penalties)
    row = np.argmax(is_forbidden)
    state = "a state"
    if is_local[row]:
        site = sites[row]
        state = f"{model.definition.site_names[site]} = {model.definition.state_labels[site][x[row, site]]}, a state"
    cause = _at_infinity(describe(model, is_infinite))
    place = "A row" if numbers is None else f"Row {numbers[row]:,}"
    raise InputError(f"{place} has {state} that is forbidden by {cause} {_REMEDY}")


@program
def _penalties(model: Model, theta: Array, doubled: Array, rows: Row) -> tuple[Array, Array, Array, Array]:
    """For each row: its penalty, the lesser of the two extreme states', and the most that a site can lower it, where.

    A state's penalty is how much its energy rises from `theta` to `doubled`.
    """
    criterion = Criterion(model, NAMED["rm"])  # whose components are the single-site changes
    site_of_change, _ = NAMED["rm"].neighborhood.shifts(model.sizes)  # type: ignore[attr-defined]
    highest = np.array(model.sizes) - 1

    def of_row(row: Row) -> tuple[Array, Array, Array, Array]:
        def penalty(x: Any) -> Array:
            x = jnp.asarray(x, theta.dtype)
            return Energy.at(model, doubled, row.y)(x) - Energy.at(model, theta, row.y)(x)

        before, after = (criterion.ratio(criterion.prepare(point), row).log_odds for point in (theta, doubled))
        gains = jnp.where(jnp.isfinite(before), before - after, 0)
        least = jnp.fmin(penalty(0 * highest), penalty(highest))
        return penalty(row.x), least, gains.max(), jnp.asarray(site_of_change)[gains.argmax()]

    return map_rows(of_row, rows)


def _at_infinity(names: str) -> str:
    return f"the infinite value of {names}, so its probability is 0."


_REMEDY = "Correct the row, make that cell missing, or give the parameter a finite value."
