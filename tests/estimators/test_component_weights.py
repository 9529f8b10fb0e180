"""An estimator's weights on its components, and Σ from draws, against plain NumPy and against enumeration."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit, log_expit, softmax

import ebmjax as ebm

MODEL = ebm.Ising(3)
TRUTH = np.array([-0.5, 0.0, 0.5, 1.5, 0.0, -1.0])
STATES = np.array(list(itertools.product([0, 1], repeat=3)))
WEIGHTS = np.array([3.0, 0.5, 1.0])
SITES = ebm.neighborhoods.sites()
FLIPS = ebm.neighborhoods.flips()


def statistics(x):
    return np.column_stack([x, x[:, 0] * x[:, 1], x[:, 0] * x[:, 2], x[:, 1] * x[:, 2]])


# For each state and site, its statistics less those of the state with that site flipped.
CONTRASTS = np.stack([statistics(STATES) - statistics(STATES ^ flip) for flip in np.eye(3, dtype=int)], axis=1)
SHARES = softmax(statistics(STATES) @ TRUTH)
COUNTS = np.round(20_000 * SHARES).astype(int)
DRAWS = np.repeat(STATES, COUNTS, axis=0)  # They have the model's frequencies, but for rounding.


def sigma_by_hand(weights, theta, shares):
    r = expit(CONTRASTS @ theta)
    scores = np.einsum("c,sc,scp->sp", weights, 1 - r, CONTRASTS)
    bread = np.linalg.inv(np.einsum("s,c,sc,scp,scq->pq", shares, weights, r * (1 - r), CONTRASTS, CONTRASTS))
    return bread @ (scores.T * shares) @ scores @ bread


def weighted(weights):
    return ebm.Estimator(SITES, jnp.log, weights=weights)


@pytest.mark.slow_except("1")
@pytest.mark.parametrize("scale", [1, 1e-9])
def test_a_weighted_fit_is_the_one_by_hand(scale):
    counts = np.array([90, 30, 40, 50, 20, 60, 30, 80])
    theta = minimize(lambda theta: -counts @ log_expit(CONTRASTS @ theta) @ WEIGHTS, np.zeros(6), tol=1e-10).x
    fit = ebm.fit(MODEL, STATES, weighted(scale * WEIGHTS), counts=counts, tol=1e-6)
    np.testing.assert_allclose(fit.theta, theta, atol=1e-5)
    np.testing.assert_allclose(fit.cov, sigma_by_hand(WEIGHTS, theta, counts / 400) / 400, rtol=0.01, atol=1e-4)


def test_estimators_are_equal_if_their_weights_are():
    assert weighted(WEIGHTS) == weighted(2 * WEIGHTS) == pickle.loads(pickle.dumps(weighted(WEIGHTS)))
    assert weighted(WEIGHTS[::-1]) != weighted(WEIGHTS) != weighted(None)


def test_sampled_components_keep_their_own_weights():
    rows = np.tile(STATES[5], (2000, 1))
    losses = ebm.loss(MODEL, weighted(WEIGHTS), TRUTH, rows, key=jax.random.key(0), components=1)
    terms = -log_expit(CONTRASTS[5] @ TRUTH) * WEIGHTS / WEIGHTS.mean()
    np.testing.assert_allclose(np.unique(np.round(losses, 5)), np.sort(terms), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("draws", [None, DRAWS], ids=["enumerated", "drawn"])
def test_sigma_and_its_gradients_are_those_by_hand(draws):
    def log_det(point):
        return jnp.linalg.slogdet(ebm.population_covariance(MODEL, weighted(point[:3]), point[3:], draws=draws))[1]

    def by_hand(point):
        return np.linalg.slogdet(sigma_by_hand(point[:3], point[3:], softmax(statistics(STATES) @ point[3:])))[1]

    point = np.concatenate([WEIGHTS, TRUTH])
    value, gradient = jax.jit(jax.value_and_grad(log_det))(point)
    differences = [(by_hand(point + step) - by_hand(point - step)) / 2e-5 for step in 1e-5 * np.eye(9)]
    np.testing.assert_allclose([value, *gradient], [by_hand(point), *differences], atol=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["ml", "rm"])
def test_a_conditional_models_draws_give_what_enumeration_does(estimator):
    model = ebm.Model(lambda p, x, y: -p[0] * y * x.sum() - p[1] * x[0] * x[1], np.zeros(2), [2, 2], conditional=True)
    theta = np.array([0.7, -0.8])
    y = np.array([-1.0, 0.5, 2.0])
    states = STATES[:4, 1:]
    shares = softmax(theta[0] * np.outer(y, states.sum(axis=1)) + theta[1] * states.prod(axis=1), axis=1)
    quantiles = (np.arange(20_000) + 0.5) / 20_000  # They give the model's frequencies, but for rounding.
    draws = np.array([states[np.searchsorted(row.cumsum(), quantiles)] for row in shares])

    def log_det(theta, draws):
        return jnp.linalg.slogdet(ebm.population_covariance(model, estimator, theta, y, draws=draws))[1]

    exact, drawn = (np.hstack(jax.value_and_grad(log_det)(theta, each)) for each in (None, draws))
    np.testing.assert_allclose(drawn, exact, atol=0.005)


@pytest.mark.slow
def test_draws_read_y_by_its_labels():
    rng = np.random.default_rng(0)
    y = pd.DataFrame(rng.normal(size=(50, 2)) * [1, 5], columns=["a", "b"])
    fit = ebm.fit("crf", rng.integers(2, size=(50, 2)), y=y)
    draws = ebm.sample(fit.model, fit.theta, y=np.repeat(y.to_numpy(), 4, axis=0)).reshape(50, 4, 2)
    by_position, by_label = (
        ebm.population_covariance(fit.model, "pl", fit.theta, each, draws=draws)
        for each in (y.to_numpy(), y[["b", "a"]])
    )
    np.testing.assert_allclose(by_label, by_position, equal_nan=False)


def test_the_likelihood_of_a_model_too_large_to_enumerate():
    model = ebm.Model(lambda p, x: -p[0] * x.sum(), np.zeros(1), [2] * 40)
    draws = np.random.default_rng(0).integers(2, size=(4000, 40))
    np.testing.assert_allclose(ebm.population_covariance(model, "ml", np.zeros(1), draws=draws), [[0.1]], rtol=0.06)


@pytest.mark.slow
def test_draws_give_no_sigma_for_an_inconsistent_estimator():
    def sigma(exponent):
        estimator = ebm.Estimator(FLIPS, ebm.Transfer(lambda r, k: -((1 - r) ** k), (exponent,)))
        return ebm.population_covariance(MODEL, estimator, TRUTH, draws=DRAWS)

    consistent, biased = jax.vmap(sigma)(jnp.array([2.0, 2.1]))
    np.testing.assert_allclose(consistent, ebm.population_covariance(MODEL, "rm", TRUTH), rtol=0.01, atol=0.05)
    assert np.isnan(biased).all()
    with pytest.raises(ebm.InputError, match="not known to partition"):
        ebm.population_covariance(MODEL, ebm.contrastive(ebm.neighborhoods.hamming_ball()), TRUTH, draws=DRAWS)


@pytest.mark.slow
def test_the_closed_forms_hold_with_weights():
    estimator = ebm.Estimator(FLIPS, lambda r: -((1 - r) ** 2), weights=WEIGHTS)
    assert ebm.check_derivatives(MODEL, estimator, TRUTH, STATES).passed


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1], "Component 1 has the weight -1"),
        ([1, np.nan, 1], "Component 1 has the weight nan"),
        ([0, 0, 0], "All the components"),
        (np.ones((3, 1)), "one number for each component"),
        (pd.Series([1, 2, 3], ["x2", "x0", "x1"]), "pandas labels"),
        ([1, 2], "3 components but 2 weights"),
    ],
)
def test_faulty_weights_are_refused(weights, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.criterion(MODEL, weighted(weights), TRUTH, STATES)


def test_a_faulty_traced_weight_gives_nan():
    assert np.isnan(jax.jit(lambda w: ebm.criterion(MODEL, weighted(w), TRUTH, STATES))(np.array([1.0, -0.5, 1.0])))


def test_a_term_of_weight_zero_may_overflow_and_otherwise_has_its_derivative():
    """Under mpf, the first site's term is −exp(−θ₀/2) where that site is 1, and the other two are −1."""

    def flow(t):
        return -jnp.exp(-t / 2)

    def criterion(weights, field):
        estimator = ebm.Estimator(FLIPS, ebm.Transfer.from_log_odds(flow), weights=weights)
        return ebm.criterion(MODEL, estimator, jnp.zeros(6).at[0].set(field), np.array([1, 0, 0]))

    weights = jnp.array([0.0, 1.0, 1.0])
    both = jax.jit(jax.value_and_grad(criterion, argnums=(0, 1)))
    value, (_, by_field) = both(weights, -2000.0)
    assert (value, by_field) == (-1, 0)
    assert both(weights, -2.0)[1][0][0] == pytest.approx((1 - np.e) / 2, rel=1e-5)


def test_a_fault_in_the_draws_is_named_as_theirs():
    with pytest.raises(ebm.InputError, match=r"draws\[1, 2\] is 2"):
        ebm.population_covariance(MODEL, "pl", TRUTH, draws=[[0, 0, 0], [0, 0, 2]])
