"""Populations whose parameters are known, ways to sample them, and the scoring of results. All are plain NumPy."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import brentq

_TRIPLES = np.array(sorted(itertools.product([0, 1], repeat=3), key=sum))


@dataclass(frozen=True)
class Chains:
    """An Ising model of `d` variables in independent chains of three, with `share` of the answers yes.

    Any variables that are left over are independent.
    """

    d: int
    share: float
    coupling: float = 0.8

    def _mass(self, field):
        links = _TRIPLES[:, 1] * (_TRIPLES[:, 0] + _TRIPLES[:, 2])
        mass = np.exp(field * _TRIPLES.sum(axis=1) + self.coupling * links)
        return mass / mass.sum()

    @cached_property
    def _field(self):
        return brentq(lambda field: self._mass(field) @ _TRIPLES.mean(axis=1) - self.share, -20, 20)

    @cached_property
    def couplings(self):
        i, j = np.triu_indices(self.d, 1)
        return self.coupling * ((j == i + 1) & (i // 3 == j // 3) & (j < self.d - self.d % 3))

    @cached_property
    def theta(self):
        chained = np.arange(self.d) < self.d - self.d % 3
        return np.append(np.where(chained, self._field, np.log(self.share / (1 - self.share))), self.couplings)

    def rows(self, uniforms):
        """The row for each set of uniform numbers, [n, d]. Larger numbers give more yeses."""
        chains = self.d // 3
        triples = _TRIPLES[np.searchsorted(np.cumsum(self._mass(self._field))[:-1], uniforms[:, :chains])]
        return np.hstack([triples.reshape(len(uniforms), -1), uniforms[:, 3 * chains :] > 1 - self.share])


@dataclass(frozen=True)
class Rows:
    """Independent rows. With a `spread`, they have lognormal weights."""

    n: int
    spread: float = 0

    def draw(self, rng, d):
        """Uniform numbers [n, d], and the keywords of `fit` that describe the design."""
        return rng.random((self.n, d)), {"weights": rng.lognormal(0, self.spread, self.n)} if self.spread else {}


@dataclass(frozen=True)
class Clusters:
    """Clusters of lognormal sizes, of which one may have the `largest` share of the rows.

    A row is its cluster's own with the chance `alike`. With `strata`, those rows' first answers differ between the
    strata. `kept` is the chance that a cluster is in the subpopulation. The others get weight 0.
    """

    n: int
    count: int
    spread: float = 1
    alike: float = 0.2
    largest: float = 0
    strata: int = 0
    kept: float = 1

    def draw(self, rng, d):
        sizes = rng.lognormal(0, self.spread, self.count)
        if self.largest:
            sizes[0] = sizes[1:].sum() * self.largest / (1 - self.largest)
        cluster = np.append(np.arange(self.count), rng.choice(self.count, self.n - self.count, p=sizes / sizes.sum()))
        cluster = rng.permutation(cluster)
        shared, design = rng.random((self.count, d)), {"clusters": cluster}
        if self.strata:
            stratum = np.arange(self.count) % self.strata
            design["strata"] = stratum[cluster]
            shared[:, 0] = (stratum + shared[:, 0]) / self.strata
        if self.kept < 1:
            design["weights"] = (rng.random(self.count) < self.kept)[cluster] * 1.0
        return np.where(rng.random((self.n, 1)) < self.alike, shared[cluster], rng.random((self.n, d))), design


@dataclass(frozen=True)
class Series:
    """Rows in time order, each of which repeats the one before it with probability a half."""

    n: int

    def draw(self, rng, d):
        fresh = np.maximum.accumulate(np.arange(self.n) * (rng.random(self.n) < 0.5))
        return rng.random((self.n, d))[fresh], {"lags": "auto"}


def sampled(population, design, rng):
    """A table, and the keywords of `fit` that describe its design."""
    uniforms, keywords = design.draw(rng, population.d)
    return population.rows(uniforms), keywords


def categories(rng, n, d, shares):
    """Columns with these shares of their levels. They are independent, but that the second often copies the first."""
    x = rng.choice(len(shares), (n, d), p=shares)
    x[:, 1] = np.where(rng.random(n) < 0.25, x[:, 0], x[:, 1])
    return x


def rejected(p):
    p = np.asarray(p, float)
    return np.where(np.isnan(p), np.nan, p <= 0.05)


def covered(bounds, truth):
    lower, upper = np.transpose(bounds)
    return np.where(np.isnan(lower), np.nan, (lower <= truth) & (truth <= upper))
