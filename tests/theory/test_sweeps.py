import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import norm

import ebmjax as ebm
from benchmarks.laboratory import three_site_numpy
from ebmjax.theory import bound_coefficients
from tests import oracle
from tests.zoo import ZOO, Y

MACHINE, THREE = ebm.ThreeSiteMachine(), ["ml", "pl", "rm"]
DRAWS = np.random.default_rng(0).normal(size=(1000, 6))
BALL = ebm.contrastive(ebm.neighborhoods.hamming_ball())


@pytest.mark.slow
def test_the_papers_simulation():
    statistics = {
        "eigenvalues": lambda m: jnp.linalg.eigvalsh(m.sigma["rm"] - m.sigma["pl"]),
        "ratios": lambda m: jnp.linalg.eigvals(jnp.linalg.solve(m.sigma["pl"], m.sigma["rm"])).real,
        "bounds": lambda m: bound_coefficients(MACHINE, m.params),
    }
    quick, full = ebm.sweep(MACHINE, THREE, DRAWS), ebm.sweep(MACHINE, THREE, DRAWS, statistics=statistics)
    np.testing.assert_allclose([quick.log_det, full.log_det], [three_site_numpy(DRAWS)] * 2, atol=1e-10)
    assert abs(quick.wins[2, 1] - 236) < 40 and quick.wins[1, 0] == 0 and set(quick.best) == {"ml"}
    eigenvalues, ratios, bounds = full.statistics.values()
    assert np.all((eigenvalues[:, 0] < -1e-9) & (eigenvalues[:, -1] > 1e-9))
    assert np.all((bounds[:, :1] <= ratios) & (ratios <= bounds[:, 1:]))


@pytest.mark.slow
def test_the_proofs_step_fails_for_a_sixth_of_the_models():
    results = [ebm.bounds(MACHINE, w) for w in DRAWS]
    assert abs(sum(not result.proof_holds for result in results) - 166) < 35
    assert all(result.holds for result in results)


@pytest.mark.slow
def test_statuses_keep_a_biased_estimator_from_ranking_first():
    upside_down = ebm.Estimator(ebm.neighborhoods.flips(), lambda r: (1 - r) ** 2)
    thetas = [[0.5, -0.5, 0, 1, -1, 0.5], [0] * 6, [-60, 0, 0, 0, 0, 0]]
    result = ebm.sweep(ebm.Ising(3), {"ball": BALL, "minimum": upside_down, "pl": "pl"}, thetas)
    assert result.status[:2].tolist() == [["inconsistent", "inconsistent", "ok"]] * 2
    assert result.status[2, 2] == "singular" and result.best.tolist()[::2] == ["pl", None]
    assert result.log_det[0].argmin() == 2 and "inconsistent" in result.summary()


@pytest.mark.slow_except("rbm")
@pytest.mark.parametrize("name", ["crf", "rbm"])
def test_a_batched_pytree_gives_what_asymptotics_does(name):
    case, y = ZOO[name], Y if name == "crf" else None
    batched = type(case.params)(*(np.stack([leaf, 2 * leaf]) for leaf in case.params))
    expected = [[ebm.asymptotics(case.model, e, k * case.theta, y=y).log_det for e in ("ml", "rm")] for k in (1, 2)]
    np.testing.assert_allclose(ebm.sweep(case.model, ["ml", "rm"], batched, y=y).log_det, expected, atol=1e-4)


@pytest.fixture
def small_batches(set_limits):
    set_limits(sweep_batch_models=64)


