"""A network's nodes: their groups, their centrality, and how well the others predict each."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data.columns import with_ranges
from ..data.roles import as_list
from ..errors import InputError, listing, unknown, warn
from ..estimators import conditionals
from ..fitting import Fit
from ..fitting.recipe import recipe_of
from ..runtime.host import on_host
from ..runtime.precision import precision, working_dtype
from .network import answer_shares, edge_names, edge_weights, pairwise, scale_doubts, weight_matrix

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd

CENTRALITIES = ("strength", "expected_influence", "closeness", "betweenness")
BRIDGES = ("bridge_strength", "bridge_expected_influence")


def node_groups(names: Sequence[str], groups: Any) -> list[str] | None:
    """Each node's group, from any of the forms that `centrality` takes."""
    if groups is None:
        return None
    if isinstance(groups, str) and groups == "prefix":
        return [re.sub(r"[\W_]*\d+[a-z]?$", "", name) or name for name in names]
    groups = groups.to_dict() if hasattr(groups, "to_dict") and set(groups.index) & set(names) else groups
    if not isinstance(groups, Mapping):
        if len(labels := as_list(groups)) != len(names):
            raise InputError(
                f"groups needs a label for each of the {len(names)} variables, a mapping from each group to its "
                f"variables, or 'prefix'; got {listing(map(repr, labels))}."
            )
        return list(map(str, labels))
    is_by_node = bool(groups.keys() & set(names)) and all(np.ndim(value) == 0 for value in groups.values())
    if is_by_node and all(set(with_ranges([value], list(names))) <= set(names) for value in groups.values()):
        is_by_node = False  # Each group is one variable, or one range of them.
    found: dict[str, str] = {}
    for key, value in groups.items():
        group, members = (value, [key]) if is_by_node else (key, with_ranges(as_list(value), list(names)))
        for member in members:
            if member not in names:
                raise unknown("variable", member, names)
            if found.setdefault(member, str(group)) != str(group):
                raise InputError(f"groups puts {member!r} in both {found[member]!r} and {group!r}. Keep one.")
    return [found.get(name, "other") for name in names]


def _graph(matrix: np.ndarray) -> "nx.Graph":
    import networkx as nx

    graph = nx.empty_graph(len(matrix))
    graph.add_weighted_edges_from((i, j, 1 / abs(matrix[i, j])) for i, j in np.argwhere(np.triu(matrix)).tolist())
    return graph


def centrality_of(matrix: np.ndarray, kind: str, groups: Sequence[str] | None = None) -> np.ndarray:
    if kind in BRIDGES:
        matrix = matrix * (np.array(groups) != np.array(groups)[:, None])
    if kind.endswith(("strength", "expected_influence")):
        return (abs(matrix) if kind.endswith("strength") else matrix).sum(axis=1)
    import networkx as nx

    graph = _graph(matrix)
    if kind == "closeness":
        return np.array(list(nx.closeness_centrality(graph, distance="weight").values()))
    return np.array(list(nx.betweenness_centrality(graph, weight="weight", normalized=False).values()))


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

    matrix = weight_matrix(pairwise(fit), fit.theta, answer_shares(fit, standardised))
    labels = node_groups(list(fit.coding), groups)
    for doubt in scale_doubts(fit, standardised):
        warn(doubt)
    columns = {kind: centrality_of(matrix, kind, labels) for kind in CENTRALITIES + (BRIDGES if labels else ())}
    return pd.DataFrame(columns, index=pd.Index(list(fit.coding), name="name"))


def network_statistic(
    fit: Any, name: str, standardised: bool | None, groups: Any
) -> tuple[list[str], Callable[[np.ndarray], np.ndarray], tuple[str, ...]]:
    """The labels of `edges` or of a centrality, the function that gives it from θ, and any doubts about its scale."""
    if name not in (choices := ("edges", *CENTRALITIES, *BRIDGES)):
        raise unknown("statistic", name, choices)
    model = pairwise(fit)
    shares, labels = answer_shares(fit, standardised), node_groups(list(fit.coding), groups)
    if name == "edges":
        return edge_names(model), lambda theta: edge_weights(model, theta, shares), ()
    if name in BRIDGES and labels is None:
        raise InputError(f"{name} counts the edges between groups of variables. Give those with --groups (groups=).")

    def function(theta: np.ndarray) -> np.ndarray:
        return centrality_of(weight_matrix(model, theta, shares), name, labels)

    return list(fit.coding), function, scale_doubts(fit, standardised)


@on_host()
def predictability(fit: Fit, data: Any = None, y: Any = None) -> "pd.DataFrame":
    """A row per variable, with how well the others and any covariates predict it (Haslbeck and Waldorp 2018).

    `r2` is the share of its variance that its conditional mean explains. For unordered levels it is the same share of
    their indicators' variances. `accuracy` is how often the most probable level is the right one, and `baseline` how
    often the commonest is. `normalised_accuracy` is the share of the baseline's errors that are avoided.

    By default it uses the fit's own complete rows and their weights, which flatters it a little. `data` gives others.

    >>> import ebmjax as ebm
    >>> fit = ebm.fit("ising", {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, counts=[40, 10, 10, 40])
    >>> ebm.predictability(fit).loc["a"].round(2).to_dict()
    {'r2': 0.36, 'accuracy': 0.8, 'baseline': 0.5, 'normalised_accuracy': 0.6}
    """
    import pandas as pd

    if data is None:
        table = recipe_of(fit, "Without data, predictability").problem.table
        is_complete = (table.x >= 0).all(axis=1)
        if not is_complete.any():
            raise InputError("Predictability needs complete rows, and this table has none. Pass some as data.")
        x, weight = table.x[is_complete], (table.counts * table.weights)[is_complete]
        with precision(working_dtype(None)):
            p = np.asarray(conditionals(fit.model, fit.params, x, None if table.y is None else table.y[is_complete]))
    else:
        p = fit.conditionals(data, y)
        is_complete = ~np.isnan(p[:, 0, 0])
        x, p, weight = fit.encode(data)[is_complete], p[is_complete], np.ones(is_complete.sum())
    weight, states = weight / weight.sum(), np.arange(p.shape[2])
    seen = x[..., None] == states
    shares = np.einsum("n,nda->da", weight, seen)
    scores = states[:, None] if fit.model.column_rules.is_ordered else np.eye(len(states))
    error, spread = (weight @ np.sum(((seen - guess) @ scores) ** 2, axis=2) for guess in (p, shares))
    accuracy, baseline = weight @ (p.argmax(axis=2) == x), shares.max(axis=1)
    varies = np.where(baseline < 1 - 1e-12, 1, np.nan)
    columns = {
        "r2": 1 - error / (spread * varies),
        "accuracy": accuracy,
        "baseline": baseline,
        "normalised_accuracy": (accuracy - baseline) / ((1 - baseline) * varies),
    }
    return pd.DataFrame(columns, index=pd.Index(list(fit.coding), name="name"))
