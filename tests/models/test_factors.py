"""A model's factor graph gives its energy at every state, however the energy is written."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.special import logit, logsumexp

import ebmjax as ebm
from ebmjax.models.structure.factorisation import Factorisation

pytestmark = pytest.mark.usefixtures("x64")

LENGTH, TAGS, WORDS = 5, 3, 4
START = {"emit": np.zeros((WORDS, TAGS)), "trans": np.zeros((TAGS, TAGS))}
SENTENCE = np.array([2, 0, 3, 1, -1])  # −1 is padding
CHAIN = [[t, t + 1] for t in range(LENGTH - 1)]


def all_states(sizes):
    return np.array(list(product(*map(range, sizes))), float)


def assert_gives_the_energy(model, y=None):
    """The tables sum to the energy at every state, and so give the gradient of log Z. Returns the graph."""
    definition = model.definition.frozen(y)
    graph = definition.factor_graph(y)
    assert graph is not None
    theta = np.random.default_rng(1).normal(size=model.size)
    states = all_states(model.sizes)

    def energies_and_gradient(energy):
        energies, pull_back = jax.vjp(lambda t: jax.vmap(lambda x: energy(model.unflatten(t), x, y))(states), theta)
        return energies, pull_back(jax.nn.softmax(-energies))[0]

    got, expected = jax.jit(lambda: (energies_and_gradient(graph.energy), energies_and_gradient(definition.energy)))()
    np.testing.assert_allclose(got[0], expected[0], rtol=1e-13, atol=1e-12)
    np.testing.assert_allclose(got[1], expected[1], atol=1e-12, equal_nan=False)
    return graph


def masked(p, x, y):
    return -(p["emit"][y, x] * (y >= 0)).sum() - (p["trans"][x[:-1], x[1:]] * (y[1:] >= 0)).sum()


def selected(p, x, y):
    steps = p["emit"][y[1:], x[1:]] + p["trans"][x[:-1], x[1:]]
    return -p["emit"][y[0], x[0]] - jnp.where(y[1:] >= 0, steps, 0).sum()


def forbidden_unless_padded(p, x, y):
    steps = (p["trans"] + np.triu(np.full((TAGS, TAGS), -np.inf), 2))[x[:-1], x[1:]]
    return -jnp.where(y[1:] >= 0, steps, 0).sum()


def forbidden_as_a_whole(p, x, y):
    is_forbidden = ((x[:-1] == 0) & (x[1:] == 2) & (y[1:] >= 0)).any() | (x[0] == 2)
    score = jnp.where(is_forbidden, -jnp.inf, -masked(p, x, y))
    return jnp.where(jnp.all(x[:-1] + x[1:] < 4) & ~jnp.any(x[1:] - x[:-1] == -2), -score, jnp.inf)


def one_hot(p, x, y):
    tags = jax.nn.one_hot(x, TAGS) * (y >= 0)[:, None]
    return -jnp.vdot(p["emit"][y], tags) - jnp.einsum("ta,ab,tb->", tags[:-1], p["trans"], tags[1:])


def one_hot_counts(p, x, y):
    tags = jax.nn.one_hot(x, TAGS)
    return -jnp.sum(jax.nn.one_hot(y, WORDS).T @ tags * p["emit"]) - jnp.sum(tags[:-1].T @ tags[1:] * p["trans"])


def looped(p, x, y):
    energy = -p["emit"][y[0], x[0]]
    for t in range(1, LENGTH):
        energy -= (y[t] >= 0) * p["emit"][y[t], x[t]]
        energy -= lax.cond(y[t] >= 0, lambda t=t: p["trans"][x[t - 1], x[t]], lambda: 0.0)
    return energy


def mapped(p, x, y):
    def step(before, tag, word):
        return lax.cond(word >= 0, lambda: p["emit"][word][tag] + p["trans"][before, tag], lambda: 0.0)

    return -p["emit"][y[0], x[0]] - jax.vmap(step)(x[:-1], x[1:], y[1:]).sum()


def scanned(p, x, y):
    def step(carry, token):
        before, score = carry
        tag, word = token
        return (tag, jnp.where(word >= 0, score + p["trans"][before, tag] + p["emit"][word, tag], score)), score

    return -lax.scan(step, (x[0], p["emit"][y[0], x[0]]), (x[1:], y[1:]))[0][1]


def counted_loop(p, x, y):
    def step(t, energy):
        return energy - (y[t] >= 0) * (p["emit"][y[t], x[t]] + p["trans"][x[t - 1], x[t]])

    return lax.fori_loop(1, LENGTH, step, -p["emit"][y[0], x[0]])


def recurrent_emissions(p, x, y):
    """One backward loop runs a recurrent network over the words, and scores the tags."""

    def step(carry, token):
        hidden, after = carry
        tag, word = token
        hidden = jnp.tanh(p["trans"] @ hidden + p["emit"][word])
        return (hidden, tag), hidden[tag] + p["trans"][tag, after]

    return -lax.scan(step, (jnp.ones(TAGS), 0), (x, y), reverse=True)[1] @ (y >= 0)


def counts(p, x, y):
    emitted = jnp.zeros((WORDS, TAGS)).at[y, x].add(y >= 0)
    pairs = jnp.bincount(TAGS * x[:-1] + x[1:], length=TAGS**2).at[x[0]].add(2)
    return -jnp.concatenate([emitted.ravel(), pairs]) @ jnp.concatenate([p["emit"].ravel(), p["trans"].ravel()])


def with_last_tag(p, x, y):
    last = jnp.sum(y >= 0) - 1
    ends = p["emit"][0, x[last]] + p["emit"][1, jnp.take(x, last - 1)] + jnp.sin(p["emit"][2, x[last + 9]])
    return masked(p, x, y) - ends


SPELLINGS = [masked, selected, forbidden_unless_padded, one_hot, one_hot_counts, looped, mapped, scanned]
SPELLINGS += [counted_loop, recurrent_emissions, counts, with_last_tag, forbidden_as_a_whole]


def tagger(spelling, **options):
    def energy(p, x, y):
        return spelling(p, x.astype(int), y.astype(int))

    return ebm.Model(energy, START, [TAGS] * LENGTH, conditional=True, **options)


@pytest.mark.slow_except("masked", "scanned")
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_of_a_tagger_gives_a_chain(spelling):
    graph = assert_gives_the_energy(tagger(spelling), SENTENCE)
    assert graph.scopes[-1].tolist() == CHAIN


def ring(p, x):
    s = 2 * x - 1
    return -(p[:5] * s * jnp.roll(s, 1)).sum() - p[5] * s.sum() + jnp.sin(p[6])


def triples(p, x):
    padded = jnp.pad(x, 1)
    return jnp.tanh(p[0] * padded[:-2] + p[1] * padded[1:-1] - p[2] * padded[2:] + p[3]).sum() + p[4] * x[0] * x[4]


def repeated_and_reversed_edges(p, x):
    first, second = np.array([[0, 1, 3, 2, 4, 2], [1, 0, 1, 2, 0, 0]])
    return p[:9].reshape(3, 3)[x[first].astype(int), x[second].astype(int)].sum()


def forbidden_rises(p, x):
    return jnp.where(x[1:] > x[:-1] + 1, jnp.inf, p[:4] * x[1:] * x[:-1]).sum()


def huge_penalty(p, x):
    return 1e15 * (1 - (x[1:] >= x[:-1])).sum() + p[:5] @ x


def embeddings_on_a_ring(p, x):
    vectors = p.reshape(3, 3)[x.astype(int)]
    return jnp.sum(vectors * jnp.tanh(jnp.roll(vectors, 2, axis=0)) * p[:3])


def nested_loops(p, x):
    grid = x[:4].reshape(2, 2)

    def add_row(i, energy):
        return lax.fori_loop(0, 2, lambda j, energy: energy + p[2 * i + j] * grid[i, j] * x[4], energy)

    return lax.fori_loop(0, 2, add_row, p[5] ** 2)


@pytest.mark.slow_except("ring", "triples")
@pytest.mark.parametrize(
    "energy",
    [ring, triples, repeated_and_reversed_edges, forbidden_rises, huge_penalty, embeddings_on_a_ring, nested_loops],
)
def test_tables_sum_to_the_energy_on_sites_of_unequal_sizes(energy):
    assert_gives_the_energy(ebm.Model(energy, np.zeros(9), [2, 3, 3, 2, 3]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "scaled",
    [
        lambda p, cost, is_allowed: jnp.exp(p) * jnp.where(is_allowed, cost, jnp.inf),
        lambda p, cost, is_allowed: -jnp.log(jnp.exp(-jnp.exp(p) * cost) * is_allowed),
    ],
    ids=["a weight on an infinite term", "the logarithm of zero"],
)
def test_forbidden_states_leave_the_gradient_finite(scaled):
    """No made-up row of this long chain is possible, since no state may repeat."""
    model = ebm.Model(lambda p, x: scaled(p, x[1:], x[1:] != x[:-1]).sum(), 0.0, [3] * 60)

    def by_transfer_matrix(p):
        step = (1 - np.eye(3)) * jnp.exp(-jnp.exp(p) * np.arange(3))
        return jnp.log(jnp.linalg.matrix_power(step, 59).sum())

    exact = model.definition.frozen(None).elimination(None)
    got, expected = (jax.jit(jax.value_and_grad(log_z))(0.3) for log_z in (exact.log_sum, by_transfer_matrix))
    np.testing.assert_allclose(got, expected, rtol=1e-12)


EDGES = [(0, 1), (1, 2), (0, 3)]
BUILT_IN = {
    "ising": lambda: ebm.Ising(4, graph=EDGES, tied=True),
    "dense": lambda: ebm.Ising(4),
    "no edges": lambda: ebm.Ising(3, graph=[]),
    "crf": lambda: ebm.CRF(4, 2, graph=EDGES),
    "potts": lambda: ebm.Potts([2, 4, 3, 3], graph=EDGES, features=2),
    "full gauge": lambda: ebm.Potts([3] * 4, graph=EDGES, gauge="full", tied="couplings"),
    "ordinal": lambda: ebm.Ordinal([2, 4, 3, 3], graph=EDGES, features=2),
}


@pytest.mark.slow_except("potts", "ordinal")
@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_models_give_their_tables(name):
    model = BUILT_IN[name]()
    assert_gives_the_energy(model, np.array([0.5, -2.0]) if model.conditional else None)


def test_models_without_a_narrow_graph_have_no_elimination():
    assert ebm.Ising(3000).definition.factor_graph(None) is None
    dense = ebm.Model(lambda p, x: p * (x[:, None] == x).sum(), 0.0, [2] * 100)
    assert dense.definition.frozen(None).factor_graph(None) is None
    assert ebm.KPairwise(4).definition.factor_graph(None) is None
    assert tagger(masked, derive=False).definition.frozen(SENTENCE).factor_graph(SENTENCE) is None
    for energy in (lambda p, x: jnp.tanh(p * x.sum()), lambda p, x: p * (x[:, None] == x).sum()):
        assert ebm.Model(energy, 0.0, [2] * 40).definition.frozen(None).elimination(None) is None


def test_one_table_of_all_the_sites_is_not_narrow():
    model = ebm.Model(lambda p, x: p * (x[1:] == x[:-1]).sum() - jnp.all(x == 2), 0.0, [3] * 11)
    assert "variable elimination" not in model.structure.lower()


def test_elimination_gives_log_z():
    model = tagger(masked)
    params = model.unflatten(np.random.default_rng(0).normal(size=model.size))
    energies = [masked(params, x.astype(int), SENTENCE) for x in all_states(model.sizes)]
    definition = model.definition.frozen(SENTENCE)
    log_z = jax.jit(lambda params, y: definition.elimination(y).log_sum(params, y))(params, SENTENCE)
    assert log_z == pytest.approx(logsumexp(-np.array(energies)), abs=1e-12)
    assert "Sums over all states are exact" in model.structure


@pytest.fixture
def spoil(monkeypatch):
    """Make every derived graph give `fault(constant, θ)` for its constant, which no change of a site would show."""
    sound = Factorisation.tables

    def install(fault):
        def tables(self, inputs):
            constant, *others = sound(self, inputs)
            return fault(constant, inputs[0]), *others

        monkeypatch.setattr(Factorisation, "tables", tables)

    return install


def independent_sites():
    return ebm.Model(lambda t, x: -t * x.sum(), 0.0, [2] * 10)


@pytest.mark.slow_except("value")
@pytest.mark.parametrize(
    "fault",
    [lambda constant, t: constant + 1e-5, lambda constant, t: constant + t - lax.stop_gradient(t)],
    ids=["value", "gradient"],
)
def test_a_wrong_graph_is_not_used(spoil, fault):
    spoil(fault)
    model = independent_sites()
    assert model.definition.frozen(None).elimination(None) is None
    assert "disagreed with the energy" in model.structure


@pytest.mark.slow
def test_a_graph_that_is_wrong_in_float32_is_used_only_in_float64(spoil):
    spoil(lambda constant, t: constant + (constant.dtype == np.float32))
    definition = independent_sites().definition.frozen(None)
    assert definition.elimination(None) is not None
    with jax.enable_x64(False):
        assert definition.elimination(None) is None


@pytest.mark.slow
def test_a_graph_that_is_wrong_at_the_estimate_gives_way_to_enumeration(spoil, set_limits):
    set_limits(enumerated_states=0)
    spoil(lambda constant, t: constant + 0.1 * jnp.maximum(t - 2, 0))
    x = (np.random.default_rng(0).random((200, 10)) < 0.97).astype(int)
    fit = ebm.fit(independent_sites(), x, "ml")
    assert fit.theta == pytest.approx([logit(x.mean())])
    assert "Variable elimination is not used" in fit.model.structure


@pytest.mark.slow
def test_a_device_without_float64_sums_a_chain_exactly(monkeypatch):
    model = ebm.Model(lambda p, x: p * (x[1:] == x[:-1]).sum(), 0.0, [3] * 200)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with jax.enable_x64(False):
        log_z = ebm.log_partition(model, 0.3, method="exact").value
    assert log_z == pytest.approx(np.log(3) + 199 * np.log(2 + np.exp(-0.3)), rel=1e-6)
