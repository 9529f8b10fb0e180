"""What a bootstrap or a case-dropping computes from each refit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import InputError
from ...fitting import Estimates
from ...runtime.precision import precision, working_dtype
from ..inference import flat_statistic
from ..nodes import network_statistic


@dataclass(frozen=True)
class Statistic:
    """The `names` of its values, its `title`, and its `function` of one θ. Only a network's has a `name`."""

    names: Sequence[str]
    title: str
    function: Callable[[np.ndarray], np.ndarray]
    name: str | None = None
    is_users: bool = False
    doubts: tuple[str, ...] = ()

    def __call__(self, thetas: np.ndarray) -> np.ndarray:
        """Its values for rows of θ. A row of NaN stays one."""
        values = np.full((len(thetas), len(self.names)), np.nan)
        with precision(working_dtype(None)):
            for row in np.flatnonzero(~np.isnan(thetas[:, 0])):
                values[row] = self.function(np.array(thetas[row]))
        return values

    def limits(self, thetas: np.ndarray, further: np.ndarray) -> np.ndarray:
        """Its values, with ±∞ for those that go on changing as the field of an absent answer moves `further` out."""
        values = self(thetas)
        rows = np.flatnonzero((abs(further - thetas) > 0).any(axis=1))
        change = self(further[rows]) - values[rows]
        is_unsettled = abs(change) > 1e-8 * (1 + abs(values[rows]))
        values[rows] = np.where(is_unsettled, np.copysign(np.inf, change), values[rows])
        return values


def find_statistic(fit: Estimates, statistic: Any, by_name: bool, standardised: bool | None, groups: Any) -> Statistic:
    """From the arguments of `bootstrap`."""
    if isinstance(statistic, str):
        names, function, doubts = network_statistic(fit, statistic, standardised, groups)
        title = "standardised " * bool(standardised) + statistic.replace("_", " ")
        return Statistic(names, title, function, statistic, doubts=doubts)
    if standardised or groups is not None:
        raise InputError("standardised and groups apply to edges and centralities. Name one, such as 'strength'.")
    if statistic is None:
        return Statistic(fit.names, "the parameters", np.asarray)
    names, function = flat_statistic(fit, statistic, by_name)
    return Statistic(names, "the statistic", function, is_users=True)
