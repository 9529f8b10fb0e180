"""A file that says which pairs of columns are coupled."""

import re
from collections.abc import Sequence
from typing import Any

from ..data.cells import parse
from ..errors import InputError, printable
from .content import read_text
from .files import split_lines

_HEADING = re.compile(r"from|to|source|target|[ijuv]|(node|site|var|variable|item)[ _]?[12ab]", re.IGNORECASE)


def read_graph(path: Any, names: Sequence[str]) -> list[tuple[str, str]]:
    """The edges among these columns: two names a line under an optional header, or what `--edges` wrote."""
    text = read_text(path)
    edges = _from_graphml(text, path) if "<graphml" in text[:1000] else _from_lines(text, path, names)
    as_written = {printable(name): name for name in names} | {name: name for name in names}
    return [(as_written.get(a, a), as_written.get(b, b)) for a, b in edges]


def _from_lines(text: str, path: Any, names: Sequence[str]) -> list[tuple[str, str]]:
    lines = [(line, cells) for line, cells in split_lines(text) if cells[0] in names or not cells[0].startswith("#")]
    heading = [cell.casefold() for cell in lines[0][1]] if lines else []
    source, target, weight = 0, 1, None
    if len(heading) > 2 and {"source", "target"} <= set(heading):
        source, target = heading.index("source"), heading.index("target")
        weight = heading.index("weight") if "weight" in heading else None
        lines = lines[1:]
    elif lines and all(_HEADING.fullmatch(cell) and cell not in names for cell in lines[0][1][:2]):
        lines = lines[1:]  # any other first line is an edge, so that a mistyped one is reported and not dropped
    edges = []
    for line, cells in lines:
        if len(cells) <= max(source, target, weight or 0):
            raise InputError(f"Line {line} of the graph {str(path)!r} must hold two column names.")
        if weight is None or parse(cells[weight]) != 0:  # a lasso's table lists the edges that it left out too
            edges.append((cells[source], cells[target]))
    return edges


def _from_graphml(text: str, path: Any) -> list[tuple[str, str]]:
    import networkx as nx

    try:
        return list(nx.parse_graphml(text).edges())
    except Exception as error:  # NetworkX passes on the XML parser's errors
        raise InputError(f"Cannot read the graph {str(path)!r} as GraphML ({error}). Write it again.") from None
