"""The default kernel's effective draws a second on a convolution, against Gibbs's and a hand-written Langevin's."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import ebmjax as ebm
from ebmjax.models.copies import frozen_model
from ebmjax.sampling.chains import Chains, advance
from ebmjax.sampling.kernels import choose_kernel

from .changes import KEY, convolutional
from .common import interleaved, report

CHAINS = 8
SWEEPS = 150


def effective_share(series):
    """The effective draws per draw of each quantity in [draws, chains, K], by Geyer's initial positive sequence."""
    centred = series - series.mean(axis=(0, 1))
    spectrum = np.fft.rfft(centred, 2 * len(series), axis=0)
    covariances = np.fft.irfft(abs(spectrum) ** 2, axis=0)[: len(series) // 2 * 2].mean(axis=1)
    pairs = (covariances[::2] + covariances[1::2]) / covariances[0]
    return 1 / np.maximum(2 * np.sum(pairs * np.cumprod(pairs > 0, axis=0), axis=0) - 1, 1)


def by_hand(energy, penalty):
    """Ten Langevin steps of each of the chains x."""
    value_and_gradient = jax.vmap(jax.value_and_grad(energy))

    def at(x):
        value, gradient = value_and_gradient(x)
        return x, value[:, None], (2 * x - 1) * gradient / 2 - penalty

    def step(old, key):
        noise = jax.random.uniform(key, (CHAINS, 1 + old[0].shape[1]))
        flips = noise[:, 1:] < jax.nn.sigmoid(old[2])
        new = at(abs(old[0] - flips))
        forwards, backwards = (jnp.sum(flips * p[2] - jax.nn.softplus(p[2]), 1, keepdims=True) for p in (old, new))
        accepts = jnp.log(noise[:, :1]) < old[1] - new[1] + backwards - forwards
        return jax.tree.map(lambda a, b: jnp.where(accepts, a, b), new, old), None

    return jax.jit(lambda x: jax.lax.scan(step, at(x), jax.random.split(KEY, 10))[0][0])


def kernels():
    model, layers = convolutional(28)
    frozen = frozen_model(model, None)
    x = jax.random.bernoulli(KEY, 0.5, (CHAINS, 784)).astype(jnp.float32)
    energies = jax.jit(jax.vmap(lambda theta, x: model.energy(model.unflatten(theta), x), (None, 0)))
    compiled = jax.jit(advance)

    def sweep(theta, chains, number=0, tunes=0):
        return jax.block_until_ready(compiled(frozen, theta, KEY, chains, 1, number, tunes))

    def first_call(kernel):
        start = time.perf_counter()
        chains = sweep(theta, Chains.at(x, kernel=choose_kernel(frozen, kernel)))
        return chains, time.perf_counter() - start

    theta = jnp.asarray(model.flatten(layers))
    chains, first = first_call(None)
    gibbs_chains, gibbs_first = first_call(ebm.kernels.gibbs())
    (gibbs_time,) = interleaved(3, lambda: sweep(theta, gibbs_chains))
    hand = by_hand(lambda x: model.energy(layers, x), 2.0)
    hand(x).block_until_ready()
    warm, hand_time = interleaved(9, lambda: sweep(theta, chains), lambda: hand(x).block_until_ready())
    detail = f"{warm * 1e3:.0f} ms against {hand_time * 1e3:.0f} ms; first call {first:.1f} s"
    report(f"a sweep of the default, {chains.kernel.name}, over one by hand", warm / hand_time, detail=detail)

    # A new network is nearly uniform, so its weights are also scaled up until the sites interact.
    for scale in (1, 4):
        draws = []
        for number in range(SWEEPS):
            chains = sweep(scale * theta, chains, number, int(number < SWEEPS // 5))
            draws.append(np.column_stack([chains.x[:, 0], energies(scale * theta, chains.x[:, 0])]))
        shares = effective_share(np.array(draws[SWEEPS // 4 :]))
        share = min(np.nanmedian(shares[:-1]), shares[-1])
        # Gibbs is too slow for its own autocorrelations to be measured, so each of its sweeps counts as independent.
        detail = (
            f"{CHAINS * share / warm:.1f} against at most {CHAINS / gibbs_time:.2f}, for the worse of the median site "
            f"and the energy; Gibbs's first call {gibbs_first:.1f} s"
        )
        what = f"effective draws a second over Gibbs's, on a 28 × 28 convolution with weights × {scale}"
        report(what, share * gibbs_time / warm, least=20 if scale == 1 else -np.inf, detail=detail)
