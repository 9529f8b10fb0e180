"""Value labels that look like no answer but are one, and codebooks that hide which of two labels is yes."""

import io

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import ebmjax as ebm
from ebmjax.data.coding import coded_answers
from tests.tables import build_table

HEALTH = {1: "Definitely true", 2: "Mostly true", 3: "Don't know", 4: "Mostly false", 5: "Definitely false"}


@pytest.fixture
def survey(tmp_path):
    def read(codes, labels):
        frame = pd.DataFrame({"a": codes * 2, "b": np.repeat([0, 1], len(codes))})
        pyreadstat.write_sav(frame, tmp_path / "t.sav", variable_value_labels={"a": labels})
        return ebm.read_table(tmp_path / "t.sav")

    return read


def states(sheet, ordered=True, **options):
    """Those of column a in the first half of the rows that are used. New rows must be coded alike."""
    table = build_table(sheet, most_levels=64 if ordered else 2, ordered=ordered, **options)
    as_new_rows = coded_answers(table.coding, sheet, sheet.columns)
    np.testing.assert_array_equal(as_new_rows[(as_new_rows >= 0).all(axis=1)], table.x)
    return table.x[: len(table.x) // 2, 0].tolist()


@pytest.mark.parametrize("labels", [HEALTH, {1: "Against", 3: "No opinion", 5: "For"}])
def test_an_undecided_midpoint_is_a_step_of_its_scale(survey, labels):
    sheet = survey([1, 2, 3, 4, 5, 8], {**labels, 8: "DK"})
    assert states(sheet) == [0, 1, 2, 3, 4]
    assert build_table(sheet, most_levels=64, ordered=True, na=3).n == 8


def test_an_undecided_midpoint_of_a_categorical_is_a_step():
    words = [*HEALTH.values(), "Refused"]
    assert states(ebm.read_table(pd.DataFrame({"a": pd.Categorical(words * 2, words, True)}))) == [0, 1, 2, 3, 4]


def test_a_binary_model_has_no_midpoint(survey):
    assert states(survey([1, 2, 3], {1: "Yes", 2: "Don't know", 3: "No"}), ordered=False) == [1, 0]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["Not applicable", "Somewhat applicable", "Very applicable"], [0, 1, 2]),
        (["Don't know", "Know a little", "Know well"], [0, 1, 2]),
        (["Low", "High", "Not sure"], [0, 1, 2]),
        (["Low", "High", "Don't know/Not sure"], [0, 1]),
        (["Low", "Refused", "High"], [0, 1]),
    ],
)
def test_which_labels_are_steps(survey, words, expected):
    assert states(survey([1, 2, 3], dict(enumerate(words, 1)))) == expected


def test_an_empty_maybe_keeps_its_place_and_its_scale_keeps_its_direction(survey):
    assert states(survey([1, 3], {1: "Yes", 2: "Maybe", 3: "No"})) == [0, 2]


@pytest.mark.parametrize(
    "labels",
    [{1: "Yes, I have", 2: "No, I have not"}, {1: "1 Yes", 2: "2 No"}, {1: "Yes", 2: "No", 8: "Missing", 9: "Missing"}],
)
@pytest.mark.parametrize("ordered", [True, False])
def test_yes_is_the_higher_state(survey, labels, ordered):
    assert states(survey([1, 2], labels), ordered) == [1, 0]


@pytest.mark.parametrize("levels", [[1, 2, 3], ["Low", "High", 3]])
def test_levels_keep_a_code_that_is_labelled_as_a_missing_cell(survey, levels):
    sheet = survey([3, 1, 2], {1: "Low", 2: "High", 3: "N/A"})
    assert states(sheet) == [0, 1]
    assert states(sheet, levels={"a": levels}) == [2, 0, 1]


@pytest.mark.parametrize("label", ["IAP", "N/A"])
def test_the_code_of_no_answer_is_not_taken_for_a_label_that_is_a_number(survey, label):
    assert states(survey([0, 1, 2, 3], {0: label, 1: "0", 2: "1", 3: "2"})) == [0, 1, 2]


def test_refused_is_no_answer_beside_a_number():
    assert list(build_table(ebm.read_table(io.StringIO("a,b\n1,0\nRefused,1\n1,1\n"))).coding) == ["b"]


def test_a_numeric_covariate_with_a_code_for_no_answer_lacks_that_row(survey):
    sheet = survey([20, 45, 80, 98], {98: "Refused"})
    table = build_table(sheet, y="a")
    np.testing.assert_array_equal(table.y, build_table(sheet, y="a", na={"a": [98]}).y)
    assert table.y.max() == 80 and not table.warnings
    assert "a = 98 ('Refused')" in " ".join(table.notes)
