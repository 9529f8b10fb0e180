"""Weights, clusters, strata and rows in time order."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import ebmjax as ebm
from tests import oracle

LOGISTIC = ebm.Model(lambda b, x, y: -x[0] * (b @ y), np.zeros(3), [2], conditional=True)


@pytest.fixture(scope="module")
def regression():
    rng = np.random.default_rng(0)
    cluster = rng.integers(0, 40, 400)
    features = np.column_stack([np.ones(400), rng.normal(size=400).cumsum() / 10, rng.normal(size=40)[cluster]])
    outcome = (rng.logistic(size=400) + rng.normal(size=40)[cluster] < features @ [0.2, 0.5, -1]).astype(int)
    return outcome, features, cluster, rng.uniform(0.2, 3, 400)


@pytest.mark.parametrize("small", [False, True])
@pytest.mark.parametrize("design", ["weights", "clusters", "both", "lags"])
@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
def test_errors_equal_statsmodels(regression, design, small):
    outcome, features, cluster, weights = regression
    weights = weights if design in ("weights", "both") else np.ones(400)
    ours, kind, theirs = {
        "weights": ({}, "HC0", {}),
        "clusters": ({"clusters": cluster}, "cluster", {"groups": cluster, "use_correction": small}),
        "both": ({"clusters": cluster}, "cluster", {"groups": cluster, "use_correction": small}),
        "lags": ({"lags": 7}, "HAC", {"maxlags": 7, "use_correction": small}),
    }[design]
    peer = sm.GLM(outcome, features, sm.families.Binomial(), var_weights=weights)
    peer = peer.fit(tol=1e-13, cov_type=kind, cov_kwds=theirs)
    fit = ebm.fit(LOGISTIC, outcome[:, None], y=features, weights=weights, small_sample=small, **ours)
    assert fit.theta == pytest.approx(peer.params, abs=1e-8)
    hc1 = 400 / 397 if small and design == "weights" else 1
    assert fit.cov == pytest.approx(hc1 * peer.cov_params(), rel=1e-7)


@pytest.mark.parametrize("clustered", [False, True])
def test_strata_centre_their_units(regression, clustered):
    outcome, features, cluster, weights = regression
    unit, stratum = cluster if clustered else np.arange(400), cluster % 5
    design = {"weights": weights, "strata": stratum, "clusters": cluster if clustered else None}
    fit = ebm.fit(LOGISTIC, outcome[:, None], y=features, **design)
    p = 1 / (1 + np.exp(-features @ fit.theta))
    totals = pd.DataFrame(features * (weights * (outcome - p))[:, None]).groupby([stratum, unit]).sum()
    meat = sum(len(own) * own.cov().to_numpy() for _, own in totals.groupby(level=0))
    bread = np.linalg.inv(features.T * weights * p * (1 - p) @ features)
    assert fit.cov == pytest.approx(bread @ meat @ bread, rel=1e-7)


def test_a_dropped_row_keeps_its_place_in_time(regression):
    outcome, features, *_ = regression
    blank = np.arange(400) % 9 == 4
    fit = ebm.fit(LOGISTIC, np.where(blank, np.nan, outcome)[:, None], y=features, lags=3)
    p = 1 / (1 + np.exp(-features @ fit.theta))
    scores = features * ((outcome - p) * ~blank)[:, None]
    kernel = (1 - abs(np.arange(400)[:, None] - np.arange(400)) / 4).clip(0)
    bread = np.linalg.inv(features.T * (p * (1 - p) * ~blank) @ features)
    assert fit.cov == pytest.approx(bread @ scores.T @ kernel @ scores @ bread, rel=1e-7)


@pytest.mark.slow_except("pl")
@pytest.mark.parametrize("estimator", ["pl", "ml", "nodewise"])
def test_copies_under_one_cluster_add_nothing(estimator):
    x = oracle.draw_ising(3, 50)
    copied = ebm.fit("ising", np.repeat(x, 10, axis=0), estimator, clusters=np.repeat(np.arange(50), 10))
    assert copied.cov == pytest.approx(ebm.fit("ising", x, estimator).cov, rel=1e-6)
    assert "for 50 clusters" in copied.summary()


def test_few_clusters_warn_and_one_is_refused():
    x = oracle.draw_ising(3, 200)
    with pytest.warns(ebm.FitWarning, match="only 8 clusters"):
        ebm.fit("ising", x, clusters=np.arange(200) % 8)
    with pytest.raises(ebm.InputError, match="one cluster"):
        ebm.fit("ising", x, clusters=np.zeros(200))
    with pytest.raises(ebm.InputError, match="not both"):
        ebm.fit("ising", x, clusters=np.arange(200), lags=2)


def test_weights_and_clusters_follow_dropped_rows():
    rng = np.random.default_rng(1)
    table = pd.DataFrame(oracle.draw_ising(3, 200), columns=list("abc"), dtype=float)
    table = table.assign(w=rng.uniform(1, 5, 200), school=[f"s{i}" for i in rng.integers(0, 60, 200)])
    table.loc[::7, "b"] = np.nan
    whole = table.dropna()
    fit = ebm.fit("ising", table, weights="w", clusters="school")
    same = ebm.fit("ising", whole[list("abc")], weights=1000 * whole.w.to_numpy(), clusters=whole.school.tolist())
    assert fit.cov == pytest.approx(same.cov, rel=1e-7)


@pytest.mark.slow
def test_latent_classes_take_clusters():
    rng = np.random.default_rng(0)
    x = (rng.random((300, 5)) < np.where(rng.random((300, 1)) < 0.6, 0.2, 0.8)).astype(int)
    copied = ebm.latent.fit_classes(np.repeat(x, 4, axis=0), 2, clusters=np.repeat(np.arange(300), 4))
    assert copied.se == pytest.approx(ebm.latent.fit_classes(x, 2).se, rel=1e-3)


def test_serial_rows_get_a_note_and_sorted_ones_do_not(shared):
    spikes = pd.read_csv(shared / "data" / "spikes50.csv.gz")
    spikes = spikes[spikes.apply(pd.Series.autocorr).abs().nlargest(3).index].to_numpy()
    assert "lags='auto'" in " ".join(ebm.fit("ising", spikes).notes)
    assert not ebm.fit("ising", np.random.default_rng(0).permutation(spikes)).notes
    assert not ebm.fit("ising", spikes[np.lexsort(spikes.T)]).notes
    assert ebm.fit("ising", spikes, lags="auto").settings["lags"] > 5
