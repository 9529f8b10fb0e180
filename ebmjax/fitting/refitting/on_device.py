"""Many fits of one criterion in one compiled program: to a batch of tables, or under a batch of weights."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...engine.factor import inverse_by_cholesky, sandwich_variances
from ...engine.minimise import Minimum, minimise
from ...engine.objective import Objective
from ...engine.rows import Source
from ...engine.scale import Scale
from ...engine.scores import meat
from ...engine.status import Status
from ...inference.jackknife import reference_from_sums, scaled_power_sums
from ...inference.penalty_meat import penalty_meat
from ...inference.reference import Reference
from ...runtime.programs import program
from ..checks.unidentified import singular_if_unidentified
from ..plan import Task, choose_plan


class FitsWithErrors(NamedTuple):
    """The fits of B tables, with all that their confidence intervals need.

    Attributes:
        theta, variances: θ̂ and its sandwich variances, [B, P]. They are NaN unless the fit converged.
        status: each fit's `Status`, [B].
        power_sums: the jackknife's sums over the rows, [B, 4, P], in units of each estimate's standard error.
        penalty_share: the share of each variance that is due to the penalty, [B, P].
        shrinkage: the share by which the ridge pulls each estimate towards zero, [B, P].
        next_step: the Newton step from the point at which the errors were computed, [B, P].
        combined_variances: the variances [B, K] of some linear combinations of θ̂, if any were asked for.
    """

    theta: Any
    variances: Any
    status: Any
    power_sums: Any
    penalty_share: Any
    shrinkage: Any
    next_step: Any
    combined_variances: Any

    def reference(self, n: int) -> Reference:
        """The reference distributions that a `Fit` has, for tables of n independent rows. Its arrays are [B·P]."""
        sums = np.asarray(self.power_sums, float).swapaxes(0, 1).reshape(4, -1)
        reference = reference_from_sums(sums, self.penalty_share.ravel(), max(n - 1, 1))
        return reference._replace(shrinkage=self.shrinkage.ravel())


def _refitted(
    objective: Objective, start: Array, scale: Scale, inverse_hessian: Array | None = None, one_step: Any = None
) -> Minimum:
    """The minimum from a start that is near it. It is `SINGULAR` if the Hessian there has a flat direction.

    If `one_step` is true, the point after one Newton step counts as the minimum.
    """
    task = Task(start.size, start.dtype, objective.rows.mass, scale, is_refit=True, inverse_hessian=inverse_hessian)
    plan = choose_plan(task)
    if one_step is None:
        minimum = minimise(objective, start, plan)
    else:
        (newton,) = plan
        minimum = minimise(objective, start, (newton._replace(max_steps=jnp.where(one_step, 1, newton.max_steps)),))
        minimum = minimum.relabelled(Status.MAX_STEPS, Status.CONVERGED, one_step)
    return minimum.singular_if_flat(minimum.hessian, objective.free, scale)


@partial(program, static_argnames="together")
def fit_tables(
    objective: Objective, starts: Array, scale: Scale, one_step: Array, combinations: Array | None, together: bool
) -> FitsWithErrors:
    """Newton's method from `starts` [B, P] on each table of an objective whose rows have a leading axis.

    Args:
        one_step: whether to stop after one step, as the debiasing of a lasso first does.
        combinations: a matrix [K, P], if the variances of its product with θ̂ are wanted.
        together: whether the tables are mapped by `vmap`, so that all wait for the slowest, or are fitted in turn.
    """

    def fit_table(table: tuple[Source, Array]) -> FitsWithErrors:
        rows, start = table
        of_table = replace(objective, rows=rows)
        minimum = singular_if_unidentified(_refitted(of_table, start, scale, one_step=one_step), of_table, scale)
        theta = minimum.theta
        converged = minimum.status == Status.CONVERGED
        nan_if_failed = jnp.where(converged, 0, jnp.nan).astype(start.dtype)
        free = jnp.broadcast_to(objective.free, start.shape)
        inverse = inverse_by_cholesky(minimum.hessian, free, only_if=converged)
        prior_meat = jnp.where(free, penalty_meat(of_table, theta, scale.logit_scale), 0)
        whole_meat = jnp.where(free & free[:, None], meat(objective.m, theta, rows) + jnp.diag(prior_meat), 0)
        variances = sandwich_variances(inverse, whole_meat)
        combined = None if combinations is None else sandwich_variances(combinations @ inverse, whole_meat)
        nonzero_variances = jnp.where(variances > 0, variances, 1)
        return FitsWithErrors(
            theta=theta + jnp.where(one_step, 0, minimum.direction) + nan_if_failed,
            variances=variances + nan_if_failed,
            status=minimum.status,
            power_sums=scaled_power_sums(objective.m, theta, rows, inverse, jnp.sqrt(nonzero_variances)),
            penalty_share=inverse**2 @ prior_meat / nonzero_variances,
            shrinkage=2 * objective.ridge * inverse.diagonal(),
            next_step=minimum.direction,
            combined_variances=None if combined is None else combined + nan_if_failed,
        )

    tables = (objective.rows, starts)
    return jax.vmap(fit_table)(tables) if together else lax.map(fit_table, tables)


@program
def reweighted_fits(
    objective: Objective, weights: list[Array], start: Array, inverse: Array, scale: Scale
) -> tuple[Array, Array]:
    """θ̂ [B, P] and its `Status` [B] under each set of `weights`, which are laid out for the objective's rows.

    `start` is the optimum under the rows' original weights, and `inverse` [P, P] is the inverse Hessian there. Unlike
    `fit_tables`, this does not look for unidentified directions of a nonlinear energy. An optimum that has one gets no
    standard error, but is still a valid bootstrap replicate.
    """

    def fit_weights(weights: list[Array]) -> tuple[Array, Array]:
        resample = replace(objective, rows=objective.rows.reweighted(weights))
        minimum = _refitted(resample, start, scale, inverse * (objective.rows.mass / resample.rows.mass))
        return minimum.theta + minimum.direction, minimum.status

    return lax.map(fit_weights, weights)
