import jax.numpy as jnp
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.stats.multitest import multipletests

import ebmjax as ebm
from tests import oracle


@pytest.fixture(scope="module")
def x():
    return oracle.draw_ising(4, 600, spread=0.8)


@pytest.fixture(scope="module")
def fit(x):
    return ebm.fit("ising", pd.DataFrame(x, columns=list("abcd")))


def test_wald_tests_equal_statsmodels(x):
    peer = sm.Logit(x[:, 0], sm.add_constant(x[:, 1:])).fit(cov_type="HC0", disp=False, tol=1e-12)
    theirs = peer.wald_test((np.array([[0, 1, -1, 0], [0, 0, 0, 1]]), [0, 0.2]), scalar=True)
    fit = ebm.fit("crf", x[:, :1], y=x[:, 1:])
    first, second, third = fit.names[1:]
    ours = ebm.wald(fit, [{first: 1, second: -1}, third, {third: 2}], [0, 0.2, 0.4])
    assert ours[:2] == pytest.approx((theirs.statistic, 2))
    assert theirs.pvalue < ours.p < 2 * theirs.pvalue
    # The same gaps in standard errors, from so many rows that the reference is the χ² distribution.
    large = ebm.fit("crf", x[:, :1], y=x[:, 1:], counts=np.full(600, 10**6))
    rows = np.array([[0, 1, -1, 0], [0, 0, 0, 1]])
    value = rows @ large.theta - (rows @ large.theta - [0, 0.2]) / 1000
    assert ebm.wald(large, rows, value)[:3] == pytest.approx((theirs.statistic, 2, theirs.pvalue), rel=1e-5)
    with pytest.raises(ebm.InputError, match="contradict"):
        ebm.wald(fit, [third, third], [0, 1])


def test_the_delta_method(fit):
    result = ebm.delta(fit, lambda p: {"ratio": p.couplings[0] / p.couplings[1], "odds": jnp.exp(p.fields)})
    slopes = oracle.jacobian(lambda t: np.array([t[4] / t[5], *np.exp(t[:4])]), fit.theta, 1e-5)
    assert result.names[:2] == ("ratio", "odds[0]")
    assert result.cov == pytest.approx(slopes @ fit.cov @ slopes.T, rel=1e-6)
    with pytest.raises(ebm.InputError, match=r"jax\.numpy"):
        ebm.delta(fit, lambda p: np.exp(p.fields))


def test_edges_are_corrected_as_by_statsmodels(fit):
    table = ebm.edges(fit)
    assert table.p.to_numpy() == pytest.approx(fit.to_frame().p[4:].to_numpy())
    assert table.p_holm.to_numpy() == pytest.approx(multipletests(table.p, method="holm")[1])
    assert table.p_fdr.to_numpy() == pytest.approx(multipletests(table.p, method="fdr_bh")[1])


@pytest.mark.slow
def test_a_saturated_likelihood_has_the_plain_criteria(x):
    counts = np.bincount(2 * x[:, 0] + x[:, 1])
    value = counts @ np.log(counts / 600)
    found = ebm.information_criteria(ebm.fit("ising", x[:, :2], "ml"))
    assert found == pytest.approx((value, 3, 6 - 2 * value, 3 * np.log(600) - 2 * value))
    with pytest.raises(ebm.InputError, match="composite likelihood"):
        ebm.information_criteria(ebm.fit("ising", x[:, :2], "rm"))


def test_centrality_of_a_known_path():
    theta = np.array([0, 0, 0, 2, 0, -1.0])
    x, p = oracle.distribution(lambda x: -oracle.ising_features(x) @ theta, [2] * 3)
    table = ebm.centrality(ebm.fit("ising", x, counts=1000 * p, fixed={"x0:x2": 0}))
    expected = [[2, 2, 2 / 2, 0], [3, 1, 2 / 1.5, 1], [1, -1, 2 / 2.5, 0]]
    assert table.to_numpy() == pytest.approx(np.array(expected))


def test_exports_keep_signs_and_defuse_formulas(tmp_path):
    fit = ebm.fit("ising", {"=1+1": [0, 0, 1, 1], "<b>&\x01": [0, 1, 0, 1]}, counts=[10, 40, 40, 10])
    ebm.export(ebm.edges(fit), tmp_path / "edges.csv")
    (row,) = pd.read_csv(tmp_path / "edges.csv").itertuples()
    assert (row.name[:2], row.source, row.weight) == ("'=", "'=1+1", pytest.approx(-2.772589))
    ebm.export(fit, tmp_path / "graph.graphml")
    for graph in (nx.read_graphml(tmp_path / "graph.graphml"), ebm.to_networkx(fit)):
        ((source, target, data),) = graph.edges(data=True)
        assert (source, target[:4], data["weight"], data["se"]) == (
            "=1+1",
            "<b>&",
            *map(pytest.approx, [-2.772589, 0.5]),
        )


def test_the_check_agrees_with_enumeration_and_finds_a_misfit(x, fit):
    states, p = oracle.distribution(lambda s: -oracle.ising_features(s) @ fit.theta, [2] * 4)
    check = ebm.check_fit(fit, draws=200_000)
    assert check.observed == pytest.approx([*oracle.ising_features(x).mean(axis=0), *np.bincount(x.sum(axis=1)) / 600])
    exact = [*p @ oracle.ising_features(states), *np.bincount(states.sum(axis=1), p)]
    assert (check.simulated, check.notes) == (pytest.approx(exact, abs=0.005), ())
    parity = ebm.fit("ising", states, counts=np.where(states.sum(axis=1) % 2, 10, 100))
    assert "sum scores are off" in ebm.check_fit(parity).notes[0]
