"""`simulate`: finite-sample sweeps, which draw and fit many tables of each size."""

import math
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ..api import fit
from ..engine.objective import Objective
from ..engine.reduction import chunk_budget
from ..engine.rows import Rows
from ..engine.scale import Scale
from ..engine.status import Status
from ..errors import InputError, collected_warnings, plural
from ..estimators import Estimator
from ..estimators.estimator import as_estimator
from ..fitting.parameters import penalty, start_and_free
from ..fitting.preconditioning import preconditioner_for
from ..fitting.refit import refit
from ..inference.few_rows import FEW_ROWS
from ..models.energy import uses_lapack
from ..models.hints import lasso_groups, spared_by_penalty
from ..models.model import Model, check_model
from ..procedures.lasso.penalised import Penalised
from ..procedures.nodewise import Nodewise
from ..results.estimates import check_level, with_late_verdict
from ..runtime.host import Seed, on_host
from ..runtime.progress import Progress
from ..runtime.threads import in_parallel
from ..sampling.query import check_counts
from .common import labelled
from .covariance import limit
from .population import Enumerated, Population, population
from .simulation_result import Simulation

_MOST_NUMBERS = 2**27
_MOST_PARAMETERS = 2_000


@on_host(pure="solve")
def simulate(
    model: Model,
    estimators: Any,
    params: Any,
    n: int | Iterable[int],
    *,
    datasets: int = 1000,
    level: float = 0.95,
    l2: Any = None,
    fixed: Any = None,
    seed: Seed = 0,
    progress: bool | None = None,
    **options: Any,
) -> Simulation:
    """Draw `datasets` tables of each size in n, and fit each by every estimator: bias, variance, coverage and power.

    Coverage and power count the intervals that `fit` would give.

    All estimators see the same tables. Each fit is by Newton's method from the estimator's θ∞, so where a criterion has
    several maxima it finds the nearest. `l2` and `fixed` are as for `fit`, and the other options (`truth`, `y`…) as for
    `asymptotics`. With a `truth`, `params` may be None.

    It also takes `nodewise` and a `Lasso`, which take no `truth`. For those, and for tables of under 10 rows, `fit`
    runs on each table in turn, which is slower.

    >>> import ebmjax as ebm
    >>> result = ebm.simulate(ebm.Ising(2), "pl", [0, 0, 1], [200, 2000], datasets=400)
    >>> result.failed.tolist(), bool(abs(result.coverage - 0.95).max() < 0.04)
    ([[0], [0]], True)
    """
    chosen = {name: _method(estimator) for name, estimator in labelled(estimators).items()}
    sizes = list(n) if isinstance(n, Iterable) else [n]
    check_level(level)
    check_counts(datasets=datasets)
    for size in sizes or [None]:  # type: ignore[list-item]
        check_counts(n=size)
    check_model(model)
    shape = (len(sizes), len(chosen), datasets)
    if model.size > _MOST_PARAMETERS or math.prod(shape) * model.size > _MOST_NUMBERS:
        raise InputError(
            f"That would be {math.prod(shape):,} fits of {model.size:,} parameters. The limits are "
            f"{_MOST_PARAMETERS:,} parameters and 2^27 estimates in all. Use fewer datasets, or a smaller model."
        )
    for method in chosen.values():
        _check_possible(model, method, options.get("truth"))
    free = start_and_free(model, None, fixed)[2]
    ridge = penalty(model, l2, "l2") * free

    each = (*shape, model.size)
    whole = _Fits(np.zeros(each), np.zeros(each), np.zeros((*each, 2)), np.zeros(shape, np.int8))
    if np.ndim(options.get("draws", 0)) or options.get("tempering"):
        raise InputError("simulate draws each row from a plain chain of its own. Leave out tempering and your draws.")
    options = {"method": "auto", **options, "tempering": False}
    with population(model, params, **options, seed=seed) as rows, Progress(progress) as display:
        settings = {"l2": l2, "fixed": fixed, "seed": seed}
        fitters = [
            _by_newton(rows, method, name, settings, ridge, level)
            if isinstance(method, Estimator)
            else _by_procedure(rows, method, settings, level)
            for name, method in chosen.items()
        ]
        serial = _fits_together() or uses_lapack(rows.model, rows.example_y) or not isinstance(rows, Enumerated)
        for k, size in enumerate(sizes):
            width = _batch_width(rows.row_capacity(size), model.size, datasets)

            def batch(first: int, size: int = size, width: int = width) -> list[_Fits]:
                tables = rows.tables(size, seed, np.arange(first, first + width).clip(max=datasets - 1))
                return [fitter.fit(tables, size) for fitter in fitters]

            starts = range(0, datasets, width)
            for first, results in zip(starts, in_parallel(batch, starts, serial=serial), strict=True):
                for e, result in enumerate(results):
                    for target, values in zip(whole, result, strict=True):
                        target[k, e, first : first + width] = values[: datasets - first]
                done = min(first + width, datasets)
                display.update(f"{size:,} rows: {done:,} of {datasets:,} tables", done / datasets)

    selection = np.full((*shape, 2), np.nan)
    for e, method in enumerate(chosen.values()):
        if isinstance(method, Penalised):
            selection[:, e] = _selection_rates(model, free, fitters[e].target, whole.theta[:, e])
    notes = list(dict.fromkeys([*rows.notes, *(note for fitter in fitters for note in fitter.notes)]))
    if failed := np.sum(whole.status != Status.CONVERGED):
        notes.append(
            f"{failed:,} of {plural(whole.status.size, 'fit')} failed, most often because a table was separated. The "
            "summaries leave them out, which flatters an estimator that fails often. A penalty (--l2, or l2=) helps."
        )
    return Simulation(
        n=np.array(sizes),
        labels=tuple(chosen),
        names=model.names,
        target=np.array([fitter.target for fitter in fitters], float),
        sigma=np.array([fitter.sigma for fitter in fitters]),
        theta=whole.theta,
        se=whole.se,
        intervals=whole.intervals,
        level=level,
        notes=tuple(notes),
        _codes=whole.status,
        _free=free,
        _selection=selection,
    )


