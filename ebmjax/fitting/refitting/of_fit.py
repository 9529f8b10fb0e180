"""The two refitters of a `Fit`: one that reweights its rows on the device, and one that runs its procedure again."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ...data.table import Table
from ...engine.objective import Objective
from ...engine.status import Status
from ...errors import InputError
from ...inference.sandwich import Sandwich
from ...keywords import Keyword
from ...models.offsets import finite
from ...notes import Remedy
from ...runtime.precision import precision
from ..result.fit import Fit, follows_a_lasso
from ..result.fit_errors import FitErrors
from .on_device import reweighted_fits
from .refitter import Refitter

if TYPE_CHECKING:
    from ..recipe import Recipe

# A batch on the device is sized to take about this many nanoseconds on a CPU, if a refit costs ten Hessians.
_BATCH_WORK = 2e9
_HESSIANS_PER_REFIT = 10
_WIDEST_BATCH = 32


def choose_refitter(fit: Fit, recipe: "Recipe") -> Refitter:
    """The quickest refitter that repeats the whole of the `recipe`, starting from this fit's estimate."""
    if recipe.procedure.traits.is_one_minimum and not recipe.options.stochastic and fit.converged:
        with precision(recipe.problem.dtype):
            if _sandwich(fit).fitted.is_affordable:
                return _Reweighting(fit, recipe)
    return _Rerunning(fit, recipe)


def needs_serial_batches(recipe: "Recipe") -> bool:
    """True if the model's energy calls LAPACK, so that two batches of it must not run at once."""
    y = recipe.problem.rows.sample.data.y
    return recipe.problem.model.definition.uses_lapack(None if y is None else y[0])


def _sandwich(fit: Fit) -> Sandwich:
    assert isinstance(fit.errors, FitErrors)
    return fit.errors.sandwich


class _FitRefitter(Refitter):
    """The base of `_Reweighting` and `_Rerunning`, with what they read from the fit."""

    remedy = Remedy("With a penalty, such as {}, fewer would fail.", Keyword("l2", 1))

    def __init__(self, fit: Fit, recipe: "Recipe") -> None:
        self._fit = fit
        self.table = recipe.problem.table
        self.size = fit.model.size
        self.dtype = recipe.problem.dtype
        self.description = "each with its own selection" if follows_a_lasso(fit) else ""

    def penalty_noise(self, rng: np.random.Generator, count: int) -> Any:
        if follows_a_lasso(self._fit) or not isinstance(self._fit.errors, FitErrors):
            return 0.0
        return self._fit.errors.sandwich.penalty_noise(rng, count)


class _Reweighting(_FitRefitter):
    """Minimises the fit's objective under each resample's weights, on the device, from the fit's θ̂ and H⁻¹."""

    pad = True

    def __init__(self, fit: Fit, recipe: "Recipe") -> None:
        super().__init__(fit, recipe)
        self._fitted = _sandwich(fit).fitted  # after `nodewise`, its parameters are the sites' own copies
        self.table = self._fitted.problem.table  # whose distinct rows the objective holds
        hessian_work = self._fitted.problem.work(self._fitted.objective)[1]
        self.width = int(np.clip(_BATCH_WORK / (_HESSIANS_PER_REFIT * hessian_work), 1, _WIDEST_BATCH))
        self.serial = needs_serial_batches(recipe)

    @cached_property
    def _objective(self) -> Objective:
        objective = self._fitted.objective
        return replace(objective, rows=objective.rows.trimmed())

    @cached_property
    def _start(self) -> Any:
        """θ̂, H⁻¹ and the parameters' scale, on the device."""
        problem = self._fitted.problem
        inverse = np.zeros((problem.model.size, problem.model.size), problem.dtype)
        inverse[np.ix_(problem.free, problem.free)] = self._fitted.factor.inverse
        return jax.device_put((problem.cast(self._fitted.theta), inverse, problem.scale))

    def fit_batch(self, batch: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        weights = self._objective.rows.laid_out(np.array(batch))
        thetas, statuses = jax.device_get(reweighted_fits(self._objective, weights, *self._start))
        thetas = _sandwich(self._fit).mapped(thetas.T).T
        return np.where(self._fit.fixed, self._fit.theta, thetas), statuses


class _Rerunning(_FitRefitter):
    """Runs the whole procedure on each resample's table, with any selection that it makes."""

    def __init__(self, fit: Fit, recipe: "Recipe") -> None:
        super().__init__(fit, recipe)
        self._procedure = recipe.procedure
        self._options = recipe.options
        self._problem = recipe.problem.in_memory("Refitting")
        if fit.converged and not self._procedure.traits.selects:
            self._problem = self._problem.starting_at(finite(fit.theta))
        self._source = _with_rows_as_clusters(self.table)

        # The fit's devices share out the tables of each batch. On one device, each batch gets a thread.
        mesh = recipe.problem.mesh
        self._mesh = None if mesh is None or mesh.is_multi_process else mesh
        with precision(self.dtype):
            batch_size = self._procedure.batch_size(self._problem, self._mesh)
            self._takes_batches = batch_size is not None
            self.width = batch_size or 1
            if self._takes_batches:
                self.serial = self._mesh is not None
            else:
                self.serial = needs_serial_batches(recipe)

    def prepare(self, number: int, counts: np.ndarray) -> tuple[int, Table]:
        return number, self._source.recounted(counts)

    def fit_batch(self, batch: list[tuple[int, Table]]) -> tuple[Any, Any]:
        points = self._fit_together(batch) or [self._fit_alone(number, table) for number, table in batch]
        thetas, statuses = zip(*points, strict=True)
        return self._problem.with_infinities(np.array(thetas)), statuses

    def _fit_together(self, batch: list[tuple[int, Table]]) -> list[tuple[np.ndarray, Status]] | None:
        """Each table's estimate and status, or None if the tables must be fitted one at a time."""
        if not self._takes_batches:
            return None
        try:
            return self._procedure.point_estimates(
                self._problem, [table for _, table in batch], self._options, self._mesh
            )
        except InputError:  # one table must not spoil the others
            return None

    def _fit_alone(self, number: int, table: Table) -> tuple[np.ndarray, Status]:
        options = replace(self._options, seed=(self._options.seed + number + 1) % 2**31)
        try:
            return self._procedure.point_estimates(self._problem, [table], options)[0]
        except InputError:  # such as a criterion that is not finite on these rows
            return self._fit.theta, Status.STALLED


def _with_rows_as_clusters(table: Table) -> Table:
    """The table with each row as a cluster, if its rows are single independent observations.

    The copies of a resampled row then stay in one fold. If split, they would make cross-validation overfit.
    """
    design = table.dependence
    if design.clusters is not None or design.lags is not None or not (table.counts == 1).all():
        return table
    return replace(table, dependence=replace(design, clusters=np.arange(len(table.x))))
