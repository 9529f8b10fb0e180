"""The main workloads, timed beside those of the checkout that EBMJAX_BASELINE names.

Each workload makes its data and returns what is to be timed. It uses the released interface alone, and runs in new
processes that import one checkout or the other. `python -m benchmarks.baseline NAME…` compares only some.
"""

import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import ebmjax as ebm
from benchmarks.common import interleaved, ising100, report, shared_data
from benchmarks.laboratory import ESTIMATORS, random_ising
from benchmarks.latent_speed import binary_items
from ebmjax import latent

QUIET = {"progress": False}
LONG = 10  # seconds; such a first call is mostly not compilation, and no warm one follows


def fit():
    x = ising100()
    return lambda: ebm.fit("ising", x, **QUIET)


def float32():
    x = ising100()
    return lambda: ebm.fit("ising", x, dtype="float32", **QUIET)


def errors():
    x = ising100()
    return lambda: ebm.fit("ising", x, **QUIET).se


def small():
    table = pd.read_csv(shared_data("adhd_items.csv"))
    return lambda: ebm.fit("ising", table, **QUIET).se


def bootstrap():
    found = ebm.fit("ising", pd.read_csv(shared_data("adhd_items.csv")))
    return lambda: ebm.bootstrap(found, **QUIET).se


def selection():
    x = ising100()
    return lambda: ebm.fit("ising", x, ebm.Lasso("nodewise"), **QUIET)


def protein():
    alignment = ebm.read_alignment(shared_data("1atzA.fas"))
    return lambda: ebm.contacts(alignment, l2=16, **QUIET)


def streaming():
    x = np.tile(ising100(), (10, 1))
    return lambda: ebm.fit("ising", ebm.stream(x), **QUIET)


def sweep():
    thetas = np.random.default_rng(0).normal(size=(1_000_000, 6))
    return lambda: ebm.sweep(ebm.ThreeSiteMachine(), ESTIMATORS, thetas, **QUIET)


def simulate():
    return lambda: ebm.simulate(ebm.Ising(10), "pl", random_ising(10), 1000, datasets=2000, **QUIET)


def exact():
    return lambda: [ebm.asymptotics(ebm.Ising(16), name, random_ising(16)).sigma for name in ESTIMATORS]


def classes():
    x = binary_items(8, 20, 100_000, 0)
    return lambda: latent.fit_classes(x, 8, **QUIET)


def hmm():
    table = pd.read_csv(shared_data("mvad.csv"))
    return lambda: latent.fit_hmm(table, 5, **QUIET)


def grid():
    graph = latent.grid(10, 2, 3)
    table = latent.sample(graph, latent.random_tables(graph), 100_000, method="gibbs", sweeps=20)
    return lambda: latent.fit_graph(graph, table, estimator="pl", polish=False, **QUIET)


WORKLOADS = [fit, float32, errors, small, bootstrap, selection, protein, streaming, sweep, simulate, exact]
WORKLOADS += [classes, hmm, grid]


def print_seconds(name):
    """Those of the first call, and the median of the warm calls that fit into a few seconds."""
    warnings.simplefilter("ignore")
    work = globals()[name]()
    (first,) = interleaved(1, work)
    warm, deadline = [], time.perf_counter() + 3
    while first < LONG and time.perf_counter() < deadline:
        warm.extend(interleaved(1, work))
    print(first, np.median(warm or np.nan))


def seconds_in(checkout, name):
    code = f"import runpy; runpy.run_path({__file__!r})['print_seconds']({name!r})"
    return np.array(subprocess.check_output([sys.executable, "-c", code], cwd=checkout).split(), float)


def baseline(names=(), rounds=3):
    """The checkouts take turns, and each one's median over the rounds counts."""
    if not (other := os.environ.get("EBMJAX_BASELINE")):
        print("skipped: set EBMJAX_BASELINE to a checkout of an earlier commit")
        return
    shared_data("mvad.csv")
    for name in names or [work.__name__ for work in WORKLOADS]:
        times = [[seconds_in(checkout, name) for checkout in (Path(__file__).parents[1], other)] for _ in range(rounds)]
        for call, (ours, theirs) in zip(["first call", "warm"], np.median(times, axis=0).T, strict=True):
            if np.isfinite(ours / theirs):
                detail = f"{ours:.3g} s against {theirs:.3g} s"
                report(f"{name}, {call}, over the baseline", ours / theirs, most=1.1, detail=detail)


if __name__ == "__main__":
    baseline(sys.argv[1:])
