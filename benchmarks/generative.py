"""Generative fits of sequence families, judged by fresh chains, and the speed of a sweep."""

import os
import subprocess
import time

import jax
import jax.numpy as jnp
import numpy as np

import ebmjax as ebm

from .common import interleaved, report, shared_data
from .images import alike_model
from .structure import torus


def fitted(name, **options):
    start = time.perf_counter()
    result = ebm.contacts(shared_data(name), estimator="sml", progress=False, **options)
    return result, time.perf_counter() - start


def judged(name, least):
    """By 10,000 chains from random starts, after 2,000 sweeps."""
    result, seconds = fitted(name)
    check = result.check(shared_data(name), 10_000, sweeps=2000, seed=1)
    detail = f"{result.status} in {result.fit.steps} steps and {seconds:.0f} s. {check.in_words()} {check.notes}"
    report(f"{name}, r of fresh draws", check.correlations["two-point"]["draws"], least=least, detail=detail)


def rna():
    judged("RF00379.fasta", 0.95)


def chorismate():
    judged("chorismate.fasta", 0.90)


def mutants():
    """sml is stopped early, since on a CPU each of its steps takes seconds."""
    import pandas as pd

    measured = pd.read_csv(shared_data("BLAT_ECOLX_mutants.csv")).set_index("mutant")["fitness"]
    for options in ({"l2": 16.2, "gaps": "ignore", "dtype": "float32"}, {"estimator": "sml", "max_steps": 100}):
        start = time.perf_counter()
        result = ebm.contacts(shared_data("BLAT_ECOLX.a2m"), focus="BLAT_ECOLX", **options)
        detail = f"{result.status} in {result.fit.steps} steps and {time.perf_counter() - start:.0f} s"
        both = pd.concat([measured, result.score_mutations()], axis=1).dropna()
        what = f"BLAT_ECOLX by {result.fit.settings['estimator']}, Spearman of {len(both):,} mutants"
        report(what, both.corr("spearman").iloc[0, 1], detail=detail)


def adabmdca():
    """`ADABMDCA_PYTHON` names an interpreter that has adabmDCA 1.0.0."""
    result, ours = fitted("RF00379.fasta")
    if not (python := os.environ.get("ADABMDCA_PYTHON")):
        print(f"       ours takes {ours:.0f} s. Set ADABMDCA_PYTHON to compare it with adabmDCA.")
        return
    on_gpu = jax.default_backend() == "gpu"
    settings = "" if on_gpu else ", n_chains=2000, target_pearson=0.8, device='cpu'"
    code = (
        "import sys, time, types; sys.modules['wandb'] = types.ModuleType('wandb'); from adabmDCA import train_model; "
        f"start = time.perf_counter(); train_model({str(shared_data('RF00379.fasta'))!r}, alphabet='rna'{settings}); "
        "print(time.perf_counter() - start)"
    )
    theirs = float(subprocess.run([python, "-c", code], check=True, capture_output=True).stdout.split()[-1])
    detail = f"{result.status} in {ours:.0f} s with compilation, against {theirs:.0f} s"
    report(f"RF00379, adabmDCA to r = {0.95 if on_gpu else 0.8} over ours", theirs / ours, least=1, detail=detail)
    if on_gpu:
        report("the same, warm", theirs / fitted("RF00379.fasta")[1], least=10)


def swept(model, theta, chains):
    """Twenty sweeps of `gibbs_step`, compiled."""

    def sweep(key, x):
        return jax.vmap(lambda key, x: ebm.gibbs_step(model, theta, key, x))(jax.random.split(key, chains), x)

    return twenty(sweep, jnp.zeros((chains, len(model.sizes))))


def twenty(sweep, x):
    run = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda t, x: sweep(jax.random.key(t), x), x))
    (first,) = interleaved(1, lambda: run(x).block_until_ready())
    return first, lambda: run(x).block_until_ready()


def sweeps():
    def by_hand(key, x):
        for colour, own in enumerate(jax.random.split(key)):
            near = sum(jnp.roll(x, shift, axis) for shift in (1, -1) for axis in (1, 2))
            new = jax.random.uniform(own, x.shape) < jax.nn.sigmoid(0.5 * near - 1)
            x = jnp.where(np.indices((64, 64)).sum(axis=0) % 2 == colour, new.astype(x.dtype), x)
        return x

    _, baseline = twenty(by_hand, jnp.zeros((100, 64, 64)))
    lattices = {"built-in": ebm.Ising(64**2, graph=torus(64), tied=True), "a user's": alike_model(64, 2)}
    for name, model in lattices.items():
        first, run = swept(model, jnp.array([-1.0, 0.5]), 100)
        ours, theirs = interleaved(5, run, baseline)
        detail = f"{1000 * ours:.0f} ms ({first:.1f} s at first) against {1000 * theirs:.0f} ms"
        report(f"{name} 64 × 64 lattice, over two colours by hand", ours / theirs, most=5, detail=detail)

    model = ebm.Potts([21] * 159, gauge="full")
    theta, chains = (
        np.random.default_rng(0).normal(0, 0.05, model.size),
        1024 if jax.default_backend() == "cpu" else 10_000,
    )
    first, warm = (
        interleaved(1, lambda: ebm.sample(model, theta, chains, chains=chains, sweeps=200, thin=1))[0] for _ in range(2)
    )
    report(
        "159 × 21, µs for a sweep of one chain",
        1e6 * warm / 201 / chains,
        detail=f"{warm:.1f} s; {first:.1f} s at first",
    )
