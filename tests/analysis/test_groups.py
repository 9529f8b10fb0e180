import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2

import ebmjax as ebm
from tests import oracle


def drawn(coupling, n, seed):
    theta = np.array([-0.5, 0, 0.3, coupling, -0.5, 0.5])
    x, p = oracle.distribution(lambda x: -oracle.ising_features(x) @ theta, [2] * 3)
    return np.random.default_rng(seed).choice(x, n, p=p)


@pytest.fixture(scope="module")
def parts():
    return [drawn(0, 400, 0), drawn(1.5, 400, 1), drawn(0, 400, 2)]


def test_wald_tests_are_cochrans_q(parts):
    result = ebm.compare_groups("ising", np.vstack(parts), np.repeat(["x", "y", "z"], 400))
    thetas, covs = map(np.array, zip(*map(oracle.ising_pl, parts), strict=True))
    precisions = np.linalg.inv(covs)
    gaps = thetas - np.linalg.solve(precisions.sum(axis=0), np.einsum("gij,gj->i", precisions, thetas))
    assert result.overall["all"][:2] == pytest.approx((np.einsum("gi,gij,gj", gaps, precisions, gaps), 12))
    weights = 1 / covs.diagonal(axis1=1, axis2=2)
    q = (weights * (thetas - np.average(thetas, 0, weights)) ** 2).sum(axis=0)
    assert (result.p > chi2.sf(q, 2)).all()
    assert chi2.isf(result.p, 2) == pytest.approx(q, rel=0.15)  # less what the reference allows for 400 rows
    assert result.to_frame().query("is_edge and p_holm < 0.05").index.tolist() == ["x0:x1"]


@pytest.mark.slow
def test_permutations_agree_with_wald_tests_and_repeat_a_selection(parts):
    x, by = np.vstack(parts[:2]), np.repeat([1, 2], 400)
    wald, permuted = (ebm.compare_groups("ising", x, by, test=test) for test in ("wald", "permutation"))
    assert permuted.p == pytest.approx(wald.p, abs=0.06)
    selected = ebm.compare_groups("ising", x, by, ebm.Lasso(), permutations=19)
    assert (selected.test, selected.p[3]) == ("permutation", 0.05)
    assert selected[2].theta == pytest.approx(ebm.fit("ising", parts[1], ebm.Lasso()).theta)


@pytest.mark.slow
def test_clusters_that_span_the_groups_pair_them(parts):
    later = np.where(np.arange(400)[:, None] < 40, parts[2], parts[0])
    options = {"by": np.repeat([1, 2], 400), "clusters": np.tile(np.arange(400), 2)}
    paired = ebm.compare_groups("ising", np.vstack([parts[0], later]), **options)
    rng, differences = np.random.default_rng(9), []
    for counts in rng.multinomial(400, np.full(400, 1 / 400), 100):
        differences.append(oracle.ising_pl(later, counts)[0] - oracle.ising_pl(parts[0], counts)[0])
    assert paired.se == pytest.approx(np.std(differences, axis=0), rel=0.2)
    assert "paired" in paired.summary()


def test_groups_share_one_coding_and_unlabelled_rows_are_counted(parts):
    table = pd.DataFrame(np.where(np.vstack(parts), "yes", "no"), columns=list("abc"))
    table["arm"] = np.repeat(["one", "two", None], 400)
    table.loc[:399, "c"] = "yes"
    with pytest.warns(ebm.FitWarning):
        result = ebm.compare_groups("ising", table, "arm", test="wald")
    assert result["one"].coding == result["two"].coding
    assert (result.status, np.isnan(result.p).tolist()) == ("unbounded", [True, True, True, False, True, True])
    assert "Left out 400 rows with no 'arm'." in result.notes


@pytest.mark.slow
def test_adhd_by_diagnosis(shared):
    with pytest.warns(ebm.FitWarning, match="items all but determine the group"):
        result = ebm.compare_groups("ising", shared / "data" / "adhd.csv", "group", permutations=99)
    assert (result.status, result.test, result.overall["all"].p) == ("converged", "permutation", 0.01)
    assert np.isfinite(result.p).all()
    assert "and 12 more" in result.notes[1]  # the rest of the 18 pairs with an empty cell


@pytest.mark.slow_except("strata")
@pytest.mark.parametrize("role", ["clusters", "strata"])
def test_one_stray_row_does_not_freeze_the_permutations(parts, role):
    labels = np.arange(800) // (2 if role == "clusters" else 400)
    labels[400] = 0
    result = ebm.compare_groups(
        "ising", np.vstack(parts[:2]), np.arange(800) // 400, test="permutation", **{role: labels}
    )
    assert result.overall["edges"].p < 0.01


@pytest.mark.slow
def test_doubtful_labels_warn_and_the_advice_works(parts):
    x = np.vstack(parts)
    table = pd.DataFrame(x, columns=list("abc")).assign(arm=np.repeat([1, 2, -99], 400))
    with pytest.warns(ebm.FitWarning, match="a group for -99.*na=-99"):
        ebm.compare_groups("ising", table, "arm")
    assert list(ebm.compare_groups("ising", table, "arm", na=-99).fits) == [1, 2]
    with pytest.warns(ebm.FitWarning, match="a group for -99.*None or NaN"):
        ebm.compare_groups("ising", x, table.arm.tolist())
    assert list(ebm.compare_groups("ising", x, np.repeat([1, 2, np.nan], 400)).fits) == [1, 2]
    with pytest.warns(ebm.FitWarning, match="one number, and so one group"):
        ebm.compare_groups("ising", x, np.repeat(["1.1", "1.10", "2.1"], 400))
    assert len(ebm.compare_groups("ising", x, np.repeat(["g1.1", "g1.10", "g2.1"], 400)).fits) == 3
    table["arm"] = np.repeat([1, 2], 600)
    table.loc[::3, "c"] = -99
    with pytest.warns(ebm.FitWarning, match="Fitted as an answer in 'c'"):
        ebm.compare_groups("potts", table, "arm", test="wald")
