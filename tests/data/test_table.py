import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.data.transposing import transposed
from tests.tables import build_table

X = np.random.default_rng(0).integers(0, 2, (30, 3))
FRAME = pd.DataFrame(X, columns=list("abc"))


def table(data, **options):
    return build_table(ebm.read_table(data), **options)


def labelled(*labels):
    return FRAME.map(lambda v: labels[v])


@pytest.mark.parametrize(
    ("data", "levels"),
    [
        (FRAME, (0, 1)),
        (2 * FRAME - 1, (-1, 1)),
        (FRAME + 1, (1, 2)),
        (labelled("9", "10"), (9, 10)),
        (labelled("no", "yes"), ("no", "yes")),
        (labelled("No", " yes"), ("No", "yes")),
        (labelled("n", "Y"), ("n", "Y")),
        (labelled("false", "TRUE"), ("false", "TRUE")),
        (labelled("female", "Male"), ("female", "Male")),
        (FRAME.astype(bool), (False, True)),
        (FRAME.astype("boolean"), (False, True)),
        (FRAME.astype(float), (0, 1)),
        (FRAME.astype("Int64"), (0, 1)),
        (labelled("No", " yes").astype("category"), ("No", "yes")),
        (labelled("low", "high").astype(pd.CategoricalDtype(["low", "mid", "high"], ordered=True)), ("low", "high")),
        (labelled("yes", "no").astype(pd.CategoricalDtype(["yes", "no"])), ("yes", "no")),
        (X.tolist(), (0, 1)),
        (X.astype(str), (0, 1)),
        (FRAME.to_dict("list"), (0, 1)),
        (FRAME.to_records(index=False), (0, 1)),
    ],
)
def test_one_table_in_any_coding(data, levels):
    found = table(data)
    np.testing.assert_array_equal(found.x, X)
    assert list(found.coding.values()) == [levels] * 3
    assert f"{levels[0]} → 0, {levels[1]} → 1" in str(found.coding)


def test_spellings_of_one_answer_merge():
    assert table({"a": ["yes", "YES", "No", "n", "Y "]}).x.ravel().tolist() == [1, 1, 0, 0, 1]
    assert table({"a": ["1", "1.0", 0, "0", 1.0]}).x.ravel().tolist() == [1, 1, 0, 0, 1]


def test_a_declared_order_wins():
    np.testing.assert_array_equal(table(FRAME, levels={"b": [1, 0]}).x, X ^ [0, 1, 0])
    np.testing.assert_array_equal(table(labelled("yes", "no"), levels=["Yes", "No"]).x, X)
    with pytest.raises(ebm.InputError, match="'a' has the level 0"):
        table(FRAME, levels=[1, 2])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("site", 7),
        ("respondent", np.arange(30) // 2),
        ("code", [f"R{i}" for i in range(30)]),
        ("number", 1000 + 7 * np.arange(30)),
        ("Unnamed: 0", np.arange(30)),
        ("comment", None),
    ],
)
def test_columns_that_are_no_variables_are_left_out_and_named(name, values):
    found = table(FRAME.assign(**{name: values}))
    np.testing.assert_array_equal(found.x, X)
    assert repr(name) in found.notes[0]


def test_a_column_of_counts_is_neither_a_variable_nor_an_identifier():
    for counts in ([40, 10, 10, 40], [1, 2, 3, 4], [2, 1, 1, 2]):
        with pytest.raises(ebm.InputError, match="counts='count'"):
            table({"count": counts, "a": [0, 0, 1, 1], "b": [0, 1, 0, 1]})


@pytest.mark.parametrize("blank", [None, np.nan, pd.NA, "", " ", "NA", "N/A", "NaN", "?", "."])
def test_missing_is_never_zero_and_other_columns_follow_their_rows(blank):
    data = FRAME.astype(object)
    data.loc[[2, 5], "b"] = blank
    amounts, keep = np.arange(1.0, 31), ~np.isin(np.arange(30), [2, 5])
    assert "Used 28 of 30 rows" in table(data).notes[0]
    found = table(data, counts=amounts, weights=amounts**2, y=-amounts)
    np.testing.assert_array_equal(found.x, X[keep])
    np.testing.assert_allclose([found.counts, -found.y], [amounts[keep]] * 2)
    np.testing.assert_allclose(
        found.weights, amounts[keep] ** 2 / np.average(amounts[keep] ** 2, weights=amounts[keep])
    )


