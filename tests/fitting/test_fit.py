import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import ebmjax as ebm
from ebmjax.engine.solvers import NAMED_SOLVERS
from ebmjax.models.builtin.pairwise import PairwiseParams
from tests import oracle

RNG = np.random.default_rng(1)
X = oracle.draw_ising(4, 300)
PAIRS = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]})


def check(result, theta, cov, tolerance=1e-7):
    assert result.converged
    np.testing.assert_allclose(result.theta, theta, atol=tolerance)
    np.testing.assert_allclose(result.cov, cov, atol=tolerance)
    np.testing.assert_allclose(result.se, np.sqrt(cov.diagonal()), atol=tolerance)


def test_pair_counts_in_each_convention():
    result = ebm.fit("ising", PAIRS, counts=[40, 10, 10, 40])
    np.testing.assert_allclose(result.theta, [-1.3863, -1.3863, 2.7726], atol=5e-5)
    assert result.se[2] == pytest.approx(np.sqrt(2 / 40 + 2 / 10))  # Woolf's error of a log odds ratio
    np.testing.assert_allclose(result.to_spins().theta, [0, 0, 0.6931], atol=5e-5)
    np.testing.assert_allclose(result.to_w().to_frame().loc["a:b", ["estimate", "se"]], [1.3863, 0.25], atol=5e-5)
    negative = ebm.fit("ising", PAIRS, counts=[10, 40, 40, 10])
    assert negative.to_frame().loc["a:b", "estimate"] == pytest.approx(-2.7726, abs=5e-5)
    assert "-2.7726" in negative.summary()


def test_spins_equal_a_fit_in_spins_errors_included():
    model = ebm.Model(lambda theta, x: -spin_features(2 * x - 1) @ theta, np.zeros(10), [2] * 4, multilinear=True)
    direct, converted = ebm.fit(model, X), ebm.fit("ising", X).to_spins()
    check(direct, converted.theta, converted.cov)


def spin_features(s):
    i, j = np.triu_indices(len(s), 1)
    return jnp.concatenate([s, s[i] * s[j]])


def test_counts_weights_and_penalty_against_numpy():
    counts, weights = RNG.uniform(0.5, 3, 300), RNG.uniform(0.2, 5, 300)
    result = ebm.fit("ising", X, counts=counts, weights=weights, l2=3)
    check(result, *oracle.ising_pl(X, counts, weights, np.repeat([0, 3], [4, 6])))
    assert "l2 = 3 on all 6 couplings" in result.notes[0]
    assert "penalised" in result.summary()
    bread = np.linalg.inv(result.H)
    penalty = np.diag(2 * result.l2 * (1 + abs(result.theta))) / (result.n * 4**2)  # m is a mean over four sites
    np.testing.assert_allclose(bread @ (result.J + penalty) @ bread / result.n, result.cov, atol=1e-12)
    check(ebm.fit("ising", X, counts=counts, weights=1000 * weights, l2=3), result.theta, result.cov, 1e-12)


def test_h_and_j_are_on_the_papers_scale(x64):
    result = ebm.fit("ising", X, "rm")
    scores = ebm.scores(result.model, "rm", result.params, X)
    np.testing.assert_allclose(result.H, ebm.hessian(result.model, "rm", result.params, X), atol=1e-14)
    np.testing.assert_allclose(result.J, scores.T @ scores / 300, atol=1e-14)


def test_counts_repeat_rows_and_weights_do_not():
    column = {"a": [1, 1, 0, 0]}
    assert ebm.fit("ising", column, counts=[2] * 4).se == pytest.approx([0.7071], abs=5e-5)
    assert ebm.fit("ising", column, weights=[2] * 4).se == pytest.approx([1.0])


def test_a_penalty_per_name():
    result = ebm.fit("ising", X, l2={"x0:x1": 9, "couplings": 1, "x2": 0.5})
    check(result, *oracle.ising_pl(X, ridge=np.array([0, 0, 0.5, 0, 9, 1, 1, 1, 1, 1])))


