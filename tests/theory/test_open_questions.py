import numpy as np
import pytest
from scipy.integrate import fixed_quad
from scipy.optimize import minimize_scalar

import ebmjax as ebm
from tests import oracle
from tests.zoo import ZOO

MACHINE, W = ebm.ThreeSiteMachine(), np.array([2.0, 2, 2, -2, -2, -2])


def excess(model, estimator, params):
    return ebm.compare(model, estimator, "ml", params).log_det_difference


@pytest.mark.slow
def test_the_designed_transfer_beats_every_power(x64):
    assert [round(excess(MACHINE, name, W), 3) for name in ("pl", "mpf")] == [0.408, 0.345]
    best = minimize_scalar(lambda alpha: excess(MACHINE, ebm.power(alpha), W), bounds=(-4, 1))
    assert round(best.fun, 3) == 0.299 and abs(best.x + 2) < 0.3
    designed = ebm.design_transfer(MACHINE, W)
    assert round(excess(MACHINE, designed, W), 3) <= 0.293

    # It is consistent elsewhere too, and `fit` finds its maximum.
    case = ZOO["three-site"]
    np.testing.assert_allclose(ebm.fit(MACHINE, estimator=designed, **case.population()).theta, case.theta, atol=1e-6)
    g, r = designed.transfer, np.linspace(0.001, 0.97, 60)
    np.testing.assert_allclose(g.weight(r), g.weight(1 - r))
    np.testing.assert_allclose(g.value(0.97), fixed_quad(lambda r: g.weight(r) / r, 0.5, 0.97, n=60)[0], rtol=1e-7)


@pytest.mark.slow
def test_on_the_courts_votes_pl_is_about_the_best(shared):
    fit = ebm.fit("ising", shared / "data" / "scotus_rehnquist.csv")
    found = [excess(fit.model, name, fit.params) for name in ("pl", "rm", "mpf")]
    assert [round(value, digits) for value, digits in zip(found, (3, 2, 2), strict=True)] == [0.345, 4.55, 2.73]
    assert round(excess(fit.model, ebm.design_transfer(fit.model, fit.params), fit.params), 3) <= 0.344


@pytest.mark.slow
def test_the_sandwich_covers_where_the_inverse_hessian_does_not(shared):
    fit = ebm.fit("ising", shared / "data" / "scotus_rehnquist.csv")
    result = ebm.simulate(fit.model, "pl", fit.params, 464, datasets=500)
    naive = np.sqrt(np.linalg.inv(-9 * 464 * ebm.asymptotics(fit.model, "pl", fit.params).H).diagonal())
    assert abs(result.coverage.mean() - 0.95) < 0.012
    assert abs(np.mean(abs(result.theta - fit.theta) < 1.96 * naive) - 0.83) < 0.03


@pytest.mark.slow
def test_only_the_logarithm_serves_larger_sets_and_nothing_serves_overlapping_ones():
    case = ZOO["potts"]
    assert ebm.design_transfer(case.model, case.params, ebm.neighborhoods.sites()).transfer.weight(
        0.2
    ) == pytest.approx(1)
    with pytest.raises(ebm.InputError, match="Inconsistent"):
        ebm.design_transfer(ebm.Ising(3), np.arange(6) / 4, ebm.neighborhoods.hamming_ball())


def test_influence_is_the_effect_of_a_little_contamination():
    case = ZOO["ising"]
    (x, p), result = case.distribution(), ebm.influence(case.model, "pl", case.params)
    moved = [[oracle.ising_pl(x, p + e * (point - p))[0] for e in (1e-6, -1e-6)] for point in np.eye(16)]
    expected = -np.diff(moved, axis=1)[:, 0] / 2e-6
    np.testing.assert_allclose(result.values, expected, atol=1e-5)
    lengths = np.sqrt(np.sum(expected @ np.linalg.inv(oracle.ising_pl(x, p)[1]) * expected, axis=1))
    np.testing.assert_allclose(
        [result.sensitivity, result.standardized], [np.linalg.norm(expected, axis=1).max(), lengths.max()]
    )
    assert result.worst == lengths.argmax()
    np.testing.assert_allclose(ebm.influence(case.model, "pl", case.params, x[3:5]).values, result.values[3:5])


def test_the_variance_of_sml_from_the_explicit_gibbs_kernel():
    theta = np.array([-1.5, -2, -1, 2, 1.5, 2])
    x, p = oracle.distribution(lambda x: -oracle.ising_features(x) @ theta, [2] * 3)
    kernel, f = np.eye(8), oracle.ising_features(x) - p @ oracle.ising_features(x)
    for bit in (4, 2, 1):
        step = (np.arange(8)[:, None] | bit == np.arange(8) | bit) * p
        kernel = kernel @ (step / step.sum(axis=1, keepdims=True))
    lags = [f.T * p @ np.linalg.matrix_power(kernel, k) @ f for k in range(200)]
    inverse, result = np.linalg.inv(lags[0]), ebm.stochastic_variance(ebm.Ising(3), theta)
    expected = inverse + 3 * inverse @ (sum(a + a.T for a in lags) - lags[0]) @ inverse / 9
    np.testing.assert_allclose(result.variance("sml", 10), expected, rtol=1e-7)
    assert result.log_det("pl", 3) == np.inf and result.to_frame([1e9]).loc["sml", 1e9] < 1e-6


@pytest.mark.parametrize(("label", "k"), [("pl/1", 1), ("rm/2", 2)])
def test_the_variance_on_sampled_components_is_that_of_averaged_descent(label, k):
    theta, runs, steps, rng = np.array([0.3, -0.2, 0, 0.5, -0.5, 0.2]), 2000, 1500, np.random.default_rng(0)
    x, p = oracle.distribution(lambda x: -oracle.ising_features(x) @ theta, [2] * 3)
    gaps = oracle.ising_features(x)[:, None] - oracle.ising_features(x)[np.arange(8)[:, None] ^ [4, 2, 1]]
    gain = -np.linalg.inv(ebm.asymptotics(ebm.Ising(3), label[:2], theta).H)
    now = np.tile(theta, (runs, 1))
    for step in range(steps):  # a Newton step of 1/n has the limit of the averaged iterates
        drawn = gaps[rng.choice(8, (runs, 1), p=p), (rng.integers(3, size=(runs, 1)) + np.arange(k)) % 3]
        s = 1 / (1 + np.exp(np.einsum("rkp,rp->rk", drawn, now)))
        now += np.einsum("rk,rkp->rp", s if k == 1 else 2 * s * s * (1 - s), drawn) @ gain / k / (step + 10_000)
    result = ebm.stochastic_variance(ebm.Ising(3), theta, components=k)
    observed = now.var(axis=0) * (steps + 10_000) ** 2 / steps * (1 + k)
    np.testing.assert_allclose(observed, result.noise[label].diagonal(), rtol=0.12)
