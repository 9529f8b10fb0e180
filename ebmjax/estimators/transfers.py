"""Transfer functions g, which turn a ratio into a term of the criterion."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from operator import is_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ..errors import InputError
from ..models.special import log_sigmoid
from ..models.tracing.snapshot import Snapshot
from ..pandas_labels import without_labels
from .log_ratio import Ratio


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Transfer:
    """g, written as `function(R, *args)`, or more accurately with `from_log_odds`.

    The function is applied to one number at a time. `args` are traced, so a family of transfers compiles once.
    `concave` says that the criterion has a single maximum for log-linear models, so that `fit` need not start from the
    pseudolikelihood estimate.

    >>> Transfer(lambda r, k: -((1 - r) ** k), (2.0,)).value([0.5, 0.75]).tolist()
    [-0.25, -0.0625]
    """

    function: Callable[..., Array] = field(metadata={"static": True})
    args: tuple[Any, ...] = ()
    argument: str = field(default="r", metadata={"static": True})  # "r", "log_r" or "log_odds"
    concave: bool = field(default=False, metadata={"static": True})

    @classmethod
    def from_log_odds(cls, function: Callable[..., Array], *args: Any, concave: bool = False) -> "Transfer":
        """g as `function(t, *args)`, with t = log(R/(1−R)). Unlike R, t keeps its digits when R is near 1."""
        return cls(function, args, "log_odds", concave)

    def _frozen(self) -> "Transfer":
        """The transfer with a snapshot of any function of the user's, and with copies of its NumPy arguments."""
        is_built_in = is_logarithm(self) or is_for_pairs(self)
        holds_arrays = any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(self.args))
        if isinstance(self.function, Snapshot) or (is_built_in and not holds_arrays):
            return self
        args = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, self.args)
        if is_built_in:
            return replace(self, args=args)
        example = (np.zeros(()), *jax.tree.map(_stand_in, args))
        return replace(self, function=Snapshot.of(self.function, example, "transfer function"), args=args)

    def __call__(self, ratio: Ratio, components: Any = slice(None)) -> Array:
        """g for each component, [C], and 0 for one that is not active."""
        value = jnp.exp(ratio.log_r) if self.argument == "r" else getattr(ratio, self.argument)
        terms = jax.vmap(lambda v: self.function(v, *self.args))(value)
        if terms.shape != value.shape:
            raise InputError(f"A transfer must return one number for one ratio, but it returned {terms.shape[1:]}.")
        return jnp.where(ratio.active, terms, 0).astype(value.dtype)

    def value(self, r: Any) -> Array:
        """g(R) at each of these ratios."""
        t = jax.scipy.special.logit(jnp.asarray(r, float))
        return self(Ratio.from_log_odds(t.ravel())).reshape(t.shape)

    def weight(self, r: Any) -> Array:
        """w(R) = R·g′(R): the weight of a component's score, where the logarithm's is 1."""
        r = jnp.asarray(r, float)
        return jax.jvp(self.value, (r,), (r,))[1]


def _stand_in(leaf: Any) -> Any:
    """The argument, or zeros of its type if it is traced."""
    return np.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.core.Tracer) else leaf


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PerComponent:
    """A transfer g_c for each component: `transfers[choice[c]]`."""

    transfers: tuple[Transfer, ...]
    choice: tuple[int, ...] = field(metadata={"static": True})

    @property
    def concave(self) -> bool:
        return all(transfer.concave for transfer in self.transfers)

    def _frozen(self) -> "PerComponent":
        frozen = tuple(transfer._frozen() for transfer in self.transfers)
        return self if all(map(is_, frozen, self.transfers)) else PerComponent(frozen, self.choice)

    def __call__(self, ratio: Ratio, components: Any = slice(None)) -> Array:
        choice = jnp.asarray(self.choice)[components]
        total = jnp.zeros_like(ratio.log_r)
        for k, transfer in enumerate(self.transfers):
            total += transfer(ratio.only(choice == k))
        return total


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Weighted:
    """A transfer whose term for each component is multiplied by that component's weight. The weights' mean is 1."""

    transfer: Transfer | PerComponent
    weights: Any

    @classmethod
    def of(cls, transfer: "AnyTransfer", weights: Any) -> "Weighted":
        """The transfer with the user's weights. Faulty ones raise `InputError`, or become NaN if they are traced."""
        if isinstance(transfer, Weighted):
            raise InputError("This transfer has weights already. Multiply the two sets of weights, and give them once.")
        weights = without_labels(weights, "weights")
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(weights))
        weights = jnp.asarray(weights) if is_traced else np.asarray(weights)
        if weights.ndim != 1 or weights.dtype.kind not in "biuf":
            raise InputError(
                f"An estimator's weights must be one number for each component, but they are {weights.dtype} of shape "
                f"{weights.shape}."
            )
        is_allowed = (weights >= 0) & (weights < np.inf)
        if is_traced:
            return cls(transfer, jnp.where(is_allowed.all(), weights / weights.mean(), jnp.nan))
        if not is_allowed.all():
            component = np.argmin(is_allowed)
            raise InputError(
                f"Component {component} has the weight {weights[component]}, but it must be finite and at least 0."
            )
        if not weights.any():
            raise InputError("All the components have the weight 0. Give at least one a positive weight.")
        return cls(transfer, weights / weights.mean(dtype=float))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Weighted) or self.transfer != other.transfer:
            return False
        if isinstance(self.weights, jax.core.Tracer) or isinstance(other.weights, jax.core.Tracer):
            return self.weights is other.weights
        return np.array_equal(self.weights, other.weights)

    def __hash__(self) -> int:
        return hash(np.shape(self.weights))

    @property
    def concave(self) -> bool:
        return self.transfer.concave

    def _frozen(self) -> "Weighted":
        frozen = self.transfer._frozen()
        return self if frozen is self.transfer else Weighted(frozen, self.weights)

    def __call__(self, ratio: Ratio, components: Any = slice(None)) -> Array:
        weights = jnp.asarray(self.weights, ratio.log_r.dtype)[components]
        # A term of weight 0 is left out if it overflows. Otherwise it stays, for the derivative in its weight.
        is_finite = jnp.isfinite(self.transfer(jax.lax.stop_gradient(ratio), components))
        return weights * self.transfer(ratio.only((weights != 0) | is_finite), components)


