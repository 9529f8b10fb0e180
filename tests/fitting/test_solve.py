"""`solve` under `jit`, `vmap` and `grad`, against `fit`, closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ebmjax as ebm
from tests import oracle
from tests.zoo import ZOO

pytestmark = pytest.mark.usefixtures("x64")

ISING = ebm.Ising(4)
X = oracle.draw_ising(4, 300, spread=0.5)
PAIR = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
NONLINEAR = ebm.Model(
    lambda p, x: -p["a"] @ x - jnp.sinh(p["b"]) * x[0] * x[1] - jnp.tanh(p["a"][0] + p["c"]) * 3 * x[2] * x[3],
    {"a": np.zeros(4), "b": 0.0, "c": 0.0},
    [2] * 4,
)


def central_difference(function, at, step=1e-4):
    return (function(at + step) - function(at - step)) / (2 * step)


@pytest.fixture
def without_hessian(set_limits):
    set_limits(affordable_hessian_parameters=0)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.slow_except("pl")
@pytest.mark.parametrize("estimator", ["pl", "rm"])
def test_a_mapped_solve_equals_separate_fits(estimator):
    tables = X[np.random.default_rng(0).integers(len(X), size=(3, len(X)))]
    found = jax.vmap(lambda x: ebm.solve(ISING, estimator, ISING.params, x))(tables)
    assert found.converged.all() and found.params.couplings.shape == (3, 6)
    np.testing.assert_allclose(found.theta, [ebm.fit(ISING, x, estimator=estimator).theta for x in tables], atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ZOO if "rbm" not in name and name != "full potts"])
def test_every_model_recovers_its_population(name):
    case = ZOO[name]
    population = case.population()
    rows, counts = population["data"], 1000 * population["counts"]
    found = ebm.solve(case.model, "pl", case.model.params, rows, population.get("y"), counts)
    assert found.converged
    np.testing.assert_allclose(found.theta, case.theta, atol=1e-7)


@pytest.mark.slow_except("model1-rm")
@pytest.mark.parametrize(("model", "estimator"), [(ISING, "ml"), (ISING, "rm"), (NONLINEAR, "pl")])
def test_the_derivative_in_the_counts_gives_the_sandwich(model, estimator):
    rows, counts = np.unique(X, axis=0, return_counts=True)
    fit = ebm.fit(model, X, estimator=estimator)
    influence = jax.jacrev(lambda c: ebm.solve(model, estimator, fit.params, rows, counts=c).theta)(1.0 * counts)
    np.testing.assert_allclose(np.sqrt(influence**2 @ counts), fit.se, atol=1e-6)


def test_weights_and_a_ridge_are_those_of_fit():
    weights = np.random.default_rng(0).lognormal(size=len(X)) * (np.arange(len(X)) % 7 > 0)
    found = ebm.solve(ISING, "pl", np.zeros(10), X, weights=weights, l2=2.0)
    np.testing.assert_allclose(found.theta, ebm.fit(ISING, X, weights=weights, l2=2.0).theta, atol=1e-7)


@pytest.mark.slow
def test_first_and_second_derivatives_of_a_log_odds_ratio():
    """The coupling of two sites is log(n₀₀·n₁₁ / (n₀₁·n₁₀))."""
    model, counts, signs = ebm.Ising(2), np.array([40.0, 10, 20, 30]), np.array([1, -1, -1, 1])

    def coupling(counts):
        return ebm.solve(model, "pl", model.params, PAIR, counts=counts).params.couplings[0]

    np.testing.assert_allclose(jax.jacfwd(coupling)(counts), signs / counts, atol=1e-10)
    np.testing.assert_allclose(jax.hessian(coupling)(counts), np.diag(-signs / counts**2), atol=1e-10)


CRF = ebm.CRF(4, 1)
FEATURE, TILT = np.random.default_rng(1).normal(size=(2, len(X), 1))
ARGUMENTS = {
    "l2": lambda a: ebm.solve(ISING, "pl", ISING.params, X, l2=a),
    "weights": lambda a: ebm.solve(ISING, "pl", ISING.params, X, weights=jnp.exp(a * TILT[:, 0]), l2=1.0),
    "y": lambda a: ebm.solve(CRF, "pl", CRF.params, X, FEATURE + a * TILT),
    "a transfer's argument": lambda a: ebm.solve(ISING, ebm.power(a), ISING.params, X),
}


@pytest.mark.slow_except("weights")
@pytest.mark.parametrize("name", ARGUMENTS)
def test_derivatives_match_finite_differences(name):
    def size(a):
        return (ARGUMENTS[name](a).theta ** 2).sum()

    with_slope = jax.jit(jax.value_and_grad(size))
    expected = central_difference(lambda a: with_slope(a)[0], 0.5)
    assert abs(expected) > 1e-4
    np.testing.assert_allclose(with_slope(0.5)[1], expected, rtol=1e-5)


@pytest.mark.slow
def test_a_failed_member_spoils_no_other():
    model = ebm.Ising(2)
    counts = np.array([[40.0, 10, 10, 40], [40, 0, 10, 40], [40, -1, 10, 40], [1, np.nan, 1, 1], [0, 0, 0, 0]])

    def solutions(extra):
        return jax.vmap(lambda c: ebm.solve(model, "pl", model.params, PAIR, counts=c.at[0].add(extra)))(counts)

    found = solutions(0.0)
    assert [ebm.Status(int(s)).name for s in found.status] == ["CONVERGED", "UNBOUNDED", *["INVALID"] * 3]
    assert found.theta[0, 2] == pytest.approx(np.log(16)) and np.isnan(found.theta[2:]).all()
    assert jax.grad(lambda extra: solutions(extra).theta[0, 2])(0.0) == pytest.approx(1 / 40)
    assert np.isnan(jax.grad(lambda extra: solutions(extra).theta[1, 2])(0.0))


@pytest.mark.slow
def test_each_failure_has_its_status():
    twice = ebm.Model(lambda p, x: -(p[0] + p[1]) * x[0], np.zeros(2), [2])
    assert ebm.solve(twice, "pl", twice.params, [[0], [1], [1]]).status == ebm.Status.SINGULAR
    assert ebm.solve(ISING, "pl", ISING.params, X, max_steps=1).status == ebm.Status.MAX_STEPS
    assert jax.jit(lambda x: ebm.solve(ISING, "pl", ISING.params, x).status)(2 * X) == ebm.Status.INVALID
    assert jax.jit(lambda l2: ebm.solve(ISING, "pl", ISING.params, X, l2=l2).status)(-1.0) == ebm.Status.INVALID


def test_a_plateau_of_ratio_matching_has_not_converged():
    states = np.array(np.meshgrid(*[[0, 1]] * 4)).reshape(4, -1).T
    counts = [15, 0, 1, 42, 0, 47, 0, 1, 0, 8, 152, 63, 20, 3, 0, 48]
    with pytest.warns(ebm.FitWarning, match="Unbounded"):
        ebm.fit(ISING, states, "rm", counts=counts)
    assert not ebm.solve(ISING, "rm", ISING.params, states, counts=counts).converged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"counts": [1, 2]}, "counts must be 300 numbers"),
        ({"weights": -np.ones(300)}, r"weights\[0\] is -1"),
        ({"l2": -1}, "l2"),
        ({"tol": 0}, "tol"),
        ({"max_steps": 0.5}, "max_steps"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.solve(ISING, "pl", ISING.params, X, **options)


@pytest.mark.slow
def test_conjugate_gradients_give_the_same_estimate_and_derivative(without_hessian):
    rows, counts = np.unique(X, axis=0, return_counts=True)
    fit = ebm.fit(ISING, X, estimator="rm", optimizer="newton")

    def last_coupling(counts):
        return ebm.solve(ISING, "rm", ISING.params, rows, counts=counts).theta[-1]

    estimate, influence = jax.value_and_grad(last_coupling)(1.0 * counts)
    assert (estimate, np.sqrt(influence**2 @ counts)) == pytest.approx((fit.theta[-1], fit.se[-1]), abs=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full potts", "ordinal", "crf", "tied ising", "kpairwise", "log-linear"])
def test_conjugate_gradients_serve_each_kind_of_model(name, without_hessian):
    model, population = ZOO[name].model, ZOO[name].population()
    x, y, counts = population["data"], population.get("y"), 1000 * population["counts"]
    ridge = np.full(model.size, 0.1)
    found = ebm.solve(model, "pl", model.params, x, y, counts, l2=ridge)
    assert found.converged
    np.testing.assert_allclose(
        found.theta, ebm.fit(model, x, y=y, counts=counts, l2=ridge, optimizer="newton").theta, atol=1e-6
    )


@pytest.mark.slow
def test_conjugate_gradients_notice_flat_directions(without_hessian):
    twice, pair = ebm.Model(lambda p, x: -(p[0] + p[1]) * x[0], np.zeros(2), [2]), ebm.Ising(2)
    assert ebm.solve(twice, "pl", twice.params, [[0], [1], [1]]).status == ebm.Status.SINGULAR
    assert ebm.solve(pair, "pl", pair.params, PAIR, counts=[40, 0, 10, 40]).status == ebm.Status.UNBOUNDED


@pytest.mark.slow
def test_lbfgs_leads_to_the_same_estimate_and_statuses(without_hessian, set_limits):
    set_limits(cheap_hessian_work=0)
    x = np.tile(X, (30, 1))  # enough rows for a sample of them to be searched for flat directions first
    is_sampled = np.arange(len(x)) % 16 == 0
    has_pair = x[:, 0] * x[:, 1] == 1
    solve = jax.jit(lambda counts: ebm.solve(ISING, "pl", ISING.params, x, counts=1.0 * counts))
    for counts in (np.ones(len(x), bool), ~is_sampled):
        solution = solve(counts)
        assert solution.converged
        np.testing.assert_allclose(solution.theta, ebm.fit(ISING, x[counts], tol=1e-8).theta, atol=1e-7)
    assert solve(~has_pair).status == ebm.Status.UNBOUNDED
    twice = ebm.Model(lambda p, x: -(p[0] + p[1]) * x[0], np.zeros(2), [2])
    assert ebm.solve(twice, "pl", twice.params, x[:, :1]).status == ebm.Status.SINGULAR


@pytest.mark.slow
def test_it_follows_float32():
    with jax.enable_x64(False):
        found = ebm.solve(ISING, "pl", ISING.params, X)
    fit = ebm.fit(ISING, X)
    assert found.converged and found.theta.dtype == np.float32
    np.testing.assert_allclose(np.asarray(found.theta), fit.theta, atol=1e-3 * fit.se.min())


@pytest.mark.slow
def test_rounding_in_float32_is_no_failure():
    fields = ebm.Model(lambda theta, x: -theta @ x, np.zeros(3), [2] * 3)
    tables = np.random.default_rng(0).random((20, 5000, 3)) < 0.4
    with jax.enable_x64(False):
        found = jax.device_get(jax.vmap(lambda x: ebm.solve(fields, "pl", fields.params, x))(tables))
    shares = tables.mean(axis=1)
    assert found.converged.all()
    np.testing.assert_allclose(found.theta, np.log(shares / (1 - shares)), atol=5e-4)


@pytest.mark.slow
def test_the_values_in_an_omitted_row_do_not_matter():
    y, counts = np.vstack([[99999], FEATURE[1:]]), np.arange(len(X)) > 0
    found = ebm.solve(CRF, "pl", CRF.params, X, y, counts)
    assert found.converged
    np.testing.assert_allclose(found.theta, ebm.fit(CRF, X[1:], y=y[1:]).theta, atol=1e-7)


def test_solutions_of_equal_models_are_stacked():
    solutions = [ebm.solve(ebm.Ising(4), "pl", ISING.params, x) for x in (X, 1 - X)]
    assert jax.tree.map(lambda *parts: jnp.stack(parts), *solutions).params.fields.shape == (2, 4)


def test_other_tables_and_penalties_share_one_trace(caplog):
    assert ebm.solve(ISING, "pl", ISING.params, X, l2=0.0).converged
    other_table = 1 - X
    with jax.log_compiles():
        solution = ebm.solve(ISING, "pl", ISING.params, other_table, l2=1.0)
    assert solution.converged and not caplog.records
