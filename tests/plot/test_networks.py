import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from scipy.cluster.hierarchy import fcluster, linkage

import ebmjax as ebm
from ebmjax import latent


def scales(names):
    """Three scales of five binary items each, in mixed order."""
    rng = np.random.default_rng(0)
    traits = rng.normal(size=(1500, 3))
    return pd.DataFrame(traits[:, np.arange(15) % 3] + rng.normal(size=(1500, 15)) > 0, columns=names)


SHORT = [f"{'ABC'[i % 3]}{i // 3}" for i in range(15)]


@pytest.fixture(scope="module")
def sparse():
    return ebm.fit("ising", scales(SHORT), l1=25)


def hidden_edges(figure):
    """How many edges cross a node other than their own two, by the extents of what is drawn."""
    renderer, ax = FigureCanvasAgg(figure).get_renderer(), figure.axes[0]
    figure.draw(renderer)
    centres = ax.transData.transform([text.get_position() for text in ax.texts])
    if ax.texts[0].get_bbox_patch():
        halves, norm = (
            np.array([text.get_bbox_patch().get_window_extent(renderer).size / 2 for text in ax.texts]),
            np.inf,
        )
    else:
        halves, norm = np.sqrt(ax.collections[1].get_sizes()[0]) / 2 * figure.dpi / 72, 2
    count = 0
    for line in map(ax.transData.transform, ax.collections[0].get_segments()):
        points = np.concatenate([np.linspace(line[:-1], line[1:], 600 // len(line)).reshape(-1, 2)])
        count += (np.linalg.norm((points[:, None] - centres) / halves, norm, axis=2) < 1).any(axis=0).sum() > 2
    return count


def clusters(positions, count):
    """The sets of first letters in each of the layout's clusters."""
    found = fcluster(linkage(list(positions.values()), "complete"), count, "maxclust")
    return sorted(
        "".join({name[0] for name, own in zip(positions, found, strict=True) if own == k}) for k in set(found)
    )


@pytest.mark.parametrize("names", [SHORT, [f"{name} worries" for name in SHORT]])
def test_scales_cluster_and_no_edge_passes_behind_a_node(names):
    fit = ebm.fit("ising", scales(names))
    assert clusters(ebm.plot.layout(fit), 3) == list("ABC")
    figure = ebm.plot.network(fit)
    assert len(figure.axes[0].collections[0].get_segments()) == 105 and hidden_edges(figure) == 0


def test_edges_curve_around_a_users_own_row_of_nodes():
    fit = ebm.fit("ising", scales(SHORT).iloc[:, :3])
    assert hidden_edges(ebm.plot.network(fit, positions={"A0": (0, 0), "B0": (1, 0), "C0": (2, 0)})) == 0


def test_groups_color_the_nodes(sparse):
    figure = ebm.plot.network(sparse, groups="prefix")
    faces, legend = figure.axes[0].collections[1].get_facecolors(), figure.legends[1]
    assert (faces[:3] == faces[3:6]).all() and len(np.unique(faces, axis=0)) == 3
    assert [text.get_text() for text in legend.texts] == list("ABC")


def test_the_centrality_plot_is_in_order_of_strength(sparse):
    axes, frame = ebm.plot.centrality(sparse, groups="prefix").axes, ebm.centrality(sparse).sort_values("strength")
    assert [ax.get_title("left") for ax in axes] == ["Strength", "Expected influence", "Bridge strength"]
    assert [text.get_text() for text in axes[0].get_yticklabels()] == list(frame.index)
    np.testing.assert_allclose(axes[0].collections[0].get_offsets()[:, 0], frame.strength)


def test_a_long_summary_leads_with_its_notes_and_edges(sparse):
    lines, edges = sparse.summary().split("\n"), ebm.edges(sparse).weight
    first = lines.index("Edges, from the strongest down")
    assert lines[first - 2].startswith("Note: The lasso kept") and lines[first + 2].startswith(edges.abs().idxmax())
    assert lines[first + 2 + (edges != 0).sum()] == f"The lasso left out the other {(edges == 0).sum()} edges."
    assert sparse.summary(full=True).count("left out") == (edges == 0).sum()


def test_a_failed_check_heads_the_report(tmp_path):
    fit = latent.fit_classes(scales(SHORT).iloc[:, ::3], 1)
    ebm.plot.report(fit, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert page.index("<h1") < page.index("The check of the fit failed.") < page.index("<h2")


@pytest.mark.slow
def test_profiles_have_the_items_along_one_axis():
    table = scales(SHORT).iloc[:, ::3]
    fit = latent.fit_classes(table, 2, starts=1)
    (ax,) = ebm.plot.profiles(fit).axes
    np.testing.assert_allclose(ax.lines[1].get_ydata(), [own[1, 1] for own in fit.profiles.values()])
    fit = latent.fit_classes(table.assign(A0=table.A0 * 1 + scales(SHORT).B0), 2, starts=1)
    heights = [bar.get_height() for bar in ebm.plot.profiles(fit).axes[1].patches]
    np.testing.assert_allclose(heights, fit.profile_table()["class 1"])


@pytest.mark.slow
def test_an_hmms_figures_show_its_transitions_and_paths():
    rows = [[0] * 9 + [1] * 6, [1] * 5 + [0] * 7, [0] * 15, [0, 0, 0, 1, 0, 0, 0, 0, 1, 1, 1, 0, 1, 1, 1]]
    fit = latent.fit_hmm(rows, 2)
    assert ebm.plot.transitions(fit).axes[0].texts[1].get_text() == f"{fit.transition[0, 1]:.3f}"
    shown = ebm.plot.sequences(fit).axes[0].images[0].get_array().filled(-1)
    assert shown.tolist() == sorted(fit.predict(rows).tolist())
    assert len(ebm.plot.profiles(fit).axes) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("estimator", "groups"), [("pl", "prefix"), (ebm.Lasso("nodewise"), None)])
def test_bfis_five_scales_are_five_clusters(shared, estimator, groups):
    """Among all 300 edges of `pl`, Louvain's method puts two of the E items with other scales, so it needs groups."""
    fit = ebm.fit("ordinal", pd.read_csv(shared / "data" / "bfi.csv").iloc[:, :25], estimator)
    assert clusters(ebm.plot.layout(fit, groups=groups), 5) == list("ACENO")
    assert hidden_edges(ebm.plot.network(fit, groups=groups)) == 0
