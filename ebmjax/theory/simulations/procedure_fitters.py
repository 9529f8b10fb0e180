"""How `simulate` fits a batch of tables by a procedure: `nodewise`, a lasso or `sml`.

For most built-in models, the first two fit whole batches. Any table that this leaves without an estimate and its errors
then goes to `fit`, which knows how to treat separated tables and empty levels.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter

import jax
import numpy as np

from ...api.preparing import build_recipe
from ...api.resolve_model import model_and_table
from ...data.images import FEW_ROWS
from ...data.spec import TableSpec
from ...data.table import Table
from ...engine.rows import Rows
from ...engine.status import Status
from ...errors import collected_warnings
from ...estimators.estimator import NAMED
from ...estimators.row_function import Criterion
from ...fitting.options import Options
from ...fitting.parameters import start_and_free
from ...fitting.problem import build_problem
from ...fitting.procedure import Procedure
from ...models.offsets import finite
from ...models.untied import Untied
from ...procedures.lasso.debiased import SETTLED_ERRORS
from ...procedures.lasso.penalised import Penalised
from ...procedures.nodewise import Nodewise, averaging_matrix, regression_pairs
from ..populations.distributions import Population
from .fitters import BatchNewton, FitSettings, Fitter, TableFits, fit_each

_MOST_UNKNOWNS = 1000  # with more, `fit` is quicker, since it forms the Hessian only once


def procedure_fitter(source: Population, procedure: Procedure, settings: FitSettings) -> Fitter:
    """The fitter that gives each table the estimates and the intervals that `fit` would."""
    model = source.model
    definition = model.definition
    init = _init(source, settings)
    fit_together: Callable[[Rows, int], TableFits] | None = None
    unknowns = model.size
    if definition.is_sitewise and definition.known_to_be_linear and model.size <= _MOST_UNKNOWNS:
        if isinstance(procedure, Penalised) and not procedure.traits.refits_by_another:
            fit_together = _lasso_fits(source, procedure, settings)
        elif isinstance(procedure, Nodewise) and definition.regressions is not None:
            untied = Untied(model, *regression_pairs(model), _start(source, settings))
            if untied.size <= _MOST_UNKNOWNS:
                fit_together = _nodewise_fits(source, untied, settings)
                unknowns = untied.size

    def fit_batch(tables: Rows, n: int) -> TableFits:
        if fit_together is None or n <= FEW_ROWS:
            return fit_each(model, tables, procedure, init, settings)
        fits = TableFits(*map(np.array, fit_together(tables, n)))
        if (left := np.flatnonzero(fits.status != Status.CONVERGED)).size:
            alone = fit_each(model, jax.tree.map(itemgetter(left), jax.device_get(tables)), procedure, init, settings)
            for whole, part in zip(fits, alone, strict=True):
                whole[left] = part
        return fits

    return Fitter(source.theta, np.full((model.size, model.size), np.nan), (), fit_batch, unknowns)


def _init(source: Population, settings: FitSettings) -> np.ndarray | None:
    """The `init` of `fit`, which holds a parameter that `fixed` only names at its true value."""
    return None if settings.fixed is None else source.theta


def _start(source: Population, settings: FitSettings) -> np.ndarray:
    """The true parameters, but for those that `fixed` holds at other values."""
    return finite(start_and_free(source.model, source.theta, settings.fixed)[0]).astype(source.dtype)


def _nodewise_fits(source: Population, untied: Untied, settings: FitSettings) -> Callable[[Rows, int], TableFits]:
    """The function that fits the sites' copies of the parameters to a batch of tables, and averages them."""
    from scipy.sparse import block_diag, csr_array

    copied = untied.source
    start = untied.theta[copied]
    ridge = (settings.ridge / np.bincount(copied))[copied]
    newton = BatchNewton.near(
        start, source, Criterion(untied, NAMED["pl"]), ridge, settings.free[copied], settings.mesh
    )
    averaging = averaging_matrix(copied)

    def fit_batch(tables: Rows, n: int) -> TableFits:
        fits = newton.fit(tables, start, combinations=averaging.toarray().astype(source.dtype))
        theta = np.where(settings.free, fits.theta @ averaging.T, untied.theta)
        in_each_table = csr_array(block_diag([averaging] * len(theta)))
        reference = fits.reference(n).of_combinations(in_each_table, fits.variances.ravel())
        return TableFits.of(theta, fits.combined_variances, fits.status, reference, settings.level)

    return fit_batch


def _lasso_fits(source: Population, lasso: Penalised, settings: FitSettings) -> Callable[[Rows, int], TableFits]:
    """The function that solves the lasso on a batch of tables, and debiases it as `NewtonDebiasing` does."""
    start = _start(source, settings)
    criterion = source.criterion(lasso.traits.estimator or NAMED["pl"])
    newton = BatchNewton.near(start, source, criterion, settings.ridge, settings.free, settings.mesh)

    def fit_batch(tables: Rows, n: int) -> TableFits:
        thetas, statuses = _lasso_estimates(source, lasso, jax.device_get(tables), n, settings)
        is_solved = statuses == Status.CONVERGED
        thetas = np.where(is_solved[:, None] & settings.free, thetas, start)
        fits = newton.fit(tables, thetas, one_step=True)
        is_settled = np.all(abs(fits.next_step) <= SETTLED_ERRORS * np.sqrt(fits.variances.clip(0)), axis=1)
        if not is_settled.all():
            fits = jax.tree.map(np.array, fits)
            for whole, at_maximum in zip(*map(jax.tree.leaves, (fits, newton.fit(tables, thetas))), strict=True):
                whole[~is_settled] = at_maximum[~is_settled]
        statuses = np.where(is_solved, fits.status, statuses)
        debiased = TableFits.of(fits.theta, fits.variances, statuses, fits.reference(n), settings.level)
        return debiased._replace(theta=thetas)

    return fit_batch


def _lasso_estimates(
    source: Population, lasso: Penalised, tables: Rows, n: int, settings: FitSettings
) -> tuple[np.ndarray, np.ndarray]:
    """The lasso's estimate [B, P] and its `Status` [B] for each of a batch of tables of n rows."""
    count, capacity = tables.weight.shape
    rows = jax.tree.map(lambda array: array.reshape(count * capacity, *array.shape[2:]), tables.data)
    spec = TableSpec(y=rows.y)
    options = Options(seed=settings.seed)
    with collected_warnings():
        model, pooled = model_and_table(source.model, None, rows.x, spec)
        init = _init(source, settings)
        problem = build_problem(
            model, pooled, dtype=source.dtype, init=init, fixed=settings.fixed, l2=settings.l2, seed=settings.seed
        )
        if (problem.free != settings.free).any():  # Some level is in no table, and `fit` holds its field.
            return np.zeros((count, model.size)), np.full(count, Status.UNBOUNDED)
        recipe = build_recipe(problem, lasso, options, spec)

        def table(number: int) -> Table:
            places = number * capacity + np.repeat(np.arange(capacity), tables.weight[number].astype(int))
            return replace(pooled.take(places, np.ones(n)), length=n, kept=None)

        problem = replace(recipe.problem, table=table(0))
        mesh = None if settings.mesh is None or settings.mesh.is_multi_process else settings.mesh
        groups = math.ceil(count / (recipe.procedure.batch_size(problem, mesh) or 1))
        points = []
        for numbers in np.array_split(np.arange(count), groups):
            points += recipe.procedure.point_estimates(problem, list(map(table, numbers)), options, mesh)
    thetas, statuses = zip(*points, strict=True)
    return np.array(thetas), np.array(statuses)
