"""`ebmjax latent classes`, `ebmjax latent hmm` and `ebmjax latent graph`."""

import inspect
import math
import re
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from ...errors import InputError
from .. import options, parsing
from ..analyses import Request, View, run_analyses
from ..options import option
from ..output import UNTRUSTWORTHY, Printout, check_outputs, frame_rows, print_json, rows_of, table_text

_MOST_PARAMETERS_WITH_ERRORS = 2000
# The options that each command lacks. An HMM's sequences are taken as independent, and latent classes have no steps.
_ABSENT_OPTIONS = {"hmm": ("clusters", "strata", "lags", "small_sample", "features"), "classes": ("time",)}

app = typer.Typer(
    help="Fit models with hidden variables, by moments and EM.", no_args_is_help=True, rich_markup_mode=None
)

K = Annotated[
    str, typer.Option("-k", help="How many hidden states. A list or range compares by BIC.", metavar="3|1..5")
]
Starts = Annotated[
    int | None, option("EM's random starts, besides the moment estimate. Default: more for a smaller problem.", "N")
]
MaxSteps = Annotated[int | None, option("The most EM steps from one start.", "N")]
Out = Annotated[str | None, option("Save the fit to this file.", "FIT")]
Plot = Annotated[str | None, option("Draw the profiles to a png, pdf or svg file.", "PNG")]
Id = Annotated[
    str | None,
    typer.Option("--id", help="The column that names each row, or in a long table its sequence.", metavar="COLUMN"),
]
Time = Annotated[
    str | None, typer.Option("--time", help="In a long table, the column that orders the steps.", metavar="COLUMN")
]
LrTest = Annotated[
    int | None,
    typer.Option(help="Test each k against the one before it, on N drawn tables, such as 99.", metavar="N", min=1),
]
States = Annotated[
    str | None, option("Write each row's most probable hidden states here, with its id and time.", "CSV")
]


def _parse_k(text: str) -> int | list[int]:
    """The value of `-k`: one number of hidden states, or a list of them."""
    counts: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,3})(?:(?:\.\.|-|:)(\d{1,3}))?\s*", item)
        if not match:
            raise InputError(f"-k takes a number, a list such as 2,3 or a range such as 1..5; got {text!r}.")
        counts += range(int(match[1]), int(match[2] or match[1]) + 1)
    return counts[0] if text.strip().isdecimal() else counts


def _add_command(kind: str, summary: str) -> None:
    """Add the command `classes` or `hmm`. The two share most of their options."""

    def run(
        file: options.File,
        k: K,
        id: Id = None,
        time: Time = None,
        features: options.Features = None,
        columns: options.Columns = None,
        ignore: options.Ignore = None,
        counts: options.Counts = None,
        weights: options.Weights = None,
        clusters: options.Clusters = None,
        strata: options.Strata = None,
        lags: options.Lags = None,
        small_sample: options.SmallSample = False,
        na: options.Na = None,
        levels: options.Levels = None,
        header: options.Header = None,
        delimiter: options.Delimiter = None,
        skip: options.Skip = 0,
        sheet: options.Worksheet = None,
        header_rows: options.HeaderRows = None,
        checkboxes: options.Checkboxes = None,
        transpose: options.Transpose = False,
        starts: Starts = None,
        max_steps: MaxSteps = None,
        lr_test: LrTest = None,
        check: options.Check = False,
        bootstrap: options.Bootstrap = None,
        seed: options.Seed = 0,
        full: options.Full = False,
        as_json: options.Json = False,
        out: Out = None,
        plot: Plot = None,
        report: options.Report = None,
        states: States = None,
    ) -> None:
        arguments = dict(locals())
        from ...io import read_table

        state_counts = _parse_k(k)
        if lr_test and (isinstance(state_counts, int) or len(set(state_counts)) < 2):
            raise InputError("--lr-test compares each k with the one before it. Give a range, such as -k 1..4.")
        check_outputs({"out": out, "states": states, "plot": plot, "report": report}, [file])
        table = read_table(file, **parsing.file_keywords(arguments), ragged=kind == "hmm")

        from ... import latent

        keywords = _shared_keywords(arguments, table.names)
        if kind == "hmm":
            result = latent.fit_hmm(table, state_counts, id=id, time=time, **keywords)
        else:
            keywords |= parsing.dependence_keywords(arguments)
            y = parsing.column_names(features, table.names)
            result = latent.fit_classes(table, state_counts, id=id, y=y, **keywords)
        _show(result, table, arguments)

    parameters = inspect.signature(run).parameters.values()
    offered = [parameter for parameter in parameters if parameter.name not in _ABSENT_OPTIONS[kind]]
    run.__signature__ = inspect.Signature(offered)  # type: ignore[attr-defined]
    app.command(kind, help=summary)(run)


_add_command("classes", "Fit latent classes to a table. Rows with missing cells are used.")
_add_command(
    "hmm", "Fit a hidden Markov model to a sequence in each row, or with --id and --time to a step in each row."
)


