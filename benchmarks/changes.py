"""`ebm.loss` and its gradient, against pseudolikelihood written by hand as one batch of rows × neighbors."""

import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

import ebmjax as ebm

from .common import interleaved, report

KEY = jax.random.key(0)


def by_hand(energy, states, components, estimator):
    """The mean loss of rows x, from the energy of each row and of each of its neighbors at the chosen sites."""

    def loss(params, x):
        rows, sites = x.shape
        energies = jax.vmap(lambda x: energy(params, x))
        chosen = jnp.arange(sites) if components is None else jax.random.randint(KEY, (rows, components), 0, sites)
        shifts = jax.nn.one_hot(chosen, sites)[..., None, :] * np.arange(1, states, dtype=np.float32)[:, None]
        moved = x[:, None, None] + shifts
        neighbors = jnp.where(moved >= states, moved - states, moved)
        gains = energies(x)[:, None, None] - energies(neighbors.reshape(-1, sites)).reshape(neighbors.shape[:-1])
        if estimator == "rm":
            return (jax.nn.sigmoid(gains) ** 2).mean()
        return jax.nn.softplus(gains[..., 0] if states == 2 else jax.nn.logsumexp(gains, axis=-1)).mean()

    return loss


def timed_gradients(losses, params, x):
    """For each loss, its value, the seconds of its first call, and the median seconds of a later one."""
    values, first, steps = [], [], []
    for loss in losses:
        gradient = eqx.filter_jit(eqx.filter_value_and_grad(loss))
        steps.append(lambda gradient=gradient: jax.block_until_ready(gradient(params, x)))
        start = time.perf_counter()
        values.append(float(steps[-1]()[0]))
        first.append(time.perf_counter() - start)
    repeats = int(np.clip(1.5 / interleaved(1, *steps).sum(), 3, 40))
    return values, first, interleaved(repeats, *steps)


def compare(name, model, params, rows, *, most, components=None, estimator="pl"):
    x = jnp.asarray(np.random.default_rng(0).integers(0, model.sizes, (rows, len(model.sizes))), jnp.float32)

    def ours(params, x):
        return ebm.loss(model, estimator, params, x, key=KEY if components else None, components=components).mean()

    baseline = by_hand(model.energy, max(model.sizes), components, estimator)
    values, first, warm = timed_gradients([ours, baseline], params, x)
    assert components or np.isclose(*values, rtol=1e-3), values
    detail = f"{warm[0] * 1e3:.1f} ms against {warm[1] * 1e3:.1f} ms; first calls {first[0]:.1f} s and {first[1]:.1f} s"
    report(f"{name}, time over the hand-written one's", warm[0] / warm[1], most=most, detail=detail)


def equinox_perceptron(sites, width=64, depth=3, states=2):
    inputs = sites if states == 2 else sites * states
    network = eqx.nn.MLP(inputs, "scalar", width, depth, activation=jax.nn.elu, key=KEY)

    def energy(network, x):
        return network(2 * x - 1 if states == 2 else jax.nn.one_hot(x.astype(int), states).ravel())

    return ebm.Model(energy, network, [states] * sites), network


def flax_perceptron(sites):
    network = linen.Sequential([*(layer for _ in range(3) for layer in (linen.Dense(64), linen.elu)), linen.Dense(1)])
    params = network.init(KEY, jnp.zeros(sites))
    return ebm.Model(lambda params, x: network.apply(params, 2 * x - 1)[0], params, [2] * sites), params


def perceptron():
    compare("a perceptron on 32 bits", *equinox_perceptron(32), 128, most=1.3)
    compare("the same by rm", *equinox_perceptron(32), 128, most=1.3, estimator="rm")
    compare("the same in Flax", *flax_perceptron(32), 128, most=1.3)
    compare("the same on 1,280 rows", *equinox_perceptron(32), 1280, most=1.3)


def wide_perceptron():
    compare("a perceptron on 320 bits", *equinox_perceptron(320), 128, most=1)
    compare("one hidden layer of 256 on 784 bits", *equinox_perceptron(784, 256, 1), 32, most=1)
    compare("the same with 32 components", *equinox_perceptron(784, 256, 1), 128, most=1, components=32)
    compare("a perceptron on 32 sites of 10 states", *equinox_perceptron(32, states=10), 64, most=1)


def convolutional(side):
    keys = jax.random.split(KEY, 3)
    layers = [
        eqx.nn.Conv2d(1, 8, 3, padding=1, key=keys[0]),
        eqx.nn.Conv2d(8, 16, 4, 2, 1, key=keys[1]),
        eqx.nn.Linear(16 * (side // 2) ** 2, "scalar", key=keys[2]),
    ]

    def energy(layers, x):
        return layers[2](jax.nn.silu(layers[1](jax.nn.silu(layers[0](x.reshape(1, side, side))))).ravel())

    return ebm.Model(energy, layers, [2] * side**2), layers


def convolution():
    compare("a convolution on 28 × 28 with 8 components", *convolutional(28), 4, most=1.3, components=8)
    compare("the same on 40 rows", *convolutional(28), 40, most=1.3, components=8)
    compare("the same on 88 × 88", *convolutional(88), 4, most=1.3, components=8)


def sampled_components():
    model = ebm.RBM(784, 500)
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), model.params)
    compare("an RBM of 784 × 500 with 32 components", model, params, 128, most=1, components=32)

    def loss_with(components):
        return lambda params, x: ebm.loss(model, "pl", params, x, key=KEY, components=components).mean()

    x = jnp.asarray(np.random.default_rng(0).integers(0, 2, (128, 784)), jnp.float32)
    _, first, warm = timed_gradients([loss_with(32), loss_with(None)], params, x)
    detail = f"{warm[0] * 1e3:.1f} ms against {warm[1] * 1e3:.1f} ms; first calls {first[0]:.1f} s and {first[1]:.1f} s"
    report("its time over that of all 784 components", warm[0] / warm[1], most=0.2, detail=detail)
