"""`ebmjax fit`. Its helpers take the command's `arguments` as a mapping by name."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from ...errors import InputError
from ...limits import limits
from .. import cluster, lookup, options, parsing
from ..analyses import View
from ..fit_output import Files, show_fit, show_groups
from ..flags import flag_of
from ..options import option
from ..output import UNTRUSTWORTHY, check_outputs

if TYPE_CHECKING:
    from ...fitting.result.fit_errors import FitErrors

_ERRORS_NEED_FLAG = "With this many parameters, standard errors are computed only with --se."
_CHOSEN_ERRORS_ONLY = "There are too many parameters for all standard errors. For chosen ones, use --errors."
_ESTIMATORS = "pl, ml, rm, gsm, mpf, composite, power=ALPHA, nodewise, nonlocal, sml, or FILE.py:NAME for your own."
# The flags that report on edges, those that show a network, and those that need all the rows in memory.
_EDGE_FLAGS = ["edges", "corrected", "centrality", "predictability", "bootstrap", "stability"]
_NETWORK_FLAGS = {"centrality", "stability", "corrected", "edges", "plot", "report"}
_IN_MEMORY_FLAGS = ["predictability", "check", "bootstrap", "stability"]
# For each flag, the flags that cannot go with it, and the reason.
_CLASHES = {
    "by": ([*_EDGE_FLAGS, "wald", "errors", "criteria", "check", "out", "checkpoint", "spins"], "is for a single fit"),
    "spins": ([*_EDGE_FLAGS, "plot", "report"], "is for the states 0 and 1"),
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
    missing: Annotated[
        str, typer.Option(help="For incomplete rows: auto, drop, marginalize or skip.", metavar="HOW")
    ] = "auto",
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
    refit_by: Annotated[
        str | None, option("Refit the chosen graph by this estimator. To sample, use sml.", "NAME")
    ] = None,
    by: Annotated[str | None, option("Fit each group of this column, and compare them.", "COL")] = None,
    test: Annotated[str | None, option("How to compare groups: wald or permutation.", "NAME")] = None,
    permutations: Annotated[
        int | None, option("How many permutations compare the groups. Default: 1,000.", "N")
    ] = None,
    wald: Annotated[list[str] | None, option("Test that these parameters are all zero. Repeatable.", "A:B,A:C")] = None,
    errors: Annotated[
        list[str] | None, option("Give these parameters' errors, however large the model.", "A,A:B")
    ] = None,
    corrected: Annotated[bool, _flag("--corrected", "List the edges with Holm and false-discovery p-values.")] = False,
    criteria: Annotated[bool, _flag("--criteria", "Give composite-likelihood AIC and BIC.")] = False,
    centrality: Annotated[bool, _flag("--centrality", "Give each variable's centrality.")] = False,
    predictability: Annotated[
        bool, _flag("--predictability", "Say how well the other variables predict each one.")
    ] = False,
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
    arguments = dict(locals())
    _check_flags(arguments)
    files = Files(out, csv, edges, plot, report)
    check_outputs({**vars(files), "checkpoint": checkpoint}, [file, graph])
    table = _open_table(arguments)
    if not cluster.join(distributed):
        files = Files()

    chosen_model = lookup.find_model(model)
    chosen_estimator = _estimator(arguments)
    if (edges or corrected or centrality) and not _has_edges(chosen_model):
        raise InputError("--edges, --corrected and --centrality need a model with edges, such as ising or potts.")
    if (groups or standardised) and not _has_edges(chosen_model):
        raise InputError("--groups and --standardised need a model with edges, such as ising or ordinal.")
    view = View(parsing.parse_groups(groups, table.names), standardised, full)
    if isinstance(view.groups, dict):
        from ...analysis.networks.node_groups import node_groups

        node_groups(table.names, view.groups)  # This finds a misspelled column before the fit.
    keywords = {"estimator": chosen_estimator, **_fit_keywords(arguments, table.names)}

    result: Any
    if by is None:
        result = _fit_one(chosen_model, table, keywords, arguments, files, view)
    else:
        from ...analysis import compare_groups

        result = compare_groups(chosen_model, table, by, **_given(arguments, "test", "permutations"), **keywords)
        show_groups(result, arguments, files, view)
    from ...fitting.result.fit import ended_as_asked

    if not ended_as_asked(result):
        raise typer.Exit(UNTRUSTWORTHY)


def _given(arguments: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """The arguments of these names whose flags were given."""
    values = {name: arguments[name] for name in names}
    return {name: value for name, value in values.items() if not (value is None or value is False or value in ((), []))}


def _check_flags(arguments: Mapping[str, Any]) -> None:
    """Refuse a flag that would have no effect, or that would not do what the user expects."""
    given = _given(arguments, *arguments).keys()
    select = arguments["select"]
    has_lasso = select or arguments["l1"]
    is_nodewise = arguments["estimator"].lower() == "nodewise"
    # For each flag, whether what it needs is there, and what that is.
    requirements = {
        "gamma": (select == "ebic", "--select ebic"),
        "folds": (select not in (None, "ebic"), "--select cv"),
        "rule": (has_lasso and is_nodewise, "--estimator nodewise, and --select or --l1"),
        **dict.fromkeys(["refit", "refit_by"], (has_lasso, "--select or --l1")),
        **dict.fromkeys(["groups", "standardised"], (given & _NETWORK_FLAGS, "--centrality, --plot or --report")),
        **dict.fromkeys(["test", "permutations"], (arguments["by"], "--by")),
    }
    for name, (is_met, requirement) in requirements.items():
        if name in given and not is_met:
            raise InputError(f"{flag_of(name)} applies only with {requirement}.")
    for other, (names, reason) in _CLASHES.items():
        for name in names:
            if name in given and other in given:
                raise InputError(f"--{name} {reason}, so it cannot go with --{other}. Run it separately.")


def _open_table(arguments: Mapping[str, Any]) -> Any:
    """The table as a sheet in memory, or as a stream if it is large or `--stream` is given."""
    from ...io import read_table, stream
    from ...io.streams import is_large

    file = arguments["file"]
    keywords = parsing.file_keywords(arguments)
    if not arguments["stream"] and (arguments["transpose"] or not is_large(file)):
        return read_table(file, **keywords)
    for name in _IN_MEMORY_FLAGS:
        if arguments[name]:
            raise InputError(f"--{name} needs the table in memory, and this one is streamed. Use a part of it.")
    del keywords["sheet"], keywords["transpose"]
    return stream(file, **keywords)


def _estimator(arguments: Mapping[str, Any]) -> Any:
    """The estimator, within a `Lasso` if any of a lasso's flags is given."""
    estimator = lookup.find_estimator(arguments["estimator"])
    lasso = _given(arguments, "gamma", "folds", "rule", "refit")
    if arguments["refit_by"] is not None:
        lasso["refit"] = lookup.find_estimator(arguments["refit_by"])
    if not arguments["select"] and not lasso:
        return estimator
    from ...analysis import Lasso

    return Lasso(estimator, select=arguments["select"], **lasso)


