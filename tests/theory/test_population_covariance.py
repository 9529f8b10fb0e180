"""`population_covariance`, against the Fisher information in NumPy, `asymptotics` and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ebmjax as ebm
from tests.zoo import ZOO, Y

pytestmark = pytest.mark.usefixtures("x64")

ISING = ZOO["ising"]


def test_the_likelihoods_is_the_inverse_information():
    x, p = ISING.distribution()
    i, j = np.triu_indices(4, 1)
    information = np.cov(np.hstack([x, x[:, i] * x[:, j]]).T, aweights=p, ddof=0)
    np.testing.assert_allclose(ebm.population_covariance(ISING.model, "ml", ISING.params), np.linalg.inv(information))


@pytest.mark.slow_except("crf-pl")
@pytest.mark.parametrize(("name", "estimator"), [("potts", "rm"), ("crf", "pl"), ("crf", "ml")])
def test_it_equals_asymptotics(name, estimator):
    case, y = ZOO[name], Y if name == "crf" else None
    expected = ebm.asymptotics(case.model, estimator, case.params, y=y).sigma
    np.testing.assert_allclose(ebm.population_covariance(case.model, estimator, case.theta, y), expected, atol=1e-8)


@pytest.mark.slow
def test_the_gradient_of_its_log_determinant_matches_finite_differences():
    def log_det(point):
        return jnp.linalg.slogdet(ebm.population_covariance(ISING.model, ebm.power(point[-1]), point[:-1]))[1]

    point, steps = np.append(ISING.theta, 0.6), 1e-5 * np.eye(11)
    above, below = jax.vmap(log_det)(np.vstack([point + steps, point - steps])).reshape(2, -1)
    np.testing.assert_allclose(jax.grad(log_det)(point), (above - below) / 2e-5, rtol=1e-6, atol=1e-8)


def test_it_is_nan_where_there_is_no_such_covariance():
    full, inconsistent = ZOO["full potts"], ebm.Estimator(ebm.neighborhoods.flips(), lambda r: r)
    assert np.isnan(ebm.population_covariance(full.model, "pl", full.theta)).all()
    assert np.isnan(ebm.population_covariance(ISING.model, inconsistent, ISING.theta)).all()


def test_too_many_states_are_refused():
    with pytest.raises(ebm.InputError, match="too many to enumerate"):
        ebm.population_covariance(ebm.Ising(30), "pl", np.zeros(465))
