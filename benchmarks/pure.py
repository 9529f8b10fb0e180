"""The pure `solve`, against `fit`, and the gradient of Σ in an estimator."""

import time

import jax
import jax.numpy as jnp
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


def component_weights():
    """The 108 components are the sites and the edges of a 6 × 6 torus. The first call's time includes compilation."""
    edges = [(6 * r + c, 6 * ((r + dr) % 6) + (c + dc) % 6) for r, c in np.ndindex(6, 6) for dr, dc in [(0, 1), (1, 0)]]
    model = ebm.Ising(36, graph=edges, tied=True)
    theta = np.array([-2.0, 1.0], np.float32)
    draws = ebm.sample(model, theta, 4096, progress=False)
    blocks = ebm.neighborhoods.blocks([[site] for site in range(36)] + edges)

    def gradient_of(estimator_at):
        def log_det(argument):
            return jnp.linalg.slogdet(ebm.population_covariance(model, estimator_at(argument), theta, draws=draws))[1]

        return jax.jit(jax.grad(log_det))

    def scaled_log(log_r, scale):
        return scale * log_r

    by_weights = gradient_of(lambda weights: ebm.Estimator(blocks, jnp.log, weights=weights))
    by_transfer = gradient_of(lambda scale: ebm.Estimator(blocks, ebm.Transfer(scaled_log, (scale,), "log_r")))
    calls = (lambda: by_weights(jnp.ones(108)).block_until_ready(), lambda: by_transfer(1.0).block_until_ready())
    first = interleaved(1, *calls)
    warm = interleaved(5, *calls)
    detail = f"{first[0]:.1f} s against {first[1]:.1f} s; warm {warm[0]:.2f} s against {warm[1]:.2f} s"
    report("first gradient in 108 weights, over that in one transfer", first[0] / first[1], most=2, detail=detail)
