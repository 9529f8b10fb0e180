"""Shortcuts that are derived from an energy give the numbers of the energy itself."""

import copy
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.models.structure import derivation
from tests.models.grammar import PARAMETERS, SITES, Grammar

X = np.random.default_rng(0).integers(0, 2, (300, 24))


@pytest.fixture(autouse=True)
def _however_little_it_saves(set_limits):
    set_limits(shortcut_gain=1e-6)


@pytest.fixture
def at_any_size(set_limits):
    set_limits(shortcut_neighbors=0)


def derivatives(model, theta, states):
    """Of each state's pseudolikelihood."""
    weights = np.random.default_rng(0).uniform(0.5, 1, len(states))

    def gradient(theta):
        slope, ratios = jax.grad(criterion, has_aux=True)(theta)
        return slope, (slope, ratios)

    def criterion(theta):
        ratios = ebm.ratio(model, "pl", theta, states)
        return weights @ jnp.log(ratios).sum(axis=1) / len(states), ratios

    return jax.tree.leaves(jax.jit(jax.jacfwd(gradient, has_aux=True))(theta))


def compare_random_energies(seeds, set_limits):
    """How many of them got a shortcut."""
    shortened = 0
    for seed in seeds:
        set_limits(product_advantage=80 * (seed % 2))
        sizes = [2] * SITES if seed % 3 == 0 else [2, 3, 2, 2, 3, 2]
        energy, theta = Grammar(seed).energy(), np.random.default_rng(seed).normal(0, 0.5, PARAMETERS)
        derived, plain = (ebm.Model(energy, theta, sizes, derive=derive) for derive in (True, False))
        # The comparison that guards each use must never be what saves a shortcut here.
        assert derived.structure.startswith("Derived") or "mixes many sites" in derived.structure, seed
        shortened += derived.structure.startswith("Derived")
        states = np.array(list(itertools.product(*map(range, sizes))))
        for ours, theirs in zip(*(derivatives(model, theta, states) for model in (derived, plain)), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-10, err_msg=f"seed {seed}")
    return shortened


@pytest.mark.slow
def test_random_energies_agree_in_value_gradient_and_hessian(at_any_size, set_limits, x64):
    assert compare_random_energies(range(4), set_limits) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("first", [4, 9, 14, 19])
def test_more_random_energies_agree(first, at_any_size, set_limits, x64):
    assert compare_random_energies(range(first, first + 5), set_limits) >= 3


def network(p, x):
    return jnp.tanh(x @ p).sum()


@pytest.mark.parametrize(
    ("energy", "expected"),
    [
        (network, "functions of 2 sums"),
        (lambda p, x: p[0, 0] * (x[1:] * x[:-1]).sum() + p[1, 0] * x.prod(), "`reduce_prod` are evaluated"),
        (lambda p, x: p[:, 0] @ jnp.sort(x), "since `sort` mixes"),
        (lambda p, x: p[0, 0] * (x @ np.full(24, 0.1) > 0.3), "since `gt` mixes"),
        (lambda p, x: jnp.sqrt((1 - x) @ jnp.exp(p)).sum(), "since `sqrt` mixes"),
        (lambda p, x: jnp.log(2 * jnp.cosh(x @ p)).sum(), "functions of 2 sums"),
        (lambda p, x: jnp.append(x, p[0, 0])[-1] * (x @ p[:, 1]) ** 2, "functions of 2 sums"),
        (lambda p, x: jax.nn.elu(x @ p).sum(), "functions of 2 sums"),
    ],
    ids=[
        "sums",
        "one odd term",
        "sort",
        "threshold on fractions",
        "root of a sum",
        "log cosh",
        "a constant among the sites",
        "elu",
    ],
)
def test_the_structure_says_what_was_found_or_what_is_in_the_way(energy, expected):
    assert expected in ebm.Model(energy, np.zeros((24, 2)), [2] * 24).structure


def test_hints_win_and_small_models_take_the_plain_path():
    def pairs(w, x):
        return x @ jnp.triu(w, 1) @ x

    assert "own site_energies" in ebm.Model(pairs, np.zeros((24, 24)), [2] * 24, multilinear=True).structure
    assert "No shortcut was looked for" in ebm.Model(pairs, np.zeros((24, 24)), [2] * 24, derive=False).structure
    assert "not used" in ebm.Model(pairs, np.zeros((4, 4)), [2] * 4).structure


@pytest.mark.slow
def test_a_conditional_model_states_the_cost_of_its_own_site_energies_once_it_knows_y():
    model = ebm.Model(lambda w, x, y: y @ w @ x, np.zeros((2, 24)), [2] * 24, conditional=True, multilinear=True)
    assert "see fit.model.structure" in model.structure
    rng = np.random.default_rng(0)
    fit = ebm.fit(model, rng.integers(0, 2, (100, 24)), y=rng.normal(size=(100, 2)), covariance=False)
    assert "and 25 without it" in fit.model.structure


