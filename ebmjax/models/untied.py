"""A model whose sites each have their own copy of the parameters, as a nodewise fit needs."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .model import Model
from .regression import Design, SiteRegression, is_regression


class Untied(SiteRegression):
    """The model with a copy of each parameter for every site that uses it: copy k is `source[k]` at `site[k]`.

    Each site's energies come from its own copies, so they serve single-site estimators alone. The whole energy is the
    model's at the mean of the copies, which is what a nodewise fit reports. Where a site has no copy of a parameter,
    it reads that of `theta`: a threshold, say, has no gradient, and still matters.
    """

    def __init__(self, model: Model, site: np.ndarray, source: np.ndarray, theta: np.ndarray) -> None:
        self.model, self.site, self.source, self.theta = model, site, source, theta
        self._regression = is_regression(model)
        self._traits = self._traits._replace(is_linear=model._traits.is_linear)
        super().__init__(model._layout.start[source], model.sizes, None, {}, model.conditional)
        uncopied = None if self._regression else theta.tobytes()
        self._key = (Untied, model._key, model._snapshots, site.tobytes(), source.tobytes(), uncopied)

    def _formula(self, params: Any, x: Array, y: Any = None) -> Array:
        source = self.source.astype(np.int32)
        shares = params / np.bincount(source)[source].astype(params.dtype)
        means = jax.ops.segment_sum(shares, source, self.model.size)
        return self.model._energy(self.model.unflatten(means), x, y)

    def _features(self, x: Any, y: Any) -> Any:
        assert is_regression(self.model)
        return self.model._features(x, y)

    @cached_property
    def _design(self) -> Design:
        assert is_regression(self.model)
        place, coefficient = self.model._design
        wanted = np.arange(len(place))[:, None, None] * self.model.size + place
        present = self.site * self.model.size + self.source
        found = np.searchsorted(present, wanted).clip(max=len(present) - 1)
        coefficient = coefficient * (present[found] == wanted)  # a copy that is left out counts as zero
        return Design(found * (coefficient != 0), coefficient)

    def _fast_site_energies(self, params: Any, x: Array, y: Any = None) -> Array:
        if self._regression:
            return super()._fast_site_energies(params, x, y)
        d = len(self.sizes)
        thetas = (
            jnp.tile(self.theta.astype(x.dtype), (d, 1))
            .at[self.site.astype(np.int32), self.source.astype(np.int32)]
            .set(params)
        )
        return jax.vmap(lambda theta, i: self.model._conditional(self.model.unflatten(theta), y)(x, i))(
            thetas, jnp.arange(d)
        )

    def _groups(self) -> np.ndarray:
        return self.site * self.model.size + self.model._groups()[self.source]

    def _names(self) -> Iterator[str]:
        sites = self.model.labels or [f"x{i}" for i in range(len(self.sizes))]
        for i, p in zip(self.site, self.source, strict=True):
            yield self.model.names[p] + ("" if self.model.names[p] == sites[i] else f" (from {sites[i]})")
