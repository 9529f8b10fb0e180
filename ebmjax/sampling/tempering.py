"""Parallel tempering with temperatures that tune themselves, as a pure function."""

from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..errors import InputError
from ..models import Model
from ..models.copies import frozen_model
from ..models.model import expect_y
from ..models.offsets import finite
from ..pandas_labels import with_labels_aligned
from ..runtime.packed_y import with_y_packed
from ..runtime.programs import program
from .chains import Chains, Run, random_states, run_chains
from .kernels import Kernel, choose_kernel
from .ladder import count_rungs, retuned
from .mixing import MAX_R_HAT, MIN_RENEWED, PROBE_PAIRS, least_renewed, opposite_pairs, r_hat

TUNING_SWEEPS = np.array([8, 8, 16, 32, 64])  # the sweeps before each retuning of the temperatures


class Tempered(NamedTuple):
    """The draws from `temper`, and the diagnostics of their mixing.

    Attributes:
        draws: the states, [chains, draws, D]. The chains are independent of each other, so their spread gives errors.
        mixed: whether `r_hat` is at most 1.1, and `renewed` at least 0.9.
        r_hat: the largest R̂ over the sites and the energy.
        renewed: the share of the draws that had visited β = 0, and so do not depend on their starts.
        betas, swap_rates: the inverse temperatures [rungs], and how often each adjacent pair would swap.
    """

    draws: Array
    mixed: Array
    r_hat: Array
    renewed: Array
    betas: Array
    swap_rates: Array


@partial(with_y_packed, is_one_row=True)
@with_labels_aligned
def temper(
    model: Model,
    params: Any,
    key: Array,
    y: Any = None,
    *,
    clamp: Any = None,
    chains: int = 16,
    draws: int = 256,
    sweeps: Any = 1000,
    thin: Any = 2,
    rungs: int | None = None,
    kernel: Kernel | None = None,
) -> Tempered:
    """Draws by parallel tempering, for a model whose modes plain chains cannot leave. It is pure.

    Each of the `chains` has a state at each of `rungs` temperatures, which are tuned first. After `sweeps` sweeps of
    burn-in, it gives `draws` draws `thin` sweeps apart. `y` is one row of y. `clamp` [D] holds the states of clamped
    sites, and −1 at the others. The `kernel` moves the state at each temperature, and is as for `sample`.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(12, tied=True)  # with one mode at all zeros, and one at all ones
    >>> result = ebm.temper(model, [-5.5, 1.0], jax.random.key(0))
    >>> bool(result.mixed), round(float(result.draws.mean()), 1)
    (True, 0.5)
    """
    rungs = count_rungs(model.sizes) if rungs is None else rungs
    if chains < 2 or chains % 2 or rungs < 2 or draws < 1:
        raise InputError(
            f"temper needs an even number of chains, two or more rungs, and a draw; got {chains}, {rungs} and {draws}."
        )
    expect_y(model, y)
    y = None if y is None else jnp.asarray(y)
    clamp = None if clamp is None else jnp.asarray(clamp)
    if clamp is not None:
        chex.assert_shape(clamp, (len(model.sizes),))
    theta = finite(jnp.asarray(model.flatten(params)))
    model = frozen_model(model, y)
    return run_tempered(
        model, choose_kernel(model, kernel, y), theta, key, y, clamp, sweeps, thin, chains, draws, rungs
    )


@partial(program, static_argnames=("count", "kept", "rungs"))
def run_tempered(
    model: Model,
    kernel: Kernel,
    theta: Array,
    key: Array,
    y: Any,
    clamp: Any,
    sweeps: Any,
    thin: Any,
    count: int,
    kept: int,
    rungs: int,
) -> Tempered:
    """The compiled body of `temper`, for a frozen model and kernel. It keeps `kept` draws from each of `count` chains.

    A few more chains start with every site in its first state or its last. They only serve the diagnostics.
    """
    kinds = np.repeat([0, 1], [count // 2, PROBE_PAIRS // 2])
    start_key, key = jax.random.split(key)
    starts = random_states(start_key, len(kinds), model, theta.dtype)
    x = opposite_pairs(jnp.where(kinds[:, None] == 0, starts, 0), model.sizes)
    y, clamp = jax.tree.map(lambda row: jnp.repeat(row[None], len(x), axis=0), (y, clamp))
    x = x if clamp is None else jnp.where(clamp < 0, x, clamp.astype(x.dtype))
    chains = Chains.at(x, y, None if clamp is None else clamp >= 0, rungs, kernel)

    # Tuning, the burn-in and the draws are stages of one loop, which compiles the chains once.
    lengths = jnp.concatenate([TUNING_SWEEPS, jnp.stack([sweeps - sweeps // 4, sweeps // 4])])

    def stage(k: Array, before: Run) -> Run:
        is_retuned = (k > 0) & (k <= len(TUNING_SWEEPS))
        betas = before.chains.betas
        betas = jnp.where(is_retuned, retuned(betas, before.record.refusals.mean(axis=0)), betas)
        stage_thin = jnp.where(k == len(lengths) - 1, thin, 0)
        stage_key = jax.random.fold_in(key, k)
        return run_chains(model, theta, stage_key, before.chains._replace(betas=betas), lengths[k], stage_thin, kept)

    shapes = jax.eval_shape(partial(run_chains, model, kept=kept), theta, key, chains, lengths[0], lengths[0])
    run = lax.fori_loop(0, len(lengths), stage, jax.tree.map(jnp.zeros_like, shapes)._replace(chains=chains))
    largest_r_hat = r_hat(run.record.mean, run.record.variance, kinds)
    renewed = least_renewed(run.record, kinds)
    mixed = (largest_r_hat <= MAX_R_HAT) & (renewed >= MIN_RENEWED)
    swap_rates = 1 - run.record.refusals.mean(axis=0)
    return Tempered(run.draws[:count], mixed, largest_r_hat, renewed, run.chains.betas, swap_rates)
