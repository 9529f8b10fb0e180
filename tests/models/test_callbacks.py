"""An energy that calls Python code, or reads a `Ref`, gives the numbers that it was fitted with or is refused."""

import pickle

import jax
import numpy as np
import pytest
from scipy.special import logit

import ebmjax as ebm

ROWS, COUNTS = np.array([[0], [1]]), [25, 75]
SCALE = 1.0


def scaled(x):
    return (SCALE * np.asarray(x)).astype(x.dtype)


def through_callback(x):
    return jax.pure_callback(scaled, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims")


def in_float32(theta, x):
    return -theta @ through_callback(x.astype(np.float32))


def in_the_type_of_x(theta, x):
    return -theta @ through_callback(x)


def fit_one_site(model, **options):
    return ebm.fit(model, ROWS, counts=COUNTS, **options)


def test_a_changed_callback_changes_the_next_fit_and_is_refused_by_the_last(monkeypatch):
    model = ebm.Model(in_float32, np.zeros(1), [2])
    first = fit_one_site(model)
    without_errors = fit_one_site(model, optimizer="lbfgs", covariance=False)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert fit_one_site(model).theta == pytest.approx([logit(0.75) / 2])
    uses = [
        lambda: first.score(ROWS),
        lambda: without_errors.se,
        lambda: first.sample(10),
        lambda: ebm.bootstrap(first, resamples=20),
        lambda: pickle.loads(pickle.dumps(first)).marginals(),
    ]
    for use in uses:
        with pytest.raises(ebm.InputError, match="energy has changed since the fit"):
            use()
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    assert first.score(ROWS) == pytest.approx(np.log([0.25, 0.75]))


def test_a_value_bound_into_a_callback_is_kept_by_each_fit():
    def energy(theta, x):
        def bound(x, k=scale):
            return np.float32(k) * np.asarray(x, np.float32)

        return -theta @ jax.pure_callback(bound, np.zeros(1, np.float32), x, vmap_method="expand_dims")

    scale = 1.0
    model = ebm.Model(energy, np.zeros(1), [2])
    first = fit_one_site(model)
    scale = 2.0
    assert fit_one_site(model).theta == pytest.approx(first.theta / 2)
    assert first.score(ROWS) == pytest.approx(np.log([0.25, 0.75]))


def test_a_callback_that_returns_float64_is_refused_and_the_advice_works():
    model = ebm.Model(in_the_type_of_x, np.zeros(1), [2])
    assert ebm.ratio(model, "pl", [logit(0.75)], [1]) == pytest.approx(np.array([0.75]))  # in float32
    with pytest.raises(ebm.InputError, match="jax_enable_x64"):
        fit_one_site(model)
    jax.config.update("jax_enable_x64", True)
    try:
        assert fit_one_site(model).theta == pytest.approx([logit(0.75)], abs=1e-8)
    finally:
        jax.config.update("jax_enable_x64", False)


def test_a_captured_ref_is_read_anew_by_each_fit_and_kept_by_the_last():
    scale = jax.new_ref(np.float32(1))
    model = ebm.Model(lambda theta, x: -scale[...] * theta @ x, np.zeros(1), [2])
    first = fit_one_site(model)
    scale[...] = np.float32(2)
    assert fit_one_site(model).theta == pytest.approx([logit(0.75) / 2])
    assert first.score(ROWS) == pytest.approx(np.log([0.25, 0.75]))
