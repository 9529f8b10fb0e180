"""The errors of `sml` belong to the end of its last Newton step."""

import itertools

import numpy as np
import pytest

import ebmjax as ebm


@pytest.mark.slow
def test_an_edge_with_one_row_in_a_cell_has_the_error_of_exact_likelihood():
    states = np.array(list(itertools.product([0, 1], repeat=5)))
    a, b, c, d, e = states.T
    weights = np.exp(-0.8 * states.sum(axis=1) + 1.3 * a * b + b * c - 0.9 * d * e)
    rows = states[np.random.default_rng(0).choice(len(states), 500, p=weights / weights.sum())]
    with_both = np.flatnonzero(rows[:, 3] & rows[:, 4])
    rows[with_both[1:], 4] = 0

    sampled = ebm.fit("ising", rows, "sml")
    exact = ebm.fit("ising", rows, "ml")
    assert sampled.converged
    np.testing.assert_allclose(sampled.se, exact.se, rtol=0.25)
