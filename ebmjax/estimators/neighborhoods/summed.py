"""The whole space as one neighborhood, whose members are summed without being listed."""

from dataclasses import dataclass
from typing import Any

from jax import Array

from ...models import Model
from ...models.energy import Energy
from ...sampling.enumeration import check_exact_log_partition, exact_log_partition
from ..log_ratio import Ratio
from .base import Neighborhood
from .chained import Chains


@dataclass(frozen=True)
class Everything(Neighborhood):
    """One component that holds every state, so that R is the probability of x."""

    def count(self, sizes: tuple[int, ...]) -> int:
        return 1

    def check(self, model: Model, y: Any) -> None:
        check_exact_log_partition(model, y)

    def pairs_only(self, sizes: tuple[int, ...]) -> bool:
        return sizes == (2,)

    def members(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Array, Any]:
        return Chains((tuple(range(len(sizes))),)).members(sizes, x, components)

    def ratio(self, energy: Energy, x: Array, components: Any = slice(None)) -> Ratio:
        log_sum = exact_log_partition(energy.model, energy.model.flatten(energy.params), energy.y)
        return self.from_log_sum(energy, x, log_sum)

    def from_log_sum(self, energy: Energy, x: Array, log_sum: Array) -> Ratio:
        """R from a log partition function that was computed once for many rows."""
        return Ratio.from_log_r((-energy(x) - log_sum)[None])


def everything() -> Neighborhood:
    """One component: the whole space. It needs a narrow graph, or at most 2^24 states."""
    return Everything()
