import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.proportion import proportion_confint

import ebmjax as ebm
from benchmarks.calibration import latent as calibration
from ebmjax import latent
from ebmjax.errors import collected_warnings
from ebmjax.latent.inference.intervals import IntervalBasis
from tests import oracle
from tests.latent.test_fits import two_classes

CHAIN = {"h1": [0.5, 0.5], "h2": [[0.95, 0.05], [0.2, 0.8]], "x1": [[0.8, 0.15, 0.05], [0.1, 0.2, 0.7]]}


def sequences(count, length):
    return latent.sample(latent.hmm(2, 3, length), CHAIN, count).to_numpy().tolist()


def mean_coverage(trial, replicates):
    """By label, over a calibration cell's trials, where an interval that is withheld counts as a miss."""
    rng = np.random.default_rng(0)
    trials = [trial(rng) for _ in range(replicates)]
    return {label: np.nan_to_num(np.concatenate([each[label] for each in trials])).mean() for label in trials[0]}


@pytest.mark.slow
def test_a_few_short_sequences_hardly_change_the_errors_of_a_long_one():
    long = sequences(1, 3000)
    alone = latent.fit_hmm(long, 2, starts=0)
    together = latent.fit_hmm(long + sequences(40, 5), 2, starts=0)
    np.testing.assert_allclose(together.se[2:], alone.se[2:], rtol=0.15)
    assert any("inverse Hessian" in note for note in together.notes)


def test_a_few_sequences_that_hold_the_weight_have_their_own_errors():
    many = sequences(60, 100)
    heavy = latent.fit_hmm(many, 2, weights=[1] * 4 + [1e-6] * 56, starts=0)
    np.testing.assert_allclose(heavy.se[2:], latent.fit_hmm(many[:4], 2, starts=0).se[2:], rtol=0.01)


def test_a_ridge_is_singular_wherever_em_stops_on_it(set_limits):
    set_limits(information_patterns=1)  # as for a table of many columns
    counts = [42, 23, 6, 25, 6, 24, 7, 38, 1, 4, 1, 6, 2, 9, 2, 20]  # Stouffer and Toby's four items
    with collected_warnings():
        fits = [latent.fit_classes(oracle.states([2] * 4), 3, counts=counts, starts=1, seed=seed) for seed in range(4)]
    assert {fit.boundary.any() for fit in fits} == {True, False} and {fit.status for fit in fits} == {"singular"}
    assert all(np.isnan(fit.se).all() and np.isnan(fit.conf_int()).all() for fit in fits)


def test_a_model_that_no_table_identifies_is_singular_even_if_the_boundary_pins_it():
    with pytest.warns(ebm.FitWarning, match="do not determine"):
        result = latent.fit_classes([[0, 0], [1, 1]], 2, counts=[30, 20], starts=2)
    assert result.status == "singular" and result.boundary[2:].all()


def test_the_interval_is_wilsons_where_the_states_are_seen_and_walds_where_they_hide_all():
    p, trials, endless = np.array([0, 0.03, 0.5, 1]), np.full(4, 100), np.full(4, np.inf)
    seen = IntervalBasis(p, p * (1 - p) / trials, trials, endless, endless).limits(p, 0.9)
    np.testing.assert_allclose(seen.T, proportion_confint(p * trials, trials, 0.1, "wilson"), atol=1e-12)
    p = np.array([0.0015])
    hidden = IntervalBasis(p, np.array([0.009**2]), np.array([1e9]), endless[:1], endless[:1]).limits(p, 0.95)
    np.testing.assert_allclose(hidden, [[0, 0.0015 + 1.96 * 0.009]], atol=1e-6)


def test_intervals_near_and_on_the_boundary_are_short_and_are_saved(tmp_path):
    rng = np.random.default_rng(3)
    x = rng.random((1000, 6)) < calibration.NEVER_YES[rng.choice(2, 1000, p=[0.6, 0.4])]
    result = latent.fit_classes(x.astype(int), 2, starts=1)
    frame = result.to_frame()
    near = frame[frame.estimate < 0.02]
    assert near.boundary.any() and not near.boundary.all() and near.upper.between(0.003, 0.05).all()
    assert (near.lower[near.boundary] == 0).all() and frame.estimate.between(frame.lower, frame.upper).all()
    name = near.index[near.boundary][0]
    line = next(line for line in result.summary(full=True).splitlines() if line.startswith(name))
    assert line.split()[2:] == ["boundary", "0.0000", f"{near.upper[name]:.4f}"]
    result.save(tmp_path / "a.ebm")
    for again in (ebm.load(tmp_path / "a.ebm"), pickle.loads(pickle.dumps(result))):
        pd.testing.assert_frame_equal(again.to_frame(0.9), result.to_frame(0.9))
        np.testing.assert_array_equal(again.reference, result.reference)


@pytest.mark.slow
def test_intervals_cover_near_and_on_the_boundary():
    covered = mean_coverage(partial(calibration.independent_rows, 300, [0.6, 0.4], calibration.NEVER_YES), 40)
    assert 0.92 < covered["cover profiles"] < 0.995 and covered["cover rare probabilities"] > 0.92


@pytest.mark.parametrize("copies", [2, 100])
def test_copies_of_one_sequence_give_no_errors(copies):
    with pytest.warns(ebm.FitWarning, match="No variation"):
        result = latent.fit_hmm(sequences(1, 200) * copies, 2, starts=0)
    assert np.isnan(result.se).all() and np.isnan(result.conf_int()).all()


def test_clusters_that_are_copies_of_one_give_no_errors():
    with collected_warnings() as warnings:
        result = latent.fit_classes(np.tile(two_classes(200), (40, 1)), 2, clusters=np.arange(8000) // 200, starts=1)
    assert np.isnan(result.se).all() and np.isnan(result.conf_int()).all() and "No variation" in warnings[-1]


@pytest.mark.slow
def test_intervals_and_tests_hold_when_one_cluster_holds_half_of_the_rows():
    trial = partial(calibration.clustered_rows, 600, 40, 0, calibration.EVEN, calibration.PLAIN, largest=0.5)
    rates = mean_coverage(trial, 20)
    assert rates["cover profiles"] > 0.92 and rates["alarm wald"] < 0.08
