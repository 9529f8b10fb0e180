"""`simulate`: finite-sample studies, which draw and fit many tables of each size."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..engine.batches import concatenated, counter, map_batches
from ..engine.reduction import chunk_budget
from ..engine.status import Status
from ..errors import InputError, plural
from ..estimators import Estimator
from ..estimators.estimator import as_estimator, is_likelihood
from ..fitting.parameters import penalty, start_and_free
from ..fitting.procedure import Procedure
from ..keywords import Keyword
from ..models.copies import frozen_model
from ..models.model import Model, check_model
from ..notes import Note, Remedy
from ..procedures.lasso.penalised import Penalised
from ..procedures.nodewise import Nodewise
from ..results.estimates import check_level
from ..runtime.host import Seed, on_host
from ..runtime.progress import Progress
from ..sampling.enumeration import check_exact_log_partition
from ..sampling.query import check_counts
from .arguments import labelled
from .populations.building import population
from .populations.distributions import Enumerated, Population
from .simulation_fits import FitSettings, Fitter, TableFits, estimator_fitter, fits_together, procedure_fitter
from .simulation_result import Simulation

_MOST_NUMBERS = 2**27  # in all the estimates together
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

    All estimators see the same tables. Each fit is by Newton's method from the estimator's limit θ∞, so where a
    criterion has several maxima it finds the nearest. `l2` and `fixed` are as for `fit`, and the other options
    (`truth`, `y`…) as for `asymptotics`. With a `truth`, `params` may be None.

    It also takes `nodewise` and a `Lasso`, but not with a `truth`. For those, and for tables of under 10 rows, `fit`
    runs on each table in turn, which is slower.

    >>> import ebmjax as ebm
    >>> result = ebm.simulate(ebm.Ising(2), "pl", [0, 0, 1], [200, 2000], datasets=400)
    >>> result.failed.tolist(), bool(abs(result.coverage - 0.95).max() < 0.04)
    ([[0], [0]], True)
    """
    methods = {label: _as_method(estimator) for label, estimator in labelled(estimators).items()}
    sizes = list(n) if isinstance(n, Iterable) else [n]
    check_level(level)
    check_counts(datasets=datasets)
    for size in sizes or [None]:  # type: ignore[list-item]
        check_counts(n=size)
    shape = (len(sizes), len(methods), datasets)
    _check_possible(model, methods.values(), math.prod(shape), options)
    free = start_and_free(model, None, fixed)[2]
    ridge = penalty(model, l2, "l2") * free
    settings = FitSettings(l2, fixed, seed, level)

    options = {"method": "auto", **options, "tempering": False}
    with population(model, params, **options, seed=seed) as source, Progress(progress) as display:
        fitters = [
            estimator_fitter(source, method, label, ridge, settings)
            if isinstance(method, Estimator)
            else procedure_fitter(source, method, settings)
            for label, method in methods.items()
        ]
        fits = TableFits.zeros(shape, model.size)
        for k, size in enumerate(sizes):
            for e, of_method in enumerate(_fit_tables(source, fitters, size, datasets, seed, display)):
                for whole, part in zip(fits, of_method, strict=True):
                    whole[k, e] = part

    selection = np.full((*shape, 2), np.nan)
    for e, method in enumerate(methods.values()):
        if isinstance(method, Penalised):
            selection[:, e] = _selection_rates(model, free, fitters[e].target, fits.theta[:, e])
    notes = [*source.notes, *(note for fitter in fitters for note in fitter.notes), *_failure_notes(fits.status)]
    return Simulation(
        n=np.array(sizes),
        labels=tuple(methods),
        names=model.names,
        target=np.array([fitter.target for fitter in fitters], float),
        sigma=np.array([fitter.sigma for fitter in fitters]),
        theta=fits.theta,
        se=fits.se,
        intervals=fits.intervals,
        level=level,
        notes=tuple(dict.fromkeys(notes)),
        _codes=fits.status,
        _free=free,
        _selection=selection,
    )


def _as_method(estimator: Any) -> Estimator | Procedure:
    """The estimator, or one of the two procedures that can be simulated."""
    if isinstance(estimator, str) and estimator.lower() == Nodewise.name:
        return Nodewise()
    return estimator if isinstance(estimator, Nodewise | Penalised) else as_estimator(estimator)


