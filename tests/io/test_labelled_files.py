import datetime
import gzip
import io
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

import ebmjax as ebm
from tests import likert
from tests.tables import build_table

WORDS = {1: "Never", 2: "Seldom", 3: "Often", 4: "Always"}
NUMBERS = likert.table(60)[list("abc")].astype(float)


def coded(path, **options):
    return build_table(ebm.read_table(path), most_levels=64, ordered=True, **options)


def unordered(path, **options):
    return build_table(ebm.read_table(path), most_levels=64, **options)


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
    assert "na=9" in unordered(path).warnings[0]
    for na in (9, "Don't know"):
        assert coded(path, na=na).coding["a"] == tuple(WORDS.values()) and not coded(path, na=na).warnings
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
    pq.write_table(pa.table({"a": pa.array(words).dictionary_encode(), "b": NUMBERS.b}), path)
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
@pytest.mark.parametrize(("code", "label"), [(5, "Refused"), (0, "IAP"), (8, "Don’t know"), (-9, "-9. Valid skip")])
def test_a_label_that_is_no_answer_is_missing_on_a_scale_unless_the_levels_keep_it(tmp_path, labels, code, label):
    frame = NUMBERS.copy()
    frame.loc[0, "a"] = code
    write("sav", frame, path := tmp_path / "t.sav", variable_value_labels={"a": {**labels, code: label}})
    for na in (None, code, label):
        np.testing.assert_array_equal(coded(path, na=na).x, NUMBERS[1:] - 1)
    assert f"a ({label!r})" in coded(path).notes[0] and not coded(path).warnings
    assert coded(path, levels={"a": [1, 2, 3, 4, code]}).x[0, 0] == 4
    assert unordered(path).n == 60 and f"na={code}" in unordered(path).warnings[0]


@pytest.mark.parametrize("kind", ["sav", "dta"])
def test_a_code_labelled_as_a_missing_cell_is_missing_in_any_model(kind, tmp_path):
    frame = NUMBERS.copy()
    frame.loc[0, "a"] = 5
    write(kind, frame, path := tmp_path / "t", variable_value_labels={"a": {**WORDS, 5: "N/A", 6: "NA"}})
    for table in (coded(path), unordered(path)):
        assert table.n == 59 and table.coding["a"] == tuple(WORDS.values()) and "a (5)" in table.notes[0]


def test_a_string_variable_has_its_labels_and_its_missing_codes(tmp_path):
    frame = NUMBERS.assign(size=["L", "M", "no info", "H"] * 15)
    labels = {"size": {"L": "low", "M": "mid", "H": "high"}}
    write("sav", frame, path := tmp_path / "t.sav", missing_ranges={"size": ["no info"]}, variable_value_labels=labels)
    with pytest.raises(ebm.InputError, match="order of 'size' is unclear"):
        coded(path)
    for order in (["low", "mid", "high"], ["L", "M", "H"]):
        assert coded(path, levels={"size": order}).x[:, -1].tolist() == [0, 1, 2] * 15


def test_dates_are_read_whatever_their_range(tmp_path):
    days = [datetime.date(2020, 1, 1), datetime.date(1950, 6, 30)]
    moments = [datetime.datetime(2020, 1, 1, 8, 30), datetime.datetime(2021, 1, 1)]
    frame = NUMBERS.assign(day=days * 30, moment=moments * 30)
    write("dta", frame, stata := tmp_path / "t.dta")
    spss_options = {"missing_ranges": {"day": [{"lo": -np.inf, "hi": -1}]}, "variable_format": {"far": "DATE11"}}
    write("sav", frame.assign(far=[1e13, 86400.0] * 30), spss := tmp_path / "t.sav", **spss_options)
    for path in (stata, spss):
        assert set(ebm.read_table(path).column("day").values) == set(map(str, days))
        assert set(ebm.read_table(path).column("moment").values) == set(map(str, moments))
    assert set(ebm.read_table(spss).column("far").values) == {10**13, "1582-10-15"}


def test_parquet_is_read_as_the_dataframe_that_was_saved(tmp_path):
    words = pd.Categorical(NUMBERS.a.map(WORDS), list(WORDS.values())[::-1])
    frame = NUMBERS.assign(a=words, person=np.arange(60) // 2, wave=[0, 1] * 30).set_index(["person", "wave"])
    frame.to_parquet(path := tmp_path / "t.parquet", row_group_size=7)
    assert dict(coded(path).coding) == dict(coded(frame).coding)
    np.testing.assert_array_equal(coded(path).x, coded(frame).x)


def test_a_name_that_parquet_has_twice_loses_no_column(tmp_path):
    pq.write_table(pa.table([NUMBERS.a, NUMBERS.b, NUMBERS.c], names=["a", "b", "a"]), path := tmp_path / "t.parquet")
    assert ebm.read_table(path).names == ["a", "b", "a"]
    with pytest.raises(ebm.InputError, match="Duplicate column name 'a'"):
        coded(path)


def test_an_order_that_parquet_did_not_keep_is_not_taken_from_the_rows(tmp_path):
    words = pd.Categorical(NUMBERS.a.map(WORDS), list(WORDS.values()), ordered=True)
    NUMBERS.assign(a=words).to_parquet(path := tmp_path / "t.parquet", use_dictionary=False)
    with pytest.raises(ebm.InputError, match="order of 'a' is unclear"):
        coded(path)
    np.testing.assert_array_equal(coded(path, levels={"a": list(WORDS.values())}).x, NUMBERS - 1)
    NUMBERS.assign(a=pd.Categorical(NUMBERS.a.astype(int), [4, 3, 2, 1], ordered=True)).to_parquet(path)
    assert "order of the categories of 'a'" in coded(path).notes[0]


def test_labels_apply_once_the_only_code_without_one_is_missing(tmp_path):
    frame = NUMBERS.copy()
    frame.loc[0, "a"] = 9
    write("sav", frame, path := tmp_path / "t.sav", variable_value_labels={"a": WORDS})
    assert coded(path, na=9).coding["a"] == tuple(WORDS.values())
