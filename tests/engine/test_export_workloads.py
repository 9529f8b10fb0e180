"""Whole calls take an accelerator's routes on the CPU, and every program that they run is exported for that device."""

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import optax
import pytest

import ebmjax as ebm
from ebmjax.models import regression
from ebmjax.runtime import programs
from ebmjax.runtime.host import is_under_trace
from tests import oracle

X = oracle.draw_ising(6, 300)


def protein():
    x = np.random.default_rng(0).integers(0, 20, (50, 20))
    assert ebm.contacts(["".join("ACDEFGHIKLMNPQRSTVWY"[state] for state in row) for row in x]).converged


def neural_energy():
    start = {"w": np.random.default_rng(0).normal(0, 0.3, (6, 4)), "v": np.ones(4)}
    model = ebm.Model(lambda p, x: jnp.tanh(x @ p["w"]) @ p["v"], start, [2] * 6)
    kernel = ebm.kernels.langevin()
    fit = ebm.fit(model, X, "sml", optimizer=optax.adam(0.01), validation=0.2, max_steps=20, kernel=kernel)
    annealed = fit.log_partition(method="ais", steps=50, kernel=kernel)
    assert annealed.value == pytest.approx(fit.log_partition().value, abs=0.1)


def eliminated_chain():
    model = ebm.Ising(40, graph=nx.path_graph(40), tied=True)
    fit = ebm.fit(model, ebm.sample(model, [-0.5, 0.8], 100), "ml")
    assert (abs(fit.theta - [-0.5, 0.8]) < 4 * fit.se).all()


def one_image():
    def energy(p, x):
        image = x.reshape(8, 8)
        return -p[0] * x.sum() - p[1] * (image * (jnp.roll(image, 1, 0) + jnp.roll(image, 1, 1))).sum()

    fit = ebm.fit(ebm.Model(energy, np.zeros(2), [2] * 64), np.random.default_rng(0).integers(0, 2, (1, 64)), "sml")
    assert (abs(fit.theta) < 4 * fit.se).all()


def study():
    thetas = np.random.default_rng(0).normal(0, 0.3, (2, 6))
    assert np.isfinite(ebm.simulate(ebm.Ising(3), ["pl", "nodewise"], thetas, 300, datasets=8).rmse).all()


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "platform"), [("gpu", "cuda"), ("tpu", "tpu")])
@pytest.mark.parametrize("work", [protein, neural_energy, eliminated_chain, one_image, study])
def test_every_program_lowers_for_the_device(monkeypatch, set_limits, work, backend, platform):
    texts = {}

    def exporting(plain, for_gpu):
        def run(*arguments, **keywords):
            if plain not in texts and not is_under_trace():
                texts[plain] = jax.export.export(plain, platforms=[platform])(*arguments, **keywords).mlir_module()
            return plain(*arguments, **keywords)

        return run

    set_limits(large_model_parameters=1000, packed_history_parameters=1000)
    monkeypatch.setattr(programs, "_chosen", exporting)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(regression, "has_tensor_cores", lambda: backend == "gpu")
    try:
        work()
    finally:
        jax.clear_caches()  # Programs keep the chunk sizes of the backend that they were traced for.
    assert texts
    for function, text in texts.items():
        assert "python_cpu_callback" not in text and "python_gpu_callback" not in text, function
        assert backend == "gpu" or "f64" not in text, function
