"""Parameters that are fixed at ±∞, and infinite offsets in an energy, which forbid or force ties."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logit

import ebmjax as ebm

BANNED = np.arange(90) % 3 == 0
TIES = (np.random.default_rng(0).random(90) < 0.3) * ~BANNED * 1
MODEL = ebm.LogLinear(lambda x: jnp.stack([x.sum(), x @ BANNED]), [2] * 90, names=["edges", "banned"])
FORBID = {"banned": -np.inf}
SHARE = TIES[~BANNED].mean()


@pytest.fixture(scope="module")
def allowed():
    """The fit to the dyads that are allowed, as if the others did not exist."""
    fit = ebm.fit(ebm.LogLinear(lambda x: x.sum()[None], [2] * 60), TIES[None, ~BANNED])
    np.testing.assert_allclose([fit.theta[0], fit.se[0]], [logit(SHARE), (60 * SHARE * (1 - SHARE)) ** -0.5])
    return fit


@pytest.mark.parametrize("sign", [-1, 1])
def test_forbidden_or_forced_dyads_count_for_nothing(allowed, sign):
    fit = ebm.fit(MODEL, np.where(BANNED, sign > 0, TIES)[None], fixed={"banned": sign * np.inf})
    assert fit.converged and fit.theta[1] == sign * np.inf and fit.se[1] == 0
    np.testing.assert_allclose(fit.conf_int()[0], allowed.conf_int()[0], atol=1e-7)
    assert fit.reference.df_above[0] == pytest.approx(allowed.reference.df_above[0])
    assert "nan" not in fit.summary().lower() and "inf" in fit.summary()


@pytest.mark.slow
def test_a_fit_with_an_infinite_parameter_is_used_like_any_other(allowed, tmp_path):
    ebm.fit(MODEL, TIES[None], fixed=FORBID).save(tmp_path / "fit")
    fit = ebm.load(tmp_path / "fit", MODEL)
    assert fit.theta[1] == -np.inf
    draws = ebm.sample(MODEL, fit.params, 200)
    assert not draws[:, BANNED].any() and draws[:, ~BANNED].mean() == pytest.approx(SHARE, abs=0.02)
    np.testing.assert_allclose(fit.score(TIES[None]), allowed.score(TIES[None, ~BANNED]))
    gradient = jax.jit(jax.grad(lambda params: ebm.loss(MODEL, "pl", params, TIES[None]).sum()))(fit.params)
    np.testing.assert_allclose(gradient, 0, atol=1e-6)
    assert ebm.wald(fit, "edges").p == pytest.approx(allowed.to_frame()["p"].iloc[0])
    np.testing.assert_allclose(ebm.contrasts(fit, "edges").theta, allowed.theta)
    assert ebm.information_criteria(fit).aic == pytest.approx(ebm.information_criteria(allowed).aic)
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
def test_an_offset_may_be_written_in_the_energy(allowed):
    model = ebm.Model(lambda edges, x: -jnp.where(x > 0, jnp.where(BANNED, -jnp.inf, edges), 0).sum(), 0.0, [2] * 90)
    fit = ebm.fit(model, TIES[None])
    np.testing.assert_allclose(fit.conf_int(), allowed.conf_int(), atol=1e-7)
    assert not fit.sample(50).to_numpy()[:, BANNED].any()
    np.testing.assert_allclose(fit.score(TIES[None]), allowed.score(TIES[None, ~BANNED]))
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


def test_too_few_free_dyads_give_no_errors():
    banned = np.arange(90) >= 8
    model = ebm.LogLinear(lambda x: jnp.stack([x.sum(), x @ banned]), [2] * 90, names=MODEL.names, multilinear=True)
    with pytest.warns(ebm.FitWarning, match="all but 8 sites"):
        assert np.isnan(ebm.fit(model, (np.arange(90) < 3)[None], fixed=FORBID).se[0])
