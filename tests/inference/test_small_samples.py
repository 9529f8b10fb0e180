"""The reference distribution, against leave-one-out refits and exact tests."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ebmjax as ebm
from ebmjax.inference.resampling_schemes import with_replacement
from tests import oracle

PAIRS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
MEAN = ebm.Ising(1)


def test_the_scale_is_that_of_leaving_out_each_cluster():
    x, cluster = oracle.draw_ising(3, 600), np.arange(600).clip(max=419) // 12
    fit = ebm.fit("ising", x, clusters=cluster)
    moves = np.array([oracle.ising_pl(x[cluster != c])[0] - fit.theta for c in range(35)])
    assert fit.reference.scale * fit.se == pytest.approx(np.linalg.norm(moves, axis=0), rel=0.03)
    assert fit.reference.scale.max() > 1.15


def test_equal_clusters_have_students_degrees_of_freedom():
    x = np.repeat([[0], [1]], 200, axis=0)
    fit = ebm.fit(MEAN, x, clusters=np.arange(400) // 10)
    assert (fit.reference.df_above[0], fit.reference.scale[0]) == pytest.approx((39, 40 / 39))
    stratified = ebm.fit(MEAN, x, clusters=np.arange(400) // 10, strata=np.arange(400) // 10 % 5)
    assert stratified.reference.df_below[0] == pytest.approx(40 - 5)


@pytest.mark.parametrize("both", [2, 3, 4, 6])
def test_a_few_rows_with_two_rare_answers_prove_no_more_than_by_fishers_test(both):
    counts = [470 + both, 15 - both, 15 - both, both]
    p = ebm.fit("ising", PAIRS, counts=counts).to_frame().p.iloc[-1]
    assert p > stats.fisher_exact(np.reshape(counts, (2, 2))).pvalue / 2


def test_a_small_cell_where_many_were_expected_is_still_a_finding():
    assert ebm.fit("ising", PAIRS, counts=[100, 100, 100, 1]).to_frame().p.iloc[-1] < 1e-4


@pytest.mark.parametrize("penalty", [{"l2": 1}, {"l2": 0.1}, {"l2": 0.001}, {"l1": 0.1, "l2": 0.1}])
@pytest.mark.parametrize("flipped", [False, True])
def test_an_empty_cell_is_no_finding(penalty, flipped):
    """Fisher's p is 1, and his interval for the odds ratio reaches 24."""
    row = ebm.fit("ising", PAIRS[:3] ^ flipped, counts=[480, 10, 10], **penalty).to_frame().iloc[-1]
    assert row.p > 0.5
    assert row.lower < -1 < 1.5 < row.upper


def test_an_empty_cell_is_not_tested_under_a_lasso_alone():
    assert np.isnan(ebm.fit("ising", PAIRS[:3], counts=[480, 10, 10], l1=0.1).to_frame().p.iloc[-1])


@pytest.mark.parametrize("estimator", ["pl", "ml", "rm", "mpf", "nodewise"])
def test_an_empty_cell_is_no_finding_by_any_estimator(estimator):
    """It would be empty in 27% of such tables."""
    assert ebm.fit("ising", PAIRS[:3], estimator, counts=[450, 25, 25], l2=0.1).to_frame().p.iloc[-1] > 0.1


def test_an_interval_holds_zero_just_when_its_p_value_does_not_reject():
    fit = ebm.fit("ising", ebm.rochdale(), counts="count", l2=5)
    frame = fit.to_frame()
    for level in frame.p[(frame.p > 1e-4) & (frame.p < 0.5)]:
        bounds = fit.conf_int(1 - level)[frame.p == level]
        assert abs(bounds).min() == pytest.approx(0, abs=1e-8)


def test_a_penalty_leaves_the_effective_parameters_to_the_data():
    x = oracle.draw_ising(3, 200)
    assert ebm.information_criteria(ebm.fit("ising", x, "ml", l2=1e6)).df == pytest.approx(3, abs=0.1)


def test_one_row_given_twice_has_no_standard_error():
    model = ebm.Model(lambda b, x: -b * x.sum(), 0.0, [2] * 4)
    fit = ebm.fit(model, np.array([[0, 1, 1, 1]] * 2), levels=[0, 1])
    with pytest.warns(ebm.FitWarning, match="every row or cluster gives the same estimate"):
        frame = fit.to_frame()
    assert frame.estimate.iloc[0] == pytest.approx(np.log(3))
    assert frame.drop(columns="estimate").isna().all(axis=None)
    assert ebm.fit(model, np.array([[0, 1, 1, 1], [0, 0, 1, 1]]), levels=[0, 1]).se[0] > 0.1


