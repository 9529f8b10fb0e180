"""Parameters that are fixed at ±∞, and infinite offsets in an energy, which forbid or force ties."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import logit

import ebmjax as ebm

BANNED = np.arange(90) % 3 == 0
TIES = (np.random.default_rng(0).random(90) < 0.3) * ~BANNED * 1
MODEL = ebm.LogLinear(lambda x: jnp.stack([x.sum(), x @ BANNED]), [2] * 90, names=["edges", "banned"])
FORBID = {"banned": -np.inf}
SHARE = TIES[~BANNED].mean()

# The closed forms for the 60 dyads that are allowed, as if the others did not exist.
SE = (60 * SHARE * (1 - SHARE)) ** -0.5
SQUARES = (TIES[~BANNED] - SHARE) ** 2
DF = 2 * 60 * SQUARES.mean() ** 2 / SQUARES.var()
INTERVAL = stats.t.interval(0.95, DF, logit(SHARE), SE)
LOG_LIKELIHOOD = stats.bernoulli.logpmf(TIES[~BANNED], SHARE).sum()


@pytest.mark.parametrize("sign", [-1, 1])
def test_forbidden_or_forced_dyads_count_for_nothing(sign):
    fit = ebm.fit(MODEL, np.where(BANNED, sign > 0, TIES)[None], fixed={"banned": sign * np.inf})
    assert fit.converged and fit.theta[1] == sign * np.inf and fit.se[1] == 0
    np.testing.assert_allclose([fit.theta[0], fit.se[0]], [logit(SHARE), SE])
    np.testing.assert_allclose(fit.conf_int()[0], INTERVAL, atol=1e-7)
    assert fit.reference.df_above[0] == pytest.approx(DF)
    assert "nan" not in fit.summary().lower() and "inf" in fit.summary()


@pytest.mark.slow
def test_a_fit_with_an_infinite_parameter_is_used_like_any_other(tmp_path):
    ebm.fit(MODEL, TIES[None], fixed=FORBID).save(tmp_path / "fit")
    fit = ebm.load(tmp_path / "fit", MODEL)
    assert fit.theta[1] == -np.inf
    draws = ebm.sample(MODEL, fit.params, 200)
    assert not draws[:, BANNED].any() and draws[:, ~BANNED].mean() == pytest.approx(SHARE, abs=0.02)
    np.testing.assert_allclose(fit.score(TIES[None]), LOG_LIKELIHOOD)
    gradient = jax.jit(jax.grad(lambda params: ebm.loss(MODEL, "pl", params, TIES[None]).sum()))(fit.params)
    np.testing.assert_allclose(gradient, 0, atol=1e-6)
    assert ebm.wald(fit, "edges").p == pytest.approx(2 * stats.t.sf(abs(logit(SHARE)) / SE, DF))
    np.testing.assert_allclose(ebm.contrasts(fit, "edges").theta, logit(SHARE))
    criteria = ebm.information_criteria(fit)
    np.testing.assert_allclose([criteria.aic, criteria.bic], np.array([2, np.log(60)]) - 2 * LOG_LIKELIHOOD)
    np.testing.assert_allclose(ebm.fit(MODEL, TIES[None], init=fit, fixed="banned").theta, fit.theta)
    with pytest.raises(ebm.InputError, match="x0 = 1, a state that is forbidden"):
        fit.score(np.ones((1, 90)))
    with pytest.raises(ebm.InputError, match="banned is infinite"):
        ebm.fit(MODEL, TIES[None], init=fit)


@pytest.mark.slow
def test_a_structural_zero_in_a_table_has_the_closed_form_estimate():
    rows = {"a": [0, 1, 0], "b": [0, 0, 1]}
    fit = ebm.fit("ising", rows, "ml", counts=[40, 20, 10], fixed={"a:b": -np.inf})
    np.testing.assert_allclose(fit.theta, [np.log(20 / 40), np.log(10 / 40), -np.inf], atol=1e-7)
    np.testing.assert_allclose(fit.se, np.sqrt([1 / 20 + 1 / 40, 1 / 10 + 1 / 40, 0]), atol=1e-7)
    np.testing.assert_allclose(fit.score(rows, kind="likelihood"), np.log([4 / 7, 2 / 7, 1 / 7]))
    resampled = ebm.bootstrap(fit, resamples=50)
    assert np.isfinite(resampled.conf_int()[:2]).all() and "rare answer" not in resampled.summary()


@pytest.mark.slow
def test_an_offset_may_be_written_in_the_energy():
    model = ebm.Model(lambda edges, x: -jnp.where(x > 0, jnp.where(BANNED, -jnp.inf, edges), 0).sum(), 0.0, [2] * 90)
    fit = ebm.fit(model, TIES[None])
    np.testing.assert_allclose(fit.conf_int()[0], INTERVAL, atol=1e-7)
    assert not fit.sample(50).to_numpy()[:, BANNED].any()
    np.testing.assert_allclose(fit.score(TIES[None]), LOG_LIKELIHOOD)
    assert ebm.information_criteria(fit).bic == pytest.approx(np.log(60) - 2 * LOG_LIKELIHOOD)
    with pytest.raises(ebm.InputError, match=r"infinite.*forbid"):
        ebm.fit(model, (TIES + (np.arange(90) == 3))[None])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statistic", "x", "message"),
    [
        (lambda x: x @ BANNED, TIES + (np.arange(90) == 3), "Row 0 has x3 = 1, a state that is forbidden"),
        (lambda x: x @ BANNED, np.r_[1, np.nan, TIES[2:]], "Some row has a state that is forbidden"),
        (lambda x: x.sum() > 5, TIES, "Row 0 has a state that is forbidden"),
        (lambda x: x @ BANNED / 5000, TIES, "too small to forbid"),
    ],
)
def test_a_forbidden_row_or_a_faint_statistic_is_refused(statistic, x, message):
    model = ebm.LogLinear(lambda x: jnp.stack([x.sum(), statistic(x)]), [2] * 90, names=MODEL.names, derive=False)
    with pytest.raises(ebm.InputError, match=message):
        ebm.fit(model, x[None], fixed=FORBID)


@pytest.mark.slow
def test_independent_ties_are_fitted_from_those_that_are_observed_and_free():
    ties = np.where(np.arange(90) % 9 == 1, np.nan, TIES)
    fit = ebm.fit(MODEL, ties[None], fixed=FORBID)
    share = np.nanmean(ties[~BANNED])
    np.testing.assert_allclose([fit.theta[0], fit.se[0]], [logit(share), (50 * share * (1 - share)) ** -0.5])

    is_hidden = ~BANNED & (np.arange(90) >= 12)
    with pytest.warns(ebm.FitWarning, match="all but 8 sites"):
        assert np.isnan(ebm.fit(MODEL, np.where(is_hidden, np.nan, TIES)[None], fixed=FORBID).se[0])


@pytest.mark.slow
@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-8), ("ais", 0.3)])
def test_log_z_and_the_entropy_are_those_of_the_allowed_states(sign, method, tolerance):
    params = np.array([logit(SHARE), sign * np.inf])
    log_z = -60 * np.log1p(-SHARE) + (sign > 0) * 30 * logit(SHARE)
    options = {"method": method, "chains": 128, "steps": 200}
    assert ebm.log_partition(MODEL, params, **options).value == pytest.approx(log_z, abs=tolerance)
    assert ebm.entropy(MODEL, params, **options).value == pytest.approx(-LOG_LIKELIHOOD, abs=3 * tolerance)


def test_a_query_refuses_a_faint_statistic():
    model = ebm.LogLinear(lambda x: x[:1] / 5000, [2, 2], names=["share"])
    with pytest.raises(ebm.InputError, match="share is too small to forbid"):
        ebm.marginals(model, [-np.inf])
