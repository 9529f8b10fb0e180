import itertools

import numpy as np
import pytest

import ebmjax as ebm
from ebmjax import latent
from ebmjax.latent.moments.counting import count_moments
from tests import oracle


def leafy(hidden, edges, leaves, k=2, d=3, observed=None, **options):
    emissions = [(h, f"{h}_{i}") for h, count in zip(hidden, leaves, strict=True) for i in range(count)]
    sizes = {**(observed or {}), **{x: d for _, x in emissions}}
    return latent.Graph(dict.fromkeys(hidden, k), sizes, [*edges, *emissions], **options)


def joint(graph, tables):
    """Of all variables, by enumeration."""
    x = dict(zip(graph.sizes, np.indices(tuple(graph.sizes.values())), strict=True))
    terms = [tables[key][tuple(x[v] for v in scope)] for key, scope in graph.scopes.items()]
    mass = np.prod(
        [a if graph._is_conditional(key) else np.exp(a) for key, a in zip(graph.scopes, terms, strict=True)], 0
    )
    return mass / mass.sum()


def exact_error(graph, seed=0, truth=None, **options):
    truth = truth or latent.random_tables(graph, seed)
    result = latent.fit_graph(graph, latent.exact_moments(graph, truth), **options)
    assert result.converged
    found = result.relabelled(truth)
    return max(abs(found[key] - truth[key]).max() for key in truth)


@pytest.mark.parametrize("directed", [True, False])
def test_marginals_and_draws_agree_with_enumeration(directed):
    graph = latent.diamond(2, 3, leaves=1, directed=directed)
    tables = latent.random_tables(graph)
    whole, draws = joint(graph, tables), latent.sample(graph, tables, 40_000, hidden=True)
    expected = whole.sum(axis=(1, 2, 3, 5, 6)).transpose(2, 0, 1)
    np.testing.assert_allclose(latent.marginal(graph, tables, ["x4a", "h1", "x1a"]), expected, atol=1e-14)
    seen = np.histogramdd(draws[["x4a", "h1", "x1a"]].to_numpy(), (3, 2, 3))[0] / 40_000
    assert np.all(abs(seen - expected) < 4 * np.sqrt(expected / 40_000))


def test_moments_are_counted_over_chunks_and_gaps():
    rng = np.random.default_rng(0)
    x, weight = rng.integers(-1, 3, (70_000, 3)).astype(np.int8), rng.random(70_000)
    moment, whole = count_moments(x, weight, [3] * 3, [(2, 0)])[2, 0], (x[:, [0, 2]] >= 0).all(axis=1)
    expected = np.histogram2d(x[whole, 2], x[whole, 0], 3, weights=weight[whole])[0]
    np.testing.assert_allclose(moment.table * moment.n, expected)


DIRECTED = {
    "mixture": latent.mixture(4, 6),
    "bridge": latent.bridge(3, 5),
    "diamond": latent.diamond(3, 5),
    "tree": latent.tree(3, 5),
    "grid": latent.grid(3, 2, 3, directed=True),
    "short hmm": latent.hmm(3, 4, 3),
    "hmm": latent.hmm(8, 9, 5),
    "binary items": latent.mixture(8, 2, leaves=9),
    "observed parent": leafy(
        "ab", [("g", "a"), ("g", "b"), ("a", "b"), ("b", "y"), ("g", "y")], [2, 2], observed={"g": 2, "y": 3}
    ),
    "tied transitions alone": leafy("abcd", itertools.pairwise("abcd"), [2] * 4, k=4, d=4, tied=[list("bcd")]),
}


@pytest.mark.parametrize("name", DIRECTED)
def test_exact_moments_give_a_directed_graphs_tables(name):
    graph, truth = DIRECTED[name], None
    if name == "binary items":
        rates = 0.15 + 0.7 * np.tile(oracle.states([2] * 3), 3) + np.random.default_rng(0).uniform(-0.1, 0.1, (8, 9))
        truth = {
            "h": np.arange(1, 9) / 36,
            **{x: np.c_[r, 1 - r] for x, r in zip(graph.observed, rates.T, strict=True)},
        }
    assert exact_error(graph, truth=truth) < 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["ml", "pl"])
