"""The part of Z that lies in modes which annealing from independent sites seldom or never reaches.

Plain chains start at given rows and at the corners, the states in which all sites have the same value. A chain
that stays apart from the annealed chains has found such a mode. A product distribution, with independent sites, is
fitted to each such chain's states. Importance sampling from the mixture of these distributions gives the modes' mass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ..engine.reduction import map_rows
from ..models import Model
from ..models.energy import Energy
from ..runtime.programs import program
from .chains import Chains, run_chains
from .query import Query
from .sweeps import FORBIDDEN

_CHAINS = 128
_BURN_IN_SWEEPS = 16
_KEPT_SWEEPS = 128
_HELD_OUT_SWEEPS = 8  # a chain's last states, to which its product distribution is not fitted
_MARGIN = 3  # the nats by which the weight of a state in a mode may exceed that of every held-out state
_SELDOM = 0.1  # a mode's mass is estimated separately if a smaller share of the annealed chains ends in it
_BLOCK = 1024  # the states whose energies are computed at once
_SAMPLED_BLOCKS = 32  # the blocks of importance samples


class Weighted(NamedTuple):
    """Independent importance samples `x` and their energies. Their mean weight estimates Z, or a part of it."""

    log_weights: np.ndarray
    energies: np.ndarray
    x: Any = None


class Modes(NamedTuple):
    """Importance `samples` of some narrow modes, and the function that says which states [N, D] they `contain`."""

    samples: Weighted
    contain: Callable[[np.ndarray], np.ndarray]


@program
def _energies(model: Model, theta: Array, y: Any, x: Array) -> Array:
    return map_rows(Energy.at(model, theta, y), x.astype(theta.dtype))


def energies_in_blocks(model: Model, theta: np.ndarray, y: Any, x: np.ndarray) -> np.ndarray:
    """The energies of the states [N, D], with infinity for a forbidden state.

    The states go to the device in blocks of one size, so that one compiled program serves any N.
    """
    blocks = np.resize(x.astype(np.int16), (-(-len(x) // _BLOCK), _BLOCK, x.shape[1]))
    energies = np.concatenate([_energies(model, theta, y, block) for block in blocks], dtype=float)[: len(x)]
    return np.where(energies < FORBIDDEN, energies, np.inf)


def narrow_modes(
    query: Query, row: int, rows: np.ndarray, annealed: np.ndarray, rng: np.random.Generator, probes: Any = ()
) -> Modes | None:
    """Search from the corners and from the states `rows` for modes that the `annealed` states seldom reach.

    `row` is the row of the query. `probes` are states at which other chains from the corners came to rest, and each
    also starts a chain. The result is None if there are no such modes.
    """
    model = query.model
    theta = query.theta
    y = query.y_at(row)
    starts = _starts(model, theta, y, rows, rng)
    if not len(starts):
        return None
    for place, state in enumerate(probes[: _CHAINS // 4], 1):
        starts[-place] = state
    each_y = None if y is None else np.broadcast_to(y, (len(starts), *np.shape(y)))
    chains = Chains.at(starts.astype(theta.dtype), each_y, kernel=query.kernel)
    key = jax.random.key(rng.integers(2**31))
    draws = np.asarray(run_chains(model, theta, key, chains, _BURN_IN_SWEEPS, 1, _KEPT_SWEEPS).draws)
    is_apart = _stays_apart(draws, annealed, model.sizes)
    if not is_apart.any():
        return None

    products = _fitted_products(draws[is_apart, : -2 * _HELD_OUT_SWEEPS], model.sizes)

    def weighted(x: np.ndarray) -> Weighted:
        energies = energies_in_blocks(model, theta, y, x)
        return Weighted(-energies - _log_mixture(products, x), energies)

    blocks = [weighted(drawn_from_mixture(products, rng)) for _ in range(_SAMPLED_BLOCKS)]
    log_weights = np.concatenate([block.log_weights for block in blocks])
    # The modes are defined as the states whose weight is at most a limit. A state with a larger weight is drawn too
    # seldom for its mass to be estimated here, or lies in no mode.
    held_out = draws[is_apart, -_HELD_OUT_SWEEPS:].reshape(-1, len(model.sizes))
    limit = min(log_weights.max(), weighted(held_out).log_weights.max() + _MARGIN)
    log_weights[log_weights > limit] = -np.inf
    if not np.isfinite(log_weights.max()):
        return None
    samples = Weighted(log_weights, np.concatenate([block.energies for block in blocks]))
    return Modes(samples, lambda x: weighted(x).log_weights <= limit)


def corners(sizes: tuple[int, ...]) -> np.ndarray:
    """The states [max q, D] in which all sites have the same state, or their last if they have too few."""
    return np.minimum(np.arange(max(sizes))[:, None], np.array(sizes) - 1)


def _starts(model: Model, theta: np.ndarray, y: Any, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The chains' starting states, [chains, D]: the corners, the rows of least energy, and then random rows.

    Forbidden states are left out.
    """
    candidates = np.concatenate([corners(model.sizes), rows])
    energies = energies_in_blocks(model, theta, y, candidates)
    by_energy = np.argsort(energies, kind="stable")[: np.isfinite(energies).sum()]
    is_corner = by_energy < max(model.sizes)
    row_places = by_energy[~is_corner]
    first_of_each_energy = np.unique(energies[row_places], return_index=True)[1]
    places = [
        by_energy[is_corner][: _CHAINS // 4],
        row_places[first_of_each_energy][: _CHAINS // 8],
        rng.permutation(row_places),
    ]
    return candidates[np.resize(np.concatenate(places), _CHAINS)] if len(by_energy) else candidates[:0]


def _stays_apart(draws: np.ndarray, annealed: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    """For each chain, whether it stays where few annealed states lie.

    A product distribution is fitted to the first half of the chain's draws. An annealed state lies with the chain if it
    is at least as probable under that distribution as the median draw of the second half.
    """
    early, late = np.split(draws, 2, axis=1)
    logs = _log_probabilities(_fitted_products(early, sizes))
    late_log_densities = np.take_along_axis(logs, late.swapaxes(1, 2).astype(int), axis=2).sum(axis=1)
    typical = np.median(late_log_densities, axis=1)
    return np.mean(_log_densities(logs, annealed) >= typical - 1e-6, axis=0) < _SELDOM / 2


def _fitted_products(draws: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    """For each chain, the probabilities of each site's states, [chains, D, max q].

    The observed shares are mixed with the uniform distribution, so that about one site in each sample takes a state
    that the chain never visited.
    """
    states = np.arange(max(sizes))
    shares = np.stack([np.mean(draws == state, axis=1) for state in states], axis=2)
    uniform = (states < np.array(sizes)[:, None]) / np.array(sizes)[:, None]
    smoothing = min(max(1 / len(sizes), 1 / draws.shape[1]), 0.5)
    # Where a chain hardly moves, more than about one change would carry every sample out of its mode.
    changes = np.sum(1 - shares.max(axis=2), axis=1)[:, None, None]
    smoothing = np.minimum(smoothing, (1 + changes) / len(sizes))
    return (1 - smoothing) * shares + smoothing * uniform


def _log_probabilities(products: np.ndarray) -> np.ndarray:
    """The logs of the probabilities, with 0 for the states that a site does not have."""
    return np.log(np.where(products > 0, products, 1))


def _log_densities(logs: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The log-probability of each state under each chain's product distribution, [N, chains]."""
    return np.sum([(x == state) @ logs[..., state].T for state in range(logs.shape[2])], axis=0)


def _log_mixture(products: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The log-probability of each state under the equal mixture of the product distributions, [N]."""
    from scipy.special import logsumexp

    return logsumexp(_log_densities(_log_probabilities(products), x), axis=1) - np.log(len(products))


def drawn_from_mixture(products: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A block of states drawn from the equal mixture of the product distributions."""
    chosen = rng.integers(len(products), size=_BLOCK)
    cumulative = products.cumsum(axis=2)
    cumulative /= cumulative[..., -1:]
    uniforms = rng.random((_BLOCK, products.shape[1]))
    x = np.zeros(uniforms.shape, np.int16)
    for state in range(products.shape[2] - 1):
        x += cumulative[chosen, :, state] <= uniforms
    return x
