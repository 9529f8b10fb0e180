import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.analysis.resampling.rare_answers import refit_with_rare_answers
from ebmjax.errors import collected_warnings
from ebmjax.fitting.refitting.refitter import refitter_of
from ebmjax.runtime.progress import Progress
from tests import likert


@pytest.mark.slow_except("pl-4")
@pytest.mark.parametrize("level", [1, 4])
@pytest.mark.parametrize("estimator", ["pl", pytest.param(ebm.Lasso("nodewise"), marks=pytest.mark.slow)])
def test_a_resample_without_an_answer_has_the_edges_of_a_fit_without_that_level(level, estimator):
    table = likert.with_a_rare_answer(level)
    fit = ebm.fit("ordinal", table, estimator)
    without_first_row = np.arange(200).clip(max=1)
    refits, _ = refit_with_rare_answers(fit, refitter_of(fit, "The test"), [without_first_row], 1, Progress(False))
    assert refits.statuses.tolist() == ["converged"]
    np.testing.assert_allclose(refits.thetas[0, -3:], ebm.fit("ordinal", table[1:], estimator).theta[-3:], atol=2e-3)


def test_a_resample_is_judged_by_the_statistic_asked_for():
    fit = ebm.fit("ordinal", likert.with_a_rare_answer())
    draws = ebm.bootstrap(fit, resamples=100)
    lacking = np.isnan(draws.draws).sum(axis=0)
    assert draws.failed == 0 and 25 < lacking[2] < 50 and lacking.sum() == lacking[2]  # about 100/e
    assert np.isnan([draws.se[2], draws.conf_int()[2, 0]]).all() and np.isfinite(draws.conf_int()[2, 1])
    assert any("lack a rare answer" in note and "a=4" in note for note in draws.notes)
    assert np.isfinite(draws.of("strength").draws).all()
    assert draws.of(lambda p: p["a=4"] - p["a=3"], by_name=True).failed == lacking[2]
    assert draws.of(lambda p: np.ones(3) @ p.couplings + 0 * p.fields.sum()).failed == 0
    assert not np.isnan(ebm.stability(fit, resamples=10).correlations).any()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["ising", "potts"])
def test_the_advised_penalty_keeps_every_resample(model):
    table = likert.with_a_rare_answer()
    table = table if model == "potts" else (table > [3, 2, 2]) * 1
    assert ebm.bootstrap(ebm.fit(model, table, l2=1), "edges", resamples=30).failed == 0


def test_failures_show_in_the_plots():
    table = pd.DataFrame(np.indices([2] * 3).reshape(3, -1).T).assign(count=[30, 20, 20, 20, 9, 9, 1, 1])
    fit = ebm.fit("ising", table, counts="count")
    with collected_warnings():
        draws, steady = ebm.bootstrap(fit, "strength", resamples=50), ebm.stability(fit, resamples=20)
    assert ebm.plot.intervals(draws).axes[0].get_title("left").split("\n") == [
        "Strength",
        f"{draws.failed} of 50 resamples failed, and are left out",
    ]
    heights = [bar.get_height() for bar in ebm.plot.stability(steady).axes[0].patches]
    assert heights == steady.to_frame()["failed"].tolist() and heights[-1] > 0


@pytest.mark.slow
def test_groups_are_compared_though_one_lacks_an_answer():
    table = likert.with_a_rare_answer().assign(half=np.arange(200) % 2)
    with collected_warnings():
        result = ebm.compare_groups("ordinal", table, "half", ebm.Lasso("nodewise"), permutations=19)
    assert result.converged and result.overall["edges"].p > 0.05


@pytest.mark.slow
def test_the_first_300_rows_of_bfi_are_stable(shared):
    table = pd.read_csv(shared / "data" / "bfi.csv")[:300]
    fit = ebm.fit("ordinal", table, columns=["O1", "O2", "O3", "O4", "O5", "N1", "N2"])
    assert ebm.bootstrap(fit, "edges", resamples=100).failed == 0
    assert ebm.stability(fit).coefficient == 0.65
