"""Gibbs chains, plain or tempered, as pure functions."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..models import Model
from ..models.energy import Energy, frozen_model
from ..pandas_labels import with_labels_aligned
from ..runtime.programs import program
from .ladder import swapped
from .sweeps import sweeper

_ENERGIES = 24  # that are observed in a plain chain, since one can cost more than a sweep


@with_labels_aligned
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
    return sweeper(frozen_model(model, y), theta, y, clamped)(key, x.astype(theta.dtype), None).astype(x.dtype)


class Chains(NamedTuple):
    """B chains, each with a state on every one of R rungs. Plain chains have one rung, and no `betas`.

    Attributes:
        x: the states as floats, [B, R, D]. The last rung is the model's own.
        renewed: whether each has been at β = 0, and so owes nothing to its start, [B, R].
        y, clamped: a row for each chain, or None.
        betas: the rungs' inverse temperatures, [R].
    """

    x: Any
    renewed: Any
    y: Any = None
    clamped: Any = None
    betas: Any = None

    @classmethod
    def at(cls, x: Any, y: Any = None, clamped: Any = None, rungs: int = 1) -> Self:
        """Chains with all their rungs at the states x [B, D], on a ladder that is yet to be tuned."""
        xp = x.__array_namespace__()
        betas = None if rungs == 1 else xp.linspace(0, 1, rungs, dtype=x.dtype) ** 2
        return cls(xp.repeat(x[:, None], rungs, axis=1), xp.zeros((len(x), rungs), bool), y, clamped, betas)


_EACH_CHAIN = Chains(0, 0, 0, 0, None)


def _energies(model: Model, theta: Array, chain: Chains) -> Array:
    return jax.vmap(Energy.at(model, theta, chain.y))(chain.x).astype(theta.dtype)


def _stepper(
    model: Model, theta: Array, key: Array, first: Chains
) -> Callable[[Array, Chains], tuple[Chains, Any, Any]]:
    """One chain's step number t: a sweep of each rung, and then swaps.

    If the chain is tempered, it also gives the rungs' energies and the pairs' chances of refusing.
    """
    sweep = sweeper(model, theta, first.y, first.clamped)

    def step(t: Array, chain: Chains) -> tuple[Chains, Any, Any]:
        own_key = jax.random.fold_in(key, t)
        if chain.betas is None:
            return chain._replace(x=sweep(own_key, chain.x[0], None)[None]), None, jnp.zeros(0, theta.dtype)
        keys = jax.random.split(own_key, len(chain.x) + 1)
        chain = chain._replace(x=jax.vmap(sweep)(keys[1:], chain.x, chain.betas))
        energies = _energies(model, theta, chain)
        order, refusals = swapped(keys[0], t % 2, chain.betas, energies)
        return chain._replace(x=chain.x[order], renewed=chain.renewed.at[0].set(True)[order]), energies[order], refusals

    return step


def _each_chain(function: Callable[[Array, Chains], Any], key: Array, chains: Chains) -> Any:
    return jax.vmap(function, (0, _EACH_CHAIN))(jax.random.split(key, len(chains.x)), chains)


def advance(model: Model, theta: Array, key: Array, chains: Chains, sweeps: Any, done: Any = 0) -> Chains:
    """The chains after so many more sweeps. `done` counts the earlier ones, so that swaps go on in turn."""

    def one(key: Array, chain: Chains) -> tuple[Array, Array]:
        step = _stepper(model, theta, key, chain)
        return lax.fori_loop(done, done + sweeps, lambda t, chain: step(t, chain)[0], chain)[:2]

    x, renewed = _each_chain(one, key, chains)
    return chains._replace(x=x, renewed=renewed)


class Record(NamedTuple):
    """What each chain showed after half of its burn-in. Every entry has a leading axis for the chains.

    Attributes:
        count: how often each of its states, and its energy, was observed, [D + 1].
        mean, variance: of the last rung's states and then its energy, [D + 1].
        renewed: the share of the time that the last rung's state was.
        refusals: each pair of rungs' mean chance of refusing a swap, [R − 1].
        log_ratios: the log of the mean of exp(−Δβ·E) on each pair's hotter rung, which estimates their ratio of Z.
    """

    count: Any
    mean: Any
    variance: Any
    renewed: Any
    refusals: Any
    log_ratios: Any

    def including(self, chain: Chains, energies: Array, refusals: Array, has_energies: Array) -> "Record":
        """With one more observation, by Welford's update."""
        is_seen = jnp.append(jnp.ones(len(self.count) - 1, bool), has_energies)
        count = self.count + is_seen
        share, each_step = is_seen / count.clip(1), 1 / count[0]
        now = jnp.append(chain.x[-1], energies[-1])
        mean = self.mean + share * (now - self.mean)
        log_ratios = self.log_ratios
        if chain.betas is not None:
            total = jnp.logaddexp(log_ratios + jnp.log(self.count[0]), -jnp.diff(chain.betas) * energies[:-1])
            log_ratios = total + jnp.log(each_step)
        return Record(
            count,
            mean,
            self.variance + share * ((now - self.mean) * (now - mean) - self.variance),
            self.renewed + each_step * (chain.renewed[-1] - self.renewed),
            self.refusals + each_step * (refusals - self.refusals),
            log_ratios,
        )


