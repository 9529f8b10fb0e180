import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_expit, logsumexp

import ebmjax as ebm
from ebmjax.models.builtin.pairwise import PairwiseParams
from ebmjax.models.copies import frozen_model
from ebmjax.models.special import log_sigmoid
from ebmjax.sampling.enumeration import exact_log_partition
from tests import oracle
from tests.compiling import compilations

NAMES = ["ml", "pl", "rm", "gsm", "mpf"]
RNG = np.random.default_rng(0)
SIZES = [3, 2, 4]
X = RNG.integers(0, SIZES, (6, 3))
THETA = RNG.normal(0, 0.4, 4)


def bent(theta, x, y=1.0, xp=jnp):
    """Not linear in θ, so that the Hessian needs the energy's second derivative."""
    return y * xp.tanh(x @ theta[:3]) + theta[3] ** 2 * x[0] * x[2]


BENT = ebm.Model(bent, THETA, SIZES)
CONDITIONAL = ebm.Model(bent, THETA, SIZES, conditional=True)


@pytest.mark.slow_except("rm-False")
@pytest.mark.parametrize(("name", "conditional"), [*((name, False) for name in NAMES), ("ml", True), ("pl", True)])
def test_every_quantity_equals_plain_numpy(name, conditional, x64):
    y = np.linspace(-1, 2, 6) if conditional else np.ones(6)
    arguments = (CONDITIONAL, name, THETA, X, y) if conditional else (BENT, name, THETA, X)

    def m(theta):
        return np.array(
            [oracle.m(name, lambda s, v=v: bent(theta, s, v, np), SIZES, x) for x, v in zip(X, y, strict=True)]
        )

    first = oracle.ratios(lambda s: bent(THETA, s, y[0], np), X[0], oracle.neighborhoods(name, SIZES, X[0]))
    scores = oracle.jacobian(m, THETA)
    hessian = oracle.jacobian(lambda t: oracle.jacobian(m, t, 1e-3).mean(0), THETA, 1e-3)
    np.testing.assert_allclose(ebm.ratio(*arguments)[0], first, rtol=1e-12)
    np.testing.assert_allclose(ebm.log_odds(*arguments)[0], np.log(first / (1 - first)), atol=1e-12)
    np.testing.assert_allclose(ebm.loss(*arguments), -m(THETA), rtol=1e-12)
    np.testing.assert_allclose(ebm.criterion(*arguments), m(THETA).mean(), rtol=1e-12)
    np.testing.assert_allclose(ebm.scores(*arguments), scores, atol=1e-8)
    np.testing.assert_allclose(ebm.hessian(*arguments), hessian, atol=1e-6)
    bread = np.linalg.inv(hessian)
    np.testing.assert_allclose(ebm.sandwich(*arguments), bread @ scores.T @ scores @ bread / 6, rtol=1e-4)


def pairwise(params, x):
    i, j = np.triu_indices(len(x), 1)
    return -x @ params.fields - x[i] * x[j] @ params.couplings


def by_hand(params, x):
    rows = jnp.where(jnp.eye(len(x), dtype=bool)[:, None], jnp.arange(4.0)[:, None], x)
    energies = jax.vmap(jax.vmap(lambda row: pairwise(params, row)))(rows)
    return jnp.where(jnp.arange(4) < jnp.array(SIZES)[:, None], energies, jnp.nan)  # padding must be ignored


@pytest.mark.slow_except("sizes0-pl")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("sizes", [[2] * 3, SIZES])
def test_fast_paths_equal_the_plain_one_in_value_gradient_and_hessian(name, sizes, x64):
    params, x = ebm.Ising(3).unflatten(np.linspace(-0.5, 0.4, 6)), X % sizes
    plain = ebm.Model(pairwise, params, sizes)
    other = ebm.Model(pairwise, params, sizes, site_energies=by_hand) if sizes == SIZES else ebm.Ising(3)

    def value(theta):
        return ebm.criterion(plain, name, plain.unflatten(theta), x)

    theta = plain.flatten(params)
    expected = jax.jit(lambda t: (value(t), jax.grad(value)(t), jax.hessian(value)(t)))(theta)
    for model in (ebm.Model(pairwise, params, sizes, multilinear=True), other):
        functions = (ebm.criterion, ebm.scores, ebm.hessian)
        found = jax.jit(lambda p, model=model, functions=functions: [f(model, name, p, x) for f in functions])(params)
        for a, b in zip((found[0], found[1].mean(0), found[2]), expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-11, atol=1e-13)


