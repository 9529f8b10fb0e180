"""`simulate`: it checks the arguments, and runs one model or a matrix of them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...engine.batches import counter
from ...errors import InputError
from ...estimators import Estimator
from ...estimators.estimator import as_estimator, is_likelihood
from ...fitting.parameters import penalty, start_and_free
from ...fitting.procedure import Procedure
from ...io.writing import PathLike
from ...models.copies import frozen_model
from ...models.model import Model, check_model
from ...procedures.lasso.penalised import Penalised
from ...procedures.nodewise import Nodewise
from ...procedures.sml.procedure import SML
from ...results.estimates import check_level
from ...runtime.devices import Processes, find_mesh
from ...runtime.host import Seed, on_host
from ...runtime.progress import Progress
from ...sampling.enumeration import check_exact_log_partition
from ...sampling.query import check_counts
from ..arguments import labelled, matrix_or_none
from ..populations.building import population
from .batches import Design, simulations
from .csv_file import check_replaceable, write_simulation
from .fitters import FitSettings
from .many_models import run_study
from .result import Simulation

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
    out: PathLike | None = None,
    devices: Any = None,
    keep_fits: bool = False,
    **options: Any,
) -> Any:
    """Draw `datasets` tables of each size in n, and fit each by every estimator: bias, RMSE, coverage and power.

    For one `params` the result is a `Simulation`, which keeps every fit. For a matrix of them, as `sweep` takes it, the
    result is a `Study`, which keeps their summaries. Coverage and power count the intervals that `fit` would give.

    All estimators see the same tables. Each fit is by Newton's method from the estimator's limit θ∞, so where a
    criterion has several maxima it finds the nearest. `l2` and `fixed` are as for `fit`, and the other options
    (`truth`, `y`…) as for `asymptotics`. With a `truth`, `params` may be None.

    It also takes `sml`, `nodewise` and a `Lasso`, but not with a `truth`. They give what `fit` would. Where they cannot
    take a batch of tables, and for tables of under 10 rows, `fit` runs on each table in turn, which is slower.

    Args:
        out: a CSV file for the summaries. A matrix's file grows as the study goes, and the same call resumes from it.
        devices: those that share each batch, as for `sweep`. By default that is all of them for a matrix, and else one.
        keep_fits: whether a `Study` also keeps each model's fits, in `simulations`. Its file cannot hold them.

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
    thetas = matrix_or_none(model, params)
    if keep_fits and thetas is not None:
        _check_fits_can_be_kept(len(thetas) * math.prod(shape) * model.size, out)
    free = start_and_free(model, None, fixed)[2]
    mesh = None if thetas is None and devices is None else find_mesh(devices)
    settings = FitSettings(l2, fixed, penalty(model, l2, "l2") * free, free, seed, level, mesh)
    design = Design(methods, sizes, datasets, settings, thetas is not None)
    options = {"method": "auto", **options, "tempering": False}
    with Processes.of(mesh).watched(), Progress(progress) as display:
        if thetas is not None:
            return run_study(model, thetas, design, options, out, keep_fits, display)
        return _one_model(model, params, design, options, out, display)


def _one_model(
    model: Model, params: Any, design: Design, options: dict[str, Any], out: PathLike | None, display: Progress
) -> Simulation:
    if out is not None:
        check_replaceable(out)
    seed = design.settings.seed
    with population(model, params, **options, seed=seed) as source:
        case = design.case(source, seed)
        for fitter in case.fitters:
            if fitter.fit is None:
                raise InputError(f"No table could be fitted. {fitter.notes[-1]}")
        report = counter(display, "{} tables", len(design.sizes) * design.datasets)
        ((_, result),) = simulations(design, [case], report)
    if out is not None and not Processes.of(design.settings.mesh).rank:
        write_simulation(out, result)
    return result


def _as_method(estimator: Any) -> Estimator | Procedure:
    """The estimator, or one of the three procedures that can be simulated."""
    for procedure in (Nodewise, SML):
        if isinstance(estimator, str) and estimator.lower() == procedure.name:
            return procedure()
    return estimator if isinstance(estimator, Nodewise | Penalised | SML) else as_estimator(estimator)


def _check_fits_can_be_kept(estimates: int, out: PathLike | None) -> None:
    if out is not None:
        raise InputError(
            "A study's file holds no fits, so one that resumed could not keep them. Leave out keep_fits, or leave out "
            "out and save the result's to_frame()."
        )
    if estimates > _MOST_NUMBERS:
        raise InputError(
            f"That would keep {estimates:,} estimates, and the limit is 2^27. Leave out keep_fits, or split the models "
            "among several calls."
        )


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
                "Under a truth, sml, nodewise and a lasso have no known target. Give the true model as the first "
                "argument, or simulate pl."
            )
    if np.ndim(options.get("draws", 0)) or options.get("tempering"):
        raise InputError("simulate draws each row from a plain chain of its own. Leave out tempering and your draws.")
