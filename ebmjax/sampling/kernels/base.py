"""The interface of a kernel: a pure `init` and `step` on one chain.

Between two sweeps a chain holds only its states and its *tuning*, such as a step size. A kernel may keep an energy or a
gradient within a sweep, but never from one to the next. So the target may change between any two sweeps, as θ does in
training and β in annealing, and tempered chains may swap their states.

A sweep returns a better tuning, but does not use it. A caller that keeps the old one has stopped the tuning, and its
chain then leaves the target exactly invariant.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError
from ...models import Model
from ...models.energy import Energy
from ..sweeps import FORBIDDEN

# A sweep takes a key, the states [D], the tuning and β, and returns new states and a new tuning. None stands for β = 1.
Sweep = Callable[[Array, Array, Any, Any], tuple[Array, Any]]


@dataclass(frozen=True, eq=False)
class Target:
    """The distribution that one chain should follow, which is proportional to exp(−`energy(x)`).

    Attributes:
        model, theta, y: the frozen model, its flat parameters, and one row of y or None.
        clamped: a mask [D] of the sites that must keep their states. None clamps none, but a user's kernel always
            gets a mask.
        beta: the inverse temperature. None stands for 1.
        base: the finite energies [D, max q] of the independent sites that are the target at β = 0. None is uniform.
    """

    model: Model
    theta: Array
    y: Any = None
    clamped: Any = None
    beta: Any = None
    base: Any = None

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of states of each site."""
        return self.model.sizes

    def energy(self, x: Array) -> Array:
        """β·E(x) + (1 − β)·Σ_i base[i, x_i], for states x [D] as floats. A forbidden state stays so at every β."""
        return self.tempered(Energy.at(self.model, self.theta, self.y)(x), x)

    def can_reach(self, x: Array, new: Array) -> Array:
        """Whether every site has one of its own states in `new`, and every clamped site the state that it has in x."""
        is_valid = (new >= 0) & (new < jnp.asarray(self.sizes, new.dtype)) & (new == jnp.floor(new))
        return (is_valid if self.clamped is None else is_valid & (~jnp.asarray(self.clamped) | (new == x))).all()

    def tempered(self, model_energy: Array, x: Array) -> Array:
        """`energy(x)`, given the model's own energy at x."""
        energy = jnp.asarray(model_energy, x.dtype)
        if self.beta is None:
            return energy
        beta = jnp.asarray(self.beta, x.dtype)
        energy = jnp.where(energy < FORBIDDEN, beta, 1) * energy
        if self.base is None:
            return energy
        is_state = x[:, None] == jnp.arange(self.base.shape[1], dtype=x.dtype)
        return energy + (1 - beta) * jnp.where(is_state, self.base, 0).sum().astype(x.dtype)


class Kernel:
    """A way to move one Markov chain. Subclass it and write `step`, and also `init` if the kernel tunes itself.

    Both must be pure JAX functions, which run under `jit` and `vmap`. The states x [D] are floats.
    """

    @property
    def name(self) -> str:
        """What messages call the kernel."""
        return type(self).__name__

    def init(self, x: Array) -> Any:
        """The first tuning of a chain that starts at x: a pytree of floats, or None if there is nothing to tune."""
        return None

    def step(self, key: Array, x: Array, tuning: Any, target: Target) -> tuple[Array, Any]:
        """One sweep. Return the new states, and the tuning that later sweeps should use.

        For any fixed `tuning`, the sweep must leave the target invariant, and the `target.clamped` sites as they are.
        The new tuning is used only while tuning lasts, and may be averaged over chains.
        """
        raise NotImplementedError

    def prepare(self, target: Target) -> Sweep:
        """The sweep for this target at any β. It may hold tables made from θ, so call this outside a loop of sweeps."""
        return lambda key, x, tuning, beta: self.step(key, x, tuning, replace(target, beta=beta))


def checked_steps(steps: Any) -> int:
    """The user's number of proposals in a sweep."""
    if not isinstance(steps, int | np.integer) or steps < 1:
        raise InputError(f"A kernel's steps must be a whole number from 1; got {steps!r}.")
    return int(steps)


def acceptance_probability(energy: Array, proposed_energy: Array, log_ratio: Array) -> Array:
    """Metropolis and Hastings's rule, where `log_ratio` is log q(x | proposal) − log q(proposal | x).

    A chain never enters a forbidden state. One that starts in such a state takes every proposal until it has left.
    """
    log_probability = jnp.minimum(energy - proposed_energy + log_ratio, 0)
    is_possible = (proposed_energy < FORBIDDEN) & ~jnp.isnan(log_probability)
    return jnp.where(energy < FORBIDDEN, jnp.where(is_possible, jnp.exp(log_probability), 0), 1)