@pytest.mark.usefixtures("small_batches")
def test_an_interrupted_sweep_resumes_to_the_same_file(tmp_path, monkeypatch):
    whole, broken = tmp_path / "whole.csv", tmp_path / "broken.csv"
    labels = {"=pl": "pl", "rm": "rm"}
    expected = ebm.sweep(MACHINE, labels, DRAWS, out=whole)
    frame = pd.read_csv(whole, converters=dict.fromkeys(range(8), float))
    assert frame.columns[6] == "log_det[=pl]" and frame.to_dict("list") == expected.to_frame().to_dict("list")

    def interrupt(self, text, share):
        if int(text.split()[1].replace(",", "")) > 300:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("ebmjax.runtime.progress.Progress.update", interrupt)
        ebm.sweep(MACHINE, labels, DRAWS, out=broken)
    broken.write_bytes(broken.read_bytes()[:-20])  # as after a kill
    again = ebm.sweep(MACHINE, labels, DRAWS, out=broken)
    assert 300 <= again.resumed < 1000 and broken.read_bytes() == whole.read_bytes()
    np.testing.assert_array_equal(again.log_det, expected.log_det)

    for estimators, thetas, reason in [
        ({"=pl": "rm", "rm": "pl"}, DRAWS, "other results"),
        (labels, DRAWS[::-1], "other parameters"),
        (labels, DRAWS[:999], "other parameters"),
        (["pl", "rm"], DRAWS, "columns differ"),
    ]:
        with pytest.raises(ebm.InputError, match=reason):
            ebm.sweep(MACHINE, estimators, thetas, out=broken)
        assert broken.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize(
    ("thetas", "options", "message"),
    [
        (np.zeros(6), {}, r"shape \[M, 6\]"),
        (np.zeros((0, 6)), {}, r"shape \[M, 6\]"),
        ([[0] * 6, [0, 0, np.nan, 0, 0, 0]], {}, "Row 1 .* W3"),
        (DRAWS, {"statistics": {"a": lambda m: m.sigma["rm"]}}, "use the labels pl"),
        (DRAWS, {"statistics": {"a": lambda m: np.linalg.det(m.H["pl"])}}, "jax.numpy"),
    ],
)
def test_bad_sweeps_are_named(thetas, options, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.sweep(MACHINE, "pl", thetas, **options)


@pytest.mark.slow
@pytest.mark.parametrize("truth", [None, np.random.default_rng(2).dirichlet([1.5] * 16)], ids=["true", "misspecified"])
def test_finite_sample_variances_agree_with_sigma(truth):
    case = ZOO["ising"]
    result = ebm.simulate(case.model, ["pl", "rm"], case.params, 50_000, datasets=3000, truth=truth)
    z = (50_000 * result.variance[0] - result.sigma.diagonal(0, 1, 2)) / (50_000 * result.variance_error[0])
    assert abs(z).max() < 3.5 and np.all(result.variance_error < 0.03 * result.variance) and not result.failed.any()
    assert np.all(abs(result.coverage - 0.95) < 4 * result.coverage_error)
    assert np.all(abs(result.bias) < 4 * result.bias_error + 1e-3)
    if truth is not None:
        theta, sigma = oracle.ising_pl(oracle.states([2] * 4), truth)
        np.testing.assert_allclose([result.target[0], *result.sigma[0]], [theta, *sigma], atol=1e-5)


@pytest.mark.slow
def test_simulated_fits_are_those_of_fit_and_failures_are_counted():
    case, n = ZOO["ising"], 25
    result, (x, p) = ebm.simulate(case.model, "pl", case.params, n, datasets=40, seed=5), case.distribution()
    with pytest.warns(ebm.FitWarning):
        fits = [ebm.fit(case.model, x, counts=np.random.default_rng([5, n, i]).multinomial(n, p)) for i in range(40)]
    good = np.array([fit.converged for fit in fits])
    np.testing.assert_array_equal(result.status[0, 0] == "converged", good)
    np.testing.assert_allclose(result.theta[0, 0, good], [f.theta for f in fits if f.converged], atol=1e-4)
    np.testing.assert_allclose(result.se[0, 0, good], [f.se for f in fits if f.converged], rtol=5e-3)
    assert 0 < result.failed[0, 0] == 40 - good.sum() and np.isnan(result.theta[0, 0, ~good]).all()
    assert "failed" in result.notes[0] and len(result.to_frame()) == 10
    assert not ebm.simulate(case.model, "pl", case.params, n, datasets=40, seed=5, l2={"*": 0.1}).failed.any()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["exact", "gibbs"])
def test_a_conditional_model_is_simulated(method):
    case = ZOO["crf"]
    result = ebm.simulate(case.model, "pl", case.params, 600, datasets=100, y=Y, method=method, sweeps=20)
    assert 0.92 < result.coverage.mean() < 0.98


