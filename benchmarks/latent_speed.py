"""Latent models: a large grid, races to the best likelihood against hmmlearn and StepMix, many starts, and padding."""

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


def timed(function, *arguments, **keywords):
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start, result


def graded_items(rows=316, items=24, seed=0):
    """Answers of three levels from three continuous traits. No number of classes is true, so there are many optima."""
    rng = np.random.default_rng(seed)
    loadings = rng.normal(0, 0.7, (3, items)) + np.array([[1.2], [0], [0]])
    scores = rng.normal(size=(rows, 3)) @ loadings + rng.normal(0, 1, items) + rng.logistic(size=(rows, items))
    return np.digitize(scores, [0, 2])


def starts(table=None, k=5, seeds=20):
    """The share of seeds whose fit is as good as the best of all, by default and from 30 starts."""
    fit = partial(latent.fit_classes, graded_items() if table is None else table, k, progress=False)
    with warnings.catch_warnings(action="ignore"):
        first_call = timed(fit)[0]
        default = [timed(fit, seed=seed) for seed in range(seeds)]
        thirty = [timed(fit, seed=seed, starts=30) for seed in range(seeds)]
    best = max(result.log_likelihood for _, result in default + thirty)

    def outcome(runs):
        share = np.mean([result.log_likelihood > best - 0.01 for _, result in runs])
        warm = np.median([seconds for seconds, _ in runs])
        return (
            share,
            f"{len(runs[0][1].starts) - 1} random starts reach it on {share:.0%} of seeds, in {warm:.2f} s warm",
        )

    share, text = outcome(default)
    detail = f"{text}; the first call takes {first_call:.1f} s. {outcome(thirty)[1]}."
    report(f"share of {seeds} seeds that reach {best:.3f}", share, least=0.5, detail=detail)


def ragged():
    """One sequence of 2,000 steps and 200 of 10, against as many steps in sequences of 10."""
    truth = latent.random_tables(latent.hmm(3, 5, 10))
    short = latent.sample(latent.hmm(3, 5, 10), truth, 400).to_numpy().tolist()
    tables = {key: truth[key] for key in ("h1", "h2", "x1")}
    long = latent.sample(latent.hmm(3, 5, 2000), tables, 1).to_numpy().tolist()
    fits = [partial(latent.fit_hmm, data, 3, starts=10, progress=False) for data in (long + short[:200], short)]
    first_calls = [timed(fit)[0] for fit in fits]
    uneven, even = interleaved(1, *fits)
    detail = f"{uneven:.2f} s against {even:.2f} s; first calls {first_calls[0]:.1f} s and {first_calls[1]:.1f} s"
    report("one long and many short sequences, over even ones", uneven / even, most=2, detail=detail)
