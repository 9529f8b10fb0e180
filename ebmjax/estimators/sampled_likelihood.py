"""The log-likelihood near θ₀, up to a constant, from states drawn at θ₀. It gives H and J where Z cannot be summed."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from ..data.table import distinct_rows
from ..engine.objective import RowFunction, total_and_gradient, total_hessian
from ..engine.rows import Rows, Source
from ..engine.scores import meat
from ..models import Model
from .marginal import observed_energy
from .row import Row


def minus_energy(model: Model, theta: Array, row: Row) -> Array:
    return -observed_energy(model, theta, row)(row.x.astype(theta.dtype))


def sampled_likelihood(
    model: Model, theta: np.ndarray, rows: Rows, draws: np.ndarray, tilts: np.ndarray
) -> tuple[RowFunction, Rows]:
    """The per-row function and its rows, from draws [K, D], or for a conditional model [rows, K, D].

    `tilts` are the draws' log-weights.
    """
    if model.conditional:
        place = np.arange(len(rows.weight)).clip(max=len(draws) - 1)
        own = jnp.asarray(draws[place]), jnp.asarray(tilts[place], theta.dtype)
        return Partial(_with_own_draws, model), rows._replace(data=(rows.data, *own))
    first, kind = distinct_rows(draws)
    weights = np.bincount(kind, np.exp(tilts))
    shares = (weights / weights.sum()).astype(theta.dtype)
    return _SharedDraws(model, Rows(Row(draws[first]), shares, shares).packed(len(draws))), rows


def _with_own_draws(model: Model, theta: Array, row_and_draws: tuple[Row, Array, Array]) -> Array:
    """log Z(θ) − log Z(θ₀) is the log of the draws' mean importance weight, and θ₀ is where this is evaluated."""
    row, draws, tilts = row_and_draws
    drawn = jax.vmap(lambda x: minus_energy(model, theta, Row(x, row.y)))(draws)
    return minus_energy(model, theta, row) - jax.nn.logsumexp(drawn - lax.stop_gradient(drawn) + tilts)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _SharedDraws:
    """−E(x) − μ·θ has the likelihood's score when μ is the draws' mean of −∇E. Its Hessian is given separately."""

    model: Model = field(metadata={"static": True})
    draws: Rows

    def prepare(self, theta: Array) -> tuple[Array, Array]:
        mean = total_and_gradient(Partial(minus_energy, self.model), lax.stop_gradient(theta), self.draws)[1]
        return theta, mean @ theta

    def __call__(self, shared: tuple[Array, Array], row: Any) -> Array:
        return minus_energy(self.model, shared[0], row) - shared[1]

    def hessian(self, theta: Array, rows: Source) -> Array:
        own = Partial(minus_energy, self.model)
        of_log_z = meat(self, theta, self.draws) + total_hessian(own, theta, self.draws)
        return total_hessian(own, theta, rows) - rows.mass * of_log_z