def test_each_model_of_a_sweep_has_its_own_impossible_states():
    model = ebm.Model(lambda t, x: jnp.where(x.sum() > t + 1.5, jnp.inf, -t * x.sum()), 0.0, [2, 2])
    result = ebm.sweep(model, "ml", pd.DataFrame({"other": 0, "theta": [0.0, 1.0]}))
    np.testing.assert_allclose(np.exp(result.log_det[:, 0]), [9 / 2, (1 + np.e) ** 2 / np.e / 2])


@pytest.mark.slow
def test_there_is_no_best_where_a_covariance_could_not_be_computed():
    model = ebm.Ising(4)
    thetas = np.random.default_rng(0).normal(0, 1, (100, model.size)) * np.repeat([1, 15], [1, 99])[:, None]
    result = ebm.sweep(model, THREE, thetas)
    ok = result.status == "ok"
    assert set(result.best[ok[:, 0]]) == {"ml"} and set(result.best[~ok[:, 0]]) == {None}
    assert (ok[:, 1] & ~ok[:, 0]).any() and not result.wins[1:, 0].any()
    assert np.all(result.log_det[ok[:, 0], 0] < result.log_det[ok[:, 0], 1] + 1e-4)
    assert f"no best estimator in {np.sum(~ok[:, 0])} models" in result.summary()
    rivals = ebm.sweep(model, ["pl", "rm"], thetas)
    assert (ok[:, 1] != ok[:, 2]).any() and [best is not None for best in rivals.best] == ok[:, 1:].all(axis=1).tolist()


@pytest.mark.slow
def test_power_is_that_of_a_normal_test_of_a_log_odds_ratio():
    """With two sites the coupling is a 2 × 2 table's log odds ratio, whose variance is Σ 1/(n·p) over the cells."""
    n, coupling = 1000, 0.3
    result = ebm.simulate(ebm.Ising(2), "pl", [0, 0, coupling], n, datasets=2000)
    cells = np.exp([0, 0, 0, coupling])
    shift = coupling / np.sqrt(np.sum(cells.sum() / (n * cells)))
    expected = [0.05, 0.05, norm.cdf(shift - 1.96) + norm.cdf(-shift - 1.96)]
    assert np.all(abs(result.power[0, 0] - expected) < 3.5 * result.power_error[0, 0])
    assert np.isnan(result.sensitivity).all() and "power" in result.to_frame()


@pytest.mark.slow
def test_a_simulated_selection_is_that_of_fit_on_the_same_tables():
    model, theta, n = ebm.Ising(4), np.array([0, -0.5, 0, 0, 1.2, 0, 0, 0.5, 0, -0.8]), 200
    methods = {"lasso": ebm.Lasso("nodewise"), "nodewise": "nodewise"}
    result = ebm.simulate(model, methods, theta, n, datasets=6, seed=2)
    x = oracle.states([2] * 4)
    products = [x[:, i] * x[:, j] for i, j in zip(*np.triu_indices(4, 1), strict=True)]
    p = softmax(np.column_stack([x, *products]) @ theta)
    tables = [np.random.default_rng([2, n, i]).multinomial(n, p) for i in range(6)]
    for k, method in enumerate(methods.values()):
        expected = np.array([ebm.fit(model, x, method, counts=counts).theta for counts in tables])
        np.testing.assert_allclose(result.theta[0, k], expected, atol=1e-4)
    kept, present = result.theta[0, 0, :, 4:] != 0, theta[4:] != 0
    assert 0 < result.sensitivity[0, 0] == pytest.approx(kept[:, present].mean())
    assert result.sensitivity[0, 0] < 1 and np.isnan(result.specificity[0, 1])
    assert result.specificity[0, 0] == pytest.approx(1 - kept[:, ~present].mean())
    assert "sensitivity" in result.summary()


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [("ml", {}, "states"), (ebm.Lasso("nodewise"), {"truth": (ebm.Ising(40), np.zeros(820))}, "no known target")],
)
def test_an_impossible_simulation_is_refused_before_anything_is_drawn(estimator, options, message):
    undrawable = np.zeros(3)  # drawing from too few parameters would raise another error
    with pytest.raises(ebm.InputError, match=message):
        ebm.simulate(ebm.Ising(40), estimator, undrawable, 100, **options)
