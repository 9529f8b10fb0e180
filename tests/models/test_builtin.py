import jax
import networkx as nx
import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from tests import oracle
from tests.zoo import ZOO, Y

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(oracle.draw_ising(4, 300), columns=list("abcd"))


def test_graphs_by_name_number_or_order():
    assert ebm.Ising(list("abc"), graph=[("c", "a"), ("a", "c")]).names[3:] == ("a:c",)
    assert ebm.Ising(3, graph=nx.Graph([(2, 1)])).pairs.tolist() == [[1, 2]]
    assert ebm.Ising(4, graph=nx.grid_2d_graph(2, 2)).pairs.tolist() == [[0, 1], [0, 2], [1, 3], [2, 3]]
    assert ebm.Ising(2, graph=[]).size == 2
    for graph, message in [
        ([(0, 3)], "nodes 3"),
        ([("a", "z")], "'z'"),
        ([(1, 1)], "itself"),
        (nx.path_graph([1, 2, 3]), "nodes 3"),
        (nx.path_graph("CAB"), "'C'"),
        ([1, 2], "list of pairs"),
    ]:
        with pytest.raises(ebm.InputError, match=message):
            ebm.Ising(list("abc"), graph=graph)


def test_a_graph_equals_fixing_the_other_couplings_even_when_a_column_is_left_out():
    table = FRAME.assign(a=1)
    result = ebm.fit("ising", table, model_options={"graph": [(0, 1), (1, 3)]})
    theta, cov = oracle.ising_pl(FRAME.to_numpy()[:, 1:], free=np.array([1, 1, 1, 0, 1, 0], bool))
    assert result.names == ("b", "c", "d", "b:d")
    np.testing.assert_allclose(
        [result.theta, result.se**2], np.array([theta, cov.diagonal()])[:, [0, 1, 2, 4]], atol=1e-7
    )


@pytest.mark.slow
def test_labels_name_the_parameters_and_come_back_in_draws():
    table = pd.DataFrame({"pet": ["cat", "dog", "fish"] * 2, "flat": ["no"] * 3 + ["yes"] * 3})
    result = ebm.fit("potts", table, counts=[10, 30, 5, 20, 4, 50])
    assert result.names == ("pet=dog", "pet=fish", "flat=yes", "pet=dog:flat=yes", "pet=fish:flat=yes")
    assert result.model.coupling_matrix(result.params)[1, 0, 1, 2] == pytest.approx(np.log(5))
    np.testing.assert_allclose(result.marginals(clamp={"flat": "No"})[0], np.array([10, 30, 5]) / 45)
    np.testing.assert_allclose(result.conditionals(table)[0, 0], np.array([10, 30, 5]) / 45)
    assert result.predict(clamp=pd.DataFrame({"pet": None, "flat": ["no", "yes"]})).pet.tolist() == ["dog", "fish"]
    assert set(result.sample(200, clamp={"flat": "yes"}).itertuples(index=False)) == set(
        table[3:].itertuples(index=False)
    )
    assert result.entropy().value == pytest.approx(
        -result.score(table, kind="likelihood") @ [10, 30, 5, 20, 4, 50] / 119
    )


def test_each_empty_cell_of_a_potts_table_is_lowered_alone():
    model, every = ebm.Potts([3, 4]), oracle.states([3, 4])
    for k, state in enumerate(every):
        (cell,) = model.definition.empty_cells(np.delete(every, k, axis=0), np.ones(model.size, bool))
        named = {model.names[i]: value for i, value in cell.direction.items()}
        energies = np.array([ZOO["potts"].energy(named, x) for x in every])
        assert (cell.states, (energies - energies.min()).tolist()) == (tuple(state), [i == k for i in range(12)])


