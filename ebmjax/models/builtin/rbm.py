"""The restricted Boltzmann machine."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError
from ...pandas_labels import site_states
from ..definition import Definition
from ..model import Model
from ..shortcuts.blocks import BlockEnergies
from ..shortcuts.routes import GIVEN_SITES, Route
from ..special import log_sigmoid
from .base import BuiltIn, DefaultShape, count_sites, zeros


class RBMParams(NamedTuple):
    """The visible `fields` [D] (empty if switched off), the hidden `offsets` [K] and the `weights` [D, K]."""

    fields: Any
    offsets: Any
    weights: Any


class RBMDefinition(Definition):
    is_identifiable = False
    known_to_be_linear = False

    def __init__(self, d: int, labels: Sequence[str] | None, hidden: int, has_fields: bool) -> None:
        self.hidden = hidden
        self._has_fields = has_fields
        weights = zeros(d * hidden).reshape(d, hidden) + np.random.default_rng(0).normal(0, 0.1, (d, hidden))
        super().__init__(RBMParams(zeros(d if has_fields else 0), zeros(hidden), weights), [2] * d, labels)

    def _fields(self, params: RBMParams) -> Any:
        return params.fields if self._has_fields else jnp.zeros_like(params.weights[:, 0])

    def energy(self, params: RBMParams, x: Array, y: Any = None) -> Array:
        return log_sigmoid(-jnp.asarray(x @ params.weights + params.offsets)).sum() - x @ self._fields(params)

    def site_energies(self, params: RBMParams, x: Array, y: Any = None) -> Array:
        """A flip adds or removes one row of the weights, so it costs K operations."""
        logits = jnp.asarray(x @ params.weights + params.offsets)
        sign = 1 - 2 * x
        change = log_sigmoid(-logits - sign[:, None] * params.weights).sum(axis=1) - log_sigmoid(-logits).sum()
        return jnp.stack([jnp.zeros_like(change), sign * change - self._fields(params)], axis=1)

    def routes(self, y: Any, block_size: int, may_derive: bool) -> list[Route]:
        given_sites = Route(GIVEN_SITES, lambda params, y: partial(self._block_energies, params))
        return [*super().routes(y, block_size, may_derive), given_sites]

    def _block_energies(self, params: RBMParams, x: Array, sites: Any, states: Array) -> BlockEnergies:
        """The hidden units' inputs move by the rows of the weights that belong to the changed sites."""
        moves = jnp.where(sites[:, None] >= 0, states.astype(x.dtype) - x[sites][:, None], 0)  # [C, M, K]
        logits = jnp.asarray(x @ params.weights + params.offsets)
        rows = [jnp.asarray(params.weights)[column] for column in sites.T]
        moved = sum((moves[..., k, None] * row[:, None] for k, row in enumerate(rows)), logits)
        gains = jnp.sum(moves * jnp.asarray(self._fields(params))[sites][:, None], axis=2)
        return BlockEnergies(log_sigmoid(-logits).sum(), log_sigmoid(-moved).sum(axis=-1) - gains)

    def block_sweep(self, params: RBMParams) -> Callable[[Array, Array], Array]:
        """Draw all the hidden units given the sites, and then all the sites given the hidden units."""

        def sweep(key: Array, x: Array) -> Array:
            noise = jax.random.uniform(key, (self.hidden + len(x),), jnp.float32)
            hidden = (noise[: self.hidden] < jax.nn.sigmoid(x @ params.weights + params.offsets)).astype(x.dtype)
            probabilities = jax.nn.sigmoid(params.weights @ hidden + self._fields(params))
            return (noise[self.hidden :] < probabilities).astype(x.dtype)

        return sweep

    def smaller_equivalent(self, params: RBMParams) -> tuple[Model, Any] | None:
        """The RBM with its two layers exchanged, if the hidden layer is the smaller."""
        if self.hidden >= len(self.sizes):
            return None
        return RBM(self.hidden, len(self.sizes)), RBMParams(params.offsets, self._fields(params), params.weights.T)

    def start(self, x: np.ndarray, weight: np.ndarray, seed: int) -> np.ndarray:
        """Random weights, with offsets that centre the hidden units and fields that match the sites' means."""
        mean = (weight @ x + 0.5 * weight.min()) / (weight.sum() + weight.min())
        weights = np.random.default_rng(seed).normal(0, 1 / np.sqrt(len(mean)), (len(mean), self.hidden))
        fields = np.log(mean / (1 - mean)) - weights.sum(axis=1) / 2
        return self.layout.flatten(RBMParams(fields if self._has_fields else np.zeros(0), -mean @ weights, weights))

    def spared_by_penalty(self) -> np.ndarray:
        """The fields and the offsets, which are the hidden units' fields."""
        return np.arange(self.size) < self.layout.groups()["weights"].start

    def parameter_names(self) -> Iterator[str]:
        sites = self.site_names
        prefix = "h"
        while any(f"{prefix}{k}" in sites for k in range(self.hidden)):
            prefix += "_"
        hidden_units = [f"{prefix}{k}" for k in range(self.hidden)]
        if self._has_fields:
            yield from sites
        yield from hidden_units
        yield from (f"{site}:{hidden_unit}" for site in sites for hidden_unit in hidden_units)

    def notes(self) -> list[str]:
        return [
            "An RBM is not identifiable: hidden units can be reordered or negated, and another seed or optimizer may "
            "reach another optimum. Any standard errors describe this optimum alone."
        ]


class RBM(BuiltIn):
    """E(x) = −fields·x − Σ_k log(1 + exp(x·weights_k + offsets_k)), in which the hidden units are summed out.

    It is not identifiable: hidden units can be reordered or negated. The starting weights are random, to break that
    symmetry, and `fit` draws them anew from its `seed`.

    Its `params` are `fields` [D], `offsets` [K] and `weights` [D, K].

    Args:
        d: the number of visible sites, or their names.
        hidden: the number of hidden units, K.
        fields: whether the visible sites have fields. In Eq. 2.5 of Marlin and de Freitas they have none.

    >>> RBM(["a", "b"], 1).names
    ('a', 'b', 'h0', 'a:h0', 'b:h0')
    """

    kind = "rbm"

    def __init__(self, d: int | Sequence[str], hidden: int, *, fields: bool = True) -> None:
        d, labels = count_sites(d)
        if not isinstance(hidden, int | np.integer) or hidden < 1:
            raise InputError(f"hidden must be a number of units, at least 1; got {hidden!r}.")
        self.hidden = int(hidden)
        settings = {"d": d, "hidden": self.hidden, "fields": bool(fields)}
        super().__init__(RBMDefinition(d, labels, self.hidden, bool(fields)), settings)

    @classmethod
    def default_shape(cls, sites: int | None) -> DefaultShape:
        return super().default_shape(sites)._replace(options={"hidden": 2})

    def hidden_probabilities(self, params: RBMParams, x: Any) -> Array:
        """P(h_k = 1 | x), the hidden activations, [N, K] for states x [N, D]."""
        return jax.nn.sigmoid(jnp.asarray(site_states(self, x, "x")) @ params.weights + params.offsets)
