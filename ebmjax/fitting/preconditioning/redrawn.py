"""A preconditioner for a criterion that sums over whole chains or graphs of sites, as a CRF's likelihood does.

The Hessian of such a criterion is a covariance of ∇E over whole rows. It is estimated from the difference in energy
between a row and a copy whose sites are all drawn anew. That takes two energies, where the row's single-site changes
would take one each.
"""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ...engine.reduction import map_rows
from ...engine.rows import Rows
from ...models import Model
from ...models.energy import Energy
from ...runtime.programs import program
from ...runtime.threads import one_blas_thread
from .general import DEFAULT_RANK, LARGE_SAMPLE, Preconditioner

_FEWEST_PAIRS = 64
_MOST_CELLS = 2**22  # in all the redrawn rows
_MOST_NUMBERS = 2**29  # in the gradients of all the pairs
_CHUNK_NUMBERS = 2**21  # in the gradients that are computed at once
_MOST_KEPT_NUMBERS = 2**22  # The Gram matrix takes no more chunks once its gradients have this many nonzero entries.
# How many eigenvalues the basis of a large model shrinks. More would cost more than the steps that they save.
_RANK = 32


class _Gradients(NamedTuple):
    """The gradients of the pairs' log-odds: their mean powers [3, P], and a sparse S whose SᵀS is their Gram matrix."""

    mean_powers: np.ndarray
    gram_root: Any


class RedrawnPreconditioner(Preconditioner):
    """The scales and the basis from pairs of a row and its redrawn copy. The rows must be NumPy arrays."""

    def basis(self, rank: int = DEFAULT_RANK) -> Partial:
        return super().basis(rank if self.model.size <= rank else _RANK)

    @cached_property
    def constant_basis(self) -> Partial:
        with one_blas_thread(numpy_only=True):
            return jax.device_put(self.basis())

    def _times_gram(self, vectors: np.ndarray) -> np.ndarray:
        root = self._gradients.gram_root
        return (root.T @ (root @ vectors.T)).T

    @cached_property
    def _mean_powers(self) -> np.ndarray:
        return self._gradients.mean_powers

    def _pairs(self) -> Rows:
        """Rows (x, its redrawn copy, y). Their weights sum to 2, since a copy differs at only some of its sites."""
        sizes = np.array(self.model.sizes)
        affordable = min(_MOST_CELLS // len(sizes), _MOST_NUMBERS // self.model.size)
        count = int(np.clip(affordable, _FEWEST_PAIRS, LARGE_SAMPLE))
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

    @cached_property
    def _gradients(self) -> _Gradients:
        from scipy import sparse

        size = self.model.size
        mean_powers = np.zeros((3, size))
        roots: list[Any] = []
        kept_weight = 0.0
        for chunk in self._pairs().chunks(max(_CHUNK_NUMBERS // size, 1)):
            gradients = np.asarray(_log_odds_gradients(self.model, self.theta, chunk.data))
            pair, place = np.divmod(np.flatnonzero(gradients != 0), size)
            # A forbidden state says nothing about the parameters.
            values = np.nan_to_num(gradients[pair, place].astype(float), posinf=0, neginf=0)
            weight = chunk.weight[pair]
            mean_powers += [np.bincount(place, weight * abs(values) ** power, size) for power in (2, 0.125, 0.25)]
            if sum(root.nnz for root in roots) < _MOST_KEPT_NUMBERS:
                roots.append(sparse.csr_array((np.sqrt(weight) * values / 2, (pair, place)), gradients.shape))
                kept_weight += chunk.weight.sum()
        return _Gradients(mean_powers, sparse.vstack(roots, format="csr") * np.sqrt(2 / max(kept_weight, 1e-30)))


@program
def _log_odds_gradients(model: Model, theta: Array, pairs: Any) -> Array:
    """For each pair, the gradient of the row's log-odds against its redrawn copy, [N, P]."""

    def log_odds(theta: Array, pair: Any) -> Array:
        x, redrawn, y = pair
        energy = Energy.at(model, theta, y)
        return energy(redrawn.astype(theta.dtype)) - energy(x.astype(theta.dtype))

    return map_rows(lambda pair: jax.grad(log_odds)(theta, pair), pairs)
