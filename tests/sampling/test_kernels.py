"""Every kernel against enumeration, the gradient in the indicators, and the choice of the default."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

import ebmjax as ebm
from ebmjax.kernels import Kernel, Target, gibbs, langevin, metropolis
from ebmjax.models.copies import frozen_model
from ebmjax.models.energy import Energy
from ebmjax.sampling.chains import Chains, advance
from ebmjax.sampling.kernels import choose_kernel
from ebmjax.sampling.kernels.one_hot import WithOneHotMoves, one_hot_groups
from ebmjax.sampling.kernels.slopes import energy_and_slopes

KEY = jax.random.key(0)
THETA = np.array([0.6, -0.8, 0.3, 0.9])
TABLE = np.random.default_rng(0).normal(size=(4, 4))


def lopsided(key, x):
    """Proposes each state from 0 to 3 with its own probability, whether or not the site has that state."""
    log_p = jnp.log(jnp.array([0.4, 0.3, 0.2, 0.1]))
    site_key, state_key = jax.random.split(key)
    site = jax.random.randint(site_key, (), 0, len(x))
    state = jax.random.categorical(state_key, log_p)
    return x.at[site].set(state.astype(x.dtype)), log_p[x[site].astype(int)] - log_p[state]


class Redraw(Kernel):
    """A user's kernel, which redraws a share of the sites and tunes that share."""

    def init(self, x):
        return {"share": 0.5}

    def step(self, key, x, tuning, target):
        u = jax.random.uniform(key, (2, len(x) + 1))
        is_redrawn = (u[0, 1:] < tuning["share"]) & ~target.clamped
        new = jnp.where(is_redrawn, jnp.floor(u[1, 1:] * jnp.array(target.sizes, x.dtype)), x)
        is_accepted = ~(jnp.log(u[0, 0]) > target.energy(x) - target.energy(new))
        share = jnp.clip(tuning["share"] + jnp.where(is_accepted, 0.05, -0.05), 0.3, 0.9)
        return jnp.where(is_accepted, new, x), {"share": share}


class Still(Kernel):
    def step(self, key, x, tuning, target):
        return x, tuning


def smooth(p, x):
    return p @ x + jnp.sin(2 * x[0] * x[1]) - 0.4 * x[2] * x[3]


def forbidding(p, x):
    looked_up = jnp.asarray(TABLE)[np.arange(4), x.astype(int)]
    return jnp.where(x[0] + x[2] > 2, jnp.inf, p @ jnp.tanh(looked_up + looked_up[::-1]))


def looping(p, x):
    """Reverse differentiation refuses this loop, so the energy has no gradient in x."""
    remainder = jax.lax.while_loop(lambda value: value > 1, lambda value: value - 1.3, 2 + smooth(p, x))
    return jnp.where(x[0] + x[2] > 2, jnp.inf, remainder)


KERNELS = {"gibbs": gibbs(), "langevin": langevin(2), "metropolis": metropolis(lopsided), "own": Redraw()}
CASES = {"binary": (smooth, [2] * 4), "forbidding": (forbidding, [2, 3, 4, 2]), "looping": (looping, [2, 3, 4, 2])}


def all_states(sizes):
    return np.array(list(itertools.product(*map(range, sizes))), float)


def assert_follows(x, states, energies):
    """Pearson's test of independent draws x against the energies of all the states."""
    counts = (np.asarray(x)[:, None] == states).all(axis=2).sum(axis=0)
    p = softmax(-np.asarray(energies, float))
    assert counts[p > 0].sum() == len(x)
    assert chisquare(counts[p > 0], len(x) * p[p > 0]).pvalue > 1e-4


@pytest.mark.slow_except("langevin-forbidding")
@pytest.mark.parametrize(
    ("name", "case"), [("langevin", "binary"), ("langevin", "forbidding"), *((name, "looping") for name in KERNELS)]
)
def test_draws_agree_with_enumeration(name, case):
    energy, sizes = CASES[case]
    model = ebm.Model(energy, THETA, sizes)
    states = all_states(sizes)
    states = states[states[:, 3] == 1]
    x = ebm.sample(
        model, THETA, 2048, clamp={3: 1}, chains=64, sweeps=40, thin=16, kernel=KERNELS[name], tempering=False
    )
    assert_follows(x, states, jax.vmap(energy, (None, 0))(THETA, states))


