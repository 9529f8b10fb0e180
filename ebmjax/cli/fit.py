"""`ebmjax fit`."""

import math
from functools import partial
from typing import Annotated

import typer

from . import options
from .options import option
from .output import print_json, print_notes, strict

# Up to this many parameters, standard errors take seconds and are computed unless --no-se says otherwise.
_DEFAULT_SE_SIZE = 6_000
_ESTIMATORS = "pl, ml, rm, gsm, mpf, composite, power=ALPHA, nodewise, nonlocal, sml, or FILE.py:NAME for your own."


def run(
    file: options.File,
    model: options.ModelName = "ising",
    estimator: Annotated[str, typer.Option(help=_ESTIMATORS, metavar="NAME")] = "pl",
    features: options.Features = None,
    hidden: options.Hidden = None,
    fields: options.Fields = None,
    order: options.Order = None,
    gauge: Annotated[str | None, option("A Potts model's gauge: reference or full.", "NAME")] = None,
    graph: options.Graph = None,
    tied: options.Tied = None,
    columns: options.Columns = None,
    ignore: options.Ignore = None,
    counts: options.Counts = None,
    weights: options.Weights = None,
    na: options.Na = None,
    levels: options.Levels = None,
    missing: Annotated[str, typer.Option(help="What to do with incomplete rows.", metavar="HOW")] = "drop",
    header: options.Header = None,
    delimiter: options.Delimiter = None,
    skip: options.Skip = 0,
    sheet: options.Worksheet = None,
    l2: options.L2 = None,
    l2_fields: Annotated[float | None, option("Penalise the fields by X·‖θ‖².", "X")] = None,
    seed: options.Seed = 0,
    tol: Annotated[float | None, option("The Newton decrement at which to stop.", "X")] = None,
    max_steps: Annotated[int | None, option("The most solver steps.", "N")] = None,
    dtype: Annotated[str | None, option("float64 or float32.", "NAME")] = None,
    se: Annotated[bool | None, option("Compute standard errors. Default: up to 6,000 parameters.")] = None,
    spins: Annotated[bool, typer.Option("--spins", help="Show an Ising model for spins of ±1.")] = False,
    as_json: options.Json = False,
    out: Annotated[str | None, option("Save the fit to this file.", "FIT")] = None,
) -> None:
    """Fit a model to a table, and print its estimates with sandwich standard errors."""
    from ..data import read_table
    from ..data.container import check_writable

    if out is not None:
        check_writable(out, sparing=[file])
    table = read_table(file, header=header, delimiter=delimiter, skip=skip, sheet=sheet)

    from ..fitting import fit

    shape = {"hidden": hidden, "fields": fields, "order": order, "gauge": gauge}
    fitter = partial(
        fit,
        options.find_model(model),
        table,
        options.find_estimator(estimator),
        model_options=options.model_options(table.names, graph, tied, **shape),
        y=options.column_names(features, table.names),
        **options.reading(table.names, columns, ignore, counts, weights, na, levels),
        seed=seed,
        missing=missing,
        l2=l2 if l2_fields is None else {"*": l2 or 0, "fields": l2_fields},
        tol=tol,
        max_steps=max_steps,
        dtype=dtype,
    )
    result = fitter(covariance=se)
    wanted, se = se, result.model.size <= _DEFAULT_SE_SIZE if se is None else se
    if wanted is None and se and result.converged and result.estimator and not result._uncertainty.ready:
        result = fitter(covariance=True, init=result)  # so that the status covers what the Hessian shows
    notes = list(result.notes)
    if wanted is None and not se:
        notes.append("With this many parameters, standard errors are computed only with --se.")
    shown = result.to_spins() if spins else result
    errors = shown.se if se else [math.nan] * len(shown.theta)
    try:
        if out is not None:
            result.save(out, covariance=se)
    finally:  # a full disk must not cost the printed result too
        if as_json:
            rows = zip(shown.names, shown.theta, errors, strict=True)
            print_json(
                {
                    "status": result.status,
                    "model": getattr(result.model, "kind", model),
                    "estimator": result.settings["estimator"],
                    "n": result.n,
                    "coding": dict(result.coding),
                    "spins": spins,
                    "objective": strict(result.objective),
                    "notes": notes,
                    "parameters": [{"name": name, "estimate": strict(t), "se": strict(e)} for name, t, e in rows],
                }
            )
        else:
            print(shown.summary(se=se, notes=False), flush=True)
        print_notes(notes)
    if not result.converged:
        raise typer.Exit(3)
