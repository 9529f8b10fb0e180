"""Sweeps and exact covariances, against NumPy written for the one model, and against scikit-learn."""

import itertools
import time
import warnings
from functools import partial

import numpy as np

import ebmjax as ebm

from .common import interleaved, peak_gb, report

ESTIMATORS = ["ml", "pl", "rm"]
STATES = np.array(list(itertools.product([0, 1], repeat=3)))
FEATURES = np.eye(8)[:, [0, 4, 2, 1, 6, 5]]  # §5.1's states 000, 100, 010, 001, 110 and 101
GAPS = FEATURES[:, None] - FEATURES[np.arange(8)[:, None] ^ [4, 2, 1]]  # each log-odds' gradient, [8, 3, 6]
GAP_PRODUCTS = (GAPS[..., None] * GAPS[..., None, :]).reshape(24, 36)


def three_site_numpy(w):
    """log det Σ of the three estimators, for one W or a batch, by the well-specified formulas."""
    mass = np.exp(w @ FEATURES.T)
    p = mass / mass.sum(axis=-1, keepdims=True)
    mean = p @ FEATURES
    result = [-np.linalg.slogdet(mean[..., None] * (np.eye(6) - mean[..., None, :]))[1]]
    s = 1 / (1 + np.exp(w @ GAPS.reshape(24, 6).T))
    spread = (np.eye(8)[:, None, :, None] * GAPS[:, :, None]).reshape(24, 48)
    for slope in (s, 2 * s * s * (1 - s)):
        scores = (slope @ spread).reshape(*w.shape[:-1], 8, 6)
        h = ((np.repeat(p, 3, axis=-1) * slope * s) @ GAP_PRODUCTS).reshape(*w.shape[:-1], 6, 6)
        result.append(np.linalg.slogdet(scores.mT @ (p[..., None] * scores))[1] - 2 * np.linalg.slogdet(h)[1])
    return np.stack(result, axis=-1)


def sweep():
    model, thetas = ebm.ThreeSiteMachine(), np.random.default_rng(0).normal(size=(1_000_000, 6))
    start = time.perf_counter()
    result = ebm.sweep(model, ESTIMATORS, thetas, progress=False)
    cold = time.perf_counter() - start
    report("a million models, peak GB", peak_gb(), most=1.5)

    def vectorised():
        return np.concatenate([three_site_numpy(part) for part in np.split(thetas, 500)])

    ours, by_hand, loop = interleaved(
        3,
        lambda: ebm.sweep(model, ESTIMATORS, thetas, progress=False),
        vectorised,
        lambda: [three_site_numpy(w) for w in thetas[:10_000]],
    )
    report("their largest difference from NumPy", abs(result.log_det - vectorised()).max(), most=1e-8)
    detail = f"{ours:.2f} µs a model ({cold:.2f} with compilation) against {100 * loop:.0f} µs"
    report("times faster than a NumPy loop", 100 * loop / ours, least=50, detail=detail)
    report("times faster than vectorised NumPy", by_hand / ours, least=1, detail=f"{by_hand:.2f} µs a model")


def random_ising(d):
    rng = np.random.default_rng(0)
    couplings = np.triu(rng.normal(0, 0.5, (d, d)), 1)
    fields = -(couplings + couplings.T).sum(axis=1) / 2 + rng.normal(0, 0.3, d)
    return np.concatenate([fields, couplings[np.triu_indices(d, 1)]])


def liblinear(tables):
    from sklearn import config_context
    from sklearn.linear_model import LogisticRegression

    with config_context(assume_finite=True), warnings.catch_warnings(action="ignore"):
        for x in tables:
            for i in range(x.shape[1]):
                LogisticRegression(C=1e6, solver="liblinear").fit(np.delete(x, i, axis=1), x[:, i])


def simulate():
    model, theta = ebm.Ising(10), random_ising(10)
    tables = ebm.sample(model, model.unflatten(theta), 2_000_000).reshape(2000, 1000, 10).astype(float)

    def run():
        return ebm.simulate(model, "pl", theta, 1000, datasets=2000, progress=False)

    result = run()
    ours, theirs = interleaved(3, run, lambda: liblinear(tables))
    detail = f"{ours:.2f} s with draws and errors, {result.failed.sum()} failed, against {theirs:.1f} s for fits alone"
    report("2,000 fits, times faster than liblinear", theirs / ours, least=15, detail=detail)