def _fit_keywords(arguments: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """The keywords that `fit` and `compare_groups` share, for a table with these column names."""
    shape = {name: arguments[name] for name in ("hidden", "fields", "order", "gauge")}
    l2 = arguments["l2"]
    if arguments["l2_fields"] is not None:
        l2 = {"*": l2 or 0, "fields.*": arguments["l2_fields"]}
    unchanged = ("missing", "max_missing", "l1", "seed", "tol", "max_steps", "dtype", "devices", "checkpoint")
    return {
        "model_options": parsing.model_options(names, arguments["graph"], arguments["tied"], **shape),
        "y": parsing.column_names(arguments["features"], names),
        **parsing.table_keywords(arguments, names),
        **parsing.dependence_keywords(arguments),
        "l2": l2,
        **{name: arguments[name] for name in unchanged},
    }


def _fit_one(
    model: Any, table: Any, keywords: dict[str, Any], arguments: Mapping[str, Any], files: Files, view: View
) -> Any:
    """Fit the whole table, show the fit, and return it."""
    from ...api import fit
    from ...data.plausibility import suggesting_transposition

    se = arguments["se"]
    with suggesting_transposition(table):
        result = fit(model, table, **keywords, covariance=se)
    notes: list[str] = []
    if se is None:
        se = result.model.size <= limits().printed_error_parameters
        if not se and not arguments["errors"]:
            notes = _notes_on_omitted_errors(cast("FitErrors", result.errors))
    result = result.checked() if se else result
    show_fit(result, arguments, se, notes, files, view)
    return result


def _notes_on_omitted_errors(errors: "FitErrors") -> list[str]:
    """How to get the standard errors that were not printed. There is no note if the fit has none to give."""
    size = errors.hessian_size
    if not size:
        return []
    return [_ERRORS_NEED_FLAG if size <= limits().covariance_parameters else _CHOSEN_ERRORS_ONLY]


def _has_edges(model: Any) -> bool:
    """True for a pairwise model or its name. An unknown name passes, so that `fit` can report it."""
    from ...models import BUILT_IN
    from ...models.builtin.pairwise import Pairwise

    kind = BUILT_IN.get(model.lower(), Pairwise) if isinstance(model, str) else type(model)
    return issubclass(kind, Pairwise)
