"""`ebmjax score`, which scores new rows under a saved fit."""

from typing import Annotated

from ...errors import InputError, plural
from .. import lookup, options, parsing
from ..options import option
from ..output import json_number, print_csv, print_json, using_saved_fit

# The heading of each kind of score, which says what it is measured in.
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

    A likelihood or a criterion sums out a row's missing cells, if it can. Otherwise that row's score is blank. If
    log Z is annealed, two more columns give each likelihood's lower and upper bound.
    """
    file_keywords = parsing.file_keywords(locals())
    from ...fitting.result.scores import LikelihoodScores
    from ...io.files import read_new_rows
    from ...latent import HMMFit, LatentFit
    from ...latent.results.hmm_fit import sequence_cells

    fit = lookup.load_fit(saved, model)
    is_latent = isinstance(fit, LatentFit)
    is_hmm = isinstance(fit, HMMFit)
    if is_latent and kind not in (None, "likelihood"):
        raise InputError("A latent model scores rows by their likelihood. Leave out --kind.")
    kind = kind or ("likelihood" if is_latent else "pseudolikelihood")
    table = read_new_rows(file, fit.coding, **file_keywords, ragged=is_hmm)
    with using_saved_fit(fit) as notes:
        values = fit.score(table) if is_latent else fit.score(table, kind=kind)
        scores = [json_number(value) for value in values]
        notes.remarks += sequence_cells(fit, table).notes if is_hmm else table.notes
        if blank := scores.count(None):
            notes.remarks.append(f"No score for {plural(blank, 'row')} with missing cells.")
        error = 0.0
        lower = upper = scores
        columns = {_UNITS[kind]: scores}
        if isinstance(values, LikelihoodScores) and values.note:
            error = values.error
            lower = [json_number(value) for value in values.lower]
            upper = [json_number(value) for value in values.upper]
            columns |= {"lower": lower, "upper": upper}
            notes.remarks.append(
                f"log Z is from annealed sampling, which gives each score an error of about {error:.2g} nats."
            )
            if values.note not in notes.all():  # Bounds that cross have already drawn it as a warning.
                notes.remarks.append(values.note)
        if as_json:
            record = {"kind": kind, "units": _UNITS[kind], "error": error, "scores": scores}
            print_json(record | {"lower": lower, "upper": upper, "notes": notes.all()})
        else:
            print_csv(["row", *columns], zip(range(1, len(scores) + 1), *columns.values(), strict=True))
