"""Tables as survey tools, spreadsheets and statistics packages write them. Advice is tested by following it."""

import io
import json
import math
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.data.labels import missing_codes
from tests.io.test_files import workbook
from tests.tables import build_table

# Counts 8, 2, 2, 8, whose log odds ratio is log 16. The first and the last respondent answer no twice.
PAIR = [(0, 0), *[(1, 1)] * 8, *[(0, 1), (1, 0)] * 2, *[(0, 0)] * 7]
COUPLING = math.log(16)
FILES = Path(__file__).parents[1] / "fixtures" / "exports"


def lines(row):
    return "".join(row(i, a, b) + "\n" for i, (a, b) in enumerate(PAIR))


def word(answer):
    return ["No", "Yes"][answer]


def ticks(a, b):
    return f"{'Helmet' if a else ''},{'Lights' if b else ''}"


def table(text, reading=None, **options):
    return build_table(ebm.read_table(io.StringIO(text), **(reading or {})), **options)


def advised(text, flag):
    """The flag and its value, as a message gives them."""
    return shlex.split(re.search(rf"{flag} .*?(?=\.(\s|$))", text)[0])


@pytest.fixture
def run(cli, tmp_path):
    """A command's JSON for a file with this content, or its error."""

    def call(content, *flags, command=("fit",)):
        path = tmp_path / "export"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        outcome = cli(*command, path, *flags, "--json")
        return (json.loads(outcome.out) if outcome.out else None), outcome.err

    return call


def coupling(record):
    assert record["status"] == "converged"
    return record["parameters"][-1]["estimate"]


@pytest.mark.parametrize(
    "labels",
    [
        ("Unchecked", "Checked"),
        ("not selected", "Selected"),
        ("Not selected", "Helmet"),
        ("Disagree", "Agree"),
        ("incorrect", "correct"),
        ("Nein", "Ja"),
        ("No", "Sí"),
        ("FALSCH", "WAHR"),
        ("-", "+"),
        ("other", "Yes"),
    ],
)
def test_wordings_of_no_and_yes_go_by_meaning(labels):
    found = table("Record ID,bicycle,helmet\n" + lines(lambda i, a, b: f"{i + 1},{word(a)},{labels[b]}"))
    np.testing.assert_array_equal(found.x, PAIR)
    assert not any("alphabetical" in note for note in found.notes)


def test_wordings_merge_no_levels():
    found = build_table(ebm.read_table({"a": ["no", "absent", "Unchecked", "yes"] * 2}), most_levels=9)
    assert found.coding.sizes == (4,)


def test_other_labels_are_alphabetical_and_a_note_says_how_to_reverse_them(run):
    text = "bicycle,Gear (choice=Helmet)\n" + lines(lambda i, a, b: f"{a}," + ['"rarely, if ever"', "often"][b])
    record, notes = run(text)
    assert coupling(record) == pytest.approx(-COUPLING)
    assert "alphabetical, and it sets the signs" in notes
    record, notes = run(text, *advised(notes, "--levels"))
    assert coupling(record) == pytest.approx(COUPLING)
    assert "alphabetical" not in notes


@pytest.mark.parametrize(
    ("levels", "codes"),
    [
        ([-99, 1, 2], [-99]),
        ([-99, 1], [-99]),
        ([-99, "No", "Yes"], [-99]),
        ([1, 2, 3, 4, 5, 8, 9], [8, 9]),
        ([0, 1, 98, 99], [98, 99]),
        ([-9, -8, -1, 1, 2, 3], [-9, -8, -1]),
        (["a", "b", "Missing"], ["Missing"]),
        ([1, 2, "-"], ["-"]),
        ([-1, 1], []),
        ([-2, -1, 0, 1, 2], []),
        ([-3, -1, 1, 3], []),
        (list(range(11)), []),
        (list(range(1, 10)), []),
        ([1, 2, 4, 8], []),
        ([1, 5, 9], []),
        ([7, 8, 9], []),
        (["-", "A", "C"], []),
    ],
)
def test_a_code_for_missing_stands_apart_from_the_answers(levels, codes):
    assert missing_codes(levels) == codes


@pytest.fixture(scope="module")
def answers():
    """Four items coded 1 and 2, with −99 for a missing answer."""
    rng = np.random.default_rng(0)
    rate = np.where(rng.random((150, 1)) < 0.5, 0.15, 0.85)
    x = np.where(rng.random((150, 4)) < 0.04, -99, 1 + (rng.random((150, 4)) < rate))
    return pd.DataFrame(x, columns=["q1", "q2", "q3", "q4"])


