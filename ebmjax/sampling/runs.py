"""Markov chains for a query, run from the host: plain chains first, and tempered ones if the plain ones do not mix."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ..errors import InputError
from ..limits import limits
from ..runtime.progress import stage
from .chains import Chains, Record, Run, run_chains
from .kernels import GIBBS, Kernel, keeps_to_a_constraint, sweep_time
from .ladder import count_rungs, retuned
from .mixing import MAX_R_HAT, MIN_RENEWED, PROBE_PAIRS, least_renewed, opposite_pairs, r_hat
from .query import Query, check_chains
from .tempering import TUNING_SWEEPS

TEMPERED_PAIRS = 16  # the pairs of tempered chains that `sample` runs

_MAX_BURN_INS = 16  # a tempered chain's burn-in may be this many times as long as a plain chain's
_THINNING_RATIO = 4  # swaps decorrelate a tempered chain, so its draws are this many times closer together
_MAX_AUTOMATIC_TEMPERING = 2**31  # the most site states that tempering evaluates, unless the user asks for it
_ASK_FOR_FEWER = "Ask for fewer draws, chains or sweeps, or for fewer rows at once."

_retuned = jax.jit(retuned)


class Draws(NamedTuple):
    """The draws from pairs of chains, and whether the chains mixed.

    Attributes:
        x: the states, [pairs, 2, kept, D].
        fault: a clause that says how the chains failed to mix. It is empty if they mixed.
        record: the statistics of the chains that gave the draws.
        betas: the inverse temperatures, if the chains were tempered.
        kernel: the kernel that moved the chains.
    """

    x: np.ndarray
    fault: str
    record: Record
    betas: np.ndarray | None = None
    kernel: Kernel = GIBBS


class _Starts(NamedTuple):
    """Successive pairs of chains: first the pairs that give draws, and then the probes.

    A probe starts at a corner, where every site has its first state or every site its last. It finds modes that trap a
    chain and that random starts would miss. Such a mode may have next to no probability, so a probe gives no draws.

    Attributes:
        kinds: each pair's kind, as `r_hat` takes it.
        drawing_chains: how many of the chains give draws.
    """

    chains: Chains
    kinds: np.ndarray
    drawing_chains: int


def _starts(query: Query, rows: np.ndarray, seed: int, init: np.ndarray | None, rungs: int = 1) -> _Starts:
    """A pair of chains for each of these rows of the query, and probes for some of the distinct rows."""
    rng = np.random.default_rng(seed)
    sizes = np.array(query.model.sizes)
    case = query.cases()[1][rows]
    distinct = np.unique(case, return_index=True)[1]
    probe_count = np.clip(len(distinct), PROBE_PAIRS, max(len(rows) // 4, PROBE_PAIRS))
    probed = np.resize(rng.permutation(distinct), probe_count)
    x = opposite_pairs(rng.integers(0, sizes, (len(rows), len(sizes))), sizes)
    probes = opposite_pairs(np.zeros((len(probed), len(sizes)), int), sizes)
    if init is not None:
        # The user's starts may all lie in one mode, so a probe pairs one of them with each corner in turn.
        x = init
        probes[::2] = init[2 * probed]
        probes[1::4] = 0
    row_of_chain = np.repeat(np.concatenate([rows, rows[probed]]), 2)
    clamp = query.clamp[row_of_chain]
    x = np.where(clamp < 0, np.concatenate([x, probes]), clamp).astype(query.theta.dtype)
    clamped = clamp >= 0 if clamp.max() >= 0 else None
    kinds = np.unique(np.concatenate([case, -1 - case[probed]]), return_inverse=True)[1]
    return _Starts(Chains.at(x, query.y_at(row_of_chain), clamped, rungs, query.kernel), kinds, 2 * len(rows))


def _checked_draws(run: Run, starts: _Starts) -> Draws:
    """A run's draws on the host, without the probes, and with any failure to mix."""
    draws, record, betas = jax.device_get((run.draws, run.record, run.chains.betas))
    kernel = starts.chains.kernel
    drawing = slice(starts.drawing_chains)
    if np.isnan(record.mean[:, :-1]).any():
        raise InputError(
            f"The kernel {kernel.name} changed a clamped site, or gave a site a state that it lacks. Its step must "
            "keep the sites in target.clamped as they are, and return whole numbers from 0 to below target.sizes."
        )
    # A kernel that keeps to a constraint may be unable to leave a corner that the constraint forbids.
    if np.isnan(record.mean if kernel == GIBBS else record.mean[drawing]).any():
        raise InputError("The energy is NaN or infinite at a sampled state. Check it and the parameters.")
    is_finite = np.isfinite(record.mean).all()
    largest_r_hat = r_hat(record.mean, record.variance, starts.kinds) if is_finite else np.nan
    renewed = 1.0 if betas is None else least_renewed(record, starts.kinds)
    fault = ""
    if not is_finite:
        fault = "some that only check the others have not left the forbidden states"
    elif largest_r_hat > MAX_R_HAT:
        fault = f"R̂ is {largest_r_hat:.3g}, and should be under {MAX_R_HAT}"
    elif renewed < MIN_RENEWED:
        fault = f"only {renewed:.0%} of the tempered states have visited the highest temperature"
    x = draws[drawing].reshape(-1, 2, *draws.shape[1:])
    return Draws(x, fault, Record(*(statistic[drawing] for statistic in record)), betas, kernel)


