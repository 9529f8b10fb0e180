"""Sweeps by tempered draws, parameters that are held, and asymptotics from a user's own draws."""

import numpy as np
import pytest

import ebmjax as ebm
from benchmarks.structure import torus
from tests.zoo import ZOO, Y

LATTICE = ebm.Ising(16, graph=torus(4), tied=True)
BY_EDGES = ebm.composite(graph=torus(4))
THETAS = np.outer([0.2, 0.44, 0.7, 0.9], [-8, 4])


def z_scores(sampled, exact):
    assert (sampled.status == "ok").all() and not sampled.exact
    return (sampled.log_det - exact.log_det) / sampled.log_det_error


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.parametrize(("fixed", "estimators"), [(None, ["pl", "rm"]), ("field", ["ml", "mpf", BY_EDGES])])
def test_sampled_sweeps_of_a_lattice_agree_with_exact_ones(fixed, estimators):
    exact = ebm.sweep(LATTICE, estimators, THETAS, fixed=fixed)
    sampled = ebm.sweep(LATTICE, estimators, THETAS, fixed=fixed, method="gibbs", draws=2**15, sweeps=400)
    assert abs(z_scores(sampled, exact)).max() < 3.5


@pytest.mark.slow
def test_a_sampled_sweep_has_calibrated_errors_and_resumes(tmp_path):
    case, path = ZOO["crf"], tmp_path / "sweep.csv"
    thetas = np.random.default_rng(0).normal(0, 0.5, (16, case.model.size))
    options = {"y": Y / 10, "fixed": "weights", "statistics": {"trace": lambda m: m.sigma["pl"].trace()}}
    exact = ebm.sweep(case.model, ["ml", "pl"], thetas, **options)
    alone = ebm.asymptotics(case.model, "pl", thetas[0], y=Y / 10, fixed="weights")
    assert (exact.log_det[0, 1], exact.statistics["trace"][0]) == pytest.approx((alone.log_det, alone.sigma.trace()))

    options |= {"method": "gibbs", "sweeps": 100, "draws": 4096, "out": path}
    whole = ebm.sweep(case.model, ["ml", "pl"], thetas, **options)
    assert 0.65 < np.sqrt(np.mean(z_scores(whole, exact) ** 2)) < 1.4
    np.testing.assert_allclose(whole.statistics["trace"], exact.statistics["trace"], rtol=0.2)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:6]))
    resumed = ebm.sweep(case.model, ["ml", "pl"], thetas, **options)
    assert resumed.resumed == 5 and resumed.to_frame().equals(whole.to_frame())
    with pytest.raises(ebm.InputError, match="other results"):
        ebm.sweep(case.model, {"ml": "ml", "pl": "mpf"}, thetas, **options | {"fixed": "fields"})


@pytest.mark.slow
def test_a_sampled_sweep_says_what_it_cannot_trust():
    overlapping = ebm.contrastive(ebm.neighborhoods.hamming_ball())
    result = ebm.sweep(ebm.Ising(12, tied=True), ["pl", overlapping], [[0, 0.1], [-5.5, 1]], method="gibbs", sweeps=400)
    assert result.status.tolist() == [["ok", "inconsistent"]] * 2
    model = ebm.Model(lambda p, x: -p * (x == 1).all(), 60.0, [2] * 30, derive=False)
    result = ebm.sweep(model, "pl", [[60.0]], method="gibbs", draws=100, sweeps=50)
    assert result.status.tolist() == [["unmixed"]] and "did not mix" in result.summary()


@pytest.mark.slow_except("pl")
@pytest.mark.parametrize("estimator", ["ml", "pl"])
def test_asymptotics_from_the_user_s_own_draws(estimator):
    model, theta = ZOO["potts"].model, ZOO["potts"].theta
    x = ebm.sample(model, theta, 30_001)
    found, exact = ebm.asymptotics(model, estimator, theta, draws=x), ebm.asymptotics(model, estimator, theta)
    assert found.status == "ok" and abs(found.log_det - exact.log_det) < 3 * found.log_det_error < 1
    for wrong, message in [
        (ebm.sample(model, theta / 2, 30_000), "not look like"),
        (x[x[:, 0].argsort()], "not mixed"),
    ]:
        with pytest.warns(ebm.FitWarning, match=message):
            assert ebm.asymptotics(model, estimator, theta, draws=wrong).status == "unmixed"
    with pytest.raises(ebm.InputError, match="spins"):
        ebm.asymptotics(model, estimator, theta, draws=2 * x - 1)


@pytest.mark.slow
def test_asymptotics_tempers_chains_that_do_not_mix():
    found, exact = (ebm.asymptotics(LATTICE, "ml", THETAS[3], method=method) for method in ("gibbs", "exact"))
    assert found.status == "ok" and abs(found.log_det - exact.log_det) < 3 * found.log_det_error
