"""One row's term of an estimator's criterion under a model, in the form that the solvers sum and differentiate."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..engine.rows import Source
from ..models import Model
from ..sampling.enumeration import exact_log_partition
from .equations import summed_transfers
from .estimator import Estimator
from .fast_hessians import fast_hessian
from .log_ratio import Ratio
from .marginal import Marginal, marginal_ratio, observed_energy
from .neighborhoods.summed import Everything
from .row import Row, Shared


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
                return Shared(theta, exact_log_partition(self.model, theta, None))
            if self.contexts is not None:
                return Shared(theta, lax.map(lambda y: exact_log_partition(self.model, theta, y), self.contexts))
        return Shared(theta, None)

    def ratio(self, shared: Shared, row: Row, components: Any = slice(None)) -> Ratio:
        """R for the chosen components of one row, with its missing sites summed out."""
        neighborhood = self.estimator.neighborhood
        x = row.x.astype(shared.theta.dtype)
        energy = observed_energy(self.model, shared.theta, row)
        if isinstance(neighborhood, Everything):
            if shared.log_sums is None:
                log_sum = exact_log_partition(self.model, shared.theta, row.y)
            else:
                log_sum = shared.log_sums if row.context is None else shared.log_sums[row.context]
            return neighborhood.from_log_sum(energy, x, log_sum)
        if isinstance(energy, Marginal):
            return marginal_ratio(neighborhood, energy, x, components)
        return neighborhood.ratio(energy, x, components)

    def __call__(self, shared: Shared, row: Row) -> Array:
        return summed_transfers(self.estimator.transfer, self.ratio(shared, row), row.weights)

    def sampled_mean(self, shared: Shared, row: Row, key: Array, components: int | None) -> Array:
        """An unbiased estimate of the paper's m from that many components, drawn without replacement."""
        count = self.estimator.neighborhood.count(self.model.sizes)
        if components is None or components >= count:
            return self(shared, row) / count
        chosen = lax.top_k(jax.random.uniform(key, (count,), jnp.float32), components)[1]
        return self.estimator.transfer(self.ratio(shared, row, chosen), chosen).mean()

    @property
    def is_local(self) -> bool:
        """Whether a row's term involves only its neighbors, and no sum over all states."""
        return not isinstance(self.estimator.neighborhood, Everything)

    def hessian(self, theta: Array, rows: Source) -> Array | None:
        """The Hessian summed over the rows, by a faster route than `jax.hessian`, or None if there is none."""
        return fast_hessian(self, theta, rows)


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
