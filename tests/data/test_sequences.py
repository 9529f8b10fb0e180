import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.data.sequences import FittedReading, read_cells
from ebmjax.data.spec import TableSpec
from ebmjax.io.files import read_sequences
from tests.tables import build_sequences as build

RAGGED = [[0, 1, 1, 0], [1, 0, -1, -1], [0, 0, 1, -1]]


@pytest.mark.parametrize(
    "data",
    [
        [list("abba"), list("ba"), list("aab")],
        [jnp.array([0, 1, 1, 0]), jnp.array([1, 0]), jnp.array([0, 0, 1])],
        np.ma.masked_equal(RAGGED, -1),
        np.where(np.array(RAGGED) < 0, np.nan, RAGGED),
        pd.Series([list("abba"), list("ba"), list("aab")]),
        pd.DataFrame([list("abba"), [*"ba", None, None], [*"aab", None]]),
        "a,b,b,a\nb,a\na,a,b\n",
        "a b b a\nb a\na a b\n",
        "id;t1;t2;t3;t4\nr1;a;b;b;a\nr2;b;a\nr3;a;a;b;\n",
    ],
)
def test_every_form_of_ragged_sequences_is_read_alike(data, tmp_path):
    if isinstance(data, str):
        (tmp_path / "s.txt").write_text(data)
    assert build(tmp_path / "s.txt" if isinstance(data, str) else data)[0].x.tolist() == RAGGED


@pytest.mark.parametrize("data", [list("abba"), np.array([[0], [1], [1], [0]]), "a,b,b,a\n", "s\na\nb\nb\na\n"])
def test_one_sequence_is_read_as_one_and_says_so(data, tmp_path):
    if isinstance(data, str):
        (tmp_path / "s.txt").write_text(data)
    table = build(tmp_path / "s.txt" if isinstance(data, str) else data)[0]
    assert table.x.tolist() == RAGGED[:1] and "one sequence of 4 steps" in table.notes[-1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (["GGCA", "ACGT", "TTGA", "CCAT", "GATC"], r"list\(text\)"),
        ({"sex": list("mfm"), "t1": list("aba"), "t2": list("bba")}, "'sex' shares no label"),
        ([[None, None]], "empty"),
    ],
)
def test_other_shapes_are_refused(data, message):
    with pytest.raises(ebm.InputError, match=message):
        build(data)


def test_new_sequences_may_be_longer_and_keep_their_other_columns_out():
    table, left_out = build({"t1": [0, 1], "t2": [1, 0], "w": [1, 2]}, counts="w")
    new = read_cells(
        read_sequences({"t1": [0], "w": [1], "t2": [1], "t3": [1]}), TableSpec(), FittedReading([0, 1], **left_out)
    )
    assert new.states(table.coding).tolist() == [[0, 1, 1]]


def test_doubtful_symbols_get_notes():
    notes = " ".join(build({"wave": ["w1"] * 3, "t1": ["a", "A", -1], "t2": ["a", -1, -1]})[0].notes)
    assert "'wave' is taken as a step" in notes and "letter case" in notes and "na=-1" in notes


FIRST_STEPS_DIFFER = "A,C,G\nC,C,A\nG,A,A\nT,C,G\n"
STEPS = [[0, 1, 2], [1, 1, 0], [2, 0, 0], [3, 1, 2]]


@pytest.mark.parametrize(
    ("fitted", "new", "states"),
    [
        (FIRST_STEPS_DIFFER, FIRST_STEPS_DIFFER, STEPS),
        ("s1,A,C,G\ns2,C,C,A\ns3,G,A,A\ns4,T,C,G\n", FIRST_STEPS_DIFFER, STEPS),
        ("s1,A,C,G\ns2,C,C,A\ns3,G,A,A\ns4,T,C,G\n", "s8,A,C,G\ns9,C,C,A\n", STEPS[:2]),
        (FIRST_STEPS_DIFFER, "s1,A,C,G\ns2,C,C,A\ns3,G,A,A\ns4,T,C,G\n", STEPS),
        ("1,0,1,2\n2,1,1,0\n3,2,0,0\n4,3,1,2\n", "1,0,1,2\n2,1,1,0\n", STEPS[:2]),
        ("3,1,2\n1,1,0\n2,0,0\n0,1,2\n", "0,1,2\n1,1,0\n2,0,0\n3,1,2\n", STEPS),
        ("3,1,2\n1,1,0\n2,0,0\n0,1,2\n", "id,a,b,c\n0,0,1,2\n1,1,1,0\n", STEPS[:2]),
    ],
)
def test_a_step_whose_labels_all_differ_is_told_from_an_identifier(tmp_path, fitted, new, states):
    def read(text):
        (tmp_path / "s.csv").write_text(text)
        return ebm.read_table(tmp_path / "s.csv", header=text.startswith("id"))

    table, left_out = build(read(fitted))
    cells = read_cells(read_sequences(read(new)), TableSpec(), FittedReading(table.coding["symbol"], **left_out))
    assert table.x.shape == (4, 3) and cells.states(table.coding).tolist() == states


def test_a_few_sequences_over_many_symbols_keep_every_step():
    x = np.random.default_rng(0).integers(0, 200, (12, 100))
    assert build(pd.DataFrame(x))[0].x.shape == x.shape


def test_a_first_line_that_could_be_data_is_not_taken_as_names_in_silence(tmp_path):
    (tmp_path / "s.csv").write_text("0,1,2\n1,1,0\n2,0,0\n2,1,2\n")
    assert "header=False" in build(tmp_path / "s.csv")[0].notes[0]
