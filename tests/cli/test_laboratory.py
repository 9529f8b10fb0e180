import json

import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.cli.lookup import sized_model
from ebmjax.models import BUILT_IN
from tests import oracle

OWN = """
import jax, numpy as np, ebmjax as ebm
mine = ebm.Estimator(ebm.neighborhoods.flips(), lambda r: -(1 - r) ** 2)
ball = ebm.contrastive(ebm.neighborhoods.hamming_ball())
capped = ebm.Model(lambda t, x: jax.numpy.where(x.sum() > 1, np.inf, -x @ t), np.ones(2), [2, 2])
broken = ebm.Model(lambda t, x: -x @ (t * jax.lax.stop_gradient(t)), np.ones(2), [2, 2])
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return tmp_path / "own.py"


@pytest.mark.slow
def test_verify(cli, own):
    outcome = cli("verify", "--model", "three-site", "--estimators", f"rm,{own}:mine", "--json")
    result = json.loads(outcome.out)
    assert (
        outcome.code == 0
        and result["passed"]
        and [c["estimator"] for c in result["checks"]] == ["rm"] * 5 + ["mine"] * 3
    )
    assert cli("verify", "--model", f"{own}:capped", "--estimator", "pl").code == 0
    failed = cli("verify", "--model", f"{own}:broken", "--estimator", "pl")
    assert failed.code == 3 and "FAILED" in failed.out and "stop_gradient" in failed.err


@pytest.mark.slow
def test_sweep_writes_and_resumes(cli, tmp_path):
    arguments = ("sweep", "--statistics", "bounds,trace", "--out", tmp_path / "a.csv")
    first, second = cli(*arguments, "--json"), cli(*arguments)
    frame, rm = pd.read_csv(tmp_path / "a.csv"), json.loads(first.out)["estimators"][2]
    assert rm["beats"]["pl"] == (frame["log_det[rm]"] < frame["log_det[pl]"]).sum() > 150
    assert (frame["l"] < frame["h"]).all() and "Resumed: 1,000" in second.err and "beats pl" in second.out
    assert cli("sweep", "--rows", 100, "--out", tmp_path / "a.csv").code == 2
    again = cli("sweep", "--thetas", tmp_path / "a.csv", "--json")
    assert json.loads(again.out)["estimators"][2]["beats"] == rm["beats"]


@pytest.mark.slow
def test_sweep_over_sample_sizes(cli, tmp_path):
    outcome = cli("sweep", "--estimators", "pl", "--rows", "20,2000", "--datasets", 100, "--out", tmp_path / "n.csv")
    frame = pd.read_csv(tmp_path / "n.csv")
    assert outcome.code == 0 and frame.groupby("n").failed.max().gt(0).tolist() == [True, False]
    assert "coverage" in outcome.out and "failed" in outcome.err


@pytest.mark.slow
def test_sweep_of_a_selection(cli):
    outcome = cli("sweep", "--model", "ising", "--sites", 4, "--select", "ebic", "--rows", 300, "--datasets", 4)
    assert outcome.code == 0 and "lasso(nodewise)" in outcome.out and "sensitivity" in outcome.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", "--draws", 0], "--draws must be"),
        (["sweep", "--rows", "ten"], "whole numbers"),
        (["sweep", "--select", "ebic"], "need --rows"),
        (["sweep", "--model", "ising", "--sites", 30], "too many to enumerate"),
        (["sweep", "--statistics", "trase"], "Did you mean 'trace'"),
        (["sweep", "--estimators", "sml"], "sml is a procedure"),
        (["verify", "--states", 3], "at most 2 states"),
    ],
)
def test_bad_usage(cli, arguments, message):
    outcome = cli(*arguments)
    assert outcome.code == 2 and message in outcome.err


@pytest.mark.slow
def test_efficiency_ranks_those_that_work_and_explains_the_others(cli, tmp_path, own):
    x = oracle.draw_ising(4, 400, seed=1)
    x = x[(x != [1, 0, 1, 1]).any(axis=1)]
    pd.DataFrame(x, columns=list("abcd")).to_csv(tmp_path / "t.csv", index=False)
    arguments = ("efficiency", tmp_path / "t.csv", "--estimators", f"ml,pl,gsm,{own}:ball")
    result, text = json.loads(cli(*arguments, "--json").out), cli(*arguments)
    ml, pl, gsm, ball = result["estimators"]
    truth = ebm.fit("ising", x, "ml")
    states, p = oracle.distribution(lambda s: -oracle.ising_features(s) @ truth.theta, [2] * 4)
    best = np.linalg.inv(np.cov(oracle.ising_features(states).T, aweights=p, ddof=0))
    sigma = oracle.ising_pl(states, p)[1]
    assert pl["efficiency"] == pytest.approx((np.linalg.det(best) / np.linalg.det(sigma)) ** 0.1)
    np.testing.assert_allclose([a["efficiency"] for a in pl["parameters"]], best.diagonal() / sigma.diagonal())
    np.testing.assert_allclose([a["estimate"] for a in pl["parameters"]], oracle.ising_pl(x)[0], atol=1e-6)
    assert ml["efficiency"] == 1 and ml["seconds"] > 0 and result["recommended"] == "ml"
    assert gsm["status"] == "unbounded" and gsm["parameters"][0]["estimate"] is None
    assert ball["efficiency"] is None and "Inconsistent" in ball["verdict"]
    assert text.code == 0 and "gsm: It fails here" in text.out and "Use ml" in text.out


def test_efficiency_when_nothing_works(cli, tmp_path):
    (tmp_path / "t.csv").write_text("a,b,count\n0,0,10\n0,1,10\n1,0,10\n")
    outcome = cli("efficiency", tmp_path / "t.csv", "--counts", "count", "--estimators", "pl")
    assert outcome.code == 3 and "Add a penalty" in outcome.out


@pytest.mark.slow
def test_efficiency_beyond_enumeration_still_measures_against_ml(set_limits):
    set_limits(elimination_cells=0)
    x = np.random.default_rng(0).integers(2, size=(500, 26))
    result = ebm.efficiency("ising", x, ["ml", "pl"], model_options={"graph": [], "tied": True})
    row = result.to_frame().loc["pl"]
    assert result.trials["ml"].status == "refused" and result.recommended == "pl"
    assert abs(row.efficiency - 1) < 4 * row.efficiency_error < 0.1


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_model_can_be_built_without_a_table(name):
    model, y = sized_model(name, dict.fromkeys(["sites", "states", "features", "hidden", "order"]) | {"seed": 0})
    assert model.kind == name
    assert (y is not None) == model.conditional


def test_an_unknown_model_lists_all_the_built_in_ones(cli):
    outcome = cli("verify", "--model", "unknown")
    assert outcome.code == 2
    assert all(name in outcome.err for name in BUILT_IN)
