"""Images and networks with missing cells or a mask, and tied models that are given by name."""

import networkx as nx
import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import ebmjax as ebm
from benchmarks.images import draw_images
from benchmarks.structure import torus

SIDE = 20
OPTIONS = {"graph": torus(SIDE), "tied": True}
LATTICE = ebm.Ising(SIDE**2, **OPTIONS)
IMAGES = draw_images(12, SIDE, [0, 0.1], 0.5, sweeps=30).astype(float)
IMAGE = IMAGES[:1]
HOLES = np.random.default_rng(0).random(IMAGES.shape) < 0.08
OUTSIDE = np.hypot(*(np.indices((SIDE, SIDE)) - 9.5)).ravel() >= 10


def around(array):
    return sum(np.roll(array, shift, axis) for shift in (1, -1) for axis in (1, 2))


def by_hand(rows):
    """A logistic regression of the sites with no NaN in reach: θ, its covariances by sites and rows, and the count."""
    x = rows.reshape(-1, SIDE, SIDE)
    is_used = np.isfinite(x + around(x))
    z = np.nan_to_num(np.stack([np.ones(x.shape), around(x)], axis=-1)) * is_used[..., None]
    theta = np.zeros(2)
    for _ in range(10):
        p = expit(z @ theta)
        scores = (np.nan_to_num(x) - p)[..., None] * z
        bread = np.linalg.inv(np.einsum("nabk,nab,nabl->kl", z, p * (1 - p), z))
        theta += bread @ scores.sum(axis=(0, 1, 2))
    influences = scores.sum(axis=(1, 2)) @ bread
    by_sites = bread @ np.einsum("nabk,nabl->kl", scores, scores + around(scores)) @ bread
    return theta, by_sites, influences.T @ influences, is_used.sum()


@pytest.mark.parametrize("hidden", [HOLES[:1], OUTSIDE[None]], ids=["holes", "disc"])
def test_sites_count_if_all_their_neighbors_are_observed(hidden, tmp_path):
    x = np.where(hidden, np.nan, IMAGE)
    theta, cov, _, count = by_hand(x)
    fit = ebm.fit(LATTICE, x)
    np.testing.assert_allclose(fit.theta, theta, atol=1e-7)
    np.testing.assert_allclose(fit.cov, cov, rtol=1e-6)
    fit.save(tmp_path / "fit")
    assert f"Used {count} of 400 sites" in ebm.load(tmp_path / "fit").summary()
    criteria = ebm.information_criteria(fit)
    assert criteria.bic + 2 * criteria.log_likelihood == pytest.approx(np.log(count) * criteria.df)


def intervals_by_hand(rows, absent=False):
    """Each row's own 95% intervals, [N, 2, 2], with Satterthwaite's degrees of freedom over the sites that are used."""
    x = np.where(absent, 0, rows).reshape(-1, SIDE, SIDE)
    is_used = np.isfinite(x + around(x)) & ~np.broadcast_to(absent, rows.shape).reshape(x.shape)
    z = np.nan_to_num(np.stack([np.ones(x.shape), around(x)], axis=-1)) * is_used[..., None]
    theta = np.zeros((len(x), 2))
    for _ in range(8):
        p = expit(np.einsum("nabk,nk->nab", z, theta))
        bread = np.linalg.inv(np.einsum("nabk,nabl->nkl", z * (p * (1 - p))[..., None], z))
        influences = ((np.nan_to_num(x) - p)[..., None] * z) @ bread[:, None]
        theta += influences.sum(axis=(1, 2))
    terms = influences * (influences + around(influences))
    variances = terms.sum(axis=(1, 2))
    df = 2 * variances**2 / ((terms**2).sum(axis=(1, 2)) - variances**2 / is_used.sum(axis=(1, 2))[:, None])
    half = stats.t.ppf(0.975, df.clip(1)) * np.sqrt(variances.clip(0))
    return np.stack([theta - half, theta + half], axis=-1)


