"""The log partition function and the entropy: exact where possible, and otherwise by annealing or tempering."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..engine.host import Seed, on_host
from ..engine.programs import program
from ..engine.reduction import map_rows
from ..errors import InputError, warn
from ..models import Model
from ..models.energy import Energy, smaller_model
from .gibbs import Record, random_states
from .query import Query, check_counts, query
from .runs import can_temper, tempered_draws
from .sweeps import FORBIDDEN, sweeper

_SAMPLED = ("ais", "tempering")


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
    seed: Seed = 0,
) -> Approximation:
    """log Z = log Σ_x exp(−E(x)).

    `method` is `exact`, for up to 2^24 states (for an RBM, of its smaller layer); `ais`, which anneals `chains` chains
    from the uniform distribution in `steps` Gibbs sweeps; `tempering`, which runs an eighth as many tempered chains for
    `steps` sweeps after their burn-in; or `auto`, which tries them in that order. The error cannot see a mode that no
    chain found, so a `FitWarning` says when a few chains carry the estimate, or tempered ones have not mixed.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(3)
    >>> round(float(ebm.log_partition(model, model.params)), 4)
    2.0794
    """
    with query(model, params, y, None) as q:
        if method not in _SAMPLED:
            with query(*smaller_model(q.model, model.unflatten(q.theta)), y, None) as smaller:
                if smaller.is_exact(method, *_SAMPLED):
                    return _exact(smaller)[0]
        return _sampled(q, method, chains, steps, seed)[0]


@on_host()
def entropy(
    model: Model,
    params: Any,
    *,
    y: Any = None,
    method: str = "auto",
    chains: int = 256,
    steps: int = 1000,
    seed: Seed = 0,
) -> Approximation:
    """−Σ_x P(x) log P(x) = log Z + E[E], in nats. The arguments are those of `log_partition`.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> round(float(ebm.entropy(model, model.params).value / np.log(2)), 4)  # in bits
    2.0
    """
    with query(model, params, y, None) as q:
        return (_exact(q) if q.is_exact(method, *_SAMPLED) else _sampled(q, method, chains, steps, seed))[1]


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


def _sampled(q: Query, method: str, chains: int, steps: int, seed: int) -> list[Approximation]:
    """By annealing, unless tempering is asked for, or a few annealing chains carry the estimate and tempering mixes."""
    check_counts(chains=chains, steps=steps, seed=seed)
    first, case = q.cases()
    if method != "tempering":
        values, errors, fewest = _annealed(q, first, chains, steps, seed)
        is_sound = fewest >= max(0.1 * chains, 10)
        annealed = _both(q, values[case], errors[case], "ais")
        if is_sound:
            return annealed
    pairs = max(chains // 16, 4)
    is_tempered = method == "tempering" or (method == "auto" and can_temper(q, pairs * len(first), 4 * steps))
    if is_tempered and any(_forbids_states(q.model, q.theta, None if q.y is None else q.y[row]) for row in first):
        if method == "tempering":
            raise InputError("Tempering cannot count the states that this energy forbids. Use the method 'ais'.")
    elif is_tempered:
        draws = tempered_draws(q, np.repeat(first, pairs), max(steps // 4, 50), max(steps, 200), 1, seed)
        if draws.fault and method == "tempering":
            warn(f"The tempered chains have not mixed: {draws.fault}. The estimate may be too low. Raise steps.")
        if not draws.fault or method == "tempering":
            values, errors = _stepping_stones(q, draws.record, len(first))
            return _both(q, values[case], errors[case], "tempering")
    warn(
        f"In effect {fewest:.1f} of {chains} annealing chains carry the estimate, so it and its error are likely "
        "too low. Raise steps.",
    )
    return annealed


@program
def _forbids_states(model: Model, theta: Array, y: Any) -> Array:
    """Whether it does so for enough of them to matter in log Z."""
    x = random_states(jax.random.key(0), 4096, model, theta.dtype)
    return (map_rows(Energy.at(model, theta, y), x) >= FORBIDDEN).any()


def _stepping_stones(q: Query, record: Record, cases: int) -> tuple[np.ndarray, np.ndarray]:
    """The values and errors of log Z and the entropy, [cases, 2], from the ratios of Z between adjacent rungs."""
    logs = record.log_ratios.astype(float).reshape(cases, -1, record.log_ratios.shape[1])
    energies, top = record.mean[:, -1].astype(float).reshape(cases, -1), logs.max(axis=1, keepdims=True)
    ratios = np.exp(logs - top)
    mean = ratios.mean(axis=1, keepdims=True)
    log_z = np.log(q.model.sizes).sum() + np.sum(top + np.log(mean), axis=(1, 2))
    influences = np.sum(ratios / mean, axis=2)  # of each chain, by the delta method
    errors = np.std([influences, influences + energies], axis=2, ddof=1).T / np.sqrt(energies.shape[1])
    return np.column_stack([log_z, log_z + energies.mean(axis=1)]), errors


def _annealed(q: Query, rows: np.ndarray, chains: int, steps: int, seed: int) -> tuple[np.ndarray, np.ndarray, float]:
    """The same for these rows by annealing, and the fewest chains that in effect carry an estimate."""
    values, errors, fewest = np.zeros((len(rows), 2)), np.zeros((len(rows), 2)), np.inf
    for k, row in enumerate(rows):
        y = None if q.y is None else q.y[row]
        key = jax.random.fold_in(jax.random.key(seed), k)
        logs, energies = (np.asarray(a, float) for a in _anneal(q.model, q.theta, key, y, steps, chains))
        weights = np.exp(logs - logs.max())
        log_z = np.log(q.model.sizes).sum() + logs.max() + np.log(weights.mean())
        weights /= weights.mean()
        mean = weights @ energies / chains
        values[k] = log_z, log_z + mean
        # By the delta method, from each chain's influence on the two.
        errors[k] = np.std([weights, weights * (1 + energies - mean)], axis=1) / np.sqrt(max(chains - 1, 1))
        fewest = np.minimum(fewest, chains / np.mean(weights**2))
    return values, errors, fewest


@partial(program, static_argnames="chains")
def _anneal(model: Model, theta: Array, key: Array, y: Any, steps: Any, chains: int) -> tuple[Array, Array]:
    """Each chain's log weight and final energy."""
    energies = jax.vmap(Energy.at(model, theta, y))
    sweep = jax.vmap(sweeper(model, theta, y, None), (0, 0, None))

    def advance(t: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, logs = carry
        keys = jax.random.split(jax.random.fold_in(key, t), chains)
        return sweep(keys, x, ((t + 1) / steps).astype(x.dtype)), logs - energies(x) / steps

    x = random_states(jax.random.fold_in(key, steps), chains, model, theta.dtype)
    x, logs = lax.fori_loop(0, steps, advance, (x, jnp.zeros(chains, theta.dtype)))
    return logs, energies(x)
