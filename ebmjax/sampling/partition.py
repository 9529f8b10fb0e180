"""The log partition function and the entropy: exact where possible, and otherwise by annealing or tempering."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..engine.reduction import map_rows
from ..errors import InputError, warn
from ..models import Model
from ..models.energy import Energy, smaller_model
from ..runtime.host import Seed, on_host
from ..runtime.programs import program
from .gibbs import random_states
from .ladder import count_rungs
from .narrow_modes import Weighted, narrow_modes
from .query import Query, check_chains, check_counts, query, starting_states
from .runs import Draws, can_temper, tempered_draws
from .sweeps import FORBIDDEN, sweeper

_SAMPLED = ("ais", "tempering")
_MOST_STARTS = 4096  # of the states `init`, whose energies are compared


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
    init: Any = None,
) -> Approximation:
    """log Z = log Σ_x exp(−E(x)).

    `method` is `exact`, for up to 2^24 states (for an RBM, of its smaller layer); `ais`, which anneals `chains` chains
    from the uniform distribution in `steps` Gibbs sweeps; `tempering`, which runs an eighth as many tempered chains for
    `steps` sweeps after their burn-in; or `auto`, which tries them in that order.

    Both can miss a narrow mode. So such modes are sought from the corners, and from the states `init` [N, D], such as
    the rows of a table, and are weighed apart. The error cannot see a mode that no chain found, so a `FitWarning` says
    when a few chains carry the estimate, or tempered ones have not mixed.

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
        return _sampled(q, method, chains, steps, seed, init)[0]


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
    init: Any = None,
) -> Approximation:
    """−Σ_x P(x) log P(x) = log Z + E[E], in nats. The arguments are those of `log_partition`.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> round(float(ebm.entropy(model, model.params).value / np.log(2)), 4)  # in bits
    2.0
    """
    with query(model, params, y, None) as q:
        if q.is_exact(method, *_SAMPLED):
            return _exact(q)[1]
        return _sampled(q, method, chains, steps, seed, init)[1]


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


class _Estimate(NamedTuple):
    """Log Z and the entropy, their errors, and how many chains in effect carry them."""

    values: np.ndarray
    errors: np.ndarray
    effective_chains: float


