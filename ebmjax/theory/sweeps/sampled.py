"""One batch of a sweep over models that are too large to enumerate.

The device draws from tempered chains and sums each chain's moments. The host then finds Σ and its Monte Carlo error by
the functions that `asymptotics` uses, with each chain as a group. On a narrow graph, independent draws take the place
of the chains, and the likelihood's moments are exact.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...engine.reduction import chunk_budget, sum_of_terms
from ...engine.rows import Rows
from ...estimators import Estimator
from ...estimators.estimator import frozen_for, is_likelihood
from ...estimators.row import Row
from ...estimators.row_function import Criterion
from ...models import Model
from ...runtime.devices import batch_split
from ...sampling.exact import EliminatedSums, PlannedGraph
from ...sampling.kernels import Kernel
from ...sampling.ladder import count_rungs
from ...sampling.query import Query
from ...sampling.tempering import run_tempered
from ..covariance.information import is_affordable, likelihood_moments
from ..covariance.moments import Moments, energy_gradients, moments
from ..covariance.monte_carlo import ALL_GROUPS, is_inconsistent_on_draws, jackknife
from ..covariance.sigma import SigmaStatus, covariance_of
from ..populations.distributions import GROUPS
from ..populations.draws import check_enough_draws
from .blocks import Block, Statistics

_THIN = 2  # the sweeps between one chain's draws
_MAX_MODELS_PER_DEVICE = 16


class _Summary(NamedTuple):
    """One estimator's status in one model, with log det Σ and its Monte Carlo error if the status is OK."""

    status: SigmaStatus
    log_det: float = np.inf
    error: float = np.nan


