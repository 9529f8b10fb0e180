"""Reference checks and warm timings on the device that JAX finds, beside this machine's CPU. All data are generated."""

import itertools
import json
import os
import subprocess
import sys
import time

import jax
import numpy as np

import ebmjax as ebm

from .common import family, interleaved, ising100, report


def newton(x):
    """Ising pseudolikelihood in plain NumPy: the estimate and its sandwich errors."""
    (n, d), pairs = x.shape, list(itertools.combinations(range(x.shape[1]), 2))
    design = np.zeros((n, d, d + len(pairs)))
    design[:, range(d), range(d)] = 1
    for k, (i, j) in enumerate(pairs, d):
        design[:, i, k], design[:, j, k] = x[:, j], x[:, i]
    theta, flat = np.zeros(design.shape[2]), design.reshape(n * d, -1)
    for _ in range(12):
        p = 1 / (1 + np.exp(-design @ theta))
        scores, bread = np.einsum("nd,ndp->np", x - p, design), np.linalg.inv(flat.T * (p * (1 - p)).ravel() @ flat)
        theta = theta + bread @ scores.sum(axis=0)
    return theta, np.linalg.norm(scores @ bread, axis=0)


def checks(dtypes):
    x = ising100(2000, 12)
    theta, se = newton(x)
    for dtype, (kind, data) in itertools.product(dtypes, {"in memory": x, "streamed": ebm.stream(x)}.items()):
        fit = ebm.fit("ising", data, dtype=dtype)
        error = np.max(abs(np.array([fit.theta - theta, fit.se - se]) / se))
        what = f"{fit.device}, {dtype}, {kind}: estimates and errors off NumPy's, in standard errors"
        report(what, error, most=1e-6 if dtype == "float64" else 0.01)
    found = ebm.sweep(ebm.ThreeSiteMachine(), ["ml", "pl", "rm"], [[2, 2, 2, -2, -2, -2]]).log_det
    report("log det Σ off its enumerated values", abs(found - [21.7184, 22.1267, 22.3612]).max(), most=0.01)


def timings(dtypes):
    """Each workload's warm time, and numbers from its result."""
    x, small, thetas = ising100(), ising100(1000, 15), np.random.default_rng(0).normal(size=(1_000_000, 6))
    sequences = family()
    long, quiet = np.tile(x, (25, 1)), {"progress": False}
    work = {"ising100": lambda: ebm.fit("ising", x, **quiet).theta}
    work["ising100 with 5,050 errors"] = lambda: ebm.fit("ising", x, **quiet).se
    work["ising100 streamed, 500,000 rows"] = lambda: ebm.fit("ising", ebm.stream(long), **quiet).theta
    for dtype in dtypes:
        work[f"contacts, 3,000 × 75, {dtype}"] = lambda t=dtype: ebm.contacts(sequences, dtype=t, **quiet).scores
    work["1,000 bootstrap fits"] = lambda: ebm.bootstrap(ebm.fit("ising", small), **quiet).se
    work["sweep of 1,000,000 models"] = lambda: (
        ebm.sweep(ebm.ThreeSiteMachine(), ["ml", "pl", "rm"], thetas, **quiet).log_det
    )
    results = {}
    for name, run in work.items():
        start, values = time.perf_counter(), run()
        first = time.perf_counter() - start
        results[name] = [first, *interleaved(3 if first < 5 else 1, run), values.ravel()[:5000].tolist()]
        print(f"{jax.devices()[0].device_kind}, {name}: {results[name][1]:.2f} s", file=sys.stderr, flush=True)
    return results


def device():
    dtypes = ["float32"] if jax.default_backend() == "tpu" else ["float64", "float32"]
    print(f"{jax.devices()[0].device_kind} beside {os.cpu_count()} CPU cores, JAX {jax.__version__}", flush=True)
    checks(dtypes)
    ours = theirs = timings(dtypes)
    if jax.default_backend() != "cpu":
        code = f"import json, benchmarks.accelerator as a; print(json.dumps(a.timings({dtypes})))"
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        theirs = json.loads(
            subprocess.run([sys.executable, "-c", code], env=environment, check=True, stdout=subprocess.PIPE).stdout
        )
    print(
        "| Work | Device, first call | Device, warm | CPU, warm | Ratio | Largest difference "
        "|\n|---|---|---|---|---|---|"
    )
    for name, (first, warm, values) in ours.items():
        cpu, difference = theirs[name][1], np.max(abs(np.subtract(values, theirs[name][2])))
        print(f"| {name} | {first:.1f} s | {warm:.2f} s | {cpu:.2f} s | {cpu / warm:.1f} | {difference:.0e} |")
