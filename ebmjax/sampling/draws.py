"""Draws, marginals and the most probable state: by enumeration where the free sites allow, and otherwise by Gibbs.

All take `y`, with a row per case for a conditional model, and `clamp`: a mapping from site (name or number) to state,
or an array [D] or [N, D] with −1 at the free sites. `method` is `auto`, `exact` or `gibbs`. Gibbs chains burn in for
`sweeps` sweeps, are tempered as `sample` describes, and raise a `FitWarning` if they have not mixed.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..errors import InputError, warn
from ..models import Model
from ..models.energy import Energy
from ..runtime.host import Seed, on_host
from ..runtime.memory import check_memory
from ..runtime.programs import program
from .query import Query, check_counts, query, starting_states
from .runs import TEMPERED_PAIRS, Draws, mixed_draws

_MOST_CELLS = 2**31
_BYTES_PER_CELL, _BYTES_PER_DRAW = 32, 32  # at the peak, while the states are copied and given their labels
_IN_BATCHES = "Draw in batches with different seeds."


def _probabilities(logits: np.ndarray) -> np.ndarray:
    mass = np.exp(logits - logits.max())
    return mass / mass.sum()


def check_draws(n: int, sites: int) -> None:
    if int(n) * sites > _MOST_CELLS:
        raise InputError(f"{n:,} draws would pass the limit of 2^31 cells. {_IN_BATCHES}")
    check_memory(int(n) * (_BYTES_PER_CELL * sites + _BYTES_PER_DRAW), f"A table of {n:,} draws", _IN_BATCHES)


@on_host(pure="gibbs_step")
def sample(
    model: Model,
    params: Any,
    n: int | None = None,
    *,
    y: Any = None,
    clamp: Any = None,
    seed: Seed = 0,
    method: str = "auto",
    sweeps: int = 200,
    thin: int = 10,
    init: Any = None,
    chains: int = 1024,
    tempering: bool | None = None,
) -> np.ndarray:
    """n draws of states, [n, D]. Where `y` or `clamp` has several rows, there is one draw for each.

    Exact draws are independent. Gibbs draws come from up to about `chains` chains, `thin` sweeps apart within each.

    Args:
        init: states [D] or [N, D] at which Gibbs chains start, in place of random ones. Draw k then comes from a chain
            that started at row k modulo N, and by default there is one draw for each row.
        tempering: whether to temper the chains. By default they are if plain chains from random starts do not mix,
            and the model is not too large.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(["a", "b"])
    >>> ebm.sample(model, model.unflatten([0.0, -30.0, 60.0]), 2, clamp={"a": 1}).tolist()
    [[1, 1], [1, 1]]
    """
    with query(model, params, y, clamp) as q:
        cases = len(q.clamp)
        init = None if init is None else starting_states(model, init, cases)
        n = max(cases, 1 if init is None else len(init)) if n is None else n
        check_counts(n=n, sweeps=sweeps, thin=thin, seed=seed, chains=chains)
        if cases not in (1, n):
            raise InputError(f"There is one draw per row of y or clamp: {cases}, not {n}. Repeat rows to get more.")
        check_draws(n, len(model.sizes))
        if init is not None or tempering:
            if method == "exact":
                raise InputError("init and tempering are for Gibbs chains. Leave them out, or use the method 'gibbs'.")
            method = "gibbs" if method == "auto" else method
        if not q.is_exact(method, "gibbs"):
            tempering = tempering if init is None else bool(tempering)
            return _gibbs_sample(q, n, sweeps, thin, seed, init, chains, tempering).astype(int)
        rng, x = np.random.default_rng(seed), np.broadcast_to(q.clamp, (n, len(model.sizes))).astype(int, order="C")
        for rows, free, logits in q.enumerated():
            rows = np.arange(n) if cases == 1 else rows
            if free.size:
                picks = rng.choice(logits.size, len(rows), p=_probabilities(logits).ravel())
                x[np.ix_(rows, free)] = np.transpose(np.unravel_index(picks, logits.shape))
        return x


def _gibbs_sample(
    q: Query, n: int, sweeps: int, thin: int, seed: int, init: Any, chains: int, tempering: bool | None
) -> np.ndarray:
    sites = len(q.model.sizes)
    if len(q.clamp) > 1:
        starts = None if init is None else np.repeat(np.broadcast_to(init, (n, sites)), 2, axis=0)
        return _checked(mixed_draws(q, np.arange(n), sweeps, 1, 1, seed, init=starts, tempering=tempering))[:, 0, 0]
    fold = -(-min(n, chains) // (2 * TEMPERED_PAIRS))
    pairs, starts = fold * TEMPERED_PAIRS, None
    if init is not None:
        fold, pairs = 1, len(init[:n]) * -(-pairs // len(init[:n]))
        starts = np.resize(init[:n], (2 * pairs, sites))
    rows, kept = np.zeros(pairs, int), -(-n // (2 * pairs))
    x = _checked(mixed_draws(q, rows, sweeps, thin, kept, seed, fold=fold, init=starts, tempering=tempering))
    x = x.reshape(2 * pairs, kept, sites).swapaxes(0, 1).reshape(-1, sites)
    return (x if init is not None else np.random.default_rng(seed).permutation(x))[:n]


def _checked(draws: Draws) -> np.ndarray:
    """Their states, with a warning if the chains have not mixed."""
    if draws.fault:
        warn(
            f"The Gibbs chains have not mixed: {draws.fault}. The draws may depend on their starts. Raise --sweeps "
            "(sweeps=), and for a model with well-separated modes add --tempering (tempering=True)."
        )
    return draws.x


def _chain_draws(q: Query, sweeps: int, seed: int, tempering: bool | None) -> np.ndarray:
    """[N, draws, D]: `sweeps` successive states of two chains per row, or of more where the rows are few."""
    copies = max(1, 64 // len(q.clamp))
    rows, fold = np.repeat(np.arange(len(q.clamp)), copies), math.gcd(copies, 4)
    x = _checked(mixed_draws(q, rows, sweeps, 1, sweeps, seed, fold=fold, tempering=tempering))
    return x.reshape(len(q.clamp), -1, x.shape[-1])


@on_host(pure="conditionals")
def marginals(
    model: Model,
    params: Any,
    *,
    y: Any = None,
    clamp: Any = None,
    seed: Seed = 0,
    method: str = "auto",
    sweeps: int = 500,
    tempering: bool | None = None,
) -> np.ndarray:
    """P(x_i = a | the clamped sites, y): [D, max q], or [N, D, max q] where `y` or `clamp` has rows.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> ebm.marginals(model, model.unflatten([0.0, 0.0, np.log(3)]), clamp={0: 1}).round(2).tolist()
    [[0.0, 1.0], [0.25, 0.75]]
    """
    check_counts(sweeps=sweeps, seed=seed)
    with query(model, params, y, clamp) as q:
        states = np.arange(max(model.sizes))
        if q.is_exact(method, "gibbs"):
            result = (q.clamp[..., None] == states).astype(float)
            for rows, free, logits in q.enumerated():
                p = _probabilities(logits)
                for site in free:
                    result[rows, site, : len(p)] = p.reshape(len(p), -1).sum(axis=1)
                    p = p.sum(axis=0)
        else:
            draws = _chain_draws(q, sweeps, seed, tempering)
            result = np.stack([(draws == a).mean(axis=1) for a in states], axis=-1)
        return result[0] if q.single else result


@on_host()
def most_probable(
    model: Model,
    params: Any,
    *,
    y: Any = None,
    clamp: Any = None,
    seed: Seed = 0,
    method: str = "auto",
    sweeps: int = 200,
    tempering: bool | None = None,
) -> np.ndarray:
    """The state of lowest energy given the clamped sites and y: [D], or [N, D] where `y` or `clamp` has rows.

    Where the states are too many to list, it is the best that greedy descent reaches from Gibbs draws, with a warning.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> ebm.most_probable(model, model.unflatten([1.0, -3.0, 1.0])).tolist()
    [1, 0]
    """
    check_counts(sweeps=sweeps, seed=seed)
    with query(model, params, y, clamp) as q:
        x = q.clamp.astype(int)
        if q.is_exact(method, "gibbs"):
            for rows, free, logits in q.enumerated():
                x[np.ix_(rows, free)] = np.unravel_index(logits.argmax(), logits.shape)
        else:
            warn("The states were searched, not listed: a better one may exist.")
            draws = _chain_draws(q, sweeps, seed, tempering)
            starts = draws[:, np.random.default_rng(seed).permutation(draws.shape[1])[: max(16, 1024 // len(x))]]
            found, energies = jax.vmap(partial(descend, q.model, q.theta))(starts, q.y, q.clamp >= 0)
            x = np.asarray(found, int)[range(len(x)), np.argmin(energies, axis=1)]
        return x[0] if q.single else x


@program
def descend(model: Model, theta: Array, starts: Array, y: Any, clamped: Array) -> tuple[Array, Array]:
    """From each start [B, D], set each free site to its best state until none changes. Also gives the energies."""
    params, sizes = model.unflatten(theta), jnp.asarray(model.sizes)
    conditional = Energy(model, params, y).conditional()

    def update(i: Array, x: Array) -> Array:
        energies = jnp.where(jnp.arange(max(model.sizes)) < sizes[i], conditional(x, i), jnp.inf)
        better = ~clamped[i] & (energies.min() < energies[x[i].astype(int)])
        return x.at[i].set(jnp.where(better, energies.argmin(), x[i]))

    def one(x: Array) -> tuple[Array, Array]:
        x, _, _ = lax.while_loop(
            lambda s: jnp.any(s[0] != s[1]) & (s[2] < 100),
            lambda s: (lax.fori_loop(0, len(x), update, s[0]), s[0], s[2] + 1),
            (x, x - 1, 0),
        )
        return x, Energy(model, params, y)(x)

    return jax.vmap(one)(starts.astype(theta.dtype))
