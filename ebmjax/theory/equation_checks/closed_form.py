"""The ingredients of Eqs. 3.6 and 3.7 in closed form: R, g′, g″ and the energy's derivatives.

They serve to check the fitting code, so they share none of its shortcuts, log-sums or ratios. The members of each
neighborhood are listed, each member's plain energy is differentiated, and the rest is NumPy.

A row x has C components. Each is a set of x and up to M other states, and R is x's probability within that set.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError
from ...estimators import Estimator, Transfer, transfers
from ...estimators.neighborhoods import Neighborhood
from ...models import Model
from ...models.energy import Energy
from ...runtime.programs import program

_MAX_NUMBERS = 2**27  # in one row's table of ∇E, or in H
_MIN_STATES = 64  # a row's states are padded to a power of two from this up, so that estimators share one program


def _probability_flow_derivatives(r: np.ndarray, s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first = 0.5 / np.sqrt(r**3 * s)
    return first, first * (0.5 / s - 1.5 / r)


def _power_derivatives(r: np.ndarray, s: np.ndarray, power: float) -> tuple[np.ndarray, np.ndarray]:
    first = (r * s) ** power / r
    return first, first * ((power - 1) / r - power / s)


# g′ and g″ of the named transfers, written out as functions of r = R and s = 1 − R.
_BY_HAND: dict[Any, Callable[..., tuple[Any, Any]]] = {
    transfers.LOG.function: lambda r, s: (1 / r, -1 / r**2),
    transfers.RATIO_MATCHING.function: lambda r, s: (2 * s, np.full_like(s, -2)),
    transfers.SCORE_MATCHING.function: lambda r, s: (2 / s**2 + 2 * s / r**3, 4 / s**3 - 2 / r**3 - 6 * s / r**4),
    transfers.PROBABILITY_FLOW.function: _probability_flow_derivatives,
    transfers.power_transfer: _power_derivatives,
}


def relative_error(a: Any, b: Any, scale: float = 0.0) -> float:
    """The largest difference over the largest entry, or over `scale` if that is larger.

    It is infinite if either array is not finite, so that it fails every tolerance.
    """
    if not np.isfinite(a).all() or not np.isfinite(b).all():
        return np.inf
    return float(np.max(abs(a - b)) / max(np.max(abs(a)), np.max(abs(b)), scale, np.finfo(float).tiny))


class Components(NamedTuple):
    """One row's components at θ.

    Attributes:
        states: the row x, then the other members of each component in turn, then padding.
        mask: which of the other members exist, [C, M].
        r: R, [C].
        s: 1 − R, [C]. It is summed over the other members, so it keeps its digits where R is near 1.
        member_ratios: each other member's probability within its component, [C, M].
        gradient_changes: ∇E(x′) − ∇E(x) for each other member x′, [C, M, P].
        log_ratio_gradients: ∇ log R = E_R[∇E] − ∇E(x), [C, P]. E_R is the mean within a component.
    """

    model: Model
    theta: np.ndarray
    states: np.ndarray
    y: Any
    mask: np.ndarray
    r: np.ndarray
    s: np.ndarray
    member_ratios: np.ndarray
    gradient_changes: np.ndarray
    log_ratio_gradients: np.ndarray

    @classmethod
    def at(cls, model: Model, theta: np.ndarray, states: np.ndarray, y: Any, mask: np.ndarray) -> "Components":
        """The components with these members. R is NaN if the row's own energy is not finite."""
        energies, gradients = (np.asarray(array)[: mask.size + 1] for array in _energies(model, theta, states, y))
        is_possible = mask & (energies[1:] != np.inf).reshape(mask.shape)
        energies = np.where(np.isfinite(energies[0]), energies, np.nan)
        logits = np.where(is_possible, (energies[0] - energies[1:]).reshape(mask.shape), -np.inf)
        largest = np.maximum(logits.max(axis=1), 0)
        row_mass = np.exp(-largest)
        member_mass = np.exp(logits - largest[:, None])
        total = row_mass + member_mass.sum(axis=1)
        ratios = member_mass / total[:, None]
        changes = np.where(is_possible[..., None], (gradients[1:] - gradients[0]).reshape(*mask.shape, -1), 0)
        mean_changes = np.einsum("cm,cmp->cp", ratios, changes)
        return cls(model, theta, states, y, mask, row_mass / total, ratios.sum(axis=1), ratios, changes, mean_changes)

    def outer_products(self, weights: np.ndarray) -> np.ndarray:
        """The sum over the components of weight·∇ log R ∇ log Rᵀ, [P, P]."""
        return self.log_ratio_gradients.T * weights @ self.log_ratio_gradients

    def covariance(self, weights: np.ndarray) -> np.ndarray:
        """The sum over the components of weight·Cov_R(∇E), [P, P]."""
        changes = self.gradient_changes.reshape(self.mask.size, -1)
        return changes.T * (weights[:, None] * self.member_ratios).ravel() @ changes - self.outer_products(weights)

    def energy_curvature(self, weights: np.ndarray) -> np.ndarray:
        """The sum over the components of weight·(E_R[∇²E] − ∇²E(x)), [P, P]."""
        factors = np.concatenate([[-weights @ self.s], (weights[:, None] * self.member_ratios).ravel()])
        factors = np.pad(factors, (0, len(self.states) - len(factors)))
        states = np.where(factors[:, None] != 0, self.states, self.states[0])  # an impossible state could give NaN
        return np.asarray(_curvature(self.model, self.theta, states, self.y, factors))


