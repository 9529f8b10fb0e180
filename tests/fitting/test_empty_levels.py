"""Nobody answers 3 on a scale of 1 to 5."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp

import ebmjax as ebm

RNG = np.random.default_rng(0)
X = np.digitize(RNG.normal(size=(500, 1)) + RNG.normal(size=(500, 2)), [-1.2, -0.4, 0.4, 1.2])
X = X[X[:, 0] != 2]
FRAME = pd.DataFrame(X + 1, columns=["a", "b"])
STATES = np.array(list(itertools.product([0, 1, 3, 4], range(5))))


def statistics(x):
    return np.column_stack([x[:, :1] == [1, 3, 4], x[:, 1:] == [1, 2, 3, 4], x.prod(axis=1)])


@pytest.fixture(scope="module")
def theta():
    """The likelihood's maximum over the states that are left, by enumeration."""
    observed = statistics(X).mean(axis=0)
    return minimize(lambda t: logsumexp(statistics(STATES) @ t) - observed @ t, np.zeros(8), tol=1e-9).x


@pytest.fixture(scope="module")
def fit():
    return ebm.fit("ordinal", FRAME, "ml")


def test_the_level_keeps_its_place_and_the_fit_converges(fit, theta):
    assert fit.converged and fit.coding["a"] == (1, 2, 3, 4, 5)
    assert any("No row has a = 3" in note for note in fit.notes)
    np.testing.assert_allclose(fit.theta[~fit.fixed], theta, atol=1e-4)
    probabilities = np.exp(statistics(STATES) @ theta - logsumexp(statistics(STATES) @ theta))
    information = len(X) * np.cov(statistics(STATES).T, aweights=probabilities, bias=True)
    bread = np.linalg.inv(information)
    sandwich = bread @ (len(X) * np.cov(statistics(X).T, bias=True)) @ bread
    np.testing.assert_allclose(fit.se[~fit.fixed], np.sqrt(np.diag(sandwich)), rtol=1e-3)


@pytest.mark.slow_except("pl")
@pytest.mark.parametrize("estimator", ["pl", "rm", "mpf", "nodewise", "sml"])
def test_other_estimators_agree(estimator, fit):
    other = ebm.fit(ebm.Ordinal({"a": 5, "b": 5}), FRAME, estimator)
    assert other.converged
    assert abs(other.theta[-1] - fit.theta[-1]) < fit.se[-1]


def test_a_penalised_or_fixed_field_is_left_to_the_user():
    assert not ebm.fit("ordinal", FRAME, l2={"fields.*": 0.1}).fixed.any()
    assert ebm.fit("ordinal", FRAME, fixed={"a=3": -5}).theta[1] == -5


def test_draws_and_scores_after_saving(fit, theta, tmp_path):
    fit.save(tmp_path / "fit")
    loaded = ebm.load(tmp_path / "fit")
    expected = statistics(X) @ theta - logsumexp(statistics(STATES) @ theta)
    np.testing.assert_allclose(loaded.score(FRAME, kind="likelihood"), expected, atol=1e-3)
    with pytest.raises(ebm.InputError, match="'a' has the level 3, which no fitted row had"):
        loaded.score({"a": [1, 3], "b": [1, 1]})
    for method in ("exact", "gibbs"):
        draws = loaded.sample(4000, method=method)
        assert set(draws.a) == {1, 2, 4, 5}
        assert draws.a.mean() == pytest.approx(FRAME.a.mean(), abs=0.1)


@pytest.mark.slow
def test_the_bootstrap_agrees_with_the_sandwich():
    fit = ebm.fit("ordinal", FRAME)
    resampled = ebm.bootstrap(fit, resamples=200)
    assert resampled.se[-1] == pytest.approx(fit.se[-1], rel=0.2)
