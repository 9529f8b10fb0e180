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
from .output import check_outputs, plain, print_json, print_notes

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
    str | None, typer.Option("--id", help="In a long table, the column that names the sequence.", metavar="COLUMN")
]
Time = Annotated[
    str | None, typer.Option("--time", help="In a long table, the column that orders the steps.", metavar="COLUMN")
]
States = Annotated[str | None, option("Write each row's most probable hidden states here.", "CSV")]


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
        seed: options.Seed = 0,
        as_json: options.Json = False,
        out: Out = None,
        plot: Plot = None,
        states: States = None,
    ) -> None:
        from ..data import read_table

        wanted = _counts(k)
        check_outputs({"out": out, "states": states, "plot": plot}, [file])
        table = read_table(file, **options.layout(locals()), ragged=kind == "hmm")

        from .. import latent

        chosen = options.reading(table.names, columns, ignore, counts, weights, na, levels)
        chosen |= {"seed": seed, "max_steps": max_steps} | ({} if starts is None else {"starts": starts})
        design = options.dependence(clusters, strata, lags, small_sample)
        chosen |= design if kind == "classes" else {"id": id, "time": time}
        result = (latent.fit_hmm if kind == "hmm" else latent.fit_classes)(table, wanted, **chosen)
        _report(result, table, as_json, out, states, plot)

    # An HMM's sequences are taken as independent, and latent classes have no steps.
    foreign = options.dependence("", "", "", False) if kind == "hmm" else ("id", "time")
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
    from ..data import read_table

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
    return _report(latent.fit_graph(model, table, **chosen), table, as_json, out, states)


def _report(
    result: Any, table: Any, as_json: bool, out: str | None, states: str | None, plot: str | None = None
) -> None:
    from ..data.container import write_csv
    from ..latent import Selection
    from ..plot import profiles

    selection = result if isinstance(result, Selection) else None
    fit: Any = result if selection is None else selection.best
    se = bool(fit.starts) and len(fit.theta) <= 2000
    fit = fit._checked() if se else fit
    if selection is not None:
        selection = Selection(
            fits={k: fit if other is selection.best else other for k, other in selection.fits.items()}
        )
    errors = fit.se if se else [math.nan] * len(fit.theta)
    try:
        if out is not None:
            fit.save(out)
        if states is not None:
            write_csv(states, *_states(fit, table))
        if plot is not None:
            profiles(fit, plot)
    finally:  # a full disk must not cost the printed result too
        if as_json:
            print_json(plain(_record(fit, errors) | ({} if selection is None else {"selection": selection._digest()})))
        else:
            tables = [] if selection is None else [selection.summary()]
            print(*tables, fit.summary(se=se, notes=False), sep="\n\n", flush=True)
        print_notes(fit.notes)
    if not fit.converged:
        raise typer.Exit(3)


def _record(fit: Any, errors: Any) -> dict[str, Any]:
    rows = zip(fit.names, fit.theta, errors, fit.boundary.tolist(), strict=True)
    return {
        **{name: getattr(fit, name) for name in ("status", "n", "log_likelihood", "size", "aic", "bic", "device")},
        "hidden": dict(fit.graph.hidden) if fit._kind != "hmm" else {"state": len(fit.initial)},
        "coding": dict(fit.coding),
        "notes": fit.notes,
        "starts": [run._asdict() for run in fit.starts],
        "starts_at_best": fit.starts_at_best,
        "parameters": [dict(zip(("name", "estimate", "se", "boundary"), row, strict=True)) for row in rows],
    }


def _states(fit: Any, table: Any) -> tuple[list[str], Any]:
    if fit._kind == "classes":
        p = fit.posteriors(table)
        return ["class", *(f"p{h}" for h in range(p.shape[1]))], ([int(row.argmax()), *row.tolist()] for row in p)
    found = fit.predict(table)
    if fit._kind == "graph":
        return list(found), found.to_numpy().tolist()
    if (steps := fit._cells(table).steps) is not None:
        states: list[int | None] = [None] * len(table)
        for row, state in zip(steps.rows, found[steps.sequence, steps.position].tolist(), strict=True):
            states[row] = None if state < 0 else state
        return ["state"], ([state] for state in states)
    return [f"step{t + 1}" for t in range(found.shape[1])], (
        [None if h < 0 else h for h in row] for row in found.tolist()
    )
