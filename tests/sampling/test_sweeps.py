"""Each kind of sweep, plain and tempered, against enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

import ebmjax as ebm
from ebmjax.models.conditionals import Colours, Tables
from tests import oracle

SIZES = [2, 3, 4, 2, 3] * 4
FREE = np.array([0, 1, 2, 7, 8, 19])
SPARSE = [(i, (i + step) % 20) for i in range(20) for step in (1, 7)]


def ring(p, x):
    return (
        -p[0] @ x - p[1] * jnp.sin(x + 2 * jnp.roll(x, 1) - jnp.roll(x, 2)).sum() + jnp.where(x[0] > x[1], jnp.inf, 0)
    )


def dense(p, x, y):
    z = jax.nn.one_hot(x.astype(int), 4).ravel()
    return -y * z @ p[0] - z @ p[1] @ z / 4


def cubic(p, x):
    return -p[0] @ x - p[1] * x[::2].sum() * x[1::4].sum() * x[3::4].sum() / 20


CASES = {
    "dense Potts": (lambda: ebm.Potts(SIZES), Tables),
    "sparse Potts": (lambda: ebm.Potts(SIZES, graph=SPARSE), Colours),
    "sparse ordinal": (lambda: ebm.Ordinal(SIZES, graph=SPARSE), Colours),
    "own local terms, one forbidding": (lambda: ebm.Model(ring, (np.zeros(20), 0.0), SIZES), Colours),
    "own dense, conditional": (
        lambda: ebm.Model(dense, (np.zeros(80), np.zeros((80, 80))), SIZES, conditional=True),
        Tables,
    ),
    "own dense, binary": (lambda: ebm.Model(lambda w, x: -x @ w @ x / 2, np.zeros((20, 20)), [2] * 20), Tables),
    "own multilinear": (lambda: ebm.Model(cubic, (np.zeros(20), 0.0), [2] * 20, multilinear=True), type(None)),
}


def agrees(model, params, y, clamp, draws):
    """The energies come from the user's function or the built-in formula, at every state of the free sites."""
    sizes = np.array(model.sizes)[FREE]
    x = np.tile(clamp, (sizes.prod(), 1))
    x[:, FREE] = oracle.states(sizes)
    p = np.exp(-np.asarray(jax.vmap(lambda x: model.energy(params, x, *y))(x * 1.0), float))
    expected = len(draws) * p / p.sum()
    assert (np.delete(draws, FREE, axis=1) == np.delete(clamp, FREE)).all()
    counts = np.bincount(np.ravel_multi_index(draws[:, FREE].T, sizes), minlength=len(x))
    assert not counts[p == 0].any()
    cells = np.where(expected > 5, np.cumsum(expected > 5), 0)  # the rare states are pooled
    counts, expected = np.bincount(cells, counts), np.bincount(cells, expected)
    return chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.optimised
@pytest.mark.slow_except("sparse Potts-False")
@pytest.mark.parametrize("tempering", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_sweeps_agree_with_enumeration(name, tempering):
    model, rng = CASES[name][0](), np.random.default_rng(0)
    params, y = model.unflatten(rng.normal(0, 0.4, model.size).astype("f")), [np.array(0.7)] * model.conditional
    assert isinstance(
        model.definition.frozen(*y or [None]).sweep_structure(params, jnp.zeros(20), *y or [None]), CASES[name][1]
    )
    clamp = rng.integers(0, model.sizes)
    clamp[FREE] = -1
    options = {"y": np.array(y) if y else None, "clamp": clamp, "method": "gibbs", "tempering": tempering}
    assert agrees(model, params, y, clamp, ebm.sample(model, params, 8000, thin=12, **options))


def test_skipping_to_the_next_change_is_the_same_sweep(set_limits):
    model, x, key = CASES["own multilinear"][0](), jnp.arange(20) % 2, jax.random.key(0)
    theta = np.random.default_rng(0).normal(size=model.size)

    def has_a_loop_of_unknown_length():
        return "while[" in str(jax.make_jaxpr(lambda x: ebm.gibbs_step(model, theta, key, x))(x))

    set_limits(cheap_changes=100)
    assert has_a_loop_of_unknown_length()
    skipping = ebm.gibbs_step(model, theta, key, x)
    set_limits(cheap_changes=0)
    assert not has_a_loop_of_unknown_length()
    assert (skipping == ebm.gibbs_step(model, theta, key, x)).all() and (skipping != x).any()


@pytest.mark.slow
def test_an_accelerator_s_products_give_the_same_sweep(monkeypatch):
    model, key = ebm.Potts(SIZES), jax.random.key(0)
    theta, x = np.random.default_rng(0).normal(size=model.size), jnp.zeros(20, int)
    by_rows = ebm.gibbs_step(model, theta, key, x)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert (by_rows == ebm.gibbs_step(model, theta, key, x)).all() and by_rows.any()
