"""Transfers designed from draws against enumeration, and the intervals of `simulate` against those of `fit`."""

import networkx as nx
import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.errors import collected_warnings
from ebmjax.theory.populations.building import population
from ebmjax.theory.simulations import fitters

TORUS = ebm.Ising(9, graph=nx.convert_node_labels_to_integers(nx.grid_2d_graph(3, 3, periodic=True)), tied=True)
ORDERED = np.array([-2.8, 1.4])


@pytest.mark.slow
@pytest.mark.parametrize(("draws", "least_gain"), [(256, 0), (8192, 0.1)])
def test_a_transfer_from_draws_is_no_worse_than_the_logarithm(draws, least_gain):
    designed = ebm.design_transfer(TORUS, ORDERED, draws=ebm.sample(TORUS, ORDERED, draws))
    assert ebm.compare(TORUS, designed, "pl", ORDERED).log_det_difference <= 1e-9 - least_gain


def test_an_infinite_error_is_not_ok():
    """One draw alone has the rare state, so the draws without its group say nothing of the parameter."""
    draws = np.zeros((1024, 1), int)
    draws[0] = 1
    with pytest.warns(ebm.FitWarning, match="infinite Monte Carlo error"):
        result = ebm.asymptotics(ebm.Ising(1), "ml", [-7.0], draws=draws)
    assert (result.status, result.log_det) == ("singular", np.inf)


def test_draws_that_lack_a_rare_state_are_not_ok():
    """Without that state the groups agree on a log det Σ of 0, where the truth is 12."""
    with pytest.warns(ebm.FitWarning, match="infinite Monte Carlo error"):
        result = ebm.asymptotics(ebm.Ising(1), "pl", [-12.0], method="gibbs", draws=1024, sweeps=2)
    assert (result.status, result.log_det) == ("singular", np.inf)


def test_a_sweep_does_not_call_an_infinite_error_ok():
    """The last model's rare state is in none of its draws. With one site, Σ = 1 / p(1 − p)."""
    fields = np.array([[0.0], [-3.0], [-12.0]])
    result = ebm.sweep(ebm.Ising(1), ["pl"], fields, method="gibbs", draws=1024, sweeps=2)
    assert result.status.ravel().tolist() == ["ok", "ok", "singular"]
    assert result.log_det[2, 0] == np.inf
    exact = np.log(2 + 2 * np.cosh(fields[:2]))
    assert np.all(abs(result.log_det[:2] - exact) <= 4 * result.log_det_error[:2] + 1e-9)


@pytest.mark.slow_except("pl-*")
@pytest.mark.parametrize(
    ("estimator", "options"),
    [("pl", {}), ("ml", {}), ("mpf", {"l2": 0.5, "fixed": ["x0"]}), ("nodewise", {}), (ebm.Lasso("nodewise"), {})],
)
def test_simulate_counts_the_intervals_of_fit(estimator, options):
    model, truth, rows, count = ebm.Ising(3), np.array([-1.5, -1, 0, 1, 0, 0.5]), 150, 8
    result = ebm.simulate(model, estimator, truth, rows, datasets=count, level=0.9, **options)
    with population(model, truth) as every:
        tables = every.tables(rows, 0, np.arange(count))
    init = truth if "fixed" in options else None
    with collected_warnings():
        rows_of = [x.repeat(counts.astype(int), axis=0) for x, counts in zip(tables.data.x, tables.weight, strict=True)]
        intervals = np.array([ebm.fit(model, x, estimator, init=init, **options).conf_int(0.9) for x in rows_of])
    np.testing.assert_allclose(result.intervals[0, 0], intervals, atol=5e-3)
    lower, upper = intervals[:, 3].T
    assert result.power[0, 0, 3] == np.mean((lower > 0) | (upper < 0))


@pytest.mark.slow
def test_simulate_counts_the_intervals_of_fit_for_a_few_rows():
    model, truth = ebm.Ising(80, graph=nx.cycle_graph(80), tied=True), np.array([-0.5, 0.5])
    sizes, count = [1, 3, 9, 10], 3
    result = ebm.simulate(model, "pl", truth, sizes, datasets=count, method="gibbs", draws=1024, sweeps=10)
    with population(model, truth, method="gibbs", draws=1024, sweeps=10, tempering=False) as drawn:
        tables = [np.asarray(drawn.tables(rows, 0, np.arange(count)).data.x) for rows in sizes]
    with collected_warnings():
        intervals = [[ebm.fit(model, x, "pl").conf_int() for x in of_size] for of_size in tables]
    assert np.isfinite(intervals).all()
    np.testing.assert_allclose(result.intervals[:, 0], intervals, atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("procedure", ["nodewise", ebm.Lasso("nodewise", penalties=12)])
def test_a_batch_of_a_procedure_leaves_only_its_hard_tables_to_fit(monkeypatch, procedure):
    """With so few rows some tables are separated, and some lassos need more than one step to be debiased."""
    model, truth, rows, count = ebm.Ising(3), np.array([-1.5, -1, 0, 3, 0, 0.5]), 30, 20
    fitted_alone = []
    monkeypatch.setattr(fitters, "fit", lambda *args, **keywords: fitted_alone.append(1) or ebm.fit(*args, **keywords))
    result = ebm.simulate(model, procedure, truth, rows, datasets=count)
    assert 0 < len(fitted_alone) < count / 2
    with population(model, truth) as every:
        tables = every.tables(rows, 0, np.arange(count))
    for number, (x, counts) in enumerate(zip(tables.data.x, tables.weight, strict=True)):
        with collected_warnings():
            fit = ebm.fit(model, x.repeat(counts.astype(int), axis=0), procedure)
            assert result.status[0, 0, number] == fit.status
            if fit.converged:
                np.testing.assert_allclose(result.theta[0, 0, number], fit.theta, atol=1e-4)
                np.testing.assert_allclose(result.se[0, 0, number], fit.se, rtol=2e-3)
                np.testing.assert_allclose(result.intervals[0, 0, number], fit.conf_int(), atol=1e-2)
