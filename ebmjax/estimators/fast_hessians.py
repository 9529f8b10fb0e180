"""Two routes to a summed Hessian that are faster than `jax.hessian`, and what each route costs.

Where log Z is enumerated, it is replaced by its second-order expansion, so that the states are summed only once. For a
single-site estimator of a model whose sites are regressions, H is a sum of blocks; see site_blocks.py. Sums by
elimination are left to `jax.hessian`, with as many columns at once as fit in memory.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import jax
import numpy as np
from jax import Array

from ..engine.objective import COLUMNS_AT_ONCE, autodiff_hessian
from ..engine.rows import Parts, Source
from ..models import Model
from ..models.factors import Elimination
from ..models.marginal import elimination_for_missing
from ..runtime.cost import PRODUCT_SPEEDUP, Cost
from ..sampling.enumeration import elimination_for_log_partition, exact_log_partition, log_partition_hessian
from .estimator import Estimator
from .neighborhoods.single import SiteChanges, Sites
from .neighborhoods.summed import Everything
from .row import Row, Shared
from .site_blocks import hessian_by_site_blocks
from .transfers import is_logarithm

# The most parameters of an expanded log Z. A block of states, with a tangent for each, then takes about a gigabyte.
_MOST_EXPANDED = 1000
# The most cells of an elimination, over all the columns of the Hessian that are formed at once.
_MOST_CELLS_AT_ONCE = 2**22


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


def _has_one_enumeration(m: ModelCriterion) -> bool:
    """Whether all rows share one enumerated log Z, which has few enough parameters to be expanded."""
    if not isinstance(m.estimator.neighborhood, Everything) or m.model.conditional:
        return False
    return m.model.size <= _MOST_EXPANDED and elimination_for_log_partition(m.model, None) is None


def _elimination_in(m: ModelCriterion, part: Source) -> Elimination | None:
    """The elimination that sums out the missing sites of this part's rows, or that gives their log Z, if any does."""
    shapes = part.shapes().data
    y = None if shapes.y is None else np.zeros(shapes.y.shape[1:], shapes.y.dtype)
    elimination = elimination_for_missing(m.model, y, _missing_count(part))
    if elimination is None and isinstance(m.estimator.neighborhood, Everything):
        return elimination_for_log_partition(m.model, y)
    return elimination


def _missing_count(part: Source) -> int:
    """The most cells that a row of this part may lack."""
    missing_sites = part.shapes().data.missing_sites
    return 0 if missing_sites is None else missing_sites.shape[1]


def _takes_site_blocks(m: ModelCriterion, part: Source) -> bool:
    """Whether the Hessian of this part's rows is a sum of blocks. With missing cells, only pseudolikelihood's is."""
    if not has_site_blocks(m):
        return False
    return not _missing_count(part) or (_is_pseudolikelihood(m) and _elimination_in(m, part) is None)


def fast_hessian(m: ModelCriterion, theta: Array, rows: Source) -> Array:
    """The Hessian Σ weight·∇²m, [P, P], by the fastest route for each part of the rows."""
    if _has_one_enumeration(m):
        log_z, gradient = jax.value_and_grad(exact_log_partition, 1)(m.model, theta, None)
        curvature = log_partition_hessian(m.model, theta, log_z, gradient)
        return autodiff_hessian(_Expanded(m, theta, log_z, gradient, curvature), theta, rows)
    by_blocks = [part for part in rows.parts() if _takes_site_blocks(m, part)]
    by_autodiff = [part for part in rows.parts() if not _takes_site_blocks(m, part)]
    hessians = [hessian_by_site_blocks(m.model, m.estimator, theta, Parts.of(by_blocks))] if by_blocks else []
    if by_autodiff:
        eliminations = filter(None, (_elimination_in(m, part) for part in by_autodiff))
        cells = max((elimination.plan.cells for elimination in eliminations), default=1)
        columns = int(np.clip(_MOST_CELLS_AT_ONCE // cells, 1, COLUMNS_AT_ONCE))
        hessians.append(autodiff_hessian(m, theta, Parts.of(by_autodiff), columns))
    return sum(hessians[1:], hessians[0])


def hessian_work(m: ModelCriterion, gradient: Cost, rows: int, part: Source | None = None) -> float:
    """The work of the summed Hessian, in the units of the gradient's `Cost`. Rows that lack cells need their `part`."""
    model = m.model
    takes_site_blocks = has_site_blocks(m) if part is None else _takes_site_blocks(m, part)
    if model.definition.regressions is not None and takes_site_blocks:
        missing = 0 if part is None else _missing_count(part)
        sites, states, features = model.definition.regressions.design.place.shape
        completed_rows = rows * max(model.sizes) ** missing
        work = gradient.total(rows) + completed_rows * features**2 * (1 + sites * states**2 / PRODUCT_SPEEDUP)
        return work + (model.size**2 * (completed_rows + rows * sites) / PRODUCT_SPEEDUP if missing else 0)
    if model.definition.regressions is not None and _has_one_enumeration(m):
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
