"""The bounds on log Z, and the scores that carry them, against closed forms."""

import io
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import comb, logsumexp

import ebmjax as ebm
from benchmarks import bounds as models
from ebmjax.sampling.bounds import from_both_sides
from ebmjax.sampling.known_rows import KnownRows
from ebmjax.sampling.narrow_modes import Weighted
from tests import oracle


def holds(bounds, truth):
    return np.all((bounds.lower <= truth) & (truth <= bounds.upper))


def test_an_exact_value_is_its_own_bounds_and_still_unpacks_as_three():
    log_z = pickle.loads(pickle.dumps(ebm.log_partition(ebm.Ising(3), np.zeros(6))))
    value, error, method = log_z
    assert (value, error, method) == (pytest.approx(3 * np.log(2)), 0, "exact")
    assert (log_z.lower, log_z.upper, log_z.note) == (value, value, "")
    with pytest.raises(ebm.InputError, match="kernel must be"):
        ebm.log_partition(ebm.Ising(3), np.zeros(6), kernel="gibbs")


@pytest.mark.parametrize("spread", [0.1, 0.5, 1.5, 4])
def test_the_margins_cover_normal_log_weights(spread):
    """With log Z = 0, Crooks's relation puts their means at ∓ half of their variance."""
    rng = np.random.default_rng(0)
    zeros = np.zeros(128)

    def run():
        forward, reverse = (Weighted(rng.normal(sign * spread**2 / 2, spread, 128), zeros, zeros) for sign in (-1, 1))
        return from_both_sides(forward, reverse, None, 0, np.arange(128), has_rows=True)

    runs = [run() for _ in range(300)]
    assert np.mean([holds(estimate, 0) for estimate in runs]) >= 0.97
    assert np.mean([abs(estimate.values[0]) < 2 * estimate.errors[0] for estimate in runs]) >= 0.9


def test_likelihood_scores_are_a_plain_array_with_bounds():
    x = oracle.draw_ising(3, 100, spread=1)
    scores = ebm.fit("ising", x).score(x, kind="likelihood")
    for each in (scores, pickle.loads(pickle.dumps(scores))):
        assert (each.lower == scores).all() and (each.upper == scores).all() and (each.error, each.note) == (0, "")
    assert type(scores.mean()) is type(scores[0]) is np.float64
    assert type(scores[:2]) is type(-scores) is type(np.exp(scores)) is np.ndarray
    assert pd.Series(scores).sum() == pytest.approx(float(jnp.sum(scores)))


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ebmjax.FitWarning")
@pytest.mark.parametrize("make", [models.small_rbm, models.chain, models.two_modes])
def test_the_bounds_hold_the_exact_value(make):
    share, gap = models.covered(make, 6, chains=64, steps=20)
    assert share == 1 and gap < 3


@pytest.mark.optimised
@pytest.mark.slow
def test_annealing_lengthens_itself_within_its_work_and_claims_no_upper_bound_without_rows(set_limits):
    model, params, log_z, x = models.chain(np.random.default_rng(0), 500)
    set_limits(first_annealing_steps=10)
    bounds = ebm.log_partition(model, params, method="ais", init=x, chains=64)
    assert holds(bounds, log_z) and bounds.upper - bounds.lower <= 0.2 and "drawn from the model" in bounds.note
    alone = ebm.log_partition(model, params, method="ais", chains=64, steps=100)
    assert alone.lower < log_z and alone.upper == np.inf and "no upper bound" in alone.note
    set_limits(first_annealing_steps=10, annealing_work=0)
    with pytest.warns(ebm.FitWarning, match="After 10 steps"):
        assert holds(ebm.log_partition(model, params, method="ais", init=x, chains=64), log_z)


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ebmjax.FitWarning")
def test_the_bounds_hold_on_one_hot_groups_whose_rows_are_unlike_the_model():
    share, gap = models.covered(models.one_hot, 2, chains=64, steps=300)
    assert share == 1 and gap < 3


def two_phases(p, x):
    """The last 40 sites bind in pairs, but only while nearly all of the first 30 are off."""
    return -p * (x[:30].sum() < 3) * (x[30::2] == x[31::2]).sum()


