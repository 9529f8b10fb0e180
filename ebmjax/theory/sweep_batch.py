"""One batch of a sweep, on the device.

No LAPACK call is batched here. On a CPU, two of those at once can hang, and they are slow on small matrices.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..engine.objective import gradient_cost, score_function
from ..engine.reduction import chunk_budget, map_rows
from ..engine.rows import Rows
from ..errors import InputError, listing
from ..estimators.consistency import is_consistent
from ..estimators.estimator import is_likelihood
from ..estimators.row import Row
from ..estimators.row_function import Criterion
from ..estimators.sampled_likelihood import minus_energy
from ..models import Model
from ..runtime.devices import batch_split
from ..runtime.programs import program
from .moments import Moments, moments
from .population import Enumerated

STATUSES = ("ok", "inconsistent", "singular", "not_finite", "unmixed")
OK, INCONSISTENT, SINGULAR, NOT_FINITE, UNMIXED = range(5)
_CLEAR = 1e5  # pivots this far above their least curvature need no closer look
_UNROLLED = 100  # states times parameters


class SweepPoint(NamedTuple):
    """One model of a sweep, as a statistic sees it: its `params`, and by label `H`, `J`, `sigma` and `log_det`."""

    params: Any
    H: dict[str, Array]
    J: dict[str, Array]
    sigma: dict[str, Array]
    log_det: dict[str, Array]


class Block(NamedTuple):
    """The results for some models, each with a leading axis. `codes` index `STATUSES`.

    `errors` are the Monte Carlo errors of `log_det`. In an exact sweep they have no columns.
    """

    log_det: np.ndarray
    codes: np.ndarray
    errors: np.ndarray
    statistics: dict[str, np.ndarray]

    @classmethod
    def empty(cls, count: int, estimators: int, shapes: Mapping[str, tuple[int, ...]], sampled: bool) -> "Block":
        statistics = {name: np.zeros((count, *shape)) for name, shape in shapes.items()}
        codes = np.zeros((count, estimators), np.int8)
        return cls(np.zeros(codes.shape), codes, np.zeros((count, estimators * sampled)), statistics)

    def arrays(self) -> list[np.ndarray]:
        """Views with two axes, in the order of the file's columns."""
        return [*self[:3], *(a.reshape(len(a), -1) for a in self.statistics.values())]

    def head(self, count: int) -> "Block":
        return Block(
            self.log_det[:count],
            self.codes[:count],
            self.errors[:count],
            {name: a[:count] for name, a in self.statistics.items()},
        )

    def put(self, start: int, part: "Block") -> int:
        """Copy `part` in from this row on, and return the row after it."""
        for target, source in zip(self.arrays(), part.arrays(), strict=True):
            target[start : start + len(source)] = source
        return start + len(part.codes)


class Statistics:
    """The user's functions of a `SweepPoint`, applied to a batch. `shapes` are those of their values."""

    def __init__(
        self, model: Model, labels: list[str], functions: Mapping[str, Any], free: np.ndarray, dtype: np.dtype
    ) -> None:
        self._model, self._labels, self._functions, self._free, self._dtype = model, labels, functions, free, dtype
        self._compiled = program(lambda *batch: lax.map(self._of_one, batch))
        matrices = jax.ShapeDtypeStruct((1, len(labels), model.size, model.size), dtype)
        example = (np.zeros((1, model.size), dtype), matrices, matrices, np.zeros((1, len(labels)), dtype))
        shapes = jax.eval_shape(self._compiled, *example) if functions else []
        self.shapes = {str(name): value.shape[1:] for name, value in zip(functions, shapes, strict=True)}

    def __call__(self, thetas: np.ndarray, h: Any, j: Any, log_det: np.ndarray) -> dict[str, np.ndarray]:
        if not self._functions:
            return {}
        values = self._compiled(thetas, *jax.device_get((h, j)), log_det.astype(self._dtype))
        return {name: np.asarray(a, float) for name, a in zip(self.shapes, values, strict=True)}

    def _of_one(self, arrays: tuple[Array, ...]) -> list[Array]:
        theta, h, j, log_det = arrays
        both_free = self._free & self._free[:, None]
        inverses = (
            both_free * jnp.linalg.inv(jnp.where(both_free, own, np.eye(len(theta), dtype=h.dtype))) for own in h
        )
        pairs = zip(inverses, j, jnp.isinf(log_det), strict=True)
        sigma = [jnp.where(failed, jnp.nan, inverse @ meat @ inverse) for inverse, meat, failed in pairs]
        by_label = (dict(zip(self._labels, a, strict=True)) for a in (h, j, sigma, log_det))
        point = SweepPoint(self._model.unflatten(theta), *by_label)
        try:
            values = [function(point) for function in self._functions.values()]
        except (KeyError, jax.errors.JAXTypeError) as error:
            raise InputError(
                f"A statistic failed with {type(error).__name__}: {str(error).splitlines()[0]}. Write it with "
                f"jax.numpy, and use the labels {listing(self._labels)}."
            ) from error
        if any(value is None or isinstance(value, Mapping | str) for value in values):
            raise InputError('A statistic must return a number or an array, such as m.sigma["pl"].')
        return [jnp.asarray(value) for value in values]


