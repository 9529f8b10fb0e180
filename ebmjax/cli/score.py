"""`ebmjax score`."""

from typing import Annotated

import typer

from ..errors import plural
from . import options
from .output import print_csv, print_json, strict, using

_UNITS = {
    "pseudolikelihood": "log_pseudolikelihood_nats",
    "likelihood": "log_likelihood_nats",
    "criterion": "criterion",
}


def run(
    saved: options.Saved,
    file: options.File,
    kind: Annotated[str, typer.Option(help="pseudolikelihood, likelihood or criterion.")] = "pseudolikelihood",
    header: options.Header = None,
    delimiter: options.Delimiter = None,
    skip: options.Skip = 0,
    sheet: options.Worksheet = None,
    model: options.OwnModel = None,
    as_json: options.Json = False,
) -> None:
    """Score each row of a table under a saved fit, and print CSV. An incomplete row's score is blank."""
    from ..data import read_table

    table = read_table(file, header=header, delimiter=delimiter, skip=skip, sheet=sheet)
    fit = options.load_fit(saved, model)
    with using(fit) as notes:
        values, error = fit._scores(table, None, kind, {})
        scores = [strict(value) for value in values]
        remarks = list(table.notes)
        if blank := scores.count(None):
            remarks.append(f"No score for {plural(blank, 'row')} with missing cells.")
        if error:
            remarks.append(
                f"log Z is from annealed sampling, which gives each score an error of about {error:.2g} nats."
            )
        notes(*remarks)
        if as_json:
            print_json({"kind": kind, "units": _UNITS[kind], "error": error, "scores": scores, "notes": notes()})
        else:
            print_csv(["row", _UNITS[kind]], enumerate(scores, 1))
