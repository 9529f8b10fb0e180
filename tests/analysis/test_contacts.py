import io
import itertools
import json

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax

import ebmjax as ebm
from ebmjax.analysis.proteins import sequence_weights
from ebmjax.runtime.progress import Progress


@pytest.fixture(scope="module")
def family():
    x = np.random.default_rng(0).integers(0, 5, (150, 4))
    x[:100, 3] = x[:100, 0]
    return x, ["".join("-ACGU"[a] for a in row) for row in x]


@pytest.mark.slow_except("ignore")
@pytest.mark.parametrize("gaps", ["state", "ignore"])
def test_the_objective_and_scores_are_plmcs(family, gaps):
    (x, sequences), q = family, 5 - (gaps == "ignore")
    result = ebm.contacts(sequences, gaps=gaps, identity=0.75, l2=2, tol=1e-5)
    weights = 1 / ((x[:, None] == x).sum(axis=2) >= 3).sum(axis=1)
    z, upper = np.eye(5)[x][..., -q:], np.triu_indices(4, 1)

    def objective(theta):
        fields, tables = theta[: 4 * q].reshape(4, q), np.zeros((4, 4, q, q))
        tables[upper] = theta[4 * q :].reshape(6, q, q)
        logs = log_softmax(fields + np.einsum("ijab,njb->nia", tables + tables.transpose(1, 0, 3, 2), z), axis=2)
        return 0.01 * np.sum(fields**2) + 2 * np.sum(tables**2) - weights @ (logs * z).sum(axis=(1, 2))

    assert result.counts == pytest.approx(weights)
    assert result.fit.objective == pytest.approx(objective(result.fit.theta))
    assert minimize(objective, result.fit.theta, options={"maxiter": 3}).fun > result.fit.objective - 1e-7
    norms = np.zeros((4, 4))
    norms[upper] = np.linalg.norm(result.fit.theta[4 * q :].reshape(6, -1), axis=1)
    means = (norms + norms.T).sum(axis=1) / 3
    assert result.scores[upper] == pytest.approx((norms - np.outer(means, means) / norms[upper].mean())[upper])
    assert result.to_frame().iloc[0][["i", "j"]].tolist() == [1, 4]


def test_weights_do_not_depend_on_the_chunks(family):
    x = family[0].astype(np.int8)
    expected = 1 / ((x[:, None] == x).sum(2) >= 2).sum(1)
    copies = 7000 // len(x) | 1  # enough for three blocks on a CPU
    weights = sequence_weights.identity_weights(np.tile(x, (copies, 1)), 0.5, Progress(False))
    assert weights == pytest.approx(np.tile(expected, copies) / copies)


def test_scores_of_mutations_and_sequences_are_log_probabilities(tmp_path):
    result = ebm.contacts(["AC"] * 95 + ["GC"] * 5, counts=np.ones(100), tol=1e-6)
    assert result.score_mutations("A1G").item() == pytest.approx(np.log(5 / 95), abs=0.05)
    rows = list(itertools.product("ACGU", repeat=2))
    exact = result.fit.score(dict(zip("12", zip(*rows, strict=True), strict=True)), kind="likelihood")
    assert result.score_sequences(map("".join, rows)).to_numpy() == pytest.approx(exact - exact[1])
    assert result.score_mutations(["A1U:C2G"]).item() == pytest.approx(exact[14] - exact[1])
    assert np.isnan(result.score_sequences("AX").item())
    with pytest.raises(ebm.InputError, match="has A at 1"):
        result.score_mutations("C1G")
    result.save(tmp_path / "family")
    assert ebm.load(tmp_path / "family").score_mutations().equals(result.score_mutations())


def test_the_memory_is_stated_before_anything_is_allocated():
    with pytest.raises(ebm.InputError, match=r"1,165,9\d\d,\d+ parameters needs about 168.8 GB"):
        ebm.contacts(["MKLVE" * 460] * 3)


def test_the_command(cli, family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.fa").write_text(">ref/7-10\nACGU\n" + "".join(f">s\n{row}\n" for row in family[1][1:]))
    first = cli("contacts", "f.fa", "--focus", "ref", "--save-counts", "w", "--out", "fit", "--plot", "map.png")
    assert first.out.splitlines()[2].startswith("7 A 10 U 0 ")
    assert cli("contacts", "f.fa", "--focus", "ref", "--counts", "w").out == cli("contacts", "fit").out == first.out
    assert "--l2 cannot apply" in cli("contacts", "fit", "--l2", 3).err
    result = json.loads(cli("contacts", "fit", "--json", "--mutations", "all", "--sequences", "f.fa").out)
    assert result["effective_size"] == pytest.approx(np.loadtxt("w").sum())
    assert (len(result["mutations"]), result["sequences"][0]) == (12, {"name": "ref/7-10", "score": 0})
    assert {"objective", "evaluations"} <= result.keys()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO((tmp_path / "f.fa").read_bytes())))
    assert json.loads(cli("contacts", "fit", "--json", "--sequences", "-").out)["sequences"] == result["sequences"]
    assert (tmp_path / "map.png").stat().st_size


def true_contacts(path):
    """Cβ atoms, or glycine's Cα, within 8 Å."""
    atoms = [line for line in path.read_text().splitlines() if line.startswith("ATOM")]
    atoms = [line for line in atoms if line[12:16].strip() == ("CA" if line[17:20] == "GLY" else "CB")]
    points = np.array([[line[k : k + 8] for k in (30, 38, 46)] for line in atoms], float)
    return np.linalg.norm(points[:, None] - points, axis=2) < 8


@pytest.mark.optimised
@pytest.mark.slow
def test_1atza_matches_plmc_and_its_structure(shared):
    result = ebm.contacts(shared / "data" / "1atzA.fas", l2=16, progress=False)
    reference = np.loadtxt(shared / "reference" / "1atzA.plmc_couplings.txt", usecols=5)
    assert (round(result.effective_size, 1), result.fit.objective) == (1149.4, pytest.approx(91299.2, rel=1e-4))
    assert result.fit.evaluations <= 30
    assert np.corrcoef(reference, result.scores[np.triu_indices(75, 1)])[0, 1] >= 0.999
    best = result.to_frame(6).head(37)
    assert true_contacts(shared / "data" / "1atzA.pdb")[best.i - 1, best.j - 1].sum() >= 23


def test_dhfrs_weights_are_plmcs_and_a_riboswitch_is_rna(shared):
    alignment = ebm.read_alignment(shared / "data" / "DHFR.a2m", focus="DYR_ECOLI")
    reference = np.loadtxt(shared / "reference" / "DHFR.plmc_weights.txt")
    assert np.array_equal(alignment.kept, reference > 0)
    assert sequence_weights.identity_weights(alignment.x, 0.8, Progress(False)) == pytest.approx(
        reference[reference > 0]
    )
    rna = ebm.read_alignment(shared / "data" / "RF00162.fasta")
    assert (rna.alphabet, rna.x.shape) == ("-ACGU", (4757, 107))
