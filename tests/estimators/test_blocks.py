"""Blocks from an energy's structure, against whole energies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.estimators.neighborhoods.base import Neighborhood
from ebmjax.models.copies import frozen_model
from ebmjax.models.energy import Energy

SIZES = [2, 3, 4] * 20
GRAPH = [(i, (i + step) % 60) for i in range(60) for step in (1, 7)]
BLOCKS = ebm.neighborhoods.blocks([[i, (i + 1) % 60] for i in range(60)] + [[9, 2, 1], [5], [30, 3]])


def local(p, x):
    return -p[0] @ x**2 - p[1] * jnp.sin(x + 2 * jnp.roll(x, 1) - jnp.roll(x, 2)).sum()


def dense(p, x):
    z = jax.nn.one_hot(x.astype(int), 4).ravel()
    return -z @ (p + 1e25 * np.eye(240, k=4) * (np.arange(240) == 5)) @ z


MODELS = {
    "dense Ising": lambda: ebm.Ising(60),
    "sparse Potts, tied": lambda: ebm.Potts([3] * 60, graph=GRAPH, tied=True),
    "full Potts": lambda: ebm.Potts(SIZES, gauge="full", graph=GRAPH),
    "ordinal": lambda: ebm.Ordinal(SIZES),
    "own local terms": lambda: ebm.Model(local, (np.zeros(60), 0.0), SIZES),
    "own dense, with a forbidden pair": lambda: ebm.Model(dense, np.zeros((240, 240)), SIZES),
}


@pytest.mark.parametrize("name", MODELS)
def test_blocks_agree_with_whole_energies(name):
    model, rng = frozen_model(MODELS[name](), None), np.random.default_rng(0)
    with jax.enable_x64(True):
        theta, x = rng.normal(0, 0.3, model.size), rng.integers(0, model.sizes) * 1.0
        x[:2] = 1, 0
        sites, shifts = BLOCKS._padded_moves(model.sizes)
        changes = jax.eval_shape(
            lambda x: model.definition.block_changes(model.unflatten(theta), x, None, sites, x[shifts]), x
        )
        assert changes is not None

        def criterion(ratio, theta, x):
            return ratio(BLOCKS, Energy.at(model, theta), x).log_r @ np.arange(63)

        fast, plain = (
            jax.jit(jax.value_and_grad(criterion, 1), static_argnums=0)(kind.ratio, theta, x)
            for kind in (type(BLOCKS), Neighborhood)
        )
        np.testing.assert_allclose(np.append(*fast), np.append(*plain), rtol=1e-9, atol=1e-9)
