"""Whether every p-value and interval holds its level, under ordinary conditions.

A cell is a name, a trial and a number of replicates. `trial(rng)` draws a table, analyses it, and returns an array of
1, 0 or NaN for each label. A label starts with `cover` (an interval holds the truth), `alarm` (a true hypothesis is
rejected at 5%) or `power` (a false one is). NaN stands for a result that was withheld or warned of. A label that
starts with `warned` gives the coverage of such results, and has no target.

`python -m benchmarks.calibration WORD…` runs the cells whose names hold one of the words.
"""

import multiprocessing
import os
import sys
import warnings
import zlib
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

import ebmjax as ebm

LEAST_COVERAGE, MOST_ALARMS = 0.92, 0.08


class Rate(NamedTuple):
    """The share of 1s among the results that were given, its Monte Carlo error, and the share that was withheld."""

    share: float
    error: float
    withheld: float


def rates(trial, replicates, seed=0):
    """Each label's `Rate` over that many trials. The results of one trial may depend on each other."""
    rng, results = np.random.default_rng(seed), defaultdict(list)
    with warnings.catch_warnings(action="ignore", category=ebm.FitWarning):
        for _ in range(replicates):
            for label, values in trial(rng).items():
                values = np.atleast_1d(np.asarray(values, float))
                results[label].append([np.nansum(values), np.sum(~np.isnan(values)), len(values)])
    found = {}
    for label, tallies in results.items():
        hits, given, asked = np.transpose(tallies)
        total = given.sum() or np.nan
        share = hits.sum() / total
        # The spread between trials is 0 if only one gave a result, so the error is at least the binomial one.
        error = max(np.linalg.norm(hits - share * given) / total, np.sqrt(share * (1 - share) / total))
        found[label] = Rate(share, error, 1 - given.sum() / asked.sum())
    return found


def holds(label, rate):
    """Whether a rate meets its target, allowing for two Monte Carlo errors."""
    if label.startswith("cover"):
        return not rate.share + 2 * rate.error < LEAST_COVERAGE
    return not (label.startswith("alarm") and rate.share - 2 * rate.error > MOST_ALARMS)


def all_cells():
    from . import fits, groups, latent, monte_carlo, procedures, resamples, skipped_items

    modules = (fits, procedures, groups, resamples, latent, skipped_items, monte_carlo)
    return {name: cell for module in modules for name, *cell in module.CELLS}


def _run(name):
    return rates(*all_cells()[name], seed=zlib.crc32(name.encode()))


def _described(label, rate):
    text = f"{label} {100 * rate.share:.1f}" if rate.withheld < 1 else f"{label} -"
    if rate.withheld >= 0.005:
        text += f" ({rate.withheld:.0%} withheld)"
    return text if holds(label, rate) else f"{text} ± {100 * rate.error:.1f} MISSED"


def calibration(words=()):
    names = [name for name in all_cells() if not words or any(word in name for word in words)]
    missed = []
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    workers = int(os.environ.get("WORKERS", min(os.cpu_count(), 8)))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for name, found in zip(names, pool.map(_run, names), strict=True):
            met = all(holds(*item) for item in found.items())
            missed += [] if met else [name]
            figures = ", ".join(_described(*item) for item in found.items())
            print(f"{'met' if met else 'MISSED':6} {name}: {figures}", flush=True)
    print(f"{len(names) - len(missed)} of {len(names)} cells have at most 8% false alarms and at least 92% coverage.")
    sys.exit(1 if missed else 0)
