"""Which leaves are fitted, and that the others come back as they went in."""

import pickle
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from flax import linen, nnx
from scipy.special import logsumexp

import ebmjax as ebm
from tests import oracle

KEY = jax.random.key(0)
X = oracle.draw_ising(3, 400, spread=1)
STATES = oracle.states([2] * 3).astype(np.float32)
EDGES = np.eye(3, k=1, dtype=bool)


def call(module, x):
    return module(x).sum()


def path_energy(params, x):
    return -params["field"] @ x - params["coupling"] * (x @ params["edges"] @ x)


PATH = {"field": np.zeros(3), "coupling": 1.0, "edges": EDGES}


@pytest.fixture(scope="module")
def path_fit():
    return ebm.fit(ebm.Model(path_energy, PATH, [2] * 3), X)


def test_a_mask_is_held_and_the_fit_is_the_stacked_logistic_regression(path_fit):
    design = np.dstack([np.broadcast_to(np.eye(3), (400, 3, 3)), X @ (EDGES + EDGES.T)]).reshape(-1, 4)
    peer = sm.Logit(X.ravel(), design).fit(disp=False).params
    assert path_fit.names == ("coupling", "field[0]", "field[1]", "field[2]")
    np.testing.assert_allclose(path_fit.theta, np.roll(peer, 1), atol=1e-7)
    assert any(note.startswith("1 leaf of params is held constant: edges.") for note in path_fit.notes)


@pytest.mark.slow
def test_a_constant_comes_back_from_every_result(path_fit, tmp_path):
    model = path_fit.model
    path_fit.save(tmp_path / "path.ebm")
    loaded = ebm.load(tmp_path / "path.ebm", ebm.Model(path_energy, PATH, [2] * 3))
    solutions = jax.jit(jax.vmap(lambda x: ebm.solve(model, "pl", PATH, x)))(jnp.stack([X, X]))
    for params in (model.params, path_fit.params, loaded.params, pickle.loads(pickle.dumps(path_fit)).params):
        np.testing.assert_array_equal(params["edges"], EDGES, strict=True)
    np.testing.assert_array_equal(solutions.params["edges"], EDGES, strict=True)
    np.testing.assert_allclose(solutions.theta[1], path_fit.theta, atol=1e-4)
    with pytest.raises(ebm.InputError, match="energy differs"):
        ebm.load(tmp_path / "path.ebm", ebm.Model(path_energy, PATH | {"edges": ~EDGES}, [2] * 3))


@pytest.mark.slow
def test_a_file_in_which_a_constant_was_fitted_opens_whole(tmp_path):
    fit = ebm.fit(ebm.Model(path_energy, PATH, [2] * 3, trainable=True), X, l2=0.1)
    fit.save(tmp_path / "all.ebm")
    loaded = ebm.load(tmp_path / "all.ebm", ebm.Model(path_energy, PATH, [2] * 3))
    assert len(loaded.names) == 13
    np.testing.assert_array_equal(loaded.params["edges"], fit.params["edges"])
    np.testing.assert_allclose(loaded.score(X), fit.score(X))


def test_another_value_of_a_constant_is_never_ignored(path_fit):
    model = path_fit.model
    other = PATH | {"edges": ~EDGES}
    for use in (
        lambda: ebm.sample(model, other, 5),
        lambda: ebm.criterion(model, "pl", other, X),
        lambda: ebm.fit(model, X, init=other),
        lambda: ebm.fit(model, X, fixed={"edges": np.ones((3, 3))}),
    ):
        with pytest.raises(ebm.InputError, match="'edges' is a constant"):
            use()
    criterion = jax.jit(lambda params: ebm.criterion(model, "pl", params, X))
    assert np.isnan(criterion(other))
    assert criterion(PATH) == pytest.approx(ebm.criterion(model, "pl", PATH, X))


def test_a_sweep_takes_stacked_pytrees_only_with_the_models_constants(path_fit):
    stacked = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), PATH)
    assert ebm.sweep(path_fit.model, "ml", stacked).theta.tolist() == [[1, 0, 0, 0]] * 2
    with pytest.raises(ebm.InputError, match="'edges' is a constant"):
        ebm.sweep(path_fit.model, "ml", stacked | {"edges": np.stack([EDGES, ~EDGES])})


