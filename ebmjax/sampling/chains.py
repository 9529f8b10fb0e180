"""Markov chains under any kernel, plain or tempered, as pure functions.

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
from ..models.energy import Energy
from ..runtime.programs import program
from .kernels import GIBBS, Kernel, Target
from .ladder import swapped
from .sweeps import FORBIDDEN

# A plain chain's energy is recorded only about this many times, since an energy can cost more than a sweep.
_RECORDED_ENERGIES = 24


class Chains(NamedTuple):
    """B chains, each with a state on every one of R rungs, or temperatures. Plain chains have one rung.

    Attributes:
        x: the states as floats, [B, R, D]. The last rung has β = 1, so its states follow the model.
        renewed: whether each state has visited β = 0, and so no longer depends on where it started, [B, R].
        y: a row of y for each chain, or None.
        clamped: a mask of the sites that keep their states, [B, D], or None.
        betas: the rungs' inverse temperatures, [R], or None for plain chains.
        kernel: moves the chains. It comes from `choose_kernel`, and has no leaves.
        tuning: the kernel's tuning for each rung of each chain, [B, R, …], or None. It stays on its rung in a swap.
    """

    x: Any
    renewed: Any
    y: Any = None
    clamped: Any = None
    betas: Any = None
    kernel: Kernel = GIBBS
    tuning: Any = None

    @classmethod
    def at(cls, x: Any, y: Any = None, clamped: Any = None, rungs: int = 1, kernel: Kernel = GIBBS) -> Self:
        """Chains with all their rungs at the states x [B, D], and with temperatures that are yet to be tuned."""
        xp = x.__array_namespace__()
        betas = None if rungs == 1 else xp.linspace(0, 1, rungs, dtype=x.dtype) ** 2
        x = xp.repeat(x[:, None], rungs, axis=1)
        tuning = None if kernel == GIBBS else jax.vmap(jax.vmap(kernel.init))(x)
        return cls(x, xp.zeros((len(x), rungs), bool), y, clamped, betas, kernel, tuning)

    def pooled(self) -> Self:
        """The chains with each rung's tuning averaged over them, so that it hardly depends on one chain's states."""
        tuning = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf.mean(axis=0), leaf.shape), self.tuning)
        return self._replace(tuning=tuning)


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


def _with_hottest_redrawn(model: Model, theta: Array, key: Array, chain: Chains) -> Chains:
    """One chain with a uniform draw on its rung at β = 0, unless that draw is forbidden.

    A state that has visited that rung counts as renewed. A Gibbs sweep renews it there, but another kernel may not.
    """
    x = random_states(key, 1, model, chain.x.dtype)[0]
    x = x if chain.clamped is None else jnp.where(chain.clamped, chain.x[0], x)
    is_allowed = Energy.at(model, theta, chain.y)(x) < FORBIDDEN
    return chain._replace(x=chain.x.at[0].set(jnp.where(is_allowed, x, chain.x[0])))


def _sweep_loop(
    model: Model,
    theta: Array,
    key: Array,
    chains: Chains,
    first: Any,
    stop: Any,
    tuning_stop: Any,
    observe: Callable[[Array, _Step, Any], Any] = lambda number, step, observations: observations,
    no_observations: Any = (),
) -> tuple[Chains, Any]:
    """Run every chain through the sweeps numbered from `first` up to `stop`. Return the chains and their observations.

    The kernel tunes itself in the sweeps before `tuning_stop`.
    After each sweep of a chain, `observe(number, step, observations)` updates that chain's observations.
    """

    def run_one(chain_key: Array, start: Chains) -> tuple[Array, Array, Any, Any]:
        sweep = start.kernel.prepare(Target(model, theta, start.y, start.clamped))

        def swept(number: Array, chain: Chains, x: Array, tuning: Any) -> Chains:
            tuning = jax.tree.map(partial(jnp.where, number < tuning_stop), tuning, chain.tuning)
            return chain._replace(x=x, tuning=tuning)

        def take_step(number: Array, chain: Chains) -> _Step:
            step_key = jax.random.fold_in(chain_key, number)
            if chain.betas is None:
                x, tuning = sweep(step_key, chain.x[0], jax.tree.map(lambda leaf: leaf[0], chain.tuning), None)
                return _Step(swept(number, chain, x[None], tuning), None, jnp.zeros(0, theta.dtype))
            keys = jax.random.split(step_key, len(chain.x) + 1)
            chain = swept(number, chain, *jax.vmap(sweep)(keys[1:], chain.x, chain.tuning, chain.betas))
            if chain.kernel != GIBBS:
                chain = _with_hottest_redrawn(model, theta, jax.random.fold_in(step_key, len(keys)), chain)
            energies = _rung_energies(model, theta, chain)
            order, refusals = swapped(keys[0], number % 2, chain.betas, energies)
            chain = chain._replace(x=chain.x[order], renewed=chain.renewed.at[0].set(True)[order])
            return _Step(chain, energies[order], refusals)

        def step_and_observe(number: Array, carry: tuple[Chains, Any]) -> tuple[Chains, Any]:
            chain, observations = carry
            step = take_step(number, chain)
            return step.chain, observe(number, step, observations)

        chain, observations = lax.fori_loop(first, stop, step_and_observe, (start, no_observations))
        return chain.x, chain.renewed, chain.tuning, observations

    axes = Chains(x=0, renewed=0, y=0, clamped=0, betas=None, kernel=chains.kernel, tuning=0)
    x, renewed, tuning, observations = jax.vmap(run_one, (0, axes))(jax.random.split(key, len(chains.x)), chains)
    return chains._replace(x=x, renewed=renewed, tuning=tuning), observations


def advance(
    model: Model, theta: Array, key: Array, chains: Chains, sweeps: Any, done: Any = 0, tuning_sweeps: Any = 0
) -> Chains:
    """The chains after `sweeps` more sweeps, in the first `tuning_sweeps` of which the kernel tunes itself.

    `done` counts the earlier sweeps, so that even and odd swaps alternate.
    """
    return _sweep_loop(model, theta, key, chains, done, done + sweeps, done + tuning_sweeps)[0]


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
    """Run `sweeps` sweeps of burn-in, then keep `kept` draws `thin` sweeps apart. If `thin` is 0, only burn in.

    The kernel tunes itself in the first half of the burn-in, which the record leaves out.
    """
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
    chains, (draws, record) = _sweep_loop(model, theta, key, chains, 0, total, sweeps // 2, observe, no_observations)
    return Run(chains, draws, record)


def random_states(key: Array, count: int, model: Model, dtype: Any) -> Array:
    """States drawn from the uniform distribution, [count, D]."""
    return jax.random.randint(key, (count, len(model.sizes)), 0, jnp.asarray(model.sizes)).astype(dtype)


@partial(program, static_argnames="n")
def independent_draws(
    model: Model, kernel: Kernel, theta: Array, y: Any, seed: int, numbers: Array, sweeps: int, n: int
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
        chains = Chains.at(random_states(start_key, n, model, theta.dtype), table_y, kernel=kernel)
        x = advance(model, theta, sweep_key, chains, sweeps, tuning_sweeps=sweeps // 2).x[:, 0]
        energies = jax.vmap(lambda x, y: Energy.at(model, theta, y)(x))(x, table_y)
        return x.astype(jnp.int16), table_y, jnp.isfinite(energies).all()

    x, tables_y, is_finite = jax.vmap(table)(numbers)
    return x, tables_y, is_finite.all()