class Batch:
    """The function from up to `width` parameter vectors, and the first one's number, to their `Block`."""

    def __init__(
        self,
        rows: Enumerated,
        chosen: dict[str, Criterion],
        functions: Mapping[str, Any],
        free: np.ndarray,
        count: int,
        mesh: Any,
    ) -> None:
        model, size = rows.model, rows.model.size
        self._dtype, self._free = rows.dtype, free
        prior = rows.rows.weight.reshape(rows.logits.shape) * rows.logits.shape[1]  # the share of each row's y
        self._arguments = jax.device_put((tuple(chosen.values()), rows.rows.data, prior, np.flatnonzero(free)))
        proven = [is_consistent(m.estimator, model.sizes) for m in chosen.values()]
        self._tiny = all(proven) and free.all() and not functions and prior.size * size <= _UNROLLED

        memory = 0.0
        for m, by_identity in zip(chosen.values(), proven, strict=True):
            per_row = gradient_cost(m, rows.theta, rows.rows).memory * (2 if by_identity else min(size, 32))
            memory += prior.size * (per_row + 4 * size) + 16 * size**2
        most = min(
            int(math.log2(chunk_budget() / memory)) + (4 if self._tiny else 2), (max(count, 64) - 1).bit_length()
        )
        lapack, self._mesh = model.definition.uses_lapack(rows.example_y), mesh
        self.serial = lapack or mesh is not None  # devices must exchange their results in one order
        self.width = (1 if lapack else 1 << max(most, 0)) * (1 if mesh is None else mesh.size)
        self.statistics = Statistics(model, list(chosen), functions, free, rows.dtype)

    def __call__(self, thetas: np.ndarray, first: int) -> Block:
        count, no_errors = len(thetas), np.zeros((self.width, 0))
        thetas = np.resize(thetas, (self.width, thetas.shape[1])).astype(self._dtype)
        if self._tiny:
            determinants = np.array(batch_split(_unrolled, self._mesh)(self._arguments, thetas), float).T[:count]
            if np.all((determinants > 0) & (determinants < np.inf)):
                return Block(np.log(determinants), np.full(determinants.shape, OK, np.int8), no_errors[:count], {})
        values, statuses, found = batch_split(_evaluate, self._mesh)(self._arguments, thetas)
        if np.any(np.asarray(statuses) == NOT_FINITE):
            values, statuses, found = batch_split(_guarded, self._mesh)(self._arguments, thetas)
        log_det, codes = np.array(values, float), np.array(statuses)
        if (doubtful := codes == SINGULAR).any():
            part = Moments(*(np.asarray(a)[doubtful] for a in found)).at(np.flatnonzero(self._free))
            curvature = part.lowest(-part.H)
            sound = (np.minimum(curvature, part.lowest(part.J)) >= 1) & np.isfinite(log_det[doubtful])
            codes[doubtful] = np.select([curvature < -1, sound], [INCONSISTENT, OK], SINGULAR)
        log_det[codes != OK] = np.inf
        return Block(log_det, codes, no_errors, self.statistics(thetas, found.H, found.J, log_det)).head(count)


