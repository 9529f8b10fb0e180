import itertools
import json
import pickle
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax import latent
from tests import oracle
from tests.latent.test_moments import joint


def two_classes(n, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.random((n, 5)) < np.where(rng.random((n, 1)) < 0.8, 0.1, 0.9)).astype(int)


def class_likelihoods(shares, rates, x):
    """P(class, row), with NaN cells left out."""
    return shares * np.where(np.isnan(x[:, None]), 1, np.where(x[:, None] == 1, rates, 1 - rates)).prod(axis=2)


@pytest.fixture(scope="module")
def gappy():
    x = two_classes(600).astype(float)
    x[np.arange(600), np.random.default_rng(1).integers(5, size=600)] = np.nan  # no row is complete
    weights = np.random.default_rng(2).uniform(0.5, 2, 600)
    return x, weights / weights.mean(), latent.fit_classes(x, 2, weights=weights, starts=3)


def test_shares_are_recovered_in_the_same_order_from_shuffled_rows():
    x = two_classes(5000)
    result, again = latent.fit_classes(x, 2), latent.fit_classes(x[::-1], 2, seed=7)
    np.testing.assert_allclose(result.shares, [0.8, 0.2], atol=0.015)
    np.testing.assert_allclose(result.theta, again.theta, atol=1e-6)
    assert result.converged and [run.label for run in result.starts[:2]] == ["moments", "random 1"]


def test_likelihood_posteriors_and_sandwich_equal_plain_numpy(gappy):
    x, w, result = gappy
    theta = np.r_[result.shares[1], np.transpose([a[:, 1] for a in result.profiles.values()]).ravel()]

    def rows(theta):
        return np.log(class_likelihoods(np.array([1 - theta[0], theta[0]]), theta[1:].reshape(2, 5), x).sum(axis=1))

    both = class_likelihoods(result.shares, theta[1:].reshape(2, 5), x)
    np.testing.assert_allclose(result.posteriors(x), both / both.sum(axis=1, keepdims=True), atol=1e-12)
    np.testing.assert_allclose([*result.score(x), result.log_likelihood], [*rows(theta), w @ rows(theta)])
    scores = oracle.jacobian(rows, theta)
    bread = np.linalg.inv(oracle.jacobian(lambda t: w @ oracle.jacobian(rows, t), theta))
    names = ["class=1", *(f"x{i}=1|class={h}" for h in (0, 1) for i in range(5))]
    expected = np.sqrt((bread @ (scores.T * w**2) @ scores @ bread).diagonal())
    np.testing.assert_allclose(result.to_frame().se[names], expected, rtol=1e-4)
    assert result.n == 600 and abs(w @ scores).max() < 1e-2 and result.conf_int().min() > 0


@pytest.mark.slow
def test_free_parameters_leave_out_padding_and_a_range_of_k_is_compared():
    graph = latent.Graph({"h": 2}, dict(zip("abcd", [2, 2, 2, 4], strict=True)), [("h", x) for x in "abcd"])
    result = latent.fit_classes(latent.sample(graph, latent.random_tables(graph), 2000), range(1, 3), starts=2)
    frame, best = result.to_frame(), result.best
    assert frame["size"].tolist() == [6, 13] and best is result[2]
    assert [best.aic, best.bic] == pytest.approx(np.array([26, 13 * np.log(2000)]) - 2 * best.log_likelihood)


def test_identical_classes_are_flagged():
    x = oracle.states([2] * 5)
    with pytest.warns(ebm.FitWarning, match="Singular"):
        result = latent.fit_classes(x, 2, counts=3.0 ** x.sum(axis=1), starts=3)
    assert result.status == "singular" and np.isnan(result.se[:2]).all()


@pytest.mark.slow
def test_a_large_table_compares_its_starts_on_a_sample():
    graph = latent.mixture(3, 4, leaves=12)
    truth = latent.random_tables(graph)
    result = latent.fit_classes(table := latent.sample(graph, truth, 12_000), 3, starts=2)
    np.testing.assert_allclose(result.shares, np.sort(truth["h"])[::-1], atol=0.02)
    assert result.log_likelihood == pytest.approx(result.score(table).sum()) and not all(
        a.finished for a in result.starts
    )


