import gzip
import io
import sys

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import ebmjax as ebm
from ebmjax.data.table import build_table
from tests import likert

WORDS = {1: "Never", 2: "Seldom", 3: "Often", 4: "Always"}
NUMBERS = likert.table(60)[list("abc")].astype(float)


def coded(path, **options):
    return build_table(ebm.read_table(path), most_levels=64, ordered=True, **options)


def write(kind, frame, path, **options):
    if kind == "dta":
        return pyreadstat.write_dta(frame, path, **options)
    return pyreadstat.write_sav(frame, path, compress=kind == "zsav", **options)


@pytest.mark.parametrize("kind", ["sav", "zsav", "dta"])
def test_value_labels_keep_the_order_of_their_codes(kind, tmp_path):
    labels = {"a": WORDS, "b": {1: "Not at all", 4: "Very"}}
    write(kind, NUMBERS, path := tmp_path / "misnamed.csv", variable_value_labels=labels)
    for source in (path, io.BytesIO(gzip.compress(path.read_bytes()))):
        table = coded(source)
        assert dict(table.coding) == {"a": tuple(WORDS.values()), "b": (1, 2, 3, 4), "c": (1, 2, 3, 4)}
        np.testing.assert_array_equal(table.x, NUMBERS - 1)


def test_spss_codes_and_ranges_are_missing(tmp_path):
    frame = NUMBERS.assign(town=["none", *["x", "y"] * 29, "x"])
    frame.loc[1, "a"], frame.loc[2, "b"], frame.loc[3, "c"] = 0, 97, -5
    ranges = {"a": [0], "b": [{"lo": 90, "hi": 99}], "c": [{"lo": -np.inf, "hi": -1}], "town": ["none"]}
    labels = {"a": {0: "Refused", **WORDS}}
    write("sav", frame, path := tmp_path / "t.sav", missing_ranges=ranges, variable_value_labels=labels)
    table = coded(path)
    assert table.positions.tolist() == list(range(4, 60)) and table.coding["a"] == tuple(WORDS.values())
    assert "a (0), b (97), c (-5), town (none)" in table.notes[0]


def test_statas_lettered_missing_values_are_missing(tmp_path):
    frame = NUMBERS.astype(object)
    frame.loc[0, "a"] = "b"
    labels = {"a": {**WORDS, "b": "Refused"}}
    write("dta", frame, path := tmp_path / "t.dta", missing_user_values={"a": ["b"]}, variable_value_labels=labels)
    assert coded(path).n == 59 and coded(path).coding["a"] == tuple(WORDS.values())


def test_an_old_stata_file(tmp_path):
    NUMBERS.astype(int).to_stata(path := tmp_path / "t.dta", write_index=False, version=114, value_labels={"a": WORDS})
    assert coded(path).coding["a"] == tuple(WORDS.values())


def test_a_labelled_code_that_is_not_declared_missing_is_doubted_and_can_be_named_either_way(tmp_path):
    frame = NUMBERS.copy()
    frame.loc[0, "a"] = 9
    write("sav", frame, path := tmp_path / "t.sav", variable_value_labels={"a": {**WORDS, 9: "Don't know"}})
    assert "--na 9" in coded(path).doubts[0]
    for na in (9, "Don't know"):
        assert coded(path, na=na).coding["a"] == tuple(WORDS.values()) and not coded(path, na=na).doubts
    np.testing.assert_array_equal(coded(path, na=9, levels=[4, 3, 2, 1]).x, 4 - NUMBERS[1:])


def test_labels_that_repeat_merge_nothing(tmp_path):
    write("sav", NUMBERS, path := tmp_path / "t.sav", variable_value_labels={"a": {1: "no", 2: "-", 3: "-", 4: "yes"}})
    assert coded(path).coding["a"] == (1, 2, 3, 4)


def test_parquet_keeps_an_order_only_where_it_is_declared(tmp_path):
    words = NUMBERS.a.map(WORDS)
    frame = pd.DataFrame({"a": pd.Categorical(words, list(WORDS.values()), True), "b": NUMBERS.b.astype("Int64")})
    frame.loc[0, "b"] = None
    frame.assign(tags=[[1]] * 60).set_axis(np.arange(60) ** 2).to_parquet(path := tmp_path / "t.parquet")
    table = coded(path)
    np.testing.assert_array_equal(table.x, NUMBERS.iloc[1:, :2] - 1)
    assert "Left out 'tags'" in table.notes[0]
    frame.assign(a=pd.Categorical(words, words.unique())).to_parquet(path)
    with pytest.raises(ebm.InputError, match="order of 'a' is unclear"):
        coded(path)


@pytest.mark.parametrize("kind", ["sav", "dta", "parquet"])
def test_a_cut_file_or_a_missing_reader_is_explained(kind, tmp_path, monkeypatch):
    path = tmp_path / "table"
    NUMBERS.to_parquet(path) if kind == "parquet" else write(kind, NUMBERS, path)
    with pytest.raises(ebm.InputError, match="cut short"):
        ebm.read_table(io.BytesIO(path.read_bytes()[:-300]))
    for module in ("pyreadstat", "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ebm.InputError, match=r"\[files\]"):
        ebm.read_table(path)


@pytest.mark.parametrize("labels", [WORDS, {1: "low", 4: "high"}])
@pytest.mark.parametrize(("code", "label"), [(5, "Refused"), (0, "No answer"), (8, "Don’t know")])
def test_a_label_that_is_no_answer_is_doubted_whatever_its_code(tmp_path, labels, code, label):
    frame = NUMBERS.copy()
    frame.loc[0, "a"] = code
    write("sav", frame, path := tmp_path / "t.sav", variable_value_labels={"a": {**labels, code: label}})
    assert f"--na {code}" in coded(path).doubts[0]
    assert any("unevenly spaced" in note for note in coded(path).notes) == (code == 8)
    for na in (code, label):
        np.testing.assert_array_equal(coded(path, na=na).x, NUMBERS[1:] - 1)


def test_labels_apply_once_the_only_code_without_one_is_missing(tmp_path):
    frame = NUMBERS.copy()
    frame.loc[0, "a"] = 9
    write("sav", frame, path := tmp_path / "t.sav", variable_value_labels={"a": WORDS})
    assert coded(path, na=9).coding["a"] == tuple(WORDS.values())
