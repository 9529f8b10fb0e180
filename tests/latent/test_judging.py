import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2, chisquare

import ebmjax as ebm
from ebmjax import latent
from ebmjax.errors import collected_warnings
from ebmjax.latent.inference.refitter import aligned_labels
from tests import oracle
from tests.latent.test_regression import ITEMS, YES, drawn
from tests.latent.test_uncertainty import CHAIN, sequences

PATTERNS = oracle.states([2] * 4)
COUNTS = np.array([42, 23, 6, 25, 6, 24, 7, 38, 1, 4, 1, 6, 2, 9, 2, 20])  # Stouffer and Toby's four items


@pytest.fixture(scope="module")
def choice():
    return latent.fit_classes(PATTERNS, [1, 2], counts=COUNTS, starts=3)


@pytest.fixture(scope="module")
def chain():
    return latent.fit_hmm(sequences(150, 12), 2, starts=0)


def joint(fit):
    return fit.shares * np.prod([own[:, PATTERNS[:, i]].T for i, own in enumerate(fit.profiles.values())], axis=0)


def test_the_table_over_k(choice):
    p = joint(choice[2]) / joint(choice[2]).sum(axis=1, keepdims=True)
    row = choice.to_frame().loc[2]
    assert row.entropy == pytest.approx(1 + COUNTS @ (p * np.log(p)).sum(axis=1) / 216 / np.log(2))
    assert row.adjusted_bic == pytest.approx(2 * 504.4677 + 9 * np.log(218 / 24), abs=1e-3)
    assert row.smallest == choice[2].shares[1]
    assert "edge of the range" in choice.notes[0] and "k=range(1, 5)" in choice.summary()
    second = p.argmax(axis=1) == 1
    expected = [COUNTS[second].sum() / 216, *np.average(p[second], axis=0, weights=COUNTS[second])]
    np.testing.assert_allclose(choice[2].classification_table().loc["class 1"], expected)


def test_g2_and_the_bivariate_residuals(choice):
    check, expected = ebm.check_fit(choice[2]), 216 * joint(choice[2]).sum(axis=1)
    assert check.g2 == pytest.approx(2 * COUNTS @ np.log(COUNTS / expected)) and check.passed
    assert (check.df, check.p) == (6, pytest.approx(chi2.sf(check.g2, 6)))
    first_two = [own.reshape(4, 4).sum(axis=1) for own in (COUNTS, expected)]
    assert check.residual_table().loc["x0", "x1"] == pytest.approx(chisquare(*first_two).statistic, rel=1e-4)
    failed = ebm.check_fit(choice[1])
    assert not failed.passed and failed.p < 1e-6 and "k=2" in failed.faults[0]


def test_g2_has_no_p_value_where_it_would_not_hold():
    check = ebm.check_fit(latent.fit_classes(PATTERNS, 2, counts=COUNTS, weights=1 + np.arange(16) % 2, starts=3))
    assert np.isnan(check.p) and any("ignores the weights" in note for note in check.notes)


def test_the_ratio_test(choice):
    tested = choice.tested(resamples=19)
    assert tested.tests[2].statistic == pytest.approx(2 * (543.6498 - 504.4677), abs=1e-3)
    assert tested.to_frame().p[2] == 0.05 and 1 < tested.tests[2].draws.mean() < 12
    with pytest.raises(ebm.InputError, match=r"the lower k first"):
        latent.likelihood_ratio_test(choice[2], choice[1])
    with pytest.raises(ebm.InputError, match="does not hold under weights"):
        latent.fit_classes(PATTERNS, [1, 2], counts=COUNTS, weights=1 + np.arange(16), starts=3).tested()


@pytest.mark.optimised
@pytest.mark.slow
def test_the_ratio_test_keeps_its_level_on_small_tables():
    p = []
    for seed in range(60):
        x = (np.random.default_rng(seed).random((80, 4)) < [0.15, 0.3, 0.5, 0.2]) * 1
        fits = latent.fit_classes(x, [1, 2], starts=7)
        p.append(latent.likelihood_ratio_test(fits[1], fits[2], resamples=19, starts=7, seed=seed).p)
    assert np.mean(np.array(p) <= 0.1) < 0.2 and 0.42 < np.mean(p) < 0.63


@pytest.mark.slow
def test_the_bootstrap_aligns_classes_of_equal_size():
    x = (np.random.default_rng(0).random((400, 4)) < np.repeat(YES, 200, axis=0)) * 1
    fit = latent.fit_classes(x, 2, starts=3)
    draws = ebm.bootstrap(fit, resamples=200)
    assert draws.failed == 0 and (draws.draws[:, 0] < 0.5).any()
    np.testing.assert_allclose(draws.se, fit.se, rtol=0.25)
    swapped = fit.recipe.em.likelihood.layout.relabelled(fit.recipe.theta, {"class": [1, 0]})
    np.testing.assert_array_equal(
        aligned_labels(fit.recipe.em.likelihood.layout, swapped, fit.recipe.theta), fit.recipe.theta
    )


