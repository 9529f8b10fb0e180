"""Multi-label data as scikit-learn hands it over."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import make_multilabel_classification

import ebmjax as ebm
from ebmjax.sklearn import EnergyModel

FEATURES, LABELS = make_multilabel_classification(150, 3, n_classes=2, random_state=0)


@pytest.fixture(scope="module")
def dense():
    return ebm.fit("crf", LABELS, y=FEATURES, l2=1.0)


@pytest.mark.parametrize("value", [0, 1])
def test_a_label_that_training_lacks_is_predicted_and_scored(dense, value):
    labels = np.insert(LABELS, 1, value, axis=1)
    model = EnergyModel("crf", l2=1.0).fit(FEATURES, labels)
    assert model.result_.converged
    np.testing.assert_array_equal(model.predict(FEATURES), np.insert(dense.predict(FEATURES), 1, value, axis=1))
    others = dense.score(LABELS, FEATURES)
    np.testing.assert_allclose(model.score_samples(FEATURES, labels), others + np.log(150.5 / 151))
    labels[:, 1] = 1 - value
    np.testing.assert_allclose(model.score_samples(FEATURES, labels), others + np.log(0.5 / 151))


def test_a_constant_label_with_levels_stays_and_is_fitted_under_a_penalty():
    labels = np.insert(LABELS, 1, 0, axis=1)
    by_name = ebm.fit("crf", labels, y=FEATURES, l2={"*": 1.0}, levels=[0, 1])
    np.testing.assert_allclose(by_name.theta, ebm.fit(ebm.CRF(3, 3), labels, y=FEATURES, l2={"*": 1.0}).theta)


def test_sparse_and_matrix_inputs_give_the_dense_fit(dense):
    features = sparse.csr_matrix(FEATURES)
    labels = sparse.csr_matrix(LABELS)
    np.testing.assert_allclose(ebm.fit("crf", labels.todense(), y=features, l2=1.0).theta, dense.theta)
    model = EnergyModel("crf", l2=1.0).fit(features, labels)
    np.testing.assert_array_equal(model.predict(features), dense.predict(FEATURES))
    assert model.score(features, labels) == pytest.approx(dense.score(LABELS, FEATURES).mean())
