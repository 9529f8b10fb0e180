"""How often 95% intervals hold the truth, on tables drawn from a fitted model."""

import itertools
import warnings
from collections import Counter

import numpy as np

import ebmjax as ebm

from .common import report, shared_data


def simulate(path, datasets, seed=0):
    """Whether each interval covered, [datasets, P], and each fit's status. A failed fit covers nothing."""
    truth = ebm.fit("ising", path)
    states = np.array(list(itertools.product([0, 1], repeat=len(truth.coding))))
    i, j = np.triu_indices(states.shape[1], 1)
    mass = np.exp(np.hstack([states, states[:, i] * states[:, j]]) @ truth.theta)
    rng, covered, statuses = np.random.default_rng(seed), [], []
    with warnings.catch_warnings(action="ignore", category=ebm.FitWarning):
        for _ in range(datasets):
            result = ebm.fit(truth.model, rng.choice(states, truth.n, p=mass / mass.sum()))
            lower, upper = result.conf_int().T
            covered.append((lower <= truth.theta) & (truth.theta <= upper) & result.converged)
            statuses.append(result.status)
    return np.array(covered), np.array(statuses)


def coverage():
    covered, statuses = simulate(shared_data("scotus_rehnquist.csv"), 1000)
    detail = (
        f"{dict(Counter(statuses.tolist()))}; {100 * covered[statuses == 'converged'].mean():.2f} among the converged"
    )
    report("scotus_rehnquist, % covered, failed fits as misses", 100 * covered.mean(), least=93, most=97, detail=detail)
