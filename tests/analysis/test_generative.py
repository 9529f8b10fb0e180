"""Generative fits of a family, their check, and fits that miss their own means."""

import pickle

import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from tests import oracle

LETTERS = np.array(list("-ACGU"))
PAIRS = [(k, 39 - k) for k in range(10)]


def family(n, seed=0):
    """A hairpin: ten pairs of columns are mostly complementary, and the others are independent."""
    rng = np.random.default_rng(seed)
    x = rng.choice(5, (n, 40), p=[0.04, 0.3, 0.3, 0.18, 0.18])
    for i, j in PAIRS:
        x[:, j] = np.where(rng.random(n) < 0.9, -x[:, i] % 5, x[:, j])
    return ["".join(row) for row in LETTERS[x]]


def paired(sequences):
    x = np.searchsorted(LETTERS, [list(text) for text in sequences])
    return np.mean([x[:, j] == -x[:, i] % 5 for i, j in PAIRS])


FAMILY = family(600)


@pytest.fixture(scope="module")
def fitted():
    return ebm.contacts(FAMILY, estimator=ebm.SML(chains=256), held_out=0.2)


@pytest.mark.optimised
@pytest.mark.slow
def test_draws_have_the_family_s_pairs_and_are_new(fitted, tmp_path):
    assert fitted.converged and np.isnan(fitted.fit.se).all()
    assert {(i - 1, j - 1) for i, j in fitted.to_frame().head(10)[["i", "j"]].to_numpy()} == set(PAIRS)
    fitted.save(tmp_path / "family.ebm")
    loaded = ebm.load(tmp_path / "family.ebm")
    draws = loaded.sample(1000, sweeps=200)
    assert draws == fitted.sample(1000, sweeps=200) and not set(draws) & set(FAMILY)
    assert paired(draws) == pytest.approx(paired(FAMILY), abs=0.07)

    check = loaded.check(FAMILY, draws)
    assert (
        "copies it" not in check.summary()
        and np.count_nonzero(loaded.held_out) == 120
        and not loaded.counts @ loaded.held_out
    )
    assert check.to_frame().loc["draws", "distance"] == pytest.approx(
        check.to_frame().loc["held out", "distance"], abs=0.05
    )
    ebm.plot.family_check(check, tmp_path / "check.png")


def test_the_check_s_figures_are_those_of_plain_numpy_and_copying_shows():
    result = ebm.contacts(FAMILY[:200], held_out=0.1)
    draws = family(300, seed=1)
    check, is_fitted = result.check(FAMILY[:200], draws), result.counts > 0
    natural, drawn = (np.array([list(text) for text in own]) for own in (np.array(FAMILY[:200])[is_fitted], draws))
    column = np.arange(200) // 5
    pairs = [
        np.cov((x[..., None] == LETTERS).reshape(len(x), -1).T)[column[:, None] < column] for x in (natural, drawn)
    ]
    assert check.correlations["two-point"]["draws"] == pytest.approx(np.corrcoef(*pairs)[0, 1], abs=1e-5)
    np.testing.assert_allclose(check.distances["draws"], (drawn[:, None] != natural).mean(axis=2).min(axis=1))
    copied = result.check(FAMILY[:200], ["".join(row) for row in natural])
    assert "copies it" in copied.summary() and copied.to_frame().loc["draws", "copies"] == 1
    assert copied.correlations["three-point"]["draws"] == pytest.approx(1)
    with pytest.raises(ebm.InputError, match="Give the same one"):
        result.check(FAMILY[:100])

    # The same model on states starts where this one ended.
    states = np.searchsorted(LETTERS, natural)
    options = {"l2": {"fields": 0.01, "couplings": 7.8}, "tol": 1.0, "covariance": False}
    again = ebm.fit(ebm.Potts([5] * 40, gauge="full"), states, init=result, **options)
    assert again.steps == 0 and again.objective == pytest.approx(result.fit.objective)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": "rm"}, "pl, sml"),
        ({"estimator": "sml", "gaps": "ignore"}, "gap must"),
        ({"held_out": 2}, "share"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.contacts(FAMILY, **options)


@pytest.mark.slow
@pytest.mark.parametrize("refit", [False, True])
def test_a_lasso_that_misses_its_means_warns_and_the_remedy_works(shared, tmp_path, refit):
    table = pd.read_csv(shared / "data" / "adhd_items.csv")
    lasso = ebm.fit("ising", table, ebm.Lasso("nodewise", refit=refit))
    lasso.save(tmp_path / "fit")
    for fit in (lasso, ebm.load(tmp_path / "fit"), pickle.loads(pickle.dumps(lasso))):
        with pytest.warns(ebm.FitWarning, match="misses its own table's means.*refit='sml'"):
            fit.sample(5)
    mended = ebm.fit("ising", table, ebm.Lasso("nodewise", refit="sml" if refit else "ml"))
    assert mended.converged and (mended.left_out == lasso.left_out).all() and not mended.theta[mended.left_out].any()
    np.testing.assert_allclose(mended.sample(20_000).mean(), table.mean(), atol=0.02)


@pytest.mark.slow
def test_a_refit_by_the_likelihood_is_that_estimator_s_fit(tmp_path):
    x = oracle.draw_ising(4, 500)
    refitted = ebm.fit("ising", x, ebm.Lasso(select=None, refit="ml"), l1=20)
    direct = ebm.fit("ising", x, "ml", fixed=refitted.left_out)
    refitted.save(tmp_path / "fit")
    assert refitted.left_out.any() and ebm.load(tmp_path / "fit").estimator is direct.estimator
    np.testing.assert_allclose(ebm.information_criteria(refitted), ebm.information_criteria(direct), rtol=1e-6)


@pytest.mark.slow
def test_a_sound_fit_to_cells_that_are_missing_at_random_is_not_accused():
    x = ebm.sample(ebm.Ising(2), [-1, -1, 3], 4000).astype(float)
    x[(x[:, 0] == 1) & (np.arange(4000) % 5 > 0), 1] = np.nan
    drawn = ebm.fit("ising", x, "ml", missing="marginalize").sample(4000)
    assert drawn["x1"].mean() - np.nanmean(x[:, 1]) > 0.1
