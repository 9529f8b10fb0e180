"""The example in `BuiltIn`'s docstring is all that a new built-in model needs."""

import inspect
import textwrap

import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.models.builtin import base
from ebmjax.models.definition import Definition


@pytest.fixture
def _parity():
    example = inspect.getdoc(base.BuiltIn).partition("three classes:")[2].partition("Then import")[0]
    exec(textwrap.dedent(example), vars(base) | {"Definition": Definition})
    yield
    del base.BUILT_IN["parity"]


@pytest.mark.usefixtures("_parity")
def test_the_example_can_be_fitted_by_name_saved_and_loaded(tmp_path):
    x = np.random.default_rng(0).integers(0, 2, (300, 3))
    fit = ebm.fit("parity", x, "ml")
    fit.save(tmp_path / "fit")
    loaded = ebm.load(tmp_path / "fit")
    assert loaded.names == ("parity", "x0", "x1", "x2")
    np.testing.assert_allclose(loaded.marginals()[:, 1], x.mean(axis=0), atol=1e-6)


@pytest.mark.parametrize("params", [{"fields": np.zeros(2), "couplings": 0.0}, (0.0, {"b": 0.0, "a": 0.0})])
def test_a_dict_of_parameters_is_refused_since_jax_would_reorder_it(params):
    with pytest.raises(TypeError, match="NamedTuple"):
        Definition(params, [2, 2])
