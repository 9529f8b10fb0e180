"""A fit without a trustworthy optimum says so, and names the parameters concerned."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

import ebmjax as ebm
from ebmjax.limits import limits
from tests import oracle

RNG = np.random.default_rng(2)
BASE = pd.DataFrame(RNG.integers(0, 2, (400, 5)), columns=list("abcde"))
PAIRS = {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}
ONE_HOT = dict(zip("abc", np.eye(3, dtype=int)[RNG.integers(0, 3, 400)].T, strict=True))


def failed(*arguments, **options):
    with pytest.warns(ebm.FitWarning):
        result = ebm.fit(*arguments, **options)
        assert len(result.se)
    assert not result.converged
    return result


def withheld(result):
    return {name for name, se in zip(result.names, result.se, strict=True) if np.isnan(se)}


@pytest.mark.parametrize("name", ["pl", "ml", "rm", "mpf"])
def test_an_empty_cell(name):
    result = failed("ising", PAIRS, name, counts=[10, 10, 10, 0])
    assert (result.status, withheld(result)) == ("unbounded", {"a:b"})
    assert "a:b" in result.notes[0]
    assert "l2" in result.notes[0]
    assert "no row has a = 1 with b = 1" in result.notes[1]
    np.testing.assert_allclose(result.se[:2], np.sqrt(0.2), rtol=1e-4)  # log odds of 10 against 10
    assert np.isnan(result.to_spins().se).all()
    assert ebm.fit("ising", PAIRS, name, counts=[10, 10, 10, 0], l2=1).converged


@pytest.mark.parametrize(
    "options", [{}, {"tol": 0.1}, {"dtype": "float32"}, {"optimizer": "lbfgs"}, {"init": np.full(15, 9.0)}]
)
@pytest.mark.parametrize(
    ("changes", "concerned"),
    [
        ({"b": BASE.a}, {"a", "b", "a:b"}),
        ({"c": 1 - BASE.a}, {"a", "c", "a:c"}),
        (ONE_HOT, {"a", "b", "c", "a:b", "a:c", "b:c"}),
        ({"c": (BASE.a + BASE.b + BASE.d >= 2) * 1}, {"c", "a:c", "b:c", "c:d"}),
    ],
)
def test_separation_of_any_kind(changes, concerned, options):
    result = failed("ising", BASE.assign(**changes), **options)
    assert result.status == "unbounded"
    assert withheld(result) >= concerned
    assert "d:e" not in withheld(result)


@pytest.mark.parametrize("counts", [[1e9, 1e9, 1e9, 0], [1e-6, 1e-6, 1e-6, 0]])
def test_separation_at_any_scale_of_counts(counts):
    assert failed("ising", PAIRS, counts=counts).status == "unbounded"


@pytest.mark.parametrize("counts", [[1e7, 1e7, 1e7, 1], [1, 1e7, 1e7, 1e7], [0.5, 0.3, 0.2, 1e-7]])
def test_a_rare_cell_is_not_separation(counts):
    result = ebm.fit("ising", PAIRS, counts=counts)
    assert result.theta[2] == pytest.approx(np.log(counts) @ [1, -1, -1, 1], abs=1e-6)


@pytest.mark.slow
def test_unbounded_exactly_when_a_linear_program_finds_separation():
    seen = set()
    for seed in range(150):
        x = oracle.draw_ising(5, 40, seed, spread=0.6)
        gaps = np.vstack([oracle.ising_features(x) - oracle.ising_features(x ^ e) for e in np.eye(5, dtype=int)])
        separated = linprog(-gaps.sum(0), A_ub=-gaps, b_ub=np.zeros(len(gaps)), bounds=(-1, 1)).fun < -1e-6
        with warnings.catch_warnings(action="ignore", category=ebm.FitWarning):
            assert ebm.fit(ebm.Ising(5), x).status == ("unbounded" if separated else "converged"), seed
        seen.add(separated)
    assert seen == {True, False}


def test_a_constant_column_of_a_given_model():
    result = failed(ebm.Ising(5), BASE.assign(a=1), l2=1)
    assert withheld(result) == {"a"}
    assert "l2={'*': 1, 'fields.*': 0.1}" in result.notes[-2]
    assert ebm.fit(ebm.Ising(5), BASE.assign(a=1), l2={"*": 1, "fields.*": 0.1}).converged


@pytest.mark.parametrize("combine", [lambda a, b: a + b, lambda a, b: a * b])
def test_redundant_parameters_are_singular_and_the_rest_keep_their_errors(combine):
    start = {"a": 1.0, "b": 0.5, "c": 0.0}
    model = ebm.Model(lambda p, x: -combine(p["a"], p["b"]) * x[0] - p["c"] * x[1], start, [2, 2])
    result = failed(model, PAIRS, counts=[10, 20, 30, 40])
    assert (result.status, withheld(result)) == ("singular", {"a", "b"})
    assert result.se[2] == pytest.approx(np.sqrt(1 / 40 + 1 / 60))
    assert ebm.fit(model, PAIRS, counts=[10, 20, 30, 40], fixed="a").converged


def test_a_saddle_is_not_converged():
    result = failed(ebm.Model(lambda p, x: -(p**2) * x[0], 0.0, [2]), {"a": [1, 1, 1, 0]})
    assert "saddle" in result.notes[0]


def test_too_few_steps():
    result = failed("ising", BASE, max_steps=1)
    assert result.status == "max_steps"
    assert np.isnan(result.se).all()
    assert "max_steps" in result.notes[0]


def test_where_h_is_not_formed_the_notes_say_so_and_errors_check_it_later():
    model = ebm.Model(lambda p, x: -(p[0] + p[1]) * x[0] - p[2] * x[1], np.zeros(3), [2, 2])
    result = ebm.fit(model, PAIRS, counts=[10, 20, 30, 40], optimizer="lbfgs", covariance=False)
    assert "singularity was not checked" in result.notes[0]
    with pytest.warns(ebm.FitWarning, match="Singular"):
        assert withheld(result) == {"theta[0]", "theta[1]"}


@pytest.mark.slow
def test_a_large_model_starts_no_covariance_unasked_and_still_finds_separation(tmp_path):
    x = RNG.integers(0, 2, (3000, 64))
    result = ebm.fit("ising", x)
    assert "have not been computed" in result.summary()
    result.save(tmp_path / "fit")
    with pytest.raises(ebm.InputError, match="covariance=True"):
        ebm.load(tmp_path / "fit").conf_int()
    exact = ebm.fit("ising", x, optimizer="newton", init=result)
    assert np.max(abs(result.theta - exact.theta) / exact.se) < 0.01
    np.testing.assert_allclose(result.se, exact.se, rtol=1e-3)
    x[:, 3] = x[:, :3].sum(axis=1) >= 2
    with pytest.warns(ebm.FitWarning, match="x0:x3"):
        assert ebm.fit("ising", x).status == "unbounded"


X = oracle.draw_ising(3, 1000, seed=4)
LOGIT = ebm.Model(lambda p, x, y: -x[0] * (p[0] + p[1] * y), np.zeros(2), [2], conditional=True)


@pytest.mark.slow_except("options0")
@pytest.mark.parametrize("options", [{"tol": 0.01}, {"optimizer": "lbfgs", "covariance": False}])
def test_a_bent_ridge_gets_no_errors_however_loosely_it_was_climbed(options):
    model = ebm.Model(lambda p, x: -x @ p[:3] - p[3] * p[4] * x.sum() ** 2, np.array([0, 0, 0, 0.3, -0.2]), [2] * 3)
    with pytest.warns(ebm.FitWarning, match="Singular"):
        assert withheld(ebm.fit(model, X, **options)) == {"theta[3]", "theta[4]"}


def test_an_estimate_on_a_boundary_gets_no_error():
    model = ebm.Model(lambda b, x: b**2 * x[0], 0.3, [2])
    assert withheld(failed(model, {"a": [1, 1, 1, 0]})) == {"theta"}


def test_a_parameter_whose_scale_changes_on_the_way_is_not_singular():
    result = ebm.fit(ebm.Model(lambda t, x: -x[0] / t, 0.002, [2]), {"a": [0, 1]}, counts=[400, 500])
    assert result.theta[0] == pytest.approx(1 / np.log(1.25))
    assert result.se[0] == pytest.approx(np.sqrt(1 / 400 + 1 / 500) / np.log(1.25) ** 2)


def test_continuous_features_with_heavy_tails_or_separation():
    y = RNG.lognormal(0, 4, 500)
    assert ebm.fit(LOGIT, RNG.logistic(size=500) < y - 1, y=y).converged
    y = np.linspace(-1, 1, 500)
    assert failed(LOGIT, y > 0, y=y).status == "unbounded"


def test_an_energy_that_saturates_has_no_finite_maximum():
    model = ebm.Model(lambda t, x: -x[0] * t / (1 + t**2) ** 0.5, 0.0, [2])
    assert failed(model, {"a": [0, 1]}, counts=[10, 90]).status == "unbounded"


def test_max_steps_covers_the_steps_after_a_change_of_scale():
    model, table = ebm.Model(lambda t, x: -x[0] / t, 0.002, [2]), {"a": [0, 1]}
    needed = ebm.fit(model, table, counts=[400, 500]).steps
    result = failed(model, table, counts=[400, 500], max_steps=needed - 1)
    assert (result.status, result.steps) == ("max_steps", needed - 1)
    assert ebm.fit(model, table, counts=[400, 500], max_steps=needed).converged


@pytest.mark.slow
def test_raising_max_steps_lets_newton_finish_after_lbfgs(set_limits):
    set_limits(newton_steps=0, cheap_hessian_work=0)
    table = BASE.mask(np.eye(*BASE.shape, dtype=bool))  # With missing cells, no Hessian then counts as cheap.
    options = {"missing": "marginalize", "init": {"a": 0.1}}
    assert "max_steps" in failed("ising", table, **options).notes[-1]
    result = ebm.fit("ising", table, **options, max_steps=100)
    assert result.converged and result.settings["optimizer"] == "lbfgs+newton"


def test_a_model_too_large_for_a_covariance_is_still_warned_of_few_clusters():
    x = np.random.default_rng(0).integers(0, 2, (200, 175))
    with pytest.warns(ebm.FitWarning, match="only 5 clusters"):
        result = ebm.fit("ising", x, clusters=np.arange(200) % 5, l2=10)
    assert result.model.size > limits().covariance_parameters


@pytest.mark.slow
def test_an_identified_function_of_an_unidentified_model_has_its_errors():
    x, pairs = oracle.draw_ising(3, 800, 1, spread=0.6), np.triu_indices(3, 1)

    def couplings(p):
        return (p["u"][:, None] * p["v"])[pairs]

    def energy(p, x):
        return -x @ p["fields"] - couplings(p) @ (x[pairs[0]] * x[pairs[1]])

    model = ebm.Model(energy, {"fields": np.zeros(3), "u": np.ones(3), "v": np.array([0.5, -0.2, 0.3])}, [2] * 3)
    low_rank, plain = failed(model, x), ebm.fit("ising", x)
    assert low_rank.status == "singular"
    found = ebm.delta(low_rank, couplings)
    np.testing.assert_allclose(found.cov, plain.cov[3:, 3:], atol=1e-8)
    np.testing.assert_allclose(found.conf_int(), plain.conf_int()[3:], atol=2e-3)
    assert ebm.wald(found, found.names).statistic == pytest.approx(ebm.wald(plain, "couplings").statistic, rel=1e-5)
    assert np.isnan(ebm.delta(low_rank, lambda p: p["u"][0] ** 2).se).all()
    with pytest.raises(ebm.InputError, match="cannot be tested"):
        ebm.wald(low_rank, "u[0]")


@pytest.mark.slow
def test_only_the_sum_of_two_copies_of_a_parameter_is_tested():
    twice, once = (
        failed(ebm.Model(lambda t, x: -t.sum() * x[0], np.zeros(2), [2]), BASE[["a"]]),
        ebm.fit("ising", BASE[["a"]]),
    )
    assert ebm.wald(twice, [[1, 1]]).p == pytest.approx(ebm.wald(once, "a").p)
    assert np.isnan(ebm.contrasts(twice, [[1, 1], [1, 1.001]]).se).tolist() == [False, True]


def test_a_saddle_gives_no_function_an_error():
    saddle = failed(ebm.Model(lambda t, x: -t[0] * t[1] * x[0], np.zeros(2), [2]), {"a": [0, 1]}, counts=[100, 300])
    assert np.isnan(ebm.contrasts(saddle, [[1, 1], [1, -1]]).se).all()
