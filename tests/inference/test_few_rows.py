"""Fits to one image or network, and to a handful."""

from functools import partial

import networkx as nx
import numpy as np
import pytest
from scipy.special import expit

import ebmjax as ebm
from benchmarks.calibration import procedures, rates
from benchmarks.images import alike_model, draw_images, draw_networks, triangle_model
from benchmarks.structure import torus

SIDE = 16
LATTICE = ebm.Ising(SIDE**2, graph=torus(SIDE), tied=True)
IMAGES = draw_images(10, SIDE, [0, 0.1], 0.5, sweeps=30)


def around(array):
    return sum(np.roll(array, shift, axis) for shift in (1, -1) for axis in (1, 2))


def by_hand(rows):
    """A logistic regression on the number of neighbors that are 1, with its covariances by sites and by rows."""
    x = rows.reshape(-1, SIDE, SIDE)
    z, theta = np.stack([np.ones(x.shape), around(x)], axis=-1), np.zeros(2)
    for _ in range(10):
        p = expit(z @ theta)
        scores, bread = (x - p)[..., None] * z, np.linalg.inv(np.einsum("nabk,nab,nabl->kl", z, p * (1 - p), z))
        theta += bread @ scores.sum(axis=(0, 1, 2))
    row_influences = scores.sum(axis=(1, 2)) @ bread
    by_rows = row_influences.T @ row_influences * len(x) / max(len(x) - 1, 1)
    return theta, bread @ np.einsum("nabk,nabl->kl", scores, scores + around(scores)) @ bread, by_rows


def test_errors_come_from_neighboring_sites(tmp_path):
    fit, (theta, cov, _) = ebm.fit(LATTICE, IMAGES[:1]), by_hand(IMAGES[:1])
    np.testing.assert_allclose(fit.theta, theta, atol=1e-7)
    np.testing.assert_allclose(fit.cov, cov, rtol=1e-6)
    assert "assume that the model is true" in " ".join(fit.notes)
    fit.save(tmp_path / "fit")
    assert "errors from neighboring sites" in ebm.load(tmp_path / "fit").summary()
    np.testing.assert_array_equal(ebm.load(tmp_path / "fit").conf_int(), fit.conf_int())
    assert ebm.wald(fit, "coupling").p == pytest.approx(fit.to_frame()["p"]["coupling"])


def test_a_few_rows_have_the_larger_of_their_own_errors_and_the_models():
    alike = IMAGES[[0, 0, 0]]
    np.testing.assert_allclose(ebm.fit(LATTICE, alike).cov, by_hand(alike)[1], rtol=1e-6)

    unlike = np.vstack([IMAGES[:2], draw_images(1, SIDE, [0, 0.8], 0.5, sweeps=30)])
    fit, (theta, by_sites, by_rows) = ebm.fit(LATTICE, unlike), by_hand(unlike)
    np.testing.assert_allclose(fit.theta, theta, atol=1e-7)
    # Along one axis the rows disagree by more than the model allows, and along the other by less.
    for smaller in (by_sites, by_rows):
        assert np.linalg.eigvalsh(fit.cov - smaller)[0] == pytest.approx(0, abs=1e-7)
    assert (fit.reference.df_above == 2).all()


@pytest.mark.slow
def test_a_lasso_on_a_few_rows_says_where_its_errors_come_from():
    plain = ebm.fit(LATTICE, IMAGES[:3])
    selected = ebm.fit(LATTICE, IMAGES[:3], l1=0.5)
    np.testing.assert_allclose(selected.se, plain.se, rtol=0.01)
    assert "errors from the rows and from neighboring sites of the debiased" in selected.summary()


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 5, 9])
def test_intervals_from_a_few_rows_that_differ_cover(rows):
    found = rates(partial(procedures.few_rows, rows, 0.5), 40)
    assert found["cover"].share >= 0.9 and found["cover"].withheld == 0


@pytest.mark.slow
def test_a_users_energy_gets_the_same_errors():
    own, built_in = ebm.fit(alike_model(SIDE, 2), IMAGES[:1], "rm"), ebm.fit(LATTICE, IMAGES[:1], "rm")
    np.testing.assert_allclose([2 * own.theta[1], 2 * own.se[1]], [built_in.theta[1], built_in.se[1]], rtol=1e-6)


