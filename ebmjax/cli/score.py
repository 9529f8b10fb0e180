"""`ebmjax score`."""

from typing import Annotated

from ..errors import InputError, plural
from . import options
from .options import option
from .output import print_csv, print_json, strict, using

_UNITS = {
    "pseudolikelihood": "log_pseudolikelihood_nats",
    "likelihood": "log_likelihood_nats",
    "criterion": "criterion",
}


def run(
    saved: options.Saved,
    file: options.File,
    kind: Annotated[
        str | None,
        option("pseudolikelihood (the default), likelihood or criterion. A latent model gives its likelihood.", "NAME"),
    ] = None,
    header: options.Header = None,
    delimiter: options.Delimiter = None,
    skip: options.Skip = 0,
    sheet: options.Worksheet = None,
    header_rows: options.HeaderRows = None,
    checkboxes: options.Checkboxes = None,
    transpose: options.Transpose = False,
    model: options.OwnModel = None,
    as_json: options.Json = False,
) -> None:
    """Score each row of a table under a saved fit, and print CSV.

    An incomplete row's score is blank, but a latent model sums out the missing cells.
    """
    from ..fitting.prediction import scores_with_error
    from ..io.files import read_new_rows
    from ..latent.hmm_fit import sequence_cells
    from ..latent.results import latent_kind

    fit = options.load_fit(saved, model)
    latent = latent_kind(fit)
    if latent and kind not in (None, "likelihood"):
        raise InputError("A latent model scores rows by their likelihood. Leave out --kind.")
    kind = kind or ("likelihood" if latent else "pseudolikelihood")
    table = read_new_rows(file, fit.coding, **options.layout(locals()), ragged=latent == "hmm")
    with using(fit) as notes:
        values, error = (fit.score(table), 0.0) if latent else scores_with_error(fit, table, None, kind, {})
        scores = [strict(value) for value in values]
        remarks = list((sequence_cells(fit, table) if latent == "hmm" else table).notes)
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