def _sampled(q: Query, method: str, chains: int, steps: int, seed: int, init: Any) -> list[Approximation]:
    """By annealing, unless tempering is asked for, or a few annealing chains carry the estimate and tempering mixes."""
    check_counts(chains=chains, steps=steps, seed=seed)
    first, case = q.cases()
    rng = np.random.default_rng(seed)
    starts = np.zeros((0, len(q.model.sizes)), int) if init is None else starting_states(q.model, init)
    starts = starts[rng.permutation(len(starts))[:_MOST_STARTS]]

    def approximations(estimates: list[_Estimate], name: str) -> list[Approximation]:
        values, errors, _ = map(np.array, zip(*estimates, strict=True))
        return _both(q, values[case], errors[case], name)

    if method != "tempering":
        check_chains(q, chains, "Lower chains (chains=), and raise steps instead.")
        estimates = [
            _with_narrow_modes(q, row, _annealed(q, row, chains, steps, seed, number), starts, rng)
            for number, row in enumerate(first)
        ]
        fewest = np.min([estimate.effective_chains for estimate in estimates])
        annealed = approximations(estimates, "ais")
        if fewest >= max(0.1 * chains, 10):
            return annealed
    pairs = max(chains // 16, 4)
    is_tempered = method == "tempering" or (method == "auto" and can_temper(q, pairs * len(first), 4 * steps))
    if is_tempered and any(_forbids_states(q.model, q.theta, None if q.y is None else q.y[row]) for row in first):
        if method == "tempering":
            raise InputError("Tempering cannot count the states that this energy forbids. Use the method 'ais'.")
    elif is_tempered:
        check_chains(q, 2 * pairs * len(first), "Lower chains (chains=).", rungs=count_rungs(q.model.sizes))
        draws = tempered_draws(q, np.repeat(first, pairs), max(steps // 4, 50), max(steps, 200), 1, seed)
        if draws.fault and method == "tempering":
            warn(f"The tempered chains have not mixed: {draws.fault}. The estimate may be too low. Raise steps.")
        if not draws.fault or method == "tempering":
            tempered = zip(first, _stepping_stones(q, draws, len(first)), strict=True)
            return approximations([_with_narrow_modes(q, *each, starts, rng) for each in tempered], "tempering")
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


def _stepping_stones(q: Query, draws: Draws, cases: int) -> list[Weighted]:
    """Each case's tempered chains. Z is the product of its ratios between adjacent rungs."""
    record = draws.record
    logs = record.log_ratios.astype(float).reshape(cases, -1, record.log_ratios.shape[1])
    top = logs.max(axis=1, keepdims=True)
    ratios = np.exp(logs - top)
    mean = ratios.mean(axis=1, keepdims=True)
    log_z = np.log(q.model.sizes).sum() + np.sum(top + np.log(mean), axis=(1, 2))
    # A chain's weight is Z times its influence on that product, so the weights' spread gives the error.
    influences = np.sum(ratios / mean - 1, axis=2)
    log_weights = log_z[:, None] + influences - np.log(np.exp(influences).mean(axis=1, keepdims=True))
    energies = record.mean[:, -1].astype(float).reshape(cases, -1)
    return list(map(Weighted, log_weights, energies, draws.x.reshape(*energies.shape, -1)))


def _annealed(q: Query, row: int, chains: int, steps: int, seed: int, number: int) -> Weighted:
    """The annealed chains of this row of the query, which is the case of that number."""
    key = jax.random.fold_in(jax.random.key(seed), number)
    logs, energies, x = jax.device_get(_anneal(q.model, q.theta, key, None if q.y is None else q.y[row], steps, chains))
    return Weighted(np.log(q.model.sizes).sum() + logs.astype(float), energies.astype(float), x.astype(np.int16))


def _with_narrow_modes(q: Query, row: int, chains: Weighted, starts: np.ndarray, rng: np.random.Generator) -> _Estimate:
    """From these chains, with the modes that they seldom reach weighed apart."""
    from scipy.special import logsumexp

    modes = narrow_modes(q.model, q.theta, None if q.y is None else q.y[row], starts, chains.x, rng)
    if modes is None:
        return _estimate([chains])
    samples, is_covered = modes
    elsewhere = chains._replace(log_weights=np.where(is_covered, -np.inf, chains.log_weights))
    whole = _estimate([elsewhere, samples])
    # A mode that holds less than one chain's share may lack a chain by chance, and is then counted twice.
    log_mass, log_z = logsumexp(samples.log_weights) - np.log(len(samples.log_weights)), whole.values[0]
    log_one_chain = logsumexp(elsewhere.log_weights) - 2 * np.log(len(is_covered))
    errors = np.hypot(whole.errors, np.exp(min(log_mass, log_one_chain) - log_z))
    # If a few chains carry the rest of the states, that part may be far too low, however small it looks.
    rest = whole if is_covered.all() else _estimate([elsewhere])
    return _Estimate(whole.values, errors, min(whole.effective_chains, rest.effective_chains))


def _estimate(parts: list[Weighted]) -> _Estimate:
    """From independent samples of parts of the state space, whose mean weights add up to Z."""
    top = np.max([part.log_weights.max() for part in parts])
    shares = [np.exp(part.log_weights - top) / len(part.log_weights) for part in parts]
    total = sum(share.sum() for share in shares)
    shares = [share / total for share in shares]
    energies = [np.where(share > 0, part.energies, 0) for share, part in zip(shares, parts, strict=True)]
    mean_energy = sum(share @ energy for share, energy in zip(shares, energies, strict=True))
    # By the delta method, from each sample's influence on the two.
    variances = sum(
        np.var([share, share * (1 + energy - mean_energy)], axis=1) * len(share) ** 2 / max(len(share) - 1, 1)
        for share, energy in zip(shares, energies, strict=True)
    )
    log_z = top + np.log(total)
    effective_chains = 1 / sum(share @ share for share in shares)
    return _Estimate(np.array([log_z, log_z + mean_energy]), np.sqrt(variances), effective_chains)


@partial(program, static_argnames="chains")
def _anneal(model: Model, theta: Array, key: Array, y: Any, steps: Any, chains: int) -> tuple[Array, ...]:
    """Each chain's log weight, and its final energy and state."""
    energies = jax.vmap(Energy.at(model, theta, y))
    sweep = jax.vmap(sweeper(model, theta, y, None), (0, 0, None))

    def advance(t: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, logs = carry
        keys = jax.random.split(jax.random.fold_in(key, t), chains)
        return sweep(keys, x, ((t + 1) / steps).astype(x.dtype)), logs - energies(x) / steps

    x = random_states(jax.random.fold_in(key, steps), chains, model, theta.dtype)
    x, logs = lax.fori_loop(0, steps, advance, (x, jnp.zeros(chains, theta.dtype)))
    return logs, energies(x), x
