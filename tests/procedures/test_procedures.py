import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm

import ebmjax as ebm
from benchmarks.calibration import procedures, rates
from tests import oracle
from tests.zoo import ZOO, Y

X = oracle.draw_ising(4, 2000)


@pytest.mark.slow_except("by design")
@pytest.mark.parametrize("model", [ebm.Ising(4), ebm.Boltzmann(4, 2)], ids=["by design", "by search"])
def test_nodewise_is_the_mean_of_logistic_regressions_with_their_joint_sandwich(model):
    theta, influence = np.zeros(10), np.zeros((2000, 10))
    for i in range(4):
        peer = sm.Logit(X[:, i], sm.add_constant(np.delete(X, i, axis=1))).fit(disp=0)
        places = [i, *(model.names.index(f"x{min(i, j)}:x{max(i, j)}") for j in range(4) if j != i)]
        share = np.array([1, 0.5, 0.5, 0.5])
        theta[places] += share * peer.params
        influence[:, places] += share * (peer.model.score_obs(peer.params) @ peer.cov_params())
    result = ebm.fit(model, X, "nodewise")
    np.testing.assert_allclose(result.theta, theta, atol=1e-7)
    np.testing.assert_allclose(result.cov, influence.T @ influence, atol=1e-9)
    with pytest.raises(ebm.InputError, match="no H or J"):
        result.H  # noqa: B018


def test_nodewise_withholds_an_error_if_either_copy_has_none():
    with pytest.warns(ebm.FitWarning, match=r"a:b \(from a\)"):
        result = ebm.fit("ising", {"a": [0, 0, 1], "b": [0, 1, 0]}, "nodewise", counts=[9, 8, 7])
    assert np.isnan(result.se).tolist() == [False, False, True]


@pytest.mark.slow_except("pl-None")
@pytest.mark.parametrize(("name", "components"), [("pl", None), ("rm", 2)])
def test_minibatches_come_within_their_tolerance_of_the_optimum(name, components):
    options = {"counts": 1 + 3 * X[:, 0], "l2": 30, "fixed": {"x0:x1": 0.25}}
    exact = ebm.fit("ising", X, name, **options)
    result = ebm.fit("ising", X, name, optimizer=optax.adam(0.01), components=components, batch_size=256, **options)
    assert (result.status, result.settings["dtype"], result.theta[4]) == ("converged", "float32", 0.25)
    assert np.all(abs(result.theta - exact.theta) <= 0.7 * exact.se)
    np.testing.assert_allclose(result.se, exact.se, rtol=0.05)


def test_minibatches_that_fall_short_or_meet_separation_do_not_converge():
    optimizer = optax.sgd(0.5)
    for data, options in [(X, {"max_steps": 3}), (X[X[:, 0] + X[:, 1] < 2], {})]:
        with pytest.warns(ebm.FitWarning):
            result = ebm.fit("ising", data, optimizer=optimizer, **options)
        assert np.isnan(result.se[4])


@pytest.mark.parametrize("name", ["potts", "crf", "bent"])
@pytest.mark.slow
def test_sml_agrees_with_exact_ml_errors_included(name):
    bent = ebm.Model(
        lambda t, x: -x @ t[:4] - jnp.tanh(t[4] + 0.5) * x[0] * x[1] - t[5] ** 3 * x[2] * x[3],
        np.full(6, -0.3),
        [2] * 4,
    )
    model, y = bent if name == "bent" else ZOO[name].model, np.tile(Y, (700, 1)) if name == "crf" else None
    x = X if name == "bent" else ebm.sample(model, ZOO[name].params, 2100, y=y)
    exact, result = (ebm.fit(model, x, estimator, y=y) for estimator in ("ml", "sml"))
    assert result.converged
    assert np.max(abs(result.theta - exact.theta) / exact.se) < 0.5
    np.testing.assert_allclose(result.se, exact.se, rtol=0.2)


@pytest.mark.slow
def test_sml_reaches_ml_on_ordinal_items_that_are_missing_at_random():
    """The items' features are so correlated that matching moments leave θ several standard errors off."""
    found = rates(partial(procedures.sml_with_skipped_items, 2000), 2)
    assert found["alarm over half an error from ml"] == (0, 0, 0)


@pytest.mark.optimised
@pytest.mark.slow
def test_sml_does_not_converge_where_its_chains_are_too_few_for_the_rows():
    """With one parameter, the moments can match by chance while the chains' noise is many standard errors."""
    model, x = ebm.Model(lambda a, x: -a * x.sum(), 0.0, [2] * 2), np.array([[0, 0], [0, 1], [1, 1]])
    with warnings.catch_warnings(action="ignore", category=ebm.FitWarning):
        fits = [ebm.fit(model, x, ebm.SML(16), counts=[4000] * 3, max_steps=300, seed=seed) for seed in range(12)]
    assert {fit.status for fit in fits} == {"max_steps"}
    enough = ebm.fit(model, x, "sml", counts=[4000] * 3)
    assert enough.converged and abs(enough.theta[0]) < enough.se[0] / 2


