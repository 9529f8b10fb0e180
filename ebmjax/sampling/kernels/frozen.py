"""A kernel that holds a user's code, frozen with the current values of the variables that the code reads."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError
from ...models import Model
from ...models.tracing.checks import example_y
from ...models.tracing.snapshot import Snapshot, has_float64
from ...runtime.programs import program
from .base import Kernel, Target

_TRIAL_SWEEPS = 256  # from each corner, to see whether a kernel can leave it


@jax.tree_util.register_static
@dataclass(frozen=True)
class FrozenKernel(Kernel):
    """The snapshots of a kernel's `init` and `step`. Kernels with equal `digests` share compiled programs."""

    digests: tuple[str, str]
    frozen_init: Snapshot = field(compare=False)
    frozen_step: Snapshot = field(compare=False)
    original_name: str

    @property
    def name(self) -> str:
        return self.original_name

    def init(self, x: Array) -> Any:
        return self.frozen_init(x)

    def step(self, key: Array, x: Array, tuning: Any, target: Target) -> tuple[Array, Any]:
        # Every target takes one form, so the trace behind the digests has run all of the user's code that can run.
        sites = len(x)
        clamped = jnp.zeros(sites, bool) if target.clamped is None else jnp.asarray(target.clamped)
        beta = jnp.asarray(1 if target.beta is None else target.beta, x.dtype)
        base = jnp.zeros((sites, max(target.sizes)), x.dtype) if target.base is None else target.base
        seed = jax.random.bits(key, (2,), jnp.uint32)
        new, tuning = self.frozen_step(target.model, target.theta, target.y, clamped, beta, base, seed, x, tuning)
        # A pure function cannot raise, so a chain that has made an impossible move holds NaN from then on.
        return jnp.where(target.can_reach(x, new) & ~jnp.isnan(x).any(), new, jnp.nan), tuning


def frozen_kernel(kernel: Kernel, model: Model, y: Any) -> FrozenKernel:
    """The kernel as it is now, for a frozen model and one row of y."""
    dtype = np.float64 if has_float64() else np.float32
    x = np.zeros(len(model.sizes), dtype)
    frozen_init = Snapshot.of(partial(_init, kernel), (x,), "kernel")
    target = (model, np.zeros(model.size, dtype), example_y(y), np.zeros(len(x), bool), np.ones((), dtype))
    base = np.zeros((len(x), max(model.sizes)), dtype)
    tuning = jax.tree.map(lambda leaf: np.zeros(leaf.shape, dtype), jax.eval_shape(frozen_init, x))
    frozen_step = Snapshot.of(partial(_step, kernel), (*target, base, np.zeros(2, np.uint32), x, tuning), "kernel")
    return FrozenKernel((frozen_init.digest, frozen_step.digest), frozen_init, frozen_step, kernel.name)


def keeps_to_a_constraint(model: Model, kernel: Kernel, theta: np.ndarray, y: Any) -> bool:
    """Whether a user's kernel cannot leave either corner even at β = 0, as one that keeps a sum or the degrees cannot.

    At a corner, every site has its first state, or every site its last. y is one row of y.
    """
    return isinstance(kernel, FrozenKernel) and not _leaves_a_corner(model, kernel, theta, y)


@program
def _leaves_a_corner(model: Model, kernel: Kernel, theta: Array, y: Any) -> Array:
    last_states = jnp.asarray(model.sizes, theta.dtype) - 1
    corners = jnp.stack([0 * last_states, last_states]).repeat(_TRIAL_SWEEPS, axis=0)

    def has_left(key: Array, x: Array) -> Array:
        return (kernel.step(key, x, kernel.init(x), Target(model, theta, y, beta=0))[0] != x).any()

    return jax.vmap(has_left)(jax.random.split(jax.random.key(0), len(corners)), corners).any()


def _init(kernel: Kernel, x: Array) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, x.dtype), kernel.init(x))


def _step(kernel: Kernel, *arguments: Any) -> tuple[Array, Any]:
    """The kernel's step on plain arrays, with its results checked and given the types of its arguments."""
    *target, seed, x, tuning = arguments
    result = kernel.step(jax.random.wrap_key_data(seed, impl="threefry2x32"), x, tuning, Target(*target))
    shapes, expected = jax.tree.map(jnp.shape, (result, (x, tuning)))
    if shapes != expected:
        raise InputError(
            f"{kernel.name}.step must return the new states and the new tuning, in the shapes in which it "
            f"got them: {expected}, and not {shapes}."
        )
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), result, (x, tuning))
