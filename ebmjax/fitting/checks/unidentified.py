"""Unidentified directions: those of the free, unpenalised parameters that change no row's log-odds, to first order.

They get no standard errors, like directions in which the Hessian is singular. With a nonlinear energy the Hessian can
still be curved along them: near a curved set of equally good estimates, or at b = 0 in b². So they are found from the
Gram matrix of the log-odds' gradients, which is the Hessian of the criterion whose transfer function is `GRAM`.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...engine.factor import Factor
from ...engine.minimise import Minimum
from ...engine.objective import Objective, RowFunction, objective_hessian
from ...engine.reduction import map_rows
from ...engine.rows import Source
from ...engine.scale import Scale
from ...engine.status import Status
from ...estimators import Estimator, neighborhoods
from ...estimators.neighborhoods import Neighborhood
from ...estimators.row import Row
from ...estimators.row_function import Criterion
from ...models import Model
from ...models.energy import Energy
from ...models.marginal import narrow_elimination
from ...runtime.precision import precision
from ...runtime.programs import program
from ..preconditioning import GRAM
from ..problem import Problem


def local_neighborhood(m: RowFunction) -> Neighborhood:
    """The neighborhood whose log-odds are examined: the estimator's own, or single sites for a likelihood."""
    return m.estimator.neighborhood if isinstance(m, Criterion) and m.is_local else neighborhoods.flips()


def possible_rows(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """The table's rows with their missing cells imputed, but never in a way that the energy forbids.

    A forbidden row has no log-odds, so on a narrow graph its cells take their most probable states instead.
    """
    model = problem.model
    table = problem.table
    x = table.examples.copy()
    with precision(problem.dtype):
        theta = problem.cast(theta)
        y = table.y if table.y is None or table.y.dtype.kind != "f" else table.y.astype(problem.dtype)
        rows = np.flatnonzero(~np.isfinite(_energies(model, theta, Row(x, y))))
        if rows.size and narrow_elimination(model, None if y is None else y[0]):
            best = np.asarray(_most_probable(model, theta, Row(table.x[rows], None if y is None else y[rows])))
            x[rows] = np.where(best >= 0, best, x[rows])
    return x


@program
def _energies(model: Model, theta: Array, rows: Row) -> Array:
    return map_rows(lambda row: Energy.at(model, theta, row.y)(row.x.astype(theta.dtype)), rows)


@program
def _most_probable(model: Model, theta: Array, rows: Row) -> Array:
    def completed(row: Row) -> Array:
        elimination = narrow_elimination(model, row.y)
        assert elimination is not None
        return elimination.most_probable(model.unflatten(theta), row.y, row.x)

    return map_rows(completed, rows)


def unidentified_directions(
    problem: Problem, neighborhood: Neighborhood, theta: np.ndarray, min_curvature: Any = None
) -> np.ndarray:
    """The null space of the log-odds' Jacobian at θ, [free parameters, K].

    `min_curvature` is over the free parameters. By default it is that of the problem's scale.
    """
    gram = problem.objective(Estimator(neighborhood, GRAM))

    def flat_on(rows: Source) -> np.ndarray:
        matrix = np.asarray(objective_hessian(replace(gram, rows=rows), problem.cast(theta)), float)
        if not np.isfinite(matrix).all():  # where the energy is undefined, it identifies nothing
            return np.eye(problem.free.sum())
        threshold = min_curvature
        if threshold is None:
            threshold = problem.scale.min_curvature(matrix.diagonal(), problem.dtype)[problem.free]
        return Factor.of(matrix[np.ix_(problem.free, problem.free)], threshold).flat

    # More rows can only add curvature, and incomplete ones are costly. So the complete rows are tried alone first.
    first, *later = gram.rows.parts()
    if later:
        flat = flat_on(first)
        if not flat.size:
            return flat
    return flat_on(gram.rows)


def gram_objective(objective: Objective) -> Objective | None:
    """The objective whose Hessian is the Gram matrix. It is None for a linear energy, whose own Hessian serves."""
    m = objective.m
    y = objective.rows.as_rows().data.y
    assert isinstance(m, Criterion)
    if m.model.definition.is_linear(None if y is None else y[0]):
        return None
    return replace(objective, m=Criterion(m.model, Estimator(local_neighborhood(m), GRAM)))


def singular_if_unidentified(minimum: Minimum, objective: Objective, scale: Scale) -> Minimum:
    """The minimum, marked `SINGULAR` if some direction changes no log-odds. This is a pure function."""
    gram = gram_objective(objective)
    if gram is None:
        return minimum
    # This factorisation waits for the one behind the status, as two batched LAPACK calls at once can hang a CPU.
    matrix = jnp.where(minimum.status == Status.CONVERGED, gram.hessian(minimum.theta + minimum.direction), jnp.nan)
    return minimum.singular_if_flat(matrix, objective.free, scale)
