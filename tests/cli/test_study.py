import json

import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from tests import oracle


@pytest.fixture
def path(tmp_path):
    table = pd.DataFrame(oracle.draw_ising(3, 600, spread=1), columns=["a", "[red]b", "\x1b[2Jc"])
    rows = np.arange(600)
    table.assign(w=1 + rows % 3, school=rows // 5, arm=rows % 2).to_csv(tmp_path / "study.csv", index=False)
    return tmp_path / "study.csv"


@pytest.mark.slow
def test_a_whole_study(cli, path):
    design = ["--weights", "w", "--clusters", "school", "--strata", "arm"]
    questions = ["--wald", "couplings", "--corrected", "--criteria", "--centrality", "--check", "--bootstrap", 20]
    files = {"--csv": "t.csv", "--edges": "e.graphml", "--plot": "n.pdf", "--report": "r.html"}
    outputs = [part for flag, name in files.items() for part in (flag, path.with_name(name))]
    result = json.loads(cli("fit", path, *design, *questions, *outputs, "--json").out)
    fit = ebm.fit("ising", path, weights="w", clusters="school", strata="arm")
    assert [row["se"] for row in result["parameters"]] == pytest.approx(fit.se)
    assert result["wald"][0]["p"] == pytest.approx(ebm.wald(fit, "couplings").p)
    assert all(path.with_name(name).stat().st_size for name in files.values())
    text = cli("fit", path, *design, *questions, "--stability").out
    assert "[red]b" in text
    assert "\x1b" not in text


def test_groups_and_selection(cli, path):
    result = json.loads(cli("fit", path, "--ignore", "w,school", "--by", "arm", "--json").out)
    assert ([group["n"] for group in result["groups"]], result["overall"]["edges"]["df"]) == ([300, 300], 3)
    outcome = cli("fit", path, "--ignore", "w,school,arm", "--select", "cv", "--folds", 3, "--refit")
    assert "cross-validation (3 folds)" in outcome.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gamma", 1], "only with --select ebic"),
        (["--by", "arm", "--bootstrap", 9], "cannot go with --by"),
        (["--spins", "--centrality"], "cannot go with --spins"),
        (["--plot", "network.gif"], ".png"),
        (["--report", "no/such/folder.html"], "folder"),
        (["--ignore", "w,school,arm", "--lags", "many"], "lags must be"),
    ],
)
def test_bad_flags(cli, path, flags, message):
    outcome = cli("fit", path, *flags)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
