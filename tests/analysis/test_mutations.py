import io

import numpy as np
import pytest

import ebmjax as ebm


def family(rows, name="target/11-17"):
    text = "".join(f">{i or name}\n{row}\n" for i, row in enumerate(rows))
    return ebm.contacts(ebm.read_alignment(io.StringIO(text), focus="target", alphabet="protein"))


@pytest.fixture(scope="module")
def result():
    return family(["mkLVaDE"] * 6 + ["..IVsDK"] * 3 + [".rLA.EE"] * 2)


@pytest.mark.slow
def test_a_scan_keeps_its_wild_type_stops_and_unmodelled_positions(result):
    change = np.diff(result.fit.score(np.array([list("LVDE"), list("IVDE")]), kind="likelihood")).item()
    with pytest.warns(ebm.FitWarning, match=r"NaN for 4 variants.*: L13\*, A15S, L13I:A15S, V14Ter"):
        scores = result.score_mutations(["WT", "L13I", "L13*", "A15S", "L13I:A15S", "V14Ter", "L13L", "A15="])
    np.testing.assert_allclose(scores, [0, change, np.nan, np.nan, np.nan, np.nan, 0, 0], atol=1e-9)


def test_whole_variants_score_as_their_mutations_do_also_after_saving(result, tmp_path):
    result.save(tmp_path / "family")
    for each in (result, ebm.load(tmp_path / "family")):
        with pytest.warns(ebm.FitWarning, match="NaN for 1 variant.*: 3"):
            scores = each.score_sequences(["MKLVADE", "MKIVADK", "MKLVSDE"])
        np.testing.assert_allclose(scores, [0, result.score_mutations("L13I:E17K").item(), np.nan])


def test_whole_and_aligned_sequences_of_one_length_are_told_apart():
    result = family(["mLV-DE"] * 6 + [".IVADK"] * 3 + [".LAAEE"] * 2, "target/12-16")
    expected = [0, result.score_mutations("L13I").item()]
    np.testing.assert_allclose(result.score_sequences(["MLVDE", "MIVDE"]), expected)
    np.testing.assert_allclose(result.score_sequences(["LVADE", "IVADE"]), expected)


@pytest.mark.parametrize(
    ("mutation", "cause"), [("L13A:L13I", "position 13 twice"), ("V13A", "has L at 13"), ("13I", "Cannot read")]
)
def test_a_mistaken_mutation_is_refused(result, mutation, cause):
    with pytest.raises(ebm.InputError, match=cause):
        result.score_mutations(mutation)
