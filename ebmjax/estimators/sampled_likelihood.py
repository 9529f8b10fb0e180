"""The log-likelihood near θ₀, up to a constant, estimated from states that were drawn at θ₀.

It gives H and J for a model whose partition function Z is too large to sum.
"""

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
from ..runtime.programs import program
from .marginal import observed_energy
from .row import Row


def minus_energy(model: Model, theta: Array, row: Row) -> Array:
    """−E(x) for one row, with any missing sites summed out."""
    return -observed_energy(model, theta, row)(row.x.astype(theta.dtype))


def sampled_likelihood(
    model: Model, theta: np.ndarray, rows: Rows, draws: np.ndarray, tilts: np.ndarray
) -> tuple[RowFunction, Rows]:
    """The per-row log-likelihood and the rows that it takes.

    `draws` is [K, D], or [rows, K, D] for a conditional model. `tilts` are the logarithms of the draws' importance
    weights.
    """
    if model.conditional:
        place = np.arange(len(rows.weight)).clip(max=len(draws) - 1)
        data = (rows.data, jnp.asarray(draws[place]), jnp.asarray(tilts[place], theta.dtype))
        return Partial(_with_own_draws, model), rows._replace(data=data)
    first, distinct_number = distinct_rows(draws)
    weights = np.bincount(distinct_number, np.exp(tilts))
    shares = (weights / weights.sum()).astype(theta.dtype)
    distinct_draws = Rows(Row(draws[first]), shares, shares).packed(len(draws))
    return SharedDraws(model, distinct_draws, _moments(model, theta, distinct_draws)), rows


@program
def _moments(model: Model, theta: Array, draws: Rows) -> Array:
    """The draws' weighted mean of −∇E, [P]."""
    return total_and_gradient(Partial(minus_energy, model), theta, draws)[1]


def _with_own_draws(model: Model, theta: Array, row_and_draws: tuple[Row, Array, Array]) -> Array:
    """The log-likelihood of a row that has its own draws. Only its derivatives at θ₀ are meaningful.

    log Z(θ) − log Z(θ₀) is the logarithm of the draws' mean importance weight.
    """
    row, draws, tilts = row_and_draws
    drawn = jax.vmap(lambda x: minus_energy(model, theta, Row(x, row.y)))(draws)
    return minus_energy(model, theta, row) - jax.nn.logsumexp(drawn - lax.stop_gradient(drawn) + tilts)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SharedDraws:
    """The log-likelihood when all rows share the draws.

    −E(x) − μ·θ has the likelihood's score when μ is the draws' mean of −∇E. Its Hessian is not the likelihood's, so
    `hessian` gives that.
    """

    model: Model = field(metadata={"static": True})
    draws: Rows
    moments: Array  # μ at θ₀. It is kept, since every chunk of rows would otherwise sum all the draws again.

    def prepare(self, theta: Array) -> tuple[Array, Array]:
        return theta, self.moments @ theta

    def __call__(self, shared: tuple[Array, Array], row: Any) -> Array:
        return minus_energy(self.model, shared[0], row) - shared[1]

    def hessian(self, theta: Array, rows: Source) -> Array:
        log_weight = Partial(minus_energy, self.model)
        of_log_z = meat(self, theta, self.draws) + total_hessian(log_weight, theta, self.draws)
        return total_hessian(log_weight, theta, rows) - rows.mass * of_log_z
