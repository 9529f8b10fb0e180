"""An energy with some of its sites summed out."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .energy import Energy


@dataclass(frozen=True, eq=False, kw_only=True)
class Marginal(Energy):
    """The energy of one row's observed sites: −log Σ exp(−E) over the sites `absent` [K], which is padded with −1.

    It serves estimators alone. The samplers' shortcuts that it inherits do not sum those sites out.
    """

    absent: Array

    @property
    def missing(self) -> Array:
        """The absent sites as a mask, [D]."""
        return jnp.any(self.absent[:, None] == np.arange(len(self.sizes), dtype=np.int32), axis=0)

    def completed(self, x: Array) -> tuple[Array, Array]:
        """Each way to fill in the row, and its energy, which is infinite for padding."""
        absent = self.absent
        states = np.indices([max(self.sizes)] * len(absent), np.int16).reshape(len(absent), -1).T
        is_real = jnp.all(states < jnp.where(absent < 0, 1, jnp.asarray(self.sizes)[absent]), axis=1)
        filled = states.astype(x.dtype) @ jax.nn.one_hot(absent, len(x), dtype=x.dtype) * is_real[:, None]
        rows = jnp.where(self.missing, filled, x)
        return rows, jnp.where(is_real, jax.vmap(super().__call__)(rows), jnp.inf)

    def __call__(self, x: Array) -> Array:
        return -jax.nn.logsumexp(-self.completed(x)[1])

    @property
    def has_site_energies(self) -> bool:
        """Derived ones do not serve: a completion may be impossible, and changes from it then have no digits."""
        return self.model.site_energies is not None

    def site_energies(self, x: Array) -> Array:
        rows, energies = self.completed(x)
        states = np.arange(max(self.sizes))
        local = jax.vmap(super().site_energies)(rows)
        local = jnp.where((states < np.array(self.sizes)[:, None]) & ~self.missing[:, None], local, 0)
        changes = local - jnp.sum(local * (x[:, None] == states), axis=2, keepdims=True)
        return -jax.nn.logsumexp(-energies[:, None, None] - changes, axis=0)

    def block_changes(self, x: Array, sites: np.ndarray, states: Array) -> None:
        """Summing out joins the terms, so whole energies must serve."""