def test_a_wrong_derivation_is_caught_by_the_comparison(monkeypatch):
    monkeypatch.setattr(derivation.Derivation, "site_energies", lambda self, inputs, x: self.tables(inputs).fields)
    model = ebm.Model(lambda w, x: x @ w @ x, np.zeros((24, 24)), [2] * 24)
    assert "could not be confirmed" in model.structure
    assert model.definition.frozen(None).derived_shortcut(None) is None


def chain_features(x):
    return jnp.concatenate([x, x[1:] * x[:-1]])


CHAIN = ebm.Ising(24, graph=[(i, i + 1) for i in range(23)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"estimator": "rm", "dtype": "float32"}, {"missing": "marginalize"}],
    ids=["pl", "rm in float32", "missing cells"],
)
def test_a_log_linear_fit_equals_the_built_in_one(options):
    x = np.where(np.eye(300, 24) * ("missing" in options), np.nan, X)
    own, built_in = (ebm.fit(model, x, **options) for model in (ebm.LogLinear(chain_features, [2] * 24), CHAIN))
    assert own.model.structure.startswith("Derived")
    tolerance = 1e-3 if "dtype" in options else 1e-7
    np.testing.assert_allclose([own.theta, own.se], [built_in.theta, built_in.se], atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("penalty", "missing"), [(np.inf, "drop"), (1e30, "marginalize")])
def test_a_hard_constraint_is_fitted_as_without_a_shortcut(penalty, missing):
    def energy(t, x):
        crowded = jnp.where(x[2:] + x[1:-1] + x[:-2] == 3, penalty, 0)
        return crowded.sum() + t[0] * x.sum() + jnp.sum(t[1] * jnp.tanh(x[2:] + x[1:-1] - x[:-2]))

    x = X.astype(float)
    for site in range(2, 24):
        x[:, site] *= 1 - x[:, site - 1] * x[:, site - 2]
    x[:20, 5] = np.nan
    models = [ebm.Model(energy, np.zeros(2), [2] * 24, derive=derive) for derive in (True, False)]
    derived, plain = (ebm.fit(model, x, missing=missing) for model in models)
    assert "local terms" in derived.model.structure
    assert derived.converged
    np.testing.assert_allclose([derived.theta, derived.se], [plain.theta, plain.se], atol=1e-8)


def by_lookup(table, x):
    return table[x.astype(int), jnp.roll(x, 1).astype(int)].sum()


def by_indicators(table, x):
    z = jax.nn.one_hot(x.astype(int), len(table))
    return z.ravel() @ jnp.kron(np.eye(24, k=1), table) @ z.ravel()


def by_site(table, x):
    return table[0, x[::2].astype(int)].sum() + table[1, x[1::2].astype(int)].sum()


@pytest.mark.parametrize("states", [2, 3])
@pytest.mark.parametrize(
    ("energy", "penalty"), [(by_lookup, 1e9), (by_lookup, np.inf), (by_indicators, 1e9), (by_site, 1e30)]
)
def test_a_huge_entry_that_comes_later_costs_the_others_no_digits_in_float32(energy, penalty, states):
    table = np.random.default_rng(0).normal(size=(states, states)).astype(np.float32)
    table[0, 0] = penalty
    x = np.random.default_rng(0).integers(0, states, (20, 24))
    x[:, ::2] = x[:, ::2].clip(1)
    derived, plain = (ebm.Model(energy, np.zeros_like(table), [states] * 24, derive=derive) for derive in (True, False))
    assert derived.structure.startswith("Derived")
    np.testing.assert_allclose(*(ebm.ratio(model, "pl", table, x) for model in (derived, plain)), atol=1e-5)


def test_a_masked_infinity_stays_masked(x64):
    def energy(p, x, y):
        return p[0] * jnp.where(y > 0, x * jnp.log(y), 0).sum() + p[1] * jnp.triu(jnp.outer(x, x) / distance, 1).sum()

    distance, y = abs(np.arange(24.0) - np.arange(24)[:, None]), np.where(np.eye(300, 24, -1), 0, 0.5)
    derived, plain = (ebm.Model(energy, np.ones(2), [2] * 24, conditional=True, derive=own) for own in (True, False))
    ours, theirs = (ebm.scores(model, "pl", np.ones(2), X, y) for model in (derived, plain))
    assert derived.structure.startswith("Derived")
    np.testing.assert_allclose(ours, theirs, atol=1e-10, equal_nan=False)


def test_grey_levels_are_not_tabulated():
    model = ebm.Model(lambda p, x: p * abs(jnp.diff(x)).sum() / 256, 0.0, [256] * 48)
    assert "by 2 colours" in model.structure


