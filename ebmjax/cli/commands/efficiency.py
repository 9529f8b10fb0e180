"""`ebmjax efficiency`, which compares estimators on one table."""

import math
from typing import Annotated, Any

import typer

from .. import lookup, options, parsing
from ..output import UNTRUSTWORTHY, print_json, print_notes, rows_of

Draws = Annotated[int, typer.Option(help="Draws, where the states are too many to list.", metavar="N")]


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
    draws: Draws = 2**16,
    sweeps: options.Sweeps = 200,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Fit a table by each estimator, and say how efficient each is and which to use."""
    arguments = dict(locals())
    from ...io import read_table

    table = read_table(file, **parsing.file_keywords(arguments))

    from ...theory import efficiency

    result = efficiency(
        lookup.find_model(model),
        table,
        lookup.find_estimators(estimators, "ml,pl,rm,mpf,gsm"),
        model_options=parsing.model_options(table.names, graph, tied, hidden=hidden, fields=fields, order=order),
        y=parsing.column_names(features, table.names),
        **parsing.table_keywords(arguments, table.names),
        l2=l2,
        draws=draws,
        sweeps=sweeps,
        seed=seed,
    )
    if as_json:
        print_json(_record(result))
    else:
        print(result.summary(notes=False), flush=True)
    print_notes(result.notes)
    if result.reference is None:
        raise typer.Exit(UNTRUSTWORTHY)


def _record(result: Any) -> dict[str, Any]:
    from ...theory.efficiency_result import converged_fits, efficiency_rows

    rows = efficiency_rows(result)
    fits = converged_fits(result)
    unknown = [math.nan] * len(result.names)
    for row in rows:
        fit = fits.get(row["estimator"])
        comparison = result.trials[row["estimator"]].comparison
        columns = {
            "name": result.names,
            "estimate": fit.theta if fit else unknown,
            "se": fit.se if fit and fit.errors.ready else unknown,
            "efficiency": comparison.efficiency if comparison else unknown,
        }
        row["parameters"] = rows_of(columns)
    record = {name: getattr(result, name) for name in ("reference", "recommended", "advice", "notes")}
    return record | {"estimators": rows}
