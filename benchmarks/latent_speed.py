"""Latent models: a large grid, and the time to the best known likelihood against hmmlearn and StepMix."""

import time
import warnings
from functools import partial

import numpy as np

from ebmjax import latent

from .common import interleaved, peak_gb, report, shared_data


def grid():
    fits, sides = [], np.array([10, 20])
    for n in sides.tolist():
        graph = latent.grid(n, 2, 3)
        truth = latent.random_tables(graph)
        table = latent.sample(graph, truth, 100_000, method="gibbs", sweeps=500)
        fits.append(partial(latent.fit_graph, graph, table, estimator="pl", polish=False, progress=False))
        start = time.perf_counter()
        found = fits[-1]().relabelled(truth)
        if n == 10:
            worst = max(abs(found[key] - truth[key]).max() for key in truth)
            detail = f"{time.perf_counter() - start:.1f} s with compilation; the largest error is {worst:.3f}"
            report("10 × 10 grid, peak GB", peak_gb(), most=2, detail=detail)
    each = 1000 * interleaved(3, *fits) / sides**2
    detail = ", ".join(f"{ms:.0f} ms at {n * n}" for n, ms in sorted(zip(sides, each, strict=True)))
    report("time a node at 400 nodes, over that at 100", each[1] / each[0], most=1.5, detail=detail)


def race(what, ours, theirs, runs, least):
    """Our one cold call, against the peer's mean time a start over the share of its starts that reach the best."""
    start = time.perf_counter()
    result = ours()
    middle = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        values = np.array([theirs(seed) for seed in range(runs)])
    each, best = (time.perf_counter() - middle) / runs, max(values.max(), result.log_likelihood)
    report(
        f"{what}, our shortfall from the best log-likelihood",
        best - result.log_likelihood,
        most=0.01,
        detail=f"{best:.3f}",
    )
    hits = np.sum(values > best - 0.01)
    detail = f"{middle - start:.1f} s against {each:.1f} s a start, of which {hits} in {runs} reach it"
    report(
        f"{what}, times faster{'' if hits else ' at least'}",
        each * runs / max(hits, 1) / (middle - start),
        least=least,
        detail=detail,
    )


def hmm():
    import logging

    import pandas as pd
    from hmmlearn.hmm import CategoricalHMM

    table = pd.read_csv(shared_data("mvad.csv"))
    x, lengths = pd.factorize(table.to_numpy().ravel())[0][:, None], [table.shape[1]] * len(table)
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)

    def theirs(seed):
        model = CategoricalHMM(5, n_iter=1000, tol=1e-3, implementation="scaling", random_state=seed)
        return model.fit(x, lengths).score(x, lengths)

    race("mvad against hmmlearn", lambda: latent.fit_hmm(table, 5, progress=False), theirs, 12, 5)


def binary_items(k, items, n, seed):
    """Shares are Dirichlet(10), and each class's answers to an item Dirichlet(0.5)."""
    graph, rng = latent.mixture(k, 2, leaves=items), np.random.default_rng(seed)
    truth = {"h": rng.dirichlet([10] * k), **{x: rng.dirichlet([0.5] * 2, k) for x in graph.observed}}
    return latent.sample(graph, truth, n, seed=seed).to_numpy()


def classes():
    from stepmix import StepMix

    x = binary_items(8, 20, 100_000, 0)

    def theirs(seed):
        model = StepMix(8, measurement="binary", abs_tol=1e-8, random_state=seed, progress_bar=0)
        return len(x) * model.fit(x).score(x)

    race("8 classes against StepMix", lambda: latent.fit_classes(x, 8, progress=False), theirs, 10, 3)
