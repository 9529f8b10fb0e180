"""An estimator is neighborhoods plus a transfer function."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import InputError, unknown
from ..models import Model
from . import neighborhoods, transfers
from .neighborhoods import Neighborhood
from .transfers import AnyTransfer, PerComponent, Transfer, Weighted, unweighted


@jax.tree_util.register_dataclass
@dataclass(frozen=True, init=False, eq=False)
class Estimator:
    """The estimator that maximises the mean over rows of m(x) = (1/C) Σ_c g(R(x, N_c(x))).

    Args:
        neighborhood: the sets N_c, from `ebmjax.neighborhoods`.
        transfer: g, as a function of R or a `Transfer`; or a list with one for each component.
        name: what results call it.
        weights: a number for each component, [C], which may be traced. m is then the weighted mean of the terms.

    >>> ratio_matching = Estimator(neighborhoods.flips(), lambda r: -((1 - r) ** 2))
    """

    neighborhood: Neighborhood
    transfer: AnyTransfer
    name: str = field(metadata={"static": True})

    def __init__(self, neighborhood: Neighborhood, transfer: Any, name: str = "custom", *, weights: Any = None) -> None:
        listed = transfer if isinstance(transfer, list | tuple) else [transfer]
        if not isinstance(neighborhood, Neighborhood) or not all(map(callable, listed)):
            raise InputError(
                "An Estimator takes a neighborhood and a function of R, such as "
                "Estimator(neighborhoods.flips(), lambda r: -(1 - r) ** 2)."
            )
        if listed is transfer:
            distinct = {id(g): g for g in listed}
            choice = tuple(map(list(distinct).index, map(id, listed)))
            transfer = PerComponent(tuple(map(_as_transfer, distinct.values())), choice)
        if not isinstance(name, str):
            raise InputError("An Estimator's third argument is its name. Give weights by their keyword: weights=….")
        transfer = _as_transfer(transfer)
        object.__setattr__(self, "neighborhood", neighborhood)
        object.__setattr__(self, "transfer", transfer if weights is None else Weighted.of(transfer, weights))
        object.__setattr__(self, "name", name)

    @property
    def weights(self) -> Any:
        """The components' weights [C], scaled to a mean of 1, or None if it has none."""
        return self.transfer.weights if isinstance(self.transfer, Weighted) else None

    def __eq__(self, other: object) -> bool:
        """An estimator equals its frozen copies, but copies that hold different functions differ."""
        if not isinstance(other, Estimator):
            return NotImplemented
        if vars(self).get("_original") is other or vars(other).get("_original") is self:
            return True
        return (self.neighborhood, self.transfer, self.name) == (other.neighborhood, other.transfer, other.name)

    def __hash__(self) -> int:
        return hash(self.name)


def _as_transfer(transfer: Any) -> Any:
    if transfer is jnp.log or transfer is np.log:
        return transfers.LOG
    return transfer if isinstance(transfer, AnyTransfer) else Transfer(transfer)


def contrastive(neighborhood: Neighborhood, name: str = "contrastive") -> Estimator:
    """g = log R on any neighborhood: contrastive estimation and, with `neighborhoods.sets`, non-local objectives.

    >>> contrastive(neighborhoods.blocks([[0, 1], [1, 2]]), "overlapping").name
    'overlapping'
    """
    return Estimator(neighborhood, transfers.LOG, name)


def composite(blocks: Any = None, *, graph: Any = None, labels: Sequence[str] | None = None) -> Estimator:
    """Composite likelihood, Σ log P(block | rest): on given blocks of site numbers, a graph's edges, or all pairs.

    `labels` are the sites' names, for a graph whose nodes are names.

    >>> composite([[0, 1], [2]]).name
    'composite'
    """
    if blocks is not None and graph is not None:
        raise InputError("Give composite either blocks or a graph, not both.")
    neighborhood = neighborhoods.pairs(graph, labels) if blocks is None else neighborhoods.blocks(blocks)
    return contrastive(neighborhood, "composite")


