"""Eqs. 3.6 and 3.7 from R, g′, g″ and the energy's derivatives, as a check on the autodiff of m.

The members are listed, each one's plain energy is differentiated, and the rest is NumPy. No shortcut, log-sum or ratio
of the fitting code takes part.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..errors import InputError
from ..estimators import Estimator, Transfer, equations, hessian, scores, transfers
from ..estimators.arguments import checked_arguments, frozen_criterion
from ..estimators.estimator import as_estimator
from ..estimators.neighborhoods import Neighborhood
from ..estimators.row import Row
from ..estimators.row_function import Criterion
from ..models import Model
from ..models.energy import Energy
from ..results.estimates import Result
from ..runtime.host import on_host
from ..runtime.precision import precision
from ..runtime.programs import program
from .common import flat

TOLERANCE = 1e-10
DIFFERENCE_TOLERANCE = 1e-5
_MOST_NUMBERS = 2**27

# g′ and g″ from R and 1−R, written out by hand.
_BY_HAND: dict[Any, Callable[..., tuple[Any, Any]]] = {
    transfers.LOG.function: lambda r, s: (1 / r, -1 / r**2),
    transfers.RATIO_MATCHING.function: lambda r, s: (2 * s, np.full_like(s, -2)),
    transfers.SCORE_MATCHING.function: lambda r, s: (2 / s**2 + 2 * s / r**3, 4 / s**3 - 2 / r**3 - 6 * s / r**4),
    transfers.PROBABILITY_FLOW.function: lambda r, s: (g1 := 0.5 / np.sqrt(r**3 * s), g1 * (0.5 / s - 1.5 / r)),
    transfers.power_transfer: lambda r, s, a: (g1 := (r * s) ** a / r, g1 * ((a - 1) / r - a / s)),
}


class DerivativeCheck(Result):
    """Autodiff against the closed form. Each error is the largest difference over the largest entry.

    Where all entries nearly cancel, as when one state has all the probability, it is over a thousandth of their terms.

    Attributes:
        score_error, hessian_error: of ∇m (Eq. 3.6) and of the mean of ∇²m (Eq. 3.7).
        difference_error: of the closed-form scores against finite differences of m along one random direction. It shows
            what both forms would share, such as a wrong `custom_jvp` or a `stop_gradient` in the energy.
        passed: whether the first two are under 1e-10, and the third under 1e-5.
        scores, hessian: the closed forms, [N, P] and [P, P].
        terms: the three lines of Eq. 3.7, [3, P, P]: those in g″, in ∇²E and in the covariance of ∇E.
    """

    score_error: float
    hessian_error: float
    difference_error: float
    scores: np.ndarray
    terms: np.ndarray

    @property
    def hessian(self) -> np.ndarray:
        return self.terms.sum(axis=0)

    @property
    def passed(self) -> bool:
        close = self.score_error < TOLERANCE and self.hessian_error < TOLERANCE
        return close and self.difference_error < DIFFERENCE_TOLERANCE

    def __repr__(self) -> str:
        errors = (
            f"score {self.score_error:.1e}, Hessian {self.hessian_error:.1e}, differences {self.difference_error:.1e}"
        )
        return f"<DerivativeCheck {'passed' if self.passed else 'FAILED'}: {errors}>"


@on_host(pure="hessian")
def check_derivatives(
    model: Model, estimator: Estimator | str, params: Any, x: Any, y: Any = None, *, derivatives: Any = None
) -> DerivativeCheck:
    """Compare `scores`, `hessian` and `jax.hessian` on the rows x with Eqs. 3.6 and 3.7 in closed form, in float64.

    g′ and g″ are written out for the named estimators, and otherwise come from g alone. To check your own, pass
    `derivatives`: a function from an array of R to the pair (g′, g″). A set may have at most 65,536 members.

    >>> import ebmjax as ebm
    >>> model = ebm.RBM(3, 2)
    >>> ebm.check_derivatives(model, "rm", np.linspace(-1, 1, model.size), [[0, 1, 1], [1, 0, 0]]).passed
    True
    """
    estimator, theta = as_estimator(estimator), flat(model, params)
    with precision(np.dtype(float)):
        params = model.unflatten(theta)
        rows = jax.device_get(checked_arguments(model, params, x, y)[1])
        m = frozen_criterion(model, estimator, rows)
        model, estimator = m.model, m.estimator
        every = neighborhoods_of(model, estimator.neighborhood, theta, rows.x, rows.y)
        each, terms = np.zeros((len(rows.x), model.size)), np.zeros((3, model.size, model.size))
        largest_change = size = 0.0  # of ∇E and of g′·R, which set the rounding error where a term nearly cancels
        differences, slopes = np.zeros((2, len(rows.x)))
        for n, local in enumerate(every):
            if np.isnan(local.r).any():
                raise InputError(
                    f"The energy is NaN or infinite at row {n}, or NaN at a neighbor. Use possible states."
                )
            _, g1, g2 = _transfer(estimator, local.r, local.s)
            if derivatives is not None:
                g1, g2 = (np.broadcast_to(np.asarray(a, float), local.r.shape) for a in derivatives(local.r))
            first = np.where(local.s > 0, g1 * local.r, 0) / len(local.r)
            second = np.where(local.s > 0, g2 * local.r**2, 0) / len(local.r)
            each[n] = first @ local.pull
            terms[0] += local.pull.T * (second + first) @ local.pull
            terms[1] += local.energy_curvature(first)
            terms[2] -= local.covariance(first)
            largest_change = max(largest_change, abs(local.changes).max())
            size = max(size, abs(first).sum())
            slopes[n], differences[n] = _along_a_line(estimator, local, each[n], n)
        terms /= len(rows.x)
        plain_scores, plain_hessian = _plain_derivatives(m, theta, rows)
        automatic_scores = np.array([scores(model, estimator, params, rows.x, rows.y), plain_scores])
        hessians = np.array([hessian(model, estimator, params, rows.x, rows.y), plain_hessian])
        return DerivativeCheck(
            score_error=relative_error(automatic_scores, each, 1e-3 * size * largest_change),
            hessian_error=relative_error(
                hessians, terms.sum(axis=0), max(abs(terms).max(), 1e-3 * size * largest_change**2)
            ),
            difference_error=relative_error(differences, slopes, 1e-4 * max(abs(each).max(), size)),
            scores=each,
            terms=terms,
        )


@program
def _plain_derivatives(summed: Criterion, theta: Array, rows: Row) -> tuple[Array, Array]:
    """The scores and H by `jax.grad` and `jax.hessian` themselves."""

    def m(theta: Array, row: Row) -> Array:
        return summed(summed.prepare(theta), row) / summed.estimator.neighborhood.count(summed.model.sizes)

    return equations.scores(m, theta, rows), equations.hessian(m, theta, rows)


def relative_error(a: Any, b: Any, scale: float = 0.0) -> float:
    """Infinite where either is not finite, so that it fails every limit."""
    if not np.isfinite(a).all() or not np.isfinite(b).all():
        return np.inf
    return float(np.max(abs(a - b)) / max(np.max(abs(a)), np.max(abs(b)), scale, np.finfo(float).tiny))


class Local(NamedTuple):
    """One row's neighborhoods. `states` has x and then the other members, and `mask` [C, M] marks those that exist."""

    model: Model
    theta: np.ndarray
    states: np.ndarray
    y: Any
    mask: np.ndarray
    r: np.ndarray  # R, [C]
    s: np.ndarray  # 1 − R, summed over the others so that it keeps its digits
    others: np.ndarray  # R of each other member, [C, M]
    changes: np.ndarray  # ∇E(x′) − ∇E(x), [C, M, P]
    pull: np.ndarray  # E_R[∇E] − ∇E(x), [C, P]

    @classmethod
    def at(cls, model: Model, theta: np.ndarray, states: np.ndarray, y: Any, mask: np.ndarray) -> "Local":
        energies, slopes = (np.asarray(a)[: mask.size + 1] for a in _energies(model, theta, states, y))
        live = mask & (energies[1:] != np.inf).reshape(mask.shape)
        energies = np.where(np.isfinite(energies[0]), energies, np.nan)
        logits = np.where(live, (energies[0] - energies[1:]).reshape(mask.shape), -np.inf)
        top = np.maximum(logits.max(axis=1), 0)
        own, mass = np.exp(-top), np.exp(logits - top[:, None])
        others = mass / (total := own + mass.sum(axis=1))[:, None]
        changes = np.where(live[..., None], (slopes[1:] - slopes[0]).reshape(*mask.shape, -1), 0)
        pull = np.einsum("cm,cmp->cp", others, changes)
        return cls(model, theta, states, y, mask, own / total, others.sum(axis=1), others, changes, pull)

    def covariance(self, weights: np.ndarray) -> np.ndarray:
        """Σ_c weight·Cov_R(∇E)."""
        changes = self.changes.reshape(self.mask.size, -1)
        return changes.T * (weights[:, None] * self.others).ravel() @ changes - self.pull.T * weights @ self.pull

    def energy_curvature(self, weights: np.ndarray) -> np.ndarray:
        """Σ_c weight·(E_R[∇²E] − ∇²E(x))."""
        factors = np.concatenate([[-weights @ self.s], (weights[:, None] * self.others).ravel()])
        factors = np.pad(factors, (0, len(self.states) - len(factors)))
        states = np.where(factors[:, None] != 0, self.states, self.states[0])
        return np.asarray(_curvature(self.model, self.theta, states, self.y, factors))


