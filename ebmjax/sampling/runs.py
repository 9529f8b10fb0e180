"""Chains for a query, run from the host: plain ones first, and tempered ones if those do not mix."""

from typing import Any, NamedTuple

import jax
import numpy as np

from ..errors import InputError
from .gibbs import Chains, Record, run_chains
from .ladder import count_rungs, retuned
from .mixing import MIXED, PROBES, RENEWED, least_renewed, opposite_pairs, r_hat
from .query import Query, check_chains
from .tempering import TUNING

TEMPERED_PAIRS = 16
_PATIENCE = 16  # times the sweeps of plain chains
_MOST_TEMPERING = 2**31  # states weighed, unless the user asks for it
_FEWER = "Ask for fewer draws, chains or sweeps, or for fewer rows at once."


class Draws(NamedTuple):
    """States `x` [slots, 2, kept, D], from a pair of chains for each slot, and what was found of their mixing.

    `fault` says how the chains failed to mix, and is empty if they did. The `record` leaves out chains that only
    served the diagnostics.
    """

    x: np.ndarray
    fault: str
    record: Record
    betas: np.ndarray | None = None


class _Starts(NamedTuple):
    """Successive pairs of chains: first those that give draws, and then some that start at the corners.

    The corners find traps that random starts would miss. A trap may have next to no probability, so those chains never
    give a draw.
    """

    chains: Chains
    kinds: np.ndarray
    drawing: int


def _starts(query: Query, rows: np.ndarray, seed: int, init: np.ndarray | None, rungs: int = 1) -> _Starts:
    rng, sizes = np.random.default_rng(seed), np.array(query.model.sizes)
    case = query.cases()[1][rows]
    distinct = np.unique(case, return_index=True)[1]
    probed = np.resize(rng.permutation(distinct), np.clip(len(distinct), PROBES, max(len(rows) // 4, PROBES)))
    x = opposite_pairs(rng.integers(0, sizes, (len(rows), len(sizes))), sizes)
    probes = opposite_pairs(np.zeros((len(probed), len(sizes)), int), sizes)
    if init is not None:  # the user's starts may all lie in one trap, so each is set against a corner
        x = init
        probes[::2], probes[1::4] = init[2 * probed], 0
    of_chain = np.repeat(np.concatenate([rows, rows[probed]]), 2)
    clamp = query.clamp[of_chain]
    x = np.where(clamp < 0, np.concatenate([x, probes]), clamp).astype(query.theta.dtype)
    chains = Chains.at(
        x, None if query.y is None else query.y[of_chain], clamp >= 0 if clamp.max() >= 0 else None, rungs
    )
    kinds = np.unique(np.concatenate([case, -1 - case[probed]]), return_inverse=True)[1]
    return _Starts(chains, kinds, 2 * len(rows))


def _finished(run: Any, starts: _Starts) -> Draws:
    draws, record, betas = jax.device_get((run.draws, run.record, run.chains.betas))
    if np.isnan(record.mean).any():
        raise InputError("The energy is NaN or infinite at a sampled state. Check it and the parameters.")
    fault = ""
    if (worst := r_hat(record, starts.kinds)) > MIXED:
        fault = f"R̂ is {worst:.3g}, and should be under {MIXED}"
    elif betas is not None and (renewed := least_renewed(record, starts.kinds)) < RENEWED:
        fault = f"only {renewed:.0%} of the tempered states have been up the ladder"
    own = slice(starts.drawing)
    return Draws(draws[own].reshape(-1, 2, *draws.shape[1:]), fault, Record(*(a[own] for a in record)), betas)


def plain_draws(
    query: Query, rows: np.ndarray, sweeps: int, thin: int, kept: int, seed: int, init: Any = None
) -> Draws:
    """From a pair of chains for each of these rows of the query. They start at `init` [2·rows, D], or at random."""
    check_chains(query, 2 * len(rows), _FEWER, kept)
    starts = _starts(query, rows, seed, init)
    return _finished(
        run_chains(query.model, query.theta, jax.random.key(seed), starts.chains, sweeps, thin, kept), starts
    )


def tempered_draws(
    query: Query,
    rows: np.ndarray,
    sweeps: int,
    thin: int,
    kept: int,
    seed: int,
    init: Any = None,
    give_up: bool = False,
) -> Draws:
    """The same from tempered chains. Their burn-in goes on, up to a limit, until they have forgotten their starts.

    If they do not, and may `give_up`, the result has a fault and no draws.
    """
    check_chains(query, 2 * len(rows), _FEWER, kept, count_rungs(query.model.sizes))
    starts = _starts(query, rows, seed, init, count_rungs(query.model.sizes))
    keys = iter(jax.random.split(jax.random.key(seed), len(TUNING) + _PATIENCE + 1))

    def run(chains: Chains, sweeps: int, thin: int = 0) -> Any:
        return run_chains(query.model, query.theta, next(keys), chains, sweeps, thin, kept)

    chains = starts.chains
    for length in TUNING.tolist():
        chains, _, record = run(chains, length)
        chains = chains._replace(betas=_retuned(chains.betas, np.mean(jax.device_get(record.refusals), axis=0)))
    for stage in range(1, _PATIENCE + 1):
        latest = run(chains, sweeps)
        chains, renewed = latest.chains, least_renewed(jax.device_get(latest.record), starts.kinds)
        if renewed >= (1 + RENEWED) / 2:
            break
        if stage == _PATIENCE or renewed < stage / _PATIENCE - 0.25:  # at this pace they would not mix in time
            failed = _finished(latest, starts)
            if failed.fault and give_up:
                return failed._replace(x=failed.x[:0])
            if failed.fault:
                return _finished(run(chains, 1, thin), starts)._replace(fault=failed.fault)
    return _finished(run(chains, 2 * sweeps, thin), starts)


_retuned = jax.jit(retuned)


def mixed_draws(
    query: Query,
    rows: np.ndarray,
    sweeps: int,
    thin: int,
    kept: int,
    seed: int,
    *,
    fold: int = 1,
    init: Any = None,
    tempering: bool | None = None,
) -> Draws:
    """From plain chains if they mix, or else from tempered ones if those do. `tempering` forces either.

    Tempering is costly, so one pair of tempered chains serves `fold` successive rows, which must be equal.
    """
    plain = None if tempering else plain_draws(query, rows, sweeps, thin, kept, seed, init)
    if plain is not None:
        if not plain.fault or tempering is False:
            return plain
        if not can_temper(query, len(rows) // fold, _PATIENCE * sweeps + fold * kept * thin // 4):
            return plain
    init = None if init is None else init[: 2 * len(rows) // fold]
    tempered = tempered_draws(query, rows[::fold], sweeps, -(-thin // 4), fold * kept, seed, init, plain is not None)
    if tempered.fault and plain is not None:
        return plain._replace(fault=f"{plain.fault}; tempering did not mend it")
    x = tempered.x.reshape(-1, 2, fold, kept, tempered.x.shape[-1]).swapaxes(1, 2)
    return tempered._replace(x=x.reshape(len(rows), 2, kept, -1))


def can_temper(query: Query, pairs: int, sweeps: int) -> bool:
    """Whether so much tempering may be done unasked."""
    sizes = query.model.sizes
    return 2 * (pairs + PROBES) * count_rungs(sizes) * sum(sizes) * sweeps <= _MOST_TEMPERING
