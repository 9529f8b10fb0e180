import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import chisquare

import ebmjax as ebm
from tests import oracle
from tests.zoo import ZOO, Y


def agrees(draws, x, p):
    counts = (draws[:, None] == x).all(axis=2).sum(axis=0)
    assert counts.sum() == len(draws)
    return chisquare(counts, p / p.sum() * len(draws)).pvalue > 1e-3


@pytest.mark.slow_except("*-exact", "ising-gibbs", "rbm-gibbs")
@pytest.mark.parametrize("method", ["exact", "gibbs"])
@pytest.mark.parametrize("name", ["ising", "potts", "ordinal on a graph", "crf", "rbm", "kpairwise", "boltzmann"])
def test_draws_agree_with_enumeration(name, method):
    case = ZOO[name]
    y = Y[:1] if case.model.conditional else None
    x, p = case.distribution(Y[0])
    assert agrees(ebm.sample(case.model, case.params, 20_000, y=y, method=method), x, p)
    held = x[:, 1] == 1
    assert agrees(ebm.sample(case.model, case.params, 20_000, y=y, clamp={1: 1}, method=method), x[held], p[held])


@pytest.mark.slow_except("exact")
@pytest.mark.parametrize("method", ["exact", "gibbs"])
def test_each_row_has_its_own_y_and_clamp(method):
    case, clamps = ZOO["crf"], np.array([[-1, -1, -1], [1, -1, -1], [-1, 0, 1]])
    options = {"y": np.tile(Y, (3000, 1)), "clamp": np.tile(clamps, (3000, 1)), "method": method}
    draws = ebm.sample(case.model, case.params, **options)
    found = ebm.marginals(case.model, case.params, y=Y, clamp=clamps, method=method)
    for k, clamp in enumerate(clamps):
        x, p = case.distribution(Y[k])
        held = ((x == clamp) | (clamp < 0)).all(axis=1)
        assert agrees(draws[k::3], x[held], p[held])
        np.testing.assert_allclose(
            found[k, :, 1], p[held] @ x[held] / p[held].sum(), atol=1e-12 if method == "exact" else 0.02
        )


def test_the_pure_step_leaves_the_distribution_unchanged():
    case = ZOO["potts on a graph"]
    x, p = case.distribution()
    start = np.random.default_rng(0).choice(x, 20_000, p=p)
    step = jax.jit(jax.vmap(lambda key, x: ebm.gibbs_step(case.model, case.params, key, x, clamped=np.arange(3) == 1)))
    moved = np.asarray(step(jax.random.split(jax.random.key(0), 20_000), start))
    assert agrees(moved, x, p)
    assert (moved != start).any(axis=0).tolist() == [True, False, True]


