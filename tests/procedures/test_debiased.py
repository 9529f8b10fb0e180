"""Errors, p-values and intervals after a lasso, against a Newton step in plain NumPy."""

import json
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import ebmjax as ebm
from benchmarks.calibration.populations import Chains
from tests import likert

SITES = 4
X = Chains(SITES, 0.4, 1.0).rows(np.random.default_rng(0).random((600, SITES)))


def newton_step(theta):
    """The pseudolikelihood's Newton step from θ, and the sandwich at θ."""
    first, second = np.triu_indices(SITES, 1)
    design = np.zeros((len(X), SITES, len(theta)))
    design[:, range(SITES), range(SITES)] = 1
    design[:, first, SITES + np.arange(len(first))] = X[:, second]
    design[:, second, SITES + np.arange(len(first))] = X[:, first]
    p = expit(design @ theta)
    bread = np.linalg.inv(np.einsum("ndp,nd,ndq->pq", design, p * (1 - p), design))
    influences = np.einsum("nd,ndp->np", X - p, design) @ bread
    return influences.sum(axis=0), influences.T @ influences


@pytest.fixture(scope="module")
def fit():
    return ebm.fit("ising", X, l1=12)


@pytest.mark.slow_except("pl-False")
@pytest.mark.parametrize("refit", [False, True])
@pytest.mark.parametrize("estimator", ["pl", "nodewise"])
def test_the_debiased_estimate_is_one_newton_step_over_all_candidates(estimator, refit):
    fit = ebm.fit("ising", X, ebm.Lasso(estimator, select=None, refit=refit), l1=12)
    assert fit.left_out.any() and (fit.theta[fit.left_out] == 0).all()
    np.testing.assert_allclose(fit.debiased, fit.theta + newton_step(fit.theta)[0], atol=1e-6)
    np.testing.assert_allclose(fit.cov, newton_step(fit.debiased)[1], atol=1e-7)


def test_where_one_step_falls_short_the_steps_go_on_to_the_maximum():
    fit = ebm.fit("ising", {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, counts=[400, 10, 10, 400], l1=1000)
    assert fit.theta[2] == 0
    assert fit.debiased[2] == pytest.approx(np.log(1600))
    assert fit.se[2] == pytest.approx(np.sqrt(2 / 400 + 2 / 10))


def test_a_term_that_the_rows_cannot_determine_gets_no_p_value():
    fit = ebm.fit("ising", X[X[:, 0] + X[:, 3] < 2], l1=12)
    table = fit.to_frame()
    assert fit.converged and table.estimate["x0:x3"] < 0
    assert table.drop(columns="estimate").loc["x0:x3"].isna().all()
    assert table.drop(index="x0:x3").notna().all(axis=None)


def test_every_test_and_interval_rests_on_the_debiased_estimate(fit):
    table = fit.to_frame()
    assert list(table.columns[:3]) == ["estimate", "debiased", "se"]
    np.testing.assert_allclose(table.z, fit.debiased / fit.se)
    np.testing.assert_allclose(fit.conf_int().mean(axis=1), fit.debiased, atol=0.01)
    shared = ["debiased", "se", "lower", "upper", "p"]
    np.testing.assert_allclose(ebm.edges(fit)[shared], table[shared][SITES:])
    np.testing.assert_allclose(ebm.contrasts(fit, "couplings").to_frame(), table[SITES:])
    np.testing.assert_allclose(fit.to_spins().conf_int()[SITES:], fit.conf_int()[SITES:] / 4)
    assert [ebm.wald(fit, name).p for name in fit.names] == pytest.approx(table.p.tolist())
    ratios = ebm.delta(fit, lambda params: jnp.exp(params.couplings))
    np.testing.assert_allclose(ratios.theta, np.exp(fit.theta[SITES:]))
    np.testing.assert_allclose(ratios.debiased, np.exp(fit.debiased[SITES:]))
    np.testing.assert_allclose(ratios.se, ratios.debiased * fit.se[SITES:])


def test_a_saved_or_copied_fit_keeps_its_debiased_estimate(fit, tmp_path):
    fit.save(tmp_path / "fit")
    ebm.load(tmp_path / "fit").save(tmp_path / "again")
    for other in (ebm.load(tmp_path / "again"), pickle.loads(pickle.dumps(fit))):
        assert other.summary() == fit.summary()
        assert ebm.wald(other, "couplings").p == pytest.approx(ebm.wald(fit, "couplings").p)
        assert ebm.information_criteria(other) == pytest.approx(ebm.information_criteria(fit))


def test_the_command_gives_the_debiased_estimate(fit, cli, tmp_path):
    np.savetxt(tmp_path / "x.csv", X, "%d", ",", header="a,b,c,d", comments="")
    records = json.loads(cli("fit", tmp_path / "x.csv", "--l1", 12, "--json").out)["parameters"]
    np.testing.assert_allclose([record["debiased"] for record in records], fit.debiased)


def test_groups_are_compared_by_their_debiased_estimates():
    comparison = ebm.compare_groups("ising", X, np.arange(600) < 150, l1=12, test="wald")
    np.testing.assert_allclose(comparison.estimates, [fit.debiased for fit in comparison.fits.values()])
    assert np.isfinite(comparison.p).all()


@pytest.mark.slow
def test_a_bootstrap_calls_its_percentiles_the_spread_of_the_estimate(fit):
    draws = ebm.bootstrap(fit, resamples=5)
    assert "spread of the lasso's estimate" in draws.summary() and "percentile intervals" not in draws.summary()
    assert "spread" in ebm.plot.intervals(draws).axes[0].get_xlabel()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["ordinal", "potts"])
def test_a_lasso_keeps_the_covariates_unless_it_is_told_otherwise(model):
    table, options = likert.table(), {"y": ["age", "region"]}
    by_default = ebm.fit(model, table, l1=1e4, **options)
    without_edges = ebm.fit(model, table, fixed="couplings", **options)
    np.testing.assert_allclose(by_default.theta, without_edges.theta, atol=1e-4)
    assert not ebm.fit(model, table, l1={"couplings": 1e4, "weights": 1e4}, **options).params.weights.any()


@pytest.mark.slow
def test_a_path_keeps_an_ordinal_models_covariates_and_selects_among_a_crfs_features():
    noise = np.random.default_rng(1).normal(size=(len(X), 1))
    assert ebm.fit("ordinal", X, ebm.Lasso("nodewise"), y=noise).params.weights.all()
    assert not ebm.fit("crf", X, ebm.Lasso("nodewise"), y=noise).params.weights.any()