@pytest.mark.slow_except("command0-flags0")
@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (["fit"], []),
        (["fit"], ["--model", "potts"]),
        (["fit"], ["--model", "ordinal"]),
        (["fit"], ["--model", "potts", "--stream"]),
        (["latent", "classes"], ["-k", 2, "--starts", 2]),
        (["latent", "hmm"], ["-k", 1]),
    ],
)
def test_minus_99_is_named_by_every_model(run, answers, command, flags):
    text = answers.to_csv(index=False)
    advice = advised(run(text, *flags, command=command)[1], "--na")
    assert advice == ["--na", "-99"]
    record, notes = run(text, *flags, *advice, command=command)
    assert record["parameters"] == run(text.replace("-99", ""), *flags, command=command)[0]["parameters"]
    assert "-99" not in notes


@pytest.mark.slow
def test_minus_99_is_a_warning_in_python_unless_it_is_declared(answers):
    with pytest.warns(ebm.FitWarning, match="na=-99") as caught:
        ebm.fit("potts", answers, l2=1, columns=["q1", "q2"])
    assert caught[0].filename == __file__
    with pytest.warns(ebm.FitWarning, match="na=-99"):
        ebm.latent.fit_classes(answers, 1)
    assert not build_table(ebm.read_table(answers), most_levels=3, levels=[1, 2, -99]).warnings


@pytest.mark.slow_except("streamed0")
@pytest.mark.parametrize("streamed", [[], ["--stream"]])
def test_minus_99_in_a_feature_is_named(run, answers, streamed):
    text = answers.clip(lower=1).assign(age=[-99, *range(20, 169)])[["q1", "q2", "age"]].to_csv(index=False)
    flags = ["--model", "crf", "--features", "age", *streamed]
    advice = advised(run(text, *flags)[1], "--na")
    assert advice == ["--na", "age=-99"]
    assert run(text, *flags, *advice, "--na", 9)[0]["n"] == 149


@pytest.mark.parametrize("mark", ["#NULL!", "#DIV/0!", "#NAME?", "#WERT!", "#¡VALOR!", "#NV", "Err:502", ".a", ".Z"])
def test_errors_of_spreadsheets_and_marks_of_packages_are_missing(mark):
    rows = [["a", "b"], [mark, 1], *PAIR, [0, mark]]
    for content in (workbook(data=rows), "\n".join(f"{a},{b}" for a, b in rows).encode()):
        found = build_table(ebm.read_table(io.BytesIO(content)), most_levels=9)
        np.testing.assert_array_equal(found.x, PAIR)
        assert "Used 20 of 22 rows" in found.notes[-1]


def test_hashtags_and_ranks_are_answers():
    assert build_table(ebm.read_table({"a": ["#1", "#metoo!", "#A", "None"] * 2}), most_levels=9).coding.sizes == (4,)


