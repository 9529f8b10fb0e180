"""Users' energies, with no hint, beside the built-in model of the same size."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import ebmjax as ebm

from .common import interleaved, ising100, report


def spin_energies():
    first, second = np.triu_indices(100, 1)
    square, listed = (np.zeros(100), np.zeros((100, 100))), (np.zeros(100), np.zeros(4950))

    def matrix(p, x):
        s = 2 * x - 1
        return -s @ p[0] - s @ p[1] @ s / 2

    def upper(p, x):
        return -x @ p[0] - x @ jnp.zeros((100, 100), x.dtype).at[first, second].set(p[1]) @ x

    return {
        "s @ W @ s": (matrix, square),
        "x @ upper(J) @ x": (upper, listed),
        "J @ (x[i] * x[j])": (lambda p, x: -x @ p[0] - p[1] @ (x[first] * x[second]), listed),
        "triu(W * outer(x, x))": (lambda p, x: -x @ p[0] - jnp.triu(p[1] * jnp.outer(x, x), 1).sum(), square),
    }


def low_rank_energies():
    start = (np.zeros((100, 4)), np.zeros((100, 4, 8)))

    def squares(p, x):
        z = jax.nn.one_hot(x, 4)
        return -jnp.sum(z * p[0]) - jnp.sum(jnp.einsum("ia,iak->k", z, p[1]) ** 2)

    def product(p, x):
        z, factor = jax.nn.one_hot(x, 4).ravel(), p[1].reshape(400, 8)
        return -z @ p[0].ravel() - z @ (factor @ factor.T) @ z

    def rows(p, x):
        own = np.arange(100), x.astype(int)
        return -p[0][own].sum() - jnp.square(p[1][own].sum(axis=0)).sum()

    return {"one_hot, squared": (squares, start), "z @ UUᵀ @ z": (product, start), "U[i, x[i]]": (rows, start)}


def lookup_energies():
    first, second = np.triu_indices(40, 1)

    def by_edge(p, x):
        x = x.astype(int)
        return -p[0][np.arange(40), x].sum() - p[1][np.arange(780), x[first], x[second]].sum()

    def mapped(p, x):
        x = x.astype(int)
        pairs = jax.vmap(lambda table, a, b: table[a, b])(p[1], x[first], x[second])
        return -jnp.take_along_axis(p[0], x[:, None], axis=1).sum() - pairs.sum()

    start = (np.zeros((40, 6)), np.zeros((780, 6, 6)))
    return {"J[e, x[i], x[j]]": (by_edge, start), "vmap of table[a, b]": (mapped, start)}


def projection_energies():
    def energy(p, x):
        return -jax.nn.softplus(x @ p[0] + p[1]).sum() + p[2][x.sum().astype(int)]

    return {"softplus(x @ W) and v[x.sum()]": (energy, (np.zeros((400, 64)), np.zeros(64), np.zeros(401)))}


def lattice_energy(side):
    def energy(p, x):
        s = (2 * x - 1).reshape(side, side)
        right, below = jnp.roll(s, 1, 1), jnp.roll(s, 1, 0)
        return -p[0] * s.sum() - p[1] * jnp.sum(s * (right + below)) - p[2] * jnp.tanh(s + right + below).sum()

    return energy


def torus(side):
    sites = np.arange(side**2).reshape(side, side)
    return [edge for axis in (0, 1) for edge in zip(sites.ravel(), np.roll(sites, 1, axis).ravel(), strict=True)]


def gradient(model, rows, estimator="pl"):
    rng = np.random.default_rng(0)
    theta = jnp.asarray(rng.normal(0, 0.1, model.size))
    x = jnp.asarray(rng.integers(0, model.sizes, (rows, len(model.sizes))))
    compiled = jax.jit(jax.grad(lambda theta, x: ebm.criterion(model, estimator, theta, x)))
    compiled(theta, x).block_until_ready()
    return lambda: compiled(theta, x).block_until_ready()


def structure():
    families = [
        ("100 spins", ebm.Ising(100), 4000, spin_energies()),
        ("low-rank Potts", ebm.Potts([4] * 100), 2000, low_rank_energies()),
        ("Potts by lookup", ebm.Potts([6] * 40), 2000, lookup_energies()),
        ("64 projections", ebm.RBM(400, 64), 256, projection_energies()),
        (
            "24 × 24 lattice",
            ebm.Ising(576, graph=torus(24), tied=True),
            500,
            {"roll": (lattice_energy(24), np.zeros(3))},
        ),
    ]
    with jax.enable_x64(True):
        for family, built_in, rows, energies in families:
            baseline = gradient(built_in, rows)
            for spelling, (energy, start) in energies.items():
                began = time.perf_counter()
                model = ebm.Model(energy, start, built_in.sizes)
                assert model.structure.startswith("Derived"), model.structure
                derived = time.perf_counter() - began
                ours, theirs = interleaved(9, gradient(model, rows), baseline)
                detail = f"{1000 * ours:.0f} ms against {1000 * theirs:.0f} ms; derived and checked in {derived:.1f} s"
                report(f"{family}, {spelling}, over the built-in", ours / theirs, most=4, detail=detail)


def own_ising():
    x, (energy, start) = ising100(), spin_energies()["x @ upper(J) @ x"]
    model, fits = ebm.Model(energy, start, [2] * 100), []
    (first,) = interleaved(1, lambda: fits.append(ebm.fit(model, x, progress=False)))
    built_in = ebm.fit("ising", x)
    ours, theirs = interleaved(3, lambda: ebm.fit(model, x, progress=False), lambda: ebm.fit("ising", x))
    detail = f"{ours:.1f} s ({first:.1f} s with compilation, {fits[0].evaluations} evaluations) against {theirs:.2f} s"
    report("a user's ising100, warm, over the built-in", ours / theirs, most=5, detail=detail)
    report("their largest difference", abs(fits[0].theta - built_in.theta).max(), most=1e-3)


def blocks():
    """Composite likelihood from the energy's structure, against whole energies."""
    lattice, dense = ebm.Ising(256, graph=torus(16), tied=True), ebm.Ising(40)
    cases = {
        "16 × 16 lattice, edges": (lattice, ebm.composite(graph=torus(16))),
        "a user's, with a three-site term": (
            ebm.Model(lattice_energy(16), np.zeros(3), lattice.sizes),
            ebm.composite(graph=torus(16)),
        ),
        "40 spins, all pairs": (dense, "composite"),
        "a user's": (ebm.Model(lambda w, x: -x @ w @ x, np.zeros((40, 40)), dense.sizes), "composite"),
    }
    with jax.enable_x64(True):
        for name, (model, estimator) in cases.items():
            plain = ebm.Model(model.energy, model.params, model.sizes, derive=False)
            ours, theirs = interleaved(3, gradient(model, 200, estimator), gradient(plain, 200, estimator))
            report(f"{name}, whole energies over ours", theirs / ours, least=1, detail=f"{1000 * ours:.0f} ms")

    small, thetas = ebm.Ising(16, graph=torus(4), tied=True), np.linspace([-0.4, 0.2], [-4, 2], 8)
    runs = [lambda own=own: ebm.sweep(small, [own], thetas) for own in ("composite", "pl")]
    first, warm = interleaved(1, *runs), interleaved(3, *runs)
    report("4 × 4 sweep, composite over pl", warm[0] / warm[1], detail=f"{warm[0]:.1f} s; {first[0]:.1f} s at first")