def test_exact_moments_give_an_undirected_graphs_tables(estimator):
    assert exact_error(latent.grid(3, 2, 3), estimator=estimator) < 1e-6
    assert exact_error(latent.tree(3, 4, directed=False), estimator=estimator) < 1e-6


@pytest.mark.slow
def test_a_shared_coupling_survives_separate_decompositions():
    edges = latent.grid(3, 2, 3).edges[:12]
    graph = latent.grid(3, 2, 3).with_ties([edges])
    truth = latent.random_tables(graph) | dict.fromkeys(edges, 0.4 * np.array([[1, -1], [-1, 1]]))
    assert graph.size == 9 + 1 + 18 * 4 and latent.plan(graph).aligned
    result = latent.fit_graph(graph, latent.sample(graph, truth, 20_000), polish=False)
    assert abs(abs(result.tables["h1_1", "h1_2"][0, 0]) - 0.4) < 0.03


@pytest.mark.slow
def test_an_undirected_fit_is_an_ordinary_model():
    graph = latent.bridge(2, 3, directed=False)
    truth = latent.random_tables(graph)
    result = latent.fit_graph(graph, latent.exact_moments(graph, truth))
    x, p = oracle.distribution(lambda x: result.model.energy(result.params, x), result.model.sizes)
    np.testing.assert_allclose(p.reshape(4, -1).sum(axis=0), joint(graph, truth).sum(axis=(0, 1)).ravel(), atol=1e-6)
    assert isinstance(result.model, ebm.Model) and result.model.labels[:3] == ("h1", "h2", "x1a") and len(x) == 324


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (
            latent.Graph(
                {"h1": 2, "h2": 2},
                {f"x{i}": 2 for i in range(1, 6)},
                [*(("h1", f"x{i}") for i in (1, 2, 3)), *(("h2", f"x{i}") for i in range(1, 6))],
            ),
            "h1 is no bottleneck",
        ),
        (
            leafy("rabcz", [*(("r", v) for v in "abcz"), *((v, "z") for v in "abc")], [0, 3, 3, 3, 3]),
            "r has no exclusive view",
        ),
        (latent.mixture(3, 2, leaves=4), "h is no bottleneck. It needs three observed views of its 3 states"),
        (latent.hmm(2, 3, 2), "h1 is no bottleneck"),
    ],
    ids=["noisy-or", "all bottlenecks", "four binary items", "two steps"],
)
def test_graphs_that_do_not_qualify_are_refused(graph, message):
    with pytest.raises(ebm.InputError, match=message):
        latent.fit_graph(graph, latent.sample(graph, latent.random_tables(graph), 10))


def test_views_that_depend_on_each_other_are_not_exclusive():
    # h1's and h2's nearest views lie under a and b, which u joins. Each also has two distant ones.
    edges = [
        ("h1", "h2"),
        ("h1", "a"),
        ("u", "a"),
        ("u", "b"),
        ("h2", "b"),
        ("h1", "p"),
        ("h1", "q"),
        ("h2", "r"),
        ("h2", "s"),
    ]
    graph = leafy(["h1", "h2", "u", "a", "b", *"pqrs"], edges, [0, 0, 3, 3, 3, 2, 2, 2, 2])
    assert latent.plan(graph).exclusive["h1", "h2"] != (("a_0",), ("b_0",))
    truth = latent.random_tables(graph)
    truth |= {v: 0.5 * truth[v] + 0.5 * np.eye(2)[:, None] for v in "ab"}
    assert exact_error(graph, truth=truth) < 1e-8


def random_graph(rng, qualified, directed):
    """With three leaves or more on each hidden variable, a graph qualifies."""
    count = rng.integers(1, 5) if directed else 3
    hidden = {f"h{i}": int(rng.integers(2, 4)) if directed else 2 for i in range(count)}
    observed = {f"y{i}": int(rng.integers(2, 4)) for i in range(rng.integers(3) * directed)}
    names = rng.permutation([*hidden, *observed]).tolist()
    edges = [pair for pair in itertools.combinations(names, 2) if rng.random() < 0.45]
    for h, k in hidden.items():
        for i in range(3 if qualified else rng.choice([0, 1, 2, 2, 2, 3])):
            observed[f"x{h}{i}"] = k + int(rng.integers(-(k > 2 and not qualified and rng.random() < 0.3), 2))
            edges.append((h, f"x{h}{i}"))
    return latent.Graph(hidden, observed or {"alone": 2}, edges, directed=directed)