@pytest.mark.slow_except("*-pl-float32", "sizes1-ml-float32")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["ml", "pl", "rm"])
@pytest.mark.parametrize("sizes", [[2, 2], [3, 2]])
def test_energies_of_a_thousand_stay_finite(name, dtype, sizes):
    params, x = PairwiseParams(np.array([1000, -1000], dtype), np.array([1000], dtype)), oracle.states(sizes)
    with jax.enable_x64(dtype == np.float64):
        for model in [ebm.Model(pairwise, params, sizes), *[ebm.Ising(2)] * (sizes == [2, 2])]:

            def everything(p, model=model):
                value = jax.value_and_grad(lambda p: ebm.criterion(model, name, p, x))(p)
                return value, ebm.scores(model, name, p, x), ebm.hessian(model, name, p, x)

            results = jax.tree.leaves(jax.jit(everything)(params))
            assert all(np.isfinite(a).all() and a.dtype == dtype for a in results)
            if name == "ml":
                energies = -oracle.ising_features(x) @ [1000, -1000, 1000]
                assert results[0] == pytest.approx((-energies - logsumexp(-energies)).mean(), rel=1e-6)


@pytest.mark.slow
def test_log_sigmoid_is_exact_to_rounding(x64):
    t = np.concatenate([np.linspace(-50, 50, 10_001), [-1e3, 700, 1e-20]])
    np.testing.assert_allclose(log_sigmoid(jnp.asarray(t)), log_expit(t), rtol=1e-15)
    assert (jax.grad(log_sigmoid)(0.0), jax.grad(jax.grad(log_sigmoid))(0.0)) == (0.5, -0.25)
    near = t[abs(t) <= 50]
    np.testing.assert_allclose(log_sigmoid(jnp.asarray(s := near.astype(np.float32))), log_expit(s), rtol=1e-6)
    curvature = jax.vmap(jax.grad(jax.grad(log_sigmoid)))(near)
    np.testing.assert_allclose(curvature, -np.exp(log_expit(near) + log_expit(-near)), rtol=1e-13)
    assert log_sigmoid(jnp.array([np.inf, -np.inf])).tolist() == [0, -np.inf]


def test_the_sum_over_many_blocks_of_states(x64):
    sizes, theta = [3, 5, 2, 7, 4, 3, 2], np.linspace(-1, 1, 28)
    model, features = ebm.Model(pairwise, ebm.Ising(7).params, sizes), oracle.ising_features(oracle.states(sizes))
    p = np.exp(features @ theta / 9 - logsumexp(features @ theta / 9))
    value, gradient = jax.value_and_grad(exact_log_partition, 1)(
        frozen_model(model, None), jnp.asarray(theta / 9), None
    )
    np.testing.assert_allclose(value, logsumexp(features @ theta / 9), rtol=1e-13)
    np.testing.assert_allclose(gradient, p @ features, rtol=1e-11)
    hessian = ebm.hessian(model, "ml", model.unflatten(theta / 9), np.zeros((1, 7), int))
    np.testing.assert_allclose(hessian, -np.cov(features.T, aweights=p, bias=True), atol=1e-10)


def test_ml_is_differentiable_in_y(x64):
    y = np.linspace(-1, 2, 6)
    gradient = jax.grad(lambda y: ebm.criterion(CONDITIONAL, "ml", THETA, X, y))(y)
    expected = oracle.jacobian(lambda y: ebm.criterion(CONDITIONAL, "ml", THETA, X, y), y)
    np.testing.assert_allclose(gradient, expected, atol=1e-9)


def test_a_users_transfer_in_either_form_equals_the_named_one(x64):
    flips = ebm.neighborhoods.flips()
    for transfer in [
        lambda r: -((1 - r) ** 2),
        ebm.Transfer.from_log_odds(lambda t, k: -(jax.nn.sigmoid(-t) ** k), 2.0),
    ]:
        np.testing.assert_allclose(
            ebm.scores(BENT, ebm.Estimator(flips, transfer), THETA, X), ebm.scores(BENT, "rm", THETA, X)
        )


