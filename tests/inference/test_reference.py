"""Real tables against other programs' answers."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import stdtrit

import ebmjax as ebm
from benchmarks.coverage import simulate
from ebmjax.inference.reference import t_quantiles

CASES = [
    (table, reference, estimator)
    for table, reference in [("rochdale", "rochdale"), ("lsat7", "lsat7"), ("adhd_items", "adhd")]
    for estimator in ["ml", "pl", "rm", "mpf", *["gsm"] * (table == "lsat7")]
]


@pytest.mark.optimised
@pytest.mark.slow_except("rochdale-rochdale-rm")
@pytest.mark.parametrize(("table", "reference", "estimator"), CASES)
def test_estimates_and_errors_from_python_and_the_command_line(table, reference, estimator, shared, cli):
    path, counts = shared / "data" / f"{table}.csv", "count" if table == "rochdale" else None
    expected = pd.read_csv(shared / "reference" / f"{reference}_ising.csv", index_col=0)
    outcome = cli("fit", path, "--estimator", estimator, "--json", *["--counts", counts] * bool(counts))
    assert outcome.code == 0
    printed = pd.DataFrame(json.loads(outcome.out)["parameters"]).set_index("name")
    for found in (ebm.fit("ising", pd.read_csv(path), estimator, counts=counts).to_frame(), printed):
        assert list(found.index) == list(expected.index)
        np.testing.assert_allclose(found["estimate"], expected[estimator], atol=1e-6, rtol=0)
        np.testing.assert_allclose(found["se"], expected[f"{estimator}_se"], rtol=1e-6)


@pytest.mark.slow_except("adhd_items")
@pytest.mark.parametrize("table", ["adhd_items", "ability", "scotus_rehnquist"])
def test_gsm_runs_away(table, shared, cli):
    outcome = cli("fit", shared / "data" / f"{table}.csv", "--estimator", "gsm", "--json")
    result = json.loads(outcome.out)
    assert (outcome.code, result["status"]) == (3, "unbounded")
    assert all(parameter["se"] is None for parameter in result["parameters"])


def test_float32_is_within_a_hundredth_of_an_error(shared):
    expected = pd.read_csv(shared / "reference" / "adhd_ising.csv")
    result = ebm.fit("ising", shared / "data" / "adhd_items.csv", dtype="float32")
    assert np.max(abs(result.theta - expected["pl"]) / expected["pl_se"]) < 0.01
    np.testing.assert_allclose(result.se, expected["pl_se"], rtol=1e-3)


@pytest.mark.slow
def test_two_empty_cells_in_spikes15(shared):
    with pytest.warns(ebm.FitWarning, match="no row has"):
        result = ebm.fit("ising", shared / "data" / "spikes15.csv.gz")
    assert (result.status, np.isnan(result.se).sum()) == ("unbounded", 2)


@pytest.mark.slow
def test_intervals_cover(shared):
    covered, _ = simulate(shared / "data" / "scotus_rehnquist.csv", 1000)
    assert 0.93 <= covered.mean() <= 0.97


def test_ordinal_in_float32_is_within_a_hundredth_of_an_error(shared):
    expected = pd.read_csv(shared / "reference" / "wenchuan_ordinal.csv", index_col=0)
    fit = ebm.fit("ordinal", pd.read_csv(shared / "data" / "wenchuan.csv").dropna().iloc[:, :8], dtype="float32")
    assert abs((fit.theta - expected["pl"]) / expected["pl_se"]).max() < 0.01
    np.testing.assert_allclose(fit.se, expected["pl_se"], rtol=0.01)


@pytest.mark.slow
def test_ordinal_matches_dmrfit(shared):
    expected = pd.read_csv(shared / "reference" / "wenchuan_ordinal.csv", index_col=0)
    found = ebm.fit("ordinal", pd.read_csv(shared / "data" / "wenchuan.csv").dropna().iloc[:, :8]).to_frame()
    assert list(found.index) == list(expected.index)
    np.testing.assert_allclose(found["estimate"], expected["pl"], atol=1e-6, rtol=0)
    np.testing.assert_allclose(found["se"], expected["pl_se"], rtol=1e-6)


@pytest.mark.parametrize("tail", [0.4999, 0.25, 0.025, 1e-4, 1e-15])
@pytest.mark.parametrize("least_df", [1, 2])
def test_many_quantiles_of_t_are_those_of_scipy(tail, least_df):
    df = np.append(np.geomspace(least_df, 1e9, 2000), [np.inf, np.nan])
    np.testing.assert_allclose(t_quantiles(df, tail), stdtrit(df, tail), rtol=1e-9)
    rounded = df.astype(np.float32)
    np.testing.assert_allclose(t_quantiles(rounded, tail), stdtrit(rounded.astype(float), tail), rtol=1e-6)