KNOWN = {
    "carcinoma": {2: -317.2568, 3: -293.705, 4: -289.2858},
    "values": {2: -504.4677, 3: -503.3011},
    "gss82": {2: -2783.268, 3: -2754.545, 4: -2746.621},
    "cheating": {2: -440.0271},
    "election": {2: -17344.92, 3: -16714.66},
}


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.slow
def test_published_log_likelihoods_are_reached(name, shared):
    table = pd.read_csv(shared / "data" / f"{name}.csv").drop(columns="GPA", errors="ignore").dropna()
    for k, result in latent.fit_classes(table, list(KNOWN[name])).fits.items():
        assert abs(result.log_likelihood - KNOWN[name][k]) < 0.01
        assert result.converged == ((name, k) != ("values", 3))  # four binary items cannot support three classes
        if k == 2 or (name, k) in [("carcinoma", 3), ("election", 3)]:
            assert result.starts[0].label == "moments" and result.starts[0].log_likelihood > KNOWN[name][k] - 0.01
        if (name, k) == ("values", 3):
            assert "Moments cannot identify 3 classes" in result.notes[0]
        if name == "carcinoma":
            assert result.boundary.any() and np.array_equal(np.isnan(result.se), result.boundary)


@pytest.mark.slow
def test_mvad_from_the_moments(shared):
    result = latent.fit_hmm(shared / "data" / "mvad.csv", 5, starts=0)
    assert abs(result.log_likelihood + 16250.033) < 0.01 and result.converged and result.size == 49


@pytest.fixture(scope="module")
def chain():
    truth = {"h1": [1, 0], "h2": [[0.85, 0.15], [0, 1]], "x1": [[0.8, 0.15, 0.05], [0.1, 0.2, 0.7]]}
    return truth, latent.sample(latent.hmm(2, 3, 15), truth, 200).to_numpy()


@pytest.mark.slow
def test_an_absorbing_chain_is_recovered(chain):
    truth, x = chain
    result = latent.fit_hmm(x, 2, starts=0)
    np.testing.assert_allclose(result.transition[::-1, ::-1], truth["h2"], atol=0.03)
    np.testing.assert_allclose(result.emission[::-1], truth["x1"], atol=0.04)


@pytest.mark.slow
def test_ragged_sequences_against_enumeration(chain, tmp_path, cli):
    sequences = [["abc"[a] for a in row[: 1 + i % 6]] for i, row in enumerate(chain[1][:, 2:])]
    sequences[5][2] = sequences[11][0] = None
    result = latent.fit_hmm(sequences, 2, starts=2)
    paths, posteriors, total = result.predict(sequences), result.posteriors(sequences), 0
    for i, row in enumerate(sequences):
        states = np.array(list(itertools.product([0, 1], repeat=len(row))))
        mass = result.initial[states[:, 0]] * result.transition[states[:, :-1], states[:, 1:]].prod(axis=1)
        mass *= np.prod([result.emission[states[:, t], "abc".index(a)] for t, a in enumerate(row) if a], axis=0)
        total += np.log(mass.sum())
        assert paths[i].tolist() == [*states[mass.argmax()], *[-1] * (6 - len(row))]
        np.testing.assert_allclose(posteriors[i, : len(row), 1], mass @ states / mass.sum(), atol=1e-10)
    assert result.log_likelihood == pytest.approx(total)

    (tmp_path / "s.csv").write_text("".join(",".join(a or "" for a in row) + "\n" for row in sequences))
    outcome = cli("latent", "hmm", tmp_path / "s.csv", "-k", 2, "--starts", 2, "--json", "--states", tmp_path / "p.csv")
    assert json.loads(outcome.out)["log_likelihood"] == pytest.approx(total)
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "p.csv").fillna(-1), paths)


@pytest.mark.slow
def test_one_long_sequence_gets_model_based_errors():
    graph = latent.hmm(2, 3, 3000)
    truth = {"h1": [0.5, 0.5], "h2": [[0.95, 0.05], [0.2, 0.8]], "x1": [[0.8, 0.15, 0.05], [0.1, 0.2, 0.7]]}
    result = latent.fit_hmm(latent.sample(graph, truth, 1).to_numpy()[0], 2, starts=0)
    assert result.bic == pytest.approx(7 * np.log(3000) - 2 * result.log_likelihood)
    row = result.to_frame().loc["next=1|state=0"]
    assert result.converged and abs(row.estimate - 0.05) < 3 * row.se < 0.03 and "inverse Hessian" in result.notes[-1]


@pytest.mark.parametrize("directed", [True, False])
@pytest.mark.slow
def test_em_on_a_graph_ends_at_a_maximum_of_the_enumerated_likelihood(directed):
    edges = [("a", "b"), ("g", "b"), *((h, f"{h}{i}") for h in "ab" for i in (0, 1))]
    observed = {"g": 2, **{x: 3 for _, x in edges[2:]}}
    graph = latent.Graph(
        {"a": 2, "b": 2}, observed, edges + [("g", "a")] * (not directed), directed=directed, tied=[["a0", "b0"]]
    )
    truth = latent.random_tables(graph, 1)
    table = latent.sample(graph, truth, 5000)
    result, rows = latent.fit_graph(graph, table, starts=2), tuple(table.to_numpy().T)
    whole = joint(graph, result.tables)
    assert result.log_likelihood == pytest.approx(np.log(whole.sum(axis=(0, 1))[rows]).sum()) and result.converged
    assert 0 < result.log_likelihood - np.log(joint(graph, truth).sum(axis=(0, 1))[rows]).sum() < graph.size
    given = whole[(slice(None), slice(None), *rows)]
    np.testing.assert_allclose(
        result.posteriors(table)["b"], (given.sum(axis=0) / given.sum(axis=(0, 1))).T, atol=1e-10
    )
    np.testing.assert_array_equal(result.predict(table) @ [2, 1], given.reshape(4, -1).argmax(axis=0))
    pd.testing.assert_frame_equal(result.predict(table[::-1]), result.predict(table)[::-1])
    assert len(result.starts) == 3 and np.nanmax(result.se) < 0.2