def test_derived_gibbs_steps_reach_the_exact_marginals_of_a_chain(x64):
    model, theta = ebm.LogLinear(chain_features, [2] * 24), np.random.default_rng(0).normal(size=47)
    step = jax.vmap(lambda key, x: ebm.gibbs_step(model, theta, key, x))
    keys = jax.random.split(jax.random.key(0), (30, 4000))
    states, _ = jax.lax.scan(lambda x, keys: (step(keys, x), None), jnp.zeros((4000, 24)), keys)
    transfers = [np.diag([1, np.exp(theta[k])]) @ [[1, 1], [1, np.exp(theta[24 + k])]] for k in range(23)]
    before, after = [np.ones(2)], [np.array([1, np.exp(theta[23])])]
    for forward, backward in zip(transfers, transfers[::-1], strict=True):
        before, after = [*before, before[-1] @ forward], [backward @ after[0], *after]
    joint = np.array(before) * np.array(after)
    np.testing.assert_allclose(states.mean(axis=0), joint[:, 1] / joint.sum(axis=1), atol=0.03)


def test_copies_keep_their_structure():
    own = ebm.Model(network, np.ones((24, 2)), [2] * 24)
    assert own.structure == pickle.loads(pickle.dumps(own)).structure == copy.deepcopy(own).structure


@pytest.mark.slow
def test_a_conditional_network_is_derived_on_first_use(x64):
    import equinox

    def energy(layers, x, y):
        return layers[0](x)[0] + x @ layers[1](y)

    keys, y = jax.random.split(jax.random.key(0)), np.random.default_rng(0).normal(size=(300, 3))
    layers = equinox.nn.MLP(24, 1, 4, 2, key=keys[0]), equinox.nn.Linear(3, 24, key=keys[1])
    derived, plain = (ebm.Model(energy, layers, [2] * 24, conditional=True, derive=derive) for derive in (True, False))
    assert "once the model is used" in derived.structure
    np.testing.assert_allclose(*(ebm.scores(model, "pl", layers, X, y) for model in (derived, plain)), atol=1e-10)
    assert "functions of 4 sums" in derived.structure


@pytest.mark.slow
def test_a_convolution_gives_local_terms(x64):
    from flax import linen

    layer = linen.Conv(3, (3, 3), param_dtype=float)
    start = layer.init(jax.random.key(0), np.zeros((6, 6, 1)))

    def energy(params, x):
        return linen.relu(layer.apply(params, x.reshape(6, 6, 1)) + 0.1).sum()

    derived, plain = (ebm.Model(energy, start, [2] * 36, derive=derive) for derive in (True, False))
    assert "local terms of up to 9 sites, by 9 colours" in derived.structure
    x = X.reshape(-1, 36)[:20]
    np.testing.assert_allclose(*(ebm.scores(model, "pl", start, x) for model in (derived, plain)), atol=1e-10)


def test_a_changed_constant_is_derived_again(x64):
    coupling = np.ones(23)
    model = ebm.Model(lambda t, x: t * coupling @ (x[1:] * x[:-1]), 1.0, [2] * 24)
    before = ebm.criterion(model, "pl", 2.0, X)
    coupling *= 2
    assert ebm.criterion(model, "pl", 1.0, X) == pytest.approx(before)


@pytest.mark.slow
def test_a_slow_fit_points_to_the_structure_and_its_advice_works(set_limits):
    set_limits(tabulation_saving=np.inf)
    x = X.reshape(-1, 100)
    slow = ebm.fit(ebm.Model(lambda t, x: t * jnp.sort(x).sum(), 0.0, [2] * 100), x)
    assert any("model.structure" in note for note in slow.notes)
    fast = ebm.fit(ebm.Model(lambda t, x: t * x.sum(), 0.0, [2] * 100), x)
    assert not any("model.structure" in note for note in fast.notes)
    assert fast.theta == pytest.approx(slow.theta)


@pytest.mark.slow
def test_a_large_pairwise_energy_is_preconditioned_by_its_tables():
    def spins(p, x):
        s = 2 * x - 1
        return -s @ p["h"] - s @ jnp.triu(p["w"]) @ s  # the diagonal and the lower triangle have no effect

    x = np.random.default_rng(0).random((2000, 24)) < np.linspace(0.1, 0.5, 24)
    model = ebm.Model(spins, {"h": np.zeros(24), "w": np.zeros((24, 24))}, [2] * 24)
    own, built_in = ebm.fit(model, x, optimizer="lbfgs", covariance=False), ebm.fit("ising", x).to_spins()
    assert own.converged
    assert own.evaluations < 30
    found = np.append(own.params["h"], own.params["w"][np.triu_indices(24, 1)])
    assert np.max(abs(found - built_in.theta) / built_in.se) < 0.02
    assert abs(np.tril(own.params["w"])).max() < 1e-8