@pytest.mark.slow
def test_random_graphs_are_recovered_or_refused_and_never_wrong():
    rng, recovered = np.random.default_rng(0), [0, 0]
    for trial in range(206):
        qualified = trial % 2 == 0
        graph = random_graph(rng, qualified, directed=trial >= 6)
        try:
            assert exact_error(graph, trial) < 1e-7, graph._settings
            recovered[qualified] += 1
        except ebm.InputError:
            assert not qualified, graph._settings
    assert recovered[True] == 103 and 5 < recovered[False] < 90


def test_moments_of_too_low_a_rank_are_refused_or_flagged():
    graph = latent.bridge(3, 5)
    uncoupled = latent.random_tables(graph) | {"h2": np.full((3, 3), 1 / 3)}
    with pytest.raises(ebm.InputError, match="rank of h1, h2"):
        latent.fit_graph(graph, latent.exact_moments(graph, uncoupled))
    with pytest.warns(ebm.FitWarning, match="rank check"):
        assert not latent.fit_graph(graph, latent.sample(graph, uncoupled, 10_000), polish=False).converged


def test_a_sampled_bridge_is_as_accurate_as_it_should_be():
    graph, errors = latent.bridge(3, 5), []
    for seed in range(15):
        truth = latent.random_tables(graph, seed)
        found = latent.fit_graph(graph, latent.sample(graph, truth, 10_000, seed=seed), polish=False).relabelled(truth)
        errors.append(max(abs(found[key] - truth[key]).max() for key in truth))
    assert np.median(errors) < 1.5 * 0.035


@pytest.mark.parametrize(
    ("method", "variance"), [("composite", 1.4995), ("reduced", 2.6886), ("pseudoinverse", 1.7659)]
)
def test_the_variances_of_a_hidden_marginal(method, variance):
    view = np.array([[0.7, 0.2, 0.05, 0.04, 0.01], [0.4, 0.2, 0.1, 0.1, 0.2]])
    found = latent.hidden_marginal([0.6, 0.4] @ view, [view], method)
    np.testing.assert_allclose([*found.z, found.covariance[0, 0]], [0.6, 0.4, variance], atol=5e-5)
    tables = np.random.default_rng(0).multinomial(10**5, [0.6, 0.4] @ view, 1000)
    assert 1e5 * np.var([latent.hidden_marginal(a, [view], method).z[0] for a in tables]) == pytest.approx(
        variance, rel=0.12
    )


def test_the_gap_bounds_the_composite_likelihoods_distance_from_its_maximum():
    rng = np.random.default_rng(0)
    views, table = list(rng.dirichlet(np.ones(5), (2, 3))), rng.dirichlet(np.ones(25)).reshape(5, 5)
    rough, fine = (latent.hidden_marginal(table, views, tol=tol) for tol in (1e-2, 1e-12))
    low, high = (np.vdot(table, np.log(views[0].T @ a.z @ views[1])) for a in (rough, fine))
    assert 0 < high - low <= rough.gap <= 1e-2 and fine.gap <= 1e-12 and fine.z.min() >= 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("edges = [", "not TOML"),
        ("[hidden]\nh = 2\n[observed]\nx = 2", "lacks edges"),
        ('edges = [["h", "y"]]\nhidden = {h = 2}\nobserved = {x = 2}', "no variable 'y'"),
        ('edges = [["h", "x"], ["x", "h"]]\nhidden = {h = 2}\nobserved = {x = 2}', "twice"),
        ('edges = []\ntied = [["h", "x"]]\nhidden = {h = 2}\nobserved = {x = 3}', "cannot be tied"),
        ("edges = []\nhidden = {h = 2.5}\nobserved = {x = 3}", "got 2.5"),
        ("edges = []\ndirect = true\nhidden = {h = 2}\nobserved = {x = 3}", "Did you mean 'directed'"),
    ],
)
def test_a_bad_graph_file_is_named(text, message, tmp_path):
    (tmp_path / "g.toml").write_text(text)
    with pytest.raises(ebm.InputError, match=message):
        latent.read_graph(tmp_path / "g.toml")
