"""`simulate` at a matrix of models: against single models, closed forms, and its own file."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ebmjax as ebm
from ebmjax.fitting.refitting.on_device import fit_tables
from ebmjax.theory.simulations import fitters

pytestmark = pytest.mark.slow

MODEL = ebm.Ising(["a", "b,c"])
THETAS = np.array([[0.0, 0.0, 1.0], [0.5, -0.5, 0.0], [-1.0, 0.3, 0.6]])


def study(thetas=THETAS, **keywords):
    return ebm.simulate(MODEL, ["pl", "rm"], thetas, [150, 600], **{"datasets": 70, **keywords})


def test_each_model_has_the_numbers_that_it_has_alone():
    whole = study()
    np.testing.assert_allclose(study(THETAS[[2, 0]]).rmse, whole.rmse[[2, 0]], rtol=1e-9)
    assert study(THETAS[:1].tolist()).rmse.shape == (1, 2, 2, 3) and len(set(whole.seeds)) == 3
    alone = study(THETAS[1], seed=int(whole.seeds[1]))
    for name in ("bias", "variance_error", "rmse", "coverage", "power", "failed"):
        np.testing.assert_allclose(getattr(whole, name)[1], getattr(alone, name), rtol=1e-9)
    np.testing.assert_allclose(alone.rmse, np.sqrt(np.mean((alone.theta - THETAS[1]) ** 2, axis=2)))
    assert "Medians over 3 models" in whole.summary()


def test_a_study_keeps_its_fits_only_if_asked(tmp_path):
    kept = study(keep_fits=True)
    assert len(kept.simulations) == 3 and study().simulations == ()
    for theta, rmse, simulation in zip(THETAS, kept.rmse, kept.simulations, strict=True):
        np.testing.assert_allclose(np.sqrt(np.nanmean((simulation.theta - theta) ** 2, axis=2)), rmse)
    with pytest.raises(ebm.InputError, match="holds no fits"):
        study(keep_fits=True, out=tmp_path / "study.csv")
    with pytest.raises(ebm.InputError, match="Leave out keep_fits"):
        study(keep_fits=True, datasets=5_000_000)


def test_models_with_few_and_with_many_likely_states_share_one_program(monkeypatch):
    shapes = set()

    def recording(objective, *arguments):
        shapes.add(objective.rows.weight.shape)
        return fit_tables(objective, *arguments)

    monkeypatch.setattr(fitters, "fit_tables", recording)
    chain = ebm.Ising(7, graph=[(i, i + 1) for i in range(6)], tied=True)
    result = ebm.simulate(chain, "pl", [[0, 0], [-2, 0.5], [-2, 3]], [300, 900], datasets=4)
    assert shapes == {(4, 128)} and not result.failed.any()


def test_the_rmse_and_its_error_are_those_of_a_log_odds():
    fields = np.linspace(-1, 1, 60)
    result = ebm.simulate(ebm.Ising(1), "pl", fields[:, None], 2000, datasets=200)
    expected = 1 / np.sqrt(2000 * expit(fields) * expit(-fields))
    z = (result.rmse.ravel() - expected) / result.rmse_error.ravel()
    assert abs(z.mean()) < 0.5 and 0.7 < z.std() < 1.3


@pytest.mark.parametrize("kept", [0.01, 0.2, 0.5, 1])
def test_a_study_resumes_from_any_cut(tmp_path, kept):
    path = tmp_path / "study.csv"
    whole = study(out=path)
    content = path.read_bytes()
    pd.testing.assert_frame_equal(pd.read_csv(path), whole.to_frame(), check_dtype=False)
    path.write_bytes(content[: int(kept * len(content))])
    again = study(out=path)
    assert again.resumed == {0.5: 1, 1: 3}.get(kept, 0) and path.read_bytes() == content
    np.testing.assert_array_equal(again.rmse, whole.rmse)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"l2": 1},
        {"datasets": 71},
        {"thetas": THETAS[:2]},
        {"thetas": THETAS[[1, 0, 2]]},
        {"thetas": THETAS[0]},
    ],
)
def test_the_file_of_another_study_is_left_as_it_is(tmp_path, change):
    path = tmp_path / "study.csv"
    study(out=path)
    content = path.read_bytes()
    with pytest.raises(ebm.InputError, match="choose another path"):
        study(out=path, **change)
    assert path.read_bytes() == content


def test_a_last_model_without_results_does_not_hide_another_seed(tmp_path):
    path = tmp_path / "study.csv"
    thetas = np.array([THETAS[0], [60, 60, 60], THETAS[1]])
    assert np.isnan(study(thetas[:2], out=path).rmse[1]).all()
    with pytest.raises(ebm.InputError, match="model 0 has other results"):
        study(thetas, out=path, seed=1)
    assert study(thetas, out=path).resumed == 2


def test_a_frame_of_parameters_is_read_by_its_columns():
    frame = pd.DataFrame(THETAS, columns=MODEL.names).iloc[:, ::-1]
    np.testing.assert_array_equal(study(frame).theta, THETAS)
    with pytest.raises(ebm.InputError, match="lacks"):
        study(frame.iloc[:, 1:])


def test_a_fault_in_stacked_parameters_is_named_with_its_row():
    thetas = THETAS.copy()
    thetas[1, 2] = np.nan
    for stacked in (thetas, thetas.tolist(), jax.vmap(MODEL.unflatten)(thetas)):
        with pytest.raises(ebm.InputError, match=r"Row 1 .* NaN"):
            study(stacked)


def test_a_model_without_a_sigma_does_not_end_the_study():
    model = ebm.Model(lambda p, x: -p[0] * x[0] - p[0] * p[1] * x[1], np.ones(2), [2, 2])
    result = ebm.simulate(model, "pl", [[0.0, 1.0], [1.0, 1.0]], 2000, datasets=10)
    assert result.failed.ravel().tolist() == [10, 0] and np.isnan(result.rmse[0]).all()
    assert result.notes[0].startswith("Model 0: Singular")
    assert "no Σ at 1 model" in result.notes[1] and "separated" not in " ".join(result.notes)


def test_a_matrix_takes_the_infinite_parameters_that_one_model_does():
    thetas = np.array([[0.0, 0.5, -np.inf], [0.5, 0.0, np.inf]])
    whole = ebm.simulate(MODEL, "pl", thetas[:1], 150, datasets=20, fixed=["a:b,c"])
    alone = ebm.simulate(MODEL, "pl", thetas[0], 150, datasets=20, fixed=["a:b,c"], seed=int(whole.seeds[0]))
    assert not whole.failed.any()
    np.testing.assert_allclose(whole.rmse[0], alone.rmse, rtol=1e-9)
    # The three states that are left have the odds 1 : 1 : √e, and det Σ is one over their probabilities' product.
    p = np.exp([0, 0, 0.5]) / (2 + np.exp(0.5))
    swept = ebm.sweep(MODEL, ["ml"], thetas, fixed=["a:b,c"])
    assert swept.log_det[0, 0] == pytest.approx(-np.log(p).sum()) and swept.status[1, 0] == "singular"


@pytest.mark.optimised
def test_sml_finds_the_likelihoods_maximum_on_each_table():
    result = ebm.simulate(MODEL, ["ml", "sml"], THETAS[0], 500, datasets=3)
    assert np.max(abs(result.theta[0, 1] - result.theta[0, 0]) / result.se[0, 0]) < 0.5


def test_the_command_gives_the_same_numbers_on_three_devices(cli):
    flags = ["sweep", "--model", "ising", "--sites", "2", "--draws", "2", "--rows", "300", "--datasets", "20"]
    flags += ["--estimators", "pl", "--json"]
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=3"}
    shared = subprocess.run([sys.executable, "-m", "ebmjax", *flags], env=environment, capture_output=True, check=True)
    alone, shared = (pd.DataFrame(json.loads(text)["results"]) for text in (cli(*flags).out, shared.stdout))
    assert alone.model.tolist() == [0, 0, 0, 1, 1, 1]
    pd.testing.assert_frame_equal(alone, shared, rtol=1e-7)


def test_a_lasso_that_never_keeps_a_weak_edge_gives_it_no_variance():
    lasso = ebm.Lasso("nodewise", penalties=12, gamma=5)
    thetas = [[0, 0, 0, 0.1, 3, 0], [0, 0, 0, 0.1, 0, 0]]
    result = ebm.simulate(ebm.Ising(3), lasso, thetas, 400, datasets=6, keep_fits=True)
    estimates = np.array([simulation.theta[0, 0] for simulation in result.simulations])
    assert not estimates[..., 3].any()
    assert not result.variance[..., 3].any()
    np.testing.assert_allclose(result.variance[:, 0, 0], estimates.var(axis=1, ddof=1))
    assert result.sensitivity.ravel().tolist() == [0.5, 0]
    assert result.specificity.ravel().tolist() == [1, 1]