def test_masked_cells_are_missing():
    assert table(np.ma.masked_array(X, np.arange(90).reshape(30, 3) == 4)).n == 29


def test_na_spares_the_counts():
    found = table({"a": [0, 1, 9, 1], "N": [9, 9, 5, 2]}, counts="n", na=9)
    assert found.n == 20


def test_rows_merge_only_when_y_agrees():
    x, y, weight, weight2 = table({"a": [0, 0, 0, 1]}, y=[1.0, 1, 2, 1], weights=[1, 3, 2, 2]).merged()
    assert sorted(zip(x[:, 0], y, weight, weight2, strict=True)) == [(0, 1, 2, 2.5), (0, 2, 1, 1), (1, 1, 1, 1)]


def test_a_given_model_keeps_states_that_no_row_has():
    assert table({"a": [0, 2, 2], "b": [1, 1, 1]}, sizes=[3, 2]).x.tolist() == [[0, 1], [2, 1], [2, 1]]
    assert table({"a": ["yes", "yes"], "b": [1, 2]}, sizes=[2, 2]).x.tolist() == [[1, 0], [1, 1]]
    with pytest.raises(ebm.InputError, match=r"'b' 3 states.*levels="):
        table({"a": [1, 2, 3], "b": [1, 2, 2]}, sizes=[3, 3])


def test_a_labelled_model_finds_its_columns_by_name():
    np.testing.assert_array_equal(table(FRAME, sizes=[2, 2], labels=["c", "a"]).x, X[:, [2, 0]])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (FRAME[:0], {}, "no rows"),
        (FRAME[:1], {}, "only one row"),
        (FRAME.set_axis(list("aba"), axis=1), {}, "Duplicate column name 'a', at columns 1, 3"),
        ([[0, 1], [1]], {}, "ragged: row 1"),
        (np.zeros((2, 2, 2)), {}, "rows by columns"),
        (FRAME * 0, {}, "No column is left"),
        ({"a": [0, 1, None, None], "b": [None, None, 0, 1]}, {}, "No row is complete"),
        (FRAME, {"weights": np.arange(-1, 29)}, r"row 0 is negative \(-1\)"),
        (FRAME, {"weights": np.where(np.arange(30) == 4, np.nan, 1)}, r"row 4 is missing \(NaN\)"),
        (FRAME, {"counts": np.ones(29)}, "30 rows"),
        (FRAME, {"counts": pd.Series(1, index=FRAME.index[::-1])}, "different row labels"),
        ({"a": FRAME.a, "b": FRAME.a.sort_values()}, {}, "different row labels"),
        (FRAME.assign(party_id=[9, *X[1:, 0]]), {}, "na=9"),
        (FRAME, {"ignore": "d"}, "no column 'd'"),
        (FRAME, {"sizes": [2, 2]}, "2 sites, but the table has 3"),
    ],
)
def test_bad_tables(data, options, message):
    with pytest.raises(ebm.InputError, match=message):
        table(data, **options)


def test_whole_number_features_stay_whole_and_wide():
    for y in (np.full(30, 100, np.int8), pd.Series(100, range(30), np.int8), "age"):
        assert (table(FRAME.assign(age=100), y=y).y ** 2).tolist() == [10_000] * 30
        assert table(FRAME.assign(age=100), y=y).y.dtype.kind == "i"


def test_numbered_columns_keep_their_labels():
    np.testing.assert_array_equal(table(pd.DataFrame(X).iloc[:, 1:], ignore=[1]).x, X[:, 2:])


def test_a_series_of_weights_is_no_variable():
    frame = FRAME.assign(sw=X[:, 0] + 1)
    assert list(table(frame, weights=frame.sw).coding) == list("abc")


@pytest.mark.parametrize("shape", [(4100, 1030), (3, 1_500_000), (1_500_000, 3)])
def test_a_large_table_is_transposed_as_numpy_would(shape):
    matrix = np.random.default_rng(0).integers(0, 100, shape, np.int8)
    assert transposed(matrix).flags.c_contiguous and np.array_equal(transposed(matrix), matrix.T)


def test_a_site_with_more_states_than_its_column_has_labels_needs_them_listed():
    sheet = ebm.read_table({"a": ["low", "high", "low"]})
    with pytest.raises(ebm.InputError, match=r"states are unclear.*levels="):
        build_table(sheet, sizes=[3])
    assert build_table(sheet, sizes=[3], levels=["low", "mid", "high"]).x.ravel().tolist() == [0, 2, 0]
