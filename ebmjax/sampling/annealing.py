"""Monte Carlo estimates of log Z along a path of temperatures: annealed importance sampling, and stepping stones.

Each method gives importance samples whose mean weight estimates Z. `with_narrow_modes` turns them into an estimate.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..engine.reduction import map_rows
from ..models import Model
from ..models.energy import Energy
from ..models.offsets import has_stand_in
from ..runtime.programs import program
from .chains import random_states
from .narrow_modes import Weighted, narrow_modes
from .query import Query
from .runs import Draws
from .sweeps import FORBIDDEN, sweeper

_RARITY = 4  # About e^−4 of the annealed chains end at a state that an infinite parameter forbids.
_TESTED_STATES = 4096  # if none of this many random states is forbidden, forbidden states hardly change log Z


class Estimate(NamedTuple):
    """The `values` of log Z and the entropy, [2], their standard `errors`, and the chains' effective sample size."""

    values: np.ndarray
    errors: np.ndarray
    effective_chains: float


def annealed_chains(query: Query, row: int, case: int, chains: int, steps: int, seed: int) -> Weighted:
    """Annealed importance samples for one row of the query. Each `case` has its own stream of random numbers."""
    key = jax.random.fold_in(jax.random.key(seed), case)
    # A stand-in for infinity would remove nearly all the chains at the first step. So they are annealed to a value that
    # makes forbidden states merely rare, and then reweighted.
    rare = math.log(sum(query.model.sizes)) + _RARITY
    softened = np.where(has_stand_in(query.theta), query.theta.clip(-rare, rare), query.theta)
    annealed = _anneal(query.model, query.theta, softened, key, query.y_at(row), steps, chains)
    log_weights, energies, x = jax.device_get(annealed)
    log_state_count = np.log(query.model.sizes).sum()
    return Weighted(log_state_count + log_weights.astype(float), energies.astype(float), x.astype(np.int16))


@partial(program, static_argnames="chains")
def _anneal(
    model: Model, theta: Array, softened: Array, key: Array, y: Any, steps: Any, chains: int
) -> tuple[Array, ...]:
    """Raise β from 0 to 1 in equal steps, with a sweep at each. Return each chain's log weight, energy and state.

    The chains follow the parameters `softened`, and their weights and energies are for θ.
    """
    energies = jax.vmap(Energy.at(model, softened, y))
    sweep = jax.vmap(sweeper(model, softened, y, None), (0, 0, None))

    def cool(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, log_weights = carry
        keys = jax.random.split(jax.random.fold_in(key, step), chains)
        beta = ((step + 1) / steps).astype(x.dtype)
        return sweep(keys, x, beta), log_weights - energies(x) / steps

    x = random_states(jax.random.fold_in(key, steps), chains, model, theta.dtype)
    x, log_weights = lax.fori_loop(0, steps, cool, (x, jnp.zeros(chains, theta.dtype)))
    final_energies = jax.vmap(Energy.at(model, theta, y))(x)
    return log_weights - jnp.where(jnp.isfinite(final_energies), final_energies - energies(x), 0), final_energies, x


@program
def forbids_states(model: Model, theta: Array, y: Any) -> Array:
    """Whether the energy is infinite at enough states to matter in log Z. Stepping stones would then be wrong."""
    x = random_states(jax.random.key(0), _TESTED_STATES, model, theta.dtype)
    return (map_rows(Energy.at(model, theta, y), x) >= FORBIDDEN).any()


def stepping_stones(query: Query, draws: Draws, cases: int) -> list[Weighted]:
    """The tempered chains of each of the `cases`, or distinct rows of y, as importance samples.

    Z is the product of the ratios of the partition functions at adjacent temperatures.
    """
    record = draws.record
    log_ratios = record.log_ratios.astype(float).reshape(cases, -1, record.log_ratios.shape[1])
    largest = log_ratios.max(axis=1, keepdims=True)
    ratios = np.exp(log_ratios - largest)
    mean_ratios = ratios.mean(axis=1, keepdims=True)
    log_z = np.log(query.model.sizes).sum() + np.sum(largest + np.log(mean_ratios), axis=(1, 2))
    # A chain's weight is Z times its influence on that product, so the weights' spread gives the error.
    influences = np.sum(ratios / mean_ratios - 1, axis=2)
    log_weights = log_z[:, None] + influences - np.log(np.exp(influences).mean(axis=1, keepdims=True))
    energies = record.mean[:, -1].astype(float).reshape(cases, -1)
    return list(map(Weighted, log_weights, energies, draws.x.reshape(*energies.shape, -1)))


def with_narrow_modes(
    query: Query, row: int, chains: Weighted, starts: np.ndarray, rng: np.random.Generator
) -> Estimate:
    """The estimate from these chains, together with a separate estimate for the modes that they seldom reach."""
    from scipy.special import logsumexp

    modes = narrow_modes(query.model, query.theta, query.y_at(row), starts, chains.x, rng)
    if modes is None:
        return _estimate([chains])
    in_modes, is_in_a_mode = modes
    elsewhere = chains._replace(log_weights=np.where(is_in_a_mode, -np.inf, chains.log_weights))
    whole = _estimate([elsewhere, in_modes])
    # A mode that holds less than one chain's share may lack a chain by chance, and is then counted twice.
    log_mass_of_modes = logsumexp(in_modes.log_weights) - np.log(len(in_modes.log_weights))
    log_mass_of_one_chain = logsumexp(elsewhere.log_weights) - 2 * np.log(len(is_in_a_mode))
    log_z = whole.values[0]
    errors = np.hypot(whole.errors, np.exp(min(log_mass_of_modes, log_mass_of_one_chain) - log_z))
    # If a few chains carry the weight of the other states, that part may be far too low, however small it looks.
    rest = whole if is_in_a_mode.all() else _estimate([elsewhere])
    return Estimate(whole.values, errors, min(whole.effective_chains, rest.effective_chains))


def _estimate(parts: list[Weighted]) -> Estimate:
    """The estimate from independent samples of disjoint parts of the state space, whose mean weights add up to Z."""
    largest = np.max([part.log_weights.max() for part in parts])
    shares = [np.exp(part.log_weights - largest) / len(part.log_weights) for part in parts]
    total = sum(share.sum() for share in shares)
    shares = [share / total for share in shares]
    energies = [np.where(share > 0, part.energies, 0) for share, part in zip(shares, parts, strict=True)]
    mean_energy = sum(share @ energy for share, energy in zip(shares, energies, strict=True))
    # By the delta method, from each sample's influence on log Z and on the entropy.
    variances = sum(
        np.var([share, share * (1 + energy - mean_energy)], axis=1) * len(share) ** 2 / max(len(share) - 1, 1)
        for share, energy in zip(shares, energies, strict=True)
    )
    log_z = largest + np.log(total)
    effective_chains = 1 / sum(share @ share for share in shares)
    return Estimate(np.array([log_z, log_z + mean_energy]), np.sqrt(variances), effective_chains)
