import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

import ebmjax as ebm
from ebmjax.inference.resampling_schemes import with_replacement
from tests import oracle


@pytest.fixture(scope="module")
def x():
    return oracle.draw_ising(3, 300)


def resampled(fit, count):
    draw, rng = with_replacement(fit.recipe.problem.table), np.random.default_rng(0)
    return [draw(rng) for _ in range(count)]


def test_each_draw_is_the_fit_to_its_weighted_resample(x):
    weights = np.random.default_rng(0).uniform(0.5, 2, 300)
    fit = ebm.fit("ising", x, weights=weights, l2=2)
    result = ebm.bootstrap(fit, resamples=5)
    expected = [oracle.ising_pl(x, counts, weights, fit.l2)[0] for counts in resampled(fit, 5)]
    assert result.draws == pytest.approx(np.array(expected), abs=1e-5)
    assert result.of(lambda p: np.max(p.couplings)).draws[:, 0] == pytest.approx(result.draws[:, 3:].max(axis=1))


@pytest.mark.parametrize(
    "design",
    [
        {"clusters": np.arange(1200) // 4},
        {"lags": 20},
        {"strata": np.arange(1200) % 3},
        {"clusters": np.arange(1200) // 4, "strata": np.arange(1200).clip(0, 999) // 4},
    ],
)
def test_the_bootstrap_draws_as_the_errors_assume(x, design):
    fit = ebm.fit("ising", np.repeat(x, 4, axis=0), **design)
    assert ebm.bootstrap(fit).se == pytest.approx(fit.se, rel=0.12)


def test_a_selection_is_repeated(x):
    fit = ebm.fit("ising", x, ebm.Lasso())
    result = ebm.bootstrap(fit, resamples=12)
    expected = [ebm.fit("ising", x, ebm.Lasso(), counts=counts).theta for counts in resampled(fit, 12)]
    assert result.draws == pytest.approx(np.array(expected), abs=1e-5)
    assert ((result.nonzero > 0) & (result.nonzero < 1)).any()


def test_a_resample_that_loses_a_rare_item_is_counted():
    fit = ebm.fit("ising", {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, counts=[50, 50, 1, 1])
    with pytest.warns(ebm.FitWarning, match="resamples failed"):
        result = ebm.bootstrap(fit, resamples=200)
    lost = np.array([not counts.all() for counts in resampled(fit, 200)])
    assert np.array_equal(np.isnan(result.draws[:, 0]), lost)
    assert result.failed == lost.sum()
    assert np.isfinite(result.se).all()


@pytest.mark.slow
def test_adhds_failed_resamples_are_the_separated_ones(shared):
    x = pd.read_csv(shared / "data" / "adhd_items.csv").to_numpy()
    fit = ebm.fit("ising", x)
    result = ebm.bootstrap(fit, resamples=300)
    assert 0.01 < result.failed / 300 < 0.06
    margins = oracle.ising_features(x)[:, None] - oracle.ising_features(x[:, None] ^ np.eye(18, dtype=int))
    # The failed resamples, and those that came closest to it.
    closest = np.argsort(-np.nan_to_num(abs(result.draws - fit.theta).max(axis=1), nan=99))[: result.failed + 5]
    for counts, status in zip(np.array(resampled(fit, 300))[closest], result.statuses[closest], strict=True):
        own = np.unique(margins[counts > 0].reshape(-1, 171), axis=0)
        separated = linprog(-own.sum(axis=0), -own, np.zeros(len(own)), bounds=(-1, 1)).fun < -1e-6
        assert status == ("unbounded" if separated else "converged")


def test_stability_falls_with_the_rows():
    x = oracle.draw_ising(5, 6000, spread=1)
    large, small = (ebm.stability(ebm.fit("ising", rows), "edges", resamples=40) for rows in (x, x[:250]))
    assert large.coefficient == 0.75 > small.coefficient
    assert small.to_frame()["median"].iloc[0] > small.to_frame()["median"].iloc[-1]


def test_a_loaded_fit_has_no_rows_to_resample(x, tmp_path):
    ebm.fit("ising", x).save(tmp_path / "fit")
    with pytest.raises(ebm.InputError, match="Fit the table again"):
        ebm.bootstrap(ebm.load(tmp_path / "fit"))
