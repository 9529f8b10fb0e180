"""Scores of variants against whole energies, and tables of mutants that the command writes back."""

import csv
import io

import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.analysis.proteins.variant_scores import changes_in_log_probability


def test_changes_are_the_differences_of_whole_energies():
    rng = np.random.default_rng(0)
    fields = rng.normal(size=(7, 4))
    couplings = rng.normal(size=(21, 4, 4))
    reference = np.array([0, 3, -1, 2, 2, 1, 0])
    variants = np.where(rng.random((300, 7)) < rng.random((300, 1)), rng.integers(-1, 4, (300, 7)), reference)

    def log_weight(x):
        pairs = zip(couplings, *np.triu_indices(7, 1), strict=True)
        singles = sum(fields[i, x[i]] for i in range(7) if x[i] >= 0)
        return singles + sum(table[x[i], x[j]] for table, i, j in pairs if min(x[i], x[j]) >= 0)

    expected = [log_weight(x) - log_weight(reference) for x in variants]
    np.testing.assert_allclose(changes_in_log_probability(fields, couplings, reference, variants), expected, atol=1e-12)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    result = ebm.contacts(["ACGU"] * 40 + ["GCGC"] * 30 + ["ACAU"] * 20, counts=[1] * 90)
    path = tmp_path_factory.mktemp("family") / "family.ebm"
    result.save(path)
    return result, str(path)


def scored(cli, family, tmp_path, content):
    (tmp_path / "scan.csv").write_bytes(content)
    return cli("contacts", family[1], "--mutants", str(tmp_path / "scan.csv"))


@pytest.mark.parametrize(
    ("delimiter", "encoding", "above"), [(",", "utf-8", ""), ("\t", "utf-16", ""), (";", "utf-8-sig", "# A scan\r\n")]
)
def test_a_table_comes_back_with_one_column_more(cli, family, tmp_path, delimiter, encoding, above):
    rows = [
        ["mutated_sequence", "mutant", "DMS_score", "note"],
        ["GCGU", "A1G", "-0.4100", "007"],
        ["GCGC", "A1G:U4C", "-1e-05", "NA"],
        ["GCGU", "A1G", "", "again"],
        ["A*GU", "C2*", "-2", "=1+1"],
    ]
    text = above + "".join(delimiter.join(row) + "\r\n" for row in rows)
    outcome = scored(cli, family, tmp_path, text.encode(encoding))
    written = list(csv.reader(io.StringIO(outcome.out)))
    rows[-1][-1] = "'=1+1"
    assert outcome.code == 0 and [row[:-1] for row in written] == rows
    heading, *scores, of_stop = (row[-1] for row in written)
    assert (heading, of_stop) == ("ebmjax_score", "")
    np.testing.assert_allclose(np.array(scores, float), family[0].score_sequences(["GCGU", "GCGC", "GCGU"]))
    assert scored(cli, family, tmp_path, outcome.out.encode()).out.startswith(f"{','.join(written[0])},ebmjax_score_2")


@pytest.mark.parametrize(
    "content",
    [
        "My scan,\n,\nmutant,n\nA1G,1\n",
        '# A 5" plate\r\r# a;b;c\rmutant,n\rA1G,1\r',
        "#,mutant\n1,A1G\n",
        "Mutant\xa0\nA1G\u200b\n",
        pd.DataFrame({"mutant": ["A1G"]}),
    ],
)
def test_tables_as_people_save_them(cli, family, tmp_path, content):
    file = io.BytesIO()
    file.write(content.encode()) if isinstance(content, str) else content.to_excel(file)
    _, row = csv.reader(io.StringIO(scored(cli, family, tmp_path, file.getvalue()).out))
    assert float(row[-1]) == pytest.approx(family[0].score_sequences("GCGU").item())


def test_the_command_says_why_a_score_is_blank(cli, family, tmp_path):
    outcome = scored(cli, family, tmp_path, b"mutant\nA1G\nA99G\n")
    assert outcome.out.endswith("A99G,\n") and "NaN for 1 variant" in outcome.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"name,score\nA1G,1\n", "Give the name mutant"),
        (b"mutant,score\n", "has no mutants"),
        (b"mutant,score\nA1G,1\nA1G,U4C,2\nU4C,3\n", "Line 3"),
        (b"mutant,score\nA1G,1\n,2\n", "names no mutant"),
        (b"mutant,score\nC1G,1\n", "Check the numbering"),
    ],
)
def test_a_faulty_table_is_refused(cli, family, tmp_path, content, message):
    outcome = scored(cli, family, tmp_path, content)
    assert outcome.code == 2 and message in " ".join(outcome.err.split())
