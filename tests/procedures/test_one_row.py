"""`sml` and `check_fit` on one image or network."""

import itertools

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import logit, softmax
from scipy.stats import binom

import ebmjax as ebm
from benchmarks import one_network
from benchmarks.images import draw_networks, triangle_model
from ebmjax.models.copies import frozen_model
from ebmjax.sampling.from_rows import kernel_for_row, tie_or_dyad

# Independent ties, whose estimates and errors are those of a proportion in each of two groups.
IN_GROUP = np.arange(120) % 3 == 0
GROUPS = ebm.LogLinear(lambda x: jnp.stack([x.sum(), x @ IN_GROUP]), [2] * 120, names=["edges", "group"])
TIES = 1.0 * (np.random.default_rng(0).random(120) < 0.3)
HOLES = np.where(np.arange(120) % 4 == 1, np.nan, TIES)


def log_odds(ties):
    """The estimate and the standard error for the observed ones of some independent ties."""
    ties = ties[~np.isnan(ties)]
    return logit(ties.mean()), 1 / np.sqrt(len(ties) * ties.var())


def assert_close(theta, se, exact_theta, exact_se):
    np.testing.assert_array_less(abs(theta - exact_theta), 0.2 * exact_se)
    np.testing.assert_allclose(se, exact_se, rtol=0.12)


def flip(key, x):
    site = jax.random.randint(key, (), 0, len(x))
    return x.at[site].set(1 - x[site]), 0.0


def test_independent_ties_have_their_exact_estimate_with_unobserved_ones(tmp_path):
    fit = ebm.fit(GROUPS, HOLES[None], "sml")
    (outside, outside_se), (inside, inside_se) = log_odds(HOLES[~IN_GROUP]), log_odds(HOLES[IN_GROUP])
    exact_se = np.array([outside_se, np.hypot(outside_se, inside_se)])
    assert_close(fit.theta, fit.se, [outside, inside - outside], exact_se)
    assert "30 missing cells" in " ".join(fit.notes)
    # The Monte Carlo noise widens the errors, and that of the information gives the intervals their t.
    assert (fit.se > np.sqrt(np.linalg.inv(-fit.H).diagonal())).all()
    assert np.isfinite(fit.reference.df_above).all()
    fit.save(tmp_path / "fit")
    np.testing.assert_array_equal(ebm.load(tmp_path / "fit", GROUPS).conf_int(), fit.conf_int())


def test_a_statistic_at_the_edge_of_its_range_is_unbounded():
    with pytest.warns(ebm.FitWarning, match="no finite maximum in group"):
        fit = ebm.fit(GROUPS, (HOLES * ~IN_GROUP)[None], "sml")
    assert fit.status == "unbounded"
    assert np.isnan(fit.se[1])
    assert ebm.fit(GROUPS, (HOLES * ~IN_GROUP)[None], "sml", l2=1).converged
    assert_close(fit.theta[0], fit.se[0], *log_odds(HOLES[~IN_GROUP]))


def test_chains_that_are_cut_short_give_no_errors():
    with pytest.warns(ebm.FitWarning, match="Not converged"):
        fit = ebm.fit(GROUPS, HOLES[None], "sml", max_steps=5)
    assert fit.status == "max_steps"
    assert np.isnan(fit.se).all()


def test_a_term_whose_cells_are_all_unobserved_is_named():
    with pytest.warns(ebm.FitWarning, match="tell almost nothing about group[.]"):
        fit = ebm.fit(GROUPS, np.where(IN_GROUP, np.nan, TIES)[None], "sml", max_steps=200)
    assert np.isnan(fit.se).all()


@pytest.mark.slow
def test_offsets_and_penalties():
    ties = (HOLES * ~IN_GROUP)[None]
    fit = ebm.fit(GROUPS, ties, "sml", fixed={"group": -np.inf})
    assert fit.theta[1] == -np.inf
    assert_close(fit.theta[0], fit.se[0], *log_odds(HOLES[~IN_GROUP]))
    with pytest.raises(ebm.InputError, match="forbidden"):
        ebm.fit(GROUPS, HOLES[None], "sml", fixed={"group": -np.inf})
    sampled, exact = (ebm.fit(GROUPS, ties, estimator, l2=1) for estimator in ("sml", "ml"))
    assert_close(sampled.theta, sampled.se, exact.theta, np.sqrt(np.linalg.inv(-exact.H).diagonal()))


