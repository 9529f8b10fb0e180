"""An energy whose value or gradient is not finite gets an error that names the place, whatever the solver."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ebmjax as ebm

X = np.random.default_rng(0).integers(0, 2, (200, 3))


def log_of_count(params, x):
    return -params["h"] @ x - jnp.where(x.sum() > 0, params["b"] * jnp.log(x.sum()), 0.0)


MODEL = ebm.Model(log_of_count, {"h": np.zeros(3), "b": 0.0}, [2] * 3)
WAYS = {
    "newton": {},
    "lbfgs": {"optimizer": "lbfgs"},
    "optax": {"optimizer": optax.adam(0.1)},
    "held": {"fixed": "b"},
    "l1": {"l1": 1.0},
    "lasso": {"estimator": ebm.Lasso()},
    "nodewise": {"estimator": "nodewise"},
    "sml": {"estimator": "sml"},
}


@pytest.mark.slow_except("*newton*")
@pytest.mark.parametrize("way", WAYS)
def test_a_nan_gradient_through_where_is_named(way):
    with pytest.raises(ebm.InputError, match=r"gradient in b is NaN.*row with states \[0 0 0\].*jnp\.where"):
        ebm.fit(MODEL, X, **WAYS[way])


def test_the_state_may_be_a_neighbor_that_no_row_has():
    with pytest.raises(ebm.InputError, match=r"gradient in b is NaN.*the state \[0 0 0\]"):
        ebm.fit(MODEL, X[X.any(axis=1)])


def test_the_advice_on_where_works():
    def energy(params, x):
        return -params["h"] @ x - params["b"] * jnp.log(jnp.where(x.sum() > 0, x.sum(), 1))

    assert ebm.fit(ebm.Model(energy, MODEL.params, [2] * 3), X).converged


def test_a_norm_at_zero_is_named_with_its_row_of_y():
    model = ebm.Model(lambda w, x, y: y * jnp.linalg.norm(w) * x[0], np.zeros(2), [2] * 3, conditional=True)
    with pytest.raises(ebm.InputError, match=r"gradient in all of theta is NaN.*y = 2.*norm"):
        ebm.fit(model, X, y=np.full(200, 2.0))


def test_a_fault_that_the_estimator_never_meets_is_no_error():
    rows = np.array([[1, 1, 1], [1, 1, 0]] * 20)
    assert ebm.fit(MODEL, rows, l1=1.0, l2=1.0).converged
