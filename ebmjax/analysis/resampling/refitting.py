"""A fit repeated under other counts for its rows: the work behind bootstraps and permutations."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np

from ...data.table import Table
from ...engine.objective import objective_hessian
from ...engine.status import Status
from ...errors import InputError
from ...estimators.estimator import NAMED
from ...fitting import Fit
from ...fitting.fit_errors import FitErrors
from ...fitting.procedure import Maximise
from ...fitting.recipe import Recipe, kept_recipe, recipe_of
from ...fitting.refit import reweighted_fits
from ...inference.resampling_schemes import merged_weights
from ...inference.sandwich import Sandwich
from ...latent import LatentFit
from ...latent.recipe import latent_recipe
from ...procedures.lasso.penalised import Penalised, point_estimates, takes_batches
from ...procedures.lasso.regressions import batch_size
from ...procedures.nodewise import Nodewise
from ...runtime.precision import precision
from ...runtime.progress import Progress
from ...runtime.threads import in_parallel, one_blas_thread
from ...sampling.query import check_counts
from .rare_answers import RareAnswers

_BATCH_WORK = 2e9
_MOST_STORED = 2**28


class Resampled(NamedTuple):
    """The refits' θ̂ [B, P], the same with the fields of absent answers moved `further` out, and their statuses."""

    thetas: np.ndarray
    further: np.ndarray
    statuses: np.ndarray


def resampling_source(fit: Any, purpose: str, **counts: Any) -> tuple[Any, Table]:
    """The fit, on a table that can be resampled, and that table."""
    table = latent_recipe(fit, purpose).table if isinstance(fit, LatentFit) else recipe_of(fit, purpose).problem.table
    check_counts(**counts)
    if not fit.converged:
        raise InputError(f"This fit ended as {fit.status}, so there is no estimate to resample. See its notes.")
    folded = isinstance(fit, Fit) and fit.settings.get("select") in ("cv", "cv-1se")
    if folded and table.dependence.clusters is None and table.counts.max() > 1:
        table = table.expanded(purpose)  # folds need single observations
        return Fit(**vars(fit) | {"_recipe": recipe_of(fit, purpose).on(table)}), table
    return fit, table


def resampled(fit: Fit | LatentFit, counts: Iterable[np.ndarray], total: int, progress: Progress) -> Resampled:
    """The refits of a bootstrap or a case-dropping, where the lack of a rare answer is no failure."""
    _check_size(total, len(fit.theta))
    if isinstance(fit, LatentFit):
        recipe = latent_recipe(fit, "Refitting")
        thetas, statuses = recipe.refits((merged_weights(recipe.table, own) for own in counts), total, progress)
        return Resampled(thetas, thetas, statuses)
    rare = RareAnswers(fit)
    thetas, statuses = refits(fit, map(rare.mended, counts), total, progress)
    return Resampled(thetas, rare.further(thetas), statuses)


def _check_size(total: int, size: int) -> None:
    if total * size > _MOST_STORED:
        raise InputError(f"{total:,} refits of {size:,} parameters would hold over 2^28 numbers. Use fewer.")


