import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.data.sequences import build_sequences, read_cells

RAGGED = [[0, 1, 1, 0], [1, 0, -1, -1], [0, 0, 1, -1]]


def build(data, **options):
    keywords = dict.fromkeys(["columns", "ignore", "na", "levels", "counts", "weights"])
    return build_sequences(data, **keywords | options)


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
    new = read_cells({"t1": [0], "w": [1], "t2": [1], "t3": [1]}, ignore=left_out, absent_ok=True)
    assert new.states(table.coding).tolist() == [[0, 1, 1]]


def test_doubtful_symbols_get_notes():
    notes = " ".join(build({"wave": ["w1"] * 3, "t1": ["a", "A", -1], "t2": ["a", -1, -1]})[0].notes)
    assert "'wave' is taken as a step" in notes and "letter case" in notes and "--na -1" in notes
