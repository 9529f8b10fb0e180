"""Transfer functions g, which turn a ratio into a term of the criterion."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ..errors import InputError
from ..models.special import log_sigmoid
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

    def __call__(self, ratio: Ratio, components: Any = slice(None)) -> Array:
        """g for each component, [C], and 0 for one that is not active."""
        value = jnp.exp(ratio.log_r) if self.argument == "r" else getattr(ratio, self.argument)
        terms = jax.vmap(lambda v: self.function(v, *self.args))(value)
        if terms.shape != value.shape:
            raise InputError(f"A transfer must return one number for one ratio, but it returned {terms.shape[1:]}.")
        return jnp.where(ratio.active, terms, 0).astype(value.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PerComponent:
    """A transfer g_c for each component: `transfers[choice[c]]`."""

    transfers: tuple[Transfer, ...]
    choice: tuple[int, ...] = field(metadata={"static": True})

    @property
    def concave(self) -> bool:
        return all(transfer.concave for transfer in self.transfers)

    def __call__(self, ratio: Ratio, components: Any = slice(None)) -> Array:
        choice, total = jnp.asarray(self.choice)[components], jnp.zeros_like(ratio.log_r)
        for k, transfer in enumerate(self.transfers):
            # The others' ratios are replaced by ½: this g might overflow on them, and its gradient would leak.
            own = choice == k
            total += transfer(
                Ratio(jnp.where(own, ratio.log_r, -0.7), jnp.where(own, ratio.log_odds, 0), own & ratio.active)
            )
        return total


def _power_slope(t: Array, alpha: Any) -> Array:
    """dg/dt = (R(1−R))^α·(1−R)."""
    return jnp.exp((2 * alpha + 1) * log_sigmoid(-t) + alpha * t)


@jax.custom_jvp
def power_transfer(t: Array, alpha: Any) -> Array:
    """The integral of `_power_slope` from even odds. Only line searches need it; derivatives in t are exact."""
    return _power_integral(t, alpha)


def _power_integral(t: Array, alpha: Any) -> Array:
    # Gauss–Legendre in u, with t = 2·sinh(u), which keeps nodes near the bend however large t is.
    nodes, weights = (a.astype(t.dtype) for a in np.polynomial.legendre.leggauss(40))
    half = jnp.arcsinh(t / 2) / 2
    grown = jnp.exp(half * (nodes + 1))
    return half * (_power_slope(grown - 1 / grown, alpha) * (grown + 1 / grown)) @ weights


def _power_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (t, alpha), (dt, dalpha) = primals, tangents
    change = jnp.zeros_like(t) if isinstance(dt, SymbolicZero) else dt * _power_slope(t, alpha)
    if not isinstance(dalpha, SymbolicZero):
        change += jax.jvp(lambda a: _power_integral(t, a), (alpha,), (dalpha,))[1]
    return power_transfer(t, alpha), change


power_transfer.defjvp(_power_jvp, symbolic_zeros=True)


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

# Consistent on pairs, and known not to be on larger sets.
FOR_PAIRS = (_ratio_matching, _score_matching, _probability_flow, power_transfer)
