"""The rules alone give the plain energy's numbers at the edges of arithmetic. Here no comparison guards them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import ebmjax as ebm
from ebmjax.models.copies import frozen_model
from ebmjax.models.shortcuts import comparison
from ebmjax.models.shortcuts.derived import interaction_graph
from tests.models.grammar import (
    PARAMETERS,
    SITES,
    ConditionalGrammar,
    mixing_slope,
    straight_through,
    with_backward_rule,
)

X = np.random.default_rng(0).integers(0, 2, (20, 24))


@pytest.fixture(autouse=True)
def _unguarded(monkeypatch, set_limits):
    for method in ("near_start", "on_table"):
        monkeypatch.setattr(comparison.Comparison, method, lambda *arguments: comparison.Agreement(compared=1))
    set_limits(shortcut_neighbors=0, shortcut_gain=1e-6)


def compare_random_conditional_energy(seed, set_limits):
    """Whether it got a shortcut. Seeds alternate in precision, in the type of y, and in the size of the parameters."""
    set_limits(product_advantage=80 * (seed % 5 > 1))
    rng = np.random.default_rng(seed)
    dtype = np.float32 if seed % 2 else np.float64
    sizes = [2] * SITES if seed % 3 else [2, 3, 2, 2, 3, 2]
    theta = rng.normal(0, 0.5 if seed % 4 < 2 else 10, PARAMETERS).astype(dtype)
    x = np.array(list(itertools.product(*map(range, sizes))))
    y = rng.choice([0, 0, 1, 2, 9], x.shape) * (rng.random((len(x), 1)) < 0.8)
    y = y.astype(np.int32 if seed % 7 < 3 else dtype)
    energy = ConditionalGrammar(seed).energy()
    derived, plain = (ebm.Model(energy, theta, sizes, conditional=True, derive=derive) for derive in (True, False))

    def numbers(model):
        return ebm.log_odds(model, "pl", theta, x, y), ebm.scores(model, "pl", theta, x, y)

    with jax.enable_x64(dtype == np.float64):
        ours, theirs = jax.device_get([jax.jit(lambda model=model: numbers(model))() for model in (derived, plain)])
        energies = np.asarray(jax.jit(jax.vmap(energy, (None, 0, 0)))(theta, x.astype(dtype), y))
    assert derived.structure.startswith("Derived") or "mixes many sites" in derived.structure, seed
    is_possible = np.isfinite(energies)
    for actual, expected in zip(ours, theirs, strict=True):
        is_defined = is_possible[:, None] & ~np.isnan(expected)
        assert is_defined.mean() > 0.1, seed
        scale = 1 + abs(energies[is_possible]).max() + abs(expected[is_defined & np.isfinite(expected)]).max()
        tolerance = (1e-4 if dtype == np.float32 else 1e-11) * scale
        np.testing.assert_allclose(actual[is_defined], expected[is_defined], atol=tolerance, err_msg=f"seed {seed}")
    return derived.structure.startswith("Derived")


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 6, 12])
def test_random_conditional_energies_agree_in_value_and_gradient(first, set_limits):
    assert sum(compare_random_conditional_energy(seed, set_limits) for seed in range(first, first + 6)) >= 3


def log_odds_by_numpy(energy, x, y):
    """Of each binary site's state, from an energy of (x, y) in NumPy."""
    flipped = abs(x[:, None] - np.eye(x.shape[1], dtype=int))
    return np.array(
        [[energy(other, b) - energy(a, b) for other in others] for a, b, others in zip(x, y, flipped, strict=True)]
    )


def hashed(module, dtype):
    def energy(x, y):
        bits = x.astype(dtype)
        codes = bits + 2 * module.roll(bits, 1) + 4 * module.roll(bits, 2) + 8 * np.arange(24, dtype=dtype)
        return (codes * dtype(1654435761) / 2.0**32).sum()

    return energy


