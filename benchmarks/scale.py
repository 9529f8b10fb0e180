"""Protein families against plmc's results, and a table that is larger than its share of memory."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import ebmjax as ebm
from ebmjax.analysis.proteins.sequence_weights import identity_weights
from ebmjax.engine.objective import Objective
from ebmjax.runtime.progress import Progress

from .common import interleaved, ising100, peak_gb, protein_family, report, shared_data


def evaluation(fit):
    """The criterion and its gradient, just as the fit's solver computes them."""
    objective, compiled = fit.errors.sandwich.fitted.objective, jax.jit(Objective.value_and_gradient)
    theta = jnp.asarray(fit.theta, fit.settings["dtype"])
    compiled(objective, theta)
    return lambda: jax.block_until_ready(compiled(objective, theta))


def agreement(result, name):
    reference = np.loadtxt(
        shared_data(name).parent.parent / "reference" / f"{name.split('.')[0]}.plmc_couplings.txt", usecols=5
    )
    return np.corrcoef(reference, result.scores[np.triu_indices(len(result.scores), 1)])[0, 1]


def protein():
    alignment, start = ebm.read_alignment(shared_data("1atzA.fas")), time.perf_counter()
    result = ebm.contacts(alignment, l2=16, progress=False)
    detail = f"{time.perf_counter() - start:.1f} s with compilation; objective {result.fit.objective:.1f}"
    report("1atzA, evaluations", result.fit.evaluations, most=30, detail=detail)
    report("1atzA, objective over plmc's, less 1", result.fit.objective / 91299.2 - 1, most=1e-4)
    report("1atzA, correlation with plmc's scores", agreement(result, "1atzA.fas"), least=0.999)
    with jax.enable_x64(result.fit.settings["dtype"] == "float64"):
        z = jnp.asarray(np.eye(21)[alignment.x].reshape(len(alignment.x), -1))
        w, dense = jnp.asarray(np.random.default_rng(0).normal(size=(1575, 1575))), jax.jit(lambda z, w: z.T @ (z @ w))
        dense(z, w)
        ours, products = interleaved(7, evaluation(result.fit), lambda: dense(z, w).block_until_ready())
    detail = f"{ours:.2f} s against {products:.2f} s"
    report("1atzA, an evaluation over its two dense products", ours / products, most=1.3, detail=detail)


def plmc():
    """Whole processes. plmc stops at the iteration where it first reaches our objective, which a longer run finds."""
    if not shutil.which("plmc"):
        return print("skipped: put plmc on PATH")
    path, run = shared_data("1atzA.fas"), partial(subprocess.run, check=True, capture_output=True, text=True)
    uncached = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    ours = partial(run, [sys.executable, "-m", "ebmjax", "contacts", path, "--l2", "16", "--json"], env=uncached)

    def theirs(iterations):
        return run(["plmc", "-le", "16", "-lh", "0.01", "-m", str(iterations), path])

    objective = json.loads(ours().stdout)["objective"]
    steps = [line.split() for line in theirs(300).stderr.splitlines() if re.match(r"\d+\t", line)]
    iterations = next(int(step[0]) for step in steps if float(step[3]) <= objective)
    quick, slow = interleaved(3, ours, partial(theirs, iterations))
    detail = f"{quick:.1f} s with no cache, against {slow:.1f} s for {iterations} iterations"
    report("ebmjax contacts 1atzA.fas, times faster than plmc", slow / quick, least=5, detail=detail)


def dhfr():
    """Gaps as a state give the larger model. plmc's reference ignores them."""
    path = shared_data("DHFR.a2m")
    size = ebm.contacts(path, focus="DYR_ECOLI", l2=16, progress=False).fit.model.size
    report("DHFR, peak GB", peak_gb(), most=3, detail=f"{size:,} parameters")
    result = ebm.contacts(path, focus="DYR_ECOLI", gaps="ignore", l2=16, progress=False)
    report("DHFR, correlation with plmc's scores", agreement(result, "DHFR.a2m"), least=0.98)


def long_protein(columns):
    """A default fit of 1,000 sequences, and its scores."""
    start = time.perf_counter()
    result = ebm.contacts(protein_family(1000, columns), progress=False)
    assert result.converged and np.isfinite(result.scores).all()
    fit = result.fit
    return fit.model.size, f"{fit.evaluations} evaluations in {time.perf_counter() - start:.0f} s"


def columns300():
    size, detail = long_protein(300)
    report("300 columns, the process's peak bytes a parameter", 1e9 * peak_gb() / size, most=150, detail=detail)


def columns500():
    _, detail = long_protein(500)
    report("500 columns, peak GB", peak_gb(), most=9, detail=detail)


def reweighting():
    """All the pairs' identities at once would take 40 GB."""
    x, start = ebm.read_alignment(protein_family(100_000, 30)).x, time.perf_counter()
    weights = identity_weights(x, 0.8, Progress(False))
    expected = [1 / np.sum((x == row).sum(axis=1) >= 24) for row in x[::1000]]
    assert weights[::1000].tolist() == expected
    detail = f"{time.perf_counter() - start:.0f} s"
    report("Reweighting 100,000 sequences of 30 columns, peak GB", peak_gb(), most=1, detail=detail)


def contrast():
    fit = ebm.contacts(shared_data("1atzA.fas"), l2=16, progress=False).fit
    name, start = fit.names[1575 + int(np.argmax(fit.params.couplings))], time.perf_counter()
    found = ebm.contrasts(fit, name)
    detail = f"{name} = {found.theta[0]:.3f} ± {found.se[0]:.3f} in {time.perf_counter() - start:.0f} s"
    report("1atzA, peak GB with one standard error", peak_gb(), most=3, detail=detail)


def streaming():
    """Memory is the process's anonymous pages, which leave out mapped files. It is read from Linux's /proc."""
    peak, done = [0.0], threading.Event()

    def watch():
        while not done.wait(0.01):
            status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
            peak[0] = max(peak[0], int(status["RssAnon"].split()[0]) * 1024 / 1e9)

    with tempfile.TemporaryDirectory() as folder:
        x = np.lib.format.open_memmap(Path(folder, "x.npy"), "w+", np.int8, (2_000_000, 100))
        x.reshape(10, -1, 100)[:] = ising100(200_000)
        threading.Thread(target=watch, daemon=True).start()
        start = time.perf_counter()
        large = ebm.fit("ising", x, progress=False)
        seconds, small = time.perf_counter() - start, ebm.fit("ising", x[:200_000], progress=False)
        done.set()
        with jax.enable_x64(True):
            long, short = interleaved(5, evaluation(large), evaluation(small))
    assert large.converged and abs(large.theta - small.theta).max() < 1e-3
    detail = f"{long:.2f} s against {short:.3f} s; the whole fit takes {seconds:.0f} s"
    report("a pass over 2,000,000 mapped rows, over one of 200,000", long / short, most=11, detail=detail)
    report("peak GB outside the mapping", peak[0], most=1)
