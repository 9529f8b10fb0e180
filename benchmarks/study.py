"""Designs, missing cells and group comparisons in simulation; selection and the bootstrap against their peers."""

import itertools
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np

import ebmjax as ebm

from .common import interleaved, ising100, report, shared_data

SITES = 5
STATES = np.array(list(itertools.product([0, 1], repeat=SITES)))
FEATURES = np.hstack([STATES, *(STATES[:, [i]] * STATES[:, [j]] for i, j in itertools.combinations(range(SITES), 2))])
TRUTH = np.random.default_rng(0).normal([-0.5] * SITES + [0.2] * 10, 0.5)
MASS = np.exp(FEATURES @ TRUTH) / np.exp(FEATURES @ TRUTH).sum()


def drawn(rng, *shape):
    return rng.choice(STATES, shape, p=MASS)


def clustered(rng):
    """250 clusters of 6. Each row is, with probability a half, the one that its cluster shares."""
    x = np.where(rng.random((250, 6, 1)) < 0.5, drawn(rng, 250, 1), drawn(rng, 250, 6))
    return x.reshape(-1, SITES), {"clusters": np.repeat(np.arange(250), 6)}


def informative(rng):
    """A row's chance of being sampled runs from 0.15 to 0.9 with its first three answers."""
    chance = 0.15 + 0.25 * STATES[:, 0] + 0.5 * (STATES[:, 1] == STATES[:, 2])
    rows = rng.choice(len(STATES), 1500, p=MASS * chance / (MASS @ chance))
    return STATES[rows], {"weights": 1 / chance[rows]}


def markov(rng):
    """Each of 8,000 rows repeats the one before it with probability a half."""
    fresh = np.maximum.accumulate(np.arange(8000) * (rng.random(8000) < 0.5))
    return drawn(rng, 8000)[fresh], {"lags": "auto"}


def blanked(rng):
    """10% of the cells of 1,000 rows are missing."""
    return np.where(rng.random((1000, SITES)) < 0.1, np.nan, drawn(rng, 1000)), {"missing": "marginalize"}


def designs(datasets=500):
    rng, model = np.random.default_rng(0), ebm.Ising(SITES)
    for design in (clustered, informative, markov, blanked):
        covered, squares = np.zeros((2, 2))
        for _ in range(datasets):
            x, options = design(rng)
            fits = [ebm.fit(model, x, **options), ebm.fit(model, x)]
            covered += [100 * np.mean(abs(fit.theta - TRUTH) < 1.96 * fit.se) / datasets for fit in fits]
            squares += [np.sum((fit.theta - TRUTH) ** 2) for fit in fits]
        detail = f"{covered[1]:.1f} without {next(iter(options))}"
        report(f"{design.__name__} rows, % covered", covered[0], least=93, most=97, detail=detail)
    report("error of marginalising over that of dropping", np.sqrt(squares[0] / squares[1]), most=1)


def groups(datasets=1000):
    rng, by = np.random.default_rng(0), np.repeat([0, 1], [400, 600])
    for test in ("wald", "permutation"):
        alarms = []
        for seed in range(datasets):
            found = ebm.compare_groups("ising", drawn(rng, len(by)), by, test=test, permutations=39, seed=seed)
            alarms.append([found.overall["edges"].p <= 0.05, np.mean(found.p[found.is_edge] <= 0.05)])
        for what, rate in zip(["all edges", "each edge"], np.mean(alarms, axis=0), strict=True):
            report(f"{test} test of {what} in equal groups, % false alarms", 100 * rate, least=3, most=7)


def selection():
    if not shutil.which("Rscript"):
        print("skipped: selection needs Rscript with glmnet")
        return
    x, fits = ising100(), []
    with tempfile.TemporaryDirectory() as folder:
        table, slopes = Path(folder, "x.csv"), Path(folder, "slopes.csv")
        np.savetxt(table, x, "%d", ",", header=",".join(f"x{i}" for i in range(100)), comments="")
        command = ["Rscript", Path(__file__).with_name("isingfit.R"), table, slopes]
        (ours,) = interleaved(1, lambda: fits.append(ebm.fit("ising", x, ebm.Lasso("nodewise"))))
        theirs = float(subprocess.run(command, check=True, capture_output=True).stdout)
        slopes = np.loadtxt(slopes, delimiter=",", skiprows=1)
    detail = f"{ours:.1f} s with compilation against {theirs:.1f} s"
    report("ising100, nodewise EBIC, times faster than glmnet's paths", theirs / ours, least=2, detail=detail)
    chosen = (slopes * slopes.T != 0)[np.triu_indices(100, 1)]
    differing = np.sum(chosen != (fits[0].theta[100:] != 0))
    report("edges that differ from glmnet's", differing, most=2, detail=f"of {chosen.sum()}")


def bootstrap():
    from sklearn import config_context
    from sklearn.linear_model import LogisticRegression

    x, results = np.loadtxt(shared_data("adhd_items.csv"), delimiter=",", skiprows=1), []

    def loop():
        with config_context(assume_finite=True), warnings.catch_warnings(action="ignore"):
            for rows in np.random.default_rng(0).integers(len(x), size=(1000, len(x))):
                for i in range(x.shape[1]):
                    LogisticRegression(C=1e4, solver="liblinear").fit(np.delete(x[rows], i, 1), x[rows, i])

    def own():
        results.append(ebm.bootstrap(fit))

    fit = ebm.fit("ising", x)
    ebm.bootstrap(fit, resamples=40)
    *ours, theirs, last = interleaved(1, *[own] * 2, loop, own)
    ours = np.median([*ours, last])
    detail = f"{ours:.2f} s against {theirs:.1f} s; {results[0].failed} resamples failed"
    report("1,000 bootstrap fits of adhd_items, times faster than liblinear", theirs / ours, least=15, detail=detail)


def _resampled(x, count):
    """The counts of the rows in the resamples that `bootstrap` draws with its default seed."""
    rng = np.random.default_rng(0)
    return np.array([rng.multinomial(len(x), np.full(len(x), 1 / len(x))) for _ in range(count)])


def reselection(resamples=500):
    if not shutil.which("Rscript"):
        print("skipped: reselection needs Rscript with glmnet")
        return
    table, results = shared_data("adhd_items.csv"), []
    x = np.loadtxt(table, delimiter=",", skiprows=1)

    def own():
        results.append(ebm.bootstrap(ebm.fit("ising", x, ebm.Lasso("nodewise")), resamples=resamples, progress=False))

    with tempfile.TemporaryDirectory() as folder:
        counts, slopes = Path(folder, "counts.csv"), Path(folder, "slopes.csv")
        np.savetxt(counts, _resampled(x, resamples), "%d", ",")
        command = ["Rscript", Path(__file__).with_name("isingfit.R"), table, slopes, counts]
        first, before = interleaved(1, own, own)
        theirs = float(subprocess.run(command, check=True, capture_output=True).stdout)
        ours = np.median([before, *interleaved(1, own, own)])
        slopes = np.loadtxt(slopes, delimiter=",", skiprows=1).reshape(resamples, x.shape[1], -1)
    detail = f"{ours:.1f} s ({first:.1f} s with compilation) against {theirs:.1f} s"
    report(f"{resamples} selections of adhd_items, times faster than glmnet", theirs / ours, least=5, detail=detail)
    chosen = (slopes * slopes.mT != 0)[:, *np.triu_indices(x.shape[1], 1)]
    differing = np.sum(chosen != (results[0].draws[:, x.shape[1] :] != 0))
    report("% of edges that differ from glmnet's", 100 * differing / chosen.sum(), most=1, detail=f"{differing} in all")
