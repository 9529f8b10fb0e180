"""Gibbs sampling: a pure step, and chains run in pairs so that their mixing can be checked."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..engine.programs import program
from ..models import Model


def gibbs_step(model: Model, params: Any, key: Array, x: Any, y: Any = None, *, clamped: Any = None) -> Array:
    """One sweep over the sites of one row x [D], each drawn given the others. It is pure: `vmap` it over chains.

    Sites where the boolean `clamped` [D] is True keep their states. The result has the dtype of x.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> ebm.gibbs_step(model, model.unflatten([30.0, -30.0, 0.0]), jax.random.key(0), jnp.array([0, 1])).tolist()
    [1, 0]
    """
    theta, x = jnp.asarray(model.flatten(params)), jnp.asarray(x)
    y = None if y is None else jnp.asarray(y)
    return sweeper(model._frozen(y), theta, y, clamped)(key, x.astype(theta.dtype), None).astype(x.dtype)


def sweeper(model: Model, theta: Array, y: Any, clamped: Any) -> Callable[[Array, Array, Any], Array]:
    """The function `(key, x, beta)` that sweeps once under exp(−β·E). A β of None is 1."""
    params, sizes = model.unflatten(theta), jnp.asarray(model.sizes)
    conditional = model._sweep_conditional(params, jnp.zeros(len(sizes), theta.dtype), y)

    def sweep(key: Array, x: Array, beta: Any) -> Array:
        if model._block_sweep is not None and beta is None:
            if clamped is None:
                return model._block_sweep(params, key, x)
            return jnp.where(jnp.asarray(clamped), x, model._block_sweep(params, key, x))
        noise = jax.random.uniform(key, x.shape, x.dtype)

        def update(i: Array, x: Array) -> Array:
            logits = -conditional(x, i) * (1 if beta is None else beta)
            if len(logits) == 2:
                state = (noise[i] < jax.nn.sigmoid(logits[1] - logits[0])).astype(x.dtype)
            else:
                below = jnp.cumsum(jax.nn.softmax(logits, where=jnp.arange(len(logits)) < sizes[i]))
                state = jnp.minimum(jnp.sum(noise[i] >= below), sizes[i] - 1).astype(x.dtype)
            return x.at[i].set(state if clamped is None else jnp.where(jnp.asarray(clamped)[i], x[i], state))

        return lax.fori_loop(0, len(x), update, x)

    return sweep


def sweep_chains(
    model: Model, theta: Array, key: Array, x: Array, y: Any, clamped: Any = None, beta: Any = None
) -> Array:
    """One sweep of each chain in x [B, D]. `y` and `clamped` have a row per chain, or are None."""

    def one(key: Array, x: Array, y: Any, clamped: Any) -> Array:
        return sweeper(model, theta, y, clamped)(key, x, beta)

    return jax.vmap(one)(jax.random.split(key, len(x)), x, y, clamped)


class Run(NamedTuple):
    """`draws` [kept, B, D], and each chain's mean and variance [B, D + 1] of its states and its energy."""

    draws: Array
    mean: Array
    variance: Array


@partial(program, static_argnames="kept")
def run_chains(
    model: Model, theta: Array, key: Array, x: Array, y: Any, clamped: Any, sweeps: Any, thin: Any, kept: int
) -> Run:
    """`sweeps` sweeps of burn-in, then `kept` draws `thin` sweeps apart. The moments leave out half the burn-in."""
    first = sweeps // 2

    def statistics(x: Array) -> Array:
        energies = jax.vmap(partial(model._energy, model.unflatten(theta)))(x, y)
        return jnp.column_stack([x, energies])

    def advance(t: Array, carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        x, mean, squares, draws = carry
        x = sweep_chains(model, theta, jax.random.fold_in(key, t), x, y, clamped)
        now, count = statistics(x), jnp.maximum(t + 1 - first, 1).astype(x.dtype)
        following = mean + (now - mean) / count  # Welford's update, which a count of 1 restarts
        squares = jnp.where(count > 1, squares + (now - mean) * (now - following), 0)
        return x, following, squares, draws.at[jnp.maximum((t - sweeps) // thin, 0)].set(x.astype(jnp.int16))

    zeros, total = jnp.zeros((len(x), x.shape[1] + 1), x.dtype), sweeps + kept * thin
    _, mean, squares, draws = lax.fori_loop(
        0, total, advance, (x, zeros, zeros, jnp.zeros((kept, *x.shape), jnp.int16))
    )
    return Run(draws, mean, squares / (total - first))


@partial(program, static_argnames="n")
def independent_draws(
    model: Model, theta: Array, y: Any, seed: int, numbers: Array, sweeps: int, n: int
) -> tuple[Array, Any, Array]:
    """For each number, a table of n rows: their states [B, n, D] and y, and whether all have a finite energy.

    Each row ends a chain of its own from a random start, and has a random row of y.
    """

    def table(number: Array) -> tuple[Array, Any, Array]:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), n), number)
        start_key, y_key, sweep_key = jax.random.split(key, 3)
        start = jax.random.randint(start_key, (n, len(model.sizes)), 0, jnp.asarray(model.sizes)).astype(theta.dtype)
        own_y = None if y is None else jax.random.choice(y_key, y, (n,))
        x = lax.fori_loop(
            0, sweeps, lambda t, x: sweep_chains(model, theta, jax.random.fold_in(sweep_key, t), x, own_y), start
        )
        energies = jax.vmap(partial(model._energy, model.unflatten(theta)))(x, own_y)
        return x.astype(jnp.int16), own_y, jnp.isfinite(energies).all()

    x, own_y, finite = jax.vmap(table)(numbers)
    return x, own_y, finite.all()


def r_hat(mean: np.ndarray, variance: np.ndarray) -> float:
    """The largest potential scale reduction over the sites and the energy, from pairs of chains [2, B, D + 1].

    It is near 1 when two chains from far-apart starts differ no more than each varies. Pairs are pooled, since one
    alone is noisy; but one that is plainly stuck must not hide among the rest, so above 2 it counts on its own.
    """
    between, within = (mean[0] - mean[1]) ** 2 / 2, variance.mean(axis=0) + 1e-12 * (1 + (mean**2).mean(axis=0))
    pooled, alone = (
        np.sqrt(1 + ratio.max()) for ratio in (between.mean(axis=0) / within.mean(axis=0), between / within)
    )
    return float(max(pooled, alone) if alone > 2 else pooled)
