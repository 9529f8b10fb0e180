"""The part of Z that lies in modes which chains from the uniform distribution seldom or never reach.

Plain chains start at the corners and at given rows. Where one stays apart from the annealed chains, it has found such a
mode. A product distribution is fitted to its states, and importance sampling from the mixture of those gives the mass.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ..engine.reduction import map_rows
from ..models import Model
from ..models.energy import Energy
from ..runtime.programs import program
from .gibbs import Chains, run_chains
from .sweeps import FORBIDDEN

_CHAINS = 128
_BURN_IN, _KEPT, _HELD_OUT = 16, 128, 8  # sweeps
_MARGIN = 3  # nats by which a state of a mode may outweigh all that were held out
_SELDOM = 0.1  # the share of the annealed chains that end in a mode, below which it is weighed apart
_BLOCK, _BLOCKS = 1024, 32  # of importance samples


class Weighted(NamedTuple):
    """Independent states `x` with their energies. The mean of their weights estimates Z, or a part of it."""

    log_weights: np.ndarray
    energies: np.ndarray
    x: Any = None


@program
def _energies(model: Model, theta: Array, y: Any, x: Array) -> Array:
    return map_rows(Energy.at(model, theta, y), x.astype(theta.dtype))


def energies_of(model: Model, theta: np.ndarray, y: Any, x: np.ndarray) -> np.ndarray:
    """Of the states [N, D], and infinite where a state is forbidden. They go in blocks, so one program serves any N."""
    blocks = np.resize(x.astype(np.int16), (-(-len(x) // _BLOCK), _BLOCK, x.shape[1]))
    energies = np.concatenate([_energies(model, theta, y, block) for block in blocks], dtype=float)[: len(x)]
    return np.where(energies < FORBIDDEN, energies, np.inf)


def narrow_modes(
    model: Model, theta: np.ndarray, y: Any, rows: np.ndarray, annealed: np.ndarray, rng: np.random.Generator
) -> tuple[Weighted, np.ndarray] | None:
    """Importance samples of the modes that the `annealed` states seldom reach, and which of those states lie in them.

    The search starts from the corners and from the states `rows`. It gives None if there is no such mode.
    """
    starts = _starts(model, theta, y, rows, rng)
    if not len(starts):
        return None
    each_y = None if y is None else np.broadcast_to(y, (len(starts), *np.shape(y)))
    chains = Chains.at(starts.astype(theta.dtype), each_y)
    draws = np.asarray(run_chains(model, theta, jax.random.key(rng.integers(2**31)), chains, _BURN_IN, 1, _KEPT).draws)
    is_apart = _stays_apart(draws, annealed, model.sizes)
    if not is_apart.any():
        return None

    products = _fitted_products(draws[is_apart, : -2 * _HELD_OUT], model.sizes)

    def weighted(x: np.ndarray) -> Weighted:
        energies = energies_of(model, theta, y, x)
        return Weighted(-energies - _log_mixture(products, x), energies)

    blocks = [weighted(_drawn_from_mixture(products, rng)) for _ in range(_BLOCKS)]
    log_weights = np.concatenate([block.log_weights for block in blocks])
    # The samples speak for the states of weight up to a limit. A heavier one is too seldom drawn, or is in no mode.
    held_out = draws[is_apart, -_HELD_OUT:].reshape(-1, len(model.sizes))
    limit = min(log_weights.max(), weighted(held_out).log_weights.max() + _MARGIN)
    log_weights[log_weights > limit] = -np.inf
    if not np.isfinite(log_weights.max()):
        return None
    samples = Weighted(log_weights, np.concatenate([block.energies for block in blocks]))
    return samples, weighted(annealed).log_weights <= limit


def _starts(model: Model, theta: np.ndarray, y: Any, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The corners, where all sites have the same state or their last; the rows of least energy; and other rows."""
    sizes = np.array(model.sizes)
    corners = np.minimum(np.arange(sizes.max())[:, None], sizes - 1)
    candidates = np.concatenate([corners, rows])
    energies = energies_of(model, theta, y, candidates)
    by_energy = np.argsort(energies, kind="stable")[: np.isfinite(energies).sum()]
    is_corner = by_energy < len(corners)
    row_places = by_energy[~is_corner]
    first_of_each_energy = np.unique(energies[row_places], return_index=True)[1]
    places = [
        by_energy[is_corner][: _CHAINS // 4],
        row_places[first_of_each_energy][: _CHAINS // 8],
        rng.permutation(row_places),
    ]
    return candidates[np.resize(np.concatenate(places), _CHAINS)] if len(by_energy) else corners[:0]


def _stays_apart(draws: np.ndarray, annealed: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    """Whether few annealed states are as like each chain's early draws as its own later ones are."""
    early, late = np.split(draws, 2, axis=1)
    logs = _logs(_fitted_products(early, sizes))
    late_likeness = np.take_along_axis(logs, late.swapaxes(1, 2).astype(int), axis=2).sum(axis=1)
    typical = np.median(late_likeness, axis=1)
    return np.mean(_log_densities(logs, annealed) >= typical - 1e-6, axis=0) < _SELDOM / 2


def _fitted_products(draws: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    """For each chain, the chances of each site's states, [chains, D, max q].

    They are mixed with the uniform ones, so that about one site of a sample takes a state that the chain never showed.
    """
    states = np.arange(max(sizes))
    shares = np.stack([np.mean(draws == state, axis=1) for state in states], axis=2)
    uniform = (states < np.array(sizes)[:, None]) / np.array(sizes)[:, None]
    smoothing = min(max(1 / len(sizes), 1 / draws.shape[1]), 0.5)
    # Where a chain hardly moves, as many changes as that would carry every sample out of its mode.
    changes = np.sum(1 - shares.max(axis=2), axis=1)[:, None, None]
    smoothing = np.minimum(smoothing, (1 + changes) / len(sizes))
    return (1 - smoothing) * shares + smoothing * uniform


def _logs(products: np.ndarray) -> np.ndarray:
    return np.log(np.where(products > 0, products, 1))


def _log_densities(logs: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Of each state under each product distribution, [N, chains]."""
    return np.sum([(x == state) @ logs[..., state].T for state in range(logs.shape[2])], axis=0)


def _log_mixture(products: np.ndarray, x: np.ndarray) -> np.ndarray:
    from scipy.special import logsumexp

    return logsumexp(_log_densities(_logs(products), x), axis=1) - np.log(len(products))


def _drawn_from_mixture(products: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    chosen = rng.integers(len(products), size=_BLOCK)
    below = products.cumsum(axis=2)
    below /= below[..., -1:]
    uniforms = rng.random((_BLOCK, products.shape[1]))
    x = np.zeros(uniforms.shape, np.int16)
    for state in range(products.shape[2] - 1):
        x += below[chosen, :, state] <= uniforms
    return x
