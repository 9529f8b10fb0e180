"""Results that rest on random draws, against their exact values: log Z, a designed transfer and a simulated power."""

from functools import partial

import networkx as nx
import numpy as np

import ebmjax as ebm

from .populations import Chains, rejected

_SITES, _FIELD = 30, -0.3
_ZERO_INFLATED = ebm.Model(lambda p, x: -p[0] * x.sum() - p[1] * (x.sum() == 0), np.zeros(2), [2] * _SITES)
_TORUS = ebm.Ising(9, graph=nx.convert_node_labels_to_integers(nx.grid_2d_graph(3, 3, periodic=True)), tied=True)
_ORDERED = np.array([-2.8, 1.4])


def log_z_with_a_corner(rng):
    """The state of all zeros has half of the mass. Power is for telling log Z from that without the corner."""
    without_corner = _SITES * np.log1p(np.exp(_FIELD))
    log_z = ebm.log_partition(_ZERO_INFLATED, [_FIELD, without_corner], seed=int(rng.integers(2**31)))
    return {
        "cover": abs(log_z.value - np.log(2 * np.exp(without_corner) - 1)) <= 1.96 * log_z.error,
        "power": log_z.value - without_corner > 1.96 * log_z.error,
    }


def designed_transfer(draws, rng):
    """By enumeration, an alarm is a transfer that is worse than the logarithm, and power is for a better one."""
    states = ebm.sample(_TORUS, _ORDERED, draws, seed=int(rng.integers(2**31)))
    loss = ebm.compare(_TORUS, ebm.design_transfer(_TORUS, _ORDERED, draws=states), "pl", _ORDERED).log_det_difference
    return {"alarm": loss > 1e-9, "power": loss < -0.01}


def simulated_power(rng):
    """The powers of an edge's test by `simulate` and by `fit`, which should agree."""
    population, model = Chains(3, 0.15), ebm.Ising(3)
    study = ebm.simulate(
        model, "pl", population.theta, [200], datasets=50, seed=int(rng.integers(2**31)), progress=False
    )
    fits = [ebm.fit(model, population.rows(rng.random((200, 3)))) for _ in range(50)]
    return {
        "power by simulate": study.power[0, 0, 3],
        "power by fit": rejected([fit.to_frame().p.iloc[3] for fit in fits if fit.converged]),
    }


CELLS = [
    ("monte carlo: log Z with a mode at a corner", log_z_with_a_corner, 40),
    ("monte carlo: a transfer designed from 8,192 draws", partial(designed_transfer, 8192), 20),
    ("monte carlo: an edge's power at 15% yes in 200 rows", simulated_power, 20),
]
