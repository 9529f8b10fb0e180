"""A function may read variables that change. No result mixes two of its versions, or is left from an earlier one."""

import copy
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.special import expit, logit

import ebmjax as ebm
from ebmjax import neighborhoods
from tests import oracle
from tests.compiling import compilations

# One site with E = −k·θ·x, so that θ̂ and its error are those of a log-odds, over k.
ROWS, COUNTS = np.array([[0], [1]]), [25, 75]
LOG_ODDS, ERROR = logit(0.75), np.sqrt(1 / 25 + 1 / 75)
SCALE = 1.0


def reads_a_global(theta, x):
    return -SCALE * theta @ x


def fit_one_site(model, *arguments, **options):
    return ebm.fit(model, ROWS, *arguments, counts=COUNTS, **options)


def test_fits_made_in_a_loop_each_keep_their_own_energy():
    scales, fits = [1.0, 2.0], []
    for k in scales:
        model = ebm.Model(lambda theta, x: -k * theta @ x, np.zeros(1), [2])  # noqa: B023
        fits.append(fit_one_site(model, optimizer="lbfgs", covariance=False, tol=1e-8))
    assert [fit.se[0] for fit in fits] == pytest.approx(ERROR / np.array(scales))


def plain(k):
    return lambda theta, x: -(k * theta) @ x


def jitted(k):
    return jax.jit(lambda theta, x: -(jnp.asarray(k) * theta) @ x)


def scanned(k):
    def body(total, term):
        return total - k @ term, None

    return lambda theta, x: lax.scan(body, 0.0, (theta * x)[None])[0]


@pytest.mark.slow_except("plain")
@pytest.mark.parametrize("energy_of", [plain, jitted, scanned])
def test_an_array_changed_in_place_changes_the_next_fit_and_not_the_last(energy_of):
    k = np.ones(1)
    energy = energy_of(k)
    energy(jnp.ones(1), jnp.ones(1))  # JAX may now hold a float32 copy of k
    model = ebm.Model(energy, np.zeros(1), [2])
    first = fit_one_site(model)
    k[0] = 0.1
    second = fit_one_site(model)
    assert [first.theta[0], second.theta[0]] == pytest.approx([LOG_ODDS, LOG_ODDS / 0.1], rel=1e-9)
    assert [first.se[0], second.se[0]] == pytest.approx([ERROR, ERROR / 0.1])
    assert first.model == model == second.model != first.model


@pytest.mark.slow
def test_later_uses_of_a_fit_have_the_energy_that_was_fitted(monkeypatch, tmp_path):
    model = ebm.Model(reads_a_global, np.zeros(1), [2], multilinear=True)
    fit = fit_one_site(model)
    monkeypatch.setitem(globals(), "SCALE", -3.0)
    assert fit.marginals() == pytest.approx(np.array([[0.25, 0.75]]))
    assert fit.sample(4000).to_numpy().mean() == pytest.approx(0.75, abs=0.03)
    for kind in ("likelihood", "pseudolikelihood"):
        assert fit.score(ROWS, kind=kind) == pytest.approx(np.log([0.25, 0.75]))
    assert np.median(ebm.bootstrap(fit, resamples=100).draws) == pytest.approx(LOG_ODDS, abs=0.1)
    assert ebm.asymptotics(fit.model, "pl", fit.params).sigma[0, 0] == pytest.approx(100 * ERROR**2)
    assert copy.deepcopy(fit).marginals() == pytest.approx(fit.marginals())
    fit.save(tmp_path / "fit.ebm")
    with pytest.raises(ebm.InputError, match="energy differs"):
        ebm.load(tmp_path / "fit.ebm", model)
    with pytest.raises(ebm.InputError, match="energy has changed since the fit"):
        pickle.loads(pickle.dumps(fit)).marginals()

    monkeypatch.setitem(globals(), "SCALE", 1.0)
    loaded = ebm.load(tmp_path / "fit.ebm", model)
    assert pickle.loads(pickle.dumps(fit)).marginals() == pytest.approx(fit.marginals())
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert loaded.marginals() == pytest.approx(fit.marginals())


