"""Every route to the changes at given sites gives those of whole energies, and the cheapest is taken."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ebmjax as ebm
from ebmjax.estimators.neighborhoods.base import Neighborhood
from ebmjax.estimators.subsets import random_subset
from ebmjax.models.copies import frozen_model
from ebmjax.models.energy import Energy
from ebmjax.models.marginal import Marginal
from ebmjax.models.shortcuts import comparison
from ebmjax.models.shortcuts.routes import ALL_SITES, GIVEN_SITES, WHOLE_ENERGIES, Batch
from ebmjax.runtime.running_time import running_time

SIZES = [2, 3, 4] * 20
GRAPH = [(i, (i + step) % 60) for i in range(60) for step in (1, 7)]
BLOCKS = np.array([[i, (i + 1) % 60, -1] for i in range(60)] + [[9, 2, 1], [5, -1, -1], [30, 3, -1]])
KEY = jax.random.key(0)


def local(p, x):
    return -p[0] @ x**2 - p[1] * jnp.sin(x + 2 * jnp.roll(x, 1) - jnp.roll(x, 2)).sum()


def dense(p, x):
    z = jax.nn.one_hot(x.astype(int), 4).ravel()
    return -z @ (p + 1e25 * np.eye(240, k=4) * (np.arange(240) == 5)) @ z


def layers(p, x):
    """Dense layers on either side, over two axes, and with a constant input; a count; and a term without a shortcut."""
    by_state = jnp.einsum("ahd,da->h", p[0], jax.nn.one_hot(x.astype(int), 4))
    with_constant = jnp.append(x[::-1], 1.0) @ p[1]
    return jnp.tanh(by_state).sum() + jnp.cos(with_constant).sum() + jnp.sin(x.sum()) + p[1][0, 0] * jnp.sort(x)[40]


def positive_sums(p, x):
    return 1 / jnp.exp(p * x[:, None]).sum(axis=0).prod() + jnp.tanh(jnp.exp(p * x[:, None]).sum(axis=0) / 60).sum()


MODELS = {
    "dense Ising": lambda: ebm.Ising(60),
    "dense Potts": lambda: ebm.Potts(SIZES),
    "sparse Potts, tied": lambda: ebm.Potts([3] * 60, graph=GRAPH, tied=True),
    "full Potts": lambda: ebm.Potts(SIZES, gauge="full", graph=GRAPH),
    "ordinal": lambda: ebm.Ordinal(SIZES),
    "k-pairwise": lambda: ebm.KPairwise(60),
    "RBM": lambda: ebm.RBM(60, 5),
    "own local terms": lambda: ebm.Model(local, (np.zeros(60), 0.0), SIZES),
    "own dense, with a forbidden pair": lambda: ebm.Model(dense, np.zeros((240, 240)), SIZES),
    "own layers": lambda: ebm.Model(layers, (np.zeros((4, 3, 60)), np.zeros((61, 2))), SIZES),
    "own binary layer": lambda: ebm.Model(lambda w, x: jnp.tanh(w @ (2 * x - 1)).sum(), np.zeros((3, 60)), [2] * 60),
    "own positive sums": lambda: ebm.Model(positive_sums, np.zeros((60, 2)), SIZES),
}


@pytest.mark.slow_except("RBM")
@pytest.mark.parametrize("name", MODELS)
def test_each_route_agrees_with_the_energy_in_value_and_gradient(name, set_limits, x64):
    set_limits(shortcut_gain=0)
    model = frozen_model(MODELS[name](), None)
    rng = np.random.default_rng(0)
    theta = rng.normal(0, 0.3, model.size)
    x = rng.integers(0, model.sizes) * 1.0
    x[:2] = 1, 0
    many_sites = [rng.integers(2, 60, (40, 1))] if "local" in name else []  # More than its colours take another way.
    for sites in (np.array([[7], [59]]), BLOCKS, *many_sites):
        states = rng.integers(0, np.array(model.sizes)[sites][:, None], (len(sites), 2, sites.shape[1])) * 1.0
        states[np.broadcast_to(sites[:, None] == 1, states.shape)] = 0
        rows = np.tile(np.append(x, 0), (len(sites), 2, 1))
        np.put_along_axis(rows, np.broadcast_to(sites[:, None], states.shape), states, axis=2)
        weights = rng.uniform(0.5, 1, (len(sites), 2))
        routes = model.definition.routes(None, sites.shape[1], may_derive=True)
        assert GIVEN_SITES in [route.name for route in routes]

        def all_changes(theta, traced_sites, sites=sites, states=states, rows=rows, routes=routes):
            energy = Energy.at(model, theta)
            plain = jax.vmap(jax.vmap(energy))(rows[..., :-1]) - energy(jnp.asarray(x))
            cases = itertools.product(routes, (sites, traced_sites))
            return [
                plain,
                *(energy.changes(route, jnp.asarray(x), where, jnp.asarray(states)) for route, where in cases),
            ]

        def with_slopes(theta, sites, weights=weights, all_changes=all_changes):
            changes, pull_back = jax.vjp(lambda theta: all_changes(theta, sites), theta)
            # Each route's weights differ by a factor, so that one gradient shows a fault in any of them.
            factors = np.arange(len(changes), dtype=float)
            factors[0] = -factors.sum()
            return changes, pull_back([factor * weights for factor in factors])[0]

        (plain, *others), slope_differences = jax.jit(with_slopes)(theta, sites)
        np.testing.assert_allclose(others, np.broadcast_to(plain, np.shape(others)), rtol=1e-9, atol=1e-9)
        np.testing.assert_allclose(slope_differences, 0, atol=1e-8)


@pytest.mark.slow_except("0")
@pytest.mark.parametrize("number", range(4))
def test_chosen_components_equal_those_of_listed_members(number, x64):
    parts = ebm.neighborhoods
    neighborhood = [
        parts.flips() + parts.blocks([[0, 1], [5, 3, 4]]) + parts.transpositions(),
        parts.sites(),
        parts.pairs(),
        parts.transpositions(adjacent=True),
    ][number]
    model = ebm.Potts([3] * 12)
    rng = np.random.default_rng(0)
    x = rng.integers(0, 3, 12) * 1.0
    count = neighborhood.count(model.sizes)
    chosen = np.array([count - 1, 0, 25 % count, 7])

    @jax.jit
    def both(theta, x, chosen):
        energy = Energy.at(model, theta)
        ratios = neighborhood.ratio(energy, x, chosen), Neighborhood.ratio(neighborhood, energy, x)
        return [jnp.where(ratio.active, ratio.log_r, 0) for ratio in ratios]

    ours, listed = both(rng.normal(size=model.size), x, chosen)
    np.testing.assert_allclose(ours, listed[chosen], atol=1e-12)


def test_given_sites_of_a_row_with_missing_cells(x64):
    model = ebm.RBM(8, 3)
    sites = np.array([[0], [2], [7]])
    x = np.array([1.0, 0, 0, 1, 1, 0, 1, 0])

    @jax.jit
    def by_each_route(params, x):
        energy = Marginal(model, params, absent=jnp.array([2, 5, -1]))
        routes = model.definition.routes(None, 1, may_derive=False)
        return [energy.changes(route, x, sites, 1 - x[sites][:, None])[:, 0] for route in routes]

    def marginal(x):
        rows = np.tile(x, (4, 1))
        rows[:, [2, 5]] = list(itertools.product([0, 1], repeat=2))
        return -np.log(np.prod(1 + np.exp(rows @ model.params.weights), axis=1).sum())

    expected = [marginal(abs(x - np.eye(8)[site])) - marginal(x) for site in sites[:, 0]]
    np.testing.assert_allclose(by_each_route(model.params, x), [expected] * 3, atol=1e-12)


def loss_time(model, estimator, components):
    def loss(theta, x):
        return ebm.loss(model, estimator, theta, x, key=KEY, components=components).sum()

    rows = jax.ShapeDtypeStruct((256, len(model.sizes)), int)
    return running_time(jax.make_jaxpr(loss)(np.zeros(model.size, np.float32), rows).jaxpr)


@pytest.mark.parametrize(
    ("model", "estimator"),
    [
        (ebm.RBM(400, 100), "pl"),
        (ebm.Ising(2000, graph=[(i, i + 1) for i in range(1999)]), "rm"),
        (ebm.Ising(100), ebm.contrastive(ebm.neighborhoods.sites() + ebm.neighborhoods.pairs())),
    ],
    ids=["RBM", "a chain", "sites and pairs"],
)
def test_a_few_components_take_a_small_part_of_the_operations(model, estimator):
    assert loss_time(model, estimator, 4) < loss_time(model, estimator, None) / 10


def filters(p, x):
    return jnp.tanh(jax.vmap(lambda kernel: jnp.convolve(x, kernel))(p)).sum()


def test_the_route_follows_the_work_and_only_one_that_is_taken_is_compared(monkeypatch):
    comparisons = []
    for method in ("near_start", "on_table"):
        monkeypatch.setattr(comparison.Comparison, method, lambda *_: comparisons.append(1) or comparison.Agreement(1))
    model = ebm.Model(filters, np.ones((4, 9)), [2] * 200)
    ebm.loss(model, "pl", model.params, np.zeros((4, 200), int), key=KEY, components=2)
    assert not comparisons

    energy = Energy(frozen_model(model, None), jnp.ones((4, 9)), batch=Batch(64, has_own_sites=True))
    for sites, expected in [(jnp.zeros((2, 1), int), WHOLE_ENERGIES), (np.arange(200)[:, None], ALL_SITES)]:
        assert energy.route(jnp.zeros(200), sites, jnp.ones((len(sites), 1, 1))).name == expected
    assert comparisons


def test_a_shortcut_that_saves_little_is_neither_used_nor_compared(monkeypatch):
    monkeypatch.setattr(comparison, "_plain_changes", None)

    def deep(p, x):
        return jnp.tanh(jnp.tanh(jnp.tanh(x @ p[0]) @ p[1]) @ p[1]).sum()

    model = ebm.Model(deep, (np.zeros((24, 128)), np.zeros((128, 128))), [2] * 24)
    assert model.structure.startswith("No shortcut is used, since whole energies are about as fast")
    assert "functions of 128 sums over the sites. A row costs 25 whole energies." in model.structure


def test_the_structure_says_what_a_row_costs():
    def cost(model):
        return int(re.search(r"A row costs (?:about )?([\d,]+)", model.structure)[1].replace(",", ""))

    assert cost(ebm.Model(lambda t, x: t * jnp.sort(x)[7], 0.0, [3] * 1000)) == 2001
    assert cost(ebm.Ising(300)) <= 3
    assert 20 < cost(ebm.RBM(784, 500)) < 400


def test_a_sampler_leaves_a_forbidden_state_by_any_route(set_limits):
    set_limits(shortcut_gain=0)

    def energy(t, x):
        return jnp.where(x.sum() > 3, jnp.inf, 0) + t * x.sum()

    model = frozen_model(ebm.Model(energy, 1.0, [2] * 24), None)
    x = jnp.asarray(np.arange(24) < 4, float)
    for gain in (1e-6, 1e6):
        set_limits(shortcut_gain=gain)
        off, on = jax.jit(Energy(model, jnp.ones(())).one_site_energies())(x, 0)
        assert np.isfinite(off)
        assert np.isposinf(on)


@pytest.mark.parametrize(("count", "size"), [(6, 1), (6, 3), (6, 5), (19, 18)])
def test_all_subsets_of_components_are_equally_likely(count, size):
    keys = jax.random.split(KEY, 4000)
    drawn = np.sort(jax.jit(jax.vmap(lambda key: random_subset(key, count, size)))(keys), axis=1)
    subsets, frequencies = np.unique(drawn, axis=0, return_counts=True)
    assert subsets.tolist() == [list(subset) for subset in itertools.combinations(range(count), size)]
    assert stats.chisquare(frequencies).pvalue > 0.001


def test_a_site_whose_other_states_are_all_forbidden_has_a_finite_gradient(set_limits):
    set_limits(shortcut_gain=0)
    model = ebm.Model(lambda t, x: t * x.sum() + jnp.where(x[0] > 0, jnp.inf, 0), 0.0, [3] * 12)
    slope = jax.jit(jax.grad(lambda t: ebm.loss(model, "pl", t, np.zeros(12, int))))(0.0)
    assert slope == pytest.approx(-11 / 12)  # Each of the other sites has the mean state 1.
