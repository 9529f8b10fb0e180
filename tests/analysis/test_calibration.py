"""Quick, seeded cells of `python -m benchmarks calibration`, and the tests behind them against plain NumPy."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ebmjax as ebm
from benchmarks.calibration import fits, groups, holds, rates, resamples
from benchmarks.calibration.populations import Chains, Clusters, Rows, sampled
from ebmjax.analysis.hypothesis_tests.joint import joint_test
from ebmjax.analysis.resampling.bootstrap_result import errors_of_draws
from tests import oracle

STRATIFIED = Clusters(3000, 100, 0.5, alike=0.6, strata=25)
SUBPOPULATION = Clusters(3000, 100, 0.5, alike=0.6, strata=25, kept=0.5)
CELLS = {
    "empty cells under l2=1": (partial(fits.ising, Chains(10, 0.03, 0), Rows(500), l2=1), 30),
    "empty cells under l2=0.1": (partial(fits.ising, Chains(10, 0.03, 0), Rows(500), l2=0.1), 30),
    "a nodewise lasso": (partial(fits.ising, Chains(8, 0.35, 1.0), Rows(500), estimator=ebm.Lasso("nodewise")), 30),
    "a lasso that shrinks much": (partial(fits.ising, Chains(8, 0.35, 2.0), Rows(500), l1=40), 30),
    "empty cells of a Potts model": (partial(fits.categorical, ebm.Potts, 300, (0.8, 0.1, 0.07, 0.03), l2=0.1), 30),
    "190 restrictions on 700 rows": (partial(fits.ising, Chains(20, 0.5, 0), Rows(700)), 15),
    "15 restrictions on 64 clusters": (partial(fits.ising, Chains(6, 0.5, 0), Clusters(960, 64, spread=0)), 60),
    "a subpopulation": (partial(fits.ising, Chains(5, 0.4), SUBPOPULATION), 60),
    "one cluster with 80% of the rows": (partial(fits.ising, Chains(5, 0.4), Clusters(2000, 50, largest=0.8)), 60),
    "groups of clusters in shared strata": (partial(groups.clusters, STRATIFIED, 0.5, test="wald"), 50),
    "permutations of groups with other fields": (
        partial(groups.rows, [Chains(6, 0.5), Chains(6, 0.2)], (1000, 200), test="permutation"),
        30,
    ),
    "the bootstrap of strength": (partial(resamples.ising, Chains(5, 0.4, 0), Rows(500)), 10),
    "the bootstrap of a Potts edge": (partial(resamples.potts, 600, np.array([0.4, 0.3, 0.3])), 10),
}


@pytest.mark.slow_except("empty cells under l2=1")
@pytest.mark.parametrize("name", CELLS)
def test_the_level_holds_and_little_is_withheld(name):
    found = rates(*CELLS[name])
    assert {label: rate for label, rate in found.items() if not holds(label, rate) or rate.withheld > 0.25} == {}


@pytest.mark.slow
def test_the_level_holds_for_empty_cells_under_a_lasso():
    """Most pairs lack a cell here, and their edges get no p-value."""
    found = rates(partial(fits.ising, Chains(10, 0.03, 0), Rows(500), l1=0.2), 15)
    assert {label: rate for label, rate in found.items() if not holds(label, rate)} == {}
    assert found["alarm edge"].withheld < 0.8


@pytest.mark.slow
def test_the_tests_have_power():
    found = rates(partial(fits.ising, Chains(6, 0.4), Clusters(1500, 50, alike=0.1)), 20)
    found |= rates(partial(resamples.ising, Chains(5, 0.4), Rows(2000)), 3)
    found |= rates(partial(groups.rows, [Chains(6, 0.4, 0), Chains(6, 0.4, 1.3)], (1000, 200), test="permutation"), 5)
    labels = ["power edge", "power wald", "power strength", "power edges"]
    assert min(found[label].share for label in labels) > 0.75


def test_a_joint_test_on_a_bootstrap_of_ten_clusters_holds_its_level():
    rng, alarms = np.random.default_rng(0), []
    for clusters in rng.normal(size=(1000, 10, 12)):
        means = clusters[rng.integers(10, size=(200, 10))].mean(axis=1)
        alarms.append(joint_test(clusters.mean(axis=0), errors_of_draws(means, design_df=9)).p < 0.05)
    assert 0.01 < np.mean(alarms) < 0.07


def test_many_restrictions_take_rao_and_scotts_test():
    fit = ebm.fit("ising", oracle.draw_ising(6, 140, spread=0.2))
    found = ebm.wald(fit, "couplings")
    theta, scale = fit.theta[6:], fit.reference.scale[6:]
    weight = np.linalg.inv(np.linalg.inv(-fit.H)[6:, 6:])
    effects = np.linalg.eigvals(weight @ (fit.cov[6:, 6:] * np.outer(scale, scale))).real
    assert found.statistic == pytest.approx(theta @ weight @ theta / effects.mean())
    df = 15 / (1 + effects.var() / effects.mean() ** 2)
    assert found.p == pytest.approx(stats.chi2.sf(found.statistic * df / 15, df), abs=0.005)
    assert "Rao and Scott" in found.notes[-1]


@pytest.mark.parametrize("unit", ["rows", "whole clusters", "split clusters"])
def test_groups_in_shared_strata_differ_with_surveys_error(unit):
    """R's survey linearises the difference, and takes the variance of that within the strata."""
    rng = np.random.default_rng(0)
    x, design = sampled(Chains(3, 0.4), Clusters(2000, 200, strata=20, alike=0.6), rng)
    group = rng.random(2000) < 0.4
    group = group[design["clusters"]] if unit == "whole clusters" else group
    units = np.arange(2000) if unit == "rows" else design["clusters"]
    design["clusters"] = None if unit == "rows" else units
    found = ebm.compare_groups(ebm.Ising(1), x[:, :1], group, test="wald", **design)
    influence = np.zeros(2000)
    for sign, own in [(-1, ~group), (1, group)]:
        p = x[own, 0].mean()
        influence[own] = sign * (x[own, 0] - p) / (own.sum() * p * (1 - p))
    totals = pd.Series(influence).groupby([design["strata"], units]).sum().groupby(level=0)
    assert found.se[0] == pytest.approx(np.sqrt(totals.size() @ totals.var()))


