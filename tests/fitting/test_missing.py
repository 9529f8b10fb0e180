"""Rows with missing cells."""

import itertools

import numpy as np
import pytest

import ebmjax as ebm
from tests import oracle


def blanked(x, share, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def marginal_m(name, energy, sizes, row):
    """Σ_c g for the model of the row's observed sites."""
    seen = ~np.isnan(row)

    def summed(values):
        options = iter(values)
        ranges = [[next(options)] if known else range(q) for known, q in zip(seen, sizes, strict=True)]
        return -np.log(sum(np.exp(-energy(np.array(state))) for state in itertools.product(*ranges)))

    x, own = row[seen].astype(int), np.array(sizes)[seen]
    return oracle.TRANSFERS[name](oracle.ratios(summed, x, oracle.neighborhoods(name, own, x))).sum(axis=0)


@pytest.mark.slow_except("pl")
@pytest.mark.parametrize("name", ["pl", "ml", "rm"])
def test_the_estimate_and_errors_are_those_of_enumeration(name):
    x = blanked(oracle.draw_ising(3, 400), 0.2)
    x = x[~np.isnan(x).all(axis=1)]
    fit = ebm.fit("ising", x, name, missing="marginalize")
    kinds, counts = np.unique(np.nan_to_num(x, nan=-1), axis=0, return_counts=True)

    def m(thetas):
        rows = np.where(kinds < 0, np.nan, kinds)
        return np.array([marginal_m(name, lambda s: -thetas @ oracle.ising_features(s), [2] * 3, row) for row in rows])

    def slopes(theta):
        return (m(theta + 1e-4 * np.eye(6)) - m(theta - 1e-4 * np.eye(6))) / 2e-4

    scores = slopes(fit.theta)
    bread = np.linalg.inv(oracle.jacobian(lambda theta: counts @ slopes(theta), fit.theta, 1e-3))
    assert (fit.n, -fit.objective) == (len(x), pytest.approx(counts @ m(fit.theta)))
    assert abs(counts @ scores).max() < 1e-5
    assert fit.cov == pytest.approx(bread @ (scores.T * counts) @ scores @ bread, rel=1e-4, abs=1e-7)
    assert ("missing at random" if name == "ml" else "completely at random") in " ".join(fit.notes)


@pytest.mark.slow
def test_columns_of_unequal_sizes():
    x = blanked(np.random.default_rng(0).integers(0, [2, 3, 4], (300, 3)), 0.15)
    fit = ebm.fit("potts", x, missing="marginalize", l2={"*": 0.5})
    fields, couplings = fit.model.field_matrix(fit.params), fit.model.coupling_matrix(fit.params)

    def energy(s):
        return -sum(fields[i, s[i]] + sum(couplings[i, j, s[i], s[j]] for j in range(i)) for i in range(3))

    fields, couplings = np.asarray(fields), np.asarray(couplings)
    value = sum(marginal_m("pl", energy, [2, 3, 4], row) for row in x if not np.isnan(row).all())
    assert fit.objective == pytest.approx(0.5 * fit.theta @ fit.theta - value, rel=1e-6)


@pytest.mark.slow
def test_only_ml_survives_missingness_that_depends_on_answers():
    theta = np.array([-1, -1, 0.5, 2, -1.5, 1])
    x, p = oracle.distribution(lambda x: -oracle.ising_features(x) @ theta, [2] * 3)
    lost = np.where(x[:, 0] == 1, 0.7, 0.1)
    table = np.vstack([x, np.where([0, 1, 0], np.nan, x)])
    options = {"counts": 1e4 * np.concatenate([p * (1 - lost), p * lost]), "missing": "marginalize"}
    assert ebm.fit("ising", table, "ml", **options).theta == pytest.approx(theta, abs=1e-6)
    assert abs(ebm.fit("ising", table, "pl", **options).theta - theta).max() > 0.05
    options["counts"] = 1e4 * np.concatenate([p * 0.6, p * 0.4])
    assert ebm.fit("ising", table, "pl", **options).theta == pytest.approx(theta, abs=1e-6)


@pytest.mark.slow
def test_drop_points_to_marginalize_and_the_cap_counts_its_rows():
    x = blanked(np.random.default_rng(0).integers(0, 2, (1000, 20)), 0.1)
    lacking = np.isnan(x).sum(axis=1)
    chain = ebm.Ising(20, graph=[(i, i + 1) for i in range(19)])
    dropped = ebm.fit(chain, x)
    assert dropped.n == np.sum(lacking == 0) < 150
    assert "marginalize" in dropped.notes[0]
    capped = ebm.fit(chain, x, missing="marginalize", max_missing=1)
    assert f"dropped {np.sum(lacking > 1)} with more than 1 missing cell" in " ".join(capped.notes)
    with pytest.raises(ebm.InputError, match="from 0 to 16"):  # A chain has no such cap, but a dense graph does.
        ebm.fit(ebm.Ising(20), x, missing="marginalize", max_missing=17)
    with pytest.raises(ebm.InputError, match="Use estimator='pl'"):
        ebm.fit(chain, x, "nodewise", missing="marginalize")


@pytest.mark.slow
def test_ability_keeps_most_rows(shared):
    fit = ebm.fit("ising", shared / "data" / "ability.csv", missing="marginalize")
    assert fit.converged
    assert fit.n > 1450