def test_settings_may_name_a_constant(path_fit):
    fit = ebm.fit(path_fit.model, X, init=path_fit.params, fixed=["edges"], l2=dict.fromkeys(PATH, 0))
    np.testing.assert_allclose(fit.theta, path_fit.theta, atol=1e-7)


def test_changing_the_array_afterwards_changes_no_model():
    edges = EDGES.copy()
    model = ebm.Model(path_energy, PATH | {"edges": edges}, [2] * 3)
    edges[:] = False
    np.testing.assert_array_equal(model.params["edges"], EDGES)


def test_an_integer_start_is_told_and_the_advice_works():
    start = {"a": np.zeros(3, int), "b": 0}

    def energy(params, x):
        return -params["a"] @ x - params["b"] * x.prod()

    with pytest.warns(ebm.FitWarning, match="'a' holds integers"):
        assert ebm.Model(energy, start, [2] * 3).names == ("b",)
    assert ebm.Model(energy, start, [2] * 3, {"a": True, "b": None}).size == 4
    assert ebm.Model(energy, start, [2] * 3, {"a": False, "b": None}).size == 1
    with pytest.raises(ebm.InputError, match=r"nothing to fit.*as floats"):
        ebm.Model(lambda theta, x: -theta @ x, np.zeros(3, int), [2] * 3)


def test_python_numbers_in_the_users_own_class_are_parameters():
    @jax.tree_util.register_dataclass
    @dataclass
    class Params:
        slope: float
        is_negated: bool

    model = ebm.Model(lambda p, x: (-1 if p.is_negated else 1) * p.slope * x.sum(), Params(0.0, True), [2] * 3)
    assert model.names == ("slope",)


@pytest.mark.parametrize(
    ("trainable", "message"),
    [({"field": True}, "structure of params"), (dict.fromkeys(PATH, np.ones(3, bool)), "fixed="), (False, "nothing")],
)
def test_a_faulty_trainable_is_named(trainable, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.Model(path_energy, PATH, [2] * 3, trainable)


def test_a_complex_parameter_is_refused_and_a_complex_constant_is_kept():
    def born(params, x):
        return -params["power"] * jnp.log(abs(1 + params["z"] @ x))

    params = {"power": 2.0, "z": np.array([0.5j, 0.2 + 1j, 1j])}
    with pytest.raises(ebm.InputError, match="'z' is complex"):
        ebm.Model(born, params, [2] * 3)
    model = ebm.Model(born, params, [2] * 3, {"power": True, "z": False})
    assert ebm.log_partition(model, params).value == pytest.approx(np.log(np.sum(abs(1 + STATES @ params["z"]) ** 2)))


def test_constants_index_and_are_indexed_in_a_derived_shortcut():
    def energy(params, x):
        first, second = params["pairs"]
        scores = params["scores"][x.astype(int)]
        return -params["coupling"] @ (scores[first] * scores[second]) - params["field"] * x[params["is_even"]].sum()

    sites = np.arange(24)
    constants = {"pairs": np.stack([sites, np.roll(sites, 1)]), "scores": np.array([-1, 2]), "is_even": sites % 2 == 0}
    params = {"coupling": np.linspace(-0.3, 0.3, 24), "field": 0.4, **constants}
    model = ebm.Model(energy, params, [2] * 24)
    x = np.random.default_rng(0).integers(0, 2, (4, 24))
    expected = [[energy(params, row ^ (sites == i)) - energy(params, row) for i in sites] for row in x]
    assert model.structure.startswith("Derived")
    np.testing.assert_allclose(ebm.log_odds(model, "pl", params, x), expected, atol=1e-5)


def equinox_dropout():
    layers = [eqx.nn.Dropout(0.1, inference=True), eqx.nn.Linear(3, 1, key=KEY)]
    return call, eqx.nn.Sequential(layers), 4


def equinox_attention():
    def energy(attention, x):
        return attention(x[:, None], x[:, None], x[:, None]).sum()

    return energy, eqx.nn.MultiheadAttention(1, 1, key=KEY), 4


def equinox_batch_norm():
    def energy(params, x):
        norm, state = params
        return jnp.tanh(norm(x, state)[0]).sum()

    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "rows", mode="batch")
    _, state = jax.vmap(norm, (0, None), (0, None), "rows")(jnp.asarray(X, float), state)
    return energy, (eqx.nn.inference_mode(norm), state), 6


