"""Every file that we write is one that we read."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.data.coding import coded_states
from ebmjax.io.files import read_new_rows
from ebmjax.io.writing import csv_line
from tests import oracle

X = oracle.draw_ising(3, 300, spread=1)


def written(frame):
    return "".join(map(csv_line, [list(frame), *frame.to_numpy().tolist()]))


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(
    "labels",
    [
        ("-", "+"),
        ("=1+1", "@home"),
        ("東京\u3000都", "大阪\u3000府"),
        ("a;b", "c;d;e"),
        ("a|b", "c|d"),
        ('say "no"', "yes, often"),
        ("not at all", "a good deal"),
        ("two\nlines", "a\ttab"),
        ("#1", "#2"),
        ("# of cars", "# of vans"),
    ],
)
def test_any_label_and_name_reads_back(labels, width):
    names = [labels[0], labels[1], "c;d"][:width]  # names like these make a header look like data
    frame = pd.DataFrame(np.array(labels)[X[:, :width]], columns=names)
    coding = ebm.Coding(dict.fromkeys(names, labels))
    for rows in (1, 300):
        sheet = read_new_rows(io.StringIO(written(frame[:rows])), coding)
        np.testing.assert_array_equal(coded_states(coding, sheet, list(map(sheet.column, names))), X[:rows, :width])


def test_a_cell_with_a_semicolon_is_quoted(tmp_path):
    line = csv_line(["a;=1+1", "b", None, 0.5, "東\u3000京"])
    assert line == '"a;=1+1",b,,0.5,東\u3000京\n'
    assert next(csv.reader([line])) == ["a;=1+1", "b", "", "0.5", "東\u3000京"]
    model = ebm.Ising(["a;b", "c"])
    ebm.theory.sweep(model, ["pl"], np.zeros((1, 3)), out=tmp_path / "sweep.csv")
    assert (tmp_path / "sweep.csv").read_text().startswith('"a;b",c,"a;b:c",')


@pytest.fixture
def survey(tmp_path):
    frame = pd.DataFrame(np.array(["-", "+"])[X], columns=["-a", "b\u3000;c", "#d\ne"])
    frame.to_csv(tmp_path / "survey.csv", index=False)
    return tmp_path / "survey.csv"


@pytest.mark.slow
def test_score_takes_what_sample_prints(cli, survey, tmp_path):
    assert cli("fit", survey, "--out", tmp_path / "fit").code == 0
    (tmp_path / "drawn.csv").write_text(cli("sample", tmp_path / "fit", "-n", 9).out, "utf-8")
    scores = json.loads(cli("score", tmp_path / "fit", tmp_path / "drawn.csv", "--json").out)["scores"]
    fit = ebm.load(tmp_path / "fit")
    assert scores == pytest.approx(fit.score(fit.sample(9, seed=0)))


@pytest.mark.slow_except("edges.graphml")
@pytest.mark.parametrize("name", ["edges.csv", "edges.graphml"])
def test_the_edges_that_a_lasso_kept_serve_as_a_graph(cli, survey, tmp_path, name):
    sparse = json.loads(cli("fit", survey, "--l1", 10, "--edges", tmp_path / name, "--json").out)["parameters"]
    kept = [row["name"] for row in sparse if row["estimate"] != 0]
    assert 3 < len(kept) < 6
    refit = json.loads(cli("fit", survey, "--graph", tmp_path / name, "--json").out)["parameters"]
    assert [row["name"] for row in refit] == kept
    for graph in (tmp_path / name, ebm.edges(ebm.fit("ising", survey, l1=10))):
        assert list(ebm.fit("ising", survey, model_options={"graph": graph}).names) == kept
