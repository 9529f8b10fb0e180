"""Many fits of one criterion to small tables, each wholly on the device."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..engine.factor import inverse_by_cholesky, sandwich_variances
from ..engine.objective import Objective
from ..engine.rows import Source
from ..engine.scale import Scale
from ..engine.scores import meat
from ..engine.solvers.smooth import BFGS, Newton
from ..engine.status import Status
from ..inference.jackknife import reference_from_sums, scaled_power_sums
from ..inference.penalty_meat import penalty_meat
from ..inference.unidentified import singular_if_idle
from ..runtime.programs import program

_MAX_STEPS = 60


class Refits(NamedTuple):
    """θ̂ and its sandwich variances, [B, P], which are NaN unless the `Status` [B] is `CONVERGED`, and their reference.

    Attributes:
        power_sums: the jackknife's sums over the rows, [B, 4, P], in units of each estimate's standard error.
        penalty_share: the share of each variance that is the penalty's.
        shrinkage: as in a `Reference`.
    """

    theta: Any
    variances: Any
    status: Any
    power_sums: Any
    penalty_share: Any
    shrinkage: Any

    def intervals(self, n: int, level: float) -> np.ndarray:
        """The confidence intervals that a `Fit` gives, [B, P, 2], for tables of n independent rows."""
        sums = np.asarray(self.power_sums, float).swapaxes(0, 1).reshape(4, -1)
        reference = reference_from_sums(sums, self.penalty_share.ravel(), max(n - 1, 1))
        reference = reference._replace(shrinkage=self.shrinkage.ravel())
        se = np.sqrt(self.variances.clip(0))
        return reference.interval(self.theta.ravel(), se.ravel(), level).reshape(*self.theta.shape, 2)


def _newton(objective: Objective, start: Array, scale: Scale) -> Newton:
    # The step that is left at this decrement is taken without checking, and leaves about its square.
    tol = jnp.maximum(3e-3, 10 * jnp.finfo(start.dtype).eps * jnp.sqrt(objective.rows.mass * start.size))
    return Newton(tol, scale, 1e-2)


@partial(program, static_argnames="together")
def refit(objective: Objective, start: Array, scale: Scale, together: bool) -> Refits:
    """Newton's method from `start` on each table of an objective whose rows have a leading axis.

    `together` they are mapped by `vmap`, so that all wait for the slowest. Otherwise they go one after another.
    """

    def one(rows: Source) -> Refits:
        own = replace(objective, rows=rows)
        newton = _newton(own, start, scale)
        state = singular_if_idle(newton.solve(own, start, _MAX_STEPS), newton, own)
        free = jnp.broadcast_to(objective.free, start.shape)
        both_free = free & free[:, None]
        failed = jnp.where(state.status == Status.CONVERGED, 0, jnp.nan).astype(start.dtype)
        # This factor waits for the status, which took another, since two batched LAPACK calls at once can hang a CPU.
        inverse = inverse_by_cholesky(
            jnp.where(both_free, state.memory, jnp.eye(start.size, dtype=start.dtype)) + failed
        )
        theta = state.point.theta
        of_penalty = jnp.where(free, penalty_meat(own, theta, scale.logit_scale), 0)
        whole_meat = meat(objective.m, theta, rows) + jnp.diag(of_penalty)
        variances = sandwich_variances(inverse, jnp.where(both_free, whole_meat, 0))
        inverse = jnp.where(both_free, inverse, 0)
        squared_spread = jnp.where(variances > 0, variances, 1)
        return Refits(
            theta + state.direction + failed,
            variances + failed,
            state.status,
            scaled_power_sums(objective.m, theta, rows, inverse, jnp.sqrt(squared_spread)),
            inverse**2 @ of_penalty / squared_spread,
            2 * objective.ridge * inverse.diagonal(),
        )

    return jax.vmap(one)(objective.rows) if together else lax.map(one, objective.rows)


@program
def reweighted_fits(
    objective: Objective, weights: list[Array], start: Array, inverse: Array, scale: Scale
) -> tuple[Array, Array]:
    """θ̂ [B, P] and its `Status` [B] under each set of `weights`, which are laid out for the objective's rows.

    `start` is the optimum under the rows' own weights, and `inverse` the inverse Hessian there. BFGS takes each fit
    close, and Newton's method judges it, since only a true Hessian tells an optimum from separation. An optimum
    with an idle direction has no standard error, but is a sound draw, and counts as converged.
    """

    def one(weights: list[Array]) -> tuple[Array, Array]:
        own = replace(objective, rows=objective.rows.reweighted(weights))
        near = BFGS(1e-3, scale, 3e-3, inverse * (objective.rows.mass / own.rows.mass)).solve(own, start, 100)
        state = _newton(own, start, scale).solve(own, near.point.theta, _MAX_STEPS)
        return state.point.theta + state.direction, state.status

    return lax.map(one, weights)