@pytest.mark.slow
def test_every_function_of_a_model_takes_its_energy_as_it_is_now(monkeypatch):
    model, theta = ebm.Model(reads_a_global, np.zeros(1), [2]), np.array([0.5])
    for k in (1.0, 2.0):
        monkeypatch.setitem(globals(), "SCALE", k)
        p = expit(k * theta[0])
        variance = 1 / (k**2 * p * (1 - p))
        assert ebm.ratio(model, "pl", theta, [1])[0] == pytest.approx(p)
        assert ebm.marginals(model, theta)[0, 1] == pytest.approx(p)
        assert ebm.log_partition(model, theta).value == pytest.approx(-np.log(1 - p))
        assert ebm.asymptotics(model, "pl", theta).sigma[0, 0] == pytest.approx(variance)
        assert ebm.sweep(model, ["pl"], theta[None]).log_det[0, 0] == pytest.approx(np.log(variance))
        assert ebm.check_derivatives(model, "pl", theta, [[1]]).scores[0, 0] == pytest.approx(k * (1 - p))
        assert ebm.theory.well_specified_form(model, "pl", theta)[1][0, 0] == pytest.approx(1 / variance)
        assert fit_one_site(model, "nodewise").theta == pytest.approx([LOG_ODDS / k])


def test_a_shortcut_that_no_longer_matches_the_energy_is_refused(monkeypatch):
    model = ebm.Model(reads_a_global, np.zeros(1), [2], site_energies=lambda theta, x: -theta[:, None] * jnp.arange(2))
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    with pytest.raises(ebm.InputError, match="disagrees"):
        fit_one_site(model)


def test_a_use_that_needs_a_new_trace_of_a_changed_energy_is_refused():
    def energy(k, theta, x, y):
        return -k[0] * y * theta @ x

    k = [1.0]
    fit = fit_one_site(ebm.Model(partial(energy, k), np.zeros(1), [2], conditional=True), y=np.ones(2))
    k[0] = 2.0
    assert fit.marginals(np.ones(1))[0, 0] == pytest.approx([0.25, 0.75])
    with pytest.raises(ebm.InputError, match="energy has changed since the fit"):
        fit.marginals(np.ones(1, int))
    k[0] = 1.0
    assert fit.marginals(np.ones(1, int))[0, 0] == pytest.approx([0.25, 0.75])


def test_a_derivative_rule_that_would_read_a_new_value_is_refused():
    k = [1.0]
    scaled = jax.custom_jvp(lambda t: k[0] * t)
    scaled.defjvp(lambda t, dt: (scaled(t[0]), k[0] * dt[0]))
    model = ebm.Model(lambda theta, x: -scaled(theta) @ x, np.zeros(1), [2])
    fit = fit_one_site(model, optimizer="lbfgs", covariance=False)
    k[0] = 2.0
    with pytest.raises(ebm.InputError, match="energy has changed since the fit"):
        _ = fit.se


@pytest.mark.slow_except("procedure1")
@pytest.mark.parametrize("procedure", [lambda estimator: estimator, partial(ebm.Lasso, select=None)])
def test_a_transfer_is_taken_as_it_is_at_each_fit(procedure):
    def transfer(t):  # greatest where the mean of t is the target
        return -((t - target) ** 2)

    fits = []
    for target in (1.0, 3.0):  # noqa: B007
        estimator = ebm.Estimator(neighborhoods.flips(), ebm.Transfer.from_log_odds(transfer, concave=True))
        with pytest.warns(ebm.FitWarning, match="inconsistent"):
            fits.append(fit_one_site(ebm.LogLinear(lambda x: x, [2]), procedure(estimator), l1=1e-9))
    assert [fit.theta[0] for fit in fits] == pytest.approx([0.5, 1.5], abs=1e-4)
    assert fits[0].score(ROWS, kind="criterion") == pytest.approx([-(1.5**2), -(0.5**2)], abs=1e-3)
    assert estimator == fits[1].estimator != fits[0].estimator


