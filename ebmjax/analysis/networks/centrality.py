"""How connected each node of a network is."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import warn
from ...fitting import Fit
from ...runtime.progress import with_progress
from .node_groups import node_groups
from .weights import answer_shares, pairwise, scale_warnings, weight_matrix

if TYPE_CHECKING:
    import pandas as pd

CENTRALITIES = ("strength", "expected_influence", "closeness", "betweenness")
BRIDGES = ("bridge_strength", "bridge_expected_influence")


@with_progress
def centrality(fit: Fit, *, standardised: bool | None = None, groups: Any = None) -> "pd.DataFrame":
    """A row per variable, with four measures of how connected it is. `bootstrap` gives their uncertainty.

    `strength` is Σ|weight| and `expected_influence` is Σ weight. `closeness` and `betweenness` are NetworkX's, with
    1/|weight| as an edge's length. Betweenness counts pairs, and is not normalised.

    Args:
        standardised: use the standardised weights of `edges`. If it is left out, they are not used, and a `FitWarning`
            says so where the columns' scales differ.
        groups: this adds `bridge_strength` and `bridge_expected_influence`, which count only the edges to other groups
            (Jones, Ma and McNally 2021). It is a label per variable, a mapping from variable to group or from group to
            variables, or `prefix`, which groups A1, A2… as A. Variables that it omits form the group `other`.

    >>> import ebmjax as ebm
    >>> fit = ebm.fit("ising", ebm.rochdale(), counts="count")
    >>> ebm.centrality(fit).shape, ebm.centrality(fit, groups={"family": ["Child", "Over38"]}).shape
    ((8, 4), (8, 6))
    """
    import pandas as pd

    weights = weight_matrix(pairwise(fit), fit.theta, answer_shares(fit, standardised))
    labels = node_groups(list(fit.coding), groups)
    for warning in scale_warnings(fit, standardised):
        warn(warning)
    kinds = CENTRALITIES + BRIDGES if labels else CENTRALITIES
    columns = {kind: centrality_of(weights, kind, labels) for kind in kinds}
    return pd.DataFrame(columns, index=pd.Index(list(fit.coding), name="name"))


def centrality_of(weights: np.ndarray, kind: str, groups: Sequence[str] | None = None) -> np.ndarray:
    """Each node's centrality of one kind, [D], from the matrix of weights. The bridges need each node's group."""
    if kind in BRIDGES:
        weights = weights * (np.array(groups) != np.array(groups)[:, None])
    if kind in ("strength", "bridge_strength"):
        return abs(weights).sum(axis=1)
    if kind in ("expected_influence", "bridge_expected_influence"):
        return weights.sum(axis=1)
    import networkx as nx

    graph = nx.empty_graph(len(weights))
    graph.add_weighted_edges_from((i, j, 1 / abs(weights[i, j])) for i, j in np.argwhere(np.triu(weights)).tolist())
    if kind == "closeness":
        return np.array(list(nx.closeness_centrality(graph, distance="weight").values()))
    return np.array(list(nx.betweenness_centrality(graph, weight="weight", normalized=False).values()))
