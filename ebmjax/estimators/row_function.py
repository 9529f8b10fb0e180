"""A model and an estimator as the engine's per-row function."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..engine.cost import PRODUCT_SPEEDUP, Cost
from ..engine.objective import autodiff_hessian, total_hessian
from ..engine.reduction import reduce_rows
from ..engine.rows import Rows
from ..models import Model
from ..models.builtin import is_regression
from ..sampling.enumeration import exact_log_partition, log_partition_hessian
from .estimator import Estimator
from .log_ratio import Ratio
from .marginal import Marginal, marginal_ratio
from .neighborhoods.single import SiteChanges
from .neighborhoods.summed import Everything


class Row(NamedTuple):
    """One observation. `weights` [C] weights its components. `context` places its y among the distinct ones.

    `gaps` [K] lists its missing sites, at which x is 0, and is padded with −1.
    """

    x: Any
    y: Any = None
    weights: Any = None
    context: Any = None
    gaps: Any = None

    def model_of(self, model: Model, dtype: Any) -> Model:
        """The model of the sites that this row has."""
        return model if self.gaps is None else Marginal(model, self.gaps, dtype)


class Shared(NamedTuple):
    theta: Array
    log_sums: Array | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Criterion:
    """Σ_c g(R(x, N_c(x))) as a function of a flat θ: C times the paper's m.

    `contexts` holds the distinct values of y, when a sum over the whole space should be taken once for each.
    """

    model: Model
    estimator: Estimator
    contexts: Any = None

    def prepare(self, theta: Array) -> Shared:
        if isinstance(self.estimator.neighborhood, Everything):
            if not self.model.conditional:
                return Shared(theta, exact_log_partition(self.model, theta, None))
            if self.contexts is not None:
                return Shared(theta, lax.map(lambda y: exact_log_partition(self.model, theta, y), self.contexts))
        return Shared(theta, None)

    def ratio(self, shared: Shared, row: Row, components: Any = slice(None)) -> Ratio:
        params, x = self.model.unflatten(shared.theta), row.x.astype(shared.theta.dtype)
        neighborhood, model = self.estimator.neighborhood, row.model_of(self.model, x.dtype)
        if isinstance(neighborhood, Everything):
            if shared.log_sums is None:
                log_sum = exact_log_partition(self.model, shared.theta, row.y)
            else:
                log_sum = shared.log_sums if row.context is None else shared.log_sums[row.context]
            return neighborhood.from_log_sum(model, params, x, row.y, log_sum)
        if isinstance(model, Marginal):
            return marginal_ratio(neighborhood, model, params, x, row.y, components)
        return neighborhood.ratio(model, params, x, row.y, components)

    def __call__(self, shared: Shared, row: Row) -> Array:
        return self._sum(self.ratio(shared, row), row)

    def sampled_mean(self, shared: Shared, row: Row, key: Array, components: int | None) -> Array:
        """An unbiased estimate of the paper's m from that many components, drawn without replacement."""
        count = self.estimator.neighborhood.count(self.model.sizes)
        if components is None or components >= count:
            return self(shared, row) / count
        chosen = lax.top_k(jax.random.uniform(key, (count,), jnp.float32), components)[1]
        return self.estimator.transfer(self.ratio(shared, row, chosen), chosen).mean()

    def _sum(self, ratio: Ratio, row: Row) -> Array:
        terms = self.estimator.transfer(ratio)
        return terms.sum() if row.weights is None else terms @ row.weights

    @property
    def is_local(self) -> bool:
        """Whether a row's term involves its neighbors alone, and no sum over all states."""
        return not isinstance(self.estimator.neighborhood, Everything)

    @property
    def _has_blocks(self) -> bool:
        return is_regression(self.model) and isinstance(self.estimator.neighborhood, SiteChanges)

    @property
    def _has_one_sum(self) -> bool:
        # The bound keeps a block of states, with a tangent per parameter, within about a gigabyte.
        whole = isinstance(self.estimator.neighborhood, Everything)
        return whole and not self.model.conditional and self.model.size <= 1000

    def hessian_work(self, gradient: Cost, rows: int, partial: bool) -> float:
        """The work of the summed Hessian, in the engine's units, given the cost of the gradient on such rows."""
        size = self.model.size
        if self._has_blocks and is_regression(self.model) and not partial:
            d, s, k = self.model._design.place.shape
            return gradient.total(rows) + rows * k * k * (1 + d * s * s / PRODUCT_SPEEDUP)
        if self._has_one_sum and is_regression(self.model):
            return size * (gradient.work * rows + math.prod(self.model.sizes) * (5 + size / PRODUCT_SPEEDUP))
        return size * gradient.total(rows)

    def hessian(self, theta: Array, rows: Rows) -> Array | None:
        """The summed Hessian by a faster route than `jax.hessian`, where there is one."""
        if self._has_one_sum:
            log_z, gradient = jax.value_and_grad(exact_log_partition, 1)(self.model, theta, None)
            expansion = (log_z, gradient, log_partition_hessian(self.model, theta, log_z, gradient))
            return total_hessian(_Expanded(self, theta, *expansion), theta, rows)
        if not self._has_blocks or rows.data.gaps is not None:
            return None
        hessian = self._block_hessian(theta, rows._replace(rest=None))
        return hessian if rows.rest is None else hessian + autodiff_hessian(self, theta, rows.rest)

    def _block_hessian(self, theta: Array, rows: Rows) -> Array:
        """Autodiff gives each row's curvature in its site energies, which are linear in θ.

        That costs D·K² per row for K features, where `jax.hessian` costs P·D·K.
        """
        model, neighborhood = self.model, self.estimator.neighborhood
        assert is_regression(model) and isinstance(neighborhood, SiteChanges)
        index, coefficient = model._design
        (d, s, k), q = index.shape, max(model.sizes)

        def curvature(row: Row) -> tuple[Array, Array]:
            x = row.x.astype(theta.dtype)
            energies = model._site_energies(model.unflatten(theta), x, row.y)
            slope = jax.grad(lambda e: self._sum(neighborhood.from_site_energies(model.sizes, e, x, slice(None)), row))
            # No component involves two sites, so one tangent serves the same state of every site.
            tangents = jnp.broadcast_to(jnp.eye(q, dtype=theta.dtype)[q - s :, None], (s, d, q))
            blocks = jax.vmap(lambda v: jax.jvp(slope, (energies,), (v,))[1][:, q - s :], out_axes=1)(tangents)
            return blocks.ravel(), model._features(x, row.y)

        def kernel(chunk: Rows) -> Array:
            blocks, z = jax.vmap(curvature)(chunk.data)
            return (chunk.weight[:, None] * blocks).T @ (z[:, :, None] * z[:, None]).reshape(len(z), k * k)

        blocks = reduce_rows(kernel, rows).reshape(d, s, s, k, k)
        left, right = (slice(None), slice(None), None, slice(None), None), (slice(None), None, slice(None), None)
        factor = jnp.asarray(coefficient, theta.dtype)
        place = jnp.asarray(index)
        hessian = jnp.zeros((theta.size, theta.size), theta.dtype)
        return hessian.at[place[left], place[right]].add(blocks * factor[left] * factor[right])


@dataclass(frozen=True)
class _Expanded:
    """A criterion whose log Z is replaced by its second-order expansion, so that the states are summed only once."""

    criterion: Criterion
    origin: Array
    log_z: Array
    gradient: Array
    curvature: Array

    def prepare(self, theta: Array) -> Shared:
        step = theta - self.origin
        return Shared(theta, self.log_z + step @ (self.gradient + self.curvature @ step / 2))

    def __call__(self, shared: Shared, row: Row) -> Array:
        return self.criterion(shared, row)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Terms:
    """A criterion as a vector: a term per component if `split`, and otherwise their sum alone."""

    criterion: Criterion
    split: bool = field(metadata={"static": True})

    def prepare(self, theta: Array) -> Shared:
        return self.criterion.prepare(theta)

    def __call__(self, shared: Shared, row: Row) -> Array:
        terms = self.criterion.estimator.transfer(self.criterion.ratio(shared, row))
        return terms if self.split else terms.sum(keepdims=True)
