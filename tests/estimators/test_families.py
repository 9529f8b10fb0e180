from itertools import combinations

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from scipy.integrate import quad

import ebmjax as ebm
from tests import oracle
from tests.zoo import PATH, ZOO

pytestmark = pytest.mark.usefixtures("x64")

N = ebm.neighborhoods
CASE = ZOO["tied potts"]
EVERY, P = CASE.distribution()
X = EVERY[[0, 5, 17, 46, 80]]


def block(x, sites):
    return np.delete(x == EVERY, sites, axis=1).all(axis=1)


def swap(x, i, j):
    other = x.copy()
    other[[i, j]] = x[[j, i]]
    return (x == EVERY).all(axis=1) | (other == EVERY).all(axis=1)


def given(x, members):
    inside = np.isin(np.arange(81), members)
    return inside if inside[(x == EVERY).all(axis=1)][0] else (x == EVERY).all(axis=1)


@pytest.mark.parametrize(
    ("neighborhood", "sets"),
    [
        (N.pairs(), lambda x: [block(x, list(pair)) for pair in combinations(range(4), 2)]),
        (N.pairs(nx.Graph([("c", "a")]), "abcd"), lambda x: [block(x, sites) for sites in ([0, 2], [1], [3])]),
        (N.hamming_ball(2), lambda x: [(x != EVERY).sum(axis=1) <= 2]),
        (N.transpositions(), lambda x: [swap(x, i, j) for i, j in combinations(range(4), 2)]),
        (N.transpositions(adjacent=True), lambda x: [swap(x, i, j) for i, j in PATH]),
        (N.chains([[3, 2, 1, 0], [1, 2], [3]]), lambda x: [block(x, sites) for sites in ([0, 1, 2, 3], [1, 2], [3])]),
        (
            N.blocks([[0]]) + N.sets([EVERY[[0, 80, 80, 9]], EVERY[[5, 0]]]),
            lambda x: [block(x, [0]), given(x, [0, 9, 80]), given(x, [0, 5])],
        ),
    ],
)
def test_each_neighborhood_holds_the_states_that_it_should(neighborhood, sets):
    estimator = ebm.contrastive(neighborhood)
    expected = np.array([[P[(x == EVERY).all(axis=1)][0] / P[members].sum() for members in sets(x)] for x in X])
    np.testing.assert_allclose(ebm.ratio(CASE.model, estimator, CASE.params, X), expected, rtol=1e-11)
    one = ebm.loss(CASE.model, estimator, CASE.params, X, key=jax.random.key(1), components=1)
    assert (abs(np.log(expected) + np.asarray(one)[:, None]).min(axis=1) < 1e-10).all()


@pytest.mark.slow
def test_a_chain_with_unequal_sites_has_the_derivatives_of_its_block():
    case, x = ZOO["ordinal on a graph"], oracle.states([3, 2, 4])
    for function in (ebm.scores, ebm.hessian):
        found, expected = (
            function(case.model, e, case.params, x) for e in (ebm.contrastive(N.chains([range(3)])), "ml")
        )
        np.testing.assert_allclose(found, expected, atol=1e-12)


def test_a_chain_of_sixty_sites_gives_the_transfer_matrix_likelihood():
    model, x = ebm.Ising(60, graph=nx.path_graph(60), tied=True), np.random.default_rng(0).integers(0, 2, 60)
    matrix = np.exp([[0, 0.3], [0, 0.3 - 0.8]])
    log_z = np.log(matrix[0] @ np.linalg.matrix_power(matrix, 59) @ [1, 1])
    value = ebm.criterion(model, ebm.contrastive(N.chains([range(60)])), model.unflatten([0.3, -0.8]), x)
    assert value == pytest.approx(0.3 * x.sum() - 0.8 * x[1:] @ x[:-1] - log_z, rel=1e-12)


def test_a_chain_that_the_model_does_not_follow_is_refused():
    with pytest.raises(ebm.InputError, match="not adjacent"):
        ebm.fit("ising", oracle.draw_ising(3, 50), ebm.contrastive(N.chains([[0, 1, 2]])))


@pytest.mark.parametrize(("alpha", "name", "factor"), [(0, "pl", 1), (1, "rm", 2), (-0.5, "mpf", 0.5)])
def test_the_power_family_holds_the_named_estimators(alpha, name, factor):
    case, x = ZOO["ising"], oracle.states([2] * 4)
    for function in (ebm.scores, ebm.hessian):
        found = factor * function(case.model, ebm.power(alpha), case.params, x)
        np.testing.assert_allclose(found, function(case.model, name, case.params, x), atol=1e-13)


@pytest.mark.parametrize("alpha", [-2, 0.3, 2])
def test_the_power_transfer_is_the_integral_of_its_weight(alpha):
    model = ebm.Ising(1)
    for t in (-20, -1.5, 0.1, 12):
        expected = quad(lambda s: (2 + 2 * np.cosh(s)) ** -alpha / (1 + np.exp(s)), 0, t, epsrel=1e-12)[0]
        assert ebm.criterion(model, ebm.power(alpha), model.unflatten([t * 1.0]), [1]) == pytest.approx(
            expected, rel=1e-10
        )


def test_a_transfer_per_component_and_no_leak_from_the_others():
    model, x = ebm.Ising(3), np.array([[0, 1, 1], [1, 0, 1]])
    params, flow = model.unflatten([900.0, 0.2, -0.4, 0, 0, 0.5]), lambda r: -jnp.sqrt(1 / r - 1)
    mixed, t = ebm.Estimator(N.flips(), [jnp.log, flow, flow]), ebm.log_odds(model, "pl", params, x)
    np.testing.assert_allclose(
        ebm.loss(model, mixed, params, x), (np.logaddexp(0, -t[:, 0]) + np.exp(-t[:, 1:] / 2).sum(1)) / 3
    )
    assert np.isfinite(ebm.hessian(model, mixed, params, x)).all()
    with pytest.raises(ebm.InputError, match="3 components but 2 transfers"):
        ebm.loss(model, ebm.Estimator(N.flips(), [flow, flow]), params, x)


@pytest.mark.slow
def test_a_non_local_set_beats_pl_on_a_two_mode_model():
    from benchmarks.models import log_dets

    pl, non_local, ml = log_dets()
    assert ml <= non_local < pl - 0.5
