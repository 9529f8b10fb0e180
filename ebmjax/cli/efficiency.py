"""`ebmjax efficiency`."""

import math
from typing import Annotated

import typer

from . import options
from .output import plain, print_json, print_notes


def run(
    file: options.File,
    model: options.ModelName = "ising",
    estimators: options.Estimators = None,
    features: options.Features = None,
    hidden: options.Hidden = None,
    fields: options.Fields = None,
    order: options.Order = None,
    graph: options.Graph = None,
    tied: options.Tied = None,
    columns: options.Columns = None,
    ignore: options.Ignore = None,
    counts: options.Counts = None,
    weights: options.Weights = None,
    na: options.Na = None,
    levels: options.Levels = None,
    header: options.Header = None,
    delimiter: options.Delimiter = None,
    skip: options.Skip = 0,
    sheet: options.Worksheet = None,
    header_rows: options.HeaderRows = None,
    checkboxes: options.Checkboxes = None,
    transpose: options.Transpose = False,
    l2: options.L2 = None,
    draws: Annotated[int, typer.Option(help="Gibbs draws, where the states are too many to list.", metavar="N")] = 2
    ** 16,
    sweeps: options.Sweeps = 200,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Fit a table by each estimator, and say how efficient each is and which to use."""
    from ..io import read_table
    from ..results.estimates import has_errors
    from ..theory.choosing import efficiency_rows, trusted_fits

    table = read_table(file, **options.layout(locals()))

    from ..theory import efficiency

    result = efficiency(
        options.find_model(model),
        table,
        options.find_estimators(estimators, "ml,pl,rm,mpf,gsm"),
        model_options=options.model_options(table.names, graph, tied, hidden=hidden, fields=fields, order=order),
        y=options.column_names(features, table.names),
        **options.reading(table.names, columns, ignore, counts, weights, na, levels),
        l2=l2,
        draws=draws,
        sweeps=sweeps,
        seed=seed,
    )
    if as_json:
        rows, fits = efficiency_rows(result), trusted_fits(result)
        for row in rows:
            fit, found = fits.get(row["estimator"]), result.trials[row["estimator"]].comparison
            unknown = [math.nan] * len(result.names)
            errors = fit.se if fit and has_errors(fit) else unknown
            each = (result.names, fit.theta if fit else unknown, errors, found.efficiency if found else unknown)
            keys = ("name", "estimate", "se", "efficiency")
            row["parameters"] = [dict(zip(keys, values, strict=True)) for values in zip(*each, strict=True)]
        chosen = {name: getattr(result, name) for name in ("reference", "recommended", "advice", "notes")}
        print_json({**chosen, "estimators": plain(rows)})
    else:
        print(result.summary(notes=False), flush=True)
    print_notes(result.notes)
    if result.reference is None:
        raise typer.Exit(3)
