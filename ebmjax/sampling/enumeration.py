"""The exact log partition function: by variable elimination where that is faster, and otherwise by enumeration."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..errors import InputError
from ..keywords import Keyword
from ..limits import limits
from ..models import Model
from ..models.energy import Energy
from ..models.factors import Elimination
from ..models.marginal import narrow_elimination

MAX_ENUMERATED = 2**24
_USUAL_CONTEXTS = 64  # A conditional model is taken to need a log Z for this many values of y.
_BLOCK_STATES = 2**10  # the most states whose energies are held at once


def all_states(sizes: Sequence[int]) -> np.ndarray:
    """Every state, [Π sizes, D], with the last site changing fastest."""
    return np.indices(sizes, np.int16).reshape(len(sizes), math.prod(sizes)).T


def count_text(sizes: Sequence[int]) -> str:
    """The number of states as text for a message. A very large number is given as a power of 2."""
    bits = sum(math.log2(q) for q in sizes)
    return f"{math.prod(sizes):,}" if bits < 40 else f"about 2^{bits:.0f}"


def state_blocks(sizes: Sequence[int], dtype: Any) -> tuple[int, Any]:
    """Split the states into blocks. Return their count, and the function from a block's number to its states.

    The last few sites run through a stored table, so only the leading ones take integer division.
    """
    split = len(sizes) - 1
    while split and math.prod(sizes[split - 1 :]) <= _BLOCK_STATES:
        split -= 1
    table = np.pad(all_states(sizes[split:]), [(0, 0), (split, 0)]).astype(dtype)
    radices = np.array([*sizes[:split], *[1] * (len(sizes) - split)], np.int32)
    strides = (np.cumprod(radices[::-1])[::-1] // radices).astype(np.int32)
    return int(radices.prod()), lambda block: table + (block // strides % radices).astype(dtype)


def _sum_blocks(model: Model, theta: Array, y: Any, with_gradient: bool) -> tuple[Array, Any]:
    """log Z and, if asked, its gradient in θ and y. That is the mean of the blocks' gradients, by probability."""
    count, states = state_blocks(model.sizes, theta.dtype)

    def log_sum(block: Array, theta: Array, y: Any) -> Array:
        energies = jax.vmap(Energy.at(model, theta, y))(states(block))
        # A block of impossible states adds nothing, and must not add a NaN gradient.
        return jax.nn.logsumexp(-jnp.minimum(energies, jnp.finfo(theta.dtype).max / 4))

    @jax.checkpoint
    def part(block: Array) -> tuple[Array, Any]:
        if not with_gradient:
            return log_sum(block, theta, y), ()
        return jax.value_and_grad(log_sum, (1, 2) if _is_real(y) else (1,))(block, theta, y)

    def add(carry: tuple[Array, Array, Any], block: Array) -> tuple[tuple[Array, Array, Any], None]:
        # `mass` and `weighted` are sums relative to exp(top), where `top` is the largest block's log-sum so far.
        top, mass, weighted = carry
        value, gradient = part(block)
        new_top = lax.stop_gradient(jnp.maximum(top, value))
        rescaling = jnp.exp(top - new_top)
        block_mass = jnp.exp(value - new_top)
        weighted = jax.tree.map(lambda total, term: rescaling * total + block_mass * term, weighted, gradient)
        return (new_top, rescaling * mass + block_mass, weighted), None

    if count == 1:
        return part(jnp.int32(0))
    zero, zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, jnp.int32(0)))
    (top, mass, weighted), _ = lax.scan(add, (zero - jnp.inf, zero, zeros), jnp.arange(count, dtype=jnp.int32))
    return top + jnp.log(mass), jax.tree.map(lambda a: a / mass, weighted)


def _is_real(y: Any) -> bool:
    return y is not None and jnp.issubdtype(y.dtype, jnp.floating)