def ising_numpy(theta, d):
    """Σ of the three estimators, with H by per-site blocks."""
    i, j = np.triu_indices(d, 1)
    x = np.indices([2] * d, float).reshape(d, -1)  # a row per site, so that gathers copy whole rows
    features = np.vstack([x, x[i] * x[j]])
    mass = np.exp(theta @ features)
    p = mass / mass.sum()
    centred = (features - (features @ p)[:, None]) * np.sqrt(p)
    sigmas = [np.linalg.inv(centred @ centred.T)]
    place = np.diag(np.arange(d))
    place[i, j] = place[j, i] = np.arange(d, len(theta))
    sign = 2 * x - 1
    s = 1 / (1 + np.exp(sign * (theta[:d, None] + (theta[place] - np.diag(theta[:d])) @ x)))
    for slope in (s, 2 * s * s * (1 - s)):
        r = sign * slope * np.sqrt(p)
        scores, h = np.vstack([r, r[i] * x[j] + r[j] * x[i]]), np.zeros((len(theta), len(theta)))
        for k in range(d):
            root = np.sqrt(p * slope[k] * s[k])
            z = x * root
            z[k] = root
            h[np.ix_(place[k], place[k])] += z @ z.T
        bread = np.linalg.inv(h)
        sigmas.append(bread @ (scores @ scores.T) @ bread)
    return np.array(sigmas)


def exact():
    model, theta = ebm.Ising(16), random_ising(16)

    def run():
        return np.array([ebm.asymptotics(model, name, theta).sigma for name in ESTIMATORS])

    start = time.perf_counter()
    sigmas = run()
    cold = time.perf_counter() - start
    report("16 variables, peak GB", peak_gb(), most=2)
    report(
        "largest relative difference from NumPy", abs(sigmas - ising_numpy(theta, 16)).max() / sigmas.max(), most=1e-9
    )
    ours, by_hand = interleaved(9, run, lambda: ising_numpy(theta, 16))
    detail = f"{ours:.2f} s ({cold:.1f} s with compilation) against {by_hand:.2f} s"
    report("16 variables, times faster than NumPy", by_hand / ours, least=1, detail=detail)


def many_models(models=100, datasets=100):
    """The time of a fit in a study of Ising(8), over that at one model, which has a tenth as many tables in all."""
    model = ebm.Ising(8)
    thetas = np.random.default_rng(0).normal(0, 0.5, (models, model.size))
    study = partial(ebm.simulate, model, ["pl", "rm", "mpf"], n=[200, 1000, 5000], progress=False)
    calls = (lambda: study(thetas, datasets=datasets), lambda: study(thetas[0], datasets=models * datasets // 10))
    (first_ten,) = interleaved(1, lambda: study(thetas[:10], datasets=datasets))
    memory_for_ten = peak_gb()
    (first,) = interleaved(1, calls[0])
    report("peak GB", peak_gb(), detail=f"{memory_for_ten:.2f} after ten models")
    (first_of_one,) = interleaved(1, calls[1])
    warm, warm_of_one = interleaved(1, *calls)
    detail = (
        f"{warm:.0f} s, against {warm_of_one:.1f} s for a tenth. The first calls took {first_ten:.0f} s for ten "
        f"models, then {first:.0f} s and {first_of_one:.0f} s"
    )
    report("time a fit, over that at one model", warm / (10 * warm_of_one), most=1.3, detail=detail)


def simulated_procedures(datasets=240):
    """`simulate` by nodewise and by lassos, against a loop of `fit` with its intervals, on tables of Ising(8)."""
    model, rng = ebm.Ising(8), np.random.default_rng(0)
    theta = rng.normal(0, 0.8, model.size) * (rng.random(model.size) < 0.4)
    tables = ebm.sample(model, model.unflatten(theta), datasets * 500).reshape(datasets, 500, 8)

    def loop(procedure):
        return [ebm.fit(model, x, procedure, progress=False).conf_int() for x in tables]

    procedures = {"nodewise": "nodewise", "a nodewise lasso": ebm.Lasso("nodewise"), "a joint lasso": ebm.Lasso()}
    for name, procedure in procedures.items():
        run = partial(ebm.simulate, model, procedure, theta, 500, datasets=datasets, progress=False)
        first = interleaved(1, run, partial(loop, procedure))
        ours, looped = interleaved(3, run, partial(loop, procedure))
        detail = f"{ours:.2f} s against {looped:.1f} s. The first calls took {first[0]:.1f} s and {first[1]:.1f} s"
        report(f"{name}, times faster than a loop of fit", looped / ours, least=1, detail=detail)
