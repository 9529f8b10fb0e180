"""The routes that large models and GPUs take, run on small tables and on any device, against independent answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.engine.loops import HostLoop, NoCheckpoint
from ebmjax.models import regression
from ebmjax.models.shortcuts.products import indicator_product
from ebmjax.runtime import programs
from tests import oracle

X = oracle.draw_ising(5, 600)
LEVELS = np.random.default_rng(0).integers(0, [3, 2, 4], (500, 3))
LEVELS[:150, 2] = LEVELS[:150, 0]


@pytest.fixture
def as_if_large(monkeypatch, set_limits):
    def switch():
        set_limits(large_model_parameters=0)
        monkeypatch.setattr(regression, "has_tensor_cores", lambda: True)
        set_limits(device_inverse_parameters=0)
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    yield switch
    jax.clear_caches()  # programs keep the chunk sizes of the backend that they were traced for


def test_indicator_products_and_their_derivatives_have_the_accuracy_of_float32():
    rng = np.random.default_rng(0)
    z = rng.integers(0, 2, (300, 40)).astype(np.float32)
    w, v = rng.normal(size=(2, 30, 40)).astype(np.float32)

    def total(w):
        return jnp.sin(jax.vmap(indicator_product, (None, 0))(w, z)).sum()

    t, along = z @ w.T.astype(float), z @ v.T.astype(float)
    found = [jax.vmap(indicator_product, (None, 0))(w, z), *jax.jvp(jax.grad(total), (w,), (v,))]
    for ours, exact in zip(found, [t, np.cos(t).T @ z, (-np.sin(t) * along).T @ z], strict=True):
        assert np.linalg.norm(ours - exact) < 1e-6 * np.linalg.norm(exact)  # two terms would give about 3e-6


@pytest.mark.slow_except("float32")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_fit_and_its_errors_on_the_device_are_numpys(as_if_large, dtype):
    expected = ebm.fit("ising", X)
    as_if_large()
    fit = ebm.fit("ising", X, optimizer="lbfgs", tol=1e-6 if dtype == "float64" else None, dtype=dtype)
    theta, cov = oracle.ising_pl(X)
    close = 1e-5 if dtype == "float64" else 2e-3
    assert isinstance(fit.errors.sandwich.fitted.factor.stored_inverse, jax.Array)
    assert isinstance(fit.errors.sandwich.meat.matrix, jax.Array)
    assert fit.errors.sandwich.fitted.objective.m.model.definition.uses_tensor_cores == (dtype == "float32")
    assert abs((fit.theta - theta) / fit.se).max() < close
    assert fit.se == pytest.approx(np.sqrt(cov.diagonal()), rel=close)
    assert fit.cov == pytest.approx(cov, abs=close * cov.max())
    assert np.array(fit.reference) == pytest.approx(np.array(expected.reference), rel=close)
    assert (fit.H.dtype, fit.J.dtype, fit.cov.dtype) == (np.float64,) * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "x", "options"),
    [
        ("potts", LEVELS, {"l2": 1, "fixed": {"x0=1": 0.2}, "weights": 1 + np.arange(500) % 3, "small_sample": True}),
        ("potts", LEVELS, {"l2": {"fields": 0.1, "couplings": 1}, "model_options": {"gauge": "full"}}),
        ("ordinal", LEVELS, {"clusters": np.arange(500) // 5, "estimator": "nodewise"}),
        ("ising", X, {"model_options": {"tied": "fields"}, "estimator": "rm"}),
        ("crf", X[:, :3], {"y": 100 + np.random.default_rng(1).normal(size=(600, 2))}),
    ],
    ids=["penalised", "full gauge", "nodewise", "tied", "crf"],
)
def test_the_device_conditions_and_inverts_as_the_host_does(as_if_large, model, x, options):
    options = {"optimizer": "lbfgs", "tol": 1e-6, **options}
    expected = ebm.fit(model, x, **options)
    intervals = expected.conf_int()
    as_if_large()
    fit = ebm.fit(model, x, **options)
    assert fit.converged
    assert abs(fit.evaluations - expected.evaluations) <= 2
    assert fit.conf_int() == pytest.approx(intervals, rel=1e-4, abs=1e-5)


def test_the_device_finds_empty_cells_and_flat_directions(as_if_large):
    x = X.copy()
    x[x[:, 0] == 1, 3] = 0
    as_if_large()
    with pytest.warns(ebm.FitWarning, match="no row has x0 = 1 with x3 = 1"):
        fit = ebm.fit("ising", x, optimizer="lbfgs")
    assert fit.status == "unbounded"
    assert np.array(fit.names)[np.isnan(fit.se)].tolist() == ["x0:x3"]


def test_a_solver_takes_several_steps_a_visit_and_ends_at_the_same_numbers(set_limits):
    class Visits(list, NoCheckpoint):
        def keep(self, state):
            self.append(int(state.steps))

    recipe = ebm.fit("ising", X, optimizer="lbfgs").recipe
    fits = []
    for interval in (0, 1e6):
        set_limits(visit_seconds=interval)
        visits = Visits()
        fits.append(recipe.run(HostLoop(checkpoint=visits))[0])
        assert len(visits) == (3 if interval else fits[0].steps + 1)
    assert fits[0].theta.tolist() == fits[1].theta.tolist()


def test_compiler_options_reach_only_an_outermost_program_on_a_gpu(monkeypatch):
    double = programs.program(lambda a: 2 * a, gpu_options={"no_such_option": True})
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert double(1) == 2
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert jax.jit(double)(2) == 4
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        double(3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["exact", "gibbs"])
def test_tables_fitted_together_are_fitted_as_they_are_in_turn(monkeypatch, method):
    results = []
    for platform in ("cpu", "gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda platform=platform: platform)
        results.append(
            ebm.simulate(ebm.Ising(3), "pl", [0, -1, 0, 1, 0, 1], 30, datasets=70, method=method, draws=4096)
        )
    assert 0 < results[0].failed.item() < 60
    assert results[0].status.tolist() == results[1].status.tolist()
    assert results[1].theta == pytest.approx(results[0].theta, abs=1e-8, nan_ok=True)
    assert results[1].se == pytest.approx(results[0].se, rel=1e-8, nan_ok=True)