def test_ten_rows_or_a_design_take_the_usual_sandwich():
    assert "sandwich standard errors" in ebm.fit(LATTICE, IMAGES).summary()
    assert "sandwich standard errors" in ebm.fit(LATTICE, IMAGES[:4], weights=[1, 2, 1, 1]).summary()


def test_one_image_is_penalised_by_its_sites_in_the_bic():
    found = ebm.information_criteria(ebm.fit(LATTICE, IMAGES[:1]))
    assert found.bic + 2 * found.log_likelihood == pytest.approx(np.log(SIDE**2) * found.df)


@pytest.mark.slow
def test_the_florentine_marriages_have_the_published_estimate_and_errors_from_draws():
    graph = nx.florentine_families_graph()
    graph.add_node("Pucci")
    fit = ebm.fit(triangle_model(16), nx.to_numpy_array(graph)[np.triu_indices(16, 1)][None])
    np.testing.assert_allclose(fit.theta, [-1.7009, 0.2208], atol=5e-5)
    assert "errors from draws" in fit.summary()

    # The same J from independent networks, with the triangles that each dyad would close counted in NumPy.
    x, dyads = draw_networks(4000, 16, *fit.theta), np.triu_indices(16, 1)
    adjacency = np.zeros((len(x), 16, 16))
    adjacency[:, *dyads] = adjacency[:, *dyads[::-1]] = x
    z = np.stack([np.ones(x.shape), (adjacency @ adjacency)[:, *dyads]], axis=-1)
    scores, bread = np.einsum("nd,ndk->nk", x - expit(z @ fit.theta), z), np.linalg.inv(120 * fit.H)
    np.testing.assert_allclose(fit.se, np.sqrt(np.mean((scores @ bread) ** 2, axis=0)), rtol=0.15)


def test_draws_that_would_take_hours_are_not_made_unasked(set_limits):
    set_limits(affordable_draws_work=1e6)
    x = draw_networks(1, 16, -1.0, 0.1)
    fit = ebm.fit(triangle_model(16), x)
    assert fit.converged
    assert any("covariance=True" in note for note in fit.notes)
    with pytest.warns(ebm.FitWarning, match="To draw them anyway"):
        assert np.isnan(fit.se).all()
    assert ebm.fit(fit.model, x, covariance=True).settings["errors"] == "errors from draws"


@pytest.mark.slow
def test_a_degenerate_network_model_gives_no_errors():
    cliques = nx.to_numpy_array(nx.relaxed_caveman_graph(5, 6, 0.25, seed=0))[np.triu_indices(30, 1)]
    with pytest.warns(ebm.FitWarning, match="degenerate"):
        assert np.isnan(ebm.fit(triangle_model(30, multilinear=True), cliques[None]).se).all()


@pytest.mark.slow
def test_blocks_of_one_image_take_errors_from_draws():
    by_sites, by_edges = (ebm.fit(LATTICE, IMAGES[:1], own) for own in ("pl", ebm.composite(graph=torus(SIDE))))
    assert "errors from draws" in by_edges.summary()
    np.testing.assert_allclose(by_edges.se, by_sites.se, rtol=0.25)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("ising", {}, "only one row"),
        (ebm.Ising(SIDE**2, graph=torus(SIDE), tied="couplings"), {}, "257 free parameters.*tied=True"),
        (LATTICE, {"estimator": "nodewise"}, "such as pl, or by sml"),
        (LATTICE, {"l1": 1}, "no lasso"),
        (LATTICE, {"counts": [5]}, "counts"),
    ],
)
def test_what_one_row_cannot_fit_is_refused(model, options, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.fit(model, IMAGES[:1], **options)


def test_one_row_is_not_resampled():
    with pytest.raises(ebm.InputError, match="needs several rows"):
        ebm.bootstrap(ebm.fit(LATTICE, IMAGES[:1]))


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No standard error.*small image")
def test_intervals_from_small_images_cover():
    model, truth = alike_model(12, 3), np.array([0.2, -0.5, 0.5])
    images = draw_images(200, 12, [0, *truth[:2]], truth[2], sweeps=50)
    bounds = np.array([ebm.fit(model, x[None]).conf_int() for x in images])
    known = np.isfinite(bounds[..., 0])
    assert known.mean() > 0.97
    assert 0.92 < ((bounds[..., 0] < truth) & (truth < bounds[..., 1]))[known].mean() < 0.99
