"""Tempering against Kaufman's exact solution of the periodic lattice, and under `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import ebmjax as ebm
from benchmarks.structure import torus
from tests import oracle


def kaufman(side, coupling):
    """log Z for spins of ±1 (Kaufman, 1949)."""
    angles = np.arccosh(np.cosh(2 * coupling) / np.tanh(2 * coupling) - np.cos(np.pi * np.arange(2 * side) / side))
    angles[0] = 2 * coupling + np.log(np.tanh(coupling))
    factors = np.array([2 * f(side * angles[first::2] / 2) for f in (np.cosh, np.sinh) for first in (0, 1)])
    products = logsumexp(np.log(abs(factors)).sum(axis=1), b=np.sign(factors).prod(axis=1))
    return side**2 / 2 * np.log(2 * np.sinh(2 * coupling)) - np.log(2) + products


def bonds(x, side):
    spins = 2 * np.asarray(x, int).reshape(*x.shape[:-1], side, side) - 1
    return sum((spins * np.roll(spins, 1, axis)).sum(axis=(-2, -1)) for axis in (-2, -1))


def lattice(side, coupling):
    """In states, the energy is that of the spins plus 2·side²·coupling."""
    return ebm.Ising(side**2, graph=torus(side), tied=True), np.array([-8 * coupling, 4 * coupling])


def test_kaufman_s_formula_itself():
    assert kaufman(4, 0.3) == pytest.approx(logsumexp(0.3 * bonds(oracle.states([2] * 16), 4)))


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.parametrize("coupling", [0.3, 0.44, 0.6])
def test_a_lattice_has_kaufman_s_energy_and_both_signs(coupling):
    model, theta = lattice(16, coupling)
    exact = (kaufman(16, coupling + 1e-5) - kaufman(16, coupling - 1e-5)) / 2e-5
    result = ebm.temper(model, theta, jax.random.key(0), draws=300, sweeps=1600)
    assert result.mixed
    for values, truth in [(bonds(result.draws, 16), exact), (np.sign(np.mean(result.draws, axis=2) - 0.5), 0)]:
        of_chains = values.mean(axis=1)
        assert abs(of_chains.mean() - truth) < 3.3 * of_chains.std(ddof=1) / 4


@pytest.mark.optimised
@pytest.mark.slow
def test_sample_and_log_z_temper_a_cold_lattice(set_limits):
    set_limits(elimination_cells=0)
    model, theta = lattice(8, 0.6)
    x = ebm.sample(model, theta, 4000)
    assert bonds(x, 8).mean() == pytest.approx((kaufman(8, 0.60001) - kaufman(8, 0.59999)) / 2e-5, abs=0.6)
    assert np.sign(x.mean(axis=1) - 0.5).mean() == pytest.approx(0, abs=0.1)
    log_z = ebm.log_partition(model, theta, method="tempering")
    assert abs(log_z.value + 2 * 8**2 * 0.6 - kaufman(8, 0.6)) < 3.3 * log_z.error < 0.3


@pytest.mark.slow
def test_tempering_maps_over_parameters_with_clamps_and_unequal_sizes():
    model, clamp = ebm.Potts([2, 3, 4, 3]), np.array([-1, 2, -1, -1])
    thetas = np.random.default_rng(0).normal(0, 2, (3, model.size))
    result = jax.jit(jax.vmap(lambda theta: ebm.temper(model, theta, jax.random.key(0), clamp=clamp, draws=2000)))(
        thetas
    )
    assert result.mixed.all() and (result.swap_rates > 0.3).all()
    for theta, draws in zip(thetas, result.draws, strict=True):
        shares = np.mean(np.asarray(draws)[..., None] == np.arange(4), axis=(0, 1))
        np.testing.assert_allclose(shares, ebm.marginals(model, theta, clamp=clamp), atol=0.02)


@pytest.mark.slow
def test_a_mode_that_tempering_cannot_find_is_reported():
    model = ebm.Model(lambda p, x: -p * jnp.all(x == 1), 60.0, [2] * 30, derive=False)
    assert not ebm.temper(model, 60.0, jax.random.key(0), sweeps=100, draws=10).mixed
    with pytest.warns(ebm.FitWarning, match="tempering did not mend it"):
        ebm.sample(model, 60.0, 10, sweeps=20)


@pytest.mark.optimised
@pytest.mark.slow
def test_log_z_of_a_cold_lattice_by_either_method_and_calibrated_errors_of_tempering(set_limits):
    set_limits(elimination_cells=0)
    for seed in range(2):
        run = ebm.log_partition(*lattice(6, 1.2), steps=300, seed=seed)
        assert run.method == "ais" and abs(run.value - (kaufman(6, 1.2) - 2 * 36 * 1.2)) < 3 * run.error
    model, theta = lattice(4, 0.8)
    for function in (ebm.log_partition, ebm.entropy):
        exact = function(model, theta).value
        runs = [function(model, theta, method="tempering", steps=200, seed=seed) for seed in range(20)]
        assert 0.7 < np.sqrt(np.mean([((run.value - exact) / run.error) ** 2 for run in runs])) < 1.4


def test_tempered_chains_that_fail_still_give_draws_of_their_own():
    with pytest.warns(ebm.FitWarning, match="not mixed"):
        x = ebm.sample(ebm.Ising(40, tied=True), [-19, 1], 500, clamp={0: 1}, tempering=True, sweeps=2)
    assert x[:, 0].all()


@pytest.mark.slow
def test_tempering_keeps_to_a_hard_constraint():
    def hard_core(p, x):
        return -p * x.sum() + jnp.where(x[1:] * x[:-1] > 0, jnp.inf, 0).sum()

    model = ebm.Model(hard_core, 0.5, [2] * 20)
    result = ebm.temper(model, 0.5, jax.random.key(0), sweeps=400)
    assert result.mixed and not (result.draws[..., 1:] * result.draws[..., :-1]).any()
    assert result.draws.mean() == pytest.approx(ebm.marginals(model, 0.5)[:, 1].mean(), abs=0.005)
    with pytest.raises(ebm.InputError, match="forbids"):
        ebm.log_partition(model, 0.5, method="tempering")
