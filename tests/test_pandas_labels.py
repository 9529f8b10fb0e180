"""A Series or a DataFrame in another order gives what the array in the model's order gives, or is refused."""

import jax
import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from tests import oracle

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(oracle.draw_ising(3, 300, spread=1), np.arange(300) + 1000, list("abc"))
Y = pd.DataFrame(RNG.normal(size=(300, 2)), TABLE.index, ["age", "income"])
ISING = ebm.Ising(list("abc"))
THETA = pd.Series([0.5, -1.0, 0.2, 1.5, -0.7, 0.1], ISING.names)


def backwards(values):
    """With its last axis reversed."""
    return values.iloc[::-1] if values.ndim == 1 else values.iloc[:, ::-1]


@pytest.fixture(scope="module")
def ising():
    return ebm.fit("ising", TABLE)


@pytest.fixture(scope="module")
def crf():
    return ebm.fit("crf", TABLE, y=Y)


def test_a_hypothesis_goes_by_name(ising):
    expected = ebm.wald(ising, {"a:b": 1, "c": -2})
    partial = pd.Series({"a:b": 1, "c": -2})
    whole = backwards(partial.reindex(ising.names, fill_value=0))
    for hypothesis in (partial, whole, [whole], whole.to_frame().T, pd.Series([0, 0, -2, 1, 0, 0])):
        assert ebm.wald(ising, hypothesis).p == pytest.approx(expected.p)
        assert ebm.contrasts(ising, hypothesis).theta == pytest.approx([ising.theta[3] - 2 * ising.theta[2]])
    assert ebm.wald(ising, pd.Series(["a:b", "c"], [7, 3])).df == 2


def test_the_values_of_a_hypothesis_go_by_name(ising):
    estimates = backwards(pd.Series(ising.theta, ising.names))
    assert ebm.wald(ising, "couplings", estimates).statistic == pytest.approx(0)
    rows = pd.DataFrame(np.eye(2), ["first", "second"], ["a", "b"])
    value = pd.Series({"second": estimates["b"], "first": estimates["a"]})
    assert ebm.wald(ising, rows, value).statistic == pytest.approx(0)


def test_the_settings_of_a_fit_go_by_name():
    is_edge = backwards(pd.Series(THETA.index == "a:b", THETA.index))
    fit = ebm.fit(ISING, TABLE, fixed=is_edge, init=backwards(THETA), l2=pd.Series({"c": 2.0, "b": 1.0}))
    assert fit.fixed.tolist() == [False, False, False, True, False, False]
    assert fit.theta[3] == THETA["a:b"]
    assert fit.l2.tolist() == [0, 1, 2, 0, 0, 0]
    strengths = pd.Series({"b:c": 3.0, "a:c": 2.0, "a:b": 1.0})
    assert ebm.fit(ISING, TABLE, l1={"couplings": strengths}).l1.tolist() == [0, 0, 0, 1, 2, 3]


OF_PARAMETERS = {
    "flatten": ISING.flatten,
    "unflatten": lambda theta: ISING.unflatten(theta).couplings,
    "sample": lambda theta: ebm.sample(ISING, theta, 50),
    "log_partition": lambda theta: ebm.log_partition(ISING, params=theta).value,
    "asymptotics": lambda theta: ebm.asymptotics(ISING, "pl", theta).log_det,
    "simulate": lambda theta: ebm.simulate(ISING, "pl", theta, 200, datasets=4).to_frame().select_dtypes(float),
    "truth": lambda theta: ebm.asymptotics(ISING, "pl", truth=(ISING, theta)).theta,
    "criterion": lambda theta: ebm.criterion(ISING, "pl", theta, TABLE),
    "solve": lambda l2: ebm.solve(ISING, "pl", ISING.params, TABLE, l2=abs(l2)).theta,
    "gibbs_step": lambda theta: ebm.gibbs_step(ISING, theta, jax.random.key(0), np.ones(3)),
}


@pytest.mark.slow_except("*flatten*", "*sample*", "*log_partition*", "*criterion*")
@pytest.mark.parametrize("name", OF_PARAMETERS)
def test_parameters_go_by_name(name):
    function = OF_PARAMETERS[name]
    np.testing.assert_allclose(function(backwards(THETA)), function(THETA.to_numpy()), rtol=1e-6)
    with pytest.raises(ebm.InputError, match=r"lacks a:b|no parameter 'typo'"):
        function(THETA.rename({"a:b": "typo"}))


def test_a_leaf_and_a_sweep_go_by_name():
    params = ISING.params._replace(fields=backwards(THETA[:3]))
    assert ISING.flatten(params)[:3].tolist() == THETA[:3].tolist()
    thetas = THETA.to_frame().T
    assert ebm.sweep(ISING, "ml", backwards(thetas)).theta.tolist() == thetas.to_numpy().tolist()


