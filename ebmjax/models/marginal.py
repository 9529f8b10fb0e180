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

    Only estimators may use it. The methods for samplers that it inherits do not sum the absent sites out.
    """

    absent: Array

    @property
    def missing(self) -> Array:
        """The absent sites as a mask, [D]."""
        return jnp.any(self.absent[:, None] == np.arange(len(self.sizes), dtype=np.int32), axis=0)

    def completed(self, x: Array) -> tuple[Array, Array]:
        """Each way to fill in the row's absent sites, [qᴷ, D], and its energy, which is infinite for padding."""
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
        """Derived site energies are not used, since they lose all their digits at an impossible completion."""
        return self.model.site_energies is not None

    def site_energies(self, x: Array) -> Array:
        rows, energies = self.completed(x)
        states = np.arange(max(self.sizes))
        of_completions = jax.vmap(super().site_energies)(rows)
        of_completions = jnp.where((states < np.array(self.sizes)[:, None]) & ~self.missing[:, None], of_completions, 0)
        changes = of_completions - jnp.sum(of_completions * (x[:, None] == states), axis=2, keepdims=True)
        return -jax.nn.logsumexp(-energies[:, None, None] - changes, axis=0)

    def block_changes(self, x: Array, sites: np.ndarray, states: Array) -> None:
        """There is no shortcut, since summing sites out couples the energy's terms."""
