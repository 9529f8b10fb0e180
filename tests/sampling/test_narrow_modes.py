"""Log Z and the entropy of models with a mode that annealing does not reach, against closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import gammaln, logsumexp

import ebmjax as ebm

SITES = 30
PATTERN = np.arange(SITES) % 2


def exact(log_weights, states):
    """Log Z and the entropy, from the log weight of a state at each Hamming distance from a centre."""
    sites, distance = len(log_weights) - 1, np.arange(len(log_weights))
    log_counts = gammaln(sites + 1) - gammaln(distance + 1) - gammaln(sites - distance + 1)
    log_mass = log_counts + distance * np.log(states - 1) + log_weights
    log_z = logsumexp(log_mass)
    return log_z, log_z - np.exp(log_mass - log_z) @ log_weights


def by_distance(centre, states):
    return ebm.Model(lambda p, x: -p[jnp.sum(x != centre)], np.zeros(len(centre) + 1), sizes=[states] * len(centre))


def assert_covers(estimate, truth, most_error):
    assert np.all(abs(estimate.value - truth) < 4 * estimate.error + 1e-6) and np.all(estimate.error < most_error)


@pytest.mark.slow_except("corner")
@pytest.mark.parametrize(
    ("centre", "states", "log_weight"),
    [
        pytest.param(np.zeros(SITES), 2, lambda k: -0.3 * k + 16.63 * (k == 0), id="corner"),
        pytest.param(np.zeros(SITES), 2, lambda k: -0.3 * k + 13.5 * (k == 0), id="light corner"),
        pytest.param(np.ones(SITES), 2, lambda k: 17.5 * (k <= 1), id="ball"),
        pytest.param(np.full(16, 2), 4, lambda k: 22.0 * (k == 0), id="middle category"),
    ],
)
def test_a_mode_at_a_corner_is_counted(centre, states, log_weight):
    params, model = log_weight(np.arange(len(centre) + 1)), by_distance(centre, states)
    log_z, entropy = exact(params, states)
    assert_covers(ebm.log_partition(model, params, steps=200), log_z, 0.03)
    assert_covers(ebm.entropy(model, params, steps=200), entropy, 0.3)


@pytest.mark.slow
def test_a_fit_counts_a_mode_at_one_of_its_rows_and_so_do_its_scores(tmp_path):
    model = ebm.Model(
        lambda p, x: -p["a"] * x.sum() - p["b"] * jnp.all(x == PATTERN), {"a": 0.0, "b": 0.0}, sizes=[2] * SITES
    )
    x = np.vstack([np.random.default_rng(0).integers(2, size=(300, SITES)), [PATTERN] * 100])
    fit = ebm.fit(model, x, init={"b": 20.0}, fixed=["b"])
    a = float(fit.params["a"])
    log_z = np.logaddexp(SITES * np.logaddexp(0, a), a * PATTERN.sum() + np.log(np.expm1(20)))
    assert_covers(fit.log_partition(steps=200), log_z, 0.03)
    scores = fit.score(x[:2], kind="likelihood", steps=200)
    np.testing.assert_allclose(scores, a * x[:2].sum(axis=1) - log_z, atol=0.03)

    fit.save(tmp_path / "fit.ebm")  # which holds no rows, so the search starts from those that are scored
    score = ebm.load(tmp_path / "fit.ebm", model=model).score(x[-2:], kind="likelihood", steps=200)
    np.testing.assert_allclose(score, a * PATTERN.sum() + 20 - log_z, atol=0.03)


@pytest.mark.slow
def test_each_case_of_a_conditional_model_has_its_own_modes():
    model = ebm.Model(lambda p, x, y: -p * y * (x.sum() == 0), 0.0, sizes=[2] * SITES, conditional=True)
    y = np.array([0.5, 20.0, 24.0])
    assert_covers(ebm.log_partition(model, 1.0, y=y, steps=200), np.log(2.0**SITES + np.expm1(y)), 0.03)
