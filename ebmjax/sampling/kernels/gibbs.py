"""The Gibbs kernel, which draws each site given the others. `sampling/sweeps.py` has its methods."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ...models import Model
from ...models.copies import frozen_model
from ...models.offsets import finite
from ...pandas_labels import with_labels_aligned
from ...runtime.packed_y import with_y_packed
from ..sweeps import sweeper
from .base import Kernel, Sweep, Target


@jax.tree_util.register_static
@dataclass(frozen=True)
class Gibbs(Kernel):
    """The kernel that `gibbs` returns."""

    def step(self, key: Array, x: Array, tuning: Any, target: Target) -> tuple[Array, Any]:
        return self.prepare(target)(key, x, tuning, target.beta)

    def prepare(self, target: Target) -> Sweep:
        sweep = sweeper(target.model, target.theta, target.y, target.clamped, target.base)
        return lambda key, x, tuning, beta: (sweep(key, x, beta), tuning)


GIBBS = Gibbs()


def gibbs() -> Kernel:
    """The Gibbs kernel. A sweep draws every free site once, given the others, and there is nothing to tune."""
    return GIBBS


@with_y_packed
@with_labels_aligned
def gibbs_step(model: Model, params: Any, key: Array, x: Any, y: Any = None, *, clamped: Any = None) -> Array:
    """One sweep over the sites of one row x [D], each drawn given the others. It is pure: `vmap` it over chains.

    Sites where the boolean `clamped` [D] is True keep their states. The result has the dtype of x.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> ebm.gibbs_step(model, model.unflatten([30.0, -30.0, 0.0]), jax.random.key(0), jnp.array([0, 1])).tolist()
    [1, 0]
    """
    theta = finite(jnp.asarray(model.flatten(params)))
    x = jnp.asarray(x)
    y = None if y is None else jnp.asarray(y)
    sweep = sweeper(frozen_model(model, y), theta, y, clamped)
    return sweep(key, x.astype(theta.dtype), None).astype(x.dtype)
