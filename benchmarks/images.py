"""Fits to one image: the coverage of their intervals, and their cost."""

import time
import warnings

import numpy as np

import ebmjax as ebm

from .common import peak_gb, report
from .structure import lattice_energy, torus


def draw_images(count, side, fields, coupling, seed=0, sweeps=200):
    """States with P ∝ exp(Σ fields[x_i] + coupling·Σ [x_i = x_j]) on a torus, by chequerboard sweeps in NumPy."""
    rng, states = np.random.default_rng(seed), np.arange(len(fields))
    x, black = rng.integers(len(fields), size=(count, side, side)), np.indices((side, side)).sum(axis=0) % 2 == 0
    for half in range(2 * sweeps):
        own = (x[..., None] == states).astype(np.int8)
        alike = sum(np.roll(own, shift, axis) for shift in (1, -1) for axis in (1, 2))
        below = np.exp(np.float32(fields) + np.float32(coupling) * alike).cumsum(axis=-1)
        drawn = (below < rng.random((*x.shape, 1), np.float32) * below[..., -1:]).sum(axis=-1)
        x = np.where(black == half % 2, drawn, x)
    return x.reshape(count, -1)


def alike_model(side, states):
    import jax.numpy as jnp

    def features(x):
        image = x.reshape(side, side)
        alike = sum((image == jnp.roll(image, 1, axis)).sum() for axis in (0, 1))
        return jnp.stack([*((x == state).sum() for state in range(1, states)), alike])

    return ebm.LogLinear(features, [states] * side**2)


def image_coverage(count=200):
    for side, fields, coupling in [(48, [0, 0.04], 0.7), (48, [0, 0.1, -0.1], 0.7), (12, [0, -0.5], 0.4)]:
        model, truth = alike_model(side, len(fields)), np.array([*fields[1:], coupling])
        with warnings.catch_warnings(action="ignore"):
            fits = [ebm.fit(model, x[None]) for x in draw_images(count, side, fields, coupling)]
            bounds = np.array([fit.conf_int() for fit in fits])
        known = np.isfinite(bounds).all(axis=(1, 2))
        covered = 100 * ((bounds[known, :, 0] < truth) & (truth < bounds[known, :, 1])).mean(axis=0)
        detail = f"by parameter {covered.round(1).tolist()}; {np.sum(~known)} of {count} without errors"
        limits = {"least": 93, "most": 97} if side == 48 else {"least": 92}
        report(f"{side} × {side}, {len(fields)} states, % covered", covered.mean(), **limits, detail=detail)


def masked_coverage(count=200, side=20):
    """Intervals from one small image, of which a tenth is missing at random, or all that lies outside a disc."""
    model = ebm.Ising(side**2, graph=torus(side), tied=True)
    truth = np.array([0.1 - 4 * 0.5, 2 * 0.5])  # `draw_images` counts alike neighbors, and the model counts pairs of 1s
    images = draw_images(count, side, [0, 0.1], 0.5, sweeps=100)
    masks = {
        "scattered holes": np.random.default_rng(1).random(images.shape) < 0.1,
        "a disc": np.hypot(*(np.indices((side, side)) - (side - 1) / 2)).ravel() >= side / 2,
    }
    for name, is_hidden in masks.items():
        with warnings.catch_warnings(action="ignore"):
            bounds = np.array([ebm.fit(model, x[None]).conf_int() for x in np.where(is_hidden, np.nan, images)])
        known = np.isfinite(bounds).all(axis=(1, 2))
        covered = 100 * ((bounds[known, :, 0] < truth) & (truth < bounds[known, :, 1])).mean(axis=0)
        detail = f"by parameter {covered.round(1).tolist()}; {np.sum(~known)} of {count} without errors"
        report(f"{side} × {side} with {name}, % covered", covered.mean(), least=92, detail=detail)


def triangle_model(nodes, **options):
    import jax.numpy as jnp

    dyad = np.zeros((nodes, nodes), np.int32)
    dyad[np.triu_indices(nodes, 1)] = np.arange(1, nodes * (nodes - 1) // 2 + 1)

    def features(x):
        adjacency = jnp.pad(x, (1, 0))[dyad + dyad.T]
        return jnp.stack([x.sum(), jnp.sum(adjacency @ adjacency * adjacency) / 6])

    return ebm.LogLinear(features, [2] * int(dyad.max()), names=["edges", "triangles"], **options)


def draw_networks(count, nodes, edges, triangles, sweeps=40):
    """Each network's dyads, by Gibbs sweeps in NumPy."""
    rng, dyads = np.random.default_rng(0), np.triu_indices(nodes, 1)
    adjacency = np.zeros((nodes, nodes, count), np.float32)
    for _ in range(sweeps):
        for i, j, noise in zip(*dyads, rng.logistic(size=(len(dyads[0]), count)), strict=True):
            adjacency[i, j] = adjacency[j, i] = noise < edges + triangles * np.sum(adjacency[i] * adjacency[j], axis=0)
    return adjacency[dyads].T.astype(int)


def network_coverage(count=200):
    model, truth = triangle_model(50, multilinear=True), np.array([-2.5, 0.3])
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        bounds = np.array([ebm.fit(model, x[None]).conf_int() for x in draw_networks(count, 50, *truth)])
    known = np.isfinite(bounds).all(axis=(1, 2))
    covered = 100 * ((bounds[known, :, 0] < truth) & (truth < bounds[known, :, 1])).mean(axis=0)
    detail = f"by parameter {covered.round(1).tolist()}; {np.sum(~known)} of {count} without errors; "
    detail += f"{(time.perf_counter() - start) / count:.1f} s a fit"
    report("50 nodes with triangles, % covered", covered.min(), least=92, detail=detail)


def large_image():
    seconds = {}
    for side in (128, 256, 512):
        x, start = draw_images(1, side, [0, 0], 0.5, sweeps=20), time.perf_counter()
        fit = ebm.fit(ebm.Model(lattice_energy(side), np.zeros(3), [2] * side**2), x, progress=False)
        assert np.isfinite(fit.conf_int()).all()
        seconds[side] = time.perf_counter() - start
    detail = ", ".join(f"{side}²: {taken:.1f} s" for side, taken in seconds.items()) + ", with compilation"
    report("512² over 256², time", seconds[512] / seconds[256], most=5, detail=detail)
    report("peak GB", peak_gb(), most=2)
