"""A y that is a pytree of arrays."""

import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import sparse

import ebmjax as ebm
from ebmjax.runtime.packed_y import YLayout

RNG = np.random.default_rng(0)
ROWS = 200
Y = {
    "words": RNG.integers(0, 3, (ROWS, 2)),
    "extra": (RNG.normal(size=(ROWS, 2, 2)), RNG.random(ROWS) < 0.5),
}
X = RNG.integers(0, 2, (ROWS, 2))
# The sites are independent, so the model is a logistic regression on these columns.
DESIGN = np.c_[np.eye(3)[Y["words"].ravel()], Y["extra"][0].reshape(-1, 2), np.repeat(Y["extra"][1], 2)]


def energy(theta, x, y):
    features, flag = y["extra"]
    assert jnp.issubdtype(y["words"].dtype, jnp.integer) and flag.dtype == bool
    return -x @ (theta[y["words"]] + features @ theta[3:5] + jnp.where(flag, theta[5], 0))


MODEL = ebm.Model(energy, np.zeros(6), [2, 2], conditional=True)


def rows_of(y, rows):
    return jax.tree.map(lambda leaf: leaf[rows], y)


@pytest.fixture(scope="module")
def fit():
    return ebm.fit(MODEL, X, y=Y)


def test_a_fit_is_the_logistic_regression(fit):
    expected = sm.Logit(X.ravel(), DESIGN).fit(disp=0)
    np.testing.assert_allclose(fit.theta, expected.params, atol=1e-6)
    probabilities = expected.predict().reshape(ROWS, 2)
    np.testing.assert_allclose(fit.marginals(Y)[..., 1], probabilities, atol=1e-6)
    np.testing.assert_array_equal(fit.predict(Y), probabilities > 0.5)
    np.testing.assert_allclose(fit.score(X, Y).sum(), expected.llf)
    np.testing.assert_allclose(ebm.marginals(MODEL, fit.theta, y=Y)[..., 1], probabilities, atol=1e-6)
    assert fit.model == MODEL
    assert ebm.fit(MODEL, X, y=Y).model.definition == fit.model.definition  # so nothing is compiled again


def test_the_pure_functions_take_traced_trees_and_single_rows():
    theta = np.linspace(-1, 1, 6, dtype=np.float32)
    expected = np.logaddexp(0, (1 - 2 * X) * (DESIGN @ theta).reshape(ROWS, 2)).mean(axis=1)
    np.testing.assert_allclose(jax.jit(lambda y: ebm.loss(MODEL, "pl", theta, X, y))(Y), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.vmap(lambda x, y: ebm.loss(MODEL, "pl", theta, x, y))(X, Y), expected, rtol=1e-5)
    sure = np.array([50.0, 50, 50, 0, 0, 0])
    assert ebm.gibbs_step(MODEL, sure, jax.random.key(0), X[0], rows_of(Y, 0)).tolist() == [1, 1]


def test_integers_survive_float32():
    y = {"hashes": np.array([[2**31 - 1, -(2**31), 2**24 + 1, -1]], np.int32)}
    layout = YLayout.of(y)
    np.testing.assert_array_equal(jax.jit(lambda y: layout.unpack(layout.pack(y)[0]))(y)["hashes"], y["hashes"][0])


class Case(NamedTuple):
    word: np.ndarray
    age: np.ndarray


def test_a_saved_or_pickled_fit_takes_the_same_tree(fit, tmp_path):
    fit.save(tmp_path / "fit.npz")
    for copy in (ebm.load(tmp_path / "fit.npz", MODEL), pickle.loads(pickle.dumps(fit))):
        np.testing.assert_array_equal(copy.score(X, Y), fit.score(X, Y))

    y = Case(Y["words"][:, 0], RNG.normal(size=ROWS))
    model = ebm.LogLinear(lambda x, y: x.sum() * jnp.array([y.word == 1, y.age]), [2, 2], y=rows_of(y, 0))
    named = ebm.fit(model, X, y=y)
    named.save(tmp_path / "named.npz")
    np.testing.assert_array_equal(ebm.load(tmp_path / "named.npz", model).score(X, y), named.score(X, y))


def test_a_sparse_y_is_the_dense_one():
    y = sparse.random(ROWS, 3, 0.5, format="csr", random_state=0)
    np.testing.assert_array_equal(ebm.fit(ebm.CRF(2, 3), X, y=y).theta, ebm.fit(ebm.CRF(2, 3), X, y=y.toarray()).theta)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ({"words": Y["words"]}, r"fitted with y\['extra'\]\[0\]"),
        (Y | {"words": Y["words"][:5]}, r"y\['words'\] has 5 rows"),
        (Y | {"words": Y["words"][:, :1]}, r"had shape \(2,\)"),
        (Y | {"words": Y["words"] + 0.5}, "type int"),
        (Y | {"words": [[0], [1, 2]]}, "pad sequences"),
        (Y | {"words": 1}, "is one number"),
        (Y["words"], "in the same form"),
        (np.zeros((ROWS, 9)), "in the same form"),  # as wide as a packed row
    ],
)
def test_another_tree_is_refused(fit, y, message):
    with pytest.raises(ebm.InputError, match=message):
        fit.score(X, y)


def test_pandas_leaves_must_have_the_rows_of_the_table(fit):
    y = Y | {"words": pd.DataFrame(Y["words"], index=np.arange(ROWS)[::-1])}
    with pytest.raises(ebm.InputError, match="row labels"):
        ebm.fit(MODEL, pd.DataFrame(X), y=y)
    with pytest.raises(ebm.InputError, match="row labels"):
        fit.score(pd.DataFrame(X), y)
    assert fit.predict(y).index.equals(y["words"].index)


def test_integers_with_missing_values_stay_integers(fit):
    is_missing = np.eye(ROWS, 2, dtype=bool)
    expected = np.where(is_missing.any(axis=1), np.nan, fit.score(X, Y))
    for words in (np.ma.array(Y["words"], mask=is_missing), pd.DataFrame(Y["words"], dtype="Int64").mask(is_missing)):
        assert YLayout.of(Y | {"words": words}) == YLayout.of(Y)
        np.testing.assert_allclose(fit.score(X, Y | {"words": words}), expected)


@pytest.mark.slow
def test_theory_takes_and_returns_the_tree(fit):
    y = rows_of(Y, slice(20))
    limit = ebm.asymptotics(MODEL, "pl", truth=(MODEL, fit.theta), y=y)
    np.testing.assert_allclose(limit.theta, fit.theta, atol=1e-6)
    influence = ebm.influence(MODEL, "pl", fit.theta, X[:20], y, population_y=y)
    jax.tree.map(np.testing.assert_array_equal, influence.y, y)


def test_scikit_learn_refuses_a_tree():
    from ebmjax.sklearn import EnergyModel

    with pytest.raises(ebm.InputError, match="X as one table"):
        EnergyModel(MODEL).fit(Y, X)