@pytest.mark.slow
def test_a_small_lattice_agrees_with_the_exact_likelihood():
    model = ebm.Ising(64, graph=nx.grid_2d_graph(8, 8), tied=True)
    rng = np.random.default_rng(1)
    image = np.kron(rng.integers(0, 2, (4, 4)), np.ones((2, 2), int)) ^ (rng.random((8, 8)) < 0.1)
    row = image.reshape(1, -1)
    sampled, exact = (ebm.fit(model, row, estimator) for estimator in ("sml", "ml"))
    assert_close(sampled.theta, sampled.se, exact.theta, exact.se)


@pytest.mark.slow
def test_a_second_phase_matters_only_if_its_statistics_differ():
    def agreements(x):
        ones = x.sum()
        return jnp.stack([ones, (ones**2 + (60 - ones) ** 2) / 60])

    model = ebm.LogLinear(agreements, [2] * 60, names=["field", "coupling"])
    row = 1.0 * (np.arange(60) >= 2)[None]
    fit = ebm.fit(model, row, "sml", fixed={"field": 0.0})
    ones = np.arange(61)
    values = (ones**2 + (60 - ones) ** 2) / 60

    def probabilities(coupling):
        return softmax(binom.logpmf(ones, 60, 0.5) + coupling * values)

    exact = brentq(lambda coupling: probabilities(coupling) @ values - values[58], 0, 5)
    assert_close(fit.theta[1], fit.se[1], exact, (probabilities(exact) @ (values - values[58]) ** 2) ** -0.5)
    # Here the other phase has under 1% of the probability, and yet most of the variance of the field's statistic.
    with pytest.warns(ebm.FitWarning, match="Degenerate.* field is [0-9] in some, and 58 in the row"):
        ebm.fit(model, row, "sml", fixed={"coupling": exact - 0.05})


@pytest.mark.optimised
@pytest.mark.slow
def test_the_karate_club_with_unobserved_ties_agrees_with_ergm():
    ties, statistics = one_network.karate_club()
    fit = ebm.fit(one_network.karate_model(statistics), one_network.with_unobserved(ties)[None], "sml")
    theta, se = one_network.ERGM_WITH_UNOBSERVED
    np.testing.assert_array_less(abs(fit.theta - theta), 0.3 * se)
    np.testing.assert_allclose(fit.se, se, rtol=0.15)


@pytest.mark.slow
def test_a_degenerate_model_is_named():
    model = triangle_model(20, multilinear=True)
    # The first network's chains part at once. The second's stay near it, though the complete graph outweighs it.
    cliques = nx.to_numpy_array(nx.relaxed_caveman_graph(4, 5, 0.15, seed=0))[np.triu_indices(20, 1)]
    for ties, fixed in [(cliques, None), (draw_networks(1, 20, -2.5, 0.55)[0], {"triangles": 0.55})]:
        with pytest.warns(ebm.FitWarning, match="Degenerate"):
            fit = ebm.fit(model, ties[None], "sml", fixed=fixed)
        assert fit.status == "degenerate"
        assert np.isnan(fit.se[0])
    # At this start the model is degenerate, but it is not at its maximum.
    sparse = draw_networks(1, 20, -1.7, 0.1)
    usual, from_afar = (ebm.fit(model, sparse, "sml", init=init) for init in (None, np.array([-3.0, 1.5])))
    assert_close(from_afar.theta, from_afar.se, usual.theta, usual.se)


@pytest.mark.slow
def test_a_kernel_that_keeps_the_number_of_ties_gives_the_conditional_estimate():
    from scipy.stats.contingency import odds_ratio

    def swap(key, x):
        pair = jax.random.randint(key, (2,), 0, len(x))
        return x.at[pair].set(x[pair[::-1]]), 0.0

    with pytest.warns(ebm.FitWarning, match="do not determine edges"):
        fit = ebm.fit(GROUPS, TIES[None], ebm.SML(kernel=ebm.kernels.metropolis(swap)))
    counts = [np.bincount(TIES[group].astype(int)) for group in (~IN_GROUP, IN_GROUP)]
    assert fit.status == "singular"
    assert fit.theta[1] == pytest.approx(np.log(odds_ratio(counts).statistic), abs=0.2 * fit.se[1])
    with pytest.raises(ebm.InputError, match="total is unknown"):
        ebm.fit(GROUPS, HOLES[None], "sml", kernel=ebm.kernels.metropolis(swap))


