"""Two routes to a summed Hessian that are faster than `jax.hessian`, and what each route costs."""

import math
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ..engine.cost import PRODUCT_SPEEDUP, Cost
from ..engine.objective import autodiff_hessian
from ..engine.reduction import reduce_rows
from ..engine.rows import Rows
from ..models import Model
from ..models.builtin import is_regression
from ..sampling.enumeration import exact_log_partition, log_partition_hessian
from .equations import summed_transfers
from .estimator import Estimator
from .neighborhoods.single import SiteChanges
from .neighborhoods.summed import Everything
from .row import Row, Shared

# This keeps a block of states, with a tangent per parameter, within about a gigabyte.
_MOST_EXPANDED = 1000


class ModelCriterion(Protocol):
    """What these routes need of a `Criterion`."""

    @property
    def model(self) -> Model: ...

    @property
    def estimator(self) -> Estimator: ...

    def __call__(self, shared: Shared, row: Row) -> Array: ...


def has_site_blocks(m: ModelCriterion) -> bool:
    """Whether each component is a function of one site's regression, so that H is a sum of a block a site."""
    return is_regression(m.model) and isinstance(m.estimator.neighborhood, SiteChanges)


def _has_one_log_partition(m: ModelCriterion) -> bool:
    is_likelihood = isinstance(m.estimator.neighborhood, Everything)
    return is_likelihood and not m.model.conditional and m.model.size <= _MOST_EXPANDED


def fast_hessian(m: ModelCriterion, theta: Array, rows: Rows) -> Array | None:
    """Σ weight·∇²m, [P, P], or None if neither route applies."""
    if _has_one_log_partition(m):
        log_z, gradient = jax.value_and_grad(exact_log_partition, 1)(m.model, theta, None)
        curvature = log_partition_hessian(m.model, theta, log_z, gradient)
        return autodiff_hessian(_Expanded(m, theta, log_z, gradient, curvature), theta, rows)
    if not has_site_blocks(m) or rows.data.missing_sites is not None:
        return None
    complete_rows, partial_rows = rows._replace(rest=None), rows.rest
    hessian = _by_site_blocks(m, theta, complete_rows)
    return hessian if partial_rows is None else hessian + autodiff_hessian(m, theta, partial_rows)


def hessian_work(m: ModelCriterion, gradient: Cost, rows: int, partial: bool) -> float:
    """The work of the summed Hessian, given the cost of the gradient. `partial` rows have missing sites."""
    model = m.model
    if is_regression(model) and has_site_blocks(m) and not partial:
        sites, states, features = model._design.place.shape
        return gradient.total(rows) + rows * features**2 * (1 + sites * states**2 / PRODUCT_SPEEDUP)
    if is_regression(model) and _has_one_log_partition(m):
        return model.size * (gradient.work * rows + math.prod(model.sizes) * (5 + model.size / PRODUCT_SPEEDUP))
    return model.size * gradient.total(rows)


def _by_site_blocks(m: ModelCriterion, theta: Array, rows: Rows) -> Array:
    """Autodiff gives each row's curvature in its site energies, which are linear in θ.

    That costs D·K² per row for K features, where `jax.hessian` costs P·D·K. For an Ising model's
    pseudolikelihood, a site's block is a logistic regression's: −Σ weight·p(1 − p)·zzᵀ.
    """
    model, neighborhood = m.model, m.estimator.neighborhood
    assert is_regression(model) and isinstance(neighborhood, SiteChanges)
    sites, states, features = model._design.place.shape
    all_states = max(model.sizes)
    held = all_states - states  # the first states have no parameters

    def curvature(row: Row) -> tuple[Array, Array]:
        x = row.x.astype(theta.dtype)

        def criterion(site_energies: Array) -> Array:
            ratios = neighborhood.from_site_energies(model.sizes, site_energies, x, slice(None))
            return summed_transfers(m.estimator.transfer, ratios, row.weights)

        energies = model._site_energies(model.unflatten(theta), x, row.y)
        # No component involves two sites, so one tangent serves the same state of every site.
        tangents = jnp.broadcast_to(jnp.eye(all_states, dtype=theta.dtype)[held:, None], (states, sites, all_states))
        blocks = jax.vmap(lambda v: jax.jvp(jax.grad(criterion), (energies,), (v,))[1][:, held:], out_axes=1)(tangents)
        return blocks.ravel(), model._features(x, row.y)

    def kernel(chunk: Rows) -> Array:
        blocks, z = jax.vmap(curvature)(chunk.data)
        return (chunk.weight[:, None] * blocks).T @ (z[:, :, None] * z[:, None]).reshape(len(z), features**2)

    blocks = reduce_rows(kernel, rows).reshape(sites, states, states, features, features)
    # Each entry goes to the pair of parameters that its two weights are multiples of.
    place = jnp.asarray(model._design.place)  # [sites, states, features]
    factor = jnp.asarray(model._design.coefficient, theta.dtype)
    terms = blocks * factor[:, :, None, :, None] * factor[:, None, :, None, :]
    hessian = jnp.zeros((theta.size, theta.size), theta.dtype)
    return hessian.at[place[:, :, None, :, None], place[:, None, :, None, :]].add(terms)


@dataclass(frozen=True)
class _Expanded:
    """A criterion whose log Z is replaced by its second-order expansion, so that the states are summed only once."""

    criterion: ModelCriterion
    origin: Array
    log_z: Array
    gradient: Array
    curvature: Array

    def prepare(self, theta: Array) -> Shared:
        step = theta - self.origin
        return Shared(theta, self.log_z + step @ (self.gradient + self.curvature @ step / 2))

    def __call__(self, shared: Shared, row: Row) -> Array:
        return self.criterion(shared, row)
