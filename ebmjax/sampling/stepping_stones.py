"""log Z from tempered chains, as the product of the ratios of the partition functions at adjacent temperatures."""

from typing import Any

import jax
import numpy as np
from jax import Array

from ..engine.reduction import map_rows
from ..errors import InputError, warn
from ..keywords import Keyword
from ..models import Model
from ..models.energy import Energy
from ..runtime.programs import program
from .chains import random_states
from .ladder import count_rungs
from .narrow_modes import Weighted
from .query import Query, check_chains
from .runs import Draws, tempered_draws
from .sweeps import FORBIDDEN

_TESTED_STATES = 4096  # if none of this many random states is forbidden, forbidden states hardly change log Z


def tempered_samples(query: Query, chains: int, steps: int, seed: int) -> list[Weighted]:
    """Importance samples for each distinct row of y, from an eighth as many tempered chains as `chains`."""
    distinct_rows = query.cases()[0]
    if any(_forbids_states(query.model, query.theta, query.y_at(row)) for row in distinct_rows):
        raise InputError("Tempering cannot count the states that this energy forbids. Use the method 'ais'.")
    pairs = max(chains // 16, 4)
    check_chains(
        query, 2 * pairs * len(distinct_rows), f"Lower {Keyword('chains')}.", rungs=count_rungs(query.model.sizes)
    )
    rows = np.repeat(distinct_rows, pairs)
    draws = tempered_draws(query, rows, sweeps=max(steps // 4, 50), thin=max(steps, 200), kept=1, seed=seed)
    if draws.fault:
        warn(
            f"The tempered chains have not mixed: {draws.fault}. The estimate may be too low. Raise {Keyword('steps')}."
        )
    return _stepping_stones(query, draws, len(distinct_rows))


@program
def _forbids_states(model: Model, theta: Array, y: Any) -> Array:
    """Whether the energy is infinite at enough states to matter in log Z. Stepping stones would then be wrong."""
    x = random_states(jax.random.key(0), _TESTED_STATES, model, theta.dtype)
    return (map_rows(Energy.at(model, theta, y), x) >= FORBIDDEN).any()


def _stepping_stones(query: Query, draws: Draws, cases: int) -> list[Weighted]:
    """The tempered chains of each of the `cases` as importance samples."""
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