def neighborhoods_of(model: Model, neighborhood: Neighborhood, theta: np.ndarray, x: Any, y: Any) -> Iterator[Local]:
    """Each row's neighborhoods in turn, in float64 scope. Too many are refused at once."""
    shape = jax.eval_shape(partial(_members, neighborhood, model.sizes), np.asarray(x[0], float))[1].shape
    if max(np.prod(shape, dtype=float), model.size) * model.size > _MOST_NUMBERS:
        raise InputError(
            f"The closed form would hold {np.prod(shape):,} members of {model.size:,} parameters, past the limit of "
            "2^27 numbers. Check a smaller model of this kind."
        )
    return _each_row(model, neighborhood, theta, x, y)


def _each_row(model: Model, neighborhood: Neighborhood, theta: np.ndarray, x: Any, y: Any) -> Iterator[Local]:
    for n, row in enumerate(np.asarray(x, float)):
        others, mask = map(np.asarray, _members(neighborhood, model.sizes, row))
        if np.isnan(others[mask]).any():
            raise InputError(f"The neighborhood of row {n} lists a state that does not exist. Correct its function.")
        # A length from a few sizes lets estimators share the compiled energy.
        states = np.tile(row, (max(64, 1 << mask.size.bit_length()), 1))
        states[1 : mask.size + 1] = np.where(mask[..., None], others, row).reshape(mask.size, -1)
        yield Local.at(model, theta, states, None if y is None else y[n], mask)


