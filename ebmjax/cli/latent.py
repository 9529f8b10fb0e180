"""`ebmjax latent`."""

import inspect
import math
import re
import sys
from typing import Annotated, Any

import typer

from ..errors import InputError
from . import options
from .options import option
from .output import check_outputs, print_json
from .study import Answers, Questions, View, as_text

app = typer.Typer(
    help="Fit models with hidden variables, by moments and EM.", no_args_is_help=True, rich_markup_mode=None
)

K = Annotated[
    str, typer.Option("-k", help="How many hidden states. A list or range compares by BIC.", metavar="3|1..5")
]
Starts = Annotated[
    int | None, option("EM's random starts, besides the moments'. Default: by the table's and model's sizes.", "N")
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


def _counts(text: str) -> Any:
    counts: list[int] = []
    for item in text.split(","):
        if not (match := re.fullmatch(r"\s*(\d{1,3})(?:(?:\.\.|-|:)(\d{1,3}))?\s*", item)):
            raise InputError(f"-k takes a number, a list such as 2,3 or a range such as 1..5; got {text!r}.")
        counts += range(int(match[1]), int(match[2] or match[1]) + 1)
    return counts[0] if text.strip().isdecimal() else counts


def _command(kind: str, summary: str) -> None:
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
        from ..io import read_table

        wanted = _counts(k)
        if lr_test and (isinstance(wanted, int) or len(set(wanted)) < 2):
            raise InputError("--lr-test compares each k with the one before it. Give a range, such as -k 1..4.")
        files = {"out": out, "states": states, "plot": plot, "report": report}
        check_outputs(files, [file])
        table = read_table(file, **options.layout(locals()), ragged=kind == "hmm")

        from .. import latent

        chosen = options.reading(table.names, columns, ignore, counts, weights, na, levels)
        chosen |= {"seed": seed, "max_steps": max_steps} | ({} if starts is None else {"starts": starts})
        design = options.dependence(clusters, strata, lags, small_sample)
        chosen |= {"y": options.column_names(features, table.names), **design} if kind == "classes" else {"time": time}
        result = (latent.fit_hmm if kind == "hmm" else latent.fit_classes)(table, wanted, id=id, **chosen)
        questions = Questions(check=check, bootstrap=bootstrap)
        _show(result, table, files, questions, lr_test, View(full=full), seed, as_json)

    # An HMM's sequences are taken as independent, and latent classes have no steps.
    foreign = (*options.dependence("", "", "", False), "features") if kind == "hmm" else ("time",)
    own = [parameter for parameter in inspect.signature(run).parameters.values() if parameter.name not in foreign]
    run.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    app.command(kind, help=summary)(run)


_command("classes", "Fit latent classes to a table. Rows with missing cells are used.")
_command("hmm", "Fit a hidden Markov model to a sequence in each row, or with --id and --time to a step in each row.")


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
    from .. import latent
    from ..io import read_table

    check_outputs({"out": out, "states": states}, [path, file])
    model = latent.read_graph(path)
    steps = str(latent.plan(model, estimator)) if moments or file is None else None
    if file is None:
        return print_json({"plan": str(steps).split("\n")}) if as_json else print(steps, flush=True)
    if steps:
        print(steps, file=sys.stderr, flush=True)
    table = read_table(file, **options.layout(locals()))
    chosen = options.reading(table.names, columns, None, counts, weights, na, levels)
    chosen |= {"marginals": marginals, "estimator": estimator, "moments": moments, "polish": polish, "seed": seed}
    chosen |= {"max_steps": max_steps} | ({} if starts is None else {"starts": starts})
    result = latent.fit_graph(model, table, **chosen)
    return _show(result, table, {"out": out, "states": states}, Questions(), None, View(), seed, as_json)


def _show(
    result: Any,
    table: Any,
    files: dict[str, str | None],
    questions: Questions,
    lr_test: int | None,
    view: View,
    seed: int,
    as_json: bool,
) -> None:
    from .. import plot
    from ..io.writing import write_csv
    from ..latent import Selection
    from ..latent.results import latent_kind
    from ..latent.selection import selection_rows
    from ..results.estimates import with_late_verdict

    best: Any = result.best if isinstance(result, Selection) else result
    se = bool(best.starts) and len(best.theta) <= 2000
    fit = with_late_verdict(best) if se else best
    texts = [fit.summary(se=se, notes=False, full=view.full)]
    answers = Answers(texts, _record(fit, fit.se if se else [math.nan] * len(fit.theta)), list(fit.notes), False)
    with answers.printed(as_json):
        if path := files.get("out"):
            fit.save(path)
        if path := files.get("states"):
            write_csv(path, *_states(fit, table))
        if latent_kind(fit) != "graph" and len(fit.shares) > 1:
            _add_classification(fit, answers)
        shown = fit
        if isinstance(result, Selection):
            shown = Selection(fits={k: fit if other is best else other for k, other in result.fits.items()})
            texts.insert(0, shown.summary(notes=False))
            shown = shown.tested(resamples=lr_test, seed=seed) if lr_test else shown
            texts[0], answers.record["selection"] = shown.summary(notes=False), selection_rows(shown)
            answers.note(shown.notes)
        questions.answer_all(fit, fit, seed, view, answers)
        if path := files.get("plot"):
            plot.profiles(fit, path)
        if path := files.get("report"):
            plot.report(shown, path, *answers.results)
    if not fit.converged:
        raise typer.Exit(3)


def _add_classification(fit: Any, answers: Answers) -> None:
    rows = fit.classification_table().reset_index().to_dict("records")
    answers.record |= {"shares": fit.shares.tolist(), "entropy": fit.entropy, "classification": rows}
    answers.texts.append(as_text(f"Classification, with an entropy of {fit.entropy:.3f}: the mean posteriors", rows))


def _record(fit: Any, errors: Any) -> dict[str, Any]:
    from ..latent.results import latent_kind

    rows = zip(fit.names, fit.theta, errors, fit.boundary.tolist(), strict=True)
    return {
        **{name: getattr(fit, name) for name in ("status", "n", "log_likelihood", "size", "aic", "bic", "device")},
        "hidden": dict(fit.graph.hidden) if latent_kind(fit) != "hmm" else {"state": len(fit.initial)},
        "coding": dict(fit.coding),
        "notes": fit.notes,
        "starts": [run._asdict() for run in fit.starts],
        "starts_at_best": fit.starts_at_best,
        "parameters": [dict(zip(("name", "estimate", "se", "boundary"), row, strict=True)) for row in rows],
    }


def _states(fit: Any, table: Any) -> tuple[list[str], Any]:
    """The header and the rows of `--states`. Ids and times come last, after the columns whose places never change."""
    from ..latent.hmm_fit import row_identifiers, sequence_cells
    from ..latent.results import latent_kind

    if latent_kind(fit) == "graph":
        frame = fit.predict(table)
    elif latent_kind(fit) != "hmm":
        frame = fit.posterior_table(table)
    else:
        import pandas as pd

        cells, paths = sequence_cells(fit, table), fit.predict(table)
        if cells.steps is None:
            frame = pd.DataFrame(paths, columns=[f"step{t + 1}" for t in range(paths.shape[1])])
        else:
            frame = pd.DataFrame({"state": paths[cells.steps.sequence, cells.steps.position]}, cells.steps.rows)
            frame = frame.reindex(range(len(table)), fill_value=-1)
        frame = frame.astype(object).where(frame >= 0)
        for name, labels in row_identifiers(cells).items():
            frame.insert(frame.shape[1], name + "_" * (name in frame), labels)
    return list(frame), frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
