import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.theory import estimator_choice
from ebmjax.theory.estimator_choice import recommendation
from tests import oracle
from tests.zoo import ZOO, Y

MACHINE, W = ebm.ThreeSiteMachine(), np.array([2.0, 2, 2, -2, -2, -2])
BALL = ebm.contrastive(ebm.neighborhoods.hamming_ball())
TRUTH = np.random.default_rng(1).dirichlet([3] * 16)


@pytest.mark.parametrize(
    ("estimator", "values"),
    [
        ("ml", [21.718440] * 2),
        ("pl", [22.126672, 22.702646]),
        ("rm", [22.361210, 22.930707]),
        ("gsm", [22.035824, 23.423663]),
    ],
)
def test_log_det_of_the_papers_model(estimator, values):
    found = [ebm.asymptotics(MACHINE, estimator, w) for w in (W, -W)]
    np.testing.assert_allclose([a.log_det for a in found], values, atol=1e-6)
    np.testing.assert_allclose(np.linalg.slogdet(found[0].sigma)[1], values[0], atol=1e-6)
    assert found[0].status == "ok" and not found[0].bias.any() and found[0].log_det_error == 0


@pytest.mark.parametrize(("w", "low", "high"), [(W, -9.808503, 19.479337), (-W, -6.505264, 10.881636)])
def test_the_eigenvalue_example(w, low, high):
    result = ebm.compare(MACHINE, "rm", "pl", w)
    np.testing.assert_allclose(result.eigenvalues, [low, 0, 0, 0, 0, high], atol=1e-6)
    np.testing.assert_allclose(result.efficiency, result.second.sigma.diagonal() / result.first.sigma.diagonal())
    assert result.order == "indefinite"


def test_the_ordering():
    assert [ebm.compare(MACHINE, a, b, W).order for a, b in [("ml", "pl"), ("pl", "ml")]] == ["better", "worse"]
    assert ebm.compare(MACHINE, "rm", "pl", np.zeros(6)).order == "equal"


def test_the_bounds_from_plain_conditionals():
    x, p = ZOO["three-site"].distribution()
    q = np.array([p / (p + p[np.arange(8) ^ bit]) for bit in (1, 2, 4)])
    result, v = ebm.bounds(MACHINE, ZOO["three-site"].params), q * (1 - q)
    np.testing.assert_allclose([result.l, result.h], [v.min() ** 2 / q.max() ** 4, v.max() ** 2 / q.min() ** 4])
    assert result.holds and len(x) == 8
    with pytest.raises(ebm.InputError, match="binary"):
        ebm.bounds(ZOO["potts"].model, ZOO["potts"].params)


@pytest.mark.slow
def test_an_inconsistent_estimator_gets_its_limit_and_bias():
    theta = np.array([0.5, -0.5, 0, 1, -1, 0.5])
    found = ebm.asymptotics(ebm.Ising(3), BALL, theta)
    np.testing.assert_allclose(found.theta, [0.3071, -0.5989, 0.1155, 1.0217, -1.0217, 0.4833], atol=1e-4)
    np.testing.assert_array_equal(found.bias, found.theta - theta)
    assert found.status == "inconsistent" and "bias is in x0" in found.notes[0]
    with pytest.raises(ebm.InputError, match="Inconsistent"):
        ebm.compare(ebm.Ising(3), BALL, "pl", theta)


@pytest.mark.slow
def test_the_printed_sign_of_gsm_has_no_limit():
    printed = ebm.Estimator(ebm.neighborhoods.flips(), lambda r: (r / (1 - r)) ** -2 - 2 * r / (1 - r))
    with pytest.warns(ebm.FitWarning):
        found = ebm.asymptotics(ebm.Ising(3), printed, np.full(6, 0.2))
    assert found.status != "ok" and found.log_det == np.inf and np.isnan(found.sigma).all()


@pytest.mark.slow
def test_a_truth_outside_the_model():
    theta, sigma = oracle.ising_pl(oracle.states([2] * 4), TRUTH)
    found, closest = (ebm.asymptotics(ebm.Ising(4), name, truth=TRUTH.reshape([2] * 4)) for name in ("pl", "ml"))
    np.testing.assert_allclose([found.theta, *found.sigma], [theta, *sigma], atol=1e-6)
    np.testing.assert_allclose(found.bias, theta - closest.theta, atol=1e-7)
    assert found.status == "ok" and abs(found.bias).max() > 1e-4


