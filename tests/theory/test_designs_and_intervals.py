"""Transfers designed from draws against enumeration, and the intervals of `simulate` against those of `fit`."""

import networkx as nx
import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.errors import collected_warnings
from ebmjax.theory.population import population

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
