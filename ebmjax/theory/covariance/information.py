"""The exact Fisher information of a model on a narrow graph, as the Hessian of log Z."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...engine.reduction import map_rows
from ...runtime.programs import program
from ...runtime.progress import counted
from ...sampling.exact import EliminatedSums, PlannedGraph
from .moments import Moments

_MOST_WORK = 2**34  # the table entries of one pass for each parameter and each distinct y, which take a few minutes


def is_affordable(sums: EliminatedSums) -> bool:
    """Whether to compute the information exactly. Otherwise it is estimated from draws."""
    parameters = sums.query.model.size
    return parameters * (sums.work + parameters * len(sums.first_rows)) <= _MOST_WORK


@program
def likelihood_moments(graph: PlannedGraph, theta: Array, y: Any) -> Moments:
    """The likelihood's moments at the true parameters θ, for one row of y: −H = J = Cov(∇E). It is pure.

    The Hessian of log Z is Cov(∇E) − E[∇²E]. So the energy is replaced by its tangent at θ, which has no second term.
    """
    tables, slopes = jax.linearize(lambda theta: graph.tables(theta, y), theta)

    def log_z(step: Array) -> Array:
        changes = zip(tables, slopes(step), strict=True)
        return graph.plan.log_sum([table + jnp.where(jnp.isfinite(table), change, 0) for table, change in changes])

    # This is `jax.hessian`, a few columns at a time.
    gradient, hessian_times = jax.linearize(jax.grad(log_z), jnp.zeros_like(theta))
    information = map_rows(hessian_times, jnp.eye(theta.size, dtype=theta.dtype))
    return Moments.of_likelihood((information + information.T) / 2, information.diagonal() + gradient**2)


def mean_likelihood_moments(sums: EliminatedSums) -> Moments:
    """The mean of `likelihood_moments` over the rows of a query, as NumPy arrays."""
    query = sums.query
    shares = (np.bincount(sums.case_of_row) / len(sums.case_of_row)).tolist()
    information: Any = 0
    squared_scale: Any = 0
    with counted("the Fisher information", len(shares)) as cases:
        for case in cases:
            moments = likelihood_moments(sums.graph, query.theta, query.y_at(sums.first_rows[case]))
            information += shares[case] * np.asarray(moments.J)
            squared_scale += shares[case] * np.asarray(moments.squared_scale)
    return jax.device_get(Moments.of_likelihood(information, squared_scale))
