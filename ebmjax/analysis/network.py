"""A pairwise fit as a weighted graph: its edges, standardised or not, and NetworkX."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError
from ..fitting import Fit
from ..fitting.result import frequencies_of
from ..models.builtin.pairwise import Pairwise
from ..results.estimates import columns_of, has_errors
from .inference import adjust
from .joint_tests import joint_test

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd


def pairwise(fit: Any) -> Pairwise:
    if not isinstance(fit, Fit):
        raise InputError(f"A network comes from the result of fit, not from a {type(fit).__name__}.")
    if not isinstance(fit.model, Pairwise):
        raise InputError(f"{fit.model!r} has no edges to show. Networks need ising, potts, ordinal, crf or kpairwise.")
    return fit.model


def is_signed(model: Pairwise) -> bool:
    return model.definition.places.edges.shape[1] == 1


def is_unsigned(model: Pairwise, statistic: str) -> bool:
    """Whether `edges` or a centrality depends on the edges' sizes alone."""
    return not is_signed(model) or statistic not in ("edges", "expected_influence", "bridge_expected_influence")


def answer_shares(fit: Fit, standardised: bool | None) -> np.ndarray | None:
    """What standardises this fit's edges, if that is asked for: each column's share of each state, [D, max q]."""
    if not standardised:
        return None
    if (frequencies := frequencies_of(fit)) is None:
        raise InputError(
            "Standardising needs the columns' frequencies, and this fit holds none. Fit a table of ten rows or more, "
            "in memory."
        )
    return frequencies.shares


def scale_doubts(fit: Fit, standardised: bool | None) -> tuple[str, ...]:
    """A warning if some columns span twice the steps of others, unless the user has chosen either way."""
    sizes, names = np.array(pairwise(fit).sizes), list(fit.coding)
    if standardised is not None or sizes.max() - 1 < 2 * (sizes.min() - 1):
        return ()
    effect = (
        "A coupling is per step, so columns with few levels"
        if is_signed(pairwise(fit))
        else "A table's size grows with its cells, so columns with many levels"
    )
    return (
        f"The scales differ: {names[sizes.argmin()]!r} has {sizes.min()} levels, and {names[sizes.argmax()]!r} has "
        f"{sizes.max()}. {effect} look stronger than they are. To compare them, use --standardised "
        "(standardised=True).",
    )


def edge_weights(model: Pairwise, theta: np.ndarray, shares: np.ndarray | None = None) -> np.ndarray:
    """[…, E]: each edge's coupling, or the size of its table whatever the gauge.

    That is twice the Frobenius norm of the doubly centred table, which for two binary sites is |coupling|.

    With the states' `shares`, it is standardised: a coupling is multiplied by its two columns' standard deviations.
    A table's size is then the standard deviation of its interaction for independent columns, which is the same thing.
    """
    index = model.definition.places.edges
    tables = np.where(index >= 0, theta[..., index], 0)
    if is_signed(model):
        return tables[..., 0, 0] * (1 if shares is None else _deviations(shares)[model.pairs].prod(axis=1))
    if shares is not None:
        first, second = (shares[ends, -tables.shape[-1] :] for ends in model.pairs.T)
        by_row, by_column = np.einsum("...ab,...b", tables, second), np.einsum("...ab,...a", tables, first)
        squares = np.einsum("...ab,...a,...b", tables**2, first, second) + np.sum(by_row * first, axis=-1) ** 2
        return np.sqrt((squares - np.sum(by_row**2 * first + by_column**2 * second, axis=-1)).clip(0))
    rows, columns = np.array(model.sizes)[model.pairs].T
    squares = (tables**2).sum((-2, -1)) + tables.sum((-2, -1)) ** 2 / (rows * columns)
    squares -= (tables.sum(-1) ** 2).sum(-1) / columns + (tables.sum(-2) ** 2).sum(-1) / rows
    return 2 * np.sqrt(squares.clip(0))


def _deviations(shares: np.ndarray) -> np.ndarray:
    states = np.arange(shares.shape[1])
    return np.sqrt((shares @ states**2 - (shares @ states) ** 2).clip(0))


def weight_matrix(model: Pairwise, theta: np.ndarray, shares: np.ndarray | None = None) -> np.ndarray:
    matrix = np.zeros((len(model.sizes),) * 2)
    matrix[tuple(model.pairs.T)] = edge_weights(model, theta, shares)
    return matrix + matrix.T


def edge_names(model: Pairwise) -> list[str]:
    sites = model.definition.site_names
    return [f"{sites[i]}:{sites[j]}" for i, j in model.pairs.tolist()]


def edge_frame(fit: Fit, **columns: Any) -> "pd.DataFrame":
    """A row per edge, with its two columns' names first and its corrected p-values last."""
    import pandas as pd

    model = pairwise(fit)
    source, target = np.array(list(fit.coding), object)[model.pairs].T
    corrected = {f"p_{method}": adjust(columns["p"], method) for method in ("holm", "fdr") if "p" in columns}
    frame = {"source": source, "target": target, **columns, **corrected}
    return pd.DataFrame(frame, index=pd.Index(edge_names(model), name="name"))


def edges(fit: Fit, level: float = 0.95, *, se: bool | None = None, standardised: bool = False) -> "pd.DataFrame":
    """A row per pair that the model couples: `source`, `target`, `weight`, `se`, `lower`, `upper` and p-values.

    `p` tests that the edge is absent. `p_holm` and `p_fdr` correct it over all these pairs. A Potts edge's weight is
    the size of its table, which has no sign and no error, and its test is of the whole table. Costly errors are left
    out unless `se` is True. After a lasso, the errors and tests are those of the `debiased` weights.

    `standardised` multiplies each weight, with its error and interval, by its two columns' standard deviations in the
    table. Edges between columns on different scales can then be compared.

    >>> import ebmjax as ebm
    >>> table = ebm.edges(ebm.fit("ising", ebm.rochdale(), counts="count"))
    >>> len(table), int((table.p < 0.05).sum()), int((table.p_holm < 0.05).sum())
    (28, 14, 10)
    """
    model = pairwise(fit)
    shares, index = answer_shares(fit, standardised), model.definition.places.edges
    weight = edge_weights(model, fit.theta, shares)
    if not (has_errors(fit) if se is None else se):
        return edge_frame(fit, weight=weight)
    if is_signed(model):
        columns = columns_of(fit, level, True)
        names = [name for name in ("debiased", "se", "lower", "upper") if name in columns]
        scaled = {name: edge_weights(model, columns[name], shares) for name in names}
        return edge_frame(fit, weight=weight, **scaled, p=columns["p"][index[:, 0, 0]])
    tables = (table[table >= 0] for table in index)
    p = [joint_test(fit.debiased[table], fit.errors.of_parameters(table)).p for table in tables]
    return edge_frame(fit, weight=weight, p=np.array(p))


def to_networkx(fit: Fit, *, standardised: bool = False) -> "nx.Graph":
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
    for row in edges(fit, standardised=standardised).query("weight != 0").to_dict("records"):
        graph.add_edge(row.pop("source"), row.pop("target"), **{k: v for k, v in row.items() if np.isfinite(v)})
    return graph