def test_a_conditional_model_has_the_covariance_of_its_population():
    case, y = ZOO["crf"], Y[[0, 1, 2, 0]]
    rows = case.population()
    rows["counts"] = rows["counts"] * np.repeat([0.5, 0.25, 0.25], 8)
    found = ebm.asymptotics(case.model, "pl", case.params, y=y)
    np.testing.assert_allclose(found.sigma, ebm.fit(case.model, **rows).cov, atol=1e-5)


def test_a_singular_hessian_gives_its_null_directions():
    def features(x):
        return jnp.array([x[0], 2 * x[0], x[1], 1 + 0 * x[0]])

    model = ebm.LogLinear(features, [2, 2], names=["a", "twice", "b", "constant"])
    with pytest.warns(ebm.FitWarning, match="a, twice, constant"):
        found = ebm.asymptotics(model, "ml", [0.3, 0.1, 0, 0.7])
    expected = np.array([[2, -1, 0, 0], [0, 0, 0, 5**0.5]]) / 5**0.5
    np.testing.assert_allclose(found.null @ found.null.T, expected.T @ expected, atol=1e-7)
    assert found.status == "singular" and found.log_det == np.inf and found.sigma[2, 2] == pytest.approx(4)
    assert ebm.sweep(model, ["ml", "pl"], [[0.3, 0.1, 0, 0.7]]).status.tolist() == [["singular"] * 2]
    held = ebm.asymptotics(model, "ml", np.zeros(4), fixed=["twice", "constant"])
    np.testing.assert_allclose(held.sigma, np.diag([4, 0, 4, 0]), atol=1e-12)


def test_impossible_states_have_no_weight():
    model = ebm.Model(lambda t, x: jnp.where(x.sum() == 2, jnp.inf, -t * x.sum()), 0.0, [2, 2])
    assert ebm.asymptotics(model, "ml", 0.0).sigma[0, 0] == pytest.approx(9 / 2)
    assert ebm.sweep(model, "ml", [[0.0]]).log_det[0, 0] == pytest.approx(np.log(9 / 2))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "estimator"), [("ising", "ml"), ("ising", "rm"), ("crf", "ml")])
def test_sampling_agrees_with_enumeration_within_its_error(name, estimator):
    case, y = ZOO[name], Y if name == "crf" else None
    exact, drawn = (ebm.asymptotics(case.model, estimator, case.params, y=y, method=m) for m in ("exact", "gibbs"))
    z = (drawn.sigma - exact.sigma) / drawn.sigma_error
    assert 0.3 < np.sqrt(np.mean(z**2)) < 2 and not drawn.exact
    assert abs(drawn.log_det - exact.log_det) < 4 * drawn.log_det_error < 0.5


@pytest.mark.slow
def test_sampling_finds_an_inconsistent_limit_and_pairs_its_errors():
    case, unknown = ZOO["ising"], ebm.Estimator(ebm.neighborhoods.flips(), lambda r: -((1 - r) ** 2))
    exact, drawn = (ebm.asymptotics(case.model, BALL, case.params, method=m, draws=2**12) for m in ("exact", "gibbs"))
    assert drawn.status == "inconsistent" and np.all(abs(drawn.theta - exact.theta) < 4 * drawn.theta_error)
    exact, drawn = (
        ebm.compare(case.model, unknown, "ml", case.params, method=m, draws=2**13) for m in ("exact", "gibbs")
    )
    assert abs(drawn.log_det_difference - exact.log_det_difference) < 4 * drawn.log_det_difference_error
    assert drawn.order == "undetermined"