@pytest.mark.parametrize(
    "options",
    [
        {"fixed": {"x1:x0": 0.7, "x3": 0}},
        {"fixed": ["x0:x1", "x3"], "init": {"x0:x1": 0.7}},
        {"fixed": np.isin(np.arange(10), [3, 4]), "init": 0.7 * (np.arange(10) == 4)},
        {"fixed": PairwiseParams(np.arange(4) == 3, np.arange(6) == 0), "init": PairwiseParams(0, 0.7)},
        {"fixed": {"x0:x1": 0.7, "x3": 0}, "optimizer": "lbfgs", "tol": 1e-8},
    ],
)
def test_fixed_in_each_form(options):
    result = ebm.fit("ising", X, **options)
    check(result, *oracle.ising_pl(X, start=0.7 * (np.arange(10) == 4), free=~np.isin(np.arange(10), [3, 4])))
    assert result.theta[4] == 0.7
    assert result.summary().count("fixed") == 2


def test_init_from_a_fit_takes_no_step():
    assert ebm.fit("ising", X, init=ebm.fit("ising", X)).steps == 0


@pytest.mark.parametrize(("name", "distinct"), [("pl", 400), ("ml", 400), ("ml", 3)])
def test_one_conditional_site_is_a_logistic_regression(name, distinct):
    y = np.column_stack([np.ones(distinct), RNG.normal(2000, 10, distinct), RNG.normal(0, 1e-4, distinct)])
    y = np.resize(y, (400, 3))
    x = RNG.logistic(size=400) < (y - y.mean(0)) @ [0, 0.05, 5e3]
    model = ebm.Model(lambda p, x, y: -x[0] * (y @ p), np.zeros(3), [2], conditional=True)
    result, peer = ebm.fit(model, x, name, y=y), sm.Logit(x, y).fit(disp=0, cov_type="HC0")
    np.testing.assert_allclose(result.theta, peer.params, rtol=1e-5)
    np.testing.assert_allclose(result.se, peer.bse, rtol=1e-5)
    assert (result.errors.sandwich.fitted.objective.m.contexts is not None) == (distinct == 3)


def test_lbfgs_is_well_conditioned_for_a_users_badly_scaled_energy():
    scales = 10.0 ** np.linspace(-4, 4, 10)
    model = ebm.Model(lambda theta, x: -spin_features(x) @ (scales * theta), np.zeros(10), [2] * 4)
    result = ebm.fit(model, X, optimizer="lbfgs", tol=1e-6)
    assert result.converged
    assert result.steps < 25
    np.testing.assert_allclose(result.theta * scales, oracle.ising_pl(X)[0], atol=1e-5)


def test_a_users_estimator_starts_from_pl_and_equals_the_named_one():
    mine, named = ebm.Estimator(ebm.neighborhoods.flips(), lambda r: -((1 - r) ** 2)), ebm.fit("ising", X, "rm")
    check(ebm.fit("ising", X, mine), named.theta, named.cov)
    with pytest.warns(ebm.FitWarning):
        np.testing.assert_allclose(ebm.fit("ising", X, mine, max_steps=0).theta, oracle.ising_pl(X)[0], atol=1e-6)


@pytest.mark.slow
def test_a_second_fit_of_the_same_shape_compiles_nothing():
    def table(distinct):
        return np.resize(np.random.default_rng(0).permutation(oracle.states([2] * 9))[:distinct], (600, 9))

    events, user = [], ebm.Model(lambda p, x: -spin_features(x) @ p, np.zeros(45), [2] * 9, multilinear=True)

    def listener(name, *_, **__):
        events.append(name)

    def fits(x, prefix):
        frame = pd.DataFrame(x).add_prefix(prefix)
        assert np.isfinite([ebm.fit("ising", frame, "rm").se, ebm.fit(user, x, optimizer="lbfgs").se]).all()

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        fits(table(250), "a")
        assert any("compile" in name for name in events)
        events.clear()
        fits(table(262), "b")  # past a power of two
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert events == ["/jax/core/compile/jaxpr_trace_duration"]  # of the user's energy, to see whether it has changed