@pytest.mark.slow
def test_a_neighborhood_is_taken_as_it_is_at_each_use():
    flips = np.eye(2)[:1]
    own = neighborhoods.custom(lambda x: (abs(x - flips)[:, None], jnp.ones((len(flips), 1), bool)))
    model, estimator = ebm.Ising(2), ebm.contrastive(own + neighborhoods.sites())
    params, x = model.unflatten([1.0, 2.0, 0.0]), oracle.draw_ising(2, 100, spread=1)
    assert ebm.log_odds(model, estimator, params, [1, 1]).tolist() == [1, 1, 2]
    fit = ebm.fit(model, x, estimator)
    flips = np.eye(2)[::-1]
    assert ebm.log_odds(model, estimator, params, [1, 1]).tolist() == [2, 1, 1, 2]
    assert ebm.log_odds(model, fit.estimator, params, [1, 1]).tolist() == [1, 1, 2]


def test_a_refit_with_unchanged_functions_compiles_nothing():
    model = ebm.Model(jitted(np.ones(1)), np.zeros(1), [2], multilinear=True)
    mirror = neighborhoods.custom(lambda x: ((1 - x)[None, None], jnp.ones((1, 1), bool)))
    estimator = ebm.Estimator(mirror, lambda r: -((1 - r) ** 2))
    for is_first in (True, False):
        with compilations() as compiled:
            assert fit_one_site(model, estimator).se == pytest.approx([ERROR])
        assert bool(compiled) == is_first


def test_a_captured_variable_can_be_differentiated():
    def criterion(k):
        return ebm.criterion(ebm.Ising(1), ebm.Estimator(neighborhoods.flips(), lambda r: k * r), params, [[1]])

    params = ebm.Ising(1).unflatten([LOG_ODDS])
    assert jax.grad(criterion)(2.0) == pytest.approx(0.75)


@pytest.mark.slow
@pytest.mark.parametrize("jit_first", [False, True])
def test_features_may_index_with_numpy_arrays(jit_first):
    i, j = np.triu_indices(5, 1)

    def features(x):
        return jnp.concatenate([x, x[i] * x[j]])

    own, x = jax.jit(features), oracle.draw_ising(5, 400, spread=0.5)
    if jit_first:
        own(jnp.ones(5))
    model = ebm.LogLinear(own if jit_first else features, [2] * 5)
    assert ebm.criterion(model, "pl", model.params, x) == pytest.approx(np.log(0.5), rel=1e-5)
    assert ebm.fit(model, x).theta == pytest.approx(ebm.fit("ising", x).theta, abs=1e-6)
    assert own(jnp.ones(5, int)).tolist() == [1] * 15  # a new trace of the user's own still works


@pytest.mark.parametrize("energy_of", [plain, jitted])
def test_a_captured_float32_array_costs_the_user_no_compiled_program(energy_of):
    own = jax.jit(lambda x: x + 1)
    own(1.0)
    fit = fit_one_site(ebm.Model(energy_of(np.ones(1, np.float32)), np.zeros(1), [2]))
    with compilations() as compiled:
        own(1.0)
    assert fit.theta == pytest.approx([LOG_ODDS])
    assert not compiled


def test_a_value_read_inside_custom_root_is_read_anew():
    k = [1.0]

    def residual(u):
        return u - k[0]

    def energy(theta, x):
        return -lax.custom_root(residual, 0.0, lambda f, u: u - f(u), lambda g, b: b / g(1.0)) * theta @ x

    model = ebm.Model(energy, np.zeros(1), [2])
    for k[0] in (1.0, 2.0):
        assert ebm.log_odds(model, "pl", np.ones(1), [1]) == pytest.approx(np.array(k))
