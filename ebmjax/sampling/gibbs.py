"""Gibbs chains, plain or tempered, as pure functions.

`_sweep_loop` is the loop over the sweeps of every chain whose distribution is fixed. A tempered chain has a state at
each of several temperatures, or *rungs*, and a plain chain has a single rung. `advance` runs the loop and keeps only
the last states. `run_chains` also keeps draws, and the statistics that show whether the chains have mixed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..models import Model
from ..models.copies import frozen_model
from ..models.energy import Energy
from ..models.offsets import finite
from ..pandas_labels import with_labels_aligned
from ..runtime.packed_y import with_y_packed
from ..runtime.programs import program
from .ladder import swapped
from .sweeps import sweeper

# A plain chain's energy is recorded only about this many times, since an energy can cost more than a sweep.
_RECORDED_ENERGIES = 24


@with_y_packed
@with_labels_aligned
def gibbs_step(model: Model, params: Any, key: Array, x: Any, y: Any = None, *, clamped: Any = None) -> Array:
    """One sweep over the sites of one row x [D], each drawn given the others. It is pure: `vmap` it over chains.

    Sites where the boolean `clamped` [D] is True keep their states. The result has the dtype of x.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> ebm.gibbs_step(model, model.unflatten([30.0, -30.0, 0.0]), jax.random.key(0), jnp.array([0, 1])).tolist()
    [1, 0]
    """
    theta = finite(jnp.asarray(model.flatten(params)))
    x = jnp.asarray(x)
    y = None if y is None else jnp.asarray(y)
    sweep = sweeper(frozen_model(model, y), theta, y, clamped)
    return sweep(key, x.astype(theta.dtype), None).astype(x.dtype)


class Chains(NamedTuple):
    """B chains, each with a state on every one of R rungs, or temperatures. Plain chains have one rung.

    Attributes:
        x: the states as floats, [B, R, D]. The last rung has β = 1, so its states follow the model.
        renewed: whether each state has visited β = 0, and so no longer depends on where it started, [B, R].
        y: a row of y for each chain, or None.
        clamped: a mask of the sites that keep their states, [B, D], or None.
        betas: the rungs' inverse temperatures, [R], or None for plain chains.
    """

    x: Any
    renewed: Any
    y: Any = None
    clamped: Any = None
    betas: Any = None

    @classmethod
    def at(cls, x: Any, y: Any = None, clamped: Any = None, rungs: int = 1) -> Self:
        """Chains with all their rungs at the states x [B, D], and with temperatures that are yet to be tuned."""
        xp = x.__array_namespace__()
        betas = None if rungs == 1 else xp.linspace(0, 1, rungs, dtype=x.dtype) ** 2
        return cls(xp.repeat(x[:, None], rungs, axis=1), xp.zeros((len(x), rungs), bool), y, clamped, betas)


_CHAIN_AXES = Chains(x=0, renewed=0, y=0, clamped=0, betas=None)


class _Step(NamedTuple):
    """One chain after a sweep of each rung, and after the swaps between rungs.

    Attributes:
        energies: the rungs' energies, [R]. They are None for a plain chain, which does not need them.
        refusals: each adjacent pair of rungs' probability of refusing a swap, [R − 1].
    """

    chain: Chains
    energies: Any
    refusals: Array


def _rung_energies(model: Model, theta: Array, chain: Chains) -> Array:
    return jax.vmap(Energy.at(model, theta, chain.y))(chain.x).astype(theta.dtype)


def _sweep_loop(
    model: Model,
    theta: Array,
    key: Array,
    chains: Chains,
    first: Any,
    stop: Any,
    observe: Callable[[Array, _Step, Any], Any] = lambda number, step, observations: observations,
    no_observations: Any = (),
) -> tuple[Chains, Any]:
    """Run every chain through the sweeps numbered from `first` up to `stop`. Return the chains and their observations.

    After each sweep of a chain, `observe(number, step, observations)` updates that chain's observations.
    """

    def run_one(chain_key: Array, start: Chains) -> tuple[Array, Array, Any]:
        sweep = sweeper(model, theta, start.y, start.clamped)

        def take_step(number: Array, chain: Chains) -> _Step:
            step_key = jax.random.fold_in(chain_key, number)
            if chain.betas is None:
                return _Step(chain._replace(x=sweep(step_key, chain.x[0], None)[None]), None, jnp.zeros(0, theta.dtype))
            keys = jax.random.split(step_key, len(chain.x) + 1)
            chain = chain._replace(x=jax.vmap(sweep)(keys[1:], chain.x, chain.betas))
            energies = _rung_energies(model, theta, chain)
            order, refusals = swapped(keys[0], number % 2, chain.betas, energies)
            chain = chain._replace(x=chain.x[order], renewed=chain.renewed.at[0].set(True)[order])
            return _Step(chain, energies[order], refusals)

        def step_and_observe(number: Array, carry: tuple[Chains, Any]) -> tuple[Chains, Any]:
            chain, observations = carry
            step = take_step(number, chain)
            return step.chain, observe(number, step, observations)

        chain, observations = lax.fori_loop(first, stop, step_and_observe, (start, no_observations))
        return chain.x, chain.renewed, observations

    x, renewed, observations = jax.vmap(run_one, (0, _CHAIN_AXES))(jax.random.split(key, len(chains.x)), chains)
    return chains._replace(x=x, renewed=renewed), observations


def advance(model: Model, theta: Array, key: Array, chains: Chains, sweeps: Any, done: Any = 0) -> Chains:
    """The chains after `sweeps` more sweeps. `done` counts the earlier ones, so that even and odd swaps alternate."""
    return _sweep_loop(model, theta, key, chains, done, done + sweeps)[0]


class Record(NamedTuple):
    """Each chain's statistics, from the middle of its burn-in on. Every entry has a leading axis for the chains.

    Attributes:
        count: how many times each site's state, and then the energy, was recorded, [D + 1].
        mean, variance: those of each site's state, and then of the energy, on the rung with β = 1, [D + 1].
        renewed: the share of the sweeps in which the state on that rung had visited β = 0.
        refusals: each adjacent pair of rungs' mean probability of refusing a swap, [R − 1].
        log_ratios: the log of the mean of exp(−Δβ·E) on each pair's hotter rung, which estimates their ratio of Z.
    """

    count: Any
    mean: Any
    variance: Any
    renewed: Any
    refusals: Any
    log_ratios: Any

    @classmethod
    def empty(cls, sites: int, rungs: int, dtype: Any) -> Self:
        """The record of one chain before any sweep."""
        per_site = jnp.zeros(sites + 1, dtype)
        per_pair = jnp.zeros(rungs - 1, dtype)
        return cls(per_site, per_site, per_site, jnp.zeros((), dtype), per_pair, per_pair)

    def including(self, step: _Step, has_energies: Array) -> "Record":
        """One chain's record with one more step in it, by Welford's update."""
        chain, energies, refusals = step
        is_recorded = jnp.append(jnp.ones(len(self.count) - 1, bool), has_energies)
        count = self.count + is_recorded
        value_weight = is_recorded / count.clip(1)
        step_weight = 1 / count[0]
        values = jnp.append(chain.x[-1], energies[-1])
        mean = self.mean + value_weight * (values - self.mean)
        log_ratios = self.log_ratios
        if chain.betas is not None:
            log_sums = jnp.logaddexp(log_ratios + jnp.log(self.count[0]), -jnp.diff(chain.betas) * energies[:-1])
            log_ratios = log_sums + jnp.log(step_weight)
        return Record(
            count,
            mean,
            self.variance + value_weight * ((values - self.mean) * (values - mean) - self.variance),
            self.renewed + step_weight * (chain.renewed[-1] - self.renewed),
            self.refusals + step_weight * (refusals - self.refusals),
            log_ratios,
        )


class Run(NamedTuple):
    """The chains at the end of a run, their `draws` [B, kept, D] and their `record`."""

    chains: Chains
    draws: Any
    record: Record


@partial(program, static_argnames="kept")
def run_chains(model: Model, theta: Array, key: Array, chains: Chains, sweeps: Any, thin: Any, kept: int) -> Run:
    """Run `sweeps` sweeps of burn-in, then keep `kept` draws `thin` sweeps apart. If `thin` is 0, only burn in."""
    rungs, sites = chains.x.shape[1:]
    total = sweeps + kept * thin
    energy_stride = 1 if rungs > 1 else jnp.maximum((total - sweeps // 2) // _RECORDED_ENERGIES, 1)

    def observe(number: Array, step: _Step, observations: tuple[Array, Record]) -> tuple[Array, Record]:
        draws, record = observations
        is_recorded = number >= sweeps // 2
        has_energies = is_recorded & ((total - 1 - number) % energy_stride == 0)
        if rungs == 1:
            energies = lax.cond(
                has_energies, lambda: _rung_energies(model, theta, step.chain), lambda: jnp.zeros(1, theta.dtype)
            )
            step = step._replace(energies=energies)
        record = jax.tree.map(partial(jnp.where, is_recorded), record.including(step, has_energies), record)
        # Every sweep writes to the place of the next draw, so each place ends with the last state of its interval.
        place = jnp.maximum(number - sweeps, 0) // jnp.maximum(thin, 1)
        return lax.dynamic_update_index_in_dim(draws, step.chain.x[-1].astype(jnp.int16), place, 0), record

    no_observations = (jnp.zeros((kept, sites), jnp.int16), Record.empty(sites, rungs, theta.dtype))
    chains, (draws, record) = _sweep_loop(model, theta, key, chains, 0, total, observe, no_observations)
    return Run(chains, draws, record)


def random_states(key: Array, count: int, model: Model, dtype: Any) -> Array:
    """States drawn from the uniform distribution, [count, D]."""
    return jax.random.randint(key, (count, len(model.sizes)), 0, jnp.asarray(model.sizes)).astype(dtype)


@partial(program, static_argnames="n")
def independent_draws(
    model: Model, theta: Array, y: Any, seed: int, numbers: Array, sweeps: int, n: int
) -> tuple[Array, Any, Array]:
    """A table of n independent rows for each of the B `numbers`. A table depends only on n, the seed and its number.

    Each row is the last state of its own chain from a random start, and has a random row of y.

    Returns:
        The states [B, n, D], their rows of y or None, and whether every state has a finite energy.
    """

    def table(number: Array) -> tuple[Array, Any, Array]:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), n), number)
        start_key, y_key, sweep_key = jax.random.split(key, 3)
        table_y = None if y is None else jax.random.choice(y_key, y, (n,))
        chains = Chains.at(random_states(start_key, n, model, theta.dtype), table_y)
        x = advance(model, theta, sweep_key, chains, sweeps).x[:, 0]
        energies = jax.vmap(lambda x, y: Energy.at(model, theta, y)(x))(x, table_y)
        return x.astype(jnp.int16), table_y, jnp.isfinite(energies).all()

    x, tables_y, is_finite = jax.vmap(table)(numbers)
    return x, tables_y, is_finite.all()
