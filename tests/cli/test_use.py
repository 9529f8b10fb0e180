"""Other models, and the commands that use a saved fit."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from tests import oracle
from tests.analysis.test_generative import FAMILY


@pytest.fixture
def folder(tmp_path, monkeypatch):
    table = pd.DataFrame(oracle.draw_ising(4, 400), columns=list("abcd"))
    table.assign(age=np.random.default_rng(0).normal(40, 9, 400)).to_csv(tmp_path / "table.csv", index=False)
    (tmp_path / "edges.csv").write_text("from,to\na,b\nd,b\n")
    (tmp_path / "mine.py").write_text(
        "import ebmjax\nm = ebmjax.LogLinear(lambda x: x[:1] - x[1:2], [2] * 4, names=['gap'])"
    )
    (tmp_path / "pairs.csv").write_text("=a,b,n\nno,-1,40\nno,1,10\nyes,-1,20\nyes,1,30\n")
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow_except("--model crf --features age-d~age", "--model ordinal --graph edges.csv-*")
@pytest.mark.parametrize(
    ("flags", "last"),
    [
        ("--model potts --gauge full --l2 1 --l2-fields 0.1", "c=1:d=1"),
        ("--model ordinal --graph edges.csv", "b:d"),
        ("--tied both --estimator power=0.5", "coupling"),
        ("--model crf --features age", "d~age"),
        ("--model rbm --hidden 1 --no-fields --l2 0.1 --l2-fields 0.1", "d:h0"),
        ("--model boltzmann --order 3", "b:c:d"),
        ("--model kpairwise", "K=4"),
        ("--model three-site --ignore d", "W6"),
    ],
)
def test_every_model_by_name(cli, folder, flags, last):
    outcome = cli("fit", "table.csv", "--columns", "a..d", "--json", "--out", "fit", *flags.split())
    assert (outcome.code, json.loads(outcome.out)["parameters"][-1]["name"]) == (0, last)
    assert ebm.load("fit").names[-1] == last
    if "power" in flags:
        assert ebm.load("fit").settings["estimator"] == "power=0.5"
        assert cli("score", "fit", "table.csv", "--kind", "criterion").code == 0
    if "crf" in flags:
        assert len(cli("sample", "fit", "--features", "table.csv").out.splitlines()) == 401
        assert len(cli("score", "fit", "table.csv", "--kind", "likelihood").out.splitlines()) == 401


def test_a_users_model_from_a_file(cli, folder):
    assert "gap" in cli("fit", "table.csv", "--ignore", "age", "--model", "mine.py:m", "--out", "fit").out
    assert cli("sample", "fit").code == 2
    assert len(cli("sample", "fit", "-n", 3, "--model", "mine.py:m").out.splitlines()) == 4
    assert "no Model called 'z'" in cli("fit", "table.csv", "--model", "mine.py:z").err


def test_sample_and_score(cli, folder):
    cli("fit", "pairs.csv", "--counts", "n", "--out", "fit")
    drawn = pd.read_csv(io.StringIO(cli("sample", "fit", "-n", 4000, "--clamp", "=a=yes").out))
    assert list(drawn) == ["'=a", "b"]
    assert (set(drawn["'=a"]), drawn.b.mean()) == ({"yes"}, pytest.approx(0.2, abs=0.06))
    assert len(json.loads(cli("sample", "fit", "--json").out)["rows"]) == 100
    pd.DataFrame({"b": [1, None], "=a": "no"}).to_csv("new.csv", index=False)
    scored = json.loads(cli("score", "fit", "new.csv", "--kind", "likelihood", "--json").out)
    assert scored["scores"] == pytest.approx(np.log([0.1, 0.5]))
    header, first, second = cli("score", "fit", "new.csv").out.splitlines()
    assert (header, second) == ("row,log_pseudolikelihood_nats", "2,")
    assert float(first[2:]) == pytest.approx(np.log(10 / 50 * 10 / 40))
    assert "level 'maybe'" in cli("sample", "fit", "--clamp", "=a=maybe").err


@pytest.mark.slow
def test_a_family_is_fitted_checked_and_sampled(cli, folder, tmp_path):
    (tmp_path / "family.fasta").write_text(
        "".join(f">s{k}\n{text}\n" for k, text in enumerate(text[:6] for text in FAMILY))
    )
    fitted = cli("contacts", "family.fasta", "--estimator", "sml", "--held-out", 0.1, "--out", "family.ebm")
    assert fitted.code == 0 and "sml took" in fitted.err
    drawn = cli("sample", "family.ebm", "-n", 3, "--sweeps", 100)
    assert drawn.out.split()[::2] == [">draw_1", ">draw_2", ">draw_3"]
    assert drawn.out.split()[1::2] == ebm.load("family.ebm").sample(3, sweeps=100)
    assert "needs --family" in cli("contacts", "family.ebm", "--check", "check.png").err
    checked = cli(*["contacts", "family.ebm", "--check", "check.png", "--family", "family.fasta", "--json"])
    assert json.loads(checked.out)["check"]["correlations"]["held out"]["copies"] < 0.1  # six letters can recur
    assert (tmp_path / "check.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("penalty", "advice"), [("--select=ebic", "--refit-by sml"), ("--l2=0.1", "--estimator sml")])
def test_the_advice_for_a_model_to_sample_from_works(cli, folder, shared, penalty, advice):
    command = ["fit", shared / "data" / "adhd_items.csv", "--estimator", "nodewise", penalty, "--out", "fit"]
    cli(*command)
    assert advice in cli("sample", "fit", "-n", 5000).err
    assert cli(*command, *advice.split()).code == 0
    assert cli("sample", "fit", "--init", shared / "data" / "adhd_items.csv").code == 0