AnyTransfer = Transfer | PerComponent | Weighted


def unweighted(transfer: AnyTransfer) -> Transfer | PerComponent:
    """The transfer without any weights on its components."""
    return transfer.transfer if isinstance(transfer, Weighted) else transfer


def _integral_of(slope: Callable[[Array, Any], Array], points: int) -> Any:
    """The transfer g(t, shape) with g(0) = 0 whose derivative in t is `slope`, by quadrature on that many points.

    Only line searches need the value. The derivatives in t come from `slope`, and so are exact.
    """

    def integral(t: Array, shape: Any) -> Array:
        # Gauss–Legendre in u, with t = 2·sinh(u), which keeps nodes near the bend however large t is.
        nodes, weights = (a.astype(t.dtype) for a in np.polynomial.legendre.leggauss(points))
        half = jnp.arcsinh(t / 2) / 2
        exp_u = jnp.exp(half * (nodes + 1))
        return half * (slope(exp_u - 1 / exp_u, shape) * (exp_u + 1 / exp_u)) @ weights

    function: Any = jax.custom_jvp(integral)

    def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        t, shape = primals
        dt, dshape = tangents
        change = jnp.zeros_like(t) if isinstance(dt, SymbolicZero) else dt * slope(t, shape)
        if not isinstance(dshape, SymbolicZero):
            change += jax.jvp(partial(integral, t), (shape,), (dshape,))[1]
        return function(t, shape), change

    function.defjvp(jvp, symbolic_zeros=True)
    return function


def _power_slope(t: Array, alpha: Any) -> Array:
    """The power family's derivative, dg/dt = (R(1−R))^α·(1−R)."""
    return jnp.exp((2 * alpha + 1) * log_sigmoid(-t) + alpha * t)


def series_log_weight(t: Array, shape: Array) -> Array:
    """log w = Σ_k c_k·(T_k(2u − 1) − T_k(−1)) for Chebyshev's T_k, with u = t²/(t² + s²) and `shape` = (s, c_1, c_2…).

    It is smooth, even in t, 0 at even odds and constant in the tails. With c = 0 the transfer is the logarithm.
    """
    shape = jnp.asarray(shape, t.dtype)
    z = 1 - 2 / (1 + (t / shape[0]) ** 2)
    previous = jnp.ones_like(z)
    chebyshev = z
    total = jnp.zeros_like(z)
    for k in range(1, len(shape)):
        total += shape[k] * (chebyshev - (-1) ** k)
        following = 2 * z * chebyshev - previous
        previous = chebyshev
        chebyshev = following
    return total


def _series_slope(t: Array, shape: Array) -> Array:
    """The series' derivative, dg/dt = w·(1−R)."""
    return jnp.exp(series_log_weight(t, shape) + log_sigmoid(-t))


power_transfer = _integral_of(_power_slope, 40)
series_transfer = _integral_of(_series_slope, 64)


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

# These transfers are consistent on pairs of states, and are known to be inconsistent on larger sets.
FOR_PAIRS = (_ratio_matching, _score_matching, _probability_flow, power_transfer, series_transfer)


def is_logarithm(transfer: AnyTransfer) -> bool:
    """Whether every component's transfer is known to be g = log R, with no weight."""
    return isinstance(transfer, Transfer) and transfer.function is LOG.function


def is_for_pairs(transfer: AnyTransfer) -> bool:
    """Whether every component's transfer is one of `FOR_PAIRS`, with no weight."""
    return isinstance(transfer, Transfer) and transfer.function in FOR_PAIRS
