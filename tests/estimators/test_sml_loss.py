"""`sml_loss`, against the exact likelihood's gradient."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ebmjax as ebm

SIZES = [2, 3, 2]
STATES = np.array(list(itertools.product(*map(range, SIZES))), float)
ROWS = np.array([[0, 2, 1], [1, 0, 0], [1, 1, 0], [0, 0, 0]])
WEIGHTS = np.array([0.7, -0.4, 0.3, 0.9])
KEY = jax.random.key(0)


def energy(weights, x, y=1.0):
    """It is nonlinear in the weights, and forbids a state."""
    value = y * x @ weights[:3] + jnp.tanh(weights[3] * (x[0] - x[1])) * x[2]
    return jnp.where((x[0] == 1) & (x[2] == 1), jnp.inf, value)


def exact_loss(weights, x, y):
    def of_row(row, y):
        return energy(weights, row, y) + jax.nn.logsumexp(-jax.vmap(energy, (None, 0, None))(weights, STATES, y))

    return jax.vmap(of_row)(x.astype(float), y).mean()


MODEL = ebm.Model(lambda weights, x: energy(weights, x), WEIGHTS, SIZES)
CONDITIONAL = ebm.Model(lambda weights, x, y: energy(weights, x, y["gain"]), WEIGHTS, SIZES, conditional=True)


@pytest.mark.parametrize("kernel", [None, pytest.param(ebm.kernels.langevin(), marks=pytest.mark.slow)])
def test_the_gradient_is_the_likelihoods(kernel):
    chains = ebm.sml_chains(MODEL, np.zeros((8000, 3)), kernel)
    gradient, new = jax.grad(ebm.sml_loss, 1, has_aux=True)(MODEL, WEIGHTS, ROWS, chains, KEY, steps=10)
    np.testing.assert_allclose(gradient, jax.grad(exact_loss)(WEIGHTS, ROWS, np.ones(4)), atol=0.03)
    assert jax.tree.structure(new) == jax.tree.structure(chains)


@pytest.mark.slow
def test_a_conditional_model_has_a_chain_for_each_row():
    x = np.tile(ROWS, (2000, 1))
    y = {"gain": np.tile([-1.0, 2.0, 0.5, 1.0], 2000)}
    chains = ebm.sml_chains(CONDITIONAL, x, y=y)
    gradient, _ = jax.grad(ebm.sml_loss, 1, has_aux=True)(CONDITIONAL, WEIGHTS, x, chains, KEY, steps=10, y=y)
    np.testing.assert_allclose(gradient, jax.grad(exact_loss)(WEIGHTS, ROWS, y["gain"][:4]), atol=0.04)


class Still(ebm.kernels.Kernel):
    def step(self, key, x, tuning, target):
        return x, tuning


@pytest.mark.slow
def test_chains_start_again_at_rows_by_chance_or_when_their_y_changes():
    _, chains = ebm.sml_loss(MODEL, WEIGHTS, ROWS[:2], np.zeros((4000, 3)), KEY, Still(), restart=0.2)
    shares = [np.mean((chains.x == row).all(axis=1)) for row in ROWS]
    np.testing.assert_allclose(shares, [0.1, 0.1, 0, 0.8], atol=0.025)

    chains = ebm.sml_chains(CONDITIONAL, np.zeros((2, 3)), Still(), y={"gain": np.array([1.0, 2.0])})
    _, chains = ebm.sml_loss(CONDITIONAL, WEIGHTS, ROWS[:2], chains, KEY, y={"gain": np.array([1.0, 3.0])})
    np.testing.assert_array_equal(chains.x, [[0, 0, 0], ROWS[1]])


@pytest.mark.slow
def test_a_scanned_loop_in_float32_reaches_the_maximum():
    model = ebm.Ising(2)
    x = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [4, 1, 2, 3], axis=0)
    optimizer = optax.sgd(1.0)

    def step(carry, key):
        theta, state, chains = carry
        gradient, chains = jax.grad(ebm.sml_loss, 1, has_aux=True)(model, theta, x, chains, key)
        updates, state = optimizer.update(gradient, state)
        return (theta + updates, state, chains), theta

    with jax.enable_x64(False):
        start = (jnp.zeros(3), optimizer.init(jnp.zeros(3)), ebm.sml_chains(model, np.tile(x, (50, 1))))
        _, thetas = jax.lax.scan(step, start, jax.random.split(KEY, 600))
    np.testing.assert_allclose(np.asarray(thetas)[300:].mean(axis=0), np.log([2 / 4, 1 / 4, 6]), atol=0.08)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"chains": None}, "sml_chains"),
        ({"chains": np.zeros((5, 2))}, r"shape \[B, 3\]"),
        ({"chains": np.full((5, 3), 2)}, "does not exist"),
        ({"steps": 0}, "steps"),
        ({"restart": 2}, "probability"),
        ({"kernel": "gibbs"}, "kernel must be"),
        ({"model": CONDITIONAL, "chains": ROWS[:2], "y": {"gain": np.ones(4)}}, "one chain for each row"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.sml_loss(**{"model": MODEL, "params": WEIGHTS, "x": ROWS, "chains": ROWS, "key": KEY} | arguments)


@pytest.mark.slow
def test_a_traced_state_that_does_not_exist_gives_nan():
    loss = jax.jit(lambda x, chains: ebm.sml_loss(MODEL, WEIGHTS, x, chains, KEY)[0])
    assert np.isfinite(loss(ROWS, ROWS)) and np.isnan(loss(ROWS + 2, ROWS)) and np.isnan(loss(ROWS, ROWS + 2))
