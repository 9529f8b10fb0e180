"""Populations on narrow graphs: independent draws, and the exact Fisher information."""

import jax.numpy as jnp
import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.theory.populations import building
from ebmjax.theory.sweeps import running

EDGES = [(site, site + 1) for site in range(99) if site % 10 < 9] + [(site, site + 10) for site in range(90)]
LATTICE = ebm.Ising(100, graph=EDGES, tied=True)
THETA = np.array([-1.8, 1.0])


def curved_energy(params, x, y):
    """It is not linear in θ, so the Hessian of its log Z is not the information."""
    return jnp.exp(params[0]) * (x * y).sum() - params[0] * params[1] ** 2 * (x[1:] * x[:-1]).sum()


CHAIN = ebm.Model(curved_energy, np.array([0.3, 0.9]), [3] * 6, conditional=True)
Y = np.random.default_rng(0).normal(size=(2, 6))[[0, 1, 1]]


def lattice_log_z(theta):
    """By the transfer matrix between the lattice's rows."""
    rows = (np.arange(1024)[:, None] >> np.arange(10)) & 1
    within = np.exp(theta[0] * rows.sum(axis=1) + theta[1] * (rows[:, 1:] * rows[:, :-1]).sum(axis=1))
    between = np.exp(theta[1] * (rows @ rows.T))
    mass = within
    for _ in range(9):
        mass = mass @ between * within
    return np.log(mass.sum())


@pytest.mark.slow
@pytest.mark.optimised
def test_a_lattice_has_its_exact_information_and_independent_draws():
    steps = 1e-3 * np.eye(2)
    signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    information = [
        [sum(s * t * lattice_log_z(THETA + s * a + t * b) for s, t in signs) / 4e-6 for a in steps] for b in steps
    ]
    both = ebm.compare(LATTICE, "pl", "ml", THETA, draws=4096)
    assert (both.first.method, both.second.method, both.second.log_det_error) == ("independent draws", "exact", 0)
    np.testing.assert_allclose(both.second.J, information, rtol=1e-4)
    assert both.log_det_difference_error == pytest.approx(both.first.log_det_error)
    assert both.order == "undetermined" and both.log_det_difference > -3 * both.log_det_difference_error
    assert float(ebm.log_partition(LATTICE, THETA)) == pytest.approx(lattice_log_z(THETA), abs=1e-10)


def test_the_information_of_a_curved_conditional_energy_is_the_enumerated_one(monkeypatch):
    enumerated = ebm.asymptotics(CHAIN, "ml", CHAIN.params, y=Y)
    monkeypatch.setattr(building, "_MAX_AUTOMATIC_STATES", 0)
    eliminated = ebm.asymptotics(CHAIN, "ml", CHAIN.params, y=Y, draws=256)
    assert eliminated.exact and eliminated.sigma == pytest.approx(enumerated.sigma, rel=1e-9)


@pytest.mark.slow
def test_sweeps_and_simulations_draw_independently(monkeypatch):
    thetas = [[0.3, 0.9], [0.5, 1.5]]
    enumerated = ebm.sweep(CHAIN, ["ml", "pl"], thetas, y=Y)
    monkeypatch.setattr(running, "MAX_ENUMERATED", 0)
    monkeypatch.setattr(building, "_MAX_AUTOMATIC_STATES", 0)
    drawn = ebm.sweep(CHAIN, ["ml", "pl"], thetas, y=Y, method="auto", sweeps=1)
    assert drawn.log_det[:, 0] == pytest.approx(enumerated.log_det[:, 0], abs=1e-9)
    assert (abs(drawn.log_det - enumerated.log_det)[:, 1] < 4 * drawn.log_det_error[:, 1]).all()
    study = ebm.simulate(CHAIN, "pl", thetas[0], 400, datasets=100, y=Y, sweeps=1, draws=4096)
    assert abs(study.coverage - 0.95).max() < 0.08