class SampledBatch:
    """The `Batch` of a sampled sweep over `count` models. `draws`, `sweeps` and `seed` are as for `sweep`.

    The `sampler` gives independent draws. If it is None, they come from tempered chains.
    """

    def __init__(
        self,
        source: Query,
        estimators: Iterable[Estimator],
        statistics: Statistics,
        free: np.ndarray,
        count: int,
        mesh: Any,
        *,
        sampler: EliminatedSums | None,
        draws: int,
        sweeps: int,
        seed: int,
    ) -> None:
        model = source.model
        check_enough_draws(draws, model.size)
        self._sizes = model.sizes
        self._estimators = list(estimators)
        self._statistics = statistics
        self._free = free
        self._mesh = mesh
        self._seed = seed
        # The likelihood's criterion would need Z, and its moments can be found without it.
        criteria = tuple(
            None if is_likelihood(estimator) else Criterion(model, frozen_for(estimator, model, source.y_at(0)))
            for estimator in self._estimators
        )
        kept = max(-(-draws // (GROUPS * len(source.clamp))), 2)
        graph = None if sampler is None else sampler.graph
        information_graph = graph if sampler is not None and is_affordable(sampler) else None
        kernel = source.kernel if sampler is None else None
        self._arguments = jax.device_put(
            (model, kernel, graph, information_graph, criteria, source.y, np.zeros((kept, 0)), sweeps)
        )

        numbers_per_model = draws * len(model.sizes) + 4 * GROUPS * len(criteria) * model.size**2
        per_device = min(max(chunk_budget() // numbers_per_model, 1), _MAX_MODELS_PER_DEVICE)
        if model.definition.uses_lapack(source.y_at(0)):
            per_device = 1
        devices = 1 if mesh is None else mesh.size
        batches = math.ceil(count / (per_device * devices))
        self.width = math.ceil(count / (batches * devices)) * devices  # equal batches need the least padding
        self.serial = True

    def __call__(self, thetas: np.ndarray, numbers: np.ndarray) -> Block:
        seeds = np.array(
            [np.random.SeedSequence([self._seed, number]).generate_state(2) for number in numbers.tolist()]
        )
        mixed, groups = jax.device_get(batch_split(_sampled_moments, self._mesh)(self._arguments, (thetas, seeds)))
        block = Block.empty(len(thetas), len(self._estimators), {}, sampled=True)
        distinct_models = len(np.unique(numbers))  # any others are padding
        for place in np.ndindex(distinct_models, len(self._estimators)):
            model_index, estimator_index = place
            summary = _Summary(SigmaStatus.UNMIXED)
            if mixed[model_index]:
                per_group = Moments(*(array[place].astype(float) for array in groups))
                summary = self._summary(self._estimators[estimator_index], per_group, thetas[model_index])
            block.codes[place], block.log_det[place], block.errors[place] = summary
        statistics = self._statistics(thetas, groups.H.sum(axis=2), groups.J.sum(axis=2), block.log_det)
        return block._replace(statistics=statistics)

    def _summary(self, estimator: Estimator, per_group: Moments, theta: np.ndarray) -> _Summary:
        """The summary of one estimator in one model, from moments that have a leading axis for the groups."""

        def evaluate(_: np.ndarray, numbers: Sequence[int]) -> Moments:
            return Moments(*(array[list(numbers)].sum(axis=0) for array in per_group))

        whole = evaluate(theta, ALL_GROUPS)
        if not whole.is_finite():
            return _Summary(SigmaStatus.NOT_FINITE)
        if is_inconsistent_on_draws(estimator, self._sizes, evaluate, theta, self._free, whole):
            return _Summary(SigmaStatus.INCONSISTENT)
        covariance = covariance_of(whole.restricted(self._free))
        if covariance.status != SigmaStatus.OK:
            return _Summary(SigmaStatus.SINGULAR)
        error = jackknife(evaluate, theta, self._free, whole, covariance, theta_is_estimated=False).log_det
        if not np.isfinite(error):
            return _Summary(SigmaStatus.SINGULAR)
        return _Summary(SigmaStatus.OK, covariance.log_det, error)


def _sampled_moments(
    model: Model,
    kernel: Kernel | None,
    graph: PlannedGraph | None,
    information_graph: PlannedGraph | None,
    criteria: Any,
    y: Any,
    kept: Array,
    sweeps: Array,
    batch: tuple[Array, Array],
) -> tuple[Array, Moments]:
    """Whether each model's chains mixed, [B], and the moments of each group of its draws, [B, E, groups, …].

    `kept` is an empty array whose length is the number of draws from each chain, so that this number is static. `batch`
    holds the models' parameters and seeds. `graph` gives independent draws, and `information_graph` the likelihood's
    exact moments, unless they are None.
    """
    rungs = count_rungs(model.sizes)
    temper = partial(run_tempered, clamp=None, sweeps=sweeps, thin=_THIN, count=GROUPS, kept=len(kept), rungs=rungs)

    def keys_for_y(seed: Array) -> Array:
        return jax.random.split(jax.random.wrap_key_data(seed, impl="threefry2x32"), 1 if y is None else len(y))

    def draw_by_tempering(theta: Array, seed: Array) -> tuple[Array, Array]:
        tempered = jax.vmap(partial(temper, model, kernel, theta))(keys_for_y(seed), y)
        return tempered.mixed.all(), tempered.draws.swapaxes(0, 1)

    def draw_independently(theta_and_seed: tuple[Array, Array]) -> tuple[Array, Array]:
        theta, seed = theta_and_seed
        assert graph is not None
        x = lax.map(partial(_independent_groups, graph, theta, len(kept)), (keys_for_y(seed), y))
        return x.min() >= 0, x.swapaxes(0, 1)

    def of_likelihood(theta: Array, x: Array) -> Moments:
        if information_graph is None:
            return _likelihood_moments(model, theta, x, y)
        return _exact_likelihood_moments(information_graph, theta, y)

    def of_one_model(theta_and_draws: tuple[Array, Array]) -> Moments:
        theta, x = theta_and_draws
        each = [of_likelihood(theta, x) if m is None else _group_moments(m, theta, x, y) for m in criteria]
        return jax.tree.map(lambda *arrays: jnp.stack(arrays), *each)

    thetas, seeds = batch
    mixed, x = jax.vmap(draw_by_tempering)(thetas, seeds) if graph is None else lax.map(draw_independently, batch)
    return mixed, lax.map(of_one_model, (thetas, x))


def _independent_groups(graph: PlannedGraph, theta: Array, kept: int, key_and_y: tuple[Array, Any]) -> Array:
    """Independent draws for one row of y, [groups, kept, D]."""
    key, y = key_and_y
    return graph.plan.draws(graph.tables(theta, y), key, GROUPS * kept).astype(jnp.int16).reshape(GROUPS, kept, -1)


def _exact_likelihood_moments(graph: PlannedGraph, theta: Array, y: Any) -> Moments:
    """The likelihood's exact moments, in equal shares for the groups."""
    y_count = 1 if y is None else len(y)
    total = sum_of_terms(lambda row: likelihood_moments(graph, theta, None if y is None else y[row]), y_count)
    return jax.tree.map(lambda array: jnp.repeat(array[None] / (GROUPS * y_count), GROUPS, axis=0), total)


def _group_rows(x: Array, y: Any, dtype: Any) -> Rows:
    """One group's draws [rows of y, kept, D], with the weights that they have among the draws of all groups."""
    y_count, kept, sites = x.shape
    weight = jnp.full(y_count * kept, 1 / (GROUPS * y_count * kept), dtype)
    y_row = np.repeat(np.arange(y_count, dtype=np.int32), kept)
    return Rows(Row(x.reshape(-1, sites), None if y is None else y[y_row]), weight, weight)


def _group_moments(m: Criterion, theta: Array, x: Array, y: Any) -> Moments:
    """Each group's moments, from the draws x [groups, rows of y, kept, D]."""
    return lax.map(lambda group: moments(m, theta, _group_rows(group, y, theta.dtype)), x)


def _likelihood_moments(model: Model, theta: Array, x: Array, y: Any) -> Moments:
    """Each group's moments of the likelihood, without Z: −H = J = Cov(∇E | y).

    A group is a single chain, whose draws are correlated, so ∇E is centred by its mean over all groups.
    """

    def mean_gradient(draws_and_y: tuple[Array, Any]) -> Array:
        draws, one_y = draws_and_y
        rows = _group_rows(draws.reshape(1, -1, draws.shape[-1]), None if y is None else one_y[None], theta.dtype)
        return GROUPS * rows.reduce(lambda chunk: chunk.weight @ energy_gradients(model, theta, chunk.data))

    means = lax.map(mean_gradient, (x.swapaxes(0, 1), y))

    def kernel(chunk: Rows) -> tuple[Array, Array]:
        row, y_row = chunk.data
        gradients = energy_gradients(model, theta, row)
        centred = gradients - means[y_row]
        return (chunk.weight[:, None] * centred).T @ centred, chunk.weight @ gradients**2

    def of_one_group(group: Array) -> Moments:
        rows = _group_rows(group, y, theta.dtype)
        y_row = jnp.repeat(jnp.arange(len(group)), group.shape[1])
        return Moments.of_likelihood(*rows._replace(data=(rows.data, y_row)).reduce(kernel))

    return lax.map(of_one_group, x)
