"""Turns the text of the shared options into the library's keywords. `names` are always the table's column names."""

import csv
from collections.abc import Mapping
from typing import Any

from ..errors import InputError


def split(values: list[str] | None, whole: Any = ()) -> list[str] | None:
    """The items of a repeatable, comma-separated option. A value that is itself among `whole` stays in one piece."""
    if values is None:
        return None
    items = []
    for value in values:
        items += [value] if value in whole else next(csv.reader([value]), [])
    return items


def column_names(values: list[str] | None, names: list[str]) -> list[str] | None:
    """The columns that an option lists. FIRST..LAST stands for those two columns and all that lie between them."""
    from ..data.columns import with_ranges

    items = split(values, names)
    return None if items is None else with_ranges(items, names)


def without_none(**keywords: Any) -> dict[str, Any]:
    """The keywords that are not None, so that the library's own defaults hold for the others."""
    return {name: value for name, value in keywords.items() if value is not None}


def file_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `read_table`, from a command's arguments by name."""
    keywords = {name: arguments[name] for name in ("header", "header_rows", "delimiter", "skip", "sheet", "transpose")}
    return keywords | {"checkboxes": split(arguments["checkboxes"])}


def table_keywords(arguments: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """The keywords that choose and code a table's columns, from a command's arguments by name."""
    return {
        "columns": column_names(arguments["columns"], names),
        "ignore": column_names(arguments.get("ignore"), names),
        "counts": arguments["counts"],
        "weights": arguments["weights"],
        "na": _parse_na(arguments["na"], names),
        "levels": _parse_levels(arguments["levels"], names),
    }


def dependence_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that say how the rows depend on each other, from a command's arguments by name."""
    keywords = {name: arguments[name] for name in ("clusters", "strata", "small_sample")}
    lags = arguments["lags"]
    return keywords | {"lags": int(lags) if lags and lags.isdecimal() else lags}


def model_options(names: list[str], graph: str | None, tied: str | None, **others: Any) -> dict[str, Any]:
    """The `model_options` of a built-in model, with the graph read from its file."""
    from ..io.edge_lists import read_graph

    return without_none(**others, graph=graph and read_graph(graph, names), tied=True if tied == "both" else tied)


def parse_groups(values: list[str] | None, names: list[str]) -> Any:
    """The value of `--groups`: None, `prefix`, or a mapping from each group's name to its columns."""
    if not values:
        return None
    if values == ["prefix"]:
        return "prefix"
    groups: dict[str, list[str]] = {}
    for value in values:
        name, _, members = value.partition("=")
        if not members:
            raise InputError(f"--groups takes NAME=A,B or NAME=A..B for each group, or prefix; got {value!r}.")
        groups.setdefault(name, []).extend(column_names([members], names) or ())
    return groups


def _column_and_value(text: str, names: list[str]) -> tuple[str, str] | None:
    """The two parts of COL=VALUE, or None if COL is no column. A name may hold an equals sign, as REDCap's do."""
    matching = [name for name in names if text.casefold().startswith(f"{name.casefold()}=")]
    if not matching:
        return None
    length = max(map(len, matching))
    return text[:length], text[length + 1 :]


def _parse_na(values: list[str] | None, names: list[str]) -> Any:
    """The value of `--na`: None, a list of codes, or a mapping by column if some codes are for one column."""
    codes: dict[str, list[str]] = {}
    for value in values or ():
        name, listed = _column_and_value(value, names) or ("*", value)
        codes.setdefault(name, []).extend(split([listed]) or ())
    return codes if codes.keys() - {"*"} else codes.get("*")


def _parse_levels(values: list[str] | None, names: list[str]) -> Any:
    """The value of `--levels`: None, one list for all the columns, or a mapping by column."""
    if not values:
        return None
    levels = {}
    for value in values:
        name, labels = _column_and_value(value, names) or value.partition("=")[::2]
        # In a list such as a,b=c the equals sign belongs to a label.
        is_plain_list = name not in names and ("=" not in value or "," in name)
        if is_plain_list and len(values) == 1:
            return split(values)
        if "=" not in value:
            raise InputError("Give --levels once for all columns (--levels no,yes), or per column (--levels sex=m,f).")
        levels[name] = split([labels])
    return levels