def refits(fit: Fit, counts: Iterable[np.ndarray], total: int, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
    """θ̂ [total, P] for each vector of counts, NaN unless it converged; and the name of each one's status."""
    recipe = kept_recipe(fit)
    _check_size(total, fit.model.size)
    thetas, codes, done = np.zeros((total, fit.model.size)), np.zeros(total, int), 0
    with precision(recipe.problem.dtype), one_blas_thread():
        direct = isinstance(recipe.method, Maximise | Nodewise) and not recipe.options.stochastic
        quick = direct and fit.converged and _sandwich(fit).fitted.is_affordable
        for theta, code in (_batched if quick else _repeated)(fit, iter(counts)):
            thetas[done : done + len(code)], codes[done : done + len(code)] = theta, code
            done += len(code)
            progress.update(f"refitted {done:,} of {total:,}", done / total)
    thetas[codes != Status.CONVERGED] = np.nan
    return thetas, np.array([status.name.lower() for status in Status])[codes]


def precisions(
    fit: Fit, counts: Iterable[np.ndarray], thetas: np.ndarray, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """For each refit, the variance of each estimate up to a factor, and the share of it that a ridge retains.

    The variance is the sandwich's with the data's curvature as J, which rare answers do not make erratic. A procedure
    is taken to be as precise as pseudolikelihood. A refit that failed gets NaN.
    """
    recipe = kept_recipe(fit)
    problem, method = recipe.problem, recipe.method
    free, curvature = problem.free, 2 * problem.ridge[problem.free]

    def run(refit: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        own_counts, theta = refit
        found = np.ones((2, len(theta)))
        if np.isnan(theta).any():
            return found * np.nan
        rows = objective.rows.reweighted(objective.rows.laid_out(merged_weights(problem.table, own_counts)))
        hessian = np.asarray(objective_hessian(replace(objective, rows=rows), problem.cast(theta)), float)
        min_curvature = problem.scale.min_curvature(hessian.diagonal(), problem.dtype)
        inverse = np.linalg.inv((hessian + np.diag(min_curvature))[np.ix_(free, free)])
        found[:, free] = inverse.diagonal() - inverse**2 @ curvature, 1 - inverse.diagonal() * curvature
        return found.clip(1e-30)

    results = []
    with precision(problem.dtype), one_blas_thread():
        objective = problem.objective(method.estimator if isinstance(method, Maximise) else NAMED["pl"])
        for found in in_parallel(run, zip(counts, thetas, strict=True), serial=_serial(recipe)):
            results.append(found)
            progress.update(f"errors of refit {len(results):,} of {len(thetas):,}", len(results) / len(thetas))
    variances, retained = np.stack(results, axis=1)
    return variances, retained


def failures(statuses: np.ndarray) -> str:
    """`31 unbounded, 2 singular`."""
    tally = Counter(status for status in statuses.ravel().tolist() if status != "converged")
    return ", ".join(f"{count:,} {status}" for status, count in tally.most_common())


def remedy_for_failures(fit: Fit | LatentFit) -> str:
    if isinstance(fit, LatentFit):
        return "Fewer classes, states or covariates would fail less often."
    return "A penalty (--l2 1, or l2=1) keeps more."


def _sandwich(fit: Fit) -> Sandwich:
    assert isinstance(fit.errors, FitErrors)
    return fit.errors.sandwich


def _serial(recipe: Recipe) -> bool:
    y = recipe.problem.rows.sample.data.y
    return recipe.problem.model.definition.uses_lapack(None if y is None else y[0])


def _batched(fit: Fit, counts: Iterator[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """On the device, from the whole table's optimum and Hessian."""
    errors = _sandwich(fit).fitted
    problem, objective = errors.problem, errors.objective
    objective = replace(objective, rows=objective.rows.trimmed())
    inverse = np.zeros((problem.model.size,) * 2, problem.dtype)
    inverse[np.ix_(problem.free, problem.free)] = errors.factor.inverse
    fixed = jax.device_put((problem.cast(errors.theta), inverse, problem.scale))
    size = int(np.clip(_BATCH_WORK / (10 * problem.work(errors.objective)[1]), 1, 32))

    def batches() -> Iterator[np.ndarray]:
        while batch := [merged_weights(problem.table, own) for own in islice(counts, size)]:
            yield np.array(batch)

    def run(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        padded = objective.rows.laid_out(weights[np.arange(size) % len(weights)])
        theta, code = (a[: len(weights)] for a in jax.device_get(reweighted_fits(objective, padded, *fixed)))
        theta = _sandwich(fit).mapped(theta.T).T
        return np.where(fit.fixed, fit.theta, theta), code

    return in_parallel(run, batches(), serial=_serial(kept_recipe(fit)))


def _repeated(fit: Fit, counts: Iterator[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The whole procedure on each table, its selection included."""
    recipe = kept_recipe(fit)
    problem, table = recipe.problem.in_memory("Refitting"), recipe.problem.table
    if fit.converged and not isinstance(recipe.method, Penalised):
        problem = problem.starting_at(np.array(fit.theta))
    if table.dependence.clusters is None and table.dependence.lags is None and (table.counts == 1).all():
        # A row's copies then stay in one fold. In several, they would make cross-validation overfit.
        table = replace(table, dependence=replace(table.dependence, clusters=np.arange(len(table.x))))

    method = recipe.method
    numbered = enumerate(map(table.recounted, counts))

    def alone(numbered_table: tuple[int, Table]) -> tuple[np.ndarray, np.ndarray]:
        number, own = numbered_table
        options = replace(recipe.options, seed=(recipe.options.seed + number + 1) % 2**31)
        try:
            theta, status = method.point(replace(problem, table=own), options)
        except InputError:  # such as a criterion that is not finite on these rows
            theta, status = fit.theta, Status.STALLED
        return theta[None], np.array([status])

    if not (isinstance(method, Penalised) and takes_batches(method, problem)):
        return in_parallel(alone, numbered, serial=_serial(recipe))

    # The fit's devices share out the tables of each batch. On one device, each batch gets a thread.
    mesh = recipe.problem.mesh
    if mesh is not None and mesh.is_multi_process:
        mesh = None

    def together(batch: list[tuple[int, Table]]) -> tuple[np.ndarray, np.ndarray]:
        try:
            points = point_estimates(method, problem, [own for _, own in batch], recipe.options, mesh)
        except InputError:  # one table must not spoil the others
            thetas, statuses = zip(*map(alone, batch), strict=True)
            return np.concatenate(thetas), np.concatenate(statuses)
        return np.array([theta for theta, _ in points]), np.array([status for _, status in points])

    size = batch_size(problem, mesh)
    return in_parallel(together, iter(lambda: list(islice(numbered, size)), []), serial=mesh is not None)
