"""`ebmjax fit`."""

from typing import Annotated, Any

import typer

from ..errors import InputError
from ..limits import limits
from . import cluster, options
from .options import option
from .output import check_outputs
from .study import Files, Questions, View, show_fit, show_groups

_NO_ERRORS_UNASKED = "With this many parameters, standard errors are computed only with --se."
_CHOSEN_ERRORS_ONLY = "There are too many parameters for all standard errors. For chosen ones, use --errors."
_ESTIMATORS = "pl, ml, rm, gsm, mpf, composite, power=ALPHA, nodewise, nonlocal, sml, or FILE.py:NAME for your own."
_OF_EDGES = ["edges", "corrected", "centrality", "predictability", "bootstrap", "stability"]
_OF_NETWORKS = {"centrality", "stability", "corrected", "edges", "plot", "report"}
_CLASHES = {
    "by": ([*_OF_EDGES, "wald", "errors", "criteria", "check", "out", "checkpoint", "spins"], "is for a single fit"),
    "spins": ([*_OF_EDGES, "plot", "report"], "is for the states 0 and 1"),
    "stream": (["sheet", "transpose", "by"], "needs the table in memory"),
}


def _flag(name: str, text: str, metavar: str | None = None) -> Any:
    """An option with its name spelled out. Some versions of Typer would call `csv` with the metavar CSV `--CSV`."""
    return typer.Option(name, help=text, metavar=metavar, show_default=False)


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
    clusters: options.Clusters = None,
    strata: options.Strata = None,
    lags: options.Lags = None,
    small_sample: options.SmallSample = False,
    na: options.Na = None,
    levels: options.Levels = None,
    missing: Annotated[str, typer.Option(help="For incomplete rows: drop or marginalize.", metavar="HOW")] = "drop",
    max_missing: Annotated[int | None, option("The most cells to sum out of a row. Default: 8 if binary.", "N")] = None,
    header: options.Header = None,
    delimiter: options.Delimiter = None,
    skip: options.Skip = 0,
    sheet: options.Worksheet = None,
    header_rows: options.HeaderRows = None,
    checkboxes: options.Checkboxes = None,
    transpose: options.Transpose = False,
    l2: options.L2 = None,
    l2_fields: Annotated[float | None, option("Penalise the fields by X·‖θ‖².", "X")] = None,
    l1: Annotated[float | None, option("Penalise all parameters but the fields by X·Σ|θ|.", "X")] = None,
    select: Annotated[
        str | None, option("Choose a sparse model along a lasso path: ebic, cv or cv-1se.", "HOW")
    ] = None,
    gamma: Annotated[float | None, option("EBIC's γ. Default: 0.25.", "X")] = None,
    folds: Annotated[int | None, option("Cross-validation's folds. Default: 10.", "N")] = None,
    rule: Annotated[
        str | None, _flag("--rule", "Whether a nodewise edge needs both slopes (and) or either (or).", "RULE")
    ] = None,
    refit: Annotated[bool, _flag("--refit", "Fit the chosen graph again without the lasso.")] = False,
    refit_by: Annotated[str | None, option("Refit it by this estimator. To sample from it, take sml.", "NAME")] = None,
    by: Annotated[str | None, option("Fit each group of this column, and compare them.", "COL")] = None,
    test: Annotated[str | None, option("How to compare groups: wald or permutation.", "NAME")] = None,
    permutations: Annotated[int | None, option("How many. Default: 1,000.", "N")] = None,
    wald: Annotated[list[str] | None, option("Test that these parameters are all zero. Repeatable.", "A:B,A:C")] = None,
    errors: Annotated[
        list[str] | None, option("Give these parameters' errors, however large the model.", "A,A:B")
    ] = None,
    corrected: Annotated[bool, _flag("--corrected", "List the edges with Holm and false-discovery p-values.")] = False,
    criteria: Annotated[bool, _flag("--criteria", "Give composite-likelihood AIC and BIC.")] = False,
    centrality: Annotated[bool, _flag("--centrality", "Give each variable's centrality.")] = False,
    predictability: Annotated[bool, _flag("--predictability", "Say how well the others predict each one.")] = False,
    standardised: Annotated[
        bool | None, option("Scale edges by their columns' deviations, in centrality, figures and --edges.")
    ] = None,
    groups: Annotated[
        list[str] | None, option("Group variables, for colors and bridges. Repeatable; or prefix.", "NAME=A..B")
    ] = None,
    check: options.Check = False,
    bootstrap: options.Bootstrap = None,
    stability: Annotated[bool, _flag("--stability", "Give the case-dropping stability of strength.")] = False,
    seed: options.Seed = 0,
    tol: options.Tol = None,
    max_steps: options.MaxSteps = None,
    dtype: options.Dtype = None,
    stream: Annotated[bool, _flag("--stream", "Read FILE in pieces. It may then be a folder or a pattern.")] = False,
    devices: options.Devices = None,
    distributed: options.Distributed = False,
    checkpoint: options.Checkpoint = None,
    se: Annotated[bool | None, option("Compute standard errors. Default: up to 6,000 parameters.")] = None,
    spins: Annotated[bool, typer.Option("--spins", help="Show an Ising model for spins of ±1.")] = False,
    full: options.Full = False,
    as_json: options.Json = False,
    out: Annotated[str | None, option("Save the fit to this file.", "FIT")] = None,
    csv: Annotated[str | None, _flag("--csv", "Write the printed table to this file.", "CSV")] = None,
    edges: Annotated[str | None, option("Write the edges to a csv or graphml file.", "FILE")] = None,
    plot: Annotated[str | None, option("Draw the network to a png, pdf or svg file.", "PNG")] = None,
    report: options.Report = None,
) -> None:
    """Fit a model to a table, and print its estimates with sandwich standard errors."""
    from ..results.estimates import uncertainty_of, with_late_verdict

    _check_flags(flags := dict(locals()))
    from .. import io
    from ..data.plausibility import suggesting_transposition
    from ..io.streams import is_large

    files = Files(out, csv, edges, plot, report)
    questions = Questions(wald, errors, corrected, criteria, centrality, predictability, check, bootstrap, stability)
    lasso = {name: flags[name] for name in ("gamma", "folds", "rule", "refit") if _given(flags[name])}
    lasso |= {} if refit_by is None else {"refit": options.find_estimator(refit_by)}
    comparing = {name: flags[name] for name in ("test", "permutations") if _given(flags[name])}
    check_outputs({**vars(files), "checkpoint": checkpoint}, [file, graph])
    layout = options.layout(flags)
    if stream or (is_large(file) and not transpose):
        if needy := [
            name for name in questions.asked() if name in ("predictability", "check", "bootstrap", "stability")
        ]:
            raise InputError(f"--{needy[0]} needs the table in memory, and this one is streamed. Use a part of it.")
        del layout["sheet"], layout["transpose"]
        table: Any = io.stream(file, **layout)
    else:
        table = io.read_table(file, **layout)
    files = files if cluster.join(distributed) else Files(None, None, None, None, None)

    from ..api import fit

    built, method = options.find_model(model), options.find_estimator(estimator)
    if (edges or corrected or centrality) and not _has_edges(built):
        raise InputError("--edges, --corrected and --centrality need a model with edges, such as ising or potts.")
    if (groups or standardised) and not _has_edges(built):
        raise InputError("--groups and --standardised need a model with edges, such as ising or ordinal.")
    view = View(options.parse_groups(groups, table.names), standardised, full)
    if isinstance(view.groups, dict):
        from ..analysis.nodes import node_groups

        node_groups(table.names, view.groups)  # a misspelled column is found before the fit
    if select or lasso:
        from ..analysis import Lasso

        method = Lasso(method, select=select, **lasso)
    shape = {"hidden": hidden, "fields": fields, "order": order, "gauge": gauge}
    settings: dict[str, Any] = {
        "estimator": method,
        "model_options": options.model_options(table.names, graph, tied, **shape),
        "y": options.column_names(features, table.names),
        **options.reading(table.names, columns, ignore, counts, weights, na, levels),
        **options.dependence(clusters, strata, lags, small_sample),
        "missing": missing,
        "max_missing": max_missing,
        "l2": l2 if l2_fields is None else {"*": l2 or 0, "fields.*": l2_fields},
        "l1": l1,
        **{name: flags[name] for name in ("seed", "tol", "max_steps", "dtype", "devices", "checkpoint")},
    }
    result: Any
    if by is not None:
        from ..analysis import compare_groups

        result = compare_groups(built, table, by, **comparing, **settings)
        show_groups(result, model, se is not False, files, view, as_json)
    else:
        with suggesting_transposition(table):
            result = fit(built, table, **settings, covariance=se)
        notes = []
        if se is None:
            se = result.model.size <= limits().printed_error_parameters
            if not se and not errors and (size := uncertainty_of(result).hessian_size):
                notes.append(_NO_ERRORS_UNASKED if size <= limits().covariance_parameters else _CHOSEN_ERRORS_ONLY)
        result = with_late_verdict(result) if se else result
        show_fit(result, model, bool(se), spins, notes, questions, files, view, as_json)
    if not result.converged:
        raise typer.Exit(3)


