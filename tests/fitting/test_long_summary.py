"""The summary of a model with many weights."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ebmjax as ebm


@pytest.mark.filterwarnings("ignore::ebmjax.FitWarning")
def test_each_leaf_gets_a_line(set_limits):
    set_limits(affordable_hessian_parameters=0, cheap_hessian_work=0)
    rng = np.random.default_rng(0)
    start = {"hidden": rng.normal(size=(4, 300)), "out": rng.normal(size=300) / 20, "scale": 1.0}
    model = ebm.Model(lambda p, x: p["scale"] * jnp.tanh(x @ p["hidden"]) @ p["out"], start, [2] * 4)
    fit = ebm.fit(model, rng.integers(0, 2, (50, 4)), optimizer=optax.sgd(1e-3), max_steps=1, covariance=False)
    lines = {line.split()[0]: line for line in fit.summary(se=False).split("\n") if line}
    hidden = fit.params["hidden"]
    figures = [f"{value:.4f}" for value in (hidden.mean(), hidden.std(), hidden.min(), hidden.max())]
    assert lines["hidden"].split()[1:] == ["4", "×", "300", *figures]
    assert f"{fit.params['scale']:.4f}" in lines["scale"]
    assert len(lines) < 20
    assert "hidden[3,299]" in fit.summary(se=False, full=True)