def _check_possible(model: Model, methods: Iterable[Estimator | Procedure], fits: int, options: dict[str, Any]) -> None:
    """Refuse a study that could not be carried out, before any table is drawn."""
    check_model(model)
    if model.size > _MOST_PARAMETERS or fits * model.size > _MOST_NUMBERS:
        raise InputError(
            f"That would be {fits:,} fits of {model.size:,} parameters. The limits are {_MOST_PARAMETERS:,} parameters "
            "and 2^27 estimates in all. Use fewer datasets, or a smaller model."
        )
    for method in methods:
        estimator = method if isinstance(method, Estimator) else method.traits.estimator
        if estimator is not None:
            estimator.neighborhood.count(model.sizes)  # raises if the neighborhoods are too large for this model
            if is_likelihood(estimator) and not model.conditional:
                check_exact_log_partition(frozen_model(model, None), None)
        if options.get("truth") is not None and not isinstance(method, Estimator):
            raise InputError(
                "Under a truth, nodewise and a lasso have no known target. Give the true model as the first argument, "
                "or simulate pl."
            )
    if np.ndim(options.get("draws", 0)) or options.get("tempering"):
        raise InputError("simulate draws each row from a plain chain of its own. Leave out tempering and your draws.")


def _fit_tables(
    source: Population, fitters: list[Fitter], n: int, datasets: int, seed: int, progress: Progress
) -> list[TableFits]:
    """Draw `datasets` tables of n rows, and return each fitter's fits to all of them."""

    def draw_and_fit(numbers: np.ndarray) -> list[TableFits]:
        tables = source.tables(n, seed, numbers)
        return [fitter.fit(tables, n) for fitter in fitters]

    width = _batch_width(source.row_capacity(n), source.model.size, datasets)
    serial = (
        fits_together() or source.model.definition.uses_lapack(source.example_y) or not isinstance(source, Enumerated)
    )
    report = counter(progress, f"{n:,} rows: {{}} tables", datasets)
    return concatenated(map_batches(draw_and_fit, range(datasets), width=width, serial=serial, report=report), datasets)


def _batch_width(rows: int, parameters: int, datasets: int) -> int:
    """How many tables of this many rows go into one batch. The batches are made about equal, to need little padding."""
    if fits_together():  # the tables' scores and Hessians are then all in memory at once
        widest = min(chunk_budget() // (4 * max(rows, parameters) * parameters), 1024)
    else:  # short batches share a CPU's cores evenly
        widest = min(2**22 // (rows * parameters), 64)
    batches = math.ceil(datasets / max(widest, 1))
    return math.ceil(datasets / batches)


def _selection_rates(model: Model, free: np.ndarray, truth: Any, thetas: np.ndarray) -> np.ndarray:
    """The sensitivity and specificity […, 2] of estimates […, P]. A Potts edge's whole table counts once."""
    candidates = np.flatnonzero(free & ~model.definition.spared_by_penalty())
    groups = model.definition.lasso_groups()[candidates]
    order = np.argsort(groups, kind="stable")
    group_starts = np.unique(groups[order], return_index=True)[1]

    def nonzero_groups(theta: np.ndarray) -> np.ndarray:
        return np.logical_or.reduceat(theta[..., candidates[order]] != 0, group_starts, axis=-1)

    present = nonzero_groups(truth)
    kept = nonzero_groups(thetas)
    with np.errstate(invalid="ignore"):
        sensitivity = np.sum(kept & present, axis=-1) / present.sum()
        specificity = np.sum(~kept & ~present, axis=-1) / np.sum(~present)
    return np.stack([sensitivity, specificity], axis=-1)


def _failure_notes(statuses: np.ndarray) -> list[str]:
    """A note on the fits that failed, if any did."""
    failed = np.sum(statuses != Status.CONVERGED)
    if not failed:
        return []
    finding = (
        f"{failed:,} of {plural(statuses.size, 'fit')} failed, most often because a table was separated. The summaries "
        "leave them out, so an estimator that fails often looks better than it is."
    )
    return [Note(finding, Remedy("A penalty, such as {}, helps.", Keyword("l2", 1)))]
