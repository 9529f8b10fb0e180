"""A graph that is given as an adjacency matrix: a dense array, a sparse one, or a DataFrame with labels."""

from typing import Any

import numpy as np

from ...errors import InputError, listing, warn


def is_adjacency(graph: Any, count: int | None) -> bool:
    """Whether a graph on `count` sites is meant as a matrix, and not as a list of pairs.

    Two columns are pairs, unless they form the adjacency matrix of two sites. Where both readings are valid, as for
    [[0, 1], [1, 0]], they give the same graph.
    """
    if hasattr(graph, "todense"):
        return True
    if not (isinstance(graph, list | tuple) or hasattr(graph, "shape")):
        return False
    try:
        array = np.asarray(graph)
    except ValueError:  # the rows differ in length
        return False
    if array.ndim != 2 or not array.size:
        return False
    if array.shape[1] != 2:
        return True
    if len(array) != 2 or array.dtype.kind not in "biuf":
        return False
    is_undirected = array[0, 1] == array[1, 0] and not array.diagonal().any()
    return bool(is_undirected and (count == 2 or array.dtype.kind in "bf" or not array.any()))


def adjacent_pairs(matrix: Any, count: int | None) -> tuple[list[Any] | None, np.ndarray]:
    """The matrix's labels if it has any, and the pairs [E, 2] of its rows' numbers at which it is not zero."""
    from scipy import sparse

    shape = np.shape(matrix)
    if len(shape) != 2 or shape[0] != shape[1]:
        raise InputError(
            f"The graph has shape {shape}. Give a square adjacency matrix, or a list of pairs with one edge in each "
            "row, such as [(0, 1), (1, 2)]."
        )
    if count not in (None, shape[0]):
        raise InputError(
            f"The graph's adjacency matrix is {shape[0]} × {shape[0]}, but there are {count} sites. Give it a row and "
            "a column for each site."
        )
    labels = None
    if hasattr(matrix, "columns"):
        labels, matrix = _aligned(matrix)
    entries = sparse.csr_array(_numbers(matrix), copy=True)
    entries.sum_duplicates()
    entries.eliminate_zeros()
    _check_entries(entries.tocoo(), labels or range(shape[0]))
    return labels, np.transpose(sparse.triu(entries).nonzero())


def _aligned(frame: Any) -> tuple[list[Any], np.ndarray]:
    """A DataFrame's labels, and its values with the rows in the columns' order. Numbered rows are in that order."""
    labels = list(frame.columns)
    names = list(map(str, labels))  # A CSV file gives its header as text, and its index as numbers.
    row_of = {str(label): row for row, label in enumerate(getattr(frame, "index", range(len(names))))}
    if len(set(names)) == len(names) and set(row_of) == set(names):
        return labels, np.asarray(frame)[[row_of[name] for name in names]]
    if len(set(names)) == len(names) and list(row_of) == list(map(str, range(len(names)))):
        return labels, np.asarray(frame)
    raise InputError(
        f"The graph's adjacency matrix has the rows {listing(row_of, 5)} and the columns {listing(names, 5)}. Label "
        "both with the sites' names, each once."
    )


def _numbers(matrix: Any) -> Any:
    """The matrix as floats, in a NumPy array or one of SciPy's."""
    from scipy import sparse

    if sparse.issparse(matrix):
        return matrix.astype(float)
    if hasattr(matrix, "todense"):  # one of JAX's sparse arrays
        stored = (matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix).update_layout(n_batch=0, n_dense=0)
        indices = np.asarray(stored.indices)
        is_stored = (indices < matrix.shape[0]).all(axis=1)
        return sparse.coo_array((np.asarray(stored.data, float)[is_stored], tuple(indices[is_stored].T)), matrix.shape)
    try:
        return np.asarray(matrix, float)
    except (TypeError, ValueError):
        raise InputError("The graph's adjacency matrix must hold numbers: 1 for an edge, and 0 for none.") from None


def _check_entries(entries: Any, labels: Any) -> None:
    """Raise `InputError` unless the entries that are not zero form an undirected graph with no loops."""

    def place(row: int, column: int) -> str:
        return f"[{labels[row]!r}, {labels[column]!r}]"

    if (missing := np.flatnonzero(~np.isfinite(entries.data))).size:
        first = missing[0]
        raise InputError(
            f"The graph's adjacency matrix has {entries.data[first]} at {place(entries.row[first], entries.col[first])}"
            ". Write 0 where there is no edge."
        )
    if (loops := entries.row[entries.row == entries.col]).size:
        raise InputError(
            f"The graph's adjacency matrix joins {labels[loops[0]]!r} to itself. Set its diagonal to 0: a site's own "
            "term is its field."
        )
    is_edge = entries.astype(bool).tocsr()
    rows, columns = (is_edge > is_edge.T).nonzero()
    if rows.size:
        raise InputError(
            f"The graph's adjacency matrix is not symmetric: it has an edge at {place(rows[0], columns[0])}, and 0 at "
            f"{place(columns[0], rows[0])}. Couplings have no direction. To keep an edge that is given either way, "
            "pass (A != 0) + (A != 0).T."
        )
    if len(np.unique(entries.data)) > 1:
        warn(
            "The graph's adjacency matrix has weights, which are ignored: every entry that is not 0 is an edge. Pass "
            "A != 0 to say so, or write an energy with x @ A @ x to use the weights."
        )
