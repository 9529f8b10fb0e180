"""Reference checks and timings on the device that JAX finds. The targets are for an NVIDIA H100 or H200."""

import itertools
import os
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import ebmjax as ebm
from ebmjax.fitting import problem

from .common import interleaved, ising100, report, shared_data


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


def timed(what, work, warm_target=np.inf, first_target=np.inf, repeats=5):
    """Report the first call and the median of later ones. Give the result and that median."""
    start, result = time.perf_counter(), work()
    report(f"{what}, first call, s", time.perf_counter() - start, most=first_target)
    (warm,) = interleaved(repeats, work)
    report(f"{what}, warm, s", warm, most=warm_target)
    return result, warm


def over_products(what, fit, seconds, rows, features):
    """The fit's time over that of its evaluations' two dense products alone, at the full precision of its dtype."""
    with jax.enable_x64(fit.settings["dtype"] == "float64"), jax.default_matmul_precision("highest"):
        z, w = (jax.random.normal(jax.random.key(0), (n, features)) for n in (rows, features))
        products = jax.jit(lambda z, w: jnp.dot(z.T, z @ w), compiler_options={"xla_gpu_enable_triton_gemm": False})
        (bare,) = interleaved(5, lambda: products(z, w).block_until_ready())
    detail = f"{fit.evaluations} evaluations, and {1000 * bare:.1f} ms for the products of one"
    report(f"{what}, over its bare products", seconds / (fit.evaluations * bare), detail=detail)


def against_float64(what, single, double):
    """For the three estimates that differ most."""
    differences = abs(single.theta - double.theta)
    worst = np.argsort(differences)[-3:]
    matrix = np.zeros((3, len(differences)))
    matrix[range(3), worst] = 1
    errors = ebm.contrasts(double, matrix).se
    report(f"{what}, off float64's in standard errors", np.max(differences[worst] / errors), most=0.01)


def dhfr():
    def contacts(dtype="float32"):
        result = ebm.contacts(shared_data("DHFR.a2m"), focus="DYR_ECOLI", l2=16, dtype=dtype, progress=False)
        return result.scores, result

    (_, result), warm = timed("contacts, DHFR", contacts, 0.4, 6)
    over_products("contacts, DHFR", result.fit, warm, np.count_nonzero(result.counts), 21 * len(result.positions))
    against_float64("contacts, DHFR", result.fit, contacts("float64")[1].fit)


def host():
    """The calling thread's processor time, which leaves out the device's work. A CPU takes an accelerator's route."""
    problem.prepares_on_device = lambda model: True
    alignment, seconds = ebm.read_alignment(shared_data("DHFR.a2m"), focus="DYR_ECOLI"), []
    for _ in range(4):
        start = time.thread_time()
        assert np.isfinite(ebm.contacts(alignment, l2=16, dtype="float32", progress=False).scores).all()
        seconds.append(time.thread_time() - start)
    report("contacts, DHFR, the host's own work once the file is read, s", np.median(seconds[1:]))


def lactamase():
    path = shared_data("BLAT_ECOLX.a2m")
    command = [sys.executable, "-m", "ebmjax", "contacts", path, "--dtype", "float32"]
    with tempfile.TemporaryDirectory() as cache:
        for state, target in [("without", 10), ("with", 5)]:
            start = time.perf_counter()
            subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": cache}, check=True, capture_output=True)
            report(f"ebmjax contacts, BLAT_ECOLX, {state} its cache, s", time.perf_counter() - start, most=target)

    def contacts():
        result = ebm.contacts(path, dtype="float32", progress=False)
        return result.scores, result

    (_, result), warm = timed("contacts, BLAT_ECOLX", contacts, 1)
    over_products("contacts, BLAT_ECOLX", result.fit, warm, np.count_nonzero(result.counts), 21 * len(result.positions))


def ising1000():
    x, what = ising100(100_000, 1000, sweeps=2), "Ising, 1,000 × 100,000"
    fit, warm = timed(what, lambda: ebm.fit("ising", x, dtype="float32", progress=False), 0.6)
    over_products(what, fit, warm, *x.shape)
    against_float64(what, fit, ebm.fit("ising", x, progress=False))


def errors():
    x = ising100()
    timed("ising100 with its errors, float64", lambda: ebm.fit("ising", x, progress=False).se, 0.3)
    fit, warm = timed("ising100 alone", lambda: ebm.fit("ising", x, progress=False))
    over_products("ising100 alone", fit, warm, *x.shape)
    timed("ising100 with its intervals", lambda: ebm.fit("ising", x, progress=False).conf_int(), repeats=1)


def simulation():
    model, rng = ebm.Ising(30), np.random.default_rng(0)
    theta = rng.normal(0, 0.2, model.size)
    what = "simulate, 1,000 tables of Ising(30) and 2,000 rows, float64"
    result, _ = timed(what, lambda: ebm.simulate(model, "pl", theta, 2000, progress=False), 5, repeats=1)
    report("Their coverage", result.coverage.mean(), least=0.93, most=0.97, detail=f"{result.failed.sum()} failed")


def others():
    long, small = np.tile(ising100(), (25, 1)), ising100(1000, 15)
    timed("ising100 streamed, 500,000 rows", lambda: ebm.fit("ising", ebm.stream(long), progress=False), repeats=1)
    timed("1,000 bootstrap fits", lambda: ebm.bootstrap(ebm.fit("ising", small), progress=False).se, repeats=1)
    machine, thetas = ebm.ThreeSiteMachine(), np.random.default_rng(0).normal(size=(1_000_000, 6))
    timed("A sweep of a million models", lambda: ebm.sweep(machine, ["ml", "pl", "rm"], thetas, progress=False))


def accuracy():
    print(f"{jax.devices()[0].device_kind} beside {os.cpu_count()} CPU cores, JAX {jax.__version__}", flush=True)
    checks(["float32"] if jax.default_backend() == "tpu" else ["float64", "float32"])


WORK = {work.__name__: work for work in (accuracy, dhfr, host, lactamase, ising1000, errors, simulation, others)}


def device():
    """Each part has a process of its own, so that its first call finds nothing compiled and the device free."""
    backend = subprocess.check_output([sys.executable, "-c", "import jax; print(jax.default_backend())"], text=True)
    for name in ["accuracy", "host"] if backend.strip() == "cpu" else WORK:
        subprocess.run([sys.executable, "-m", __name__, name], check=True)


if __name__ == "__main__":
    if sys.argv[1] != "lactamase":  # whose commands need the device's memory
        jax.devices()
    WORK[sys.argv[1]]()
