"""A preconditioner for a criterion that sums over whole chains or graphs of sites, as a CRF's likelihood does.

The Hessian of such a criterion is a covariance of ∇E over whole rows. It is estimated from the difference in energy
between a row and a copy whose sites are all drawn anew. That takes two energies, where the row's single-site changes
would take one each.
"""

from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ...engine.objective import RowFunction
from ...engine.rows import Rows
from ...estimators.log_ratio import Ratio
from ...models import Model
from ...models.energy import Energy
from ...runtime.threads import one_blas_thread
from .general import DEFAULT_RANK, GRAM, LARGE_SAMPLE, Preconditioner, power_sums

_MOST_CELLS = 2**22  # in all the redrawn rows
_FEWEST_ROWS = 64
# How many eigenvalues the basis of a large model shrinks. More would cost more than the steps that they save.
_RANK = 32


class RedrawnPreconditioner(Preconditioner):
    """The scales and the basis from redrawn rows. Its rows must be NumPy arrays."""

    def basis(self, rank: int = DEFAULT_RANK) -> Partial:
        return super().basis(rank if self.model.size <= rank else _RANK)

    @cached_property
    def constant_basis(self) -> Partial:
        with one_blas_thread(numpy_only=True):
            return jax.device_put(self.basis())

    @cached_property
    def _pairs(self) -> Rows:
        """Rows (x, its redrawn copy, y). Their weights sum to 2, since a copy differs at only some of its sites."""
        sizes = np.array(self.model.sizes)
        count = int(np.clip(_MOST_CELLS // len(sizes), _FEWEST_ROWS, LARGE_SAMPLE))
        x, y = self.rows.data[:2]
        rng = np.random.default_rng(0)
        chosen = np.resize(rng.permutation(len(x)), count)
        # Each state is drawn from its column, to which half a row of every state is added.
        shape = (count, len(sizes))
        from_column = x[rng.integers(0, len(x), shape), np.arange(len(sizes))]
        is_from_column = rng.random(shape) < len(x) / (len(x) + sizes / 2)
        redrawn = np.where(is_from_column, from_column, rng.integers(0, sizes, shape))
        weight = 2 * self.rows.weight[chosen] / self.rows.weight[chosen].sum().clip(1e-30)
        return Rows((x[chosen], redrawn.astype(x.dtype), None if y is None else y[chosen]), weight, weight)

    def _gram(self) -> tuple[RowFunction, Rows]:
        return Partial(_gram_term, self.model), self._pairs

    @cached_property
    def _mean_powers(self) -> np.ndarray:
        means = power_sums(Partial(_log_odds, self.model), self.theta, self._pairs, (2, 0.125, 0.25))
        return np.where(np.isfinite(means).all(axis=0), np.asarray(means, float), 0)


def _log_odds(model: Model, theta: Array, pair: Any) -> Array:
    """The log-odds of a row against its redrawn copy."""
    x, redrawn, y = pair
    energy = Energy.at(model, theta, y)
    return energy(redrawn.astype(theta.dtype)) - energy(x.astype(theta.dtype))


def _gram_term(model: Model, theta: Array, pair: Any) -> Array:
    return GRAM(Ratio.from_log_odds(_log_odds(model, theta, pair)[None])).sum()
