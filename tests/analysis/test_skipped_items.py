"""`check_fit` when observed answers decide which cells are missing."""

from itertools import product

import numpy as np
import pytest

import ebmjax as ebm
from benchmarks.calibration import rates, skipped_items
from ebmjax import latent
from ebmjax.latent.results.imputation import completed_sequences


@pytest.mark.slow_except("classes_fail-skip")
@pytest.mark.parametrize(
    ("trial", "rule"),
    [
        (skipped_items.classes_fail, "skip"),
        (skipped_items.classes_fail, "dropout"),
        (skipped_items.ising_fails, "skip"),
        (skipped_items.hmm_fails, "gaps"),
        (skipped_items.hmm_fails, "dropout"),
    ],
)
def test_a_true_model_passes_and_a_wrong_one_fails(trial, rule):
    assert rates(lambda rng: {"alarm": trial(rng, rule, is_true=True)}, 2)["alarm"].share == 0
    assert rates(lambda rng: {"power": trial(rng, rule, is_true=False)}, 2)["power"].share == 1


def test_the_completed_table_has_the_shares_of_the_whole_one():
    rng = np.random.default_rng(0)
    whole = skipped_items.class_rows(rng, [0.2, 0.8], 20_000)
    x = skipped_items.skipped(whole, rng, "skip")
    check = ebm.check_fit(latent.fit_classes(x, 2, starts=3))
    assert abs(np.nanmean(x[:, 1]) - whole[:, 1].mean()) > 0.05
    np.testing.assert_allclose(check.observed[check.kinds == "mean"], whole.mean(axis=0), atol=0.01)


def test_a_missing_step_is_drawn_given_the_earlier_and_the_later_ones():
    first, moves, emits = np.array([0.7, 0.3]), np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([[0.8, 0.2], [0.1, 0.9]])
    joint = np.zeros((2, 2))
    for a, b, c, d in product(range(2), repeat=4):
        path = first[a] * moves[a, b] * moves[b, c] * moves[c, d]
        joint += path * emits[a, 0] * emits[d, 1] * np.outer(emits[b], emits[c])
    x = np.tile([0, -1, -1, 1], (40_000, 1))
    completed, _ = completed_sequences({"h1": first, "h2": moves, "x1": emits}, x, np.random.default_rng(0))
    shares = np.bincount(2 * completed[:, 1] + completed[:, 2]) / len(x)
    np.testing.assert_allclose(shares, joint.ravel() / joint.sum(), atol=0.01)
