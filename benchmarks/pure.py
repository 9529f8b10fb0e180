"""The pure `solve`, against `fit`."""

import time

import jax
import numpy as np

import ebmjax as ebm

from .common import interleaved, ising100, peak_gb, report


def first_call(function):
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - start


def mapped():
    jax.config.update("jax_enable_x64", True)
    model, tables = ebm.Ising(10), ising100(200 * 1000, 10).reshape(200, 1000, 10)
    solve_all = jax.jit(jax.vmap(lambda x: ebm.solve(model, "pl", model.params, x).theta))

    def one_by_one():
        return [ebm.fit(model, x).theta for x in tables]

    found, first = first_call(lambda: solve_all(tables))
    expected, first_loop = first_call(one_by_one)
    ours, loop = interleaved(3, lambda: solve_all(tables).block_until_ready(), one_by_one)
    report("largest difference from fit", float(abs(found - np.array(expected)).max()), most=1e-7)
    detail = f"{ours:.2f} s against {loop:.2f} s; first calls {first:.1f} s and {first_loop:.1f} s"
    print(f"       200 mapped solves, times faster than a loop of fits: {loop / ours:.2g}. {detail}")


def implicit():
    jax.config.update("jax_enable_x64", True)
    model, (training, held_out) = ebm.Ising(100), ising100(40_000).reshape(2, 20_000, 100)

    def score(l2, x):
        return ebm.criterion(model, "pl", ebm.solve(model, "pl", model.params, x, l2=l2).params, held_out)

    value, slope = jax.jit(score), jax.jit(jax.grad(score))
    found, first = first_call(lambda: slope(1.0, training))
    expected = (value(1.01, training) - value(0.99, training)) / 0.02
    report("relative error of the derivative in l2", float(abs(found / expected - 1)), most=1e-4)
    solve = jax.jit(lambda x: ebm.solve(model, "pl", model.params, x, l2=1.0, tol=1e-7))

    def fit():
        return ebm.fit(model, training, l2=1, tol=1e-7)

    assert solve(training).converged and fit().converged
    solving, differentiating, fitting = interleaved(
        3,
        lambda: jax.block_until_ready(solve(training)),
        lambda: slope(1.0, training).block_until_ready(),
        fit,
    )
    report("time of a jitted solve over a warm fit's, at the same tolerance", solving / fitting, most=1.5)
    print(f"       solve {solving:.1f} s, with its gradient {differentiating:.1f} s ({first:.1f} s at first)")
    print(f"       fit {fitting:.1f} s; peak memory {peak_gb():.2f} GB")
