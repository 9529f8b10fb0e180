"""Later estimators that are ours under other names, each written in NumPy as its source defines it."""

import numpy as np
import pytest

import ebmjax as ebm
from tests import oracle

SIZES = [2, 3, 4]
STATES = oracle.states(SIZES)
IS_NEIGHBOR = (STATES[:, None] != STATES).sum(axis=2) == 1
RNG = np.random.default_rng(0)
DATA = RNG.dirichlet(np.ones(len(STATES)))


def ratios(p):
    """p(y)/p(x), with a row for each x."""
    return p / p[:, None]


def concrete_score_matching(p):
    return DATA @ np.sum((ratios(p) - ratios(DATA)) ** 2, axis=1, where=IS_NEIGHBOR)


def score_entropy(p):
    return DATA @ np.sum(ratios(p) - ratios(DATA) * np.log(ratios(p)), axis=1, where=IS_NEIGHBOR)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("divergence", "estimator"),
    [
        (concrete_score_matching, "gsm"),
        (
            score_entropy,
            ebm.Estimator(ebm.neighborhoods.flips(), ebm.Transfer.from_log_odds(lambda t: t - 1 / np.e**t)),
        ),
    ],
)
def test_divergences_between_ratios_differ_from_our_criteria_by_a_constant(divergence, estimator):
    model, sums = ebm.Model(lambda p, x: -p[*x.astype(int)], np.zeros(SIZES), SIZES), []
    for logits in RNG.normal(0, 0.5, (3, *SIZES)):
        ours = 6 * ebm.criterion(model, estimator, logits, STATES, counts=DATA)
        sums.append(divergence(np.exp(logits.ravel())) + ours)
    assert np.ptp(sums) < 1e-9


@pytest.mark.usefixtures("x64")
def test_on_binary_sites_the_discrete_fisher_divergence_is_gsm_and_interaction_screening_is_mpf():
    x, model = oracle.draw_ising(4, 50), ebm.Ising(4)
    spins, fields, couplings = 2 * x - 1, RNG.normal(size=4), np.triu(RNG.normal(size=(4, 4)), 1)
    couplings += couplings.T
    theta = np.append(2 * fields - 2 * couplings.sum(axis=1), 4 * couplings[np.triu_indices(4, 1)])
    screened = np.exp(-spins * (fields + spins @ couplings))
    assert ebm.criterion(model, "mpf", theta, x) == pytest.approx(-screened.mean())
    flipped = screened**2  # the probability of the row with one site flipped, over its own
    assert ebm.criterion(model, "gsm", theta, x) == pytest.approx(-np.mean(flipped**2 - 2 / flipped))