def power(alpha: float) -> Estimator:
    """The consistent transfer on pairs with R·g′(R) = (R(1−R))^α, and g(½) = 0.

    Up to scale, α = 0 is `pl` on binary sites, 1 is `rm` and −½ is `mpf`. The whole family compiles once.

    >>> power(1).transfer.weight([0.5, 0.75]).round(4).tolist()
    [0.25, 0.1875]
    """
    alpha = alpha if isinstance(alpha, jax.Array) else float(alpha)
    return Estimator(neighborhoods.flips(), Transfer.from_log_odds(transfers.power_transfer, alpha), "power")


NAMED = {
    estimator.name: estimator
    for estimator in [
        Estimator(neighborhoods.everything(), transfers.LOG, "ml"),
        Estimator(neighborhoods.sites(), transfers.LOG, "pl"),
        Estimator(neighborhoods.flips(), transfers.RATIO_MATCHING, "rm"),
        Estimator(neighborhoods.flips(), transfers.SCORE_MATCHING, "gsm"),
        Estimator(neighborhoods.flips(), transfers.PROBABILITY_FLOW, "mpf"),
        composite(),
    ]
}


def as_estimator(estimator: Estimator | str) -> Estimator:
    """The estimator itself, or the one that a name such as "pl" or "power=0.5" stands for."""
    if isinstance(estimator, Estimator):
        return estimator
    if isinstance(estimator, str) and estimator.lower() in NAMED:
        return NAMED[estimator.lower()]
    if isinstance(estimator, str) and estimator.lower().startswith("power"):
        try:
            return power(float(estimator.partition("=")[2]))
        except ValueError:
            raise InputError(f"The power family needs its exponent, as in power=0.5; got {estimator!r}.") from None
    if estimator in ("sml", "nodewise", "nonlocal"):
        hint = " For its variance, see stochastic_variance." if estimator == "sml" else ""
        raise InputError(f"{estimator} is a procedure that only fit takes, and has no single criterion.{hint}")
    raise unknown("estimator", estimator, NAMED)


def spelling_of(estimator: Estimator) -> str | None:
    """The name that `as_estimator` turns into this estimator, if there is one."""
    if estimator.name == "power" and getattr(estimator.transfer, "function", None) is transfers.power_transfer:
        return f"power={float(estimator.transfer.args[0])!r}"  # type: ignore[union-attr]
    return estimator.name if is_named(estimator) else None


def is_named(estimator: Estimator) -> bool:
    """Whether the estimator is one of `NAMED`."""
    return NAMED.get(estimator.name) is estimator


def is_likelihood(estimator: Estimator) -> bool:
    """Whether the estimator is maximum likelihood, under any name."""
    return estimator.neighborhood == neighborhoods.everything() and transfers.is_logarithm(estimator.transfer)


def frozen_for(estimator: Estimator, model: Model, y: Any) -> "Estimator":
    """The `frozen_estimator`, or an `InputError` if it does not suit this frozen model. `y` is one row of y."""
    frozen = frozen_estimator(estimator, model.sizes)
    frozen.neighborhood.check(model, y)
    count = frozen.neighborhood.count(model.sizes)
    transfer = unweighted(estimator.transfer)
    if isinstance(transfer, PerComponent) and len(transfer.choice) != count:
        raise InputError(f"There are {count} components but {len(transfer.choice)} transfers. Give one each.")
    if estimator.weights is not None and len(estimator.weights) != count:
        raise InputError(f"There are {count} components but {len(estimator.weights)} weights. Give one each.")
    return frozen


def frozen_estimator(estimator: Estimator, sizes: tuple[int, ...]) -> "Estimator":
    """The estimator with the user's functions recorded as they are now, so that later changes cannot affect a fit."""
    neighborhood = estimator.neighborhood.frozen(sizes)
    transfer = estimator.transfer._frozen()
    if neighborhood is estimator.neighborhood and transfer is estimator.transfer:
        return estimator
    frozen = Estimator(neighborhood, transfer, estimator.name)
    object.__setattr__(frozen, "_original", estimator)
    return frozen
