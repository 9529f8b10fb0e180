"""Every public function that takes a model gives, for a user's own energy, what it gives for the built-in one."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ebmjax as ebm
from tests import oracle
from tests.test_promises import public

BUILT_IN = ebm.Ising(3)
OWN = ebm.Model(
    lambda p, x: -p[:3] @ x - p[3:] @ jnp.stack([x[0] * x[1], x[0] * x[2], x[1] * x[2]]), np.zeros(6), [2] * 3
)
THETA = np.linspace(-1, 1, 6)
X = oracle.draw_ising(3, 200, spread=0.5)

CALLS = {
    "asymptotics": lambda m, p: ebm.asymptotics(m, "rm", p).sigma,
    "bound_coefficients": lambda m, p: ebm.theory.bound_coefficients(m, p),
    "bounds": lambda m, p: [value for value in vars(ebm.bounds(m, p)).values() if isinstance(value, float)],
    "check_derivatives": lambda m, p: ebm.check_derivatives(m, "rm", p, X[:3]).terms,
    "compare": lambda m, p: ebm.compare(m, "pl", "rm", p).eigenvalues,
    "compare_groups": lambda m, p: ebm.compare_groups(m, X, np.arange(200) % 2, test="wald").p,
    "conditionals": lambda m, p: ebm.conditionals(m, p, X),
    "criterion": lambda m, p: ebm.criterion(m, "rm", p, X),
    "design_transfer": lambda m, p: ebm.design_transfer(m, p, terms=1).transfer.args[0],
    "efficiency": lambda m, p: (
        ebm.efficiency(m, X, ["ml", "pl"]).to_frame().select_dtypes(float).drop(columns="seconds")
    ),
    "entropy": lambda m, p: ebm.entropy(m, p).value,
    "fit": lambda m, p: ebm.fit(m, X).se,
    "gibbs_step": lambda m, p: [ebm.gibbs_step(m, p, jax.random.key(k), X[k]) for k in range(3)],
    "hessian": lambda m, p: ebm.hessian(m, "rm", p, X),
    "influence": lambda m, p: ebm.influence(m, "rm", p).values,
    "log_odds": lambda m, p: ebm.log_odds(m, "rm", p, X),
    "log_partition": lambda m, p: ebm.log_partition(m, p).value,
    "long_form": lambda m, p: ebm.theory.long_form(m, "rm", p, X),
    "loss": lambda m, p: ebm.loss(m, "rm", p, X),
    "marginals": lambda m, p: ebm.marginals(m, p),
    "most_probable": lambda m, p: ebm.most_probable(m, p),
    "population_covariance": lambda m, p: ebm.population_covariance(m, "rm", p),
    "ratio": lambda m, p: ebm.ratio(m, "rm", p, X),
    "sample": lambda m, p: ebm.sample(m, p, 20),
    "sandwich": lambda m, p: ebm.sandwich(m, "rm", p, X),
    "scores": lambda m, p: ebm.scores(m, "rm", p, X),
    "simulate": lambda m, p: ebm.simulate(m, ["pl"], p, 500, datasets=5).theta,
    "sml_chains": lambda m, p: ebm.sml_chains(m, X).x,
    "sml_loss": lambda m, p: ebm.sml_loss(m, p, X, ebm.sml_chains(m, X), jax.random.key(0))[0],
    "solve": lambda m, p: ebm.solve(m, "pl", p, X).theta,
    "stochastic_variance": lambda m, p: ebm.stochastic_variance(m, p).sigma["sml"],
    "sweep": lambda m, p: ebm.sweep(m, ["pl"], THETA[None]).log_det,
    "temper": lambda m, p: ebm.temper(m, p, jax.random.key(0), draws=8, sweeps=20).draws,
    "well_specified_form": lambda m, p: ebm.theory.well_specified_form(m, "pl", p),
}


def test_no_public_function_is_left_out():
    functions = [item for _, item in public() if inspect.isfunction(item)]
    assert {f.__name__ for f in functions if [*inspect.signature(f).parameters][:1] == ["model"]} == set(CALLS)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_an_own_energy_gives_the_built_in_result(name):
    found, expected = (np.asarray(CALLS[name](m, m.unflatten(THETA)), float) for m in (OWN, BUILT_IN))
    assert found.size
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


def test_the_gibbs_step_takes_an_own_conditional_energy():
    model = ebm.Model(lambda p, x, y: -y * p @ x, np.zeros(2), [2, 2], conditional=True)
    step = jax.jit(lambda y: ebm.gibbs_step(model, np.array([30.0, -30.0]), jax.random.key(0), jnp.array([0, 1]), y))
    assert [step(1.0).tolist(), step(-1.0).tolist()] == [[1, 0], [0, 1]]
