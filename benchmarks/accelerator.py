"""Reference checks and timings on the device that JAX finds. The targets are for an NVIDIA H100 or H200."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import jax
import numpy as np

import ebmjax as ebm

from .common import interleaved, ising100, peak_gb, protein_family, report, shared_data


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


def timed(what, work, target=np.inf, first_target=np.inf, repeats=5):
    """Report the first call and the median of later ones, and give the result."""
    start, result = time.perf_counter(), work()
    first = time.perf_counter() - start
    (warm,) = interleaved(repeats, work)
    table_row(what, first, warm, target, first_target)
    return result


def table_row(what, first, warm, target=np.inf, first_target=np.inf):
    """Print one line of the table in docs/benchmarks.md."""
    targets = [(warm, target, ""), (first, first_target, " at first")]
    verdicts = [
        f"{most:g} s{when}: {'met' if took <= most else 'missed'}" for took, most, when in targets if most < np.inf
    ]
    print(f"| {what} | {first:.1f} s | {warm:.{2 if warm < 10 else 1}f} s | {'; '.join(verdicts)} |", flush=True)


def against_float64(what, single, double):
    """For the three estimates that differ most."""
    differences = abs(single.theta - double.theta)
    worst = np.argsort(differences)[-3:]
    matrix = np.zeros((3, len(differences)))
    matrix[range(3), worst] = 1
    errors = ebm.contrasts(double, matrix).se
    report(f"{what}, off float64's in standard errors", np.max(differences[worst] / errors), most=0.01)


def scored(alignment, **options):
    """The scores and the fit's evaluations. The result is let go, since it holds some of the device's memory."""
    result = ebm.contacts(alignment, progress=False, **options)
    assert result.converged, result.notes
    return result.scores, result.fit.evaluations


def dhfr():
    contacts = partial(scored, shared_data("DHFR.a2m"), focus="DYR_ECOLI", l2=16)
    scores, evaluations = timed("`contacts`, DHFR", contacts, 0.4, 6)
    distance = abs(scores - contacts(dtype="float64")[0]).max() / scores.max()
    report("DHFR's scores off float64's, over the top score", distance, most=0.01, detail=f"{evaluations} evaluations")


def lactamase():
    """The first process has no cache of compiled programs, and the later ones have."""
    command = [sys.executable, "-m", "ebmjax", "contacts", shared_data("BLAT_ECOLX.a2m")]
    with tempfile.TemporaryDirectory() as cache:
        run = partial(subprocess.run, command, env=os.environ | {"XDG_CACHE_HOME": cache}, check=True)
        timed("`ebmjax contacts`, BLAT_ECOLX, the whole process", partial(run, capture_output=True), 5, 10, repeats=3)


def long_protein():
    family = protein_family(20_000, 1200)
    _, evaluations = timed("`contacts`, 1,200 columns of 20,000 sequences", partial(scored, family), repeats=1)
    peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 1e9
    detail = f"{peak_gb():.1f} GB on the host; {evaluations} evaluations"
    report("1,200 columns, peak GB on the device", peak, most=60, detail=detail)  # JAX takes 3/4 of a card's 80 GB


def ising1000():
    x, what = ising100(100_000, 1000, sweeps=2), "Ising, 1,000 variables and 100,000 rows, float32"
    fit = timed(what, lambda: ebm.fit("ising", x, dtype="float32", progress=False), 0.6)
    against_float64(what, fit, ebm.fit("ising", x, progress=False))


def errors():
    x = ising100()
    timed("ising100 with its 5,050 errors", lambda: ebm.fit("ising", x, progress=False).se, 0.3)


def simulation():
    model, rng = ebm.Ising(30), np.random.default_rng(0)
    theta = rng.normal(0, 0.2, model.size)
    what = "`simulate`, 1,000 tables of 30 variables and 2,000 rows"
    result = timed(what, lambda: ebm.simulate(model, "pl", theta, 2000, progress=False), 5, repeats=1)
    report("Their coverage", result.coverage.mean(), least=0.93, most=0.97, detail=f"{result.failed.sum()} failed")


def sweeps():
    machine, thetas = ebm.ThreeSiteMachine(), np.random.default_rng(0).normal(size=(1_000_000, 6))
    sweep = partial(ebm.sweep, machine, ["ml", "pl", "rm"], thetas, progress=False)
    timed("`sweep`, a million three-site machines by three estimators", sweep, repeats=3)


def generative():
    path = shared_data("RF00379.fasta")
    result = timed(
        "`contacts` by `sml`, RF00379", lambda: ebm.contacts(path, estimator="sml", progress=False), repeats=1
    )
    correlation = result.check(path, 10_000, sweeps=2000, seed=1).correlations["two-point"]["draws"]
    report("RF00379, r of fresh draws", correlation, least=0.95)


def accuracy():
    print(f"{jax.devices()[0].device_kind} beside {os.cpu_count()} CPU cores, JAX {jax.__version__}", flush=True)
    checks(["float32"] if jax.default_backend() == "tpu" else ["float64", "float32"])


PARTS = (accuracy, dhfr, lactamase, long_protein, ising1000, errors, simulation, sweeps, generative)
WORK = {part.__name__: part for part in PARTS}


def device():
    """Each part has a process of its own, so that its first call finds nothing compiled and the device free."""
    backend = subprocess.check_output([sys.executable, "-c", "import jax; print(jax.default_backend())"], text=True)
    rows, failed = [], []
    for name in ["accuracy"] if backend.strip() == "cpu" else WORK:
        part = subprocess.run([sys.executable, "-m", __name__, name], stdout=subprocess.PIPE, text=True)
        print(part.stdout, end="", flush=True)
        rows += [line for line in part.stdout.splitlines() if line.startswith("|")]
        if part.returncode:
            failed.append(name)
    if rows:
        print("", "| Work | First call | Warm | Target |", "|---|---|---|---|", *rows, sep="\n")
    if failed:
        sys.exit(f"These did not run to their end: {', '.join(failed)}.")


if __name__ == "__main__":
    if sys.argv[1] != "lactamase":  # whose commands need the device's memory
        jax.devices()
    WORK[sys.argv[1]]()
