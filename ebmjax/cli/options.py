"""The options that several commands share, as annotations for their parameters."""

from typing import Annotated, Any

import typer


def option(text: str, metavar: str | None = None) -> Any:
    """An option whose help does not show a default value."""
    return typer.Option(help=text, metavar=metavar, show_default=False)


def was_typed(context: typer.Context, name: str) -> bool:
    """True if the parameter's option is on the command line, even if its value there is the default."""
    return getattr(context.get_parameter_source(name), "name", None) == "COMMANDLINE"


# Help cannot list the built-in models, since that would import JAX.
MODELS = "A built-in model such as ising, potts or ordinal (an unknown name lists all), or FILE.py:NAME for your own."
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