def _method(estimator: Any) -> Estimator | Nodewise | Penalised:
    is_nodewise = isinstance(estimator, str) and estimator.lower() == Nodewise.name
    if is_nodewise or isinstance(estimator, Nodewise | Penalised):
        return Nodewise() if is_nodewise else estimator
    return as_estimator(estimator)


def _check_possible(model: Model, method: Estimator | Nodewise | Penalised, truth: Any) -> None:
    """Refuse what could not be fitted, before any table is drawn."""
    estimator = method if isinstance(method, Estimator) else method.traits.estimator
    if estimator is not None:
        estimator.neighborhood.count(model.sizes)
    if truth is not None and not isinstance(method, Estimator):
        raise InputError(
            "Under a truth, nodewise and a lasso have no known target. Give the true model as the first argument, or "
            "simulate pl."
        )


class _Fits(NamedTuple):
    """Of a batch of tables: the estimates and errors [B, P], the intervals [B, P, 2] and each fit's `Status`."""

    theta: Any
    se: Any
    intervals: Any
    status: Any


class _Fitter(NamedTuple):
    """One method: what it estimates, its asymptotic covariance, and the function that fits a batch of n-row tables."""

    target: np.ndarray | None
    sigma: np.ndarray
    notes: tuple[str, ...]
    fit: Callable[[Rows, int], _Fits]


