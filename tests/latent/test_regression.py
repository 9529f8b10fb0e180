import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import ebmjax as ebm
from ebmjax import latent
from ebmjax.errors import collected_warnings
from tests import oracle

YES = np.array([[0.15, 0.2, 0.1, 0.25], [0.8, 0.75, 0.85, 0.7]])
TRUTH = np.array([-2.6, 0.04, 0.7])
ITEMS, Y = list("abcd"), ["age", "sex"]


def drawn(rows=300, seed=0, clusters=None):
    """With `clusters`, the rows of one share their covariates and their class."""
    rng = np.random.default_rng(seed)
    unit = np.arange(rows) % (clusters or rows)
    y = np.column_stack([rng.normal(35, 12, rows), rng.random(rows) < 0.3])[unit]
    member = rng.random(rows)[unit] < expit(TRUTH[0] + y @ TRUTH[1:])
    frame = pd.DataFrame((rng.random((rows, 4)) < YES[member * 1]) * 1, columns=ITEMS)
    return frame.assign(age=y[:, 0], sex=np.where(y[:, 1], "m", "f"), unit=unit)


TABLE = drawn()


def joint(free, table=TABLE):
    """P(class, answers | covariates), [N, 2], from the logits of the answers and then the coefficients."""
    yes, x = expit(free[:8]).reshape(4, 2).T, table[ITEMS].to_numpy()[:, None]
    second = expit(free[8] + free[9] * table.age + free[10] * (table.sex == "m")).to_numpy()
    return np.column_stack([1 - second, second]) * np.where(x, yes, 1 - yes).prod(axis=2)


def free_of(fit):
    return np.append(logit(np.array(list(fit.profiles.values()))[:, :, 1]), fit.coefficients)


@pytest.fixture(scope="module")
def fit():
    return latent.fit_classes(TABLE, 2, y=Y, columns=ITEMS, starts=3)


@pytest.mark.slow
@pytest.mark.parametrize("design", [{}, {"clusters": np.arange(300) // 4, "weights": 1 + np.arange(300) % 3}])
def test_the_estimate_and_its_sandwich_match_numpy(design):
    fit = latent.fit_classes(TABLE, 2, y=Y, columns=ITEMS, starts=3, **design)
    weights, free = design.get("weights", np.ones(300)), free_of(fit)

    def scores(free):
        return weights[:, None] * oracle.jacobian(lambda own: np.log(joint(own).sum(axis=1)), free)

    bread = np.linalg.inv(oracle.jacobian(lambda own: scores(own).sum(axis=0), free))
    sums = pd.DataFrame(scores(free)).groupby(design.get("clusters", np.arange(300))).sum().to_numpy()
    errors = np.sqrt(np.diag(bread @ sums.T @ sums @ bread))
    assert abs(bread @ sums.sum(axis=0) / errors).max() < 1e-3
    np.testing.assert_allclose(fit.coefficient_table().se, errors[8:], rtol=1e-3)
    assert fit.size == 11 and fit.names[-1] == "class=1~sex=m"


def test_new_rows_use_their_covariates_after_saving_too(fit, tmp_path):
    fit.save(tmp_path / "fit.ebm")
    loaded, expected = ebm.load(tmp_path / "fit.ebm"), joint(free_of(fit))
    assert loaded.summary() == fit.summary() and loaded.entropy == fit.entropy
    np.testing.assert_allclose(loaded.score(TABLE), np.log(expected.sum(axis=1)))
    np.testing.assert_allclose(loaded.posteriors(TABLE), expected / expected.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(loaded.priors(TABLE).mean(axis=0), fit.shares)
    assert loaded.predict(TABLE[:2].assign(age=[None, 30])).tolist()[0] == -1


def test_a_covariates_units_change_only_its_coefficient(fit):
    other = latent.fit_classes(TABLE.assign(age=1e6 * TABLE.age), 2, y=Y, columns=ITEMS, starts=3)
    np.testing.assert_allclose(other.coefficient_table().z, fit.coefficient_table().z, rtol=1e-4)
    assert "e-08" in other.summary()


def test_covariates_that_the_data_cannot_weigh_get_no_errors():
    with pytest.warns(ebm.FitWarning, match=r"class=1~age, class=1~months"):
        result = latent.fit_classes(
            TABLE.assign(months=1e6 * TABLE.age), 2, y=["age", "months"], columns=ITEMS, starts=3
        )
    assert result.status == "singular" and np.isnan(result.se[-2:]).all()
    table = TABLE.assign(sex=np.where(TABLE[ITEMS].any(axis=1) | (TABLE.age < 45), "f", "m"))
    with pytest.warns(ebm.FitWarning, match="rule out a class"):
        assert np.isnan(latent.fit_classes(table, 2, y=Y, columns=ITEMS, starts=3).se[-1])
    with pytest.raises(ebm.InputError, match="'age' is constant"):
        latent.fit_classes(TABLE.assign(age=3), 2, y=Y, columns=ITEMS)


@pytest.mark.slow
def test_cheating_on_gpa(shared):
    choice = latent.fit_classes(shared / "data" / "cheating.csv", [1, 2], y=["GPA"])
    assert choice[1].n == choice[2].n == 315 and choice[2].log_likelihood == pytest.approx(-429.6384, abs=1e-4)
    np.testing.assert_allclose(choice[2].coefficients, [[0.1134, -0.8425]], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("clusters", [None, 40])
def test_the_coefficients_intervals_cover_in_small_samples(clusters):
    design = {} if clusters is None else {"clusters": "unit"}
    with collected_warnings():
        fits = [
            latent.fit_classes(drawn(160, seed, clusters), 2, y=Y, columns=ITEMS, starts=0, **design)
            for seed in range(120)
        ]
        signs = np.array([[[np.sign(fit.profiles["a"][1, 1] - fit.profiles["a"][0, 1])]] for fit in fits])
        bounds = np.sort(signs * [fit.conf_int()[-3:] for fit in fits])
    given = np.isfinite(bounds).all(axis=2)
    assert (
        given.mean() > 0.9 and 0.93 < np.mean((bounds[..., 0] < TRUTH) & (bounds[..., 1] > TRUTH), where=given) < 0.995
    )