def _evaluate(
    chosen: tuple[Criterion, ...], data: Row, prior: Array, free: Array, thetas: Array, guarded: bool = False
) -> tuple[Array, Array, Moments]:
    """log det Σ, a status that is `singular` wherever it might be, and the moments, each with axes [B, E].

    `free` numbers the parameters that are estimated.

    `guarded` replaces each model's impossible states, where m need not be finite. Models then cannot share their rows.
    """

    def one(theta: Array) -> Moments:
        logits = map_rows(partial(minus_energy, chosen[0].model, theta), data).reshape(prior.shape)
        weight = (prior * jax.nn.softmax(logits)).ravel()
        possible = jnp.where(logits.ravel() == -jnp.inf, weight.argmax(), jnp.arange(prior.size))
        rows = jax.tree.map(lambda a: a[possible], data) if guarded else data
        each = [moments(m, theta, Rows(rows, weight, weight), True) for m in chosen]
        return jax.tree.map(lambda *parts: jnp.stack(parts), *each)

    whole = jax.vmap(one)(thetas)
    found = whole if len(free) == thetas.shape[1] else whole.at(free)
    matrices = jnp.stack([-found.H, found.J])
    pivots = _pivots(matrices)
    logs = jnp.log(pivots).sum(axis=-1)
    clear = (pivots > _CLEAR * found.min_curvature(matrices)).all(axis=(0, -1))
    finite = jnp.isfinite(matrices.diagonal(0, -2, -1)).all(axis=(0, -1))
    codes = jnp.select([~finite, found.is_biased(), clear], [NOT_FINITE, INCONSISTENT, OK], SINGULAR)
    return logs[1] - 2 * logs[0], codes.astype(jnp.int8), whole


_guarded = partial(_evaluate, guarded=True)


def _pivots(matrices: Array) -> Array:
    """D in LDLᵀ for a batch of symmetric matrices."""

    def eliminate(rest: Array, k: Array) -> tuple[Array, Array]:
        row = rest[k]
        return rest - row[:, None] * (row / row[k]), row[k]

    batch_last = jnp.moveaxis(matrices, (-2, -1), (0, 1))
    return jnp.moveaxis(lax.scan(eliminate, batch_last, jnp.arange(len(batch_last)))[1], 0, -1)


def _unrolled(chosen: tuple[Criterion, ...], data: Row, prior: Array, _: Array, thetas: Array) -> list[Array]:
    """det Σ by `moments`' formulas, for a tiny model and consistent estimators. It is NaN where `_evaluate` must look.

    Only the batch is long enough to fill a vector register, so it is the last axis and the other loops are written out.
    """
    model = chosen[0].model
    each_row = jax.vmap(partial(jax.value_and_grad(minus_energy, 1), model), (None, 0))
    logits, slopes = jax.vmap(each_row, (0, None), -1)(thetas, data)
    mass = jax.nn.softmax(logits.reshape(*prior.shape, -1), axis=1)
    p = (prior[..., None] * mass).reshape(prior.size, 1, -1)
    margin, unit = jnp.finfo(p.dtype).eps ** 0.35, jnp.asarray(sum(p * slopes**2))

    def determinant(left: Array, right: Array) -> Array:
        """Of the symmetric Σ_states left·rightᵀ."""
        whole: Any = sum(a[:, None] * b for a, b in zip(left, right, strict=True))
        rest, pivots = whole, []
        for i in range(model.size):
            pivots.append(jnp.where(rest[0, 0] > margin * (abs(whole[i, i]) + 1e-3 * unit[i]), rest[0, 0], jnp.nan))
            rest = rest[1:, 1:] - rest[0, 1:, None] * (rest[0, 1:] / rest[0, 0])
        return jnp.stack(pivots).prod(axis=0)

    def one(m: Criterion) -> Array:
        scores = jax.vmap(lambda theta: jax.vmap(score_function(m, theta))(data), out_axes=-1)(thetas)
        meat = determinant(p * scores, scores)
        return 1 / meat if is_likelihood(m.estimator) else meat / determinant(p * scores, slopes) ** 2

    return [one(m) for m in chosen]
