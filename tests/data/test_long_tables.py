import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.data.sequences import FittedReading, read_cells
from ebmjax.data.spec import TableSpec
from ebmjax.io.files import read_sequences
from tests.tables import build_sequences as build

FILES = Path(__file__).parent.parent / "fixtures" / "exports"
WIDE = pd.read_csv(FILES / "reference_hmm_wide.csv", index_col="id")
LONG = pd.read_csv(FILES / "hmm_long.csv")
STATES = (WIDE.fillna(0) - 1).astype(int).to_numpy()


@pytest.mark.slow
def test_a_long_table_and_traminers_padding_give_the_wide_tables_fit(cli, tmp_path):
    shuffled = LONG.sample(frac=1, random_state=0)
    shuffled.to_csv(tmp_path / "long.csv")
    fitting = ["latent", "hmm", "-k", 2, "--starts", 2, "--json"]
    files = ["--out", tmp_path / "f.ebm", "--states", tmp_path / "s.csv"]
    for reading in (
        [tmp_path / "long.csv", "--id", "id", "--time", "time", *files],
        [FILES / "hmm_traminer_void.csv"],
    ):
        result = json.loads(cli(*fitting, *reading).out)
        assert result["n"] == 30 and result["log_likelihood"] == pytest.approx(-145.9384, abs=1e-4)
    saved = ebm.load(tmp_path / "f.ebm")
    wide = WIDE.reset_index(drop=True)
    paths = saved.predict(wide)[WIDE.index.get_indexer(shuffled.id), shuffled.time - 1]
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "s.csv").state, paths)
    np.testing.assert_allclose(saved.score(LONG), saved.score(wide))
    np.testing.assert_allclose(saved.score(FILES / "hmm_traminer_void.csv"), saved.score(wide))


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (LONG, {}),
        (LONG, {"columns": "state"}),
        (LONG, {"ignore": "id"}),
        (LONG[["id", "state"]], {}),
        (LONG[LONG.id < 103], {}),
        (LONG.sample(frac=1, random_state=0).assign(sex=LONG.id % 2), {}),
        (LONG.set_axis(["animal", "k", "state"], axis=1), {}),
        (LONG.set_axis(["animal", "k", "state"], axis=1), {"columns": "state"}),
    ],
)
def test_a_long_table_is_refused_without_its_id_and_time(table, options):
    with pytest.raises(ebm.InputError, match=r"id='\w+' and time='\w+'"):
        build(table, **options)


def test_the_refusals_advice_can_be_followed_either_way():
    np.testing.assert_array_equal(build(LONG, id="id", time="time")[0].x, STATES)
    np.testing.assert_array_equal(build(LONG[["id", "state"]], id="id")[0].x, STATES)
    assert build(LONG, columns="state", ignore=["id", "time"])[0].x.shape == (1, len(LONG))


def test_a_wide_table_may_have_several_sequences_of_one_subject():
    np.testing.assert_array_equal(build(WIDE.assign(subject=np.arange(30) // 2))[0].x, STATES)


@pytest.mark.parametrize(
    "times",
    [
        [1, 2, 4, 5],
        [2000, 2005, 2015, 2020],
        [0.083, 0.167, 0.333, 0.417],
        ["wave8", "wave9", "wave11", "wave12"],
        pd.Categorical(["pre", "post", "year", "end"], ["pre", "post", "soon", "year", "end"], ordered=True),
        ["2023-12-25", "2024-01-01", "2024-01-15", "2024-01-22"],
        ["2023/12/31", "2024/1/31", "2024/3/31", "2024/4/30"],
        ["2023-11", "2023-12", "2024-02", "2024-03"],
        [202311, 202312, 202402, 202403],
        [20231230, 20231231, 20240102, 20240103],
        ["2024-01-30", "2024-01-31", "2024-02-02", "2024-02-03"],
        pd.to_datetime(["2020-06-30", "2021-06-30", "2023-06-30", "2024-06-30"]),
        pd.period_range("2023Q3", periods=5, freq="Q").delete(2),
        pd.date_range("2024-03-31", periods=5, freq="h", tz="Europe/Paris").delete(2),
        pd.date_range("2024-03-30", periods=5, freq="D", tz="Europe/Paris").delete(2),
    ],
)
def test_times_order_the_steps_and_a_skipped_one_is_missing(times):
    table = build(pd.DataFrame({"when": times, "state": list("abba")}).iloc[[2, 0, 3, 1]], time="when")[0]
    assert table.x.tolist() == [[0, 1, -1, 1, 0]] and "missing: 1." in table.notes[-1]


def test_new_sequences_keep_the_fits_step_and_start_at_their_own_first_time():
    table, reading = build(LONG, id="id", time="time")
    new = {"id": [7, 7, 5], "time": [12, 10, 3], "state": [1, 3, 2]}
    cells = read_cells(read_sequences(new), TableSpec(), FittedReading([1, 2, 3], **reading))
    assert cells.states(table.coding).tolist() == [[2, -1, 0], [1, -1, -1]]


def test_ids_that_differ_only_as_text_are_different_sequences():
    text = io.StringIO("id,time,s\n1.1,1,a\n1.1,2,b\n1.10,1,b\n1.10,2,b\n")
    assert build(text, id="id", time="time")[0].x.tolist() == [[0, 1], [1, 1]]


def test_weights_belong_to_whole_sequences():
    table = build(LONG.assign(w=LONG.id - 100), id="id", time="time", weights="w")[0]
    np.testing.assert_allclose(table.weights, np.arange(1, 31) / 15.5)
    with pytest.raises(ebm.InputError, match="weights differ within a sequence, at row 0 and row 1"):
        build(LONG.assign(w=LONG.time), id="id", time="time", weights="w")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,time,s\n1,1,a\n1,2,b\n1,1,b\n", "same 'time' twice, at line 2 and line 4"),
        ("id,time,s\n1,0,a\n1,2,b\n1,5,b\n", "unevenly spaced: a step is 2, but line 3 and line 4 are 3 apart"),
        ("id,time,s\n1,01/02/2024,a\n1,01/03/2024,b\n", "line 2 has '01/02/2024'.*year first"),
        ("id,time,s\n1,1,a\n,2,b\n", "id is missing for 1 row, first at line 3"),
        ("id,time,s\n1,1,a\n1,,b\n", "time is missing for 1 row, first at line 3"),
        ("id,time,s,sex\n1,1,a,f\n1,2,b,f\n", "'s', 'sex'. Name it with columns="),
        ("id,time,s\n1,1,a\n2,1,b\n", "one row, so there are no sequences"),
        ("id,time,s\n1,1,a\n1,2,b\n1,1e12,b\n", "limit"),
    ],
)
def test_a_faulty_long_table_is_refused_with_the_place(text, message):
    with pytest.raises(ebm.InputError, match=message):
        build(io.StringIO(text), id="id", time="time")


def test_traminers_marks_are_symbols_only_if_they_are_no_padding_or_are_declared():
    padded = [list("a*b%"), list("ba%%")]
    assert build(padded)[0].x.tolist() == [[0, -1, 1, -1], [1, 0, -1, -1]]
    assert build(padded, levels=list("ab*%"))[0].x.tolist() == [[0, 2, 1, 3], [1, 0, 3, 3]]
    inner = build([list("a%b"), list("ba%")])[0]
    assert inner.x.min() == 0 and "na='%'" in inner.notes[-1]