IMPORT_IDS = ",".join(f'"{{""ImportId"":""{name}""}}"' for name in ("_recordId", "QID1", "QID2")) + "\n"
QUESTIONS = 'Response ID,"Do you own\na bicycle?",Do you own a helmet?\n'
ANSWERS = lines(lambda i, a, b: f"R_{i}x,{word(a)},{word(b)}")
BOXES = {"checkboxes": "Q1..Q2"}
EXPORTS = {
    "Qualtrics": ("ResponseId,Q1,Q2\n" + QUESTIONS + IMPORT_IDS + ANSWERS, {}),
    "Qualtrics without its third row": ("ResponseId,Q1,Q2\n" + QUESTIONS + ANSWERS, {}),
    "Qualtrics with checkboxes": (
        "ResponseId,Q1,Q2\n" + QUESTIONS + IMPORT_IDS + lines(lambda i, a, b: f"R_{i}x,{ticks(a, b)}"),
        BOXES,
    ),
    "SurveyMonkey": ("Respondent ID,Q1,Q2\n,Response,Response\n" + ANSWERS, {}),
    "SurveyMonkey with a checkbox": (
        "Respondent ID,Q1,Q2\n,Response,Lights\n" + lines(lambda i, a, b: f"{i},{word(a)},{'Lights' * b}"),
        {"checkboxes": "Q2"},
    ),
    "SurveyMonkey with checkboxes alone": (
        "Respondent ID,Q1,\n,Helmet,Q2\n" + lines(lambda i, a, b: f"{i},{ticks(a, b).replace('Lights', 'Q2')}"),
        BOXES,
    ),
    "checkboxes as numbers": (
        "Respondent ID,Q1,Q2\n,Helmet,Lights\n" + lines(lambda i, a, b: f"{i},{a or ''},{b or ''}"),
        BOXES,
    ),
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_further_header_rows_are_passed_over(tool):
    text, reading = EXPORTS[tool]
    found = table(text, reading)
    np.testing.assert_array_equal(found.x, PAIR)
    assert list(found.coding) == ["Q1", "Q2"]
    assert re.match(r"The names are from line 1\. Passed over . more header lines?, from line 2", found.notes[0])
    assert ebm.read_table(io.StringIO(text), header_rows=1).place(0) == "line 2"


@pytest.mark.parametrize("name", ["redcap_checked", "qualtrics_three_headers", "surveymonkey_two_headers"])
def test_whole_exports_of_the_pair(name):
    assert ebm.fit("ising", FILES / f"{name}.csv").theta[-1] == pytest.approx(COUPLING)


@pytest.mark.parametrize(("name", "na"), [("missing_minus99.csv", -99), ("missing_spss_null.xlsx", None)])
def test_latent_classes_with_marks_for_missing(name, na):
    fit = ebm.latent.fit_classes(FILES / name, 2, na=na, starts=2)
    assert (fit.size, fit.log_likelihood) == (9, pytest.approx(-259.7972, abs=1e-4))


def test_a_first_respondent_is_no_header_row():
    for first in ["R_x,Helmet,Lights", "R_x,Gloves,", ",Helmet,"]:
        text = f"id,a,b\n{first}\n" + lines(lambda i, a, b: f"R_{i}x,{ticks(a, b)}")
        assert len(ebm.read_table(io.StringIO(text), checkboxes=["a", "b"])) == 21


def test_two_headers_that_could_each_be_the_names_are_settled_by_a_flag(run):
    text = "a,b\nFirst,Second\n" + lines(lambda i, a, b: f"{a},{b}")
    assert "Use --header-rows 2 to take the names from line 1" in run(text)[1]
    for flags, name in [(["--header-rows", 2], "a:b"), (["--skip", 1], "First:Second")]:
        last = run(text, *flags)[0]["parameters"][-1]
        assert (last["name"], last["estimate"]) == (name, pytest.approx(COUPLING))
    assert "contradicts" in run(text, "--header-rows", 2, "--no-header")[1]


@pytest.mark.parametrize("identifier", ["", "{},", "R_{}x,"])
@pytest.mark.parametrize("streamed", [[], ["--stream"]])
def test_ticked_or_blank(run, set_limits, identifier, streamed):
    set_limits(piece_bytes=170)  # the last piece has no tick
    text = f"{identifier and 'id,'}gear 1,gear 2\n" + lines(lambda i, a, b: identifier.format(i) + ticks(a, b))
    message = run(text, *streamed)[1]
    assert "not ticked" in message
    record = run(text, *streamed, *advised(message, "--checkboxes"))[0]
    assert (record["n"], coupling(record)) == (20, pytest.approx(COUPLING))


def test_beside_blanks_a_mark_in_a_checkbox_column_stays_missing():
    text = "id,a,b\n" + lines(lambda i, a, b: f"{i},{ticks(a, b)}")
    np.testing.assert_array_equal(table(text + ",,\n20,NA,Lights\nSource: us,,\n", {"checkboxes": "a..b"}).x, PAIR)
    as_r_writes = pd.read_csv(io.StringIO(text)).to_csv(index=False, na_rep="NA")
    np.testing.assert_array_equal(table(as_r_writes, {"checkboxes": "a..b"}).x, PAIR)


def test_a_fit_scores_new_checkboxes_as_it_read_its_own():
    frame = pd.DataFrame(PAIR, columns=["a", "b"]).replace(0, np.nan)
    fit = ebm.fit("ising", ebm.read_table(frame, checkboxes=["a", "b"]))
    assert np.exp(fit.score(frame[:2], kind="likelihood")) == pytest.approx([0.4, 0.4])
    assert fit.marginals(clamp={"a": 1})[1] == pytest.approx([0.2, 0.8])


def test_a_name_may_recur_among_columns_that_are_not_used(run):
    text = "a,b,Other,Other\n" + lines(lambda i, a, b: f"{a},{b},{i % 2},{i % 3 // 2}")
    for flags in (["--columns", "a,b"], ["--ignore", "Other"], ["--ignore", "Other", "--stream"]):
        assert coupling(run(text, *flags)[0]) == pytest.approx(COUPLING)
    for flags in ([], ["--columns", "a,Other"], ["--columns", "a,b", "--weights", "Other"]):
        assert "Duplicate column name 'Other', at columns 3, 4" in run(text, *flags)[1]


@pytest.mark.slow_except("ising")
@pytest.mark.parametrize("model", ["ising", "potts"])
def test_labels_that_differ_in_case(run, model):
    text = "region,owns\n" + lines(lambda i, a, b: f"{'South' if a else 'North' if i % 9 else 'north'},{word(b)}")
    message = run(text, "--model", model)[1]
    assert "'North', 'north' differ only in letter case" in message
    assert coupling(run(text, "--model", model, *advised(message, "--levels"))[0]) == pytest.approx(COUPLING)


def test_declared_genotypes_stay_apart():
    sheet = ebm.read_table({"g": ["AA", "Aa", "aa"]})
    assert build_table(sheet, most_levels=3).warnings
    found = build_table(sheet, most_levels=3, levels=["aa", "Aa", "AA"])
    assert (found.x.ravel().tolist(), found.warnings) == ([2, 1, 0], ())


RASTER = np.random.default_rng(0).integers(0, 2, (3, 40))


@pytest.mark.slow
def test_a_raster_with_neurons_as_rows_is_hinted_at(run):
    text = pd.DataFrame(RASTER).to_csv(index=False, header=False)
    assert "may be transposed. If each row is a variable, use --transpose" in run(text, "--no-se")[1]
    expected = ebm.fit("ising", RASTER.T).theta
    assert [row["estimate"] for row in run(text, "--transpose")[0]["parameters"]] == pytest.approx(expected)


def test_a_refusal_of_a_wide_table_has_the_hint():
    with pytest.raises(ebm.InputError, match=r"3 levels.*transpose=True"):
        ebm.fit("ising", np.tile([[0], [1], [2]], 40))


def test_every_kind_of_source_can_be_transposed():
    frame = pd.DataFrame(RASTER, index=["n1", "n2", "n3"])
    np.save(npy := io.BytesIO(), RASTER)
    for source in (RASTER, RASTER.tolist(), io.BytesIO(npy.getvalue()), frame, io.StringIO(frame.to_csv())):
        found = build_table(ebm.read_table(source, transpose=True))
        np.testing.assert_array_equal(found.x, RASTER.T)
    assert list(found.coding) == ["n1", "n2", "n3"]


@pytest.mark.parametrize("role", ["clusters", "strata"])
def test_cluster_labels_are_text(run, role):
    labels = ["1.1", "1.10", "01", "1", "y", "yes"]
    text = "a,b,unit\n" + lines(lambda i, a, b: f"{a},{b},{labels[i % 6]}")
    expected = run("a,b,unit\n" + lines(lambda i, a, b: f"{a},{b},u{i % 6}"), f"--{role}", "unit")[0]["parameters"]
    for streamed in ([], ["--stream"]):
        record, notes = run(text, f"--{role}", "unit", *streamed)
        assert [row["se"] for row in record["parameters"]] == pytest.approx([row["se"] for row in expected])
        assert f"'1.1' and '1.10' are taken as different {role}" in notes


def test_an_unused_middle_category_keeps_its_score():
    x = np.random.default_rng(0).choice(["never", "often", "always"], (60, 2))
    scale = ["never", "rarely", "often", "always"]
    frame = pd.DataFrame(x).astype(pd.CategoricalDtype([*scale, "unused"], ordered=True))
    penalty = {"fields": 0.1}
    fit = ebm.fit("ordinal", frame, l2=penalty)
    assert fit.coding.sizes == (4, 4)
    assert fit.theta == pytest.approx(ebm.fit("ordinal", x, levels=scale, l2=penalty).theta)


def with_stray(label, others):
    return {"a": [label, *others * 20], "b": [0, *[0, 1, 1] * 20]}


@pytest.mark.parametrize("label", ["MID", "mid.", "ｍｉｄ", "<b>mid</b>&nbsp;", "**mid**", "\x1b[32mmid\x1b[0m"])
def test_a_label_with_stray_formatting_is_warned_of_and_can_be_merged(label):
    sheet = ebm.read_table(with_stray(label, ["low", "mid", "high"]))
    assert "differ only in letter case or formatting" in build_table(sheet, most_levels=9).warnings[0]
    assert build_table(sheet, most_levels=9, levels={"a": ["low", "mid", "high"]}).x[0, 0] == 1


@pytest.mark.parametrize("label", ["about 1", "(kg)", "inf"])
def test_a_word_among_numbers_is_warned_of(label):
    sheet = ebm.read_table(with_stray(label, [1, 2, 3]))
    (doubt,) = build_table(sheet, most_levels=9, partial=True).warnings
    assert f"{label!r} in 1 row, first at row 0" in doubt
    assert doubt.endswith(f"use na={label!r}.")
    found = build_table(sheet, most_levels=9, partial=True, na=label)
    assert (found.coding["a"], found.warnings) == ((1, 2, 3), ())


def test_a_label_that_occurs_once_is_noted():
    found = build_table(ebm.read_table(with_stray("mdi", ["low", "mid", "high"])), most_levels=9)
    assert any("only once, and so may be typos: 'mdi' in 'a' (row 0)" in note for note in found.notes)


def test_a_last_row_of_totals_is_no_respondent():
    found = table("a,b,n\nno,0,8\nno,1,2\nyes,0,2\nyes,1,8\nTotal,2,20\n", counts="n", most_levels=9, partial=True)
    assert (found.n, found.notes) == (20, ("Skipped 1 line of comments, totals or footnotes: 6.",))
    assert table("a,b\n" + "Partial,0\nPartial,1\n" * 200 + "Total,1\nTotal,0\n").n == 402