@partial(program, static_argnames="sizes")
def _members(neighborhood: Neighborhood, sizes: tuple[int, ...], x: Array) -> tuple[Array, Array]:
    others, mask = neighborhood.members(sizes, x, slice(None))
    return others, jnp.broadcast_to(mask, others.shape[:2])


def _energy(model: Model, theta: Array, x: Array, y: Any) -> Array:
    return Energy.at(model, theta, y)(x)


@program
def _energies(model: Model, theta: Array, states: Array, y: Any) -> tuple[Array, Array]:
    return jax.vmap(lambda x: jax.value_and_grad(_energy, 1)(model, theta, x, y))(states)


@program
def _curvature(model: Model, theta: Array, states: Array, y: Any, factors: Array) -> Array:
    slope = jax.grad(lambda theta: factors @ jax.vmap(lambda x: _energy(model, theta, x, y))(states))
    return jax.lax.map(lambda v: jax.jvp(slope, (theta,), (v,))[1], jnp.eye(len(theta)))


@program
def _with_derivatives(transfer: Transfer, argument: Array) -> tuple[Array, Array, Array]:
    def g(value: Array) -> Array:
        return jnp.asarray(transfer.function(value, *transfer.args), float)

    return jax.vmap(lambda v: (g(v), jax.grad(g)(v), jax.grad(jax.grad(g))(v)))(argument)


def _transfer(estimator: Estimator, r: np.ndarray, s: np.ndarray) -> np.ndarray:
    """g, g′ and g″ of each component, [3, C]. They are 0 where x is alone in its set."""
    listed = getattr(estimator.transfer, "transfers", [estimator.transfer])
    choice, result = np.array(getattr(estimator.transfer, "choice", 0)), np.zeros((3, len(r)))
    for k, transfer in enumerate(listed):
        own = (choice == k) & (s != 0)
        p, q = np.where(own, r, 0.5), np.where(own, s, 0.5)
        with np.errstate(all="ignore"):
            # The transfer's own argument a(R), with a′ and a″.
            a, a1, a2 = {
                "r": (p, 1, 0),
                "log_r": (np.log(p), 1 / p, -1 / p**2),
                "log_odds": (np.log(p / q), 1 / (p * q), (p - q) / (p * q) ** 2),
            }[transfer.argument]
            g, slope, curvature = map(np.asarray, _with_derivatives(transfer, a))
            derivatives = (slope * a1, curvature * a1**2 + slope * a2)
            if transfer.function in _BY_HAND:
                derivatives = _BY_HAND[transfer.function](p, q, *map(float, transfer.args))
        result += np.where(own, [g, *derivatives], 0)
    return result


def _along_a_line(estimator: Estimator, local: Local, score: np.ndarray, seed: int) -> tuple[float, float]:
    """The slope of m in a random direction: from the score, and by fourth-order central differences."""
    largest_change = abs(local.changes).max(axis=(0, 1))
    direction = (
        np.random.default_rng(seed).normal(size=len(score)) / np.maximum(largest_change, 1) / np.sqrt(len(score))
    )

    def m(step: float) -> float:
        moved = Local.at(local.model, local.theta + step * direction, local.states, local.y, local.mask)
        return float(_transfer(estimator, moved.r, moved.s)[0].mean())

    h = 1e-4
    return score @ direction, (8 * (m(h) - m(-h)) - m(2 * h) + m(-2 * h)) / (12 * h)