@pytest.mark.slow
def test_errors_from_draws_take_a_kernel():
    model = triangle_model(12, multilinear=True)
    x = draw_networks(1, 12, -1.0, 0.1)
    by_gibbs, by_flips = (ebm.fit(model, x, kernel=kernel) for kernel in (None, ebm.kernels.metropolis(flip, 8)))
    assert by_flips.settings["errors"] == "errors from draws"
    assert (by_flips.se != by_gibbs.se).all()
    np.testing.assert_allclose(by_flips.se, by_gibbs.se, rtol=0.25)


def test_the_proposal_for_sparse_networks_reports_its_own_ratio():
    states = np.array(list(itertools.product([0.0, 1.0], repeat=3)))
    keys = jax.random.split(jax.random.key(0), 20_000)
    proposals, log_ratios = jax.jit(jax.vmap(jax.vmap(tie_or_dyad, (0, None)), (None, 0)))(keys, states)
    targets = (np.asarray(proposals) @ [4, 2, 1]).astype(int)
    counts = np.array([np.bincount(row, minlength=8) for row in targets])
    origins = np.arange(8)[:, None]
    np.testing.assert_allclose(log_ratios, np.log(counts[targets, origins] / counts[origins, targets]), atol=0.06)


@pytest.mark.slow
def test_a_sparse_network_without_a_gradient_gets_that_proposal():
    ties, statistics = one_network.karate_club()
    model = frozen_model(one_network.karate_model(lambda x: statistics(jax.lax.stop_gradient(x))), None)
    assert kernel_for_row(model, None, ties, None) == ebm.kernels.gibbs()
    assert kernel_for_row(model, None, ties * (np.arange(561) % 2), None) != ebm.kernels.gibbs()


@pytest.mark.slow
def test_one_row_is_checked_against_draws():
    ties = np.sort(HOLES)
    fit = ebm.fit(GROUPS, ties[None], "sml")
    statistics = {"changes": lambda x: abs(np.diff(x[:90])).sum(), "halves": lambda x: x.reshape(2, -1).sum(axis=1)}
    check = ebm.check_fit(fit, statistics=statistics, sweeps=16)
    frame = check.to_frame()
    assert list(frame.index) == ["edges", "group", "share of state 1", "changes", "halves[0]", "halves[1]"]
    p = 1 / (1 + np.exp(-fit.theta[0] - fit.theta[1] * IN_GROUP))
    assert frame.observed["edges"] == pytest.approx(np.where(np.isnan(ties), p, ties).sum(), abs=0.5)
    assert frame.simulated["halves[0]"] == pytest.approx(p[:60].sum(), abs=0.6)
    assert frame.se["edges"] == pytest.approx(np.sqrt(p @ (1 - p)), rel=0.1)
    assert frame.observed["changes"] == 1
    assert check.faults[0].startswith("The model's draws are off by over 4 errors in changes, halves[0], halves[1].")
    assert "halves[1]" in check.summary()
    assert len(ebm.plot.fit_check(check).axes[0].get_yticks()) == 6
    with pytest.raises(ebm.InputError, match="fix the number of bins"):
        ebm.check_fit(fit, statistics={"ties": np.flatnonzero}, sweeps=16)
    with pytest.raises(ebm.InputError, match="'counts' must give a number or a vector of numbers; got dict"):
        ebm.check_fit(fit, statistics={"counts": lambda x: {"ties": x.sum()}}, sweeps=16)


@pytest.mark.slow
def test_a_tables_named_statistics_are_compared_by_their_means():
    x = np.random.default_rng(0).integers(0, 2, (400, 4))
    x[:, 2] = x[:, 0] ^ x[:, 1]
    fit = ebm.fit("ising", x)
    check = ebm.check_fit(fit, statistics={"parity": lambda x: x[:3].sum() % 2, "last": lambda x: x[3]})
    frame = check.to_frame().loc[["parity", "last"]]
    np.testing.assert_allclose(frame.observed, [0, x[:, 3].mean()])
    states = np.array(list(itertools.product([0, 1], repeat=4)))
    p = np.exp(np.asarray(fit.score(states, kind="likelihood")))
    np.testing.assert_allclose(frame.simulated, [p @ (states[:, :3].sum(axis=1) % 2), p @ states[:, 3]], atol=0.015)
    assert "errors in parity." in check.faults[-1]