def _given(value: Any) -> bool:
    return value is not None and value is not False and value not in ((), [])


def _check_flags(flags: dict[str, Any]) -> None:
    """Refuse a flag that would have no effect, or another than the user expects."""
    given, select = {name for name, value in flags.items() if _given(value)}, flags["select"]
    sparse = select or flags["l1"]
    needs = {
        "gamma": (select == "ebic", "--select ebic"),
        "folds": (select not in (None, "ebic"), "--select cv"),
        "rule": (sparse and flags["estimator"].lower() == "nodewise", "--estimator nodewise, and --select or --l1"),
        **dict.fromkeys(["refit", "refit_by"], (sparse, "--select or --l1")),
        **dict.fromkeys(["groups", "standardised"], (given & _OF_NETWORKS, "--centrality, --plot or --report")),
        **dict.fromkeys(["test", "permutations"], (flags["by"], "--by")),
    }
    for name, (met, other) in needs.items():
        if name in given and not met:
            raise InputError(f"--{name.replace('_', '-')} applies only with {other}.")
    for other, (names, reason) in _CLASHES.items():
        for name in names if other in given else ():
            if name in given:
                raise InputError(f"--{name} {reason}, so it cannot go with --{other}. Run it separately.")


def _has_edges(model: Any) -> bool:
    from ..models import BUILT_IN
    from ..models.builtin.pairwise import Pairwise

    return issubclass(BUILT_IN.get(model.lower(), Pairwise) if isinstance(model, str) else type(model), Pairwise)
