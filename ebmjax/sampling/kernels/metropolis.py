"""The Metropolis–Hastings kernel, with a proposal that the user writes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...errors import InputError
from .base import Kernel, Target, acceptance_probability, checked_steps

Propose = Callable[[Array, Array], tuple[Array, Any]]


@dataclass(frozen=True)
class Metropolis(Kernel):
    """The kernel that `metropolis` returns."""

    propose: Propose
    steps: int | None = None

    def step(self, key: Array, x: Array, tuning: Any, target: Target) -> tuple[Array, Any]:
        def move(carry: tuple[Array, Array], randomness: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
            x, energy = carry
            proposal_key, uniform = randomness
            proposal, log_ratio = _checked_proposal(self.propose(proposal_key, x), x)
            # To undo only the invalid part of a proposal would change its ratio, so the whole of it is refused.
            proposal = jnp.where(target.can_reach(x, proposal), proposal, x)
            proposed_energy = target.energy(proposal)
            is_accepted = uniform < acceptance_probability(energy, proposed_energy, log_ratio)
            return (jnp.where(is_accepted, proposal, x), jnp.where(is_accepted, proposed_energy, energy)), None

        steps = self.steps or len(x)
        keys = jax.random.split(key, steps + 1)
        uniforms = jax.random.uniform(keys[0], (steps,), x.dtype)
        (x, _), _ = lax.scan(move, (x, target.energy(x)), (keys[1:], uniforms))
        return x, tuning


def metropolis(propose: Propose, steps: int | None = None) -> Kernel:
    """Metropolis–Hastings with your own proposal. A sweep is `steps` proposals, by default one for each site.

    `propose(key, x)` takes the states [D] as floats. It returns the proposed states and the log ratio
    log q(x | proposal) − log q(proposal | x), which is 0 for a symmetric proposal. Each proposal costs one energy. One
    that changes a clamped site, or gives a site a state that it lacks, is refused.

    >>> def swap(key, x):
    ...     pair = jax.random.randint(key, (2,), 0, len(x))
    ...     return x.at[pair].set(x[pair[::-1]]), 0.0
    >>> kernel = metropolis(swap)
    """
    if not callable(propose):
        raise InputError(f"propose must be a function of (key, x), not {type(propose).__name__}.")
    return Metropolis(propose, None if steps is None else checked_steps(steps))


def _checked_proposal(result: Any, x: Array) -> tuple[Array, Array]:
    """What `propose` returned, in the dtype of x. Raises `InputError` unless it is states and a log ratio."""
    if not isinstance(result, tuple | list) or [jnp.shape(part) for part in result] != [x.shape, ()]:
        raise InputError(
            f"propose(key, x) must return the proposed states [{len(x)}] and a scalar, log q(x | proposal) − "
            f"log q(proposal | x), which is 0.0 for a symmetric proposal. Its result has the shape "
            f"{jax.tree.map(jnp.shape, result)}."
        )
    return jnp.asarray(result[0], x.dtype), jnp.asarray(result[1], x.dtype)