def test_results_are_immutable_numpy_and_leave_jax_alone():
    result = ebm.fit("ising", X)
    assert not jax.config.jax_enable_x64
    assert all(type(a) is np.ndarray and a.dtype == np.float64 for a in (result.theta, result.cov, *result.params))
    with pytest.raises(AttributeError):
        result.status = "other"
    with pytest.raises(ValueError, match="read-only"):
        result.theta[0] = 1


def test_intervals_and_the_frame():
    result = ebm.fit("ising", X)
    frame = result.to_frame(0.9)
    scale, df_above, df_below, _ = result.reference
    student = sm.stats.stattools.stats.t
    np.testing.assert_allclose(frame["upper"] - frame["estimate"], student.ppf(0.95, df_below) * scale * result.se)
    np.testing.assert_allclose(frame["lower"] - frame["estimate"], student.ppf(0.05, df_above) * scale * result.se)
    np.testing.assert_allclose(frame[["lower", "upper"]], result.conf_int(0.9))
    z = result.theta / result.se
    np.testing.assert_allclose(frame["p"], 2 * student.sf(abs(z) / scale, np.where(z > 0, df_above, df_below)))
    large = ebm.fit("ising", X, counts=np.full(len(X), 10**6))
    np.testing.assert_allclose(large.conf_int(0.9)[:, 1] - large.theta, 1.6448536 * large.se)
    with pytest.raises(ebm.InputError, match=r"0\.95"):
        result.conf_int(0.05)


def test_scoring_new_rows():
    result = ebm.fit("ising", 2 * PAIRS, "ml", counts=[40, 10, 20, 30])
    scores = result.score(pd.DataFrame({"other": [5, 5], "b": [0, None], "a": [2, 0]}), kind="likelihood")
    np.testing.assert_allclose(scores, np.log([0.2, 0.5]))
    with pytest.raises(ebm.InputError, match="Column 'b' has the level 1"):
        result.score(pd.DataFrame({"a": [0, 2], "b": [2, 1]}))


def test_progress_goes_to_standard_error(capsys):
    ebm.fit("ising", X, progress=True)
    captured = capsys.readouterr()
    assert (captured.out, "decrement" in captured.err) == ("", True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": "pll"}, "Did you mean 'pl'"),
        ({"l2": -1}, "at least 0"),
        ({"l2": {"coupling": 1}}, "Did you mean 'couplings'"),
        ({"init": np.zeros(3)}, "needs 10"),
        ({"fixed": np.ones(10, bool)}, "nothing to fit"),
        ({"fixed": np.arange(10) % 2}, "mask of True and False"),
        ({"dtype": "int8"}, "float64 or float32"),
        ({"tol": 0}, "positive"),
        ({"optimizer": "adam"}, "newton"),
        ({"y": np.ones(300)}, "takes no y"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.fit("ising", X, **options)


def test_an_energy_that_returns_nan():
    with pytest.raises(ebm.InputError, match="energy is NaN"):
        ebm.fit(ebm.Model(lambda p, x: p * jnp.log(x.sum() - 1.5), 1.0, [2] * 4), X)


def test_init_from_a_fit_goes_by_name():
    frame = pd.DataFrame(X, columns=list("abcd"))
    first = ebm.fit("ising", frame)
    again = ebm.fit("ising", frame[list("dcba")], init=first, fixed=["b", "a:c"]).to_frame()["estimate"]
    assert again[["b", "c:a"]].tolist() == first.to_frame()["estimate"][["b", "a:c"]].tolist()


def test_a_fit_can_cross_processes():
    result = ebm.fit("ising", X)
    assert pickle.loads(pickle.dumps(result)).summary() == copy.deepcopy(result).summary() == result.summary()


@pytest.mark.parametrize("optimizer", NAMED_SOLVERS)
def test_every_named_solver_reaches_the_default_estimate(optimizer):
    result = ebm.fit("ising", X, optimizer=optimizer)
    assert result.converged and result.settings["optimizer"] == optimizer
    np.testing.assert_allclose(result.theta, ebm.fit("ising", X).theta, atol=1e-6)
