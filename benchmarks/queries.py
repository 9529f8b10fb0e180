"""Exact queries on narrow graphs, beside hand-written code."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import ebmjax as ebm

from .common import interleaved, report


def _first_call(function):
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def _chain_energy(params, x, y):
    tags, words = x.astype(int), y.astype(int)
    is_word = words >= 0
    return -(params["emit"][words, tags] * is_word).sum() - (params["trans"][tags[:-1], tags[1:]] * is_word[1:]).sum()


def _viterbi_path(params, words):
    is_word = words >= 0

    def forward(best, inputs):
        emit, is_real = inputs
        scores = best[:, None] + is_real * params["trans"]
        return scores.max(axis=0) + is_real * emit, scores.argmax(axis=0)

    emits = params["emit"][words]
    best, pointers = jax.lax.scan(forward, emits[0], (emits[1:], is_word[1:]))
    first, rest = jax.lax.scan(lambda tag, pointer: (pointer[tag], tag), best.argmax(), pointers, reverse=True)
    return jnp.append(first, rest)


def viterbi():
    """The most probable tags of padded sequences under a chain CRF with 6 tags and 500 words."""
    rng = np.random.default_rng(0)
    params = {"emit": rng.normal(size=(500, 6)), "trans": rng.normal(size=(6, 6))}
    jnp.zeros(1).block_until_ready()
    for count, length, most_seconds in [(100, 20, 2), (1000, 200, np.inf)]:
        is_word = np.arange(length) < rng.integers(4, length + 1, (count, 1))
        words = np.where(is_word, rng.integers(0, 500, is_word.shape), -1)
        _time_viterbi(params, words, most_seconds)


def _time_viterbi(params, words, most_seconds):
    model = ebm.Model(_chain_energy, params, [6] * words.shape[1], conditional=True)
    paths = jax.jit(jax.vmap(_viterbi_path, (None, 0)))

    def ours():
        return ebm.most_probable(model, params, y=words)

    def by_hand():
        with jax.enable_x64(True):
            return np.asarray(paths(params, words))

    predicted, first = _first_call(ours)
    expected, first_by_hand = _first_call(by_hand)
    warm, warm_by_hand = interleaved(5, ours, by_hand)
    what = "{:,} sequences of up to {} tags".format(*words.shape)
    with jax.enable_x64(True):  # Two paths can tie where a word repeats, so their energies are compared.
        energies = jax.jit(jax.vmap(_chain_energy, (None, 0, 0)))
        gap = float(abs(energies(params, predicted, words) - energies(params, expected, words)).max())
    report(f"{what}, largest gap in energy from Viterbi's path", gap, most=1e-10)
    report(f"{what}, first call, s", first, most=most_seconds, detail=f"By hand {first_by_hand:.2g} s.")
    report(f"{what}, warm, s", warm, detail=f"By hand {warm_by_hand:.2g} s.")


def exact_lattice():
    """Independent draws from a 10 × 10 open lattice, beside Gibbs draws, and the estimators' covariances there."""
    edges = [(site, site + 1) for site in range(99) if site % 10 < 9] + [(site, site + 10) for site in range(90)]
    model = ebm.Ising(100, graph=edges, tied=True)
    theta = np.array([-1.8, 1.0])
    calls = {
        "10,000 independent draws": lambda: ebm.sample(model, theta, 10_000),
        "10,000 Gibbs draws": lambda: ebm.sample(model, theta, 10_000, method="gibbs"),
        "log Z": lambda: ebm.log_partition(model, theta),
        "ml against pl": lambda: ebm.compare(model, "pl", "ml", theta),
    }
    for what, call in calls.items():
        _, first = _first_call(call)
        report(f"{what}, first call, s", first, detail=f"Warm {interleaved(3, call)[0]:.2g} s.")
