import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Binarizer, StandardScaler
from sklearn.utils import get_tags

import ebmjax as ebm
from ebmjax.sklearn import EnergyModel
from tests import oracle


@pytest.mark.slow
def test_a_grid_search_over_a_pipeline():
    x = oracle.draw_ising(4, 300, spread=1)
    pipeline = make_pipeline(Binarizer(threshold=2.5), EnergyModel())
    search = GridSearchCV(pipeline, {"energymodel__l2": [1.0, 1e4]}, cv=3).fit(5.0 * x)
    assert search.best_params_ == {"energymodel__l2": 1.0}
    assert search.best_estimator_[-1].result_.theta == pytest.approx(ebm.fit("ising", x, l2=1).theta)
    assert pickle.loads(pickle.dumps(search)).score(5.0 * x) == search.score(5.0 * x)
    assert not hasattr(clone(search.best_estimator_[-1]), "result_")


def test_a_one_label_crf_is_a_logistic_regression():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, 2))
    labels = (rng.logistic(size=200) < features @ [1, -1]).astype(int)
    ours = make_pipeline(StandardScaler(), EnergyModel("crf")).fit(features, labels[:, None])
    peer = LogisticRegression(C=np.inf, tol=1e-10).fit(features, labels)
    assert ours.transform(features) == pytest.approx(peer.predict_proba(features)[:, 1:], abs=1e-6)
    assert np.array_equal(ours.predict(features)[:, 0], peer.predict(features))


def test_a_clone_keeps_its_output_and_its_metadata_requests_and_shares_the_model():
    x, model = oracle.draw_ising(4, 300, spread=1), ebm.Ising(4)
    counts = 1 + np.arange(300) % 3
    with config_context(enable_metadata_routing=True):
        twin = clone(EnergyModel(model).set_output(transform="pandas").set_fit_request(counts=True))
        make_pipeline(twin).fit(x, counts=counts)
    assert twin.model is model
    assert twin.result_.n == counts.sum()
    assert list(twin.transform(x).columns) == ["x0=1", "x1=1", "x2=1", "x3=1"]


def test_a_refit_without_names_forgets_the_earlier_names():
    x = oracle.draw_ising(4, 300, spread=1)
    model = EnergyModel().fit(pd.DataFrame(x, columns=list("abcd")))
    assert list(model.feature_names_in_) == list("abcd")
    assert not hasattr(model.fit(x), "feature_names_in_")


def test_input_features_name_the_output_and_are_checked():
    x = np.insert(oracle.draw_ising(2, 100, spread=1), 1, 0, axis=1)
    model = EnergyModel().fit(x)
    assert list(model.get_feature_names_out(["a", "constant", "c"])) == ["a=1", "c=1"]
    with pytest.raises(ValueError, match="should have length"):
        model.get_feature_names_out(["a"])
    with pytest.raises(ValueError, match="expecting 3 features"):
        model.transform(np.hstack([x, x]))
    with pytest.raises(ValueError, match="not equal to feature_names_in_"):
        model.fit(pd.DataFrame(x, columns=list("abc"))).get_feature_names_out(list("cba"))


def test_gaps_are_allowed_and_a_prediction_keeps_a_constant_column():
    x = np.insert(oracle.draw_ising(2, 100, spread=1), 1, 0, axis=1).astype(float)
    x[0, 0] = np.nan
    model = EnergyModel().fit(x)
    assert get_tags(model).input_tags.allow_nan
    filled = model.predict(x)
    assert filled[0, 0] in (0, 1)
    np.testing.assert_array_equal(filled[1:], x[1:])


def test_whole_sample_weights_repeat_rows():
    x = oracle.draw_ising(3, 60, spread=1)
    repeats = np.arange(60) % 4
    model = EnergyModel(l2=5.0)
    repeated = ebm.fit("ising", x.repeat(repeats, axis=0), l2=5.0)
    weighted = ebm.fit("ising", x, weights=repeats, l2=5.0)
    for arguments, expected in [
        ({"sample_weight": repeats * 1.0}, repeated),
        ({"sample_weight": repeats, "counts": np.ones(60)}, repeated),
        ({"weights": repeats}, weighted),
    ]:
        result = model.fit(x, **arguments).result_
        np.testing.assert_allclose([result.theta, result.se], [expected.theta, expected.se], atol=1e-7)


@pytest.mark.parametrize("scale", [1.0001, 0.003, 70.7])
def test_fractional_sample_weights_are_not_rescaled_and_have_the_errors_of_sampling_weights(scale):
    x = oracle.draw_ising(3, 60, spread=1)
    repeats = 1 + np.arange(60) % 4
    penalised = EnergyModel(l2=5.0 * scale).fit(x, sample_weight=repeats * scale).result_
    np.testing.assert_allclose(penalised.theta, ebm.fit("ising", x.repeat(repeats, axis=0), l2=5.0).theta, atol=1e-5)
    plain = EnergyModel().fit(x, sample_weight=repeats * scale).result_
    np.testing.assert_allclose(plain.se, ebm.fit("ising", x, weights=repeats).se, rtol=1e-5)


def test_filled_rows_come_in_the_order_of_the_columns_given():
    table = pd.DataFrame(oracle.draw_ising(3, 60, spread=1), columns=list("abc"))
    reordered = table[list("cab")]
    np.testing.assert_array_equal(EnergyModel(l2=5.0).fit(table).predict(reordered), reordered)