def test_a_model_too_large_to_list_is_sampled(set_limits):
    set_limits(elimination_cells=0)
    model = ebm.Ising(30, graph=[], tied="fields")
    found = ebm.asymptotics(model, "ml", [0.0], draws=2**14)
    assert abs(found.sigma[0, 0] - 4 / 30) < 4 * found.sigma_error[0, 0] < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": None}, "Give the true parameters"),
        ({"params": [1.0]}, "has 3 parameters"),
        ({"params": [0, np.nan, 0]}, "finite"),
        ({"truth": [0.5, 0.5]}, r"shape \(2, 2\)"),
        ({"truth": [1, 1, 1, -1]}, "at least 0"),
        ({"truth": (ebm.Ising(3), np.zeros(6))}, "the model's sites"),
        ({"method": "gibbs", "draws": 10}, "too few"),
        ({"y": [[1.0]]}, "takes no y"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.asymptotics(ebm.Ising(2), "pl", **{"params": np.zeros(3), **options})


@pytest.mark.slow
@pytest.mark.parametrize("method", ["exact", "gibbs"])
def test_an_estimator_that_shrinks_towards_the_truth_is_still_inconsistent(method):
    assert ebm.asymptotics(ebm.Ising(4), BALL, np.zeros(10), method=method, draws=2**12).status == "inconsistent"


@pytest.mark.slow
def test_a_bias_too_small_for_the_draws_to_show_is_still_reported():
    model, params = ebm.Ising(2), [0.2, -0.1, 0.3]
    tilted = ebm.Estimator(ebm.neighborhoods.flips(), lambda r: jnp.log(r) + 0.01 * r)
    found = [ebm.asymptotics(model, tilted, params, method=method, draws=2**10) for method in ("exact", "gibbs")]
    assert [result.status for result in found] == ["inconsistent"] * 2 and abs(found[0].bias).max() < 0.01


def test_labelled_parameters_go_by_name():
    named = pd.Series(W, MACHINE.names)[::-1]
    assert ebm.asymptotics(MACHINE, "pl", named).log_det == pytest.approx(22.126672)
    with pytest.raises(ebm.InputError, match="lacks W2"):
        ebm.asymptotics(MACHINE, "pl", named.rename({"W2": "w2"}))


def test_the_search_for_the_limit_leaves_a_saddle_point():
    model = ebm.Model(lambda b, x: -(b**2) * x.prod(), 0.0, [2, 2])
    assert ebm.asymptotics(model, "ml", truth=[1, 1, 1, 5]).theta[0] ** 2 == pytest.approx(np.log(5))


def test_a_singular_result_from_draws_does_not_claim_to_have_no_error():
    model = ebm.LogLinear(lambda x: jnp.array([x[0], 2 * x[0], x[1]]), [2, 2])
    with pytest.warns(ebm.FitWarning, match="Singular"):
        found = ebm.asymptotics(model, "pl", [0.3, 0.1, 0.5], method="gibbs", draws=2**12)
    assert np.isfinite(found.sigma[2, 2]) and np.isnan([found.sigma_error[2, 2], found.log_det_error]).all()


@pytest.mark.slow
def test_chains_that_have_not_mixed_are_not_ok_and_nothing_is_ranked_by_them():
    model = ebm.Ising(6)
    two_modes = np.r_[np.full(6, -5.0), np.full(15, 2.0)]
    sampling = {"method": "gibbs", "draws": 512, "sweeps": 1, "tempering": False}
    with pytest.warns(ebm.FitWarning, match="not mixed") as caught:
        result = ebm.asymptotics(model, "pl", two_modes, **sampling)
    assert result.status == "unmixed" and len(caught) == 1
    with pytest.warns(ebm.FitWarning), pytest.raises(ebm.InputError, match="not mixed"):
        ebm.compare(model, "pl", "rm", two_modes, **sampling)
    needle = ebm.Model(lambda p, x: -p * (x == 1).all(), 60.0, [2] * 30, derive=False)  # which no ladder helps
    with pytest.warns(ebm.FitWarning), pytest.raises(ebm.InputError, match="not mixed"):
        ebm.design_transfer(needle, 60.0, method="gibbs", draws=512, sweeps=1)


def test_nothing_is_recommended_over_an_estimator_whose_covariance_is_unknown():
    counts = [40, 10, 12, 9, 8, 11, 13, 45]
    trials = dict(ebm.efficiency("ising", oracle.states([2] * 3), ["pl", "rm", "ml"], counts=counts).trials)
    trials["pl"] = trials["pl"]._replace(comparison=None)
    recommended, advice = recommendation({label: trials[label] for label in ("pl", "rm")}, "pl", consistent=trials)
    assert recommended is None and "could not be computed for pl" in advice
    assert recommendation(trials, "ml", consistent=trials)[0] == "ml"


@pytest.mark.slow
def test_efficiency_reports_an_estimator_whose_covariance_fails(monkeypatch):
    computed = estimator_choice.asymptotics_in

    def failing_for_pl(rows, estimator, name, fixed):
        if name == "pl":
            raise ebm.InputError("Its derivatives are not finite.")
        return computed(rows, estimator, name, fixed)

    monkeypatch.setattr(estimator_choice, "asymptotics_in", failing_for_pl)
    table = {"data": oracle.states([2] * 3), "counts": [40, 10, 12, 9, 8, 11, 13, 45]}
    result = ebm.efficiency("ising", estimators=["pl", "rm"], **table)
    assert result.recommended is None and "could not be computed for pl" in result.advice
    assert ebm.efficiency("ising", estimators=["pl", "ml"], **table).recommended == "ml"