def test_seeds_repeat():
    case = ZOO["ising"]
    first, again, other = (ebm.sample(case.model, case.params, 50, seed=seed) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()


def two_modes(d, strength):
    model = ebm.Ising(d, tied=True)
    return model, model.unflatten([-strength * (d - 1) / 2, strength])


@pytest.mark.optimised
@pytest.mark.slow
def test_chains_that_do_not_mix_warn_unless_tempering_mends_it():
    with pytest.warns(ebm.FitWarning, match="not mixed.*tempering=True"):
        ebm.sample(*two_modes(30, 0.5), 100, tempering=False)
    model, params = two_modes(30, 0.5)
    tilted = params._replace(fields=params.fields + np.log(3) / 30)
    assert ebm.sample(model, tilted, 20_000).mean() == pytest.approx(0.75, abs=0.03)


def trap(p, x):
    """All ones is a state that no chain can find or leave. It has next to no probability."""
    return -p * jnp.all(x == 1)


def test_chains_from_the_corners_warn_but_give_no_draws():
    with pytest.warns(ebm.FitWarning, match="not mixed"):
        x = ebm.sample(ebm.Model(trap, 20.0, [2] * 60, derive=False), 20.0, 64, tempering=False)
    assert x.sum(axis=1).max() < 55


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The Gibbs chains have not mixed")
def test_chains_start_where_the_user_says():
    model, params = two_modes(30, 0.5)
    starts = np.repeat([[0], [1], [1]], 30, axis=1)
    for n, expected in [(None, [0, 1, 1]), (2, [0, 1]), (3000, [0, 1, 1] * 1000)]:
        assert ebm.sample(model, params, n, init=starts).mean(axis=1).round().tolist() == expected
    clamps = np.where(np.arange(30) == 0, [[1], [0], [1]], -1)
    x = ebm.sample(model, params, init=starts, clamp=clamps)
    assert (x[:, 0].tolist(), x.mean(axis=1).round().tolist()) == ([1, 0, 1], [0, 1, 1])


def test_a_few_free_sites_of_a_large_model_are_exact():
    model, params = two_modes(30, 0.5)
    x = np.arange(30) % 3 == 0
    found = ebm.marginals(model, params, clamp=np.where(np.arange(30) == 4, -1, x), method="exact")
    assert found[4, 1] == pytest.approx(1 / (1 + np.exp(7.25 - 5)))
    np.testing.assert_allclose(ebm.conditionals(model, params, x)[4], found[4], rtol=1e-5)
    with pytest.raises(ebm.InputError, match="2\\^24"):
        ebm.marginals(model, params, method="exact")


@pytest.mark.filterwarnings("ignore:The states were searched")
@pytest.mark.parametrize("method", ["exact", "gibbs"])
def test_the_most_probable_state(method):
    case = ZOO["potts"]
    x, p = case.distribution()
    assert ebm.most_probable(case.model, case.params, method=method).tolist() == x[p.argmax()].tolist()
    best = ebm.most_probable(case.model, case.params, clamp={"x2": 1}, method=method)
    assert best.tolist() == x[(p * (x[:, 2] == 1)).argmax()].tolist()


@pytest.mark.parametrize("name", ["potts", "crf", "rbm", "rbm without fields"])
def test_log_z_and_entropy_exactly_and_by_annealing(name):
    case = ZOO[name]
    y, (x, p) = Y[:1] if case.model.conditional else None, case.distribution(Y[0])
    named = dict(zip(case.model.names, case.theta, strict=True))
    truths = logsumexp([-case.energy(named, row, Y[0]) for row in x]), -p @ np.log(p)
    for function, truth in zip((ebm.log_partition, ebm.entropy), truths, strict=True):
        np.testing.assert_allclose(function(case.model, case.params, y=y).value, truth, rtol=1e-12)
        annealed = function(case.model, case.params, y=y, method="ais", steps=100)
        assert abs(annealed.value - truth) < 4 * annealed.error < 0.5


@pytest.mark.optimised
@pytest.mark.slow
def test_annealed_errors_are_calibrated_on_a_large_rbm():
    model = ebm.RBM(40, 6)
    params = model.unflatten(np.random.default_rng(0).normal(0, 0.5, model.size))
    hidden = oracle.states([2] * 6)
    truth = logsumexp(hidden @ params.offsets + np.logaddexp(0, hidden @ params.weights.T + params.fields).sum(axis=1))
    assert ebm.log_partition(model, params) == (pytest.approx(truth), 0, "exact")
    runs = [ebm.log_partition(model, params, method="ais", chains=100, steps=100, seed=seed) for seed in range(20)]
    assert 0.6 < np.sqrt(np.mean([((run.value - truth) / run.error) ** 2 for run in runs])) < 1.5
    with pytest.warns(ebm.FitWarning, match="annealing chains"):
        ebm.log_partition(model, params._replace(weights=5 * params.weights), method="ais", chains=100, steps=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clamp": {0: 2}}, "states 0"),
        ({"clamp": {"z": 0}}, "no site 'z'"),
        ({"n": 0}, "whole number"),
        ({"n": 2**30}, "limit"),
        ({"y": Y}, "no y"),
        ({"init": [0, 2, 0]}, "init must be states"),
        ({"init": [0, 1, 0, 0][: len(ZOO["ising"].model.sizes)], "method": "exact"}, "for Gibbs chains"),
    ],
)
def test_bad_questions(options, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.sample(ZOO["ising"].model, ZOO["ising"].params, **options)


@pytest.mark.slow
def test_one_stuck_case_among_many_warns():
    model = ebm.Model(lambda p, x, y: -p * y * (2 * x - 1).sum() ** 2, 1.0, [2] * 12, conditional=True)
    with pytest.warns(ebm.FitWarning, match="not mixed"):
        ebm.marginals(model, 1.0, y=np.r_[0.25, np.linspace(0, 0.01, 199)], method="gibbs", tempering=False)