def test_a_family_of_transfers_is_compiled_once():
    def flow(t, rate):
        return -jnp.exp(-rate * t)

    def value(rate):
        return ebm.criterion(
            BENT, ebm.Estimator(ebm.neighborhoods.flips(), ebm.Transfer.from_log_odds(flow, rate)), THETA, X
        )

    assert value(0.5) == pytest.approx(ebm.criterion(BENT, "mpf", THETA, X))
    with compilations() as compiled:
        values = float(value(0.25)), float(value(0.5))
    assert values[0] != values[1]
    assert not compiled


def test_blocks_of_unequal_size(x64):
    groups, every = [[2, 0], [1], [0, 1, 2]], oracle.states(SIZES)
    found = ebm.ratio(BENT, ebm.Estimator(ebm.neighborhoods.blocks(groups), jnp.log), THETA, X)
    for x, row in zip(X, found, strict=True):
        sets = [every[np.delete(every == x, group, axis=1).all(axis=1)] for group in groups]
        np.testing.assert_allclose(row, oracle.ratios(lambda s: bent(THETA, s, xp=np), x, sets), rtol=1e-12)


def test_a_custom_neighborhood_ignores_padding_repeats_and_x_itself(x64):
    def listed(x):
        other = x.at[1].set(1 - x[1])
        members = jnp.stack([other, x, other, x * jnp.nan])
        return jnp.stack([members, members]), jnp.array([[True, True, True, False], [False, True, False, False]])

    mine = ebm.Estimator(ebm.neighborhoods.custom(listed), jnp.log)
    np.testing.assert_allclose(
        ebm.ratio(BENT, mine, THETA, X), np.column_stack([ebm.ratio(BENT, "pl", THETA, X)[:, 1], np.ones(6)])
    )
    assert np.isfinite(ebm.hessian(BENT, mine, THETA, X)).all()


def test_a_custom_member_that_does_not_exist_gives_nan_and_not_a_clamped_state():
    model = ebm.Model(lambda p, x: p[x[0].astype(int)], np.arange(3.0), [3])
    up = ebm.Estimator(ebm.neighborhoods.custom(lambda x: (x[None, None] + 1, jnp.ones((1, 1), bool))), jnp.log)
    assert np.isnan(ebm.loss(model, up, model.params, [[0], [1], [2]])).tolist() == [False, False, True]


@pytest.mark.parametrize("model", [BENT, ebm.Ising(3)])
def test_sampled_components_are_unbiased(model):
    params, x = model.unflatten(np.linspace(-1, 1, model.size)), np.tile(X[:1] % model.sizes, (4000, 1))
    sampled = ebm.loss(model, "rm", params, x, key=jax.random.key(0), components=2)
    assert sampled.std() > 0
    assert abs(sampled.mean() - ebm.loss(model, "rm", params, x[0])) < 4 * sampled.std() / np.sqrt(4000)


def test_vmap_over_parameters_and_float32_under_x64(x64):
    thetas = np.stack([THETA, -THETA]).astype(np.float32)
    values = jax.jit(jax.vmap(lambda t: ebm.criterion(BENT, "pl", t, X)))(thetas)
    assert values.dtype == np.float32
    np.testing.assert_allclose(values, [ebm.criterion(BENT, "pl", t, X) for t in (THETA, -THETA)], rtol=1e-5)


def test_states_that_do_not_exist():
    model = ebm.Ising(2)
    with pytest.raises(ebm.InputError, match=r"x\[1, 0\] is -1"):
        ebm.criterion(model, "pl", model.params, [[1, 1], [-1, 1]])
    losses = jax.jit(lambda x: ebm.loss(model, "pl", model.params, x))(jnp.array([[1, 1], [2, 1]]))
    assert np.isnan(losses).tolist() == [False, True]


def test_ml_is_refused_past_two_to_the_24_states():
    assert ebm.neighborhoods.everything().count((2,) * 24) == 1
    with pytest.raises(ebm.InputError, match=r"33,554,432.*pl, rm, mpf or gsm"):
        ebm.fit("ising", RNG.integers(0, 2, (50, 25)), "ml")
