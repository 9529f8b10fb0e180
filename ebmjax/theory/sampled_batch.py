"""One batch of a sweep over models too large to enumerate: tempered draws, and a jackknife over their chains."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..engine.reduction import chunk_budget
from ..engine.rows import Rows
from ..estimators import Estimator
from ..estimators.consistency import inconsistency_notes, is_consistent
from ..estimators.estimator import frozen_for, is_likelihood
from ..estimators.row import Row
from ..estimators.row_function import Criterion
from ..estimators.sampled_likelihood import minus_energy
from ..models import Model
from ..runtime.devices import batch_split
from ..sampling.ladder import count_rungs
from ..sampling.query import Query
from ..sampling.tempering import run_tempered
from .covariance import covariance_of, jackknife, looks_biased
from .moments import Moments, moments
from .population import GROUPS, check_enough_draws
from .sweep_batch import INCONSISTENT, NOT_FINITE, OK, SINGULAR, UNMIXED, Block, Statistics

_THIN = 2
_MOST_MODELS = 16  # in one device's batch


class SampledBatch:
    """The function from up to `width` parameter vectors, and the first one's number, to their `Block`."""

    def __init__(
        self,
        source: Query,
        estimators: Mapping[str, Estimator],
        functions: Mapping[str, Any],
        free: np.ndarray,
        sampling: tuple[int, int, int],
        count: int,
        mesh: Any,
    ) -> None:
        """`sampling` holds the draws for each model, the sweeps of burn-in and the seed."""
        model, example_y = source.model, None if source.y is None else source.y[0]
        draws, sweeps, self._seed = sampling
        check_enough_draws(draws, model.size, "--draws-each")
        self._model, self._free, self._mesh, self._dtype = model, free, mesh, source.theta.dtype
        self._estimators = list(estimators.values())
        # The likelihood needs no criterion, and could not have one.
        criteria = tuple(
            None if is_likelihood(own) else Criterion(model, frozen_for(own, model, example_y))
            for own in self._estimators
        )
        kept = max(-(-draws // (GROUPS * len(source.clamp))), 2)
        self._arguments = jax.device_put((model, criteria, source.y, np.zeros((kept, 0)), sweeps))
        per_model = draws * len(model.sizes) + 4 * GROUPS * len(criteria) * model.size**2
        fitting = (
            1 if model.definition.uses_lapack(example_y) else min(max(chunk_budget() // per_model, 1), _MOST_MODELS)
        )
        devices = 1 if mesh is None else mesh.size
        batches = math.ceil(count / (fitting * devices))
        self.width = math.ceil(count / (batches * devices)) * devices
        self.serial = True
        self.statistics = Statistics(model, list(estimators), functions, free, self._dtype)

    def __call__(self, thetas: np.ndarray, first: int) -> Block:
        count = len(thetas)
        thetas = np.resize(thetas, (self.width, thetas.shape[1])).astype(self._dtype)
        seeds = [np.random.SeedSequence([self._seed, first + k]).generate_state(2) for k in range(self.width)]
        mixed, groups = jax.device_get(batch_split(_sampled, self._mesh)(self._arguments, (thetas, np.array(seeds))))
        block = Block.empty(self.width, len(self._estimators), {}, sampled=True)
        block.log_det[:], block.errors[:] = np.inf, np.nan
        for m, e in np.ndindex(count, len(self._estimators)):
            own = Moments(*(array[m, e].astype(float) for array in groups))
            judged = self._judged(self._estimators[e], own, thetas[m]) if mixed[m] else (UNMIXED, np.inf, np.nan)
            block.codes[m, e], block.log_det[m, e], block.errors[m, e] = judged
        named = self.statistics(thetas, groups.H.sum(axis=2), groups.J.sum(axis=2), block.log_det)
        return block._replace(statistics=named).head(count)

    def _judged(self, estimator: Estimator, groups: Moments, theta: np.ndarray) -> tuple[int, float, float]:
        """The status, log det Σ and its error, from the moments of each group of draws."""

        def evaluate(_: Any, chosen: Any) -> Moments:
            return Moments(*(array[slice(None) if chosen is None else chosen].sum(axis=0) for array in groups))

        found, sizes = evaluate(theta, None), self._model.sizes
        if not np.isfinite([found.H, found.J]).all():
            return NOT_FINITE, np.inf, np.nan
        is_proven = is_consistent(estimator, sizes)
        if not is_proven and (
            inconsistency_notes(estimator, sizes) or looks_biased(evaluate, theta, found, self._free)
        ):
            return INCONSISTENT, np.inf, np.nan
        sigma, log_det, _ = covariance_of(found, self._free)
        if np.isinf(log_det):
            return SINGULAR, np.inf, np.nan
        error = jackknife(evaluate, theta, found, self._free, False, sigma, log_det).log_det
        return (OK, log_det, error) if np.isfinite(error) else (SINGULAR, np.inf, np.nan)


def _sampled(model: Model, criteria: Any, y: Any, kept: Array, sweeps: Array, batch: Any) -> tuple[Array, Moments]:
    """Whether each model's chains mixed, [B], and the moments of each of their groups, [B, E, groups].

    The length of `kept` is the number of draws from each chain. `batch` holds the parameters and the seeds.
    """
    rungs = count_rungs(model.sizes)

    def draw(theta: Array, seed: Array) -> tuple[Array, Array]:
        keys = jax.random.split(jax.random.wrap_key_data(seed, impl="threefry2x32"), 1 if y is None else len(y))
        one_case = partial(
            run_tempered, clamp=None, sweeps=sweeps, thin=_THIN, count=GROUPS, kept=len(kept), rungs=rungs
        )
        tempered = jax.vmap(lambda key, y: one_case(model, theta, key, y))(keys, y)
        return tempered.mixed.all(), tempered.draws.swapaxes(0, 1)

    def each_estimator(theta: Array, x: Array) -> Moments:
        """From the states x [groups, cases, kept, D]."""
        each = [_fisher(model, theta, x, y) if m is None else _of_groups(m, theta, x, y) for m in criteria]
        return jax.tree.map(lambda *parts: jnp.stack(parts), *each)

    mixed, x = jax.vmap(draw)(*batch)
    return mixed, lax.map(lambda one: each_estimator(*one), (batch[0], x))


def _rows(x: Array, y: Any, dtype: Any) -> Rows:
    """One group's draws [cases, kept, D], with the weights that they have among all groups'."""
    cases, kept, sites = x.shape
    weight = jnp.full(cases * kept, 1 / (GROUPS * cases * kept), dtype)
    case = np.repeat(np.arange(cases, dtype=np.int32), kept)
    return Rows(Row(x.reshape(-1, sites), None if y is None else y[case]), weight, weight)


def _of_groups(m: Criterion, theta: Array, x: Array, y: Any) -> Moments:
    return lax.map(lambda own: moments(m, theta, _rows(own, y, theta.dtype)), x)


def _fisher(model: Model, theta: Array, x: Array, y: Any) -> Moments:
    """`ml`'s moments without Z: −H = J = Cov(∇E | y). Each group is centred by the mean of all."""
    slopes = jax.vmap(partial(jax.grad(minus_energy, 1), model, theta))

    def total_slope(x: Array, y: Any) -> Array:
        rows = _rows(x.reshape(1, -1, x.shape[-1]), None if y is None else y[None], theta.dtype)
        return GROUPS * rows.reduce(lambda chunk: chunk.weight @ slopes(chunk.data))

    means = lax.map(lambda case: total_slope(*case), (x.swapaxes(0, 1), y))

    def kernel(chunk: Rows) -> tuple[Array, Array]:
        row, case = chunk.data
        own = slopes(row)
        centred = own - means[case]
        return (chunk.weight[:, None] * centred).T @ centred, chunk.weight @ own**2

    def one_group(x: Array) -> Moments:
        rows, case = _rows(x, y, theta.dtype), jnp.repeat(jnp.arange(len(x)), x.shape[1])
        information, unit = rows._replace(data=(rows.data, case)).reduce(kernel)
        return Moments(jnp.zeros_like(theta), -information, information, unit, -information)

    return lax.map(one_group, x)
