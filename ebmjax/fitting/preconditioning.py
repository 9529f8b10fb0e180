"""The scale of each parameter, and variables in which the criterion is about as curved in every direction.

Both come from the model and the data, whatever the estimator: from how single-site changes move the energy.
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

from ..engine.objective import RowFunction, hessian_products, score_function
from ..engine.reduction import chunk_budget
from ..engine.rows import Rows, Source
from ..estimators import Estimator, Transfer, neighborhoods
from ..estimators.row import Row
from ..estimators.row_function import Criterion
from ..models import Model
from ..models.regression import Design, SiteRegressions
from ..runtime.blocks import fold_blocks
from ..runtime.programs import program


@dataclass
class Preconditioner:
    """For any energy, from derivatives on a sample of the rows. It computes in NumPy or in JAX, as its rows are."""

    model: Model
    rows: Rows
    theta: Any
    ridge: Any
    free: Any
    row_capacity: int

    @property
    def _xp(self) -> Any:
        return self.rows.weight.__array_namespace__()

    @property
    def start(self) -> np.ndarray:
        return self.theta

    @property
    def unit(self) -> np.ndarray:
        """About how far one unit of each parameter moves a log-odds."""
        _, eighths, quarters = self._moments
        # A typical size over the rows where the derivative is not zero. Low powers keep an outlier from setting it.
        return self._xp.where(eighths > 0, (quarters / self._xp.where(eighths > 0, eighths, 1)) ** 8, 1)

    @cached_property
    def diagonal(self) -> np.ndarray:
        """About that of the summed criterion's Hessian, without a penalty, in the variables of `shear`."""
        diagonal = self._moments[0] / 4
        return self._xp.where(diagonal > 0, diagonal, self.unit**2 / self.row_capacity) * self.rows.weight.sum()

    def shear(self, absorbing: np.ndarray) -> Partial:
        """A linear map to θ that decouples the parameters, and changes only those marked as `absorbing`."""
        return Partial(_same)

    def basis(self, rank: int = 200) -> Partial:
        """Scale by the diagonal of the log-odds' Gram matrix, then shrink its largest eigenvalues to the rest.

        Those come from features that are not centred. Two rounds of Hessian-vector products find them.
        """
        size, dtype, total = self.model.size, self.theta.dtype, self.rows.weight.sum()
        scale = self.free / self._xp.sqrt(self.diagonal + 2 * self.ridge)
        rank = int(min(size, rank, max(2**24 // size, 1)))
        gram = Criterion(self.model, Estimator(neighborhoods.flips(), GRAM))
        count = max(256, 2**15 // len(self.model.sizes))
        sample = self._sample(count)
        sample = self._packed(sample._replace(data=sample.data._replace(weights=None)), count)

        def times(vectors: np.ndarray) -> np.ndarray:
            products = _products(gram, self.theta, sample, (vectors * scale).astype(dtype))
            return (2 * self.ridge * vectors * scale - self._xp.asarray(products, float) * total) * scale

        vectors = np.random.default_rng(0).normal(size=(rank, size))
        vectors = self._xp.linalg.qr((times(vectors) if rank < size else vectors).T)[0].T
        directions, values, _ = self._xp.linalg.svd(times(vectors).T, full_matrices=False)
        level = values[-1].clip(0.01)
        shrink = self._xp.sqrt(level / self._xp.maximum(values, level)) - 1
        return Partial(_deflated, *(a.astype(dtype) for a in (scale / self._xp.sqrt(level), directions, shrink)))

    def _packed(self, sample: Rows, count: int) -> Rows:
        """A sample of at most `count` rows, in a shape that tables of about its length share if it is on the host."""
        return sample.packed(min(self.row_capacity, count)) if self._xp is np else sample

    def _sample(self, count: int) -> Rows:
        """At most `count` rows, whose weights sum to 1."""
        chosen = np.random.default_rng(0).permutation(len(self.rows.weight))[:count]
        rows = jax.tree.map(lambda a: a[chosen], self.rows)
        return rows._replace(weight=rows.weight / rows.weight.sum().clip(1e-30))

    @cached_property
    def _moments(self) -> np.ndarray:
        """Mean powers 2, ⅛ and ¼ of |∇ Σ_c ±t_c|. With random signs, the first is Σ_c (∇t_c)² on average."""
        m = Criterion(self.model, Estimator(neighborhoods.flips(), Transfer.from_log_odds(_same)))
        # A row's own score goes back through all of an energy's derived tables, which is slow.
        count = 256 if self.model.definition.derived_tables() else 2048
        sample = self._sample(count)
        signs = np.random.default_rng(0).choice([-1, 1], (len(sample.weight), sum(q - 1 for q in self.model.sizes)))
        data = Row(sample.data.x, sample.data.y, signs.astype(self.theta.dtype))
        rows = self._packed(sample._replace(data=data), count)
        sums = self._xp.asarray(power_sums(m, self.theta, rows, (2, 0.125, 0.25)), float)
        return self._xp.where(self._xp.isfinite(sums).all(axis=0), sums, 0)


def _same(t: Array) -> Array:
    return t


def _square(t: Array) -> Array:
    t = jnp.where(jnp.isfinite(t), t, 0)  # a forbidden neighbor says nothing
    return -((t - lax.stop_gradient(t)) ** 2) / 8


# A transfer whose Hessian is −∇t ∇tᵀ/4, as pseudolikelihood's is at even odds. Summed over the rows, that is the Gram
# matrix of the log-odds' gradients. It shapes a solver's variables here, and finds the directions of `idle.py`.
GRAM = Transfer.from_log_odds(_square)


@partial(program, static_argnames="powers")
def power_sums(m: RowFunction, theta: Array, rows: Source, powers: tuple[float, ...]) -> Any:
    """Σ weight·(∇m)^power for each power, elementwise. A fractional power is taken of the absolute value."""

    def kernel(chunk: Rows) -> list[Array]:
        scores = jax.vmap(score_function(m, theta))(chunk.data)
        return [chunk.weight @ _power(scores, power) for power in powers]

    return rows.reduce(kernel)


def _power(values: Array, power: float) -> Array:
    return values**power if power >= 1 else jnp.sqrt(abs(_power(values, 2 * power) if power < 0.5 else values))


_products = program(hessian_products)


def _deflated(scale: Array, directions: Array, shrink: Array, u: Array) -> Array:
    return scale * (u + directions @ (shrink * (u @ directions)))


class _Statistics(NamedTuple):
    """The features' means, variances and largest distances from the first row's, and the states' frequencies [D, Q]."""

    mean: Any
    variance: Any
    extent: Any
    frequencies: Any


@dataclass
class CentredPreconditioner(Preconditioner):
    """In closed form, for a model whose sites are regressions: centre, scale and decorrelate the features.

    `damping` is added to each feature's variance, so that rare states take short steps. The features are then not
    decorrelated.
    """

    damping: float = 0.0

    @property
    def _regressions(self) -> SiteRegressions:
        assert self.model.definition.regressions is not None
        return self.model.definition.regressions

    @cached_property
    def _statistics(self) -> _Statistics:
        xp, rows = self._xp, self.rows._replace(weight=self.rows.weight / self.rows.weight.sum(dtype=float))
        # Sums about the first row lose no digits to a feature's large mean.
        origin = self._features(jax.tree.map(lambda a: a[:1], rows.data))[0]

        def sums_and_extent(data: Row, weight: Any) -> tuple[list[Any], Any]:
            z = self._features(data)
            z -= origin
            x, known = data.x, data.weights
            states = xp.stack([xp.einsum("n,nd->d", weight, x == a) for a in range(1, max(self.model.sizes))], axis=1)
            return [weight @ z, weight @ (z * z), states, weight.sum() if known is None else weight @ known], abs(
                z
            ).max(axis=0)

        def combine(first: Any, second: Any) -> tuple[list[Any], Any]:
            return jax.tree.map(add, first[0], second[0]), xp.maximum(first[1], second[1])

        length = 1024 if xp is np else max(chunk_budget() // (4 * len(origin)), 1)
        (mean, squares, states, known), extent = fold_blocks(sums_and_extent, combine, rows.data, rows.weight, length)
        frequencies = xp.column_stack([known - states.sum(axis=1), states]).clip(0)
        frequencies += 0.5 * xp.min(rows.weight, initial=1 / self.row_capacity, where=rows.weight > 0)
        frequencies /= frequencies.sum(axis=1, keepdims=True)
        return _Statistics(origin + mean, (squares - mean**2).clip(0), xp.where(extent > 0, extent, 1), frequencies)

    def _features(self, rows: Row) -> Any:
        return self._regressions.features(rows.x.astype(float), rows.y)

    @cached_property
    def _design(self) -> Design:
        """In JAX it is computed by the program, which would otherwise hold it as a constant of twice θ's size."""
        if self._xp is np:
            return self._regressions.design
        # The barrier keeps the compiler from computing it instead, which is slow.
        size = self.model.size
        return self._regressions.design_from(
            *lax.optimization_barrier((jnp.ones(size, "int32"), jnp.arange(size, dtype="int32")))
        )

    def _gather(self, values: Any, design: Design) -> Any:
        """Per parameter, the sum of the values over those of the design's weights that it makes."""
        places, terms = design.place.ravel(), ((design.coefficient != 0) * values).ravel()
        if self._xp is np:
            return np.bincount(places, terms, self.model.size)
        return jnp.bincount(places, terms.astype(float), length=self.model.size)

    @cached_property
    def _field_uses(self) -> Any:
        """For how many sites and states each parameter is the field."""
        return self._gather(1.0, self._regressions.field_design)

    @property
    def start(self) -> np.ndarray:
        """Fields that match the marginal frequencies."""
        fields, uses = self._regressions.field_design, self._field_uses
        logs, s = self._xp.log(self._statistics.frequencies), fields.place.shape[1]
        real = np.arange(logs.shape[1]) < np.array(self.model.sizes)[:, None]
        odds = logs[:, -s:] - (logs[:, :1] if s < logs.shape[1] else logs.mean(axis=1, keepdims=True, where=real))
        return self._xp.where(uses > 0, self._gather(odds, fields) / uses.clip(1), self.theta)

    @property
    def unit(self) -> np.ndarray:
        design = self._design
        uses, total = self._gather(1.0, design), self._gather(abs(design.coefficient) * self._statistics.extent, design)
        return self._xp.where(uses > 0, total / uses.clip(1), 1)

    @cached_property
    def diagonal(self) -> np.ndarray:
        _, variance, extent, frequencies = self._statistics
        design = self._design
        p = frequencies[:, -design.place.shape[1] :, None]
        spread = self._xp.concatenate([np.ones(1), self._xp.maximum(variance, extent**2 / (2 * self.row_capacity))[1:]])
        curvatures = design.coefficient**2 * (p * (1 - p) + self.damping) * (spread + self.damping)
        return self._gather(curvatures, design) * self.rows.weight.sum()

    def shear(self, absorbing: Any) -> Partial:
        fields, coefficient = self._regressions.field_design
        share = (coefficient != 0) * (absorbing / self._field_uses.clip(1))[fields]
        mean = self._statistics.mean
        is_varying = np.arange(len(mean)) > 0
        arrays = (a.astype(self.theta.dtype) for a in (mean * is_varying, share))
        return Partial(_centred, self._regressions, fields, *arrays)

    def basis(self, rank: int = 200) -> Partial:
        xp = self._xp
        diagonal, norms = self.diagonal + 2 * self.ridge, self._gather(self._design.coefficient**2, self._design)
        scale = self.free / xp.sqrt(xp.where(diagonal > 0, diagonal, 1)) / xp.where(norms > 0, norms, 1)
        arrays = (a.astype(self.theta.dtype) for a in (scale, self._whitening()))
        basis = Partial(_whitened, self._regressions, self.shear(1.0), *arrays)
        fields, real = self._regressions.field_design
        is_tied = np.bincount(fields[real != 0]).max(initial=0) > 1
        if fields.shape[1] < max(self.model.sizes) or is_tied:
            return basis
        level = 1 / xp.sqrt(2 * (self.ridge[fields] * real).max(axis=1, keepdims=True).clip(1e-6))
        return Partial(_levelled, basis, fields, *(a.astype(self.theta.dtype) for a in (real, level)))

    def _whitening(self) -> np.ndarray:
        """The inverse root of the features' correlations [K, K], or 1 where too few rows would make it noise."""
        mean, variance = self._statistics[:2]
        if self.damping or 4 * len(mean) > self.row_capacity:
            return np.ones(())
        sample = self._sample(max(8192, 4 * len(mean)))
        z = self._features(sample.data) - mean
        z *= self._xp.sqrt(sample.weight[:, None] / self._xp.where(variance > 0, variance, np.inf))
        correlations = z.T @ z
        correlations += self._xp.diag((1 - correlations.diagonal()).clip(0))
        values, vectors = self._xp.linalg.eigh(correlations)
        return vectors / self._xp.sqrt(values.clip(0) + 0.02) @ vectors.T


def _whitened(regressions: SiteRegressions, shear: Partial, scale: Array, whitening: Array, u: Array) -> Array:
    """Whiten each site's weights, and average those that are tied."""
    weights, gather = jax.vjp(lambda theta: regressions.weights(theta), u)
    return shear(scale * gather(jnp.dot(weights, whitening))[0])


def _levelled(basis: Partial, fields: Array, real: Array, level: Array, u: Array) -> Array:
    """When every state has a field, only the penalty curves their common level, so it gets a scale of its own."""
    theta = basis(u)
    change = ((level * u[fields] - theta[fields]) * real).sum(axis=1, keepdims=True) / real.sum(axis=1, keepdims=True)
    return theta.at[fields].add(change * real)


def _centred(regressions: SiteRegressions, fields: Array, mean: Array, share: Array, theta: Array) -> Array:
    """Each field gives back what its site's other weights add on average. `mean` is 0 for the constant feature."""
    added = regressions.weights(theta) @ mean
    return theta.at[fields].subtract(share * added, mode="promise_in_bounds", wrap_negative_indices=False)


class Prepared(NamedTuple):
    """What a solver needs of a `Preconditioner`."""

    start: Any
    unit: Any
    basis: Partial


@partial(program, static_argnames="row_capacity")
def prepare_on_device(model: Model, rows: Rows, theta: Array, ridge: Array, free: Array, row_capacity: int) -> Prepared:
    """The same as one program, for a model so large that compiling it takes less time than NumPy would."""
    preconditioner = CentredPreconditioner(model, rows.bare(), theta, ridge, free, row_capacity)
    return Prepared(
        preconditioner.start.astype(theta.dtype), preconditioner.unit.astype(theta.dtype), preconditioner.basis()
    )


def preconditioner_for(model: Model) -> type[Preconditioner]:
    return CentredPreconditioner if model.definition.regressions is not None else Preconditioner
