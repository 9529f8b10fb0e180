"""`sml` by optax optimisers and under other kernels, against the exact likelihood."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ebmjax as ebm
from ebmjax.fitting.procedure import Maximise

RNG = np.random.default_rng(0)
# The third site is mostly the parity of the first two. No pairwise model scores above −3 log 2 = −2.08, and the truth
# scores −1.71.
PARITY = RNG.integers(0, 2, (1500, 3))
PARITY[:, 2] = PARITY[:, 0] ^ PARITY[:, 1] ^ (RNG.random(1500) < 0.1)
STATES = np.array(list(itertools.product([0, 1], repeat=3)))
COUNTS = [90, 30, 40, 50, 20, 60, 30, 80]
NETWORK = ebm.Model(
    lambda p, x: jnp.tanh((2 * x - 1) @ p["w"] + p["b"]) @ p["v"],
    {"w": RNG.normal(size=(3, 16)), "b": RNG.normal(size=16), "v": np.zeros(16)},
    [2] * 3,
)


def assert_is_the_maximum(fit, exact):
    assert fit.converged
    assert np.max(abs(fit.theta - exact.theta) / exact.se) < 0.5
    np.testing.assert_allclose(fit.se, exact.se, rtol=0.2)


@pytest.mark.optimised
@pytest.mark.slow
def test_a_network_starts_at_once_and_stops_on_rows_that_it_holds_out(monkeypatch):
    monkeypatch.delattr(Maximise, "run")
    fit = ebm.fit(NETWORK, PARITY, ebm.SML(64))
    assert fit.status == "stopped_early" and np.isnan(fit.se).all()
    assert "Held out for validation: 150 of 1,500 rows" in " ".join(fit.notes)
    assert fit.n == fit.recipe.problem.table.n == 1350
    log_probabilities = jax.nn.log_softmax(-jax.vmap(NETWORK.energy, (None, 0))(fit.params, STATES))
    assert log_probabilities[PARITY @ [4, 2, 1]].mean() > -1.74


@pytest.mark.optimised
@pytest.mark.slow
def test_an_optimiser_converges_only_once_fresh_chains_confirm_the_maximum():
    optimizer = optax.adam(0.03)

    def fitted(**options):
        procedure = ebm.SML(128, kernel=ebm.kernels.langevin(3))
        return ebm.fit("ising", STATES, procedure, counts=COUNTS, optimizer=optimizer, **options)

    fit = fitted()
    assert_is_the_maximum(fit, ebm.fit("ising", STATES, "ml", counts=COUNTS))
    assert fit.history["step"].iloc[-1] == fit.steps and fit.settings["optimizer"] == "optax"
    with pytest.warns(ebm.FitWarning, match="Not converged after 2 steps"):
        assert np.isnan(fitted(max_steps=2).se).all()
    assert fitted(callback=lambda step, params, scores: step == 50).status == "stopped_early"


@pytest.mark.optimised
@pytest.mark.slow
def test_an_optimisers_chains_are_tempered_if_they_stay_in_their_modes():
    model = ebm.Ising(16, tied=True)
    x = ebm.sample(model, model.unflatten([-6.0, 0.8]), 200, seed=1)
    fit = ebm.fit(model, x, ebm.SML(128), optimizer=optax.adam(0.002), init=[-6.0, 0.8])
    assert fit.converged and "were tempered" in " ".join(fit.notes)
    exact = ebm.fit(model, x, "ml").to_spins()
    assert np.max(abs(fit.to_spins().theta - exact.theta) / exact.se) < 0.5


@pytest.mark.optimised
@pytest.mark.slow
def test_a_conditional_model_with_missing_cells_keeps_a_chain_for_each_row():
    """The chains make one proposal a step, so contrastive divergence or a chain of another y would end elsewhere."""
    model = ebm.Model(lambda p, x, y: -p[0] * y * x.sum() - p[1] * x.prod(), np.zeros(2), [2] * 3, conditional=True)
    rng = np.random.default_rng(1)
    y = rng.choice([-1.0, 0.5, 2.0], 600)
    x = np.where(rng.random((600, 3)) < 0.1, np.nan, PARITY[:600] | (y[:, None] > 1))
    table = {"y": y, "missing": "marginalize"}
    exact = ebm.fit(model, x, "ml", **table)
    procedure = ebm.SML(sweeps=1, kernel=ebm.kernels.langevin(1))
    averages = []
    options = {"optimizer": optax.adam(0.02), "callback": lambda step, params, scores: averages.append(params)}
    assert ebm.fit(model, x, procedure, validation=(x, y), **table, **options).status == "stopped_early"
    assert np.max(abs(averages[-1] - exact.theta) / exact.se) < 0.5


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"kernel": "langevin"}, {}, "kernel must be"),
        ({"restart": -1}, {}, "probability"),
        ({"restart": 0.1}, {}, "Only minibatch steps"),
        ({}, {"optimizer": "newton"}, "own steps"),
        ({}, {"optimizer": optax.sgd(1), "components": 1}, "no components"),
    ],
)
def test_settings_that_do_not_apply_are_refused(settings, options, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.fit("ising", PARITY, ebm.SML(**settings), **options)


@pytest.mark.slow
def test_chains_change_answers_that_are_coded_as_one_hot_groups():
    shares = np.array([0.4, 0.2, 0.1, 0.1, 0.1, 0.1])
    answers = np.random.default_rng(0).choice(6, (3000, 2), p=shares)
    rows = np.eye(6, dtype=int)[answers].reshape(3000, 12)

    def energy(fields, x):
        ones_in_group = x.reshape(2, 6).sum(axis=1)
        return jnp.where((ones_in_group == 1).all(), -x @ fields, jnp.inf)

    model = ebm.Model(energy, np.zeros(12), [2] * 12)
    fit = ebm.fit(model, rows, "sml", optimizer=optax.adam(0.02), validation=0.1, max_steps=400)
    np.testing.assert_allclose(jax.nn.softmax(fit.params.reshape(2, 6)), [shares, shares], atol=0.04)


def test_validation_rows_that_no_single_flip_can_leave_are_refused():
    model = ebm.Model(lambda fields, x: jnp.where(x.sum() == 2, -x @ fields, jnp.inf), np.zeros(3), [2] * 3)
    rows = 1 - np.eye(3, dtype=int)[np.arange(60) % 3]
    swaps = ebm.kernels.metropolis(lambda key, x: (jax.random.permutation(key, x), 0.0))
    with pytest.raises(ebm.InputError, match="cannot tell when to stop"):
        ebm.fit(model, rows, "sml", kernel=swaps, validation=0.2)
