import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.analysis.networks.node_groups import node_groups
from ebmjax.analysis.networks.weights import edge_weights
from tests import likert

TABLE = likert.table()[list("abc")].assign(c=lambda own: own.c > 2)


@pytest.fixture(scope="module")
def fit():
    return ebm.fit("ordinal", TABLE)


def test_a_standardised_edge_is_the_coupling_of_standardised_columns(fit, tmp_path):
    a, b, c = TABLE.std(ddof=0)
    fit.save(tmp_path / "fit.ebm")
    plain, scaled = ebm.edges(fit), ebm.edges(ebm.load(tmp_path / "fit.ebm"), standardised=True)
    for column in ("weight", "se", "lower"):
        np.testing.assert_allclose(scaled[column], plain[column] * [a * b, a * c, b * c])
    assert scaled.p.tolist() == pytest.approx(plain.p.tolist())
    assert ebm.centrality(fit, standardised=True).strength["a"] == pytest.approx(abs(scaled.weight[:2]).sum())


def test_a_potts_table_of_products_has_the_ordinal_edges_standardised_size():
    shares = np.array([[0.2, 0.5, 0.3, 0], [0.1, 0.2, 0.3, 0.4]])
    ordinal = edge_weights(ebm.Ordinal([3, 4]), np.append(np.ones(5), -0.7), shares)
    potts = edge_weights(ebm.Potts([3, 4]), np.append(np.ones(5), -0.7 * np.outer([1, 2], [1, 2, 3])), shares)
    assert potts == pytest.approx(-ordinal)


def test_unequal_scales_warn_until_the_user_chooses(fit):
    for function in (ebm.centrality, ebm.plot.network, ebm.plot.centrality, ebm.plot.heatmap):
        with pytest.warns(ebm.FitWarning, match="'c' has 2 levels, and 'a' has 4") as caught:
            function(fit)
        assert len(caught) == 1
        function(fit, standardised=False)


def test_bridges_count_the_edges_between_groups(fit):
    _, ac, bc = fit.params.couplings
    found = ebm.centrality(fit, groups={"first": ["a..b"]}, standardised=False)
    np.testing.assert_allclose(found.bridge_strength, [abs(ac), abs(bc), abs(ac) + abs(bc)])
    np.testing.assert_allclose(found.bridge_expected_influence, [ac, bc, ac + bc])
    draws = ebm.bootstrap(fit, "bridge_strength", groups=[1, 1, 2], standardised=False, resamples=20)
    np.testing.assert_allclose(draws.theta, found.bridge_strength)
    with pytest.raises(ebm.InputError, match="groups="):
        draws.of("bridge_strength")


@pytest.mark.parametrize(
    "groups",
    [
        "prefix",
        list("AAB"),
        {"A": ["A1", "A_2"], "B": "B1"},
        {"A": "A1..A_2", "B": ["B1"]},
        {"A1": "A", "A_2": "A", "B1": "B"},
        pd.Series({"B1": "B", "A1": "A", "A_2": "A"}),
    ],
)
def test_each_way_to_give_groups(groups):
    assert node_groups(["A1", "A_2", "B1"], groups) == list("AAB")


@pytest.mark.parametrize(
    ("groups", "message"), [("AB", "a label for each"), ({"A": ["A3"]}, "no variable"), ({1: "A1", 2: "A1"}, "both")]
)
def test_faulty_groups_are_refused(groups, message):
    with pytest.raises(ebm.InputError, match=message):
        node_groups(["A1", "A2"], groups)


def test_predictability_is_that_of_the_conditionals(fit):
    a, b, c = (TABLE - [1, 1, 0]).to_numpy(float).T
    odds = np.exp(np.append(0, fit.theta[:3]) + np.outer(fit.theta[-3] * b + fit.theta[-2] * c, np.arange(4)))
    mean = odds @ np.arange(4) / odds.sum(axis=1)
    found = ebm.predictability(fit)
    assert found.r2["a"] == pytest.approx(1 - np.mean((a - mean) ** 2) / a.var())
    assert found.accuracy["a"] == pytest.approx(np.mean(odds.argmax(axis=1) == a))
    pd.testing.assert_frame_equal(ebm.predictability(fit, TABLE), found)


@pytest.mark.slow
def test_gender_is_the_least_central_beside_the_neuroticism_items(shared):
    fit = ebm.fit("ordinal", shared / "data" / "bfi.csv", columns=["N1", "N2", "N3", "N4", "N5", "gender"])
    assert ebm.centrality(fit, standardised=False).strength.idxmax() == "gender"
    assert ebm.centrality(fit, standardised=True).strength.idxmin() == "gender"


def test_both_files_of_edges_are_standardised(cli, tmp_path):
    import networkx as nx

    (table := likert.table()[list("abc")]).to_csv(tmp_path / "t.csv", index=False)
    for name in ("e.csv", "e.graphml"):
        assert cli("fit", tmp_path / "t.csv", "--model=ordinal", "--standardised", "--edges", tmp_path / name).code == 0
    expected = ebm.fit("ordinal", table).to_frame().estimate["a:b"] * table.a.std(ddof=0) * table.b.std(ddof=0)
    assert pd.read_csv(tmp_path / "e.csv").weight[0] == pytest.approx(expected)
    assert nx.read_graphml(tmp_path / "e.graphml")["a"]["b"]["weight"] == pytest.approx(expected)
