"""A model whose sites each have their own copy of the parameters, as a nodewise fit needs."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .definition import Definition
from .model import Model
from .regression import Design, SiteRegressions
from .shortcuts.routes import Batch, Route, one_site_energies


class Untied(Model):
    """`model` with a copy of each parameter for every site that uses it. Copy k is parameter `source[k]` at `site[k]`.

    Each site's energies come from its own copies, so this model serves single-site estimators alone. Its whole energy
    is the original's at the mean of the copies, which is what a nodewise fit reports. A site that has no copy of a
    parameter reads its value from `theta`, because a parameter with no gradient, such as a threshold, may still matter.
    """

    def __init__(self, model: Model, site: np.ndarray, source: np.ndarray, theta: np.ndarray) -> None:
        self.model = model
        self.site = site
        self.source = source
        self.theta = theta
        self.definition = _UntiedDefinition(model.definition, site, source, theta)


class _UntiedDefinition(SiteRegressions):
    def __init__(self, tied: Definition, site: np.ndarray, source: np.ndarray, theta: np.ndarray) -> None:
        super().__init__(tied.layout.start[source], tied.sizes, conditional=tied.conditional)
        self._tied = tied
        self._site = site
        self._source = source
        self._theta = theta
        self.offers_regressions = tied.regressions is not None
        self.known_to_be_linear = tied.known_to_be_linear
        uncopied_values = None if self.offers_regressions else theta.tobytes()
        self.key = (Untied, tied.key, tied.snapshots, site.tobytes(), source.tobytes(), uncopied_values)

    def energy(self, params: Any, x: Array, y: Any = None) -> Array:
        source = self._source.astype(np.int32)
        shares = params / np.bincount(source)[source].astype(params.dtype)
        means = jax.ops.segment_sum(shares, source, self._tied.size)
        return self._tied.energy(self._tied.layout.unflatten(means), x, y)

    def features(self, x: Any, y: Any) -> Any:
        assert self._tied.regressions is not None
        return self._tied.regressions.features(x, y)

    @cached_property
    def design(self) -> Design:
        assert self._tied.regressions is not None
        place, coefficient = self._tied.regressions.design
        # A pair of a site and a parameter is numbered site·P + parameter. The copies are in that order.
        wanted = np.arange(len(place))[:, None, None] * self._tied.size + place
        present = self._site * self._tied.size + self._source
        copy = np.searchsorted(present, wanted).clip(max=len(present) - 1)
        coefficient = coefficient * (present[copy] == wanted)  # a copy that is left out counts as zero
        return Design(copy * (coefficient != 0), coefficient)

    def site_energies(self, params: Any, x: Array, y: Any = None) -> Array:
        if self.offers_regressions:
            return super().site_energies(params, x, y)

        def of_site(theta: Array, site: Array) -> Array:
            tied_params = self._tied.layout.unflatten(theta)
            return one_site_energies(self._tied, tied_params, y, batch=Batch(rows=1), may_derive=False)(x, site)

        thetas = jnp.tile(self._theta.astype(x.dtype), (len(self.sizes), 1))
        thetas = thetas.at[self._site.astype(np.int32), self._source.astype(np.int32)].set(params)
        return jax.vmap(of_site)(thetas, jnp.arange(len(self.sizes)))

    def routes(self, y: Any, block_size: int, may_derive: bool) -> list[Route]:
        """Whole energies cannot serve a single site, since they are those at the mean of the copies."""
        return super().routes(y, block_size, may_derive)[-1:]

    def lasso_groups(self) -> np.ndarray:
        return self._site * self._tied.size + self._tied.lasso_groups()[self._source]

    def parameter_names(self) -> Iterator[str]:
        labels = self._tied.labels or [f"x{i}" for i in range(len(self.sizes))]
        for site, place in zip(self._site, self._source, strict=True):
            name = self._tied.names[place]
            yield name if name == labels[site] else f"{name} (from {labels[site]})"
