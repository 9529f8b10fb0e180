"""Latent models: the moment estimate's error, how often EM needs a restart, and what composite likelihood gains."""

import warnings

import numpy as np

import ebmjax as ebm
from ebmjax import latent

from .common import report
from .latent_speed import binary_items

warnings.simplefilter("ignore", ebm.FitWarning)


def error(graph, n, seed, **options):
    """The largest in any table, or for an undirected graph in any field or coupling of ±1 spins."""
    truth = latent.random_tables(graph, seed)
    table = latent.sample(graph, truth, n, seed=seed)
    found = latent.fit_graph(graph, table, polish=False, progress=False, **options).relabelled(truth)
    return max(abs(found[key] - truth[key]).max() for key in truth if graph.directed or key not in graph.leaves)


def moments():
    for name, graph, options, expected in [
        ("bridge", latent.bridge(3, 5), {}, [0.097, 0.035, 0.010]),
        ("tree", latent.tree(3, 5), {}, [0.25, 0.072, 0.027]),
        ("diamond", latent.diamond(3, 5), {}, [0.47, 0.22, 0.060]),
        *((f"3 × 3 Ising by {e}", latent.grid(3, 2, 3), {"estimator": e}, [0.38, 0.12, 0.036]) for e in ("ml", "pl")),
    ]:
        for n, limit in zip([10**3, 10**4, 10**5], expected, strict=True):
            median = np.median([error(graph, n, seed, **options) for seed in range(40)])
            report(f"{name}, median error from {n:,} rows", median, most=1.5 * limit)
    for e in ("ml", "pl"):
        broken = sum(error(latent.grid(3, 2, 3), 300, seed, estimator=e) > 3 for seed in range(20))
        report(f"3 × 3 Ising by {e}, fits from 300 rows that are off by over 3, of 20", broken, most=1)


def restarts():
    def sequences(k, d, seed):
        graph = latent.hmm(k, d, 20)
        return latent.sample(graph, latent.random_tables(graph, seed), 1000, seed=seed)

    for name, fit, k, data, slack, limit in [
        ("HMM, k = 5", latent.fit_hmm, 5, lambda seed: sequences(5, 10, seed), 5, 0),
        ("HMM, k = 8", latent.fit_hmm, 8, lambda seed: sequences(8, 16, seed), 5, 0),
        ("9 items, k = 3", latent.fit_classes, 3, lambda seed: binary_items(3, 9, 2000, seed), 2, 1),
        ("12 items, k = 8", latent.fit_classes, 8, lambda seed: binary_items(8, 12, 500, seed), 2, 6),
    ]:
        runs = [fit(data(seed), k, starts=5, progress=False).starts for seed in range(10)]
        ends = np.array([[run.log_likelihood for run in own] for own in runs])
        low = ends < ends.max(axis=1, keepdims=True) - slack
        detail = f"one random start {low[:, 1:6].sum()} of 50; the best of five {low[:, 1:6].all(axis=1).sum()} of 10"
        report(f"{name}, moment starts that end low, of 10", low[:, 0].sum(), most=limit, detail=detail)


def rank():
    graph, flagged = latent.bridge(3, 5), np.zeros(3, int)
    for seed in range(200):
        sound = latent.random_tables(graph, seed)
        for i, (tables, k) in enumerate([(sound, 4), (sound | {"h2": sound["h2"][[0, 0, 0]]}, 3), (sound, 3)]):
            joint = latent.marginal(graph, tables, ["x1a", "x1b", "x2a"])
            counts = np.random.default_rng(seed).multinomial(10_000, joint.ravel()).reshape(joint.shape)
            flagged[i] += max(latent.rank_test(counts.sum(axis=axis), k, 10_000).p for axis in range(3)) > 0.01
    report("oversized k flagged, of 200", flagged[0], least=198)
    report("uncoupled bridges flagged, of 200", flagged[1], least=198)
    report("sound bridges flagged, of 200", flagged[2], most=0)


def composite():
    def errors(table, views, z):
        raw, fitted = (
            latent.hidden_marginal(table, views, method, tol=1e-7).z for method in ("pseudoinverse", "composite")
        )
        return [np.sum((a - z) ** 2) for a in (raw, raw.clip(0) / raw.clip(0).sum(), fitted)]

    rng, squares = np.random.default_rng(0), []
    for _ in range(1000):
        views, z = list(rng.dirichlet(np.ones(10), (2, 2))), rng.dirichlet(np.ones(4)).reshape(2, 2)
        squares.append(errors(rng.multinomial(1000, (views[0].T @ z @ views[1]).ravel()).reshape(10, 10), views, z))
    raw, clipped, fitted = np.sqrt(np.mean(squares, axis=0))
    detail = f"raw {raw:.4f}, clipped {clipped:.4f}, composite {fitted:.4f}"
    report(
        "known views, d = 10: % by which composite cuts the clipped RMSE",
        100 * (1 - fitted / clipped),
        least=14,
        detail=detail,
    )

    # The paper's experiment: noise on an HMM's table of three steps, with the emission estimated from it.
    graph = latent.hmm(2, 5, 3)
    for deviation in (0.01, 0.0001):
        found = []
        for seed in range(400):
            truth = {"h1": rng.dirichlet([1, 1]), "h2": rng.dirichlet([1, 1], 2), "x1": rng.dirichlet(np.ones(5), 2)}
            noisy = latent.marginal(graph, truth, ["x1", "x3", "x2"]) + rng.normal(0, deviation, (5, 5, 5))
            view = latent.decompose(noisy, 2, refine=False, seed=seed).tables[2]
            view = min(view, view[::-1], key=lambda a: abs(a - truth["x1"]).sum())
            found.append(errors(noisy.sum(axis=1), [view] * 2, truth["h1"][:, None] * truth["h2"]))
        raw, clipped, fitted = np.sqrt(found).mean(axis=0)
        detail = f"raw {raw:.3f}, clipped {clipped:.3f}, composite {fitted:.3f}"
        report(
            f"HMM with noise {deviation}: composite's error over the raw pseudoinverse's",
            fitted / raw,
            most=1,
            detail=detail,
        )
