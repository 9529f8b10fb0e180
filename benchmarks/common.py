"""Timing, reporting and the generated workloads."""

import os
import resource
import sys
import time
from pathlib import Path

import numpy as np


def shared_data(name):
    folder = os.environ.get("EBMJAX_REFERENCE_DIR")
    if not folder:
        print(f"skipped: set EBMJAX_REFERENCE_DIR to the folder that holds data/{name}")
        sys.exit(0)
    return Path(folder) / "data" / name


def interleaved(repeats, *functions):
    """Each function's median time, from runs in turn, so that a change in the machine's speed hits all alike."""
    times = np.zeros((repeats, len(functions)))
    for i, j in np.ndindex(times.shape):
        start = time.perf_counter()
        functions[j]()
        times[i, j] = time.perf_counter() - start
    return np.median(times, axis=0)


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def report(what, value, *, least=-np.inf, most=np.inf, detail=""):
    limits = [f"{sign} {limit:g}" for sign, limit in [("≥", least), ("≤", most)] if np.isfinite(limit)]
    verdict = ("met" if least <= value <= most else "MISSED") if limits else ""
    target = f" (target {' and '.join(limits)})" if limits else ""
    print(f"{verdict:6} {what}: {value:.4g}{target}. {detail}".rstrip(), flush=True)


def protein_family(sequences, columns):
    """Each sequence takes half of its letters from one of 40 ancestors, and the rest at random."""
    rng = np.random.default_rng(0)
    inherited = rng.integers(1, 21, (40, columns), np.int8)[rng.integers(0, 40, sequences)]
    x = np.where(rng.integers(0, 2, inherited.shape, bool), inherited, rng.integers(0, 21, inherited.shape, np.int8))
    return [row.tobytes().decode() for row in np.frombuffer(b"-ACDEFGHIKLMNPQRSTVWY", np.uint8)[x]]


def ising100(rows=20_000, d=100, seed=0, sweeps=60):
    """Each pair is coupled with probability 6/d by N(0, 0.8²). Rows are separate Gibbs chains of that many sweeps."""
    rng = np.random.default_rng(seed)
    couplings = np.triu((rng.random((d, d)) < 6 / d) * rng.normal(0, 0.8, (d, d)), 1)
    couplings += couplings.T
    fields = -couplings.sum(axis=1) / 2 + rng.normal(-0.5, 0.5, d)
    x = rng.integers(0, 2, (d, rows)).astype(float)
    for _, i in np.ndindex(sweeps, d):
        near = np.flatnonzero(couplings[i])
        x[i] = rng.logistic(size=rows) < fields[i] + couplings[i, near] @ x[near]
    return np.ascontiguousarray(x.T, np.int8)
