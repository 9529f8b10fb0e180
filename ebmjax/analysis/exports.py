"""Results as files that other programs open."""

from typing import Any

from ..errors import InputError, printable
from ..io.writing import EXPORT_FORMATS, PathLike, atomic_writer, file_format, write_csv
from .networks.edges import to_networkx


def export(result: Any, path: PathLike) -> None:
    """Write a result or a DataFrame to a `.csv` file, or a fit or its `to_networkx` to a `.graphml` file.

    A result's table is its `to_frame()`. Text that a spreadsheet would run as a formula gets an apostrophe first, which
    pandas's own `to_csv` does not give it. So for an edge list, use `export(edges(fit), path)`.
    """
    if file_format(path, EXPORT_FORMATS, "an export") == "graphml":
        _export_graph(result, path)
    else:
        _export_table(result, path)


def _export_graph(result: Any, path: PathLike) -> None:
    import networkx as nx

    graph = result if isinstance(result, nx.Graph) else to_networkx(result)
    graph = nx.relabel_nodes(graph, printable)  # XML cannot hold control characters
    for attributes in (graph.graph, *graph.nodes.values()):
        attributes.update({key: printable(text) for key, text in attributes.items() if isinstance(text, str)})
    with atomic_writer(path) as file:
        nx.write_graphml_xml(graph, file, named_key_ids=True)


def _export_table(result: Any, path: PathLike) -> None:
    frame = result if hasattr(result, "columns") or not hasattr(result, "to_frame") else result.to_frame()
    if not hasattr(frame, "itertuples"):
        raise InputError(f"export takes a result or a DataFrame, not a {type(result).__name__}.")
    header = list(map(str, frame.columns))
    rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    # An index that only numbers the rows is left out.
    if any(frame.index.names) or frame.index.dtype.kind != "i":
        header = [*(name or "" for name in frame.index.names), *header]
        labels = (key if isinstance(key, tuple) else (key,) for key in frame.index)
        rows = [[*label, *row] for label, row in zip(labels, rows, strict=True)]
    write_csv(path, header, rows)
