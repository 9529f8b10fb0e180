"""Options that commands share, and their parsing."""

import csv
import re
import runpy
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import InputError

if TYPE_CHECKING:
    from ..fitting import Fit


def option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


File = Annotated[
    str, typer.Argument(metavar="FILE", help="CSV, TSV, xlsx or npy, gzipped or not; - for standard input.")
]
Columns = Annotated[list[str] | None, option("The columns to model, in order. A..B is a range.", metavar="A,B")]
Ignore = Annotated[list[str] | None, option("Columns to leave out.", metavar="A,B")]
Counts = Annotated[str | None, option("The column that says how often each row occurs.", metavar="COL")]
Weights = Annotated[str | None, option("The column of sampling weights.", metavar="COL")]
Na = Annotated[list[str] | None, option("More values that mean missing.", metavar="9,-99")]
Levels = Annotated[list[str] | None, option("Labels in the order of their states. Repeatable.", metavar="[COL=]A,B")]
Header = Annotated[bool | None, option("Whether the first line holds names. Default: tell from the content.")]
Delimiter = Annotated[str | None, option("The character between cells, or tab, or space.", metavar="CHAR")]
Skip = Annotated[int, typer.Option(help="Lines to pass over first.", min=0, metavar="N", show_default=False)]
Worksheet = Annotated[str | None, option("The worksheet of an xlsx file.", metavar="NAME")]
Saved = Annotated[str, typer.Argument(metavar="FIT", help="A file written by `fit --out`.")]
OwnModel = Annotated[str | None, option("Your own model, if the fit used one.", metavar="FILE.py:NAME")]
Seed = Annotated[int, typer.Option(help="The seed of all random choices.", metavar="N")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def split(values: list[str] | None, whole: Any = ()) -> list[str] | None:
    """The items of a repeatable, comma-separated option. A value that is itself among `whole` stays in one piece."""
    if values is None:
        return None
    return [item for value in values for item in ([value] if value in whole else next(csv.reader([value]), []))]


def parse_levels(values: list[str] | None, names: list[str]) -> Any:
    if not values:
        return None
    parts = [value.partition("=") for value in values]
    if len(values) == 1 and (not parts[0][1] or "," in parts[0][0]) and parts[0][0] not in names:
        return split(values)
    if not all(mark for _, mark, _ in parts):
        raise InputError("Give --levels once for all columns (--levels no,yes), or per column (--levels sex=m,f).")
    return {name: split([labels]) for name, _, labels in parts}


def column_names(values: list[str] | None, names: list[str]) -> list[str] | None:
    """Like `split`, and FIRST..LAST stands for those columns and all between."""
    if (items := split(values, names)) is None:
        return None
    chosen = []
    for item in items:
        first, _, last = item.partition("..")
        is_range = item not in names and first in names and last in names[names.index(first) :]
        chosen += names[names.index(first) : names.index(last) + 1] if is_range else [item]
    return chosen


def find_model(name: str) -> Any:
    """A built-in model's name as it is, or for FILE.py:NAME the `Model` that the file defines."""
    path, _, variable = name.rpartition(":")
    if not path.endswith(".py"):
        return name
    from ..models import Model

    try:
        model = runpy.run_path(path).get(variable)
    except InputError:
        raise
    except Exception as error:  # the user's own code
        raise InputError(f"Running {path!r} failed: {type(error).__name__}: {error}") from None
    if not isinstance(model, Model):
        raise InputError(f"{path!r} defines no Model called {variable!r}.")
    return model


def read_graph(path: str, names: list[str]) -> list[tuple[str, str]]:
    """An edge list: two column names a line, under an optional header."""
    from ..data.files import read_lines

    edges = []
    for line, cells in read_lines(path):
        if len(cells) < 2:
            raise InputError(f"Line {line} of the graph {path!r} must hold two column names.")
        edges.append((cells[0], cells[1]))
    # Any other first line is an edge, so that a mistyped one is reported and not dropped.
    heading = re.compile(r"from|to|source|target|[ijuv]|(node|site|var|variable|item)[ _]?[12ab]", re.IGNORECASE)
    titled = edges and all(heading.fullmatch(cell) and cell not in names for cell in edges[0])
    return edges[1:] if titled else edges


def load_fit(path: str, model: str | None) -> "Fit":
    from .. import load

    return load(path, None if model is None else find_model(model))
