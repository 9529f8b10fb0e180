"""A model with some of its sites summed out."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .model import Model


class Marginal(Model):
    """The model of one row's observed sites: −log Σ exp(−E) over the sites `absent` [K], which is padded with −1.

    It holds traced arrays, so it lives within one evaluation of that row.
    """

    def __init__(self, model: Model, absent: Array, dtype: Any) -> None:
        self.model = model
        self.sizes = model.sizes
        states = np.indices([max(self.sizes)] * len(absent), np.int16).reshape(len(absent), -1).T
        place = jax.nn.one_hot(absent, len(self.sizes), dtype=dtype)
        self.missing = place.any(axis=0)
        self._real = jnp.all(states < jnp.where(absent < 0, 1, jnp.asarray(self.sizes)[absent]), axis=1)
        self._completions = states.astype(dtype) @ place * self._real[:, None]

    def completed(self, params: Any, x: Array, y: Any) -> tuple[Array, Array]:
        """Each way to fill in the row, and its energy, which is infinite for padding."""
        rows = jnp.where(self.missing, self._completions, x)
        return rows, jnp.where(self._real, jax.vmap(lambda row: self.model._energy(params, row, y))(rows), jnp.inf)

    def _energy(self, params: Any, x: Array, y: Any) -> Array:
        return -jax.nn.logsumexp(-self.completed(params, x, y)[1])

    def _has_site_energies(self, y: Any) -> bool:
        """Derived ones do not serve: a completion may be impossible, and changes from it then have no digits."""
        return self.model.site_energies is not None

    def _block_changes(self, *arguments: Any) -> None:
        """Summing out joins the terms, so whole energies must serve."""

    def _site_energies(self, params: Any, x: Array, y: Any) -> Array:
        rows, energies = self.completed(params, x, y)
        states = np.arange(max(self.sizes))
        local = jax.vmap(lambda row: self.model._site_energies(params, row, y))(rows)
        local = jnp.where((states < np.array(self.sizes)[:, None]) & ~self.missing[:, None], local, 0)
        changes = local - jnp.sum(local * (x[:, None] == states), axis=2, keepdims=True)
        return -jax.nn.logsumexp(-energies[:, None, None] - changes, axis=0)
