"""One autologistic model on a sparse map, spelled in several ways, beside the plain sum over its edges."""

import time

import jax.numpy as jnp
import networkx as nx
import numpy as np
from jax.experimental.sparse import BCOO
from jax.scipy.signal import convolve2d
from scipy import sparse

import ebmjax as ebm

from .common import interleaved, report


def grid(side):
    """The adjacency matrix of a square map, and the two ends of each of its edges."""
    adjacency = nx.to_scipy_sparse_array(nx.grid_2d_graph(side, side), dtype=float)
    return adjacency, *sparse.triu(adjacency).nonzero()


def compare_spellings(side, spellings):
    """Fit one map, with errors, by each spelling of its pair statistic. The first spelling is the baseline."""
    z = np.random.default_rng(0).integers(0, 2, (1, side**2))
    results = {}

    def fitter(name):
        model = ebm.Model(lambda p, x: -p[0] * x.sum() - p[1] * spellings[name](x), np.zeros(2), [2] * side**2)

        def run():
            fit = ebm.fit(model, z, progress=False)
            results[name] = np.append(fit.theta, fit.se)

        return run

    baseline, *others = spellings
    fitter(baseline)()  # so that the first spelling does not pay alone for what a process compiles once
    first = []
    runs = [fitter(name) for name in spellings]
    for run in runs:
        start = time.perf_counter()
        run()
        first.append(time.perf_counter() - start)
    warm = interleaved(3, *runs)
    for number, name in enumerate(others, 1):
        what = f"{side**2:,} sites, {name}"
        detail = f"{first[number]:.1f} s against {first[0]:.1f} s; warm, {warm[number]:.2f} s against {warm[0]:.2f} s"
        report(f"{what}, first call over the sum's", first[number] / first[0], most=1.5, detail=detail)
        report(
            f"{what}, largest difference in estimates and errors",
            abs(results[name] - results[baseline]).max(),
            most=1e-6,
        )


def sparse_map():
    adjacency, i, j = grid(55)
    dense = adjacency.toarray()
    spellings = {
        "(x[i] * x[j]).sum()": lambda x: (x[i] * x[j]).sum(),
        "x[i] @ x[j]": lambda x: x[i] @ x[j],
        "x @ A @ x": lambda x: x @ dense @ x / 2,
        "(A * outer(x, x)).sum()": lambda x: (dense * jnp.outer(x, x)).sum() / 2,
    }
    compare_spellings(55, spellings)


def large_sparse_map():
    """Ten times the size, where a dense matrix would take 7 GB."""
    side = 174
    adjacency, i, j = grid(side)

    stored = BCOO.from_scipy_sparse(adjacency.astype(np.float32))
    cross = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0.0]])
    spellings = {
        "(x[i] * x[j]).sum()": lambda x: (x[i] * x[j]).sum(),
        "x[i] @ x[j]": lambda x: x[i] @ x[j],
        "x @ BCOO @ x": lambda x: x @ stored @ x / 2,
        "a convolution": lambda x: x @ convolve2d(x.reshape(side, side), cross, mode="same").ravel() / 2,
    }
    compare_spellings(side, spellings)
