"""One batch of an exact sweep: the three steps of `population_covariance`, under `vmap`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...engine.objective import gradient_cost
from ...engine.reduction import chunk_budget
from ...engine.rows import Rows
from ...estimators import Estimator
from ...estimators.consistency import is_consistent
from ...estimators.estimator import frozen_for
from ...estimators.row import Row
from ...estimators.row_function import Criterion
from ...limits import limits
from ...runtime.devices import batch_split
from ...sampling.query import Query
from ..covariance.moments import moments
from ..covariance.sigma import SigmaStatus, covariance_of
from ..populations.building import check_enumerable, distinct_contexts, state_rows
from ..populations.states import model_distribution
from .blocks import Block, Statistics

_MIN_WIDTH = 64  # sweeps of up to this many models share one compiled program
# A model with at most this many states times parameters is tiny. The fixed cost of a call would be a fifth of a sweep
# over such models, unless a batch holds this many.
_TINY_MODEL = 100
_TINY_WIDTH = 4096


class ExactResults(NamedTuple):
    """log det Σ and its `SigmaStatus` for B models and E estimators, [B, E]; and H and J, [B, E, P, P] or None."""

    log_det: Array
    status: Array
    H: Array | None = None
    J: Array | None = None


@dataclass(frozen=True)
class ExactProgram:
    """The pure function of a batch of an exact sweep. Instances with equal options share one compiled program.

    Σ itself is not returned, so the program makes no batched LAPACK call, and several threads may run it at once.

    Attributes:
        keep_matrices: whether to return H and J.
        replace_impossible: as for `model_distribution`. The models then cannot share their rows, which is slower.
    """

    keep_matrices: bool
    replace_impossible: bool = False

    def __call__(
        self, criteria: tuple[Criterion, ...], states: Row, shares: Array, free_places: Array, thetas: Array
    ) -> ExactResults:
        """Each criterion's results at each of the true parameter vectors `thetas`, [B, P].

        `states` and `shares` are as for `model_distribution`. `free_places` indexes the parameters that are estimated.
        """
        model = criteria[0].model
        are_all_proven = all(is_consistent(m.estimator, model.sizes) for m in criteria)
        covariance_of_each = jax.vmap(partial(covariance_of, test_consistency=not are_all_proven))

        def of_one_model(theta: Array) -> ExactResults:
            rows = model_distribution(model, theta, states, shares, replace_impossible=self.replace_impossible)
            each = [moments(m, theta, rows, is_model_distribution=True) for m in criteria]
            stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *each)
            covariances = covariance_of_each(stacked.at(free_places))
            results = ExactResults(covariances.log_det, covariances.status)
            return results._replace(H=stacked.H, J=stacked.J) if self.keep_matrices else results

        return jax.vmap(of_one_model)(thetas)


class ExactBatch:
    """The `Batch` of an exact sweep over `count` models, which are shared among the devices of the `mesh`."""

    def __init__(
        self,
        source: Query,
        estimators: Iterable[Estimator],
        statistics: Statistics,
        free: np.ndarray,
        count: int,
        mesh: Any,
    ) -> None:
        check_enumerable(source)
        model = source.model
        contexts, shares = distinct_contexts(source)
        states = state_rows(model, contexts)
        criteria = tuple(Criterion(model, frozen_for(each, model, source.y_at(0)), contexts) for each in estimators)
        self._arguments = jax.device_put((criteria, states, shares.astype(source.theta.dtype), np.flatnonzero(free)))
        self._statistics = statistics
        self._mesh = mesh

        energy_uses_lapack = model.definition.uses_lapack(source.y_at(0))
        per_device = 1 if energy_uses_lapack else _models_per_device(criteria, source.theta, states, count)
        self.width = per_device * (1 if mesh is None else mesh.size)
        self.serial = energy_uses_lapack or mesh is not None

    def __call__(self, thetas: np.ndarray, numbers: np.ndarray) -> Block:
        program = ExactProgram(keep_matrices=bool(self._statistics.shapes))
        results = batch_split(program, self._mesh)(self._arguments, thetas)
        if np.any(np.asarray(results.status) == SigmaStatus.NOT_FINITE):
            results = batch_split(replace(program, replace_impossible=True), self._mesh)(self._arguments, thetas)
        log_det = np.asarray(results.log_det, float)
        statistics = self._statistics(thetas, results.H, results.J, log_det)
        return Block(log_det, np.asarray(results.status), np.zeros((len(thetas), 0)), statistics)


def _models_per_device(criteria: tuple[Criterion, ...], theta: np.ndarray, states: Row, count: int) -> int:
    """A power of two of models that the sweep can use. Unless they are tiny, they take at most four chunks' memory."""
    size = len(theta)
    weight = np.ones(len(states.x), theta.dtype)
    numbers_per_model = 0.0
    for m in criteria:
        # A consistent estimator needs only first derivatives. Another needs up to 32 columns of H at a time.
        passes = 2 if is_consistent(m.estimator, m.model.sizes) else min(size, 32)
        per_row = passes * gradient_cost(m, theta, Rows(states, weight, weight)).memory + 4 * size
        numbers_per_model += len(weight) * per_row + 16 * size**2
    affordable = 1 << max(int(math.log2(chunk_budget() / numbers_per_model)) + 2, 0)
    if len(weight) * size <= _TINY_MODEL:
        affordable = max(affordable, _TINY_WIDTH)
    needed = 1 << (max(count, _MIN_WIDTH) - 1).bit_length()
    return min(affordable, needed, limits().sweep_batch_models)