def _by_newton(
    rows: Population, estimator: Estimator, name: str, settings: dict[str, Any], ridge: np.ndarray, level: float
) -> _Fitter:
    found = limit(rows, estimator, name, settings["fixed"], with_errors=False)
    if not np.isfinite(found.log_det):
        raise InputError(f"No table could be fitted. {found.notes[-1]}")
    model, free, ridge = rows.model, found._free, ridge.astype(rows.dtype)
    unit = preconditioner_for(model)(model, rows.rows, found.theta, ridge, free, len(rows.rows.weight)).unit
    scale = Scale(unit.astype(rows.dtype), np.ones((), rows.dtype))
    criterion = rows.criterion(estimator)

    def fit_all(tables: Rows, n: int) -> _Fits:
        if n <= FEW_ROWS:  # `fit` may then take its errors from the model too, which a batch cannot do
            return _fit_in_turn(model, tables, estimator, {**settings, "init": found.theta}, level)
        fits = jax.device_get(refit(Objective(criterion, tables, ridge, free), found.theta, scale, _fits_together()))
        return _Fits(fits.theta, np.sqrt(fits.variances.clip(0)), fits.intervals(n, level), fits.status)

    return _Fitter(rows.theta if rows.well_specified else found.theta, found.sigma, found.notes, fit_all)


def _by_procedure(rows: Population, method: Nodewise | Penalised, settings: dict[str, Any], level: float) -> _Fitter:
    model = rows.model
    init = None if settings["fixed"] is None else rows.theta  # which holds a fixed parameter at its true value

    def fit_all(tables: Rows, n: int) -> _Fits:
        return _fit_in_turn(model, tables, method, {**settings, "init": init}, level)

    return _Fitter(rows.theta, np.full((model.size, model.size), np.nan), (), fit_all)


def _fit_in_turn(
    model: Model, tables: Rows, method: Estimator | Nodewise | Penalised, settings: dict[str, Any], level: float
) -> _Fits:
    """Run `fit` itself on each of a batch of tables."""

    def fit_one(table: Rows) -> _Fits:
        places = np.repeat(np.arange(len(table.weight)), table.weight.astype(int))
        x, y = table.data.x[places], None if table.data.y is None else table.data.y[places]
        with collected_warnings():
            result = with_late_verdict(fit(model, x, method, y=y, devices=1, progress=False, **settings))
            if not result.converged:
                unknown = result.theta * np.nan
                return _Fits(unknown, unknown, np.column_stack([unknown, unknown]), Status[result.status.upper()])
            return _Fits(result.theta, result.se, result.conf_int(level), Status.CONVERGED)

    tables = jax.device_get(tables)
    results = [fit_one(jax.tree.map(itemgetter(k), tables)) for k in range(len(tables.weight))]
    return _Fits(*map(np.array, zip(*results, strict=True)))


def _fits_together() -> bool:
    """An accelerator needs a whole batch at once to be busy. On a CPU, each fit would only wait for the slowest."""
    return jax.default_backend() != "cpu"


def _batch_width(length: int, size: int, datasets: int) -> int:
    """How many tables of that length, for that many parameters, go into one call. The batches are about equal."""
    most = (
        min(chunk_budget() // (4 * max(length, size) * size), 1024)
        if _fits_together()
        else min(2**22 // (length * size), 64)
    )
    return math.ceil(datasets / math.ceil(datasets / max(most, 1)))


def _selection_rates(model: Model, free: np.ndarray, truth: Any, thetas: np.ndarray) -> np.ndarray:
    """The sensitivity and specificity […, 2] of estimates […, P]. A Potts edge's whole table counts once."""
    candidates = np.flatnonzero(free & ~spared_by_penalty(model))
    groups = lasso_groups(model)[candidates]
    order = np.argsort(groups, kind="stable")
    firsts = np.unique(groups[order], return_index=True)[1]
    present, kept = (np.logical_or.reduceat(a[..., candidates[order]] != 0, firsts, axis=-1) for a in (truth, thetas))
    with np.errstate(invalid="ignore"):
        sensitivity = np.sum(kept & present, axis=-1) / present.sum()
        specificity = np.sum(~kept & ~present, axis=-1) / np.sum(~present)
    return np.stack([sensitivity, specificity], axis=-1)
