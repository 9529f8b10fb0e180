"""Fits from the tabulated changes of a linear energy's statistics, against statsmodels and the energy itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

import ebmjax as ebm
from ebmjax import neighborhoods
from ebmjax.limits import changed_limits

ALWAYS = {"tabulation_saving": -np.inf}
NEVER = {"tabulation_saving": np.inf}
SIZES = [3, 2, 4, 3]


def is_tabulated(fit):
    return bool(fit.errors.sandwich.fitted.objective.rows.parts()[0].shapes().data.changes)


def network(nodes):
    """The ties of a random network, a model of its edges and triangles, and each dyad's change statistics."""
    pairs = np.triu_indices(nodes, 1)
    ties = np.triu(np.random.default_rng(0).random((nodes, nodes)) < 0.2, 1) * 1
    ties += ties.T

    def energy(params, x):
        upper = jnp.zeros((nodes, nodes), x.dtype).at[pairs].set(x)
        a = upper + upper.T
        return -params["edges"] * x.sum() - params["triangles"] * jnp.trace(a @ a @ a) / 6

    model = ebm.Model(energy, {"edges": 0.0, "triangles": 0.0}, sizes=[2] * len(pairs[0]), derive=False)
    return ties[pairs], model, sm.add_constant((ties @ ties)[pairs])


def test_a_network_is_a_logistic_regression_on_its_change_statistics():
    x, model, statistics = network(50)
    fit = ebm.fit(model, x[None])
    assert is_tabulated(fit)
    np.testing.assert_allclose(fit.theta, sm.Logit(x, statistics).fit(disp=0).params, atol=1e-7)


@pytest.mark.slow
def test_a_tabulated_fit_is_not_said_to_be_slow(set_limits):
    set_limits(**ALWAYS)
    x = np.random.default_rng(0).integers(0, 2, (20, 100))
    fit = ebm.fit(ebm.Model(lambda t, x: t * jnp.sort(x).sum(), 0.0, [2] * 100), x)
    assert is_tabulated(fit)
    assert "101 whole energies" in fit.model.structure
    assert not any("slow" in note for note in fit.notes)


MASKED = {
    "where": (True, lambda p, x: jnp.where(x.sum() > 2, jnp.inf, p @ x)),
    "masked terms": (True, lambda p, x: jnp.where(x > 0, p, 0).sum()),
    "cond": (True, lambda p, x: jax.lax.cond(x.sum() > 2, lambda: 2 * p.sum(), lambda: p @ x)),
    "jit": (True, jax.jit(lambda p, x: p @ jnp.sin(x))),
    "loop": (True, lambda p, x: jax.lax.fori_loop(0, 3, lambda k, total: total + p[k] * x[k] * x[k + 1], x[0])),
    "a product in a loop": (False, lambda p, x: jax.lax.fori_loop(0, 3, lambda k, total: total * p[k], x[0])),
    "a square of an earlier step": (
        False,
        lambda p, x: jax.lax.scan(lambda past, now: ((past[1], now), past[0] ** 2), (x[0], x[1]), p)[1].sum(),
    ),
    "a mask of the parameters": (False, lambda p, x: jnp.where(p > 0, p, 0) @ x),
    "a branch by the parameters": (False, lambda p, x: jax.lax.cond(p[0] > 0, lambda: p.sum(), lambda: p @ x)),
    "a square in one branch": (False, lambda p, x: jax.lax.cond(x[0] > 0, lambda: p @ p, lambda: p @ x)),
    "a jitted square": (False, jax.jit(lambda p, x: jnp.where(x[0] > 0, (p @ x) ** 2, 0))),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_or_a_call_does_not_hide_that_an_energy_is_linear(name):
    is_linear, energy = MASKED[name]
    assert ebm.Model(energy, np.zeros(4), [2] * 4).definition.frozen(None).is_linear(None) == is_linear


def energy_with_offset(params, x, y):
    """It is linear in its parameters, reads y, and forbids the states whose first two sites sum to 3."""
    offset = jnp.where(x[0] + x[1] == 3, jnp.inf, jnp.sin(x.sum()))
    return offset - params["own"] @ x - params["product"] * jnp.sqrt(x.prod()) - params["slope"] * y * x.max()


def fit_with_offset(estimator, energy=energy_with_offset, **options):
    rng = np.random.default_rng(0)
    x = rng.integers(0, SIZES, (150, 4))
    x = x[x[:, 0] + x[:, 1] != 3]
    model = ebm.Model(energy, {"own": np.zeros(4), "product": 0.0, "slope": 0.0}, SIZES, conditional=True)
    return ebm.fit(model, x, estimator, y=rng.normal(size=len(x)), **options)


def reflected(x):
    return (np.array(SIZES) - 1 - x)[None, None], jnp.ones((1, 1), bool)


ESTIMATORS = {
    "pl": "pl",
    "rm": "rm",
    "composite": "composite",
    "union": ebm.contrastive(
        neighborhoods.flips() + neighborhoods.custom(reflected) + neighborhoods.sets([[[0, 0, 0, 0], [1, 1, 1, 1]]])
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_tabulated_changes_give_the_estimates_and_errors_of_the_energy(name):
    with changed_limits(**ALWAYS):
        tabulated = fit_with_offset(ESTIMATORS[name])
    with changed_limits(**NEVER):
        plain = fit_with_offset(ESTIMATORS[name])
    assert is_tabulated(tabulated)
    assert not is_tabulated(plain)
    assert tabulated.status == plain.status == "converged"
    np.testing.assert_allclose(tabulated.objective, plain.objective, rtol=1e-10)
    np.testing.assert_allclose(tabulated.theta, plain.theta, atol=1e-7)
    np.testing.assert_allclose(tabulated.cov, plain.cov, atol=1e-7)


@pytest.mark.slow
def test_changes_are_not_tabulated_for_an_energy_that_only_seems_linear_or_where_they_do_not_fit(set_limits):
    set_limits(**ALWAYS)

    def straight_through(params, x, y):
        rounded = params["slope"] + jax.lax.stop_gradient(jnp.round(params["slope"], 1) - params["slope"])
        return energy_with_offset(params | {"slope": rounded}, x, y)

    with pytest.warns(ebm.FitWarning):
        problem = fit_with_offset("pl", straight_through, max_steps=1).recipe.problem
    assert problem.is_linear
    assert problem.tabulation.of(neighborhoods.sites()) == ()

    x, model, _ = network(20)
    set_limits(tabulated_numbers=len(x))
    assert not is_tabulated(ebm.fit(model, x[None]))
