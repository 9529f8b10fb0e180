"""A preconditioner in closed form, for a model in which each site is a logistic regression on shared features.

There are D sites, with at most Q states, of which the last S have weights. Each site has K features, and the first of
those is the constant 1, whose weight is a field.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from ...engine.reduction import chunk_budget
from ...engine.rows import Rows
from ...estimators.row import Row
from ...limits import limits
from ...models import Model
from ...models.regression import SiteRegressions
from ...runtime.blocks import fold_blocks
from ...runtime.programs import program
from ...runtime.threads import one_blas_thread
from .general import Preconditioner

# NumPy computes the features of this many rows at a time.
_HOST_BLOCK_ROWS = 1024
# Correlations from fewer rows for each feature are mostly noise.
_ROWS_PER_FEATURE = 4
# The correlations are taken on this many rows, or on more if the features need them.
_CORRELATION_ROWS = 8192
# It is added to the correlations' eigenvalues, so that collinear features get no huge steps.
_EIGENVALUE_FLOOR = 0.02
# The common level of a site's fields is scaled as if it had at least this penalty.
_LEAST_RIDGE = 1e-6


class _Statistics(NamedTuple):
    """The features' means, variances and largest distances from the first row's, and the states' frequencies [D, Q]."""

    mean: Any
    variance: Any
    extent: Any
    frequencies: Any


