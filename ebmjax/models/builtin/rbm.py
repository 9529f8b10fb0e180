"""The restricted Boltzmann machine."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError
from ...pandas_labels import site_states
from ..model import Model
from ..naming import site_names
from ..special import log_sigmoid
from .base import BuiltIn, count_sites, zeros


class RBMParams(NamedTuple):
    """The visible `fields` [D] (empty if switched off), the hidden `offsets` [K] and the `weights` [D, K]."""

    fields: Any
    offsets: Any
    weights: Any


class RBM(BuiltIn):
    """E(x) = −fields·x − Σ_k log(1 + exp(x·weights_k + offsets_k)) (Eq. 2.5), the hidden units summed out.

    It is not identifiable: hidden units can be reordered or negated. The starting weights are random, to break that
    symmetry, and `fit` draws them anew from its `seed`.

    Its `params` are `fields` [D], `offsets` [K] and `weights` [D, K].

    Args:
        d: the number of visible sites, or their names.
        hidden: the number of hidden units, K.
        fields: whether the visible sites have fields. The paper's have none.

    >>> RBM(["a", "b"], 1).names
    ('a', 'b', 'h0', 'a:h0', 'b:h0')
    """

    kind = "rbm"
    _traits = BuiltIn._traits._replace(is_identifiable=False, is_linear=False)

    def __init__(self, d: int | Sequence[str], hidden: int, *, fields: bool = True) -> None:
        d, labels = count_sites(d)
        if not isinstance(hidden, int | np.integer) or hidden < 1:
            raise InputError(f"hidden must be a number of units, at least 1; got {hidden!r}.")
        self.hidden, self._has_fields = int(hidden), bool(fields)
        weights = zeros(d * hidden).reshape(d, hidden) + np.random.default_rng(0).normal(0, 0.1, (d, hidden))
        params = RBMParams(zeros(d * self._has_fields), zeros(hidden), weights)
        super().__init__(params, [2] * d, labels, {"d": d, "hidden": self.hidden, "fields": self._has_fields})

    def hidden_probabilities(self, params: RBMParams, x: Any) -> Array:
        """P(h_k = 1 | x), the hidden activations, [N, K] for states x [N, D]."""
        return jax.nn.sigmoid(jnp.asarray(site_states(self, x, "x")) @ params.weights + params.offsets)

    def _fields(self, params: RBMParams) -> Any:
        return params.fields if self._has_fields else jnp.zeros_like(params.weights[:, 0])

    def _formula(self, params: RBMParams, x: Array, y: Any = None) -> Array:
        return log_sigmoid(-jnp.asarray(x @ params.weights + params.offsets)).sum() - x @ self._fields(params)

    def _fast_site_energies(self, params: RBMParams, x: Array, y: Any = None) -> Array:
        """A flip adds or removes one row of weights, so it costs K operations."""
        drive, sign = jnp.asarray(x @ params.weights + params.offsets), 1 - 2 * x
        change = log_sigmoid(-drive - sign[:, None] * params.weights).sum(axis=1) - log_sigmoid(-drive).sum()
        return jnp.stack([jnp.zeros_like(change), sign * change - self._fields(params)], axis=1)

    def _block_sweep(self, params: RBMParams, key: Array, x: Array) -> Array:
        noise = jax.random.uniform(key, (self.hidden + len(x),), jnp.float32)
        hidden = (noise[: self.hidden] < self.hidden_probabilities(params, x)).astype(x.dtype)
        return (noise[self.hidden :] < jax.nn.sigmoid(params.weights @ hidden + self._fields(params))).astype(x.dtype)

    def _smaller(self, params: RBMParams) -> tuple[Model, Any]:
        if self.hidden >= len(self.sizes):
            return self, params
        return RBM(self.hidden, len(self.sizes)), RBMParams(params.offsets, self._fields(params), params.weights.T)

    def _start(self, x: np.ndarray, weight: np.ndarray, seed: int) -> np.ndarray:
        mean = (weight @ x + 0.5 * weight.min()) / (weight.sum() + weight.min())
        weights = np.random.default_rng(seed).normal(0, 1 / np.sqrt(len(mean)), (len(mean), self.hidden))
        fields = np.log(mean / (1 - mean)) - weights.sum(axis=1) / 2
        return self.flatten(RBMParams(fields[: len(mean) * self._has_fields], -mean @ weights, weights))

    def _unpenalised(self) -> np.ndarray:
        """The offsets are the hidden units' fields."""
        return np.arange(self.size) < self.size - len(self.sizes) * self.hidden

    def _names(self) -> Iterator[str]:
        sites, prefix = site_names(self), "h"
        while any(f"{prefix}{k}" in sites for k in range(self.hidden)):
            prefix += "_"
        units = [f"{prefix}{k}" for k in range(self.hidden)]
        yield from [*sites[: len(sites) * self._has_fields], *units]
        yield from (f"{site}:{unit}" for site in sites for unit in units)

    def _notes(self) -> list[str]:
        return [
            "An RBM is not identifiable: hidden units can be reordered or negated, and another seed may reach another "
            "optimum. Any standard errors describe this optimum alone."
        ]