def test_results_survive_saving_and_pickling(gappy, chain, tmp_path):
    graph = latent.grid(2, 2, 3, tied=True)
    table = latent.sample(graph, latent.random_tables(graph), 3000)
    fits = [
        (gappy[2], gappy[0]),
        (latent.fit_hmm(chain[1], 2, starts=0), chain[1]),
        (latent.fit_graph(graph, table, polish=False), table),
    ]
    for result, data in fits:
        result.save(tmp_path / "a.ebm")
        for again in (ebm.load(tmp_path / "a.ebm"), pickle.loads(pickle.dumps(result))):
            assert type(again) is type(result) and again.summary() == result.summary() and again.starts == result.starts
            np.testing.assert_array_equal([again.theta, again.se], [result.theta, result.se])
            np.testing.assert_array_equal(again.score(data[:5]), result.score(data[:5]))


@pytest.mark.slow
def test_the_classes_command(cli, tmp_path):
    frame = pd.DataFrame(np.array(["no", "yes"])[two_classes(500)], columns=["$a$", "b", "class", "d", "e"])
    frame.to_csv(tmp_path / "t.csv", index=False)
    files = ["--out", tmp_path / "f.ebm", "--plot", tmp_path / "p.svg", "--states", tmp_path / "s.csv"]
    outcome = cli("latent", "classes", tmp_path / "t.csv", "-k", "1..2", "--json", *files)
    result, saved = json.loads(outcome.out), ebm.load(tmp_path / "f.ebm")
    assert (
        outcome.code == 0
        and result["log_likelihood"] == saved.log_likelihood == result["selection"][1]["log_likelihood"]
    )
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "s.csv")["class"], saved.predict(frame))
    assert all(words in (tmp_path / "p.svg").read_text("utf-8") for words in ("$a$", "probability of answering yes"))
    for bad in (
        ["-k", 0],
        ["-k", "two"],
        ["-k", 2, "--plot", tmp_path / "p.jpg"],
        ["-k", 2, "--out", tmp_path / "t.csv"],
    ):
        assert cli("latent", "classes", tmp_path / "t.csv", *bad).code == 2


def test_the_graph_command_shows_its_plan_first(cli, tmp_path):
    (tmp_path / "g.toml").write_text(
        'edges = [["h", "x1"], ["h", "x2"], ["h", "x3"]]\nhidden = {h = 2}\n[observed]\nx1 = 3\nx2 = 3\nx3 = 3\n'
    )
    graph = latent.read_graph(tmp_path / "g.toml")
    latent.sample(graph, latent.random_tables(graph), 2000).to_csv(tmp_path / "t.csv", index=False)
    planned, fitted = (
        cli("latent", "graph", tmp_path / "g.toml"),
        cli("latent", "graph", tmp_path / "g.toml", tmp_path / "t.csv"),
    )
    assert (
        graph == latent.mixture(2, 3)
        and planned.out.startswith("Decompose h from")
        and fitted.err.startswith(planned.out)
    )
    assert fitted.code == 0 and "Moment start: -" in fitted.out


def test_too_few_steps_give_no_errors():
    with warnings.catch_warnings(action="ignore", category=ebm.FitWarning):
        result = latent.fit_classes(two_classes(5000), 2, starts=0, max_steps=1)
    assert result.status == "max_steps" and np.isnan(result.se).all()


def test_tied_columns_share_one_coding():
    graph = latent.hmm(2, 3, 4)
    table = latent.sample(graph, latent.random_tables(graph), 2000).map(["lo", "mid", "hi"].__getitem__)
    plain = latent.fit_graph(graph, table, polish=False)
    shuffled = latent.fit_graph(graph, table.apply(lambda c: pd.Categorical(c, c.unique())), polish=False)
    assert shuffled.log_likelihood == pytest.approx(plain.log_likelihood) and len(set(shuffled.coding.values())) == 1
    with pytest.raises(ebm.InputError, match="share a table of 3 states"):
        latent.fit_graph(graph, table.assign(x2=table.x2.replace("hi", "high")))