@pytest.mark.slow
def test_moves_within_one_hot_groups_agree_with_enumeration():
    model = ebm.Model(smooth, THETA, [2] * 4)
    kernel = WithOneHotMoves(gibbs(), ((0, 2, 3),))
    x = ebm.sample(model, THETA, 2048, chains=64, sweeps=40, thin=4, kernel=kernel, tempering=False)
    assert_follows(x, all_states([2] * 4), jax.vmap(smooth, (None, 0))(THETA, all_states([2] * 4)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gibbs", "langevin", "own"])
def test_a_kernel_follows_a_target_that_changes_between_sweeps(name):
    sizes = [2, 3, 4, 2]
    model = frozen_model(ebm.Model(forbidding, THETA, sizes), None)
    kernel = choose_kernel(model, KERNELS[name])
    theta, base = jnp.asarray(THETA), jnp.asarray(TABLE.T)

    def chain(key):
        def sweep(number, x):
            is_early = number < 3
            target = Target(model, jnp.where(is_early, -3 * theta, theta), beta=jnp.where(is_early, 1, 0.4), base=base)
            return kernel.step(jax.random.fold_in(key, number), x, kernel.init(x), target)[0]

        return jax.lax.fori_loop(0, 40, sweep, jnp.zeros(4))

    states = all_states(sizes)
    independent = TABLE.T[np.arange(4), states.astype(int)].sum(axis=1)
    energies = 0.4 * jax.vmap(forbidding, (None, 0))(THETA, states) + 0.6 * independent
    assert_follows(jax.jit(jax.vmap(chain))(jax.random.split(KEY, 1500)), states, energies)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [ebm.Ising(17), ebm.Potts([2, 3] * 9, graph=[(i, i + 1) for i in range(17)])], ids=["blocks", "colours"]
)
def test_fast_sweeps_draw_the_independent_sites_at_the_start_of_a_path(model):
    rng = np.random.default_rng(0)
    base = rng.normal(size=(len(model.sizes), max(model.sizes)))
    target = Target(model, jnp.asarray(rng.normal(size=model.size)), beta=0.0, base=base)
    sweep = jax.jit(jax.vmap(lambda key: gibbs().step(key, jnp.zeros(len(base)), None, target)[0]))
    x = np.asarray(sweep(jax.random.split(KEY, 4000)))
    states = np.arange(base.shape[1])
    expected = softmax(np.where(states < np.array(model.sizes)[:, None], -base, -np.inf), axis=1)
    np.testing.assert_allclose((x[..., None] == states).mean(axis=0), expected, atol=0.035)


@pytest.mark.slow
def test_langevin_keeps_to_infinite_parameters_of_a_built_in_model():
    model = ebm.Potts([2, 3, 3])
    theta = np.random.default_rng(0).normal(size=model.size)
    theta[-1] = -np.inf
    exact = ebm.marginals(model, theta)
    np.testing.assert_allclose(ebm.marginals(model, theta, kernel=langevin(2), sweeps=200), exact, atol=0.02)


ENCODINGS = {
    "one_hot": lambda x: jnp.sum(jax.nn.one_hot(x.astype(int), 4) * TABLE),
    "integer product": lambda x: jax.nn.one_hot(x.astype(int), 4, dtype=int).ravel() @ jnp.asarray(TABLE).ravel(),
    "embedding": lambda x: jnp.trace(jnp.asarray(TABLE)[x.astype(int)]),
    "two indices": lambda x: jnp.asarray(TABLE)[np.arange(4), x.astype(int)].sum(),
    "take_along_axis": lambda x: jnp.take_along_axis(jnp.asarray(TABLE), x.astype(int)[:, None], axis=1).sum(),
    "python loop": lambda x: sum(jnp.asarray(TABLE)[i, x[i].astype(int)] for i in range(4)),
    "where": lambda x: jnp.where(x[np.array([2, 0, 1])] == 1, TABLE[0, :3], -1).sum() + x @ TABLE[1],
}


@pytest.mark.slow_except("one_hot", "embedding")
@pytest.mark.parametrize("name", ENCODINGS)
def test_slopes_are_the_gradient_in_the_indicators(name):
    """Each encoding is a sum over the sites, so its square has the gradient 2·sum × the change in the sum."""
    encoding = ENCODINGS[name]
    model = frozen_model(ebm.Model(lambda p, x: p * encoding(x) ** 2, 0.5, [4] * 4), None)
    x = np.array([1, 3, 0, 2], np.float32)
    changed = np.where(np.eye(4, dtype=bool)[:, None], np.arange(4, dtype=np.float32)[:, None], x)

    @jax.jit
    def both(theta):
        return energy_and_slopes(Energy.at(model, theta), x)(x), jax.vmap(jax.vmap(encoding))(changed)

    (value, slopes), sums = jax.device_get(both(jnp.array([0.5])))
    assert value == pytest.approx(sums[0, 1] ** 2 / 2, rel=1e-5)
    np.testing.assert_allclose(slopes - slopes[:, :1], sums[0, 1] * (sums - sums[:, :1]), atol=1e-4)


def perceptron(features, sites, states, width=64):
    rng = np.random.default_rng(0)
    inputs = features(jnp.zeros(sites)).size
    params = (rng.normal(size=(inputs, width)) / inputs**0.5, rng.normal(size=(width, width)) / width**0.5)
    return ebm.Model(
        lambda p, x: jnp.tanh(jnp.tanh(features(x) @ p[0]) @ p[1]).sum(), params, [states] * sites, derive=False
    )


def test_the_default_is_langevin_only_where_a_sweep_is_slow_and_a_gradient_exists():
    def default(model):
        return choose_kernel(frozen_model(model, None), None)

    assert default(perceptron(lambda x: x, 100, 2)) == langevin()
    assert default(perceptron(lambda x: jax.nn.one_hot(x.astype(int), 4).ravel(), 40, 4)) == langevin()
    assert default(perceptron(lambda x: jnp.floor(x.cumsum()) % 2 > 0, 100, 2)) == gibbs()
    assert default(perceptron(lambda x: x, 30, 2, width=4)) == gibbs()
    assert default(ebm.Ising(500)) == gibbs()


@pytest.mark.slow
@pytest.mark.parametrize("states", [2, 4])
def test_langevin_tunes_itself_and_stops_when_told(states):
    model = frozen_model(
        perceptron(lambda x: jax.nn.one_hot(x.astype(int), states).ravel(), 40, states, width=16), None
    )
    theta = 3 * jnp.asarray(model.flatten(model.params))
    run = jax.jit(lambda key, chains, sweeps, tuning: advance(model, theta, key, chains, sweeps, 0, tuning))
    tuned = run(KEY, Chains.at(jnp.zeros((200, 40)), kernel=langevin(1)), 100, 100).pooled()
    after = run(jax.random.key(1), tuned, 1, 0)
    np.testing.assert_array_equal(after.tuning, tuned.tuning)
    changes = np.sum(np.asarray(after.x != tuned.x), axis=2)
    assert 0.4 < np.mean(changes > 0) < 0.75
    assert changes[changes > 0].mean() > 2


@pytest.mark.slow
def test_gibbs_takes_over_from_a_default_that_does_not_mix(set_limits):
    """The gradient of this energy is a thousand times too large, and has the wrong sign."""
    set_limits(gibbs_states=0, cheap_sweep_work=0, langevin_gain=0)
    model = ebm.Model(
        lambda p, x: p * x.sum() + 100 * jnp.sin(2 * np.pi * (x - 0.5) ** 2 * 4).sum(), 0.5, [2] * 200, derive=False
    )
    assert choose_kernel(frozen_model(model, None), None) == langevin()
    options = {"method": "gibbs", "sweeps": 20, "tempering": False}
    np.testing.assert_array_equal(
        ebm.sample(model, 0.5, 32, **options), ebm.sample(model, 0.5, 32, kernel=gibbs(), **options)
    )


@pytest.mark.slow
def test_a_kernel_that_keeps_a_sum_draws_given_it_without_a_warning():
    def swap(key, x):
        pair = jax.random.randint(key, (2,), 0, len(x))
        return x.at[pair].set(x[pair[::-1]]), 0.0

    model = ebm.Model(smooth, THETA, [2] * 4)
    x = ebm.sample(model, THETA, 1024, init=[1, 1, 0, 0], sweeps=60, kernel=metropolis(swap))
    states = all_states([2] * 4)
    states = states[states.sum(axis=1) == 2]
    assert_follows(x, states, jax.vmap(smooth, (None, 0))(THETA, states))


@pytest.mark.slow
def test_a_kernel_that_is_only_trapped_at_a_corner_still_warns():
    model = ebm.Model(lambda p, x: p * (x.sum() == 0), 0.0, [2] * 4)
    with pytest.warns(ebm.FitWarning, match="have not mixed"):
        ebm.sample(model, -30.0, 8, init=[1, 1, 1, 1], sweeps=4, kernel=metropolis(lopsided))


def test_one_hot_groups_are_found_in_any_order_and_not_among_independent_sites():
    rng = np.random.default_rng(0)
    answers = [np.eye(size, dtype=int)[rng.choice(size, 300, p=softmax(-np.arange(size)))] for size in (2, 6, 4)]
    x = np.hstack([*answers, rng.random((300, 20)) < np.linspace(0, 1, 20)])
    expected = {(0, 1), (2, 3, 4, 5, 6, 7), (8, 9, 10, 11)}
    assert set(one_hot_groups(x, (2,) * 32)) == expected
    order = rng.permutation(32)
    assert {tuple(sorted(order[list(group)])) for group in one_hot_groups(x[:, order], (2,) * 32)} == expected
    assert one_hot_groups(x[:, 12:], (2,) * 20) == one_hot_groups(x[:10], (2,) * 32) == ()


def test_a_kernel_that_does_not_move_is_caught():
    model = ebm.Model(smooth, THETA, [2] * 4)
    for init in (None, [0, 1, 0, 1]):
        with pytest.warns(ebm.FitWarning, match="The Still chains have not mixed"):
            ebm.sample(model, THETA, 1, kernel=Still(), init=init, tempering=False)


@pytest.mark.slow
def test_a_changed_closure_is_not_served_stale():
    model = ebm.Model(smooth, THETA, [2] * 4)
    goal = np.zeros(4)
    kernel = metropolis(lambda key, x: (goal, 1e3))
    for goal[:] in ([1, 0, 0, 1], [0, 1, 1, 1]):
        assert ebm.sample(model, THETA, 1, kernel=kernel).tolist() == [goal.tolist()]


@pytest.mark.slow
def test_tempered_langevin_crosses_between_modes():
    model = ebm.Ising(12, tied=True)
    theta = [-5.45, 1.0]
    result = ebm.temper(model, theta, KEY, sweeps=200, kernel=langevin(3))
    assert result.mixed
    assert result.draws.mean() == pytest.approx(ebm.marginals(model, theta)[0, 1], abs=0.05)


def test_the_default_is_chosen_for_an_energy_that_reads_a_traced_value():
    def draws(scale):
        model = ebm.Model(lambda p, x: scale * jnp.tanh(x @ p).sum(), np.zeros((30, 2)), [2] * 30)
        return ebm.temper(model, jnp.ones((30, 2)), KEY).draws

    assert jax.eval_shape(draws, 1.0).shape == (16, 256, 30)


@pytest.mark.slow
def test_asymptotics_and_sweeps_take_a_kernel():
    model = ebm.Ising(2)
    theta = [0.3, -0.5, 1.0]
    exact = ebm.asymptotics(model, "ml", theta).log_det
    result = ebm.asymptotics(model, "ml", theta, kernel=langevin(2), draws=2048, sweeps=30)
    assert result.method == "Langevin draws"
    assert abs(result.log_det - exact) < 4 * result.log_det_error
    swept = ebm.sweep(model, ["ml"], [theta], method="auto", kernel=metropolis(lopsided), draws=2048, sweeps=100)
    assert 0 < abs(swept.log_det[0, 0] - exact) < 4 * swept.log_det_error[0, 0]


class Forgetful(Kernel):
    def step(self, key, x, tuning, target):
        return x


class Trespassing(Kernel):
    def step(self, key, x, tuning, target):
        return 1 - x, tuning


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "langevin"}, "kernel must be"),
        ({"kernel": langevin}, "kernel must be"),
        ({"kernel": langevin(), "method": "exact"}, "moves Markov chains"),
        ({"kernel": metropolis(lambda key, x: 1 - x)}, r"must return the proposed states \[4\]"),
        ({"kernel": Forgetful()}, "Forgetful.step must return the new states and the new tuning"),
        ({"kernel": Trespassing(), "clamp": {0: 1}}, "Trespassing changed a clamped site"),
    ],
)
def test_a_faulty_kernel_is_refused(options, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.sample(ebm.Model(smooth, THETA, [2] * 4), THETA, 1, **options)
