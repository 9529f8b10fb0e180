"""Rows with very many sites, beside hand-written loops over their neighbors. Each runs in a process of its own."""

import multiprocessing
import time

import jax
import jax.numpy as jnp
import numpy as np

import ebmjax as ebm

from .common import peak_gb, report

NODES = 205
DECAY = 0.25
SITES = 10_000


def network():
    """The ties of a sparse network of friends in groups of eight, and its statistics: edges and shared partners."""
    group = np.arange(NODES) // 8
    ties = np.random.default_rng(0).random((NODES, NODES)) < np.where(group[:, None] == group, 0.3, 0.5 / NODES)
    pairs = np.triu_indices(NODES, 1)

    def statistics(x):
        upper = jnp.zeros((NODES, NODES), x.dtype).at[pairs].set(x)
        a = upper + upper.T
        weights = 1 - jnp.exp(np.log1p(-np.exp(-DECAY)) * (a @ a)[pairs])
        return jnp.stack([x.sum(), np.exp(DECAY) * x @ weights])

    return ties[pairs].astype(int), statistics


def network_by_library():
    x, statistics = network()
    model = ebm.LogLinear(statistics, [2] * len(x))
    return lambda: ebm.fit(model, x[None], covariance=False, progress=False).theta


def network_by_hand():
    jax.config.update("jax_enable_x64", True)
    x, statistics = network()

    @jax.jit
    def tabulate(x):
        flipped = jax.lax.map(lambda i: statistics(x.at[i].set(1 - x[i])), jnp.arange(len(x)), batch_size=4)
        return flipped - statistics(x)

    def fit():
        changes = np.asarray(tabulate(x.astype(float)))
        theta = np.zeros(2)
        for _ in range(30):
            p = 1 / (1 + np.exp(-changes @ theta))
            theta -= np.linalg.solve(changes.T * (p * (1 - p)) @ changes, p @ changes)
        return theta

    return fit


def perceptron():
    rng = np.random.default_rng(0)
    params = jnp.asarray(rng.normal(size=(SITES, 32)) / 100), jnp.asarray(rng.normal(size=32))
    return (lambda p, x: jnp.tanh(x @ p[0]) @ p[1]), params, rng.integers(0, 2, (4, SITES))


def perceptron_by_library():
    energy, params, x = perceptron()
    model = ebm.Model(energy, params, [2] * SITES, derive=False)
    gradient = jax.jit(jax.grad(lambda p: ebm.loss(model, "pl", p, x).mean()))
    return lambda: np.asarray(gradient(params)[1])


def perceptron_by_hand():
    energy, params, x = perceptron()

    def row_loss(p, x):
        flipped = jax.checkpoint(lambda i: energy(p, jnp.where(jnp.arange(SITES) == i, 1 - x, x)))
        return jax.nn.softplus(energy(p, x) - jax.lax.map(flipped, jnp.arange(SITES), batch_size=100)).mean()

    gradient = jax.jit(jax.grad(lambda p: jax.vmap(row_loss, (None, 0))(p, x.astype(np.float32)).mean()))
    return lambda: np.asarray(gradient(params)[1])


def timed(make, calls):
    """The result, the seconds of the first call, the median of the later ones, and the process's peak memory."""
    work = make()
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return result, times[0], np.median(times[1:]), peak_gb()


def compare(what, by_library, by_hand, calls, most_ratio=np.inf):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        result, first, warm, memory = pool.apply(timed, (by_library, calls))
        expected, first_by_hand, warm_by_hand, memory_by_hand = pool.apply(timed, (by_hand, calls))
    for call, ours, theirs in [("first call", first, first_by_hand), ("warm", warm, warm_by_hand)]:
        detail = f"{ours:.2f} s against {theirs:.2f} s"
        report(f"{what}, {call}, over the hand-written time", ours / theirs, most=most_ratio, detail=detail)
    report(f"{what}, peak GB", memory, most=1.5, detail=f"By hand {memory_by_hand:.2f}")
    report(f"{what}, largest difference", abs(result - expected).max(), most=1e-5)


def large_network():
    compare(f"pl on {NODES} nodes with shared partners", network_by_library, network_by_hand, 2, most_ratio=2)


def long_row():
    compare(f"A perceptron's gradient on {SITES:,} sites, no shortcut", perceptron_by_library, perceptron_by_hand, 4)
