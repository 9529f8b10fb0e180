"""Discrete Langevin (Zhang, Liu and Liu 2022), which proposes a change to every site from one gradient."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...models.energy import Energy
from ..sweeps import FORBIDDEN
from .base import Kernel, Target, acceptance_probability, checked_steps
from .slopes import energy_and_slopes

_ACCEPTANCE = 0.6  # the share of the proposals that tuning aims to accept
# A gradient can promise any gain, however false. Without a bound, a site could be changed in every proposal, and every
# proposal refused.
_LARGEST_GAIN = 12.0
_JITTER = 0.5  # each step's penalty is up to this far from the tuned one, which suits no state exactly


class _Point(NamedTuple):
    """A state, its energy under the target, and the estimated fall in that energy for each change of one site.

    `gains` is [D] if all sites are binary, and otherwise [D, max q]. It is −∞ for a change that cannot be made.
    """

    x: Array
    energy: Array
    gains: Array


@jax.tree_util.register_static
@dataclass(frozen=True)
class Langevin(Kernel):
    """The kernel that `langevin` returns. Its tuning is the penalty c on the log-odds of each change."""

    steps: int = 10

    def init(self, x: Array) -> Array:
        return jnp.asarray(math.log(len(x)) / 2, x.dtype)

    def step(self, key: Array, x: Array, tuning: Array, target: Target) -> tuple[Array, Array]:
        evaluate = energy_and_slopes(Energy.at(target.model, target.theta, target.y), x)

        def move(point: _Point, step_key: Array) -> tuple[_Point, Array]:
            # One call makes all of a step's random numbers, which compiles much sooner than three.
            noise = jax.random.uniform(step_key, (len(x) + 2,), x.dtype)
            penalty = tuning.astype(x.dtype) + _JITTER * (2 * noise[-1] - 1)
            states = _proposed(point, penalty, noise[:-2])
            # No gradient leads out of a forbidden start. A random share of its sites take their first state, since most
            # constraints allow that.
            is_reset = (point.energy >= FORBIDDEN) & _is_free(target) & (noise[:-2] > noise[-2])
            proposal = _point(target, evaluate, jnp.where(is_reset, 0, states))
            log_ratio = _log_proposal(proposal, point.x, penalty) - _log_proposal(point, proposal.x, penalty)
            probability = acceptance_probability(point.energy, proposal.energy, log_ratio.sum())
            return jax.tree.map(
                lambda new, old: jnp.where(noise[-2] < probability, new, old), proposal, point
            ), probability

        point, probabilities = lax.scan(move, _point(target, evaluate, x), jax.random.split(key, self.steps))
        # A proposal that changes nothing counts as accepted, so the penalty never grows until the chain stands still.
        penalty = tuning + (_ACCEPTANCE - probabilities.mean()).astype(tuning.dtype) * min(self.steps / 10, 1)
        return point.x, jnp.maximum(penalty, 0)


def langevin(steps: int = 10) -> Kernel:
    """Discrete Langevin, for an energy whose gradient costs far less than a Gibbs sweep, such as a neural network.

    Each site proposes to change with log-odds Δ/2 − c, where Δ is the gradient's estimate of the fall in energy.
    Metropolis and Hastings's rule makes that exact, however poor the gradient. The penalty c tunes itself until about
    60% of the proposals are accepted. A sweep is `steps` proposals, and costs `steps` + 1 gradients.

    >>> langevin()
    Langevin(steps=10)
    """
    return Langevin(checked_steps(steps))


def _point(target: Target, evaluate: Any, x: Array) -> _Point:
    """The point at the states x. Its gains depend on nothing but x and the target, which keeps the kernel exact."""
    model_energy, slopes = evaluate(x)
    slopes = slopes.astype(x.dtype)
    if target.beta is not None:
        beta = jnp.asarray(target.beta, x.dtype)
        slopes = beta * slopes if target.base is None else beta * slopes + (1 - beta) * target.base.astype(x.dtype)
    is_free = _is_free(target)
    if slopes.shape[1] == 2:
        gains = (1 - 2 * x) * (slopes[:, 0] - slopes[:, 1])
        is_possible = is_free
    else:
        is_state = _indicators(x, slopes.shape[1])
        gains = jnp.where(is_state, slopes, 0).sum(axis=1, keepdims=True) - slopes
        is_possible = is_free[:, None] & ~is_state & (np.arange(slopes.shape[1]) < np.array(target.sizes)[:, None])
    gains = jnp.where(jnp.isnan(gains), 0, gains).clip(-_LARGEST_GAIN, _LARGEST_GAIN)
    return _Point(x, target.tempered(model_energy, x), jnp.where(is_possible, gains, -jnp.inf))


def _is_free(target: Target) -> Array:
    return jnp.ones(len(target.sizes), bool) if target.clamped is None else ~jnp.asarray(target.clamped)


def _indicators(x: Array, states: int) -> Array:
    return x[:, None] == jnp.arange(states, dtype=x.dtype)


def _proposed(point: _Point, penalty: Array, noise: Array) -> Array:
    """A proposal from this point, given a uniform number for each site."""
    odds = jnp.exp(point.gains / 2 - penalty)  # of each change, against none
    if odds.ndim == 1:
        return jnp.where(noise * (1 + odds) < odds, 1 - point.x, point.x)
    cumulative = odds.cumsum(axis=1)
    is_drawn = (noise[:, None] * (1 + cumulative[:, -1:]) < cumulative) & (odds > 0)
    return jnp.where(is_drawn.any(axis=1), is_drawn.argmax(axis=1).astype(point.x.dtype), point.x)


def _log_proposal(point: _Point, destination: Array, penalty: Array) -> Array:
    """The log of each site's probability of being proposed its state in `destination` from this point, [D]."""
    log_odds = point.gains / 2 - penalty
    total_odds = jnp.exp(log_odds)
    if log_odds.ndim == 2:
        total_odds = total_odds.sum(axis=1)
        log_odds = jnp.where(_indicators(destination, log_odds.shape[1]), log_odds, 0).sum(axis=1)
    return jnp.where(destination == point.x, 0, log_odds) - jnp.log1p(total_odds)
