"""Annealed chains (Neal 2001): forwards from independent sites to the model, and in reverse from the model to them.

At the inverse temperature β the chains follow exp(−β·E(x))·base(x)^(1−β), where base is the distribution of the
independent sites. In either direction a chain's log weight is the sum of |Δβ|·(−E(x) − log base(x)) along its way.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..errors import InputError
from ..keywords import Keyword
from ..models import Model
from ..models.energy import Energy
from ..models.offsets import has_stand_in
from ..runtime.programs import program
from .kernels import Kernel, Target
from .narrow_modes import Weighted, drawn_from_mixture, energies_in_blocks
from .query import Query

_RARITY = 4  # About e^−4 of the annealed chains end at a state that an infinite parameter forbids.
_FORBIDDING_PENALTY = 10  # a state is forbidden if the stand-ins for infinity raise its energy by this much
_TUNING_CHAINS = 16  # A chain that tuned its own kernel would have a biased weight, so these others tune it.
_STEPS_PER_BURN_IN_SWEEP = 8
# If the energy forbids some states, the independent sites are drawn until this many are allowed, or this many in all.
_ENOUGH_ALLOWED = 2**15
_MOST_DRAWS = 2**19


class _Chains(NamedTuple):
    """The states [B, D], their log weights [B], and the tuning that all the chains share."""

    x: Any
    log_weights: Any
    tuning: Any


class Starts(NamedTuple):
    """Allowed draws `x` of the independent sites, the log of the share that are allowed, and that log's `error`."""

    x: np.ndarray
    log_share: float
    error: float