@pytest.mark.slow
def test_a_crf_is_indifferent_to_the_scales_of_its_features_and_predicts_by_name():
    case, y = ZOO["crf"], RNG.normal(0, [1, 20], (500, 2))
    x = ebm.sample(case.model, case.params, y=y)
    table = pd.DataFrame(x, columns=list("abc")).assign(u=1e-5 * y[:, 0], v=1e4 * y[:, 1] + 1e6)
    plain, result = ebm.fit("crf", x, y=y), ebm.fit("crf", table, y=["u", "v"], optimizer="lbfgs", tol=1e-6)
    assert result.steps < 25
    assert result.names[-1] == "c~v"
    np.testing.assert_allclose(result.params.weights * [1e-5, 1e4], plain.params.weights, atol=1e-5)
    np.testing.assert_allclose(result.marginals(table[["v", "u"]][:9]), plain.marginals(y[:9]), atol=1e-5)
    np.testing.assert_allclose(result.score(table[:9]), plain.score(x[:9], y[:9]), atol=1e-5)
    assert ebm.most_probable(case.model, case.params, y=Y).tolist() == [
        x[p.argmax()].tolist() for x, p in map(case.distribution, Y)
    ]


def test_hidden_activations():
    model, params = ZOO["rbm"].model, ZOO["rbm"].params
    expected = 1 / (1 + np.exp(-params.offsets - params.weights[0] - params.weights[3]))
    np.testing.assert_allclose(model.hidden_probabilities(params, [[1, 0, 0, 1]]), [expected], rtol=1e-6)


@pytest.mark.slow
def test_kpairwise_matches_the_counts_seen_and_rules_out_those_beyond():
    x = oracle.draw_ising(7, 3000, spread=0.2)
    x = x[np.isin(x.sum(axis=1), [1, 2, 3, 4, 5])]
    result, every = ebm.fit("kpairwise", x, "ml"), oracle.states([2] * 7)
    assert result.names[-2:] == ("K=4", "K=5")
    found = np.bincount(every.sum(axis=1), np.exp(result.score(every, kind="likelihood")))
    np.testing.assert_allclose(found, np.bincount(x.sum(axis=1), minlength=8) / len(x), atol=1e-9)
    model = ebm.KPairwise(6, seen=[0, 1, 2, 5])
    np.testing.assert_allclose(
        model.potential(model.params._replace(potentials=np.array([3.0]))), [0, 0, 0, 1, 2, 3, -97]
    )


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("ordinal", {"a": ["low", "mid", "high"]}, {}, "lowest to highest"),
        ("rbm", FRAME, {}, "'hidden'"),
        ("ising", FRAME, {"model_options": {"hidden": 2}}, "no option 'hidden'"),
        ("crf", FRAME, {}, "y="),
        ("three-site", FRAME, {}, "3 sites"),
        ("potts", FRAME, {"model_options": {"gauge": "full"}, "l2": 1}, "both fields and couplings"),
        ("potts", {"a": RNG.normal(size=100)}, {}, "100 levels"),
    ],
)
def test_what_a_model_needs_is_named(name, data, options, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.fit(name, data, **options)


@pytest.mark.parametrize("gauge", ["reference", "full"])
def test_gathered_site_energies_are_the_dense_ones(gauge, x64):
    model, rng = ebm.Potts([21] * 20 + [5, 13], gauge=gauge), np.random.default_rng(0)
    theta, x = rng.normal(size=model.size), rng.integers(-1, model.sizes).astype(float)
    dense = model.definition.weights(theta) @ model.definition.features(x, None)
    gathered = jax.jit(model.site_energies)(model.unflatten(theta), x)
    assert np.asarray(gathered[:, gauge == "reference" :]) == pytest.approx(-dense)


@pytest.mark.parametrize(
    "model",
    [
        ebm.Ising(4, graph=[(0, 3), (1, 2)]),
        ebm.Ising(3, tied=True),
        ebm.Potts([3, 2, 4]),
        ebm.Potts([3, 3, 3], gauge="full", tied="fields"),
        ebm.Ordinal([3, 2, 4]),
        ebm.CRF(3, 2),
    ],
)
def test_one_name_is_made_without_the_others(model):
    found = tuple(map(model.definition.parameter_name, range(model.size)))
    assert "names" not in vars(model) and found == model.names
