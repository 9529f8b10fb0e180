"""Where the pure and the host layers meet: models built under a trace, tracers given to the host, and keys as seeds."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ebmjax as ebm
from tests import oracle
from tests.test_promises import public

MODEL, THETA = ebm.Ising(3), np.linspace(-1, 1, 6)
X = oracle.draw_ising(3, 200, spread=0.5)


def scaled_fields(scale, ones=jnp.ones, **options):
    return ebm.Model(lambda fields, x: -scale * fields @ x, ones(3), [2] * 3, **options)


@pytest.mark.slow
def test_a_model_is_built_and_solved_under_a_trace(x64):
    def first_field(scale):
        model = scaled_fields(scale)
        return ebm.solve(model, "pl", model.params, X).theta[0]

    log_odds = np.log(X[:, 0].mean() / (1 - X[:, 0].mean()))
    assert jax.jit(jax.value_and_grad(first_field))(2.0) == pytest.approx((log_odds / 2, -log_odds / 4))


def test_a_first_fit_and_its_errors_trace_an_energy_at_most_six_times():
    @chex.assert_max_traces(n=6)
    def counted(theta, x):
        return -theta[:3] @ x - theta[3] * x[0] * x[1]

    fit = ebm.fit(ebm.Model(counted, np.zeros(4), [2] * 3), X)
    assert fit.converged and np.isfinite(fit.conf_int()).all()


def test_a_traced_start_is_kept():
    assert jax.jit(lambda scale: scaled_fields(scale).params)(2.0).tolist() == [1, 1, 1]


def test_a_shortcut_that_cannot_be_checked_is_refused_and_its_remedy_works():
    with pytest.raises(ebm.InputError, match="pass the variable in y"):
        jax.jit(lambda scale: scaled_fields(scale, np.ones, multilinear=True).size)(2.0)
    with pytest.raises(ebm.InputError, match="Give them as NumPy arrays"):
        jax.jit(lambda: scaled_fields(2.0, multilinear=True).size)()

    def in_y(scale):
        model = ebm.Model(lambda fields, x, y: -y * fields @ x, np.ones(3), [2] * 3, conditional=True, multilinear=True)
        return ebm.criterion(model, "pl", model.params, X, jnp.full(len(X), scale))

    assert jax.jit(in_y)(2.0) == pytest.approx(-np.logaddexp(0, 2 * (1 - 2 * X)).mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda a: ebm.fit(MODEL, X * a), "ebmjax.solve"),
        (lambda a: ebm.fit(MODEL, X, l2=a), "ebmjax.solve"),
        (lambda a: ebm.fit(MODEL, X, weights=a * np.ones(len(X))), "ebmjax.solve"),
        (lambda a: ebm.fit(scaled_fields(a), X), "ebmjax.solve"),
        (lambda a: ebm.asymptotics(MODEL, "pl", a * THETA), "ebmjax.population_covariance"),
        (lambda a: ebm.sample(MODEL, MODEL.unflatten(a * THETA), 5), "ebmjax.gibbs_step"),
        (lambda a: ebm.log_partition(MODEL, a * THETA), "Call it outside them"),
    ],
)
@pytest.mark.parametrize("transformation", [jax.jit, jax.grad])
def test_a_host_function_names_the_pure_one(call, remedy, transformation):
    with pytest.raises(ebm.InputError, match=f"cannot run under jit, vmap or grad.*{remedy}"):
        transformation(call)(1.0)


def test_a_tracer_error_in_a_users_own_function_is_not_blamed_on_the_caller():
    with pytest.raises(jax.errors.TracerArrayConversionError):
        ebm.fit(MODEL, X, ebm.Estimator(ebm.neighborhoods.flips(), lambda r: np.log(r)))


@pytest.mark.slow
def test_a_list_of_tracers_is_a_flat_vector():
    slope = jax.grad(lambda theta: ebm.criterion(MODEL, "pl", theta, X))
    np.testing.assert_allclose(slope(THETA.tolist()), slope(THETA), rtol=1e-5)
    listed = jax.jit(lambda a: ebm.solve(MODEL, "pl", THETA, X, l2=[0, 0, 0, a, a, a]).theta)(2.0)
    np.testing.assert_allclose(listed, ebm.fit(MODEL, X, l2=2.0).theta, atol=1e-4)


def test_a_key_is_a_seed():
    keys = [jax.random.key(1), jax.random.PRNGKey(1), jax.random.key(2)]
    first, same, other = (ebm.sample(MODEL, THETA, 50, seed=key) for key in keys)
    assert (first == same).all() and (first != other).any()
    graph = ebm.latent.mixture(2, 3)
    first, same, other = (ebm.latent.sample(graph, ebm.latent.random_tables(graph, key), 50, seed=key) for key in keys)
    assert first.equals(same) and not first.equals(other)
    with pytest.raises(ebm.InputError, match="seed must be"):
        ebm.sample(MODEL, THETA, 5, seed=jax.random.split(keys[0]))


def test_every_function_with_a_seed_turns_a_key_into_one():
    seeded = [f for _, f in public() if inspect.isfunction(f) and "seed" in inspect.signature(f).parameters]
    assert [f for f in seeded if "as_seed" not in f.__code__.co_names] == []


@pytest.mark.parametrize("function", [ebm.criterion, ebm.hessian, ebm.sandwich])
def test_counts_are_repeated_rows_and_the_flat_vector_is_the_pytree(function, x64):
    rows, counts = np.unique(X, axis=0, return_counts=True)
    expected = function(MODEL, "rm", MODEL.unflatten(THETA), X)
    np.testing.assert_allclose(function(MODEL, "rm", THETA, rows, counts=counts), expected, atol=1e-10)


def test_the_weighted_sandwich_is_that_of_fit(x64):
    weights = np.random.default_rng(0).lognormal(size=len(X))
    fit = ebm.fit(MODEL, X, weights=weights)
    np.testing.assert_allclose(ebm.sandwich(MODEL, "pl", fit.theta, X, weights=weights) / len(X), fit.cov, atol=1e-9)