def test_one_large_cluster_warns_and_the_advice_works():
    x, cluster = oracle.draw_ising(3, 2000), np.arange(2000).clip(max=392) // 8
    with pytest.warns(ebm.FitWarning, match=r"the largest holds 80% of the table, which leaves 1\.5 degrees"):
        ebm.fit("ising", x, clusters=cluster)
    evened = ebm.fit("ising", x, clusters=cluster, weights=1 / np.bincount(cluster)[cluster])
    assert evened.reference.df_above.min() > 10


@pytest.mark.slow
def test_an_answer_too_rare_for_the_clusters_warns_and_the_advice_works():
    rng, cluster = np.random.default_rng(0), np.arange(2000) // 50
    table = pd.DataFrame({"vote": rng.choice(3, 2000, p=[0.5, 0.44, 0.06]), "sex": rng.integers(2, size=2000)})
    with pytest.warns(ebm.FitWarning, match=r"as rare as these: under 15\.4% in 'vote', with about 39 clusters"):
        ebm.fit("potts", table, clusters=cluster)
    assert not ebm.fit("potts", table.clip(upper=1), clusters=cluster).notes
    assert not ebm.fit("potts", table[:160], clusters=np.arange(160) // 4, l2=1).notes[0].startswith("Few clusters")


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("lost_by", ["weights", "blanks"])
def test_a_subpopulation_keeps_its_strata_whole(clustered, lost_by):
    """R's survey gives the units outside a subpopulation a score of zero."""
    rng = np.random.default_rng(0)
    unit = np.arange(900) // 6 if clustered else np.arange(900)
    stratum = unit % 15
    inside = (rng.random(900) < 0.5)[unit]
    outcome = rng.random(900) < 0.1 + stratum / 20
    options = {"strata": stratum, "clusters": unit if clustered else None}
    if lost_by == "weights":
        fit = ebm.fit(MEAN, outcome[:, None], weights=inside * 1.0, **options)
    else:
        fit = ebm.fit(MEAN, np.where(inside, outcome, np.nan)[:, None], **options)
    p = outcome[inside].mean()
    totals = pd.Series(inside * (outcome - p)).groupby([stratum, unit]).sum().groupby(level=0)
    se = np.sqrt(totals.size() @ totals.var()) / (inside.sum() * p * (1 - p))
    assert fit.se[0] == pytest.approx(se)
    table = fit.recipe.problem.table
    draw = with_replacement(table)
    shares = [np.average(table.x[:, 0], weights=draw(rng)) for _ in range(2000)]
    assert np.std(shares) / (p * (1 - p)) == pytest.approx(se, rel=0.05)


@pytest.mark.parametrize("estimator", ["pl", "nodewise"])
def test_a_saved_or_copied_fit_tests_as_the_original(tmp_path, estimator):
    fit = ebm.fit("ising", ebm.rochdale(), estimator, counts="count", l2=1)
    fit.save(tmp_path / "fit.ebm")
    for again in (ebm.load(tmp_path / "fit.ebm"), pickle.loads(pickle.dumps(fit))):
        pd.testing.assert_frame_equal(again.to_frame(), fit.to_frame())
        assert ebm.wald(again, "couplings")[:3] == pytest.approx(ebm.wald(fit, "couplings")[:3])
        assert again.summary() == fit.summary()


def test_a_file_without_a_reference_says_so(tmp_path):
    ebm.load(Path(__file__).parents[1] / "fixtures" / "format1" / "ising.ebm").save(tmp_path / "again.ebm")
    assert "holds no small-sample reference" in ebm.load(tmp_path / "again.ebm").summary()


def test_contrasts_and_conversions_keep_the_reference():
    fit = ebm.fit("ising", ebm.rochdale(), counts="count", l2=1)
    name = "EconActive:Asian"
    own = fit.to_frame().loc[name]
    negated = ebm.contrasts(fit, {name: -1}).to_frame().iloc[0]
    assert (negated.p, negated.lower, negated.upper) == pytest.approx((own.p, -own.upper, -own.lower))
    assert (fit.to_spins().to_frame().p[name], ebm.wald(fit, name).p) == pytest.approx((own.p, own.p))
