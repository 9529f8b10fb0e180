"""Intervals that do not come from one plain sandwich: those after a lasso, those of `sml`, and those of a few rows."""

import itertools
from functools import cache, partial

import numpy as np
from scipy.special import expit

import ebmjax as ebm

from .fits import ising
from .populations import Chains, Clusters, Rows, covered, rejected

_ITEMS, _LEVELS, _ORDINAL_COUPLING = 3, 6, 0.35


@cache
def _ordinal_population():
    """Every state of three six-level items that are all coupled, its probability, and the true parameters."""
    states = np.array(list(itertools.product(range(_LEVELS), repeat=_ITEMS)))
    fields = -0.4 * np.arange(_LEVELS) ** 2 + 0.2 * np.arange(_LEVELS)
    first, second = np.triu_indices(_ITEMS, 1)
    mass = np.exp(fields[states].sum(axis=1) + _ORDINAL_COUPLING * (states[:, first] * states[:, second]).sum(axis=1))
    truth = np.append(np.tile(fields[1:], _ITEMS), np.full(len(first), _ORDINAL_COUPLING))
    return states, mass / mass.sum(), truth


def sml_with_skipped_items(rows, rng):
    """The second item is often blank after a high answer to the first, so it is missing at random."""
    states, probabilities, truth = _ordinal_population()
    x = rng.choice(states, rows, p=probabilities).astype(float)
    x[(x[:, 0] > 2) & (rng.random(rows) < 0.5), 1] = np.nan
    model, options = ebm.Ordinal([_LEVELS] * _ITEMS), {"missing": "marginalize", "progress": False}
    exact = ebm.fit(model, x, "ml", **options)
    sampled = ebm.fit(model, x, "sml", seed=int(rng.integers(2**31)), **options)
    cover = covered(sampled.conf_int(), truth)
    largest_gap = np.max(abs(sampled.theta - exact.theta) / exact.se)
    return {
        "cover fields": cover[:-_ITEMS],
        "cover edges": cover[-_ITEMS:],
        "alarm over half an error from ml": largest_gap > 0.5 if sampled.converged else np.nan,
        "power edge": rejected(ebm.edges(sampled).p),
    }


def adjusted_lasso(rows, rng):
    """Four items that are independent given a covariate, but that the first two are coupled."""
    age = rng.normal(size=(rows, 1))
    x = rng.binomial(2, expit(0.25 * age), (rows, 4))
    x[:, 1] = np.where(rng.random(rows) < 0.2, x[:, 0], x[:, 1])
    fit = ebm.fit("ordinal", x, ebm.Lasso("nodewise"), y=age)
    p = ebm.edges(fit).p.to_numpy()
    return {"alarm edge": rejected(p[1:]), "alarm covariate dropped": fit.left_out[-4:], "power edge": rejected(p[0])}


_SITES = 200
_COUNT_MODEL = ebm.Model(lambda params, x: -params * x.sum(), 0.0, [2] * _SITES)


def few_rows(rows, spread, rng):
    """Rows of independent sites. Each row's log-odds has this standard deviation, around 0 or around 0.6."""
    fits = []
    for mean in (0, 0.6):
        shares = expit(rng.normal(mean, spread, (rows, 1)))
        fits.append(ebm.fit(_COUNT_MODEL, (rng.random((rows, _SITES)) < shares) * 1))
    return {"cover": covered(fits[0].conf_int(), 0), "power": rejected(fits[1].to_frame().p)}


def _cells():
    lassos = {
        "nodewise": ebm.Lasso("nodewise"),
        "nodewise, refitted": ebm.Lasso("nodewise", refit=True),
        "joint": ebm.Lasso(),
    }
    for name, lasso in lassos.items():
        trial = partial(ising, Chains(8, 0.35, 1.0), Rows(500), estimator=lasso)
        yield f"lasso: 8 variables, 35% yes, 500 rows, {name}", trial, 80
    for name, population, design, replicates in [
        ("8 variables, 35% yes, 100 rows", Chains(8, 0.35, 1.0), Rows(100), 100),
        ("20 variables, 35% yes, 300 rows", Chains(20, 0.35, 1.0), Rows(300), 30),
        ("10 variables, 15% yes, 1000 rows", Chains(10, 0.15), Rows(1000), 60),
        ("8 variables, 5% yes, 500 rows, couplings of 1.5", Chains(8, 0.05, 1.5), Rows(500), 100),
        ("6 variables, 30% yes, 30 clusters", Chains(6, 0.3), Clusters(1000, 30), 100),
    ]:
        yield f"lasso: {name}, nodewise", partial(ising, population, design, estimator=lassos["nodewise"]), replicates
    yield "lasso: 8 variables, 35% yes, 500 rows, l1 40", partial(ising, Chains(8, 0.35, 2.0), Rows(500), l1=40), 80
    yield "lasso: 4 ordinal items and a covariate, 400 rows", partial(adjusted_lasso, 400), 100
    yield "sml: 3 ordinal items, 2000 rows, missing at random", partial(sml_with_skipped_items, 2000), 24
    for rows, spread in itertools.product((2, 3, 5, 9, 10), (0, 0.5)):
        yield f"few rows: {rows} rows whose log-odds differ by {spread}", partial(few_rows, rows, spread), 150


CELLS = list(_cells())
