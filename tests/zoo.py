"""One small instance of every model, with its energy written again in plain NumPy."""

from itertools import combinations
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import ebmjax as ebm
from tests import oracle

PATH = [(0, 1), (1, 2), (2, 3)]
Y = np.array([[0.5, -20.0], [-1, 5], [2, 30]])


class Case(NamedTuple):
    model: Any
    energy: Any  # of a mapping from parameter name to value, a row of whole numbers, and y

    @property
    def theta(self):
        scale = [0.02 if name.endswith("~y1") else 0.5 for name in self.model.names]
        return np.random.default_rng(3).normal(0, scale)

    @property
    def params(self):
        return self.model.unflatten(self.theta)

    def distribution(self, y=None):
        named = dict(zip(self.model.names, self.theta, strict=True))
        return oracle.distribution(lambda x: self.energy(named, x.astype(int), y), self.model.sizes)

    def population(self):
        """Every state, with its probability as its count, as keywords of `fit`."""
        if not self.model.conditional:
            x, p = self.distribution()
            return {"data": x, "counts": p}
        x, p = zip(*map(self.distribution, Y), strict=True)
        return {"data": np.vstack(x), "counts": np.concatenate(p), "y": np.repeat(Y, len(x[0]), axis=0)}


def sets_of_ones(t, x, y=None, most=2):
    ones = [f"x{i}" for i in np.flatnonzero(x)]
    return -sum(t.get(":".join(s), 0) for k in range(1, most + 1) for s in combinations(ones, k))


def potts(t, x, y=None):
    states = [f"x{i}={a}" for i, a in enumerate(x)]
    return -sum(t.get(":".join(s), 0) for k in (1, 2) for s in combinations(states, k))


def ordinal(t, x, y=None):
    pairs = sum(t.get(f"x{i}:x{j}", 0) * x[i] * x[j] for i, j in combinations(range(len(x)), 2))
    return -sum(t.get(f"x{i}={a}", 0) for i, a in enumerate(x)) - pairs


def rbm(t, x, y=None):
    drives = [t[f"h{k}"] + sum(t[f"x{i}:h{k}"] for i in np.flatnonzero(x)) for k in range(2)]
    return sets_of_ones(t, x, most=1) - np.logaddexp(0, drives).sum()


def three_site(t, x, y=None):
    return -t.get(
        {"000": "W1", "100": "W2", "010": "W3", "001": "W4", "110": "W5", "101": "W6"}.get("".join(map(str, x))), 0
    )


def tied_potts(t, x, y=None):
    return -sum(t.get(f"field={a}", 0) for a in x) - sum(t.get(f"coupling={x[i]}:{x[j]}", 0) for i, j in PATH)


ZOO = {
    "ising": Case(ebm.Ising(4), sets_of_ones),
    "ising on a graph": Case(ebm.Ising(4, graph=[(2, 0), (1, 2)]), sets_of_ones),
    "tied ising": Case(
        ebm.Ising(4, tied=True), lambda t, x, y: -t["field"] * x.sum() - t["coupling"] * x.sum() * (x.sum() - 1) / 2
    ),
    "potts": Case(ebm.Potts([3, 2, 4]), potts),
    "full potts": Case(ebm.Potts([3, 2, 4], gauge="full"), potts),
    "potts on a graph": Case(ebm.Potts([3, 2, 4], graph=[(0, 2)]), potts),
    "tied potts": Case(ebm.Potts([3] * 4, graph=PATH, tied=True), tied_potts),
    "ordinal": Case(ebm.Ordinal([3, 2, 4]), ordinal),
    "ordinal on a graph": Case(ebm.Ordinal([3, 2, 4], graph=PATH[:2]), ordinal),
    "crf": Case(
        ebm.CRF(3, 2),
        lambda t, x, y: sets_of_ones(t, x) - sum(t[f"x{i}~y{k}"] * y[k] for i in np.flatnonzero(x) for k in (0, 1)),
    ),
    "rbm": Case(ebm.RBM(4, 2), rbm),
    "rbm without fields": Case(ebm.RBM(4, 2, fields=False), rbm),
    "boltzmann": Case(ebm.Boltzmann(4, 3), lambda t, x, y: sets_of_ones(t, x, most=3)),
    "three-site": Case(ebm.ThreeSiteMachine(), three_site),
    "kpairwise": Case(ebm.KPairwise(4), lambda t, x, y: sets_of_ones(t, x) - t.get(f"K={x.sum()}", 0)),
    "log-linear": Case(
        ebm.LogLinear(lambda x: jnp.array([x[0] - x[2], x.prod()]), [2, 3, 2], names=["a", "b"], multilinear=True),
        lambda t, x, y: -t["a"] * (x[0] - x[2]) - t["b"] * x.prod(),
    ),
}