@pytest.mark.optimised
@pytest.mark.slow
def test_sml_moves_from_pl_to_match_the_moments_of_a_model_that_is_wrong():
    x = np.repeat(oracle.states([2] * 5), np.where(oracle.states([2] * 5).sum(axis=1) % 5, 20, 4000), axis=0)
    x = np.vstack([x, np.tile([1, 1, 0, 0, 0], (3000, 1))])

    def mismatch(result):
        every, p = oracle.distribution(lambda s: -oracle.ising_features(s) @ result.theta, [2] * 5)
        features = oracle.ising_features(x)
        return np.max(abs(p @ oracle.ising_features(every) - features.mean(0)) / features.std(0)) * np.sqrt(len(x))

    assert mismatch(ebm.fit("ising", x, "sml")) < 1.5 < 5 < mismatch(ebm.fit("ising", x))


@pytest.mark.slow
def test_sml_reports_separation_and_too_few_steps():
    with pytest.warns(ebm.FitWarning, match="x0:x1"):
        result = ebm.fit("ising", X[X[:, 0] + X[:, 1] < 2], "sml")
    assert (result.status, np.isnan(result.se[4])) == ("unbounded", True)
    with pytest.warns(ebm.FitWarning, match="max_steps"):
        assert ebm.fit("ising", X, "sml", init=np.ones(10), max_steps=2).status == "max_steps"


@pytest.mark.slow
def test_the_non_local_search_finds_both_modes():
    model = ebm.Ising(8, tied=True)
    x = ebm.sample(model, model.unflatten([-3.5, 1.0]), 2000)
    pl, non_local, ml = (ebm.fit(model, x, e).to_spins().se[0] for e in ("pl", ebm.NonLocal(1, 2), "ml"))
    assert ml < non_local < pl / 2


@pytest.mark.optimised
@pytest.mark.slow
def test_sml_tempers_chains_that_stay_in_their_modes():
    model = ebm.Ising(16, tied=True)
    x = ebm.sample(model, model.unflatten([-6.0, 0.8]), 200, seed=1)
    exact, result = (ebm.fit(model, x, estimator) for estimator in ("ml", "sml"))
    assert result.converged and "were tempered" in " ".join(result.notes)
    assert np.max(abs(result.to_spins().theta - exact.to_spins().theta) / exact.to_spins().se) < 0.5
    np.testing.assert_allclose(result.se, exact.se, rtol=0.25)


@pytest.mark.optimised
@pytest.mark.slow
def test_sml_says_when_even_tempered_chains_do_not_mix():
    model = ebm.Model(lambda p, x: -p * x.sum() - 60 * (x == 1).all(), 0.0, [2] * 30, derive=False)
    with pytest.warns(ebm.FitWarning, match="has not equilibrated"):
        result = ebm.fit(model, np.random.default_rng(0).integers(2, size=(200, 30)), "sml")
    assert result.status == "stalled" and np.isnan(result.se).all()


@pytest.mark.slow
def test_sml_finds_redundant_parameters():
    with pytest.warns(ebm.FitWarning, match="Singular"):
        assert ebm.fit("rbm", X, "sml", model_options={"hidden": 4}).status == "singular"


def test_a_penalty_does_not_hide_copies_that_a_site_cannot_identify():
    with pytest.raises(ebm.InputError, match="Use pl"):
        ebm.fit("three-site", X[:, :3], "nodewise", l2=1e-4)


@pytest.mark.filterwarnings("ignore::ebmjax.FitWarning")
def test_an_optimiser_that_asks_for_the_loss():
    result = ebm.fit("ising", X, optimizer=optax.lbfgs(), batch_size=1024, max_steps=50)
    np.testing.assert_allclose(result.theta, oracle.ising_pl(X)[0], atol=0.2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ebmjax.FitWarning")
def test_sml_goes_on_from_a_checkpoint_when_its_steps_are_raised(tmp_path):
    def fitted(max_steps, **options):
        return ebm.fit("ising", X, ebm.SML(chains=64), tol=1e-3, max_steps=max_steps, **options)

    fitted(100, checkpoint=tmp_path / "state")
    np.testing.assert_array_equal(fitted(300, checkpoint=tmp_path / "state").theta, fitted(300).theta)
