"""Draws, marginals and the most probable state: by enumeration where the free sites allow, and otherwise by Gibbs.

All take `y`, with a row per case for a conditional model, and `clamp`: a mapping from site (name or number) to state,
or an array [D] or [N, D] with −1 at the free sites. `method` is `auto`, `exact` or `gibbs`. Gibbs chains burn in for
`sweeps` sweeps, and raise a `FitWarning` if they have not mixed.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..engine.host import on_host
from ..engine.programs import program
from ..errors import InputError, warn
from ..models import Model
from .query import Query, check_counts, query

_PAIRS = 512  # of chains, for one case
_MOST_CELLS = 2**31


def _probabilities(logits: np.ndarray) -> np.ndarray:
    mass = np.exp(logits - logits.max())
    return mass / mass.sum()


def check_draws(n: int, sites: int) -> None:
    if n * sites > _MOST_CELLS:
        raise InputError(f"{n:,} draws would pass the limit of 2^31 cells. Draw in batches with different seeds.")


@on_host(pure="gibbs_step")
def sample(
    model: Model,
    params: Any,
    n: int | None = None,
    *,
    y: Any = None,
    clamp: Any = None,
    seed: int = 0,
    method: str = "auto",
    sweeps: int = 200,
    thin: int = 10,
) -> np.ndarray:
    """n draws of states, [n, D]. Where `y` or `clamp` has several rows, there is one draw for each.

    Exact draws are independent. Gibbs draws come from up to 1,024 chains, `thin` sweeps apart within each.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(["a", "b"])
    >>> ebm.sample(model, model.unflatten([0.0, -30.0, 60.0]), 2, clamp={"a": 1}).tolist()
    [[1, 1], [1, 1]]
    """
    with query(model, params, y, clamp) as q:
        cases = len(q.clamp)
        n = cases if n is None else n
        check_counts(n=n, sweeps=sweeps, thin=thin, seed=seed)
        if cases not in (1, n):
            raise InputError(f"There is one draw per row of y or clamp: {cases}, not {n}. Repeat rows to get more.")
        check_draws(n, len(model.sizes))
        if not q.is_exact(method, "gibbs"):
            if cases > 1:
                return q.gibbs(np.arange(n), sweeps, 1, 1, seed)[
                    0, np.random.default_rng(seed).integers(2, size=n), range(n)
                ].astype(int)
            pairs = int(np.clip(-(-n // 2), 16, _PAIRS))
            draws = q.gibbs(np.zeros(pairs, int), sweeps, thin, -(-n // (2 * pairs)), seed)
            return np.random.default_rng(seed).permutation(draws.reshape(-1, len(model.sizes)))[:n].astype(int)
        rng, x = np.random.default_rng(seed), np.broadcast_to(q.clamp, (n, len(model.sizes))).astype(int, order="C")
        for rows, free, logits in q.enumerated():
            rows = np.arange(n) if cases == 1 else rows
            if free.size:
                picks = rng.choice(logits.size, len(rows), p=_probabilities(logits).ravel())
                x[np.ix_(rows, free)] = np.transpose(np.unravel_index(picks, logits.shape))
        return x


def _chain_draws(q: Query, sweeps: int, seed: int) -> np.ndarray:
    """[N, draws, D]: `sweeps` successive states of two chains per row, or of more where the rows are few."""
    copies = max(1, 64 // len(q.clamp))
    draws = q.gibbs(np.tile(np.arange(len(q.clamp)), copies), sweeps, 1, sweeps, seed)
    return draws.reshape(-1, *q.clamp.shape).swapaxes(0, 1)


@on_host(pure="conditionals")
def marginals(
    model: Model,
    params: Any,
    *,
    y: Any = None,
    clamp: Any = None,
    seed: int = 0,
    method: str = "auto",
    sweeps: int = 500,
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
            draws = _chain_draws(q, sweeps, seed)
            result = np.stack([(draws == a).mean(axis=1) for a in states], axis=-1)
        return result[0] if q.single else result


@on_host()
def most_probable(
    model: Model,
    params: Any,
    *,
    y: Any = None,
    clamp: Any = None,
    seed: int = 0,
    method: str = "auto",
    sweeps: int = 200,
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
            draws = _chain_draws(q, sweeps, seed)
            starts = draws[:, np.random.default_rng(seed).permutation(draws.shape[1])[: max(16, 1024 // len(x))]]
            found, energies = jax.vmap(partial(descend, q.model, q.theta))(starts, q.y, q.clamp >= 0)
            x = np.asarray(found, int)[range(len(x)), np.argmin(energies, axis=1)]
        return x[0] if q.single else x


@program
def descend(model: Model, theta: Array, starts: Array, y: Any, clamped: Array) -> tuple[Array, Array]:
    """From each start [B, D], set each free site to its best state until none changes. Also gives the energies."""
    params, sizes = model.unflatten(theta), jnp.asarray(model.sizes)
    conditional = model._conditional(params, y)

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
        return x, model._energy(params, x, y)

    return jax.vmap(one)(starts.astype(theta.dtype))
