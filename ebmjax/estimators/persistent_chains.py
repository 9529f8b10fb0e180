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
from jax.tree_util import Partial

from ..engine.objective import total_and_gradient
from ..engine.reduction import map_rows
from ..engine.rows import Rows, Source
from ..errors import InputError
from ..models import Model
from ..models.copies import frozen_model, guarded_model
from ..runtime.packed_y import packed, with_y_packed
from ..runtime.programs import program
from ..sampling.kernels import GIBBS, Kernel, choose_kernel
from ..sampling.persistent import PersistentChains, advanced
from ..sampling.query import check_counts
from .arguments import checked_arguments
from .pure import nan_unless
from .row import Row
from .sampled_likelihood import minus_energy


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
    return PersistentChains.at(states if valid is None else nan_unless(valid[:, None], states), rows.y, kernel)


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
            chains = PersistentChains.at(jnp.asarray(states, theta.dtype), rows.y if is_new else chains.y, kernel)
    return chains, is_valid


class AllRows(NamedTuple):
    """Weighted rows that are summed in chunks, which the loss takes in place of a minibatch.

    Attributes:
        chain_weights: the weights of the chains that they are compared with, which repeat if there are more chains.
        moments: the rows' `mean_moments`, if those do not depend on θ.
    """

    source: Source
    chain_weights: Any = None
    moments: Any = None

    def drawn(self, chains: PersistentChains) -> Rows:
        """The chains' states as weighted rows."""
        weight = jnp.resize(self.chain_weights, (len(chains.x),))
        return Rows(Row(chains.x, chains.y), weight, weight)


@program
def mean_moments(model: Model, theta: Array, rows: Source) -> Array:
    """The weighted mean of −∇E over the rows, [P]."""
    return total_and_gradient(Partial(minus_energy, model), theta, rows)[1] / rows.mass


def contrast_with_chains(
    model: Model,
    theta: Array,
    rows: Row | AllRows,
    chains: PersistentChains,
    key: Array,
    sweeps: Any,
    restart: Any,
    is_tuning: Any = True,
) -> tuple[Array, PersistentChains]:
    """`sml_loss` for a frozen model and checked arguments. The rows may have missing sites, which are summed out."""
    restart_key, sweep_key = jax.random.split(key)
    start = chains._replace(rungs=chains.rungs.astype(theta.dtype))
    if isinstance(rows, Row):
        start = _restarted(restart_key, start, rows, restart)
    end = advanced(model, lax.stop_gradient(theta), sweep_key, lax.stop_gradient(start), sweeps, is_tuning)
    drawn = Row(end.x, end.y) if isinstance(rows, Row) else AllRows(rows.drawn(end))
    loss = _mean_energy(model, theta, rows) - _mean_energy(model, theta, drawn)
    return loss, jax.tree.map(lambda new, old: new.astype(old.dtype), end, chains)  # as a `scan` needs them


def _mean_energy(model: Model, theta: Array, rows: Row | AllRows) -> Array:
    """The rows' mean energy. A sum in chunks has no reverse derivative, so its tangent at θ stands in for it."""
    if isinstance(rows, Row):
        return -map_rows(partial(minus_energy, model, theta), rows, is_minibatch=True).mean()
    moments = mean_moments(model, lax.stop_gradient(theta), rows.source) if rows.moments is None else rows.moments
    return -moments @ theta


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
    rungs = jnp.where(restarts[:, None, None], rows.x[chosen, None].astype(chains.x.dtype), chains.rungs)
    return chains._replace(rungs=rungs, y=rows.y)
