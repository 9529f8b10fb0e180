"""A chain's potentials, whether they come from a factor graph or from whole energies, against its listed states."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import ebmjax as ebm
from ebmjax.runtime.cost import measure

pytestmark = pytest.mark.usefixtures("x64")

SIZES = [3, 2, 4, 3, 2, 3]
CHAINS = [[2, 1, 0], [4, 5], [3]]
PAIRS = np.array([[1, 0], [1, 2], [2, 3], [5, 4], [1, 0], [0, 5]])
RNG = np.random.default_rng(0)
PARAMS = {"site": RNG.normal(size=(6, 4)), "pair": RNG.normal(size=(6, 4, 4)), "triple": RNG.normal(size=(4, 4, 4))}
X = RNG.integers(0, SIZES, (4, 6))
Y = RNG.normal(size=(4, 6))


def energy(params, x, y):
    """One factor joins two adjacent sites of a chain to a site outside it."""
    x = x.astype(int)
    pairs = params["pair"][np.arange(6), x[PAIRS[:, 0]], x[PAIRS[:, 1]]]
    return (params["site"][np.arange(6), x] * y).sum() + pairs.sum() + params["triple"][x[2], x[4], x[1]]


def listed_log_ratio(energy, x, y, chain):
    others = np.tile(x, (np.prod(np.take(SIZES, chain)), 1))
    others[:, chain] = np.indices(np.take(SIZES, chain)).reshape(len(chain), -1).T
    return -energy(PARAMS, x, y) - special.logsumexp([-energy(PARAMS, other, y) for other in others])


@pytest.mark.slow
@pytest.mark.parametrize("derive", [True, False])
def test_a_chain_has_the_ratios_and_scores_of_its_block(derive):
    model = ebm.Model(energy, PARAMS, SIZES, conditional=True, derive=derive)
    assert (model.definition.frozen(Y[0]).factor_graph(Y[0]) is not None) == derive
    chains = ebm.contrastive(ebm.neighborhoods.chains(CHAINS))
    expected = np.array(
        [[listed_log_ratio(energy, x, y, chain) for chain in CHAINS] for x, y in zip(X, Y, strict=True)]
    )
    np.testing.assert_allclose(np.log(ebm.ratio(model, chains, PARAMS, X, Y)), expected, atol=1e-11)
    one = ebm.loss(model, chains, PARAMS, X, Y, key=jax.random.key(1), components=1)
    assert (abs(expected + np.asarray(one)[:, None]).min(axis=1) < 1e-10).all()
    blocks = ebm.contrastive(ebm.neighborhoods.blocks(CHAINS))
    np.testing.assert_allclose(*(ebm.scores(model, e, PARAMS, X, Y) for e in (chains, blocks)), atol=1e-11)


@pytest.mark.slow
def test_a_chain_passes_over_forbidden_transitions():
    def constrained(params, x, y):
        return energy(params, x, y) + jnp.where((x[0] == 1) & (x[1] == 0), jnp.inf, 0)

    model = ebm.Model(constrained, PARAMS, SIZES, conditional=True)
    chains = ebm.contrastive(ebm.neighborhoods.chains(CHAINS[:1]))
    x = np.array([[0, 0, 3, 1, 1, 2]])
    expected = listed_log_ratio(constrained, x[0], Y[0], CHAINS[0])
    np.testing.assert_allclose(np.log(ebm.ratio(model, chains, PARAMS, x, Y[:1])), [[expected]], atol=1e-11)
    assert np.isfinite(ebm.scores(model, chains, PARAMS, x, Y[:1])).all()


@pytest.mark.parametrize("penalty", [np.inf, 1e30])
def test_forbidden_transitions_are_refused_without_a_factor_graph(penalty):
    def constrained(weight, x):
        return weight * x.sum() + jnp.where((x[:-1] == 0) & (x[1:] == 2), penalty, 0).sum()

    model = ebm.Model(constrained, 0.0, [3] * 4, derive=False)
    with pytest.raises(ebm.InputError, match="forbids some states"):
        ebm.loss(model, ebm.contrastive(ebm.neighborhoods.chains([range(4)])), 0.5, np.zeros((1, 4), int))


@pytest.mark.parametrize("held", [0, 1])
def test_the_work_of_a_chain_grows_with_its_length_and_not_its_square(held):
    def work(length):
        model = ebm.Potts([3] * length, graph=[(site, site + 1) for site in range(length - 1)])
        chain = ebm.contrastive(ebm.neighborhoods.chains([range(held, length)]))
        x = np.zeros((1, length), int)
        loss = jax.make_jaxpr(lambda theta: ebm.loss(model, chain, model.unflatten(theta), x))(np.zeros(model.size))
        return measure(loss).total(1)

    assert work(200) < 12 * work(20)
