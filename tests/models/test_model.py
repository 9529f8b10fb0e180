import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ebmjax as ebm
from tests import oracle


def linear(params, x):
    return -x @ params


def test_names_flatten_and_unflatten_share_one_order():
    params = {"z": 1, "layer": {"w": np.array([[2.0, 3], [4, 5]]), "act": jnp.tanh}}
    model = ebm.Model(lambda p, x: p["z"] * p["layer"]["act"](x @ p["layer"]["w"]).sum(), params, [2, 2])
    assert model.names == ("layer.w[0,0]", "layer.w[0,1]", "layer.w[1,0]", "layer.w[1,1]", "z")
    assert model.flatten(params).tolist() == [2, 3, 4, 5, 1]
    assert model.unflatten(np.arange(5.0))["layer"]["w"].tolist() == [[0, 1], [2, 3]]
    assert model.flatten(model.unflatten(np.full(5, 0.1))).dtype == np.float64
    with pytest.raises(ebm.InputError, match=r"'z' has shape \(2,\)"):
        model.flatten({**params, "z": np.zeros(2)})


@pytest.mark.parametrize(
    ("energy", "options", "message"),
    [
        (lambda p, x: -x * p, {}, r"one number.*\(3,\)"),
        (lambda p, x: p[x[0]], {}, "astype"),
        (lambda p, x, y: 0.0, {}, "conditional=True"),
        (linear, {"sizes": [2, 1, 2]}, "sizes"),
        (linear, {"sizes": 3}, "sizes"),
        (linear, {"names": ["a", "a", "b"]}, "3 different"),
        (linear, {"site_energies": lambda p, x: p}, r"shape \(3, 2\)"),
        (linear, {"site_energies": lambda p, x: p[:, None] * jnp.arange(2)}, "disagrees"),
        (lambda p, x: -(x**2) @ p, {"multilinear": True}, "linear in each site"),
        (lambda p, x: p[x[:2].sum().astype(int)], {"multilinear": True}, "linear in each site"),
        (lambda p, x: x @ p * jnp.nan, {"multilinear": True}, "NaN"),
    ],
)
def test_faults_are_named_when_the_model_is_built(energy, options, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.Model(energy, np.zeros(3), **{"sizes": [2] * 3, **options})


def test_a_conditional_shortcut_is_checked_on_first_use_even_under_jit():
    model = ebm.Model(lambda p, x, y: -y * x**2 @ p, np.zeros(2), [2, 2], conditional=True, multilinear=True)
    with pytest.raises(ebm.InputError, match="linear in each site"):
        jax.jit(lambda x, y: ebm.criterion(model, "pl", model.params, x, y))(jnp.ones((3, 2)), jnp.ones(3))


def test_ising_energy_and_matrix_follow_the_convention(x64):
    model, theta = ebm.Ising(4), np.random.default_rng(0).normal(size=10)
    x = oracle.states([2] * 4).astype(float)
    energies = jax.vmap(model.energy, (None, 0))(model.unflatten(jnp.asarray(theta)), x)
    np.testing.assert_allclose(energies, -oracle.ising_features(x) @ theta, atol=1e-14)
    matrix = model.coupling_matrix(model.unflatten(theta))
    assert matrix[1, 3] == matrix[3, 1] == theta[model.names.index("x1:x3")]


def test_parameter_names_stay_distinct_whatever_the_labels():
    assert len(set(ebm.Ising(["a", "b", "a:b"]).names)) == 6


def test_each_empty_cell_direction_lowers_that_cell_alone():
    every = oracle.states([2, 2])
    for k, state in enumerate(every):
        (cell,) = ebm.Ising(2).definition.empty_cells(np.delete(every, k, axis=0), np.ones(3, bool))
        assert cell.states == tuple(state)
        change = oracle.ising_features(every) @ [cell.direction.get(i, 0) for i in range(3)]
        assert (change - change.max()).tolist() == [-(i == k) for i in range(4)]


def test_a_model_past_the_size_limit_is_refused_before_allocating():
    with pytest.raises(ebm.InputError, match="GB of memory"):
        ebm.Ising(10**6)


def test_captured_arrays_keep_their_digits_after_a_float32_call():
    order, scales = np.array([1, 0]), np.array([0.1, 0.7])
    model = ebm.Model(lambda p, x: -(x[order] * scales) @ p, np.zeros(2), [2, 2], multilinear=True)
    assert ebm.criterion(model, "pl", model.params, [[0, 1]]).dtype == np.float32
    result = ebm.fit(model, [[0, 0], [1, 1]], counts=[1, 3], tol=1e-12)
    np.testing.assert_allclose(result.theta, np.log(3) / scales, rtol=1e-11)
