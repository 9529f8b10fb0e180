"""A class regression's covariates, and the pure samplers' arguments, follow their pandas labels."""

import jax
import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm


def test_covariates_in_another_row_order_are_refused():
    rng = np.random.default_rng(0)
    y = pd.DataFrame({"age": rng.normal(size=300)})
    is_first = rng.logistic(size=300) < y["age"].to_numpy()
    table = pd.DataFrame((rng.random((300, 4)) < 0.15) ^ is_first[:, None], columns=list("abcd"))
    fit = ebm.latent.fit_classes(table, 2, y=y, starts=1)
    np.testing.assert_array_equal(fit.posteriors(table, y), fit.posteriors(table, y.to_numpy()))
    with pytest.raises(ebm.InputError, match="different row labels"):
        fit.posteriors(table, y.sort_values("age"))


def test_a_gibbs_step_takes_a_row_by_name():
    model = ebm.Ising(["a", "b"])
    x = pd.Series({"b": 1, "a": 0})
    clamped = pd.Series({"b": True, "a": False})
    assert ebm.gibbs_step(model, [30.0, -30.0, 0.0], jax.random.key(0), x, clamped=clamped).tolist() == [1, 1]
