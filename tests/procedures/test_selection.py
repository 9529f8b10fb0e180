import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import ebmjax as ebm
from ebmjax.inference.resampling_schemes import fold_weights
from tests import oracle

CHAIN = np.array([0, 4, 7, 9]) + 5


@pytest.fixture(scope="module")
def chain():
    theta = np.zeros(15)
    theta[:5], theta[CHAIN] = -0.5, [1.2, -1.2, 1, 1.5]
    return oracle.distribution(lambda x: -oracle.ising_features(x) @ theta, [2] * 5)


@pytest.fixture(scope="module")
def x(chain):
    return np.random.default_rng(0).choice(chain[0], 1500, p=chain[1])


def pl_slope(x, theta):
    design = np.stack([oracle.ising_features(x | e) - oracle.ising_features(x & ~e) for e in np.eye(5, dtype=int)], 1)
    return np.einsum("nd,ndp->p", x - 1 / (1 + np.exp(-design @ theta)), design)


def test_a_lasso_meets_its_optimality_conditions_with_exact_zeros(x):
    fit = ebm.fit("ising", x, l1=25)
    slope, zero = pl_slope(x, fit.theta), fit.theta == 0
    assert 0 < zero.sum() < 10
    assert abs(slope[zero]).max() < 25
    assert slope[~zero] == pytest.approx((25 * np.sign(fit.theta) * (np.arange(15) >= 5))[~zero], abs=1e-4)
    assert np.array_equal(fit.left_out, zero) and (fit.se > 0).all()
    assert "errors of the debiased estimates" in fit.summary()


def test_nodewise_rules_join_scikit_learns_regressions(x):
    slopes = np.zeros((5, 5))
    for i in range(5):
        peer = LogisticRegression(C=1 / 12, l1_ratio=1, solver="saga", tol=1e-10, max_iter=10_000, random_state=0)
        slopes[i, np.arange(5) != i] = peer.fit(np.delete(x, i, 1), x[:, i]).coef_[0]
    first, second = slopes[np.triu_indices(5, 1)], slopes.T[np.triu_indices(5, 1)]
    assert ((first == 0) != (second == 0)).any()
    for rule, kept in [("and", first * second != 0), ("or", True)]:
        fit = ebm.fit("ising", x, ebm.Lasso("nodewise", select=None, rule=rule), l1=24)
        assert fit.theta[5:] == pytest.approx((first + second) / 2 * kept, abs=1e-6)


@pytest.mark.parametrize(("estimator", "select"), [("pl", "ebic"), ("pl", "cv-1se"), ("nodewise", "ebic")])
def test_selection_finds_the_chain_and_a_refit_is_the_fit_on_it(chain, estimator, select, tmp_path):
    x = np.repeat(chain[0], np.rint(1500 * chain[1]).astype(int), axis=0)
    fit = ebm.fit("ising", x, ebm.Lasso(estimator, select=select, refit=True, folds=5))
    assert np.flatnonzero(fit.theta[5:]).tolist() == (CHAIN - 5).tolist()
    if estimator == "pl":
        assert fit.theta == pytest.approx(oracle.ising_pl(x, free=~fit.left_out)[0], abs=1e-7)
        # The errors do not take the graph as known, so they are those of all the edges.
        assert fit.cov == pytest.approx(oracle.ising_pl(x)[1], abs=1e-5)
    fit.save(tmp_path / "fit")
    again = ebm.load(tmp_path / "fit")
    assert again.summary() == fit.summary()
    assert again.path.to_frame().equals(fit.path.to_frame())


@pytest.mark.slow
def test_a_potts_edge_is_kept_or_dropped_whole():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 3, (800, 3))
    x[:, 1] = np.where(rng.random(800) < 0.5, x[:, 0], x[:, 1])
    fit = ebm.fit("potts", x, ebm.Lasso())
    assert (fit.theta[6:].reshape(3, 4) != 0).sum(axis=1).tolist() == [4, 0, 0]
    assert (ebm.edges(fit).weight > 0).tolist() == [True, False, False]


def test_folds_keep_clusters_whole_and_time_contiguous():
    x, y = np.arange(120)[:, None] % 2, np.arange(120.0)

    def folds(**design):
        table = ebm.fit("crf", x, y=y, **design).recipe.problem.table
        return fold_weights(table, 4, np.random.default_rng(0))[:, table.unique_rows[1]].argmax(axis=0)

    assert folds(lags=2).tolist() == np.repeat(range(4), 30).tolist()
    assert not np.ptp(folds(clusters=np.arange(120) // 3).reshape(40, 3), axis=1).any()


def test_the_default_nodewise_network_is_isingfits(shared):
    reference = pd.read_csv(shared / "reference" / "adhd_ising.csv").isingfit.to_numpy()
    fit = ebm.fit("ising", shared / "data" / "adhd_items.csv", ebm.Lasso("nodewise"))
    assert np.count_nonzero(reference[18:]) == 70
    assert np.array_equal(fit.theta != 0, reference != 0)
    assert fit.theta == pytest.approx(reference, abs=0.005)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": "aic"}, "ebic"),
        ({"rule": "xor"}, "rule"),
        ({"gamma": -1}, "gamma"),
        ({"estimator": "sml"}, "Use pl"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.Lasso(**options)