@dataclass(frozen=True)
class Annealer:
    """Runs the chains of one row of a query.

    Attributes:
        shares: the probabilities of the independent sites' states, [D, max q].
        sweeps_per_visit: how many sweeps run before Python regains control.
        report: it is told the number of sweeps after each such visit.
    """

    query: Query
    row: int
    shares: np.ndarray
    rng: np.random.Generator
    sweeps_per_visit: int
    report: Callable[[int], None]

    def energies(self, x: np.ndarray, theta: np.ndarray | None = None) -> np.ndarray:
        """The energies of the states [N, D], at the query's θ unless another is given."""
        theta = self.query.theta if theta is None else theta
        return energies_in_blocks(self.query.model, theta, self.query.y_at(self.row), x)

    def starts(self, chains: int) -> Starts:
        """Starts for the forward chains. A forbidden state is so at every β, so the path begins at the allowed ones."""
        allowed: list[np.ndarray] = []
        drawn = count = 0
        while count < chains or (count < drawn and count < _ENOUGH_ALLOWED):
            if count < drawn and drawn >= max(_MOST_DRAWS, chains):
                break
            x = drawn_from_mixture(self.shares[None], self.rng)
            allowed.append(x[np.isfinite(self.energies(x))])
            drawn += len(x)
            count += len(allowed[-1])
        if not count:
            raise InputError(
                f"The energy is infinite or NaN at all of {drawn:,} states with independent sites, so annealing cannot "
                f"start. Give allowed rows as {Keyword('init')}, or forbid states by infinite parameters instead."
            )
        x = np.resize(np.concatenate(allowed), (chains, len(self.shares)))
        return Starts(x, math.log(count / drawn), math.sqrt(1 / count - 1 / drawn))

    def forward(self, starts: Starts, steps: int) -> Weighted:
        """Importance samples of the model, whose mean weight estimates Z."""
        _, x, log_weights = self._run(starts.x, 0.0, steps)
        return self._weighted(x, log_weights + starts.log_share)

    def reverse(self, rows: np.ndarray, starts: Starts, steps: int) -> Weighted:
        """The weights of chains that return from these allowed rows, with their states after a burn-in at the model."""
        x, _, log_weights = self._run(rows, 1.0, steps)
        return self._weighted(x, log_weights + starts.log_share)

    @cached_property
    def _softened(self) -> np.ndarray:
        """θ with values that make forbidden states merely rare, in place of its stand-ins for infinity.

        A stand-in would remove nearly all the chains at the first step. So they follow this, and are then reweighted.
        """
        theta = self.query.theta
        rare = math.log(sum(self.query.model.sizes)) + _RARITY
        return np.where(has_stand_in(theta), theta.clip(-rare, rare), theta)

    def _weighted(self, x: np.ndarray, log_weights: np.ndarray) -> Weighted:
        """The chains with their weights under θ, given their states x at the model's end of the path."""
        energies = self.energies(x)
        is_allowed = np.isfinite(energies)
        if np.isnan(log_weights[is_allowed]).any() or not is_allowed.any():
            raise InputError("The energy is NaN or infinite at a sampled state. Check it and the parameters.")
        if has_stand_in(self.query.theta).any():
            penalties = energies - np.where(is_allowed, self.energies(x, self._softened), 0)
            log_weights = log_weights - penalties
            is_allowed &= penalties < penalties.min() + _FORBIDDING_PENALTY
        return Weighted(np.where(is_allowed, log_weights, -np.inf), energies, x)

    def _run(self, x: np.ndarray, first_beta: float, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Burn in at one end of the path, and go to the other. Return the states at both ends, and the log weights."""
        dtype = self.query.theta.dtype
        kept = slice(len(x))
        tuning = self.query.kernel.init(jnp.asarray(x[0], dtype))
        if jax.tree.leaves(tuning):
            x = np.concatenate([x, x[self.rng.integers(len(x), size=_TUNING_CHAINS)]])
        base = -np.log(np.where(self.shares > 0, self.shares, 1)).astype(dtype)
        target = (self.query.model, self.query.kernel, self._softened, self.query.y_at(self.row), base)
        log_weights = np.zeros(len(x))

        def advance(x: Any, tuning: Any, sweeps: int, beta_step: float) -> tuple[np.ndarray, Any]:
            key = jax.random.key(self.rng.integers(2**31))
            for first in range(0, sweeps, self.sweeps_per_visit):
                stop = min(first + self.sweeps_per_visit, sweeps)
                chains = _Chains(x, np.zeros(len(x), dtype), tuning)
                x, gained, tuning = jax.device_get(_anneal(*target, key, chains, first_beta, beta_step, first, stop))
                log_weights[:] += gained
                self.report(stop - first)
            return x, tuning

        burnt_in, tuning = advance(x.astype(dtype), jax.device_get(tuning), burn_in_sweeps(steps), 0.0)
        last, _ = advance(burnt_in, tuning, steps, (1 - 2 * first_beta) / steps)
        return burnt_in[kept].astype(np.int16), last[kept].astype(np.int16), log_weights[kept]


def burn_in_sweeps(steps: int) -> int:
    """The sweeps before β first changes. They tune the kernel, and bring rows closer to being draws of the model."""
    return -(-steps // _STEPS_PER_BURN_IN_SWEEP)


@program
def _anneal(
    model: Model,
    kernel: Kernel,
    theta: Array,
    y: Any,
    base: Array,
    key: Array,
    chains: _Chains,
    first_beta: Any,
    beta_step: Any,
    first: Any,
    stop: Any,
) -> _Chains:
    """Take the steps numbered from `first` up to `stop`. Each adds to the weights, changes β, and sweeps."""
    energy = Energy.at(model, theta, y)
    sweep = jax.vmap(kernel.prepare(Target(model, theta, y, base=base)), (0, 0, None, None))

    def log_ratio(x: Array) -> Array:
        is_state = x[:, None] == jnp.arange(base.shape[1], dtype=x.dtype)
        return jnp.where(is_state, base, 0).sum() - energy(x)

    def step(number: Array, chains: _Chains) -> _Chains:
        log_weights = chains.log_weights + (abs(beta_step) * jax.vmap(log_ratio)(chains.x)).astype(theta.dtype)
        beta = jnp.clip(first_beta + (number + 1) * beta_step, 0, 1).astype(theta.dtype)
        keys = jax.random.split(jax.random.fold_in(key, number), len(chains.x))
        x, tunings = sweep(keys, chains.x, chains.tuning, beta)
        return _Chains(x, log_weights, jax.tree.map(lambda leaf: leaf[-_TUNING_CHAINS:].mean(axis=0), tunings))

    return lax.fori_loop(first, stop, step, chains)