@app.command("graph")
def graph(
    path: Annotated[str, typer.Argument(metavar="GRAPH", help="A TOML file: hidden, observed, edges, directed, tied.")],
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help="The table. Without it, show the plan.")] = None,
    columns: options.Columns = None,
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
    marginals: Annotated[str, typer.Option(help="composite or pseudoinverse.", metavar="NAME")] = "composite",
    estimator: Annotated[str, typer.Option(help="For an undirected graph: ml, pl or auto.", metavar="NAME")] = "auto",
    moments: Annotated[bool, typer.Option(help="Start from the moments. Without, EM runs alone.")] = True,
    polish: Annotated[bool | None, option("Run EM. Default: where it is quick.")] = None,
    starts: Starts = None,
    max_steps: MaxSteps = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    out: Out = None,
    states: States = None,
) -> None:
    """Show how moments identify a graph of hidden and observed variables, and fit it to a table."""
    arguments = dict(locals())
    from ... import latent
    from ...io import read_table

    check_outputs({"out": out, "states": states}, [path, file])
    model = latent.read_graph(path)
    if file is None:
        plan = str(latent.plan(model, estimator))
        if as_json:
            print_json({"plan": plan.split("\n")})
        else:
            print(plan, flush=True)
        return
    if moments:
        print(latent.plan(model, estimator), file=sys.stderr, flush=True)
    table = read_table(file, **parsing.file_keywords(arguments))
    keywords = _shared_keywords(arguments, table.names)
    result = latent.fit_graph(
        model, table, marginals=marginals, estimator=estimator, moments=moments, polish=polish, **keywords
    )
    _show(result, table, arguments)


def _shared_keywords(arguments: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """The keywords that all three latent fits take, for a table with these column names."""
    keywords = parsing.table_keywords(arguments, names)
    keywords |= {"seed": arguments["seed"], "max_steps": arguments["max_steps"]}
    return keywords | parsing.without_none(starts=arguments["starts"])


def _show(result: Any, table: Any, arguments: Mapping[str, Any]) -> None:
    """Print a latent fit, or a selection and its best fit. Run the analyses and write the files that were asked for."""
    from ... import plot
    from ...io.writing import write_csv
    from ...latent import GraphFit, Selection

    view = View(full=arguments.get("full", False))
    best: Any = result.best if isinstance(result, Selection) else result
    se = bool(best.starts) and len(best.theta) <= _MOST_PARAMETERS_WITH_ERRORS  # Moments alone give no errors.
    fit = best.checked() if se else best
    summary = fit.summary(se=se, notes=False, full=view.full)
    printout = Printout([summary], _record(fit, fit.se if se else [math.nan] * len(fit.theta)), list(fit.notes))
    with printout.printed_at_end(arguments["as_json"]):
        if path := arguments["out"]:
            fit.save(path)
        if path := arguments["states"]:
            write_csv(path, *_states(fit, table))
        if not isinstance(fit, GraphFit) and len(fit.shares) > 1:
            _add_classification(fit, printout)
        reported = fit
        if isinstance(result, Selection):
            selection = Selection(fits={k: fit if other is best else other for k, other in result.fits.items()})
            reported = _add_selection(selection, arguments["lr_test"], arguments["seed"], printout)
        run_analyses(arguments, Request(fit, fit, arguments["seed"], view), printout)
        if path := arguments.get("plot"):
            plot.profiles(fit, path)
        if path := arguments.get("report"):
            plot.report(reported, path, *printout.results)
    if not fit.converged:
        raise typer.Exit(UNTRUSTWORTHY)


def _add_selection(selection: Any, resamples: int | None, seed: int, printout: Printout) -> Any:
    """Put the comparison of the numbers of states first in the printout, with its tests if asked for, and return it."""
    from ...latent.results.selection import selection_rows

    printout.texts.insert(0, selection.summary(notes=False))  # This is still printed if the tests fail.
    if resamples:
        selection = selection.tested(resamples=resamples, seed=seed)
        printout.texts[0] = selection.summary(notes=False)
    printout.record["selection"] = selection_rows(selection)
    printout.add_notes(selection.notes)
    return selection


def _add_classification(fit: Any, printout: Printout) -> None:
    rows = frame_rows(fit.classification_table())
    printout.record |= {"shares": fit.shares.tolist(), "entropy": fit.entropy, "classification": rows}
    title = f"Classification, with an entropy of {fit.entropy:.3f}: the mean posteriors"
    printout.texts.append(table_text(title, rows))


def _record(fit: Any, errors: Any) -> dict[str, Any]:
    from ...latent import HMMFit

    parameters = {"name": fit.names, "estimate": fit.theta, "se": errors, "boundary": fit.boundary.tolist()}
    return {
        **{name: getattr(fit, name) for name in ("status", "n", "log_likelihood", "size", "aic", "bic", "device")},
        "hidden": {"state": len(fit.initial)} if isinstance(fit, HMMFit) else dict(fit.graph.hidden),
        "coding": dict(fit.coding),
        "notes": fit.notes,
        "starts": [run._asdict() for run in fit.starts],
        "starts_at_best": fit.starts_at_best,
        "parameters": rows_of(parameters),
    }


def _states(fit: Any, table: Any) -> tuple[list[str], Any]:
    """The header and the rows of `--states`. Ids and times come last, after the columns whose places never change."""
    from ...latent import GraphFit, HMMFit

    if isinstance(fit, GraphFit):
        frame = fit.predict(table)
    elif isinstance(fit, HMMFit):
        frame = _hmm_states(fit, table)
    else:
        frame = fit.posterior_table(table)
    return list(frame), frame.astype(object).where(frame.notna(), None).to_numpy().tolist()


def _hmm_states(fit: Any, table: Any) -> Any:
    """The most probable states, as a DataFrame with a row for each of the table's rows, whether wide or long."""
    import pandas as pd

    from ...latent.results.hmm_fit import row_identifiers, sequence_cells

    cells = sequence_cells(fit, table)
    paths = fit.predict(table)
    if cells.steps is None:
        frame = pd.DataFrame(paths, columns=[f"step{t + 1}" for t in range(paths.shape[1])])
    else:
        frame = pd.DataFrame({"state": paths[cells.steps.sequence, cells.steps.position]}, cells.steps.rows)
        frame = frame.reindex(range(len(table)), fill_value=-1)
    frame = frame.astype(object).where(frame >= 0)
    for name, labels in row_identifiers(cells).items():
        frame.insert(frame.shape[1], f"{name}_" if name in frame else name, labels)
    return frame
