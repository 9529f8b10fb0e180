"""Persistent chains, which follow a model while its parameters are learned. They share one tuning of their kernel."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..models import Model
from .chains import Chains, advance
from .kernels import GIBBS, Kernel


class PersistentChains(NamedTuple):
    """The chains that `sml_loss` carries from one call to the next. They are a pytree, so they can pass through `jit`.

    Attributes:
        rungs: the states of the B chains at each of R temperatures, as floats [B, R, D]. Plain chains have one rung.
        y: the row of y on which each chain is conditioned, or None.
        kernel: what moves the chains. It has no leaves.
        tuning: the kernel's tuning for each rung, which all the chains share.
        betas: the rungs' inverse temperatures, [R], or None for plain chains.
        parity: that of the sweeps so far, since tempering alternates its swaps. It is None for plain chains.
        sweeps: how many sweeps make a step, if a fit adapts that number to these chains.
    """

    rungs: Any
    y: Any
    kernel: Kernel
    tuning: Any
    betas: Any = None
    parity: Any = None
    sweeps: Any = None

    @classmethod
    def at(cls, x: Any, y: Any, kernel: Kernel, betas: Any = None) -> Self:
        """Chains at the states x [B, D], which are floats, under a kernel from `choose_kernel`."""
        chains = Chains.at(x, y, None, 1 if betas is None else len(betas), kernel)
        tuning = jax.tree.map(lambda leaf: leaf.mean(axis=0), chains.tuning)
        return cls(chains.x, y, kernel, tuning, betas, None if betas is None else np.int32(0))

    @property
    def x(self) -> Any:
        """The states that follow the model, [B, D]."""
        return self.rungs[..., -1, :]


def advanced(
    model: Model, theta: Array, key: Array, chains: PersistentChains, sweeps: Any, is_tuning: Any = True
) -> PersistentChains:
    """The chains after so many sweeps. Unless their kernel `is_tuning`, they leave the model exactly invariant.

    Their tuning is averaged after each sweep, so that no chain's own states set it.
    """

    def swept(key: Array, chains: PersistentChains, count: Any) -> PersistentChains:
        start = Chains.at(chains.x, chains.y, None, chains.rungs.shape[1], chains.kernel)
        tuning = jax.tree.map(lambda shared, each: jnp.full_like(each, shared), chains.tuning, start.tuning)
        start = start._replace(x=chains.rungs, betas=chains.betas, tuning=tuning)
        done = 0 if chains.parity is None else chains.parity
        end = advance(model, theta, key, start, count, done, is_tuning * count)
        pooled = jax.tree.map(lambda each, shared: each.mean(axis=0).astype(shared.dtype), end.tuning, chains.tuning)
        parity = None if chains.parity is None else ((done + count) % 2).astype(jnp.int32)
        return chains._replace(rungs=end.x, tuning=pooled, parity=parity)

    if chains.kernel == GIBBS:  # It has no tuning, and its tables are better made once.
        return swept(key, chains, sweeps)
    return lax.fori_loop(0, sweeps, lambda number, chains: swept(jax.random.fold_in(key, number), chains, 1), chains)
