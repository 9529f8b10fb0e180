"""The loss of stochastic maximum likelihood (Younes 1989; Tieleman 2008), as pure functions.

The gradient of −log P(x) is ∇E(x) less the model's mean of ∇E. Persistent chains estimate that mean, so the loss is the
rows' mean energy less the chains'. The chains' states count as constants when it is differentiated.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..engine.reduction import map_rows
from ..errors import InputError
from ..models import Model
from ..models.copies import frozen_model, guarded_model
from ..runtime.packed_y import packed, with_y_packed
from ..runtime.programs import program
from ..sampling.chains import Chains, advance
from ..sampling.kernels import GIBBS, Kernel, choose_kernel
from ..sampling.query import check_counts
from .arguments import checked_arguments
from .pure import nan_unless
from .row import Row
from .sampled_likelihood import minus_energy


class PersistentChains(NamedTuple):
    """The chains that `sml_loss` carries from one call to the next. They are a pytree, so they can pass through `jit`.

    Attributes:
        x: the states of the B chains, as floats [B, D].
        y: the row of y on which each chain is conditioned, or None.
        kernel: what moves the chains. It has no leaves.
        tuning: the kernel's tuning, which all the chains share.
    """

    x: Any
    y: Any
    kernel: Kernel
    tuning: Any


def chains_at(x: Array, y: Any, kernel: Kernel) -> PersistentChains:
    """Chains at the states x [B, D], which are floats, under a kernel from `choose_kernel`."""
    tuning = jax.tree.map(lambda leaf: leaf.mean(axis=0), jax.vmap(kernel.init)(x))
    return PersistentChains(x, y, kernel, tuning)


def sml_chains(model: Model, x: Any, kernel: Kernel | None = None, *, y: Any = None) -> PersistentChains:
    """A chain for `sml_loss` at each of the rows x [B, D]. By default the kernel is chosen by its cost.

    >>> import ebmjax as ebm
    >>> ebm.sml_chains(ebm.Ising(2), [[0, 1], [1, 1]]).x.tolist()
    [[0.0, 1.0], [1.0, 1.0]]
    """
    model, y = packed(model, y, np.ndim(x) == 1)
    theta, rows, valid, _ = checked_arguments(model, getattr(model, "params", None), x, y)
    first_y = None if rows.y is None else rows.y[0]
    kernel = choose_kernel(frozen_model(model, first_y), kernel, first_y)
    states = rows.x.astype(theta.dtype)
    return chains_at(states if valid is None else nan_unless(valid[:, None], states), rows.y, kernel)


@with_y_packed
def sml_loss(
    model: Model,
    params: Any,
    x: Any,
    chains: Any,
    key: Array,
    kernel: Kernel | None = None,
    steps: int = 1,
    *,
    y: Any = None,
    restart: float = 0.0,
) -> tuple[Array, PersistentChains]:
    """Advance the chains, and return the rows' mean energy less the chains', with the new chains.

    The loss's gradient estimates that of the mean of −log P(x). Its value is no measure of fit, and hovers about 0.

    Args:
        x: a minibatch of states [N, D].
        chains: those from `sml_chains` or from the last call. States [B, D], such as x itself, start new chains.
        key: a new random key for each call.
        kernel: one of `ebmjax.kernels`. By default the chains keep the kernel that they have.
        steps: how many sweeps of the kernel each chain makes. The kernel tunes itself meanwhile.
        y: a row for each row of x, if the model is conditional. Each row then has one chain, which starts again at
            that row whenever its y differs from the last call's.
        restart: each chain's probability of first starting again at a random row of x. A little, such as 0.02, keeps
            chains that mix slowly near all the data's modes. 1 gives contrastive divergence.

    >>> import ebmjax as ebm, jax
    >>> model, x = ebm.Ising(2), np.array([[1, 1]])
    >>> chains = ebm.sml_chains(model, np.zeros((4096, 2)))
    >>> gradient, chains = jax.grad(ebm.sml_loss, 1, has_aux=True)(model, model.params, x, chains, jax.random.key(0))
    >>> bool(abs(gradient.couplings[0] - (0.25 - 1)) < 0.03)
    True
    """
    if not isinstance(steps, jax.Array):
        check_counts(steps=steps)
    if not isinstance(restart, jax.Array):
        check_restart(restart)
    theta, rows, valid, _ = checked_arguments(model, params, x, y)
    first_y = None if rows.y is None else rows.y[0]
    model = frozen_model(model, first_y)
    chains, are_chains_valid = _checked_chains(model, theta, rows, chains, kernel)
    if chains.kernel == GIBBS:
        model = guarded_model(model, theta, rows.x, rows.y)
    with jax.default_matmul_precision("highest"):
        loss, chains = _compiled_loss(model, theta, rows, chains, key, steps, restart)
    return nan_unless(are_chains_valid & (True if valid is None else valid.all()), loss), chains


def check_restart(restart: Any) -> None:
    """Raise `InputError` unless this is a probability."""
    if not (isinstance(restart, int | float | np.number) and 0 <= restart <= 1):
        raise InputError(f"restart is a chain's probability of starting again at a row, from 0 to 1; got {restart!r}.")


def _checked_chains(
    model: Model, theta: Array, rows: Row, chains: Any, kernel: Kernel | None
) -> tuple[PersistentChains, Any]:
    """The chains under the kernel that is asked for, and whether all their states exist."""
    is_new = not isinstance(chains, PersistentChains)
    states = chains if is_new else chains.x
    sizes = np.array(model.sizes)
    shape = np.shape(states)
    if len(shape) != 2 or shape[1] != len(sizes) or not shape[0]:
        raise InputError(
            f"chains must come from sml_chains or sml_loss, or be states of shape [B, {len(sizes)}], but their shape "
            f"is {shape}. To start them at the rows, pass sml_chains(model, x)."
        )
    if rows.y is not None and shape[0] != len(rows.x):
        raise InputError(
            f"A conditional model needs one chain for each row, but there are {shape[0]} chains and {len(rows.x)} "
            "rows. To start them at the rows, pass sml_chains(model, x, y=y)."
        )
    states = states if isinstance(states, jax.core.Tracer) else np.asarray(states, float)
    is_valid = ((states >= 0) & (states < sizes) & (states == states.round())).all()
    if not isinstance(is_valid, jax.core.Tracer) and not is_valid:
        raise InputError("The chains hold a state that does not exist. Start them with sml_chains(model, x).")
    if is_new or kernel is not None:
        kernel = choose_kernel(model, kernel, None if rows.y is None else rows.y[0])
        if is_new or kernel != chains.kernel:
            return chains_at(jnp.asarray(states, theta.dtype), rows.y if is_new else chains.y, kernel), is_valid
    return chains, is_valid


def contrast_with_chains(
    model: Model, theta: Array, rows: Row, chains: PersistentChains, key: Array, sweeps: Any, restart: Any
) -> tuple[Array, PersistentChains]:
    """`sml_loss` for a frozen model and checked arguments. The rows may have missing sites, which are summed out."""
    restart_key, sweep_key = jax.random.split(key)
    start = _restarted(restart_key, chains._replace(x=chains.x.astype(theta.dtype)), rows, restart)
    end = _advanced(model, lax.stop_gradient(theta), sweep_key, lax.stop_gradient(start), sweeps)

    def mean_energy(rows: Row) -> Array:
        return -map_rows(partial(minus_energy, model, theta), rows, is_minibatch=True).mean()

    loss = mean_energy(rows) - mean_energy(Row(end.x, rows.y))
    return loss, jax.tree.map(lambda new, old: new.astype(old.dtype), end, chains)  # as a `scan` needs them


_compiled_loss = program(contrast_with_chains)


def _restarted(key: Array, chains: PersistentChains, rows: Row, probability: Any) -> PersistentChains:
    """The chains, each of which has moved to a complete row with this probability, or to its own if its y changed."""
    count = len(chains.x)
    chance, position = jax.random.uniform(key, (2, count), chains.x.dtype)
    restarts = chance < probability
    if rows.y is None:
        chosen = (position * len(rows.x)).astype(jnp.int32)
    else:
        chosen = jnp.arange(count)
        restarts |= (chains.y != rows.y.astype(chains.y.dtype)).reshape(count, -1).any(axis=1)
    if rows.missing_sites is not None:
        restarts &= (rows.missing_sites[chosen] < 0).all(axis=1)
    x = jnp.where(restarts[:, None], rows.x[chosen].astype(chains.x.dtype), chains.x)
    return chains._replace(x=x, y=rows.y)


def _advanced(model: Model, theta: Array, key: Array, chains: PersistentChains, sweeps: Any) -> PersistentChains:
    """The chains after so many sweeps. Their tuning is averaged after each, so that no chain's own states set it."""

    def sweep(number: Array, chains: PersistentChains) -> PersistentChains:
        start = Chains.at(chains.x, chains.y, kernel=chains.kernel)
        tuning = jax.tree.map(lambda shared, each: jnp.full_like(each, shared), chains.tuning, start.tuning)
        end = advance(model, theta, jax.random.fold_in(key, number), start._replace(tuning=tuning), 1, tuning_sweeps=1)
        pooled = jax.tree.map(lambda each, shared: each.mean((0, 1)).astype(shared.dtype), end.tuning, chains.tuning)
        return chains._replace(x=end.x[:, 0], tuning=pooled)

    if chains.kernel == GIBBS:  # It has no tuning, and its tables are better made once.
        return chains._replace(x=advance(model, theta, key, Chains.at(chains.x, chains.y), sweeps).x[:, 0])
    return lax.fori_loop(0, sweeps, sweep, chains)
