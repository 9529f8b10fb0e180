"""Options that commands share, and their parsing."""

import csv
import runpy
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from ..errors import InputError

_MOST_SITES = 1000


def option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


MODELS = "ising, potts, ordinal, crf, rbm, boltzmann, kpairwise, three-site, or FILE.py:NAME for your own."
_ESTIMATORS = "Any of ml, pl, rm, gsm, mpf, composite, power=ALPHA, or FILE.py:NAME for your own."

ModelName = Annotated[str, typer.Option(help=MODELS, metavar="NAME")]
Estimators = Annotated[list[str] | None, typer.Option("--estimators", "--estimator", help=_ESTIMATORS, metavar="A,B")]
Features = Annotated[list[str] | None, option("Covariates, the columns of y. Text becomes indicators.", "A,B")]
Hidden = Annotated[int | None, option("An RBM's number of hidden units.", "N")]
Fields = Annotated[bool | None, option("Whether an RBM's visible sites have fields. Default: they do.")]
Order = Annotated[int | None, option("A Boltzmann machine's order.", "N")]
Graph = Annotated[str | None, option("Couple only these pairs: two column names a line.", "FILE")]
Tied = Annotated[str | None, option("Share one value among all fields, couplings or both.", "WHAT")]
Sites = Annotated[int | None, option("A built-in model's number of sites. Default: 4.", "N")]
States = Annotated[int | None, option("The states per site of a Potts or ordinal model. Default: 3.", "N")]
FeatureCount = Annotated[int | None, option("A conditional model's number of features. Default: 2.", "N")]
L2 = Annotated[float | None, option("Penalise all parameters but the fields by X·‖θ‖².", "X")]
Sweeps = Annotated[int, typer.Option(help="Gibbs sweeps of burn-in.", metavar="N")]
File = Annotated[
    str, typer.Argument(metavar="FILE", help="CSV, TSV, xlsx, npy, SPSS, Stata or Parquet; - for standard input.")
]
Columns = Annotated[list[str] | None, option("The columns to model, in order. A..B is a range.", metavar="A,B")]
Ignore = Annotated[list[str] | None, option("Columns to leave out.", metavar="A,B")]
Counts = Annotated[str | None, option("The column that says how often each row occurs.", metavar="COL")]
Weights = Annotated[str | None, option("The column of sampling weights.", metavar="COL")]
Clusters = Annotated[str | None, option("The column that labels groups of rows that may be dependent.", "COL")]
Strata = Annotated[str | None, option("The column of sampling strata.", "COL")]
Lags = Annotated[str | None, option("For rows in time order, the lags that the errors span.", "N|auto")]
SmallSample = Annotated[bool, typer.Option("--small-sample", help="Widen the errors by a small-sample factor.")]
Na = Annotated[list[str] | None, option("More values that mean missing. Repeatable.", metavar="[COL=]9,-99")]
Levels = Annotated[list[str] | None, option("Labels in the order of their states. Repeatable.", metavar="[COL=]A,B")]
Header = Annotated[bool | None, option("Whether the first line holds names. Default: tell from the content.")]
HeaderRows = Annotated[int | None, option("How many rows the header has. The first holds the names.", "N")]
Checkboxes = Annotated[list[str] | None, option("Columns where a blank means not ticked. A..B is a range.", "A,B")]
Transpose = Annotated[bool, typer.Option("--transpose", help="The file has a row per variable.")]
Delimiter = Annotated[str | None, option("The character between cells, or tab, or space.", metavar="CHAR")]
Skip = Annotated[int, typer.Option(help="Lines to pass over first.", min=0, metavar="N", show_default=False)]
Worksheet = Annotated[str | None, option("The worksheet of an xlsx file.", metavar="NAME")]
Saved = Annotated[str, typer.Argument(metavar="FIT", help="A file written by `fit --out`.")]
OwnModel = Annotated[str | None, option("Your own model, if the fit used one.", metavar="FILE.py:NAME")]
Seed = Annotated[int, typer.Option(help="The seed of all random choices.", metavar="N")]
Dtype = Annotated[str | None, option("float64 or float32.", "NAME")]
Tol = Annotated[float | None, option("The Newton decrement at which to stop.", "X")]
MaxSteps = Annotated[int | None, option("The most solver steps.", "N")]
Devices = Annotated[int | None, option("How many of this machine's devices to use. Default: all.", "N")]
Distributed = Annotated[bool, typer.Option("--distributed", help="Share the work with the job's other processes.")]
Checkpoint = Annotated[str | None, option("Keep the solver's state here, and resume from it.", "FILE")]
Full = Annotated[bool, typer.Option("--full", help="List every parameter with its interval, however long.")]
Check = Annotated[bool, typer.Option("--check", help="Compare the table with rows drawn from the fit.")]
Bootstrap = Annotated[int | None, typer.Option(help="Repeat the fit on N resamples.", metavar="N", min=2)]
Report = Annotated[str | None, option("Write one page with the figures, tables and notes.", "HTML")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def split(values: list[str] | None, whole: Any = ()) -> list[str] | None:
    """The items of a repeatable, comma-separated option. A value that is itself among `whole` stays in one piece."""
    if values is None:
        return None
    return [item for value in values for item in ([value] if value in whole else next(csv.reader([value]), []))]


def layout(given: Mapping[str, Any]) -> dict[str, Any]:
    """`read_table`'s keywords, from a command's arguments by name."""
    plain = ("header", "header_rows", "delimiter", "skip", "sheet", "transpose")
    return {name: given[name] for name in plain} | {"checkboxes": split(given["checkboxes"])}


def _column_and_value(value: str, names: list[str]) -> tuple[str, str] | None:
    """COL=VALUE in two. A column's own name may hold an equals sign, as REDCap's do."""
    fitting = [name for name in names if value.casefold().startswith(f"{name.casefold()}=")]
    if not fitting:
        return None
    length = max(map(len, fitting))
    return value[:length], value[length + 1 :]


def parse_na(values: list[str] | None, names: list[str]) -> Any:
    """A list of codes, or a mapping by column if some are for one column."""
    codes: dict[str, list[str]] = {}
    for value in values or ():
        name, listed = _column_and_value(value, names) or ("*", value)
        codes.setdefault(name, []).extend(split([listed]) or ())
    return codes if codes.keys() - {"*"} else codes.get("*")


def parse_levels(values: list[str] | None, names: list[str]) -> Any:
    if not values:
        return None
    parts = [value.partition("=") for value in values]
    for place, value in enumerate(values):
        if own := _column_and_value(value, names):
            parts[place] = (own[0], "=", own[1])
    if len(values) == 1 and (not parts[0][1] or "," in parts[0][0]) and parts[0][0] not in names:
        return split(values)
    if not all(mark for _, mark, _ in parts):
        raise InputError("Give --levels once for all columns (--levels no,yes), or per column (--levels sex=m,f).")
    return {name: split([labels]) for name, _, labels in parts}


def parse_groups(values: list[str] | None, names: list[str]) -> Any:
    """`prefix`, or a mapping from each group to its columns."""
    if not values or values == ["prefix"]:
        return "prefix" if values else None
    groups: dict[str, list[str]] = {}
    for value in values:
        name, mark, members = value.partition("=")
        if not mark or not members:
            raise InputError(f"--groups takes NAME=A,B or NAME=A..B for each group, or prefix; got {value!r}.")
        groups.setdefault(name, []).extend(column_names([members], names) or ())
    return groups


def column_names(values: list[str] | None, names: list[str]) -> list[str] | None:
    """Like `split`, and FIRST..LAST stands for those columns and all between."""
    from ..data.columns import with_ranges

    items = split(values, names)
    return None if items is None else with_ranges(items, names)


def reading(
    names: list[str], columns: Any, ignore: Any, counts: Any, weights: Any, na: Any, levels: Any
) -> dict[str, Any]:
    """`fit`'s keywords about a table with these column names."""
    chosen = {"columns": columns, "ignore": ignore}
    roles = {role: column_names(values, names) for role, values in chosen.items()}
    return {
        **roles,
        "counts": counts,
        "weights": weights,
        "na": parse_na(na, names),
        "levels": parse_levels(levels, names),
    }


def dependence(clusters: str | None, strata: str | None, lags: str | None, small_sample: bool) -> dict[str, Any]:
    """`fit`'s keywords about how the rows depend on each other."""
    span = int(lags) if lags and lags.isdecimal() else lags
    return {"clusters": clusters, "strata": strata, "lags": span, "small_sample": small_sample}


def model_options(names: list[str], graph: str | None, tied: str | None, **others: Any) -> dict[str, Any]:
    from ..io.edge_lists import read_graph

    chosen = {**others, "graph": graph and read_graph(graph, names), "tied": tied == "both" or tied}
    return {name: value for name, value in chosen.items() if value is not None}


def _from_file(name: str, kind: type) -> Any:
    """A built-in's name as it is, or for FILE.py:NAME the object that the file defines."""
    path, _, variable = name.rpartition(":")
    if not path.endswith(".py"):
        return name
    try:
        found = runpy.run_path(path).get(variable)
    except InputError:
        raise
    except Exception as error:  # the user's own code
        raise InputError(f"Running {path!r} failed: {type(error).__name__}: {error}") from None
    if not isinstance(found, kind):
        raise InputError(f"{path!r} defines no {kind.__name__} called {variable!r}.")
    return found


def find_model(name: str) -> Any:
    from ..models import Model

    return _from_file(name, Model)


def find_estimator(name: str) -> Any:
    from ..estimators import Estimator

    return _from_file(name, Estimator)


def find_estimators(values: list[str] | None, default: str) -> dict[str, Any]:
    """By label: a built-in's name, or the NAME of FILE.py:NAME if that is free. `nodewise` stays a name."""
    from ..estimators.estimator import as_estimator

    names = list(dict.fromkeys(name.strip() for name in split(values) or default.split(",")))
    short = [name.rpartition(":")[2] for name in names]
    labels = [label if short.count(label) == 1 else name for label, name in zip(short, names, strict=True)]
    found = [name if name.lower() == "nodewise" else as_estimator(find_estimator(name)) for name in names]
    return dict(zip(labels, found, strict=True))


def sized_model(
    name: str, sites: int | None, states: int | None, features: int | None, shape: dict[str, Any], seed: int
) -> tuple[Any, Any]:
    """A model that has no table to size it, and four random rows of y if it is conditional."""
    import numpy as np

    from ..api.resolve_model import built_in
    from ..models.builtin.base import TableShape, model_for_table
    from ..models.hints import traits_of
    from ..sampling.query import check_counts

    given = {"sites": sites, "states": states, "features": features}
    check_counts(seed=seed, **{flag: value for flag, value in given.items() if value is not None})
    if max(sites or 0, features or 0) > _MOST_SITES:
        raise InputError(f"--sites and --features may be at most {_MOST_SITES:,}.")
    model, shape = find_model(name), {flag: value for flag, value in shape.items() if value is not None}
    y = np.random.default_rng(seed).normal(size=(4, features or 2))
    if isinstance(model, str):
        defaults = {"rbm": {"hidden": 2}, "boltzmann": {"order": min(3, sites or 3)}}.get(model.lower(), {})
        kind = built_in(model, defaults | shape)
        most_levels = traits_of(kind).most_levels
        if (states or 2) > most_levels:
            raise InputError(f"The model {model} has at most {most_levels} states a site. Try potts or ordinal.")
        d = sites or (3 if kind.kind == "three-site" else 4)
        every_count = np.tri(d + 1, d, -1, np.int8)
        sizes = [states or min(3, most_levels)] * d
        table = TableShape(sizes, every_count, y if features or kind.kind == "crf" else None)
        model = model_for_table(kind, table, **defaults | shape)
    elif sites or states or shape:
        raise InputError("Your own model has its own sizes. Leave out --sites, --states, --hidden and --order.")
    return model, y if model.conditional else None


def load_fit(path: str, model: str | None, family: bool = False) -> Any:
    """A `Fit` or a `LatentFit`, or if a `family` will do, `Contacts`."""
    from .. import load

    fit = load(path, None if model is None else find_model(model))
    if hasattr(fit, "consensus") and not family:
        raise InputError(f"{path!r} holds a family's contacts. Use: ebmjax contacts {path} --sequences FILE.")
    return fit
