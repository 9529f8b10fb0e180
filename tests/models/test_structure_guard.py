"""A derived shortcut that is wrong somewhere is found out, and the plain energy's numbers take its place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, logit

import ebmjax as ebm
from ebmjax.models.structure import derivation

# Independent sites with log-odds θ·y, so that θ̂ is the log-odds of the cells where y is 1.
X = (np.random.default_rng(0).random((400, 20)) < 0.99).astype(int)
ONES = np.ones(len(X))


def independent_sites():
    return ebm.Model(lambda t, x, y: -t * y * x.sum(), 0.0, [2] * 20, conditional=True)


@pytest.fixture(autouse=True)
def _however_little_it_saves(set_limits):
    set_limits(shortcut_gain=1e-6)


@pytest.fixture
def spoil(monkeypatch):
    """Make every derived shortcut give `fault(energies, θ, y)` for its site energies."""
    sound = derivation.Derivation.site_energies

    def install(fault):
        def site_energies(self, inputs, x):
            return fault(sound(self, inputs, x), inputs[0], inputs[-1])

        monkeypatch.setattr(derivation.Derivation, "site_energies", site_energies)

    return install


def wrong_far_from_the_start(energies, theta, y):
    return jnp.where(theta > 3, 1.1 * energies, energies)


def wrong_in_float32(energies, theta, y):
    return 2 * energies if energies.dtype == np.float32 else energies


def wrong_in_its_gradient(energies, theta, y):
    return 2 * energies - jax.lax.stop_gradient(energies)


def wrong_for_a_rare_y(energies, theta, y):
    return jnp.where(y == 0, jnp.nan, energies)


def test_a_sound_shortcut_is_kept_through_a_fit():
    fit = ebm.fit(independent_sites(), X, y=ONES)
    assert fit.model.structure.startswith("Derived")
    assert fit.theta == pytest.approx([logit(X.mean())])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.slow)])
def test_a_shortcut_that_is_wrong_at_the_estimate_gives_way_to_the_plain_fit(spoil, dtype):
    spoil(wrong_far_from_the_start)
    model = independent_sites()
    # In float32, the rounding of these 8,000 terms is about as large as the default tolerance.
    fit = ebm.fit(model, X, y=ONES, dtype=dtype, tol=1e-4 if dtype == "float32" else None)
    p = X.mean()
    error = X.sum(axis=1).std() / np.sqrt(len(X)) / (20 * p * (1 - p))
    assert "disagreed with the energy" in fit.model.structure
    assert fit.converged
    assert [fit.theta[0], fit.se[0]] == pytest.approx([logit(p), error], rel=1e-3)
    assert fit.model == model
    assert fit.score(X[:1] * 0, y=ONES[:1]) == pytest.approx([20 * np.log(1 - p)], rel=1e-3)


def test_one_odd_row_of_y_in_the_table_is_found(spoil):
    spoil(wrong_for_a_rare_y)
    y = np.where(np.arange(len(X)) == 200, 0.0, 1.0)
    assert ebm.fit(independent_sites(), X, y=y).theta == pytest.approx([logit(X[y == 1].mean())])
    assert ebm.ratio(independent_sites(), "pl", 1.0, X, y)[200] == pytest.approx(np.full(20, 0.5))


@pytest.mark.parametrize("fault", [wrong_in_float32, wrong_in_its_gradient])
def test_the_comparison_near_the_start_guards_a_traced_call(spoil, fault):
    spoil(fault)
    model = independent_sites()
    slope = jax.jit(jax.grad(lambda theta: ebm.criterion(model, "pl", theta, X, ONES)))(1.0)
    assert slope == pytest.approx(X.mean() - expit(1.0), rel=1e-4)
    assert "could not be confirmed" in model.structure


def test_a_pure_function_is_guarded_at_its_own_parameters(spoil):
    spoil(wrong_far_from_the_start)
    model = independent_sites()
    for theta in (4.0, 1.0):
        assert ebm.log_odds(model, "pl", theta, X[:2], ONES[:2]) == pytest.approx(theta * (2 * X[:2] - 1))
        assert model.structure.startswith("Derived") == (theta == 1)