def test_a_question_that_one_class_never_meets_is_undetermined():
    rng = np.random.default_rng(0)
    smokes = rng.random(1000) < 0.4
    table = pd.DataFrame(1 * (rng.random((1000, 3)) < np.where(smokes, 0.9, 0.1)[:, None]), columns=list("abc"))
    table = table.assign(smokes=smokes, brand=np.where(smokes, rng.choice(["x", "y"], 1000), None))
    with pytest.warns(ebm.FitWarning, match="brand=x"):
        row = latent.fit_classes(table, 2, starts=2).to_frame().loc[["brand=x|class=0", "brand=x|class=1"]]
    assert row.estimate.iloc[0] == 0.5 and row.se.isna().tolist() == [True, False] and not row.boundary.any()


def test_a_singularity_found_late_is_saved(tmp_path, set_limits):
    set_limits(latent_hessian_work=0)
    result = latent.fit_classes(two_classes(5000)[:, :2], 2, starts=1)
    result.save(tmp_path / "a.ebm", covariance=True)
    assert "not checked" in result.notes[-1] and ebm.load(tmp_path / "a.ebm").status == "singular"


@pytest.mark.parametrize("kind", ["classes", "hmm", "graph"])
def test_the_commands_draw_from_a_saved_fit_and_score_under_it(cli, tmp_path, kind):
    path, more = Path(__file__).parent.parent / "fixtures" / "format1" / f"{kind}.ebm", [4] * (kind == "hmm")
    saved, drawn = ebm.load(path), cli("sample", path, "-n", 30, "--seed", 2, *["--length", 4] * len(more))
    (tmp_path / "t.csv").write_text(drawn.out)
    table = pd.read_csv(tmp_path / "t.csv")
    np.testing.assert_array_equal(table, saved.sample(30, *more, seed=2))
    scored = json.loads(cli("score", path, tmp_path / "t.csv", "--json").out)
    assert scored["kind"] == "likelihood" and scored["scores"] == pytest.approx(saved.score(table))
    assert cli("score", path, tmp_path / "t.csv", "--kind", "criterion").code == 2
    assert cli("sample", path, "--clamp", "x1=0").code == cli("sample", path, *["--length", 4] * (not more)).code == 2
    assert cli("sample", path, *["--length", 4] * len(more), "--method", "gibs").code == 2


def test_scoring_says_how_it_read_the_sequences(cli, tmp_path):
    (tmp_path / "t.csv").write_text("s\n0\n1\n1\n0\n")
    outcome = cli("score", Path(__file__).parent.parent / "fixtures" / "format1" / "hmm.ebm", tmp_path / "t.csv")
    assert "one sequence of 4 steps" in outcome.err


@pytest.mark.slow
def test_undirected_errors_equal_plain_numpy():
    graph = latent.bridge(2, 2, leaves=3, directed=False)
    table = latent.sample(graph, latent.random_tables(graph), 4000)
    result, x = latent.fit_graph(graph, table, starts=1), table.to_numpy()
    spins, hidden = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]]), np.array([[0, 0], [0, 1], [1, 0], [1, 1]])

    def rows(theta):
        prior = np.exp(spins @ theta[:2] + theta[2] * spins.prod(axis=1))
        rates = theta[3:].reshape(6, 2)[range(6), hidden.repeat(3, axis=1)]
        return np.log(class_likelihoods(prior / prior.sum(), rates, x).sum(axis=1))

    names = ["h1=1", "h2=1", "h1=1:h2=1", *(f"{v}=1|h{v[1]}={h}" for v in graph.observed for h in (0, 1))]
    found = result.to_frame().loc[names]
    scores = oracle.jacobian(rows, theta := found.estimate.to_numpy())
    bread = np.linalg.inv(oracle.jacobian(lambda t: oracle.jacobian(rows, t).sum(axis=0), theta))
    np.testing.assert_allclose(found.se, np.sqrt((bread @ scores.T @ scores @ bread).diagonal()), rtol=1e-3)


def test_a_device_without_float64_gives_the_same_classes(gappy, monkeypatch):
    x, weights, exact = gappy
    monkeypatch.setattr("ebmjax.latent.fitting.shared_steps.working_dtype", lambda _: np.dtype(np.float32))
    result = latent.fit_classes(x, 2, weights=weights, starts=3)
    assert result.converged and abs((result.theta - exact.theta) / exact.se).max() < 0.02
    np.testing.assert_allclose(result.se, exact.se, rtol=0.01)


def test_a_fit_to_exact_moments_names_its_device():
    graph = latent.mixture(2, 3)
    result = latent.fit_graph(graph, latent.exact_moments(graph, latent.random_tables(graph)))
    assert result.device == jax.devices()[0].device_kind
