"""An estimator is neighborhoods plus a transfer function."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
from jax import Array

from ..errors import InputError, unknown
from . import neighborhoods, transfers
from .neighborhoods import Neighborhood
from .transfers import Transfer


@jax.tree_util.register_dataclass
@dataclass(frozen=True, init=False)
class Estimator:
    """The estimator that maximises the mean over rows of m(x) = (1/C) Σ_c g(R(x, N_c(x))).

    Args:
        neighborhood: the sets N_c, from `ebmjax.neighborhoods`.
        transfer: g, as a function of R or a `Transfer`.
        name: what results call it.

    >>> ratio_matching = Estimator(neighborhoods.flips(), lambda r: -((1 - r) ** 2))
    """

    neighborhood: Neighborhood
    transfer: Transfer
    name: str = field(metadata={"static": True})

    def __init__(
        self, neighborhood: Neighborhood, transfer: Transfer | Callable[[Array], Array], name: str = "custom"
    ) -> None:
        if not isinstance(neighborhood, Neighborhood) or not callable(transfer):
            raise InputError(
                "An Estimator takes a neighborhood and a function of R, such as "
                "Estimator(neighborhoods.flips(), lambda r: -(1 - r) ** 2)."
            )
        object.__setattr__(self, "neighborhood", neighborhood)
        object.__setattr__(self, "transfer", transfer if isinstance(transfer, Transfer) else Transfer(transfer))
        object.__setattr__(self, "name", name)


NAMED = {
    estimator.name: estimator
    for estimator in [
        Estimator(neighborhoods.everything(), transfers.LOG, "ml"),
        Estimator(neighborhoods.sites(), transfers.LOG, "pl"),
        Estimator(neighborhoods.flips(), transfers.RATIO_MATCHING, "rm"),
        Estimator(neighborhoods.flips(), transfers.SCORE_MATCHING, "gsm"),
        Estimator(neighborhoods.flips(), transfers.PROBABILITY_FLOW, "mpf"),
    ]
}


def as_estimator(estimator: Estimator | str) -> Estimator:
    if isinstance(estimator, Estimator):
        return estimator
    if isinstance(estimator, str) and estimator.lower() in NAMED:
        return NAMED[estimator.lower()]
    raise unknown("estimator", estimator, NAMED)
