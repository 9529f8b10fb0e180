"""A pairwise fit as a weighted graph: its edges, its nodes' centrality, and NetworkX."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError, unknown
from ..fitting import Fit
from ..models.pairwise import Pairwise
from .inference import adjust
from .joint_tests import joint_test

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd

CENTRALITIES = ("strength", "expected_influence", "closeness", "betweenness")


def pairwise(fit: Any) -> Pairwise:
    if not isinstance(fit, Fit):
        raise InputError(f"A network comes from the result of fit, not from a {type(fit).__name__}.")
    if not isinstance(fit.model, Pairwise):
        raise InputError(f"{fit.model!r} has no edges to show. Networks need ising, potts, ordinal, crf or kpairwise.")
    return fit.model


def is_signed(model: Pairwise) -> bool:
    return model._edge_parameters.shape[1] == 1


def is_unsigned(model: Pairwise, statistic: str) -> bool:
    """Whether `edges` or a centrality depends on the edges' sizes alone."""
    return not is_signed(model) or statistic not in ("edges", "expected_influence")


def edge_weights(model: Pairwise, theta: np.ndarray) -> np.ndarray:
    """[…, E]: each edge's coupling, or the size of its table whatever the gauge.

    That is twice the Frobenius norm of the doubly centred table, which for two binary sites is |coupling|.
    """
    index = model._edge_parameters
    tables = np.where(index >= 0, theta[..., index], 0)
    if is_signed(model):
        return tables[..., 0, 0]
    rows, columns = np.array(model.sizes)[model.pairs].T
    squares = (tables**2).sum((-2, -1)) + tables.sum((-2, -1)) ** 2 / (rows * columns)
    squares -= (tables.sum(-1) ** 2).sum(-1) / columns + (tables.sum(-2) ** 2).sum(-1) / rows
    return 2 * np.sqrt(squares.clip(0))


def weight_matrix(model: Pairwise, theta: np.ndarray) -> np.ndarray:
    matrix = np.zeros((len(model.sizes),) * 2)
    matrix[tuple(model.pairs.T)] = edge_weights(model, theta)
    return matrix + matrix.T


def edge_names(model: Pairwise) -> list[str]:
    sites = model._site_names()
    return [f"{sites[i]}:{sites[j]}" for i, j in model.pairs.tolist()]


def edge_frame(fit: Fit, **columns: Any) -> "pd.DataFrame":
    """A row per edge, with its two columns' names first and its corrected p-values last."""
    import pandas as pd

    model = pairwise(fit)
    source, target = np.array(list(fit.coding), object)[model.pairs].T
    corrected = {f"p_{method}": adjust(columns["p"], method) for method in ("holm", "fdr") if "p" in columns}
    frame = {"source": source, "target": target, **columns, **corrected}
    return pd.DataFrame(frame, index=pd.Index(edge_names(model), name="name"))


def edges(fit: Fit, level: float = 0.95, *, se: bool | None = None) -> "pd.DataFrame":
    """A row per pair that the model couples: `source`, `target`, `weight`, `se`, `lower`, `upper` and p-values.

    `p` tests that the edge is absent. `p_holm` and `p_fdr` correct it over all these pairs. A Potts edge's weight is
    the size of its table, which has no sign and no error, and its test is of the whole table. Costly errors are left
    out unless `se` is True.

    >>> import ebmjax as ebm
    >>> table = ebm.edges(ebm.fit("ising", ebm.rochdale(), counts="count"))
    >>> len(table), int((table.p < 0.05).sum()), int((table.p_holm < 0.05).sum())
    (28, 14, 10)
    """
    model = pairwise(fit)
    weight, index = edge_weights(model, fit.theta), model._edge_parameters
    if not (fit._uncertainty.ready if se is None else se):
        return edge_frame(fit, weight=weight)
    if is_signed(model):
        columns = fit._columns(level, True)
        return edge_frame(fit, weight=weight, **{k: columns[k][index[:, 0, 0]] for k in ("se", "lower", "upper", "p")})
    tables = (table[table >= 0] for table in index)
    p = [joint_test(fit.theta[own], fit._uncertainty.of_parameters(own)).p for own in tables]
    return edge_frame(fit, weight=weight, p=np.array(p))


def _graph(matrix: np.ndarray) -> "nx.Graph":
    import networkx as nx

    graph = nx.empty_graph(len(matrix))
    graph.add_weighted_edges_from((i, j, 1 / abs(matrix[i, j])) for i, j in np.argwhere(np.triu(matrix)).tolist())
    return graph


def centrality_of(matrix: np.ndarray, kind: str) -> np.ndarray:
    if kind in ("strength", "expected_influence"):
        return (abs(matrix) if kind == "strength" else matrix).sum(axis=1)
    import networkx as nx

    graph = _graph(matrix)
    if kind == "closeness":
        return np.array(list(nx.closeness_centrality(graph, distance="weight").values()))
    return np.array(list(nx.betweenness_centrality(graph, weight="weight", normalized=False).values()))


def centrality(fit: Fit) -> "pd.DataFrame":
    """A row per variable, with four measures of how connected it is. `bootstrap` gives their uncertainty.

    `strength` is Σ|weight| and `expected_influence` is Σ weight. `closeness` and `betweenness` are NetworkX's, with
    1/|weight| as an edge's length. Betweenness counts pairs, and is not normalised.

    >>> import ebmjax as ebm
    >>> fit = ebm.fit("ising", ebm.rochdale(), counts="count")
    >>> ebm.centrality(fit).shape
    (8, 4)
    """
    import pandas as pd

    matrix = weight_matrix(pairwise(fit), fit.theta)
    columns = {kind: centrality_of(matrix, kind) for kind in CENTRALITIES}
    return pd.DataFrame(columns, index=pd.Index(list(fit.coding), name="name"))


def network_statistic(fit: Fit, name: str) -> tuple[list[str], Callable[[np.ndarray], np.ndarray]]:
    """The labels of `edges` or of a centrality, and the function that gives it from θ."""
    if name not in ("edges", *CENTRALITIES):
        raise unknown("statistic", name, ["edges", *CENTRALITIES])
    model = pairwise(fit)
    if name == "edges":
        return edge_names(model), lambda theta: edge_weights(model, theta)
    return list(fit.coding), lambda theta: centrality_of(weight_matrix(model, theta), name)


def to_networkx(fit: Fit) -> "nx.Graph":
    """The fit as a NetworkX graph on its columns' names, with the columns of `edges` on each edge that is not zero.

    A node has its `levels`, and its `field` if it has just one. The graph has the fit's `status` and `notes`.

    >>> import ebmjax as ebm
    >>> fit = ebm.fit("ising", ebm.rochdale(), counts="count")
    >>> graph = ebm.to_networkx(fit)
    >>> len(graph), len(graph.edges)
    (8, 28)
    """
    import networkx as nx

    model, graph = pairwise(fit), nx.Graph(status=fit.status, notes=" ".join(fit.notes))
    for (name, levels), fields in zip(fit.coding.items(), model.field_matrix(fit.params), strict=True):
        single = {"field": float(fields[1] - fields[0])} if len(levels) == 2 else {}
        graph.add_node(name, levels=", ".join(map(str, levels)), **single)
    for row in edges(fit).query("weight != 0").to_dict("records"):
        graph.add_edge(row.pop("source"), row.pop("target"), **{k: v for k, v in row.items() if np.isfinite(v)})
    return graph