@pytest.mark.slow
def test_intervals_from_small_images_with_missing_cells_cover():
    images = draw_images(600, SIDE, [0, 0.1], 0.5, sweeps=30)
    truth = np.array([0.1 - 4 * 0.5, 2 * 0.5])
    for is_hidden in (np.random.default_rng(1).random(images.shape) < 0.1, OUTSIDE):
        x = np.where(is_hidden, np.nan, images)
        bounds = intervals_by_hand(x)
        np.testing.assert_allclose([ebm.fit(LATTICE, row[None]).conf_int() for row in x[:2]], bounds[:2], atol=1e-6)
        covered = ((bounds[..., 0] < truth) & (truth < bounds[..., 1])).mean(axis=0)
        assert ((covered >= 0.93) & (covered < 0.98)).all()


MASKED = np.ma.array(np.where(HOLES[:1], 1 - IMAGE, IMAGE), mask=HOLES[:1])  # It hides the wrong states.


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (MASKED, {}),
        ([MASKED[0]], {}),
        ([list(MASKED[0])], {}),
        (MASKED.astype(bool), {}),
        (MASKED.filled(-1).astype(int), {}),
        (MASKED.filled(np.nan), {"missing": "marginalize"}),
        ((2 * MASKED - 1).filled(np.nan), {}),
        ((2 * MASKED - 1).filled(0), {"na": 0}),
        ((255 * MASKED).filled(np.nan), {}),
        (np.where(HOLES[:1], "", np.where(IMAGE, "wood", "field")), {}),
    ],
)
def test_each_way_to_write_a_mask_gives_one_fit(x, options):
    theta = by_hand(MASKED.filled(np.nan))[0]
    np.testing.assert_allclose(ebm.fit(LATTICE, x, **options).theta, theta, atol=1e-7)
    np.testing.assert_allclose(ebm.fit("ising", x, model_options=OPTIONS, **options).theta, theta, atol=1e-7)


def test_a_fit_reads_its_own_mask_in_new_rows():
    x = MASKED.filled(-1)
    np.testing.assert_array_equal(ebm.fit(LATTICE, x).encode(x), x)


def test_other_functions_do_not_read_what_a_mask_hides():
    with pytest.raises(ebm.InputError, match="x has masked entries"):
        ebm.loss(LATTICE, "pl", LATTICE.params, MASKED)
    clamp = np.ma.array([1, 1], mask=[False, True])
    np.testing.assert_allclose(ebm.marginals(ebm.Ising(2), np.zeros(3), clamp=clamp), [[0, 1], [0.5, 0.5]])


@pytest.mark.slow
def test_sites_without_edges_are_absent_and_leave_their_neighbors_in_use():
    graph = nx.Graph([edge for edge in OPTIONS["graph"] if not OUTSIDE[list(edge)].any()])
    fit = ebm.fit("ising", np.where(OUTSIDE, np.nan, IMAGE), model_options={"graph": graph, "tied": True})
    np.testing.assert_allclose(fit.conf_int(), intervals_by_hand(IMAGE, absent=OUTSIDE)[0], atol=1e-7)


@pytest.mark.slow
def test_several_rows_skip_sites_too():
    x = np.where(HOLES, np.nan, IMAGES)
    few = ebm.fit("ising", x[:3], model_options=OPTIONS)
    np.testing.assert_allclose(few.theta, by_hand(x[:3])[0], atol=1e-7)
    assert "errors from the rows and from neighboring sites" in few.summary()

    with pytest.raises(ebm.InputError, match="missing='skip'"):
        ebm.fit(LATTICE, x)
    many = ebm.fit(LATTICE, x, missing="skip")
    theta, _, cov, _ = by_hand(x)
    np.testing.assert_allclose(many.theta, theta, atol=1e-7)
    np.testing.assert_allclose(many.cov, cov, rtol=1e-6)
    np.testing.assert_allclose(ebm.bootstrap(many, resamples=100).draws.mean(axis=0), theta, atol=many.se.min())

    in_disc = ebm.fit(LATTICE, np.where(OUTSIDE, -1, IMAGES), missing="skip")
    np.testing.assert_allclose(in_disc.theta, by_hand(np.where(OUTSIDE, np.nan, IMAGES))[0], atol=1e-7)


