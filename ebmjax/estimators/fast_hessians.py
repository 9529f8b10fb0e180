"""Two routes to a summed Hessian that are faster than `jax.hessian`, and what each route costs.

For maximum likelihood, log Z is replaced by its second-order expansion, so that the states are summed only once. For a
single-site estimator of a model whose sites are regressions, H is a sum of blocks; see site_blocks.py.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import jax
from jax import Array

from ..engine.objective import autodiff_hessian
from ..engine.rows import Parts, Source
from ..models import Model
from ..runtime.cost import PRODUCT_SPEEDUP, Cost
from ..sampling.enumeration import exact_log_partition, log_partition_hessian
from .estimator import Estimator
from .neighborhoods.single import SiteChanges, Sites
from .neighborhoods.summed import Everything
from .row import Row, Shared
from .site_blocks import hessian_by_site_blocks
from .transfers import is_logarithm

# The most parameters of an expanded log Z. A block of states, with a tangent for each, then takes about a gigabyte.
_MOST_EXPANDED = 1000


class ModelCriterion(Protocol):
    """What these routes need of a `Criterion`."""

    @property
    def model(self) -> Model: ...

    @property
    def estimator(self) -> Estimator: ...

    def __call__(self, shared: Shared, row: Row) -> Array: ...


def has_site_blocks(m: ModelCriterion) -> bool:
    """Whether each component is a function of one site's regression, so that H is a sum of one block per site."""
    return m.model.definition.regressions is not None and isinstance(m.estimator.neighborhood, SiteChanges)


def _is_pseudolikelihood(m: ModelCriterion) -> bool:
    return is_logarithm(m.estimator.transfer) and isinstance(m.estimator.neighborhood, Sites)


def _has_one_log_partition(m: ModelCriterion) -> bool:
    """Whether all rows share one log Z, which has few enough parameters to be expanded."""
    is_likelihood = isinstance(m.estimator.neighborhood, Everything)
    return is_likelihood and not m.model.conditional and m.model.size <= _MOST_EXPANDED


def fast_hessian(m: ModelCriterion, theta: Array, rows: Source) -> Array | None:
    """The Hessian Σ weight·∇²m, [P, P], or None if neither route applies."""
    if _has_one_log_partition(m):
        log_z, gradient = jax.value_and_grad(exact_log_partition, 1)(m.model, theta, None)
        curvature = log_partition_hessian(m.model, theta, log_z, gradient)
        return autodiff_hessian(_Expanded(m, theta, log_z, gradient, curvature), theta, rows)
    if not has_site_blocks(m):
        return None
    if _is_pseudolikelihood(m) or all(part.shapes().data.missing_sites is None for part in rows.parts()):
        return hessian_by_site_blocks(m.model, m.estimator, theta, rows)
    first, *later = rows.parts()
    if first.shapes().data.missing_sites is not None:
        return None
    complete = hessian_by_site_blocks(m.model, m.estimator, theta, first)
    return complete + autodiff_hessian(m, theta, Parts.of(later))


def hessian_work(m: ModelCriterion, gradient: Cost, rows: int, missing: int = 0) -> float:
    """The work of the summed Hessian, in the units of the gradient's `Cost`, for rows that lack `missing` sites."""
    model = m.model
    if model.definition.regressions is not None and has_site_blocks(m) and (not missing or _is_pseudolikelihood(m)):
        sites, states, features = model.definition.regressions.design.place.shape
        completed_rows = rows * max(model.sizes) ** missing
        work = gradient.total(rows) + completed_rows * features**2 * (1 + sites * states**2 / PRODUCT_SPEEDUP)
        return work + (model.size**2 * (completed_rows + rows * sites) / PRODUCT_SPEEDUP if missing else 0)
    if model.definition.regressions is not None and _has_one_log_partition(m):
        return model.size * (gradient.work * rows + math.prod(model.sizes) * (5 + model.size / PRODUCT_SPEEDUP))
    return model.size * gradient.total(rows)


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