def linen_layers():
    class Network(linen.Module):
        @linen.compact
        def __call__(self, x):
            hidden = linen.BatchNorm(use_running_average=True)(x[:, None])
            hidden = linen.MultiHeadDotProductAttention(1, dropout_rate=0.1, deterministic=True, use_bias=False)(hidden)
            return linen.Dropout(0.1, deterministic=True)(hidden).sum()

    variables = Network().init(KEY, jnp.zeros(3))
    variables["batch_stats"] = jax.tree.map(lambda statistic: statistic + 0.5, variables["batch_stats"])
    return Network().apply, variables, 6


class NnxNetwork(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(1, use_running_average=True, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            1, 1, dropout_rate=0.1, deterministic=True, use_bias=False, decode=False, rngs=rngs
        )
        self.dropout = nnx.Dropout(0.1, deterministic=True, rngs=rngs)
        self.scale = nnx.Param(0.5)

    def __call__(self, x):
        return self.scale.get_value() * self.dropout(self.attention(self.norm(x[:, None])))


def nnx_layers():
    return call, NnxNetwork(nnx.Rngs(0)), 7


def nnx_split():
    graph, state = nnx.split(NnxNetwork(nnx.Rngs(0)))
    return lambda state, x: nnx.merge(graph, state)(x).sum(), state, 7


NETWORKS = [equinox_dropout, equinox_attention, equinox_batch_norm, linen_layers, nnx_layers, nnx_split]


@pytest.mark.parametrize("network", NETWORKS)
def test_stock_layers_have_their_weights_alone_as_parameters(network):
    energy, params, size = network()
    model = ebm.Model(energy, params, [2] * 3)
    expected = logsumexp([-energy(params, jnp.asarray(x)) for x in STATES])
    assert model.size == size
    assert ebm.Model(energy, params, [2] * 3, trainable=True).size == size
    assert ebm.log_partition(model, params).value == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow_except("*equinox_dropout*")
@pytest.mark.parametrize("network", NETWORKS)
def test_a_fitted_network_is_the_distribution_that_was_fitted(network):
    energy, params, size = network()
    model = ebm.Model(energy, params, [2] * 3)
    fit = ebm.fit(model, X, "ml", l2=1.0, init=params)
    logits = np.array([-energy(fit.params, jnp.asarray(x)) for x in STATES])
    np.testing.assert_allclose(fit.score(STATES, kind="likelihood"), logits - logsumexp(logits), atol=1e-5)
    leaves = zip(jax.tree.leaves(params), jax.tree.leaves(fit.params), strict=True)
    moved = [before for before, after in leaves if before is not after and after.dtype == np.float64]
    assert sum(map(np.size, moved)) == size
    np.testing.assert_array_equal(model.flatten(fit.params), fit.theta)  # which refuses a constant that has changed


@pytest.mark.slow
def test_a_whole_layer_can_be_held_under_an_optax_optimiser():
    params = {"body": eqx.nn.Linear(3, 3, key=KEY), "dropout": eqx.nn.Dropout(inference=True), "head": np.zeros(3)}

    def energy(params, x):
        return params["head"] @ params["dropout"](params["body"](x))

    model = ebm.Model(energy, params, [2] * 3, {"body": False, "dropout": True, "head": True})
    fit = ebm.fit(model, X, optimizer=optax.adam(0.05))
    np.testing.assert_array_equal(fit.params["body"].weight, np.asarray(params["body"].weight), strict=True)
    np.testing.assert_allclose(fit.marginals()[:, 1], X.mean(axis=0), atol=0.02)