@pytest.mark.slow
def test_blocks_skip_sites_and_take_errors_from_draws_given_the_rest():
    by_sites = ebm.fit(LATTICE, MASKED)
    by_blocks = ebm.fit(LATTICE, MASKED, ebm.composite([[site] for site in range(SIDE**2)]))
    assert "errors from draws" in by_blocks.summary()
    np.testing.assert_allclose(by_blocks.theta, by_sites.theta, atol=1e-7)
    np.testing.assert_allclose(by_blocks.se, by_sites.se, rtol=0.25)


def test_a_grid_whose_nodes_are_out_of_order_is_refused():
    grid = nx.grid_2d_graph(SIDE, SIDE)
    patch = grid.subgraph(nx.grid_2d_graph(4, 5))
    for graph in (patch, patch.copy(), nx.from_edgelist(grid.edges)):
        with pytest.raises(ebm.InputError, match=r"out of order.*ordering='sorted'"):
            ebm.Ising(len(graph), graph=graph)
    numbered = nx.convert_node_labels_to_integers(patch, ordering="sorted")
    assert ebm.Ising(20, graph=numbered).names == ebm.Ising(20, graph=nx.grid_2d_graph(4, 5)).names
    by_columns = nx.triangular_lattice_graph(2, 3)
    assert ebm.Ising(len(by_columns), graph=by_columns).pairs[0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("model", "x", "options", "message"),
    [
        (LATTICE, MASKED.filled(255), {}, r"hold 3 \(0, 1, 255\).*na="),
        (LATTICE, np.where(np.arange(400) < 55, IMAGE, np.nan), {}, "Only 15 of the row's 400 sites"),
        (ebm.Ising(400, tied=True), MASKED, {}, "no site or block has all its neighbors observed"),
        (LATTICE, MASKED, {"l1": 1}, "no lasso"),
        (LATTICE, IMAGE.reshape(SIDE, SIDE), {}, r"reshape\(1, -1\)"),
        (LATTICE, IMAGE.ravel(), {}, r"reshape\(1, -1\)"),
        ("ising", MASKED.reshape(SIDE, SIDE), {"model_options": OPTIONS}, r"reshape\(1, -1\)"),
        ("ising", IMAGE.ravel(), {"model_options": OPTIONS}, r"reshape\(1, -1\)"),
        ("ising", IMAGE.ravel(), {"model_options": {"tied": True}}, r"reshape\(1, -1\)"),
        ("ising", 0 * IMAGE, {"model_options": OPTIONS}, "Every observed cell is 0"),
        ("ising", MASKED.filled(2), {"model_options": OPTIONS}, r"hold 3 \(0, 1, 2\)"),
        ("potts", MASKED.filled(-1), {"model_options": OPTIONS}, "may be a state or a mask"),
    ],
)
def test_what_could_be_misread_or_not_trusted_is_refused(model, x, options, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.fit(model, x, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind", "estimator"), [("potts", ebm.Potts, "rm"), ("ordinal", ebm.Ordinal, "pl")])
def test_tied_models_of_several_states_are_fitted_by_name(name, kind, estimator):
    x = draw_images(1, SIDE, [0, 0.1, -0.1], 0.5, sweeps=30)
    by_name = ebm.fit(name, np.where(HOLES[:1], np.nan, x + 1), estimator, model_options=OPTIONS)
    given = ebm.fit(kind([3] * SIDE**2, **OPTIONS), np.where(HOLES[:1], -1, x), estimator)
    assert by_name.converged and set(by_name.coding.values()) == {(1, 2, 3)}
    np.testing.assert_allclose(by_name.conf_int(), given.conf_int(), atol=1e-7)


@pytest.mark.slow
def test_a_few_images_by_name_keep_their_constant_columns():
    fit = ebm.fit("ising", IMAGES[:3], model_options=OPTIONS)
    np.testing.assert_allclose(fit.theta, by_hand(IMAGES[:3])[0], atol=1e-7)