def elimination_for_log_partition(model: Model, y: Any) -> Elimination | None:
    """The elimination by which a frozen model's log Z is summed, or None. `y` is one row of y.

    A model with few states is enumerated, since finding its graph would take longer than it saves.
    """
    states = math.prod(model.sizes[:64])  # Any more sites give too many states anyway.
    if states * (_USUAL_CONTEXTS if model.conditional else 1) <= limits().enumerated_states:
        return None
    return narrow_elimination(model, y)


def check_exact_log_partition(model: Model, y: Any) -> None:
    """Raise `InputError` unless the frozen model's log Z can be summed exactly."""
    if math.prod(model.sizes[:64]) > MAX_ENUMERATED and elimination_for_log_partition(model, y) is None:
        raise InputError(
            f"Maximum likelihood (ml) sums over all states. This model has {count_text(model.sizes)}, and the limit is "
            f"{MAX_ENUMERATED:,} (2^24), unless its energy is a sum of small terms on a narrow graph, such as a chain, "
            f"a tree or a small lattice. Use pl, rm, mpf or gsm, which work at any size, or "
            f"{Keyword('estimator', 'sml')}, which samples."
        )


def exact_log_partition(model: Model, theta: Array, y: Any) -> Array:
    """log Σ_x exp(−E(x, y)) for a flat θ and one row of y."""
    check_exact_log_partition(model, y)
    elimination = elimination_for_log_partition(model, y)
    if elimination is None:
        return shared_log_partition(model, theta, y)
    return elimination.log_sum(model.unflatten(theta), y)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def shared_log_partition(model: Model, theta: Array, y: Any) -> Array:
    """`exact_log_partition`, for a log Z that many rows share.

    Its gradient is summed along with it and then reused, so a row's score costs P operations, not another pass.
    """
    return _log_partition(model, theta, y, False)[0]


@shared_log_partition.defjvp
def _shared_log_partition_jvp(model: Model, primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, gradients = _log_partition(model, *primals, True)  # type: ignore[call-arg]
    return value, sum(jnp.vdot(g, t) for g, t in zip(gradients, tangents, strict=False))  # type: ignore[return-value]


def _log_partition(model: Model, theta: Array, y: Any, with_gradient: bool) -> tuple[Array, Any]:
    """log Z and, if asked, its gradient in θ and y."""
    check_exact_log_partition(model, y)
    if elimination_for_log_partition(model, y) is None:
        return _sum_blocks(model, theta, y, with_gradient)
    if not with_gradient:
        return exact_log_partition(model, theta, y), ()
    return jax.value_and_grad(exact_log_partition, (1, 2) if _is_real(y) else (1,))(model, theta, y)


def log_partition_hessian(model: Model, theta: Array, log_z: Array, gradient: Array) -> Array:
    """∇² log Z = Cov(∇E) − E[∇²E] by enumeration, for a model without y, given log Z and its gradient.

    For an energy that is linear in θ, this is one matrix product where `jax.hessian` takes P passes over the states.
    """
    count, states = state_blocks(model.sizes, theta.dtype)

    def energy(theta: Array, x: Array) -> Array:
        return Energy.at(model, theta)(x)

    def add(block: Array, total: Array) -> Array:
        x = states(block)
        energies, energy_gradients = jax.vmap(jax.value_and_grad(energy), (None, 0))(theta, x)
        p = jnp.exp(-energies - log_z)
        centred = energy_gradients + gradient  # since ∇ log Z = −E[∇E]
        mean_gradient = jax.grad(lambda theta: p @ jax.vmap(energy, (None, 0))(theta, x))
        basis = jnp.eye(theta.size, dtype=theta.dtype)
        curvature = jax.vmap(lambda v: jax.jvp(mean_gradient, (theta,), (v,))[1])(basis)
        return total + centred.T @ (p[:, None] * centred) - curvature

    return lax.fori_loop(0, count, add, jnp.zeros((theta.size, theta.size), theta.dtype))
