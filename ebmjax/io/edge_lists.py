"""Reads a file that says which pairs of columns are coupled."""

import re
from collections.abc import Sequence
from typing import Any

from ..data.cells import parse
from ..errors import InputError, printable
from .content import read_text
from .delimited import split_lines

_HEADING = re.compile(r"from|to|source|target|[ijuv]|(node|site|var|variable|item)[ _]?[12ab]", re.IGNORECASE)


def read_graph(path: Any, names: Sequence[str]) -> list[tuple[str, str]]:
    """The edges among the named columns, from a file with two names a line, or from an exported CSV or GraphML."""
    text = read_text(path)
    edges = _from_graphml(text, path) if "<graphml" in text[:1000] else _from_lines(text, path, names)
    # In a file that the library wrote, a name's control characters are spelled out.
    name_of = {printable(name): name for name in names} | {name: name for name in names}
    return [(name_of.get(source, source), name_of.get(target, target)) for source, target in edges]


def _from_lines(text: str, path: Any, names: Sequence[str]) -> list[tuple[str, str]]:
    lines = [(line, cells) for line, cells in split_lines(text) if cells[0] in names or not cells[0].startswith("#")]
    if not lines:
        return []
    _, first_cells = lines[0]
    heading = [cell.casefold() for cell in first_cells]
    source = 0
    target = 1
    weight = None
    if len(heading) > 2 and {"source", "target"} <= set(heading):
        source = heading.index("source")
        target = heading.index("target")
        weight = heading.index("weight") if "weight" in heading else None
        lines = lines[1:]
    elif all(_HEADING.fullmatch(cell) and cell not in names for cell in first_cells[:2]):
        lines = lines[1:]  # Any other first line is an edge, so that a mistyped name is reported and not dropped.
    edges = []
    for line, cells in lines:
        if len(cells) <= max(source, target, weight or 0):
            raise InputError(f"Line {line} of the graph {str(path)!r} must hold two column names.")
        if weight is None or parse(cells[weight]) != 0:  # A lasso's table also lists the edges that it left out.
            edges.append((cells[source], cells[target]))
    return edges


def _from_graphml(text: str, path: Any) -> list[tuple[str, str]]:
    import networkx as nx

    try:
        return list(nx.parse_graphml(text).edges())
    except Exception as error:  # NetworkX passes on the XML parser's errors.
        raise InputError(f"Cannot read the graph {str(path)!r} as GraphML ({error}). Write it again.") from None
