"""Fitting an Ising model and its standard errors, against scikit-learn, NumPy and the import of JAX."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import ebmjax as ebm

from .common import interleaved, ising100, peak_gb, report, shared_data


def nodewise_sklearn(x):
    """At its best: centred columns, one BLAS thread, no copy of the table per node, and its default tolerance."""
    from sklearn import config_context
    from sklearn.linear_model import LogisticRegression
    from threadpoolctl import threadpool_limits

    centred = x - x.mean(axis=0)
    with threadpool_limits(1), config_context(assume_finite=True), warnings.catch_warnings(action="ignore"):
        for i in range(x.shape[1]):
            own = centred[:, i].copy()
            centred[:, i] = 0
            LogisticRegression(C=np.inf).fit(centred, x[:, i])
            centred[:, i] = own


def fit():
    x, imported = ising100(), ebm.fit  # neither library's import is timed
    start = time.perf_counter()
    result = imported("ising", x)
    cold = time.perf_counter() - start
    single = ebm.fit("ising", x, dtype="float32")
    runs = [partial(ebm.fit, "ising", x, dtype=dtype) for dtype in ("float64", "float32")]
    ours, quick, theirs = interleaved(7, *runs, lambda: nodewise_sklearn(x))
    detail = f"{ours:.2f} s warm ({cold:.1f} s cold, {result.evaluations} evaluations) against {theirs:.2f} s"
    report("ising100, times faster than scikit-learn", theirs / ours, least=5, detail=detail)
    report("the same with compilation", theirs / cold)
    report("the same, warm, in float32", theirs / quick, least=10, detail=f"{quick:.2f} s")
    optimum = ebm.fit("ising", x, init=result, optimizer="newton")
    distance = np.max(abs(np.array([result.theta, single.theta]) - optimum.theta) / optimum.se)
    report("ising100, largest distance of either from the optimum in standard errors", distance, most=0.05)


def multilinear():
    import jax
    import jax.numpy as jnp

    x, upper = ising100(), np.triu_indices(100, 1)

    def energy(params, x):
        return -x @ params[0] - x @ jnp.zeros((100, 100)).at[upper].set(params[1]) @ x

    models = [ebm.Ising(100), ebm.Model(energy, (np.zeros(100), np.zeros(4950)), [2] * 100, multilinear=True)]
    with jax.enable_x64(True):
        theta, rows = jnp.asarray(np.random.default_rng(0).normal(0, 0.1, 5050)), jnp.asarray(x)

        def evaluation(model):
            compiled = jax.jit(jax.value_and_grad(lambda t, x: ebm.criterion(model, "pl", model.unflatten(t), x)))
            compiled(theta, rows)
            return lambda: jax.block_until_ready(compiled(theta, rows))

        built_in, users = interleaved(21, *map(evaluation, models))
    detail = f"{1e3 * users:.0f} ms against {1e3 * built_in:.0f} ms"
    report("multilinear=True, criterion and gradient over the built-in's", users / built_in, most=3, detail=detail)


def errors():
    x = ising100()
    assert np.isfinite(ebm.fit("ising", x).se).all()
    memory = peak_gb()
    scores = np.random.default_rng(0).normal(size=(20_000, 5050))
    fits = [ebm.fit("ising", x) for _ in range(3)]
    ours, numpy = interleaved(3, lambda: fits.pop().se, lambda: scores.T @ scores)
    detail = f"{ours:.1f} s against {numpy:.1f} s"
    report("ising100, 5,050 standard errors over NumPy's GᵀG", ours / numpy, most=2, detail=detail)
    fit = ebm.fit("ising", x)
    (errors_alone,), (intervals,) = interleaved(1, lambda: fit.se), interleaved(1, fit.conf_int)
    print(f"       p-values and intervals then take {intervals:.1f} s more, after {errors_alone:.1f} s for the errors")
    report("ising100, peak GB of the fit and its standard errors", memory, most=3)


def process():
    command = [Path(sys.executable).with_name("ebmjax"), "fit", shared_data("adhd_items.csv")]
    with tempfile.TemporaryDirectory() as folder:
        runs = [
            partial(subprocess.run, arguments, env=os.environ | settings, check=True, capture_output=True)
            for arguments, settings in [
                (command, {"XDG_CACHE_HOME": folder}),
                (command, {"JAX_ENABLE_COMPILATION_CACHE": "false"}),
                ([sys.executable, "-c", "import jax, optax"], {}),
            ]
        ]
        runs[0]()
        cached, fresh, imports = interleaved(9, *runs)
    for kind, ours, most in [("with its cache", cached, 2), ("with no cache", fresh, 3)]:
        what, detail = f"`ebmjax fit adhd_items.csv` {kind}", f"{ours:.1f} s against {imports:.1f} s"
        report(f"{what}, over importing jax and optax", ours / imports, most=most, detail=detail)