@dataclass(frozen=True, eq=False)
class CentredPreconditioner(Preconditioner):
    """This preconditioner centres, scales and decorrelates the features.

    `damping` is added to each feature's variance, so that rare states take short steps. The features are then not
    decorrelated.
    """

    damping: float = 0.0

    @property
    def _regressions(self) -> SiteRegressions:
        assert self.model.definition.regressions is not None
        return self.model.definition.regressions

    @cached_property
    def start(self) -> np.ndarray:
        """θ, with fields that match the states' frequencies. A tied field takes the mean over its sites."""
        field_design = self._regressions.field_design
        log_shares = self._xp.log(self._statistics.frequencies)
        states = log_shares.shape[1]
        weighted_states = field_design.place.shape[1]
        if weighted_states < states:
            baseline = log_shares[:, :1]
        else:
            is_state = np.arange(states) < np.array(self.model.sizes)[:, None]
            baseline = log_shares.mean(axis=1, keepdims=True, where=is_state)
        log_odds = log_shares[:, -weighted_states:] - baseline
        uses = self._field_uses
        return self._xp.where(uses > 0, self._sum_over_fields(log_odds) / uses.clip(1), self.theta)

    @property
    def logit_scale(self) -> np.ndarray:
        """The mean extent of the features that each parameter multiplies, [P]."""
        uses = self._sum_over_weights(1.0)
        total = self._sum_over_weights(abs(self._coefficients) * self._statistics.extent)
        return self._xp.where(uses > 0, total / uses.clip(1), 1)

    @cached_property
    def diagonal(self) -> np.ndarray:
        _, variance, extent, frequencies = self._statistics
        p = frequencies[:, -self._coefficients.shape[1] :, None]
        # A feature varies at least as if half a row differed from the rest. The constant has a mean square of 1.
        variance = self._xp.maximum(variance, extent**2 / (2 * self.row_capacity))
        mean_square = self._xp.concatenate([np.ones(1), variance[1:]])
        curvatures = self._coefficients**2 * (p * (1 - p) + self.damping) * (mean_square + self.damping)
        return self._sum_over_weights(curvatures) * self.rows.weight.sum()

    def shear(self, absorbing: Any) -> Partial:
        is_field = self._regressions.field_design.coefficient != 0
        share = is_field * _at_fields(self._regressions, absorbing / self._field_uses.clip(1))
        mean = self._statistics.mean
        is_varying = np.arange(len(mean)) > 0
        return Partial(_centred, self._regressions, *self._cast(mean * is_varying, share))

    def basis(self, rank: int = 0) -> Partial:
        """The map that whitens the features, scales each parameter and centres the features. It ignores `rank`."""
        xp = self._xp
        diagonal = self.diagonal + 2 * self.ridge
        scale = self.free / xp.sqrt(xp.where(diagonal > 0, diagonal, 1))
        # A field whose penalty outweighs its rows cannot move freely, so it absorbs only part of the features' means.
        field_curvature = self.rows.weight.sum() / max(self.model.sizes)
        shear = self.shear(field_curvature / xp.maximum(field_curvature, 2 * self.ridge))
        whitening = self._whitening()
        if whitening is None:
            basis = Partial(_scaled, shear, *self._cast(scale))
        else:
            norms = self._sum_over_weights(self._coefficients**2)
            arrays = self._cast(scale / xp.where(norms > 0, norms, 1), whitening)
            basis = Partial(_whitened, self._regressions, shear, *arrays)
        return self._with_levels(basis)

    def _with_levels(self, basis: Partial) -> Partial:
        """The basis with a scale for each site's level, the mean of its fields, if every state has its own field."""
        xp = self._xp
        field_places, is_state = self._regressions.field_design
        has_tied_fields = np.bincount(field_places[is_state != 0]).max(initial=0) > 1
        if field_places.shape[1] < max(self.model.sizes) or has_tied_fields:
            return basis
        site_ridge = (_at_fields(self._regressions, self.ridge) * is_state).max(axis=1, keepdims=True)
        # The gradient along a level is mostly the rounding error of a sum over the rows, which must not set a step.
        rounding = 0.1 * np.finfo(self.theta.dtype).eps * self.rows.weight.sum()
        level_scale = 1 / xp.sqrt(2 * xp.maximum(site_ridge.clip(_LEAST_RIDGE), rounding))
        return Partial(_levelled, self._regressions, basis, *self._cast(is_state, level_scale))

    def _cast(self, *arrays: Any) -> list[Any]:
        return [array.astype(self.theta.dtype) for array in arrays]

    def _features(self, rows: Row) -> Any:
        return self._regressions.features(rows.x.astype(float), rows.y)

    @cached_property
    def _statistics(self) -> _Statistics:
        xp = self._xp
        shares = self.rows.weight / self.rows.weight.sum(dtype=float)
        # Sums about the first row lose no digits to a feature's large mean.
        origin = self._features(self.rows.sliced(0, 1).data)[0]

        def sums_and_extent(rows: Row, weight: Any) -> tuple[list[Any], Any]:
            z = self._features(rows)
            z -= origin
            by_state = xp.einsum("n,nds->ds", weight, rows.x[..., None] == np.arange(1, max(self.model.sizes)))
            observed = weight.sum() if rows.weights is None else weight @ rows.weights
            return [weight @ z, weight @ (z * z), by_state, observed], abs(z).max(axis=0)

        def combine(first: Any, second: Any) -> tuple[list[Any], Any]:
            return jax.tree.map(add, first[0], second[0]), xp.maximum(first[1], second[1])

        # A block on the device holds about four arrays of features.
        length = _HOST_BLOCK_ROWS if xp is np else max(chunk_budget() // (4 * len(origin)), 1)
        with one_blas_thread(numpy_only=True):
            sums, extent = fold_blocks(sums_and_extent, combine, self.rows.data, shares, length)
        mean, mean_square, later_states, observed = sums
        frequencies = xp.column_stack([observed - later_states.sum(axis=1), later_states]).clip(0)
        # Half of the lightest row is added to each state, so that every logarithm is finite.
        frequencies += 0.5 * xp.min(shares, initial=1 / self.row_capacity, where=shares > 0)
        frequencies /= frequencies.sum(axis=1, keepdims=True)
        return _Statistics(origin + mean, (mean_square - mean**2).clip(0), xp.where(extent > 0, extent, 1), frequencies)

    @cached_property
    def _coefficients(self) -> Any:
        """The multiple of its parameter that each regression weight is, [D, S, K]."""
        if self._xp is np:
            return self._regressions.design.coefficient
        # The barrier keeps the compiler from folding them into a constant of twice θ's size.
        return self._regressions.weights(lax.optimization_barrier(jnp.ones_like(self.theta)))

    def _sum_over_weights(self, values: Any) -> Any:
        """For each parameter, the sum of the values [D, S, K] over the weights that are multiples of it, [P]."""
        is_used = self._coefficients != 0
        if self._xp is np:
            return np.bincount(self._regressions.design.place.ravel(), (is_used * values).ravel(), self.model.size)
        # The transpose of `weights` adds them up, each times its coefficient. It needs no array of places.
        terms = jnp.where(is_used, values / self._coefficients, 0).astype(self.theta.dtype)
        return jax.vjp(self._regressions.weights, self.theta)[1](terms)[0]

    def _sum_over_fields(self, values: Any) -> Any:
        """For each parameter, the sum of the values [D, S] over the fields that it is, [P]."""
        places, coefficient = self._regressions.field_design
        terms = ((coefficient != 0) * values).ravel()
        if self._xp is np:
            return np.bincount(places.ravel(), terms, self.model.size)
        sums = jnp.bincount(places.ravel(), terms.astype(self.theta.dtype), length=_end_of_fields(self._regressions))
        return jnp.pad(sums, (0, self.model.size - len(sums)))

    @cached_property
    def _field_uses(self) -> Any:
        """For how many sites and states each parameter is the field, [P]."""
        return self._sum_over_fields(1.0)

    def _whitening(self) -> np.ndarray | None:
        """The inverse root of the features' correlations [K, K], or None where too few rows would make it noise."""
        xp = self._xp
        mean, variance = self._statistics[:2]
        rows_needed = _ROWS_PER_FEATURE * len(mean)
        if self.damping or rows_needed > self.row_capacity:
            return None
        sample = self._sample(max(_CORRELATION_ROWS, rows_needed))

        def products(rows: Row, weight: Any) -> Any:
            z = self._features(rows) - mean
            z *= xp.sqrt(weight[:, None] / xp.where(variance > 0, variance, np.inf))
            return z.T @ z

        correlations = fold_blocks(products, add, sample.data, sample.weight, max(_CORRELATION_ROWS, len(mean)))
        correlations += xp.diag((1 - correlations.diagonal()).clip(0))
        values, vectors = xp.linalg.eigh(correlations)
        return vectors / xp.sqrt(values.clip(0) + _EIGENVALUE_FLOOR) @ vectors.T


def _scaled(shear: Partial, scale: Array, variables: Array) -> Array:
    """Scale each variable, and then let the fields absorb the features' means."""
    return shear(scale * variables)


def _whitened(regressions: SiteRegressions, shear: Partial, scale: Array, whitening: Array, variables: Array) -> Array:
    """Whiten each site's weights, average those that are tied, and then scale and shear."""
    weights, sum_by_parameter = jax.vjp(regressions.weights, variables)
    return shear(scale * sum_by_parameter(jnp.dot(weights, whitening))[0])


def _levelled(
    regressions: SiteRegressions, basis: Partial, is_state: Array, level_scale: Array, variables: Array
) -> Array:
    """The `basis`, with a separate scale for the mean of each site's fields.

    When every state has a field, adding a constant to them all changes only the penalty.
    """
    theta = basis(variables)
    differences = (level_scale * _at_fields(regressions, variables) - _at_fields(regressions, theta)) * is_state
    change = differences.sum(axis=1, keepdims=True) / is_state.sum(axis=1, keepdims=True)
    return _added_to_fields(regressions, theta, change * is_state)


def _centred(regressions: SiteRegressions, mean: Array, share: Array, theta: Array) -> Array:
    """Subtract from each field what its site's other weights add on average. `mean` is 0 for the constant feature."""
    return _added_to_fields(regressions, theta, -share * regressions.weighted_sums(theta, mean))


def _end_of_fields(regressions: SiteRegressions) -> int:
    """The place in θ after the last field. int32 can index θ that far, however many couplings follow."""
    return int(regressions.field_design.place.max()) + 1


def _at_fields(regressions: SiteRegressions, vector: Any) -> Any:
    """The entries of a vector [P] that belong to each site's fields, [D, S]."""
    return vector[: _end_of_fields(regressions)][regressions.field_design.place]


def _added_to_fields(regressions: SiteRegressions, theta: Array, changes: Array) -> Array:
    """θ with the changes [D, S] added to its fields."""
    fields = theta[: _end_of_fields(regressions)]
    fields = fields.at[regressions.field_design.place].add(
        changes, mode="promise_in_bounds", wrap_negative_indices=False
    )
    return jnp.concatenate([fields, theta[len(fields) :]])


def prepares_on_device(model: Model) -> bool:
    """Whether the model is so large that a compiled program computes its preconditioner sooner than NumPy does."""
    is_on_cpu = jax.default_backend() == "cpu"
    fewest = limits().compiled_start_parameters if is_on_cpu else limits().large_model_parameters
    return model.size >= fewest and model.definition.regressions is not None


class Prepared(NamedTuple):
    """A fit's start [P], its parameters' logit scales [P], and its solver's basis, as a `Preconditioner` gives them."""

    start: Any
    logit_scale: Any
    constant_basis: Partial


def prepare_on_device(model: Model, theta: Any, rows: Rows, ridge: Array, free: Array, row_capacity: int) -> Prepared:
    """The centred preconditioner by one program. Its basis stays on the device, and its vectors are NumPy's."""
    start, logit_scale, basis = _prepare(model, theta, rows, ridge, free, row_capacity=row_capacity)
    return Prepared(np.asarray(start), np.asarray(logit_scale), basis)


@partial(program, static_argnames="row_capacity")
def _prepare(model: Model, theta: Array, rows: Rows, ridge: Array, free: Array, row_capacity: int) -> Prepared:
    centred = CentredPreconditioner(model, rows.bare(), theta, ridge, free, row_capacity)
    return Prepared(centred.start.astype(theta.dtype), centred.logit_scale.astype(theta.dtype), centred.basis())
