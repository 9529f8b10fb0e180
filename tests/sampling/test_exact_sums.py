"""Queries by variable elimination, against sums in NumPy."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import chisquare

import ebmjax as ebm
from ebmjax.sampling.exact import EliminatedSums, EnumeratedSums, by_elimination, exact_sums
from ebmjax.sampling.query import query

SIZES = [2, 3, 4, 2, 3, 3]
STATES = np.array(list(itertools.product(*map(range, SIZES))))
SITES = np.arange(len(SIZES))
RNG = np.random.default_rng(0)
PARAMS = {"fields": RNG.normal(size=(6, 4)), "steps": RNG.normal(size=(4, 4)) / 2}
Y = RNG.normal(size=(5, 6))[[0, 1, 2, 0, 3, 4, 1]]
CLAMP = np.where(RNG.random((7, 6)) < 0.35, RNG.integers(0, 2, (7, 6)), -1)
CLAMP[3] = CLAMP[0]
CLAMP[4] = 1


def ring_energy(params, x, y):
    """A ring of sites with unequal sizes, in which state 2 may not follow state 2."""
    x = x.astype(int)
    following = jnp.roll(x, -1)
    forbidden = jnp.where((x == 2) & (following == 2), jnp.inf, 0).sum()
    return (params["fields"][SITES, x] * y).sum() + params["steps"][x, following].sum() + forbidden


RING = ebm.Model(ring_energy, PARAMS, SIZES, conditional=True)


def ring_logits(y, clamp):
    following = np.roll(STATES, -1, axis=1)
    energies = PARAMS["fields"][SITES, STATES] @ y + PARAMS["steps"][STATES, following].sum(axis=1)
    is_possible = ((clamp < 0) | (clamp == STATES)).all(axis=1) & ~((STATES == 2) & (following == 2)).any(axis=1)
    return np.where(is_possible, -energies, -np.inf)


def probabilities(logits):
    return np.exp(logits - logsumexp(logits, axis=-1, keepdims=True))


def chosen(model, params, y=None, clamp=None):
    with query(model, params, y, clamp) as request:
        return exact_sums(request, "auto", ("gibbs",), 1)


@pytest.fixture
def eliminating(set_limits, monkeypatch):
    """Elimination is chosen even where there are fewer states than it has cells."""
    set_limits(listed_cells=0)
    monkeypatch.setattr(EliminatedSums, "work", 0)


def test_every_query_agrees_with_sums_over_all_states(eliminating, monkeypatch):
    monkeypatch.setattr(by_elimination, "_BATCH_CELLS", 4 * chosen(RING, PARAMS, Y).graph.plan.cells)  # two batches
    assert isinstance(chosen(RING, PARAMS, Y, CLAMP), EliminatedSums)
    logits = np.array([ring_logits(y, -np.ones(6)) for y in Y])
    p = probabilities(logits)
    log_z = ebm.log_partition(RING, PARAMS, y=Y)
    assert log_z.value == pytest.approx(logsumexp(logits, axis=1), abs=1e-10)
    assert log_z.method == "exact" and not log_z.error.any()
    assert ebm.entropy(RING, PARAMS, y=Y).value == pytest.approx(-np.sum(p * np.log(p + (p == 0)), axis=1), abs=1e-10)
    p = probabilities(np.array(list(map(ring_logits, Y, CLAMP))))
    expected = np.einsum("ns,sda->nda", p, STATES[..., None] == np.arange(4))
    assert ebm.marginals(RING, PARAMS, y=Y, clamp=CLAMP) == pytest.approx(expected, abs=1e-10)
    assert (ebm.most_probable(RING, PARAMS, y=Y, clamp=CLAMP) == STATES[p.argmax(axis=1)]).all()


def test_each_row_gets_its_own_independent_draw_from_its_own_distribution(eliminating):
    rows = np.random.default_rng(1).permutation(np.repeat([0, 1, 2], [9000, 2500, 7]))
    clamp = np.where(SITES == 0, np.array([[-1], [1], [0]]), -1)
    x = ebm.sample(RING, PARAMS, y=Y[rows] / 4, clamp=clamp[rows])
    for row in (0, 1, 2):
        p = probabilities(ring_logits(Y[row] / 4, clamp[row]))
        counts = np.bincount(np.ravel_multi_index(x[rows == row].T, SIZES), minlength=len(p))
        assert not counts[p == 0].any()
        bins = np.minimum(np.cumsum(p) * 10, 9).astype(int)
        assert row == 2 or chisquare(np.bincount(bins, counts), np.bincount(bins, p) * counts.sum()).pvalue > 1e-3


def test_sites_that_every_row_clamps_are_cut_out_of_a_graph_that_is_too_wide(eliminating, set_limits):
    set_limits(elimination_cells=chosen(RING, PARAMS, Y).graph.plan.cells - 1)
    clamp = np.array([[-1, 2, 3, -1, -1, 0], [1, 0, 1, -1, -1, 2], [-1, 1, 2, -1, 2, 1]])
    assert chosen(RING, PARAMS, Y[:3], clamp).graph.held == (1, 2, 5)
    p = probabilities(np.array(list(map(ring_logits, Y[:3], clamp))))
    expected = np.einsum("ns,sda->nda", p, STATES[..., None] == np.arange(4))
    assert ebm.marginals(RING, PARAMS, y=Y[:3], clamp=clamp) == pytest.approx(expected, abs=1e-10)


def test_impossible_clamps_are_refused(eliminating):
    for function in (ebm.marginals, ebm.most_probable):
        with pytest.raises(ebm.InputError, match="no state is possible"):
            function(RING, PARAMS, y=Y[:1], clamp={4: 2, 5: 2}, method="exact")


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("is_eliminated", [False, True])
def test_an_incomplete_row_scores_the_likelihood_of_its_observed_cells(request, is_eliminated):
    model = ebm.Ising(10, graph=[(site, site + 1) for site in range(9)])
    x = np.random.default_rng(2).integers(0, 2, (200, 10))
    fit = ebm.fit(model, x, "ml")
    states = np.array(list(itertools.product([0, 1], repeat=10)))
    logits = states @ fit.theta[:10] + states[:, 1:] * states[:, :-1] @ fit.theta[10:]
    partial = np.where(np.arange(10) < np.array([[10], [2], [1], [0]]), x[:4], -1)
    expected = [probabilities(logits)[((row < 0) | (row == states)).all(axis=1)].sum() for row in partial]
    if is_eliminated:
        request.getfixturevalue("eliminating")
    table = np.where(partial < 0, np.nan, partial)
    assert fit.score(table, kind="likelihood") == pytest.approx(np.log(expected), abs=1e-10)
    assert fit.score(table[:2], kind="criterion") == pytest.approx(np.log(expected[:2]), abs=1e-10)
    assert np.isnan(fit.score(table)).tolist() == [False, True, True, True]


@pytest.mark.slow
def test_a_wide_model_scores_only_the_rows_that_lack_few_cells():
    x = np.random.default_rng(4).integers(0, 2, (50, 30))
    fit = ebm.fit(ebm.Ising(30, tied=True), x)
    table = np.tile(x[0].astype(float), (4, 1))
    table[:3, 0] = [0, 1, np.nan]
    table[3, 1:] = np.nan
    scores = fit.score(table, kind="likelihood", steps=20)
    assert scores[2] == pytest.approx(np.logaddexp(*scores[:2])) and np.isnan(scores[3])


def test_small_models_are_enumerated_and_dense_ones_sampled():
    chain = ebm.Ising(16, graph=[(site, site + 1) for site in range(15)])
    assert isinstance(chosen(chain, chain.params), EnumeratedSums)
    assert chosen(ebm.Ising(40), ebm.Ising(40).params) is None


def lattice_edges(side):
    sites = np.arange(side**2).reshape(side, side)
    across = np.column_stack([sites[:, :-1].ravel(), sites[:, 1:].ravel()])
    return np.vstack([across, np.column_stack([sites[:-1].ravel(), sites[1:].ravel()])])


def test_a_thin_hole_in_a_wide_lattice_is_filled_exactly():
    model = ebm.Ising(40**2, graph=lattice_edges(40), tied=True)
    field, coupling = -1.5, 0.8
    image = np.random.default_rng(3).integers(0, 2, (40, 40))
    local = field + coupling * (image[19] + image[21])
    image[20] = -1
    step = np.exp([[0, 0], [0, coupling]])
    weights = np.exp(np.outer(local, [0, 1]))
    forward, backward = weights.copy(), np.ones((40, 2))
    for site in range(1, 40):
        forward[site] *= forward[site - 1] @ step
        backward[-1 - site] = step @ (weights[-site] * backward[-site])
    expected = forward * backward / forward[-1].sum()
    marginals = ebm.marginals(model, [field, coupling], clamp=image.ravel()).reshape(40, 40, 2)
    assert marginals[20] == pytest.approx(expected, abs=1e-10) and (marginals[19, :, 1] == image[19]).all()


def test_padded_positions_are_predicted_as_their_first_state():
    def energy(params, x, y):
        x, is_real = x.astype(int), y >= 0
        return -((x == y) * is_real).sum() * params[0] - ((x[1:] == x[:-1]) * is_real[1:]).sum() * params[1]

    words = np.where(np.arange(30) < np.array([[30], [5]]), 2, -1)
    path = ebm.most_probable(ebm.Model(energy, np.ones(2), [3] * 30, conditional=True), np.ones(2), y=words)
    assert (path == np.maximum(words, 0)).all()
