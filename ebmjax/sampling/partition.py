"""The log partition function and the entropy: exact where possible, and otherwise by annealed importance sampling."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..engine.host import on_host
from ..engine.programs import program
from ..errors import warn
from ..models import Model
from .gibbs import sweep_chains
from .query import Query, check_counts, query


class Approximation(NamedTuple):
    """A `value` in nats and its Monte Carlo standard `error`, which is 0 when `method` is `exact`.

    For a conditional model both have an entry per row of y.
    """

    value: Any
    error: Any
    method: str

    def __float__(self) -> float:
        return float(self.value)


@on_host()
def log_partition(
    model: Model,
    params: Any,
    *,
    y: Any = None,
    method: str = "auto",
    chains: int = 256,
    steps: int = 1000,
    seed: int = 0,
) -> Approximation:
    """log Z = log Σ_x exp(−E(x)).

    `method` is `exact`, for up to 2^24 states (for an RBM, of its smaller layer); `ais`, which anneals `chains` chains
    from the uniform distribution in `steps` Gibbs sweeps; or `auto`. The error cannot see a mode that no chain found,
    so a `FitWarning` says when a few chains carry the estimate.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(3)
    >>> round(float(ebm.log_partition(model, model.params)), 4)
    2.0794
    """
    with query(model, params, y, None) as q:
        if method != "ais":
            with query(*q.model._smaller(model.unflatten(q.theta)), y, None) as smaller:
                if smaller.is_exact(method, "ais"):
                    return _exact(smaller)[0]
        return _annealed(q, chains, steps, seed)[0]


@on_host()
def entropy(
    model: Model,
    params: Any,
    *,
    y: Any = None,
    method: str = "auto",
    chains: int = 256,
    steps: int = 1000,
    seed: int = 0,
) -> Approximation:
    """−Σ_x P(x) log P(x) = log Z + E[E], in nats. The arguments are those of `log_partition`.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> round(float(ebm.entropy(model, model.params).value / np.log(2)), 4)  # in bits
    2.0
    """
    with query(model, params, y, None) as q:
        return (_exact(q) if q.is_exact(method, "ais") else _annealed(q, chains, steps, seed))[1]


def _both(q: Query, values: np.ndarray, errors: np.ndarray, method: str) -> list[Approximation]:
    shaped = (lambda a: float(a[0])) if q.single else np.asarray
    return [Approximation(shaped(v), shaped(e), method) for v, e in zip(values.T, errors.T, strict=True)]


def _exact(q: Query) -> list[Approximation]:
    values = np.zeros((len(q.clamp), 2))
    for rows, _, logits in q.enumerated():
        top = logits.max()
        shifted = np.maximum(logits - top, -800)
        mass = np.exp(shifted)
        values[rows] = top + np.log(mass.sum()), np.log(mass.sum()) - np.vdot(mass, shifted) / mass.sum()
    return _both(q, values, np.zeros_like(values), "exact")


def _annealed(q: Query, chains: int, steps: int, seed: int) -> list[Approximation]:
    check_counts(chains=chains, steps=steps, seed=seed)
    first, case = q.cases()
    values, errors, fewest = np.zeros((len(first), 2)), np.zeros((len(first), 2)), np.inf
    for k, row in enumerate(first):
        y = None if q.y is None else np.repeat(q.y[row : row + 1], chains, axis=0)
        key = jax.random.fold_in(jax.random.key(seed), k)
        logs, energies = (np.asarray(a, float) for a in _anneal(q.model, q.theta, key, y, steps, chains))
        weights = np.exp(logs - logs.max())
        log_z = np.log(q.model.sizes).sum() + logs.max() + np.log(weights.mean())
        weights /= weights.mean()
        mean = weights @ energies / chains
        values[k] = log_z, log_z + mean
        # By the delta method, from each chain's influence on the two.
        errors[k] = np.std([weights, weights * (1 + energies - mean)], axis=1) / np.sqrt(max(chains - 1, 1))
        fewest = min(fewest, chains / np.mean(weights**2))
    if not fewest >= max(0.1 * chains, 10):
        warn(
            f"In effect {fewest:.1f} of {chains} annealing chains carry the estimate, so it and its error are likely "
            "too low. Raise steps.",
        )
    return _both(q, values[case], errors[case], "ais")


@partial(program, static_argnames="chains")
def _anneal(model: Model, theta: Array, key: Array, y: Any, steps: Any, chains: int) -> tuple[Array, Array]:
    """Each chain's log weight and final energy."""
    energies = jax.vmap(partial(model._energy, model.unflatten(theta)))

    def advance(t: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, logs = carry
        beta = ((t + 1) / steps).astype(x.dtype)
        return sweep_chains(model, theta, jax.random.fold_in(key, t), x, y, None, beta), logs - energies(x, y) / steps

    x = jax.random.randint(jax.random.fold_in(key, steps), (chains, len(model.sizes)), 0, jnp.asarray(model.sizes))
    x, logs = lax.fori_loop(0, steps, advance, (x.astype(theta.dtype), jnp.zeros(chains, theta.dtype)))
    return logs, energies(x, y)