SHOWN = X[::-1] * (np.arange(20) < 10)[:, None] * 1.0
HUGE = np.r_[21.0, np.zeros(23)]
CASES = {
    "guarded division": (
        lambda x, y: jnp.where(y.sum() > 0, x @ y / y.sum(), 0.0) + x.sum(),
        lambda x, y: x @ y / max(y.sum(), 1) + x.sum(),
    ),
    "guarded square": (
        lambda x, y: jnp.where(y.sum() > 0, (x @ (y / y.sum())) ** 2, 0.0),
        lambda x, y: (x @ y / max(y.sum(), 1)) ** 2,
    ),
    "constraint that is off": (
        lambda x, y: x.sum() + jnp.where(y[0] > 1, jnp.where(x.sum() > 5, jnp.inf, 0.0), 0.0),
        lambda x, y: x.sum(),
    ),
    "clamped index": (lambda x, y: x[30 * y[:2].astype(int)].sum(), lambda x, y: x[23 * y[:2].astype(int)].sum()),
    "unsigned hash": (hashed(jnp, np.uint32), hashed(np, np.uint32)),
    "signed hash": (hashed(jnp, np.int32), hashed(np, np.int32)),
    "logarithm of a sum": (lambda x, y: jnp.log(jnp.exp(HUGE * x).sum()), lambda x, y: logsumexp(HUGE * x)),
    "one huge weight": (lambda x, y: jnp.tanh(x @ (1e8 * HUGE + 0.05)), lambda x, y: np.tanh(x @ (1e8 * HUGE + 0.05))),
    "infinite shares": (
        lambda x, y: jnp.exp(jnp.where((np.arange(24) < 2) & (x == 1), -jnp.inf, x / 24).sum()),
        lambda x, y: np.exp(x.sum() / 24) * (x[:2].sum() == 0),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_shortcut_in_float32_gives_numpys_log_odds(case):
    in_jax, in_numpy = CASES[case]
    model = ebm.Model(lambda t, x, y: t * in_jax(x, y), 1.0, [2] * 24, conditional=True)
    log_odds = ebm.log_odds(model, "pl", 1.0, X, SHOWN)
    assert model.structure.startswith("Derived")
    np.testing.assert_allclose(log_odds, log_odds_by_numpy(in_numpy, X, SHOWN), atol=2e-5)


clipped_slope = with_backward_rule(lambda u, cotangent: jnp.clip(cotangent, -0.1, 0.1))
FRACTIONS = np.full(24, 1 / 24)


@pytest.mark.parametrize(
    ("energy", "has_shortcut"),
    [
        (lambda t, x: t * jax.scipy.special.logit(x @ FRACTIONS), False),
        (lambda t, x: mixing_slope(t * x).sum(), False),
        (lambda t, x: clipped_slope(t * x).sum(), False),
        (lambda t, x: t * (x @ 4.0 ** np.arange(10, 34) % 7), False),
        (lambda t, x: straight_through(t * x).sum(), True),
        (lambda t, x: jax.nn.softplus(t * x).sum() + jnp.logaddexp(x, t).sum() + jax.nn.relu(x - t).sum(), True),
        (lambda t, x: jax.nn.logsumexp(t * x @ np.ones((24, 3))), True),
        (lambda t, x: t * jnp.log2(1 + jnp.exp(x @ FRACTIONS)), True),
    ],
    ids=["logit", "mixing", "clipping", "huge whole numbers", "straight through", "activations", "logsumexp", "log2"],
)
def test_rules_look_inside_functions_and_at_their_derivatives(energy, has_shortcut):
    structure = ebm.Model(energy, 0.5, [2] * 24).structure
    assert structure.startswith("Derived") if has_shortcut else "mixes many sites" in structure


def ring(write):
    def energy(t, x):
        total = jax.new_ref(jnp.zeros(1))
        write(total, t[1] ** 2 * (x * jnp.roll(x, 1)).sum(keepdims=True))
        return t[0] * x.sum() + total[...].sum()

    return frozen_model(ebm.Model(energy, np.ones(2), [2] * 24), None)


def assign(total, value):
    total[...] = value


def add_in_jit(total, value):
    jax.jit(lambda total, value: jax.ref.addupdate(total, ..., value))(total, value)


def assign_entry(total, value):
    total[0] = value[0]


def add_in_loop(total, value):
    jax.lax.fori_loop(0, 2, lambda _, __: jax.ref.addupdate(total, ..., value), None)


@pytest.mark.parametrize("write", [assign, add_in_jit])
def test_a_write_to_a_ref_is_in_the_graph_of_interactions(write):
    model = ring(write)
    distance = abs(np.arange(24) - np.arange(24)[:, None])
    assert np.array_equal(interaction_graph(model.definition, None).toarray(), np.isin(distance, (0, 1, 23)))
    assert not model.definition.is_linear(None)


@pytest.mark.parametrize("write", [assign_entry, add_in_loop])
def test_a_write_that_cannot_be_followed_leaves_no_graph_and_no_shortcut(write):
    model = ring(write)
    assert interaction_graph(model.definition, None) is None
    assert "may change a Ref" in model.structure