OF_STATES_AND_Y = {
    "log_odds": lambda fit, x, y: ebm.log_odds(fit.model, "pl", fit.params, x, y),
    "marginals": lambda fit, x, y: ebm.marginals(fit.model, fit.params, y=y, clamp=2 * x - 1),
    "score": lambda fit, x, y: fit.score(x, y),
    "conditionals": lambda fit, x, y: fit.conditionals(x, y),
    "predict": lambda fit, x, y: fit.predict(y, clamp=x),
    "predictability": ebm.predictability,
}


@pytest.mark.parametrize("name", OF_STATES_AND_Y)
def test_columns_go_by_name_and_rows_must_agree(crf, name):
    function = OF_STATES_AND_Y[name]
    expected = function(crf, TABLE[:20], Y[:20].to_numpy())
    np.testing.assert_allclose(function(crf, backwards(TABLE[:20]), backwards(Y[:20])), expected)
    with pytest.raises(ebm.InputError, match="different row labels"):
        function(crf, TABLE[:20], Y[:20].sort_values("age"))
    with pytest.raises(ebm.InputError, match="income"):
        function(crf, TABLE[:20], Y[:20].rename(columns={"income": "wealth"}))


def test_one_row_goes_by_name(crf):
    x, y = TABLE.iloc[3], Y.iloc[3]
    expected = ebm.log_odds(crf.model, "pl", crf.params, x.to_numpy(), y.to_numpy())
    np.testing.assert_allclose(ebm.log_odds(crf.model, "pl", crf.params, backwards(x), backwards(y)), expected)


def test_states_are_decoded_and_activated_by_name(ising):
    np.testing.assert_array_equal(ising.decode(backwards(TABLE)), TABLE)
    rbm = ebm.RBM(list("abc"), 2)
    params = rbm.unflatten(RNG.normal(size=rbm.size))
    expected = rbm.hidden_probabilities(params, TABLE.to_numpy())
    np.testing.assert_array_equal(rbm.hidden_probabilities(params, backwards(TABLE)), expected)


def test_one_covariate_must_have_the_fits_name_and_the_tables_rows():
    fit = ebm.fit("crf", TABLE.join(Y["age"]), y="age")
    np.testing.assert_array_equal(fit.score(TABLE, Y["age"]), fit.score(TABLE.join(Y["age"])))
    with pytest.raises(ebm.InputError, match="lacks age"):
        fit.score(TABLE, Y["income"])
    for y in (Y["age"].sort_values(), {"age": Y["age"].sort_values()}):
        with pytest.raises(ebm.InputError, match="different row labels"):
            fit.score(TABLE, y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: ebm.wald(fit, pd.Series({"a:d": 1})), "has a:d"),
        (lambda fit: ebm.wald(fit, pd.Series([1, -1], ["a", "a"])), "more than once"),
        (lambda fit: ebm.sample(ISING, pd.Series(fit.theta).sort_values(), 1), "lacks a"),
        (lambda fit: ebm.fit(ISING, TABLE, l2=abs(THETA).to_frame()), "pandas labels"),
        (lambda fit: ebm.asymptotics(ISING, "pl", truth=TABLE.value_counts()), "pandas labels"),
        (lambda fit: ebm.criterion(ISING, "pl", THETA, TABLE, counts=abs(Y["age"]).sort_values()), "row labels"),
        (lambda fit: ebm.solve(ISING, "pl", THETA, TABLE, weights=abs(Y["age"]).sort_values()), "row labels"),
        (lambda fit: ebm.Model(lambda p, x: p["b"] * x.sum(), {"a": THETA, "b": 0.0}, [2]), "pandas object"),
    ],
)
def test_labels_that_cannot_be_aligned_are_refused(ising, call, message):
    with pytest.raises(ebm.InputError, match=message):
        call(ising)


def test_a_series_of_values_holds_its_parameters():
    held = {"b:c": 0.5, "a": 0.0}
    expected = ebm.fit("ising", TABLE, fixed=held).theta
    assert ebm.fit("ising", TABLE, fixed=pd.Series(held)).theta == pytest.approx(expected)


def test_numbered_columns_out_of_order_are_matched_or_refused():
    in_order = pd.DataFrame(TABLE.to_numpy())
    shuffled = in_order[[2, 0, 1]]
    expected = ebm.fit("ising", TABLE).score(TABLE)
    for fitted in (in_order, shuffled):
        fit = ebm.fit("ising", fitted)
        for scored in (in_order, shuffled, fitted.to_numpy()):
            assert fit.score(scored) == pytest.approx(expected)
    with pytest.raises(ebm.InputError, match="numbered out of order"):
        ebm.loss(ebm.Ising(3), "pl", THETA.to_numpy(), shuffled)


def test_predictions_and_draws_keep_the_labels_of_their_rows(ising, crf):
    rows = [1007, 1002, 1005]
    pd.testing.assert_frame_equal(crf.predict(Y.loc[rows]), crf.predict(Y).loc[rows])
    pd.testing.assert_frame_equal(ising.predict(clamp=TABLE.loc[rows]), TABLE.loc[rows], check_dtype=False)
    assert list(crf.sample(y=Y.loc[rows]).index) == rows
    assert list(crf.sample(2, y=Y.loc[[1007]]).index) == [0, 1]
