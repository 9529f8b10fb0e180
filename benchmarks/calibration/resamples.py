"""The bootstrap's intervals, for parameters and for statistics that are norms."""

from functools import partial

import networkx as nx
import numpy as np

import ebmjax as ebm

from .populations import Chains, Clusters, Rows, Series, categories, covered, rejected, sampled

_RESAMPLES = 200


def _resampled(fit, rng):
    """The bootstrap, or None if it is refused or warns of its failures."""
    if not fit.converged:
        return None
    result = ebm.bootstrap(fit, resamples=_RESAMPLES, seed=int(rng.integers(2**31)), progress=False)
    return result if result.failed <= 0.1 * _RESAMPLES else None


def _bounds(result, statistic, size):
    return np.full((size, 2), np.nan) if result is None else result.of(statistic).conf_int()


def _excludes_zero(bounds):
    return 1 - covered(bounds, 0)


def ising(population, design, rng, *, paths=False, **options):
    d, couplings = population.d, population.couplings
    x, keywords = sampled(population, design, rng)
    result = _resampled(ebm.fit(ebm.Ising(d), x, levels=[0, 1], **keywords, **options), rng)
    matrix = np.zeros((d, d))
    matrix[np.triu_indices(d, 1)] = couplings
    strengths = (matrix + matrix.T).sum(axis=1)
    parameters, strength = _bounds(result, None, len(population.theta)), _bounds(result, "strength", d)
    cover = covered(parameters, population.theta)
    found = {"cover fields": cover[:d], "cover absent edges": cover[d:][couplings == 0]}
    found["cover strength"] = covered(strength, strengths)
    found["cover influence"] = covered(_bounds(result, "expected_influence", d), strengths)
    if result is not None and not options:
        found["alarm wald"] = rejected(ebm.wald(result, np.eye(len(cover))[d:][couplings == 0]).p)
    if paths:
        graph = nx.from_numpy_array(np.divide(1, matrix, out=np.zeros((d, d)), where=matrix != 0))
        closeness = list(nx.closeness_centrality(graph, distance="weight").values())
        found["cover closeness"] = covered(_bounds(result, "closeness", d), closeness)
        betweenness = list(nx.betweenness_centrality(graph, weight="weight", normalized=False).values())
        found["cover betweenness"] = covered(_bounds(result, "betweenness", d), betweenness)
    if couplings.any():
        found["cover edges"] = cover[d:][couplings != 0]
        found["power edge"] = _excludes_zero(parameters[d:][couplings != 0])
        found["power strength"] = _excludes_zero(strength[strengths != 0])
    return found


def potts(n, shares, rng, **options):
    """The first pair alone is coupled."""
    result = _resampled(ebm.fit(ebm.Potts([len(shares)] * 4), categories(rng, n, 4, shares), **options), rng)
    table = np.log(0.75 * np.outer(shares, shares) + 0.25 * np.diag(shares))
    norm = 2 * np.linalg.norm(table - table.mean(axis=0) - table.mean(axis=1)[:, None] + table.mean())
    edges = _bounds(result, "edges", 6)
    return {
        "cover absent edges": covered(edges[1:], 0),
        "cover edge": covered(edges[:1], norm),
        "cover strength": covered(_bounds(result, "strength", 4), [norm, norm, 0, 0]),
        "power edge": _excludes_zero(edges[:1]),
    }


def _cells():
    for name, population, design, options in [
        ("6 independent variables, 500 rows", Chains(6, 0.4, 0), Rows(500), {"paths": True}),
        ("7 variables, 2000 rows", Chains(7, 0.3), Rows(2000), {"paths": True}),
        ("5 variables, 200 rows", Chains(5, 0.3), Rows(200), {}),
        ("15 variables, 300 rows", Chains(15, 0.4), Rows(300), {}),
        ("3% yes, 500 rows, l2 1", Chains(7, 0.03), Rows(500), {"l2": 1}),
        ("3% yes, 500 rows, l2 0.1", Chains(7, 0.03), Rows(500), {"l2": 0.1}),
        ("20 unequal clusters", Chains(5, 0.4), Clusters(1000, 20), {}),
        ("50 clusters, one with 80% of the rows", Chains(5, 0.4), Clusters(2000, 50, largest=0.8), {}),
        ("a subpopulation in strata", Chains(5, 0.4), Clusters(3000, 100, 0.5, alike=0.6, strata=25, kept=0.5), {}),
        ("rows in time order", Chains(5, 0.4), Series(2000), {}),
    ]:
        yield f"bootstrap: {name}", partial(ising, population, design, **options), 60
    yield "bootstrap: potts, 600 rows", partial(potts, 600, np.array([0.4, 0.3, 0.3])), 60
    yield "bootstrap: potts, 400 rows, a rare level, l2 1", partial(potts, 400, np.array([0.6, 0.35, 0.05]), l2=1), 60


CELLS = list(_cells())