class Run(NamedTuple):
    """The chains at the end, their `draws` [B, kept, D] and their `record`."""

    chains: Chains
    draws: Any
    record: Record


@partial(program, static_argnames="kept")
def run_chains(model: Model, theta: Array, key: Array, chains: Chains, sweeps: Any, thin: Any, kept: int) -> Run:
    """`sweeps` sweeps of burn-in, then `kept` draws `thin` sweeps apart. A `thin` of 0 stops after the burn-in."""
    rungs, sites = chains.x.shape[1:]
    total = sweeps + kept * thin
    stride = 1 if rungs > 1 else jnp.maximum((total - sweeps // 2) // _ENERGIES, 1)

    def one(key: Array, chain: Chains) -> tuple[Any, Array, Record]:
        step = _stepper(model, theta, key, chain)

        def observed_step(t: Array, carry: tuple[Chains, Array, Record]) -> tuple[Chains, Array, Record]:
            chain, draws, record = carry
            chain, energies, refusals = step(t, chain)
            is_counted = t >= sweeps // 2
            is_due = is_counted & ((total - 1 - t) % stride == 0)
            if rungs == 1:
                energies = lax.cond(is_due, lambda: _energies(model, theta, chain), lambda: jnp.zeros(1, theta.dtype))
            updated = record.including(chain, energies, refusals, is_due)
            record = jax.tree.map(partial(jnp.where, is_counted), updated, record)
            place = jnp.maximum(t - sweeps, 0) // jnp.maximum(thin, 1)
            return chain, lax.dynamic_update_index_in_dim(draws, chain.x[-1].astype(jnp.int16), place, 0), record

        shapes = [(sites + 1,), (sites + 1,), (sites + 1,), (), (rungs - 1,), (rungs - 1,)]
        empty = Record(*(jnp.zeros(shape, theta.dtype) for shape in shapes))
        chain, draws, record = lax.fori_loop(0, total, observed_step, (chain, jnp.zeros((kept, sites), "int16"), empty))
        return chain[:2], draws, record

    (x, renewed), draws, record = _each_chain(one, key, chains)
    return Run(chains._replace(x=x, renewed=renewed), draws, record)


def random_states(key: Array, count: int, model: Model, dtype: Any) -> Array:
    """Uniform states, [count, D]."""
    return jax.random.randint(key, (count, len(model.sizes)), 0, jnp.asarray(model.sizes)).astype(dtype)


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
        own_y = None if y is None else jax.random.choice(y_key, y, (n,))
        chains = Chains.at(random_states(start_key, n, model, theta.dtype), own_y)
        x = advance(model, theta, sweep_key, chains, sweeps).x[:, 0]
        energies = jax.vmap(lambda x, y: Energy.at(model, theta, y)(x))(x, own_y)
        return x.astype(jnp.int16), own_y, jnp.isfinite(energies).all()

    x, own_y, finite = jax.vmap(table)(numbers)
    return x, own_y, finite.all()
