"""The statistic that `bootstrap` or `stability` computes from each refit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import InputError, unknown
from ...fitting import Estimates
from ...keywords import Keyword
from ...runtime.precision import precision, working_dtype
from ..hypothesis_tests.delta import flat_statistic
from ..networks.centrality import BRIDGES, CENTRALITIES, centrality_of
from ..networks.node_groups import node_groups
from ..networks.weights import (
    answer_shares,
    edge_names,
    edge_weights,
    is_signed,
    pairwise,
    scale_warnings,
    weight_matrix,
)

_NETWORK_STATISTICS = ("edges", *CENTRALITIES, *BRIDGES)
_SIGNED_STATISTICS = ("edges", "expected_influence", "bridge_expected_influence")
# A value has no limit if it changes by more than this, relatively, when an absent answer's field moves further out.
_LIMIT_TOLERANCE = 1e-8


@dataclass(frozen=True)
class Statistic:
    """A function from θ to K values.

    Attributes:
        names: the K values' names.
        title: the statistic in words, such as `standardised strength`.
        name: `edges` or a centrality's name. It is None for any other statistic.
        is_norm: whether it depends only on the sizes of the edges, which noise can only inflate.
        is_users: whether the user wrote the function.
        warnings: notes on the statistic that deserve a warning.
    """

    names: Sequence[str]
    title: str
    function: Callable[[np.ndarray], np.ndarray]
    name: str | None = None
    is_norm: bool = False
    is_users: bool = False
    warnings: tuple[str, ...] = ()

    def __call__(self, thetas: np.ndarray) -> np.ndarray:
        """The values [B, K] at parameters [B, P]. A row of NaN gives a row of NaN."""
        values = np.full((len(thetas), len(self.names)), np.nan)
        with precision(working_dtype(None)):
            for row in np.flatnonzero(~np.isnan(thetas[:, 0])):
                values[row] = self.function(np.array(thetas[row]))
        return values

    def limits(self, thetas: np.ndarray, further: np.ndarray) -> np.ndarray:
        """The values [B, K], with ±∞ for those that go on changing as an absent answer's field moves `further` out."""
        values = self(thetas)
        with np.errstate(invalid="ignore"):  # A parameter may be fixed at infinity.
            rows = np.flatnonzero((abs(further - thetas) > 0).any(axis=1))
            change = self(further[rows]) - values[rows]
        has_no_limit = abs(change) > _LIMIT_TOLERANCE * (1 + abs(values[rows]))
        values[rows] = np.where(has_no_limit, np.copysign(np.inf, change), values[rows])
        return values


def as_statistic(fit: Estimates, statistic: Any, by_name: bool, standardised: bool | None, groups: Any) -> Statistic:
    """The statistic that these arguments of `bootstrap` or `stability` describe."""
    if isinstance(statistic, str):
        return _network_statistic(fit, statistic, standardised, groups)
    if standardised or groups is not None:
        raise InputError("standardised and groups apply to edges and centralities. Name one, such as 'strength'.")
    if statistic is None:
        return Statistic(fit.names, "the parameters", np.asarray)
    names, function = flat_statistic(fit, statistic, by_name)
    return Statistic(names, "the statistic", function, is_users=True)


def _network_statistic(fit: Any, name: str, standardised: bool | None, groups: Any) -> Statistic:
    if name not in _NETWORK_STATISTICS:
        raise unknown("statistic", name, _NETWORK_STATISTICS)
    model = pairwise(fit)
    shares = answer_shares(fit, standardised)
    labels = node_groups(list(fit.coding), groups)
    if name in BRIDGES and labels is None:
        raise InputError(f"{name} counts the edges between groups of variables. Give those with {Keyword('groups')}.")
    title = name.replace("_", " ")
    if standardised:
        title = f"standardised {title}"
    is_norm = not is_signed(model) or name not in _SIGNED_STATISTICS
    if name == "edges":
        return Statistic(edge_names(model), title, lambda theta: edge_weights(model, theta, shares), name, is_norm)

    def centralities(theta: np.ndarray) -> np.ndarray:
        return centrality_of(weight_matrix(model, theta, shares), name, labels)

    return Statistic(list(fit.coding), title, centralities, name, is_norm, warnings=scale_warnings(fit, standardised))
