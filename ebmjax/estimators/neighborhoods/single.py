"""Neighborhoods that change one site."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...models.energy import Energy
from ...models.shortcuts.blocks import at_sites
from ...models.shortcuts.routes import ALL_SITES
from ..log_ratio import Ratio
from .base import Neighborhood, pick


@dataclass(frozen=True)
class SiteChanges(Neighborhood):
    """Components whose members each differ from x at one site, by a shift of its state modulo q."""

    def shifts(self, sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The site of each component [C], and its shifts [C, M]. A shift of q or more is padding."""
        raise NotImplementedError

    def count(self, sizes: tuple[int, ...]) -> int:
        return len(self.shifts(sizes)[0])

    def pairs_only(self, sizes: tuple[int, ...]) -> bool:
        return self.shifts(sizes)[1].shape[1] == 1

    def _changes(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Any, Array, Any]:
        """The chosen components' sites [C], their members' new states [C, M], and which members exist."""
        site, shift = self.shifts(sizes)
        q = np.array(sizes)[site, None]
        exists = shift < q
        site, shift, q = (pick(table, components) for table in (site, shift, q))
        states = at_sites(x, site)[:, None].astype(int) + shift
        exists = np.ones(shift.shape, bool) if exists.all() else shift < q
        return site, states % q, exists

    def members(self, sizes: tuple[int, ...], x: Array, components: Any) -> tuple[Array, Any]:
        site, states, mask = self._changes(sizes, x, components)
        return jnp.where(jnp.arange(len(sizes)) == site[:, None, None], states[..., None].astype(x.dtype), x), mask

    def ratio(self, energy: Energy, x: Array, components: Any = slice(None)) -> Ratio:
        """R by the model's fastest route for the chosen components."""
        site, states, exists = self._changes(energy.sizes, x, components)
        blocks = (x, site[:, None], states[..., None])
        route = energy.route(*blocks)
        if route.name == ALL_SITES:
            return self.from_site_energies(energy.sizes, energy.site_energies(x), x, components)
        return Ratio.from_energy_differences(energy.changes(route, *blocks), exists)

    def from_site_energies(self, sizes: tuple[int, ...], energies: Array, x: Array, components: Any) -> Ratio:
        """R for the chosen components, from the energies [D, max q] of all single-site changes."""
        if max(sizes) == 2:
            # The log-odds of each site's observed state given the others: that of state 1, negated where x is 0.
            log_odds = (2 * x - 1) * (energies[:, 0] - energies[:, 1])
            return Ratio.from_log_odds(log_odds[components])
        site, states, mask = self._changes(sizes, x, components)
        observed = energies[site, x[site].astype(int)]
        return Ratio.from_energy_differences(energies[site[:, None], states] - observed[:, None], mask)


@dataclass(frozen=True)
class Flips(SiteChanges):
    """One component for each other state of each site."""

    def shifts(self, sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        site, shift = np.nonzero(np.arange(1, max(sizes)) < np.array(sizes)[:, None])
        return site, shift[:, None] + 1


@dataclass(frozen=True)
class Sites(SiteChanges):
    """One component for each site, which holds all of that site's states."""

    def shifts(self, sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(sizes)), np.tile(np.arange(1, max(sizes)), (len(sizes), 1))

    def from_site_energies(self, sizes: tuple[int, ...], energies: Array, x: Array, components: Any) -> Ratio:
        """R by masks over the states, which are several times faster than gathers."""
        if max(sizes) == 2:
            return super().from_site_energies(sizes, energies, x, components)
        states = np.arange(max(sizes))
        energies = energies[components].astype(jnp.promote_types(energies.dtype, x.dtype))
        is_observed = x[components, None] == states
        exists = pick(states < np.array(sizes)[:, None], components)
        # If all the other states are forbidden, their log-sum would have a NaN gradient. A huge energy stands in.
        huge = jnp.finfo(energies.dtype).max / 4
        others = jax.nn.logsumexp(jnp.where(exists & ~is_observed, -jnp.minimum(energies, huge), -jnp.inf), axis=1)
        others = jnp.where(others <= -huge, -jnp.inf, others)
        return Ratio.from_log_odds(-jnp.where(is_observed, energies, 0).sum(axis=1) - others)


def flips() -> Neighborhood:
    """Pairs {x, x with one site changed}: q−1 components per site, which move its state by 1…q−1 modulo q.

    >>> import ebmjax as ebm
    >>> model, estimator = ebm.Potts([2, 3]), ebm.contrastive(flips())
    >>> (1 / ebm.ratio(model, estimator, model.params, [0, 0])).round().tolist()  # the sets' sizes
    [2.0, 2.0, 2.0]
    """
    return Flips()


def sites() -> Neighborhood:
    """One component per site: all values of that site. On binary sites it equals `flips()`.

    >>> import ebmjax as ebm
    >>> model, estimator = ebm.Potts([2, 3]), ebm.contrastive(sites())
    >>> (1 / ebm.ratio(model, estimator, model.params, [0, 0])).round().tolist()  # the sets' sizes
    [2.0, 3.0]
    """
    return Sites()