def plain_draws(
    query: Query, rows: np.ndarray, sweeps: int, thin: int, kept: int, seed: int, init: Any = None
) -> Draws:
    """Draws from a pair of plain chains for each of these rows of the query.

    The chains start at `init` [2·rows, D], or at random. `sweeps`, `thin` and `kept` are as for `run_chains`.
    """
    check_chains(query, 2 * len(rows), _ASK_FOR_FEWER, kept)
    starts = _starts(query, rows, seed, init)
    run = run_chains(query.model, query.theta, jax.random.key(seed), starts.chains, sweeps, thin, kept)
    draws = _checked_draws(run, starts)
    if not draws.fault or init is None or not draws.record.variance[:, :-1].any(axis=1).all():
        return draws
    if not keeps_to_a_constraint(query.model, query.kernel, query.theta, query.y_at(0)):
        return draws
    # The chains move, and draw given what the kernel keeps. A corner is then no trap, so the probes say nothing.
    return _checked_draws(run._replace(record=draws.record), starts._replace(kinds=query.cases()[1][rows]))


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
    """Draws from a pair of tempered chains for each of these rows of the query. The arguments are `plain_draws`'s.

    The burn-in is repeated, up to a limit, until nearly all states have visited β = 0. If that fails and `give_up` is
    True, the result has a fault and no draws.
    """
    rungs = count_rungs(query.model.sizes)
    check_chains(query, 2 * len(rows), _ASK_FOR_FEWER, kept, rungs)
    starts = _starts(query, rows, seed, init, rungs)
    keys = iter(jax.random.split(jax.random.key(seed), len(TUNING_SWEEPS) + _MAX_BURN_INS + 1))

    def run(chains: Chains, sweeps: int, thin: int = 0) -> Run:
        with stage(f"running {2 * len(rows):,} tempered chains, {'drawing' if thin else 'burning in'}"):
            return jax.block_until_ready(run_chains(query.model, query.theta, next(keys), chains, sweeps, thin, kept))

    chains = starts.chains
    for length in TUNING_SWEEPS.tolist():
        chains, _, record = run(chains, length)
        chains = chains._replace(betas=_retuned(chains.betas, np.mean(jax.device_get(record.refusals), axis=0)))
    for burn_ins in range(1, _MAX_BURN_INS + 1):
        latest = run(chains, sweeps)
        chains = latest.chains
        renewed = least_renewed(jax.device_get(latest.record), starts.kinds)
        if renewed >= (1 + MIN_RENEWED) / 2:  # with a margin, so that the final run passes too
            break
        is_too_slow = renewed < burn_ins / _MAX_BURN_INS - 0.25  # at this pace they would not mix within the limit
        if burn_ins == _MAX_BURN_INS or is_too_slow:
            so_far = _checked_draws(latest, starts)
            if so_far.fault and give_up:
                return so_far._replace(x=so_far.x[:0])
            if so_far.fault:
                return _checked_draws(run(chains, 1, thin), starts)._replace(fault=so_far.fault)
    return _checked_draws(run(chains, 2 * sweeps, thin), starts)