@pytest.mark.slow
def test_a_lasso_on_groups_with_rarer_answers_warns_and_the_advice_works():
    rng = np.random.default_rng(0)
    x = np.vstack([Chains(4, 0.5).rows(rng.random((1000, 4))), Chains(4, 0.08).rows(rng.random((200, 4)))])
    by = np.repeat([0, 1], [1000, 200])
    with pytest.warns(ebm.FitWarning, match="without a lasso"):
        ebm.compare_groups("ising", x, by, l1=3, permutations=9)
    assert ebm.compare_groups("ising", x, by, l2=1, permutations=39).overall["edges"].p > 0.1


def test_the_bootstrap_of_a_users_norm_says_that_it_is_biased():
    x = np.random.default_rng(0).integers(0, 2, (400, 6))
    draws = ebm.bootstrap(ebm.fit("ising", x), resamples=100)
    assert "one side of the estimate" in draws.of(lambda p: abs(p.couplings).sum()).notes[-1]
    assert draws.of(lambda p: p.couplings.sum()).notes == ()


def test_the_bootstrap_of_an_empty_cell_under_a_ridge_holds_zero():
    fit = ebm.fit("ising", {"a": [0, 0, 1], "b": [0, 1, 0]}, counts=[480, 10, 10], l2=1)
    lower, upper = ebm.bootstrap(fit, resamples=100).conf_int()[-1]
    assert lower < -1 < 0.5 < upper
