"""Idle directions: those free and unpenalised ones in which no log-odds of the rows changes, to first order.

They count as flat. With a nonlinear energy H can be curved along them: on a bent ridge, just off its crest, or at b = 0
in b². So they are found from the Gram matrix of the log-odds' gradients.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..engine.factor import Factor
from ..engine.minimise import Minimum
from ..engine.objective import Objective, RowFunction, objective_hessian
from ..engine.rows import Source
from ..engine.scale import Scale
from ..engine.status import Status
from ..estimators import Estimator, neighborhoods
from ..estimators.neighborhoods import Neighborhood
from ..estimators.row_function import Criterion
from ..fitting.preconditioning import GRAM
from ..fitting.problem import Problem


def local_neighborhood(m: RowFunction) -> Neighborhood:
    """Whose log-odds are looked at: the estimator's own, or those of single sites for a likelihood."""
    return m.estimator.neighborhood if isinstance(m, Criterion) and m.is_local else neighborhoods.flips()


def unidentified_directions(
    problem: Problem, neighborhood: Neighborhood, theta: np.ndarray, min_curvature: Any = None
) -> np.ndarray:
    """Those at θ, as columns over the free parameters."""
    gram = problem.objective(Estimator(neighborhood, GRAM))

    def flat_on(rows: Source) -> np.ndarray:
        matrix = np.asarray(objective_hessian(replace(gram, rows=rows), problem.cast(theta)), float)
        if not np.isfinite(matrix).all():  # where the energy is undefined, it identifies nothing
            return np.eye(problem.free.sum())
        least = min_curvature
        if least is None:
            least = problem.scale.min_curvature(matrix.diagonal(), problem.dtype)[problem.free]
        return Factor.of(matrix[np.ix_(problem.free, problem.free)], least).flat

    # More rows can only add curvature, and partial ones are costly. So the complete ones may settle it.
    first, *later = gram.rows.parts()
    if later and not (flat := flat_on(first)).size:
        return flat
    return flat_on(gram.rows)


def gram_objective(objective: Objective) -> Objective | None:
    """The objective whose flat directions are this one's idle ones. A linear model needs none, since H shows them."""
    m, y = objective.m, objective.rows.as_rows().data.y
    assert isinstance(m, Criterion)
    if m.model.definition.is_linear(None if y is None else y[0]):
        return None
    return replace(objective, m=Criterion(m.model, Estimator(local_neighborhood(m), GRAM)))


def singular_if_idle(minimum: Minimum, objective: Objective, scale: Scale) -> Minimum:
    """The minimum, `SINGULAR` if some direction changes no log-odds, as `fit` would judge it. This is pure."""
    if (gram := gram_objective(objective)) is None:
        return minimum
    # This factor waits for the status, which took another, since two batched LAPACK calls at once can hang a CPU.
    matrix = jnp.where(minimum.status == Status.CONVERGED, gram.hessian(minimum.theta + minimum.direction), jnp.nan)
    return minimum.singular_if_flat(matrix, objective.free, scale)