def mixed_draws(
    query: Query,
    rows: np.ndarray,
    sweeps: int,
    thin: int,
    kept: int,
    seed: int,
    *,
    rows_per_tempered_pair: int = 1,
    init: Any = None,
    tempering: bool | None = None,
) -> Draws:
    """Draws from plain chains if they mix, and otherwise from tempered chains if those do.

    Args:
        rows_per_tempered_pair: tempering is costly, so one pair of tempered chains gives the draws for this many
            successive rows, which must be equal.
        tempering: True or False forces one kind of chain.
    """
    tempered_rows = rows[::rows_per_tempered_pair]
    tempered_kept = rows_per_tempered_pair * kept
    plain = None
    if not tempering:
        plain = _plain_draws_by_any_kernel(query, rows, sweeps, thin, kept, seed, init)
        query = replace(query, given_kernel=plain.kernel)
        if not plain.fault or tempering is False:
            return plain
        most_sweeps = _MAX_BURN_INS * sweeps + tempered_kept * thin // _THINNING_RATIO
        if not can_temper(query, len(tempered_rows), most_sweeps):
            return plain
    init = None if init is None else init[: 2 * len(tempered_rows)]
    tempered_thin = -(-thin // _THINNING_RATIO)
    tempered = tempered_draws(
        query, tempered_rows, sweeps, tempered_thin, tempered_kept, seed, init, give_up=plain is not None
    )
    if tempered.fault and plain is not None:
        return plain._replace(fault=f"{plain.fault}; tempering did not mend it")
    x = tempered.x.reshape(-1, 2, rows_per_tempered_pair, kept, tempered.x.shape[-1]).swapaxes(1, 2)
    return tempered._replace(x=x.reshape(len(rows), 2, kept, -1))


def _plain_draws_by_any_kernel(
    query: Query, rows: np.ndarray, sweeps: int, thin: int, kept: int, seed: int, init: Any
) -> Draws:
    """`plain_draws`, by Gibbs after all if the default kernel fails and Gibbs is affordable.

    The default is chosen by its cost alone, and a gradient can be cheap and yet a poor guide.
    """

    def run(query: Query) -> Draws:
        with stage(f"running {2 * len(rows):,} {query.kernel.name} chains"):
            return plain_draws(query, rows, sweeps, thin, kept, seed, init)

    if query.given_kernel is not None or query.kernel == GIBBS:
        return run(query)
    y = query.y_at(0) if query.model.conditional else None
    if 2 * len(rows) * (sweeps + kept * thin) * sweep_time(query.model, GIBBS, y) > limits().affordable_gibbs_work:
        return run(query)
    with suppress(InputError):  # Gibbs may find the allowed states, and otherwise raises the same error.
        draws = run(query)
        if not draws.fault:
            return draws
    return run(replace(query, given_kernel=GIBBS))


def can_temper(query: Query, pairs: int, sweeps: int) -> bool:
    """Whether this many sweeps of this many tempered pairs are cheap enough to run without being asked for."""
    sizes = query.model.sizes
    return 2 * (pairs + PROBE_PAIRS) * count_rungs(sizes) * sum(sizes) * sweeps <= _MAX_AUTOMATIC_TEMPERING
