"""One row's term of an estimator's criterion under a model, in the form that the solvers sum and differentiate."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..engine.components import map_components
from ..engine.rows import Source
from ..models import Model
from ..models.shortcuts.routes import USUAL_BATCH, Batch
from ..sampling.enumeration import exact_log_partition, shared_log_partition
from .changes import tabulated_as
from .equations import summed_transfers
from .estimator import Estimator
from .fast_hessians import fast_hessian
from .log_ratio import Ratio
from .marginal import Marginal, marginal_ratio, observed_energy, ratio_by_elimination
from .neighborhoods.base import Neighborhood, Union
from .neighborhoods.summed import Everything
from .row import Row, Shared
from .subsets import random_subset


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Criterion:
    """One row's Σ_c g(R(x, N_c(x))) as a function of the flat θ. It is C times the paper's m.

    `contexts` holds the distinct values of y, if log Z should be computed once for each of them and not for each row.
    """

    model: Model
    estimator: Estimator
    contexts: Any = None

    def prepare(self, theta: Array) -> Shared:
        """θ, with the work that all rows share. Only maximum likelihood has any, which is log Z."""
        if isinstance(self.estimator.neighborhood, Everything):
            if not self.model.conditional:
                return Shared(theta, shared_log_partition(self.model, theta, None))
            if self.contexts is not None:
                return Shared(theta, lax.map(lambda y: shared_log_partition(self.model, theta, y), self.contexts))
        return Shared(theta, None)

    def ratio(self, shared: Shared, row: Row, components: Any = slice(None), batch: Batch = USUAL_BATCH) -> Ratio:
        """R for the chosen components of one row, with its missing sites summed out."""
        neighborhood = self.estimator.neighborhood
        if not isinstance(neighborhood, Everything):
            return _local_ratio(self.model, neighborhood, shared.theta, row, components, batch)
        x = row.x.astype(shared.theta.dtype)
        energy = observed_energy(self.model, shared.theta, row)
        if shared.log_sums is None and isinstance(energy, Marginal) and energy.elimination is not None:
            return ratio_by_elimination(energy.elimination, energy, x, jnp.ones((1, len(x)), bool))
        if shared.log_sums is None:
            log_sum = exact_log_partition(self.model, shared.theta, row.y)
        else:
            log_sum = shared.log_sums if row.context is None else shared.log_sums[row.context]
        return neighborhood.from_log_sum(energy, x, log_sum)

    def __call__(self, shared: Shared, row: Row) -> Array:
        return summed_transfers(self.estimator.transfer, self.ratio(shared, row), row.weights)

    def sampled_mean(self, shared: Shared, row: Row, key: Any, *, components: int | None, batch_size: int) -> Array:
        """An unbiased estimate of the paper's m from that many components, drawn without replacement.

        The row is one of `batch_size`, over which any work on θ alone is spread.
        """
        count = self.estimator.neighborhood.count(self.model.sizes)
        if components is None or components >= count:
            ratios = self.ratio(shared, row, batch=Batch(batch_size))
            return summed_transfers(self.estimator.transfer, ratios, row.weights) / count
        chosen = random_subset(key, count, components)
        ratios = self.ratio(shared, row, chosen, Batch(batch_size, has_own_sites=True))
        transfer = partial(self.estimator.transfer, components=chosen)
        weights = None if row.weights is None else row.weights[chosen]
        return summed_transfers(transfer, ratios, weights) / components

    @property
    def is_local(self) -> bool:
        """Whether a row's term involves only its neighbors, and no sum over all states."""
        return not isinstance(self.estimator.neighborhood, Everything)

    def hessian(self, theta: Array, rows: Source) -> Array:
        """The Hessian summed over the rows, by a faster route than `jax.hessian` if there is one."""
        return fast_hessian(self, theta, rows)


def _local_ratio(
    model: Model, neighborhood: Neighborhood, theta: Array, row: Row, components: Any, batch: Batch
) -> Ratio:
    """R from the row's tabulated changes if it has them, and otherwise from the energy, in chunks of components."""
    if isinstance(neighborhood, Union):
        return neighborhood.joined(
            lambda part, chosen: _local_ratio(model, part, theta, row, chosen, batch), model.sizes, components
        )
    for changes in row.changes:
        if changes.neighborhood == tabulated_as(neighborhood):
            return changes.ratio(neighborhood, model.sizes, theta, components)
    states = Row(row.x, row.y, missing_sites=row.missing_sites)
    count = neighborhood.count(model.sizes)
    return map_components(_ratio_from_energy, (model, neighborhood, theta, batch), states, count, components)


def _ratio_from_energy(shared: tuple[Model, Neighborhood, Array, Batch], row: Row, components: Any) -> Ratio:
    model, neighborhood, theta, batch = shared
    x = row.x.astype(theta.dtype)
    energy = replace(observed_energy(model, theta, row), batch=batch)
    if isinstance(energy, Marginal):
        ratio = marginal_ratio(neighborhood, energy, x, components)
    else:
        ratio = neighborhood.ratio(energy, x, components)
    return ratio._replace(active=jnp.broadcast_to(ratio.active, ratio.log_r.shape))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Terms:
    """One row's criterion as a vector: a term for each component if `split`, and otherwise only their sum."""

    criterion: Criterion
    split: bool = field(metadata={"static": True})

    def prepare(self, theta: Array) -> Shared:
        return self.criterion.prepare(theta)

    def __call__(self, shared: Shared, row: Row) -> Array:
        terms = self.criterion.estimator.transfer(self.criterion.ratio(shared, row))
        return terms if self.split else terms.sum(keepdims=True)
