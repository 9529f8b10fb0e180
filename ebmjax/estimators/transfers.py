"""Transfer functions g, which turn a ratio into a term of the criterion."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..errors import InputError
from .log_ratio import Ratio


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Transfer:
    """g, written as `function(R, *args)`, or more accurately with `from_log_odds`.

    The function is applied to one number at a time. `args` are traced, so a family of transfers compiles once.
    `concave` says that the criterion has a single maximum for log-linear models, so that `fit` need not start from the
    pseudolikelihood estimate.
    """

    function: Callable[..., Array] = field(metadata={"static": True})
    args: tuple[Any, ...] = ()
    argument: str = field(default="r", metadata={"static": True})  # "r", "log_r" or "log_odds"
    concave: bool = field(default=False, metadata={"static": True})

    @classmethod
    def from_log_odds(cls, function: Callable[..., Array], *args: Any, concave: bool = False) -> "Transfer":
        """g as `function(t, *args)`, with t = log(R/(1−R)). Unlike R, t keeps its digits when R is near 1."""
        return cls(function, args, "log_odds", concave)

    def __call__(self, ratio: Ratio) -> Array:
        """g for each component, [C], and 0 for one that is not active."""
        value = jnp.exp(ratio.log_r) if self.argument == "r" else getattr(ratio, self.argument)
        terms = jax.vmap(lambda v: self.function(v, *self.args))(value)
        if terms.shape != value.shape:
            raise InputError(f"A transfer must return one number for one ratio, but it returned {terms.shape[1:]}.")
        return jnp.where(ratio.active, terms, 0).astype(value.dtype)


def _identity(log_r: Array) -> Array:
    return log_r


def _ratio_matching(t: Array) -> Array:
    return -(jax.nn.sigmoid(-t) ** 2)


def _score_matching(t: Array) -> Array:
    return 2 * jnp.exp(t) - jnp.exp(-2 * t)


def _probability_flow(t: Array) -> Array:
    return -jnp.exp(-t / 2)


LOG = Transfer(_identity, (), "log_r", concave=True)
RATIO_MATCHING = Transfer.from_log_odds(_ratio_matching)
SCORE_MATCHING = Transfer.from_log_odds(_score_matching)
PROBABILITY_FLOW = Transfer.from_log_odds(_probability_flow, concave=True)
