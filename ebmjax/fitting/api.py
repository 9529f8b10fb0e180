"""`fit`: from a model and a table to a result."""

import warnings
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from ..data import read_table
from ..data.cells import parse
from ..data.table import Table, as_list, build_table
from ..engine.precision import precision, working_dtype
from ..engine.progress import Progress
from ..errors import FitWarning, InputError, printable, unknown
from ..estimators import Estimator
from ..estimators.estimator import NAMED, as_estimator
from ..models import BUILT_IN, Model
from .estimates import frozen
from .parameters import describe, penalty, start_and_free
from .problem import Problem
from .result import Fit
from .solving import Options, check_covariance_size, is_affordable, solve
from .uncertainty import Sandwich


def fit(
    model: Model | str,
    data: Any,
    estimator: Estimator | str = "pl",
    *,
    y: Any = None,
    counts: Any = None,
    weights: Any = None,
    columns: Any = None,
    ignore: Any = None,
    na: Any = None,
    levels: Any = None,
    missing: str = "drop",
    l2: Any = None,
    fixed: Any = None,
    init: Any = None,
    optimizer: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
    covariance: bool | None = None,
    dtype: Any = None,
    progress: bool | None = None,
) -> Fit:
    """Fit a model to a table by maximising an estimator's criterion, with sandwich standard errors.

    A fit that ends without a trustworthy optimum is still returned, with its `status` and a `FitWarning`.

    Args:
        model: a `Model`, or a built-in one's name, which takes its sizes and labels from the table.
        data: a DataFrame, an array, a mapping of columns, a path, or anything else that `read_table` takes.
        estimator: `pl`, `ml`, `rm`, `gsm`, `mpf` or an `Estimator`.
        y: what a conditional model is conditioned on: an array with a row per row, or column names.
        counts: how often each row occurs, possibly fractional: numbers or a column name.
        weights: sampling weights, likewise. They are rescaled to mean 1.
        columns: the columns to model, in order. By default all that have no other role.
        ignore: columns to leave out.
        na: more values that mean missing: a list, or a mapping from column to list.
        levels: labels in the order of their states: a list for all columns, or a mapping from column to list.
        missing: `drop` leaves out incomplete rows, and counts them.
        l2: adds l2·‖θ‖² to −Σ_rows Σ_components g. A number covers all parameters but a built-in model's fields; a
            mapping gives a strength per name, of a parameter or of a whole leaf.
        fixed: parameters to hold: a mapping from name to value, or names or a boolean mask to hold at their start.
        init: the start: a pytree, a flat vector, a mapping by name or an earlier `Fit`.
        optimizer: `newton` or `lbfgs`. By default Newton where the Hessian is cheap, and otherwise L-BFGS, finished by
            Newton where the Hessian is affordable.
        tol: the Newton decrement at which to stop: about the distance from the optimum, in standard errors. By default
            1e-7, or 0.01 for a large model; in float32, at least what rounding allows.
        max_steps: by default 200 for Newton and 2,000 for L-BFGS.
        covariance: True forms the Hessian now, whatever it costs, so that `status` covers singularity. False leaves a
            costly one until standard errors are asked for.
        dtype: `float64` (the default, except on a TPU) or `float32`.
        progress: whether to show progress on standard error. By default, once a fit has taken a few seconds.

    >>> import ebmjax as ebm
    >>> result = ebm.fit("ising", {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, counts=[40, 10, 10, 40])
    >>> result.status, result.names, result.theta.round(4).tolist()
    ('converged', ('a', 'b', 'a:b'), [-1.3863, -1.3863, 2.7726])
    """
    estimator, dtype = as_estimator(estimator), working_dtype(dtype)
    if missing != "drop":
        raise unknown("way to treat missing cells called", missing, ["drop"])
    reading = {"columns": columns, "ignore": ignore, "na": na, "levels": levels, "counts": counts, "weights": weights}
    model, table = _model_and_table(model, data, estimator, y, reading)
    count = estimator.neighborhood.count(model.sizes)
    options = Options(optimizer, tol, max_steps, covariance)
    if optimizer == "newton" or covariance:
        check_covariance_size(model.size)
    theta, given, free = start_and_free(model, init, fixed)
    problem = Problem(model, table, theta, given, free, penalty(model, l2, "l2") * free, dtype)

    with precision(dtype), Progress(progress) as display:
        solution = solve(problem, estimator, options, display)
        objective = problem.objective(estimator)
        named = NAMED.get(estimator.name) is estimator
        sandwich = Sandwich(problem, objective, solution, count, named)
        verdict = sandwich.judge(is_affordable(problem, objective) if covariance is None else covariance)
    status = verdict.status.name.lower()
    if status != "converged":
        warnings.warn(printable(" ".join(verdict.notes)), FitWarning, stacklevel=2)
    settings = {
        "estimator": estimator.name,
        "optimizer": solution.optimizer,
        "tol": solution.tol,
        "max_steps": None if max_steps is None else int(max_steps),
        "dtype": dtype.name,
        "missing": missing,
        "weighted": weights is not None,
        "named": table.named,
        "features": table.features and list(table.features),
        "na": {str(k): _parsed(v) for k, v in na.items()} if isinstance(na, Mapping) else _parsed(na),
    }
    return Fit(
        model=model,
        estimator=estimator,
        theta=solution.theta,
        status=status,
        notes=(*table.notes, *_penalty_note(problem), *verdict.notes),
        n=int(table.n) if table.n.is_integer() else table.n,
        coding=table.coding,
        objective=solution.value,
        l2=frozen(problem.ridge),
        fixed=frozen(~free),
        steps=solution.steps,
        evaluations=solution.evaluations,
        decrement=solution.decrement,
        settings=MappingProxyType(settings),
        _uncertainty=sandwich,
        _example_y=None if table.y is None else table.y[0],
    )


def _parsed(values: Any) -> list[Any]:
    return [parse(value) for value in as_list(values)]


def _model_and_table(
    model: Any, data: Any, estimator: Estimator, y: Any, reading: dict[str, Any]
) -> tuple[Model, Table]:
    if isinstance(model, str):
        if model.lower() not in BUILT_IN:
            raise unknown("model", model, BUILT_IN)
        kind = BUILT_IN[model.lower()]
        table = build_table(read_table(data), most_levels=kind._most_levels, y=y, **reading)
        model = kind._for_table(table.coding.sizes, table.y)
    elif isinstance(model, Model):
        estimator.neighborhood.count(model.sizes)
        table = build_table(read_table(data), sizes=model.sizes, labels=model.labels, y=y, **reading)
    else:
        raise InputError(f'fit takes the model first, as in fit("ising", table); got a {type(model).__name__}.')
    if model.conditional != (y is not None):
        raise InputError("This model is conditional: pass y." if y is None else "This model takes no y: leave it out.")
    if table.y is not None:
        model._check(table.y[0])
    by_position = not table.named and list(table.coding) == [f"x{i}" for i in range(len(model.sizes))]
    return model if by_position else model._labelled(list(table.coding)), table


def _penalty_note(problem: Problem) -> list[str]:
    strengths = np.unique(problem.ridge[problem.ridge > 0])
    if not strengths.size:
        return []
    if len(strengths) > 4:
        what = f"l2 from {strengths[0]:g} to {strengths[-1]:g} on {describe(problem.model, problem.ridge > 0)}"
    else:
        what = "; ".join(f"l2 = {s:g} on {describe(problem.model, problem.ridge == s)}" for s in strengths)
    return [f"Penalised: {what}. The errors are those of the shrunken estimate, and its intervals ignore its bias."]
