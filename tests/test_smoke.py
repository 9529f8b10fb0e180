"""A short use of each dependency. `make lowest` runs it on the lowest versions that pyproject.toml allows."""

import json

import networkx
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.base import clone

import ebmjax as ebm
from ebmjax.sklearn import EnergyModel

TABLE = {"größe": ["no", "no", "yes", "yes"], "b": ["no", "yes", "no", "yes"], "n": [40, 10, 10, 40]}
THETA = np.log([1 / 4, 1 / 4, 16])


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["table.csv", "table.xlsx"])
def test_the_command_reads_a_table_and_writes_every_output(cli, name):
    pd.DataFrame(TABLE).to_csv("table.csv", index=False, encoding="cp1252")
    pd.DataFrame(TABLE).to_excel("table.xlsx", index=False)
    outputs = ["--out", "fit.ebm", "--csv", "fit.csv", "--edges", "fit.graphml", "--report", "fit.html"]
    outcome = cli("fit", name, "--counts", "n", "--json", "--plot", "fit.png", *outputs)
    assert outcome.code == 0, outcome.err
    assert [row["estimate"] for row in json.loads(outcome.out)["parameters"]] == pytest.approx(THETA)
    assert ebm.load("fit.ebm").se[2] == pytest.approx(0.5)
    assert set(networkx.read_graphml("fit.graphml")) == {"größe", "b"}


def test_the_command_gives_help_and_names_a_wrong_flag(cli):
    assert "--estimator" in cli("fit", "--help").out
    outcome = cli("fit", "table.csv", "--estimater", "pl")
    assert (outcome.code, "--estimator" in outcome.err) == (2, True)


@pytest.mark.slow
def test_an_own_energy_is_fitted_by_minibatches():
    i, j = np.triu_indices(2, 1)
    model = ebm.Model(lambda theta, x: -theta[:2] @ x - theta[2:] @ (x[i] * x[j]), np.zeros(3), [2, 2])
    assert ebm.fit(model, TABLE, counts="n", optimizer=optax.adam(0.05)).theta == pytest.approx(THETA, abs=0.2)


def test_the_pure_solve_finds_the_estimate():
    found = ebm.solve(ebm.Ising(2), "pl", np.zeros(3), [[0, 0], [0, 1], [1, 0], [1, 1]], counts=TABLE["n"])
    assert found.theta.tolist() == pytest.approx(THETA, abs=1e-4)


def test_an_alignment_is_read(tmp_path):
    (tmp_path / "family.sto").write_text("# STOCKHOLM 1.0\na ACDE\nb AC-E\n//\n")
    assert ebm.read_alignment("family.sto").names == ("a", "b")


def test_the_scikit_learn_estimator_is_cloned_and_fitted():
    model = clone(EnergyModel()).fit([[0, 0], [0, 1], [1, 0], [1, 1]], counts=TABLE["n"])
    assert model.result_.theta == pytest.approx(THETA)