@pytest.mark.optimised
@pytest.mark.slow
def test_the_bootstraps_intervals_cover_in_small_samples():
    covered = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        with collected_warnings():
            fit = latent.fit_classes((rng.random((200, 4)) < YES[(rng.random(200) < 0.25) * 1]) * 1, 2, starts=3)
            lower, upper = ebm.bootstrap(fit, resamples=200).conf_int()[1::2].T
        truth = np.append(0.25, YES.T)
        covered += ((lower < truth) & (truth < upper))[np.isfinite(lower)].tolist()
    assert np.mean(covered) > 0.91


@pytest.mark.slow
def test_an_hmm_is_checked_resampled_and_tabulated(chain):
    assert ebm.check_fit(chain).passed
    np.testing.assert_allclose(ebm.bootstrap(chain, resamples=60).se, chain.se, rtol=0.4)
    assert chain.transition_table().loc["state 1", "state 0"] == chain.transition[1, 0]
    assert chain.profile_table(se=True).loc[2, "state 1"] == chain.se[-1]
    steps = chain.posterior_table([[0, 2, 2], [1]])
    assert steps[["sequence", "step"]].to_numpy().tolist() == [[1, 1], [1, 2], [1, 3], [2, 1]]
    np.testing.assert_allclose(steps.p1[:3], chain.posteriors([[0, 2, 2]])[0, :, 1])
    assert f"from state 1  {chain.transition[1, 0]:.3f} ({chain.se[4]:.3f})" in chain.summary()
    assert 0.5 < chain.entropy < 1 and chain.shares[0] == pytest.approx(0.7, abs=0.1)


@pytest.mark.slow
def test_an_hmm_fails_its_check_on_spells_of_one_length():
    starts = np.random.default_rng(0).integers(8, size=(150, 1))
    with collected_warnings():
        check = ebm.check_fit(latent.fit_hmm((starts + np.arange(12)) // 4 % 2, 2))
    assert "run of" in check.faults[0]


@pytest.mark.slow
def test_states_keep_each_rows_id_and_time(cli, tmp_path):
    table = drawn(60)[ITEMS].assign(respondent=[f"{i:03}" for i in range(60)], wave=2, code="p")
    table.to_csv(path := tmp_path / "t.csv", index=False)
    cli("latent", "classes", path, "-k", 2, "--columns", "a..d", "--id", "code", "--states", out := tmp_path / "s.csv")
    found = pd.read_csv(out, dtype=str)
    assert list(found) == ["class", "p0", "p1", "respondent", "wave", "code"]
    assert found.respondent.tolist() == table.respondent.tolist()

    wide = latent.sample(latent.hmm(2, 3, 4), CHAIN, 40).assign(id=[f"{i:02}" for i in range(40)])
    long = wide.melt("id", var_name="visit", value_name="mood").sample(frac=1, random_state=0)
    for frame, flags in [(wide, []), (long, ["--id", "id", "--time", "visit"])]:
        frame.to_csv(path, index=False)
        cli("latent", "hmm", path, "-k", 2, "--starts", 0, "--states", tmp_path / f"{len(flags)}.csv", *flags)
    by_row, by_step = (pd.read_csv(tmp_path / f"{count}.csv", dtype=str) for count in (0, 4))
    assert by_step[["id", "visit"]].to_numpy().tolist() == long[["id", "visit"]].to_numpy().tolist()
    assert by_step.pivot(index="id", columns="visit").to_numpy().tolist() == by_row.set_index("id").to_numpy().tolist()


@pytest.mark.slow
def test_a_whole_study_from_the_command_line(cli, tmp_path):
    drawn().drop(columns="unit").to_csv(path := tmp_path / "t.csv", index=False)
    questions = ["--lr-test", 9, "--check", "--bootstrap", 20, "--report", tmp_path / "r.html", "--json"]
    code, out, _ = cli("latent", "classes", path, "-k", "1..2", "--features", "age,sex", "--starts", 3, *questions)
    found = json.loads(out)
    assert code == 0 and found["selection"][1]["p"] == 0.1 and found["check"]["passed"]
    assert found["bootstrap"]["parameters"][-1]["name"] == "class=1~sex=m" and len(found["classification"]) == 2
    page = (tmp_path / "r.html").read_text("utf-8")
    assert all(title in page for title in ["BLRT p", "Covariates", "Bivariate residuals", "Bootstrap"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("items", "chances", "rows"), [(10, [0.3], 1000), (20, [0.3, 0.7], 1000), (12, [0.1, 0.6], 150)]
)
def test_the_check_passes_true_models(items, chances, rows):
    rng, failed = np.random.default_rng(0), 0
    for _ in range(30):
        x = rng.random((rows, items)) < rng.choice(chances, (rows, 1))
        failed += not ebm.check_fit(latent.fit_classes(x, len(chances), starts=3)).passed
    assert failed <= 2


@pytest.mark.slow
def test_the_ratio_test_needs_the_same_covariates():
    rows = PATTERNS.repeat(COUNTS, axis=0)
    regressed = latent.fit_classes(rows, 2, y=np.arange(216) % 2, starts=3)
    with pytest.raises(ebm.InputError, match="same rows and covariates"):
        latent.likelihood_ratio_test(latent.fit_classes(rows, 1), regressed)