@pytest.mark.optimised
@pytest.mark.slow
def test_a_phase_that_forward_chains_miss_shows_in_the_error_and_the_upper_bound():
    model = ebm.Model(two_phases, 0.0, [2] * 70, derive=False)
    ordered = 1 + 30 + 435
    log_z = np.logaddexp(np.log(2**30 - ordered) + 40 * np.log(2), np.log(ordered) + 20 * np.log(2 * np.exp(3) + 2))
    x = np.hstack([np.zeros((200, 30), int), np.random.default_rng(0).integers(2, size=(200, 20)).repeat(2, axis=1)])
    with pytest.warns(ebm.FitWarning, match="may be too low"):
        alone = ebm.log_partition(model, 3.0, chains=64, steps=30)
    assert 1 < log_z - alone.value < 2 * alone.error
    with pytest.warns(ebm.FitWarning, match="may be too low"):
        assert holds(ebm.log_partition(model, 3.0, init=x, chains=64, steps=5), log_z)


@pytest.mark.optimised
@pytest.mark.slow
def test_bounds_that_cross_say_so_and_the_larger_is_the_cautious_one():
    """The rows are in a light mode, and the heavy one is opposite. Equal frequencies let forward chains reach both."""
    overlap = 1 - np.arange(25) / 12
    log_weights = 24 * overlap**2 - 3 * overlap
    model, params, log_z, _ = models.by_distance(log_weights, np.random.default_rng(0), 1)
    row = np.arange(24)[None] % 2

    def from_copies(copies):
        rows = KnownRows(row, np.array([copies]), np.zeros(1, int), counts=np.ones((24, 2)) * 10)
        return ebm.log_partition(model, params, method="ais", init=rows, steps=100)

    assert from_copies(1).upper == np.inf  # One row may lie in a light mode by chance.
    with pytest.warns(ebm.FitWarning, match="cross by .* a mode far from the data"):
        bounds = from_copies(100)
    assert bounds.lower < log_z - 1 and bounds.value < bounds.upper and bounds.upper == pytest.approx(log_z, abs=0.3)


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, ebm.kernels.langevin(2)])
def test_the_bounds_count_forbidden_states_and_unequal_sizes_for_each_y(kernel):
    def energy(p, x, y):
        return -p * y * x.sum() + jnp.where((x[1:] * x[:-1] > 1).any(), jnp.inf, 0)

    sizes = [2, 3, 4, 2, 3]
    model = ebm.Model(energy, 0.0, sizes, conditional=True)
    y = np.array([-1.0, 1.0]).repeat(100)
    states = oracle.states(sizes)
    allowed = states[(states[:, 1:] * states[:, :-1] <= 1).all(axis=1)]
    log_z = logsumexp(0.5 * y[:, None] * allowed.sum(axis=1), axis=1)
    options = {"y": y, "method": "ais", "kernel": kernel, "steps": 50}
    bounds = ebm.log_partition(model, 0.5, init=ebm.sample(model, 0.5, y=y), **options)
    assert holds(bounds, log_z) and (bounds.upper - bounds.lower <= 0.2).all()
    unmatched = ebm.log_partition(model, 0.5, init=allowed[:7], **options)
    assert np.isinf(unmatched.upper).all()


def test_annealing_refuses_an_energy_that_forbids_nearly_every_state():
    model = ebm.Model(lambda p, x: jnp.where(x.sum() > 0, jnp.inf, p), 0.0, [2] * 40, derive=False)
    with pytest.raises(ebm.InputError, match="annealing cannot start"):
        ebm.log_partition(model, 0.0, method="ais")


@pytest.mark.optimised
@pytest.mark.slow
def test_scores_and_the_command_carry_both_bounds(cli, tmp_path, set_limits):
    set_limits(annealing_work=0)
    x = (np.random.default_rng(0).random((200, 26)) < 0.1).astype(int)
    table = pd.DataFrame(x).add_prefix("x")
    fit = ebm.fit(ebm.Ising(26, tied=True), table)
    field, coupling = fit.theta
    ones = np.arange(27)
    log_weights = field * ones + coupling * ones * (ones - 1) / 2
    truth = log_weights[x.sum(axis=1)] - logsumexp(log_weights, b=comb(26, ones))
    scores = fit.score(table, kind="likelihood")
    assert holds(scores, truth) and holds(scores, scores) and (scores.upper - scores.lower < 0.05).all()

    fit.save(tmp_path / "fit.ebm")
    loaded = ebm.load(tmp_path / "fit.ebm").log_partition()
    assert loaded.error < 0.01 and loaded.upper == np.inf  # It starts from the table's sites, but has no rows.
    table.to_csv(tmp_path / "rows.csv", index=False)
    outcome = cli("score", tmp_path / "fit.ebm", tmp_path / "rows.csv", "--kind", "likelihood")
    printed = pd.read_csv(io.StringIO(outcome.out))
    assert list(printed) == ["row", "log_likelihood_nats", "lower", "upper"] and holds(printed, truth)
    assert "treats the rows as drawn from the model" in " ".join(outcome.err.split())