def components_of(model: Model, neighborhood: Neighborhood, theta: np.ndarray, x: Any, y: Any) -> Iterator[Components]:
    """Each row's components in turn, within a float64 scope. Too many members are refused before any is listed."""
    shape = jax.eval_shape(partial(_members, neighborhood, model.sizes), np.asarray(x[0], float))[1].shape
    if max(np.prod(shape, dtype=float), model.size) * model.size > _MAX_NUMBERS:
        raise InputError(
            f"The closed form would hold {np.prod(shape):,} members of {model.size:,} parameters, past the limit of "
            "2^27 numbers. Check a smaller model of this kind."
        )
    return _each_row(model, neighborhood, theta, x, y)


def _each_row(model: Model, neighborhood: Neighborhood, theta: np.ndarray, x: Any, y: Any) -> Iterator[Components]:
    for n, row in enumerate(np.asarray(x, float)):
        others, mask = map(np.asarray, _members(neighborhood, model.sizes, row))
        if np.isnan(others[mask]).any():
            raise InputError(f"The neighborhood of row {n} lists a state that does not exist. Correct its function.")
        states = np.tile(row, (max(_MIN_STATES, 1 << mask.size.bit_length()), 1))
        states[1 : mask.size + 1] = np.where(mask[..., None], others, row).reshape(mask.size, -1)
        yield Components.at(model, theta, states, None if y is None else y[n], mask)


@partial(program, static_argnames="sizes")
def _members(neighborhood: Neighborhood, sizes: tuple[int, ...], x: Array) -> tuple[Array, Array]:
    others, mask = neighborhood.members(sizes, x, slice(None))
    return others, jnp.broadcast_to(mask, others.shape[:2])


def _energy(model: Model, theta: Array, x: Array, y: Any) -> Array:
    return Energy.at(model, theta, y)(x)


@program
def _energies(model: Model, theta: Array, states: Array, y: Any) -> tuple[Array, Array]:
    """E and ∇E of each state."""
    return jax.vmap(lambda x: jax.value_and_grad(_energy, 1)(model, theta, x, y))(states)


@program
def _curvature(model: Model, theta: Array, states: Array, y: Any, factors: Array) -> Array:
    """The sum over the states of factor·∇²E, [P, P]."""
    slope = jax.grad(lambda theta: factors @ jax.vmap(lambda x: _energy(model, theta, x, y))(states))
    return jax.lax.map(lambda v: jax.jvp(slope, (theta,), (v,))[1], jnp.eye(len(theta)))


@program
def _with_derivatives(transfer: Transfer, argument: Array) -> tuple[Array, Array, Array]:
    """The transfer's function and its first two derivatives, at each value of its own argument."""

    def g(value: Array) -> Array:
        return jnp.asarray(transfer.function(value, *transfer.args), float)

    return jax.vmap(lambda v: (g(v), jax.grad(g)(v), jax.grad(jax.grad(g))(v)))(argument)


def transfer_derivatives(estimator: Estimator, r: np.ndarray, s: np.ndarray) -> np.ndarray:
    """g, g′ and g″ of each component at r = R and s = 1 − R, [3, C]. They are 0 where x is alone in its set."""
    plain: Any = transfers.unweighted(estimator.transfer)
    each_transfer = getattr(plain, "transfers", [plain])
    choice = np.array(getattr(plain, "choice", 0))
    result = np.zeros((3, len(r)))
    for number, transfer in enumerate(each_transfer):
        is_used = (choice == number) & (s != 0)
        p = np.where(is_used, r, 0.5)
        q = np.where(is_used, s, 0.5)
        with np.errstate(all="ignore"):
            # The transfer is a function of an argument a(R). The chain rule needs a, a′ and a″.
            a, a1, a2 = {
                "r": (p, 1, 0),
                "log_r": (np.log(p), 1 / p, -1 / p**2),
                "log_odds": (np.log(p / q), 1 / (p * q), (p - q) / (p * q) ** 2),
            }[transfer.argument]
            g, slope, curvature = map(np.asarray, _with_derivatives(transfer, a))
            derivatives = (slope * a1, curvature * a1**2 + slope * a2)
            if transfer.function in _BY_HAND:
                derivatives = _BY_HAND[transfer.function](p, q, *map(float, transfer.args))
        result += np.where(is_used, [g, *derivatives], 0)
    return result if estimator.weights is None else result * estimator.weights
