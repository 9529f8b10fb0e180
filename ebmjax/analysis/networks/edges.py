"""A pairwise fit's edges with their tests, as a DataFrame or a NetworkX graph."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ...fitting import Fit
from ..hypothesis_tests.joint import joint_test
from ..hypothesis_tests.multiple_testing import CORRECTIONS, adjust
from .weights import answer_shares, edge_names, edge_weights, is_signed, pairwise

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd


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
    shares = answer_shares(fit, standardised)
    places = model.definition.places.edges
    weight = edge_weights(model, fit.theta, shares)
    if not (fit.errors.ready if se is None else se):
        return _edge_frame(fit, weight=weight)
    if is_signed(model):
        columns = fit.to_dict(level)
        names = [name for name in ("debiased", "se", "lower", "upper") if name in columns]
        scaled = {name: edge_weights(model, columns[name], shares) for name in names}
        return _edge_frame(fit, weight=weight, **scaled, p=columns["p"][places[:, 0, 0]])
    tables = (table[table >= 0] for table in places)
    p = [joint_test(fit.debiased[table], fit.errors.of_parameters(table)).p for table in tables]
    return _edge_frame(fit, weight=weight, p=np.array(p))


def _edge_frame(fit: Fit, **columns: Any) -> "pd.DataFrame":
    """A row per edge, with its two variables' names first and any corrected p-values last."""
    import pandas as pd

    model = pairwise(fit)
    source, target = np.array(list(fit.coding), object)[model.pairs].T
    columns = {"source": source, "target": target, **columns}
    if "p" in columns:
        columns |= {f"p_{method}": adjust(columns["p"], method) for method in CORRECTIONS}
    return pd.DataFrame(columns, index=pd.Index(edge_names(model), name="name"))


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

    model = pairwise(fit)
    graph = nx.Graph(status=fit.status, notes=" ".join(fit.notes))
    for (name, levels), fields in zip(fit.coding.items(), model.field_matrix(fit.params), strict=True):
        graph.add_node(name, levels=", ".join(map(str, levels)))
        if len(levels) == 2:
            graph.nodes[name]["field"] = float(fields[1] - fields[0])
    for row in edges(fit, standardised=standardised).query("weight != 0").to_dict("records"):
        source = row.pop("source")
        target = row.pop("target")
        graph.add_edge(source, target, **{column: value for column, value in row.items() if np.isfinite(value)})
    return graph
