"""Options that commands share, and their parsing."""

import csv
from typing import Annotated, Any

import typer

from ..errors import InputError


def option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


File = Annotated[
    str, typer.Argument(metavar="FILE", help="CSV, TSV, xlsx or npy, gzipped or not; - for standard input.")
]
Columns = Annotated[list[str] | None, option("The columns to model, in order.", metavar="A,B")]
Ignore = Annotated[list[str] | None, option("Columns to leave out.", metavar="A,B")]
Counts = Annotated[str | None, option("The column that says how often each row occurs.", metavar="COL")]
Weights = Annotated[str | None, option("The column of sampling weights.", metavar="COL")]
Na = Annotated[list[str] | None, option("More values that mean missing.", metavar="9,-99")]
Levels = Annotated[list[str] | None, option("Labels in the order of their states. Repeatable.", metavar="[COL=]A,B")]
Header = Annotated[bool | None, option("Whether the first line holds names. Default: tell from the content.")]
Delimiter = Annotated[str | None, option("The character between cells, or tab, or space.", metavar="CHAR")]
Skip = Annotated[int, typer.Option(help="Lines to pass over first.", min=0, metavar="N", show_default=False)]
Worksheet = Annotated[str | None, option("The worksheet of an xlsx file.", metavar="NAME")]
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
